"""The last blocks of a backbone, and a cache on disk of what they are given."""

import shutil
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint

from lookalike.embedding.options import EmbedOptions
from lookalike.errors import LookalikeError
from lookalike.images.decoding import ImageError, content_hash
from lookalike.images.fitting import model_input
from lookalike.io.fetch import Fetched, Fetcher, FetchError
from lookalike.io.threads import read_ahead, usable_cores
from lookalike.model.backbone import load_backbone
from lookalike.model.identity import read_info
from lookalike.progress import log, track
from lookalike.store.hashes import Hashes
from lookalike.training.augmentation import augment
from lookalike.training.class_token import narrow_to_class_token
from lookalike.training.splitting import Rows

_ACTIVATION_BYTES = 80
"""What a block keeps for the backward pass, for each number that enters it."""
_DECODERS = min(usable_cores(), 16)


class Blocks:
    """With `augmenting`, the cache holds pixels. Without, it holds tokens, and the frozen blocks run only once."""

    def __init__(
        self, base: Path, count: int, augmenting: bool, device: torch.device, dtype: torch.dtype, cache: Path
    ) -> None:
        self._backbone = load_backbone(base).to(device)
        self._preprocessing = read_info(base).preprocessing
        self._start = max(len(self._backbone.blocks) - count, 0)
        self._augmenting, self._device, self._dtype, self._cache = augmenting, device, dtype, cache
        # Small batches stay in a CPU's cache.
        self._chunk = 128 if device.type == "cuda" else 8
        narrow_to_class_token(self._backbone.blocks[-1], self._backbone.family)

        side = self._preprocessing.side
        blank = torch.zeros((1, 3, side, side), dtype=torch.uint8, device=device)
        tokens = self._tokens(blank)
        self._entry = blank[0] if augmenting else tokens[0].bfloat16()
        self._image_bytes = tokens.numel() * _ACTIVATION_BYTES * (len(self._backbone.blocks) - self._start)
        # What follows the blocks differs by family, and is tuned with them: it is whatever a gradient reaches.
        self._finish(tokens).sum().backward()
        named = self._backbone.named_parameters()
        self.weights: dict[str, nn.Parameter] = {name: weight for name, weight in named if weight.grad is not None}

    def freeze_mlps(self) -> None:
        """Attention learns where in a scene to look. An MLP would learn the scenes by heart."""
        for name in [name for name in self.weights if ".mlp." in name]:
            self.weights.pop(name).requires_grad_(False)

    def load(self, addresses: list[str], options: EmbedOptions) -> tuple[Hashes, Tensor]:
        """Fill the cache. Returns each image's content hash, empty if it is unusable, and its vector before tuning."""
        needed = len(addresses) * self._entry.nbytes
        free = shutil.disk_usage(self._cache.parent).free
        if needed > free:
            raise LookalikeError(
                f"Training on {len(addresses):,} images needs {needed / 1e9:.1f} GB in {self._cache.parent}, which has "
                f"{free / 1e9:.1f} GB free. Lower --max-images, or set TMPDIR to a larger disk."
            )
        hashes, vectors = [], []
        images = self._read(addresses, options)
        with self._cache.open("wb") as file, track("Reading images", len(addresses)) as advance, torch.no_grad():
            for chunk in batched(images, self._chunk):
                pixels = torch.from_numpy(np.stack([square for _, square in chunk])).permute(0, 3, 1, 2)
                entries = pixels if self._augmenting else self._tokens(pixels.to(self._device)).bfloat16()
                file.write(entries.cpu().contiguous().view(torch.uint8).numpy().data)
                vectors.append(self._forward(entries.to(self._device)).cpu())
                hashes += [content for content, _ in chunk]
                advance(len(chunk))
        found = np.array(hashes, "S16")
        before = torch.cat(vectors)
        found[~before.isfinite().all(dim=1).numpy()] = b""
        if unusable := np.count_nonzero(found == b""):
            log.warning("%d images can't be read or decoded, and are left out.", unusable)
        return found, before

    def forward(self, rows: Rows, random: np.random.Generator, memory_bytes: int) -> Tensor:
        """Unit vectors with gradients. A batch too large for `memory_bytes` has its activations computed twice."""
        entries = self._entries(rows)
        chunks = (augment(entries, random) if self._augmenting else entries).split(self._chunk)
        tokens = [self._tokens(chunk) if self._augmenting else chunk for chunk in chunks]
        if len(rows) * self._image_bytes <= memory_bytes:
            return torch.cat([self._finish(chunk) for chunk in tokens])
        fitting = max(memory_bytes // self._image_bytes, 1)
        pieces = [piece for chunk in tokens for piece in chunk.split(fitting)]
        return torch.cat([checkpoint(self._finish, piece, use_reentrant=False) for piece in pieces])

    @torch.no_grad()
    def embed(self, rows: Rows) -> Tensor:
        """Unit vectors of the unaltered images, on the CPU."""
        chunks = np.split(rows, range(self._chunk, len(rows), self._chunk))
        return torch.cat([self._forward(self._entries(chunk)).cpu() for chunk in chunks])

    def _read(self, addresses: list[str], options: EmbedOptions) -> Iterator[tuple[bytes, np.ndarray]]:
        unusable = b"", np.zeros((self._preprocessing.side, self._preprocessing.side, 3), np.uint8)

        def decode(fetched: Fetched | FetchError) -> tuple[bytes, np.ndarray]:
            if isinstance(fetched, FetchError):
                return unusable
            try:
                square = model_input(fetched.data, self._preprocessing, options.max_pixels)
            except ImageError:
                return unusable
            return content_hash(fetched.data), np.asarray(square)

        return read_ahead(decode, Fetcher(options.fetch).fetch_many(addresses), options.loaders or _DECODERS)

    def _entries(self, rows: Rows) -> Tensor:
        # Read, not mapped, so that the cache doesn't count as this process's memory.
        entries = torch.empty((len(rows), *self._entry.shape), dtype=self._entry.dtype)
        with self._cache.open("rb") as file:
            for row, entry in zip(rows, entries.view(torch.uint8).numpy(), strict=True):
                file.seek(row * entry.nbytes)
                file.readinto(entry)
        return entries.to(self._device)

    def _forward(self, entries: Tensor) -> Tensor:
        return self._finish(self._tokens(entries) if self._augmenting else entries)

    @torch.no_grad()
    def _tokens(self, pixels: Tensor) -> Tensor:
        with self._autocast():
            return self._backbone.tokens(pixels, self._start)

    def _finish(self, tokens: Tensor) -> Tensor:
        with self._autocast():
            pooled = self._backbone.finish(tokens.float(), self._start)
        return normalize(pooled.float())

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32)
