"""Where each mark of a chart goes. Positions are percentages of the plot, from its top left corner."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lookalike.records.index import IndexInfo, Trial

_COLOURED_GROUPS = 8
_SUBSPACE, _ITERATIONS = 10, 6


@dataclass(frozen=True)
class Curve:
    points: list[tuple[float, float, Trial]]
    """In order of search time."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    target_y: float


@dataclass(frozen=True)
class Scatter:
    groups: list[tuple[str | None, list[tuple[float, float]]]]
    """The largest groups, largest first, then everything else under None."""
    count: int
    variance: float
    """The share of the vectors' variance that the two axes hold."""


def plot_trials(index: IndexInfo) -> Curve | None:
    """Recall against search time, on a logarithmic time axis. None where there was nothing to choose between."""
    if len(index.trials) < 2:
        return None
    trials = sorted(index.trials, key=lambda trial: trial.query_ms)
    times = [math.log10(max(trial.query_ms, 1e-4)) for trial in trials]
    first, last = times[0] - 0.25, times[-1] + 0.25
    lowest = min(index.target, *(trial.recall for trial in trials))
    step = next(step for step in (0.005, 0.01, 0.025, 0.05, 0.1, 0.25) if lowest >= 1 - 4 * step)

    def across(time: float) -> float:
        return round(100 * (time - first) / (last - first), 1)

    def down(recall: float) -> float:
        return round(25 * (1 - recall) / step, 1)

    digits = (1, 2, 5) if last - first < 2.5 else (1,)
    marks = [digit * 10.0**power for power in range(math.floor(first), math.ceil(last)) for digit in digits]
    return Curve(
        [(across(time), down(trial.recall), trial) for time, trial in zip(times, trials, strict=True)],
        [(across(math.log10(mark)), f"{mark:g}") for mark in marks if first <= math.log10(mark) <= last],
        [(25 * line, f"{1 - line * step:g}") for line in range(5)],
        down(index.target),
    )


def plot_vectors(vectors: NDArray[np.floating], groups: list[str | None]) -> Scatter | None:
    """The first two principal components. None where the vectors don't spread over a plane."""
    # A candidate refused for its integrity still gets a report.
    finite = np.flatnonzero(np.isfinite(vectors).all(axis=1))
    if len(finite) < 3 or vectors.shape[1] < 2:
        return None
    centred = vectors[finite].astype(np.float64)
    centred -= centred.mean(axis=0)
    # Two components need no full decomposition: a few power iterations find a small subspace that holds them.
    basis = np.random.default_rng(0).normal(size=(len(finite), _SUBSPACE))
    for _ in range(_ITERATIONS):
        basis = np.linalg.qr(centred @ (centred.T @ basis)).Q
    axes, spread = np.linalg.svd(basis.T @ centred, full_matrices=False)[:2]
    if spread[1] < 1e-5:
        return None
    plane = basis @ axes[:, :2]
    plane = (3 + 94 * (plane - plane.min(axis=0)) / np.ptp(plane, axis=0)).round(1)

    names = [groups[row] for row in finite]
    largest = Counter(filter(None, names)).most_common(_COLOURED_GROUPS)
    points: dict[str | None, list[tuple[float, float]]] = {name: [] for name, _ in largest}
    for name, (x, y) in zip(names, plane.tolist(), strict=True):
        points.setdefault(name if name in points else None, []).append((x, y))
    return Scatter(list(points.items()), len(finite), float((spread[:2] ** 2).sum() / (centred**2).sum()))
