"""The rows of a version's tables that go by a name, whichever release wrote them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from lookalike.errors import DamagedError
from lookalike.io import tables
from lookalike.io.locations import redact
from lookalike.progress import log

Row = dict[str, Any]
Wanted = Mapping[str, Sequence[str]]
"""Values by column. A row needs only one of them, and a column that the table lacks is passed over."""

_ALIKE = 5


def matching(location: str, wanted: Wanted, *more: str) -> list[Row]:
    """Rows with the columns of `wanted`, `more` and any `reason`."""

    def read(file: pq.ParquetFile) -> list[Row]:
        names = [name for name in (*wanted, *more, "reason") if name in file.schema_arrow.names]
        return tables.find_rows(file, {name: wanted[name] for name in names if name in wanted}, names).to_pylist()

    return _scan(location, read)


def matching_if_readable(location: str, wanted: Wanted, *more: str) -> list[Row]:
    """For a table that only adds to an answer."""
    try:
        return matching(location, wanted, *more)
    except DamagedError as error:
        log.warning("%s The answer does without it.", error)
        return []


def values_like(location: str, columns: list[str], text: str) -> list[str]:
    """A few values that contain `text` in any case, from the first of `columns` that has one."""

    def read(file: pq.ParquetFile) -> list[str]:
        found: dict[str, list[str]] = {name: [] for name in columns}
        for batch in file.iter_batches(columns=columns):
            for name in columns:
                alike = batch[name].filter(pc.match_substring(batch[name], text, ignore_case=True)).unique()
                found[name] = sorted({*found[name], *alike[:_ALIKE].to_pylist()})[:_ALIKE]
        return next(filter(None, found.values()), [])

    return _scan(location, read)


def _scan[T](location: str, read: Callable[[pq.ParquetFile], T]) -> T:
    try:
        return tables.scan(location, read)
    except tables.UNREADABLE:
        raise DamagedError(f"{redact(location)} is missing or damaged.") from None
