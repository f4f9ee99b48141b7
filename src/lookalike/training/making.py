"""Making scenes of the products that have few photos, as files that are then read like any other image."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from random import Random

import numpy as np
import pyarrow.compute as pc
from PIL import Image

from lookalike.embedding.options import EmbedOptions
from lookalike.images.decoding import ImageError, content_hash, opacity, open_image
from lookalike.io.fetch import Fetched, Fetcher, FetchError
from lookalike.io.threads import read_ahead, usable_cores
from lookalike.progress import track
from lookalike.store.hashes import Hashes
from lookalike.training.cutouts import cut_out
from lookalike.training.examples import Examples
from lookalike.training.scenes import altered, scene

_PHOTO_SIDE = 384
_AT_ONCE = 256
"""Photos in memory. A scene's other products are among them."""
_THREADS = min(usable_cores(), 16)


@dataclass(frozen=True)
class Scenes:
    addresses: list[str]
    sources: Hashes
    """The content of the photo that each was made from."""
    cut_out: int
    altered: int
    """How many photos had a plain background, and how many a busy one."""


@dataclass(frozen=True)
class _Source:
    content: bytes
    product: str
    scenes: int
    picture: Image.Image
    """In RGBA if it is a cutout."""


def make_scenes(examples: Examples, seed: int, options: EmbedOptions, folder: Path) -> Scenes:
    """Share `examples.scenes` among each product's marked photos. No query appears in any."""
    wanted = _wanted(examples) if examples.scenes else []
    if not wanted:
        return Scenes([], np.empty(0, "S16"), 0, 0)
    folder.mkdir(exist_ok=True)
    addresses: list[str] = []
    contents: list[bytes] = []
    modes: list[str] = []
    sources = _read(wanted, examples.queries, options)

    def make(source: _Source) -> list[str]:
        others = [each.picture for each in batch if each.picture.mode == "RGBA" and each.product != source.product]
        paths = [str(folder / f"{source.content.hex()}-{number}.jpg") for number in range(source.scenes)]
        for number, path in enumerate(paths):
            random = Random(f"{seed} {source.content.hex()} {number}")
            is_cutout = source.picture.mode == "RGBA"
            made = scene(source.picture, others, random) if is_cutout else altered(source.picture, random)
            made.save(path, quality=random.randint(50, 95))
        return paths

    with track("Making scenes", sum(count for _, _, count in wanted)) as advance:
        for batch in batched(sources, _AT_ONCE):
            for source, paths in zip(batch, read_ahead(make, batch, _THREADS), strict=True):
                addresses += paths
                contents += [source.content] * len(paths)
                modes.append(source.picture.mode)
                advance(len(paths))
    return Scenes(addresses, np.array(contents, "S16"), modes.count("RGBA"), modes.count("RGB"))


def _wanted(examples: Examples) -> list[tuple[str, str, int]]:
    """Each source's address, product and number of scenes, in an order that is not the catalogue's own."""
    table = examples.table.filter(pc.field("scenes")).sort_by("address")
    products = pc.coalesce(table["label"], table["address"]).to_pylist()
    photos: dict[str, list[str]] = {}
    for product, address in zip(products, table["address"].to_pylist(), strict=True):
        photos.setdefault(product, []).append(address)
    wanted = [
        (address, product, len(range(place, examples.scenes, len(own))))
        for product, own in photos.items()
        for place, address in enumerate(own)
    ]
    return sorted(each for each in wanted if each[2])


def _read(wanted: list[tuple[str, str, int]], queries: Hashes, options: EmbedOptions) -> Iterator[_Source]:
    """Each content once. What can't be read is passed over here, and counted when training reads it."""

    def decode(given: tuple[tuple[str, str, int], Fetched | FetchError]) -> _Source | None:
        (_, product, scenes), fetched = given
        if isinstance(fetched, FetchError):
            return None
        try:
            photo = open_image(fetched.data, at_least=_PHOTO_SIDE, max_pixels=options.max_pixels)
        except ImageError:
            return None
        photo.thumbnail((_PHOTO_SIDE, _PHOTO_SIDE))
        cutout = cut_out(photo, opacity(fetched.data, options.max_pixels))
        return _Source(content_hash(fetched.data), product, scenes, cutout or photo)

    seen = {query.tobytes() for query in queries.view("V16")}
    fetched = Fetcher(options.fetch).fetch_many([address for address, _, _ in wanted])
    for source in read_ahead(decode, zip(wanted, fetched, strict=True), _THREADS):
        if source and source.content not in seen:
            seen.add(source.content)
            yield source
