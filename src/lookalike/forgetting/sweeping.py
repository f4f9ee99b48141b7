"""Taking the photos out of everything in a store but its versions."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from lookalike.catalogue.inventories import OWN
from lookalike.forgetting.reports import without_pictures
from lookalike.forgetting.traces import Traces
from lookalike.io import storage
from lookalike.io.tables import UNREADABLE, rows_among
from lookalike.io.threads import read_ahead
from lookalike.store import documents, leases, releases, versions
from lookalike.store.layout import INVENTORIES
from lookalike.store.parts import PartGoneError
from lookalike.store.snapshot import Snapshot
from lookalike.store.store import Store


def sweep(snapshot: Snapshot, traces: Traces, withdrawn: Collection[str]) -> tuple[list[str], int]:
    """Returns what was deleted or written again, as paths in the store, and how many other jobs are running.

    The addresses are known only from the old versions and the parts, so those go last, and a repeat finds what is left.
    """
    store = snapshot.store
    # In this order, so that what a job wrote is either spared for it or, once it has ended, known to the log.
    names, runs = store.versions.stored_names(), storage.list_folders(store.at("runs"))
    running = leases.running(store, snapshot.run_id)
    history = store.releases.log()
    kept = {version.name for version in store.versions.all(history)}
    retired = releases.retired_versions(history)
    unused = sorted(name for name in names - kept if name in retired or not versions.is_written_by(name, running))
    dead_runs = [f"runs/{name}" for name in runs if name not in {*running, snapshot.run_id}]

    # The reports of `withdrawn` versions go with them, so only a dry run still finds those.
    reports = [path for path in _files(store, "reports") if Path(path).stem not in withdrawn]
    edited = [
        *_edit(store, reports, partial(without_pictures, traces=traces)),
        *_edit(store, _files(store, "history"), partial(documents.with_texts, change=traces.mask_text)),
    ]
    # A checkpoint has a vector for each product, and what is in a damaged part can't be told.
    deleted = [*_files(store, "checkpoints"), *_files(store, "damaged"), *_inventories(store, traces)]
    if store.writable:
        for path in deleted:
            storage.delete(store.at(path))
        for path in dead_runs:
            storage.delete_tree(store.at(path))
        for name in unused:
            store.versions.delete(name)
        _rewrite_parts(store, traces)
        # Half-written files that are older than every running job, this one too, are those of writers that died.
        storage.delete_leftovers(store.location, min(leases.running(store, "").values(), default=datetime.now(UTC)))
    unfinished = [f"versions/{name}" for name in unused if name not in retired]
    return [*edited, *deleted, *dead_runs, *unfinished], len(running)


def _files(store: Store, folder: str) -> list[str]:
    return [f"{folder}/{entry.name}" for entry in storage.list_files(store.at(folder))]


def _edit(store: Store, paths: list[str], change: Callable[[bytes], bytes]) -> Iterator[str]:
    def edit(path: str) -> bool:
        with suppress(FileNotFoundError):
            before = storage.read_bytes(store.at(path))
            try:
                after = change(before)
            except ValueError:  # A record that is damaged.
                after = b""
            if after != before and store.writable:
                storage.write_bytes(store.at(path), after)
            return after != before
        return False

    paths = [path for path in paths if path.endswith((".html", ".json"))]
    return (path for path, is_changed in zip(paths, read_ahead(edit, paths, 8), strict=True) if is_changed)


def _inventories(store: Store, traces: Traces) -> Iterator[str]:
    """Those that list an image under one of the names. They are made again from their data files."""
    if not (names := {address.rpartition("#")[2] for address in traces.addresses if "#" in address}):
        return

    def lists_one(path: str) -> bool:
        with suppress(*UNREADABLE):
            return bool(rows_among(store.at(path), {f"{OWN}name": names}, [f"{OWN}name"]))
        return True

    paths = _files(store, INVENTORIES)
    yield from (path for path, lists in zip(paths, read_ahead(lists_one, paths, 8), strict=True) if lists)


def _rewrite_parts(store: Store, traces: Traces) -> None:
    for space, name in traces.parts:
        with suppress(PartGoneError):  # Whoever compacted it has masked it.
            # Writing masks the rows. The old part goes afterwards, so a crash leaves repeats and never a gap.
            space.write(space.read(name, lambda file: file.read()))
            storage.delete(space.at(name))
    for path in _files(store, "damaged"):  # Reading them may have set more aside.
        storage.delete(store.at(path))
