"""What a workflow waits for and has been sent, in the form in which people see it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from ..effect import steps
from ..effect.state import Effect
from ..records.identity import plain
from ..records.masking import Secrets
from ..safety.holds import moment
from . import runs
from . import waits as recorded
from .outline import Outline
from .state import Workflow


@dataclass(frozen=True, slots=True)
class Wait:
    """Something that work waits for, and that needs no operator."""

    kind: str
    """One of sleep, signal, reply, start (a delayed one) and turn (of an effect that is queued)."""
    name: str | None
    """Of the signal, or of the tool whose turn it is to be; or the id of the ask."""
    since: datetime
    until: datetime | None = None
    """When it ends at the latest, if that is known."""
    effect_id: str | None = None

    def __str__(self) -> str:
        if self.kind == "turn":
            return f"a turn at {self.name}"
        if self.kind in ("signal", "reply"):
            what = f"the {'signal' if self.kind == 'signal' else 'reply to'} {self.name}"
            return f"{what}, until {clock(self.until)}" if self.until else what
        what = "its start" if self.kind == "start" else "the end of a sleep"
        return f"{what}, at {clock(self.until)}" if self.until else what


@dataclass(frozen=True, slots=True)
class Signal:
    """A signal that was sent to a workflow."""

    name: str
    key: str
    payload: Any = field(repr=False, hash=False)
    """As JSON values."""
    sent: datetime
    by: str
    """The app, or the operator."""
    to: str | None = None
    """The nested workflow that it was sent to, if any."""


class Awaited:
    """Of one run. A nested one has its waits and signals in the `outer` one, under its `part`."""

    def __init__(self, workflow: Workflow, outer: Workflow, part: str = "") -> None:
        self._workflow, self._outer, self._part = workflow, outer, part

    @classmethod
    def of_last_run(cls, workflow: Workflow, parent: Workflow | None) -> "Awaited":
        place = parent and runs.placed([workflow], [parent])[0]
        return cls(workflow, *(place or (workflow, "")))

    @property
    def effect_ids(self) -> list[str]:
        """Those whose turn it may be waiting for."""
        return [] if self._workflow.finished else Outline(self._outer, self._part).effect_ids

    def phase(self, waits: tuple[Wait, ...]) -> str:
        """A nested workflow is waiting if the outer one is suspended in its waits."""
        is_waiting = waits and self._outer.shown_phase == "waiting"
        return "waiting" if is_waiting else self._workflow.shown_phase

    def waits(self, effects: Iterable[Effect | None]) -> tuple[Wait, ...]:
        """`effects` are those of `effect_ids`."""
        outer = self._outer
        found = outer.waits.all if outer.phase == "open" else {}
        slots = outer.dormant or [slot for slot, w in found.items() if not (w.ended or w.left)]
        own = (s for s in slots if s in found and self._has(found[s]))
        living = (s for s in own if not outer.parts.dropped(found[s].part))
        return (*(_shown_wait(slot, found[slot]) for slot in living), *turns(effects))

    def untaken(self) -> tuple[Signal, ...]:
        whose = self._part and self._workflow.id
        return tuple(_shown_signal(s) for s in self._outer.waits.untaken if whose in ("", s.to))

    def taken(self) -> tuple[Signal, ...]:
        found = (w.signal for w in self._outer.waits.all.values() if w.signal and self._has(w))
        return tuple(map(_shown_signal, sorted(found, key=lambda signal: signal.number)))

    def _has(self, wait: recorded.Wait) -> bool:
        return not self._part or self._part in self._outer.parts.path(wait.part)


def _shown_wait(slot: str, wait: recorded.Wait) -> Wait:
    kind = "start" if slot == recorded.START else "signal" if wait.name else "sleep"
    until = None if wait.until is None else moment(wait.until)
    return Wait("reply" if wait.reply else kind, wait.reply or wait.name, moment(wait.since), until)


def _shown_signal(signal: recorded.Signal) -> Signal:
    _, name, key, payload, at, by, to = signal
    return Signal(name, key, plain(payload), moment(at), by, to or None)


def masked_waits(found: Iterable[Wait], hidden: Secrets) -> tuple[Wait, ...]:
    return tuple(replace(wait, name=wait.name and hidden.text(wait.name)) for wait in found)


def masked_signals(found: Iterable[Signal], hidden: Secrets) -> tuple[Signal, ...]:
    return tuple(
        replace(
            s, name=hidden.text(s.name), key=hidden.text(s.key), payload=hidden.value(s.payload)
        )
        for s in found
    )


def turns(effects: Iterable[Effect | None]) -> tuple[Wait, ...]:
    """For those of these effects, and of their undos, that are queued."""
    return tuple(
        Wait("turn", one.contract.tool, moment(one.created), None, one.id)
        for effect in filter(None, effects)
        for one in (effect, effect.undo)
        if one and one.in_queue
    )


def call_state(effect: Effect) -> str:
    """That of a call outside any workflow."""
    return "waiting" if effect.in_queue else steps.bare_state(effect)


def version(workflow: Workflow) -> int | None:
    """None unless it is that of a function."""
    return workflow.version if workflow.name else None


def clock(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}Z"
