"""Putting a candidate through the gate. It is judged from its files, loaded as a consumer loads them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lookalike.errors import LookalikeError
from lookalike.gate import coverage, integrity, memory, recall
from lookalike.gate.candidate import Candidate, changes_model
from lookalike.gate.changes import write_changes
from lookalike.gate.label_queries import Answers, View, ask, lacks_real_evidence
from lookalike.gate.verifying import History, verify_vectors
from lookalike.index.build import held_out_recall
from lookalike.index.reader import IndexReader
from lookalike.io.workspace import Workspace
from lookalike.model.head import apply_head, load_head
from lookalike.model.identity import check_fingerprint
from lookalike.plan.items import Items
from lookalike.plan.queries import QuerySource
from lookalike.progress import log
from lookalike.quality.queries import stable_sample
from lookalike.records.manifest import MODEL_FOLDER, FileInfo, Finding, Gate, Manifest, RuleName
from lookalike.records.model import TRAINING_FILE
from lookalike.settings import Settings
from lookalike.settings.gate import GateSettings
from lookalike.store.expiry import note_queries
from lookalike.store.snapshot import Snapshot

_CHECKED_VECTORS = 64


@dataclass(frozen=True)
class Verdict:
    gate: Gate
    changes: coverage.Changes
    answers: Answers | None
    files: dict[str, FileInfo]
    """What was judged, which is what must go live."""
    queries_uri: str | None
    live_items: Items | None
    """In a rollout, the catalogue as the live model sees it."""


def judge(
    workspace: Workspace,
    snapshot: Snapshot,
    settings: Settings,
    candidate: Candidate,
    source: QuerySource,
    views: Sequence[View],
    history: History,
) -> Verdict:
    """`views` are what the candidate's model sees and, in a rollout, what the live one does."""
    items = candidate.items
    queries = views[0].queries
    if queries:
        note_queries(candidate.state, queries.table("content_hash"))
    files = candidate.describe_files()
    baseline = coverage.Baseline.of(snapshot, settings.sample, items.listing.export)
    live = snapshot.live if baseline else None
    live_metrics = live.gate.metrics if live else {}
    index = IndexReader(candidate.folder, candidate.index, transient=True)
    with workspace.connect() as db:
        changes = coverage.compare(db, candidate.folder, baseline, has_copies=candidate.index.copies > 0)
        write_changes(db, candidate.folder, changes)
        soundness = [integrity.check_counts(db, candidate.folder, index, items.listing.count), *_check_model(items)]
    findings = [*coverage.check_coverage(changes, items.stale, settings), *soundness]
    if not all(finding.passed for finding in soundness):  # Nothing more can be measured with these files.
        return Verdict(Gate(findings, {}, live_metrics, None), changes, None, files, source.uri, None)

    vector_findings, not_run = _check_vectors(snapshot, candidate, index, history, settings)
    findings += vector_findings
    if baseline and not (baseline.items and baseline.rejected):
        not_run.append("The live version's tables are damaged, so its items were compared by their number alone.")
    index_recall = held_out_recall(index, candidate.state)
    findings.append(recall.check_index_recall(index_recall, settings.min_index_recall, live))

    answers = ask(views[:1], settings, index.search)
    yardstick = answers.yardstick() if answers else None
    if queries and queries.rejected:
        not_run.append(f"{queries.rejected:,} of {queries.listing.count:,} held-out queries could not be read or used.")
    if queries and not yardstick and answers and answers.trained_on:
        not_run.append(f"The model was trained on {answers.trained_on:,} of the queries, and no other has a match.")
    elif queries and not yardstick:
        not_run.append("No held-out query has a label that the catalogue has too, so label recall was not measured.")
    findings += recall.check_label_floor(answers.rankings[0] if answers else None, settings)
    if source.lost and live and source.lost == live.queries:
        findings.append(recall.queries_lost(source.lost))
    elif live and live.gate.yardstick and changes.relabelled and not (queries and yardstick is None):
        not_run.append("The labels mean something else now, so label recall was not compared with the live version's.")
        live_metrics = {}
    elif live and live.gate.yardstick:
        # This is about the catalogue, so in a rollout too it is the live model that is asked.
        asked = ask(views[1:], settings) if views[1:] else answers
        now = asked.yardstick() if asked else None
        growth = items.count / live.counts.indexed
        findings += recall.check_label_drop(now, live.gate.yardstick, source.uri == live.queries, growth, settings)
    if live and yardstick and "label" in live_metrics and source.uri != live.queries and not views[1:]:
        not_run.append("The queries have changed, so label recall was not compared with the live version's.")
        live_metrics = {"index": live_metrics["index"]}

    if views[1:]:  # Exact search on both sides, so that only the models differ.
        answers = ask(views, settings)
        live_metrics = answers.rankings[1].metrics() if answers else {}
    is_new_model = not snapshot.live or changes_model(snapshot.live, items)
    lacks_evidence = is_new_model and lacks_real_evidence(views, answers)
    if unproven := lacks_evidence and not {"rollout", "rollout.loss"} & {*settings.accept}:
        not_run.append(recall.no_real_evidence(settings))
    elif lacks_evidence:  # The refusal that was accepted beforehand, so that the release records it.
        findings += recall.check_rollout(None, "label", settings)
    elif views[1:]:
        rankings = answers.rankings if answers else None
        findings += recall.check_rollout(rankings, answers.level if answers else "label", settings)
    elif not snapshot.live and (candidate.folder / MODEL_FOLDER / TRAINING_FILE).exists():
        not_run.append(
            "No version is live, so the tuned model was compared with none. `lookalike compare` can do that."
        )
    if snapshot.live and is_new_model and not views[1:]:
        findings.append(recall.live_model_lost(str(snapshot.live.fingerprint)))
    findings.append(recall.check_hold(bool(snapshot.release and snapshot.release.held)))

    metrics = {"index": {"recall@10": round(index_recall, 4)}} | (answers.rankings[0].metrics() if answers else {})
    gate = Gate(findings, metrics, live_metrics, answers.info() if answers else None, [], yardstick, not_run=not_run)
    gate = replace(
        gate, renaming=changes.renaming(), breakdown=answers.breakdown if answers else None, unproven=unproven
    )
    if live:
        if changes.relabelled:
            live = replace(live, gate=replace(live.gate, yardstick=None))
        gate = _with_memory(settings, gate, candidate, live, source.uri, is_rollout=len(views) > 1)
    for line in filter(None, [gate.renaming, *not_run]):
        log.warning("%s", line)
    return Verdict(
        gate.accepting(settings.accept), changes, answers, files, source.uri, views[1].items if views[1:] else None
    )


