"""The fastest matmul and attention on each device, for inference alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Layer = Callable[[Tensor], Tensor]
Activation = Literal["none", "gelu", "silu"]

ACTIVATIONS: dict[Activation, Layer] = {"none": lambda x: x, "gelu": F.gelu, "silu": F.silu}
_IN_ONE_DNN = {"none": ("none", ""), "gelu": ("gelu", "none"), "silu": ("swish", "")}
_USUAL_ROWS = 512


@dataclass(frozen=True)
class Layers:
    """Makes layers from weights. `private_ops` allows torch's fused operators, which may change in any release."""

    device: torch.device
    dtype: torch.dtype
    private_ops: bool = True

    @property
    def sum_dtype(self) -> torch.dtype:
        """bf16 has too few bits for the sum that runs through every block; fp16 has enough."""
        return torch.float32 if self.dtype == torch.bfloat16 else self.dtype

    def linear(self, weight: Tensor, bias: Tensor, activation: Activation = "none", *, few_rows: bool = False) -> Layer:
        """With `few_rows`, rearranging the weights in every call, as MKL does, would cost more than the product."""
        # Copies, since a checkpoint's own tensors would keep its whole file mapped.
        weight, bias = (part.to(self.device, self.dtype, copy=True) for part in (weight, bias))
        if self._has_one_dnn and (few_rows or not (self.dtype == torch.float32 and mkl_is_faster())):
            # oneDNN otherwise rearranges the weights in every call.
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
            name, variant = _IN_ONE_DNN[activation]
            return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, name, [], variant)
        if self.private_ops and activation == "gelu":
            return lambda x: torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True).view(
                *x.shape[:-1], -1
            )
        return lambda x: ACTIVATIONS[activation](F.linear(x.contiguous(), weight, bias))

    def convolution(self, like: nn.Conv2d, input_shape: list[int]) -> Layer:
        weight = like.weight.to(self.device, self.dtype, memory_format=torch.channels_last, copy=True)
        bias = None if like.bias is None else like.bias.to(self.device, self.dtype, copy=True)
        padding, stride, dilation, groups = like.padding, like.stride, like.dilation, like.groups
        if not self._has_one_dnn:
            return lambda x: F.conv2d(x, weight, bias, stride, padding, dilation, groups)
        # On one thread, torch would also pass over oneDNN for every 1×1 kernel.
        steps = padding, stride, dilation, groups
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *steps, input_shape)
        return lambda x: torch.ops.mkldnn._convolution_pointwise(x, packed, bias, *steps, "none", [], "")

    def norm(self, weight: Tensor, bias: Tensor, eps: float) -> Layer:
        weight, bias = self.constant(weight), self.constant(bias)
        return lambda x: F.layer_norm(x, weight.shape, weight, bias, eps)

    def constant(self, values: Tensor) -> Tensor:
        return values.to(self.device, self.sum_dtype, copy=True)

    @property
    def _has_one_dnn(self) -> bool:
        return self.private_ops and self.device.type == "cpu" and torch.backends.mkldnn.is_available()


def mkl_is_faster() -> bool:
    """oneDNN's matmul wins with AVX-512, which MKL leaves unused on AMD's cores. With AVX2 alone, it loses."""
    return torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX2"


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is (n, heads, tokens, head width), and the queries are already scaled."""
    if q.dtype == torch.bfloat16:
        # On a CPU the fused kernel leaves the bf16 units idle, and takes over twice as long as two matmuls.
        return (q @ k.mT).softmax(-1) @ v
    return F.scaled_dot_product_attention(q, k, v, scale=1.0)
