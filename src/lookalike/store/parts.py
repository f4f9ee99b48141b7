"""Vector parts: append-only Parquet files, each whole or absent, and never changed.

A row says that the bytes at `uri` with change token `token` have content hash `hash`. It also holds that content's
fp16 unit vector, or the `reason` why `decoder` gave none, or neither where another row has the vector already.
`device` and `precision` say what made the vector; the first release's parts lack them.
"""

import random
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from lookalike.errors import LookalikeError
from lookalike.io import storage
from lookalike.io.tables import PARQUET_ERRORS
from lookalike.progress import log
from lookalike.records.manifest import Manifest
from lookalike.store.hashes import HASH_TYPE, Hashes, to_arrow
from lookalike.store.layout import Layout
from lookalike.store.masking import masked_part
from lookalike.store.takedowns import Takedowns

GROUP_ROWS = 4096
PART_ROWS = 65536
SUPPLIED = "supplied-"
SCRUBBED_BYTES = 2**30
_SMALL_BYTES = 2**20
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


class PartDamagedError(PartGoneError):
    pass


def supplied_space(dim: int) -> str:
    """What stands for a backbone's fingerprint where the catalogue brings its own vectors."""
    return f"{SUPPLIED}{dim}"


def backbone_of(manifest: Manifest) -> str:
    """The name under which a version's vectors are stored."""
    return manifest.model.backbone if manifest.model else supplied_space(manifest.index.dim)


def new_rows(
    hashes: Hashes,
    vectors: NDArray[np.float16],
    has_vector: NDArray[np.bool_],
    *,
    uris: Sequence[str] | None = None,
    tokens: Sequence[str | None] | None = None,
    reasons: Sequence[str | None] | None = None,
    decoder: str | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> pa.Table:
    def text(values: Sequence[str | None] | None) -> pa.Array:
        return pa.nulls(len(hashes), pa.string()) if values is None else pa.array(values, pa.string())

    def same(value: str | None) -> pa.Array:
        return pa.repeat(pa.scalar(value, pa.string()), len(hashes))

    columns = [
        text(uris),
        text(tokens),
        to_arrow(hashes),
        pa.array(has_vector),
        text(reasons),
        same(decoder),
        pa.repeat(pa.scalar(datetime.now(UTC), KEY_SCHEMA.field("seen").type), len(hashes)),
    ]
    rows = pa.table(columns, KEY_SCHEMA).append_column("device", same(device))
    rows = rows.append_column("precision", same(precision))
    # Raw little-endian bytes read several times faster than a Parquet list of halves.
    return rows.append_column("vector", to_arrow(vectors.astype("<f2", copy=False), has_vector))


def to_read_whole(entries: Sequence[storage.Entry], scrub_since: datetime | None) -> set[str]:
    """The small parts, since that takes fewer requests; and to scrub, `SCRUBBED_BYTES` of the newest, then of any."""
    names = {entry.name for entry in entries if entry.size <= _SMALL_BYTES}
    if scrub_since:
        large = [entry for entry in entries if entry.name not in names]
        large.sort(key=lambda entry: (entry.modified < scrub_since, random.random()))
        before = accumulate((entry.size for entry in large), initial=0)
        names |= {entry.name for entry, size in zip(large, before, strict=False) if size < SCRUBBED_BYTES}
    return names


def _is_sound(name: str, data: bytes) -> bool:
    if checksum := re.search(r"-([0-9a-f]{16})\.parquet$", name):
        return xxhash.xxh3_64_hexdigest(data) == checksum[1]
    try:  # The first release's parts have checksums only on their pages.
        table = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read()
        return "vector" in table.column_names and table.select(KEY_SCHEMA.names).schema == KEY_SCHEMA
    except MemoryError:
        raise
    except PARQUET_ERRORS:
        return False


@dataclass(frozen=True)
class Parts:
    _root: Layout
    backbone: str

    def at(self, *names: str) -> str:
        return self._root.at("vectors", self.backbone, *names)

    def write(self, rows: pa.Table) -> str:
        """Returns the part's name, which ends in the checksum of its bytes. It shows nothing that was taken down."""
        takedowns = Takedowns(self._root)
        rows = masked_part(rows, takedowns.hashes())
        name = self._write(rows)
        # A takedown that came meanwhile may have looked for its parts before this one was there.
        if masked_part(rows, takedowns.hashes()) is rows:
            return name
        storage.delete(self.at(name))
        return self.write(rows)

    def _write(self, rows: pa.Table) -> str:
        sink = pa.BufferOutputStream()
        pq.write_table(
            rows,
            sink,
            row_group_size=GROUP_ROWS,
            compression={name: "none" if name in ("vector", "hash") else "zstd" for name in rows.column_names},
            use_dictionary=["reason", "decoder", "seen", "device", "precision"],
            write_statistics=False,
            write_page_checksum=True,
        )
        data = sink.getvalue()
        name = f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{xxhash.xxh3_64_hexdigest(data)}.parquet"
        storage.write_bytes(self.at(name), data)
        return name

    def entries(self) -> list[storage.Entry]:
        """Oldest first."""
        entries = storage.list_files(self.at())
        return sorted((entry for entry in entries if entry.name.endswith(".parquet")), key=lambda entry: entry.name)

    def read[T](self, name: str, read: Callable[[pq.ParquetFile], T], *, whole: bool = False) -> T:
        """Apply `read` to a part, checking the pages that it reads, or the `whole` file."""
        if not whole:
            with suppress(*PARQUET_ERRORS), storage.open_read(self.at(name)) as file:
                return read(pq.ParquetFile(file, page_checksum_verification=True))
        # A bad connection, bad bytes and a fault in `read` all raise the same errors. The whole file tells them apart.
        return read(pq.ParquetFile(pa.BufferReader(self._sound_bytes(name))))

    def set_aside(self, name: str) -> None:
        """Move a part to where no plan sees it, and from where `prune` deletes it."""
        location = self.at(name)
        with suppress(FileNotFoundError):  # Another run got there first.
            # Written anew rather than linked, so that its age counts from now.
            storage.write_bytes(self._root.at("damaged", name), storage.read_bytes(location))
        storage.delete(location)

    def _sound_bytes(self, name: str) -> bytes:
        """The whole part. A writer sets a damaged one aside, so that it is computed again."""
        # Twice, so that bytes which were damaged on their way here are not held against the part.
        for _ in range(2):
            try:
                data = storage.read_bytes(self.at(name))
            except FileNotFoundError:
                raise PartGoneError(
                    f"The vector part {name} left {self._root} during this run. Run it again."
                ) from None
            if _is_sound(name, data):
                return data
        log.warning("The vector part %s is damaged, so its vectors have to be made again.", name)
        if self._root.writable:
            self.set_aside(name)
        raise PartDamagedError(f"The vector part {name} in {self._root} is damaged. A reindex makes its vectors again.")
