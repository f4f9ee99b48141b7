"""One call's worth of work, as it passes between the pipeline's threads."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lookalike.embedding.exchange import Order, Report
from lookalike.embedding.options import Embedded, Outcome

_order_numbers = count()


class Job:
    """Every row is settled exactly once, by whichever stage is the last to see it."""

    def __init__(self, addresses: Sequence[str], known: Path | None, dim: int, device: str, precision: str) -> None:
        self.addresses, self.known = addresses, known
        count = len(addresses)
        self.result = Embedded(
            outcomes=np.zeros(count, np.uint8),
            hashes=np.zeros(count, "S16"),
            vectors=np.zeros((count, dim), np.float16),
            reasons={},
            tokens={},
            busy_s={},
            device=device,
            precision=precision,
        )
        self.started = time.perf_counter()
        self.by_gpu_lane = np.zeros(count, bool)
        self.error: BaseException | None = None
        self.deaths: Counter[int | None] = Counter()
        """Loaders that died, by the row that they were decoding."""
        self._busy_s = dict.fromkeys(("reading", "decoding", "nvjpeg", "model"), 0.0)
        self._settled = 0
        self._changed = threading.Condition()

    def order(self, rows: Sequence[int], *, cpu_only: bool = False) -> Order:
        return Order(next(_order_numbers), {row: self.addresses[row] for row in rows}, self.known, cpu_only)

    def record(self, report: Report) -> None:
        self.result.hashes[list(report.hashes)] = list(report.hashes.values())
        self.result.tokens.update(report.tokens)
        self.settle(report.settled)

    def settle(self, rows: Mapping[int, tuple[Outcome, str | None]]) -> None:
        for row, (outcome, reason) in rows.items():
            self.result.outcomes[row] = outcome
            if reason:
                self.result.reasons[row] = reason
        self._advance(len(rows))

    def deliver(self, rows: NDArray[np.int64], vectors: NDArray[np.float16]) -> None:
        # A unit vector's sum can't overflow, and a zero vector has become NaN.
        usable = np.isfinite(vectors.sum(axis=1, dtype=np.float32))
        self.result.vectors[rows[usable]] = vectors[usable]
        # The arithmetic or the device may be at fault rather than the image, so the next run tries again.
        reason = f"no usable vector: the model's output in {self.result.precision} is zero or not finite"
        failure = Outcome.UNREACHABLE, reason
        self.settle(dict.fromkeys(rows[~usable].tolist(), failure))
        self._advance(int(usable.sum()))

    def spend(self, **seconds: float) -> None:
        with self._changed:
            for stage, spent in seconds.items():
                self._busy_s[stage] += spent

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self.error = self.error or error
            self._changed.notify()

    def wait(self, on_progress: Callable[[int], None] | None) -> None:
        told = 0
        while told < len(self.addresses):
            with self._changed:
                while self._settled == told and not self.error:
                    self._changed.wait()
                if self.error:
                    raise self.error
                step = self._settled - told
            told += step
            if on_progress:
                on_progress(step)
        busy_s = dict(self._busy_s)
        busy_s["decoding"] = max(busy_s["decoding"], busy_s.pop("nvjpeg"))  # The lanes work side by side.
        self.result.busy_s.update(busy_s)

    def _advance(self, count: int) -> None:
        if count:
            with self._changed:
                self._settled += count
                self._changed.notify()


class Decoded(NamedTuple):
    job: Job
    rows: NDArray[np.int64]
    pixels: Tensor
    """uint8 (n, side, side, 3), complete, and on the model's device if that had room."""


class DecodedQueue:
    """Takes images in pieces of any size and gives them out in batches. Producers wait while it is full."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._count, self._closed = capacity, 0, False
        self._pieces: deque[Decoded] = deque()
        self._filled = threading.Condition()
        self._turn = threading.Lock()

    def put(self, piece: Decoded) -> None:
        # One producer waits at a time, so that taking a batch doesn't wake them all.
        with self._turn, self._filled:
            self._filled.wait_for(lambda: self._count < self._capacity or self._closed)
            self._pieces.append(piece)
            self._count += len(piece.rows)
            self._filled.notify_all()

    def take(self, count: int, patience_s: float) -> list[Decoded]:
        """Up to `count` images, waiting a little for a full batch. Empty only once the queue is closed."""
        batch: list[Decoded] = []
        room = count
        with self._filled:
            while not self._closed and not batch:
                self._filled.wait_for(lambda: self._count or self._closed)
                self._filled.wait_for(lambda: self._count >= count or self._closed, patience_s)
                while room and self._pieces:
                    job, rows, pixels = self._pieces.popleft()
                    if len(rows) > room:
                        self._pieces.appendleft(Decoded(job, rows[room:], pixels[room:]))
                        rows, pixels = rows[:room], pixels[:room]
                    batch.append(Decoded(job, rows, pixels))
                    room -= len(rows)
                    self._count -= len(rows)
            self._filled.notify_all()
            return [] if self._closed else batch

    def close(self) -> None:
        with self._filled:
            self._closed = True
            self._filled.notify_all()
