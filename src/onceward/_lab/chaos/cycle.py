"""One cycle: a batch of workflows, its faults, the recovery, and the check."""

import asyncio
import json
import shutil
import tempfile
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from ..._core.history import workflow_name
from ..._runtime.session import Status
from . import audit, hooks, judge, terms, undos
from .blows import Dealer
from .books import Books
from .bus import verdict
from .bus.journal import Journal
from .bus.round import Round
from .client import Client
from .crew import Crew, until
from .database import Database
from .deals import NESTED
from .judge import Evidence, Result
from .mishaps import verdict as mishaps
from .mishaps.duty import Operator
from .mishaps.marks import Marks
from .mishaps.rollout import Rollout
from .outcomes import Truth
from .reader import Reader
from .script import Blow, Order, Script

STUCK_AFTER = 60.0  # from the end of the last fault
POLL = 0.2

# A nested workflow stays open while the one around it is held.
_AT_WORK = f"""
    SELECT 1 FROM onceward.streams WHERE label IS NOT NULL AND state = ANY (
        ARRAY['open', 'committing', 'aborting']
    ) AND NOT blocked AND label <> '{NESTED}' LIMIT 1
"""


class Cycle:
    def __init__(
        self,
        script: Script,
        database: Database,
        provider: Client,
        log: Path,
        plain: bool,
        guarded: bool,
        keep_in: str | None,
    ) -> None:
        self._script, self._database, self._provider = script, database, provider
        self._log, self._plain, self._keep_in = log, plain, keep_in
        self._crew = Crew(script, database, provider.port, log, plain, guarded)
        self._journal = Journal(log.parent)
        self._marks = Marks(log.parent)
        self._facts = mishaps.Facts()
        self._dealer = Dealer(script, self._crew, database, provider)

    async def run(self) -> Result:
        self._log.write_text("")
        self._provider.reset(self._script.plan)
        self._journal.clear()
        self._marks.clear()
        result = Result(self._script.seed)
        async with self._crew:
            evidence = await (self._play_plain() if self._plain else self._play(result))
        truth = self._truth()
        history = judge.history(truth, evidence, time.time() - time.monotonic())
        books = Books(self._script.deals, truth.records)
        history += audit.declarations(books, evidence)
        judge.anomalies(result, truth, history)
        judge.workflows(result, truth, evidence)
        hooks.judge(result, truth, evidence)
        audit.deals(result, books, evidence, self._dealer.dealt)
        mishaps.judge(result, self._facts, truth.records, evidence)
        undos.judge(result, self._script.orders, books, self._facts)
        judge.faults(result, truth, self._dealer.dealt)
        if not self._plain:
            judge.losses(result, truth, evidence, self._crew.acknowledged)
        if result.problems:
            result.kept = str(self._keep(history, evidence, truth))
        return result

    async def _play(self, result: Result) -> Evidence:
        async with Reader(self._database) as reader:
            messages = Round(self._script, self._database, reader.host, self._journal)
            jobs, url = self._script.jobs, self._database.cluster.url()
            operator = Operator(jobs, reader, self._provider, self._marks, url)
            rollout = Rollout(self._script, self._crew, reader, operator, self._marks)
            try:
                await messages.prepare()
                await self._crew.fill()
                messages.begin(self._crew, self._dealer)
                await asyncio.gather(self._outage(), self._blows())
                await rollout.play()
                evidence = await self._evidence(reader, messages, operator)
                self._facts = rollout.facts()
            finally:
                messages.end()
            verdict.judge(result, await messages.facts(), self._dealer.dealt)
        evidence.events = verdict.without_messages(evidence.events)
        return evidence

    async def _outage(self) -> None:
        if self._script.outage:
            at, seconds = self._script.outage
            # On a busy host it would be over before the first request.
            await until(lambda: self._provider.records().calls, STUCK_AFTER, POLL / 4)
            await asyncio.sleep(at)
            self._provider.outage(seconds)

    async def _blows(self) -> None:
        if self._script.freezes:
            await self._dealer.thaw_when_overtaken(self._script.freezes)
            return
        for blow in self._script.blows:
            await self._dealer.deal(blow)
        if not self._dealer.dealt:  # no commit came whose reply could be lost
            await self._dealer.deal(Blow.WORKER_KILLED)

    def _truth(self) -> Truth:
        frozen = {pid for dealt in self._dealer.dealt for pid in dealt.frozen}
        return Truth(self._script, self._provider.records(), self._crew.said, frozen)

    async def _evidence(self, reader: Reader, messages: Round, operator: Operator) -> Evidence:
        """Lets the workers finish, and reads the ledger once nothing can change any more."""
        deals = self._script.deals
        ids = [o.workflow_id for o in self._script.orders] + [d.workflow_id for d in deals]
        ids += [f"{NESTED}:{deal.id}" for deal in deals if deal.function == "party"]
        ids += [job.workflow_id for job in self._script.jobs]
        calm_at = time.monotonic()
        # A ledger that has lost records has failed already, and may never come to rest.
        deadline = calm_at + (0 if self._has_lost_records() else STUCK_AFTER)
        while True:
            waiting, busy = self._script.orders, True
            while busy and time.monotonic() < deadline:
                await asyncio.sleep(POLL)
                self._crew.check()
                await operator.answer()
                if not (self._database.sql(_AT_WORK) or messages.is_busy()):
                    found = await reader.statuses([order.workflow_id for order in waiting])
                    waiting = self._unsettled(waiting, found, calm_at)
                    busy = bool(waiting) or self._is_dealing(
                        await reader.statuses(deal.workflow_id for deal in deals)
                    )
            self._crew.dismiss()
            if not await until(lambda: not self._database.has_workers(), STUCK_AFTER):
                raise RuntimeError("The connections of dead workers did not end.")
            await asyncio.sleep(self._provider.records().quiet_at - time.monotonic())
            statuses = await reader.statuses(ids)
            # A hold can end between the last look and the dismissal.
            unsettled = self._unsettled(self._script.orders, statuses, calm_at)
            if busy or not (unsettled or self._is_dealing(statuses) or messages.is_busy()):
                return await reader.evidence(statuses, messages.spoilt)
            await self._crew.fill()

    def _is_dealing(self, statuses: dict[str, Status]) -> bool:
        books = Books(self._script.deals, self._provider.records())
        return ("stuck",) in books.outcomes(statuses).values()

    def _has_lost_records(self) -> bool:
        acknowledged = {record.seal for record in self._crew.acknowledged}
        rows = self._database.sql("SELECT payload_digest FROM onceward.log")
        return bool(acknowledged - {seal for (seal,) in rows})

    def _unsettled(
        self, orders: list[Order], statuses: dict[str, Status], calm_at: float
    ) -> list[Order]:
        truth = self._truth()

        def unsettled(order: Order) -> bool:
            status = statuses.get(order.workflow_id)
            if truth.may_yet_repeat(order, status, calm_at):
                return True
            return truth.outcome(order, status) == "stuck" or bool(truth.unflagged(order, status))

        return [order for order in orders if unsettled(order)]

    async def _play_plain(self) -> Evidence:
        await self._crew.fill()
        await asyncio.gather(self._outage(), self._blows())
        orders = self._script.orders
        await until(lambda: all(order.id in self._crew.said for order in orders), STUCK_AFTER)
        self._crew.dismiss()
        await asyncio.sleep(self._provider.records().quiet_at - time.monotonic())
        said, evidence = self._crew.said, Evidence({}, [])
        for order in orders:
            if state := said.get(order.id):
                name = workflow_name(terms.APP, order.workflow_id)
                event = "commit" if state == "committed" else "abort"
                evidence.statuses[order.workflow_id] = Status(order.workflow_id, state)
                evidence.events.append({"event": event, "at": time.time(), "workflow": name})
        return evidence

    def _keep(self, history: list[judge.Event], evidence: Evidence, truth: Truth) -> Path:
        prefix = f"onceward-chaos-seed-{self._script.seed}-"
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=self._keep_in))
        keep(folder, history, evidence, truth, self._dealer.dealt)
        _write(folder / "commands.jsonl", (word._asdict() for word in self._facts.words))
        shutil.copy(self._log, folder / "workers.log")
        shutil.copy(self._journal.path, folder)
        return folder


def keep(
    folder: Path,
    history: list[judge.Event],
    evidence: Evidence,
    truth: Truth,
    dealt: Iterable[NamedTuple],
) -> None:
    """Writes what it takes to look into a failure."""
    _write(folder / "history.jsonl", history)
    _write(folder / "ledger.jsonl", evidence.log)
    _write(folder / "requests.jsonl", map(asdict, truth.records.calls))
    _write(folder / "faults.jsonl", (blow._asdict() for blow in dealt))


def _write(path: Path, lines: Iterable[object]) -> None:
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
