"""Groups of near-identical images: those joined by a chain of pairs at or above a cosine."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lookalike.index.reader import IndexReader
from lookalike.index.vectors import slices, unit
from lookalike.progress import track
from lookalike.store.item_table import take_rows, value_codes

Rows = NDArray[np.int64]

_NEIGHBOURS = (16, 256)
_BLOCK = 4096
_SAMPLE = 256
_TRIED_ROWS = 2048
_FEWEST_LISTS = 4
_FOUND_SHARE = 0.999
_MARGIN = 2
"""For the densest parts of a catalogue, which a sample says little about."""
_EDGE_ROWS = 1024
_PENDING_PAIRS = 2_000_000


@dataclass(frozen=True)
class Duplicates:
    table: pa.Table
    """`group`, `id`, `uri`, `label` and `score`, the cosine with the group's first item. Largest group first."""
    groups: int
    labelled_pairs: int
    precision: float | None
    """The share of labelled pairs inside groups that have the same label."""


def find_duplicates(
    index: IndexReader, items: pa.Table, threshold: float, *, across_products: bool = False
) -> Duplicates:
    """Row i of `items` (`id`, `uri`, `label`, `content_hash`) is row i of the index.

    `across_products` keeps only the groups with several labels. An item without a label is a product of its own.
    """
    content = value_codes(items["content_hash"])
    rows = np.unique(content, return_index=True)[1]
    groups = _Groups(rows[content])
    in_crowd = _in_large_crowds(index, rows, threshold)
    crowds, rows = rows[in_crowd], rows[~in_crowd]
    lists = _enough_lists(index, rows, threshold)
    # An image whose last neighbour is still over the threshold may have more, so it goes on to the next round.
    for k in _NEIGHBOURS:
        rows = _join_neighbours(index, rows, k, threshold, groups, lists)
        lists = 0  # These are few, and their groups may fill several lists.
    crowds = np.concatenate([crowds, rows])
    _join_crowds(index.reconstruct(crowds), crowds, threshold, groups)
    group = groups.settle()
    if not across_products:
        return _describe(index, items, group, np.bincount(group)[group] > 1)
    product = value_codes(items["label"])
    one_of_group = np.empty(len(group), product.dtype)
    one_of_group[group] = product
    is_mixed = np.isin(group, group[product != one_of_group[group]])
    # Groups that were chosen for their different labels say nothing about precision.
    return replace(_describe(index, items, group, is_mixed), labelled_pairs=0, precision=None)


def to_csv(table: pa.Table) -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    columns = [
        pc.replace_substring_regex(column, r"^(\s*[=+\-@＝＋－＠]|[\t\r\n])", r"'\1")  # noqa: RUF001
        if column.type in (pa.string(), pa.large_string())
        else column
        for column in table.columns
    ]
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.table(columns, table.column_names), sink)
    return sink.getvalue().to_pybytes()


class _Groups:
    """Connected components over a stream of pairs, of which only a bounded number are held."""

    def __init__(self, group: Rows) -> None:
        self._group = group
        self._pairs: list[Rows] = []
        self._pending = 0

    def join(self, left: Rows, right: Rows) -> None:
        pairs = np.stack([self._group[left], self._group[right]])
        self._pairs.append(pairs[:, pairs[0] != pairs[1]])
        self._pending += self._pairs[-1].shape[1]
        if self._pending > _PENDING_PAIRS:
            self.settle()

    def settle(self) -> Rows:
        """Each row's group."""
        if self._pending:
            left, right = np.concatenate(self._pairs, axis=1)
            graph = coo_array((np.ones(len(left), bool), (left, right)), shape=(len(self._group),) * 2)
            self._group = connected_components(graph, directed=False)[1][self._group]
        self._pairs, self._pending = [], 0
        return self._group


def _enough_lists(index: IndexReader, rows: Rows, threshold: float) -> int:
    """How many lists to look in for a duplicate, which is far nearer than the neighbours that tuning looked for.

    Sampled rows are each turned towards a neighbour until they are only just their own duplicate, and must be found
    from there. 0 leaves the index its own settings.
    """
    if index.probes <= _MARGIN * _FEWEST_LISTS or len(rows) < 4 * _TRIED_ROWS:
        return 0
    k, tried = _NEIGHBOURS[0], np.random.default_rng(0).permutation(rows)[:_TRIED_ROWS]
    own = index.reconstruct(tried)
    others = index.reconstruct(index.search(own, k)[1][:, -1])
    aside = unit(others - np.vecdot(others, own)[:, None] * own)
    turned = threshold * own + math.sqrt(1 - threshold**2) * aside

    def finds(lists: int) -> NDArray[np.bool_]:
        return (index.search(turned, k, lists=lists)[1] == tried[:, None]).any(axis=1)

    findable, lists = finds(0), _FEWEST_LISTS
    while _MARGIN * lists < index.probes and findable.mean() > 0.5:
        if finds(lists)[findable].mean() >= _FOUND_SHARE:
            return _MARGIN * lists
        lists += lists // 2
    return 0


