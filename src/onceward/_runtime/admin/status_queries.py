"""Where things stand: the status of a workflow, and all that is held."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..._core.effect import sharing, steps
from ..._core.effect.key import Key
from ..._core.effect.state import BARE
from ..._core.errors import Exposure, Held, Invalid, Residue
from ..._core.isolation.resource import Resource
from ..._core.records.identity import (
    effect_id_in,
    is_nameless,
    is_resource,
    is_workflow,
    plain,
    shorten,
    workflow_stream,
)
from ..._core.records.types import Head
from ..._core.safety import holds, secrets
from ..._core.safety.holds import Hold
from ..._core.workflow import awaited
from ..._core.workflow.awaited import Awaited, Signal, Wait
from ..._core.workflow.state import Workflow
from ..effect.dispatch import Dispatcher
from ..store import Store, Untrusted
from ..stream import Draft, Stream
from .nearby_secrets import Nearby

PAGE = 500


@dataclass(frozen=True, slots=True)
class Status:
    """Where a workflow stands."""

    id: str
    state: str
    """Unstarted, open, waiting, held, committing, committed, aborting, aborted or residue."""
    result: Any = field(default=None, repr=False)
    """What it returned, as JSON values, once it has committed."""
    cause: str | None = None
    """Why it gave up."""
    residue: tuple[Residue, ...] = ()
    holds: tuple[Hold, ...] = ()
    effect_ids: tuple[str, ...] = ()
    exposed: tuple[Exposure, ...] = ()
    """Its visible effects that were undone, and any reactions to them."""
    waits: tuple[Wait, ...] = ()
    """What it waits for, apart from holds."""
    signals: tuple[Signal, ...] = ()
    """Those that it was sent and has not taken, also after its end. Oldest first."""


class StatusQueries:
    """Where `app` is None, an effect of any app is meant."""

    def __init__(self, store: Store, dispatcher: Dispatcher) -> None:
        self._store = store
        self._dispatcher = dispatcher

    async def as_it_stands(self, stream: Stream[Key] | None) -> Draft:
        """Counts an attempt whose worker is gone as unknown, whether or not that is recorded."""
        expired = await self._dispatcher.expired(stream.state) if stream else {}
        draft = Draft(self._store.lease.now(), self._store.lease.epoch)
        if stream and expired:
            self._dispatcher.draft_losses(draft, stream, expired)
        if stream:
            self._dispatcher.draft_marks(draft, stream)
        return draft

    async def _holds_in(
        self, stream: Stream[Key], nearby: Nearby, only: str | None = None
    ) -> list[Hold]:
        lease = self._store.lease
        if stream.fault:
            effect = stream.state.latest
            members = tuple(m for m in effect.members if not m.startswith(BARE)) if effect else ()
            id = effect.id if effect else ""
            return [holds.of_fault(stream.fault, id, members, lease.now().earliest)]
        draft = await self.as_it_stands(stream)
        key = draft.state(stream)
        held = [
            effect.id
            for effect, step in steps.plan(key, draft.now)
            if steps.held_at(effect, step) <= draft.now.latest
            and only in (None, effect.id, effect.id.removesuffix("u"))
        ]
        key = await nearby.informed(key) if held else key
        found = (holds.of_effect(key, key[id], draft.now) for id in held)
        return list({hold.effect_id: hold for hold in found}.values())

    async def _own_holds(self, stream: Stream[Workflow], nearby: Nearby) -> list[Hold]:
        workflow, now = stream.state, self._store.lease.now().earliest
        if fault := stream.fault or workflow.fault:
            return [holds.of_fault(fault, "", (workflow.id or stream.name,), now)]
        if _has_own_hold(workflow):
            workflow = await nearby.informed(workflow)
        if workflow.waiting and workflow.phase != "aborting":
            return [holds.of_wait(workflow)]
        if workflow.mishap:
            return [holds.of_mishap(workflow, workflow.mishap)]
        if not workflow.own_hold:
            return [holds.of_stall(workflow)] if workflow.stall else []
        key = self._store.key(workflow.own_hold.effect_id)
        await self._store.read([key])
        if not (effect := (await nearby.informed(key.state)).find(workflow.own_hold.effect_id)):
            return []
        own_hold = workflow.own_hold._replace(
            detail=secrets.of(effect).text(workflow.own_hold.detail)
        )
        return [holds.of_own_hold(workflow, own_hold, effect)]

    async def _strays(self, stream: Stream[Resource], nearby: Nearby) -> list[Hold]:
        """The attempts that keep a resource from its queue until a person vouches for them."""
        if stream.fault:
            return [holds.of_fault(stream.fault, "", (), self._store.lease.now().earliest)]
        ids = [id for claim in stream.state.lingering.values() for id in claim.lingers]
        keys = {id: self._store.key(id) for id in ids if stream.state.queue}
        await self._store.read(keys.values())
        effects = [effect for id, key in keys.items() if (effect := key.state.find(id))]
        return [
            holds.of_stray(
                (await nearby.informed(keys[effect.id].state))[stray.id], stream.state.name
            )
            for effect in effects
            for stray in (effect, effect.undo)
            if stray and stray.resolved and steps.settled_at(stray) == math.inf
        ]

    async def holds(self, app: str | None) -> list[Hold]:
        """All of them, oldest first, with no residue."""
        rows = await self._store.ledger.held(app)
        found: dict[tuple[str, ...], Hold] = {}
        for start in range(0, len(rows), PAGE):
            page = {self._store.named(name): since for name, _, since in rows[start : start + PAGE]}
            await self._store.read(list(page))
            nearby = await self.nearby(list(page))
            for stream, since in page.items():
                for hold in await self._find(stream, nearby):
                    merge(found, hold, since)
        return sorted(found.values(), key=lambda hold: hold.since)

    async def held_for(self, kind: str, app: str | None) -> list[tuple[str | None, str]]:
        """The app and the id of each workflow or effect that has a hold of this kind."""
        names = [name for name, _, _ in await self._store.ledger.held(app)]
        found: list[tuple[str | None, str]] = []
        for start in range(0, len(names), PAGE):
            for stream, own in (await self.holds_of(names[start : start + PAGE])).items():
                ids = (h.effect_id or h.workflow_ids[0] for h in own if h.kind == kind)
                found += ((stream.state.app, id) for id in ids)
        return found

    async def holds_of(self, names: Sequence[str]) -> dict[Stream[Any], list[Hold]]:
        """Reads these streams, and gives the holds and the residue of each."""
        streams = [self._store.named(name) for name in names]
        await self._store.read(streams)
        nearby = await self.nearby(streams)
        return {stream: await self.as_last_read(stream, nearby) for stream in streams}

    async def nearby(self, streams: Sequence[Stream[Any]]) -> Nearby:
        """Reads at once the secrets that the holds of these streams may repeat."""
        nearby = Nearby(self._store)
        states = (stream.state for stream in streams)
        await nearby.read(s for s in states if isinstance(s, Key) or _has_own_hold(s))
        return nearby

    async def as_last_read(self, stream: Stream[Any], nearby: Nearby) -> list[Hold]:
        return await self._find(stream, nearby) + await _residue(stream, nearby)

    async def _find(self, stream: Stream[Any], nearby: Nearby) -> list[Hold]:
        if is_resource(stream.name):
            return await self._strays(stream, nearby)
        find = self._own_holds if is_workflow(stream.name) else self._holds_in
        return await find(stream, nearby)

    async def held_on(
        self, key: Stream[Key], effect_id: str, *, whole: bool = True
    ) -> list[Stream[Workflow]]:
        askers = await self.askers(key, effect_id, whole=whole)
        return [s for s in askers if s.state.own_hold and s.state.own_hold.effect_id == effect_id]

    async def askers(
        self, key: Stream[Key], effect_id: str, *, whole: bool = True
    ) -> list[Stream[Workflow]]:
        """The effect's records name each workflow that can be held on it, even one that left."""
        (tail,) = (await self._store.ledger.read({key.name: Head()})).values()
        if tail.fault and whole:  # which may lie before the restatement that the key was read from
            raise Untrusted(key, tail.fault)
        named = {
            body.get("by", BARE)
            for (kind, id, body), *_ in tail.facts
            if id == effect_id and kind in ("intent", "joined", "noted")
        }
        names = (workflow_stream(key.state.app, by) for by in named if not by.startswith(BARE))
        streams = [self._store.workflow(name) for name in sorted(names)]
        await self._store.read(streams)
        return streams

    async def held(self, stream: Stream[Workflow]) -> Held | None:
        """What a caller is told of a workflow that another run left suspended."""
        status = await self._status(stream)
        return holds.as_error(status.holds[0], status.id) if status.holds else None

    async def status(self, app: str | None, id: str) -> Status:
        """Takes a workflow's id, or the effect id of a call outside any workflow."""
        if app is not None and (stream := await self.workflow(app, id)):
            return await self._status(stream, id)
        key, effect_id = await self.effect(app, id, "workflow or effect")
        found = tuple(await self._holds_in(key, Nearby(self._store), effect_id))
        effect = key.state[effect_id]
        state = "held" if found else awaited.call_state(effect)
        outcome, turns = (plain(effect.result), effect.refusal or None), awaited.turns([effect])
        return Status(effect_id, state, *outcome, (), found, (effect_id,), waits=turns)

    async def workflow(self, app: str, id: str) -> Stream[Workflow] | None:
        stream = self._store.workflow(workflow_stream(app, id))
        await self._store.read([stream])
        return stream if stream.head.log_id or stream.fault else None

    async def effect(
        self, app: str | None, text: str, what: str = "effect"
    ) -> tuple[Stream[Key], str]:
        if id := effect_id_in(text):
            stream = self._store.key(id)
            await self._store.refresh([stream])
            if stream.state.find(id) and app in (None, stream.state.app):
                return stream, id
        hint = " `onceward find` takes keys and other values." * (id is None)
        raise Invalid(f"There is no {what} with the id {shorten(text)!r}.{hint}")

    async def _status(self, stream: Stream[Workflow], called: str = "") -> Status:
        workflow = stream.state
        ids = [*workflow.effect_ids, *filter(None, [workflow.waits_for])]
        keys = {id: self._store.key(id) for id in ids}
        await self._store.read(list(keys.values()))
        found: dict[tuple[str, ...], Hold] = {}
        nearby = Nearby(self._store)
        for id, key in keys.items():
            effect, asked = key.state.find(id), id in workflow.effect_ids
            if key.fault or not (asked and effect and sharing.is_others(workflow.id, effect)):
                for hold in await self._holds_in(key, nearby, id):
                    merge(found, hold, None)
        for hold in await self._own_holds(stream, nearby):
            merge(found, hold, None)

        own, waits = await awaited_by(self._store, workflow, keys)
        state, residue = own.phase(waits), [Residue(**item) for item in workflow.residue]
        effects = [effect for id in workflow.effect_ids if (effect := keys[id].state.find(id))]
        if state == "committed":  # a person has accepted what a discarded part left
            residue += filter(None, map(sharing.residue, effects))
        elif state in ("aborted", "residue"):
            # Late evidence can show that an effect stands which was taken not to have happened.
            named = {item.effect_id for item in residue}
            reopened = (e for e in effects if e.id not in named and e.decided_by is not None)
            residue += filter(None, map(sharing.residue, reopened))
            state = "residue" if residue else state
        cause = workflow.cause and f"{workflow.cause['type']}: {workflow.cause['message']}"
        return Status(
            called if called and not is_nameless(called) else workflow.id or stream.name,
            "held" if found else state,
            plain(workflow.result) if state == "committed" else None,
            cause,
            tuple(residue),
            tuple(found.values()),
            tuple(workflow.effect_ids),
            tuple(filter(None, map(sharing.exposure, effects))),
            () if stream.fault else waits,
            () if stream.fault else own.untaken(),
        )


