"""Which files nvJPEG may decode.

It accepts a truncated file and gives wrong colours for an RGB-coded one, both silently. It fails a whole batch over
one CMYK or arithmetic-coded file, and is slow on progressive ones. So it gets only what is known to be plain.
"""

import struct
from contextlib import suppress
from typing import Any

from PIL import ExifTags, Image

from lookalike.embedding.colour import srgb_transform
from lookalike.embedding.containers import JPEG_START, jpeg_segments
from lookalike.embedding.images import open_header, upright_turn

_BASELINE = 0xC0
_SHORT = 3
_END = b"\xff\xd9"
# Each component's id and sampling: grey, then YCbCr at 4:4:4, 4:2:2 and 4:2:0.
_LAYOUTS = ([(1, 1, 1)], *([(1, *luma), (2, 1, 1), (3, 1, 1)] for luma in ((1, 1), (2, 1), (2, 2))))
_KEEPS_SHAPE = (None, Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.ROTATE_180)


def plain_jpeg_shape(data: bytes, min_side: int, max_pixels: int) -> tuple[int, int] | None:
    """The upright height and width of a complete, baseline, 8-bit YCbCr or grey sRGB JPEG; None for all else."""
    if not data.startswith(JPEG_START) or not data[-4096:].rstrip(b"\0").endswith(_END):
        return None
    if not any(marker == _BASELINE for marker, _, _ in jpeg_segments(data)):
        return None
    with suppress(Exception):  # The CPU lane says what is wrong with it.
        image: Any = open_header(data, max_pixels)
        turn, profile = upright_turn(image), image.info.get("icc_profile")
        if (
            [layer[:3] for layer in image.layer] in _LAYOUTS
            and (image.mode == "L" or image.info.get("adobe_transform", 1) == 1)
            # Decoders upsample chroma differently, which shows once a picture is enlarged.
            and min(image.size) >= min_side
            and not (profile and srgb_transform(profile, image.mode))
            and (turn is None or _has_plain_orientation(image))
        ):
            return (image.height, image.width) if turn in _KEEPS_SHAPE else (image.width, image.height)
    return None


def _has_plain_orientation(image: Image.Image) -> bool:
    """Whether nvJPEG's wrapper will turn it too. It reads one 16-bit EXIF value; Pillow, any type and XMP as well."""
    exif, tag = image.getexif(), ExifTags.Base.Orientation
    entry = struct.pack(f"{exif.endian or '>'}HHIH", tag, _SHORT, 1, exif[tag])
    return entry in image.info.get("exif", b"") and b"tiff:Orientation" not in image.info.get("xmp", b"")
