"""From a header and rows of cells to the relation `raw`. Exports are wide, so only the columns in use are loaded."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import pyarrow as pa

from lookalike.catalogue.columns import Column
from lookalike.catalogue.delimited import csv
from lookalike.errors import LookalikeError
from lookalike.io import sql

_BLANKS = " \t\r\n\xa0\u2009\u200b\u202f\u3000\ufeff"


class Source:
    """A table whose columns are known. This one is in `raw` already."""

    def __init__(self, columns: list[Column]) -> None:
        self.columns = columns

    def load(self, db: sql.Connection, used: Sequence[Column], *, whole_rows: bool = False) -> None:
        """Make `raw`. `whole_rows` says that a program wrote the table, so that a last row cut short is damage."""


def load_rows(db: sql.Connection, names: Sequence[str], rows: Iterator[Sequence[Any]]) -> None:
    """Make `raw` from rows that hold a text for each of `names`, and then their number."""
    schema = pa.schema([*((name, pa.string()) for name in names), ("row", pa.int64())])
    sql.load_rows(db, "lines", schema, rows)
    db.execute("CREATE VIEW raw AS FROM lines")


class Grid(Source):
    """Rows that start with the header, which has `above` others above it. A sheet has no `separator`."""

    def __init__(self, rows: Iterator[list[str]], above: int, separator: str | None) -> None:
        self._rows = self._numbered(rows, above)
        self._separator = separator
        _, header = next(self._rows)
        super().__init__([Column(name.strip(), f"c{at}") for at, name in enumerate(header)])

    def load(self, db: sql.Connection, used: Sequence[Column], *, whole_rows: bool = False) -> None:
        places = [at for at, column in enumerate(self.columns) if column in used]
        rows = map(itemgetter(*places, -1), self._filled(whole_rows))
        load_rows(db, [self.columns[at].text for at in places], rows)

    @staticmethod
    def _numbered(rows: Iterator[list[str]], number: int) -> Iterator[tuple[int, list[Any]]]:
        try:
            for cells in rows:
                number += 1
                yield number, cells
        except csv.Error as error:
            raise LookalikeError(
                f"Row {number + 1} of the table has a stray or unclosed quote ({error}). "
                "Put that cell in quotes and double the quotes inside it, or take out its line breaks."
            ) from None

    def _filled(self, whole_rows: bool) -> Iterator[list[Any]]:
        """The rows that aren't blank, each at least as wide as the header, with its number added."""
        width = len(self.columns)
        first_of_width: dict[int, int] = {}
        last = 0
        for number, cells in self._rows:
            if not (cells and (cells[0].strip(_BLANKS) or "".join(cells).strip(_BLANKS))):
                continue
            first_of_width.setdefault(len(cells), number)
            last = number
            if len(cells) != width:
                if self._separator and "".join(cells[width:]).strip(_BLANKS):
                    raise self._too_long(number, len(cells))
                cells += [""] * (width - len(cells))
            cells.append(number)
            yield cells
        if not self._separator:
            return
        # Some exports end every row with a separator. In some rows alone, it is the sign of a cell that was split.
        if longer := sorted(count for count in first_of_width if count >= max(width, 2))[1:]:
            raise self._too_long(*min((first_of_width[count], count) for count in longer))
        short = [(number, count) for count, number in first_of_width.items() if count < width]
        if whole_rows and len(first_of_width) > 1 and short and short[0][0] == last:
            raise LookalikeError(
                f"Row {last} of the table, its last, has only {short[0][1]} of {width} cells, so the file seems to be "
                "cut short. Export it again, or take out that row."
            )

    def _too_long(self, row: int, count: int) -> LookalikeError:
        return LookalikeError(
            f"Row {row} of the table has {count} cells, but its header has {len(self.columns)}. "
            f"Put quotes around the cell that holds {self._separator!r}."
        )
