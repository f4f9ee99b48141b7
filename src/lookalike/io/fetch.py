"""Bulk reads of images: concurrent, bounded in size and time, retried, and kept away from private addresses."""

import hashlib
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from email.utils import parsedate
from functools import cached_property, partial
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any, cast

from lookalike.errors import LookalikeError
from lookalike.io import packed, s3
from lookalike.io.backend import CHUNK_BYTES, USER_AGENT, HiddenError, TooLargeError, read_within
from lookalike.io.guard import NotAllowedError as NotAllowedError
from lookalike.io.local import read_regular
from lookalike.io.locations import absolute, is_http, is_local, is_s3, redact, secrets_digest
from lookalike.io.outages import Outages, PageError
from lookalike.io.retry import TransientError, patience_s
from lookalike.io.storage import backend_for
from lookalike.io.threads import DaemonThreads

if TYPE_CHECKING:
    from lookalike.io.row_groups import RowGroups

DEFAULT_MAX_BYTES = 256 * 2**20
_IN_FLIGHT = 64
_READ_AHEAD = 4 * _IN_FLIGHT
_READ_AHEAD_BYTES = 128 * 2**20
_PIECES_IN_FLIGHT = 8
# Parquet stores a repeated image once, so its estimate of a size may be far too low.
_LEAST_BYTES = 32 * 2**10
# A transfer that never falls silent still has to end within this many timeouts.
_WHOLE_TRY = 4
# No image format begins like HTML, XML or JSON. UTF-16 is told by its byte-order mark.
_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*([<{\[]|\Z)|\xff\xfe|\xfe\xff")
_BINARY = re.compile(rb"[\0-\x08\x0e-\x1f\xff]")


@dataclass(frozen=True)
class FetchOptions:
    allow: tuple[str, ...] = ()
    max_bytes: int = DEFAULT_MAX_BYTES
    timeout_s: float = 30
    patience_s: float = field(default_factory=patience_s)
    concurrency: int = _IN_FLIGHT
    user_agent: str = USER_AGENT


@dataclass(frozen=True, slots=True)
class Fetched:
    """`token` is set for HTTP alone, and is what `Fetcher.unchanged_many` takes."""

    data: bytes
    token: str | None = None


class FetchError(Exception):
    """One image could not be read. `gone` means that its source says it no longer exists."""

    def __init__(self, reason: str, gone: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.gone = reason, gone


class ReadAhead:
    """How many reads may be begun and not yet taken, going by the size of the latest."""

    def __init__(self) -> None:
        self._typical_bytes = _READ_AHEAD_BYTES / _IN_FLIGHT

    @property
    def most(self) -> float:
        return min(_READ_AHEAD, max(_READ_AHEAD_BYTES / self._typical_bytes, 2))

    def result[T](self, read: Future[T]) -> T:
        result = read.result()
        self._typical_bytes += (len(getattr(result, "data", b"")) + 1 - self._typical_bytes) / 16
        return result


class Fetcher:
    """Safe to share between threads."""

    def __init__(self, options: FetchOptions) -> None:
        self.options = options
        self._pid = os.getpid()
        self._workers = DaemonThreads(options.concurrency)
        self._outages = Outages(options.patience_s)

    def fetch(self, address: str) -> Fetched:
        """One image that the caller can do without: it gets a few tries, and no wait for a host that is away."""
        if isinstance(result := next(self.fetch_some([address])), FetchError):
            raise result
        return result

    def fetch_some(self, addresses: Iterable[str]) -> Iterator[Fetched | FetchError]:
        """Several such images, in order."""
        return self._fetch_all(addresses, patient=False)

    def fetch_many(self, addresses: Iterable[str]) -> Iterator[Fetched | FetchError]:
        """Results in the order of the addresses, through short outages. Only NotAllowedError and its like raise."""
        return self._fetch_all(addresses, patient=True)

    def begin(self, address: str) -> Future[Fetched | FetchError]:
        """One read of `fetch_many`, of a whole file, for a caller that takes results as they arrive."""
        self._leave_parent()
        return self._workers.submit(partial(self._fetch, address, True))

    def _fetch_all(self, addresses: Iterable[str], patient: bool) -> Iterator[Fetched | FetchError]:
        places = (packed.place_of(address) or address for address in addresses)
        for kind, run in groupby(places, type):
            if kind is str:
                yield from self._in_order((it, partial(self._fetch, it, patient)) for it in map(str, run))
                continue
            for window in _windows(cast("Iterator[packed.Place]", run)):
                yield from self._fetch_packed(window, patient)

    def unchanged_many(self, pairs: Iterable[tuple[str, str]]) -> Iterator[bool]:
        """For each URL and the token of an earlier fetch, whether the content is still the same."""
        return self._in_order((address, partial(self._unchanged, address, token)) for address, token in pairs)

    def _in_order[T](self, jobs: Iterable[tuple[str, Callable[[], T]]]) -> Iterator[T]:
        self._leave_parent()
        pending: deque[Future[T]] = deque()
        ahead = ReadAhead()
        try:
            for address, job in jobs:
                if not pending and is_local(address):
                    yield job()
                    continue
                pending.append(self._workers.submit(job))
                while len(pending) >= ahead.most:
                    yield ahead.result(pending.popleft())
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def _leave_parent(self) -> None:
        if self._pid != os.getpid():  # Threads, locks and connections don't survive a fork.
            self._workers = DaemonThreads(self.options.concurrency)
            self._outages = Outages(self.options.patience_s)
            self.__dict__.pop("_s3", None)
            self.__dict__.pop("_row_groups", None)
            self.__dict__.pop("_piece_workers", None)
            self._pid = os.getpid()

    @cached_property
    def _s3(self) -> s3.S3:
        return s3.connect()

    @cached_property
    def _piece_workers(self) -> DaemonThreads:
        # Few, so that each uses its large buffers again.
        return DaemonThreads(min(_PIECES_IN_FLIGHT, self.options.concurrency))

    @cached_property
    def _row_groups(self) -> "RowGroups":
        from lookalike.io.row_groups import RowGroups  # Arrow would slow every loader's start.

        return RowGroups()

    def _fetch(self, address: str, patient: bool) -> Fetched | FetchError:
        return self._retried(address, partial(self._try, address), patient)

    def _retried[T](self, address: str, read: Callable[[], T], patient: bool) -> T | FetchError:
        waits = patient and not _is_on_disk(address)
        try:
            return self._outages.patiently(address, read) if waits else self._outages.briefly(read)
        except LookalikeError:
            raise
        except Exception as error:  # Each fsspec file system has exceptions of its own.
            return _failure(address, error)

    def _fetch_packed(self, places: list[packed.Place], patient: bool) -> Iterator[Fetched | FetchError]:
        self._leave_parent()
        too_large = TooLargeError(self.options.max_bytes)
        results: dict[packed.Place, bytes | Exception] = {
            place: too_large for place in places if place.group is None and place.size > self.options.max_bytes
        }
        pieces = iter(packed.pieces([place for place in places if place not in results]))
        pending: deque[Future[dict[packed.Place, bytes | Exception]]] = deque()
        for place in places:
            while place not in results:
                for piece in islice(pieces, _PIECES_IN_FLIGHT - len(pending)):
                    read = packed.read_members if piece[0].group is None else self._row_groups.read
                    pending.append(self._piece_workers.submit(partial(self._read_piece, read, piece, patient)))
                results |= pending.popleft().result()
            if isinstance(result := results[place], bytes) and len(result) > self.options.max_bytes:
                result = too_large
            yield Fetched(result) if isinstance(result, bytes) else _failure(place.file, result)

    def _read_piece(
        self, read: Callable[[list[packed.Place]], list[bytes | OSError]], piece: list[packed.Place], patient: bool
    ) -> dict[packed.Place, bytes | Exception]:
        found = self._retried(piece[0].file, partial(read, piece), patient)
        return dict.fromkeys(piece, found) if isinstance(found, FetchError) else dict(zip(piece, found, strict=True))

    def _try(self, address: str) -> Fetched:
        max_bytes, timeout_s = self.options.max_bytes, self.options.timeout_s
        if _is_on_disk(address):
            return Fetched(read_regular(address if is_local(address) else absolute(address), max_bytes))
        if is_http(address):
            with self._get(address, {}) as response:
                data = self._body(response)
                return Fetched(data, secrets_digest(address) + (_validators(response) or _digest(data)))
        self._leave_parent()
        if is_s3(address) and s3.is_plain(address):
            return Fetched(self._s3.read(address, max_bytes, timeout_s, _WHOLE_TRY * timeout_s))
        # These clients offer no deadline, so a read that overruns is left behind on a thread of its own.
        read = DaemonThreads(1, idle_s=0).submit(lambda: read_within(backend_for(address).stream(address), max_bytes))
        try:
            return Fetched(read.result(_WHOLE_TRY * timeout_s))
        except TimeoutError:
            raise TransientError("timed out") from None

    def _unchanged(self, address: str, token: str) -> bool:
        # A server's validators hold for one resource, and other secrets may name another.
        if not token.startswith(secrets := secrets_digest(address)):
            return False
        token = token.removeprefix(secrets)
        kind, _, value = token.partition(":")
        since = value.rpartition("|")[0]
        condition = {"etag": {"If-None-Match": value}, "modified": {"If-Modified-Since": since}}.get(kind, {})

        def ask() -> bool:
            with self._get(address, condition) as response:
                if response.status == 304:  # A server also says this of a file replaced by an older one.
                    return kind == "etag" or response.headers.get("Last-Modified", since) == since
                return token == (_validators(response) if condition else _digest(self._body(response)))

        try:
            return is_http(address) and self._outages.patiently(address, ask)
        except OSError:
            return False

    def _get(self, address: str, headers: dict[str, str]) -> Any:
        from lookalike.io import web

        allow = tuple(self.options.allow)
        timeout_s = self.options.timeout_s
        headers = {"User-Agent": self.options.user_agent, **headers}
        return web.get(address, headers, allow=allow, timeout_s=timeout_s, within_s=_WHOLE_TRY * timeout_s)

    def _body(self, response: Any) -> bytes:
        if (response.length_remaining or 0) > self.options.max_bytes:
            raise TooLargeError(self.options.max_bytes)
        data = read_within(response.stream(CHUNK_BYTES), self.options.max_bytes)
        # Servers also label images as text, so the label counts only where the bytes agree with it.
        is_text = response.headers.get("Content-Type", "").startswith("text/") and not _BINARY.search(data, 0, 512)
        if is_text or _MARKUP.match(data):
            raise PageError(f"the server sent {'a page of text' if data else 'nothing'} in place of an image")
        return data


def _failure(address: str, error: Exception) -> FetchError:
    if isinstance(error, FetchError):
        return error
    if isinstance(error, FileNotFoundError | NotADirectoryError | HiddenError):
        return FetchError(f"not found ({error})" if is_http(address) else "not found", gone=True)
    why = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return FetchError(f"can't be read: {redact(why)}")


def _windows(places: Iterable[packed.Place]) -> Iterator[list[packed.Place]]:
    """As many images at a time as may be held in memory, within which they are read in their files' order."""
    window, size = [], 0
    for place in places:
        window.append(place)
        size += max(place.size, _LEAST_BYTES)
        if size >= _READ_AHEAD_BYTES:
            yield window
            window, size = [], 0
    if window:
        yield window


def _is_on_disk(address: str) -> bool:
    return is_local(address) or address.startswith("file://")


def _validators(response: Any) -> str | None:
    headers = response.headers
    if etag := headers.get("ETag"):
        return f"etag:{etag}"
    # A file read in the second that it was written may change again and keep its time.
    modified = parsedate(headers.get("Last-Modified"))
    now = parsedate(headers.get("Date"))
    if modified and now and modified < now:
        return f"modified:{headers['Last-Modified']}|{headers.get('Content-Length', '')}"
    return None


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()[:32]}"
