"""From uploaded photos to vectors: each is decoded by itself, and those that are waiting share a forward pass."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lookalike.serving.decoding import decode, decode_if_ordinary, load_decoders
from lookalike.serving.lanes import Lane, busy

if TYPE_CHECKING:
    from torch import Tensor

    from lookalike.model.encoder import Encoder

PHOTOS_A_CORE = 32


@dataclass(frozen=True)
class _Decoded:
    encoder: Encoder
    pixels: Tensor
    vector: asyncio.Future[NDArray[np.float32]]


class Photos:
    """For the event loop's thread alone. No photo is held back to fill a batch.

    A photo that is alone gets every core. Under load each core runs small batches of its own, as in the pipeline,
    since threads that share one pass would wait for whichever of them a decoder has displaced.
    """

    def __init__(self, cores: int, on_batch: Callable[[int], None]) -> None:
        self._cores = self._idle_cores = cores
        self._on_batch = on_batch
        self._most = PHOTOS_A_CORE * cores
        self._decoders = Lane("decode", 2 * cores, self._most)
        self._slow_decoder = Lane("slow-decode", 1, 4)
        self._model = ThreadPoolExecutor(cores, "model")
        # OpenMP keeps a team for each thread that has used it. Once those outnumber the cores, they sleep between
        # operations, where they would spin. So passes on every core all start from one thread.
        self._whole_model = ThreadPoolExecutor(1, "whole-model")
        self._waiting: list[_Decoded] = []
        self._in_flight = 0
        load_decoders()

    async def embed(self, encoder: Encoder, data: bytes, box: Any) -> NDArray[np.float32]:
        if self._in_flight >= self._most:
            raise busy()
        self._in_flight += 1
        try:
            pixels = await self._decoders.run(decode_if_ordinary, encoder, data, box)
            if pixels is None:
                self._in_flight -= 1  # It is no reason to keep a core from the others.
                try:
                    pixels = await self._slow_decoder.run(decode, encoder, data, box)
                finally:
                    self._in_flight += 1
            self._waiting.append(photo := _Decoded(encoder, pixels, asyncio.get_running_loop().create_future()))
            self._launch()
            return await photo.vector
        finally:
            self._in_flight -= 1

    def _launch(self) -> None:
        from lookalike.embedding.model_stage import batch_size

        while self._waiting and self._idle_cores:
            encoder = self._waiting[0].encoder  # During a rollout there are two.
            size = batch_size(encoder.device, self._cores)
            cores = self._idle_cores
            if encoder.device.type == "cpu":
                cores = min(max(self._cores // max(self._in_flight, 1), 1), cores)
                size = min(size, -(-len(self._waiting) * cores // self._idle_cores))
            batch = [photo for photo in self._waiting if photo.encoder is encoder][:size]
            self._waiting = [photo for photo in self._waiting if not any(photo is taken for taken in batch)]
            self._idle_cores -= cores
            self._on_batch(len(batch))
            threads = self._whole_model if cores == self._cores else self._model
            running = threads.submit(_forward, encoder, [photo.pixels for photo in batch], cores)
            asyncio.wrap_future(running).add_done_callback(partial(self._deliver, batch, cores))

    def _deliver(self, batch: list[_Decoded], cores: int, done: asyncio.Future[NDArray[np.float32]]) -> None:
        self._idle_cores += cores
        for row, photo in enumerate(batch):
            if photo.vector.cancelled():
                continue
            if error := done.exception():
                photo.vector.set_exception(error)
            else:
                photo.vector.set_result(done.result()[row])
        self._launch()


def _forward(encoder: Encoder, pixels: list[Tensor], cores: int) -> NDArray[np.float32]:
    import torch

    if torch.get_num_threads() != cores:  # Each thread has its own setting.
        torch.set_num_threads(cores)
    return encoder.vectors(pixels)
