"""Look-ups in tables of items, whatever their size. Of `items.parquet`, they read only the parts that they need."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lookalike.errors import NotFoundError, UsageError
from lookalike.store.text_places import TextPlaces

_CHUNK_ROWS = 65_536
_FEW_ROWS = 128
_OWN = "id", "uri", "label", "category"


@dataclass(frozen=True)
class Encoded:
    """A column as its different `values`, and each row's place among them. Each null has its own, past their end."""

    values: pa.Array
    codes: NDArray[np.int32]

    def take(self, rows: NDArray[np.int64]) -> pa.Array:
        codes = self.codes[rows]
        return self.values.take(pa.array(codes, mask=codes >= len(self.values)))


class ItemTable:
    def __init__(self, path: Path) -> None:
        self._file = pq.ParquetFile(path)
        sizes = [self._file.metadata.row_group(group).num_rows for group in range(self._file.num_row_groups)]
        self._starts: list[int] = np.cumsum([0, *sizes]).tolist()
        self._groups: dict[int, pa.Table] = {}
        self._arrays: dict[int, list[pa.Array | pa.ChunkedArray | None]] = {}
        self._encoded: dict[str, Encoded] = {}
        self._lock = threading.Lock()
        # A bound method would make a cycle, which keeps the file open after its version has been let go.
        self.id_rows = TextPlaces(cache(partial(_read_ids, self._file, self._lock)), self._starts)
        self.columns: list[str] = self._file.schema_arrow.names
        self.kept = [name for name in self.columns if name not in (*_OWN, "content_hash")]
        self.shown = [*_OWN, *self.kept]

    def __len__(self) -> int:
        return self._starts[-1]

    def take(self, rows: NDArray[np.int64]) -> pa.Table:
        return _gather(self._file.schema_arrow, np.array(self._starts), self._group, rows)

    def cells(self, rows: NDArray[np.int64]) -> list[Sequence[Any]]:
        """The values of `shown` for each row. A few are read one by one: each call of Arrow's `take` costs more."""
        if len(rows) > _FEW_ROWS:
            return list(zip(*self.take(rows).select(self.shown).to_pydict().values(), strict=True))
        found: list[Sequence[Any]] = []
        for row in rows.tolist():
            group = bisect_right(self._starts, row) - 1
            if group not in self._arrays:
                self._arrays[group] = [_quickest(self._group(group)[name]) for name in self.shown]
            place = row - self._starts[group]
            found.append([None if array is None else array[place].as_py() for array in self._arrays[group]])
        return found

    def encoded(self, column: str) -> Encoded:
        """`size` also names the kept column that is published as `catalogue_size`. But a `score` is a hit's own."""
        if column not in self.columns and column != "score" and f"catalogue_{column}" in self.columns:
            column = f"catalogue_{column}"
        if column not in self.columns:
            raise UsageError(f"This version has no column {column!r}. It has: {', '.join(self.shown)}.")
        if column not in self._encoded:
            with self._lock:
                if column not in self._encoded:
                    self._encoded[column] = _encode(self._file.read([column])[column])
        return self._encoded[column]

    def codes(self, column: str) -> NDArray[np.int32]:
        """`value_codes` of a whole column."""
        return self.encoded(column).codes

    def rows_of(self, ids: Sequence[str]) -> NDArray[np.int64]:
        rows = self.id_rows.find(ids)
        if missing := [each for each in ids if each not in rows]:
            raise NotFoundError(f"No item has the id {missing[0]!r} in this version.")
        return np.array([rows[each] for each in ids], np.int64)

    def _group(self, group: int) -> pa.Table:
        with self._lock:
            if group not in self._groups:
                self._groups[group] = self._file.read_row_group(group)
            return self._groups[group]


def take_rows(table: pa.Table, rows: NDArray[np.int64]) -> pa.Table:
    """`table.take(rows)` for a table of any size. Arrow's own first joins each column, which holds 2 GiB of text."""
    batches = table.to_batches()
    starts = np.cumsum([0, *map(len, batches)])
    return _gather(table.schema, starts, lambda number: pa.table(batches[number]), rows)


def value_codes(column: pa.ChunkedArray) -> NDArray[np.int32]:
    """A number for each row, from 0 without gaps. Equal values share one, and each null has its own."""
    return _encode(column).codes


def _read_ids(file: pq.ParquetFile, lock: threading.Lock, group: int) -> pa.ChunkedArray:
    with lock:
        return file.read_row_group(group, ["id"])["id"]


def _quickest(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray | None:
    """The form in which single values are read soonest. None where it has none."""
    if column.null_count == len(column):
        return None
    return column.chunk(0) if column.num_chunks == 1 else column


def _encode(column: pa.ChunkedArray) -> Encoded:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    # The different values alone may be over 2 GiB.
    if pa.types.is_string(column.type):
        column = column.cast(pa.large_string())
    elif pa.types.is_fixed_size_binary(column.type):
        column = column.cast(pa.large_binary())
    chunks = column.dictionary_encode().chunks
    codes = pa.chunked_array([chunk.indices for chunk in chunks], pa.int32()).fill_null(-1).to_numpy().copy()
    codes[codes < 0] = codes.max(initial=-1) + 1 + np.arange(column.null_count)
    return Encoded(chunks[-1].dictionary if chunks else pa.array([], column.type), codes)


def _gather(
    schema: pa.Schema, starts: NDArray[np.int64], piece: Callable[[int], pa.Table], rows: NDArray[np.int64]
) -> pa.Table:
    """The `rows` of a table whose pieces begin at `starts`, in the order given and in chunks of bounded size."""
    chunks = []
    for start in range(0, len(rows), _CHUNK_ROWS):
        wanted = rows[start : start + _CHUNK_ROWS]
        numbers = np.searchsorted(starts, wanted, side="right") - 1
        found = [piece(n).take(wanted[numbers == n] - starts[n]) for n in np.unique(numbers).tolist()]
        chunks.append(pa.concat_tables(found).take(np.argsort(np.argsort(numbers, kind="stable"))))
    return pa.concat_tables(chunks) if chunks else schema.empty_table()
