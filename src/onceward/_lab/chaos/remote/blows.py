"""Deals a cycle's fault, aimed at an effect in flight.

The provider sits on a send, before or after applying it, until the fault has struck its agent or
the server. An agent that is to freeze with an order in hand does so by itself.
"""

import asyncio
import random
import time
from collections.abc import Container, Mapping
from typing import NamedTuple

from .. import terms
from ..blows import AIM, LONGEST_FREEZE
from ..client import Client
from ..crew import until
from ..plan import Call
from ..script import SPREAD
from .crew import Crew
from .plan import Blow, Draw

_MOST_PASSED = 24  # sends before the one that is aimed at, of about 45


class Dealt(NamedTuple):
    blow: Blow
    at: float
    pids: list[int]  # of the agents that it struck
    attempt: str | None = None  # whose order the frozen agent had in hand

    def started_late(self, said: Mapping[int, Container[str]]) -> bool:
        """`said` has the subjects of which each agent has spoken."""
        return bool(self.attempt) and f"started {self.attempt}" in said[self.pids[0]]

    def hit(self, calls: list[Call]) -> bool:
        return bool(self.attempt) or any(
            call.verb == "send"
            and call.pid in self.pids
            and call.arrived <= self.at <= (call.ended or self.at)
            for call in calls
        )


class Dealer:
    def __init__(self, draw: Draw, crew: Crew, provider: Client) -> None:
        self._draw, self._crew, self._provider = draw, crew, provider
        self._dice = random.Random(f"remote blows:{draw.script.seed}")

    async def deal(self) -> Dealt:
        """Returns once the fault is over."""
        if self._draw.blow is Blow.FROZEN_WITH_ORDER and (dealt := await self._ambush()):
            return dealt
        passed = self._dice.randrange(_MOST_PASSED)
        await until(lambda: len(self._provider.records().calls) >= passed, AIM + SPREAD, 0.05)
        await asyncio.to_thread(self._provider.stall, applied=self._dice.random() < 0.6)
        return await self._strike(await asyncio.to_thread(self._provider.caught, AIM))

    async def _strike(self, call: Call | None) -> Dealt:
        blow, crew = self._draw.blow, self._crew
        place = next((p for p, agent in crew.agents.items() if call and agent.pid == call.pid), 0)
        agent, link = crew.agents[place], crew.links[place]
        struck, at = [agent], time.monotonic()
        past_lease = terms.LEASE + self._dice.uniform(0.4, 1.5)
        match blow:
            case Blow.KILLED:
                agent.kill()
                self._provider.release()
                crew.start(place, call.order if call else None)
            case Blow.SERVER_KILLED:
                crew.server.kill()
                self._provider.release()
                struck = [*crew.agents.values()]
                await asyncio.sleep(self._dice.choice((0, past_lease)))
                await crew.serve()
            case Blow.FROZEN | Blow.FROZEN_WITH_ORDER:
                agent.freeze()
                await agent.frozen()
                blow, at = Blow.FROZEN, time.monotonic()
                self._provider.release()
                await asyncio.sleep(past_lease)
                agent.thaw()
            case _:
                link.fail(blow, hangs=self._dice.random() < 0.5)
                self._provider.release()
                await asyncio.sleep(past_lease)
                link.heal()
        return Dealt(blow, at, [agent.pid for agent in struck])

    async def _ambush(self) -> Dealt | None:
        """None if no order came."""
        kind = self._draw.ambushed
        sagas = (order for order in self._draw.script.orders if order.kind == kind)
        agent = self._crew.agents[max(sagas, key=lambda order: order.at).callers[0]]
        agent.freeze(kind)
        if not await until(lambda: "freezing" in agent.said, AIM + SPREAD):
            agent.freeze("never")
            if not await until(lambda: "freezing" in agent.said, terms.LEASE):
                return None
        await agent.frozen()
        dealt = Dealt(Blow.FROZEN_WITH_ORDER, time.monotonic(), [agent.pid], agent.said["freezing"])
        id = agent.said["freezing"].rpartition("#")[0]

        def is_overtaken() -> bool:
            return any(event.get("effect") == id for event in self._provider.records().events)

        await asyncio.sleep(2 * terms.LEASE)
        if kind == terms.LOOKUP:
            await until(is_overtaken, LONGEST_FREEZE, pause=0.2)
        agent.thaw()
        await asyncio.sleep(terms.LEASE)  # in which it would send
        return dealt
