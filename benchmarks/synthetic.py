"""Clustered unit vectors that behave like image embeddings, made a block at a time.

Styles of very different popularity sit in broad categories, and items scatter around their style about as far as
styles lie apart, so clusters overlap and a search must probe many lists. Variance decays over the dimensions.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BLOCK_ROWS = 50_000
_LATENT = 96
_CATEGORIES = 64
_ITEMS_PER_STYLE = 200


class World:
    """The distribution behind a catalogue of `count` vectors."""

    def __init__(self, count: int, dim: int) -> None:
        self.count, self.dim = count, dim
        rng = np.random.default_rng(0)
        styles = max(_CATEGORIES, count // _ITEMS_PER_STYLE)
        categories = rng.standard_normal((_CATEGORIES, _LATENT), np.float32)
        self._styles = 0.8 * categories[rng.integers(_CATEGORIES, size=styles)]
        self._styles += 0.7 * rng.standard_normal((styles, _LATENT), np.float32)
        popularity = rng.lognormal(0, 1, styles)
        self._cumulative = popularity.cumsum() / popularity.sum()
        spectrum = np.arange(1, _LATENT + 1) ** -0.4
        spectrum /= np.linalg.norm(spectrum)
        self._basis = (spectrum[:, None] * rng.standard_normal((_LATENT, dim))).astype(np.float32)

    def draw(self, count: int, *seed: int) -> np.ndarray:
        rng = np.random.default_rng([1, *seed])
        styles = self._styles.take(np.searchsorted(self._cumulative, rng.random(count)), axis=0, mode="clip")
        vectors = (styles + 0.7 * rng.standard_normal((count, _LATENT), np.float32)) @ self._basis
        vectors += np.frombuffer(rng.bytes(vectors.size), np.int8).reshape(vectors.shape) * np.float32(0.2 / 74)
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
        return vectors.astype(np.float16)

    def queries(self, count: int) -> np.ndarray:
        """Fresh vectors, which no catalogue holds."""
        return self.draw(count, 0).astype(np.float32)

    def blocks(self, changed: float = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Ids and vectors. A `changed` share of rows, spread evenly, is new: half under new ids, half under old."""
        for start in range(0, self.count, BLOCK_ROWS):
            ids = np.arange(start, min(start + BLOCK_ROWS, self.count))
            vectors = self.draw(len(ids), 1, start)
            rows = np.random.default_rng([2, start]).choice(len(ids), round(changed * len(ids)), replace=False)
            vectors[rows] = self.draw(len(rows), 2, start)
            ids[rows[::2]] += self.count
            yield ids, vectors

    def write(self, path: Path, changed: float = 0) -> None:
        schema = pa.schema({"id": pa.string(), "vector": pa.list_(pa.float16(), self.dim)})
        with pq.ParquetWriter(path, schema, compression="none", use_dictionary=False, write_statistics=False) as file:
            for ids, vectors in self.blocks(changed):
                column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), self.dim)
                file.write_table(pa.table([pa.array(ids).cast(pa.string()), column], schema=schema))
