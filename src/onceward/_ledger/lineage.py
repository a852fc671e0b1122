"""Whether this is still the database that acknowledged the ledger's writes.

The ledger notes the cluster, database and timeline that it lives in, which gives a restore or a
promotion away. Any other new run of the server may be a restore too, unless somebody vouches for
it: a process that outlived the change, and finds its own last writes, or else the witnesses.
"""

import time
from collections import deque
from typing import Any, NamedTuple

from .._core.records.types import Examination, Head
from .attendance import SURELY_KEPT_AFTER, Attendance
from .connection import Line
from .sql import SQL
from .testimony import Testimony, lacks

RESTORED = "the ledger was restored or copied into another database"
PROMOTED = "a standby was promoted, or a backup recovered, and no worker can vouch for it"
ASYNCHRONOUS = "a standby was promoted that commits had not waited for"
ROLLED_BACK = "writes that the database had acknowledged are gone"
UNVOUCHED = "the server was restarted or restored, and no worker or witness can vouch for it"


class Origin(NamedTuple):
    """A row of `onceward.origin`, or what it would be now."""

    place: str
    timeline: str | None  # None where the server does not tell
    synchronous: bool


class _Renewal(NamedTuple):
    at: float
    expires: float


class _Departure(NamedTuple):
    """What this process knows of a server that it has left."""

    synchronous: bool
    lease_kept: bool | None  # whether the next one has its renewals; None if it had no lease


def moved(noted: Origin | None, now: Origin) -> str | None:
    """Why the ledger may have lost records, as far as one who has not been there can tell."""
    if noted is None:
        return None
    # The last part is missing for a role that may not read it, which is no sign of a move.
    if any(a != b for a, b in zip(noted.place.split(), now.place.split(), strict=False)):
        return RESTORED
    if noted.timeline and now.timeline and noted.timeline != now.timeline:
        return PROMOTED if noted.synchronous else ASYNCHRONOUS
    return None


def doubt(cause: str | None, found: Testimony, site: str | None) -> str | None:
    """What is left of `cause`, which is PROMOTED or none, once the witnesses have been heard."""
    if not found.changed:
        return cause
    # A new timeline is often a recovery, which can also lose a host that was then between visits.
    if found.complete and (cause is None or found.sites == {site}):
        return None
    return cause or UNVOUCHED


def origins(row: Any) -> tuple[Origin | None, Origin]:
    """What the `origin` statement says that the ledger has noted, and what is so now."""
    return Origin(*row[:3]) if row[0] else None, Origin(*row[3:6])


