"""Shares the cycles out among rigs, and adds up what they find.

If a rig's process dies, its cycle fails, all that it started is ended, and another takes its place.
The run gives up after three such cycles.
"""

import asyncio
import json
import math
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..._ledger import keys
from . import disk, report
from .crew import until
from .database import HOME, kill_with_group
from .judge import Result
from .parts import WAITS, WORKFLOWS, lacking
from .rig import Setup

MOST_ERRORS = 3  # cycles that could not be run to their end, before the run gives up

_RIG = (sys.executable, "-P", "-c", f"from {__package__}.rig import main; main()")


def run(
    cycles: int,
    seed: int,
    jobs: int = 1,
    each: Callable[[Result], None] = lambda result: None,
    parts: Sequence[str] = (WORKFLOWS,),
    *,
    typescript: str | None = None,
    plain: bool = False,
    durable: bool = True,
    guarded: bool = True,
) -> dict[str, Any]:
    """`typescript` is the entry of that package, for remote agents.

    The last three are for controls: plain retries, no fsync, and no protection or witness.
    """
    began = time.monotonic()
    skipped = {part: why for part, why in lacking().items() if part in parts}
    parts = [part for part in parts if part not in skipped]
    with tempfile.TemporaryDirectory(prefix="onceward-chaos-") as folder:
        obstacle = disk.obstacle(Path(folder))
        power_cuts = obstacle is None and not plain and (WORKFLOWS in parts or WAITS in parts)
        setup = Setup(folder, power_cuts, plain, durable, guarded, parts, tempfile.gettempdir())
        setup = setup._replace(typescript=typescript)
        rigs = _Rigs(setup, each)
        asyncio.run(rigs.run(iter(range(seed, seed + cycles)), min(jobs, cycles)))
    found = report.document(seed, rigs.results, obstacle, time.monotonic() - began)
    return found | {"parts": parts, "skipped": skipped}


class _Rigs:
    def __init__(self, setup: Setup, each: Callable[[Result], None]) -> None:
        self.results: list[Result] = []
        self._setup, self._each = setup, each
        self._errors = 0
        key = Path(setup.folder, "keys.json")
        keys.create(key)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("ONCEWARD_", "PG"))}
        self._environment = inherited | {"ONCEWARD_KEY_FILE": str(key)}

    async def run(self, seeds: Iterator[int], jobs: int) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(jobs):
                group.create_task(self._keep_busy(seeds))

    async def _keep_busy(self, seeds: Iterator[int]) -> None:
        """A rig that breaks down fails its cycle, and another takes its place."""
        while self._errors < MOST_ERRORS and (first := next(seeds, None)) is not None:
            with (
                tempfile.TemporaryDirectory(dir=self._setup.folder) as folder,
                tempfile.TemporaryDirectory(dir="/tmp") as sockets,  # their paths must be short
            ):
                await self._use_rig(Path(folder), sockets, first, seeds)

    async def _use_rig(
        self, folder: Path, sockets: str, seed: int | None, seeds: Iterator[int]
    ) -> None:
        setup, pipe = self._setup._replace(folder=str(folder)), asyncio.subprocess.PIPE
        with (folder / "rig.log").open("wb") as log:
            rig = await asyncio.create_subprocess_exec(
                *(disk.PRIVATE if setup.power_cuts else ()),
                *_RIG,
                json.dumps(setup),
                stdin=pipe,
                stdout=pipe,
                stderr=log,
                env=self._environment | {"TMPDIR": sockets, "ONCEWARD_HOME": str(folder / HOME)},
                start_new_session=True,  # Ctrl-C must not reach it halfway through a mount
                limit=1 << 24,
            )
        if rig.stdin is None or rig.stdout is None:
            raise RuntimeError("A rig was started without its pipes.")
        sweeping = asyncio.create_task(_sweep_after(rig, folder))
        try:
            while seed is not None:
                rig.stdin.write(b"%d\n" % seed)
                if not (line := await rig.stdout.readline()).endswith(b"\n"):
                    self._note(self._breakdown(folder, seed))
                    return
                found = json.loads(line)
                self._note(Result(**found | {"counts": Counter(found["counts"])}))
                seed = next(seeds, None)
        finally:
            rig.stdin.close()
            await rig.stdout.read()  # its helpers hold this pipe too, until they have ended
            await sweeping
            await rig.wait()

    def _breakdown(self, folder: Path, seed: int) -> Result:
        self._errors += 1
        kept = tempfile.mkdtemp(prefix=f"onceward-chaos-seed-{seed}-")
        for log in (*folder.glob("*.log"), *folder.glob("server/*.log")):
            shutil.copy(log, kept)
        last = (folder / "rig.log").read_text(errors="replace").strip().rpartition("\n")[2]
        return Result(seed, problems=[f"The cycle could not be run to its end. {last}"], kept=kept)

    def _note(self, result: Result) -> None:
        self.results.append(result)
        self._each(result)


async def _sweep_after(rig: asyncio.subprocess.Process, folder: Path) -> None:
    """A rig that is killed cannot end what it started. Its provider ends by itself."""
    # Not `wait`, which also waits for the pipes, and a frozen worker never closes its own.
    await until(lambda: rig.returncode is not None, math.inf, pause=0.1)
    await asyncio.to_thread(kill_with_group, folder, rig.pid)
