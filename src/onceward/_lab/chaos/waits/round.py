"""The rig's side: deals the faults, aborts what is to be aborted, and gathers the facts."""

import asyncio
import contextlib
import math
import random
import shutil
import tempfile
import time
from datetime import datetime
from pathlib import Path

from ...._core.effect.contract import SIGNAL
from ...._core.errors import Conflict, Invalid, Unavailable
from .. import judge
from ..blows import Dealer
from ..bus.journal import ACKNOWLEDGED, Journal
from ..client import Client
from ..crew import Member, Team, until
from ..cycle import POLL, STUCK_AFTER, keep
from ..database import Database
from ..judge import Event, Evidence, Result
from ..mishaps import verdict as mishaps
from ..outcomes import Truth
from ..parts import WAITS
from ..reader import Reader
from ..script import Blow
from . import limits, plan, verdict, worker
from .plan import Case, Kind
from .program import ASKED, REFUSED, WAITING
from .verdict import Facts

_RECORDS = ("signalled", "signalled", "woke", "woke", "waits", "scheduled", "intent")
_LONGEST_CALM = 2.0  # before each fault
_BY = "the rig"


async def play(
    result: Result,
    database: Database,
    provider: Client,
    folder: Path,
    power_cuts: bool,
    keep_in: str | None,
) -> None:
    """Adds its counts to the cycle's under the part's name."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    own = await _Round(result.seed, database, provider, folder, power_cuts).run()
    for path, times in own.counts.items():
        result.add(WAITS, path, by=times)
    if own.problems:
        result.problems += own.problems
        prefix = f"onceward-chaos-seed-{result.seed}-"
        result.kept = result.kept or tempfile.mkdtemp(prefix=prefix, dir=keep_in)
        shutil.copytree(folder, Path(result.kept, WAITS))


class _Crew(Team):
    def __init__(self, database: Database, brief: worker.Brief) -> None:
        super().__init__(database)
        self._brief = brief

    def _start(self, place: int, url: str, successor: bool) -> Member:
        return Member(worker.main, self._brief._replace(url=url, place=place, successor=successor))


class _Round:
    def __init__(
        self, seed: int, database: Database, provider: Client, folder: Path, power_cuts: bool
    ) -> None:
        self._script, self._cases = plan.draw(seed, power_cuts)
        self._database, self._provider, self._folder = database, provider, folder
        self._journal, self._origin = Journal(folder), time.time()
        self._crew = _Crew(database, worker.Brief(provider.port, folder, self._cases, self._origin))
        self._dealer = Dealer(self._script, self._crew, database, provider, _RECORDS)
        self._calm_at = math.inf  # as a Unix time

    async def run(self) -> Result:
        self._provider.reset(self._script.plan)
        self._journal.clear()
        async with self._crew, Reader(self._database) as reader:
            doomed = (case for case in self._cases if case.kind in plan.ABORTED)
            aborts = [asyncio.create_task(self._abort(case, reader)) for case in doomed]
            try:
                await self._crew.fill()
                await self._blows()
                evidence = await self._evidence(reader)
            finally:
                for abort in aborts:
                    if not abort.cancel():
                        abort.result()
        return self._judge(evidence)

    async def _blows(self) -> None:
        dice = random.Random(f"calms:{self._script.seed}")
        for blow in self._script.blows:
            if blow is Blow.SEND_AFTER_FREEZE:
                await self._dealer.thaw_sender()
            else:
                await asyncio.sleep(dice.uniform(0, _LONGEST_CALM))
                await self._dealer.deal(blow)
        self._calm_at = time.time()

    async def _abort(self, case: Case, reader: Reader) -> None:
        cue = ACKNOWLEDGED if case.kind is Kind.ABORTED_UNSTARTED else WAITING
        await until(lambda: case.id in {n.name for n in self._journal.read(cue)}, math.inf, POLL)
        await asyncio.sleep(case.pause)
        while True:
            with contextlib.suppress(Unavailable):
                # An earlier try may have got through. If not, the verdict will show.
                with contextlib.suppress(Conflict, Invalid):
                    await reader.operator.abort(case.workflow_id, _BY)
                return
            await asyncio.sleep(POLL)

    async def _evidence(self, reader: Reader) -> Evidence:
        """Lets the workers finish, and reads the ledger once nothing can change any more."""
        while time.time() < self._calm_at + STUCK_AFTER and not await self._is_over(reader):
            await asyncio.sleep(POLL)
            self._crew.check()
            await self._release_bystanders(reader)
        self._crew.dismiss()
        if not await until(lambda: not self._database.has_workers(), STUCK_AFTER):
            raise RuntimeError("The connections of dead workers did not end.")
        await asyncio.sleep(self._provider.records().quiet_at - time.monotonic())
        statuses = await reader.statuses(await reader.states())
        evidence = await reader.evidence(statuses, spoilt=())
        evidence.events = _without_signals(evidence.events)
        return evidence

    async def _release_bystanders(self, reader: Reader) -> None:
        """A lease that lapses on a busy host counts as a death, and three in a row as a cause."""
        with contextlib.suppress(Conflict, Unavailable):
            for hold in await reader.operator.holds():
                if hold.kind == "crashed":
                    await reader.operator.go_on(hold.effect_id or hold.workflow_ids[0], _BY)

    async def _is_over(self, reader: Reader) -> bool:
        facts = self._facts(await reader.states())
        return not any(verdict.unfinished(facts))

    def _facts(self, states: dict[str, str]) -> Facts:
        offset, read = time.time() - time.monotonic(), self._journal.read
        ticks = (id for id in states if id.startswith(f"{plan.TICK}:"))
        return Facts(
            self._cases,
            states,
            runs={datetime.fromisoformat(id.partition(":")[2]).timestamp(): id for id in ticks},
            asked=read(ASKED),
            acknowledged=read(ACKNOWLEDGED),
            refused=read(REFUSED),
            origin=self._origin,
            calm_at=self._calm_at,
            clock_offset=offset,
        )

    def _judge(self, evidence: Evidence) -> Result:
        result, dealt = Result(self._script.seed), self._dealer.dealt
        records = self._provider.records()
        truth = Truth(self._script, records, {}, ())
        facts = self._facts({id: status.state for id, status in evidence.statuses.items()})
        history = judge.history(truth, evidence, facts.clock_offset)
        verdict.judge(result, facts, records.calls, evidence)
        limits.judge(result, self._cases, records.calls, dealt)
        judge.anomalies(result, truth, history)
        mishaps.judge(result, mishaps.Facts(), records, evidence)
        judge.losses(result, truth, evidence, self._crew.acknowledged)
        judge.faults(result, truth, dealt)
        if result.problems:
            keep(self._folder, history, evidence, truth, self._dealer.dealt)
        return result


def _without_signals(events: list[Event]) -> list[Event]:
    """The checker knows only the provider's effects, and would miss those that send signals."""
    sends = {event["effect"] for event in events if event.get("tool") == SIGNAL.tool}
    return [event for event in events if event.get("effect") not in sends]
