"""All that the ledger knows of one workflow or effect, for a person to read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._core import holds, secrets, sharing, steps
from .._core.effect import BARE, Effect
from .._core.errors import Invalid
from .._core.identity import effect_id_in, resource_stream, shorten, workflow_stream
from .._core.key import Key
from .._core.records import Now
from .._core.resource import CALL, Resource, workflow_of
from .._core.workflow import Workflow
from .desk import Status
from .nearby import Nearby
from .scan import Catalogue, faults_in
from .store import Stream
from .worker import Worker


class Queue(NamedTuple):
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
    resources: list[Queue]  # that it uses or waits for, as they stand now
    faults: list[str]
    now: Now
    workflow: Workflow | None = None
    # The workflow whose stream has its requests, and the part of that which it is.
    outermost: Workflow | None = None
    part: str = ""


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
        account, nearby = await self._whole(id, app), Nearby(self._store)
        keys = [self._store.key(effect.id) for effect in account.effects]
        await self._store.read(keys)
        await nearby.read([account.workflow, *(key.state for key in keys)])
        around: list[secrets.Marked] = [
            (await nearby.informed(key.state))[effect.id]
            for key, effect in zip(keys, account.effects, strict=True)
        ]
        if account.workflow:
            around.append(await nearby.informed(account.workflow))
        return _masked(account, secrets.of(*around))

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
        faults = await faults_in(self._catalogue, dict.fromkeys((*streams, *named.values())))
        resources = [await self._queue(name, stream.state) for name, stream in named.items()]
        args, now = effects[0].args if effects else None, self._store.lease.now()
        return Account("effect", app, status, args, effects, resources, [f for _, f in faults], now)

    async def _queue(self, name: str, resource: Resource) -> Queue:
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
        return Queue(name, list(map(_id_of, holders)), list(map(_id_of, resource.queue)))


def _masked(account: Account, nearby: secrets.Secrets) -> Account:
    workflow, outermost, status = account.workflow, account.outermost, account.status
    workflows = [w for w in (workflow, outermost) if w]
    staged = (item.request for w in workflows for item in w.staged.values())
    marked: list[secrets.Marked] = [*workflows, *staged, *account.effects]
    found = secrets.of(*marked) | nearby
    effects = [secrets.shown(effect, found) for effect in account.effects]
    workflow = workflow and secrets.shown_workflow(workflow, found)
    cause = status.cause and found.text(status.cause)
    residue = tuple(replace(item, reason=found.text(item.reason)) for item in status.residue)
    exposed = tuple(
        replace(item, reactions=tuple(map(found.text, item.reactions))) for item in status.exposed
    )
    status = replace(status, cause=cause, residue=residue, exposed=exposed)
    return replace(
        account,
        status=replace(status, result=found.value(status.result)),
        args=workflow.args if workflow else effects[0].args if effects else None,
        effects=effects,
        workflow=workflow,
        outermost=outermost and secrets.shown_workflow(outermost, found),
    )


def _id_of(party: str) -> str:
    run = workflow_of(party)
    return run[0] if run else party.removeprefix(CALL)
