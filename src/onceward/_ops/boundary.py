"""The apps and tenants that an operator is limited to, and which work lies within them.

Only verified records say whose work it is. A message belongs to the app, remote producer or source
of webhooks that sent it, and to no tenant. An arrival only claims a sender, so it is nobody's.
"""

from collections import OrderedDict
from collections.abc import Awaitable, Iterable
from typing import Any, NamedTuple

from .._core.effect.key import Key
from .._core.effect.state import BARE, Effect
from .._core.messaging.message import Message, is_arrival_id
from .._core.records.identity import effect_id_in, effect_stream, workflow_stream
from .._core.workflow.state import Workflow
from .._runtime.admin.status_queries import PAGE
from .._runtime.session.commands import Commands, Host, command
from .._runtime.store import Store
from .._runtime.stream import Stream
from .._runtime.worker import Worker
from .ledger import Account

MOST_KNOWN = 200_000
NAMING_OTHERS = ("resource", "dependency", "deadlock")  # kinds of holds and causes
BEHIND_OTHERS = "It waits for other work, and goes on by itself once that has ended."


class Limits(NamedTuple):
    """Work must be of one of the apps, if any is named, and likewise of one of the tenants."""

    apps: tuple[str, ...] = ()
    tenants: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.apps or self.tenants)

    def has_app(self, app: str) -> bool:
        return not self.apps or app in self.apps

    def covers(self, app: str, tenant: str | None = None) -> bool:
        """With no tenant, this also says whether they cover all of the app."""
        return self.has_app(app) and (not self.tenants or tenant in self.tenants)

    def __str__(self) -> str:
        named = (("app", self.apps), ("tenant", self.tenants))
        return "; ".join(f"{what}{'s' * (len(n) > 1)} {', '.join(n)}" for what, n in named if n)


class Owner(NamedTuple):
    app: str = ""
    tenant: str | None = None


class Owners:
    """Remembers whose streams are, so that a list need not read those of others each time."""

    def __init__(self) -> None:
        self._known: OrderedDict[str, Owner] = OrderedDict()

    async def of(self, store: Store, names: Iterable[str]) -> dict[str, Owner]:
        found = {name: self._known.get(name, Owner()) for name in names}
        new = [name for name, owner in found.items() if not (owner.app or is_arrival_id(name))]
        for start in range(0, len(new), PAGE):
            await store.read(streams := [store.named(name) for name in new[start : start + PAGE]])
            for stream in streams:
                found[stream.name] = owner = _owner(stream)
                if owner.tenant or (owner.app and not _may_get_tenant(stream)):
                    self._known[stream.name] = owner
        while len(self._known) > MOST_KNOWN:
            self._known.popitem(last=False)
        return found


def _owner(stream: Stream[Any]) -> Owner:
    state = stream.state
    if isinstance(state, Message):
        return Owner(state.letter.producer)
    subject = state.latest if isinstance(state, Key) else state
    return Owner(getattr(state, "app", ""), getattr(subject, "tenant", None))


def _may_get_tenant(stream: Stream[Any]) -> bool:
    state = stream.state
    return bool(stream.fault) or (isinstance(state, Workflow) and state.phase == "new")


class Boundary(NamedTuple):
    limits: Limits = Limits()
    owners: Owners = Owners()

    async def within(self, store: Store, names: Iterable[str]) -> set[str]:
        """Those of these streams and arrivals that lie within the limits."""
        if not self.limits:
            return set(names)
        found = await self.owners.of(store, names)
        return {name for name, owner in found.items() if owner.app and self.limits.covers(*owner)}

    async def outside(self, store: Store, app: str, ids: Iterable[str]) -> frozenset[str]:
        """Of the workflows and calls that work within the limits names, those that are not."""
        if self.limits.covers(app):
            return frozenset()
        workflows = {id: workflow_stream(app, id) for id in ids}
        calls = {id: effect_stream(id) for id in workflows if effect_id_in(id) == id}
        own = await self.within(store, [*workflows.values(), *calls.values()])
        return frozenset(id for id in workflows if not {workflows[id], calls.get(id)} & own)

    async def has_all_of(self, store: Store, workflow: Workflow) -> bool:
        """Whether it is within the limits, and no part of it is another tenant's."""
        app, allowed = workflow.app, {None, *self.limits.tenants}
        if self.limits.covers(app) or not self.limits.covers(app, workflow.tenant):
            return self.limits.covers(app)
        kin = filter(None, (workflow.parent, *(part.id for part in workflow.parts.all.values())))
        effects = await self.owners.of(store, map(effect_stream, workflow.effect_ids))
        return (
            all(owner.app and owner.tenant in allowed for owner in effects.values())
            and all(staged.request.tenant in allowed for staged in workflow.staged.values())
            and not await self.outside(store, app, kin)
        )


class BoundarySession(Commands):
    def __init__(self, host: Host, boundary: Boundary) -> None:
        super().__init__(host)
        self._boundary, self._limits = boundary, boundary.limits

    @command
    def within(self, worker: Worker, names: Iterable[str]) -> Awaitable[set[str]]:
        return self._boundary.within(worker.store, names)

    @command
    def outside(self, worker: Worker, app: str, ids: Iterable[str]) -> Awaitable[frozenset[str]]:
        return self._boundary.outside(worker.store, app, ids)

    @command
    async def tells_only_of_own(self, worker: Worker, account: Account) -> bool:
        """An effect with no tenant counts as a workflow's own until others share it."""
        runs = [run.workflow for run in account.runs]
        causes = [run.cause for run in runs]
        causes += (part.cause for run in runs for part in run.parts.all.values())
        named = [id for effect in account.effects if not effect.tenant for id in askers(effect)]
        named += (one.on for run in account.runs for one in run.outline.dependencies())
        return not (
            account.faults
            or any(cause.get("kind") in NAMING_OTHERS for cause in causes if cause)
            or any(e.tenant not in (None, *self._limits.tenants) for e in account.effects)
            or any(id.startswith(BARE) for id in named)
            or await self._boundary.outside(worker.store, account.app, named)
            or not all([await self._boundary.has_all_of(worker.store, run) for run in runs])
        )


def askers(effect: Effect) -> tuple[str, ...]:
    return (effect.sender, *effect.members)
