"""Reads a table from CSV, xlsx or JSON, as providers export it and spreadsheets save it."""

import contextlib
import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, time
from itertools import islice, takewhile, tee
from typing import Any, NamedTuple

from .._core.errors import Invalid
from .._core.records.identity import normal_text, shorten
from .._core.records.types import Json
from . import count_values, require_size, too_deep

LARGEST = 100 << 20
MOST_ROWS = 1_000_000
HEADER_WITHIN = 50  # rows, since a title may stand above it

_DELIMITERS = ",;\t|"
_AS_TEXT = re.compile(r'="(.*)"', re.S)  # how exports keep a spreadsheet from dropping zeros
_JSON = re.compile(r'\s*(\[\s*[{\]]|\{\s*")')
_INVISIBLE = " \t\r\n\u00a0\u200b\ufeff"


class Table(NamedTuple):
    columns: list[str]
    rows: list[tuple[str, dict[str, Json]]]  # each with its place, such as "line 7"
    is_text: bool = True  # or else its values have JSON's types
    has_more: bool = False  # it says itself that it is only a page

    def column(self, name: str) -> str:
        """As the file spells it."""
        found = [column for column in self.columns if _plain(column) == _plain(name)]
        if not found:
            raise _no_column(name, self.columns)
        if len(found) > 1 and found.count(name) != 1:
            raise Invalid(
                f"The export has {len(found)} columns named {name!r}. Rename all but one."
            )
        return found[0] if len(found) == 1 else name


def read(data: bytes, where: str, column: str) -> Table:
    """The header is the first row that has this column."""
    if (text := _text(data, where)) is None:
        return _of_workbook(data, where, column)
    return _of_json(text, where, column) if _JSON.match(text) else _of_csv(text, where, column)


def columns(data: bytes, where: str) -> list[str]:
    """Those to offer a person. Until they name one, which row is the header is only a guess."""
    if (text := _text(data, where)) is None:
        with _workbook(data, where) as book:
            found = [n for sheet in book.worksheets for n in _guess(_of_sheet(sheet))[1]]
    elif _JSON.match(text):
        found = _of_json(text, where).columns
    else:
        found = max(_guess(_lines(text, delimiter, where)) for delimiter in _DELIMITERS)[1]
    return list(dict.fromkeys(filter(None, found)))


def _guess(lines: Iterator["Line"]) -> tuple[tuple[int, int], list[str]]:
    """A score, and the first of the rows that reach furthest. Rows as wide after it score."""
    rows = [cells for _, cells in islice(lines, HEADER_WITHIN)] or [[]]
    reaches = [max((n for n, cell in enumerate(cells, 1) if cell), default=0) for cells in rows]
    rows = rows[reaches.index(max(reaches)) :]
    run = list(takewhile(lambda cells: len(cells) == len(rows[0]) > 1, rows))
    return (len(run), len(rows[0])), rows[0]


