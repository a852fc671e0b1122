"""Carries out one choice on one item, provided that the item is as the operator saw it."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ..._core.errors import Conflict, Held, Invalid
from ..._core.messaging.message import is_on_bus
from ..._core.records.types import Json
from ..._ops.progress import Trail
from ..._runtime.session import Changed, Command
from . import briefing, render
from . import inbox_forms as forms
from .briefing import Briefing
from .briefing_choices import Choice
from .frame import Visit
from .inbox_items import Item

# Finds the choice that was asked for among an item's own, or raises `Conflict`.
Pick = Callable[[Item, list[Choice]], Choice]


class Given(NamedTuple):
    """What was typed for a choice."""

    result: tuple[Json, ...] = ()
    changes: Mapping[str, Json] = {}
    note: str = ""


class Outcome(NamedTuple):
    """`item` is as it stands now if the choice was turned down, and None if it has gone."""

    item: Briefing | None
    choice: Choice | None = None
    refusal: str = ""
    status: int = 200
    given: Given = Given()
    said: tuple[str, ...] = ()  # what was given, as it may be shown
    trail: Trail | None = None  # once it is recorded


class Actions:
    def __init__(self, visit: Visit) -> None:
        self._view, self._by = visit.view, visit.operator.name

    async def find(self, tokens: Iterable[forms.Token]) -> dict[str, Item]:
        """Those that still wait, by their names and as they stand now."""
        streams = list(dict.fromkeys(token.stream for token in tokens))
        items = await self._view.inbox().items(streams)
        return {forms.Token.of(item).name: item for item in items}

    async def preview(self, item: Item | None, entry: forms.Activity, pick: Pick) -> Outcome:
        """What the choice would cause, with what was typed. Nothing is recorded."""
        if item is None:
            return Outcome(None, None, await self._why_gone(entry.token.effect_id), 409)
        told = briefing.of(item)
        try:
            if item.seen.stamp != entry.token.stamp:
                raise Changed()
            choice = pick(item, told.choices)
            given = _given(item, told, choice, entry.typed)
        except (Conflict, Invalid) as error:
            return _refused(item, told, error)
        return Outcome(told, choice, given=given, said=_said(item, told, choice, given))

    async def take(self, item: Item | None, entry: forms.Activity, pick: Pick) -> Outcome:
        outcome = await self.preview(item, entry, pick)
        if not (item and outcome.item and (choice := outcome.choice)):
            return outcome
        try:
            unfinished = await self._view.unfinished(item)
            await self._decision(item, choice, outcome.given)
        except (Conflict, Held, Invalid) as error:
            if isinstance(error, Changed):
                now = (await self.find([entry.token])).get(entry.token.name)
                if (again := await self.preview(now, entry, pick)).refusal:
                    return again
            return _refused(item, outcome.item, error)
        ends = {stream.name: stream.head.log_id for stream in unfinished}
        attempts = len(item.effect.attempts) if item.effect else 0
        return outcome._replace(trail=Trail(choice.action, item.hold.effect_id, attempts, ends))

    async def _why_gone(self, id: str) -> str:
        by = await self._view.last_decider(id)
        last = f" The last decision on it was by {by}." if by else ""
        then = "Nothing more was recorded" if by == self._by else "Nothing was recorded for you"
        return f"It no longer waits for this decision.{last} {then}."

    def _decision(self, item: Item, choice: Choice, given: Given) -> Command[None]:
        operator = self._view.deciding(item)
        action, id, by = choice.action, item.hold.effect_id, self._by
        if action in ("happened", "not_happened"):
            return operator.resolve(id, action == "happened", list(given.result), by)
        if action in ("approve", "correct"):
            return operator.approve(id, by, dict(given.changes), None)
        if action == "deny":
            return operator.deny(id, by, given.note)
        if action == "look_again":
            return operator.look_again(id, by)
        if action == "continue":
            return operator.go_on(item.own.id if item.own else id, by)
        if action == "accept":
            return operator.accept(id, by, given.note)
        return operator.discard(id, by) if is_on_bus(id) else operator.abort_work(choice.target, by)


def _refused(item: Item, told: Briefing, error: Exception) -> Outcome:
    why = briefing.hidden_in(item).text(str(error))
    return Outcome(told, None, why, 400 if isinstance(error, Invalid) else 409)


def _given(item: Item, told: Briefing, choice: Choice, typed: Mapping[str, str]) -> Given:
    """Raises `Invalid` if a value does not fit, or if the choice would go against what is typed."""
    action, result = choice.action, typed.get("result", "").strip()
    if action == "happened" and result and not is_on_bus(told.id):
        return Given((forms.result(item.types.result, result),))
    if choice.result == "required":
        raise Invalid("Give the result.")
    if action == "not_happened" and result:
        raise Invalid(f"You have typed a result. Take that back to choose “{choice.label}”.")
    if action == "approve" and (edited := forms.edited(told.fields, typed)):
        raise Invalid(
            f"You have edited {', '.join(field.name for field in edited)}. Choose “Approve as "
            "corrected”, or take the edit back."
        )
    if action == "correct":
        if not (changes := forms.corrections(told.fields, typed)):
            raise Invalid("No argument was edited. To send it as it is, choose “Approve”.")
        return Given(changes=changes)
    return Given(note=typed.get("note", "").strip() if action in ("deny", "accept") else "")


def _said(item: Item, told: Briefing, choice: Choice, given: Given) -> tuple[str, ...]:
    hidden, before = briefing.hidden_in(item), dict(told.values)

    def shown(value: Json) -> str:
        return str(render.templates.filters["json"](hidden.value(value), indent=None))

    said = [f"Result: {shown(value)}" for value in given.result]
    if choice.result and not said:
        said.append("No result was given.")
    said += (
        f"{n}: {shown(new)}, in place of {shown(before[n])}" for n, new in given.changes.items()
    )
    if given.note:
        said.append(f"Reason: {hidden.text(given.note)}")
    return tuple(said)
