"""Which queries a model is judged on, and what counts as a query's copy: for the gate, `evaluate` and `compare`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lookalike.embedding.options import EmbedOptions
from lookalike.errors import UsageError
from lookalike.images.decoding import ImageError, content_hash
from lookalike.io.fetch import Fetched, Fetcher, FetchOptions
from lookalike.plan.items import Items
from lookalike.quality.altering import altered_copy
from lookalike.quality.evaluation import Evaluation, evaluate
from lookalike.quality.labels import Classes, Ranking, Search, Side, rank
from lookalike.quality.products import products_named, products_of
from lookalike.quality.trained_on import learnt_from_scenes, read_trained_on
from lookalike.records.manifest import QueryInfo, QueryKind
from lookalike.store.hashes import keys_of
from lookalike.store.item_table import take_rows

LEVELS = ("label", "category")

Rows = NDArray[np.int64]
Keys = NDArray[np.uint64]


@dataclass(frozen=True)
class Encoded:
    """Images as one model sees them."""

    table: pa.Table
    """Has a column for each of `LEVELS`."""
    keys: Keys
    vectors: Callable[[Rows], NDArray[np.float32]]

    def labelled(self, labels: pa.ChunkedArray) -> Self:
        return replace(self, table=self.table.drop_columns("label").append_column("label", labels))

    def vectors_of(self, keys: Keys) -> NDArray[np.float32]:
        rows = np.flatnonzero(np.isin(self.keys, keys))
        rows = rows[np.argsort(self.keys[rows], kind="stable")]
        return self.vectors(rows[np.searchsorted(self.keys[rows], keys)])


@dataclass(frozen=True)
class Subject:
    """A model under test: its folder, unless the vectors were supplied, and what it makes of the images."""

    model: Path | None
    gallery: Encoded
    held_out: Encoded | None
    search: Search

    @classmethod
    def of(cls, model: Path | None, gallery: Encoded, held_out: Encoded | None, search: Search) -> Self:
        """With both labelled by product. Held-out queries may name items, so the gallery then needs its `id`."""
        if held_out:
            names = held_out.table["label"]
            held_out = held_out.labelled(pc.coalesce(products_named(names, gallery.table), names))
            gallery = gallery.labelled(products_of(gallery.table))
        return cls(model, gallery, held_out, search)


@dataclass(frozen=True)
class QuerySet:
    """The same queries, ready to be put to each subject."""

    kind: QueryKind
    rows: Rows
    """Of the first subject's held-out queries if `kind` says so, else of its gallery."""
    keys: Keys
    classes: Classes
    sides: list[Side]
    near_copy: float | None
    trained_on: int
    """How many rows were left out because some subject was trained on them."""
    real_only: bool = False
    """Some subject learnt from scenes or altered copies, so it would do well on more of them whatever it is worth."""

    def rank(self) -> list[Ranking]:
        return rank(self.sides, self.keys, self.classes, self.near_copy)

    def need_stand_ins(self, ranking: Ranking) -> bool:
        """Whether the labels give nothing to ask. Queries that were trained on are no excuse for easier ones."""
        return not (self.trained_on or self.real_only or any(map(ranking.used, self.classes)))

    def evaluate(self) -> tuple[QueryInfo, list[Evaluation]]:
        results = evaluate(self.sides, self.keys, self.classes, self.near_copy)
        if not (used := next(iter(results[0].used.values()), 0)):
            trained = f", and {self.trained_on:,} more were trained on" if self.trained_on else ""
            raise UsageError(
                f"Expected queries whose label or category some other image has, found none among {len(self.rows):,}"
                f"{trained}. Give labelled --queries; for folders, add --labels folder."
            )
        return QueryInfo(self.kind, used, len(self.rows) - used, self.trained_on), results


