"""What an old snapshot costs, which keeps vacuum from removing any dead row."""

import asyncio
import os
import statistics
import time
from argparse import Namespace, _ArgumentGroup
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psycopg
from rich.table import Table

import onceward as ow
from bench.harness import Report, create_ledger
from onceward._ledger.embedded import Cluster
from onceward._ledger.sql import SQL

STEPS = 4  # effects in a workflow
CALLERS = 100
STRETCHES = 5
LOSE_EVERY = 100  # replies, so that there are unknown outcomes that a mistake could repeat


class Stretch(NamedTuple):
    effects_per_second: float
    sweep_ms: float  # of an idle worker, once the stretch is over


def add_options(options: _ArgumentGroup) -> None:
    options.add_argument("--snapshot-effects", type=int, default=100_000, help="(default: 100000)")


@contextmanager
def old_snapshot(url: str) -> Iterator[int]:
    """Gives the process id of the session that holds it."""
    with psycopg.connect(url) as session:
        session.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        yield session.info.backend_pid


async def load(effects: int) -> tuple[Counter[str], list[Stretch]]:
    """How often the provider acted on each key, and how the ledger fared in each stretch."""
    app, acts = ow.App("snapshot"), Counter[str]()

    @app.tool(key="item", settles_in=1)
    async def act(item: str) -> str:
        acts[item] += 1
        if len(acts) % LOSE_EVERY == 0:
            raise TimeoutError("the reply was lost")
        return item

    @act.lookup
    async def find(item: str) -> object:
        return item if item in acts else ow.ABSENT

    @app.workflow(key="number")
    async def job(number: int) -> None:
        for step in range(STEPS):
            await act(f"{number}-{step}")

    async def caller(numbers: Iterator[int]) -> None:
        for number in numbers:
            await job(number)

    size, stretches = effects // STEPS // STRETCHES, []
    async with app:
        for first in range(0, size * STRETCHES, size):
            numbers, began = iter(range(first, first + size)), time.monotonic()
            await asyncio.gather(*(caller(numbers) for _ in range(CALLERS)))
            stretches.append(Stretch(size * STEPS / (time.monotonic() - began), _sweep_ms()))
    return acts, stretches


def _sweep_ms() -> float:
    values, times = {"app": "snapshot", "codes": [], "seconds": 10, "most": 100}, []
    with psycopg.connect(os.environ["ONCEWARD_DATABASE_URL"], autocommit=True) as connection:
        for _ in range(5):
            began = time.monotonic()
            connection.execute(SQL["sweep"], values)
            times.append(1000 * (time.monotonic() - began))
    return statistics.median(times)


def run(cluster: Cluster, options: Namespace) -> Report:
    effects = options.snapshot_effects
    os.environ.update(create_ledger(cluster, "snapshot_none"))
    runs = {"none": asyncio.run(load(effects))}
    os.environ.update(create_ledger(cluster, "snapshot_old"))
    with old_snapshot(cluster.url(database="snapshot_old")):
        runs["old"] = asyncio.run(load(effects))

    table = Table("snapshot", "effects so far", "effects/s", "sweep ms", title="Blocked vacuum")
    figures: dict[str, object] = {}
    misses = []
    for name, (acts, stretches) in runs.items():
        figures[name] = [stretch._asdict() for stretch in stretches]
        for number, (rate, sweep) in enumerate(stretches, 1):
            so_far = len(acts) * number // STRETCHES
            table.add_row(name, f"{so_far:,}", f"{rate:,.0f}", f"{sweep:.1f}")
        if duplicates := acts.total() - len(acts):
            misses.append(f"{duplicates} duplicates with snapshot {name}")
    return Report(figures, table, misses)
