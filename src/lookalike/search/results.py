"""What a search returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from lookalike.index.forks import fork_safe
from lookalike.store.item_table import ItemTable


@dataclass(frozen=True)
class Hit:
    id: str
    uri: str | None
    score: float
    """The cosine between the query and the item."""
    label: str | None
    category: str | None
    columns: dict[str, Any]
    """The columns that the catalogue was asked to keep."""

    def as_dict(self) -> dict[str, Any]:
        own = {"id": self.id, "uri": self.uri, "score": self.score, "label": self.label, "category": self.category}
        return own | {name: value for name, value in self.columns.items() if name not in own}


@dataclass(frozen=True, eq=False)
class Results(Sequence[list[Hit]]):
    """A batch's results: one list of hits per query, made when asked for. `scores` and `rows` are (queries, k)."""

    scores: NDArray[np.float32]
    rows: NDArray[np.int64]
    """Rows of this version's `items.parquet`; -1 where there are fewer than k results."""
    _table: ItemTable

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, query: int) -> list[Hit]: ...
    @overload
    def __getitem__(self, query: slice) -> Results: ...
    def __getitem__(self, query: int | slice) -> list[Hit] | Results:
        if isinstance(query, slice):
            return Results(self.scores[query], self.rows[query], self._table)
        return next(hit_lists(self.scores[query][None], self.rows[query][None], self._table))

    def __iter__(self) -> Iterator[list[Hit]]:
        return hit_lists(self.scores, self.rows, self._table)


@fork_safe
def hit_lists(scores: NDArray[np.float32], rows: NDArray[np.int64], table: ItemTable) -> Iterator[list[Hit]]:
    found = rows >= 0
    items = zip(table.cells(rows[found]), scores[found].tolist(), strict=True)
    hits = (
        Hit(id, uri, score, label, category, dict(zip(table.kept, kept, strict=True)))
        for (id, uri, label, category, *kept), score in items
    )
    return (list(islice(hits, count)) for count in found.sum(axis=1).tolist())
