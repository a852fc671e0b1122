"""Reads the ledger for a person: all about one id, or the health or history of every stream."""

import asyncio
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from .._core import history, holds, secrets, sharing, steps
from .._core.effect import BARE, Effect
from .._core.envelope import VAULT_AWAY
from .._core.errors import Invalid, Unavailable
from .._core.identity import effect_id_in, resource_stream, shorten, workflow_stream
from .._core.key import Key
from .._core.pruned import FORGOTTEN, PRUNED, archived
from .._core.records import Head, Impossible, Now, Write
from .._core.resource import CALL, Resource, workflow_of
from .._core.workflow import Workflow
from .desk import Status
from .ports import Ledger
from .store import Store, Stream
from .worker import Worker

PAGE = 100
STEP = 500  # records of one stream at a time: a lane grows for as long as it is used

_NO_HISTORY = ("message:", "lane:", "producer:", "series:", FORGOTTEN)  # these tell of no effect


class Catalogue(Protocol):
    """The ledger's queries that a worker has no need of."""

    def stepwise(self, most: int) -> Ledger: ...

    async def apps_with(self, workflow_id: str) -> list[str]: ...

    async def stream_names(self, after: str, most: int) -> list[str]: ...

    async def indexed(self, streams: Sequence[str]) -> set[str]: ...

    async def faults(self, stream: str, step: int) -> list[str]: ...

    async def places(self, heads: Mapping[str, Head]) -> dict[str, tuple[int, str | None]]: ...


class Line(NamedTuple):
    """Who has a resource and who waits for it: workflows, and the effects of calls outside any."""

    name: str
    held_by: list[str]
    waiting: list[str]


@dataclass(frozen=True, slots=True)
class Account:
    """A workflow or an effect. Where there are `faults`, only as far as its records verify.

    It is for showing: every secret in it is masked.
    """

    kind: str
    app: str
    status: Status
    args: Any
    effects: list[Effect]
    resources: list[Line]  # that it uses or waits for, as they stand now
    faults: list[str]
    now: Now
    workflow: Workflow | None = None
    # The workflow whose stream has its requests, and the part of that which it is.
    outermost: Workflow | None = None
    part: str = ""


class Page(NamedTuple):
    """What was found in some streams."""

    last: str
    streams: int
    records: int
    faults: list[tuple[str, str]]  # each with its stream
    unindexed: list[str]
    reindexed: int
    heads: dict[str, Head]  # as far as each stream is verified


class Chapter(NamedTuple):
    """Our side of the history of some streams."""

    last: str
    streams: int
    events: list[history.Event]
    faults: list[tuple[str, str]]  # each with its stream, which is left out whole
    pruned: int  # streams whose earlier events are only in an archive


