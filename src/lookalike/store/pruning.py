"""Deleting what a store no longer needs."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from lookalike.errors import UsageError
from lookalike.io import storage
from lookalike.io.workspace import Workspace
from lookalike.progress import log
from lookalike.records.model import ModelInfo
from lookalike.records.summary import PruneSummary
from lookalike.settings.run import PruneSettings
from lookalike.store import leases, parts, releases
from lookalike.store.compacting import compact
from lookalike.store.expiry import find_expired
from lookalike.store.layout import INVENTORIES
from lookalike.store.parts import PartGoneError
from lookalike.store.snapshot import Snapshot
from lookalike.store.store import Store
from lookalike.store.versions import Version

_LONG_AGO = datetime.min.replace(tzinfo=UTC)
_RESUMED_WITHIN = timedelta(days=7)
"""A running job may have taken up a checkpoint, or its own earlier attempt's files, from before it began."""


def prune(
    workspace: Workspace, snapshot: Snapshot, settings: PruneSettings, named_models: Sequence[str]
) -> PruneSummary:
    """Remove old versions, leftovers, unused vectors and the named models, and compact. A reader only counts."""
    store = snapshot.store.require()
    snapshot.hold()
    store.releases.latest()  # Raises where it isn't known which version is live.
    cutoff = datetime.now(UTC) - timedelta(days=settings.grace_days)
    if running := min(leases.running(store, snapshot.run_id).values(), default=None):
        log.info("Another job is running, so what it may be using is spared")
        cutoff = min(cutoff, running)
    history = store.releases.log()
    present = store.versions.all(history)
    doomed = _old_versions(present, releases.lineage(history), settings.keep, cutoff)
    in_use = [version for version in present if version.name not in doomed]
    # A running job may be using any model and any vectors, however old.
    dropped, spared, folders = _drop_models(store, named_models, in_use, _LONG_AGO if running else cutoff)
    expired = find_expired(workspace, store, present, settings.unused_days)

    if doomed and store.writable:
        # Retired first, so that a promotion or rollback either loses this race or finds the version retired.
        last = history[-1] if history else None
        history.append(
            store.releases.append(last, "retire", last.live if last else None, snapshot.run_id, retired=doomed)
        )
    kept = {version.name for version in in_use}
    retired = {*doomed, *releases.retired_versions(history)}
    gone = [
        name
        for name in sorted({*storage.list_folders(store.at("versions")), *doomed} - kept)
        if name in retired or _is_older(store.at("versions", name), cutoff)  # An upload that was never finished.
    ]
    work_cutoff = min(cutoff, running - _RESUMED_WITHIN) if running else cutoff
    files = _stray_files(store, kept, retired, work_cutoff)
    runs = (store.at("runs", name) for name in storage.list_folders(store.at("runs")) if name != snapshot.run_id)
    folders += [folder for folder in runs if _is_older(folder, work_cutoff)]
    if not running:
        unused = [*_unused_supplied_vectors(store, in_use), *_unused_inventories(store, in_use)]
        folders += [folder for folder in unused if _is_older(folder, cutoff)]

    trees = [*folders, *(store.at("versions", name) for name in gone)]
    freed_bytes = sum(files.values()) + sum(entry.size for folder in trees for entry in storage.list_files(folder))
    if store.writable:
        for fingerprint in dropped:
            store.models.delete(fingerprint)
        for folder in folders:
            storage.delete_tree(folder)
        for name in gone:
            store.versions.delete(name)
        for location in files:
            storage.delete(location)
        storage.delete_leftovers(store.location, cutoff)

    merged = vectors = 0
    for backbone in storage.list_folders(store.at("vectors")):
        if store.at("vectors", backbone) not in folders:
            with suppress(PartGoneError):  # It was damaged, or a rival compacted it. The rest can wait for next time.
                counts = compact(workspace, store, backbone, cutoff, expired.get(backbone))
                merged, vectors = merged + counts[0], vectors + counts[1]
    return PruneSummary(not store.writable, doomed, dropped, merged, freed_bytes, spared, vectors)


def _old_versions(present: list[Version], lineage: list[str], keep: int, cutoff: datetime) -> list[str]:
    """Refused, rolled-back and lost versions don't count towards `keep`, or a bad week would push out the good ones."""
    staged = [version.name for version in present if version.status == "staged"]
    readable = {version.name for version in present if version.manifest}
    kept = {*lineage[-1:], *[name for name in lineage if name in readable][-keep:], *staged[:keep]}
    return [version.name for version in present if version.name not in kept and version.last_used < cutoff]


def _stray_files(store: Store, kept: set[str], retired: set[str], cutoff: datetime) -> dict[str, int]:
    """The sizes of old checkpoints, of parts that were set aside, and of the reports of versions that are gone."""
    sizes = {}
    for kind in ("checkpoints", "damaged", "reports"):
        for entry in storage.list_files(store.at(kind)):
            version = entry.name.removesuffix(".html")
            if version in retired or (entry.modified < cutoff and version not in kept):
                sizes[store.at(kind, entry.name)] = entry.size
    return sizes


def _unused_supplied_vectors(store: Store, in_use: list[Version]) -> list[str]:
    """They are copies of a catalogue's own, which a refused run left, and which a later run would take in again."""
    used = {parts.backbone_of(each.manifest) for each in in_use if each.manifest}
    names = (name for name in storage.list_folders(store.at("vectors")) if name.startswith(parts.SUPPLIED))
    return [store.at("vectors", name) for name in names if name not in used]


def _unused_inventories(store: Store, in_use: list[Version]) -> list[str]:
    """Those of data sets that no version was built from, or asked."""
    sources = (
        source for each in in_use if each.manifest for source in (each.manifest.catalogue, each.manifest.queries)
    )
    used = {store.inventories(source) for source in sources if source}
    names = (name for name in storage.list_folders(store.at(INVENTORIES)) if re.fullmatch("[0-9a-f]{16}", name))
    return [folder for name in names if (folder := store.at(INVENTORIES, name)) not in used]


def _drop_models(
    store: Store, names: Sequence[str], in_use: list[Version], cutoff: datetime
) -> tuple[list[str], list[str], list[str]]:
    """The fingerprints to drop, those spared for their age, and the folders that go with the former."""
    stored = store.models.all()
    named = {info.fingerprint: info for info in (_named(name, stored) for name in names)}

    def folders_of(info: ModelInfo) -> list[str]:
        shared = any(other.backbone == info.backbone for other in stored if other.fingerprint not in named)
        return [store.at("models", info.fingerprint), *([] if shared else [store.at("vectors", info.backbone)])]

    young = [info for info in named.values() if not all(_is_older(folder, cutoff) for folder in folders_of(info))]
    for fingerprint in named:
        for version in in_use:
            if version.manifest and version.manifest.fingerprint == fingerprint:
                raise UsageError(f"Model {fingerprint} is used by {version.name}, which is being kept.")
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
