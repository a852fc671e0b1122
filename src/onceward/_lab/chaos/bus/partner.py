"""A remote producer whose envelopes are repeated, forged and reordered on their way in."""

import asyncio
import contextlib
import json
import time
import uuid
from collections import Counter

from ...._app.host import Host
from ...._bus.intake import Intake
from ...._bus.producers import Producers
from ...._bus.session import BusCommands
from ...._core.errors import Conflict, Held, Unavailable
from ...._core.messaging import wire
from ...._core.records.envelope import SCHEMA_VERSION, Envelope
from ...._runtime.session.commands import command
from .journal import ACKNOWLEDGED, Journal
from .plan import DESTINATION, Item, Kind, line

REPEATED, FORGED, REORDERED, STALE = FAULTS = (
    "envelope repeated",
    "envelope forged",
    "envelope out of turn",
    "envelope of a replaced session",
)
PAUSE = 0.08

_NAME = "partner"
_REAL, _FAKE, _LATE = (
    Item("remote", Kind.REMOTE),
    Item("forged", Kind.FORGED),
    Item("late", Kind.FENCED),
)
_LINE = line("remote-ordered", Kind.REMOTE_ORDERED, 3)
ITEMS = (_REAL, _FAKE, _LATE, *_LINE)


class Partner(BusCommands):
    """`wrong` says of each envelope that got an answer it should not have, what that was."""

    def __init__(self, host: Host, journal: Journal) -> None:
        super().__init__(host)
        self.injected: Counter[str] = Counter()
        self.wrong: list[str] = []
        self._journal = journal

    async def enrol(self) -> None:
        self._credential = await Producers(self._host).add(_NAME, [DESTINATION], [], "chaos")
        self._intake = Intake(self._bus)

    async def run(self) -> None:
        mine = self._credential
        real = mine.seal(self._envelope(_REAL))
        fake = self._envelope(_FAKE)._replace(effect_id=real.effect_id)
        chain: list[Envelope] = []
        for item in _LINE:
            envelope = self._envelope(item, epoch=2, log_id=len(chain) + 1)
            chain.append(mine.seal(envelope, chain[-1].payload_digest if chain else None))
        steps = (
            (_FAKE, mine._replace(key=bytes(32)).seal(fake), FORGED),  # first, under the real key
            (_REAL, real, None),
            (_LINE[0], chain[0], None),
            (_LINE[2], chain[2], REORDERED),
            (_REAL, real, REPEATED),
            (_LINE[1], chain[1], None),
            (_LATE, mine.seal(self._envelope(_LATE, epoch=1)), STALE),
            (_LINE[2], chain[2], None),
            (_LINE[0], chain[0], REPEATED),
        )
        for item, envelope, fault in steps:
            await asyncio.sleep(PAUSE)
            answer, sound = await self._offer(envelope), fault in (None, REPEATED)
            while sound and isinstance(answer, Held):  # as it may be while the database is away
                await asyncio.sleep(PAUSE)
                answer = await self._offer(envelope)
            self.injected.update([fault] if fault else [])
            if isinstance(answer, Envelope) != sound:
                said = "a receipt" if isinstance(answer, Envelope) else f'"{answer}"'
                self.wrong.append(f"{item.name} ({fault or 'sound'}) got {said}.")
            elif isinstance(answer, Envelope) and not mine.verifies(
                answer, envelope.payload_digest
            ):
                self.wrong.append(f"The receipt for {item.name} does not verify.")
            if fault != REORDERED:
                self._journal.note(ACKNOWLEDGED, item.name)

    def _envelope(self, item: Item, epoch: int = 0, log_id: int = 1) -> Envelope:
        return Envelope(
            event_id=str(uuid.uuid4()),
            effect_id=item.name,
            log_id=log_id,
            producer_id=_NAME,
            schema_version=SCHEMA_VERSION,
            session_epoch=epoch,
            destination=DESTINATION,
            route_status=wire.ORDERED if epoch else wire.MESSAGE,
            issued_at=time.time_ns() // 1000,
            payload_digest="",
            payload=json.dumps(item._asdict()).encode(),
        )

    @command
    async def _receive(self, _: object, envelope: Envelope) -> Envelope:
        return await self._intake.receive(wire.dump(envelope))

    async def _offer(self, envelope: Envelope) -> Envelope | Held | Conflict:
        while True:
            with contextlib.suppress(Unavailable):
                try:
                    return await self._receive(envelope)
                except (Held, Conflict) as refusal:
                    return refusal
            await asyncio.sleep(PAUSE)
