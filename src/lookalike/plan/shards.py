"""Cutting pending images into shards, and embedding one shard into a vector part."""

import io
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lookalike.catalogue.listing import addresses_of
from lookalike.embedding.options import Embedded, EmbedOptions, Outcome
from lookalike.io import storage
from lookalike.io.locations import is_local, join
from lookalike.io.packed import file_of
from lookalike.io.tables import read_table, write_table
from lookalike.io.worker_files import worker_copy
from lookalike.plan.ledger import Ledger
from lookalike.plan.pending import Pending
from lookalike.progress import Advance
from lookalike.records.model import ModelInfo
from lookalike.store import parts
from lookalike.store.store import Store

if TYPE_CHECKING:
    from lookalike.embedding.pipeline import Embedder

FAILURE_SCHEMA = pa.schema({"uri": pa.string(), "reason": pa.string(), "gone": pa.bool_()})


@dataclass(frozen=True)
class ImageShard:
    store: Store
    model: ModelInfo
    options: EmbedOptions
    decoder: str
    rows: str
    """The location of a Parquet file of `uri` and `token`."""
    count: int
    known: str
    """The location of the sorted hashes that have a vector already."""
    deadline: float | None
    signed: pa.Array | None = field(repr=False)
    """Addresses that differ from their URIs. They travel with the task, since credentials must never be stored."""


@dataclass(frozen=True)
class EmbedStats:
    """What shards did. They add up."""

    embedded: int = 0
    attempted: int = 0
    settled: int = 0
    """Images that the store now accounts for: embedded, already known by content, or not decodable."""
    failures: tuple[str, ...] = ()
    """Locations of tables of the fetches that failed, which count for this run only."""
    busy_s: Counter[str] = field(default_factory=Counter)
    parts: tuple[str, ...] = ()
    devices: frozenset[str] = frozenset()
    precisions: frozenset[str] = frozenset()

    @property
    def device(self) -> str | None:
        return ", ".join(sorted(self.devices)) or None

    @property
    def precision(self) -> str | None:
        return ", ".join(sorted(self.precisions)) or None

    @property
    def limited_by(self) -> str | None:
        return self.busy_s.most_common(1)[0][0] if self.busy_s else None

    def __add__(self, other: EmbedStats) -> EmbedStats:
        return EmbedStats(
            self.embedded + other.embedded,
            self.attempted + other.attempted,
            self.settled + other.settled,
            self.failures + other.failures,
            self.busy_s + other.busy_s,
            self.parts + other.parts,
            self.devices | other.devices,
            self.precisions | other.precisions,
        )


def cut_shards(
    ledger: Ledger, pending: Pending, shard_images: int | None, minutes: float | None = None
) -> Iterator[ImageShard]:
    """Write each shard's rows as it is asked for, and stop once `minutes` have passed."""
    store, work = ledger.snapshot.store, ledger.snapshot.work
    ledger.snapshot.hold()
    known = join(work, f"known-{uuid4().hex}.npy")
    buffer = io.BytesIO()
    np.save(buffer, ledger.hashes().sorted)
    storage.write_bytes(known, buffer.getvalue())
    del buffer

    # Small enough that a killed run loses little and workers share evenly; large enough that a GPU stays fed.
    size = shard_images or min(max(pending.count // 32, 256), 8192)
    deadline = time.time() + 60 * minutes if minutes else None
    options = ledger.options(pending.listing)
    for number, batch in enumerate(pq.ParquetFile(pending.path).iter_batches(size)):
        if number and deadline and time.time() > deadline:
            return
        rows = _write_table(work, pa.table(batch).select(["uri", "token"]))
        signed = batch["address"] if batch["address"].null_count < len(batch) else None
        yield ImageShard(store, pending.model, options, ledger.decoder, rows, len(batch), known, deadline, signed)


def sample_files(pending: Pending) -> list[str]:
    """A few of the pending images that are on this machine's disks, spread over the catalogue."""
    batches = pq.ParquetFile(pending.path).iter_batches(min(pending.count // 64 + 1, 2**20))
    files = dict.fromkeys(file_of(addresses_of(batch[:1])[0].as_py()) for batch in batches)
    return [file for file in files if is_local(file) and storage.exists(file)]


def embed_shard(shard: ImageShard, embedder: Embedder, advance: Advance | None = None) -> EmbedStats:
    """Embed and store a shard's images. Running it twice stores duplicate rows, which readers tolerate."""
    rows = read_table(shard.rows)
    addresses = (rows["uri"] if shard.signed is None else pc.coalesce(shard.signed, rows["uri"])).to_pylist()
    stored = []
    failures = []
    stats = EmbedStats()
    for start, stop in _slices(shard):
        result = embedder.embed(addresses[start:stop], worker_copy(shard.known), advance)
        settled, failed = _as_rows(rows[start:stop], result, shard.decoder)
        stored.append(settled)
        failures.append(failed)
        embedded = int(np.sum(result.outcomes == Outcome.EMBEDDED))
        stats += EmbedStats(embedded, len(result.outcomes), len(settled), (), Counter(result.busy_s))
        if embedded:
            stats += EmbedStats(devices=frozenset([result.device]), precisions=frozenset([result.precision]))
    if stats.settled:
        stats += EmbedStats(parts=(shard.store.vectors(shard.model.backbone).write(pa.concat_tables(stored)),))
    if any(map(len, failures)):
        stats += EmbedStats(failures=(_write_table(shard.rows.removesuffix(".parquet"), pa.concat_tables(failures)),))
    return stats


def _slices(shard: ImageShard) -> Iterator[tuple[int, int]]:
    """The whole shard or, against a deadline, pieces that grow until each takes a few seconds."""
    start = 0
    size = 16 if shard.deadline else shard.count
    while start < shard.count:
        began = time.time()
        yield start, start + size
        if shard.deadline and time.time() > shard.deadline:
            return
        start, size = start + size, size * 4 if time.time() - began < 1 else size


def _as_rows(rows: pa.Table, result: Embedded, decoder: str) -> tuple[pa.Table, pa.Table]:
    """What the store remembers of these images, and the failed fetches that it doesn't."""
    uris = rows["uri"].to_pylist()
    tokens = [token or result.tokens.get(row) for row, token in enumerate(rows["token"].to_pylist())]
    reasons = [result.reasons.get(row) for row in range(len(rows))]
    embedded, gone = result.outcomes == Outcome.EMBEDDED, result.outcomes == Outcome.GONE
    unread = gone | (result.outcomes == Outcome.UNREACHABLE)
    table = parts.new_rows(
        result.hashes,
        result.vectors,
        embedded,
        uris=uris,
        tokens=tokens,
        reasons=reasons,
        decoder=decoder,
        device=result.device,
        precision=result.precision,
    )
    return table.filter(~unread), pa.table([uris, reasons, gone], FAILURE_SCHEMA).filter(unread)


def _write_table(folder: str, table: pa.Table) -> str:
    location = join(folder, f"{uuid4().hex}.parquet")
    write_table(location, table)
    return location
