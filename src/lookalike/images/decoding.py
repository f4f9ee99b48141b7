"""The one meaning of "the image": first frame, upright, in 8-bit sRGB, with transparency laid on white."""

import hashlib
import importlib
import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from itertools import chain
from typing import Any

import PIL
from PIL import ExifTags, Image

from lookalike.errors import LookalikeError
from lookalike.images.colour import to_srgb
from lookalike.images.containers import JPEG_END, JPEG_START, PNG_START, has_every_scan, without_metadata

DEFAULT_MAX_PIXELS = 250_000_000
MAX_SIDE = 250_000
FULL_SIZE = "full_size"
"""Key in the `info` of an image that was decoded at a lower scale: its upright size in the file."""
EXTENT = "extent"
"""Beside it: the left, top, width and height that the picture covers, since the last row and column are partial."""

_RULES_VERSION = 3
_PLUGINS = ("Jpeg", "Png", "WebP", "Gif", "Tiff", "Bmp", "Avif")
_STARTS = (JPEG_START, PNG_START, b"GIF8", b"II*\0", b"MM\0*")
_BRANDS = (b"WEBP", b"avif", b"avis", b"heic", b"heix", b"mif1")
# What might follow a JPEG's last byte: other bits, also after each restart marker that a decoder may be waiting for.
# There are enough to outlast the blocks beyond the picture's edge, which show nothing of what they are given.
_SEQUELS = [
    bits + b"".join(bytes([0xFF, 0xD0 + (first + restart) % 8]) + bits for restart in range(8))
    for first, bits in ((0, b"\x55" * 4096), (3, b"\xaa" * 4096), (6, bytes(range(254, 0, -1)) * 16))
]
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = [_UPRIGHT[orientation] for orientation in (5, 6, 7, 8)]
_ENDS_LEFT = [_UPRIGHT[orientation] for orientation in (2, 3, 6, 7)]
_ENDS_ON_TOP = [_UPRIGHT[orientation] for orientation in (3, 4, 7, 8)]


class ImageError(LookalikeError):
    """The bytes are not a usable picture. The message is a stable phrase, with any detail after a colon."""


def content_hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def decoder_version(max_pixels: int) -> str:
    """Changes whenever an image that was rejected might now be accepted."""
    heif = next((found.version for found in metadata.distributions(name="pillow_heif")), "none")
    return f"rules-{_RULES_VERSION} pillow-{PIL.__version__} heif-{heif} pixels-{max_pixels}"


def open_image(data: bytes, *, at_least: int | None = None, max_pixels: int = DEFAULT_MAX_PIXELS) -> Image.Image:
    """Decode to RGB, or raise ImageError. A large JPEG may shrink, keeping both sides `at_least` that long."""
    try:
        return _decode(data, at_least, max_pixels)
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise ImageError("too many pixels: over the limit that this program has set for Pillow") from None
    except Exception as error:  # Decoders raise nearly every kind on bad input.
        for mended in _mended(data, max_pixels):
            with suppress(Exception):
                return _decode(mended, at_least, max_pixels)
        raise ImageError(_reason(data, error)) from error


def open_header(data: bytes, max_pixels: int) -> Image.Image:
    """Read the header alone, and hold it to the limits."""
    image = _identify(data)
    width, height = image.size
    if width * height > max_pixels:
        raise ImageError(f"too many pixels: {width}x{height} is over the limit of {max_pixels:,}")
    if max(width, height) > MAX_SIDE:
        raise ImageError(f"too many pixels: {width}x{height} is over the limit of {MAX_SIDE:,} a side")
    return image


def as_seen(image: Image.Image) -> Image.Image:
    """An already open image, as `open_image` would give it."""
    image.load()
    turn = upright_turn(image)
    seen = to_srgb(image)
    if turn is not None:
        seen = seen.transpose(turn)
    if seen is not image:
        seen.info = {}
    return seen


