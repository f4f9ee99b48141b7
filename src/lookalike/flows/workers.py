"""Where shards run: on threads of this process, or on Ray."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, Self, TypeVar

from prefect import Task
from prefect.futures import PrefectFuture
from prefect.task_runners import ThreadPoolTaskRunner

from lookalike.settings import Settings

R = TypeVar("R")

_LOCAL_SLOTS = 2
"""Two at once, so that the next shard loads while this one computes."""


class Workers:
    """Started by the first shard, so that a run with nothing to do starts nothing."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._stack = ExitStack()
        self._runner: Any = None

    @property
    def in_process(self) -> bool:
        return self.settings.ray is None

    def map(self, task: Task[..., R], calls: Iterable[dict[str, Any]], *, gpu: bool = False) -> Iterator[R]:
        """Results in order. `calls` is consumed only as workers come free, so it may be long, lazy or cut short."""
        running: deque[PrefectFuture[R]] = deque()
        for parameters in calls:
            self._runner = self._runner or self._stack.enter_context(ThreadPoolTaskRunner(_LOCAL_SLOTS))
            running.append(self._runner.submit(task, parameters))
            if len(running) >= _LOCAL_SLOTS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
