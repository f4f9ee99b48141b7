"""Putting the gate's label queries to one model or to two."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lookalike.index.exact import exact_search
from lookalike.plan.items import Items
from lookalike.quality.breakdown import break_down
from lookalike.quality.labels import Ranking, Search
from lookalike.quality.metrics import QUERIES_FOR_A_TIE
from lookalike.quality.queries import Rows, Subject, altered_queries, as_encoded, fetch_matching, labelled_queries
from lookalike.quality.trained_on import learnt_from_scenes
from lookalike.records.breakdown import Breakdown
from lookalike.records.manifest import LabelRecall, QueryInfo, QueryKind
from lookalike.settings.gate import GateSettings

_ALTERED_QUERIES = 1000


@dataclass(frozen=True)
class View:
    """A catalogue, and its held-out queries if any, as one model sees them."""

    items: Items
    queries: Items | None


@dataclass(frozen=True)
class Answers:
    kind: QueryKind
    origin: Items
    rows: Rows
    """The queries, as rows of `origin`."""
    rankings: list[Ranking]
    """One for each view."""
    trained_on: int
    breakdown: Breakdown | None

    @property
    def level(self) -> str:
        """The finest level at which any query has a match."""
        first = self.rankings[0]
        return next((level for level in first.right if first.used(level)), next(iter(first.right)))

    def yardstick(self) -> LabelRecall | None:
        recall = self.rankings[0].metrics().get("label")
        return LabelRecall(self.kind, self.rankings[0].used("label"), recall) if recall else None

    def info(self) -> QueryInfo:
        used = self.rankings[0].used(self.level)
        return QueryInfo(self.kind, used, len(self.rows) - used, self.trained_on)


def ask(views: Sequence[View], limits: GateSettings, search: Search | None = None) -> Answers | None:
    """Label recall's queries: held-out ones, else a stable sample of the catalogue. None where nothing has a label.

    Without `search`, each view is searched exactly. Two views are a rollout, which must be judged somehow, so without
    usable labels it asks with altered copies, unless a model learnt from the like.
    """
    subjects = [_subject(view, search) for view in views]
    origin = views[0].queries or views[0].items
    queries = labelled_queries(subjects, limits.sample_queries, limits.near_copy)
    rankings = queries.rank()
    if len(views) > 1 and queries.need_stand_ins(rankings[0]):
        origin = views[0].items
        queries = altered_queries(subjects, _ALTERED_QUERIES, partial(_fetch_unchanged, origin), origin.options)
        rankings = queries.rank()
    if not (len(queries.rows) or queries.trained_on):
        return None
    breakdown = break_down(subjects[0], queries, rankings)
    return Answers(queries.kind, origin, queries.rows, rankings, queries.trained_on, breakdown)


def lacks_real_evidence(views: Sequence[View], answers: Answers | None) -> bool:
    """Whether a model learnt from scenes, and too few real photos of known products were held out to judge it.

    Queries that someone gave are judged however few they are. The catalogue's spare photos may be a mere handful.
    """
    if not any(learnt_from_scenes(_model_folder(view)) for view in views):
        return False
    return not answers or answers.rankings[0].used("label") < (1 if answers.kind == "held-out" else QUERIES_FOR_A_TIE)


def _fetch_unchanged(items: Items, rows: Rows) -> Iterator[tuple[int, bytes]]:
    table = items.take(rows)
    table = table.select(["content_hash"]).append_column("address", items.addresses(table["id"]))
    return fetch_matching(items.options.fetch, table, rows)


def _subject(view: View, search: Search | None) -> Subject:
    items = view.items
    search = search or (lambda queries, k: exact_search(queries, items.vectors, k, items.options.device))
    if view.queries:
        return Subject.of(_model_folder(view), as_encoded(items, "id"), as_encoded(view.queries), search)
    return Subject(_model_folder(view), as_encoded(items), None, search)


def _model_folder(view: View) -> Path | None:
    items = view.items
    return items.vectors.store.models.local_folder(items.model.fingerprint) if items.model else None
