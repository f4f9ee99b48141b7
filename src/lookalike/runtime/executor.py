"""Where shards run: in this process, or on Ray. Either way their Prefect tasks stay in the flow's process."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cache
from importlib.util import find_spec
from itertools import chain, islice
from typing import Any, Protocol

from prefect import Task
from prefect.futures import PrefectFuture
from prefect.task_runners import ThreadPoolTaskRunner

from lookalike.devices import resolve_device
from lookalike.errors import UsageError
from lookalike.index import build as index
from lookalike.plan.shards import EmbedStats, ImageShard
from lookalike.progress import Advance, log
from lookalike.runtime.shard_slots import Slots, Stage, slot_count
from lookalike.runtime.worker import Worker
from lookalike.settings import Settings

_MOST_IN_FLIGHT = 1024
_WIDEN_EVERY_S = 0.25


class Executor(Protocol):
    """Nothing starts until the first shard, so a run with nothing to do starts nothing. Threads share it."""

    def begin(self, stage: Stage, files: Sequence[str]) -> None:
        """Called before a stage's first shard. `files` are local paths that a worker must see to be given one."""

    def width(self) -> int:
        """How many shards are worth having in flight. The flow asks throughout a stage, so workers are tended here."""

    def embed(self, shard: ImageShard, advance: Advance) -> EmbedStats:
        """Calls `advance` with as many images as were attempted, in one step or in many."""

    def fill(self, build: index.Build, shard: index.IndexShard) -> None: ...

    def rest(self) -> None:
        """Free the model, and make the shards in flight raise at once. Another stage may follow."""

    def close(self) -> None: ...


class InProcess(Worker):
    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device
        self._slots, self._slot_count = Slots(), 0
        self._counting = threading.Lock()

    def begin(self, stage: Stage, files: Sequence[str]) -> None:
        if stage == "embed" and self._device in ("auto", "cuda"):
            _mention_idle_gpus()
        self._slot_count = slot_count(stage, on_gpu=resolve_device(self._device) != "cpu")

    def width(self) -> int:
        with self._counting:
            return self._slot_count + self._slots.late

    def embed(self, shard: ImageShard, advance: Advance | None = None) -> EmbedStats:
        with self._counting:
            slot = self._slots.take("embed")
        try:
            return super().embed(shard, advance)
        finally:
            with self._counting:
                self._slots.free(slot)

    def close(self) -> None:
        self.rest()


def executor_for(settings: Settings) -> Executor:
    if not settings.ray:
        return InProcess(settings.device)
    if not find_spec("ray"):
        raise UsageError(
            "--ray needs Ray, which is not installed. In Lookalike's folder, with Python 3.14 (Ray has no build for "
            "3.15), run: pip install '.[ray]'"
        )
    if settings.device.startswith("cuda:"):
        raise UsageError(
            f"Ray gives each worker its GPU, so --device {settings.device} can't choose one. "
            "Use --device cuda, and CUDA_VISIBLE_DEVICES to limit the GPUs that Ray finds."
        )
    # Ray reads this when it is imported. Under `uv run`, it would upload the working directory, images and all.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    from lookalike.runtime.ray_executor import OnRay

    return OnRay(settings.ray, settings.device)


def fan_out[R](
    executor: Executor,
    task: Task[..., R],
    calls: Iterable[dict[str, Any]],
    stage: Stage,
    files: Sequence[str] = (),
) -> Iterator[R]:
    """Results as they finish. `calls` is consumed only as workers come free, so it may be long, lazy or cut short."""
    calls = iter(calls)
    if not (first := list(islice(calls, 1))):
        return
    calls = chain(first, calls)
    running: dict[Future[Any], PrefectFuture[R]] = {}
    executor.begin(stage, files)
    with ThreadPoolTaskRunner[Any](_MOST_IN_FLIGHT) as threads:
        try:
            while True:
                for parameters in islice(calls, max(executor.width() - len(running), 0)):
                    future = threads.submit(task, {"executor": executor, **parameters})
                    running[future.wrapped_future] = future
                if not running:
                    return
                for done in wait(running, _WIDEN_EVERY_S, FIRST_COMPLETED).done:
                    yield running.pop(done).result()
        except BaseException:
            executor.rest()  # Otherwise the shards in flight would be waited for.
            raise


@cache
def _mention_idle_gpus() -> None:
    import torch

    if (count := torch.cuda.device_count()) > 1:
        log.info("Using 1 of %d GPUs. To use them all, install the `ray` extra and add --ray local", count)
