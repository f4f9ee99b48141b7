"""Finding ids or labels in a column of any length."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

SCANS = 16
"""Hashing the column costs about as much as this many scans of it, so a command that asks once never pays for it."""
_PLACE = 2**32 - 1
_HASHED_AT_ONCE = 65_536


class TextPlaces:
    """A column of different texts, in pieces that are read when needed. Threads may share one.

    `starts` has the place where each piece begins, and where the last one ends.
    """

    def __init__(self, piece: Callable[[int], pa.Array | pa.ChunkedArray], starts: list[int]) -> None:
        self._piece, self._starts = piece, starts
        self._asked = count()
        self._entries: NDArray[np.int64] | None = None
        """Sorted. Each has a text's hash in its upper half and its place in the lower."""

    def find(self, texts: Iterable[str]) -> dict[str, int]:
        """The place of each of `texts` that is there."""
        if next(self._asked) == SCANS:  # Other threads carry on scanning meanwhile.
            self.prepare()
        if (entries := self._entries) is None:
            return self._scan(set(texts))
        found = {}
        for text in texts:
            first, last = entries.searchsorted(hash(text) & ~_PLACE), entries.searchsorted(hash(text) | _PLACE)
            for entry in entries[first:last].tolist():
                if self._text_at(entry & _PLACE) == text:
                    found[text] = entry & _PLACE
        return found

    def prepare(self) -> None:
        """Hash the column now, for many look-ups."""
        if self._entries is not None:
            return
        entries = np.arange(self._starts[-1], dtype=np.int64)
        for number, start in enumerate(self._starts[:-1]):
            piece = self._piece(number)
            for at in range(0, len(piece), _HASHED_AT_ONCE):
                texts = piece[at : at + _HASHED_AT_ONCE].to_numpy(zero_copy_only=False)
                entries[start + at :][: len(texts)] |= np.fromiter(map(hash, texts), np.int64) & ~_PLACE
        entries.sort()
        self._entries = entries

    def _scan(self, texts: set[str]) -> dict[str, int]:
        found: dict[str, int] = {}
        wanted = pa.array(texts, pa.string())
        for number, start in enumerate(self._starts[:-1]):
            piece = self._piece(number)
            places = pc.indices_nonzero(pc.equal(piece, wanted[0]) if len(texts) == 1 else pc.is_in(piece, wanted))
            found.update(zip(piece.take(places).to_pylist(), (start + at for at in places.to_pylist()), strict=True))
            if len(found) == len(texts):
                break
        return found

    def _text_at(self, place: int) -> str:
        number = bisect_right(self._starts, place) - 1
        return self._piece(number)[place - self._starts[number]].as_py()
