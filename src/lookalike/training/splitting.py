"""Which catalogue images are trained on, which validate, and which are kept for the gate."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from lookalike.quality.metrics import QUERIES_FOR_A_TIE

Rows = NDArray[np.int64]

FEW_IMAGES = 8
"""A label with fewer images is never divided: its other images would give a held-out one away."""
LEAST_SCENES = 4
_TOO_FEW_TO_SPARE = 4
"""With scenes, a product with fewer photos is never held out. It has next to nothing to be asked with."""
_HELD_OUT_AT_MOST = 2000
_RESERVED_AT_LEAST = 400


@dataclass(frozen=True)
class Split:
    """Sorted rows, no two parts sharing one. Rows in none are outside the sample, or alone in their label."""

    training: Rows
    validation: Rows
    reserved: Rows


def split(
    ids: pa.ChunkedArray,
    labels: pa.DictionaryArray,
    *,
    reserve: bool,
    max_images: int,
    seed: int,
    max_scenes: int = 0,
    pairs_suffice: bool = False,
    first: Rows | None = None,
) -> Split:
    """Reserve gate queries, sample at most `max_images` of the rest, and take a tenth of those for validation.

    Labels with few images are taken only as far as `max_scenes` goes round, unless `pairs_suffice` and they have two.
    The label codes in `first` are the last to be left out.
    """
    random = np.random.default_rng(seed)
    codes = labels.indices.to_numpy().astype(np.int64)
    sizes = np.bincount(codes)
    first = codes[:0] if first is None else first
    rows = np.flatnonzero(((sizes > (0 if max_scenes else 1)) | np.isin(np.arange(len(sizes)), first))[codes])
    spare = sizes[codes] >= (FEW_IMAGES if max_scenes else 2)
    reserved = rows[:0]
    if reserve:
        reserved = _reserve(rows[sizes[codes[rows]] >= (_TOO_FEW_TO_SPARE if max_scenes else 2)], codes, ids, labels)
        if max_scenes and len(reserved) < QUERIES_FOR_A_TIE:  # The gate will stage it, so no product need be given up.
            reserved = _reserve(rows[spare[rows]], codes, ids, labels)
        rows = np.setdiff1d(rows, reserved, assume_unique=True)
    order = np.argsort(_keys(labels.dictionary, seed + 1))
    order = np.concatenate([first, order[~np.isin(order, first)]])
    if max_scenes:
        needy = order[np.isin(order, codes[rows]) & (sizes[order] < (2 if pairs_suffice else FEW_IMAGES))]
        rows = rows[~np.isin(codes[rows], needy[max(max_scenes // LEAST_SCENES, 2) :])]
    rows = _sample(rows, codes, order, max_images, random)
    pool = rows[spare[rows]]
    wanted = min(len(pool) / 10, _HELD_OUT_AT_MOST)
    validation = _hold_out(pool, codes, wanted, random.random(len(codes)), random.random(len(sizes)))
    return Split(np.setdiff1d(rows, validation, assume_unique=True), validation, reserved)


def _reserve(pool: Rows, codes: Rows, ids: pa.ChunkedArray, labels: pa.DictionaryArray) -> Rows:
    """Keyed by name, not by seed or position, so that later runs reserve the same images.

    The gate can only use those that neither the live model nor the new one has seen.
    """
    wanted = min(max(len(pool) / 5, _RESERVED_AT_LEAST), len(pool) / 3, _HELD_OUT_AT_MOST)
    return _hold_out(pool, codes, wanted, _keys(ids), _keys(labels.dictionary))


def _hold_out(
    rows: Rows, codes: Rows, wanted: float, image_keys: NDArray[np.float64], label_keys: NDArray[np.float64]
) -> Rows:
    """About `wanted` rows: the same share of each large label, and of the small labels whole."""
    codes = codes[rows]
    sizes = np.bincount(codes, minlength=len(label_keys))
    small = np.flatnonzero((sizes > 0) & (sizes < FEW_IMAGES))
    label_place = np.ones(len(sizes))
    label_place[small[np.argsort(label_keys[small])]] = (np.arange(len(small)) + 0.5) / max(len(small), 1)
    image_place = (_ranks(codes, image_keys[rows]) + label_keys[codes]) / sizes[codes]
    held = np.where(sizes[codes] < FEW_IMAGES, label_place[codes], image_place) * len(rows) < wanted
    return rows[held]


def _sample(rows: Rows, codes: Rows, order: Rows, max_images: int, random: np.random.Generator) -> Rows:
    """Trim the largest labels first, and only then leave out the last in `order`, so that images keep positives."""
    if len(rows) <= max_images:
        return rows
    ranks = _ranks(codes[rows], random.random(len(rows)))
    cap = np.searchsorted(np.bincount(ranks).cumsum(), max_images, side="right")
    rows = rows[ranks < max(int(cap), FEW_IMAGES)]
    sizes = np.bincount(codes[rows], minlength=len(order))
    return rows[np.isin(codes[rows], order[sizes[order].cumsum() <= max_images])]


def _ranks(codes: Rows, keys: NDArray[np.float64]) -> Rows:
    """Each row's place among the rows of its label, in the order of `keys`, which lie in [0, 1)."""
    order = np.argsort(codes + keys / 2)
    sizes = np.bincount(codes)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return ranks


def _keys(names: pa.Array | pa.ChunkedArray, seed: int = 0) -> NDArray[np.float64]:
    """A number in [0, 1) for each name, the same in every run."""
    batches = pa.table({"name": names.cast(pa.large_binary())}).to_batches(65536)
    hashes = (xxhash.xxh3_64_intdigest(name, seed) >> 11 for batch in batches for name in batch["name"].to_pylist())
    return np.fromiter(hashes, np.float64, len(names)) / 2**53
