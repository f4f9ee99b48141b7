"""One version of an index, and every kind of query that it answers."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lookalike.errors import DamagedError, LookalikeError, UsageError
from lookalike.index.distinct import search_distinct
from lookalike.index.exact import Neighbours, first_kept
from lookalike.index.forks import fork_safe
from lookalike.index.reader import IndexReader
from lookalike.index.subset import Subset
from lookalike.io.locations import absolute, is_local
from lookalike.progress import log
from lookalike.records.manifest import ITEMS_FILE, MANIFEST_FILE, MODEL_FOLDER, Manifest
from lookalike.search import arguments
from lookalike.search.filters import Filters
from lookalike.search.products import Products
from lookalike.search.results import Hit, Results
from lookalike.store import checksums, versions
from lookalike.store.cache import cache_folder
from lookalike.store.download import CURRENT, download
from lookalike.store.item_table import ItemTable
from lookalike.store.store import Store

if TYPE_CHECKING:
    from lookalike.model.encoder import Encoder


class Searcher:
    """One version, fixed when it was opened. Open the source again to move to a newer one."""

    @fork_safe
    def __init__(self, folder: Path, manifest: Manifest, device: str = "cpu") -> None:
        self.folder, self.manifest, self._device = folder, manifest, device
        for name, file in manifest.files.items():
            if not name.endswith(".html") and name.count("/") == 0 and (folder / name).stat().st_size != file.bytes:
                raise LookalikeError(f"{folder / name} is damaged: expected {file.bytes:,} bytes. Download it again.")
        try:
            self.index = IndexReader(folder, manifest.index, device)
        except UsageError as error:  # The one `device` setting is for embedding too, and the results are the same.
            self.index = IndexReader(folder, manifest.index)
            log.warning("Searching on the CPU. %s", error)
        self.table = ItemTable(folder / ITEMS_FILE)
        self.filters = Filters(self.table, self.index)
        self.products = Products(self.table, self.index)

    @cached_property
    def items(self) -> pa.Table:
        """All of `items.parquet`."""
        return pq.read_table(self.folder / ITEMS_FILE)

    @cached_property
    def model_folder(self) -> Path:
        """The version's model, checked byte for byte: damaged weights still load, and give wrong answers."""
        if self.manifest.model is None:
            raise UsageError("This index was built from supplied vectors and has no model. Search by vector or by id.")
        if not (self.folder / MANIFEST_FILE).is_file():
            raise LookalikeError(
                f"{self.manifest.version} has been removed since it was opened. Open the source again."
            )
        files = {name: file for name, file in self.manifest.files.items() if name.startswith(f"{MODEL_FOLDER}/")}
        if wrong := checksums.mismatches(self.folder, files):
            raise DamagedError(
                f"{self.folder / wrong[0]} is missing or damaged: it fails its checksum. Download it again."
            )
        from lookalike.model.identity import check_fingerprint

        check_fingerprint(self.folder / MODEL_FOLDER, self.manifest.model.fingerprint)
        return self.folder / MODEL_FOLDER

    @cached_property
    def encoder(self) -> Encoder:
        folder = self.model_folder
        from lookalike.model.encoder import Encoder

        return Encoder(folder, self._device)

    @fork_safe
    def search(
        self,
        image: Any = None,
        *,
        text: Any = None,
        id: Any = None,
        label: Any = None,
        vector: Any = None,
        k: int = 10,
        where: Mapping[str, Any] | None = None,
        distinct: str | None = None,
        min_score: float | None = None,
        box: Any = None,
    ) -> list[Hit] | Results:
        """The `k` nearest items, best first: a list of hits for one query, and `Results` for a list or a matrix.

        An image is a path, a URL, bytes, an open file or a Pillow image, and `box` is the part of it to look at.
        A `label` finds other products, each once unless `distinct` names another column.
        Only items that match `where` are ranked. With `distinct`, each value of that column appears once.
        Items that score under `min_score` are left out, so there may be no hit at all.
        """
        if (image is None) + (text is None) + (id is None) + (label is None) + (vector is None) != 4:
            raise UsageError("Give exactly one kind of query: an image, text, an id, a label or a vector.")
        _check_box(box, image)
        k = min(arguments.result_count(k), self.index.count)
        min_score = arguments.cosine(min_score)
        among = self.filters.select(where)
        groups = self.table.codes(distinct) if distinct else None

        if label is not None:
            labels, single = arguments.names(label, "A label")
            scores, rows = self.products.like(self.products.numbers(labels), k, among, groups)
        elif id is not None:
            ids, single = arguments.names(id, "An id")
            own_rows = self.table.rows_of(ids)
            scores, rows = _nearest(among, self.index.reconstruct(own_rows), k, groups)
            _put_own_rows_in(scores, rows, own_rows, groups, among)
        else:
            given = self.embed(image, text=text, box=box) if vector is None else arguments.unit(vector, self.index.dim)
            single = given.ndim == 1
            scores, rows = _nearest(among, given[None] if single else given, k, groups)
        if min_score is not None:
            scores, rows = first_kept((scores, rows), scores >= min_score, k)
        results = Results(scores, rows, self.table)
        return results[0] if single else results

    @fork_safe
    def embed(self, image: Any = None, *, text: Any = None, box: Any = None) -> NDArray[np.float32]:
        """The unit vector that a search would use: (dim,) for one query, and (n, dim) for a list."""
        if (image is None) == (text is None):
            raise UsageError("Give either an image or text to embed.")
        _check_box(box, image)
        if text is None:
            from lookalike.search.photos import embed_photos, photo_queries

            photos, single = photo_queries(image, box)
            vectors = embed_photos(self.encoder, photos) if photos else np.empty((0, self.index.dim), np.float32)
        else:
            texts, single = arguments.names(text, "A text query")
            vectors = self.encoder.texts(texts) if texts else np.empty((0, self.index.dim), np.float32)
        return vectors[0] if single else vectors


