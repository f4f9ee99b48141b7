"""A listing's vectors, read from the store's parts in the order of its items."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lookalike.errors import LookalikeError
from lookalike.io import storage
from lookalike.io.locations import join
from lookalike.io.threads import read_ahead
from lookalike.io.worker_files import worker_copy
from lookalike.model.head import apply_head, load_head
from lookalike.records.model import ModelInfo
from lookalike.store import parts
from lookalike.store.hashes import fixed_bytes
from lookalike.store.store import Store


@dataclass(frozen=True)
class StoredVectors:
    """The index package's `Vectors`. It holds only references, so it can be handed to a worker."""

    store: Store
    backbone: str
    names: tuple[str, ...]
    directory: str
    """The location of a (2, count) uint64 array: each row's place in the parts, ascending, and its content key."""
    count: int
    dim: int
    head_of: ModelInfo | None = None
    """The model whose head is applied to what is stored."""

    def shared(self, work: str) -> StoredVectors:
        """The same vectors, readable from any machine that reaches the store."""
        location = join(work, "directory.npy")
        storage.upload(Path(self.directory), location)
        return replace(self, directory=location)

    def without_head(self) -> StoredVectors:
        return replace(self, head_of=None, dim=self.head_of.backbone_dim) if self.head_of else self

    def keys(self) -> NDArray[np.uint64]:
        return np.array(self._directory()[1])

    def read(self, rows: NDArray[np.int64]) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float16]]]:
        """The unit vectors of `rows`, which are sorted, a part at a time."""
        if not len(rows):
            return
        places = self._directory()[0][rows].view(np.int64)
        head = load_head(self.store.models.local_folder(self.head_of.fingerprint)) if self.head_of else None
        edges = np.unique(np.searchsorted(places, np.arange(len(self.names) + 1) << 32))
        # Many items may share one vector, so a part's worth of places can be any number of rows.
        spans = [
            slice(start, min(start + parts.PART_ROWS, stop))
            for first, stop in pairwise(edges)
            for start in range(first, stop, parts.PART_ROWS)
        ]

        def read_span(span: slice) -> tuple[NDArray[np.int64], NDArray[np.float16]]:
            name, positions = self.names[places[span][0] >> 32], places[span] & 0xFFFFFFFF
            vectors = self.store.vectors(self.backbone).read(name, lambda part: _take(part, positions))
            if head is not None:
                vectors = apply_head(head, vectors).astype(np.float16)
                if not np.isfinite(vectors).all():
                    raise LookalikeError("The model's head gives vectors that are not finite. Train it again.")
            return rows[span], vectors

        yield from read_ahead(read_span, spans, 2)

    def take(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """The vectors of a few `rows`, in any order."""
        unique, back = np.unique(rows, return_inverse=True)
        chunks = [vectors for _, vectors in self.read(unique)]
        return np.concatenate([np.empty((0, self.dim), np.float16), *chunks])[back].astype(np.float32)

    def lie_in(self, names: Collection[str]) -> NDArray[np.bool_]:
        """Which rows have their vector in one of these parts."""
        return np.isin(self.names, list(names))[self._directory()[0] >> np.uint64(32)]

    def origins(self, rows: NDArray[np.int64]) -> Iterator[pa.Table]:
        """When and on what the vectors of `rows` were made."""
        places = self._directory()[0][rows].view(np.int64)
        for number in np.unique(places >> 32):
            positions = places[places >> 32 == number] & 0xFFFFFFFF
            yield self.store.doubts(self.backbone).origins(self.names[number]).take(positions)

    def _directory(self) -> NDArray[np.uint64]:
        return np.load(worker_copy(self.directory), mmap_mode="r")


def _take(part: pq.ParquetFile, positions: NDArray[np.int64]) -> NDArray[np.float16]:
    """Read only the row groups that hold the sorted `positions`."""
    starts = np.cumsum([0, *(part.metadata.row_group(group).num_rows for group in range(part.num_row_groups))])
    edges = np.searchsorted(positions, starts)
    out = np.empty((len(positions), part.schema_arrow.field("vector").type.byte_width), np.uint8)
    for group in np.flatnonzero(np.diff(edges)):
        column = part.read_row_group(group, ["vector"], use_threads=False)["vector"]
        wanted = slice(edges[group], edges[group + 1])
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        out[wanted] = fixed_bytes(array)[positions[wanted] - starts[group]]
    return out.view("<f2")
