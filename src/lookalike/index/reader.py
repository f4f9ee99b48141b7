"""A version's FAISS files, mapped and searched as one index."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import faiss
import numpy as np
from numpy.typing import ArrayLike, NDArray

from lookalike.errors import UsageError
from lookalike.index.centroids import shortlist_centroids
from lookalike.index.exact import Neighbours, as_cosines, best_of, extend, nothing, search_index
from lookalike.index.forks import fork_safe
from lookalike.index.gpu import Gpu, suits_gpu
from lookalike.index.layout import INTERNALS_CHANGED, flat_part, inverted_part, list_ids, list_sizes, map_index
from lookalike.index.vectors import slices, unit
from lookalike.records.index import IndexFile, IndexInfo

GATED_K = 11
"""Search settings are tuned and gated for this many results: a query itself and ten more."""
_ROWS_AT_ONCE = 4096


class IndexReader:
    """Searches with the settings saved in the files. Threads may share one.

    `transient` unmaps each file after use, so that one file at most is resident. `auto` means the CPU.
    """

    def __init__(self, folder: Path, info: IndexInfo, device: str = "cpu", *, transient: bool = False) -> None:
        self._folder, self._info, self._transient = folder, info, transient
        self.files = info.files
        self._lists: dict[IndexFile, tuple[NDArray[np.int32], NDArray[np.int64]]] = {}
        self._lock = threading.Lock()
        self._mapped = {} if transient else {file: map_index(folder / file.name) for file in info.files}
        self._on_gpu: dict[IndexFile, faiss.Index] = {}
        if device.startswith("cuda"):
            self._gpu = Gpu(device)
            for file in info.files:
                self._mapped[file] = self.open(file)
                self._on_gpu[file] = self._gpu.copy(self._mapped[file])
        else:
            for index in self._mapped.values():
                with suppress(*INTERNALS_CHANGED):
                    shortlist_centroids(index)

    @cached_property
    def count(self) -> int:
        return sum(self.open(file).ntotal for file in self.files)

    @cached_property
    def dim(self) -> int:
        return self.open(self.files[0]).d

    @property
    def k_factor(self) -> int:
        """How many candidates a search holds for each result."""
        return self._info.search.get("k_factor", 1)

    @property
    def probes(self) -> int:
        """How many lists of a file a search looks in; 0 where there are none."""
        return self._info.search.get("nprobe", 0)

    @fork_safe
    def search(self, queries: NDArray[np.float32], k: int, *, copies: int = 0, lists: int = 0) -> Neighbours:
        """Cosines and rows for unit queries, best first; -inf and -1 where there are fewer than `k`.

        `copies` of the `k` are only there to make room for copies of the query, and earn no wider re-ranking.
        With `lists`, a CPU probes that many in place of `probes`.
        """
        queries = np.ascontiguousarray(queries, np.float32)
        if queries.ndim != 2 or queries.shape[1] != self.dim or k < 1:
            raise UsageError(f"Expected queries of shape (n, {self.dim}) and k ≥ 1, found {queries.shape} and {k}.")
        if not len(queries):
            return nothing(0, k)
        found = self._search_file(self.files[0], queries, k, copies, lists)
        for file in self.files[1:]:
            found = best_of(found, self._search_file(file, queries, k, copies, lists))
        return as_cosines(found)

    def reconstruct(self, rows: ArrayLike) -> NDArray[np.float32]:
        """The unit vectors of `rows`, as near as the codes keep them."""
        return unit(self.decode(rows))

    @fork_safe
    def decode(self, rows: ArrayLike) -> NDArray[np.float32]:
        """The vectors of `rows` as a search scores them, which is not quite of unit length."""
        rows = np.asarray(rows, np.int64)
        if rows.size and not 0 <= rows.min() <= rows.max() < self._info.count:
            raise IndexError(f"expected rows below {self._info.count}, found {rows.min()} to {rows.max()}")
        if len(self.files) == 1 and len(rows):
            return self._reconstruct_file(self.files[0], rows)
        vectors = np.empty((len(rows), self.dim), np.float32)
        for file in self.files:
            inside = (rows >= file.first_row) & (rows < file.first_row + file.rows)
            if inside.any():
                vectors[inside] = self._reconstruct_file(file, rows[inside] - file.first_row)
        return vectors

    def rows_in_tie_order(self, rows: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
        """The sorted `rows`, or all, as a search lists those of equal score: by file, and the last of a file first."""
        rows = np.arange(self.count) if rows is None else rows
        by_file = np.split(rows, np.searchsorted(rows, [file.first_row for file in self.files[1:]]))
        return np.concatenate([its_rows[::-1] for its_rows in by_file])

    def lists(self, file: IndexFile) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """Of a file with lists: the list of each id, and the size of each list."""
        with self._lock:
            if file not in self._lists:
                index = self.open(file)
                sizes, list_of = list_sizes(inverted_part(index)), np.empty(file.rows, np.int32)
                list_of[list_ids(inverted_part(index), sizes)] = np.repeat(np.arange(len(sizes)), sizes)
                self._lists[file] = list_of, sizes
            return self._lists[file]

    def scan(self, file: IndexFile, queries: NDArray[np.float32], k: int, ids: NDArray[np.int64]) -> Neighbours:
        """The true best `k` of a file's `ids`, as near as the codes allow."""
        found = nothing(len(queries), k)
        for part in slices(len(ids), max(_ROWS_AT_ONCE, k)):
            found = extend(found, queries, ids[part], self._reconstruct_file(file, ids[part]), "cpu")
        return found

    def ids_are_whole(self) -> bool:
        """Whether the files hold every row exactly once."""
        edges = np.cumsum([0, *(file.rows for file in self.files)]).tolist()
        listed = edges == [*(file.first_row for file in self.files), self._info.count]
        return listed and all(self._file_is_whole(file) for file in self.files)

    def open(self, file: IndexFile) -> faiss.Index:
        return self._mapped.get(file) or map_index(self._folder / file.name)

    def _search_file(
        self, file: IndexFile, queries: NDArray[np.float32], k: int, copies: int, lists: int
    ) -> Neighbours:
        index = self.open(file)
        asked, params = k, None
        if isinstance(index, faiss.IndexRefine):
            # Re-ranking looks at a multiple of k, so a smaller k would give worse results than the gate saw.
            asked = max(k, GATED_K)
            if k > GATED_K or copies:
                params = faiss.IndexRefineSearchParameters(k_factor=_k_factor(index, asked, copies))
        elif isinstance(index, faiss.IndexHNSW) and k > GATED_K and not (self._transient or copies):
            # FAISS explores no farther for a larger k, and fills up with whichever rows it has passed.
            params = faiss.SearchParametersHNSW(efSearch=index.hnsw.efSearch + k - GATED_K)
        if self._on_gpu and suits_gpu(index, asked):
            with self._gpu.lock:
                scores, ids = search_index(self._on_gpu[file], queries, asked, params)
        else:
            scores, ids = search_index(index, queries, asked, _probing(index, asked, lists) if lists else params)
        # Tuning and the gate must see what plain FAISS would give.
        last = min(k, file.rows) - 1
        if (k > GATED_K or not self._transient) and -1 in ids[:, last].tolist():
            _widen_until_full(index, queries, scores, ids)
            if not self._transient and (short := ids[:, last] < 0).any():
                scores[short], ids[short] = self.scan(file, queries[short], asked, np.arange(file.rows))
        scores, ids = scores[:, :k], ids[:, :k]
        return scores, np.where(ids < 0, -1, ids + file.first_row) if file.first_row else ids

    def _reconstruct_file(self, file: IndexFile, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        index = self.open(file)
        if isinstance(index, faiss.IndexIVF):
            with self._lock:
                index.make_direct_map()
        return index.reconstruct_batch(ids)

    def _file_is_whole(self, file: IndexFile) -> bool:
        index = self.open(file)
        inverted = inverted_part(index)
        if any(part.ntotal != file.rows for part in (index, inverted, flat_part(index)) if part):
            return False
        if inverted is None:
            return True
        try:
            ids = list_ids(inverted, list_sizes(inverted))
        except INTERNALS_CHANGED:
            everywhere = faiss.SearchParametersIVF(nprobe=inverted.nlist)
            ids = search_index(inverted, np.ones((1, index.d), np.float32), file.rows, everywhere)[1][0]
        return np.array_equal(np.sort(ids), np.arange(file.rows))


def _k_factor(index: faiss.IndexRefine, k: int, copies: int = 0) -> float:
    """Candidates for each result. FAISS makes room for all that are asked for, even beyond the rows that it has."""
    wanted = (index.k_factor * (k - copies) + copies) / k
    return max(1, min(wanted, index.ntotal // k + 1))


def _widen_until_full(index: faiss.Index, queries: NDArray, scores: NDArray, ids: NDArray) -> None:
    """Search harder, in place, for the queries that met fewer rows than were asked for."""
    k = ids.shape[1]
    for params in _wider_searches(index, k):
        if not (short := ids[:, min(k, index.ntotal) - 1] < 0).any():
            return
        scores[short], ids[short] = search_index(index, queries[short], k, params)


def _wider_searches(index: faiss.Index, k: int) -> Iterator[faiss.SearchParameters]:
    if isinstance(index, faiss.IndexHNSW):
        yield faiss.SearchParametersHNSW(efSearch=k + index.hnsw.efSearch)
    elif inverted := inverted_part(index):
        nprobe = inverted.nprobe
        while nprobe < inverted.nlist:
            nprobe *= 4
            yield _probing(index, k, nprobe)


def _probing(index: faiss.Index, k: int, lists: int) -> faiss.SearchParameters:
    params = faiss.SearchParametersIVF(nprobe=lists)
    if isinstance(index, faiss.IndexRefine):
        return faiss.IndexRefineSearchParameters(k_factor=_k_factor(index, k), base_index_params=params)
    return params
