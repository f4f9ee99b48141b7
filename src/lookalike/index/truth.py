"""Sampled queries with their exact neighbours, kept by content key so that they outlive row numbers."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lookalike.index.arrays import load_arrays, save_arrays
from lookalike.index.exact import Neighbours, best_of
from lookalike.index.keys import SortedKeys, shuffle_rank
from lookalike.index.reader import GATED_K, IndexReader

QUERIES = 1000
DEPTH = 32
"""Neighbours kept per query. Those beyond the first few stand in when a nearer one leaves the catalogue."""

_K = GATED_K - 1
MOST_COPIES = 1024
_TIE = 1e-5
_CODE_ERROR = 2e-3


def is_held_out(keys: NDArray[np.uint64], seed: int) -> NDArray[np.bool_]:
    """Which queries are the gate's. It depends on the key alone, so no query ever changes sides."""
    return shuffle_rank(keys, seed) % np.uint64(2) == 1


@dataclass(frozen=True)
class Truth:
    """One row per query. Every key that scores above the query's `floor` is among its `neighbours`."""

    keys: NDArray[np.uint64]
    vectors: NDArray[np.float16]
    held_out: NDArray[np.bool_]
    neighbours: NDArray[np.uint64]
    scores: NDArray[np.float32]
    """Best first, -inf where a place is free."""
    floor: NDArray[np.float32]
    needed: NDArray[np.float32]
    """The score of the tenth row that is neither the query nor a copy of it; -inf where that is not known."""
    own_rows: NDArray[np.int64]
    """How many rows hold the query or a copy of it."""

    @classmethod
    def unsearched(cls, keys: NDArray[np.uint64], vectors: NDArray[np.float16], seed: int) -> Self:
        scores = np.full((len(keys), DEPTH), -np.inf, np.float32)
        neighbours = np.zeros(scores.shape, np.uint64)
        unknown = scores[:, 0]
        return cls(
            keys, vectors, is_held_out(keys, seed), neighbours, scores, unknown, unknown, np.ones(len(keys), int)
        )

    @classmethod
    def load(cls, location: str) -> Self:
        return cls(**load_arrays(location))

    def save(self, location: str) -> None:
        save_arrays(location, vars(self))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, which: NDArray[np.bool_]) -> Self:
        return type(self)(**{name: values[which] for name, values in vars(self).items()})

    def __add__(self, other: Self) -> Self:
        return type(self)(*(np.concatenate([vars(self)[f.name], vars(other)[f.name]]) for f in fields(self)))

    def with_found(self, found: Neighbours, keys: NDArray[np.uint64]) -> Self:
        """After a search of one row for each key that these queries had not met. `keys` are by row."""
        scores, neighbours = best_of((self.scores, self.neighbours), (found[0], keys[found[1]]))
        floor = np.maximum(self.floor, scores[:, -1])
        # Under the floor, an old row that was never recorded might outrank a new one.
        scores[scores < floor[:, None]] = -np.inf
        return replace(self, neighbours=neighbours, scores=scores, floor=floor)

    def among(self, catalogue: SortedKeys) -> Self:
        """Without the neighbours that have left the catalogue, and with `needed` counted over its rows."""
        scores = np.where(catalogue.copies(self.neighbours) > 0, self.scores, np.float32(-np.inf))
        order = np.argsort(-scores, axis=1, kind="stable")
        scores = np.take_along_axis(scores, order, 1)
        neighbours = np.take_along_axis(self.neighbours, order, 1)
        others = np.isfinite(scores) & (neighbours != self.keys[:, None])
        rows = np.where(others, catalogue.copies(neighbours), 0).cumsum(1)
        own_rows = catalogue.copies(self.keys)
        wanted = np.minimum(_K, len(catalogue.keys) - own_rows)
        needed = np.where(rows >= wanted[:, None], scores, np.float32(-np.inf)).max(1)
        return replace(self, neighbours=neighbours, scores=scores, needed=needed, own_rows=own_rows)

    def side(self, *, held_out: bool) -> Self:
        """The gate's queries or tuning's. With only a handful of distinct vectors, one side may have to serve both."""
        which = self.held_out == held_out
        return self[which] if which.any() else self

    def recall(self, reader: IndexReader, keys: NDArray[np.uint64]) -> float:
        """Recall@10. A query counts neither itself nor its copies, and a row that ties with the tenth is a hit."""
        # A search must return a query's copies before anything else, which is too much to ask for a placeholder.
        truth = self[self.own_rows <= max(MOST_COPIES, int(self.own_rows.min()))]
        if not (wanted := np.minimum(_K, len(keys) - truth.own_rows).sum()):
            return 1.0
        spare = 2 ** np.ceil(np.log2(truth.own_rows)).astype(int)
        return float(sum(truth[spare == n]._hits(reader, keys, _K + n) for n in np.unique(spare).tolist()) / wanted)

    def _hits(self, reader: IndexReader, keys: NDArray[np.uint64], k: int) -> int:
        scores, rows = reader.search(self.vectors.astype(np.float32), k, copies=k - GATED_K)
        usable = (rows >= 0) & (rows < len(keys)) & (keys.take(rows, mode="clip") != self.keys[:, None])
        first = np.argsort(~usable, axis=1, kind="stable")[:, :_K]
        kept = np.arange(len(self))[:, None], first
        scores, rows, usable = scores[kept], rows[kept], usable[kept]
        usable &= ~np.tril(rows[:, :, None] == rows[:, None, :], -1).any(2)

        right = self.scores >= self.needed[:, None] - _TIE
        hits = ((keys.take(rows, mode="clip")[:, :, None] == self.neighbours[:, None, :]) & right[:, None, :]).any(2)
        # Where more keys tie for tenth than are kept, only its score can tell that a row is one of them.
        tied = right & (self.scores <= self.needed[:, None] + _TIE)
        crowded = (self.floor >= self.needed - _TIE) & (tied.sum(1) > 1)
        hits |= crowded[:, None] & (np.abs(scores - self.needed[:, None]) <= _CODE_ERROR)
        return int((hits & usable).sum())