def _join_neighbours(index: IndexReader, rows: Rows, k: int, threshold: float, groups: _Groups, lists: int) -> Rows:
    """Join each row to those of its `k` neighbours that are close enough. Returns the rows for which all were."""
    crowded = np.zeros(len(rows), bool)
    with track("Searching", len(rows)) as advance:
        for start in range(0, len(rows), _BLOCK):
            block = rows[start : start + _BLOCK]
            scores, found = index.search(index.reconstruct(block), k, lists=lists)
            close = (scores >= threshold) & (found >= 0)
            groups.join(block[close.nonzero()[0]], found[close])
            crowded[start : start + _BLOCK] = close[:, -1]
            advance(len(block))
    return rows[crowded]


def _in_large_crowds(index: IndexReader, rows: Rows, threshold: float) -> NDArray[np.bool_]:
    """Which rows are close to a sampled one that is crowded. A search for each of them would scan its whole crowd."""
    sample = index.reconstruct(np.random.default_rng(0).permutation(rows)[:_SAMPLE])
    scouts = sample[index.search(sample, _NEIGHBOURS[-1])[0][:, -1] >= threshold]
    if not len(scouts):
        return np.zeros(len(rows), bool)
    blocks = (index.reconstruct(rows[block]) for block in slices(len(rows), _BLOCK))
    return np.concatenate([(block @ scouts.T).max(axis=1) >= threshold for block in blocks])


def _join_crowds(vectors: NDArray[np.float32], rows: Rows, threshold: float, groups: _Groups) -> None:
    """Finish the largest groups exactly. Each grows outwards, and only its edge meets the rows that are left."""
    left = np.ones(len(rows), bool)
    while left.any():
        edge = left.argmax(0, keepdims=True)
        leader = rows[edge[0]]
        left[edge] = False
        while len(edge) and left.any():
            block, edge = np.split(edge, [_EDGE_ROWS])
            touching = _touching(vectors, vectors[block], left, threshold)
            left[touching] = False
            groups.join(rows[touching], np.full(len(touching), leader))
            edge = np.concatenate([edge, touching])


def _touching(
    vectors: NDArray[np.float32], block: NDArray[np.float32], left: NDArray[np.bool_], threshold: float
) -> Rows:
    """The rows that are `left` and close to one of `block`."""
    # Such a row lies within the block's own radius, and the threshold's angle more, of the block's first.
    angle = math.acos(np.clip((block @ block[0]).min(), -1, 1)) + math.acos(threshold)
    near = np.flatnonzero(left & (vectors @ block[0] >= math.cos(min(angle, math.pi)) - 1e-5))
    found = (near[part][(vectors[near[part]] @ block.T).max(axis=1) >= threshold] for part in slices(len(near), _BLOCK))
    return np.concatenate([near[:0], *found])


def _describe(index: IndexReader, items: pa.Table, group: Rows, is_listed: NDArray[np.bool_]) -> Duplicates:
    sizes = np.bincount(group)[group]
    rows = np.flatnonzero(is_listed)
    rows = rows[np.lexsort((group[rows], -sizes[rows]))]
    starts = np.diff(group[rows], prepend=-1) != 0
    numbers = starts.cumsum()
    firsts = rows[starts][numbers - 1]
    scores = np.empty(len(rows))
    for start in range(0, len(rows), _BLOCK):
        block = slice(start, start + _BLOCK)
        scores[block] = np.vecdot(index.reconstruct(rows[block]), index.reconstruct(firsts[block]))
    table = take_rows(items.select(["id", "uri", "label"]), rows).add_column(0, "group", pa.array(numbers))
    labelled = table["label"].is_valid().to_numpy()
    pairs = _pairs(numbers[labelled])
    precision = _pairs((numbers * len(rows) + value_codes(table["label"]))[labelled]) / pairs if pairs else None
    return Duplicates(table.append_column("score", pa.array(scores.round(4))), int(starts.sum()), pairs, precision)


def _pairs(codes: Rows) -> int:
    """How many pairs of rows have the same code."""
    counts = np.unique(codes, return_counts=True)[1]
    return int((counts * (counts - 1) // 2).sum())
