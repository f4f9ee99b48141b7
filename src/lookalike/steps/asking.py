"""Choosing the gate's label queries, and putting them to one model or to two."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lookalike.embedding.images import content_hash
from lookalike.files import storage
from lookalike.files.fetch import Fetched, Fetcher
from lookalike.records.manifest import QueryInfo, QueryKind, Yardstick
from lookalike.records.model import TRAINED_ON_FILE, ModelInfo
from lookalike.steps.items import Items
from lookalike.steps.job import Job
from lookalike.store import models
from lookalike.store.hashes import from_arrow, keys_of
from lookalike.validation.altering import altered_copy
from lookalike.validation.labels import Classes, Ranking, Search, Side, rank

_LEVELS = ("label", "category")
_ALTERED_QUERIES = 1000


@dataclass(frozen=True)
class View:
    """A catalogue, and its held-out queries if any, as one model sees them."""

    items: Items
    queries: Items | None
    search: Search


@dataclass(frozen=True)
class Answers:
    kind: QueryKind
    origin: Items
    rows: NDArray[np.int64]
    """The queries, as rows of `origin`."""
    rankings: list[Ranking]
    """One for each view."""
    trained_on: int

    @property
    def level(self) -> str:
        """The finest level at which any query has a match."""
        first = self.rankings[0]
        return next((level for level in first.right if first.used(level)), next(iter(first.right)))

    def yardstick(self) -> Yardstick | None:
        recall = self.rankings[0].metrics().get("label")
        return Yardstick(self.kind, self.rankings[0].used("label"), recall) if recall else None

    def info(self) -> QueryInfo:
        used = self.rankings[0].used(self.level)
        return QueryInfo(self.kind, used, len(self.rows) - used, self.trained_on)


def ask(job: Job, views: Sequence[View]) -> Answers | None:
    """Label recall's queries: held-out ones, else a stable sample of the catalogue. None where nothing has a label.

    Two views are a rollout, which must be judged somehow, so without usable labels it asks with altered copies.
    """
    answers = _ask_labelled(job, views)
    unjudged = answers is None or not (answers.info().used or answers.trained_on)
    return _ask_altered(job, views) if unjudged and len(views) > 1 else answers


def _ask_labelled(job: Job, views: Sequence[View]) -> Answers | None:
    held_out = views[0].queries is not None
    origins = [view.queries or view.items for view in views]
    table = origins[0].table(*_LEVELS)
    labelled = np.flatnonzero(pc.or_(table["label"].is_valid(), table["category"].is_valid()))
    if not len(labelled):
        return None
    keys = origins[0].vectors.keys()
    rows = labelled[~np.isin(keys[labelled], _trained_on(job, views))]
    trained_on = len(labelled) - len(rows)
    if not held_out:
        rows = stable_sample(keys, job.settings.sample_queries, rows)
    rows_by_view = _in_every(origins, rows)
    sides = [
        Side(view.search, view.items.vectors.keys(), _classes(view.items.table(*_LEVELS)), origin.vectors.take(own))
        for view, origin, own in zip(views, origins, rows_by_view, strict=True)
    ]
    rows = rows_by_view[0]
    # A tuned model puts different shots of one product very close on purpose, so it can't tell what is a copy.
    by_bytes_only = held_out or all(len(_trained_on(job, [view])) for view in views)
    rankings = rank(sides, keys[rows], _classes(table.take(rows)), None if by_bytes_only else job.settings.near_copy)
    return Answers("held-out" if held_out else "catalogue-sample", origins[0], rows, rankings, trained_on)


def _ask_altered(job: Job, views: Sequence[View]) -> Answers | None:
    from lookalike.embedding.encoder import Encoder

    items, keys = views[0].items, views[0].items.vectors.keys()
    untrained = np.flatnonzero(~np.isin(keys, _trained_on(job, views)))
    rows, pictures = [], []
    for row, data in fetch_unchanged(job, items, stable_sample(keys, _ALTERED_QUERIES, untrained)):
        rows.append(row)
        pictures.append(altered_copy(data, int(keys[row]), job.embed_options().max_pixels))
    if not rows:
        return None
    sides = []
    for view in views:
        assert view.items.model is not None
        encoder = Encoder(models.local_folder(job.store, view.items.model.fingerprint), job.settings.device)
        gallery = view.items.vectors.keys()
        sides.append(Side(view.search, gallery, {"source": pa.chunked_array([gallery])}, encoder.images(pictures)))
    # An altered copy has other bytes than its source, so it must not be given the source's key.
    rankings = rank(sides, ~keys[rows], {"source": pa.chunked_array([keys[rows]])}, None)
    return Answers("altered-copies", items, np.array(rows), rankings, len(keys) - len(untrained))


def stable_sample(keys: NDArray[np.uint64], count: int, rows: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
    """Up to `count` of `rows`, each of different content. Content decides, so the sample barely moves overnight."""
    keys = keys if rows is None else keys[rows]
    low = np.arange(len(keys))
    if len(keys) > 64 * count:
        low = np.flatnonzero(keys <= np.partition(keys, 64 * count)[64 * count])
    chosen = low[np.unique(keys[low], return_index=True)[1][:count]]
    return chosen if rows is None else rows[chosen]


def fetch_unchanged(job: Job, items: Items, rows: NDArray[np.int64]) -> Iterator[tuple[int, bytes]]:
    """The images of those `rows` that can be fetched and still have the bytes that were embedded."""
    table = items.take(rows)
    fetched = Fetcher(job.fetch_options(items.listing)).fetch_many(items.addresses(table["id"]).to_pylist())
    for row, expected, image in zip(rows.tolist(), table["content_hash"].to_pylist(), fetched, strict=True):
        if isinstance(image, Fetched) and content_hash(image.data) == expected:
            yield row, image.data


def _classes(table: pa.Table) -> Classes:
    return {level: table[level] for level in _LEVELS}


def _in_every(origins: Sequence[Items], rows: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Those of the first origin's `rows` that every origin has, as rows of each."""
    if len(origins) == 1:
        return [rows]
    ids = origins[0].take(rows)["id"]
    found = [pc.index_in(ids, origin.table("id")["id"]).fill_null(-1).to_numpy() for origin in origins]
    return [each[np.min(found, axis=0) >= 0].astype(np.int64) for each in found]


def _trained_on(job: Job, views: Sequence[View]) -> NDArray[np.uint64]:
    def keys(model: ModelInfo) -> NDArray[np.uint64]:
        try:
            document = storage.read_bytes(job.store.at("models", model.fingerprint, TRAINED_ON_FILE))
        except FileNotFoundError:
            return np.empty(0, np.uint64)
        return keys_of(from_arrow(pq.read_table(io.BytesIO(document))["hash"]))

    return np.concatenate([np.empty(0, np.uint64), *(keys(view.items.model) for view in views if view.items.model)])
