"""What a model folder says about itself."""

from dataclasses import dataclass
from typing import Literal

Fit = Literal["crop", "pad"]
Precision = Literal["auto", "fp32", "int8"]
Resample = Literal["bicubic", "bilinear", "lanczos", "nearest"]

INFO_FILE = "lookalike.json"
HEAD_FILE = "head.safetensors"
TRAINED_ON_FILE = "trained_on.parquet"
TRAINING_FILE = "training.json"
TEST_IMAGE_FILE = "test-image.png"
TEST_VECTOR_FILE = "test-vector.json"


@dataclass(frozen=True)
class Preprocessing:
    """How an sRGB picture becomes the model's input. The defaults are DINOv2's."""

    fit: Fit = "crop"
    """`crop` is the model's own resize and crop; `pad` keeps the whole picture, centred on white."""
    side: int = 224
    """The width and height of the model's input."""
    resize: int = 256
    """What the short edge is scaled to before the centre crop."""
    stretch: bool = False
    """Whether both edges are scaled to `resize`, whatever the picture's shape."""
    resample: Resample = "bicubic"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    bgr: bool = False
    """Whether the model takes blue first. `mean` and `std` are in the model's order."""
    round_crop: bool = False
    """Whether the crop's margin is rounded to even, as torchvision does it, and not down."""

    @property
    def least_decoded(self) -> int | None:
        """The short edge down to which a large JPEG may be decoded, which barely moves its vector."""
        return None if self.resample == "nearest" else 2 * self.resize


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
