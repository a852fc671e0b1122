"""The ledger as one operator may see and change it. A route has no other way to the runtime.

What lies outside their limits is answered like what does not exist.
"""

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import NamedTuple, TypeVar

from starlette.exceptions import HTTPException

from ..._app.exports import Exports, Plan, Scope, Subject
from ..._bus import accounts as messages
from ..._bus.session import BusCommands
from ..._core.effect.state import BARE, Effect
from ..._core.errors import Invalid
from ..._core.messaging.message import is_message_id, message_stream
from ..._core.reconcile.findings import Finding
from ..._core.records.identity import effect_id_in, effect_stream, shorten
from ..._core.records.plain import BUS
from ..._core.safety.brakes import Brakes
from ..._core.safety.holds import Hold
from ..._files.export import Export
from ..._ledger.overview import Begun, Holds, Place, Queued, Traffic
from ..._ops.boundary import (
    BEHIND_OTHERS,
    NAMING_OTHERS,
    Boundary,
    BoundarySession,
    Limits,
    Owners,
    askers,
)
from ..._ops.brakes import BrakeSession
from ..._ops.find.finder import Finder, caveats
from ..._ops.find.found import Found, Match
from ..._ops.ledger import Account, LedgerSession
from ..._ops.progress import Progress, Trail, Unfinished
from ..._ops.session import OperatorSession
from ..._ops.surveys import Surveys
from ..._runtime.session import Seen
from ..api.site import Site
from .inbox_items import MOST_WORKFLOWS, InboxSession, Item

T = TypeVar("T")

LISTED_AT_ONCE = 500
MOST_LISTINGS = 4  # for one page, where most of the work is that of others


class Shown(NamedTuple):
    account: Account
    outside: frozenset[str] = frozenset()  # ids that it has, and that no page may show


class Summary(NamedTuple):
    """All that is shown of work whose records also tell of others."""

    app: str
    id: str
    state: str
    effects: list[Effect]  # those that are within the limits


@dataclass(frozen=True, slots=True)
class Views:
    _site: Site
    _surveys: Surveys
    _owners: Owners = field(default_factory=Owners)

    def within(self, limits: Limits) -> "View":
        return View(self._site, self._surveys, Boundary(limits, self._owners))


