"""The outline of `lookalike forget`. Each step is safe to repeat, and each takedown finishes the earlier ones."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc

from lookalike.errors import UsageError
from lookalike.forgetting.naming import Photo, Request, find_photos
from lookalike.forgetting.replacing import Replacement, replace_versions
from lookalike.forgetting.sweeping import sweep
from lookalike.forgetting.traces import Traces
from lookalike.io.locations import join
from lookalike.io.tables import UNREADABLE, rows_among
from lookalike.io.workspace import Workspace
from lookalike.records.manifest import ITEMS_FILE, Manifest
from lookalike.records.model import TRAINED_ON_FILE
from lookalike.settings import Settings
from lookalike.store.snapshot import Snapshot
from lookalike.store.store import Store


@dataclass(frozen=True)
class PhotoOutcome:
    name: str
    """The id, address or file that was given."""
    hash: str
    was_blocked: bool
    was_stored: bool
    other_photos: list[str]
    """For each other photo that has gone by this name, and stays, the newest version that has it."""


@dataclass(frozen=True)
class TrainedModel:
    fingerprint: str
    name: str
    is_live: bool


@dataclass(frozen=True)
class ForgetSummary:
    dry_run: bool
    photos: list[PhotoOutcome]
    live: str | None
    held: bool
    versions: list[Replacement]
    vectors: int
    """Removed from the vector parts, of all models."""
    files: list[str]
    """What else was deleted or written again, as paths in the store."""
    models: list[TrainedModel]
    """Those that were trained on one of the photos. They stay as they are."""
    running_jobs: int
    """Others, whose work in progress may hold the photos until they end."""


def forget(settings: Settings, request: Request, *, dry_run: bool = False) -> ForgetSummary:
    store = Store(settings.location("store"), writable=not dry_run).require()
    with (
        Workspace(settings.memory) as workspace,
        Snapshot(store, workspace.scratch(), single_writer=settings.single_writer) as snapshot,
    ):
        store.releases.latest()  # Raises where it isn't known which version is live.
        present = store.versions.all(store.releases.log())
        photos = find_photos(store, present, request)
        blocked, asked = store.takedowns.hashes(), {photo.hash for photo in photos}
        if not blocked | asked:
            raise UsageError("Name a photo to take down, with --id, --uri or --image.")
        live = next((version.manifest for version in present if version.status == "live"), None)
        items = _live_items(store, live, asked)
        if live and len(items) == live.index.count:
            raise UsageError("That would leave the live version no item. Delete the whole store instead.")
        snapshot.hold()
        if store.writable:
            _block(store, photos, items)
        # From here on, every job that writes a part or a version looks for takedowns once it has.
        traces = Traces(store, blocked | asked)
        replaced = replace_versions(workspace, snapshot, traces)
        withdrawn = [each.version for each in replaced if each.outcome == "replaced" or not each.is_live]
        files, running = sweep(snapshot, traces, withdrawn)
    stored, release = traces.contents(), store.releases.latest()
    return ForgetSummary(
        dry_run=dry_run,
        photos=[
            PhotoOutcome(each.name, each.hash.hex(), each.hash in blocked, each.hash in stored, each.other_photos)
            for each in photos
        ],
        live=release.live if release else None,
        held=bool(release and release.held),
        versions=replaced,
        vectors=sum(pc.sum(rows["has_vector"]).as_py() for rows in traces.parts.values()),
        files=files,
        models=_trained_on(store, live, asked or blocked),
        running_jobs=running,
    )


def _live_items(store: Store, live: Manifest | None, hashes: Collection[bytes]) -> list[dict[str, Any]]:
    if live:
        with suppress(*UNREADABLE):
            location = join(store.versions.folder(live.version), ITEMS_FILE)
            return rows_among(location, {"content_hash": hashes}, ["id", "uri", "content_hash"]).to_pylist()
    return []


def _block(store: Store, photos: list[Photo], items: list[dict[str, Any]]) -> None:
    """With every name that they have now, so that none of those is later taken for an earlier photo's."""
    names: dict[bytes, list[str]] = {}
    for photo in photos:
        names.setdefault(photo.hash, []).append(photo.name)
    for item in items:
        names[item["content_hash"]] += filter(None, [item["id"], item["uri"]])
    for content, own in names.items():
        store.takedowns.add(content, own)


def _trained_on(store: Store, live: Manifest | None, hashes: Collection[bytes]) -> list[TrainedModel]:
    in_use = live.fingerprint if live else None
    found = []
    for model in store.models.all():
        location = store.at("models", model.fingerprint, TRAINED_ON_FILE)
        with suppress(*UNREADABLE):
            if rows_among(location, {"hash": hashes}, ["hash"]):
                found.append(TrainedModel(model.fingerprint, model.name, model.fingerprint == in_use))
    return found
