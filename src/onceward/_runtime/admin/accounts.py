"""All that the ledger knows of one workflow or effect, for a person to read."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..._core import events
from ..._core.effect import sharing, steps
from ..._core.effect.key import Key
from ..._core.effect.state import BARE, Effect
from ..._core.errors import Invalid, Residue
from ..._core.events import Event
from ..._core.isolation.resource import CALL, Resource, workflow_of
from ..._core.records.identity import effect_id_in, resource_stream, shorten, workflow_stream
from ..._core.records.types import Fact, Head, Now, Tail
from ..._core.safety import holds, secrets
from ..._core.safety.secrets import Secrets
from ..._core.workflow import awaited, runs
from ..._core.workflow.awaited import Awaited, Signal
from ..._core.workflow.outline import UNKNOWN, Outline
from ..._core.workflow.schedule import schedule_stream
from ..._core.workflow.state import Workflow
from ..store import Store
from ..stream import Draft, Stream
from ..worker import Worker
from . import flow
from .flow import NOTHING, Leadup
from .nearby_secrets import Nearby, all_runs
from .scan import Catalogue, faults_in
from .seen import Seen
from .status_queries import Status

_SCHEDULED = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ")  # the key of such a run


class Queue(NamedTuple):
    """Who has a resource and who waits for it: workflows, and the effects of calls outside any."""

    name: str
    held_by: list[str]
    waiting: list[str]
    trusted: bool = True  # or else neither is known


class Run(NamedTuple):
    """One run of a workflow: the first, or a retry."""

    workflow: Workflow
    state: str
    outline: Outline
    events: list[Event]
    residue: list[Residue]  # that it has left, and that still stands
    taken: tuple[Signal, ...] = ()

    @property
    def cause(self) -> str | None:
        cause = self.workflow.cause
        return f"{cause['type']}: {cause['message']}" if cause else None


class _Placed(NamedTuple):
    """A run, with that of the workflow whose stream has its requests, and its part in that."""

    own: Workflow
    outer: Workflow
    part: str = ""
    whole: bool = True


@dataclass(frozen=True, slots=True)
class Account:
    """A workflow or an effect. Where there are `faults`, only as far as its records verify.

    It is for showing: every secret in it is masked.
    """

    kind: str
    app: str
    status: Status  # with the residue and the holds of every run
    args: Any
    effects: list[Effect]  # of every run, each once
    events: dict[str, list[Event]]  # of each effect and undo
    resources: list[Queue]  # that it uses or waits for, as they stand now
    faults: list[str]
    untrusted: set[str]  # the effects that a bad record may hide anything of, even their tool
    records: dict[str, int]  # how many verify, in each stream of the workflow and its effects
    now: Now
    runs: list[Run] = field(default_factory=list)  # oldest first
    seen: Seen | None = None  # of a workflow, for a decision that rests on this account
    schedule: Event | None = None  # the latest record of the one that started it
    flow: Leadup = NOTHING  # of the workflow, or of the one that asks for the effect's approval

    @property
    def workflow(self) -> Workflow | None:
        return self.runs[-1].workflow if self.runs else None

    @property
    def outline(self) -> Outline:
        return self.runs[-1].outline if self.runs else Outline(Workflow())

    @property
    def unread(self) -> list[str]:
        """The effects that were asked for, and of which no record verifies."""
        return sorted(self.untrusted - {effect.id for effect in self.effects})

    def trusts(self, effect: Effect) -> bool:
        return effect.id.removesuffix("u") not in self.untrusted and effect.id not in self.untrusted

    def state_of(self, effect: Effect) -> str:
        return effect.state if self.trusts(effect) else UNKNOWN

    def runs_by_effect(self) -> dict[str, list[Run]]:
        found: dict[str, list[Run]] = {}
        for run in self.runs:
            for id in run.outline.effect_ids:
                found.setdefault(id, []).append(run)
        return found


class Accounts:
    def __init__(self, worker: Worker, catalogue: Catalogue) -> None:
        self._store = worker.store
        self._desk = worker.desk
        self._catalogue = catalogue

    async def app_of(self, id: str, app: str | None) -> str | None:
        """The app in which to look for `id`; None if no workflow is listed under it."""
        workflow_stream("", id)
        apps = [app] if app else await self._catalogue.apps_with(id)
        if len(apps) > 1:
            raise Invalid(
                f"Several apps have a workflow with the id {shorten(id)!r}: {', '.join(apps)}. "
                "Choose one with --app."
            )
        return next(iter(apps), None)

    async def of(self, id: str, app: str | None) -> Account:
        if owner := await self.app_of(id, app):
            stream = self._store.workflow(workflow_stream(owner, id))
            await self._store.read([stream])
            if stream.head.log_id or stream.fault:
                return await self._of_workflow(owner, id, stream)
        if effect_id := effect_id_in(id):
            key = self._store.key(effect_id)
            await self._store.read([key])
            if key.fault:
                hold = holds.of_fault(key.fault, effect_id, (), self._store.lease.now().earliest)
                status = Status(effect_id, "held", holds=(hold,))
                return await self._account(key.state.app, status, {effect_id: key})
        return await self._of_effect(*await self._desk.effect(app, id, "workflow or effect"))

    async def _of_effect(self, key: Stream[Key], id: str) -> Account:
        status = await self._desk.status(None, id)
        effect = key.state[id]
        if not status.holds and not any(member.startswith(BARE) for member in effect.members):
            # Only a call outside any workflow commits or aborts by itself.
            status = Status(id, effect.state, status.result, status.cause, waits=status.waits)
        status = replace(status, exposed=tuple(filter(None, [sharing.exposure(effect)])))
        account = await self._account(key.state.app, status, {id: key})
        return replace(account, flow=await flow.around(self._store, key.state.app, effect))

    async def _of_workflow(self, app: str, id: str, stream: Stream[Workflow]) -> Account:
        seen = Seen.of(Draft(self._store.lease.now(), 0), [stream], "")
        placed, parents = await self._placed(app, stream)
        asked = [Outline(run.outer, run.part).effect_ids for run in placed]
        keys = {id: self._store.key(id) for ids in asked for id in ids}
        await self._store.read(keys.values())
        status, workflow = await self._desk.status(app, id), placed[-1].own
        found = list(status.holds)
        if workflow.parent and not workflow.finished:
            found += (await self._desk.status(app, workflow.parent)).holds
        for earlier in sorted(keys.keys() - set(asked[-1])):
            effect = keys[earlier].state.find(earlier)
            if effect and effect.busy and not (keys[earlier].fault or effect.members):
                found += (await self._desk.status(None, earlier)).holds
        status = replace(status, holds=tuple(found))
        account = await self._account(app, status, keys, placed, [stream, *parents])
        has_any = workflow.staged and not account.faults
        leadup = await flow.of(self._store, workflow) if has_any else NOTHING
        return replace(account, seen=seen, schedule=await self._schedule(workflow), flow=leadup)

    async def _schedule(self, workflow: Workflow) -> Event | None:
        if not (workflow.name and _SCHEDULED.fullmatch(workflow.key or "")):
            return None
        ledger, name = self._store.ledger, schedule_stream(workflow.app, workflow.name)
        tail = (await ledger.read({name: await ledger.before_last(name, 1)}))[name]
        return events.of_schedule(tail.facts[-1]) if tail.facts and not tail.fault else None

    async def _placed(
        self, app: str, stream: Stream[Workflow]
    ) -> tuple[list[_Placed], list[Stream[Workflow]]]:
        """Its runs, and the streams of the workflows that any of them was a part of."""
        (own,) = (await all_runs(self._store, [stream])).values()
        ids = dict.fromkeys(run.parent for run in own if run.parent)
        parents = {id: self._store.workflow(workflow_stream(app, id)) for id in ids}
        await self._store.read(parents.values())
        outer = await all_runs(self._store, parents.values())
        placed = {run: _Placed(run, run, "", _is_whole(run, stream)) for run in own}
        for id, parent in parents.items():
            nested = [run for run in own if run.parent == id]
            for run, place in zip(nested, runs.placed(nested, outer[parent.name]), strict=True):
                if place:
                    placed[run] = _Placed(run, *place, _is_whole(place[0], parent))
        return list(placed.values()), list(parents.values())

    async def _account(
        self,
        app: str,
        status: Status,
        keys: dict[str, Stream[Key]],
        placed: Sequence[_Placed] = (),
        workflows: Sequence[Stream[Workflow]] = (),
    ) -> Account:
        """That of the first of the workflows, or else of the one effect."""
        hidden = await self._secrets(keys, placed)
        found = (key.state.find(id) for id, key in keys.items())
        effects = [secrets.shown(effect, hidden) for effect in found if effect]
        tails = await tails_of(self._store, [*workflows[:1], *keys.values()])
        untrusted = {id for id, key in keys.items() if key.fault or tails[key.name].fault}
        told = {
            one.id: events.of_effect(one, tails[keys[id].name].facts, hidden, id not in untrusted)
            for id, effect in ((effect.id, effect) for effect in effects)
            for one in filter(None, (effect, effect.undo))
        }
        wanted = placed[-1].own.resources if placed else ()
        names = (*wanted, *(effect.resource for effect in effects if effect.resource))
        named = {name: self._store.named(resource_stream(app, name)) for name in names}
        await self._store.read(named.values())
        resources = [await self._queue(name, stream) for name, stream in named.items()]
        streams: list[Stream[Any]] = [*workflows, *keys.values(), *named.values()]
        faults = [fault for _, fault in await faults_in(self._catalogue, dict.fromkeys(streams))]
        # This process may have verified a record before it was altered.
        faults += (t.fault for s in streams if not s.fault and (t := tails.get(s.name)) and t.fault)
        account = Account(
            "effect",
            app,
            _shown_status(status, hidden),
            effects[0].args if effects else None,
            effects,
            told,
            resources,
            list(dict.fromkeys(faults)),
            untrusted,
            {name: tail.head.log_id for name, tail in tails.items()},
            self._store.lease.now(),
        )
        return _with_runs(account, placed, tails[workflows[0].name], hidden) if placed else account

    async def _secrets(self, keys: dict[str, Stream[Key]], placed: Sequence[_Placed]) -> Secrets:
        nearby, own = Nearby(self._store), [run.own for run in placed[-1:]]
        await nearby.read([*own, *(key.state for key in keys.values())])
        effects = [(await nearby.informed(key.state)).find(id) for id, key in keys.items()]
        return secrets.of(*filter(None, effects), *[await nearby.informed(one) for one in own])

    async def _queue(self, name: str, stream: Stream[Resource]) -> Queue:
        """A claim that only outlasted its effects stays on record until it is in someone's way."""
        if stream.fault:
            return Queue(name, [], [], trusted=False)
        resource = stream.state
        keys = {id: self._store.key(id) for c in resource.holders.values() for id in c.lingers}
        await self._store.read(keys.values())
        now, over = self._store.lease.now().earliest, set()
        for id, key in keys.items():
            if (effect := key.state.find(id)) and effect.resolved:
                free = steps.frees_resource_at(effect)
                over |= {id} if free is not None and free <= now else set()
        claims = resource.holders.items()
        holders = (party for party, c in claims if not (c.lingers and over.issuperset(c.lingers)))
        return Queue(name, list(map(_id_of, holders)), list(map(_id_of, resource.queue)))


