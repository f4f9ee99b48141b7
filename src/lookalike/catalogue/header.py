"""Which line of a delimited table is its header, and what separates its cells."""

import csv
import re
from collections.abc import Sequence

from lookalike.catalogue.columns import header_likeness, image_columns, no_image_column
from lookalike.errors import LookalikeError
from lookalike.io.locations import IMAGE_EXTENSION, redact
from lookalike.settings.catalogue import CatalogueSettings

EMPTY = "Expected rows, but the table is empty. Export it again."
HEADER_WITHIN = 50
_SEPARATORS = "\t;,|"
_IMAGE_FILE = re.compile(rf"(?i)\S{IMAGE_EXTENSION}([?#]\S*|[\s\"'\]]*)$")
_URL = re.compile(r"[\s\"'\[]*\w+://[^/\s]+/\S")


def is_address(cell: str) -> bool:
    """Whether a cell looks like an image's path or URL, as no column's name does."""
    return bool(_URL.match(cell) or _IMAGE_FILE.search(cell))


def find_header(lines: list[str], settings: CatalogueSettings) -> tuple[int, str]:
    """The number of lines above the header, and its separator.

    The header is the row that best names our columns, among those that hold no image and come before the data.
    """
    rows = {separator: [_cells(line, separator) for line in lines] for separator in _SEPARATORS}
    filled = [number for number, line in enumerate(lines) if line.strip()]
    if not filled:
        raise LookalikeError(EMPTY)
    names_files = any(_IMAGE_FILE.search(cell) for table in rows.values() for row in table for cell in row)
    best = (False, 0, 0, 0)
    header = None
    data_from = len(lines)
    width = 0
    for number in filled:
        for separator in [separator for separator in _SEPARATORS if separator in lines[number]] or [","]:
            cells = rows[separator][number]
            if not (columns := image_columns(cells, settings)) or any(map(is_address, cells)):
                continue
            # A title above a link passes for a table of one column, so a wider row may still follow that.
            if number > data_from and (width > 1 or len(cells) == 1):
                continue
            first_image = _first_address(rows[separator], columns, after=number)
            if first_image is None and names_files and number != filled[0]:
                continue  # The images are in another column than the one that this row would name.
            if (likeness := (first_image is not None, *header_likeness(cells, settings))) > best:
                best = likeness
                header = (number, separator)
                data_from = first_image or len(lines)
                width = len(cells)
    if header is None:
        raise no_image_column(repr(redact(lines[filled[0]].strip())[:200]))
    return header


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))


def _first_address(rows: list[list[str]], columns: Sequence[int], after: int) -> int | None:
    for number, cells in enumerate(rows[after + 1 :], after + 1):
        if any(is_address(cells[column]) for column in columns if column < len(cells)):
            return number
    return None
