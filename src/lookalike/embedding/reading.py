"""A loader's reads, which run on from one order into the next, and never wait behind a slow one."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from itertools import count
from queue import Empty, PriorityQueue

from lookalike.io.fetch import Fetched, Fetcher, FetchError, ReadAhead
from lookalike.io.locations import is_local
from lookalike.io.packed import place_of

Result = Fetched | FetchError


class Reads[T]:
    """Used by one thread. Its length is the number of rows that have been added and not taken.

    Each remote file is a request of its own. Local files and the images inside data files are read in their order.
    """

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._in_order: deque[tuple[T, int, Iterator[Result]]] = deque()
        self._waiting: deque[tuple[T, int, str]] = deque()
        # The earliest comes out first, so two orders mix only where a read is late.
        self._arrived: PriorityQueue[tuple[int, T, int, Future[Result]]] = PriorityQueue()
        self._turns = count()
        self._begun = 0
        self._ahead = ReadAhead()

    def __len__(self) -> int:
        return len(self._in_order) + len(self._waiting) + self._begun

    @property
    def is_running_low(self) -> bool:
        return not self._in_order and not self._waiting and self._begun <= self._ahead.most / 2

    def add(self, order: T, addresses: Mapping[int, str]) -> None:
        in_order = {row: address for row, address in addresses.items() if is_local(address) or place_of(address)}
        results = self._fetcher.fetch_many(in_order.values())
        self._in_order.extend((order, row, results) for row in in_order)
        self._waiting.extend((order, row, address) for row, address in addresses.items() if row not in in_order)

    def take(self, patience_s: float) -> tuple[T, int, Callable[[], Result]] | None:
        """An order, one of its rows, and a function to call once for the image. None if nothing arrived in time."""
        while self._waiting and self._begun < self._ahead.most:
            self._begin(*self._waiting.popleft())
        if self._in_order:
            order, row, results = self._in_order.popleft()
            return order, row, partial(next, results)
        try:
            _, order, row, future = self._arrived.get(timeout=patience_s)
        except Empty:
            return None
        self._begun -= 1
        return order, row, partial(self._ahead.result, future)

    def _begin(self, order: T, row: int, address: str) -> None:
        turn = next(self._turns)
        self._begun += 1
        self._fetcher.begin(address).add_done_callback(lambda future: self._arrived.put((turn, order, row, future)))
