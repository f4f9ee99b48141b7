"""What training learns: an empty FAISS index that can encode vectors, and how to pick their lists."""

from dataclasses import dataclass
from typing import Self

import faiss
import numpy as np
from numpy.typing import NDArray

from lookalike.index.arrays import Arrays, load_arrays, save_arrays
from lookalike.index.choice import Choice
from lookalike.index.clustering import Clustering, cluster
from lookalike.index.exact import widen
from lookalike.index.layout import flat_part, inverted_part

_POINTS_PER_LIST = 32
_SMALL_SAMPLE = 32_768
_PQ_POINTS = 16_384
_PQ_ROUNDS = 8
_PQ_CENTROIDS = 256


def sample_size(choice: Choice, memory: int) -> int:
    """How many vectors to train on: enough for the lists, within an eighth of `memory` if that leaves a few each."""
    if not choice.lists:
        return 0
    wanted = max(_SMALL_SAMPLE, _POINTS_PER_LIST * choice.lists)
    return max(min(wanted, memory // 8 // (2 * choice.dim)), 8 * choice.lists, 4 * _PQ_CENTROIDS)


@dataclass(frozen=True)
class Quantizer:
    index: faiss.Index
    clustering: Clustering | None

    @classmethod
    def train(cls, choice: Choice, sample: NDArray[np.float16], device: str, chunk_rows: int) -> Self:
        """Learn from a sample in random order. The first rows serve where not all are needed."""
        index = faiss.index_factory(choice.dim, choice.factory, faiss.METRIC_INNER_PRODUCT)
        if (inverted := inverted_part(index)) is None:
            return cls(index, None)
        if len(sample) < (fewest := max(choice.lists, _PQ_CENTROIDS)):  # The catalogue is nearly all copies.
            sample = np.resize(sample, (fewest, choice.dim))
        clustering = cluster(sample, choice.lists, device, chunk_rows)
        inverted.quantizer.add(clustering.centroids)

        scalar = flat_part(index) or inverted
        scalar.sq.train(_extremes(sample, chunk_rows))
        # Scalar codes describe the vector itself, so they are the same in a list and for re-ranking.
        inverted.by_residual = choice.kind == "ivfpq"
        if inverted.by_residual:
            points = widen(sample[-_PQ_POINTS:])
            inverted.pq.cp.niter, inverted.pq.cp.min_points_per_centroid = _PQ_ROUNDS, 1
            inverted.pq.train(points - clustering.centroids[clustering.assign(points, device)])
        index.is_trained = inverted.is_trained = scalar.is_trained = True
        return cls(index, clustering)

    @classmethod
    def load(cls, location: str) -> Self:
        arrays = load_arrays(location)
        index = faiss.deserialize_index(arrays["index"])
        if (inverted := inverted_part(index)) is None:
            return cls(index, None)
        centroids = inverted.quantizer.reconstruct_n(0, inverted.nlist)
        return cls(index, Clustering(centroids, arrays["centres"], arrays["edges"], int(arrays["probes"])))

    def save(self, location: str) -> None:
        arrays = {"index": faiss.serialize_index(self.index)}
        if groups := self.clustering:
            arrays |= {"centres": groups.centres, "edges": groups.edges, "probes": np.array(groups.probes)}
        save_arrays(location, arrays)

    def empty_index(self) -> faiss.Index:
        return faiss.deserialize_index(faiss.serialize_index(self.index))

    def encode(self, vectors: NDArray[np.float32], device: str) -> Arrays:
        """`flat_codes` for an index that keeps codes by row; `lists` and `list_codes` for one with lists."""
        codes = {"flat_codes": flat.sa_encode(vectors)} if (flat := flat_part(self.index)) else {}
        if self.clustering and (inverted := inverted_part(self.index)):
            lists = self.clustering.assign(vectors, device)
            codes["lists"] = lists.astype(np.uint32)
            if inverted.by_residual:
                residuals = self.clustering.centroids[lists]
                codes["list_codes"] = inverted.pq.compute_codes(np.subtract(vectors, residuals, out=residuals))
            else:
                codes["list_codes"] = inverted.sq.compute_codes(vectors)
        return codes


def _extremes(sample: NDArray[np.float16], chunk_rows: int) -> NDArray[np.float32]:
    """Rows that hold every dimension's least and greatest value, which is all that a scalar quantizer learns."""
    chunks = map(widen, np.array_split(sample, -(-len(sample) // chunk_rows)))
    return np.vstack([bound for chunk in chunks for bound in (chunk.min(0), chunk.max(0))])
