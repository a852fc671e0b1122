"""The rig's side of a cycle's mishaps: a deploy, what comes of it, and then its remedy.

A job pays a deposit and a balance, each with an undo, and stages its postage. It has a minute for
each of these steps:

- Jobs begin on the old release, and go through the cycle's faults. Most then wait: open in their
  function, held for an approval, or committing with a postage that cannot be sent yet.
- The workers are replaced one at a time by the new release. Three in four get SIGTERM, and the rest
  SIGKILL. Unfinished orders, deals and messages go through this too.
- The jobs go on until each has ended or is held. One more begins, and waits.
- The release is rolled back or mended. Every job must then end.
"""

import asyncio
import random
import time
from collections.abc import Callable

from ...._core.workflow.mishap import CRASHES, KINDS
from ...._runtime.session import Status
from ..crew import Crew
from ..reader import Reader
from ..script import WORKERS, Script
from . import plan
from .duty import Operator
from .marks import BEGIN, GO, STRUCK, WAITING, Marks
from .plan import Job, Mishap, Release, Stage
from .verdict import ENDED, Facts

PATIENCE = 60.0  # for each of its three waits, on top of what back-off takes
# Some jobs fail from the start of a cycle, and each try comes when their trouble is half as old
# again. Four more tries, lost to faults or to dying workers, take about four times that age.
_BACK_OFF = 4
POLL = 0.2
_MOST_DEATHS = 3 * CRASHES
_HARD_STOPS = 0.25  # the share of workers that a deploy kills, and does not let drain


class Rollout:
    def __init__(
        self, script: Script, crew: Crew, reader: Reader, operator: Operator, marks: Marks
    ) -> None:
        self._jobs, self._remedy = script.jobs, plan.remedy(script.seed)
        self._dice = random.Random(f"rollout:{script.seed}")
        self._crew, self._reader, self._operator, self._marks = crew, reader, operator, marks
        self._began = time.monotonic()
        self._held: set[str] = set()
        self._late: dict[str, str] = {}
        for job in self._begun_on(Release.OLD):
            marks.set(job, BEGIN)

    def _begun_on(self, release: Release) -> list[Job]:
        return [job for job in self._jobs if job.begins_on is release]

    async def play(self) -> None:
        if not self._jobs:
            return
        first, second = self._begun_on(Release.OLD), self._begun_on(Release.NEW)
        await self._until(first, self._is_waiting, "before the deploy")
        await self._deploy(Release.NEW, first)
        for job in second:
            self._marks.set(job, BEGIN)
        await self._until(self._jobs, self._is_at_rest, "on the new release")
        for job in first:
            self._marks.set(job, GO)
        await self._deploy(self._remedy, second)
        await self._until(self._jobs, lambda _, status: status.state in ENDED, "after the remedy")

    async def _deploy(self, release: Release, waiting: list[Job]) -> None:
        """One worker at a time, so that for a while two releases share the work."""
        self._crew.release = release
        before = dict(self._crew.members)
        for place in self._dice.sample(range(WORKERS), WORKERS):
            if self._dice.random() < _HARD_STOPS:
                before[place].kill()
            else:
                await before[place].stop()
            await self._crew.fill()
            await asyncio.sleep(self._dice.uniform(0, 0.5))
        self._operator.deployed = release
        for job in (job for job in waiting if job.stage):
            if job.mishap in (*plan.HARMLESS, *plan.HARMFUL) and job.id not in self._late:
                self._marks.set(job, STRUCK)
            self._marks.set(job, GO)

    async def _until(
        self, jobs: list[Job], is_there: Callable[[Job, Status], bool], when: str
    ) -> None:
        """Meanwhile the operator is at work, and workers that die are replaced."""
        deadline = time.monotonic() + PATIENCE + _BACK_OFF * (time.monotonic() - self._began)
        jobs = [job for job in jobs if job.id not in self._late]
        while jobs:
            self._crew.check()
            await self._crew.fill()
            await self._operator.answer()
            found = await self._reader.statuses(job.workflow_id for job in jobs)
            jobs = [j for j in jobs if not ((s := found.get(j.workflow_id)) and is_there(j, s))]
            looping = self._crew.release is Release.NEW and self._crew.deaths >= _MOST_DEATHS
            if looping or time.monotonic() > deadline:
                for job in jobs:
                    self._late[job.id] = f"{when}: {_told(found.get(job.workflow_id))}"
                return
            await asyncio.sleep(POLL if jobs else 0)

    def _is_waiting(self, job: Job, status: Status) -> bool:
        if job.stage is Stage.HELD:
            return any(hold.kind == "approval" for hold in status.holds)
        return job.stage is None or self._marks.has(job, WAITING)

    def _is_at_rest(self, job: Job, status: Status) -> bool:
        """Whether the new release has done to it all that it will."""
        if job.begins_on is Release.NEW:
            return self._is_waiting(job, status)
        kinds = {hold.kind for hold in status.holds}
        needs_tool = kinds & {"unsent", "unknown"} or status.state == "aborting"
        if job.mishap is Mishap.RENAMED_TOOL and needs_tool:
            self._held.add(job.id)  # no worker has its tool
            return True
        kills = job.mishap is Mishap.STEP_KILLS and self._marks.has(job, STRUCK)
        if not (kills or job.mishap in plan.HARMFUL):
            kinds.discard("crashed")  # the operator has it go on
        return status.state in ENDED or not kinds.isdisjoint(KINDS)

    def facts(self) -> Facts:
        struck = {job.id for job in self._jobs if self._marks.has(job, STRUCK)}
        words, deaths = self._operator.words, self._crew.deaths
        return Facts(self._jobs, self._remedy, struck, self._held, self._late, words, deaths)


def _told(status: Status | None) -> str:
    return " ".join([status.state, *(h.reason for h in status.holds)]) if status else "never begun"
