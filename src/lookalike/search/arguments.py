"""A query's arguments as plain values, whether they came from Python, NumPy, torch, pandas or Arrow."""

import math
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lookalike.errors import UsageError

MAX_K = 100_000


def plain(value: Any) -> Any:
    """A scalar as Python's own, and any collection as a list, whose members may still need this."""
    if value is None or type(value) in (str, int, float, list):
        return value
    if isinstance(value, pa.Scalar):
        return value.as_py()
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return value.to_pylist()
    if isinstance(value, Decimal):
        return float(value)
    if hasattr(value, "__array__"):
        array = np.asarray(_off_device(value))
        if array.dtype in (np.float16, np.float32):
            array = array.astype(str).astype(float)  # Widened bit for bit, a price of 19.99 would be 19.98999977.
        return array.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return list(value)
    return value


def number(value: Any, name: str) -> float:
    found = plain(value)
    if isinstance(found, list) and len(found) == 1 and hasattr(value, "shape"):
        found = found[0]
    if isinstance(found, bool) or not isinstance(found, int | float) or found != found:
        raise UsageError(f"{name} must be a number, not {shown(value)}.")
    return found


def result_count(k: Any) -> int:
    count = k if type(k) is int else number(k, "k")
    if not 1 <= count <= MAX_K or count != int(count):
        raise UsageError(f"k must be between 1 and {MAX_K:,}, and whole, not {shown(count)}.")
    return int(count)


def cosine(min_score: Any) -> float | None:
    if min_score is not None and not -1 <= (min_score := number(min_score, "min_score")) <= 1:
        raise UsageError(f"min_score is a cosine, between -1 and 1, not {shown(min_score)}.")
    return min_score


def names(value: Any, name: str) -> tuple[list[str], bool]:
    """Ids, labels or texts, and whether one was given in place of a list."""
    given = plain(value)
    members = [plain(each) for each in given] if isinstance(given, list) else [given]
    for each in members:
        if each is None or isinstance(each, list | Mapping | bytes):
            raise UsageError(f"{name} must be text or a number, not {shown(each)}.")
    return [as_text(each) for each in members], not isinstance(given, list)


def as_text(value: Any) -> str:
    """A whole number has no decimals, even from a column of floats."""
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(f"Expected Unicode text, found {shown(text)}.") from None
    return text


def unit(vector: Any, dim: int) -> NDArray[np.float32]:
    """A vector, or a matrix of them, scaled to length one."""
    if type(vector) is not np.ndarray:
        is_list = isinstance(vector, list | tuple) and len(vector) > 0 and hasattr(vector[0], "detach")
        vector = [_off_device(each) for each in vector] if is_list else _off_device(vector)
    try:
        vectors = np.asarray(vector, np.float32)
    except TypeError, ValueError, OverflowError:
        raise UsageError(f"Expected vectors of {dim} numbers, and found {shown(vector)}.") from None
    if vectors.ndim > 2 or vectors.shape[-1:] != (dim,):
        raise UsageError(f"Expected vectors of {dim} numbers, and found the shape {vectors.shape}.")
    if vectors.size == dim:
        lengths = least = most = math.sqrt(np.vdot(vectors, vectors))
    else:
        lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
        least, most = np.min(lengths, initial=1), np.max(lengths, initial=1)
    if not 0 < least <= most < math.inf:
        raise UsageError("A query vector is zero or not finite.")
    return vectors / lengths


def shown(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else f"{text[:57]}..."


def _off_device(value: Any) -> Any:
    """A torch tensor as an array, wherever it is and whatever its precision. Anything else as it is."""
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy()
