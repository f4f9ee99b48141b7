"""Vectors to index, and the whole build as one call."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from lookalike.index.build import Previous, fill, held_out_recall, merge, train, tune
from lookalike.index.exact import nearest
from lookalike.index.reader import IndexReader
from lookalike.index.vectors import ArrayVectors
from lookalike.records.index import IndexInfo
from lookalike.settings.index import IndexSettings


def clustered(count, dim=32, *, seed=0, world=0):
    """Unit float16 vectors around 40 centres, which `world` fixes. Rows are sorted by centre."""
    centres = np.random.default_rng(world).standard_normal((40, dim))
    rng = np.random.default_rng([seed, 1])
    vectors = centres[np.sort(rng.integers(40, size=count))] + 0.8 * rng.standard_normal((count, dim))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16)


def exact_reader(vectors):
    """Stands in for an index, and rounds nothing."""
    return SimpleNamespace(
        search=lambda queries, k, **_: nearest(queries, vectors, k), reconstruct=vectors.__getitem__, probes=0
    )


@dataclass
class Built:
    dest: Path
    state: Path
    info: IndexInfo

    @property
    def reader(self):
        return IndexReader(self.dest, self.info)

    @property
    def recall(self):
        return held_out_recall(self.reader, self.state)

    @property
    def previous(self):
        return Previous(str(self.dest), str(self.state), self.info)


def build_index(folder, vectors, previous=None, *, live=None, work=None, **settings):
    vectors = ArrayVectors(vectors) if isinstance(vectors, np.ndarray) else vectors
    live = live or (previous and previous.info)
    build = train(vectors, IndexSettings(device="cpu", **settings), work or str(folder / "work"), previous, live)
    for shard in build.shards:
        fill(build, shard)
    merge(build, folder / "index", folder / "state")
    return Built(folder / "index", folder / "state", tune(build, folder / "index", folder / "state"))


def true_recall(search, vectors, queries):
    """Recall@10 of `search(queries, 10)` by plain NumPy, counting ties."""
    queries = queries.astype(np.float32)
    scores = queries @ vectors.astype(np.float32).T
    rows = search(queries, 10)[1]
    tenth = np.partition(scores, -10, axis=1)[:, [-10]]
    return ((np.take_along_axis(scores, rows, 1) >= tenth - 1e-5) & (rows >= 0)).mean()
