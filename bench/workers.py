"""One, two and four worker processes on one ledger, and where the processors' time goes."""

import asyncio
import contextlib
from argparse import Namespace, _ArgumentGroup
from collections import Counter
from functools import partial

import psutil
import psycopg
from rich.table import Table

from bench.harness import Report, create_ledger
from bench.workflows import BUSY, on_onceward
from bench.workflows.contender import in_own_process
from onceward._ledger.embedded import Cluster

COUNTS = (1, 2, 4)


def add_options(options: _ArgumentGroup) -> None:
    """It takes --seconds and --rounds."""


def _cpu(server: psutil.Process) -> Counter[str]:
    """Seconds so far. The server may or may not be a child of this process."""
    postgres = {server, *server.children()}
    workers = set(psutil.Process().children()) - postgres
    spent = Counter[str](idle=psutil.cpu_times().idle + psutil.cpu_times().iowait)
    for name, processes in (("workers", workers), ("PostgreSQL", postgres)):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                spent[name] += sum(process.cpu_times()[:4])
    return spent


async def _measure(cluster: Cluster, options: Namespace) -> dict[int, Counter[str]]:
    settings = create_ledger(cluster, "workers")
    with psycopg.connect(cluster.url()) as connection:
        server = psutil.Process(psutil.Process(connection.info.backend_pid).ppid())
    totals, done = {count: Counter[str]() for count in COUNTS}, Counter[int]()
    async with contextlib.AsyncExitStack() as stack:
        openers = (
            partial(on_onceward.contender, settings, False, f"{n}:") for n in range(COUNTS[-1])
        )
        workers = [await stack.enter_async_context(in_own_process(opener)) for opener in openers]

        async def turn(count: int) -> Counter[str]:
            before = _cpu(server)
            rounds = await asyncio.gather(
                *(w.round(BUSY, options.seconds) for w in workers[:count])
            )
            done.update({n: len(round.latencies) for n, round in enumerate(rounds)})
            finished = sum(len(round.latencies) for round in rounds)
            seconds = max(round.seconds for round in rounds)
            return _cpu(server) - before + Counter(workflows=finished, seconds=seconds)

        await turn(COUNTS[-1])
        for count in COUNTS * options.rounds:
            totals[count] += await turn(count)
        for number, worker in enumerate(workers):
            await worker.verify(done[number])
    return totals


def run(cluster: Cluster, options: Namespace) -> Report:
    users = ("workers", "PostgreSQL", "idle")
    columns = (f"cores: {name}" for name in users)
    table = Table("workers", "workflows/s", *columns, title=f"{BUSY} workflows in each worker")
    figures: dict[str, object] = {}
    for count, total in asyncio.run(_measure(cluster, options)).items():
        rates = {name: total[name] / total["seconds"] for name in ("workflows", *users)}
        cores = (f"{rates[name]:.2f}" for name in users)
        table.add_row(str(count), f"{rates['workflows']:.0f}", *cores)
        figures[str(count)] = rates
    return Report(figures, table, [])
