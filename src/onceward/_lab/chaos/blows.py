"""Deals the faults of processes and of the database, aimed at effects in flight.

To aim a fault, the provider sits on a worker's request, before or after applying it, until the
fault has struck. In half of the cycles that is a request of a deal, up to the twelfth, so that
faults also meet commits and undos. A power cut takes the workers too, half of the time.

A fault counts as `in_flight` if the provider then had an unanswered send from a worker that it
struck. A lost COMMIT reply counts if the write recorded an attempt or its outcome, and a send after
a freeze always does. A fault of the provider counts if it met a send that was not dropped.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from ..._core.records.identity import effect_stream
from . import appends, terms
from .client import Client
from .crew import PATIENCE, Member, Team, until
from .database import Database
from .plan import Call
from .provider import operation
from .script import SPREAD, WORKERS, Blow, Order, Script

AIM = 1.5  # how long a blow waits for something to hit
LONGEST_FREEZE = 8.0

_ABOUT_AN_ATTEMPT = ("intent", "attempt", "observed")
_OF_ANY_WORKFLOW = ("intent", "intent", "observed", "observed", "committed")
_OF_DEALS = ("queued", "wrote", "ended", "read", "joined", "committing", "aborting", "verified")
_MOST_PASSED = 12  # sends of deals, so that a blow also meets their commits and undos


class Dealt(NamedTuple):
    blow: Blow
    at: float
    pids: list[int]
    amid_attempt: bool = False  # known to lie between an attempt's record and that of its outcome

    @property
    def frozen(self) -> list[int]:
        """The processes that it froze. They were so at its time."""
        return self.pids if self.blow in (Blow.WORKER_FROZEN, Blow.SEND_AFTER_FREEZE) else []

    def hit(self, calls: list[Call]) -> bool:
        """Whether one of the workers that it struck had an effect in flight."""
        return self.amid_attempt or self.met(calls)

    def met(self, calls: list[Call]) -> bool:
        return any(
            call.verb == "send"
            and call.pid in self.pids
            and call.arrived <= self.at <= (call.ended or self.at)
            for call in calls
        )


class Dealer:
    """Each method returns once its fault is over. Recovering from it is the runtime's job.

    `kinds` are the records to whose COMMIT it may lose the reply.
    """

    def __init__(
        self,
        script: Script,
        crew: Team,
        database: Database,
        provider: Client,
        kinds: tuple[str, ...] = _OF_ANY_WORKFLOW,
    ) -> None:
        self.dealt: list[Dealt] = []
        self._dice = random.Random(f"blows:{script.seed}")
        self._at_deals = bool(script.deals) and self._dice.random() < 0.5
        self._kinds = _OF_DEALS if self._at_deals else kinds
        self._crew, self._database, self._provider = crew, database, provider

    async def deal(self, blow: Blow) -> None:
        if self.dealt or not self._at_deals:
            await asyncio.sleep(self._dice.uniform(0, SPREAD / 2))
        place, everyone = self._dice.randrange(WORKERS), list(range(WORKERS))
        match blow:
            case Blow.WORKER_KILLED:
                await self._kill_worker()
            case Blow.WORKER_FROZEN:
                await self._freeze()
            case Blow.DATABASE_KILLED | Blow.POWER_CUT:
                await self._kill_database(blow, everyone)
            case Blow.DATABASE_CUT_OFF:
                await self._cut_off(self._dice.choice(([], everyone)))
            case Blow.COMMIT_REPLY_LOST:
                await self._lose_commit_reply(place)
            case _:
                raise ValueError(f"{blow} needs an order to aim at")

    @contextlib.asynccontextmanager
    async def _aimed(self) -> AsyncIterator[int]:
        """Inside, the provider sits on a request from the worker in this place, if any came."""
        applied, anyone = self._dice.random() < 0.6, self._dice.randrange(WORKERS)
        passed = self._dice.randrange(3 if self.dealt else _MOST_PASSED)
        aim = passed if self._at_deals else None
        await asyncio.to_thread(self._provider.stall, applied=applied, of_deals_after=aim)
        call = await asyncio.to_thread(self._provider.caught, AIM * (1 + self._at_deals))
        places = {member.pid: place for place, member in self._crew.members.items()}
        yield places.get(call.pid, anyone) if call else anyone
        await asyncio.to_thread(self._provider.release)

    def _note(self, blow: Blow, places: list[int], amid_attempt: bool = False) -> None:
        pids = [self._crew.members[place].pid for place in places]
        self.dealt.append(Dealt(blow, time.monotonic(), pids, amid_attempt))

    async def _kill_worker(self) -> None:
        async with self._aimed() as place:
            self._note(Blow.WORKER_KILLED, [place])
            self._crew.members[place].kill()
        await self._crew.fill()

    async def _freeze(self) -> None:
        async with self._aimed() as place:
            member = self._crew.members[place]
            member.freeze()
            await member.frozen()
            self._note(Blow.WORKER_FROZEN, [place])
        await self._thaw_later(member)

    async def _thaw_later(self, member: Member) -> None:
        await asyncio.sleep(terms.LEASE + self._dice.uniform(0.1, 1.5))
        member.thaw()

    async def thaw_sender(self) -> None:
        """Some worker freezes itself just before a send, and stays so past its lease."""
        await until(lambda: "freezing" in self._crew.said, PATIENCE)
        for place, member in self._crew.members.items():
            if "freezing" in member.said:
                await member.frozen()
                self._note(Blow.SEND_AFTER_FREEZE, [place], amid_attempt=True)
                await self._thaw_later(member)
                await until(lambda: "late reply" in self._crew.said, LONGEST_FREEZE)

    async def _kill_database(self, blow: Blow, everyone: list[int]) -> None:
        with_workers = blow is Blow.POWER_CUT and self._dice.random() < 0.5
        async with self._aimed():
            await asyncio.to_thread(self._database.kill)
            self._note(blow, everyone)
            if with_workers:
                self._crew.dismiss()
        if blow is Blow.POWER_CUT:
            await asyncio.to_thread(self._database.cut_power)
        await asyncio.sleep(self._dice.choice((0, terms.LEASE)))
        await asyncio.to_thread(self._database.cluster.start)
        await self._crew.fill()

    async def _cut_off(self, places: list[int]) -> None:
        """With no places, it is the worker that was caught."""
        silently = self._dice.random() < 0.3
        async with self._aimed() as caught:
            places = places or [caught]
            links = [self._crew.links[place] for place in places]
            for link in links:
                (link.go_silent if silently else link.sever)()
            self._note(Blow.DATABASE_CUT_OFF, places)
        await asyncio.sleep(self._dice.uniform(0.3, 2 * terms.LEASE))
        for link in links:
            link.restore()

    async def _lose_commit_reply(self, place: int) -> None:
        kind = self._dice.choice(self._kinds)
        how = "silent" if self._dice.random() < 0.2 else "closed"
        # If this worker has no such record left to write, any commit of any worker will do.
        aims = [(place, f'"{kind}"'), *((other, "onceward.append") for other in range(WORKERS))]
        for target, marker in aims:
            trap = self._crew.links[target].lose_reply(marker, how)
            await until(trap.answered.is_set, AIM / 2)
            trap.released.set()
            if records := appends.written(trap.request, trap.reply):
                amid_attempt = any(record.kind in _ABOUT_AN_ATTEMPT for record in records)
                self._note(Blow.COMMIT_REPLY_LOST, [], amid_attempt)
                return

    async def thaw_when_overtaken(self, order: Order) -> None:
        """The order's caller freezes itself. It sends once another worker has done so too."""
        member = self._crew.members[0]
        if not await until(lambda: "freezing" in member.said, LONGEST_FREEZE):
            member.kill()  # or it might yet freeze, with nobody to thaw it
            self._note(Blow.WORKER_KILLED, [0])
            await self._crew.fill()
            return
        await member.frozen()
        self._note(Blow.SEND_AFTER_FREEZE, [0], amid_attempt=True)

        def overtaken() -> bool:
            sent = operation(member.said["freezing"], order.id)
            return any(event.get("operation") == sent for event in self._provider.records().events)

        await asyncio.sleep(2 * terms.LEASE)
        if order.kind != terms.BLACK_BOX:
            await until(overtaken, LONGEST_FREEZE, pause=0.2)
        await asyncio.sleep(self._dice.uniform(0, 0.3))
        before = set(self._crew.acknowledged)
        member.thaw()
        await until(lambda: "late reply" in member.said, LONGEST_FREEZE)
        if before:  # plain retries record nothing
            await self._await_record(order, member.said["freezing"], before)

    async def _await_record(self, order: Order, tool: str, before: set[appends.Written]) -> None:
        """Or the deploy that follows could kill the worker before it has recorded its reply."""
        calls = self._provider.records().calls
        streams = {effect_stream(c.id) for c in calls if (c.tool, c.order) == (tool, order.id)}

        def is_recorded() -> bool:
            new = self._crew.acknowledged - before
            return any(record.kind == "observed" and record.stream in streams for record in new)

        await until(is_recorded, LONGEST_FREEZE, pause=0.1)
