"""Searching in a process that was forked from one that had searched, as a pre-forking server's workers are.

A fork copies one thread. OpenMP, in FAISS and in torch, keeps a team for each thread that has used it, so in the child
that thread would wait for ever for its team. A new thread gets a new team. And a lock that another thread held would
never be released, so a fork waits for the searches in progress.
"""

import os
import threading
import time
from collections.abc import Callable
from functools import wraps

import faiss

from lookalike.io.threads import DaemonThreads

_door = threading.RLock()
"""Held during a fork, so that no search starts."""
_searching: set[int] = set()
_stand_ins: dict[int, DaemonThreads] = {}
"""In a forked process: the thread that came through the fork, and the new one that searches for it."""


def fork_safe[**P, T](search: Callable[P, T]) -> Callable[P, T]:
    @wraps(search)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        thread = threading.get_ident()
        if thread in _searching:
            return search(*args, **kwargs)
        if thread in _stand_ins:
            return _hand_over(_stand_ins[thread], lambda: guarded(*args, **kwargs))
        try:
            with _door:
                _searching.add(thread)
            return search(*args, **kwargs)
        finally:
            _searching.discard(thread)

    return guarded


def _hand_over[T](stand_in: DaemonThreads, search: Callable[[], T]) -> T:
    team = faiss.omp_get_max_threads()  # Each thread has its own setting, and the caller's is the one that counts.

    def run() -> T:
        faiss.omp_set_num_threads(team)
        return search()

    return stand_in.submit(run).result()


def _before_fork() -> None:
    _door.acquire()
    while _searching - {threading.get_ident()}:
        time.sleep(0.001)


def _in_child() -> None:
    _stand_ins.clear()
    _stand_ins[threading.get_ident()] = DaemonThreads(1, idle_s=3600)
    _door.release()


os.register_at_fork(before=_before_fork, after_in_parent=_door.release, after_in_child=_in_child)
