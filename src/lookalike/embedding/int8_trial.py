"""Moving a CPU to int8 by itself, once that has proved as exact as promised, and faster, on the run's own images."""

import logging
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lookalike.errors import one_line
from lookalike.model.forward import Forward, is_lean, load_forward, pick_dtype
from lookalike.records.model import ModelInfo

log = logging.getLogger("lookalike")

WAIT_IMAGES = 64
"""A run of no more would spend longer on the trial than it saved."""
TRIAL_IMAGES = 32
AUDIT_EVERY = 64
"""In batches."""
# Stricter than the promised 0.999 and 0.99: decoding a large photo takes its share, and most images go uncompared.
_LEAST_MEAN, _LEAST_COSINE = 0.9993, 0.997
_LEAST_GAIN = 1.05
_BLOCK_SHARES = {"dinov2": 1, "siglip": 0.5}
"""Rounding SigLIP's early blocks costs recall, and spoils odd images that no sample would meet."""
_WIDEST = 768
"""A larger model's second copy would take gigabytes."""


class Int8Trial:
    """A forward pass that threads may share. It gives the floats' vectors for every batch that it runs both ways."""

    def __init__(self, floats: Forward, load_int8: Callable[[], Forward]) -> None:
        self._floats, self._load_int8 = floats, load_int8
        self._int8: Forward | None = None
        self._lock = threading.Lock()
        self._images = self._trusted_batches = 0
        self._cosines: deque[float] = deque(maxlen=TRIAL_IMAGES)
        self._gains: deque[float] = deque(maxlen=TRIAL_IMAGES)
        self.int8_images = 0

    def __call__(self, pixels: Tensor) -> Tensor:
        with self._lock:
            begins = self._images <= WAIT_IMAGES < self._images + len(pixels)
            self._images += len(pixels)
            self._trusted_batches -= 1
            int8, is_trusted = self._int8, self._trusted_batches >= 0
        if int8 and is_trusted and (vectors := int8(pixels)).isfinite().all():
            with self._lock:
                self.int8_images += len(pixels)
            return vectors
        started = time.thread_time()
        vectors = self._floats(pixels)
        floats_s = time.thread_time() - started
        try:
            if begins:
                self._int8 = self._load_int8()
            elif int8:
                started = time.thread_time()
                cosines = torch.linalg.vecdot(int8(pixels), vectors)
                self._judge(cosines, floats_s / max(time.thread_time() - started, 1e-9))
        except Exception as error:  # Its operators are private, and not every CPU has them.
            self._give_up(one_line(error))
        return vectors

    def _judge(self, cosines: Tensor, gain: float) -> None:
        """By the latest images alone, since a catalogue's order often puts one kind of picture after another."""
        with self._lock:
            self._cosines.extend(cosines.tolist())
            self._gains.append(gain)
            if not (least := cosines.min().item()) >= _LEAST_COSINE:
                self._give_up(f"an image's cosine with its vector in floats is {least:.4f}")
            elif len(self._cosines) < TRIAL_IMAGES:
                return
            elif (mean := statistics.fmean(self._cosines)) < _LEAST_MEAN:
                self._give_up(f"the mean cosine with the vectors in floats is {mean:.5f}")
            elif statistics.median(self._gains) < _LEAST_GAIN:
                self._give_up("it is no faster on this CPU")
            else:  # After a poor batch, the next is compared too.
                self._trusted_batches = AUDIT_EVERY - 1 if cosines.mean() >= _LEAST_MEAN else 0

    def _give_up(self, why: str) -> None:
        # Several threads may each find a reason.
        level = logging.INFO if self._int8 and self.int8_images else logging.DEBUG
        self._int8 = None
        log.log(level, "Carrying on without int8: %s.", why)


def trial_for(floats: Forward, folder: Path, info: ModelInfo, device: torch.device) -> Int8Trial | None:
    """Only for the families whose recall and worst images are known to bear it."""
    share = _BLOCK_SHARES.get(info.family)
    if not share or device.type != "cpu" or info.backbone_dim > _WIDEST or not is_lean(folder, info):
        return None
    return Int8Trial(floats, partial(load_forward, folder, info, device, pick_dtype(device, "auto"), int8=share))
