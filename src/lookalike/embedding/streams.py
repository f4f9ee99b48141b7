"""The little that the pipeline's threads need from CUDA. The same calls work on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from lookalike.progress import log


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """Keep this thread's work from queueing behind the model's."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        yield


def on_this_stream(device: torch.device, call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`call`, for another thread to run on this thread's stream."""
    if device.type != "cuda":
        return call
    stream = torch.cuda.current_stream(device)

    def run() -> Tensor:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            return call()

    return run


def mark(device: torch.device) -> Callable[[], None]:
    """A function that waits for what this thread has launched so far. It sleeps, where CUDA's default would spin."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))
    return event.synchronize


def upload(tray: Tensor, device: torch.device) -> Tensor:
    """A finished copy on the device. While a GPU is full it stays on the host, and the model fetches it from there."""
    try:
        copy = tray.to(device, non_blocking=True, copy=True)
    except torch.OutOfMemoryError:
        return tray.clone()
    mark(device)()
    return copy


@contextmanager
def pinned(memory: Tensor, device: torch.device) -> Iterator[None]:
    """Lock shared memory in place, so that the GPU copies straight from it."""
    if device.type != "cuda":
        yield
        return
    runtime = torch.cuda.cudart()
    if refused := int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        log.debug("Shared memory can't be pinned (CUDA error %d), so copies to the GPU are slower.", refused)
        # The error stays pending in this thread until a launch reports it.
        with suppress(RuntimeError):
            torch.ones(1, device=device)
    try:
        yield
    finally:
        if not refused:
            runtime.cudaHostUnregister(memory.data_ptr())
