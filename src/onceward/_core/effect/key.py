"""A business key: the state that the records of its stream add up to."""

from collections.abc import Iterator, Mapping
from typing import cast

from ..records.on_effect import Intent
from ..records.pruned import PRUNED, Pruned
from ..records.restated import RESTATED
from ..records.types import Fact, Impossible
from . import changes, remainder, restatement
from .contract import Contract
from .state import Effect

_NONE: Mapping[str, float] = {}


class Key:
    """One stream: the generations of a business key."""

    __slots__ = (
        "_busy",
        "app",
        "conversations",
        "effects",
        "latest",
        "paused",
        "residue",
        "restate_at",
        "unsettled",
        "waiters",
    )

    def __init__(self) -> None:
        self.app = ""
        self.effects: dict[str, Effect] = {}
        self.latest: Effect | None = None
        self.unsettled: tuple[Effect, ...] = ()  # confirmed undos with an attempt still in doubt
        self.residue: Mapping[str, float] = _NONE  # what nobody has accepted yet, and since when
        self.waiters: dict[str, str] = {}  # each suspended workflow's full name, and what for
        # Each with the effect that it has asked for, and whether it is told of a decision on that.
        self.conversations: tuple[tuple[str, str, bool], ...] = ()
        self.paused: tuple[tuple[str, str], ...] = ()  # those that wait to be told, and of which
        self.restate_at = 0  # the length of its stream at which that is due again
        self._busy: tuple[str, ...] = ()

    def copy(self) -> "Key":
        twin = object.__new__(Key)
        twin.app, twin.latest, twin.unsettled = self.app, self.latest, self.unsettled
        twin.effects, twin.waiters, twin._busy = self.effects.copy(), self.waiters, self._busy
        twin.residue, twin.conversations = self.residue, self.conversations
        twin.paused, twin.restate_at = self.paused, self.restate_at
        return twin

    def find(self, effect_id: str) -> Effect | None:
        if effect_id[-1:] != "u":
            return self.effects.get(effect_id)
        effect = self.effects.get(effect_id[:-1])
        return effect.undo if effect else None

    def __getitem__(self, effect_id: str) -> Effect:
        effect = self.effects.get(effect_id) or self.find(effect_id)
        if effect is None:
            raise Impossible(f"the effect {effect_id} is not in its stream")
        return effect

    @property
    def busy(self) -> bool:
        return bool(self._busy)

    def __iter__(self) -> Iterator[Effect]:
        """The generations on which anything is still to be done or awaited, and their undos."""
        for id in self._busy:
            effect = self.effects[id]
            yield effect
            if effect.undo:
                yield effect.undo

    def conversation_of(self, effect_id: str) -> str | None:
        """The last one that has asked for the effect."""
        asked = (name for name, id, _ in reversed(self.conversations) if id == effect_id)
        return next(asked, None)

    def undone_by(self, undo: Effect) -> Effect | None:
        """The effect that `undo` undoes; None if it is no undo."""
        return self.effects[undo.id[:-1]] if undo.id.endswith("u") else None

    def apply(self, fact: Fact) -> None:
        """Replaces the effect that changes, so that copies of the key can share the others."""
        kind, effect_id, body = fact.record
        if kind == "awaited":
            self.waiters = {**self.waiters, body["by"]: effect_id}
            return
        id = effect_id.removesuffix("u")
        if kind == "intent":
            contract = Contract.read(body["contract"])
            effect = Effect(id, contract, body["key"], body["args"], body["by"], fact.at)
            self.app, self.latest = body["app"], effect
            changes.begin(effect, cast(Intent, body), fact)
        elif change := changes.CHANGES.get(kind):
            old = self[id]
            effect = old.copy()
            self.latest = effect if old is self.latest else self.latest
            changed = effect if id == effect_id else effect.undo or self[effect_id]
            was_queued = changed.queued
            change(changed, body, fact)
            if was_queued and not changed.queued:  # those who waited their turn may now be held
                self.waiters = {w: id for w, id in self.waiters.items() if id != effect_id}
        elif kind == PRUNED:
            return self._restart(id, body["app"], remainder.effects(fact, Pruned.of(fact)))
        elif kind == RESTATED:
            self._restart(id, body["app"], restatement.effects(fact))
            self.residue, self.restate_at = body["residue"], body["next"]
            self.conversations = tuple(map(tuple, body["conversations"]))
            return
        else:
            raise Impossible(f"a record of the unknown kind {kind!r}")
        if "conversation" in body:
            self.conversations += ((body["conversation"], id, body["notify"]),)
        if kind == "noted" and "paused" in body:
            pause = body["of"], id
            self.paused = (*(p for p in self.paused if p != pause), *[pause] * body["paused"])
        if effect.waiting and effect.outcome:
            changes.tell_callers(effect, fact)
        self.effects[id] = effect
        if id not in self._busy:
            self._busy += (id,) if effect.busy else ()
        elif not effect.busy:
            self._busy = tuple([other for other in self._busy if other != id])
        if undo := effect.undo:
            rest = tuple(other for other in self.unsettled if other.id != undo.id)
            self.unsettled = (*rest, undo) if undo.outcome and undo.doubts else rest
        if not effect.members and effect.is_residue and not effect.accepted_by:
            self.residue = {id: fact.at, **self.residue}
        elif id in self.residue:
            self.residue = {other: at for other, at in self.residue.items() if other != id}
        if self.waiters:
            self.waiters = {w: id for w, id in self.waiters.items() if not self[id].at_rest}

    def _restart(self, latest: str, app: str, effects: dict[str, Effect]) -> None:
        Key.__init__(self)
        self.app, self.effects = app, effects
        self.latest = self.effects[latest]
        undos = (effect.undo for effect in self.effects.values())
        self.unsettled = tuple(undo for undo in undos if undo and undo.outcome and undo.doubts)

    def woken(self, before: "Key") -> list[str]:
        """The suspended workflows that have been given what they waited for."""
        return [waiter for waiter in before.waiters if waiter not in self.waiters]
