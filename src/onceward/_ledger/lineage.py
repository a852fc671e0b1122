"""Whether this is still the database that acknowledged the ledger's writes.

The ledger notes the cluster, database and timeline that it lives in, which gives a restore or a
promotion away. A process that outlives the change is a witness besides: it knows whether commits
waited for a standby, and whether its own last writes are still there.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from .._core.records.pruned import marks_in, passed
from .._core.records.types import Examination, Head, Json
from .connection import Line
from .sql import SQL

# A renewal does not wait for the disk, so a mere crash can lose those of the last moments.
SURELY_KEPT_AFTER = 5.0

RESTORED = "the ledger was restored or copied into another database"
PROMOTED = "a standby was promoted, or a backup recovered, and no worker can vouch for it"
ASYNCHRONOUS = "a standby was promoted that commits had not waited for"
ROLLED_BACK = "writes that the database had acknowledged are gone"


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


def origins(row: Any) -> tuple[Origin | None, Origin]:
    """What the `origin` statement says that the ledger has noted, and what is so now."""
    return Origin(*row[:3]) if row[0] else None, Origin(*row[3:6])


class Lineage:
    """A footing is a server's, followed by what else makes a worker look again: see the SQL."""

    def __init__(self, line: Line, decode: Callable[[bytes], dict[str, Json]]) -> None:
        self._line, self._decode = line, decode
        self._known: Origin | None = None  # when this process last examined it
        self._examined: Origin | None = None
        self._server = ""  # of the latest renewal
        self._synchronous = False
        self._epoch = 0
        self._renewals: deque[_Renewal] = deque()  # the first is sure to have been kept
        self._written: dict[str, tuple[float, str, Head]] = {}  # the last, by server
        self._left: list[_Departure] = []  # that no examination has weighed yet

    def wrote(self, footing: str, stream: str, head: Head) -> None:
        self._written[_server(footing)] = (time.monotonic(), stream, head)

    def renewed(self, row: Any, asked: int | None) -> None:
        """Takes a row of the statement that opens or renews the lease `asked`."""
        epoch, _, footing, expires, before = row
        server, now, renewals = _server(footing), time.monotonic(), self._renewals
        if self._server not in ("", server):
            ours = asked == self._epoch and bool(renewals)
            kept = (before is not None and before >= renewals[0].expires) if ours else None
            self._left.append(_Departure(self._synchronous, kept))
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

    async def examine(self) -> Examination | None:
        """None until the lease, too, has been renewed on the server that answers now."""
        (row,) = await self._line.patiently(SQL["origin"], {})
        (noted, now), since, footing = origins(row), row[6], row[7]
        if (server := _server(footing)) != self._server:
            return None
        self._examined, left = now, list(self._left)
        kept = all(departure.lease_kept is not False for departure in left)
        loss = self._loss(noted, now, left, kept and await self._writes_are_there(server))
        return Examination(
            footing, server, loss, since, doubtful=loss == PROMOTED, witnessed=len(left)
        )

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
        for other, (_, stream, head) in list(self._written.items()):
            if other != server and not await self._has(stream, head):
                return False
        return True

    async def _has(self, stream: str, head: Head) -> bool:
        """Whether the record is there, or was until a prune took it."""
        values = {"stream": stream, "log_id": head.log_id, "seal": head.seal}
        if await self._line.patiently(SQL["has_record"], values):
            return True
        remainders = await self._line.patiently(SQL["remainder"], values)
        return any(passed(marks_in(self._decode(payload)), head) for (payload,) in remainders)

    async def adopt(self, examination: Examination) -> None:
        """Takes the database as it was examined, once any loss is on record."""
        if self._examined:
            # A process that has only just come knows nothing of the time before it came.
            stayed = self._known is not None and not examination.witnessed
            values = self._examined._asdict() | {"server": examination.server, "stayed": stayed}
            await self._line.patiently(SQL["adopt_origin"], values)
        self._known = self._examined
        del self._left[: examination.witnessed]
        kept = (examination.server, self._server)
        self._written = {s: write for s, write in self._written.items() if s in kept}


def _server(footing: str) -> str:
    return footing.partition("|")[0]


def _is_synchronous(footing: str) -> bool:
    return footing.split("|")[1] == "synchronous"
