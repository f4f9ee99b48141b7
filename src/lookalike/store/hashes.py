"""Content hashes, 16 bytes each, between Arrow and NumPy."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Hashes = NDArray[np.bytes_]
HASH_TYPE = pa.binary(16)


def fixed_bytes(array: pa.Array) -> NDArray[np.uint8]:
    """A view of a fixed-size binary array as (n, width). A null's bytes are undefined."""
    width = array.type.byte_width
    return np.frombuffer(array.buffers()[1] or b"", np.uint8, len(array) * width, array.offset * width).reshape(
        -1, width
    )


def from_arrow(column: pa.Array | pa.ChunkedArray) -> Hashes:
    column = column.cast(HASH_TYPE)
    return fixed_bytes(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column).view("S16").ravel()


def to_arrow(rows: np.ndarray, present: NDArray[np.bool_] | None = None) -> pa.Array:
    """One fixed-size binary value per row of `rows`, null where `present` is false."""
    rows = np.ascontiguousarray(rows)
    validity = None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))
    width = rows.itemsize * int(np.prod(rows.shape[1:]))
    return pa.Array.from_buffers(pa.binary(width), len(rows), [validity, pa.py_buffer(rows.view(np.uint8))])


def keys_of(hashes: Hashes) -> NDArray[np.uint64]:
    """The first eight bytes as numbers, which sort as the hashes do."""
    return np.ascontiguousarray(hashes).view(">u8")[::2].astype(np.uint64)


class HashSet:
    def __init__(self, hashes: Hashes) -> None:
        self.sorted = hashes[np.argsort(keys_of(hashes))]
        self._keys = keys_of(self.sorted)

    def contains(self, hashes: Hashes) -> NDArray[np.bool_]:
        found = np.zeros(len(hashes), bool)
        if len(self.sorted):
            keys = keys_of(hashes)
            order = np.argsort(keys)  # Sorted probes stay in cache.
            at = np.searchsorted(self._keys, keys[order]).clip(max=len(self.sorted) - 1)
            found[order] = self.sorted[at] == hashes[order]
        return found
