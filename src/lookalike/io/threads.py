"""How many threads a process can keep busy, and threads for calls that may never return."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any


def usable_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return min(cores, -(-quota // period))


class DaemonThreads:
    """Threads that come and go with the work. Unlike a ThreadPoolExecutor's, they don't hold up Ctrl-C."""

    def __init__(self, most: int, idle_s: float = 5) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._most = most
        self._idle_s = idle_s

    def submit[T](self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._jobs.put((future, job))
            if self._threads < self._most:
                self._threads += 1
                threading.Thread(target=self._work, name="fetch", daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            try:
                self._run(*self._jobs.get(timeout=self._idle_s))
            except Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._threads -= 1
                        return

    @staticmethod
    def _run[T](future: Future[T], job: Callable[[], T]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)


def read_ahead[T, R](read: Callable[[T], R], inputs: Iterable[T], depth: int) -> Iterator[R]:
    """`map` on threads, holding at most `depth` results that the caller has not taken."""
    with ThreadPoolExecutor(depth) as pool:
        window: deque[Future[R]] = deque()
        for each in inputs:
            window.append(pool.submit(read, each))
            if len(window) >= depth:
                yield window.popleft().result()
        while window:
            yield window.popleft().result()
