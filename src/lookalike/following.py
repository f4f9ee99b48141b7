"""Searching whichever version is live. A new one is checked and warmed up aside, and takes over between two queries."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from lookalike.errors import LookalikeError, UsageError, one_line
from lookalike.index.forks import fork_safe
from lookalike.io.locations import absolute, is_local, redact
from lookalike.progress import log
from lookalike.records.manifest import MANIFEST_FILE, Manifest
from lookalike.search import Hit, Results, Searcher, open_source
from lookalike.search.searcher import locate
from lookalike.store import checksums, versions
from lookalike.store.store import Store

_MOST_LOOKS_SKIPPED = 15
_followers: weakref.WeakSet[Follower] = weakref.WeakSet()


class Follower:
    """A `Searcher` that moves on by itself. One call sees one version; hold `current` to keep one for several."""

    def __init__(self, source: str, version: str | None, device: str, refresh_s: float | None) -> None:
        if refresh_s is not None and version is not None:
            raise UsageError("A named version never changes, so there is nothing to refresh. Give one of the two.")
        if refresh_s is not None and not 0 < refresh_s < threading.TIMEOUT_MAX:
            raise UsageError(f"Expected refresh to be a number of seconds above 0, found {refresh_s}.")
        self.source, self._version, self._device, self._refresh_s = absolute(source), version, device, refresh_s
        self._current: Searcher | None = open_source(self.source, version, device)
        self._habits: dict[tuple[str, str], Any] = {}
        """What queries have made a version load: (kind of query, ""), ("distinct", column) or ("where", column)."""
        self.swaps = 0
        self.problem: str | None = None
        """Why the last look at the source failed, or its live version is not in use."""
        self._start()
        _followers.add(self)

    @property
    def current(self) -> Searcher:
        """The version in use now. It stays open for as long as it is held."""
        if (searcher := self._current) is None:
            raise UsageError("This index has been closed. Open the source again.")
        return searcher

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.current, name)

    def search(self, image: Any = None, **query: Any) -> list[Hit] | Results:
        """As `Searcher.search`."""
        return self._ask(Searcher.search, query | {"image": image})

    def embed(self, image: Any = None, **query: Any) -> np.ndarray:
        """As `Searcher.embed`."""
        return self._ask(Searcher.embed, query | {"image": image})

    def expect(self, query: Mapping[str, Any]) -> None:
        """Have each new version ready for a search with these keywords. No photo or text is kept."""
        for kind in "image", "text", "id", "label":
            if query.get(kind) is not None:
                self._habits[kind, ""] = None
        if column := query.get("distinct"):
            self._habits["distinct", column] = column
        for column, condition in (query.get("where") or {}).items():
            self._habits["where", column] = {column: condition}

    def warm_up(self) -> None:
        """Load now what the expected searches need."""
        _rehearse(self.current, self._habits.copy())

    def refresh(self) -> bool:
        """Look at the source now, and return whether the version changed. If this raises, the old one stays."""
        return self._move_to(self._live())

    def close(self) -> None:
        """Stop following, and let the version go once the searches in progress have ended."""
        self._closed.set()
        with self._loading:
            self._current = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask[T](self, method: Callable[..., T], query: dict[str, Any]) -> T:
        loads_model = any(query.get(kind) is not None and (kind, "") not in self._habits for kind in ("image", "text"))
        if loads_model and not (self.current.folder / MANIFEST_FILE).is_file():
            self.refresh()  # The version was removed since the last look, and its model with it.
        answer = method(self.current, **query)
        self.expect(query)
        return answer

    def _start(self) -> None:
        """Also in a forked child, which has none of its parent's threads and can't trust their locks."""
        self._moving, self._loading, self._closed = threading.Lock(), threading.Lock(), threading.Event()
        self._failed: Manifest | None = None
        self._failures = self._looks_to_skip = 0
        if self._refresh_s and self._current:
            arguments = weakref.ref(self), self._closed, float(self._refresh_s)
            threading.Thread(target=_follow, args=arguments, name="lookalike-refresh", daemon=True).start()

    def _look(self) -> None:
        try:
            live = self._live()
            if live == self._failed and self._looks_to_skip:
                self._looks_to_skip -= 1
                return
            # A damaged version may be mended, so it is tried again; but ever less often, as each try reads all of it.
            self._failures = self._failures + 1 if live == self._failed else 0
            self._failed, self._looks_to_skip = live, min(2**self._failures - 1, _MOST_LOOKS_SKIPPED)
            self._move_to(live)
            self._failed = None
        except Exception as error:  # Whatever the source holds, the version in use still works.
            problem = redact(str(error) if isinstance(error, LookalikeError) else one_line(error))
            if problem != self.problem and (searcher := self._current):
                log.warning("Staying on %s. %s", searcher.manifest.version, problem)
            self.problem = problem

    def _live(self) -> Manifest:
        """From a few small reads, with nothing downloaded."""
        if is_local(self.source):
            return versions.read_manifest(str(locate(self.source, self._version)))
        store = Store(self.source)
        return store.versions.manifest(self._version or store.live_name())

    def _move_to(self, live: Manifest) -> bool:
        with self._moving:
            held = self.current.manifest
            if is_new := (live.version, live.files) != (held.version, held.files):
                # The source is asked again, so that of two callers the later never brings back the earlier's version.
                self._take_over(locate(self.source, self._version))
            self.problem = None
            return is_new

    @fork_safe
    def _take_over(self, folder: Path) -> None:
        with self._loading:
            old, new = self.current, _open_checked(folder, self._device)
            if "encoder" in vars(old) and old.manifest.model == new.manifest.model:
                # A side of the model that no query has used yet must not be read from a folder that is about to go.
                old.encoder.folder = new.model_folder
                new.encoder = old.encoder
            _rehearse(new, self._habits.copy())
            self._current = new
            self.swaps += 1
        log.info("Moved from %s to %s", old.manifest.version, new.manifest.version)


def _open_checked(folder: Path, device: str) -> Searcher:
    """Reading the files for their checksums also brings them into the page cache."""
    manifest = versions.read_manifest(str(folder))
    checksums.require(folder, manifest, manifest.searched_files)
    return Searcher(folder, manifest, device)


def _rehearse(searcher: Searcher, habits: Mapping[tuple[str, str], Any]) -> None:
    """Run one search of each habit, so that no user's query waits for a model or a column to load."""
    vector = np.ones(searcher.index.dim, np.float32)
    hit = searcher.search(vector=vector[None], k=1)[0][0]  # type: ignore[index]
    examples = {"image": Image.new("RGB", (64, 64), "grey"), "text": "a", "id": hit.id, "label": hit.label}
    for (name, _), option in habits.items():
        query = {name: examples[name]} if name in examples else {"vector": vector, name: option}
        try:
            searcher.search(**query)
        except UsageError as error:
            # It takes over all the same: it may be the version from which a photo was taken down.
            if name not in examples:
                log.warning("%s will refuse a `%s` that is in use. %s", searcher.manifest.version, name, error)
    if ("id", "") in habits:
        searcher.table.id_rows.prepare()
    if ("label", "") in habits:
        searcher.products.labels.prepare()


def _follow(follower: weakref.ref[Follower], closed: threading.Event, refresh_s: float) -> None:
    """It holds the follower only while it looks, so one that its user has dropped ends by itself."""
    while not closed.wait(refresh_s) and (held := follower()):
        # On a thread that ends, since the OpenMP team that warming up leaves behind would slow the searches' own.
        look = threading.Thread(target=held._look, name="lookalike-look", daemon=True)
        look.start()
        look.join()
        del held


def _restart_all() -> None:
    for follower in _followers:
        follower._start()


@atexit.register
def _close_all() -> None:
    """A thread that is inside FAISS or torch when the interpreter ends can abort the process."""
    for follower in list(_followers):
        follower.close()


os.register_at_fork(after_in_child=_restart_all)
