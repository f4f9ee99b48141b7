"""Class-balanced batches. Each depends on its generator alone, so a resumed run draws the same ones."""

import numpy as np
from numpy.typing import NDArray

_CROWDED = 4
_NEIGHBOUR_POOL = 4096


def is_crowded(labels: int, batch_size: int, per_label: int) -> bool:
    """Whether a batch holds so few of the labels that those easily confused would seldom meet by chance."""
    return labels > _CROWDED * batch_size / per_label


class Batches:
    """Labels are drawn alike whatever their size, and no image appears twice in a batch."""

    def __init__(self, codes: NDArray[np.int64], centres: NDArray[np.float32], size: int, per_label: int) -> None:
        """`codes` (n,) number the labels from 0, and `centres` (labels, dim) are their unit mean vectors."""
        self._members = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
        self._centres, self._size = centres, size
        self._per_label = max(per_label, size // len(centres))

    def draw(self, random: np.random.Generator) -> NDArray[np.int64]:
        """Positions in `codes`: at most `size`, and two or more of each label that has as many."""
        batch: list[int] = []
        for label in self._labels(random):
            room = self._size - len(batch)
            if room < 2:
                break
            members = self._members[label]
            batch.extend(random.choice(members, min(len(members), self._per_label, room), replace=False))
        return np.array(batch)

    def _labels(self, random: np.random.Generator) -> list[int]:
        pool = random.choice(len(self._centres), min(len(self._centres), _NEIGHBOUR_POOL), replace=False)
        drawn, others = pool[: self._size // 2], pool[self._size // 2 :]
        if not (len(others) and is_crowded(len(self._centres), self._size, self._per_label)):
            return drawn.tolist()
        # Among thousands of labels, a random negative teaches nothing. So each label brings its nearest rival.
        rivals = others[(self._centres[drawn] @ self._centres[others].T).argmax(axis=1)]
        return list(dict.fromkeys(np.column_stack([drawn, rivals]).ravel().tolist()))
