"""The person who answers holds, with the commands that those print.

They are careless where the plan says so, and never lie about whether an effect happened.

A command that is missing from a hold's advice, or is refused while the hold stays, fails the cycle.
"""

import asyncio
import re
import shlex
import time
from typing import NamedTuple

from ...._core.records.identity import effect_id_in
from ...._core.safety.holds import Hold
from ..client import Client
from ..reader import Reader
from . import commands, plan
from .marks import GO, STRUCK, Marks
from .plan import Job, Mishap, Release

_PRINTED = re.compile(r"`(onceward [^`]+)`")
_BETWEEN_ROUNDS = 0.8  # seconds; listing the holds reads and verifies all that is held
_MISFIT = '"it went through"'  # where a receipt is a number
_MISCORRECTION = '{"parcel": {"grams": "heavy"}}'


class Word(NamedTuple):
    """A command that was run."""

    workflow_id: str
    kind: str  # of the hold
    command: list[str]
    at: float  # before it started
    careless: bool
    exit_code: int
    output: str


class Operator:
    """`deployed` is the release that all workers run, once there has been a deploy."""

    def __init__(
        self, jobs: list[Job], reader: Reader, provider: Client, marks: Marks, url: str
    ) -> None:
        self.words: list[Word] = []
        self.deployed: Release | None = None
        self._jobs = {job.workflow_id: job for job in jobs}
        self._reader, self._provider, self._marks = reader, provider, marks
        self._url = url
        self._next_round = 0.0

    async def answer(self) -> None:
        """Goes through the holds once, unless they have only just done so."""
        if time.monotonic() < self._next_round:
            return
        self._next_round = time.monotonic() + _BETWEEN_ROUNDS
        async with asyncio.TaskGroup() as group:
            for hold in await self._holds():
                if job := self._jobs.get(_workflow_of(hold)):
                    group.create_task(self._answer_for(job, hold))
                elif hold.kind == "crashed":
                    group.create_task(self._run(hold, "continue"))

    async def _holds(self) -> list[Hold]:
        return await self._reader.operator.holds()

    async def _answer_for(self, job: Job, hold: Hold) -> None:
        is_new = self.deployed is Release.NEW
        if hold.kind == "crashed":
            kills = job.mishap is Mishap.STEP_KILLS and self._marks.has(job, STRUCK)
            if not (is_new and (kills or job.mishap in plan.HARMFUL)):  # those wait for a remedy
                await self._run(hold, "continue")
        elif hold.kind in ("bug", "diverged") and job.given_up and is_new:
            await self._run(hold, "--abort")
        elif hold.kind == "diverged" and self.deployed and not is_new:
            if job.mishap in plan.HARMLESS or self.deployed.has(job.mishap):
                await self._run(hold, "continue")
        elif hold.kind == "approval":
            await self._approve(job, hold)
        elif hold.kind in ("unknown", "result_lost") and hold.tool.endswith(plan.TILL):
            await self._resolve(job, hold)

    async def _approve(self, job: Job, hold: Hold) -> None:
        if job.mishap is Mishap.WRONG_CORRECTION and not self._marks.has(job, STRUCK):
            await self._run(hold, "approve", "--args", _MISCORRECTION, careless=job)
        elif job.mishap in plan.CARELESS:
            await self._run(hold, "approve")
            if job.mishap is Mishap.REPEATED:
                await self._run(hold, "approve", careless=job)
        elif self._marks.has(job, GO):
            # This one only lets a job leave its stage, and is not worth a process.
            await self._reader.operator.approve(hold.effect_id, "the rig", {}, None)

    async def _resolve(self, job: Job, hold: Hold) -> None:
        receipt = await self._look_up(hold.effect_id)
        if receipt is None:
            await self._run(hold, "--not-happened")
        elif hold.kind == "result_lost":
            await self._run(hold, "--result", typed=receipt)
        elif job.mishap is Mishap.NO_RESULT:
            await self._run(hold, "--happened", careless=job)
        elif job.mishap is Mishap.WRONG_RESULT and not self._marks.has(job, STRUCK):
            await self._run(hold, "--happened", "--result", _MISFIT, careless=job)
        elif job.mishap is Mishap.WRONG_RESULT:  # the command turned that down
            await self._run(hold, "--happened", "--result", receipt)
        else:
            await self._run(hold, "--happened", "--result", receipt)
            await self._run(hold, "--happened", "--result", receipt, careless=job)

    async def _look_up(self, effect_id: str) -> str | None:
        """Its receipt at the provider, once no late commit is left."""
        await asyncio.sleep(self._provider.records().quiet_at - time.monotonic())
        done = (e for e in self._provider.records().events if e["event"] == "externalize")
        ours = (event for event in done if effect_id_in(str(event["effect"])) == effect_id)
        return next((str(event["instance"]) for event in ours), None)

    async def _run(
        self, hold: Hold, having: str, *more: str, typed: str = "", careless: Job | None = None
    ) -> None:
        """Runs the command in the hold's advice that has this word."""
        command = [*printed(hold, having), *more]
        at = time.monotonic()
        code, output = await commands.run(command, self._url, typed)
        about = _workflow_of(hold), hold.kind, command, at, bool(careless)
        self.words.append(Word(*about, code, output))
        if careless:
            self._marks.set(careless, STRUCK)
        elif code and hold in await self._holds():  # or else the hold had ended meanwhile
            raise RuntimeError(f"`{shlex.join(command)}` did not work as printed: {output!r}")


def printed(hold: Hold, having: str) -> list[str]:
    for command in map(shlex.split, _PRINTED.findall(hold.action)):
        if having in command:
            return command
    raise RuntimeError(f"A {hold.kind} hold prints no command with {having}: {hold.action}")


def _workflow_of(hold: Hold) -> str:
    return hold.workflow_ids[0] if hold.workflow_ids else ""
