"""A program under test: workflows that wait, on the public API alone."""

import asyncio
import random
import time
from datetime import UTC, datetime
from typing import Any

import onceward as ow

from .. import terms
from ..bus.journal import ACKNOWLEDGED, Journal
from ..provider import Request
from ..supplier import CONTRACTS, TIMES, Supplier
from . import plan
from .plan import NOTHING, SIGNALS, Case, Kind

SIGNAL = "word"
# What the journal has besides acknowledgements.
ASKED, REFUSED, WAITING = "asked", "refused", "waiting"

_MOST_TIMEOUTS = 2  # after which a listener waits for as long as it takes
_DEDUPES = CONTRACTS[terms.DEDUPLICATING]


class Program:
    """`origin` is the Unix time from which a sleep until a time is counted."""

    def __init__(
        self, supplier: Supplier, cases: list[Case], origin: float, journal: Journal
    ) -> None:
        app = self.app = ow.App(terms.APP, lease=terms.LEASE)
        self._supplier, self._origin, self._journal = supplier, origin, journal
        self._cases = {case.id: case for case in cases}
        self._tools = {name: self._tool(name) for name in (plan.NOTE, *plan.LIMITS)}
        self._note = self._tools[plan.NOTE]
        self.workflows = {kind: self._workflow(kind) for kind in {case.kind for case in cases}}

        @self._note.undo(name=plan.ERASE, **TIMES, **_DEDUPES)  # type: ignore[untyped-decorator]
        async def erase(result: int, item: str) -> Any:
            request = Request(plan.ERASE, ow.current().effect_id, item, undoes=result)
            return await supplier.send(request, _DEDUPES)

        @app.step
        async def lot() -> int:
            return random.SystemRandom().getrandbits(48)

        @app.workflow(name=plan.TICK, schedule=plan.SCHEDULE)
        async def tick(time: datetime) -> None:
            """A second run of one time would draw another lot."""
            await self._note(f"{plan.TICK}+{time.timestamp():.0f}", await lot())

        @app.workflow(name=plan.RELAY, key="id")
        async def relay(id: str) -> None:
            case = self._cases[id]
            for number in SIGNALS:
                await app.sleep(case.pause)
                await app.signal(case.workflow_id, SIGNAL, number)
                journal.note(ACKNOWLEDGED, case.item(number))

        self.relay = relay

    def _tool(self, name: str) -> Any:
        """It has no key, so only its workflow's records keep it from being sent anew."""

        async def call(item: str, value: int = NOTHING) -> Any:
            began = time.monotonic()
            request = Request(name, ow.current().effect_id, item, cents=value, began=began)
            return await self._supplier.send(request, _DEDUPES)

        limits: dict[str, Any] = {
            str(limit): (most, plan.PERIOD) if limit.is_rate else most
            for limit, most in plan.LIMITS.get(name, {}).items()
        }
        return self.app.tool(name=name, **TIMES, **_DEDUPES, **limits)(call)

    def _workflow(self, kind: Kind) -> Any:
        async def run(id: str) -> None:
            case = self._cases[id]
            if kind is Kind.LIMITED:
                tool = self._tools[case.tool]
                await asyncio.gather(*(tool(case.item(turn)) for turn in case.turns))
                return
            await self._note(case.item(0))
            await (self._listen(case) if kind in plan.LISTENING else self._rest(case))

        tenant = (lambda id: self._cases[id].tenant) if kind is Kind.LIMITED else None
        function: Any = self._plain() if kind is Kind.PLAIN else run
        return self.app.workflow(name=kind.name.lower(), key="id", tenant=tenant)(function)

    def _plain(self) -> Any:
        @self.app.tool(name=plan.PLAIN_NOTE, **TIMES, **_DEDUPES)
        def note(item: str) -> Any:
            request = Request(plan.PLAIN_NOTE, ow.current().effect_id, item)
            return asyncio.run(self._supplier.send(request, _DEDUPES))

        def run(id: str) -> None:
            case = self._cases[id]
            note(case.item(0))
            for turn in case.turns[1:]:
                self.app.sleep_sync(case.seconds)
                note(case.item(turn))

        return run

    async def _rest(self, case: Case) -> None:
        self._journal.note(WAITING, case.id)
        for turn in case.turns[1:]:
            if case.kind is Kind.ABORTED_RECEIVING:
                await self.app.receive(SIGNAL)
            elif case.kind is Kind.UNTIL:
                await self.app.sleep(datetime.fromtimestamp(self._origin + case.seconds, UTC))
            elif case.kind is not Kind.LATER:
                await self.app.sleep(case.seconds)
            await self._note(case.item(turn))

    async def _listen(self, case: Case) -> None:
        """It ends with a timeout, so that a signal too many would be taken."""
        turns: list[int] = []
        while True:
            has_all = len(turns) - turns.count(NOTHING) >= len(SIGNALS)
            if not has_all and turns.count(NOTHING) >= _MOST_TIMEOUTS:
                turns.append(await self.app.receive(SIGNAL))
            else:
                receive = self._race if case.kind is Kind.RACES else self._receive
                turns.append(await receive(case.seconds))
            await self._note(case.item(len(turns)), turns[-1])
            if has_all and turns[-1] == NOTHING:
                return

    async def _receive(self, seconds: float) -> Any:
        try:
            return await self.app.receive(SIGNAL, timeout=seconds)
        except TimeoutError:
            return NOTHING

    async def _race(self, seconds: float) -> Any:
        """A receive that is cancelled must take nothing."""
        signal = asyncio.create_task(self.app.receive(SIGNAL))
        timer = asyncio.create_task(self.app.sleep(seconds))
        try:
            await asyncio.wait([signal, timer], return_when=asyncio.FIRST_COMPLETED)
            return signal.result() if signal.done() else timer.result() or NOTHING
        finally:
            signal.cancel()
            timer.cancel()
