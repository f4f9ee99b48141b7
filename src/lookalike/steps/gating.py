"""Putting a candidate through the gate. It is judged from its files, loaded as a consumer loads them."""

from dataclasses import dataclass
from functools import partial

from lookalike.index.build import held_out_recall
from lookalike.index.exact import exact_search
from lookalike.index.reader import IndexReader
from lookalike.progress import log
from lookalike.records.manifest import MODEL_FOLDER, Finding, Gate
from lookalike.steps.asking import Answers, View, ask, fetch_unchanged, stable_sample
from lookalike.steps.candidate import Candidate
from lookalike.steps.items import Items
from lookalike.steps.job import Job
from lookalike.steps.planning import QuerySource
from lookalike.validation import coverage, integrity, recall

_CHECKED_VECTORS = 64
_FRESH_IMAGES = 8


@dataclass(frozen=True)
class Seen:
    """The catalogue and the held-out queries under one model."""

    items: Items
    queries: Items | None


@dataclass(frozen=True)
class Verdict:
    gate: Gate
    changes: coverage.Changes
    answers: Answers | None


def judge(job: Job, candidate: Candidate, queries: Items | None, source: QuerySource, old: Seen | None) -> Verdict:
    """`old` is what the live model sees, and makes this a rollout."""
    settings, items = job.settings, candidate.items
    # A sample and a full catalogue differ by design, so neither is measured against the other.
    live = job.live if job.live and job.live.sample == settings.sample else None
    live_metrics = live.gate.metrics if live else {}
    index = IndexReader(candidate.folder, candidate.index, transient=True)
    with job.connect() as db:
        changes = coverage.compare(db, candidate.folder, job.live_tables if live else None)
        counts = integrity.check_counts(db, candidate.folder, index, items.listing.count)
    findings = [*coverage.check_coverage(changes, items.stale, settings), counts]
    if not counts.passed:  # Nothing more can be measured on rows that don't line up.
        return Verdict(Gate(findings, {}, live_metrics, None), changes, None)

    findings += _check_vectors(job, candidate, index)
    index_recall = held_out_recall(index, candidate.state)
    findings.append(recall.check_index_recall(index_recall, settings.min_index_recall, live))

    answers = ask(job, [View(items, queries, index.search)])
    yardstick = answers.yardstick() if answers else None
    if queries and not yardstick:
        log.warning("No held-out query has a label that the catalogue has too, so label recall was not measured.")
    findings += recall.check_label_floor(answers.rankings[0] if answers else None, settings)
    if live and source.lost:
        findings.append(recall.queries_lost(source.lost))
    elif live and live.gate.yardstick:
        # This is about the catalogue, so in a rollout too it is the live model that is asked.
        asked = ask(job, [_exact_view(job, old)]) if old else answers
        now = asked.yardstick() if asked else None
        findings += recall.check_label_drop(now, live.gate.yardstick, source.uri == live.queries, settings)
    if old:  # Exact search on both sides, so that only the models differ.
        answers = ask(job, [_exact_view(job, seen) for seen in (Seen(items, queries), old)])
        rankings = answers.rankings if answers else None
        findings += recall.check_rollout(rankings, answers.level if answers else "label", settings)
        live_metrics = rankings[1].metrics() if rankings else {}
    findings.append(recall.check_hold(bool(job.release and job.release.held)))

    metrics = {"index": {"recall@10": round(index_recall, 4)}} | (answers.rankings[0].metrics() if answers else {})
    accepted = sorted({each.check for each in findings if not each.passed and each.check in settings.accept})
    gate = Gate(findings, metrics, live_metrics, answers.info() if answers else None, accepted, yardstick)
    return Verdict(gate, changes, answers)


def _exact_view(job: Job, seen: Seen) -> View:
    search = partial(exact_search, device=job.settings.device)
    return View(seen.items, seen.queries, lambda queries, k: search(queries, seen.items.vectors, k))


def _check_vectors(job: Job, candidate: Candidate, index: IndexReader) -> list[Finding]:
    items = candidate.items
    rows = stable_sample(items.vectors.keys(), _CHECKED_VECTORS)
    findings = integrity.check_vectors(index, rows, items.vectors.take(rows), job.settings.max_mean_cosine)
    if items.model:
        from lookalike.embedding.encoder import Encoder

        images = dict(fetch_unchanged(job, items, rows[:_FRESH_IMAGES]))
        encoder = Encoder(
            candidate.folder / MODEL_FOLDER, job.settings.device, max_pixels=job.embed_options().max_pixels
        )
        findings.append(integrity.check_fresh(index, list(images), encoder.images(list(images.values()))))
    return findings
