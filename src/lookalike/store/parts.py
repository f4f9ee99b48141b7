"""Vector parts: append-only Parquet files, each whole or absent, and never changed.

A row says that the bytes at `uri` with change token `token` have content hash `hash`. It also holds that content's
fp16 unit vector, or the `reason` why `decoder` gave none, or neither where another row has the vector already.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import TypeVar
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lookalike.errors import LookalikeError
from lookalike.files import storage
from lookalike.files.threads import read_ahead
from lookalike.store.hashes import HASH_TYPE, Hashes, to_arrow
from lookalike.store.layout import Store

T = TypeVar("T")

GROUP_ROWS = 4096
PART_ROWS = 65536
KEY_SCHEMA = pa.schema(
    {
        "uri": pa.string(),
        "token": pa.string(),
        "hash": HASH_TYPE,
        "has_vector": pa.bool_(),
        "reason": pa.string(),
        "decoder": pa.string(),
        "seen": pa.timestamp("us", "UTC"),
    }
)


class PartGoneError(LookalikeError):
    """A part that the plan relied on was compacted or damaged. Planning again puts that right."""


def supplied_space(dim: int) -> str:
    """What stands for a backbone's fingerprint where the catalogue brings its own vectors."""
    return f"supplied-{dim}"


def new_rows(
    hashes: Hashes,
    vectors: NDArray[np.float16],
    has_vector: NDArray[np.bool_],
    *,
    uris: Sequence[str] | None = None,
    tokens: Sequence[str | None] | None = None,
    reasons: Sequence[str | None] | None = None,
    decoder: str | None = None,
) -> pa.Table:
    def text(values: Sequence[str | None] | None) -> pa.Array:
        return pa.nulls(len(hashes), pa.string()) if values is None else pa.array(values, pa.string())

    columns = [
        text(uris),
        text(tokens),
        to_arrow(hashes),
        pa.array(has_vector),
        text(reasons),
        pa.repeat(pa.scalar(decoder, pa.string()), len(hashes)),
        pa.repeat(pa.scalar(datetime.now(UTC), KEY_SCHEMA.field("seen").type), len(hashes)),
    ]
    # Raw little-endian bytes read several times faster than a Parquet list of halves.
    return pa.table(columns, KEY_SCHEMA).append_column(
        "vector", to_arrow(vectors.astype("<f2", copy=False), has_vector)
    )


def write_part(store: Store, backbone: str, rows: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(
        rows,
        sink,
        row_group_size=GROUP_ROWS,
        compression={name: "none" if name in ("vector", "hash") else "zstd" for name in rows.column_names},
        use_dictionary=["reason", "decoder", "seen"],
        write_statistics=False,
        write_page_checksum=True,
    )
    name = f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{uuid4().hex[:12]}.parquet"
    storage.write_bytes(store.at("vectors", backbone, name), sink.getvalue())


def list_parts(store: Store, backbone: str) -> list[storage.Entry]:
    """Oldest first."""
    entries = storage.list_files(store.at("vectors", backbone))
    return sorted((entry for entry in entries if entry.name.endswith(".parquet")), key=lambda entry: entry.name)


def read_part(store: Store, backbone: str, name: str, read: Callable[[pq.ParquetFile], T]) -> T:
    """Apply `read` to a part, with checksums verified. A damaged part is set aside, so that it is computed again."""
    location = store.at("vectors", backbone, name)
    try:
        try:
            with storage.open_read(location) as file:
                return read(pq.ParquetFile(file, page_checksum_verification=True))
        except (OSError, ValueError, KeyError, pa.ArrowException):
            # Arrow raises the same errors for a bad connection as for bad bytes. Once in memory, only damage is left.
            data = storage.read_bytes(location)
    except FileNotFoundError:
        raise PartGoneError(f"The vector part {name} left {store} during this run. Run it again.") from None
    try:
        return read(pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True))
    except MemoryError:
        raise
    except (OSError, ValueError, KeyError, pa.ArrowException):
        logging.getLogger("lookalike").warning("The vector part %s is damaged; its vectors will be made again.", name)
        storage.write_bytes(store.at("damaged", name), data)
        storage.delete(location)
        raise PartGoneError(f"The vector part {name} in {store} was damaged and is set aside. Run it again.") from None


def read_keys(store: Store, backbone: str, names: Sequence[str], columns: Sequence[str]) -> Iterator[pa.Table]:
    """Each part's key `columns`, and `place`: the part's position in `names` above bit 32, and the row below it."""

    def keys(number: int) -> pa.Table:
        table = read_part(store, backbone, names[number], lambda part: part.read(columns).select(columns))
        return table.append_column("place", pa.array(np.arange(len(table)) + (number << 32)))

    return read_ahead(keys, range(len(names)), 8)
