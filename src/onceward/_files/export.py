"""Turns a provider's export into rows to compare, by what an operator says of its columns."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from .._core.errors import Invalid
from .._core.reconcile.matching import Row, joined
from .._core.records.identity import shorten
from .._core.records.types import Json
from . import table

WHOLE_ROW = "*"

_STATUS = re.compile(
    r"(?i:.*(status|outcome)|(.*[ _.\-])?state)(?i:[ _.\-]?(code|name|text|value))?|.*[a-z]State"
)
_SUCCESS = re.compile(
    r"succe(ss|ssful|eded)|paid|ok|done|complete|completed|sent|delivered|captured|settled"
    r"|confirmed|created|approved|accepted|active|open|posted|booked|2\d\d",
    re.I,
)
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d+")
_NO_RECORD = re.compile(r"|(grand |sub)?totals?:?|sum", re.I)


class Columns(NamedTuple):
    key: Sequence[str]
    result: Sequence[str] = ()  # a column, `*`, or several of FIELD=COLUMN
    where: Sequence[str] = ()  # each COLUMN=VALUE; only such rows were carried out
    ignore: Sequence[str] = ()  # the same; such rows count as absent


Spelling = Callable[[str, str], str]  # how an error says to give an option this value


def as_flag(option: str, value: str) -> str:
    return f"--{option} {value}" if value.isalpha() else f"--{option} '{value}'"


class Export:
    def __init__(self, data: bytes, name: str, columns: Columns, spell: Spelling = as_flag) -> None:
        if not (columns.key and all(column.strip() for column in columns.key)):
            raise Invalid("Name the export's column that holds each effect's key or id.")
        self.name, self.columns, self.spell = shorten(name), columns, spell
        self._table = table.read(data, self.name, columns.key[0])
        self.is_text, self.has_more = self._table.is_text, self._table.has_more
        self.rows: list[Row] = []
        self.ignored = 0
        if self._table.columns:  # an empty JSON list names none
            self._read(columns)

    def _read(self, columns: Columns) -> None:
        self._keys = [self._table.column(name) for name in columns.key]
        where, ignore = self._conditions(columns.where), self._conditions(columns.ignore)
        fields = self._fields(columns.result)
        kept = [
            (place, cells)
            for place, cells in self._table.rows
            if not any(_folded(cells.get(name)) in values for name, values in ignore.items())
        ]
        self.ignored = len(self._table.rows) - len(kept)
        if not where:
            records = (cells for _, cells in kept if not _NO_RECORD.fullmatch(self._value(cells)))
            self._require_no_failures(list(records))
        for place, cells in kept:
            value = self._value(cells)
            if rounded := next(filter(_ROUNDED.fullmatch, value.split(":")), None):
                raise Invalid(
                    f"{self.name} has {rounded} on {place}, so a spreadsheet has rounded its long "
                    "numbers. Use the file as the provider gave it."
                )
            done = all(_folded(cells.get(name)) in values for name, values in where.items())
            self.rows.append(Row(place, value, _result(cells, fields), None, done))

    def _value(self, cells: dict[str, Json]) -> str:
        return joined([cells.get(name) for name in self._keys])

    def _conditions(self, written: Sequence[str]) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for condition in written:
            name, equals, value = condition.partition("=")
            if not equals:
                raise Invalid(f"{condition!r} must have the form COLUMN=VALUE, as Status=Paid has.")
            found.setdefault(self._table.column(name.strip()), set()).add(_folded(value))
        return found

    def _fields(self, written: Sequence[str]) -> dict[str, str]:
        """The column of each field of the result. The field "" is the result itself."""
        if list(written) == [WHOLE_ROW]:
            return {name: name for name in self._table.columns if self.is_text or "." not in name}
        pairs = (item.rpartition("=") for item in written)
        fields = {field.strip(): self._table.column(name.strip()) for field, _, name in pairs}
        if len(written) > 1 and (len(fields) < len(written) or "" in fields):
            raise Invalid("For a result from several columns, give each as FIELD=COLUMN.")
        return fields

    def _require_no_failures(self, rows: list[dict[str, Json]]) -> None:
        """Providers also list what they declined, and such a row must confirm nothing."""
        for name in filter(_STATUS.fullmatch, self._table.columns):
            values = sorted({_folded(c.get(name)) for c in rows if type(c.get(name)) is not dict})
            if not all(map(_SUCCESS.fullmatch, values)):
                listed = shorten(", ".join(repr(value) for value in values))
                where, ignore = (self.spell(o, f"{name}=VALUE") for o in ("where", "ignore"))
                raise Invalid(
                    f"The column {name!r} of {self.name} has {listed}, so some rows may not have "
                    f"been carried out. Say which were with {where}, and which failed for good "
                    f"with {ignore}."
                )

    def require_best_column(self, names: Collection[str]) -> None:
        """Refuses a key column that names far fewer effects than another one does."""
        if not self.rows or len(self._keys) > 1:
            return
        counts = {
            column: len({joined([cells.get(column)]) for _, cells in self._table.rows} & {*names})
            for column in self._table.columns
        }
        best, ours = max(counts, key=counts.__getitem__), counts[self._keys[0]]
        if counts[best] > 2 * ours and not any(row.sent for row in self.rows):
            raise Invalid(
                f"The column {self._keys[0]!r} of {self.name} names {ours:,} effects, and "
                f"{best!r} names {counts[best]:,}. Use that one, or remove it from the file."
            )


def _folded(value: Json) -> str:
    return joined([value]).strip().casefold()


def _result(cells: dict[str, Json], fields: dict[str, str]) -> tuple[Json, ...]:
    given = {f: cells[name] for f, name in fields.items() if cells.get(name) not in (None, "")}
    return (given.get("", given),) if given else ()
