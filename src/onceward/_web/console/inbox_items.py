"""Finds what waits for a person, a page at a time. Only that page's streams are read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ..._app.values import schemas
from ..._bus import admin as messages
from ..._bus.accounts import masked
from ..._bus.bus import Bus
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
from ..._ledger.inbox import Pile, Place
from ..._runtime.admin.nearby_secrets import Nearby
from ..._runtime.admin.seen import Seen
from ..._runtime.admin.status_queries import PAGE, merge
from ..._runtime.stream import Draft, Stream
from ..._runtime.worker import Worker

MOST_READS = 4  # for one page, where streams that the index lists turn out to have no hold
MOST_WORKFLOWS = 5  # that are shown with an effect which they share
MOST_FOUND = 100
UNSEEN = Seen((), "", "")  # of what no stream that can be trusted tells
UNKNOWN_TYPES = schemas.ToolTypes()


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


class Reader:
    def __init__(self, worker: Worker, bus: Bus) -> None:
        self._store, self._desk, self._bus = worker.store, worker.desk, bus
        self.piles = bus.ledger.piles
        self._types: dict[tuple[str, str, bool], schemas.ToolTypes] = {}

    async def search(self, id: str, piles: Sequence[Pile], after: Place, size: int) -> Page:
        """Those with this id if one is given, and else a page of the piles."""
        if id.strip():
            return Page(await self.called(id) or await self.called(id.strip()))
        return await self.page(piles, after, size)

    async def page(self, piles: Sequence[Pile], after: Place, size: int) -> Page:
        """Oldest first. A stream's items are never split between two pages."""
        items: list[Item] = []
        for _ in range(MOST_READS):
            room = size - len(items)
            places = await self.piles.oldest(piles, after, room + 1)
            since = {place.stream: place.since for place in places[:room]}
            items += (_dated(item, since[item.stream]) for item in await self.items(list(since)))
            if len(places) <= room:
                return Page(items)
            after = places[room - 1]
            if len(items) >= size:
                break
        return Page(items, after)

    async def oldest(self, app: str | None, most: int) -> list[Hold]:
        piles = list(filter(Filter(app=app or "").admits, await self.piles.all()))
        found: dict[tuple[str, ...], Hold] = {}
        after: Place | None = Place()
        while after and len(found) < most:
            items, after = await self.page(piles, after, min(PAGE, most - len(found)))
            for item in items:
                merge(found, item.hold, item.hold.since.timestamp())
        return list(found.values())[:most]

    async def called(self, id: str) -> list[Item]:
        """Those of an effect, as we or its provider name it, of a message, or of a workflow."""
        if effect_id := effect_id_in(id):
            key = self._store.key(effect_id)
            await self._store.read([key])
            held_on = await self._desk.held_on(key, effect_id)
            return await self.items([key.name, *(stream.name for stream in held_on)])
        if is_message_id(id) or is_arrival_id(id):
            return await self.items([message_stream(id) if is_message_id(id) else id])
        names = await self.piles.workflows_called(shorten(id, LONGEST_ID))
        streams = [self._store.workflow(name) for name in names]
        await self._store.read(streams)
        for workflow in (stream.state for stream in streams):
            ids = filter(None, [workflow.waits_for, *reversed(workflow.effect_ids)])
            names += map(effect_stream, ids)
        return await self.items(list(dict.fromkeys(names))[:MOST_FOUND])

    async def items(self, names: Sequence[str]) -> list[Item]:
        """Of these streams and arrivals, in their order."""
        found: dict[str, list[Item]] = {name: [] for name in names}
        on_bus = [name for name in names if name.startswith(("message:", "lane:", "producer:"))]
        now = self._store.lease.now()
        for arrival in await self._bus.index.arrivals() if any(map(is_arrival_id, names)) else ():
            if arrival.id in found:
                found[arrival.id] = [Item(messages.of_arrival(arrival), arrival.id, now)]
        held = await messages.MessageAdmin(self._bus).holds_of(on_bus)
        stamps = {stream: Seen.of(Draft(now, 0), [stream], "") for stream in held}
        for stream, (message, holds, _) in (await masked(self._store, held)).items():
            seen = stamps[stream]
            found[stream.name] = [Item(h, stream.name, now, seen, message=message) for h in holds]

        rest = (name for name in names if name not in on_bus and not is_arrival_id(name))
        streams = [self._store.named(name) for name in rest]
        await self._store.read(streams)
        members = [m for stream in streams for m in self._members(stream.state).values()]
        await self._store.read(members)
        nearby = await self._desk.nearby(streams)
        for stream in streams:
            found[stream.name] = await self._items_of(stream, nearby)
        return [await self._typed(item) for items in found.values() for item in items]

    async def _typed(self, item: Item) -> Item:
        if not (item.key and (effect := item.effect)):
            return item
        name = item.app, (item.original or effect).contract.tool, bool(item.original)
        if name not in self._types:
            published = self._bus.ledger.tool_types.read
            self._types[name] = await schemas.of_effect(published, item.key, effect.id)
        return replace(item, types=self._types[name])

    def _members(self, key: object) -> dict[str, Stream[Workflow]]:
        if not isinstance(key, Key):
            return {}
        asked = (m for e in key if not key.undone_by(e) for m in e.members)
        ids = [id for id in dict.fromkeys(asked) if not id.startswith(BARE)][:MOST_WORKFLOWS]
        return {id: self._store.workflow(workflow_stream(key.app, id)) for id in ids}

    async def _items_of(self, stream: Stream[Any], nearby: Nearby) -> list[Item]:
        """Begins again if a stream moves on meanwhile, so that words and stamp never differ."""
        while True:
            head, items = stream.head, []
            for hold in await self._desk.as_last_read(stream, nearby):
                items.append(await self._item(stream, hold, nearby))
            if stream.head == head:
                return items

    async def _item(self, stream: Stream[Any], hold: Hold, nearby: Nearby) -> Item:
        if hold.kind == "bad_seal":
            app = getattr(stream.state, "app", "")
            return Item(hold, stream.name, self._store.lease.now(), app=app)
        key = self._store.key(hold.effect_id) if hold.effect_id else None
        if key and key is not stream:
            await self._store.read([key])
        draft = await self._desk.as_it_stands(key)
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
