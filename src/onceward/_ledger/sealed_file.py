"""What checkpoints and archives share: JSON lines between a heading and an envelope over them.

What is sealed is the lines' values, so a file still counts after its line ends were converted.
"""

import codecs
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

from .._core.errors import Invalid, Unavailable
from .._core.records.envelope import VAULT_AWAY, VAULT_REFUSES, Envelope
from .._core.records.identity import shorten
from .._core.records.types import Json, Record, Tail

FORMAT = 1
LONGEST_HEADING = 16 << 10

_TYPES = [str, str, int, str, int, int, str, str, int, str, str]


class Kind(NamedTuple):
    name: str  # also the stream of its own envelope. No ledger has one of that name.
    longest_line: int

    def heading(self, ledger_id: str) -> dict[str, Json]:
        return {f"onceward_{self.name}": FORMAT, "ledger": ledger_id}


class Source:
    """A file that is being read. `values` are its lines after the heading, with their numbers."""

    def __init__(self, kind: Kind, path: Path, file: IO[bytes]) -> None:
        self._kind = kind
        self._path = path
        self._one = f"{'an' if kind.name[0] in 'aeiou' else 'a'} {kind.name}"
        self.values = self._values(file)
        _, heading = next(self.values, (0, None))
        mark, _ = expected = kind.heading("").keys()
        if not isinstance(heading, dict) or mark not in heading:
            self.refuse(f"is no {kind.name}" if heading is not None else "is empty")
        if heading[mark] != FORMAT:
            self.refuse(f"is {self._one} of a format that this Onceward does not know")
        if heading.keys() != expected or not isinstance(heading["ledger"], str):
            self.refuse("has been changed: its heading is malformed")
        self.ledger_id: str = heading["ledger"]

    def _values(self, file: IO[bytes]) -> Iterator[tuple[int, Json]]:
        begun = False
        lines = iter(
            lambda: file.readline(self._kind.longest_line if begun else LONGEST_HEADING), b""
        )
        for number, text in enumerate(lines, 1):
            if not (text := text.removeprefix(codecs.BOM_UTF8)).strip():
                continue
            try:
                value = json.loads(text.decode())
            except (ValueError, RecursionError):
                what = "has been cut short or changed" if begun else f"is no {self._kind.name}"
                self.refuse(f"{what}: line {number} is not JSON in UTF-8")
            begun = True
            yield number, value

    def cut_short(self) -> NoReturn:
        self.refuse("has been cut short: it ends before its seal")

    def require_end(self) -> None:
        if extra := next(self.values, None):
            self.refuse(f"has been changed: line {extra[0]} comes after its seal")

    def require_ledger(self, ledger_id: str) -> None:
        if self.ledger_id != ledger_id:
            theirs = shorten(self.ledger_id, 40)
            self.refuse(f"is {self._one} of another ledger ({theirs}; this is {ledger_id})")

    def require_sound(self, verified: Tail) -> None:
        if (fault := verified.fault) and fault.startswith((VAULT_AWAY, VAULT_REFUSES)):
            raise Unavailable(f"{self._path} cannot be checked, as {fault}.")
        if fault:
            self.refuse(f"has been changed, or sealed with another key ({shorten(fault, 900)})")

    def require_sealed(self, verified: Tail, lines: Record) -> None:
        """`verified` is what the ledger's keys make of its envelope, and `lines` is their sum."""
        self.require_sound(verified)
        if verified.facts[0].record != lines:
            self.refuse("has been changed: its lines are not those that were sealed")

    def refuse(self, why: str) -> NoReturn:
        raise Invalid(f"{self._path} {why}.")


def line(value: Json) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def envelope_line(envelope: Envelope) -> bytes:
    return line(envelope._asdict() | {"payload": envelope.payload.decode(errors="replace")})


def envelope_in(value: Json) -> Envelope | None:
    if not isinstance(value, dict) or value.keys() != set(Envelope._fields):
        return None
    fields = [value[name] for name in Envelope._fields]
    texts = (field for field in fields if isinstance(field, str))
    if [*map(type, fields)] != _TYPES or any(shorten(text, len(text)) != text for text in texts):
        return None
    return Envelope(**value | {"payload": value["payload"].encode()})


@contextlib.contextmanager
def failing(verb: str, kind: Kind, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Invalid(f"Cannot {verb} the {kind.name} {path}: {error.strerror}.") from error