class Audit:
    def __init__(self, worker: Worker, catalogue: Catalogue) -> None:
        self._store = worker.store
        self._desk = worker.desk
        self._tasks = worker.tasks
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

    async def account(self, id: str, app: str | None) -> Account:
        return _masked(await self._whole(id, app))

    async def _whole(self, id: str, app: str | None) -> Account:
        if owner := await self.app_of(id, app):
            stream = self._store.workflow(workflow_stream(owner, id))
            await self._store.read([stream])
            if stream.head.log_id or stream.fault:
                return await self._of_workflow(owner, id, stream)
        if effect_id := effect_id_in(id):
            key = self._store.key(effect_id)
            await self._store.read([key])
            if key.fault:
                return await self._of_untrusted(effect_id, key, key.fault)
        return await self._of_effect(*await self._desk.effect(app, id, "workflow or effect"))

    async def _of_workflow(self, app: str, id: str, stream: Stream[Workflow]) -> Account:
        status = await self._desk.status(app, id)
        workflow, outer, part = stream.state, stream, ""
        ids, names = list(status.effect_ids), list(workflow.resources)
        if workflow.parent:
            outer = self._store.workflow(workflow_stream(app, workflow.parent))
            await self._store.read([outer])
            parts = outer.state.parts
            part = next(
                (name for name in reversed(list(parts.all)) if parts.all[name].id == id), ""
            )
            asks = (ask for ask in outer.state.asks.values() if part in parts.path(ask.part))
            ids = list(dict.fromkeys(ask.effect_id for ask in asks))
        keys = {effect_id: self._store.key(effect_id) for effect_id in ids}
        await self._store.read(keys.values())
        effects = [effect for name, key in keys.items() if (effect := key.state.find(name))]
        if workflow.parent and not workflow.finished:
            found = (await self._desk.status(app, workflow.parent)).holds
            status = replace(status, holds=(*status.holds, *found))
        streams: list[Stream[Any]] = [stream, outer, *keys.values()]
        account = await self._account(app, status, effects, streams, names)
        # A retry of the outermost workflow forgets the parts of its earlier run.
        outermost = outer.state if part or outer is stream else None
        return replace(
            account,
            kind="workflow",
            args=workflow.args,
            workflow=workflow,
            outermost=outermost,
            part=part,
        )

    async def _of_effect(self, key: Stream[Key], id: str) -> Account:
        status = await self._desk.status(None, id)
        effect = key.state[id]
        if not status.holds and not any(member.startswith(BARE) for member in effect.members):
            # Only a call outside any workflow commits or aborts by itself.
            status = Status(id, effect.state, status.result, status.cause)
        status = replace(status, exposed=tuple(filter(None, [sharing.exposure(effect)])))
        return await self._account(key.state.app, status, [effect], [key])

    async def _of_untrusted(self, id: str, key: Stream[Key], fault: str) -> Account:
        hold = holds.of_fault(fault, id, (), self._store.lease.now().earliest)
        status, effects = Status(id, "held", holds=(hold,)), filter(None, [key.state.find(id)])
        return await self._account(key.state.app, status, list(effects), [key])

    async def _account(
        self,
        app: str,
        status: Status,
        effects: list[Effect],
        streams: list[Stream[Any]],
        wanted: Sequence[str] = (),
    ) -> Account:
        """That of the first effect. `wanted` names resources beside those of the effects."""
        names = (*wanted, *(effect.resource for effect in effects if effect.resource))
        named = {name: self._store.named(resource_stream(app, name)) for name in names}
        await self._store.read(named.values())
        faults = await self._faults(dict.fromkeys((*streams, *named.values())))
        resources = [await self._line(name, stream.state) for name, stream in named.items()]
        args, now = effects[0].args if effects else None, self._store.lease.now()
        return Account("effect", app, status, args, effects, resources, [f for _, f in faults], now)

    async def _line(self, name: str, resource: Resource) -> Line:
        """A claim that only outlasted its effects stays on record until it is in someone's way."""
        keys = {id: self._store.key(id) for c in resource.holders.values() for id in c.lingers}
        await self._store.read(keys.values())
        now, over = self._store.lease.now().earliest, set()
        for id, key in keys.items():
            if (effect := key.state.find(id)) and effect.resolved:
                free = steps.frees_resource_at(effect)
                over |= {id} if free is not None and free <= now else set()
        claims = resource.holders.items()
        holders = (party for party, c in claims if not (c.lingers and over.issuperset(c.lingers)))
        return Line(name, list(map(_id_of, holders)), list(map(_id_of, resource.queue)))

    async def _faults(self, streams: Iterable[Stream[Any]]) -> list[tuple[str, str]]:
        found = []
        for stream in streams:
            if first := stream.fault:
                # Records can all be well sealed, and still not add up.
                faults = await self._catalogue.faults(stream.name, STEP) or [first]
                found += [(stream.name, fault) for fault in faults]
        return found

    async def verify(self, after: str, reindex: bool) -> Page | None:
        """Checks the next streams by name that the log or the index knows; None past the last."""
        names = await self._catalogue.stream_names(after, PAGE)
        if not names:
            return None
        streams = await self._read_in_steps(names)
        faults = await self._faults(streams)
        require_vault([*(stream.fault for stream in streams), *(fault for _, fault in faults)])
        indexed = await self._catalogue.indexed(names)
        sound = [s for s in streams if reindex and s.head.log_id and not s.fault]
        await self._reindex(sound)
        return Page(
            names[-1],
            len(streams),
            sum(stream.head.log_id - archived(stream.state) for stream in streams),
            faults + _strays(names, streams),
            [name for name in names if name not in indexed],
            len(sound),
            {stream.name: stream.head for stream in streams},
        )

    async def _read_in_steps(self, names: list[str]) -> list[Stream[Any]]:
        """Into a store of its own, where nothing is taken as verified yet."""
        store = Store(self._catalogue.stepwise(STEP), self._store.lease, self._tasks)
        unfinished = streams = [store.named(name) for name in names]
        while before := {stream: stream.head.log_id for stream in unfinished}:
            await store.read(before)
            unfinished = [s for s, at in before.items() if not s.fault and s.head[0] - at >= STEP]
        return streams

    async def losses(self, heads: Mapping[str, Head]) -> list[tuple[str, str]]:
        """The streams that no longer hold these heads of a checkpoint, each with its fault.

        A seal covers all before it, so in a chain that verifies, one equal seal vouches for all.
        """
        places = await self._catalogue.places(heads)
        found = ((name, _loss(name, head, *places[name])) for name, head in heads.items())
        return [(name, fault) for name, fault in found if fault]

    async def now(self) -> float:
        """A time that no record written so far is later than."""
        await self._store.lease.held()
        return self._store.lease.now().latest

    async def history(
        self, after: str, app: str | None = None, until: float = math.inf
    ) -> Chapter | None:
        """The events of the next streams by name; None past the last.

        While work goes on, pass one `until` for all pages. Otherwise a workflow that is read late
        may have ended on outcomes that its effects, read earlier, did not have yet.
        """
        names = await self._catalogue.stream_names(after, PAGE)
        if not names:
            return None
        last, names = names[-1], [name for name in names if not name.startswith(_NO_HISTORY)]
        tails = await self._store.ledger.read(dict.fromkeys(names, Head()))
        require_vault(tail.fault for tail in tails.values())
        events: list[history.Event] = []
        streams, pruned, faults = 0, 0, []
        for name in names:
            facts, _, fault = tails[name]
            if app and facts and facts[0].record.body.get("app", app) != app:
                continue
            if fault:
                # The part that verifies could show an anomaly that the rest would clear.
                faults.append((name, fault))
                continue
            try:
                events += list(history.events(name, facts, until))
                streams += 1
                pruned += bool(facts) and facts[0].record.kind == PRUNED
            except Impossible as error:
                faults.append((name, f"{name} holds {error}"))
        return Chapter(last, streams, events, faults, pruned)

    async def _reindex(self, streams: list[Stream[Any]]) -> None:
        await asyncio.gather(*map(self._store.reindex, streams))
        # That a suspended workflow has been woken is written in the index alone. Its effect is
        # read after the row is in place, so an outcome is either seen here or wakes it itself.
        waiting = [
            (stream, id, self._store.key(id))
            for stream in streams
            if isinstance(stream.state, Workflow) and (id := stream.state.waits_for)
        ]
        await self._store.read(key for _, _, key in waiting)
        wakes = [s.name for s, id, key in waiting if (e := key.state.find(id)) and e.at_rest]
        wakes += [s.name for s in streams if isinstance(s.state, Workflow) and s.state.waiting]
        if wakes:
            lease = self._store.lease
            write = Write([], wakes, lease.now().earliest, lease.epoch, fenced=False)
            await self._store.ledger.append(write)