def labelled_queries(subjects: Sequence[Subject], sample: int, near_copy: float) -> QuerySet:
    """The held-out queries, else a stable `sample` of the gallery: those that have a class, and that no model saw."""
    held_out = subjects[0].held_out is not None
    origins = [subject.held_out or subject.gallery for subject in subjects]
    table = origins[0].table.select(LEVELS)
    keys = origins[0].keys
    trained = [keys_of(read_trained_on(subject.model)) for subject in subjects]
    labelled = np.flatnonzero(pc.or_(*(column.is_valid() for column in table.columns)))
    rows = labelled[~np.isin(keys[labelled], np.concatenate(trained))]
    trained_on = len(labelled) - len(rows)
    if not held_out:
        rows = stable_sample(keys, sample, rows)
    for origin in origins[1:]:
        rows = rows[np.isin(keys[rows], origin.keys)]
    sides = [
        Side(subject.search, subject.gallery.keys, _classes(subject.gallery.table), origin.vectors_of(keys[rows]))
        for subject, origin in zip(subjects, origins, strict=True)
    ]
    # A tuned model puts different shots of one product very close on purpose, so it can't tell what is a copy.
    by_bytes_only = held_out or all(len(each) for each in trained)
    kind: QueryKind = "held-out" if held_out else "catalogue-sample"
    classes = _classes(take_rows(table, rows))
    real_only = any(learnt_from_scenes(subject.model) for subject in subjects)
    return QuerySet(kind, rows, keys[rows], classes, sides, None if by_bytes_only else near_copy, trained_on, real_only)


def altered_queries(
    subjects: Sequence[Subject],
    sample: int,
    fetch: Callable[[Rows], Iterable[tuple[int, bytes]]],
    options: EmbedOptions,
) -> QuerySet:
    """Altered copies of a stable `sample` of the first gallery, each of which must find its `source`."""
    from lookalike.model.encoder import Encoder

    keys = subjects[0].gallery.keys
    trained = keys_of(np.concatenate([read_trained_on(subject.model) for subject in subjects]))
    untrained = np.flatnonzero(~np.isin(keys, trained))
    pictures = {}
    for row, data in fetch(stable_sample(keys, sample, untrained)):
        try:
            pictures[row] = altered_copy(data, int(keys[row]), options.max_pixels)
        except ImageError:  # Its vector was stored under a higher limit on pixels, or by another decoder.
            continue
    sides = []
    for subject in subjects:
        assert subject.model is not None
        vectors = Encoder(subject.model, options.device, options.precision).images(list(pictures.values()))
        gallery = subject.gallery.keys
        sides.append(Side(subject.search, gallery, {"source": pa.chunked_array([gallery])}, vectors))
    rows = np.array(list(pictures), np.int64)
    sources = {"source": pa.chunked_array([keys[rows]])}
    # An altered copy has other bytes than its source, so it must not be given the source's key.
    return QuerySet("altered-copies", rows, ~keys[rows], sources, sides, None, len(keys) - len(untrained))


def as_encoded(items: Items, *more: str) -> Encoded:
    return Encoded(items.table(*LEVELS, *more), items.vectors.keys(), items.vectors.take)


def fetch_matching(options: FetchOptions, table: pa.Table, rows: Rows) -> Iterator[tuple[int, bytes]]:
    """`table` has the `address` and `content_hash` of each of `rows`."""
    fetched = Fetcher(options).fetch_many(table["address"].to_pylist())
    for row, expected, image in zip(rows.tolist(), table["content_hash"].to_pylist(), fetched, strict=True):
        if isinstance(image, Fetched) and content_hash(image.data) == expected:
            yield row, image.data


def stable_sample(keys: Keys, count: int, rows: Rows | None = None) -> Rows:
    """Up to `count` of `rows`, each of different content. Content decides, so the sample barely moves overnight."""
    keys = keys if rows is None else keys[rows]
    low = np.arange(len(keys))
    if len(keys) > 64 * count:
        low = np.flatnonzero(keys <= np.partition(keys, 64 * count)[64 * count])
    chosen = low[np.unique(keys[low], return_index=True)[1][:count]]
    return chosen if rows is None else rows[chosen]


def _classes(table: pa.Table) -> Classes:
    return {level: table[level] for level in LEVELS}
