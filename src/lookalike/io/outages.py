"""Retries for bulk reads, which tell a host that is away from one bad image on a host that works."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from lookalike.io import retry
from lookalike.io.pacing import Pace
from lookalike.io.retry import ATTEMPTS, SpentError, ThrottledError, TransientError

_PAGE_ATTEMPTS = 3
# Enough to outlast the time that many loaders take to find a host's rate.
_THROTTLED_ATTEMPTS = 16
# The reads that failed may all be bad images, so every other still gets a try, unless each try costs a timeout.
_DEAD_AFTER_SLOW_READS = 64


class PageError(TransientError):
    """A page in place of an image. That is an outage only if an address that gave an image now gives a page too."""


@dataclass
class _Host:
    pace: Pace
    witness: Callable[[], object] | None = None
    """The latest read that was answered. Repeating it shows whether the host is up."""
    answered: float = -math.inf
    """When that read began."""
    down_since: float | None = None
    tried: float = -math.inf
    is_lost: bool = False
    """It has been waited for in vain."""
    slow_reads: int = 0

    def forget_outage(self) -> None:
        self.down_since, self.is_lost, self.slow_reads = None, False, 0


class Outages:
    """A bad image costs a few tries, and a host that is away costs `patience_s` once. Threads may share this."""

    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._hosts: defaultdict[str, _Host] = defaultdict(lambda: _Host(Pace(patience_s)))
        self._waits_for_strangers = True

    def briefly[T](self, read: Callable[[], T]) -> T:
        """A few tries, with no wait for an outage to end."""
        for failures in range(1, ATTEMPTS):
            try:
                return read()
            except Exception as error:
                if not retry.is_worth_retrying(error) or isinstance(error, PageError):
                    raise
                retry.back_off(error, failures, self._patience_s)
        return read()

    def patiently[T](self, address: str, read: Callable[[], T]) -> T:
        name = retry.host_of(address)
        host = self._hosts[name]
        self._admit(host)
        failures, own_failures, failed = 0, 0, 0.0
        while True:
            began = time.monotonic()
            try:
                return self._ask(host, read)
            except Exception as error:
                if not retry.is_worth_retrying(error) or retry.is_interrupted():
                    raise
                failures = failures + 1
                is_page = isinstance(error, PageError)
                # Only a first try counts, or one address that is always refused would slow all the others.
                if isinstance(error, ThrottledError) and failures == 1:
                    host.pace.slow_down(error.wait_s)
                if (is_page and not host.witness) or (failures > 1 and self._is_up(host, failed)):
                    own_failures += 1
                elif self._gives_up(host, failures):
                    host.slow_reads += time.monotonic() - began > self._patience_s / 25
                    raise
                elif failures >= ATTEMPTS and not host.is_lost:
                    retry.announce_wait(name, error, self._patience_s)
                # The first failure is never checked against the witness, so it counts too.
                if own_failures + 1 >= _attempts(error):
                    raise
                failed = time.monotonic()
                retry.back_off(error, failures, self._patience_s)

    def _admit(self, host: _Host) -> None:
        """Fail at once on a silent host, but for one read now and then that finds out whether it is back."""
        now = time.monotonic()
        if host.is_lost and now - host.tried > 10 * self._patience_s:  # Old news.
            host.forget_outage()
        if host.slow_reads >= _DEAD_AFTER_SLOW_READS and now - host.tried < self._patience_s / 10:
            raise SpentError("its host has stopped answering")
        host.tried = now

    @staticmethod
    def _ask[T](host: _Host, read: Callable[[], T]) -> T:
        if not host.is_lost:
            host.pace.wait()
        began = time.monotonic()
        answered = True
        try:
            return read()
        except Exception as error:
            answered = not retry.is_transient(error)
            raise
        finally:
            if answered:
                host.witness, host.answered = read, began
                host.forget_outage()

    def _is_up(self, host: _Host, since: float) -> bool:
        if host.answered < since and host.witness:
            with suppress(Exception):  # `_ask` notes what came of it.
                self._ask(host, host.witness)
        return host.answered >= since

    def _gives_up(self, host: _Host, failures: int) -> bool:
        """Note that the host is down, and say whether the wait for it is over."""
        now = time.monotonic()
        since = host.down_since = now if host.down_since is None else host.down_since
        # A table may name thousands of domains that are long gone, so those that never answered share one wait.
        is_awaited = now - since < self._patience_s and (host.witness is not None or self._waits_for_strangers)
        if is_awaited or (failures < ATTEMPTS and not host.is_lost):
            return False
        host.is_lost, host.tried = True, now
        if not host.witness:
            self._waits_for_strangers = False
        return True


def _attempts(error: Exception) -> int:
    """How often an image is tried that fails in this way on a host that works."""
    if isinstance(error, PageError):
        return _PAGE_ATTEMPTS
    return _THROTTLED_ATTEMPTS if isinstance(error, ThrottledError) else ATTEMPTS
