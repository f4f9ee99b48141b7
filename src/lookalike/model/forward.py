"""The fastest forward pass for a model on a device."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from lookalike.devices import resolve_device
from lookalike.model.layers import Layers
from lookalike.model.modules import through_transformers
from lookalike.model.vit import Vit
from lookalike.model.vit_checkpoint import Weights, read_shape
from lookalike.records.model import ModelInfo, Precision

Forward = Callable[[Tensor], Tensor]
"""uint8 pixels (n, side, side, 3) on the device, to unit float32 backbone vectors. A zero output becomes NaN."""

PRECISION_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_CPU_FLAGS = Path("/proc/cpuinfo")


def device_name(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def pick_device(name: str) -> torch.device:
    device = torch.device(resolve_device(name))
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def pick_dtype(device: torch.device, precision: Precision) -> torch.dtype:
    """With int8, that of the work that stays in floats."""
    if precision == "fp32":
        return torch.float32
    if device.type == "cuda":
        return torch.float16
    # Without bf16 units, bf16 is emulated and slower than fp32.
    try:
        has_units = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    except Exception:  # Both are private, so any release may drop or change them.
        has_units = (
            torch.backends.mkldnn.is_available() and _CPU_FLAGS.exists() and "avx512_bf16" in _CPU_FLAGS.read_text()
        )
    return torch.bfloat16 if has_units else torch.float32


def is_lean(folder: Path, info: ModelInfo) -> bool:
    """Whether the model has a forward pass that needs no transformers."""
    return read_shape(folder, info) is not None


def load_forward(
    folder: Path,
    info: ModelInfo,
    device: torch.device,
    dtype: torch.dtype,
    *,
    lean: bool = True,
    private_ops: bool = True,
    int8: float = 0,
) -> Forward:
    """Not yet proven: see `proof.proven_forward`. `int8` is as for `Vit`."""
    model: Forward
    layers = Layers(device, dtype, private_ops)
    if lean and (shape := read_shape(folder, info)):
        model = Vit(Weights(folder, info.family), shape, info, layers, int8=int8)
    else:
        model = through_transformers(folder, info.preprocessing.side, layers)

    def forward(pixels: Tensor) -> Tensor:
        vectors = model(pixels).float()
        return vectors / vectors.norm(dim=1, keepdim=True)

    return forward
