"""Parquet tables by location: small ones whole, and a few rows of one of any size."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lookalike.errors import DamagedError
from lookalike.io import storage
from lookalike.io.locations import redact

Values = Collection[bytes] | Collection[str]

PARQUET_ERRORS = OSError, ValueError, KeyError, pa.ArrowException
UNREADABLE = FileNotFoundError, DamagedError
"""What `scan` and `rows_among` raise for a table that is lost."""


def to_parquet(table: pa.Table) -> bytes:
    pq.write_table(table, sink := pa.BufferOutputStream(), write_page_checksum=True)
    return sink.getvalue().to_pybytes()


def write_table(location: str, table: pa.Table) -> None:
    storage.write_bytes(location, to_parquet(table))


def read_table(location: str) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(storage.read_bytes(location)), page_checksum_verification=True).read()


def scan[T](location: str, read: Callable[[pq.ParquetFile], T]) -> T:
    """Apply `read` to a table, fetching only what it asks for. An outage is never taken for damage."""
    with suppress(*PARQUET_ERRORS), storage.open_read(location) as stream:
        return read(pq.ParquetFile(stream))
    data = storage.read_bytes(location)  # A bad connection fails here too, and bad bytes only below.
    with suppress(*PARQUET_ERRORS):
        return read(pq.ParquetFile(pa.BufferReader(data)))
    raise DamagedError(f"{redact(location)} is damaged.")


def is_among(column: pa.ChunkedArray, values: Values) -> pa.ChunkedArray:
    return pc.is_in(column, pa.array(list(values), column.type))


def rows_among(location: str, wanted: Mapping[str, Values], names: Sequence[str]) -> pa.Table:
    """The columns `names` of the rows that have a `wanted` value in any of its columns, and each one's `row`."""
    return scan(location, lambda file: find_rows(file, wanted, names))


def find_rows(file: pq.ParquetFile, wanted: Mapping[str, Values], names: Sequence[str]) -> pa.Table:
    found = [file.schema_arrow.empty_table().select(names).append_column("row", pa.array([], pa.int64()))]
    start = 0
    for group in range(file.num_row_groups):
        keys = file.read_row_group(group, list(wanted))
        is_wanted = reduce(pc.or_, (is_among(keys[column], values) for column, values in wanted.items()))
        if len(rows := pc.indices_nonzero(is_wanted).cast(pa.int64())):
            found.append(file.read_row_group(group, names).take(rows).append_column("row", pc.add(rows, start)))
        start += len(keys)
    (table := pa.concat_tables(found)).validate(full=True)
    return table
