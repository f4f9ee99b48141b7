"""DuckDB connections that stay within a memory budget and off the network."""

import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import pyarrow as pa

from lookalike.io.threads import usable_cores

Connection = duckdb.DuckDBPyConnection
BATCH_ROWS = 65_536
# Few enough to stay in the cache, and out of the garbage collector's way.
_PIECE_ROWS = 512
# With less than this for each thread, DuckDB fails instead of spilling.
_THREAD_BYTES = 256 * 2**20


def connect(scratch: Path, memory_bytes: int) -> Connection:
    """An empty database that spills to `scratch`."""
    scratch.mkdir(parents=True, exist_ok=True)
    db = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "memory_limit": f"{max(int(memory_bytes), _THREAD_BYTES)}B",
            "threads": max(min(usable_cores(), int(memory_bytes) // _THREAD_BYTES), 1),
            "temp_directory": str(scratch / f"spill-{uuid.uuid4().hex}"),
            "python_enable_replacements": False,
        }
    )
    db.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
    return db


@contextmanager
def small_database() -> Iterator[Connection]:
    """One with the least budget and its own scratch folder, for a pass over a table."""
    with TemporaryDirectory() as scratch, connect(Path(scratch), _THREAD_BYTES) as db:
        yield db


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def parquet(paths: Iterable[Path]) -> str:
    """SQL that reads exactly these files, whatever their names hold."""
    names = ", ".join(literal(re.sub(r"[*?\[]", r"[\g<0>]", str(path))) for path in paths)
    return f"read_parquet([{names}], union_by_name = true, hive_partitioning = false, can_have_nan = true)"


def load(db: Connection, name: str, schema: pa.Schema, batches: Iterable[pa.Table]) -> None:
    """Make or extend a table. The batches are produced on the calling thread so that their errors stay their own."""
    db.register("batch", schema.empty_table())
    db.execute(f"CREATE TABLE IF NOT EXISTS {name} AS FROM batch")
    for batch in batches:
        db.register("batch", batch)
        db.execute(f"INSERT INTO {name} FROM batch")
    db.unregister("batch")


def load_rows(db: Connection, name: str, schema: pa.Schema, rows: Iterable[Sequence[Any]]) -> None:
    """As `load`, from rows of Python's values."""
    pieces = (pa.record_batch(list(zip(*piece, strict=True)), schema) for piece in batched(rows, _PIECE_ROWS))
    tables = (pa.Table.from_batches(some).combine_chunks() for some in batched(pieces, BATCH_ROWS // _PIECE_ROWS))
    load(db, name, schema, tables)


def batches(db: Connection, query: str) -> Iterable[pa.RecordBatch]:
    """Stream a query's rows, leaving `db` free for other work meanwhile."""
    with db.cursor() as cursor:
        yield from cursor.sql(query).to_arrow_reader(BATCH_ROWS)
