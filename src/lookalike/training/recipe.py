"""The numbers that a run trains with: the settings where given, else what suits the way of training."""

import logging
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lookalike.index.exact import resolve_device
from lookalike.settings.training import LossName, TrainingSettings
from lookalike.training.losses import choose_loss

Inputs = Literal["vectors", "tokens", "pixels"]
"""What a step starts from: stored vectors, the cached input of the tuned blocks, or images that it alters."""


@dataclass(frozen=True)
class Defaults:
    max_images: int
    batch_size: int
    per_label: int
    learning_rate: float
    epochs: int
    min_steps: int
    max_steps: int


DEFAULTS: dict[Inputs, Defaults] = {
    "vectors": Defaults(200_000, 128, 4, 1e-3, epochs=12, min_steps=50, max_steps=2000),
    "tokens": Defaults(5_000, 64, 2, 2e-4, epochs=6, min_steps=50, max_steps=2000),
    "pixels": Defaults(50_000, 128, 4, 1e-4, epochs=22, min_steps=200, max_steps=8000),
}


@dataclass(frozen=True)
class Recipe:
    inputs: Inputs
    loss: LossName
    why: str
    steps: int
    batch_size: int
    per_label: int
    learning_rate: float
    seed: int


def choose_inputs(settings: TrainingSettings) -> Inputs:
    if settings.train == "head":
        return "vectors"
    on_gpu = resolve_device(settings.device) != "cpu"
    return "pixels" if (on_gpu if settings.augment is None else settings.augment) else "tokens"


def choose_recipe(settings: TrainingSettings, inputs: Inputs, sizes: NDArray[np.int64]) -> Recipe:
    """`sizes` is the number of training images of each label."""
    usual = DEFAULTS[inputs]
    batch_size = settings.batch_size or usual.batch_size
    per_label = min(usual.per_label, batch_size // 2)
    steps = min(max(usual.epochs * int(sizes.sum()) // batch_size, usual.min_steps), usual.max_steps)
    loss, why = choose_loss(sizes, batch_size, per_label) if settings.loss == "auto" else (settings.loss, "as asked")
    logging.getLogger("lookalike").info("Loss: %s (%s).", loss, why)
    rate = settings.learning_rate or usual.learning_rate
    return Recipe(inputs, loss, why, settings.steps or steps, batch_size, per_label, rate, settings.seed)