def _text(data: bytes, where: str) -> str | None:
    """None for a workbook."""
    require_size(data, where, LARGEST)
    if data.startswith(b"PK\3\4"):
        return None
    if data.startswith((b"\xd0\xcf\x11\xe0", b"%PDF", b"\x1f\x8b")):
        raise Invalid(f"{where} is no CSV, JSON or plain xlsx file. Save it as one of those.")
    from charset_normalizer import from_bytes

    if not (text := str(from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"]).best() or "")):
        raise Invalid(f"{where} is empty, or is no text in UTF-8, UTF-16 or Windows-1252.")
    return text.lstrip("\ufeff")


def _plain(name: str) -> str:
    return " ".join(normal_text(name).casefold().split())


def _no_column(name: str, columns: Iterable[str]) -> Invalid:
    named = shorten(", ".join(filter(None, columns)), 600) or "none"
    return Invalid(f"The export has no column {name!r}. It has: {named}.")


def _widest(rows: list[list[str]]) -> list[str]:
    return max(rows, key=lambda cells: sum(map(bool, cells)), default=[])


def _cell(text: str) -> str:
    text = text.strip(_INVISIBLE)
    return found[1] if (found := _AS_TEXT.fullmatch(text)) else text


Line = tuple[str, list[str]]


def _header(lines: Iterator[Line], column: str, seen: list[list[str]]) -> list[str] | None:
    for _, (_, cells) in zip(range(HEADER_WITHIN), lines, strict=False):
        if _plain(column) in map(_plain, cells):
            return cells
        seen.append(cells)
    return None


def _body(header: list[str], lines: Iterable[Line], where: str) -> Table:
    rows: list[tuple[str, dict[str, Json]]] = []
    for place, cells in lines:
        if any(cells[len(header) :]):
            raise Invalid(
                f"{where} has more cells on {place} than in its header, so they may have slipped. "
                "Put values that hold the delimiter in quotes."
            )
        if any(cells) and cells != header:  # exports that were joined repeat it
            rows.append((place, dict(zip(header, cells, strict=False))))
            _require_room(rows, where)
    return Table(header, rows)


def _require_room(rows: Sequence[object], where: str) -> None:
    if len(rows) > MOST_ROWS:
        raise Invalid(f"{where} has more than the limit of {MOST_ROWS:,} rows. Split it by time.")


def _lines(text: str, delimiter: str, where: str, strict: bool = False) -> Iterator[Line]:
    """With `strict`, a row must close its quotes, or the rows that it swallows would be missed."""
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
    file, copy = tee(io.StringIO(text, newline=""))
    reader, first = csv.reader(file, **dialect), 1
    try:
        for cells in reader:
            raw = list(islice(copy, reader.line_num + 1 - first))
            if strict and (len(raw) > 1 or raw[0].count('"') % 2):
                try:
                    next(csv.reader(raw, strict=True, **dialect))
                except csv.Error:
                    raise Invalid(
                        f"{where} has a quote that is never closed, on line {first}. "
                        "Export it again."
                    ) from None
            yield f"line {first}", [_cell(cell) for cell in cells]
            first = reader.line_num + 1
    except csv.Error as error:
        raise Invalid(f"{where} cannot be read from line {first} on: {error}.") from None


def _of_csv(text: str, where: str, column: str) -> Table:
    seen: list[list[str]] = []
    found = ((d, _header(_lines(text, d, where), column, seen)) for d in _DELIMITERS)
    headers = {delimiter: header for delimiter, header in found if header}
    if not headers:
        raise _no_column(column, _widest(seen))
    delimiter = max(headers, key=lambda d: len(headers[d]))
    rest = _lines(text, delimiter, where, strict=True)
    table = _body(_header(rest, column, []) or [], rest, where)
    for place, cells in table.rows[-1:]:
        if len(cells) < len(set(table.columns)) and not text.endswith(("\n", "\r")):
            raise Invalid(f"{where} ends in the middle, on {place}. Export it again.")
    return table


@contextlib.contextmanager
def _workbook(data: bytes, where: str) -> Iterator[Any]:
    import openpyxl

    try:
        if (
            sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist())
            > 4 * LARGEST
        ):
            raise Invalid(f"{where} unpacks to more than the limit of {4 * LARGEST:,} bytes.")
        with warnings.catch_warnings(action="ignore"):  # of styles, which do not matter here
            yield openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    except Invalid:
        raise
    except Exception as error:  # a damaged workbook can fail in any of several parsers
        raise Invalid(f"{where} cannot be read as xlsx: {shorten(str(error))}.") from None


def _of_workbook(data: bytes, where: str, column: str) -> Table:
    seen: list[list[str]] = []
    tables = {}
    with _workbook(data, where) as book:
        for sheet in book.worksheets:
            lines = _of_sheet(sheet)
            if header := _header(lines, column, seen):
                tables[sheet.title] = _body(header, lines, where)
    if len(tables) > 1:
        raise Invalid(
            f"{where} has the column {column!r} on the sheets {', '.join(tables)}. Save the one "
            "that is meant as a file of its own."
        )
    if not tables:
        raise _no_column(column, _widest(seen))
    return next(iter(tables.values()))


def _of_sheet(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # some writers state a smaller sheet than they write
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield f"row {number}", [_as_shown(cell.value, cell.number_format) for cell in cells]


def _as_shown(value: object, number_format: str | None) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is int and number_format and not number_format.strip("0"):
        return str(value).zfill(len(number_format))
    if isinstance(value, date | time):
        return value.isoformat().removesuffix("T00:00:00")
    return "" if value is None else _cell(str(value))


def _of_json(text: str, where: str, column: str = "") -> Table:
    """A list of objects, an object around one such list, or several of either in a row."""
    items: list[Json] = []
    has_more = False
    documents = list(_documents(text, where))
    for document in documents:
        count_values(document, where)
        is_alone = len(documents) == 1
        if isinstance(document, dict) and (inner := _records_in(document, is_alone, column)):
            has_more, document = document.get("has_more") is True, inner[0]
        items += document if isinstance(document, list) else [document]
        _require_room(items, where)
    rows = [(f"item {number}", item) for number, item in enumerate(items, 1)]
    if odd := next((place for place, item in rows if not isinstance(item, dict)), None):
        raise Invalid(f"{where} must hold objects, and its {odd} is none.")
    flat = [(place, dict(_flattened(item, ""))) for place, item in rows]
    return Table(list(dict.fromkeys(name for _, c in flat for name in c)), flat, False, has_more)


def _records_in(document: dict[str, Json], is_alone: bool, column: str) -> list[list[Json]]:
    """Its one list of objects, if it is a page around that."""
    lists = [v for v in document.values() if type(v) is list and all(type(i) is dict for i in v)]
    lists = [items for items in lists if items] or lists[:1]
    # A file of JSON lines may have only one, and a list in that is no list of records.
    fields = (_plain(name) for name, _ in _flattened(document, ""))
    is_record = not is_alone or "id" in document or _plain(column) in fields
    is_page = "has_more" in document or not is_record
    return lists if is_page and len(lists) == 1 else []


def _documents(text: str, where: str) -> Iterator[Json]:
    decoder, at, blank = json.JSONDecoder(), 0, re.compile(r"\s*")
    while (found := blank.match(text, at)) and found.end() < len(text):
        try:
            document, at = decoder.raw_decode(text, found.end())
        except RecursionError:
            raise too_deep(where) from None
        except ValueError as error:
            raise Invalid(f"{where} is no valid JSON: {error}.") from None
        yield document


def _flattened(item: dict[str, Json], prefix: str) -> Iterator[tuple[str, Json]]:
    for name, value in item.items():
        yield prefix + name, value
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
