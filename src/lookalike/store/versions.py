"""Versions: immutable folders, each complete once its manifest is there."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from lookalike.errors import LookalikeError, UsageError
from lookalike.files import storage
from lookalike.files.locations import is_http, join, redact
from lookalike.records.manifest import MANIFEST_FILE, MODEL_FOLDER, FileInfo, Manifest
from lookalike.store import documents, releases
from lookalike.store.layout import Store, require_format

STATE_FOLDER = "state"
"""What the next build reuses. It is not in the manifest, so downloads leave it out."""

Status = Literal["live", "superseded", "rolled back", "staged", "refused"]
_PLAIN_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)


@dataclass(frozen=True)
class Version:
    manifest: Manifest
    status: Status
    last_used: datetime
    """When it was written, or last stopped being live."""


def new_name(run_id: str) -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{run_id[:6]}"


def folder_of(store: Store, version: str) -> str:
    if not _PLAIN_NAME.fullmatch(version):
        raise UsageError(f"{version!r} is not a version's name. `lookalike versions` lists them.")
    return store.at("versions", version)


def read_manifest(folder: str) -> Manifest:
    """The manifest in `folder`. Every name in it is safe to join to a local path."""
    location = join(folder, MANIFEST_FILE)
    document, what = storage.read_bytes(location), redact(location)
    require_format(document, what)
    manifest = documents.parse(Manifest, document, what)
    paths = [name.removeprefix(f"{MODEL_FOLDER}/") for name in manifest.files]
    for name in [manifest.version, *paths, *(file.name for file in manifest.index.files)]:
        if not _PLAIN_NAME.fullmatch(name):
            raise LookalikeError(f"{what} names {name!r}, which is not a plain name inside a version's folder.")
    return manifest


def manifest_of(store: Store, version: str) -> Manifest:
    try:
        return read_manifest(folder_of(store, version))
    except FileNotFoundError:
        raise LookalikeError(f"{store} has no version {version}. `lookalike versions` lists them.") from None


def live_name(store: Store) -> str:
    release = releases.latest(store.require())
    if release is None or release.live is None:
        raise LookalikeError(f"{store} has no live version yet. `lookalike versions` lists its candidates.")
    return release.live


def describe_file(path: Path) -> FileInfo:
    with path.open("rb") as file:
        return FileInfo(hashlib.file_digest(file, "sha256").hexdigest(), path.stat().st_size)


def describe_files(folder: Path) -> dict[str, FileInfo]:
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    names = [name for name in names if not name.startswith(f"{STATE_FOLDER}/")]
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(names, pool.map(lambda name: describe_file(folder / name), names), strict=True))


def save(store: Store, folder: Path, manifest: Manifest) -> None:
    """Move a candidate's files into the store. Safe to repeat; nothing goes live here."""
    target = folder_of(store, manifest.version)

    def put(path: Path) -> None:
        name = path.relative_to(folder)
        if manifest.model and name.parts[0] == MODEL_FOLDER:
            storage.copy(store.at("models", manifest.model.fingerprint, name.name), join(target, *name.parts))
        else:
            storage.upload(path, join(target, *name.parts), move=True)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, [path for path in folder.rglob("*") if path.is_file()]))
    # The manifest goes last, so a crash above leaves a folder that no reader takes for a version.
    write_manifest(store, manifest)


def write_manifest(store: Store, manifest: Manifest) -> None:
    storage.write_bytes(join(folder_of(store, manifest.version), MANIFEST_FILE), documents.dump(manifest))


def delete(store: Store, version: str) -> None:
    storage.delete(join(folder_of(store, version), MANIFEST_FILE))
    storage.delete_tree(folder_of(store, version))


def list_versions(store: Store, log: list[releases.Release]) -> list[Version]:
    """Every version that is not retired, newest first. Over HTTP, only those that the log names."""
    last_live: dict[str, datetime] = {}
    for release, following in zip(log, [*log[1:], None], strict=False):
        if release.live:
            last_live[release.live] = following.time if following else datetime.now(UTC)
    names = set(last_live) if is_http(store.location) else set(storage.list_folders(store.at("versions")))
    lineage = releases.lineage(log)

    def describe(name: str) -> Version | None:
        try:
            manifest = read_manifest(store.at("versions", name))
        except FileNotFoundError:
            return None
        status: Status = "refused" if manifest.gate.refusals else "staged"
        if name in last_live:
            status = "live" if name == log[-1].live else "superseded" if name in lineage else "rolled back"
        return Version(manifest, status, last_live.get(name, manifest.created))

    with ThreadPoolExecutor(16) as pool:
        found = filter(None, pool.map(describe, names - releases.retired_versions(log)))
        return sorted(found, key=lambda version: version.manifest.created, reverse=True)
