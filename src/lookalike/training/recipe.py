"""The numbers that a run trains with: the settings where given, else what suits the way of training."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lookalike.index.exact import resolve_device
from lookalike.settings.training import LossName, TrainingSettings
from lookalike.training.batches import share_of_scenes
from lookalike.training.examples import Roles
from lookalike.training.losses import choose_loss

Inputs = Literal["vectors", "tokens", "pixels"]
"""What a step starts from: stored vectors, the cached input of the tuned blocks, or images that it alters."""


@dataclass(frozen=True)
class Limits:
    """The most that a run reads and makes, whatever the catalogue's size."""

    images: int
    photos: int
    """Of the `images`."""
    scenes: int


@dataclass(frozen=True)
class Defaults:
    batch_size: int
    per_label: int
    learning_rate: float
    epochs: int
    min_steps: int
    max_steps: int


_LIMITS: dict[Inputs, Limits] = {
    "vectors": Limits(200_000, 1500, 2400),
    "tokens": Limits(5_000, 1500, 2400),
    "pixels": Limits(50_000, 15_000, 24_000),
}
_FOR_LABELS: dict[Inputs, Defaults] = {
    "vectors": Defaults(128, 4, 1e-3, epochs=12, min_steps=50, max_steps=2000),
    "tokens": Defaults(64, 2, 2e-4, epochs=6, min_steps=50, max_steps=2000),
    "pixels": Defaults(128, 4, 1e-4, epochs=22, min_steps=200, max_steps=8000),
}
_FOR_SCENES: dict[Inputs, Defaults] = {
    "vectors": _FOR_LABELS["vectors"],
    "tokens": Defaults(48, 3, 4e-4, epochs=4, min_steps=100, max_steps=400),
    "pixels": Defaults(48, 3, 4e-4, epochs=4, min_steps=100, max_steps=4000),
}
"""Where scenes and shoppers' photos are most of the images. Scenes are soon learnt by heart."""
SCENES_OF_A_PRODUCT = 16
_HOLD = 2.0
_KEPT_FROM_SCENES = 0.8


@dataclass(frozen=True)
class Recipe:
    inputs: Inputs
    blocks: int
    loss: LossName
    why: str
    steps: int
    batch_size: int
    per_label: int
    learning_rate: float
    seed: int
    hold: float
    """The weight of a second loss, which holds each catalogue photo's vector where it was."""
    kept: float
    """How much of the change in the weights is kept. The rest would be learnt at the cost of what the model knew."""


def choose_inputs(settings: TrainingSettings) -> Inputs:
    if settings.train == "head":
        return "vectors"
    on_gpu = resolve_device(settings.device) != "cpu"
    return "pixels" if (on_gpu if settings.augment is None else settings.augment) else "tokens"


def choose_blocks(settings: TrainingSettings, mostly_views: bool) -> int:
    return settings.blocks or (1 if mostly_views else 2)


def choose_limits(settings: TrainingSettings, max_images: int | None) -> Limits:
    usual = _LIMITS[choose_inputs(settings)]
    scenes = usual.scenes if settings.max_scenes is None else settings.max_scenes
    if max_images is None:
        return replace(usual, scenes=scenes)
    return Limits(max_images, max(max_images * 3 // 10, 1), scenes)


def choose_recipe(settings: TrainingSettings, inputs: Inputs, roles: Roles, mostly_views: bool) -> Recipe:
    """`mostly_views` says that scenes and shoppers' photos outnumber the catalogue's images."""
    sizes = np.bincount(roles.codes[roles.training])
    usual = (_FOR_SCENES if mostly_views else _FOR_LABELS)[inputs]
    batch_size = settings.batch_size or usual.batch_size
    per_label = min(usual.per_label, batch_size // 2)
    images = len(roles.training) + len(roles.labelled)  # A shopper's photo has twice as much to teach as a scene.
    steps = min(max(usual.epochs * images // batch_size, usual.min_steps), usual.max_steps)
    if settings.loss != "auto":
        loss, why = settings.loss, "as asked"
    elif mostly_views:
        loss, why = "infonce", "each view is compared with catalogue photos, as in a search"
    else:
        loss, why = choose_loss(sizes, batch_size, per_label)
    blocks = 0 if inputs == "vectors" else choose_blocks(settings, mostly_views)
    rate = settings.learning_rate or usual.learning_rate / (max(blocks, 1) if mostly_views else 1)
    share = share_of_scenes(roles)
    hold, kept = round(_HOLD * share, 3), round(1 - (1 - _KEPT_FROM_SCENES) * share**2, 3)
    return Recipe(
        inputs, blocks, loss, why, settings.steps or steps, batch_size, per_label, rate, settings.seed, hold, kept
    )
