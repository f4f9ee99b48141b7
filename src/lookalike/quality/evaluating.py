"""Evaluating a published version. Nothing is written, so it may be a read-only download."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lookalike.catalogue.listing import Listing, addresses_of
from lookalike.embedding.options import EmbedOptions, Outcome
from lookalike.errors import LookalikeError, UsageError
from lookalike.io.locations import absolute, is_http
from lookalike.model.head import apply_head, load_head
from lookalike.plan.items import Items, collect_items
from lookalike.plan.ledger import Ledgers, open_ledgers
from lookalike.plan.pending import find_pending
from lookalike.plan.queries import list_query_items
from lookalike.progress import log, track
from lookalike.quality.breakdown import break_down
from lookalike.quality.evaluation import Evaluation
from lookalike.quality.queries import LEVELS, Encoded, Subject, as_encoded, labelled_queries
from lookalike.records.breakdown import Breakdown
from lookalike.records.manifest import QueryInfo
from lookalike.search import Searcher, open_source
from lookalike.settings import Settings
from lookalike.settings.run import NO_QUERIES
from lookalike.store.hashes import from_arrow, keys_of, to_arrow
from lookalike.store.parts import PartGoneError
from lookalike.store.store import Store

_WARM_UP_IMAGES = 16


@dataclass(frozen=True)
class VersionEvaluation:
    version: str
    model: str | None
    index: dict[str, float]
    """What the gate measured against exact search."""
    queries: QueryInfo
    result: Evaluation
    breakdown: Breakdown | None


def evaluate_version(settings: Settings, source: str, version: str | None) -> VersionEvaluation:
    """Ask the version's own index: with the queries given, else those it was gated on, else a sample of itself."""
    searcher = open_source(source, version)
    manifest, items = searcher.manifest, searcher.items
    location = None if settings.queries == NO_QUERIES else settings.queries or manifest.queries
    subject = Subject.of(
        searcher.model_folder if manifest.model else None,
        Encoded(items, keys_of(from_arrow(items["content_hash"])), searcher.index.reconstruct),
        _held_out(settings, source, searcher, location) if location else None,
        searcher.index.search,
    )
    queries = labelled_queries([subject], settings.sample_queries, settings.near_copy)
    info, [result] = queries.evaluate()
    breakdown = break_down(subject, queries, queries.rank())
    index = manifest.gate.metrics["index"]
    return VersionEvaluation(manifest.version, manifest.fingerprint, index, info, result, breakdown)


def _held_out(settings: Settings, source: str, searcher: Searcher, location: str) -> Encoded:
    model = searcher.manifest.model
    store = Store(absolute(source))
    reuse = model is not None and not is_http(store.location) and store.exists()
    with side_ledgers(settings, store.location if reuse else None) as ledgers:
        listing = list_query_items(ledgers, location, settings)
        if listing.dim != (None if model else searcher.index.dim):
            raise UsageError("The queries must hold what the index was built from: images, or vectors of its length.")
        if model is None:
            return _in_memory(collect_items(ledgers.of(None, listing.dim), listing, None))
        # Stored vectors only save time, so a reader who can't list them or read them does without.
        with suppress(PartGoneError, PermissionError):
            if reuse and not find_pending(ledgers.of(model), listing, model).count:
                return _in_memory(collect_items(ledgers.of(model), listing, model))
        return encode(searcher.model_folder, images_of(listing), ledgers.options.allowing(listing.allow))[0]


def _in_memory(queries: Items) -> Encoded:
    if queries.rejected:
        log.warning("%d of the queries are unusable, and are left out.", queries.rejected)
    return replace(as_encoded(queries), vectors=queries.vectors.take(np.arange(queries.count)).__getitem__)


@contextmanager
def side_ledgers(settings: Settings, store: str | None) -> Iterator[Ledgers]:
    """Ledgers that only read `store` or, without one, have a store that lasts no longer than they do."""
    with (
        tempfile.TemporaryDirectory(prefix="lookalike-") as folder,
        open_ledgers(settings, Store(store or folder, writable=store is None)) as ledgers,
    ):
        yield ledgers


def images_of(listing: Listing) -> pa.Table:
    """`address`, `id` and the classes of each listed row that names an image."""
    listed = pq.read_table(listing.path).sort_by("id")
    if problems := len(listed) - listed["problem"].null_count:
        log.warning("%d rows have no usable image, and are left out.", problems)
    listed = listed.filter(pc.field("problem").is_null())
    return listed.select(["id", *LEVELS]).append_column("address", addresses_of(listed))


def encode(folder: Path, images: pa.Table, options: EmbedOptions) -> tuple[Encoded, float]:
    """Embed the `address` column as a reindex does, and add `content_hash`. Also gives images per second, once warm."""
    from lookalike.embedding.pipeline import Embedder

    unique, places = np.unique(images["address"].to_numpy(), return_inverse=True)
    addresses = unique.tolist()
    with Embedder(folder, options) as embedder, track("Embedding", len(addresses)) as advance:
        embedder.embed(addresses[:_WARM_UP_IMAGES])
        started = time.perf_counter()
        found = embedder.embed(addresses, None, advance)
        rate = len(addresses) / (time.perf_counter() - started)
    usable = found.outcomes == Outcome.EMBEDDED
    why = next(iter(found.reasons.values()), "no image is named")
    if not usable.any():
        raise LookalikeError(f"None of {len(addresses):,} images can be used ({why}). Check the catalogue.")
    if not usable.all():
        log.warning("%d images are unusable, and are left out (%s).", np.count_nonzero(~usable), why)
    images, places = images.filter(usable[places]), places[usable[places]]
    vectors = apply_head(load_head(folder), found.vectors[places])
    hashes = found.hashes[places]
    return Encoded(images.append_column("content_hash", to_arrow(hashes)), keys_of(hashes), vectors.__getitem__), rate
