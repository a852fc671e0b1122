"""All that a workflow has done and would do: what a check or an approver decides on."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..effect.contract import is_apply
from ..effect.state import Effect
from ..records.identity import plain
from ..records.types import Json
from .state import Workflow

SHORTEST = 6  # characters of a whole text or number that count as carried on
LONGEST_WHOLE = 1000  # beyond which a text counts only by its words
MOST_WHOLE = 200  # texts of one result that are also sought inside words

# What could be a token, an id or an address, and not a word of a language.
_WORD = re.compile(r"[\w@+~-]+(?:\.[\w@+~-]+)*")
_TELLING = re.compile(r"(?=.{8})(?=.*[\d@])|.{20}")


@dataclass(frozen=True, slots=True)
class Change:
    """What a workspace has done to one path of its folder."""

    path: str
    kind: str
    """One of added, changed, deleted and renamed."""
    patch: str = field(repr=False)

    def __str__(self) -> str:
        return f"=== {self.kind} {self.path}\n{self.patch}"


def diff_of(changes: Iterable[Change]) -> str:
    return "".join(map(str, changes))


class Result(NamedTuple):
    """That of an effect, a read or a step."""

    name: str
    value: Json
    effect: Effect | None = None


def results(workflow: Workflow, effects: Iterable[Effect]) -> list[Result]:
    """Those of its discarded parts count too, since a value can have been passed out of one."""
    steps = (Result(workflow.step_names.get(s, "a step"), v) for s, v in workflow.steps.items())
    own = (e for e in effects if e.outcome == "confirmed" and not is_apply(e.contract.tool))
    return [*steps, *(Result(effect.contract.tool, effect.result, effect) for effect in own)]


class Tracer:
    """Finds the earlier results that arguments contain: whole, or by a telling word.

    It compares text, so it misses what was encoded, cut up or put in other words.
    """

    def __init__(self, earlier: Iterable[Result]) -> None:
        self._earlier = []
        for result in earlier:
            texts = set(_texts(plain(result.value)))
            whole = sorted(text for text in texts if SHORTEST <= len(text) <= LONGEST_WHOLE)
            words = {w for text in texts for w in _WORD.findall(text) if _TELLING.match(w)}
            self._earlier.append((result, whole[:MOST_WHOLE], {*whole, *words}))

    def sources(self, args: Mapping[str, Json]) -> list[Result]:
        texts = set(_texts(plain(args)))
        joined = "\0".join(texts)
        words = {*texts, *_WORD.findall(joined)}
        return [
            result
            for result, whole, telling in self._earlier
            if not telling.isdisjoint(words) or any(text in joined for text in whole)
        ]


def _texts(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)
    elif not (value is None or isinstance(value, bool)):
        yield str(value).strip()
