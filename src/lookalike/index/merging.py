"""Codes from the shards and from the previous index, put together one file at a time."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import faiss
import numpy as np
from numpy.typing import NDArray

from lookalike.errors import LookalikeError
from lookalike.index.arrays import load_arrays, save_arrays
from lookalike.index.exact import best_of, nothing, widen
from lookalike.index.fast_scan import packed, unpacked_codes
from lookalike.index.graph import link
from lookalike.index.keys import SortedKeys
from lookalike.index.layout import (
    INTERNALS_CHANGED,
    flat_codes,
    flat_part,
    inverted_part,
    list_codes,
    list_ids,
    list_sizes,
    map_index,
    write_index,
)
from lookalike.index.plan import Build, IndexShard, chunk_rows, piece_bytes
from lookalike.index.quantizer import Quantizer
from lookalike.index.state import KEYS_FILE, QUANTIZER_FILE, SIZES_FILE, TRUTH_FILE
from lookalike.index.truth import DEPTH, Truth
from lookalike.index.vectors import slices
from lookalike.io import storage
from lookalike.io.locations import join
from lookalike.progress import log
from lookalike.records.index import IndexFile


def merge(build: Build, dest: Path, state: Path) -> None:
    """Write the index files to `dest`, and to `state` what the gate and the next build need."""
    _check_cover(build)
    for folder in dest, state:
        folder.mkdir(parents=True, exist_ok=True)
    _finish_truth(build).save(str(state / TRUTH_FILE))
    for name in KEYS_FILE, QUANTIZER_FILE:
        storage.download(build.location(name), state / name)

    quantizer = Quantizer.load(str(state / QUANTIZER_FILE))
    sizes = np.zeros(build.choice.lists, np.int64)
    with tempfile.TemporaryDirectory(dir=dest.parent) as scratch:
        old_files = {}
        if build.reusable:
            previous = build.reusable.previous
            for file in previous.info.files:
                old_files[file] = storage.local_copy(join(previous.folder, file.name), Path(scratch))
        for file in build.files:
            sizes += _write_file(build, file, quantizer, old_files, dest / file.name)
    save_arrays(str(state / SIZES_FILE), {"sizes": sizes})


def _write_file(
    build: Build, file: IndexFile, quantizer: Quantizer, old_files: dict[IndexFile, Path], path: Path
) -> NDArray[np.int64]:
    """Write one index file, and return its list sizes."""
    index = quantizer.empty_index()
    try:
        _FileMerge(build, file, index, old_files).fill()
    except INTERNALS_CHANGED as error:
        message = "FAISS %s can't take ready codes (%r), so it encodes the vectors again, which is slower."
        log.warning(message, faiss.__version__, error)
        index = quantizer.empty_index()
        for _, vectors in build.vectors.read(np.arange(file.first_row, file.first_row + file.rows)):
            index.add(widen(vectors))
    write_index(packed(index) if build.choice.kind == "fastscan" else index, path)
    return list_sizes(inverted) if (inverted := inverted_part(index)) else np.zeros(0, np.int64)


def _check_cover(build: Build) -> None:
    covered = 0
    for start, stop in [*sorted((shard.start, shard.stop) for shard in build.shards), (build.choice.count, 0)]:
        if start != covered:
            problem = "is in two" if start < covered else "is in none"
            raise LookalikeError(
                f"Expected every row in one index shard, but row {min(start, covered):,} {problem}. "
                "Run the command again."
            )
        covered = stop


def _finish_truth(build: Build) -> Truth:
    keys = load_arrays(build.location(KEYS_FILE))["keys"]
    truth = Truth.load(build.location(TRUTH_FILE))
    found = nothing(len(truth), DEPTH)
    for shard in build.shards:
        arrays = build.load_shard(shard, "scores", "found")
        found = best_of(found, (arrays["scores"], arrays["found"]))
    return truth.with_found(found, keys).among(SortedKeys(keys))


class _FileMerge:
    """Fills one empty index. An old file is mapped anew for each piece, so that its pages don't stay resident."""

    def __init__(self, build: Build, file: IndexFile, index: faiss.Index, old_files: dict[IndexFile, Path]) -> None:
        self._build, self._file, self._index = build, file, index
        self._piece_rows = max(256, piece_bytes(build.settings) // 4 // build.choice.vector_bytes)
        shards = sorted((s for s in build.shards if 0 <= s.start - file.first_row < file.rows), key=lambda s: s.start)
        self._shards: list[IndexShard] = [shard for shard in shards if shard.new]
        # For each old file that has rows to give: the id here of each id there, or -1.
        self._moves: dict[Path, NDArray[np.int32]] = {}
        sources = np.concatenate([build.load_rows(shard)[0] for shard in shards])
        for old, path in old_files.items():
            ids = np.flatnonzero((sources >= old.first_row) & (sources < old.first_row + old.rows))
            if len(ids):
                self._moves[path] = np.full(old.rows, -1, np.int32)
                self._moves[path][sources[ids] - old.first_row] = ids

    def fill(self) -> None:
        index, file = self._index, self._file
        if flat := flat_part(index):
            flat.codes.resize(file.rows * flat.code_size)
            flat.ntotal = file.rows
            self._fill_flat(flat_codes(flat))
        if inverted := inverted_part(index):
            self._fill_lists(inverted)
        if isinstance(index, faiss.IndexHNSW):
            link(index, self._build.settings.seed, chunk_rows(self._build.settings, index.d))
        index.ntotal = file.rows

    def _fill_flat(self, codes: NDArray[np.uint8]) -> None:
        for shard in self._shards:
            arrays = self._build.load_shard(shard, "rows", "flat_codes")
            codes[arrays["rows"] - self._file.first_row] = arrays["flat_codes"]
        for path, moves in self._moves.items():
            for part in slices(len(moves), 4 * self._piece_rows):
                if (kept := moves[part] >= 0).any():
                    old = map_index(path)
                    codes[moves[part][kept]] = flat_codes(flat_part(old))[part][kept]

    def _fill_lists(self, inverted: faiss.IndexIVF) -> None:
        sizes = np.zeros(inverted.nlist, np.int64)
        for lists, _, _ in self._entries(with_codes=False):
            sizes += np.bincount(lists, minlength=inverted.nlist)
        # A list that shrinks keeps its room. Left to grow by doubling, the lists could take twice the memory.
        for number, size in enumerate(sizes.tolist()):
            inverted.invlists.resize(number, size)
            inverted.invlists.resize(number, 0)
        for lists, ids, codes in self._entries(with_codes=True):
            prefixes = lists.astype("<u4").view(np.uint8).reshape(-1, 4)[:, : inverted.coarse_code_size()]
            inverted.add_sa_codes(np.hstack([prefixes, codes]), ids)
        if not np.array_equal(list_sizes(inverted), sizes):
            raise ValueError("the codes went to other lists than their prefixes name")

    def _entries(self, *, with_codes: bool) -> Iterator[tuple[NDArray, NDArray, NDArray]]:
        """Pieces of list numbers, ids and, if asked for, codes."""
        no_codes = np.empty(0, np.uint8)
        codes_of = unpacked_codes if self._build.choice.kind == "fastscan" else list_codes
        for shard in self._shards:
            arrays = self._build.load_shard(shard, "lists", "rows", *["list_codes"] * with_codes)
            yield arrays["lists"], arrays["rows"] - self._file.first_row, arrays.get("list_codes", no_codes)
        for path, moves in self._moves.items():
            old = map_index(path)
            sizes = list_sizes(inverted_part(old))
            code_size = faiss.extract_index_ivf(old).code_size
            pieces = sizes.cumsum() * (code_size + 8) // (self._piece_rows * self._build.choice.vector_bytes)
            for lists in np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(pieces)) + 1):
                old = map_index(path)
                ids = moves[list_ids(inverted_part(old), sizes[lists], int(lists[0]))]
                kept = ids >= 0
                codes = codes_of(inverted_part(old), sizes[lists], int(lists[0]))[kept] if with_codes else no_codes
                yield np.repeat(lists, sizes[lists])[kept], ids[kept], codes