class Lineage:
    """A footing is a server's, followed by what else makes a worker look again: see the SQL."""

    def __init__(self, line: Line, attendance: Attendance) -> None:
        self._line = line
        self._attendance = attendance
        self._known: Origin | None = None  # when this process last examined it
        self._examined: tuple[Origin, str, Testimony] | None = None  # with its server
        self._adopted = ""  # the server
        self._setbacks = 0  # renewals that were found gone, and that no examination has weighed
        self._weighed = 0  # those of them that the examination under way knows of
        self._server = ""  # of the latest renewal
        self._synchronous = False
        self._epoch = 0
        self._renewals: deque[_Renewal] = deque()  # the first is sure to have been kept
        self._written: dict[str, tuple[float, str, Head]] = {}  # the last, by server
        self._left: list[_Departure] = []  # that no examination has weighed yet

    def wrote(self, footing: str, stream: str, head: Head) -> None:
        self._written[_server(footing)] = (time.monotonic(), stream, head)

    async def witness(self, footing: str, stream: str, head: Head) -> None:
        """A write to a server that this process has not vetted lets nothing be sent."""
        if _server(footing) == self._adopted:
            await self._attendance.wrote(stream, head)

    def footing(self, renewed_on: str) -> str:
        return f"{renewed_on}|back" if self._setbacks else renewed_on

    def expires(self, epoch: int | None) -> float:
        """Until when that lease was last extended, as far as this process knows."""
        return self._renewals[-1].expires if self._renewals and epoch == self._epoch else 0.0

    @property
    def renewal(self) -> tuple[int, float, bool]:
        """For `onceward.append`, which lets nothing be sent from a ledger that lacks it."""
        return self._epoch or 0, self.expires(self._epoch), bool(self._setbacks)

    def went_back(self) -> None:
        """A renewal is gone. A mere crash can lose one, so this only calls for an examination."""
        self._setbacks += 1

    def renewed(self, row: Any, asked: int | None) -> None:
        """Takes a row of the statement that opens or renews the lease `asked`."""
        epoch, _, footing, expires, before = row
        server, now, renewals = _server(footing), time.monotonic(), self._renewals
        if self._server not in ("", server):
            ours = asked == self._epoch and bool(renewals)
            kept = (before is not None and before >= renewals[0].expires) if ours else None
            self._left.append(_Departure(self._synchronous, kept))
        elif before is None and self.expires(asked):
            self.went_back()
        if epoch != self._epoch or server != self._server:
            renewals.clear()
            if asked and epoch and before:
                renewals.append(_Renewal(now, before))
        self._server, self._synchronous, self._epoch = server, _is_synchronous(footing), epoch
        if epoch:
            renewals.append(_Renewal(now, expires))
        while len(renewals) > 1 and renewals[1].at <= now - SURELY_KEPT_AFTER:
            renewals.popleft()
            # A later renewal stands for it now, and the write itself may be pruned one day.
            if server in self._written and self._written[server][0] < renewals[0].at - 1:
                del self._written[server]

    def ended(self, epoch: int) -> None:
        if epoch == self._epoch:
            self._renewals.clear()

    async def examine(self, decisive: bool) -> Examination | None:
        """None until the lease, too, has been renewed on the server that answers now."""
        left, attendance, self._weighed = list(self._left), self._attendance, self._setbacks
        found = await attendance.hear(others=self._known is None or bool(left or self._weighed))
        (row,) = await self._line.patiently(SQL["origin"], {})
        (noted, now), since, footing = origins(row), row[6], row[7]
        if (server := _server(footing)) != self._server or left != self._left:
            return None
        kept = all(departure.lease_kept is not False for departure in left)
        loss = self._loss(noted, now, left, kept and await self._writes_are_there(server))
        occasion = server
        if loss in (None, PROMOTED) and found.lost:
            if not (loss or left or found.changed):
                occasion = f"{server} {found.settled}"  # one run can be put back more than once
            loss = ROLLED_BACK
        elif loss == PROMOTED or not (loss or attendance.name in found.last_at_work):
            loss = doubt(loss, found, attendance.site)
        self._examined = (now, server, found)
        doubtful = loss in (PROMOTED, UNVOUCHED)
        if doubtful and not (attendance.sends or decisive):
            self._examined, loss, doubtful = None, None, False
        elif doubtful:
            await attendance.vouch(found)
        return Examination(footing, occasion, loss, since, doubtful, witnessed=len(left))

    def _loss(
        self, noted: Origin | None, now: Origin, left: list[_Departure], kept: bool
    ) -> str | None:
        by_ledger, by_memory = moved(noted, now), moved(self._known, now)
        if RESTORED in (by_ledger, by_memory):
            return RESTORED
        if not kept:
            return ROLLED_BACK
        if not (by_memory and left and noted and self._known):
            return by_ledger or by_memory
        if not all(departure.synchronous for departure in left):
            return ASYNCHRONOUS
        was_there = noted.timeline == self._known.timeline and all(d.lease_kept for d in left)
        return None if was_there else by_ledger

    async def _writes_are_there(self, server: str) -> bool:
        writes = (write for other, write in self._written.items() if other != server)
        records = [(stream, *head, self._attendance.kept) for _, stream, head in writes]
        return not await lacks(self._line.patiently, records)

    async def adopt(self, examination: Examination) -> bool:
        """Takes the database as it was examined, once any loss is on record, if it still is so."""
        if not self._examined:
            self._setbacks, self._weighed = self._setbacks - self._weighed, 0
            return True
        (origin, server, found), attendance = self._examined, self._attendance
        # A process that has only just come knows nothing of the time before it came.
        stayed = self._known is not None and not examination.witnessed
        values = origin._asdict() | {"server": server, "stayed": stayed}
        await self._line.patiently(SQL["adopt_origin"], values)
        if attendance.sends or attendance.name or examination.loss:
            if not await attendance.stamp(found, durably=bool(examination.loss)):
                return False
            await attendance.sign(self._line.patiently, self._epoch)
        self._known, self._adopted = origin, server
        self._setbacks, self._weighed = self._setbacks - self._weighed, 0
        del self._left[: examination.witnessed]
        kept = (server, self._server)
        self._written = {s: write for s, write in self._written.items() if s in kept}
        return True


def _server(footing: str) -> str:
    return footing.partition("|")[0]


def _is_synchronous(footing: str) -> bool:
    return footing.split("|")[1] == "synchronous"
