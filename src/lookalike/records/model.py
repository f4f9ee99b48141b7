"""What a model folder says about itself."""

from dataclasses import dataclass
from typing import Literal

Fit = Literal["crop", "pad"]

INFO_FILE = "lookalike.json"
HEAD_FILE = "head.safetensors"
TRAINED_ON_FILE = "trained_on.parquet"


@dataclass(frozen=True)
class Preprocessing:
    """How an sRGB picture becomes the model's input."""

    fit: Fit


@dataclass(frozen=True)
class ModelInfo:
    name: str
    revision: str | None
    fingerprint: str
    """Identifies the weights, the preprocessing and the head, whatever the name."""
    backbone: str
    """The fingerprint without the head. Vectors are stored under this one."""
    family: str
    dim: int
    backbone_dim: int
    preprocessing: Preprocessing
    text: bool
    """Whether text queries land in the same space as the images."""
