"""The part `restores`: the ledger loses records behind the workers' backs, and all is asked again.

Nobody tells Onceward, and nobody decides a hold. So each effect must be at the provider at most
once, and the ledger must be in quarantine if, and only if, it was put back.
"""

import asyncio
import enum
import json
import random
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

from ..._ops.brakes import BrakeSession
from . import script, terms
from .client import Client
from .crew import Crew, until
from .cycle import POLL, STUCK_AFTER
from .database import Database
from .judge import Result
from .parts import RESTORES
from .plan import Plan
from .reader import Reader

COUNTS = ("injected", "effects_forgotten", "quarantines", "workflows", "held", "duplicates")

_SPREAD = 3.0  # orders come in over this many seconds
_FORGOTTEN = 6  # effects, at least, between the backup and the fault
_QUIET = 3.0  # with no new effect, since a lookup can end a hold
_AT_REST = {"committed", "aborted", "held"}


class Restore(enum.StrEnum):
    """Consecutive seeds take them in turn."""

    KILLED = "snapshot, after the workers were killed"
    HIDDEN = "recovery, with the timeline hidden"
    RESTART = "restart that loses nothing"
    RUNNING = "snapshot, under running workers"
    STOPPED = "snapshot, after the workers had stopped"
    NEW_HOSTS = "snapshot, and workers on new hosts"


async def play(
    result: Result,
    database: Database,
    provider: Client,
    folder: Path,
    witnessed: bool,
    keep_in: str | None,
) -> None:
    """Unless it is `witnessed`, the witness's disk goes back too, which is the control."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    round = _Round(result.seed, database, provider, folder, witnessed)
    counts, problems = await round.run()
    for name, times in counts.items():
        result.add(RESTORES, round.fault, name, by=times)
    if problems:
        result.problems += (f"After a {round.fault}: {problem}" for problem in problems)
        prefix = f"onceward-chaos-seed-{result.seed}-"
        result.kept = result.kept or tempfile.mkdtemp(prefix=prefix, dir=keep_in)
        (folder / "events.json").write_text(json.dumps(provider.records().events))
        shutil.copytree(folder, Path(result.kept, RESTORES), ignore=lambda *_: ["backup"])


class _Round:
    def __init__(
        self, seed: int, database: Database, provider: Client, folder: Path, witnessed: bool
    ) -> None:
        self.fault = list(Restore)[seed % len(Restore)]
        self._dice = dice = random.Random(f"restores:{seed}")
        self._orders = [
            script.draw_order(dice, kind, n)._replace(at=dice.uniform(0, _SPREAD))
            for kind in terms.KINDS
            for n in range(script.ORDERS_PER_KIND)
        ]
        self._plan = Plan(seed, terms.TERMS, script.RATES, terms.LATE_BY)
        drawn = script.Script(seed, self._orders, self._plan, [], None, None)
        self._crew = Crew(drawn, database, provider.port, folder / "workers.log", False, True)
        self._database, self._provider, self._folder = database, provider, folder
        self._witnessed = witnessed
        self._marks: dict[Path, bytes] = {}

    async def run(self) -> tuple[dict[str, int], list[str]]:
        self._provider.reset(self._plan)
        async with self._crew:
            with self._database.hiding_timeline(self.fault is Restore.HIDDEN):
                await self._crew.fill()
                await self._effects_reach(self._dice.randint(1, _FORGOTTEN))
                known = await self._back_up()
                await self._effects_reach(known + self._dice.randint(_FORGOTTEN, 2 * _FORGOTTEN))
                forgotten = await self._strike() - known
                await self._crew.fill()  # successors ask for every order again
                async with Reader(self._database) as reader:
                    states = await self._come_to_rest(reader)
                    quarantined = bool((await BrakeSession(reader.host).brakes()).quarantine)
        twice = [name for name, times in self._effects().items() if times > 1]
        problems = [f"{name} happened more than once." for name in twice]
        problems += [f"{id} is stuck." for id, state in states.items() if state not in _AT_REST]
        if quarantined == (lossless := self.fault is Restore.RESTART):
            problems.append(f"the ledger is {'' if quarantined else 'not '}in quarantine.")
        held = sum(state == "held" for state in states.values())
        figures = (1, 0 if lossless else forgotten, quarantined, len(states), held, len(twice))
        return dict(zip(COUNTS, figures, strict=True)), problems

    def _effects(self) -> Counter[object]:
        events = self._provider.records().events
        return Counter(event["operation"] for event in events if event["event"] == "externalize")

    async def _effects_reach(self, number: int) -> None:
        """Too many orders can be held at a black box for that, so it does not wait for ever."""
        await until(lambda: self._effects().total() >= number, 3 * _SPREAD, POLL / 4)

    async def _back_up(self) -> int:
        """The disk as a crash leaves it, which is what a snapshot has. The workers live on."""
        await asyncio.to_thread(self._database.kill)
        known = self._effects().total()
        await asyncio.to_thread(self._database.back_up, self._folder / "backup")
        if not self._witnessed:
            self._marks = {path: path.read_bytes() for path in self._database.home.rglob("*.mark")}
        await asyncio.to_thread(self._database.cluster.start)
        return known

    async def _strike(self) -> int:
        """Leaves no worker running. Gives the number of effects before the fault."""
        crew, database = self._crew, self._database
        if self.fault is Restore.STOPPED:
            await asyncio.gather(*(member.stop() for member in crew.members.values()))
        elif self.fault is not Restore.RUNNING:
            crew.dismiss()
        await asyncio.to_thread(database.kill)
        before = self._effects().total()
        if self.fault is not Restore.RESTART:
            recovers = self.fault is Restore.HIDDEN
            await asyncio.to_thread(database.restore, self._folder / "backup", recovers)
        for path, mark in self._marks.items():
            path.write_bytes(mark)  # in place, as a disk's snapshot is: a copy would be noticed
        if self.fault is Restore.NEW_HOSTS:
            shutil.rmtree(self._database.home)
        await asyncio.to_thread(database.cluster.start)
        if self.fault is Restore.RUNNING:
            await asyncio.sleep(self._dice.uniform(0, _SPREAD))
            crew.dismiss()
        return before

    async def _come_to_rest(self, reader: Reader) -> dict[str, str]:
        ids, deadline = (
            [order.workflow_id for order in self._orders],
            time.monotonic() + STUCK_AFTER,
        )
        while True:
            before = self._effects()
            await asyncio.sleep(_QUIET)
            self._crew.check()
            found = await reader.statuses(ids)
            states = {id: found[id].state if id in found else "never begun" for id in ids}
            rests = set(states.values()) <= _AT_REST and self._effects() == before
            if rests or time.monotonic() > deadline:
                break
        self._crew.dismiss()
        await asyncio.sleep(self._provider.records().quiet_at - time.monotonic())
        return states