async def awaited_by(
    store: Store, workflow: Workflow, known: Container[str] = ()
) -> tuple[Awaited, tuple[Wait, ...]]:
    """Reads the workflow that it is a part of, and its effects but for those `known` already."""
    outer = None
    if workflow.parent:
        await store.read([parent := store.workflow(workflow_stream(workflow.app, workflow.parent))])
        outer = None if parent.fault else parent.state
    own = Awaited.of_last_run(workflow, outer)
    keys = {id: store.key(id) for id in own.effect_ids}
    await store.read([key for id, key in keys.items() if id not in known])
    return own, own.waits(key.state.find(id) for id, key in keys.items() if not key.fault)


def _has_own_hold(state: object) -> bool:
    """Whether it is a workflow with a hold that concerns no one effect."""
    return isinstance(state, Workflow) and bool(state.waiting or state.mishap or state.stall)


async def _residue(stream: Stream[Any], nearby: Nearby) -> list[Hold]:
    """What stands though nobody wants it, until a person accepts that."""
    key, found = stream.state, []
    for id, since in key.residue.items() if isinstance(key, Key) and not stream.fault else ():
        effect = secrets.shown(subject := (await nearby.informed(key))[id])
        if left := sharing.residue(effect):
            why = left.reason.removesuffix(".")
            reason = f"{sharing.describe(effect)} is no longer wanted, and was not undone: {why}."
            action = f"Put it right or leave it, then run `onceward resolve {id} --accept-residue`."
            workflows = () if effect.sender.startswith(BARE) else (effect.sender,)
            at = holds.moment(since)
            hold = Hold(id, "residue", left.tool, reason, action, workflows, at)
            found.append(holds.about(subject, hold))
    return found


def merge(found: dict[tuple[str, ...], Hold], hold: Hold, since: float | None) -> None:
    """One bad seal is one hold, however many workflows it stops."""
    if hold.kind != "bad_seal":
        found[hold.effect_id, hold.kind, *hold.workflow_ids] = hold
        return
    first = found.get((hold.reason,), hold)
    found[hold.reason,] = replace(
        first,
        effect_id=first.effect_id or hold.effect_id,
        workflow_ids=tuple(dict.fromkeys(first.workflow_ids + hold.workflow_ids)),
        since=first.since if since is None else min(first.since, holds.moment(since)),
    )
