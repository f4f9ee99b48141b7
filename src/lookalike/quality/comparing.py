"""Several models on one sample of a catalogue, searched exactly, before anyone pays for a backfill."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lookalike.catalogue.listing import Listing
from lookalike.embedding.options import EmbedOptions
from lookalike.errors import UsageError
from lookalike.index.exact import exact_search
from lookalike.index.vectors import ArrayVectors
from lookalike.io.workspace import Workspace
from lookalike.model.sources import Resolved, resolve_model
from lookalike.plan.ledger import Ledgers
from lookalike.plan.listing import list_items, sample_listing
from lookalike.plan.queries import list_query_items
from lookalike.progress import log
from lookalike.quality.evaluating import encode, images_of, side_ledgers
from lookalike.quality.evaluation import Evaluation
from lookalike.quality.products import products_named
from lookalike.quality.queries import Subject, altered_queries, fetch_matching, labelled_queries
from lookalike.records.manifest import QueryInfo
from lookalike.records.model import Fit, ModelInfo
from lookalike.settings import Settings
from lookalike.settings.run import NO_QUERIES
from lookalike.store import models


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
    with side_ledgers(settings, settings.location("store") if settings.store else None) as ledgers:
        workspace, settings = ledgers.workspace, settings.model_copy(update={"keep_columns": []})
        listing = _require_images(list_items(ledgers, settings.location("catalogue"), settings)[0])
        resolved = [_resolve(ledgers, name, fit or settings.fit) for name in names]
        images = images_of(sample_listing(workspace, listing, size))
        held_out = None
        asked = None
        if settings.queries and settings.queries != NO_QUERIES:
            held_out = _require_images(list_query_items(ledgers, settings.queries, settings))
            asked = images_of(sample_listing(workspace, _answerable(workspace, held_out, images), size))
        options = ledgers.options.allowing([*listing.allow, *(held_out.allow if held_out else ())])
        subjects, rates = zip(*(_subject(model, images, asked, options) for model in resolved), strict=True)
        gallery = subjects[0].gallery.table
        queries = labelled_queries(subjects, size, settings.near_copy)
        if not held_out and queries.need_stand_ins(queries.rank()[0]):
            queries = altered_queries(
                subjects, size, lambda rows: fetch_matching(options.fetch, gallery.take(rows), rows), options
            )
    info, results = queries.evaluate()
    contenders = [Contender(*each) for each in zip((model.info for model in resolved), rates, results, strict=True)]
    return Comparison(len(gallery), info, contenders)


def _subject(model: Resolved, images: pa.Table, asked: pa.Table | None, options: EmbedOptions) -> tuple[Subject, float]:
    """Also gives the model's images per second."""
    log.info("Embedding %s images with %s", f"{len(images) + len(asked or ()):,}", model.info.name)
    gallery, rate = encode(model.folder, images, options)
    held_out = None if asked is None else encode(model.folder, asked, options)[0]
    vectors = ArrayVectors(gallery.vectors(np.arange(len(gallery.keys))))
    subject = Subject.of(
        model.folder, gallery, held_out, lambda query, k: exact_search(query, vectors, k, options.device)
    )
    return subject, round(rate, 1)


def _require_images(listing: Listing) -> Listing:
    if listing.dim:
        raise UsageError("Comparing models needs images, and this catalogue brings its own vectors.")
    return listing


def _resolve(ledgers: Ledgers, name: str, fit: Fit | None) -> Resolved:
    if models.is_fingerprint(name):
        if not ledgers.snapshot.store.models.find(name):
            raise UsageError(f"{name} is the fingerprint of a stored model. Give the --store that holds it.")
        name = str(ledgers.snapshot.store.models.local_folder(name))
    return resolve_model(name, fit, ledgers.workspace.scratch())


def _answerable(workspace: Workspace, queries: Listing, gallery: pa.Table) -> Listing:
    """The queries whose product is in the sample, since a small sample holds few of a large catalogue's."""
    listed = pq.read_table(queries.path)
    kept = listed.filter(products_named(listed["label"], gallery).is_valid())
    if not len(kept) and gallery["label"].null_count == len(gallery):
        kept = listed.filter(pc.field("category").isin(gallery["category"].drop_null()))
    if not len(kept):
        raise UsageError("No query has a label that the sample has. Raise --sample; for folders, add --labels folder.")
    answerable = replace(queries, path=workspace.scratch() / "answerable.parquet", count=len(kept))
    pq.write_table(kept, answerable.path)
    return answerable
