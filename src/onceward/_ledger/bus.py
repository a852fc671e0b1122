"""The bus's statements, which say where to look. What is found there is verified before use."""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from .._core.records.plain import BUS
from .connection import Line
from .payload import Payloads
from .sql import SQL


class Arrival(NamedTuple):
    """What came from outside and cannot be verified. It only claims a producer and destination."""

    id: str
    kind: str
    producer: str
    destination: str
    reason: str
    since: float = 0.0


class Room(NamedTuple):
    name: str
    most: int  # arrivals
    most_bytes: int


def indexed_apps(app: str | None, inboxes: Collection[str]) -> list[str] | None:
    """What the index calls an app and its inboxes. None stands for the whole ledger."""
    return None if app is None else [app, *(BUS + name for name in list(inboxes))]


async def reap(line: Line) -> int:
    """Frees what expired leases hold, of every app, and says how many streams that was."""
    return int((await line.once(SQL["reap"]))[0][0])


class Index:
    """Each of these raises `Unavailable` when the database is away."""

    def __init__(self, line: Line, payloads: Callable[[], Payloads]) -> None:
        self._line, self._payloads = line, payloads

    async def claim(
        self, destination: str, claimer: int | str, seconds: float, most: int, suspect: int
    ) -> list[tuple[str, int, int]]:
        """Streams, each with its lost claims and the epoch. A named `claimer` gets a new lease."""
        epoch, holder = (None, claimer) if isinstance(claimer, str) else (claimer, None)
        values = {"inbox": BUS + destination, "epoch": epoch, "holder": holder}
        limits = {"seconds": seconds, "most": most, "suspect": suspect}
        return await self._line.once(SQL["claim"], {**values, **limits})

    async def put_off(self, streams: Sequence[str], epoch: int, seconds: float | None) -> None:
        """Gives claims up, and lists the messages as held. With None they do not come due."""
        values = {"streams": list(streams), "epoch": epoch, "seconds": seconds}
        await self._line.once(SQL["put_off"], values)

    async def give_back(self, streams: Sequence[str], epoch: int) -> None:
        await self._line.once(SQL["give_back"], {"streams": list(streams), "epoch": epoch})

    async def come_back(self, stream: str, epoch: int, seconds: float) -> None:
        """Gives a claim up for so long. That is no hold."""
        values = {"stream": stream, "epoch": epoch, "seconds": seconds}
        await self._line.once(SQL["come_back"], values)

    async def is_claimed_by(self, stream: str, epoch: int, holder: str) -> bool:
        values = {"stream": stream, "epoch": epoch, "holder": holder}
        return bool(await self._line.once(SQL["claimed_by"], values))

    async def open_lease(self, holder: str, seconds: float) -> int:
        rows = await self._line.once(SQL["open_held_lease"], {"holder": holder, "seconds": seconds})
        return int(rows[0][0])

    async def renew_lease(self, epoch: int, holder: str, seconds: float) -> bool:
        values = {"epoch": epoch, "holder": holder, "seconds": seconds}
        return bool(await self._line.once(SQL["renew_held_lease"], values))

    async def reap(self) -> int:
        return await reap(self._line)

    async def held(self, destinations: Collection[str] | None) -> list[tuple[str, float]]:
        inboxes = None if destinations is None else [BUS + name for name in destinations]
        return await self._line.once(SQL["held_on_bus"], {"inboxes": inboxes})

    async def unnoticed(
        self, apps: list[str] | None, seconds: float, most: int
    ) -> tuple[dict[str, str], datetime | None]:
        """Streams that may have a new hold, each with its app, and the mark that they now bear."""
        statement = SQL["unnoticed_in_apps" if apps else "unnoticed_in_ledger"]
        rows = await self._line.once(statement, {"apps": apps, "seconds": seconds, "most": most})
        return {stream: app for stream, app, _ in rows}, rows[0][2] if rows else None

    async def noticed(
        self, apps: list[str] | None, again: Mapping[str, float], mark: datetime | None
    ) -> None:
        """Says when to look at each again, unless it has changed since it got that mark."""
        values = {"streams": list(again), "again": list(again.values()), "mark": mark}
        await self._line.once(SQL["noticed_in_apps" if apps else "noticed_in_ledger"], values)

    async def producers(self) -> list[str]:
        return [stream for (stream,) in await self._line.once(SQL["producers"])]

    async def unfinished(self, after: str = "") -> list[str]:
        """The streams of all messages that wait or are held, by name."""
        rows = await self._line.once(SQL["unfinished_messages"], {"after": after})
        return [stream for (stream,) in rows]

    async def note_sender(self, producer: str, place: str, most: int) -> None:
        """Keeps the `most` places from which it has sent last."""
        values = {"producer": producer, "place": place, "most": most}
        await self._line.once(SQL["note_sender"], values)

    async def is_sender(self, producer: str, place: str) -> bool:
        return bool(await self._line.once(SQL["is_sender"], {"producer": producer, "place": place}))

    async def hold_arrival(
        self, arrival: Arrival, body: bytes, room: Room, share: str
    ) -> Literal["new", "again"] | None:
        """None if there is no room."""
        hidden = {"body": self._payloads().encrypted(body), "reason": self._hidden(arrival.reason)}
        values = {**arrival._asdict(), **hidden, **room._asdict(), "share": share}
        rows = await self._line.once(SQL["hold_arrival"], {**values, "room": room.name})
        held: Literal["new", "again"] | None = rows[0][0]
        return held

    async def arrivals(self) -> list[Arrival]:
        found = (Arrival(*row) for row in await self._line.once(SQL["arrivals"]))
        opened = self._payloads().or_as_it_is
        return [one._replace(reason=opened(one.reason.encode()).decode()) for one in found]

    def _hidden(self, reason: str) -> str:
        return self._payloads().encrypted(reason.encode()).decode()

    async def due_arrivals(self, kinds: Collection[str], most: int) -> list[tuple[str, str, bytes]]:
        rows = await self._line.once(SQL["due_arrivals"], {"kinds": list(kinds), "most": most})
        return [(id, kind, self._payloads().or_as_it_is(body)) for id, kind, body in rows]

    async def explain_arrival(self, id: str, reason: str) -> None:
        await self._line.once(SQL["explain_arrival"], {"id": id, "reason": self._hidden(reason)})

    async def drop_arrivals(self, ids: Collection[str]) -> int:
        return len(await self._line.once(SQL["drop_arrivals"], {"ids": list(ids)}))

    async def spend_nonce(self, nonce: str, until: float) -> bool:
        """False if it has been spent before."""
        return bool(await self._line.once(SQL["spend_nonce"], {"nonce": nonce, "until": until}))
