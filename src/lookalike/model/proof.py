"""No forward pass is used until it has given a known image its known vector, on the device that will run it."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lookalike.errors import LookalikeError, one_line
from lookalike.images.decoding import open_image
from lookalike.images.trials import draw_test_image, plain_square
from lookalike.model.checkpoint import read_json
from lookalike.model.forward import (
    PRECISION_NAMES,
    Forward,
    device_name,
    is_lean,
    load_forward,
    pick_dtype,
)
from lookalike.model.head import apply_head, load_head
from lookalike.model.identity import check_fingerprint
from lookalike.model.reference import Reference
from lookalike.records.model import INFO_FILE, TEST_IMAGE_FILE, TEST_VECTOR_FILE, ModelInfo, Precision

log = logging.getLogger("lookalike")

LEAST_PROOF_COSINE = 0.998
# Some networks, such as ResNet-50 in bf16, lose enough to rounding to pass the proof and yet miss the tolerance.
_LEAST_ROUNDED_COSINE = 0.9995
TOO_LITTLE_MEMORY = "The GPU has too little free memory for even one image. Free some, or use a smaller model."


class _Way(NamedTuple):
    name: str
    dtype: torch.dtype
    load: Callable[[torch.dtype], Forward]
    least_cosine: float = LEAST_PROOF_COSINE
    int8: bool = False

    @property
    def precision(self) -> str:
        return "int8" if self.int8 else PRECISION_NAMES[self.dtype]


class Proven(NamedTuple):
    forward: Forward
    precision: str


def proven_forward(folder: Path, info: ModelInfo, device: torch.device, precision: Precision, batch: int) -> Proven:
    """The fastest forward pass that is right in every row of a batch. It says so if that isn't the usual one."""
    known = _Known(folder, info)
    first_fault = None
    for way in _ways(folder, info, device, precision):
        try:
            forward = way.load(way.dtype)
            vectors = _test_vectors(forward, known.pixels.to(device), batch)
        except LookalikeError:
            raise
        except torch.OutOfMemoryError:
            raise LookalikeError(TOO_LITTLE_MEMORY) from None
        except Exception as error:  # A new release of torch, or a device, may fail in any way.
            fault = one_line(error)
        else:
            if (cosine := known.least_cosine(vectors, way.least_cosine)) >= way.least_cosine:
                if first_fault:
                    log.warning("%s. Carrying on with %s in %s.", first_fault, way.name, way.precision)
                return Proven(forward, way.precision)
            if cosine >= LEAST_PROOF_COSINE and not way.int8:
                continue  # Nothing is broken: the model needs more bits.
            fault = f"the test image's vector has a cosine of {cosine:.4f} with the true one"
        where = f"{way.precision} on {device_name(device)}"
        first_fault = first_fault or f"The model's forward pass failed its proof in {where} ({fault})"
    fix = "Use --device cpu, and check the GPU and its driver" if device.type == "cuda" else "Install torch again"
    raise LookalikeError(f"{first_fault}, and so did every slower one. {fix}.")


def _ways(folder: Path, info: ModelInfo, device: torch.device, precision: Precision) -> list[_Way]:
    """Ways to run the model, fastest first."""
    dtype = pick_dtype(device, precision)
    # One setting serves GPU workers and the CPUs that embed queries, so a GPU keeps its fp16 without a word.
    wants_int8 = precision == "int8" and device.type == "cpu"
    load = partial(load_forward, folder, info, device)
    plainest = _Way("transformers", torch.float32, partial(load, lean=False, private_ops=False))
    fused = "torch's fused operators"
    if is_lean(folder, info):
        public = partial(load, private_ops=False)
        slower = [_Way("torch's public operators", each, public) for each in dict.fromkeys([dtype, torch.float32])]
        int8 = [_Way(fused, dtype, partial(load, int8=1), _LEAST_ROUNDED_COSINE, int8=True)] if wants_int8 else []
        return [*int8, _Way(fused, dtype, load), *slower, plainest]
    if wants_int8:
        log.warning("int8 is for DINOv2, DINOv3, CLIP, SigLIP and plain ViT. Carrying on with %s without.", info.name)
    rounded = [] if dtype == torch.float32 else [_Way(fused, dtype, load, _LEAST_ROUNDED_COSINE)]
    return [*rounded, _Way(fused, torch.float32, load), plainest]


def _test_vectors(forward: Forward, pixels: torch.Tensor, batch: int) -> NDArray[np.float32]:
    """The vector of `pixels` from each row of a batch, with its negative in half the others to show a mix-up."""
    while True:
        shown = torch.from_numpy(np.random.default_rng(0).permutation(batch) % 2 == 0).to(pixels.device)
        try:
            with torch.no_grad():
                batches = (
                    (torch.where(rows[:, None, None, None], pixels, 255 - pixels), rows) for rows in (shown, ~shown)
                )
                return torch.cat([forward(images)[rows] for images, rows in batches]).cpu().numpy()
        except torch.OutOfMemoryError:
            if batch == 1:
                raise
            batch //= 2


class _Known:
    """The test image and its vector. A package records the vector, which saves importing transformers."""

    def __init__(self, folder: Path, info: ModelInfo) -> None:
        self._folder, self._info, self._recorded = folder, info, None
        self._data = draw_test_image()
        image = None
        # The fingerprint doesn't cover these two files, so the model must work without them.
        with suppress(OSError, ValueError, LookupError, TypeError, LookalikeError):
            recorded = np.array(read_json(folder / TEST_VECTOR_FILE)["vector"], np.float32).reshape(info.dim)
            image = open_image(data := (folder / TEST_IMAGE_FILE).read_bytes())
            self._data, self._recorded = data, recorded
        self.pixels = torch.from_numpy(np.array(plain_square(image or open_image(self._data), info.preprocessing)))

    def least_cosine(self, vectors: NDArray[np.float32], enough: float) -> float:
        if self._recorded is not None:
            cosine = (apply_head(load_head(self._folder), vectors) @ apply_head(None, self._recorded)).min()
            if cosine >= enough:
                return float(cosine)
        return float((vectors @ self._true).min())

    @cached_property
    def _true(self) -> NDArray[np.float32]:
        """It has the last word, since the record may be damaged and a head may magnify rounding."""
        if (self._folder / INFO_FILE).exists():
            check_fingerprint(self._folder, self._info.fingerprint)  # With damaged weights, the reference is wrong too.
        return Reference(self._folder).images([self._data])[0]
