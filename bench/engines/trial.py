"""Puts one contender through the orders, and kills its worker on the way."""

import asyncio
import contextlib
import os
import sys
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from bench.engines import scenario
from bench.engines.contenders import Contender
from bench.harness import create_database, create_ledger
from onceward._lab.chaos.client import Client
from onceward._lab.chaos.plan import Records
from onceward._lab.chaos.server import running
from onceward._ledger.embedded import Cluster

CONCURRENCY = 64
# Fewer around a kill, or a slower engine would lose a longer backlog of writes to each.
AROUND_A_KILL = 24
PATIENCE = 120.0  # for the next outcome, before the run is called stuck

# These can point an engine at its maker's services. With none set, tracing is off.
_TELEMETRY = ("DBOS_", "LANGSMITH_", "LANGCHAIN_", "LANGGRAPH_", "OTEL_")


@dataclass(frozen=True)
class Trial:
    outcomes: dict[str, str]
    kills: dict[int, float]  # when each process was killed
    records: Records
    seconds: float


def run(cluster: Cluster, contender: Contender, each: int, kills: int, seed: int) -> Trial:
    database = f"engines_{contender.engine}_{contender.way}"
    env = {name: value for name, value in os.environ.items() if not name.startswith(_TELEMETRY)}
    if contender.engine == "onceward":
        env |= create_ledger(cluster, database)
        url = env["ONCEWARD_DATABASE_URL"]
    else:
        url = create_database(cluster, database)
    with running() as provider:
        provider.reset(scenario.plan(seed))
        arguments = [contender.engine, contender.way, str(provider.port), url]
        driver = _Driver(provider, arguments, env, scenario.orders(each))
        began = time.monotonic()
        asyncio.run(driver.run(kills))
        seconds = time.monotonic() - began
        time.sleep(max(0.0, provider.records().quiet_at - time.monotonic()))
        return Trial(driver.outcomes, driver.kills, provider.records(), seconds)


class _Driver:
    def __init__(
        self, provider: Client, arguments: list[str], env: dict[str, str], orders: list[str]
    ) -> None:
        self.outcomes: dict[str, str] = {}
        self.kills: dict[int, float] = {}
        self._provider, self._arguments, self._env = provider, arguments, env
        self._orders = orders
        self._given = 0

    async def run(self, kills: int) -> None:
        """Each worker but the last is killed halfway through its share of the orders."""
        total = len(self._orders)
        for number in range(kills):
            async with self._worker() as worker:
                halfway = total * (2 * number + 1) // (2 * kills)
                await self._serve(worker, halfway, leave=AROUND_A_KILL // 2)
                await self._corner(worker, number, total * (number + 1) // kills)
            self._provider.release()
        async with self._worker() as worker:
            await self._serve(worker, total)

    async def _corner(self, worker: Process, number: int, limit: int) -> None:
        """Returns when the worker is due to die, with a send to each kind of provider in flight."""
        action = scenario.ACTIONS[number % len(scenario.ACTIONS)]
        for kind in scenario.KINDS:
            self._provider.stall(scenario.tool(kind, action), applied=number % 2 == 0)
        serving = asyncio.ensure_future(self._serve(worker, limit, at_once=AROUND_A_KILL))
        first = None
        while not first and not serving.done():
            first = await asyncio.to_thread(self._provider.caught, 0.1)
        await asyncio.to_thread(self._provider.caught, scenario.TIMEOUT / 3)
        serving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await serving
        if first:
            # The worker catches up on its writes, but the first send caught must not time out.
            await asyncio.sleep(first.arrived + scenario.TIMEOUT * 2 / 3 - time.monotonic())
        self.kills[worker.pid] = time.monotonic()

    async def _serve(
        self, worker: Process, limit: int, at_once: int = CONCURRENCY, leave: int = 0
    ) -> None:
        """Gives out the orders up to `limit`, and returns once at most `leave` are open."""
        while True:
            upto = max(self._given, min(limit, len(self.outcomes) + at_once))
            _give(worker, self._orders[self._given : upto])
            self._given = upto
            if upto >= limit and upto - len(self.outcomes) <= leave:
                return
            async with asyncio.timeout(PATIENCE):
                line = await worker.stdout.readline()
            if not line:
                raise RuntimeError(f"the worker for {self._arguments[:2]} ended by itself")
            order, outcome = line.decode().split()
            self.outcomes[order] = outcome

    @contextlib.asynccontextmanager
    async def _worker(self) -> AsyncIterator[Process]:
        """It is asked for every order that is open. Leaving the block kills it with SIGKILL."""
        worker = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "bench.engines.worker", *self._arguments),
            stdin=PIPE,
            stdout=PIPE,
            cwd=Path(__file__).parents[2],
            env=self._env,
            start_new_session=True,  # Ctrl-C reaches the benchmark alone, which ends its worker.
        )
        try:
            _give(worker, [o for o in self._orders[: self._given] if o not in self.outcomes])
            yield worker
        finally:
            with contextlib.suppress(ProcessLookupError):
                worker.kill()
            await worker.communicate()


def _give(worker: Process, orders: list[str]) -> None:
    worker.stdin.write("".join(f"{order}\n" for order in orders).encode())
