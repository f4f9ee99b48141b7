"""Prices and quantities as numbers, however a shop or a spreadsheet has spelt them."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from lookalike.errors import LookalikeError
from lookalike.io import sql
from lookalike.io.locations import redact

_AMOUNTS = pa.schema([("text", pa.string()), ("amount", pa.float64()), ("currency", pa.string())])
_AMOUNT = re.compile(
    r"(?P<before>\D{0,20}?)(?P<digits>\d(?:[\d.,'\u2019\s]{0,40}\d)?|(?<![^\W\d])[.,]\d{1,20})"
    r"(?P<power>[eE](?:\+?0?\d|-\d\d?))?(?P<after>[^\d%]{0,20})"
)
_SPACING = re.compile(r"['\u2019\s](?=\d{3}(?!\d))")
# By decimal mark. Indian prices have groups of two: 1,29,999.00.
_SPELLINGS = {
    ".": re.compile(r"(\d{0,15}|[1-9]\d{0,2}(,\d{2,3}){0,4},\d{3})(\.\d+)?"),
    ",": re.compile(r"(\d{0,15}|[1-9]\d{0,2}(\.\d{3}){1,4})(,\d+)?"),
}
# Where decimals take a comma, a spreadsheet turns 12.05 into "12. Mai" and 12.99 into "Dez 99".
_MONTH = re.compile(
    r"(?i)\b(janv?|jän|ene|gen|feb|f[eé]vr?|m[aä]rs?|mr[tz]|a[pbv]r|ma[yig]|mei|ju[nl]|juin|juil|giu|lug|aug|ago|août"
    r"|sept?|o[ckt]t|nov|d[eéi][cz])\b"
)
_CODE = re.compile(r"\b[A-Z]{3}\b|[€£]")
_SYMBOLS = {"€": "EUR", "£": "GBP"}
_THREE_DECIMALS = {"BHD", "IQD", "JOD", "KWD", "LYD", "OMR", "TND"}


def read_amounts(db: sql.Connection, relation: str, columns: Sequence[str]) -> None:
    """Make `amounts`, with the number and the currency of each text in `columns`. A text with no digit has neither."""
    texts = " UNION ALL ".join(f"SELECT row, {column} AS text FROM {relation}" for column in columns)
    query = rf"""SELECT min(row), text FROM ({texts}) GROUP BY text
        HAVING regexp_matches(text, '\pN') AND text <> '#DIV/0!' ORDER BY 1, 2"""
    amounts = amounts_of(
        (f"Row {row} of the table", text)
        for batch in sql.batches(db, query)
        for row, text in zip(*batch.to_pydict().values(), strict=True)
    )
    sql.load_rows(db, "amounts", _AMOUNTS, amounts)


def amounts_of(cells: Iterable[tuple[str, str]]) -> Iterator[tuple[str, float, str | None]]:
    """Each text with its number and currency, in another order. A cell is its place, for an error to name, and a text.

    In 1,299 and 1.299 the mark may be decimal or not. The other numbers decide, if they agree.
    """
    marks: set[str] = set()
    doubtful = []
    for place, text in cells:
        readings, currency = _readings(place, text)
        if len(set(readings.values())) > 1:
            doubtful.append((place, text, readings, currency))
            continue
        if len(readings) == 1:
            marks.update(readings)
        yield text, readings.popitem()[1], currency
    for place, text, readings, currency in doubtful:
        yield text, readings[_mark(place, text, marks, currency)], currency


def _readings(place: str, text: str) -> tuple[dict[str, float], str | None]:
    """The number under each decimal mark that suits the text, and the currency."""
    readings = {}
    if found := _AMOUNT.fullmatch(unicodedata.normalize("NFKC", text)):
        digits = _SPACING.sub("", found["digits"])
        is_negative = {"-", "−"} & {*found["before"]} or found["after"] == "-" or text[0] + text[-1] == "()"
        sign = "-" if is_negative else ""
        for mark, grouping in ".,", ",.":
            if _SPELLINGS[mark].fullmatch(digits):
                readings[mark] = float(sign + digits.replace(grouping, "").replace(mark, ".") + (found["power"] or ""))
    if not found or not readings:
        raise LookalikeError(
            f"{place} has the price or quantity {redact(text)[:40]!r}, which isn't one number. "
            "Write it like 1299.00, or leave it blank."
        )
    words = f"{found['before']} {found['after']}"
    if _MONTH.search(words):
        raise LookalikeError(
            f"{place} has the price or quantity {redact(text)[:40]!r}, which a spreadsheet seems to "
            "have turned into a date. Export the table again, and open that column as text."
        )
    code = _CODE.search(words.upper())
    return readings, _SYMBOLS.get(code[0], code[0]) if code else None


def _mark(place: str, text: str, marks: set[str], currency: str | None) -> str:
    if len(marks) == 1:
        return next(iter(marks))
    # Every format prescribes a point, and no thousands. Only a currency without a third decimal casts doubt on that.
    if not marks and "," not in text and (currency is None or currency in _THREE_DECIMALS):
        return "."
    raise LookalikeError(
        f"{place} has the price or quantity {redact(text)[:40]!r}, whose mark may stand for decimals "
        "or for thousands. Write it like 1299.00."
    )
