"""Small JPEGs to inline in a page."""

import base64
import io
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

from lookalike.images.decoding import ImageError, open_image
from lookalike.io.fetch import Fetched, Fetcher, FetchOptions
from lookalike.io.packed import place_of
from lookalike.progress import log

_SIDE_PX = 192
_FETCHERS, _DECODERS = 16, 2
_FETCH_TIMEOUT_S = 5.0
DEADLINE_S = 20.0


def make_thumbnails(addresses: Iterable[str], options: FetchOptions) -> dict[str, str]:
    """Base64 JPEGs by address. A picture that can't be had in time is left out: no page is worth a failed run."""
    fetcher = Fetcher(replace(options, timeout_s=min(options.timeout_s, _FETCH_TIMEOUT_S)))
    decoding = threading.Semaphore(_DECODERS)
    thumbnails = {}

    def shrink(data: bytes) -> str:
        with decoding:
            image = open_image(data, at_least=_SIDE_PX)
            image.thumbnail((_SIDE_PX, _SIDE_PX))
        # The pixels alone: a JPEG's own comment would otherwise be copied to the page.
        image.info.clear()
        image.save(jpeg := io.BytesIO(), "JPEG", quality=72, optimize=True)
        return base64.b64encode(jpeg.getvalue()).decode()

    def read(together: list[str]) -> None:
        for address, image in zip(together, fetcher.fetch_some(together), strict=True):
            with suppress(ImageError):
                if isinstance(image, Fetched):
                    thumbnails[address] = shrink(image.data)

    # Those inside data files are read in one go, or each might cost a pass over the same large row group.
    wanted = list(dict.fromkeys(addresses))
    batches = [list(filter(place_of, wanted)), *([address] for address in wanted if not place_of(address))]
    pool = ThreadPoolExecutor(_FETCHERS, "thumbnail")
    try:
        if wait([pool.submit(read, batch) for batch in batches], DEADLINE_S).not_done:
            shown = len(thumbnails)
            log.warning("Thumbnails took over %d s, so the page shows %d of %d.", DEADLINE_S, shown, len(wanted))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return thumbnails.copy()
