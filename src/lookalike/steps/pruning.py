"""Deleting what a store no longer needs."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from lookalike.errors import UsageError
from lookalike.files import storage
from lookalike.records.manifest import MANIFEST_FILE
from lookalike.records.model import ModelInfo
from lookalike.records.summary import PruneSummary
from lookalike.steps.compacting import compact
from lookalike.steps.job import Job
from lookalike.store import models, releases, versions
from lookalike.store.parts import PartGoneError
from lookalike.store.versions import Version


def prune(job: Job, named_models: Sequence[str]) -> PruneSummary:
    """Remove old versions, leftovers and the named models, and compact vector parts. A read-only job only counts."""
    store = job.store.require()
    job.prepare_store()
    cutoff = datetime.now(UTC) - timedelta(days=job.settings.grace_days)
    log = releases.read_log(store)
    present = versions.list_versions(store, log)
    doomed = _old_versions(present, releases.lineage(log), job.settings.keep, cutoff)
    in_use = [version for version in present if version.manifest.version not in doomed]
    dropped, spared, folders = _drop_models(job, named_models, in_use, cutoff)

    if doomed and not job.read_only:
        # Retired first, so that a promotion or rollback either loses this race or finds the version retired.
        log.append(
            releases.append(
                store, log[-1] if log else None, "retire", log[-1].live if log else None, job.run_id, doomed
            )
        )
    retired = {*doomed, *releases.retired_versions(log)}
    for name in storage.list_folders(store.at("versions")):
        folder = store.at("versions", name)
        never_finished = all(release.live != name for release in log) and not storage.exists(
            f"{folder}/{MANIFEST_FILE}"
        )
        if name in retired or (never_finished and _is_older(folder, cutoff)):
            folders.append(folder)
    for kind in ("runs", "checkpoints"):
        found = (store.at(kind, name) for name in storage.list_folders(store.at(kind)))
        folders += [folder for folder in found if _is_older(folder, cutoff)]
    if _is_older(store.at("damaged"), cutoff):
        folders.append(store.at("damaged"))

    freed_bytes = sum(entry.size for folder in folders for entry in storage.list_files(folder))
    if not job.read_only:
        for fingerprint in dropped:
            models.delete(store, fingerprint)
        for folder in folders:
            storage.delete_tree(folder)
        storage.delete_leftovers(store.location, cutoff)
    merged = 0
    for backbone in storage.list_folders(store.at("vectors")):
        if store.at("vectors", backbone) not in folders:
            with suppress(PartGoneError):  # It was damaged, or a rival compacted it. The rest can wait for next time.
                merged += compact(job, backbone, cutoff)
    return PruneSummary(job.read_only, doomed, dropped, merged, freed_bytes, spared)


def _old_versions(present: list[Version], lineage: list[str], keep: int, cutoff: datetime) -> list[str]:
    """Refused and rolled-back versions don't count towards `keep`, or a bad week would push out the good ones."""
    staged = [version.manifest.version for version in present if version.status == "staged"]
    kept = {*lineage[-keep:], *staged[:keep]}
    return [each.manifest.version for each in present if each.manifest.version not in kept and each.last_used < cutoff]


def _drop_models(
    job: Job, names: Sequence[str], in_use: list[Version], cutoff: datetime
) -> tuple[list[str], list[str], list[str]]:
    """The fingerprints to drop, those spared for their age, and the folders that go with the former."""
    stored = models.list_models(job.store)
    named = {info.fingerprint: info for info in (_named(name, stored) for name in names)}

    def folders_of(info: ModelInfo) -> list[str]:
        shared = any(other.backbone == info.backbone for other in stored if other.fingerprint not in named)
        return [job.store.at("models", info.fingerprint), *([] if shared else [job.store.at("vectors", info.backbone)])]

    young = [info for info in named.values() if not all(_is_older(folder, cutoff) for folder in folders_of(info))]
    for fingerprint in named:
        for version in in_use:
            if version.manifest.fingerprint == fingerprint:
                raise UsageError(f"Model {fingerprint} is used by {version.manifest.version}, which is being kept.")
        for other in stored:
            if other.backbone == fingerprint and other.fingerprint not in named:
                raise UsageError(f"Model {fingerprint} is the backbone of {other.fingerprint}. Name both, or neither.")
    spared = [name for name, info in named.items() if any(info.backbone == each.backbone for each in young)]
    dropped = [name for name in named if name not in spared]
    return dropped, spared, sorted({folder for name in dropped for folder in folders_of(named[name])})


def _named(name: str, stored: list[ModelInfo]) -> ModelInfo:
    found = [info for info in stored if name in (info.fingerprint, info.name)]
    if len(found) != 1:
        choices = ", ".join(f"{info.fingerprint} ({info.name})" for info in found or stored)
        raise UsageError(f"{name} names {len(found)} stored models. Give one fingerprint of: {choices}.")
    return found[0]


def _is_older(folder: str, cutoff: datetime) -> bool:
    return all(entry.modified < cutoff for entry in storage.list_files(folder))
