"""The cost of an effect in a long workflow, beside that in a shorter one."""

import asyncio
import os
import time
from argparse import Namespace, _ArgumentGroup
from collections import Counter

from rich.table import Table

import onceward as ow
from bench.harness import Report, create_ledger
from bench.workflows.contender import expect
from onceward._ledger.embedded import Cluster

SHORT, LONG = 1000, 10_000
ORDER = (SHORT, SHORT, LONG, SHORT, SHORT)
TARGET = 2


def add_options(options: _ArgumentGroup) -> None:
    """It has none."""


async def _measure() -> dict[str, dict[int, float]]:
    """Milliseconds for each effect, by what is timed and by the workflow's length."""
    app, acts, undos = ow.App("length"), Counter[str](), Counter[str]()

    @app.tool(key="item")
    async def act(item: str) -> str:
        acts[item] += 1
        return item

    @act.undo
    async def take_back(result: str) -> None:
        undos[result] += 1

    @app.workflow(key="name")
    async def job(name: str, effects: int, aborts: bool) -> None:
        for number in range(effects):
            await act(f"{name}-{number}")
        if aborts:
            raise ValueError("it was meant to abort")

    costs = {}
    async with app:
        await job("warm", 100, False)
        for ending in ("commit", "abort"):
            seconds = Counter[int]()
            for number, effects in enumerate(ORDER):
                began = time.perf_counter()
                try:
                    await job(f"{ending}{number}", effects, ending == "abort")
                except ow.Aborted:
                    expect("undos", len(undos), sum(ORDER[: number + 1]))
                seconds[effects] += time.perf_counter() - began
            costs[ending] = {n: 1000 * total / n / ORDER.count(n) for n, total in seconds.items()}
    expect("effects", len(acts), 100 + 2 * sum(ORDER))
    expect("calls", acts.total() + undos.total(), 100 + 3 * sum(ORDER))
    return costs


def run(cluster: Cluster, options: Namespace) -> Report:
    os.environ.update(create_ledger(cluster, "length"))
    costs, misses = asyncio.run(_measure()), []
    columns = (f"ms each of {SHORT:,}", f"ms each of {LONG:,}", "ratio")
    table = Table("ends in", *columns, title="Effects in one workflow")
    for ending, cost in costs.items():
        ratio = cost[LONG] / cost[SHORT]
        table.add_row(ending, f"{cost[SHORT]:.2f}", f"{cost[LONG]:.2f}", f"{ratio:.2f}")
        if ratio > TARGET:
            misses.append(f"an effect costs {ratio:.1f} times as much before a long {ending}")
    return Report({"ms_each": costs}, table, misses)
