"""Decoding strangers' photos as the pipeline does, within limits on what one may cost the others."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import TYPE_CHECKING, Any

from fastapi import HTTPException

from lookalike.images.containers import JPEG_START, PNG_START, START_OF_SCAN
from lookalike.images.decoding import ImageError, open_header, open_image
from lookalike.search.photos import load_photo

if TYPE_CHECKING:
    from torch import Tensor

    from lookalike.model.encoder import Encoder

MAX_PIXELS = 65_000_000
_MAX_SCANS = 1000
_MAX_STEPS = 500_000
_ORDINARY_PIXELS = 13_000_000
_ORDINARY_STEPS = 50_000


class _OutOfSteps(BaseException):
    """Not an Exception, which a decoder would catch, and then try again."""


def load_decoders() -> None:
    """Importing them would use up the first photo's steps."""
    with suppress(Exception):
        open_header(b"\0\0\0\0ftyp", MAX_PIXELS)


def decode_if_ordinary(encoder: Encoder, data: bytes, box: Any) -> Tensor | None:
    """The model's input, or None for a photo that takes much memory or time, and is left for `decode`."""
    with suppress(_OutOfSteps), _within_steps(_ORDINARY_STEPS):
        if _is_ordinary(data, is_reduced=box is None):
            return _pixels(encoder, data, box)
    return None


def decode(encoder: Encoder, data: bytes, box: Any) -> Tensor:
    with suppress(_OutOfSteps), _within_steps(_MAX_STEPS):
        return _pixels(encoder, data, box)
    raise ImageError("damaged image: it is in too many pieces")


def _pixels(encoder: Encoder, data: bytes, box: Any) -> Tensor:
    at_least = None if box else encoder.info.preprocessing.least_decoded
    return encoder.pixels(load_photo(open_image(data, at_least=at_least, max_pixels=MAX_PIXELS), box))


def _is_ordinary(data: bytes, is_reduced: bool) -> bool:
    work = 1.0
    if data.startswith(JPEG_START):
        # Each scan is a pass over the whole picture, and takes only a few bytes to ask for. Cameras write ten or so.
        if (scans := data.count(bytes([0xFF, START_OF_SCAN]))) > _MAX_SCANS:
            raise HTTPException(413, f"The image has over {_MAX_SCANS:,} scans.")
        work = max(scans / 16, 0.5 if is_reduced else 1)
    try:
        width, height = open_header(data, MAX_PIXELS).size
    except ImageError:
        raise
    except Exception:  # Decoding says what is wrong. But it may first mend the header, and that of a large picture.
        return not data.startswith((JPEG_START, PNG_START))
    return work * width * height <= _ORDINARY_PIXELS


@contextmanager
def _within_steps(most: int) -> Iterator[None]:
    """Stop this thread after so many calls and returns, of which a photo takes a few thousand.

    Pillow walks a file's structure in Python. Megabytes of zeros after a JPEG's first bytes, as an unfinished download
    leaves them, would hold the interpreter for many seconds, and every other request with it.
    """
    steps = count()

    def step(*_: object) -> None:
        if next(steps) > most:
            raise _OutOfSteps

    before = sys.getprofile()
    sys.setprofile(step)
    try:
        yield
    finally:
        sys.setprofile(before)
