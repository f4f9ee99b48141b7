"""Which failures are worth another try, and the backoff between tries."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
ATTEMPTS = 5
FIRST_WAIT_S = 0.25
_PASSING = (errno.EAGAIN, errno.EBUSY, errno.EIO, errno.ESTALE, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN)


def is_transient(error: BaseException) -> bool:
    """Whether the same call may work later: a timeout, a broken connection, throttling or a server error."""
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    # The clients behind fsspec's file systems keep the HTTP status under one of these names.
    status = getattr(error, "status", None) or getattr(error, "status_code", None) or getattr(error, "code", None)
    return status in (408, 429, 500, 502, 503, 504) or (isinstance(error, OSError) and error.errno in _PASSING)


def pause(error: Exception, failures: int) -> None:
    """Wait before the next try, or raise `error` if it is permanent or the tries are spent."""
    if failures >= ATTEMPTS or not is_transient(error):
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
