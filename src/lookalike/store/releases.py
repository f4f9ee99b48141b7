"""The release log: numbered records, never changed or deleted, of which the last says what is live."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from lookalike.errors import LookalikeError
from lookalike.files import storage
from lookalike.store import documents
from lookalike.store.layout import Store

Action = Literal["publish", "promote", "rollback", "retire"]


@dataclass(frozen=True)
class Release:
    number: int
    action: Action
    live: str | None
    held: bool
    """Someone rolled back, and nothing has been promoted since."""
    run_id: str
    time: datetime
    retired: list[str] = field(default_factory=list)


class LostRaceError(LookalikeError):
    """Another writer took the next record."""


def _location(store: Store, number: int) -> str:
    return store.at("releases", f"{number:08d}.json")


def _read(store: Store, number: int) -> Release:
    return documents.parse(Release, storage.read_bytes(_location(store, number)), f"Release {number} of {store}")


def latest(store: Store) -> Release | None:
    """Start from the hint and probe forward, which needs no listing and survives a stale hint."""
    release = None
    with suppress(FileNotFoundError, ValueError):
        release = _read(store, int(storage.read_bytes(store.at("releases", "latest"))))
    with suppress(FileNotFoundError):
        while True:
            release = _read(store, release.number + 1 if release else 1)
    return release


def read_log(store: Store, after: int = 0) -> list[Release]:
    last = latest(store)
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda number: _read(store, number), range(after + 1, last.number + 1 if last else 0)))


def append(
    store: Store, after: Release | None, action: Action, live: str | None, run_id: str, retired: list[str] | None = None
) -> Release:
    """Write the record that follows `after`, or raise `LostRaceError`. Safe to repeat."""
    held = action == "rollback" or (action == "retire" and after is not None and after.held)
    release = Release(after.number + 1 if after else 1, action, live, held, run_id, datetime.now(UTC), retired or [])
    try:
        storage.create_bytes(_location(store, release.number), documents.dump(release))
    except FileExistsError:
        release = _read(store, release.number)
        if release.run_id != run_id:
            raise LostRaceError(f"Another run changed {store} first ({release.action}). Try again.") from None
    # The record is the commit. Readers get past a hint that could not be written.
    with suppress(OSError):
        storage.write_bytes(store.at("releases", "latest"), str(release.number).encode())
    return release


def retired_versions(log: list[Release]) -> set[str]:
    return {version for release in log for version in release.retired}


def lineage(log: list[Release]) -> list[str]:
    """The versions that `rollback` steps through, oldest first and the live one last.

    A version that was rolled back from is not among them, so a second rollback goes further back.
    """
    stack: list[str] = []
    for release in log:
        if release.action == "retire" or release.live is None:
            continue
        if release.action == "rollback":
            stack = stack[: stack.index(release.live)] if release.live in stack else stack[:-1]
        stack = [*(version for version in stack if version != release.live), release.live]
    retired = retired_versions(log)
    return [version for version in stack if version not in retired]
