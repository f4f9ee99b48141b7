"""Products like a product. A product is the items of one label, or an item that has none."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lookalike.errors import NotFoundError
from lookalike.index.distinct import DEEPER, search_distinct
from lookalike.index.exact import Neighbours, first_kept, nothing
from lookalike.index.reader import IndexReader
from lookalike.index.subset import Subset
from lookalike.index.vectors import slices, unit
from lookalike.search.arguments import shown
from lookalike.store.item_table import ItemTable
from lookalike.store.text_places import TextPlaces

_ROWS_AT_ONCE = 8192


class Products:
    """Numbered as `ItemTable.codes` numbers the labels."""

    def __init__(self, table: ItemTable, index: IndexReader) -> None:
        self._table, self._index = table, index

    def __len__(self) -> int:
        return len(self._members[1]) - 1

    @cached_property
    def _members(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The rows in order of product, and where each product's begin and the last one's end."""
        codes = self._table.codes("label")
        return codes.argsort(kind="stable"), np.append(0, np.bincount(codes).cumsum())

    @cached_property
    def labels(self) -> TextPlaces:
        known = self._table.encoded("label").values
        return TextPlaces(lambda _: known, [0, len(known)])

    def numbers(self, labels: list[str]) -> NDArray[np.int64]:
        numbers = self.labels.find(labels)
        if missing := [label for label in labels if label not in numbers]:
            raise NotFoundError(f"No item has the label {shown(missing[0])} in this version.")
        return np.array([numbers[label] for label in labels], np.int64)

    def first_rows(self, products: NDArray[np.int64]) -> NDArray[np.int64]:
        rows, edges = self._members
        return rows[edges[products]]

    def vectors(self, products: NDArray[np.int64]) -> NDArray[np.float32]:
        """The mean of each product's items, scaled to length one."""
        members, edges = self._members
        sizes = edges[products + 1] - edges[products]
        owners = np.repeat(np.arange(len(products)), sizes)
        rows = members[np.arange(len(owners)) + np.repeat(edges[products + 1] - sizes.cumsum(), sizes)]
        sums = np.zeros((len(products), self._index.dim), np.float32)
        for part in slices(len(rows), _ROWS_AT_ONCE):
            present, starts = np.unique(owners[part], return_index=True)
            vectors = self._index.decode(rows[part])
            sums[present] += vectors if len(present) == len(vectors) else np.add.reduceat(vectors, starts)
        return unit(sums)

    def like(
        self, products: NDArray[np.int64], k: int, among: IndexReader | Subset, groups: NDArray[np.int32] | None = None
    ) -> Neighbours:
        """The nearest items of other products: the best of each product, or of each of `groups`."""
        codes, queries = self._table.codes("label"), self.vectors(products)
        if groups is None or groups is codes:
            depth = math.ceil((k + 1) * min(2 * len(codes) / len(self) - 1, DEEPER))
            scores, rows = search_distinct(among, queries, k + 1, codes, depth=depth)
            return first_kept((scores, rows), (rows >= 0) & (codes[rows] != products[:, None]), k)
        scores, rows = nothing(len(products), k)
        allowed = among.mask() if isinstance(among, Subset) else True
        for query, product in enumerate(products.tolist()):
            others = Subset(self._index, allowed & (codes != product))
            scores[[query]], rows[[query]] = search_distinct(others, queries[[query]], k, groups)
        return scores, rows