def opacity(data: bytes, max_pixels: int) -> Image.Image | None:
    """The upright alpha channel, which `open_image` drops. None where the file has none, or a damaged one."""
    with suppress(Exception):
        if (image := open_header(data, max_pixels)).has_transparency_data:
            alpha, turn = image.convert("RGBA").getchannel("A"), upright_turn(image)
            return alpha if turn is None else alpha.transpose(turn)
    return None


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    """What the orientation tag asks for. Damaged metadata asks for nothing."""
    with suppress(Exception):
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _decode(data: bytes, at_least: int | None, max_pixels: int) -> Image.Image:
    image = open_header(data, max_pixels)
    full = image.size
    if at_least and image.format in ("JPEG", "MPO"):
        image.draft(None, (at_least, at_least))
    shrunk = image.size != full
    seen = as_seen(image)
    # A plain image over the same pixels: it holds neither the file's bytes nor tags that would be applied twice.
    seen = seen._new(seen.im)
    seen.info = _full_scale(full, image.size, upright_turn(image)) if shrunk else {}
    return seen


def _mended(data: bytes, max_pixels: int) -> Iterator[bytes]:
    """The same picture in files that a decoder may accept where it refused this one."""
    if len(bare := without_metadata(data)) < len(data):
        yield bare
    if data.startswith(JPEG_START) and _lacks_only_its_end(bare, max_pixels):
        yield data + JPEG_END
        yield bare + JPEG_END


def _lacks_only_its_end(jpeg: bytes, max_pixels: int) -> bool:
    """A decoder makes up whatever is missing before an end marker. If nothing is, what follows changes no pixel."""
    jpeg = jpeg.removesuffix(JPEG_END[:1])

    def pixels(sequel: bytes) -> bytes:
        return content_hash(open_header(jpeg + sequel + JPEG_END, max_pixels).tobytes())

    with suppress(Exception):
        if has_every_scan(jpeg):
            alone = pixels(b"")
            return all(pixels(sequel) == alone for sequel in _SEQUELS)
    return False


def _full_scale(full: tuple[int, int], shrunk: tuple[int, int], turn: Image.Transpose | None) -> dict[Any, Any]:
    if turn in _SIDEWAYS:
        full, shrunk = full[::-1], shrunk[::-1]
    scale = round(max(full) / max(shrunk))
    width, height = full[0] / scale, full[1] / scale
    left = shrunk[0] - width if turn in _ENDS_LEFT else 0
    top = shrunk[1] - height if turn in _ENDS_ON_TOP else 0
    return {FULL_SIZE: full, EXTENT: (left, top, width, height)}


def _reason(data: bytes, error: Exception) -> str:
    if not data:
        return "empty file"
    if "truncated" in str(error).lower():
        return "truncated image"
    if not isinstance(error, Image.UnidentifiedImageError):
        return f"damaged image: {' '.join(str(error).split())[:120] or type(error).__name__}"
    if data.startswith(_STARTS) or data[8:12] in _BRANDS:
        return "damaged image: unreadable header"
    return "not an image: expected JPEG, PNG, WebP, AVIF, HEIC, GIF, TIFF or BMP"


def own_process() -> None:
    """For Lookalike's own processes, never a host program's: Pillow's limit on pixels and its warnings are global."""
    # `open_header` has a limit of its own, and damaged metadata costs nothing here.
    Image.MAX_IMAGE_PIXELS = None
    warnings.filterwarnings("ignore", module=r"PIL\.")


def _identify(data: bytes) -> Image.Image:
    """As `Image.open` does, but without its limit on pixels, which is below the largest cameras."""
    for read, accepts in chain(_readers(), _heif_reader() if data[4:8] == b"ftyp" else ()):
        if accepts(data[:16]) is True:
            with suppress(SyntaxError, IndexError, TypeError, struct.error):
                return read(io.BytesIO(data), "")
    raise Image.UnidentifiedImageError


@cache
def _readers() -> list[tuple[Any, Any]]:
    """Only these are opened: some of Pillow's other formats run outside programs."""
    for plugin in _PLUGINS:
        with suppress(ImportError):
            importlib.import_module(f"PIL.{plugin}ImagePlugin")
    return [Image.OPEN[plugin.upper()] for plugin in _PLUGINS if plugin.upper() in Image.OPEN]


def _heif_reader() -> Iterator[tuple[Any, Any]]:
    with suppress(ImportError):
        import pillow_heif

        yield pillow_heif.HeifImageFile, pillow_heif.is_supported
