"""Finds what waits for a person, a page at a time. Only that page's streams are read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ..._app.values import schemas
from ..._bus import admin as messages
from ..._bus.accounts import masked
from ..._bus.revoked import Revoked
from ..._bus.session import BusCommands, BusHost
from ..._core.effect.key import Key
from ..._core.effect.state import BARE, Effect
from ..._core.messaging.message import Message, is_arrival_id, is_message_id, message_stream
from ..._core.records.identity import (
    LONGEST_ID,
    effect_id_in,
    effect_stream,
    is_workflow,
    shorten,
    workflow_stream,
)
from ..._core.records.types import Now
from ..._core.safety.holds import Hold
from ..._core.workflow.state import Workflow
from ..._ledger.inbox import MOST_COUNTED, Pile, Place
from ..._ops.boundary import BEHIND_OTHERS, NAMING_OTHERS, Boundary
from ..._runtime.admin import flow
from ..._runtime.admin.flow import Leadup as Leadup
from ..._runtime.admin.nearby_secrets import Nearby
from ..._runtime.admin.seen import Seen
from ..._runtime.admin.status_queries import PAGE, merge
from ..._runtime.session.commands import command
from ..._runtime.stream import Draft, Stream
from ..._runtime.worker import Worker

MOST_READS = 4  # for one page, where streams that the index lists turn out to have no hold
MOST_WORKFLOWS = 5  # that are shown with an effect which they share
MOST_FOUND = 100
UNSEEN = Seen((), "", "")  # of what no stream that can be trusted tells
ON_BUS = ("message:", "lane:", "producer:")
UNKNOWN_TYPES = schemas.ToolTypes()
NO_BOUNDARY = Boundary()


@dataclass(frozen=True, slots=True)
class Item:
    """A hold, with the verified states that it was told from. Nothing in these is masked."""

    hold: Hold
    stream: str
    now: Now
    seen: Seen = UNSEEN
    app: str = ""
    key: Key | None = None
    own: Workflow | None = None  # the workflow whose own hold it is
    workflows: Mapping[str, Workflow] = field(default_factory=dict)  # that asked for the effect
    message: Message | None = None
    listed: datetime | None = None  # when it entered the inbox, which is what orders a page
    types: schemas.ToolTypes = UNKNOWN_TYPES  # of its effect
    closed: frozenset[str] = frozenset()  # its workflows that reach beyond the operator's limits
    leadup: Leadup = flow.NOTHING  # to an approval

    @property
    def effect(self) -> Effect | None:
        return self.key.find(self.hold.effect_id) if self.key else None

    @property
    def original(self) -> Effect | None:
        """What its effect undoes, if that is an undo."""
        return self.key.undone_by(effect) if self.key and (effect := self.effect) else None


class Filter(NamedTuple):
    what: str = ""
    tool: str = ""
    app: str = ""

    def admits(self, pile: Pile) -> bool:
        facts = (pile.what, pile.tool, pile.app)
        return all(asked in ("", fact) for asked, fact in zip(self, facts, strict=True))


class Page(NamedTuple):
    items: list[Item]
    more: Place | None = None  # what the next page comes after


class InboxSession(BusCommands):
    """Make one for each request, since it keeps the tools' types that it has read."""

    def __init__(self, host: BusHost, boundary: Boundary = NO_BOUNDARY) -> None:
        super().__init__(host)
        self._boundary = boundary
        self._types: dict[tuple[str, str, bool], schemas.ToolTypes] = {}

    @command
    async def piles(self, worker: Worker) -> list[Pile]:
        limits, found = self._boundary.limits, []
        for pile in await self._ledger.piles.all():
            if limits.covers(pile.app):
                found.append(pile)
            elif pile.what == "message" or limits.has_app(pile.app):
                own = await self._places(worker, [pile], Place(), MOST_COUNTED + 1)
                found += [pile._replace(height=len(own))] if own else []
        return found

    async def _places(
        self, worker: Worker, piles: Sequence[Pile], after: Place, most: int
    ) -> list[Place]:
        """The oldest that are within the limits."""
        limits = self._boundary.limits
        if all(limits.covers(pile.app) for pile in piles):
            return await self._ledger.piles.oldest(piles, after, most)
        piles = [pile for pile in piles if not (limits.tenants and pile.what == "message")]
        found: list[Place] = []
        while len(found) < most:
            places = await self._ledger.piles.oldest(piles, after, MOST_COUNTED)
            own = await self._boundary.within(worker.store, (place.stream for place in places))
            found += (place for place in places if place.stream in own)
            if len(places) < MOST_COUNTED:
                break
            after = places[-1]
        return found[:most]

    @command
    async def holds_in(self, worker: Worker, names: Sequence[str]) -> dict[str, list[Hold]]:
        on_bus = [name for name in names if name.startswith(ON_BUS)]
        found = await worker.desk.holds_of(sorted(set(names) - set(on_bus)))
        found |= await messages.MessageAdmin(self._bus).holds_of(on_bus)
        return {stream.name: holds for stream, holds in found.items()}

    @command
    async def search(
        self, worker: Worker, id: str, piles: Sequence[Pile], after: Place, size: int
    ) -> Page:
        """Those with this id, or of this revoked producer. With neither, a page of the piles."""
        if not (name := id.strip()):
            return await self._page(worker, piles, after, size)
        items = await self._called(worker, id) or await self._called(worker, name)
        if self._boundary.limits.covers(name) and (revoked := await Revoked.named(self._bus, name)):
            page = await self._left_by(worker, revoked, after.stream, size)
            return page if after.stream else Page(items + page.items, page.more)
        return Page(items)

    async def _left_by(self, worker: Worker, revoked: Revoked, after: str, size: int) -> Page:
        """Also its messages that no worker has come upon yet, which the index does not list."""
        ids = await self._boundary.within(worker.store, (a.id for a in await revoked.arrivals()))
        names = sorted(id for id in ids if id > after)
        async for streams in revoked.messages(after):
            names += (stream.name for stream in streams)
            if len(names) > size:
                break
        more = Place(datetime.fromtimestamp(0, UTC), names[size - 1]) if names[size:] else None
        return Page(await self._items(worker, names[:size]), more)

    async def _page(self, worker: Worker, piles: Sequence[Pile], after: Place, size: int) -> Page:
        """Oldest first. A stream's items are never split between two pages."""
        items: list[Item] = []
        for _ in range(MOST_READS):
            room = size - len(items)
            places = await self._places(worker, piles, after, room + 1)
            since = {place.stream: place.since for place in places[:room]}
            items += (
                _dated(item, since[item.stream]) for item in await self._items(worker, list(since))
            )
            if len(places) <= room:
                return Page(items)
            after = places[room - 1]
            if len(items) >= size:
                break
        return Page(items, after)

    @command
    async def oldest(self, worker: Worker, app: str | None, most: int) -> list[Hold]:
        piles = list(filter(Filter(app=app or "").admits, await self._ledger.piles.all()))
        found: dict[tuple[str, ...], Hold] = {}
        after: Place | None = Place()
        while after and len(found) < most:
            items, after = await self._page(worker, piles, after, min(PAGE, most - len(found)))
            for item in items:
                merge(found, item.hold, item.hold.since.timestamp())
        return list(found.values())[:most]

    async def _called(self, worker: Worker, id: str) -> list[Item]:
        """Those of an effect, as we or its provider name it, of a message, or of a workflow."""
        if effect_id := effect_id_in(id):
            key = worker.store.key(effect_id)
            await worker.store.read([key])
            held_on = await worker.desk.held_on(key, effect_id, whole=False)
            return await self._items(worker, [key.name, *(stream.name for stream in held_on)])
        if is_message_id(id) or is_arrival_id(id):
            return await self._items(worker, [message_stream(id) if is_message_id(id) else id])
        id = shorten(id, LONGEST_ID)
        names = [workflow_stream(app, id) for app in await self._ledger.apps_with(id)]
        names = sorted(await self._boundary.within(worker.store, names))
        streams = [worker.store.workflow(name) for name in names]
        await worker.store.read(streams)
        for workflow in (stream.state for stream in streams):
            ids = filter(None, [workflow.waits_for, *reversed(workflow.effect_ids)])
            names += map(effect_stream, ids)
        return await self._items(worker, list(dict.fromkeys(names))[:MOST_FOUND])

    async def _items(self, worker: Worker, names: Sequence[str]) -> list[Item]:
        """Of these streams and arrivals, in their order."""
        found: dict[str, list[Item]] = {name: [] for name in names}
        on_bus = [name for name in names if name.startswith(ON_BUS)]
        now = worker.store.lease.now()
        for arrival in await self._bus.index.arrivals() if any(map(is_arrival_id, names)) else ():
            if arrival.id in found:
                found[arrival.id] = [Item(messages.of_arrival(arrival), arrival.id, now)]
        held = await messages.MessageAdmin(self._bus).holds_of(on_bus)
        stamps = {stream: Seen.of(Draft(now, 0), [stream], "") for stream in held}
        for stream, (message, holds, _) in (await masked(worker.store, held)).items():
            seen = stamps[stream]
            found[stream.name] = [Item(h, stream.name, now, seen, message=message) for h in holds]

        rest = (name for name in names if name not in on_bus and not is_arrival_id(name))
        streams = [worker.store.named(name) for name in rest]
        await worker.store.read(streams)
        members = [m for stream in streams for m in self._members(stream.state).values()]
        await worker.store.read(members)
        nearby = await worker.desk.nearby(streams)
        for stream in streams:
            found[stream.name] = await self._items_of(worker, stream, nearby)
        own = [await self._within(worker, item) for items in found.values() for item in items]
        return [await self._with_leadup(worker, await self._typed(item)) for item in own if item]

    items = command(_items)

    async def _within(self, worker: Worker, item: Item) -> Item | None:
        """Without what it tells of work outside the limits. None if it is outside them itself."""
        boundary, store, hold = self._boundary, worker.store, item.hold
        if boundary.limits.covers(item.message.letter.producer if item.message else item.app):
            return item
        subject = item.effect or item.own
        if not (subject and boundary.limits.covers(item.app, subject.tenant)):
            return None
        if item.own and not await boundary.has_all_of(store, item.own):
            return None
        outside = await boundary.outside(store, item.app, hold.workflow_ids)
        hold = replace(hold, workflow_ids=tuple(w for w in hold.workflow_ids if w not in outside))
        if hold.kind in NAMING_OTHERS:
            hold = replace(hold, reason=BEHIND_OTHERS, action="")
        closed = [id for id, w in item.workflows.items() if not await boundary.has_all_of(store, w)]
        return replace(item, hold=hold, closed=frozenset(closed))

    async def _with_leadup(self, worker: Worker, item: Item) -> Item:
        if item.hold.kind != "approval" or item.closed or not item.effect:
            return item
        return replace(item, leadup=await flow.around(worker.store, item.app, item.effect))

    async def _typed(self, item: Item) -> Item:
        if not (item.key and (effect := item.effect)):
            return item
        name = item.app, (item.original or effect).contract.tool, bool(item.original)
        if name not in self._types:
            published = self._ledger.tool_types.read
            self._types[name] = await schemas.of_effect(published, item.key, effect.id)
        return replace(item, types=self._types[name])

    def _members(self, key: object) -> dict[str, Stream[Workflow]]:
        if not isinstance(key, Key):
            return {}
        asked = (m for e in key if not key.undone_by(e) for m in e.members)
        ids = [id for id in dict.fromkeys(asked) if not id.startswith(BARE)][:MOST_WORKFLOWS]
        return {id: self._bus.store.workflow(workflow_stream(key.app, id)) for id in ids}

    async def _items_of(self, worker: Worker, stream: Stream[Any], nearby: Nearby) -> list[Item]:
        """Begins again if a stream moves on meanwhile, so that words and stamp never differ."""
        while True:
            head, items = stream.head, []
            for hold in await worker.desk.as_last_read(stream, nearby):
                items.append(await self._item(worker, stream, hold, nearby))
            if stream.head == head:
                return items

    async def _item(self, worker: Worker, stream: Stream[Any], hold: Hold, nearby: Nearby) -> Item:
        if hold.kind == "bad_seal":
            app = getattr(stream.state, "app", "")
            return Item(hold, stream.name, worker.store.lease.now(), app=app)
        key = worker.store.key(hold.effect_id) if hold.effect_id else None
        if key and key is not stream:
            await worker.store.read([key])
        draft = await worker.desk.as_it_stands(key)
        own = stream if is_workflow(stream.name) else None
        seen = Seen.of(draft, list(filter(None, (key, own))), hold.effect_id)
        workflow = own.state if own else None  # taken with `seen`, before anything is awaited
        state = await nearby.informed(draft.state(key)) if key else None
        effect = state and state.find(hold.effect_id)
        workflows = {
            id: member.state
            for id, member in self._members(state).items()
            if effect and id in effect.members and not member.fault
        }
        app, workflow = stream.state.app, workflow and await nearby.informed(workflow)
        return Item(hold, stream.name, draft.now, seen, app, state, workflow, workflows)


def _dated(item: Item, indexed: datetime) -> Item:
    """Only the index knows since when a seal has been bad."""
    hold, indexed = item.hold, indexed.astimezone(UTC)
    if hold.kind == "bad_seal":
        hold = replace(hold, since=min(indexed, hold.since))
    return replace(item, hold=hold, listed=indexed)
