"""Finds known values in text and in JSON, however they are quoted or cut short, and masks them."""

import base64
import html
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from urllib.parse import quote, quote_plus

from ..errors import Invalid
from .types import Json

MASK = "[secret]"
OTHER = "[another secret]"  # beside MASK, where the point is that two values differ
MASKS = re.compile(f"{re.escape(MASK)}|{re.escape(OTHER)}")
_CUT = re.compile(r"…|\.\.\.")

SHORTEST = 3  # a shorter value would be found in every text, so it is hidden only in its own place
PIECE = 8  # so many characters in a row are hidden, as messages often cut a value short
_DISTINCT = 12  # a shorter value can be a part of another argument or of a name by chance
_LONG = 4096  # of a longer value, only pieces that do not overlap are looked for


class Secrets:
    """The values of secret arguments. It is false if there are none."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = frozenset(value for value in values if len(value) >= SHORTEST)

    def __bool__(self) -> bool:
        return bool(self.values)

    def __or__(self, other: "Secrets") -> "Secrets":
        """One that covers the other is kept, with the spellings that it has worked out."""
        if self.values <= other.values:
            return other
        return self if other.values <= self.values else Secrets(self.values | other.values)

    @cached_property
    def _spelt(self) -> set[str]:
        return {text for value in self.values for text in _spellings(value)}

    @cached_property
    def _pieces(self) -> set[str]:
        return {
            text[n : n + PIECE]
            for text in self._spelt
            for n in range(0, len(text) - PIECE + 1, PIECE if len(text) > _LONG else 1)
        }

    @cached_property
    def _short(self) -> list[str]:
        return [text for text in self._spelt if len(text) < PIECE]

    @cached_property
    def _ends(self) -> tuple[set[str], set[str]]:
        sizes = range(SHORTEST, PIECE)
        heads = {text[:size] for text in self._spelt for size in sizes}
        return heads, {text[-size:] for text in self._spelt for size in sizes}

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        pieces = self._pieces
        yield from ((n, n + PIECE) for n in range(len(text)) if text[n : n + PIECE] in pieces)
        for word in filter(text.__contains__, self._short):
            yield from (found.span() for found in _word(word).finditer(text))
        for cut in _CUT.finditer(text):
            (heads, tails), (start, end) = self._ends, cut.span()
            for size in range(SHORTEST, PIECE):
                if size <= start and text[start - size : start] in heads:
                    yield start - size, start
                if text[end : end + size] in tails:
                    yield end, end + size

    def text(self, text: str) -> str:
        if not self.values:
            return text
        masks = {n for found in MASKS.finditer(text) for n in range(*found.span())}
        kept, at = [], -1
        for start, end in sorted(self._spans(text)):
            if not masks.issuperset(range(start, end)):
                kept += [text[max(at, 0) : start], MASK] if start > at else []
                at = max(at, end)
        return "".join(kept) + text[max(at, 0) :]

    def value(self, value: Json) -> Json:
        """A JSON value, such as a result. One that repeats no secret comes back equal."""
        if not self.values or value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            hidden: dict[str, Json] = {}
            for name, item in value.items():
                shown = self.text(name)
                hidden[f"{shown} {len(hidden)}" if shown in hidden else shown] = self.value(item)
            return hidden
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        return MASK if self.values.intersection(leaves(value)) else value

    def _within(self, text: str) -> bool:
        return text in self.values or any(len(v) >= _DISTINCT and v in text for v in self.values)

    def require_outside(self, what: str, name: str | None) -> None:
        """Keys, resources and the ids of workflows are shown, so a secret cannot make one."""
        parts = (name, *name.split(":")) if name and self.values else ()
        if any(len(part) >= PIECE and self._within(part) for part in parts):
            raise shown_as(what, "The value of a secret argument")

    def carriers(self, args: Json) -> tuple[str, ...]:
        """The marks for those places in other arguments to which one of them was handed on."""
        if not self.values or not isinstance(args, dict):
            return ()
        return tuple(dict.fromkeys(path(*steps) for steps in self._places(args)))

    def _places(self, value: Json) -> Iterator[tuple[str, ...]]:
        if isinstance(value, dict | list):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from ((str(name), *steps) for steps in self._places(item))
        elif any(map(self._within, leaves(value))):
            yield ()


NONE = Secrets()


def shown_as(what: str, secret: str) -> Invalid:
    return Invalid(f"{secret} cannot make {what}, which is shown and logged. Use another argument.")


def path(*steps: str) -> str:
    return "/".join(step.replace("~", "~0").replace("/", "~1") for step in steps)


def leaves(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif isinstance(value, float) and value.is_integer():
        yield str(int(value))
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _word(text: str) -> re.Pattern[str]:
    """A short value counts unless it is part of a longer number or word."""

    def kind(edge: str) -> str:
        return r"\d" if edge.isdigit() else r"[^\W\d_]" if edge.isalpha() else "(?!)"

    escaped = r"(?<=\\[nrt])"
    return re.compile(f"(?:(?<!{kind(text[0])})|{escaped}){re.escape(text)}(?!{kind(text[-1])})")


def _spellings(value: str) -> set[str]:
    """As Python, JSON, a URL or a page would write it."""
    raw = value.encode(errors="backslashreplace")
    texts = {value, repr(raw)[2:-1], base64.b64encode(raw).decode().rstrip("=")}
    for lead in range(3) if PIECE <= len(raw) <= _LONG else ():
        # Inside a longer text, as in an `Authorization: Basic` header.
        texts.add(base64.b64encode(raw[lead : len(raw) - (len(raw) - lead) % 3]).decode())
    with suppress(ValueError):  # bytes are stored so
        raw_bytes = base64.b64decode(value, b"-_", validate=True)
        if len(raw_bytes) >= SHORTEST:
            texts.add(repr(raw_bytes)[2:-1])
            texts.add(raw_bytes.decode())
    # A URL, a page or an error may quote a body that quotes it.
    texts |= _in_quotes(texts)
    inner = texts if len(value) <= _LONG else {value}
    return texts | _in_quotes(texts) | {spelt for text in inner for spelt in _escaped(text)}


def _escaped(text: str) -> tuple[str, ...]:
    raw = text.encode(errors="backslashreplace")
    return quote(raw), quote(raw, ""), quote_plus(raw), html.escape(text)


def _in_quotes(texts: set[str]) -> set[str]:
    return {quoted[1:-1] for text in texts for quoted in _quoted(text)}


def _quoted(text: str) -> tuple[str, ...]:
    in_single_quotes = repr(text + '"')[:-2] + "'"
    as_json = (json.dumps(text), json.dumps(text, ensure_ascii=False))
    return repr(text), ascii(text), in_single_quotes, *as_json
