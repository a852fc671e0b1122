"""What may be shown of arguments that are marked secret, and of whatever repeats them.

A mark is a path into the arguments, such as `password` or `login/keys/*`. Marks are stored with
the effect or the workflow, so a process that has none of the code hides the same.
"""

import base64
import html
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from urllib.parse import quote, quote_plus

from .effect import Effect
from .identity import Request, canonical, difference
from .records import Json
from .workflow import Workflow

MASK = "[secret]"
OTHER = "[another secret]"  # beside MASK, where the point is that two values differ
EVERY = "*"  # in a path: each item of a list, or each value of a mapping

SHORTEST = 3  # a shorter value would be found in every text, so it is hidden only in its own place
PIECE = 8  # so many characters in a row are hidden, as messages often cut a value short
_LONG = 4096  # of a longer value, only pieces that do not overlap are looked for


Marked = Effect | Request | Workflow


class Secrets:
    """Finds some values in text, however they are quoted. It is false if there are none."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = frozenset(value for value in values if len(value) >= SHORTEST)

    def __bool__(self) -> bool:
        return bool(self.values)

    def __or__(self, other: "Secrets") -> "Secrets":
        return self if other.values <= self.values else Secrets(self.values | other.values)

    @cached_property
    def _sought(self) -> tuple[frozenset[str], list[re.Pattern[str]]]:
        pieces, words = set(), set()
        for value in self.values:
            for text in _spellings(value):
                if len(text) < PIECE:
                    words.add(text)
                stride = PIECE if len(text) > _LONG else 1
                pieces.update(text[n : n + PIECE] for n in range(0, len(text) - PIECE + 1, stride))
        return frozenset(pieces), [_word(word) for word in words]

    def text(self, text: str) -> str:
        if not self.values:
            return text
        pieces, words = self._sought
        spans = [(n, n + PIECE) for n in range(len(text)) if text[n : n + PIECE] in pieces]
        spans += (found.span() for word in words for found in word.finditer(text))
        masks = [found.span() for found in re.finditer(_MASKS, text)] if spans else []
        kept, at = [], -1
        for start, end in sorted(spans):
            if not any(left <= start and end <= right for left, right in masks):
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
        return MASK if self.values.intersection(_leaves(value)) else value

    def within(self, value: Json) -> bool:
        """Whether it holds one of them whole."""
        return any(
            secret in leaf and (len(secret) >= PIECE or _word(secret).search(leaf))
            for leaf in _leaves(value)
            for secret in self.values
        )

    def carriers(self, args: Json) -> tuple[str, ...]:
        """The marks for those places in other arguments to which one of them was handed on."""
        if not self.values or not isinstance(args, dict):
            return ()
        return tuple(dict.fromkeys(path(*steps) for steps in self._places(args)))

    def _places(self, value: Json) -> Iterator[tuple[str, ...]]:
        if isinstance(value, dict):
            for name, item in value.items():
                yield from ((name, *steps) for steps in self._places(item))
        elif isinstance(value, list):
            yield from ((EVERY, *steps) for item in value for steps in self._places(item))
        elif self.within(value):
            yield ()


NONE = Secrets()
_MASKS = f"{re.escape(MASK)}|{re.escape(OTHER)}"


def path(*steps: str) -> str:
    return "/".join(step.replace("~", "~0").replace("/", "~1") for step in steps)


def argument(mark: str) -> str:
    """The name of the argument that a mark lies in."""
    return _steps(mark)[0]


def marks_of(marked: Marked) -> tuple[str, ...]:
    return getattr(marked, "secret", ()) if isinstance(marked, Workflow) else marked.contract.secret


def in_args(args: Json, marks: Iterable[str]) -> Secrets:
    found: list[str] = []
    for mark in marks:
        _replaced(args, _steps(mark), lambda value: found.extend(_leaves(value)))
    return Secrets(found) if found else NONE


def of(*marked: Marked) -> Secrets:
    """The secrets of effects, requests and workflows, with those that an approver replaced."""
    found = NONE
    for item in marked:
        if marks := marks_of(item):
            found |= in_args(item.args, marks)
            if isinstance(item, Effect) and item.approval:
                found |= in_args(item.approval.replaced, marks)
    return found


def masked(args: Json, marks: Iterable[str], others: Secrets = NONE) -> Json:
    """Arguments as they may be shown. One that is None has nothing to hide."""
    marks = tuple(marks)
    found = in_args(args, marks) | others
    for mark in marks:
        args = _replaced(args, _steps(mark), lambda value: None if value is None else MASK)
    if found and isinstance(args, dict):
        args = {name: found.value(value) for name, value in args.items()}
    return args


def args_of(marked: Marked, others: Secrets = NONE) -> Json:
    return masked(marked.args, marks_of(marked), of(marked) | others)


def shown(effect: Effect, others: Secrets = NONE) -> Effect:
    """The effect as people may see it: for reading only. `others` are hidden beside its own."""
    if not (effect.contract.secret or others):
        return effect
    found, twin = of(effect) | others, effect.copy()
    text, value = found.text, found.value
    twin.args, twin.result = args_of(effect, found), value(effect.result)
    twin.error, twin.refusal = value(effect.error), text(effect.refusal)
    twin.dispute = effect.dispute and text(effect.dispute)
    twin.unstorable = effect.unstorable and text(effect.unstorable)
    twin.reactions = tuple(map(text, effect.reactions))
    twin.attempts = tuple(a._replace(note=text(a.note)) for a in effect.attempts)
    twin.reports = tuple(
        r._replace(note=text(r.note), result=value(r.result)) for r in effect.reports
    )
    twin.look = effect.look and effect.look._replace(note=text(effect.look.note))
    twin.undo = effect.undo and shown(effect.undo, found)
    if effect.approval and effect.approval.replaced is not None:
        first, _ = compared(effect.approval.replaced, effect.args, effect.contract.secret, found)
        twin.approval = effect.approval._replace(replaced=first)
    if twin.undo:
        twin.undo.args = twin.args
    return twin


def compared(
    first: dict[str, Json], now: dict[str, Json], marks: Iterable[str], others: Secrets = NONE
) -> tuple[dict[str, Json], dict[str, Json]]:
    """Two sets of arguments as they may be shown. Those that differ still do."""
    marks = tuple(marks)
    found = in_args(first, marks) | in_args(now, marks) | others
    old, new = masked(first, marks, found), masked(now, marks, found)
    for name in first.keys() & now.keys():
        if old[name] == new[name] and canonical(first[name]) != canonical(now[name]):
            old = old | {name: OTHER}
    return old, new


def changes(first: Marked, now: dict[str, Json], defaulted: Collection[str], *more: str) -> str:
    """How arguments differ from the first ones, in words. `more` are the marks of the new ones."""
    marks = (*marks_of(first), *more)
    if (words := difference(first.args, now, defaulted)) and marks:
        return difference(*compared(first.args, now, marks, of(first)), defaulted)
    return words


def _steps(mark: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in mark.split("/")]


def _replaced(value: Json, steps: list[str], by: Callable[[Json], Json]) -> Json:
    if not steps:
        return by(value)
    step, *rest = steps
    if isinstance(value, dict):
        return {n: _replaced(v, rest, by) if step in (n, EVERY) else v for n, v in value.items()}
    if isinstance(value, list) and step == EVERY:
        return [_replaced(item, rest, by) for item in value]
    return value


def _leaves(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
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
    with suppress(ValueError):  # bytes are stored so
        raw_bytes = base64.b64decode(value, b"-_", validate=True)
        if len(raw_bytes) >= SHORTEST:
            texts.add(repr(raw_bytes)[2:-1])
            texts.add(raw_bytes.decode())
    for _ in range(2):  # an error may quote a body that quotes it
        texts |= {quoted[1:-1] for text in texts for quoted in _quoted(text)}
    return texts | {quote(raw), quote(raw, ""), quote_plus(raw), html.escape(value)}


def _quoted(text: str) -> tuple[str, ...]:
    in_single_quotes = repr(text + '"')[:-2] + "'"
    as_json = (json.dumps(text), json.dumps(text, ensure_ascii=False))
    return repr(text), ascii(text), in_single_quotes, *as_json
