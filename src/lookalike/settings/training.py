"""How a model is fine-tuned."""

from typing import Literal

from pydantic import Field

from lookalike.settings.base import ResourceSettings


class TrainingSettings(ResourceSettings):
    train: Literal["head", "blocks"] = Field("blocks", description="What to train.")
    loss: Literal["auto", "contrastive", "triplet", "infonce", "proxynca"] = Field("auto", description="The loss.")
