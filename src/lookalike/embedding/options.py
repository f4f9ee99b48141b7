"""What the embedding pipeline is told, and what it answers."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lookalike.images.decoding import DEFAULT_MAX_PIXELS
from lookalike.io.fetch import FetchOptions
from lookalike.records.model import Precision


@dataclass(frozen=True)
class EmbedOptions:
    device: str = "auto"
    loaders: int | None = None
    """Processes that read and decode. By default, about one for each core."""
    max_pixels: int = DEFAULT_MAX_PIXELS
    fetch: FetchOptions = field(default_factory=FetchOptions)
    precision: Precision = "auto"
    """`auto` is fp16 on CUDA, bf16 on a CPU with bf16 units, and fp32 elsewhere."""
    tries_int8: bool = True
    """Whether `auto` may move to int8 on a CPU. Which images get it differs from run to run."""
    nvjpeg: bool = True
    decode_timeout_s: float = 120

    def allowing(self, places: Iterable[str]) -> Self:
        return replace(self, fetch=replace(self.fetch, allow=tuple(sorted({*self.fetch.allow, *places}))))


class Outcome(IntEnum):
    EMBEDDED = 0
    KNOWN = 1
    """Its content already has a vector, so it was read and hashed but not decoded."""
    UNDECODABLE = 2
    """The content itself is at fault, which is worth remembering."""
    UNREACHABLE = 3
    """It failed in this run, and may not in the next."""
    GONE = 4


@dataclass(frozen=True)
class Embedded:
    """One row for each address, in the order given."""

    outcomes: NDArray[np.uint8]
    hashes: NDArray[np.bytes_]
    """S16; zeros where nothing was read."""
    vectors: NDArray[np.float16]
    """Unit backbone vectors, without the head; zeros unless the outcome is EMBEDDED."""
    reasons: dict[int, str]
    tokens: dict[int, str]
    """Change tokens of http(s) addresses."""
    busy_s: dict[str, float]
    """Seconds for `reading`, `decoding` and `model`, each divided by its workers: the largest limited the run."""
    device: str
    """Where the model ran: `cpu`, or `cuda (NVIDIA H100 80GB HBM3)`."""
    precision: str
    """The arithmetic that it ran in: `fp32`, `bf16`, `fp16`, or `int8` if any of it may have."""
