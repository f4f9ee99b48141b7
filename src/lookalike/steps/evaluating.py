"""Evaluating a published version. Nothing is written, so it may be a read-only download."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lookalike.catalogue.listing import Listing
from lookalike.embedding.head import apply_head, load_head
from lookalike.embedding.options import EmbedOptions, Outcome
from lookalike.errors import LookalikeError, UsageError
from lookalike.files.locations import absolute, is_http
from lookalike.progress import log, track
from lookalike.records.manifest import MODEL_FOLDER, QueryInfo, QueryKind
from lookalike.records.model import TRAINED_ON_FILE
from lookalike.search import Searcher, open_source
from lookalike.settings import Settings
from lookalike.settings.run import NO_QUERIES
from lookalike.steps.asking import stable_sample
from lookalike.steps.finetuning import addresses_of
from lookalike.steps.items import collect_items
from lookalike.steps.job import Job
from lookalike.steps.listing import list_query_items
from lookalike.steps.pending import find_pending
from lookalike.store.hashes import from_arrow, keys_of
from lookalike.store.layout import Store
from lookalike.validation.evaluation import Evaluation, evaluate
from lookalike.validation.labels import Classes, Side

LEVELS = ("label", "category")
_WARM_UP_IMAGES = 16


@dataclass(frozen=True)
class Encoded:
    """Images as one model sees them."""

    table: pa.Table
    """Their classes: a column for each level."""
    keys: NDArray[np.uint64]
    vectors: NDArray[np.float32]

    def where(self, wanted: NDArray[np.bool_]) -> "Encoded":
        return Encoded(self.table.filter(wanted), self.keys[wanted], self.vectors[wanted])


@dataclass(frozen=True)
class VersionEvaluation:
    version: str
    model: str | None
    index: dict[str, float]
    """What the gate measured against exact search."""
    queries: QueryInfo
    result: Evaluation


def evaluate_version(settings: Settings, source: str, version: str | None) -> VersionEvaluation:
    """Ask the version's own index: with the queries given, else those it was gated on, else a sample of itself."""
    searcher = open_source(source, version)
    manifest, items = searcher.manifest, searcher.items
    keys, trained = keys_of(from_arrow(items["content_hash"])), trained_keys([searcher.folder / MODEL_FOLDER])
    location = None if settings.queries == NO_QUERIES else settings.queries or manifest.queries
    if location:
        asked = _held_out(settings, source, searcher, location)
        seen = np.isin(asked.keys, trained)
        asked = asked.where(~seen)
    else:
        seen = np.isin(keys, trained)
        labelled = pc.or_(*(items[level].is_valid() for level in LEVELS)).to_numpy()
        rows = stable_sample(keys, settings.sample_queries, np.flatnonzero(labelled & ~seen))
        asked = Encoded(items.select(LEVELS).take(rows), keys[rows], searcher.index.reconstruct(rows))
    side = Side(searcher.index.search, keys, classes_of(items.select(LEVELS)), asked.vectors)
    near_copy = None if location or len(trained) else settings.near_copy  # As at the gate.
    [result] = evaluate([side], asked.keys, classes_of(asked.table), near_copy)
    queries = count_queries("held-out" if location else "catalogue-sample", result, asked, int(seen.sum()))
    return VersionEvaluation(manifest.version, manifest.fingerprint, manifest.gate.metrics["index"], queries, result)


def _held_out(settings: Settings, source: str, searcher: Searcher, location: str) -> Encoded:
    model, store = searcher.manifest.model, Store(absolute(source))
    reuse = model is not None and not is_http(store.location) and store.exists()
    with side_job(settings, store.location if reuse else None) as job:
        listing = list_query_items(job, location)
        if listing.dim != (None if model else searcher.index.dim):
            raise UsageError("The queries must hold what the index was built from: images, or vectors of its length.")
        if model and (not reuse or find_pending(job, listing, model).count):
            return encode(searcher.folder / MODEL_FOLDER, images_of(listing), job.embed_options(listing))[0]
        found = collect_items(job, listing, model)
        if found.rejected:
            log.warning("%d of the queries are unusable, and are left out.", found.rejected)
        return Encoded(found.table(*LEVELS), found.vectors.keys(), found.vectors.take(np.arange(found.count)))


@contextmanager
def side_job(settings: Settings, store: str | None) -> Iterator[Job]:
    """A job that only reads `store` or, without one, has a store that lasts no longer than it does."""
    with tempfile.TemporaryDirectory(prefix="lookalike-") as folder:
        own = settings.model_copy(update={"store": store or folder, "keep_columns": []})
        with Job(own, read_only=store is not None) as job:
            yield job


def images_of(listing: Listing) -> pa.Table:
    """`address`, and the classes, of each listed row that names an image."""
    listed = pq.read_table(listing.path).sort_by("id")
    if problems := len(listed) - listed["problem"].null_count:
        log.warning("%d rows have no usable image, and are left out.", problems)
    listed = listed.filter(pc.field("problem").is_null())
    return listed.select(LEVELS).append_column("address", addresses_of(listed))


def encode(folder: Path, images: pa.Table, options: EmbedOptions) -> tuple[Encoded, float]:
    """Embed the `address` column on the path that a reindex takes. Also returns images per second, once warm."""
    from lookalike.embedding.pipeline import Embedder

    addresses = images["address"].to_pylist()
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
    vectors = apply_head(load_head(folder), found.vectors)
    return Encoded(images.drop_columns("address"), keys_of(found.hashes), vectors).where(usable), rate


def trained_keys(folders: Sequence[Path]) -> NDArray[np.uint64]:
    """The content keys that any of these models was trained on."""
    paths = [path for folder in folders if (path := folder / TRAINED_ON_FILE).exists()]
    return np.concatenate([np.empty(0, np.uint64), *(keys_of(from_arrow(pq.read_table(at)["hash"])) for at in paths)])


def classes_of(table: pa.Table) -> Classes:
    return dict(zip(table.column_names, table.columns, strict=True))


def count_queries(kind: QueryKind, result: Evaluation, asked: Encoded, trained_on: int) -> QueryInfo:
    if not result.used:
        trained = f", and {trained_on:,} more were trained on" if trained_on else ""
        raise UsageError(
            f"Expected queries whose label or category some other image has, found none among {len(asked.keys):,}"
            f"{trained}. Give labelled --queries; for folders, add --labels folder."
        )
    used = next(iter(result.used.values()))
    return QueryInfo(kind, used, len(asked.keys) - used, trained_on)
