"""What must not be trained on: the queries' contents, and shoppers' photos that are a query saved again."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from lookalike.catalogue.listing import addresses_of
from lookalike.embedding.options import EmbedOptions
from lookalike.errors import LookalikeError
from lookalike.images.decoding import ImageError, content_hash, open_image
from lookalike.index.vectors import slices
from lookalike.io.fetch import Fetched, Fetcher, FetchError
from lookalike.io.threads import read_ahead, usable_cores
from lookalike.progress import counted, log, track
from lookalike.store.hashes import Hashes

_SIDE = 16
_SAME_LEVELS = 3
"""Sketches that differ by less, as a root mean square, are of one photo at another size or quality."""

Seen = tuple[bytes, NDArray[np.uint8] | None]
"""An image's content hash, and its sketch if one was made."""


def forbidden_contents(queries: pa.Table, photos: pa.Table, options: EmbedOptions) -> Hashes:
    """`queries` are rows of a listing, and `photos` have an `address`."""
    found = list(_read("Reading queries", addresses_of(queries), options, sketching=bool(len(photos))))
    if unread := [each.reason for each in found if isinstance(each, FetchError) and not each.gone]:
        raise LookalikeError(
            f"{len(unread):,} of the queries can't be fetched ({unread[0]}), so their copies can't be kept out of "
            "training. Run it again, or take them out of the queries."
        )
    asked = [each for each in found if not isinstance(each, FetchError)]
    logged = _read("Reading photos", photos["address"], options, sketching=True)
    if copies := _copies([each for each in logged if not isinstance(each, FetchError)], asked):
        log.info("Left out %s of --photos that the queries have too.", counted(len(copies), "photo"))
    return np.array([content for content, _ in asked] + copies, "S16")


def _copies(photos: list[Seen], queries: list[Seen]) -> list[bytes]:
    photos = [each for each in photos if each[1] is not None]
    asked = np.array([sketch for _, sketch in queries if sketch is not None])
    if not (photos and len(asked)):
        return []
    ours = np.array([sketch for _, sketch in photos], np.float32) - 128
    least = np.full(len(ours), np.inf)
    for part in slices(len(asked), 1024):
        theirs = asked[part].astype(np.float32) - 128
        least = np.minimum(least, (np.vecdot(theirs, theirs) - 2 * ours @ theirs.T).min(axis=1))
    is_copy = least + np.vecdot(ours, ours) < _SAME_LEVELS**2 * ours.shape[1]
    return [photos[row][0] for row in np.flatnonzero(is_copy)]


def _read(
    title: str, addresses: pa.ChunkedArray, options: EmbedOptions, *, sketching: bool
) -> Iterator[Seen | FetchError]:
    def see(image: Fetched | FetchError) -> Seen | FetchError:
        if isinstance(image, FetchError):
            return image
        return content_hash(image.data), _sketch(image.data, options.max_pixels) if sketching else None

    wanted = addresses.unique().to_pylist()
    with track(title, len(wanted)) as advance:
        for seen in read_ahead(see, Fetcher(options.fetch).fetch_many(wanted), min(usable_cores(), 16)):
            yield seen
            advance(1)


def _sketch(data: bytes, max_pixels: int) -> NDArray[np.uint8] | None:
    with suppress(ImageError):
        image = open_image(data, at_least=16 * _SIDE, max_pixels=max_pixels)
        return np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)).ravel()
    return None