class View(BusCommands):
    def __init__(self, site: Site, surveys: Surveys, boundary: Boundary) -> None:
        super().__init__(site)
        self._surveys, self._boundary, self._limits = surveys, boundary, boundary.limits
        self._bounds = BoundarySession(self._host, boundary)

    def _require_all_of(self, app: str, what: str) -> None:
        if not self._limits.covers(app):
            raise HTTPException(403, f"{what} reaches beyond your limits: {self._limits}.")

    async def brakes(self) -> Brakes:
        """A quarantine stops everybody's work, so everybody is told that there is one."""
        brakes = await BrakeSession(self._host).brakes()
        if not self._limits:
            return brakes
        shown = Brakes()
        shown.paused = {t: pause for t, pause in brakes.paused.items() if self._limits.covers(t[0])}
        if quarantine := brakes.quarantine:
            cause = "an operator with no limits can say why"
            shown.quarantine = quarantine._replace(cause=cause, released=())
        return shown

    async def resume(self, app: str, tool: str, by: str) -> None:
        self._require_all_of(app, "Resuming that tool")
        await BrakeSession(self._host).resume(app, tool, by)

    def inbox(self) -> InboxSession:
        return InboxSession(self._host, self._boundary)

    def deciding(self, item: Item) -> OperatorSession:
        """For one of the choices that an item of `inbox` offers."""
        return OperatorSession(self._host, item.app, item.seen)

    def unfinished(self, item: Item) -> Awaitable[Unfinished]:
        return Progress(self._host).unfinished(item.app, item.hold.workflow_ids[:MOST_WORKFLOWS])

    def progress(self, trail: Trail) -> Awaitable[str]:
        """Of a decision that was made under these limits."""
        return Progress(self._host).of(trail)

    async def last_decider(self, id: str) -> str | None:
        if not (is_message_id(id) or effect_id_in(id)):
            return None
        name = message_stream(id) if is_message_id(id) else effect_stream(id)
        return (
            await Progress(self._host).last_decider(id)
            if await self._bounds.within([name])
            else None
        )

    async def apps_with(self, id: str) -> list[str]:
        apps = filter(self._limits.has_app, await LedgerSession(self._host).apps_with(id))
        return [app for app in apps if not await self._bounds.outside(app, [id])]

    async def message(self, id: str) -> messages.Account:
        account = await self._found(id, LedgerSession(self._host).message(id))
        sender = account.message.letter.producer if account.message else ""
        if not self._limits.covers(sender):
            raise _not_found(id)
        return account

    async def work(self, id: str, app: str | None) -> Shown | Summary:
        """A workflow or an effect."""
        account = await self._found(id, LedgerSession(self._host).account(id, app))
        if self._limits.covers(account.app):
            return Shown(account)
        subject = account.workflow or next(iter(account.effects), None)
        if not (subject and self._limits.covers(account.app, subject.tenant)):
            raise _not_found(id)
        if not await self._bounds.tells_only_of_own(account):
            own = [e for e in account.effects if e.tenant in self._limits.tenants]
            return Summary(account.app, account.status.id, account.status.state, own)
        named = [id for queue in account.resources for id in (*queue.held_by, *queue.waiting)]
        named += (id for e in account.effects for id in askers(e) if not id.startswith(BARE))
        ids = {"", *(effect.id for effect in account.effects)}
        holds = tuple(
            replace(hold, reason=BEHIND_OTHERS, effect_id="")
            if hold.kind in NAMING_OTHERS or hold.effect_id.removesuffix("u") not in ids
            else hold
            for hold in account.status.holds
        )
        account = replace(account, status=replace(account.status, holds=holds))
        return Shown(account, await self._bounds.outside(account.app, named))

    async def _found(self, id: str, account: Awaitable[T]) -> T:
        try:
            return await account
        except Invalid as error:
            raise _not_found(id) if self._limits else HTTPException(404, str(error)) from None

    async def steering(self, app: str, id: str, seen: Seen | None = None) -> OperatorSession:
        """For a signal to that workflow, or its abort."""
        if not self._limits.covers(app):
            work = await self.work(id, app)
            if isinstance(work, Summary) or not work.account.workflow:
                self._require_all_of(app, "That work")
        return OperatorSession(self._host, app, seen)

    async def begun(
        self, before: Place | None, app: str | None, state: str | None, most: int
    ) -> tuple[list[tuple[Begun, Match | None]], Place | None]:
        rows, next = await self._begun(before, app, state, most)
        summaries = await Finder(self._host).summaries([(row.stream, row.id) for row in rows])
        return list(zip(rows, summaries, strict=True)), next

    async def _begun(
        self, before: Place | None, app: str | None, state: str | None, most: int
    ) -> tuple[list[Begun], Place | None]:
        if not self._limits:
            return await self._surveys.begun(before, app, state, most)
        if app and not self._limits.has_app(app):
            return [], None
        app = app or (self._limits.apps[0] if len(self._limits.apps) == 1 else None)
        found: list[Begun] = []
        for _ in range(MOST_LISTINGS):
            rows, before = await self._surveys.begun(before, app, state, LISTED_AT_ONCE)
            own = await self._bounds.within(
                [row.stream for row in rows if self._limits.has_app(row.app)]
            )
            found += (row for row in rows if row.stream in own)
            if len(found) > most:
                return found[:most], Place(found[most - 1].at, found[most - 1].stream)
            if not (before and before.stream):
                return found, before
        # The place is a part of the next page's address, so it must not name the work of others.
        return found, before and Place(before.at + timedelta(microseconds=1))

    async def find(self, text: str, app: str | None, limit: int) -> tuple[Found, list[str]]:
        """With what was not searched, in words."""
        found = await Finder(self._host).find(
            text, app, limit, lambda match: self._limits.covers(match.app, match.tenant)
        )
        if not self._limits:
            return found, caveats(found)
        matches = []
        for match in found.matches:
            outside = await self._bounds.outside(match.app, match.workflow_ids)
            own = tuple(id for id in match.workflow_ids if id not in outside)
            matches.append(replace(match, workflow_ids=own))
        told = ["Some work could not be searched, and it may be yours."] * bool(caveats(found))
        return Found(tuple(matches), found.more), told

    async def figures(
        self, period: int, ages: Sequence[float]
    ) -> tuple[Traffic, list[Holds], Mapping[str, list[Hold]], list[Queued]]:
        """They are counted from the index, which knows apps, but neither tenants nor senders."""
        if self._limits.tenants:
            raise HTTPException(403, "The overview counts the work of all tenants together.")
        traffic, holds, queued = await self._surveys.figures(period, ages)
        has_app = self._limits.has_app
        own = await self._bounds.within(
            [h.stream for h in holds if h.stream and h.app.startswith(BUS)]
        )
        holds = [row for row in holds if has_app(row.app) or row.stream in own]
        found = await self.inbox().holds_in([row.stream for row in holds if row.stream])
        traffic = traffic._replace(attempts=[row for row in traffic.attempts if has_app(row.app)])
        return traffic, holds, found, [row for row in queued if has_app(row.app)]

    def now(self) -> Awaitable[float]:
        return Exports(self._host).now()

    async def subjects(self) -> list[tuple[str, Subject]]:
        named = await Exports(self._host).subjects(None)
        return [(name, subject) for name, subject in named if self._limits.has_app(subject.app)]

    async def plan(self, export: Export, scope: Scope) -> Plan:
        limits = self._limits
        if len(limits.tenants) == 1:
            scope = scope._replace(tenant=scope.tenant or limits.tenants[0])
        if limits and not (scope.app and limits.covers(scope.app, scope.tenant)):
            raise Invalid(f"Choose a tool, and any tenant, within your limits: {limits}.")
        plan = await Exports(self._host).plan(export, scope)
        if limits.tenants and (untrusted := plan.reading.untrusted):
            told = "Work with a bad seal was left out, and it may be yours."
            plan = plan._replace(notes=[told if untrusted[0] in n else n for n in plan.notes])
        return plan

    def apply(self, plan: Plan, by: str) -> Awaitable[list[Finding]]:
        """Takes a plan that was made under these limits."""
        return Exports(self._host).apply(plan, by)


def _not_found(id: str) -> HTTPException:
    return HTTPException(404, f"Nothing within your limits has the id {shorten(id)!r}.")
