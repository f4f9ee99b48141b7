"""Putting a candidate through the gate. It is judged from its files, loaded as a consumer loads them."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lookalike.files import storage
from lookalike.files.locations import join
from lookalike.index.build import held_out_recall
from lookalike.index.exact import exact_search
from lookalike.index.reader import IndexReader
from lookalike.progress import log
from lookalike.records.manifest import ITEMS_FILE, MODEL_FOLDER, REJECTED_FILE, Finding, Gate, Manifest
from lookalike.steps.asking import Answers, View, ask, fetch_unchanged, stable_sample
from lookalike.steps.candidate import Candidate
from lookalike.steps.items import Items
from lookalike.steps.job import Job
from lookalike.store import versions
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


def judge(job: Job, candidate: Candidate, queries: Items | None, queries_uri: str | None, old: Seen | None) -> Verdict:
    """`old` is what the live model sees, and makes this a rollout."""
    settings, items = job.settings, candidate.items
    # A sample and a full catalogue differ by design, so neither is the other's yardstick.
    live = job.live if job.live and job.live.sample == settings.sample else None
    index = IndexReader(candidate.folder, candidate.index, transient=True)
    with job.connect() as db:
        changes = coverage.compare(db, candidate.folder, _live_tables(job, live) if live else None)
        counts = integrity.check_counts(db, candidate.folder, index, items.listing.count)
    findings = [*coverage.check_coverage(changes, settings), counts]
    if not counts.passed:  # Nothing more can be measured on rows that don't line up.
        return Verdict(Gate(findings, {}, live.gate.metrics if live else {}, None), changes, None)

    findings += _check_vectors(job, candidate, index)
    index_recall = held_out_recall(index, candidate.state)
    findings.append(recall.check_index_recall(index_recall, settings.min_index_recall, live))

    views = [View(items, queries, index.search)]
    if old:  # Exact search on both sides, so that only the models differ.
        views = [_exact_view(job, seen) for seen in (Seen(items, queries), old)]
    answers = ask(job, views) if queries or not queries_uri or old else None
    ranking = answers.rankings[0] if answers else None
    if queries and not (answers and answers.info().used):
        log.warning("No held-out query has a label that the catalogue has too, so label recall was not measured.")
    findings += recall.check_label_floor(ranking, settings)
    live_metrics = live.gate.metrics if live else {}
    if old:
        before = answers.rankings[1] if answers else None
        findings += recall.check_rollout(ranking, before, answers.level if answers else "label", settings)
        live_metrics = before.metrics() if before else {}
    elif live:
        findings += recall.check_label_drop(ranking, answers.kind if answers else None, queries_uri, live, settings)
    findings.append(recall.check_hold(bool(job.release and job.release.held)))

    metrics = {"index": {"recall@10": round(index_recall, 4)}} | (ranking.metrics() if ranking else {})
    accepted = sorted({each.check for each in findings if not each.passed and each.check in settings.accept})
    return Verdict(
        Gate(findings, metrics, live_metrics, answers.info() if answers else None, accepted), changes, answers
    )


def _exact_view(job: Job, seen: Seen) -> View:
    search = partial(exact_search, device=job.settings.device)
    return View(seen.items, seen.queries, lambda queries, k: search(queries, seen.items.vectors, k))


def _live_tables(job: Job, live: Manifest) -> Path:
    folder = job.scratch()
    for name in (ITEMS_FILE, REJECTED_FILE):
        storage.copy(join(versions.folder_of(job.store, live.version), name), str(folder / name))
    return folder


def _check_vectors(job: Job, candidate: Candidate, index: IndexReader) -> list[Finding]:
    items = candidate.items
    rows = stable_sample(items.vectors.keys(), _CHECKED_VECTORS)
    findings = integrity.check_vectors(index, rows, items.vectors.take(rows), job.settings.max_mean_cosine)
    if items.model:
        from lookalike.embedding.encoder import Encoder

        images = dict(fetch_unchanged(job, items, rows[:_FRESH_IMAGES]))
        encoder = Encoder(candidate.folder / MODEL_FOLDER, job.settings.device)
        findings.append(integrity.check_fresh(index, list(images), encoder.images(list(images.values()))))
    return findings
