"""Carries out one choice on one item, provided that the item is as the operator saw it."""

from collections.abc import Mapping
from typing import NamedTuple

from .._app.typed import parsed
from .._bus.bus import Bus
from .._bus.desk import Desk
from .._core import secrets
from .._core.errors import Conflict, Held, Invalid
from .._core.identity import effect_id_in
from .._core.message import is_message_id, is_on_bus
from .._runtime.seen import Changed
from .._runtime.worker import Worker
from . import briefing
from . import inbox_forms as forms
from .briefing import Briefing
from .briefing_choices import Choice
from .inbox_items import Item, Reader


class Outcome(NamedTuple):
    """`item` is as it stands now if the choice was turned down, and None if it has gone."""

    item: Briefing | None
    choice: Choice | None = None
    refusal: str = ""
    status: int = 200


class Actions:
    def __init__(self, worker: Worker, bus: Bus, by: str) -> None:
        self._worker, self._bus, self._by = worker, bus, by

    async def preview(self, token: forms.Token, name: str) -> Outcome:
        """What the choice would cause, with nothing typed. Nothing is recorded."""
        _, outcome = await self._find(token, name)
        if outcome.choice and outcome.choice.result == "required":
            return Outcome(outcome.item, None, "It needs a result of its own.", 400)
        return outcome

    async def take(self, token: forms.Token, name: str, typed: Mapping[str, str]) -> Outcome:
        item, outcome = await self._find(token, name)
        if not (item and outcome.item and outcome.choice):
            return outcome
        try:
            await self._record(item, outcome.item, outcome.choice, typed)
        except (Conflict, Held, Invalid) as error:
            if isinstance(error, Changed) and (now := (await self._find(token, name))[1]).refusal:
                return now
            told = secrets.of(*filter(None, [item.effect])).text(str(error))
            return Outcome(outcome.item, None, told, 400 if isinstance(error, Invalid) else 409)
        return outcome

    async def _find(self, token: forms.Token, name: str) -> tuple[Item | None, Outcome]:
        items = await Reader(self._worker, self._bus).items([token.stream])
        item = next(filter(token.names, items), None)
        if item is None:
            return None, Outcome(None, None, await self._why_gone(token.effect_id), 409)
        told = briefing.of(item)
        if item.seen.stamp != token.stamp:
            return item, Outcome(told, None, str(Changed()), 409)
        if choice := next((choice for choice in told.choices if choice.name == name), None):
            return item, Outcome(told, choice)
        return item, Outcome(told, None, "That choice is not open for this item.", 409)

    async def _why_gone(self, id: str) -> str:
        by = None
        if is_message_id(id):
            await self._worker.store.read([message := self._bus.message(id)])
            by = message.state.decided_by
        elif effect_id_in(id):
            await self._worker.store.read([key := self._worker.store.key(id)])
            if effect := key.state.find(id):
                approver = effect.approval.by if effect.approval else None
                by = effect.accepted_by or effect.decided_by or approver
        last = f" The last decision on it was by {by}." if by else ""
        return f"It no longer waits for this decision.{last} Nothing was recorded for you."

    async def _record(
        self, item: Item, told: Briefing, choice: Choice, typed: Mapping[str, str]
    ) -> None:
        decisions, action, seen, by = self._worker.decisions, choice.action, item.seen, self._by
        app, id, note = item.app, item.hold.effect_id, typed.get("note", "").strip()
        if is_on_bus(id) and action == "abort":
            await Desk(self._bus).discard(id, by, seen)
        elif is_on_bus(id):
            await Desk(self._bus).resolve(id, action == "happened", by, seen)
        elif action in ("happened", "not_happened"):
            text = typed.get("result", "").strip()
            if choice.result == "required" and not text:
                raise Invalid("Give the result, as JSON.")
            result = [parsed("The result", text)] if text else []
            await decisions.resolve(app, id, action == "happened", result, by, seen)
        elif action in ("approve", "correct"):
            changes = forms.corrections(told.fields, typed)
            if action == "approve" and changes:
                raise Invalid(
                    f"You have edited {', '.join(changes)}. Choose “Approve as corrected”, or "
                    "take the edit back."
                )
            if action == "correct" and not changes:
                raise Invalid("No argument was edited. To send it as it is, choose “Approve”.")
            await decisions.approve(app, id, by, changes, None, seen)
        elif action == "deny":
            await decisions.deny(app, id, by, note, seen)
        elif action == "look_again":
            await decisions.look_again(app, id, by, seen)
        elif action == "continue":
            await decisions.go_on(app, item.own.id if item.own else id, by, seen)
        elif action == "accept":
            await decisions.accept(app, id, by, note, seen)
        else:
            await decisions.abort(app, choice.target, by, seen)
