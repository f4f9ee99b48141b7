"""What a run learns from, and which of it is fit to use."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lookalike.errors import UsageError
from lookalike.store.hashes import Hashes
from lookalike.training.splitting import Rows


@dataclass(frozen=True)
class Examples:
    table: pa.Table
    """`address`, `label` and `validation` (bool) of each image. With `vectors`, `content_hash` replaces `address`."""
    vectors: NDArray[np.float16] | None
    """Stored backbone vectors, for a head."""
    queries: Hashes
    """Contents that must not be trained on, under whatever name they turn up."""
    reserved: int
    """How many images were kept back for the gate."""


def select(examples: Examples, hashes: Hashes) -> tuple[Rows, Rows, Rows]:
    """Each row's label code, then the training and validation rows. An image that was not read has an empty hash.

    One picture counts once, for training if it is on both sides. One that has several labels is a placeholder or a
    mistake, and is left out.
    """
    codes = np.unique(examples.table["label"].to_numpy(), return_inverse=True)[1]
    validating = examples.table["validation"].to_numpy()
    rows = np.flatnonzero((hashes != b"") & ~np.isin(hashes, examples.queries))
    rows = rows[np.argsort(validating[rows], kind="stable")]
    # Sorted by content, so that the order of the catalogue or the store makes no difference to a run.
    _, first, content = np.unique(hashes[rows], return_index=True, return_inverse=True)
    rows = rows[np.delete(first, content[codes[rows] != codes[rows[first]][content]])]
    training, validation = rows[~validating[rows]], rows[validating[rows]]
    training = training[np.bincount(codes[training])[codes[training]] > 1]
    if (labels := len(np.unique(codes[training]))) < 2:
        raise UsageError(
            f"Fine-tuning needs at least two labels with two different, readable images each, and found {labels} "
            "once queries and validation images were set aside. Label more images, or raise --max-images."
        )
    return codes, training, validation