def _check_box(box: Any, image: Any) -> None:
    if box is not None and image is None:
        raise UsageError("A box crops an image, and this query has none.")


def _nearest(among: IndexReader | Subset, vectors: NDArray[np.float32], k: int, groups: NDArray | None) -> Neighbours:
    return among.search(vectors, k) if groups is None else search_distinct(among, vectors, k, groups)


def _put_own_rows_in(
    scores: NDArray, rows: NDArray, own_rows: NDArray, groups: NDArray | None, among: IndexReader | Subset
) -> None:
    """Among many near copies a search can miss the item itself. It then goes first, in place of its group's hit."""
    missed = (rows != own_rows[:, None]).all(axis=1)
    if isinstance(among, Subset):
        missed &= among.holds(own_rows)
    for query in np.flatnonzero(missed):
        found, own = rows[query], own_rows[query]
        dropped = -1
        if groups is not None and (is_rival := (found >= 0) & (groups[found] == groups[own])).any():
            dropped = int(is_rival.argmax())
        rows[query] = np.append(own, np.delete(found, dropped))
        scores[query] = np.append(np.float32(1), np.delete(scores[query], dropped))


def open_source(source: str, version: str | None = None, device: str = "cpu") -> Searcher:
    """Open a store, a download's folder, or one version's folder."""
    folder = locate(absolute(source), version)
    manifest = versions.read_manifest(str(folder))
    if version not in (None, manifest.version):
        raise LookalikeError(f"{folder} holds version {manifest.version}, not {version}.")
    return Searcher(folder, manifest, device)


def locate(source: str, version: str | None) -> Path:
    """The local folder of a source's version. That of a remote store is downloaded first."""
    store = Store(source)
    if not is_local(source):
        return download(store.require(), cache_folder(store, "versions"), version).path
    if store.exists():
        manifest = store.versions.manifest(version or store.live_name())
        return Path(store.versions.folder(manifest.version))
    for folder in (Path(source), Path(source, version or CURRENT)):
        if (folder / MANIFEST_FILE).is_file():
            return folder.resolve()  # Resolved once, so that a download can move the link while this is open.
    raise LookalikeError(f"{source} is neither a store nor a download{f' of {version}' if version else ''}.")