async def tails_of(store: Store, streams: Iterable[Stream[Any]]) -> dict[str, Tail]:
    """Verifies each stream anew, and gives the records that its present state was made from."""
    heads = {stream.name: stream.head.log_id for stream in streams}
    tails = await store.ledger.read(dict.fromkeys(heads, Head()))
    return {
        name: tail._replace(facts=tail.facts[: max(0, len(tail.facts) - newer)])
        for name, tail in tails.items()
        for newer in [max(0, tail.head.log_id - heads[name])]
    }


def _is_whole(run: Workflow, stream: Stream[Workflow]) -> bool:
    return run.finished or not stream.fault


def _with_runs(account: Account, placed: Sequence[_Placed], tail: Tail, hidden: Secrets) -> Account:
    status, facts = account.status, _by_run(tail.facts)
    standing = {
        effect.id: left
        for effect in account.effects
        if account.trusts(effect) and (left := sharing.residue(effect))
    }
    found: list[Run] = []
    for number, (own, outer, part, whole) in enumerate(placed):
        outline = Outline(secrets.shown_workflow(outer, hidden), part, whole)
        told = events.of_workflow(facts[number] if number < len(facts) else (), hidden)
        if own is placed[-1].own:
            state, residue = status.state, list(status.residue)
        else:
            state = own.phase
            residue = [standing[id] for id in outline.effect_ids if id in standing]
        taken = awaited.masked_signals(Awaited(own, outer, part).taken(), hidden)
        found.append(Run(secrets.shown_workflow(own, hidden), state, outline, told, residue, taken))
    by_id = {item.effect_id: item for run in found for item in run.residue}
    status = replace(status, residue=tuple(by_id.values()))
    args = found[-1].workflow.args
    return replace(account, kind="workflow", status=status, args=args, runs=found)


def _by_run(facts: Sequence[Fact]) -> list[list[Fact]]:
    """Signals that came before the first run belong to it."""
    found = runs.split(facts)
    if found[1:] and found[0][0].record.kind == "signalled":
        found[:2] = [found[0] + found[1]]
    return found


def _shown_status(status: Status, hidden: Secrets) -> Status:
    text = hidden.text
    return replace(
        status,
        result=hidden.value(status.result),
        cause=status.cause and text(status.cause),
        residue=tuple(replace(item, reason=text(item.reason)) for item in status.residue),
        exposed=tuple(replace(e, reactions=tuple(map(text, e.reactions))) for e in status.exposed),
        waits=awaited.masked_waits(status.waits, hidden),
        signals=awaited.masked_signals(status.signals, hidden),
    )


def _id_of(party: str) -> str:
    run = workflow_of(party)
    return run[0] if run else party.removeprefix(CALL)
