"""The weights that a run trains: the last blocks, a head, or both, with the images that they are given."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lookalike.embedding.options import EmbedOptions, Outcome
from lookalike.embedding.pipeline import Embedder
from lookalike.model.forward import pick_device, pick_dtype
from lookalike.model.head import apply_head, load_head
from lookalike.progress import track
from lookalike.settings.training import TrainingSettings
from lookalike.store.hashes import Hashes, from_arrow
from lookalike.training.blocks import Blocks
from lookalike.training.examples import Examples
from lookalike.training.projection import Projection
from lookalike.training.recipe import choose_blocks, choose_inputs
from lookalike.training.splitting import Rows


class Learner:
    """Rows are the catalogue's images, then the `others`. `hashes` is empty where one can't be used."""

    def __init__(
        self,
        base: Path,
        examples: Examples,
        others: list[str],
        settings: TrainingSettings,
        options: EmbedOptions,
        cache: Path,
    ) -> None:
        self.inputs = choose_inputs(settings)
        self.mostly_views = len(others) > len(examples.table)
        # A head's steps are so small that a GPU would only wait for them.
        self.device = pick_device("cpu" if self.inputs == "vectors" else settings.device)
        self.dtype = pick_dtype(self.device, options.precision)
        on_gpu = self.device.type == "cuda"
        self._memory_bytes = (torch.cuda.mem_get_info(self.device)[1] if on_gpu else settings.memory) // 2
        self.base_head = load_head(base)
        self.head: Projection | None = None
        self.blocks: Blocks | None = None
        if examples.vectors is None:
            count = choose_blocks(settings, self.mostly_views)
            self.blocks = Blocks(base, count, self.inputs == "pixels", self.device, self.dtype, cache)
            if self.mostly_views:
                self.blocks.freeze_mlps()
            self.hashes, self.frozen = self.blocks.load(examples.table["address"].to_pylist() + others, options)
        else:
            self.hashes, vectors = from_arrow(examples.table["content_hash"]), examples.vectors
            if others:
                more_hashes, more_vectors = _embedded(base, others, options)
                self.hashes = np.concatenate([self.hashes, more_hashes])
                vectors = np.concatenate([vectors, more_vectors])
            self.frozen = torch.from_numpy(vectors).float()
        self._start = [weight.detach().clone() for weight in self._block_weights]

    @property
    def weights(self) -> list[nn.Parameter]:
        return [*self._block_weights, *(self.head.parameters() if self.head else [])]

    @property
    def matrix(self) -> NDArray[np.float32] | None:
        return self.head.weight().detach().cpu().numpy() if self.head else None

    def forward(self, rows: Rows, random: np.random.Generator) -> Tensor:
        """Unit vectors with gradients."""
        vectors = self.blocks.forward(rows, random, self._memory_bytes) if self.blocks else self.frozen[rows]
        return self.head(vectors) if self.head else vectors

    def before(self, rows: Rows) -> NDArray[np.float32]:
        """The base model's vectors."""
        return apply_head(self.base_head, self.frozen[rows].numpy())

    def now(self, rows: Rows) -> NDArray[np.float32]:
        return apply_head(self.matrix, (self.blocks.embed(rows) if self.blocks else self.frozen[rows]).numpy())

    @torch.no_grad()
    def keep(self, share: float) -> None:
        """Keep this share of what training has changed, and take the rest back."""
        for weight, start in zip(self._block_weights, self._start, strict=True):
            weight.lerp_(start, 1 - share)
        if self.head:
            self.head.mix.lerp_(torch.eye(len(self.head.mix), device=self.device), 1 - share)

    @property
    def _block_weights(self) -> list[nn.Parameter]:
        return list(self.blocks.weights.values()) if self.blocks else []


def _embedded(base: Path, addresses: list[str], options: EmbedOptions) -> tuple[Hashes, NDArray[np.float16]]:
    """Past the store, which keeps no vector of a scene or of a shopper's photo."""
    repeatable = replace(options, tries_int8=False)
    with Embedder(base, repeatable) as embedder, track("Embedding", len(addresses)) as advance:
        found = embedder.embed(addresses, None, advance)
    return np.where(found.outcomes == Outcome.EMBEDDED, found.hashes, b""), found.vectors
