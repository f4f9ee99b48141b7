"""Several models on one sample of a catalogue, searched exactly, before anyone pays for a backfill."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lookalike.catalogue.listing import Listing
from lookalike.embedding.images import ImageError, content_hash
from lookalike.embedding.models import Resolved, resolve_model
from lookalike.errors import UsageError
from lookalike.files.fetch import Fetched, Fetcher
from lookalike.index.exact import exact_search
from lookalike.index.vectors import ArrayVectors
from lookalike.progress import log
from lookalike.records.manifest import QueryInfo, QueryKind
from lookalike.records.model import Fit, ModelInfo
from lookalike.settings import Settings
from lookalike.settings.run import NO_QUERIES
from lookalike.steps.evaluating import Encoded, classes_of, count_queries, encode, images_of, side_job, trained_keys
from lookalike.steps.job import Job
from lookalike.steps.listing import list_items, list_query_items, sample_listing
from lookalike.store import models
from lookalike.store.hashes import keys_of
from lookalike.validation.altering import altered_copy
from lookalike.validation.evaluation import Evaluation, evaluate
from lookalike.validation.labels import Side


@dataclass(frozen=True)
class Contender:
    model: ModelInfo
    images_per_s: float
    result: Evaluation


@dataclass(frozen=True)
class Comparison:
    gallery: int
    queries: QueryInfo
    contenders: list[Contender]


def compare_models(settings: Settings, names: list[str], fit: Fit | None, size: int) -> Comparison:
    """Every model gets the same gallery and the same queries, none of which any of them was trained on."""
    with side_job(settings, settings.location("store") if settings.store else None) as job:
        listing = _require_images(list_items(job, settings.location("catalogue"))[0])
        resolved = [_resolve(job, name, fit or settings.fit) for name in names]
        gallery, held_out = images_of(sample_listing(job, listing, size)), None
        queries = gallery[:0]
        kind: QueryKind = "catalogue-sample"
        if settings.queries and settings.queries != NO_QUERIES:
            held_out = _require_images(list_query_items(job, settings.queries))
            kind, queries = "held-out", images_of(sample_listing(job, _answerable(job, held_out, gallery), size))
        elif not _has_matches(gallery):
            kind, (gallery, queries) = "altered-copies", _alter(job, listing, gallery)
        images = pa.concat_tables([gallery, queries])
        images = images.append_column("row", pa.array(np.arange(len(images))))
        runs = []
        for each in resolved:
            log.info("Embedding %s images with %s", f"{len(images):,}", each.info.name)
            runs.append(encode(each.folder, images, job.embed_options(listing, held_out)))
        trained = trained_keys([each.folder for each in resolved])

    rows = reduce(np.intersect1d, (encoded.table["row"].to_numpy() for encoded, _ in runs))
    shared = [_only(encoded, rows) for encoded, _ in runs]
    searched = rows < len(gallery)
    asking = searched if kind == "catalogue-sample" else ~searched
    seen = np.isin(shared[0].table["source"] if kind == "altered-copies" else shared[0].keys, trained)
    sides = [_side(each.where(searched), each.where(asking & ~seen), settings.device) for each in shared]
    asked, near_copy = shared[0].where(asking & ~seen), settings.near_copy if kind == "catalogue-sample" else None
    results = evaluate(sides, asked.keys, classes_of(asked.table), near_copy)
    return Comparison(
        int(searched.sum()),
        count_queries(kind, results[0], asked, int((asking & seen).sum())),
        [
            Contender(each.info, round(rate, 1), result)
            for each, (_, rate), result in zip(resolved, runs, results, strict=True)
        ],
    )


def _require_images(listing: Listing) -> Listing:
    if listing.dim:
        raise UsageError("Comparing models needs images, and this catalogue brings its own vectors.")
    return listing


def _resolve(job: Job, name: str, fit: Fit | None) -> Resolved:
    if models.is_fingerprint(name):
        if not models.find(job.store, name):
            raise UsageError(f"{name} is the fingerprint of a stored model. Give the --store that holds it.")
        name = str(models.local_folder(job.store, name))
    return resolve_model(name, fit, job.scratch())


def _has_matches(gallery: pa.Table) -> bool:
    columns = (gallery[level].drop_null() for level in ("label", "category"))
    return any(len(column.unique()) < len(column) for column in columns)


def _answerable(job: Job, queries: Listing, gallery: pa.Table) -> Listing:
    """The queries whose product is in the sample, since a small sample holds few of a large catalogue's."""
    level = "label" if gallery["label"].null_count < len(gallery) else "category"
    kept = pq.read_table(queries.path, filters=pc.field(level).isin(gallery[level].drop_null()))
    if not len(kept):
        raise UsageError("No query has a label that the sample has. Raise --sample; for folders, add --labels folder.")
    answerable = replace(queries, path=job.scratch() / "answerable.parquet", count=len(kept))
    pq.write_table(kept, answerable.path)
    return answerable


def _alter(job: Job, listing: Listing, gallery: pa.Table) -> tuple[pa.Table, pa.Table]:
    """The gallery and an altered copy of each image, both with the original's content key as their `source`."""
    options, folder = job.embed_options(listing), job.scratch()
    addresses = gallery["address"].to_pylist()
    originals, copies, sources = [], [], []
    for number, image in enumerate(Fetcher(options.fetch).fetch_many(addresses)):
        if not isinstance(image, Fetched):
            continue
        source, path = keys_of(np.array([content_hash(image.data)], "S16"))[0], folder / f"{number}.jpg"
        try:
            path.write_bytes(altered_copy(image.data, int(source), options.max_pixels))
        except ImageError:
            continue
        originals.append(addresses[number])
        copies.append(str(path))
        sources.append(source)
    return pa.table({"source": sources, "address": originals}), pa.table({"source": sources, "address": copies})


def _only(encoded: Encoded, rows: np.ndarray) -> Encoded:
    kept = encoded.where(np.isin(encoded.table["row"], rows))
    return replace(kept, table=kept.table.drop_columns("row"))


def _side(gallery: Encoded, queries: Encoded, device: str) -> Side:
    vectors, classes = ArrayVectors(gallery.vectors), classes_of(gallery.table)
    return Side(lambda asked, k: exact_search(asked, vectors, k, device), gallery.keys, classes, queries.vectors)
