"""Plays one cycle of the part `remote`."""

import asyncio
import json
import shutil
import tempfile
import time
from pathlib import Path

from ...._bus.producers import Producers
from .. import judge, undos
from ..books import Books
from ..client import Client
from ..crew import until
from ..cycle import POLL, STUCK_AFTER, keep
from ..database import Database
from ..judge import Evidence, Result
from ..mishaps.verdict import Facts as NoMishaps
from ..outcomes import Truth
from ..parts import REMOTE
from ..reader import Reader
from ..script import WORKERS
from . import agent, plan, programs, verdict
from .blows import Dealer, Dealt
from .crew import Crew

# Workflows that are not held, and calls outside any that have not ended, with their effects' ids.
_AT_WORK = """
    SELECT stream, label FROM onceward.streams
    WHERE label IS NOT NULL AND state IN ('open', 'committing', 'aborting') AND NOT blocked
"""


async def play(
    result: Result,
    database: Database,
    provider: Client,
    folder: Path,
    package: str | None,
    guarded: bool,
    keep_in: str | None,
) -> None:
    """`package` is the entry of the TypeScript package. Unless `guarded`, agents have a fault."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    own = await _Round(result.seed, database, provider, folder, package, guarded).run()
    for path, times in own.counts.items():
        result.add(REMOTE, path, by=times)
    if own.problems:
        result.problems += own.problems
        prefix = f"onceward-chaos-seed-{result.seed}-"
        result.kept = result.kept or tempfile.mkdtemp(prefix=prefix, dir=keep_in)
        shutil.copytree(folder, Path(result.kept, REMOTE))


class _Round:
    def __init__(
        self,
        seed: int,
        database: Database,
        provider: Client,
        folder: Path,
        package: str | None,
        guarded: bool,
    ) -> None:
        self._draw = plan.draw(seed, plan.LANGUAGES if package else [plan.PYTHON])
        self._database, self._provider, self._folder = database, provider, folder
        self._credential = folder / "credential.json"
        brief = agent.Brief("", str(self._credential), provider.port, [], False, guarded)
        package = package if self._draw.language == plan.TYPESCRIPT else None
        server = programs.Server(database.worker_url, folder / "server.log")
        self._crew = Crew(self._draw, server, programs.Agent(brief, package, folder / "agents.log"))

    async def run(self) -> Result:
        self._provider.reset(self._draw.script.plan)
        async with Reader(self._database, plan.APP) as reader:
            credential = await Producers(reader.host).add(plan.PRODUCER, (), (), "the rig")
            self._credential.touch(0o600)
            self._credential.write_text(json.dumps(credential.written()))
            async with self._crew as crew:
                await crew.serve()
                for place in range(WORKERS):
                    crew.start(place)
                await crew.ready()
                dealt = await Dealer(self._draw, crew, self._provider).deal()
                facts, evidence = await self._come_to_rest(reader, dealt)
                result = self._judge(facts, evidence, dealt)
        self._credential.unlink()
        if not await until(lambda: not self._database.has_workers(), STUCK_AFTER):
            raise RuntimeError("The connections of a dead server did not end.")
        return result

    async def _come_to_rest(self, reader: Reader, dealt: Dealt) -> tuple[verdict.Facts, Evidence]:
        """A hold can end at any time, so nothing may have changed while the ledger was read."""
        # After a late start the cycle has failed already, and its dispute would never end.
        has_failed = dealt.started_late({agent.pid: agent.said for agent in self._crew.everyone})
        deadline = time.monotonic() + (0 if has_failed else STUCK_AFTER)
        while time.monotonic() < deadline:
            await asyncio.sleep(POLL)
            self._crew.check()
            if any(stream.startswith("workflow:") for stream, _ in self._database.sql(_AT_WORK)):
                continue
            facts = await self._facts(reader)
            if facts.unheld or "stuck" in map(facts.outcome, self._draw.work):
                continue
            await asyncio.sleep(facts.truth.records.quiet_at - time.monotonic())
            evidence = await reader.evidence(facts.statuses, ())
            if (await self._facts(reader)).progress == facts.progress:
                return facts, evidence
        facts = await self._facts(reader)
        return facts, await reader.evidence(facts.statuses, ())

    async def _facts(self, reader: Reader) -> verdict.Facts:
        crew, script = self._crew, self._draw.script
        statuses = await reader.statuses(order.workflow_id for order in script.orders)
        holds = await reader.operator.holds()
        calls = {id for stream, id in self._database.sql(_AT_WORK) if stream.startswith("effect:")}
        unheld = calls - {hold.effect_id for hold in holds}
        said = {agent.pid: agent.said for agent in crew.everyone}
        living = {agent.pid for agent in crew.agents.values()}
        truth = Truth(script, self._provider.records(), {}, ())
        return verdict.Facts(truth, statuses, holds, unheld, said, living, crew.abandoned)

    def _judge(self, facts: verdict.Facts, evidence: Evidence, dealt: Dealt) -> Result:
        result, truth = Result(self._draw.script.seed), facts.truth
        history = judge.history(truth, evidence, time.time() - time.monotonic(), plan.APP)
        judge.anomalies(result, truth, history)
        verdict.judge(result, self._draw.work, facts, dealt)
        undos.judge(result, self._draw.script.orders, Books([], truth.records), NoMishaps())
        judge.losses(result, truth, evidence, set())
        judge.faults(result, truth, [])
        result.add("faults", dealt.blow, "injected")
        result.add("faults", dealt.blow, "in_flight", by=dealt.hit(truth.records.calls))
        result.add("agents", self._draw.language)
        result.add("messages_lost", by=sum(link.lost for link in self._crew.links))
        if result.problems:
            keep(self._folder, history, evidence, truth, [dealt])
            (self._folder / "said.json").write_text(json.dumps(facts.said))
        return result