def _with_memory(
    limits: GateSettings, gate: Gate, candidate: Candidate, live: Manifest, queries_uri: str | None, *, is_rollout: bool
) -> Gate:
    peaks = memory.remember(live, limits)
    now = gate.yardstick
    then = live.gate.yardstick
    findings = [*gate.findings, *memory.check_size(peaks, candidate.index, limits)]
    is_comparable = bool(now and then and now.kind == then.kind and queries_uri == live.queries)
    if now and is_rollout and now.kind != "held-out":
        is_comparable = False  # Each model is asked with the catalogue images that it was not trained on.
    if now and is_comparable:
        name: RuleName = "rollout.drop" if is_rollout else "label-recall.drop"
        findings += memory.check_recall(peaks, now, candidate.index, name)
    return replace(gate, findings=findings, memory=memory.handed_on(peaks, findings, is_comparable))


def _check_model(items: Items) -> list[Finding]:
    if not items.model:
        return []
    passed, value = True, items.model.fingerprint
    try:
        check_fingerprint(items.folder / MODEL_FOLDER, items.model.fingerprint, just_hashed=True)
    except LookalikeError:
        passed, value = False, "other weights or settings"
    return [Finding("integrity", "The model's files against its fingerprint", passed, value, items.model.fingerprint)]


def _check_vectors(
    snapshot: Snapshot, candidate: Candidate, index: IndexReader, history: History, limits: GateSettings
) -> tuple[list[Finding], list[str]]:
    """The stored vectors against the reference, and the index against the stored vectors."""
    items = candidate.items
    keys = candidate.items.vectors.keys()
    rows = stable_sample(keys, _CHECKED_VECTORS)
    findings = []
    not_run = []
    if items.model:
        sample = verify_vectors(snapshot, items, history, limits.tolerated_images)
        findings, not_run = sample.findings, sample.not_run
        if len(sample.rows):
            fresh = apply_head(load_head(items.folder / MODEL_FOLDER), sample.vectors)
            findings.append(integrity.check_found(index, sample.rows, fresh))
        rows = np.concatenate([rows, sample.rows[~np.isin(keys[sample.rows], keys[rows])]])
    return [
        *integrity.check_vectors(index, rows, items.vectors.take(rows), limits.max_mean_cosine),
        *findings,
    ], not_run
