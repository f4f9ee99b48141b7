"""Leaving a record of a run, from its start to however it ends.

A record is for people and monitors, and no run depends on one, so failing to write it is only a warning.
"""

import os
import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path
from typing import Any

from lookalike.errors import RefusedError, explained
from lookalike.history.runs import HEARTBEAT, Runs, new_name
from lookalike.io.locations import IMAGE_EXTENSION, redact
from lookalike.progress import log
from lookalike.records.run import Outcome, RunRecord
from lookalike.records.summary import CandidateRefusedError, RunSummary
from lookalike.records.unfetched import Unfetched
from lookalike.store import leases
from lookalike.store.layout import Layout

TRIAL = "trial"
"""The job of a reindex or a rollout with `--sample`, which must not pass for last night's."""
# This suits both `re` and RE2. A photo can be taken down, so a record keeps no more of an address than its host.
ADDRESS = (
    r"(?i)([a-z][a-z0-9+.-]*://[^/?#\s]*)[/?#]\S*[^\s.,:;)'\"]"
    r"|(?:\B/[^:'\"\n]*?|\b\w[^\s:'\"]{0,300}?)" + IMAGE_EXTENSION + r"\b"
)
_MAX_MESSAGE_CHARS = 2000


class Recording:
    """One run's record, which a thread keeps fresh so that a run that was killed can be told from one that goes on."""

    def __init__(self, store: Layout, job: str, started: datetime) -> None:
        process = socket.gethostname(), leases.machine(), os.getpid()
        self.record = RunRecord(new_name(job, started), job, "running", started, started, *process)
        self._store = store
        self._runs: Runs | None = None
        """Set once there is a store to write to."""
        self._lock, self._ended, self._has_warned = threading.Lock(), threading.Event(), False

    def start(self) -> None:
        self._update()
        threading.Thread(target=self._beat, daemon=True).start()
        if runs := self._runs:
            self._attempt(lambda: runs.prune(self.record.job))

    def note(self, summary: object) -> None:
        """Take in the numbers of what the job returns. It is written when the run ends."""
        fields = summary if isinstance(summary, dict) else vars(summary)
        counts = {name: value for name, value in fields.items() if type(value) is int}
        with self._lock:
            self.record = replace(self.record, counts=counts)
            if isinstance(summary, RunSummary):
                self.record = replace(self.record, version=summary.version, outcome=summary.status)

    def note_unfetched(self, unfetched: Unfetched, stale_items: Path) -> None:
        with self._lock:
            self.record = replace(self.record, unfetched=unfetched)
        if unfetched.stale:
            runs = Runs(self._store)
            self._attempt(lambda: runs.write_stale_items(self.record, stale_items))

    def end(self, error: BaseException | None) -> None:
        self._ended.set()
        if isinstance(error, CandidateRefusedError):
            self.note(error.summary)
        outcome = _outcome(error) if error or self.record.outcome == "running" else self.record.outcome
        self._update(outcome=outcome, message=self._public(explained(error)) if error else None)

    def end_unless_recorded(self, error: BaseException) -> None:
        """Write it only if this process has left no other record since it began, as a flow does of itself."""
        with suppress(Exception):  # A flow has warned of that already, and `error` is about to be shown.
            runs = Runs(self._store)
            since = takewhile(lambda run: run.started >= self.record.started, runs.newest_first(runs.jobs()))
            if not any((run.hostname, run.pid) == (self.record.hostname, self.record.pid) for run in since):
                self.end(error)
                runs.prune(self.record.job)

    def _beat(self) -> None:
        # A first run is recorded only once it has started its store, which it does within moments of listing.
        wait_s = 1.0
        while not self._ended.wait(HEARTBEAT.total_seconds() if self._runs else wait_s):
            wait_s = min(1.5 * wait_s, HEARTBEAT.total_seconds())
            self._update()

    def _update(self, **changes: Any) -> None:
        with self._lock:
            if changes or not self._ended.is_set():
                self.record = replace(self.record, updated=datetime.now(UTC), **changes)
                self._attempt(self._write)

    def _write(self) -> None:
        if not self._runs:
            runs = Runs(self._store)
            # A mistyped catalogue or store must leave nothing behind.
            self._runs = runs if runs.files or self._store.exists() else None
        if self._runs:
            self._runs.write(self.record)

    def _attempt(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            if not self._has_warned:
                log.warning("This run may be missing from `lookalike status`: %s", redact(explained(error)))
            self._has_warned = True

    def _public(self, message: str) -> str:
        def shortened(found: re.Match[str]) -> str:
            is_ours = found[1] and found[0].startswith(f"{self._store}/")
            return found[0] if is_ours else f"{found[1] or ''}/…"

        # A file name need not be valid Unicode.
        text = redact(message[: 10 * _MAX_MESSAGE_CHARS]).encode(errors="replace").decode()
        return re.sub(ADDRESS, shortened, text)[:_MAX_MESSAGE_CHARS]


@contextmanager
def recorded(store: Layout, job: str) -> Iterator[Recording]:
    """Record the block as a run of `job`, which is a word in lower case."""
    recording = Recording(store, job, datetime.now(UTC))
    recording.start()
    try:
        yield recording
    except BaseException as error:
        recording.end(error)
        raise
    recording.end(None)


def job_name(command: str, sample: object) -> str:
    return TRIAL if sample and command in ("reindex", "rollout") else command


def _outcome(error: BaseException | None) -> Outcome:
    if error is None:
        return "done"
    if isinstance(error, RefusedError):
        return "refused"
    return "failed" if isinstance(error, Exception) else "interrupted"