def _masked(account: Account) -> Account:
    workflow, outermost, status = account.workflow, account.outermost, account.status
    workflows = [w for w in (workflow, outermost) if w]
    staged = (item.request for w in workflows for item in w.staged.values())
    marked: list[secrets.Marked] = [*workflows, *staged, *account.effects]
    if not any(map(secrets.marks_of, marked)):
        return account
    found = secrets.of(*marked)
    effects = [secrets.shown(effect, found) for effect in account.effects]
    workflow = workflow and secrets.shown_workflow(workflow, found)
    cause = status.cause and found.text(status.cause)
    return replace(
        account,
        status=replace(status, result=found.value(status.result), cause=cause),
        args=workflow.args if workflow else effects[0].args,
        effects=effects,
        workflow=workflow,
        outermost=outermost and secrets.shown_workflow(outermost, found),
    )


def require_vault(faults: Iterable[str | None]) -> None:
    """Going on without it would only list every stream there is."""
    for fault in faults:
        if fault and fault.startswith(VAULT_AWAY):
            raise Unavailable(
                f"Stopped, as {fault}. That says nothing against the records. Run this again once "
                "the vault is back."
            )


def _loss(name: str, head: Head, last: int, seal: str | None) -> str | None:
    if seal == head.seal:
        return None
    if not last:
        return f"{name} is gone, and at the checkpoint it reached record {head.log_id}"
    if last < head.log_id:
        return f"{name} ends at record {last}, and at the checkpoint it reached {head.log_id}"
    return f"record {head.log_id} of {name} is not the one that the checkpoint saw"


def _id_of(party: str) -> str:
    run = workflow_of(party)
    return run[0] if run else party.removeprefix(CALL)


def _strays(names: list[str], streams: list[Stream[Any]]) -> list[tuple[str, str]]:
    """Names that no worker would ever read, and rows that stand for no record at all."""
    return [
        (name, f"{name} is no stream of this ledger")
        for name, stream in zip(names, streams, strict=True)
        if stream.name != name or not (stream.head.log_id or stream.fault)
    ]
