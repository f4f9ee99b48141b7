"""Which failures are worth another try, and the backoff between tries."""

import errno
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
ATTEMPTS = 5
FIRST_WAIT_S = 0.25
_PASSING = (errno.EAGAIN, errno.EBUSY, errno.EIO, errno.ESTALE, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN)


class TransientError(ConnectionError):
    """Throttling, a server error or a broken connection: worth another try, after `wait_s` at least."""

    wait_s = 0.0


class SpentError(TransientError):
    """A client has already retried this, so only a much later try is worth making."""


def is_transient(error: BaseException) -> bool:
    """Whether the same call may work later: a timeout, a broken connection, throttling or a server error."""
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    # The clients behind fsspec's file systems keep the HTTP status under one of these names.
    status = getattr(error, "status", None) or getattr(error, "status_code", None) or getattr(error, "code", None)
    return status in (408, 429, 500, 502, 503, 504) or (isinstance(error, OSError) and error.errno in _PASSING)


def pause(error: Exception, failures: int) -> None:
    """Wait before the next try, or raise `error` if it is permanent or the tries are spent."""
    if failures >= ATTEMPTS or isinstance(error, SpentError) or not is_transient(error):
        raise error
    time.sleep(max(FIRST_WAIT_S * 2 ** (failures - 1) * random.uniform(0.5, 1), getattr(error, "wait_s", 0)))


def retried(call: Callable[[], T]) -> T:
    failures = 0
    while True:
        try:
            return call()
        except Exception as error:
            failures += 1
            pause(error, failures)


class Outages:
    """Stops waiting on a host that has answered nothing for `patience_s`, so that a run on a dead one still ends."""

    _FAILURES = 64

    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._lock = threading.Lock()
        self._down: dict[str, tuple[float, float, int]] = {}  # Since when, when last tried, and how many reads failed.

    def retried(self, host: str, call: Callable[[], T]) -> T:
        with self._lock:
            now = time.monotonic()
            since, tried, failures = self._down.get(host, (now, now, 0))
            if now - tried > self._patience_s:
                del self._down[host]  # Old news.
            elif failures >= self._FAILURES and now - since > self._patience_s:
                if now - tried < self._patience_s / 10:
                    raise SpentError("its host has stopped answering")
                self._down[host] = since, now, failures  # This read finds out whether it is back.
        answered = True
        try:
            return retried(call)
        except Exception as error:
            answered = not is_transient(error)
            raise
        finally:
            with self._lock:
                since, _, failures = self._down.pop(host, (now, now, 0))
                if not answered:
                    self._down[host] = since, time.monotonic(), failures + 1
