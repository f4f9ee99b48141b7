"""The pipeline's last stage: batches of pixels in, vectors out."""

import logging
import threading
import time
from contextlib import nullcontext

import torch
from torch import Tensor

from lookalike.embedding.jobs import Decoded, DecodedQueue
from lookalike.embedding.streams import mark
from lookalike.errors import LookalikeError, one_line
from lookalike.model.forward import Forward
from lookalike.model.layers import mkl_is_faster
from lookalike.model.proof import LEAST_PROOF_COSINE, TOO_LITTLE_MEMORY

log = logging.getLogger("lookalike")

# Compiling takes about ten seconds and saves microseconds an image, so it waits until that many have gone by.
COMPILE_AFTER_IMAGES = 1_000_000
# More threads than this spend their time waiting for the GIL.
_MAX_CPU_WORKERS = 16


def batch_size(device: torch.device, cores: int) -> int:
    if device.type == "cuda":
        return 256
    # MKL rearranges the weights in every call, which a larger batch pays for.
    return (4 if mkl_is_faster() else 2) * -(-cores // _MAX_CPU_WORKERS)


class ModelStage:
    """Run `work` on `workers` threads.

    On a CPU, each thread runs its own small batches, which stay in its core's cache and never wait for another core.
    On CUDA, two threads take turns to launch, so that one batch is queued while the one before it computes.
    """

    def __init__(self, forward: Forward, device: torch.device, cores: int) -> None:
        self._forward, self._device = forward, device
        self._on_gpu = device.type == "cuda"
        self._threads_each = -(-cores // _MAX_CPU_WORKERS)
        self.workers = 2 if self._on_gpu else cores // self._threads_each
        self.batch = batch_size(device, cores)
        self.queue = DecodedQueue(2 * self.workers * self.batch)
        self._compiled: Forward | None = None
        self._images_until_compiled = COMPILE_AFTER_IMAGES if self._on_gpu else None
        self._launching = threading.Lock() if self._on_gpu else nullcontext()
        self._default_threads = torch.get_num_threads()
        self._threads_set = threading.Barrier(self.workers, action=self._restore_default_threads)
        # glibc keeps up to twice the largest block that was ever freed, if that was under 32 MiB. This one lets it keep
        # a batch's temporaries, which it would otherwise hand back and fault in again for every layer.
        torch.empty(30 << 20, dtype=torch.uint8)

    def work(self) -> None:
        if not self._on_gpu:
            torch.get_num_threads()  # A thread's first call takes the default, which would undo the next line.
            torch.set_num_threads(self._threads_each)
            self._threads_set.wait()
        with torch.no_grad(), torch.cuda.device(self._device) if self._on_gpu else nullcontext():
            while self._next_batch():
                pass

    def _restore_default_threads(self) -> None:
        """`set_num_threads` also sets the default for threads that start later, so put that back from one of those."""
        thread = threading.Thread(target=torch.set_num_threads, args=(self._default_threads,))
        thread.start()
        thread.join()

    def _next_batch(self) -> bool:
        with self._launching:
            if not (taken := self.queue.take(self.batch, patience_s=0.05 if self._on_gpu else 0)):
                return False
            if not (pieces := [piece for piece in taken if not piece.job.error]):
                return True
            started = time.perf_counter()
            vectors = self._launch(pieces)
            wait = mark(self._device)
        wait()
        seconds_each = (time.perf_counter() - started) / self.workers / len(vectors)
        for (job, rows, _), part in zip(pieces, vectors.split([len(piece.rows) for piece in pieces]), strict=True):
            job.spend(model=seconds_each * len(rows))
            job.deliver(rows, part.numpy())
        return True

    def _launch(self, pieces: list[Decoded]) -> Tensor:
        """float16 vectors on the CPU, valid once the device has caught up."""
        # Pieces come from other streams, which may reuse their memory: the caller holds them until the device is done.
        while True:
            step = min(self.batch, sum(len(piece.rows) for piece in pieces))
            try:
                pixels = torch.cat([piece.pixels.to(self._device) for piece in pieces])
                return torch.cat([self._run(part) for part in pixels.split(step)]).half().to("cpu", non_blocking=True)
            except torch.OutOfMemoryError:
                if step == 1:
                    raise LookalikeError(TOO_LITTLE_MEMORY) from None
            self.batch, self._compiled = step // 2, None
            log.warning("The GPU ran out of memory. Carrying on with batches of %d.", self.batch)

    def _run(self, pixels: Tensor) -> Tensor:
        if (count := len(pixels)) < self.batch:  # Compiled code is for one shape.
            # cuDNN builds a plan for each new shape, so a GPU is shown only a few.
            spare = min(-count % 32, self.batch - count) if self._on_gpu else 0
            return self._forward(torch.cat([pixels, pixels.new_zeros(spare, *pixels.shape[1:])]))[:count]
        if self._images_until_compiled is not None:
            self._images_until_compiled -= len(pixels)
            if self._images_until_compiled < 0:
                self._images_until_compiled = None
                self._compile(pixels)
        return (self._compiled or self._forward)(pixels)

    def _compile(self, example: Tensor) -> None:
        try:
            compiled = torch.compile(self._forward, dynamic=False)
            cosine = (compiled(example) * self._forward(example)).sum(dim=1).min().item()
            if not cosine >= LEAST_PROOF_COSINE:
                raise RuntimeError(f"a vector has a cosine of {cosine:.3f} with the uncompiled one")
            self._compiled = compiled
        except Exception as error:  # It needs a C compiler, among other things.
            log.warning("The model can't be compiled (%s). Carrying on without.", one_line(error))
