"""The rows of a version that match a filter. Values are only ever compared: they become no query or expression."""

import re
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache
from numpy.typing import NDArray

from lookalike.errors import LookalikeError, UsageError
from lookalike.index.reader import IndexReader
from lookalike.index.subset import Subset
from lookalike.search.arguments import as_text, shown
from lookalike.search.conditions import RANGES, Condition, conditions_of
from lookalike.store.item_table import Encoded, ItemTable

_REMEMBERED_BYTES = 128 * 2**20
_VALUE_BYTES = 100
_LEAST_BYTES = 2**18  # So that the number of entries is bounded too.
_NAMES = "id", "label", "category", "uri"
"""Columns in which 7 is not 7.0."""
_CODE = r"^[^\d.,]*0\d"
"""007 is the name of something, and 7 may be that of something else."""
_PLAIN_NUMBER = r"^[-+]?\d+(\.\d+)?([eE][-+]?\d+)?$"
_NOT_OF_A_UNIT = re.compile(r"\d[eE][-+]?\d|[-+−\d\s.,'\u2019()]")
_NAME_WITH_NUMBER = re.compile(r"\D*?([^\W\d]{4}|[^\W\d][-_#]\d)")


class Filters:
    """Remembers the latest filters, and each of their conditions, within a fixed number of bytes."""

    def __init__(self, table: ItemTable, index: IndexReader) -> None:
        self._table, self._index = table, index
        self._recent: LRUCache[Hashable, tuple[Any, int]] = LRUCache(_REMEMBERED_BYTES, lambda entry: entry[1])
        self._lock = threading.Lock()
        self._numbers: dict[str, NDArray[np.float64] | str] = {}

    def select(self, where: Any) -> IndexReader | Subset:
        """What to search: the whole index, or the rows that match."""
        conditions = () if where is None else conditions_of(where)
        if not conditions:
            return self._index
        subset = self._remembered(conditions, conditions, lambda: self._subset(conditions))
        return self._index if subset.count == self._index.count else subset

    def _remembered[T](self, key: Hashable, conditions: tuple[Condition, ...], make: Callable[[], T]) -> T:
        with self._lock, suppress(KeyError):
            return self._recent[key][0]
        made: Any = make()
        size = made.nbytes + _VALUE_BYTES * sum(len(each.values) for each in conditions)
        if size <= _REMEMBERED_BYTES:
            with self._lock:
                self._recent[key] = made, max(size, _LEAST_BYTES)
        return made

    def _subset(self, conditions: tuple[Condition, ...]) -> Subset:
        bits = np.bitwise_and.reduce([self._bits(each) for each in conditions])
        return Subset(self._index, np.unpackbits(bits, count=len(self._table)).view(bool))

    def _bits(self, condition: Condition) -> NDArray[np.uint8]:
        return self._remembered(condition, (condition,), lambda: np.packbits(self._matches(condition)))

    def _matches(self, condition: Condition) -> NDArray[np.bool_]:
        """Decided once for each different value of the column, and last for a null."""
        if condition.column == "content_hash":
            raise UsageError("Filters work on id, uri, label, category and kept columns, and not on content_hash.")
        column = self._table.encoded(condition.column)
        if condition.test not in RANGES:
            accepted = self._members(condition, column) ^ (condition.test == "not_in")
        elif isinstance(numbers := self._numbers_in(condition.column), str):
            raise UsageError(f"A range needs numbers. {numbers}")
        else:
            accepted = np.append(RANGES[condition.test](numbers, condition.values[0]), False)
        if np.count_nonzero(accepted) == 1 and not accepted[-1]:  # The usual case, and several times as quick.
            return column.codes == int(accepted.argmax())
        return accepted.take(column.codes, mode="clip")

    def _members(self, condition: Condition, column: Encoded) -> NDArray[np.bool_]:
        values = condition.values
        wants_blank = None in values or "" in values
        numbers = [each for each in values if isinstance(each, int | float)]
        if pa.types.is_large_string(column.values.type):
            texts = [as_text(each) for each in values if each is not None] + [""] * wants_blank
            found = pc.is_in(column.values, pa.array(texts, pa.large_string())).to_numpy(zero_copy_only=False)
        else:
            numbers += [_typed(condition.column, each) for each in values if each and isinstance(each, str)]
            found = np.zeros(len(column.values), bool)
        if numbers and condition.column not in _NAMES:
            amounts = self._numbers_in(condition.column)
            if not isinstance(amounts, str):  # Past 2**53, different numbers would be equal.
                equal = np.isin(amounts, [each for each in numbers if abs(each) < 2**53])
                cells = column.values.filter(equal).cast(pa.large_string())
                equal[equal] = ~pc.match_substring_regex(cells, _CODE).to_numpy(zero_copy_only=False)
                found = found | equal
        return np.append(found, wants_blank)

    def _numbers_in(self, name: str) -> NDArray[np.float64] | str:
        """The number of each different value, NaN where it has none; or why this is no column of numbers."""
        if name not in self._numbers:
            try:
                self._numbers[name] = _as_numbers(f"The column {name!r}", self._table.encoded(name))
            except LookalikeError as error:
                self._numbers[name] = str(error)
        return self._numbers[name]


def _typed(column: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise UsageError(f"The column {column!r} holds numbers, and {shown(text)} isn't one.") from None


def _as_numbers(place: str, column: Encoded) -> NDArray[np.float64]:
    values = column.values
    is_text = pa.types.is_large_string(values.type)
    if not is_text or pc.all(pc.match_substring_regex(values, _PLAIN_NUMBER), min_count=0).as_py():
        return values.cast(pa.float64(), safe=False).to_numpy()
    from lookalike.catalogue.amounts import amounts_of

    # A text without a digit, such as "n/a", is a blank, unless most of the rows have one.
    has_digit = pc.match_substring_regex(values, r"\pN").to_numpy(zero_copy_only=False)
    is_word = ~has_digit & pc.match_substring_regex(values, r"\S").to_numpy(zero_copy_only=False)
    uses = np.bincount(column.codes, minlength=len(values))[: len(values)]
    if uses[is_word].sum() > uses[has_digit].sum():
        raise UsageError(f"{place} holds words, such as {shown(values[int(is_word.argmax())].as_py())}.")
    texts = values.filter(has_digit).to_pylist()
    if name := next(filter(_NAME_WITH_NUMBER.match, texts), None):
        raise UsageError(f"{place} holds words, such as {shown(name)}.")
    amounts, units = {}, {}
    for text, amount, currency in amounts_of((place, text) for text in texts):
        amounts[text] = amount
        if unit := currency or _NOT_OF_A_UNIT.sub("", text).upper().replace("$", "USD"):
            units[unit] = text
        if len(units) > 1:
            raise UsageError(f"{place} mixes units or words, as in {' and '.join(map(shown, units.values()))}.")
    numbers = np.full(len(values), np.nan)
    numbers[has_digit] = [amounts[text] for text in texts]
    return numbers
