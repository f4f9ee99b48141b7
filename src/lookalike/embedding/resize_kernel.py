"""Resize and crop (or pad) a batch of images of any sizes in one Triton launch."""

from collections.abc import Sequence
from typing import no_type_check

import torch
import triton
import triton.language as tl
from torch import Tensor

from lookalike.images.fitting import geometry
from lookalike.records.model import Preprocessing

# A model with any other resize, such as Lanczos, gets no GPU lane: the loaders decode all of its images.
_SUPPORTS = {"bilinear": 1, "bicubic": 2}


def resize_batch(images: Sequence[Tensor], preprocessing: Preprocessing) -> Tensor:
    """uint8 (3, height, width) each, with any strides, to (n, side, side, 3). Keep them alive until it has run."""
    if preprocessing.resample not in _SUPPORTS:
        raise NotImplementedError(f"the model asks for a {preprocessing.resample} resize")
    device, side = images[0].device, preprocessing.side
    rows = []
    for image in images:
        _, height, width = image.shape
        rows.append((image.data_ptr(), height, width, *image.stride(), *geometry(height, width, preprocessing)))
    table = torch.tensor(rows)
    if device.type == "cuda":
        table = table.pin_memory().to(device, non_blocking=True)
    out = torch.empty(len(images), side, side, 3, dtype=torch.uint8, device=device)
    _resize_row[(len(images), side)](table, out, side, triton.next_power_of_2(side), _SUPPORTS[preprocessing.resample])
    return out


@triton.jit
@no_type_check
def _weight(x, SUPPORT: tl.constexpr):
    x = tl.abs(x)
    if SUPPORT == 1:
        weight = tl.maximum(1 - x, 0.0)
    else:
        near, far = (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2
        weight = tl.where(x < 1, near, tl.where(x < 2, far, 0.0))
    return weight


@triton.jit
@no_type_check
def _resize_row(table, out, SIDE: tl.constexpr, BLOCK: tl.constexpr, SUPPORT: tl.constexpr):
    """One output row of one image, with Pillow's antialiased filters. What lies outside the picture is white."""
    image, y = tl.program_id(0), tl.program_id(1)
    row = table + image * 10
    pixels = tl.load(row).to(tl.pointer_type(tl.uint8))
    h, w = tl.load(row + 1).to(tl.int32), tl.load(row + 2).to(tl.int32)
    stride_c, stride_y, stride_x = tl.load(row + 3), tl.load(row + 4), tl.load(row + 5)
    resized_h, resized_w = tl.load(row + 6), tl.load(row + 7)
    scale_y, scale_x = h / resized_h.to(tl.float32), w / resized_w.to(tl.float32)
    blur_y, blur_x = tl.maximum(scale_y, 1.0), tl.maximum(scale_x, 1.0)
    xs = tl.arange(0, BLOCK)
    resized_y, resized_x = y + tl.load(row + 8), xs + tl.load(row + 9)
    # Triton's interpreter gives a mask the wrong type if a scalar comparison is part of it.
    columns = tl.where((resized_y >= 0) & (resized_y < resized_h), SIDE, 0)
    shown = (xs < columns) & (resized_x >= 0) & (resized_x < resized_w)
    centre_y, centre_x = (resized_y + 0.5) * scale_y, (resized_x + 0.5) * scale_x
    y0 = tl.maximum((centre_y - SUPPORT * blur_y + 0.5).to(tl.int32), 0)
    y1 = tl.minimum((centre_y + SUPPORT * blur_y + 0.5).to(tl.int32), h)
    x0 = tl.maximum((centre_x - SUPPORT * blur_x + 0.5).to(tl.int32), 0)
    red = tl.zeros([BLOCK], tl.float32)
    green, blue, total = red, red, red
    for i in range(0, (2 * SUPPORT * blur_x).to(tl.int32) + 1):
        x = x0 + i
        inside = (x < w) & shown
        weight_x = tl.where(inside, _weight((x + 0.5 - centre_x) / blur_x, SUPPORT), 0.0)
        for source_y in range(y0, y1):
            weight = weight_x * _weight((source_y + 0.5 - centre_y) / blur_y, SUPPORT)
            source = pixels + source_y * stride_y + x * stride_x
            total += weight
            red += weight * tl.load(source, inside, 0)
            green += weight * tl.load(source + stride_c, inside, 0)
            blue += weight * tl.load(source + 2 * stride_c, inside, 0)
    total = tl.where(shown, total, 1.0)
    at, keep = out + ((image * SIDE + y) * SIDE + xs) * 3, xs < SIDE
    tl.store(at, tl.where(shown, tl.clamp(red / total + 0.5, 0, 255), 255.0).to(tl.uint8), keep)
    tl.store(at + 1, tl.where(shown, tl.clamp(green / total + 0.5, 0, 255), 255.0).to(tl.uint8), keep)
    tl.store(at + 2, tl.where(shown, tl.clamp(blue / total + 0.5, 0, 255), 255.0).to(tl.uint8), keep)
