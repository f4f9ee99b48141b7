"""One ViT for DINOv2, DINOv3, CLIP, SigLIP and plain ViT: for inference alone, straight from the checkpoint's files.

Against the transformers modules: one matmul for queries, keys and values; LayerScale folded into the weights; the
activation inside the matmul; and only the class token through the last block.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lookalike.model.int8 import int8_linear
from lookalike.model.layers import ACTIVATIONS, Layer, Layers, attention
from lookalike.model.vit_checkpoint import Shape, Weights
from lookalike.records.model import ModelInfo, Preprocessing


class Block(NamedTuple):
    norm: Layer
    qkv: Layer
    out: Layer
    mlp: Layer


class Vit:
    """uint8 pixels (n, side, side, 3) to pooled vectors (n, backbone_dim)."""

    def __init__(self, weights: Weights, shape: Shape, info: ModelInfo, layers: Layers, *, int8: float) -> None:
        """`int8` is the share of the blocks, counted from the last, that run in 8 bits."""
        self._weights, self._shape, self._layers, self._family = weights, shape, layers, info.family
        # In bf16, rounding a pixel moves it by up to half a level, which shows on a smooth gradient.
        self._precise = replace(layers, dtype=layers.sum_dtype)
        self._grid = info.preprocessing.side // weights["patches.weight"].shape[-1]
        start = self._start()
        self._stem = self._make_stem(info.preprocessing, start)
        self._rotate = self._make_rotation(shape.rope_theta, *start.shape) if shape.rope_theta else None
        rounded = partial(int8_linear, layers, len(start) - self._grid**2)
        # The first block picks up detail that is too faint for 8 bits.
        in_floats = max(1, round((1 - int8) * shape.depth))
        self._blocks = [
            self._make_block(f"blocks.{i}", layers.linear if i < in_floats else rounded) for i in range(shape.depth)
        ]
        self._pool = self._make_pool()
        del self._weights  # It keeps the files open.

    def __call__(self, pixels: Tensor) -> Tensor:
        x = self._stem(pixels)  # (n, tokens, width)
        for i, block in enumerate(self._blocks):
            qkv = block.qkv(block.norm(x).to(self._layers.dtype))
            q, k, v = qkv.unflatten(2, (3, self._shape.heads, -1)).permute(2, 0, 3, 1, 4)
            if self._rotate:
                q, k = self._rotate(q), self._rotate(k)
            if i == len(self._blocks) - 1 and self._family != "siglip":
                q, x = q[:, :, :1], x[:, :1]
            x = x + block.out(attention(q, k, v).transpose(1, 2).flatten(2))
            x = x + block.mlp(x)
        return self._pool(x)

    def _start(self) -> Tensor:
        """What is added to the patches (tokens, width): any class token and registers, then each patch's position."""
        weights, grid = self._weights, self._grid
        width = len(weights["patches.weight"])
        if self._family == "siglip":
            return weights["positions"]
        first = weights["class_token"].reshape(1, width)
        registers = weights["registers"][0] if "registers" in weights else first[:0]
        if self._shape.rope_theta:
            return torch.cat([first, registers, torch.zeros(grid * grid, width)])
        positions = weights["positions"].reshape(-1, width)
        trained = round((len(positions) - 1) ** 0.5)
        square = positions[1:].T.reshape(1, width, trained, trained)
        square = F.interpolate(square, (grid, grid), mode="bicubic", antialias="registers" in weights)
        return torch.cat([first + positions[:1], registers, square[0].flatten(1).T])

    def _make_stem(self, preprocessing: Preprocessing, start: Tensor) -> Layer:
        mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
        scale, shift = (1 / (255 * std)).to(self._layers.device), (-mean / std).to(self._layers.device)
        kernel, bias = self._weights.pair("patches")
        grid, patch = self._grid, kernel.shape[-1]
        kernel = kernel.permute(0, 2, 3, 1).flatten(1)
        padding = -kernel.shape[1] % 8  # Tensor cores want rows of a multiple of eight.
        embed = self._precise.linear(F.pad(kernel, (0, padding)), bias)
        norm = self._norm("pre_layrnorm") if self._family == "clip" else ACTIVATIONS["none"]
        start = self._layers.constant(start)

        def stem(pixels: Tensor) -> Tensor:
            pixels = torch.addcmul(shift, pixels[:, : grid * patch, : grid * patch], scale).to(start.dtype)
            patches = pixels.reshape(-1, grid, patch, grid, patch * 3).transpose(2, 3).flatten(3).flatten(1, 2)
            x = embed(F.pad(patches, (0, padding)))
            return norm(F.pad(x, (0, 0, len(start) - grid * grid, 0)) + start)

        return stem

    def _make_rotation(self, theta: float, tokens: int, width: int) -> Layer:
        """Rotary positions for (n, heads, tokens, head width). The tokens before the patches turn by nothing."""
        half = width // self._shape.heads // 2
        centres = (torch.arange(self._grid) + 0.5) * 2 / self._grid - 1
        frequencies = theta ** -torch.arange(0, 1, 2 / half)
        angles = (2 * torch.pi * torch.cartesian_prod(centres, centres).view(-1, 2, 1) * frequencies).flatten(1)
        angles = F.pad(angles, (0, 0, tokens - len(angles), 0))
        cos = self._layers.constant(angles.cos().tile(2))
        sin = self._layers.constant(torch.cat([-angles.sin(), angles.sin()], dim=1))
        return lambda x: torch.addcmul(x * cos, x.roll(half, dims=-1), sin).to(x.dtype)

    def _make_block(self, at: str, linear: Callable[..., Layer]) -> Block:
        qkv, bias = self._weights.joined(f"{at}.q", f"{at}.k", f"{at}.v")
        width = len(qkv) // 3
        for part in (qkv, bias):
            part[:width] *= (width / self._shape.heads) ** -0.5
        if not self._shape.rope_theta:
            # The keys' bias adds the same to all of a query's scores. Softmax ignores it, but it would use their bits.
            bias[width : 2 * width] = 0
        out = linear(*self._scaled(f"{at}.out", f"{at}.layer_scale1"))
        return Block(self._norm(f"{at}.norm1"), linear(qkv, bias), out, self._make_mlp(at, linear))

    def _make_mlp(self, at: str, linear: Callable[..., Layer]) -> Layer:
        layers, shape = self._layers, self._shape
        norm = self._norm(f"{at}.norm2")
        names = (f"{at}.gate", f"{at}.up") if f"{at}.gate.weight" in self._weights else (f"{at}.up",)
        weight, bias = (part * shape.gain for part in self._weights.joined(*names))
        up = linear(weight, bias, "none" if shape.gated else shape.activation)
        weight, bias = self._scaled(f"{at}.down", f"{at}.layer_scale2")
        down = linear(weight / shape.gain ** (2 if shape.gated else 1), bias)

        def mlp(x: Tensor) -> Tensor:
            hidden = up(norm(x).to(layers.dtype))
            if shape.gated:
                gate, hidden = hidden.chunk(2, dim=-1)
                hidden = ACTIVATIONS[shape.activation](gate) * hidden
            return down(hidden)

        return mlp

    def _make_pool(self) -> Layer:
        norm = self._norm("norm")
        if self._family == "siglip":
            probe = self._make_probe()
            return lambda x: probe(norm(x))
        if self._family == "clip":
            project = self._precise.linear(*self._weights.pair("visual_projection"))
            return lambda x: project(norm(x[:, 0]))
        if self._family == "vit" and "pooler.dense.weight" in self._weights:
            project = self._precise.linear(*self._weights.pair("pooler.dense"))
            return lambda x: project(norm(x[:, 0])).tanh()
        return lambda x: norm(x[:, 0])

    def _make_probe(self) -> Layer:
        """SigLIP's pooling. Its one query is a constant, so no token needs a key or a value of its own."""
        weights, heads = self._weights, self._shape.heads
        q, k, v = weights["head.attention.in_proj_weight"].unflatten(0, (3, heads, -1))  # (heads, head width, width)
        q_bias, _, v_bias = weights["head.attention.in_proj_bias"].unflatten(0, (3, heads, -1))
        query = (q @ weights["head.probe"].flatten() + q_bias) * q.shape[1] ** -0.5
        scorers = self._layers.constant(torch.einsum("hd,hdw->hw", query, k))
        values = self._layers.constant(v)
        weight, bias = weights.pair("head.out")
        out = self._precise.linear(weight, bias + weight @ v_bias.flatten())
        mlp = self._make_mlp("head", self._layers.linear)

        def probe(x: Tensor) -> Tensor:
            means = (scorers @ x.mT).softmax(-1) @ x  # (n, heads, width)
            pooled = out(torch.einsum("nhw,hdw->nhd", means, values).flatten(1))
            return pooled + mlp(pooled)

        return probe

    def _scaled(self, name: str, layer_scale: str) -> tuple[Tensor, Tensor]:
        weight, bias = self._weights.pair(name)
        if not self._family.startswith("dino"):
            return weight, bias
        scale = self._weights[f"{layer_scale}.lambda1"]
        return weight * scale[:, None], bias * scale

    def _norm(self, name: str) -> Layer:
        return self._layers.norm(*self._weights.pair(name), self._shape.eps)
