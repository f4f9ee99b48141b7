"""Which failures are worth another try, and how long storage that is away is waited for."""

import errno
import logging
import os
import random
import re
import socket
import sys
import time
from collections.abc import Callable

from lookalike.errors import UsageError
from lookalike.io.locations import redact

log = logging.getLogger("lookalike")

PATIENCE_VARIABLE = "LOOKALIKE_PATIENCE_S"
ATTEMPTS = 5
_PATIENCE_S = 50.0
# One try at a large transfer, or at a silent server, can take longer than the whole patience.
_LEAST_TRIES = 3
_PASSING = (errno.EAGAIN, errno.EBUSY, errno.EIO, errno.ESTALE, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN)
_given_up: dict[str, float] = {}
_announced: dict[str, float] = {}


class TransientError(ConnectionError):
    """Throttling, a server error or a broken connection: worth another try, after `wait_s` at least."""

    wait_s = 0.0


class ThrottledError(TransientError):
    """A web host wants fewer requests."""


class SpentError(TransientError):
    """This has been waited for already, so no caller should wait for it again."""


def patience_s() -> float:
    """How long an outage is waited for. It comes from the environment, which child processes inherit."""
    try:
        return float(os.environ.get(PATIENCE_VARIABLE, _PATIENCE_S))
    except ValueError:
        raise UsageError(f"{PATIENCE_VARIABLE}: expected seconds, found {os.environ[PATIENCE_VARIABLE]!r}.") from None


def is_transient(error: BaseException) -> bool:
    """Whether the same call may work later: a timeout, a broken connection, throttling or a server error."""
    if isinstance(error, ConnectionError | TimeoutError | socket.gaierror):
        return True
    # The clients behind fsspec's file systems keep the HTTP status under one of these names.
    status = getattr(error, "status", None) or getattr(error, "status_code", None) or getattr(error, "code", None)
    return status in (408, 429, 500, 502, 503, 504) or (isinstance(error, OSError) and error.errno in _PASSING)


def is_worth_retrying(error: BaseException) -> bool:
    return is_transient(error) and not isinstance(error, SpentError)


def host_of(location: str) -> str:
    """The server or bucket that a location is on; empty for a local path."""
    found = re.match(r"[^/]+//[^/?#]*", location)
    return found[0] if found else ""


def back_off(error: Exception, failures: int, patience_s: float) -> None:
    """Sleep before the next try: from a quarter of a second up to five, at the usual patience."""
    longest_s = min(patience_s, _PATIENCE_S) / 10
    wait_s = min(longest_s / 20 * 2 ** min(failures - 1, 5), longest_s) * random.uniform(0.5, 1)
    time.sleep(max(wait_s, min(getattr(error, "wait_s", 0), patience_s)))


def announce_wait(host: str, error: Exception, patience_s: float) -> None:
    """One line for an outage, however many threads meet it."""
    now = time.monotonic()
    if host not in _announced or now - _announced[host] > patience_s:
        _announced[host] = now
        log.warning(redact(f"Waiting up to {patience_s:g} s for {host or 'the disk'}, which is failing: {error}"))


def is_interrupted() -> bool:
    """Whether any thread is unwinding from Ctrl-C. Its cleanup, and the threads that it joins, must not wait."""
    for error in sys._current_exceptions().values():
        while isinstance(error, Exception):
            error = error.__context__
        if isinstance(error, KeyboardInterrupt):
            return True
    return False


class Wait:
    """The failures in a row of one operation on `location`."""

    def __init__(self, location: str) -> None:
        self._host = host_of(location)
        self._failures = 0
        self._since = 0.0

    def answered(self) -> None:
        self._failures = 0
        _given_up.pop(self._host, None)
        _announced.pop(self._host, None)

    def failed(self, error: Exception) -> None:
        """Sleep until the next try is due. Raises if `error` is permanent, or has outlasted the patience."""
        if not is_transient(error):
            self.answered()
        if not is_worth_retrying(error):
            raise error
        now = time.monotonic()
        patience = patience_s()
        self._failures += 1
        if self._failures == 1:
            self._since = now
        # After one operation has waited in vain, those that follow it, such as the cleanup, get a single try.
        if is_interrupted() or now < _given_up.get(self._host, 0):
            raise SpentError(str(error)) from error
        if now - self._since >= patience and self._failures >= _LEAST_TRIES:
            _given_up[self._host] = now + patience
            raise SpentError(f"{error} (still failing after {now - self._since:.0f} s)") from error
        if self._failures >= _LEAST_TRIES:
            announce_wait(self._host, error, patience)
        back_off(error, self._failures, patience)


def retried[T](location: str, call: Callable[[], T]) -> T:
    """`call`, which must be safe to repeat, tried until it works or `location` has been away for too long."""
    wait = Wait(location)
    while True:
        try:
            result = call()
        except Exception as error:
            wait.failed(error)
        else:
            wait.answered()
            return result
