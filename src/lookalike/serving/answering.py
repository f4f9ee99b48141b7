"""One query, answered from one version, on the threads that its kind may use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import faiss
from fastapi import HTTPException
from pydantic_core import to_json

from lookalike.errors import NotFoundError, UsageError
from lookalike.following import Follower
from lookalike.images.decoding import ImageError
from lookalike.io.fetch import FetchOptions
from lookalike.io.threads import usable_cores
from lookalike.search import Hit, Searcher
from lookalike.serving.lanes import Lane
from lookalike.serving.metrics import Metrics
from lookalike.serving.photos import Photos
from lookalike.store.store import Store


class Answerer:
    def __init__(self, follower: Follower, metrics: Metrics, fetch: FetchOptions) -> None:
        self._follower, self._fetch = follower, fetch
        cores = min(usable_cores(), faiss.omp_get_max_threads())
        self._photos = Photos(cores, metrics.batches.observe)
        self._texts = Lane("text", 1, 32)
        self._searches = Lane("search", 2 * cores + 2, 128 * cores)
        self._thumbnails = Lane("thumbnails", 1, 8)

    async def search(self, query: dict[str, Any]) -> bytes:
        """The answer's JSON. A swap meanwhile changes nothing: the model and the index are this searcher's."""
        searcher, options = self._follower.current, query.copy()
        with _refusing():
            if "image" in options:
                image, box = options.pop("image"), options.pop("box", None)
                options["vector"] = await self._photos.embed(searcher.encoder, image, box)
            answer = await (self._texts if "text" in options else self._searches).run(_answer, searcher, options)
        self._follower.expect(query)
        return answer

    async def thumbnails(self, ids: list[str]) -> dict[str, str]:
        """Base64 JPEGs by id, read from where the catalogue says that each item's image is."""
        return await self._thumbnails.run(self._make_thumbnails, self._follower.current, ids)

    def _make_thumbnails(self, searcher: Searcher, ids: list[str]) -> dict[str, str]:
        from lookalike.catalogue.data_sets import locate
        from lookalike.report.thumbnails import make_thumbnails

        with _refusing():
            uris = searcher.table.take(searcher.table.rows_of(ids))["uri"].to_pylist()
        inventories = Store(self._follower.source).inventories(searcher.manifest.catalogue)
        addresses = locate(filter(None, uris), inventories)
        made = make_thumbnails(addresses.values(), self._fetch)
        return {id: made[addresses[uri]] for id, uri in zip(ids, uris, strict=True) if uri and addresses[uri] in made}


@contextmanager
def _refusing() -> Iterator[None]:
    """The faults that are the caller's."""
    try:
        yield
    except ImageError as error:
        status = 413 if str(error).startswith("too many pixels") else 400
        raise HTTPException(status, f"The image can't be used: {error}.") from None
    except UsageError as error:
        raise HTTPException(404 if isinstance(error, NotFoundError) else 400, str(error)[:1000]) from None


def _answer(searcher: Searcher, query: dict[str, Any]) -> bytes:
    faiss.omp_set_num_threads(1)  # For this thread. One query gains nothing from more, and others need the cores.
    hits = cast("list[Hit]", searcher.search(**query))
    return to_json({"version": searcher.manifest.version, "hits": [hit.as_dict() for hit in hits]}, inf_nan_mode="null")
