"""Query images, however they are given, and the boxes that crop them."""

import math
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lookalike.errors import UsageError
from lookalike.images.decoding import ImageError, as_seen, open_image
from lookalike.index.vectors import slices
from lookalike.io import storage
from lookalike.io.locations import absolute
from lookalike.search.arguments import number, plain, shown

if TYPE_CHECKING:
    from lookalike.model.encoder import Encoder

Box = tuple[float, ...]

_AT_ONCE = 64
_CROPS_AT_ONCE = 8


class UnusableImageError(ImageError, UsageError):
    exit_status = 1


@dataclass(frozen=True)
class Photo:
    source: Any
    box: Box | None


def photo_queries(image: Any, box: Any) -> tuple[list[Photo], bool]:
    """The queries, and whether there is one in place of a list. One image may have many boxes, and one box many."""
    is_array_of_numbers = hasattr(image, "shape") and getattr(image.dtype, "kind", "f") not in "OUT"
    one_image = _is_image(image) or is_array_of_numbers
    images = [image] if one_image else plain(image)
    if not isinstance(images, list) or not all(map(_is_image, images)):
        raise UsageError(
            "An image is a path, a URL, bytes, an open file or a Pillow image. Pass numbers as `vector=`, "
            "and pixels through `PIL.Image.fromarray`."
        )
    given = plain(box)
    if getattr(box, "shape", None) == (0, 4) and one_image:  # A detector found nothing.
        return [], False
    if not (isinstance(given, list) and any(each is None or isinstance(plain(each), list) for each in given)):
        return [Photo(each, _box(given)) for each in images], one_image
    if one_image:
        images *= len(given)
    if len(images) != len(given):
        raise UsageError(f"Expected one box, or one for each of the {len(images)} images, and found {len(given)}.")
    return [Photo(each, _box(plain(its_box))) for each, its_box in zip(images, given, strict=True)], False


def embed_photos(encoder: Encoder, photos: list[Photo]) -> NDArray[np.float32]:
    step = _CROPS_AT_ONCE if any(photo.box for photo in photos) else _AT_ONCE
    loader = _Loader()
    try:
        return np.vstack([encoder.images(list(map(loader.load, photos[part]))) for part in slices(len(photos), step)])
    except ImageError as error:
        raise UnusableImageError(str(error)) from error


def load_photo(image: Any, box: Any) -> bytes | Image.Image:
    """What the encoder is given for one query, for a caller that makes its own batches."""
    return _Loader().load(Photo(image, _box(plain(box))))


class _Loader:
    """Remembers the last image, so that it is read and decoded once for all its boxes."""

    def __init__(self) -> None:
        self._source: Any = None
        self._content: bytes | Image.Image = b""
        self._upright: Image.Image | None = None

    def load(self, photo: Photo) -> bytes | Image.Image:
        if photo.source is not self._source:
            self._source, self._content, self._upright = photo.source, _read(photo.source), None
        if photo.box is None:
            return self._content
        if self._upright is None:
            self._upright = open_image(self._content) if isinstance(self._content, bytes) else as_seen(self._content)
        return _crop(self._upright, photo.box)


def _is_image(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | bytes | bytearray | memoryview | Image.Image) or hasattr(value, "read")


def _read(source: Any) -> bytes | Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, str | os.PathLike):
        return storage.read_bytes(absolute(os.fspath(source)))
    if not hasattr(source, "read"):
        return bytes(source)
    try:
        # As Pillow does. A buffer that was just written or searched with is at its end.
        if hasattr(source, "seekable") and source.seekable():
            source.seek(0)
        content = source.read()
    except ValueError:
        content = None
    if not isinstance(content, bytes):
        raise UsageError("An image file must be open, and in binary mode, as `open(path, 'rb')` gives it.")
    return content


def _box(given: Any) -> Box | None:
    if given is None:
        return None
    box = tuple(number(each, "A side of a box") for each in given) if isinstance(given, list) else ()
    if len(box) != 4 or not (
        -math.inf < box[0] <= box[2] - 2 < math.inf and -math.inf < box[1] <= box[3] - 2 < math.inf
    ):
        raise UsageError(f"A box is (left, top, right, bottom) in pixels, at least 2 each way, not {shown(given)}.")
    return box


def _crop(image: Image.Image, box: Box) -> Image.Image:
    """A box may overhang the image, as a detector's often does."""
    left, top, right, bottom = (round(min(max(side, 0), end)) for side, end in zip(box, image.size * 2, strict=True))
    if left >= right or top >= bottom:
        raise UsageError(f"The box {shown(box)} is outside the image, which is {image.width}×{image.height} upright.")
    return image.crop((left, top, right, bottom))
