"""What contention for resources costs: those who wait, and work on resources of its own."""

import asyncio
import itertools
import multiprocessing
import os
import random
import statistics
import time
from argparse import Namespace, _ArgumentGroup
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor

from rich.console import Group
from rich.table import Table

import onceward as ow
from bench import contention
from bench.harness import Report, create_ledger
from onceward._ledger.embedded import Cluster

PROCESSES, EACH, AT_ONCE, SHARED = 4, 50, 3, 5
QUIET = 3.0  # seconds for which the bystander is measured alone
PACE = 0.05  # between the bystander's workflows
SLOWDOWN = 1.25  # the most that sharing may cost the bystander, beyond the same work unshared


def add_options(options: _ArgumentGroup) -> None:
    """It has none."""


def _app() -> tuple[ow.App, Callable[[list[str]], Awaitable[None]]]:
    app = ow.App("bank")

    @app.tool(resource="account:{account}")
    async def post(account: str) -> None:
        pass

    post.undo(lambda result: None, name="take_back")

    @app.workflow(require=["externally-mediated"])
    async def transfer(accounts: list[str]) -> None:
        for account in accounts:
            await post(account)

    return app, transfer


def _contend(process: int, shared: bool) -> tuple[float, int]:
    """The seconds that its workflows took, and how many of them gave way in a deadlock."""
    app, transfer = _app()
    numbers, chance, victims = iter(range(EACH)), random.Random(process), []

    async def caller() -> None:
        for number in numbers:
            own = "" if shared else f" of {process} {number}"
            accounts = [f"{n}{own}" for n in chance.sample(range(SHARED), 2)]
            while True:
                try:
                    await transfer(accounts)
                    break
                except ow.Aborted:
                    victims.append(number)

    async def main() -> float:
        async with app:
            began = time.monotonic()
            await asyncio.gather(*(caller() for _ in range(AT_ONCE)))
            return time.monotonic() - began

    return asyncio.run(main()), len(victims)


async def _measure(pool: ProcessPoolExecutor) -> dict[str, dict[str, float]]:
    app, transfer = _app()
    loop, serial = asyncio.get_running_loop(), itertools.count()

    async def beside(work: "asyncio.Future[list[tuple[float, int]]]") -> dict[str, float]:
        took = []
        while not work.done():
            began = time.monotonic()
            await transfer([f"apart {next(serial)}" for _ in range(2)])
            took.append(1000 * (time.monotonic() - began))
            await asyncio.sleep(PACE)
        seconds, victims = zip(*work.result(), strict=True)
        return {"seconds": max(seconds), "victims": sum(victims), "p50": statistics.median(took)}

    def others(shared: bool) -> "asyncio.Future[list[tuple[float, int]]]":
        work = (loop.run_in_executor(pool, _contend, n, shared) for n in range(PROCESSES))
        return asyncio.gather(*work)

    async with app:
        await asyncio.gather(*(loop.run_in_executor(pool, _warm) for _ in range(PROCESSES)))
        return {
            "nothing": await beside(asyncio.ensure_future(asyncio.sleep(QUIET, [(0.0, 0)]))),
            "their own resources": await beside(others(False)),
            "five shared resources": await beside(others(True)),
        }


def _warm() -> None:
    with _app()[0]:
        time.sleep(1)  # so that each process of the pool gets one of these


def run(cluster: Cluster, options: Namespace) -> Report:
    os.environ.update(create_ledger(cluster, "resources"))
    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
        results = asyncio.run(_measure(pool))
    columns = ("200 others use", "their seconds", "deadlocks", "bystander's p50 ms")
    table = Table(*columns, title="A workflow on two resources of its own")
    for name, row in results.items():
        table.add_row(name, f"{row['seconds']:.1f}", f"{row['victims']:.0f}", f"{row['p50']:.1f}")
    ratio = results["five shared resources"]["p50"] / results["their own resources"]["p50"]
    misses = [f"others' contention slowed a bystander {ratio:.2f} times"] * (ratio > SLOWDOWN)
    queue = contention.report(os.environ["ONCEWARD_DATABASE_URL"])
    figures = {"results": results, **queue.figures}
    return Report(figures, Group(table, queue.display), misses + queue.misses)
