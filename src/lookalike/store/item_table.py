"""Look-ups in a version's `items.parquet` that read only the row groups they need."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lookalike.errors import LookalikeError


class ItemTable:
    def __init__(self, path: Path) -> None:
        self._file = pq.ParquetFile(path)
        sizes = [self._file.metadata.row_group(group).num_rows for group in range(self._file.num_row_groups)]
        self._starts = np.cumsum([0, *sizes])
        self._groups: dict[int, pa.Table] = {}
        self._ids: dict[int, pa.ChunkedArray] = {}
        self._lock = threading.Lock()
        self.columns: list[str] = self._file.schema_arrow.names

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, rows: NDArray[np.int64]) -> pa.Table:
        groups = np.searchsorted(self._starts, rows, side="right") - 1
        pieces = [self._file.schema_arrow.empty_table()]
        for group in np.unique(groups).tolist():
            with self._lock:
                if group not in self._groups:
                    self._groups[group] = self._file.read_row_group(group)
            pieces.append(self._groups[group].take(rows[groups == group] - self._starts[group]))
        return pa.concat_tables(pieces).take(np.argsort(np.argsort(groups, kind="stable")))

    def rows_of(self, ids: Sequence[str]) -> NDArray[np.int64]:
        rows: dict[str, int] = {}
        wanted = pa.array(set(ids), pa.string())
        for group, start in enumerate(self._starts[:-1]):
            with self._lock:
                if group not in self._ids:
                    self._ids[group] = self._file.read_row_group(group, ["id"])["id"]
            found = pc.indices_nonzero(pc.is_in(self._ids[group], wanted))
            rows.update(
                zip(self._ids[group].take(found).to_pylist(), found.to_numpy().astype(int) + start, strict=True)
            )
            if len(rows) == len(wanted):
                return np.array([rows[each] for each in ids], np.int64)
        raise LookalikeError(f"No item has the id {next(each for each in ids if each not in rows)!r} in this version.")
