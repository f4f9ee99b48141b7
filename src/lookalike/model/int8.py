"""A ViT's linear layers in 8 bits, on a CPU. They need no calibration, and no image affects another's numbers.

Plain rounding loses several times what the tolerance allows. Three things, none of which changes the exact product, win
it back:
- The class token and registers stay in floats. Their errors reach the vector whole, while the patches' average out.
- So does each image's mean token, whose error would be the same in every patch. Only what differs from it is rounded.
- A few channels are far larger than the rest, so channels are first mixed with each other.
"""

import math
from functools import cache

import torch
from torch import Tensor

from lookalike.model.layers import ACTIVATIONS, Activation, Layer, Layers

_MOST = 127
# A narrower layer has so little work that mixing twice would show in its time.
_LEAST_WIDTH_TO_MIX_TWICE = 512
_IN_PLACE = ACTIVATIONS | {"gelu": torch.ops.aten.gelu_, "silu": torch.ops.aten.silu_}


def int8_linear(layers: Layers, leading: int, weight: Tensor, bias: Tensor, activation: Activation = "none") -> Layer:
    """As `layers.linear`, for (n, tokens, width) with `leading` tokens before the patches.

    The layer overwrites its input. With more large temporaries, malloc hands their pages back after every call, and
    faulting them in again takes all the time that was saved.
    """
    in_floats = layers.linear(weight, bias, few_rows=True)
    width = weight.shape[1]
    near = math.gcd(width, 32)
    far = math.gcd(width, 8) if min(weight.shape) >= _LEAST_WIDTH_TO_MIX_TWICE else 1
    # A channel with small weights tends to have large inputs. This moves half of the difference across.
    gains = weight.square().sum(0).clamp(min=1e-20).pow(0.25).to(layers.dtype)
    multiply = _rounded_matmul(_mixed(weight / (gains * near * far), near, far))
    # Floats from 2**23 on are whole, so adding this rounds a number and leaves it in the lowest byte.
    middle = torch.full((width,), 2.0**23 + _MOST)

    def linear(x: Tensor) -> Tensor:
        if x.shape[1] <= leading:
            return _IN_PLACE[activation](in_floats(x))
        mean = x.mean(1, keepdim=True)
        exact = in_floats(torch.cat([x[:, :leading], mean], dim=1))
        rest = _mixed(torch.addcmul(mean * -gains, x, gains, out=x), near, far).float()
        steps = torch.maximum(rest.amax(2, keepdim=True), -rest.amin(2, keepdim=True)).clamp(min=1e-20) / _MOST
        rest = torch.addcdiv(middle, rest, steps, out=rest).view(torch.int32).byte()
        y = multiply(rest)
        torch.addcmul(exact[:, leading:], y, steps, out=y)
        y[:, :leading] = exact[:, :leading]
        return _IN_PLACE[activation](y.to(x.dtype))

    return linear


def _rounded_matmul(weight: Tensor) -> Layer:
    """Bytes that stand for -127 to 127, to their float32 product with `weight`."""
    # Without VNNI, x86 adds each two neighbouring products in 16 bits. So two weights together must fit in a byte too.
    pairs = weight[:, :-1:2] + weight[:, 1::2]
    steps = torch.maximum(weight.abs().amax(1), pairs.abs().amax(1)).clamp(min=1e-20) / _MOST
    packed = torch.ops.onednn.qlinear_prepack((weight / steps[:, None]).round_().to(torch.int8), None)
    zeros = torch.zeros(len(weight), dtype=torch.long)
    return lambda x: torch.ops.onednn.qlinear_pointwise(
        x, 1.0, _MOST, packed, steps, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


def _mixed(x: Tensor, near: int, far: int) -> Tensor:
    """Mix each `near` neighbouring channels, then each `far` distant ones. It may overwrite `x`.

    The dot product of two mixed rows is `near * far` times what it was.
    """
    mixed = x.reshape(-1, near) @ _hadamard(near, x.dtype).T
    if far > 1:
        shape = (-1, far, x.shape[-1] // far)
        mixed = torch.matmul(_hadamard(far, x.dtype), mixed.view(shape), out=x.view(shape))
    return mixed.view(x.shape)


@cache
def _hadamard(size: int, dtype: torch.dtype) -> Tensor:
    """Orthogonal rows of 1 and -1. With columns negated at random, or inputs of one sign would pile up in a channel."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return (matrix * (2 * torch.randint(2, (size,), generator=torch.Generator().manual_seed(0)) - 1)).to(dtype)
