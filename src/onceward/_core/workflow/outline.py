"""What one run of a workflow consists of: its parts, and what each has asked for or staged."""

from collections import Counter
from typing import NamedTuple

from ..isolation.read_set import Dependency
from ..records.identity import Request
from ..records.types import Json
from .parts import DROPPED
from .state import Workflow

UNKNOWN = "unknown"


class NumberedPart(NamedTuple):
    number: str  # such as 1, 1.1 and 2
    kind: str  # nested workflow, speculation or branch
    workflow_id: str | None  # of a nested workflow that has a key
    state: str
    cause: str | None
    result: Json


class Unasked(NamedTuple):
    """An effect that is staged, and was not asked for in any record that verifies."""

    request: Request
    part: str | None
    state: str  # staged or unknown


class Outline:
    """Of all of an outermost workflow's run, or of its part `top`.

    The run is not `whole` if a bad record may hide how it went on.
    """

    def __init__(self, workflow: Workflow, top: str = "", whole: bool = True) -> None:
        self._workflow, self._top, self._whole = workflow, top, whole
        self._numbers = {top: ""}
        counts: Counter[str] = Counter()
        for name, part in workflow.parts.all.items():
            if part.parent in self._numbers:
                counts[part.parent] += 1
                number = f"{self._numbers[part.parent]}.{counts[part.parent]}"
                self._numbers[name] = number.removeprefix(".")
        self._askers: dict[str, dict[str, None]] = {}
        for ask in workflow.asks.values():
            if ask.part in self._numbers:
                self._askers.setdefault(ask.effect_id, {})[self._numbers[ask.part]] = None

    @property
    def effect_ids(self) -> list[str]:
        return list(self._askers) if self._top else self._workflow.effect_ids

    @property
    def called(self) -> set[str]:
        """The effects that were sent at once, and not staged for the commit."""
        workflow = self._workflow
        return {ask.effect_id for slot, ask in workflow.asks.items() if slot not in workflow.staged}

    def parts_with(self, effect_id: str) -> list[str]:
        return list(filter(None, self._askers.get(effect_id, ())))

    def parts(self) -> list[NumberedPart]:
        return [self._part(name, number) for name, number in self._numbers.items() if number]

    def staged(self) -> list[Unasked]:
        state = "staged" if self._whole else UNKNOWN
        return [
            Unasked(request, self._numbers[part] or None, state)
            for slot, (_, request, part) in self._workflow.staged.items()
            if slot not in self._workflow.asks and part in self._numbers
        ]

    def dependencies(self) -> list[Dependency]:
        own = (d for d in self._workflow.depends if d.part in self._numbers)
        return list({(d.on, d.how, d.effects): d for d in own}.values())

    def _part(self, name: str, number: str) -> NumberedPart:
        parts = self._workflow.parts.all
        part = parts[name]
        kind, state = "nested workflow", part.state
        if f"{name}/0" in parts:
            kind = "speculation"
        elif part.parent and name.startswith(f"{part.parent}/"):
            kind, state = "branch", "won" if state == "returned" else state
        if not self._whole and state != "discarded":
            state = UNKNOWN
        cause = part.cause["message"] if part.state in DROPPED else None
        return NumberedPart(number, kind, part.id, state, cause, part.result)
