"""Workflows beside 10,000 others that are held, or that wait."""

import asyncio
import contextlib
import logging
import os
from argparse import Namespace, _ArgumentGroup
from collections.abc import AsyncIterator
from functools import partial
from multiprocessing import get_context
from multiprocessing.queues import SimpleQueue
from typing import Any

import psutil
import psycopg
from rich.table import Table

import onceward as ow
from bench.harness import Report, create_ledger
from bench.workflows import BUSY
from bench.workflows.contender import Contender, expect
from bench.workflows.on_onceward import APP, Onceward
from bench.workflows.rounds import interleaved
from onceward._ledger.embedded import Cluster

TARGET = 0.9  # of the rate with none
MOST_EXTRA = 4  # threads or connections
CALLERS = 100
KINDS = ("unknown", "approval", "resource", "block")
_OPEN = "SELECT count(*) FROM onceward.streams WHERE state = 'open'"
_SESSIONS = """SELECT count(*) FROM pg_stat_activity
WHERE datname = current_database() AND application_name = 'onceward'"""


def add_options(options: _ArgumentGroup) -> None:
    options.add_argument(
        "--waiting", type=int, default=10_000, metavar="N", help="(default: 10000)"
    )


def _stuck(app: ow.App) -> Any:
    """Gives a function that leaves one more workflow waiting, of each kind in turn."""

    async def unanswered(number: int) -> None:
        raise TimeoutError("no reply")

    def tool(name: str, **terms: Any) -> Any:
        return app.tool(name=name, key="number", pause_after=None, wait=0, **terms)(unanswered)

    tools = {
        "unknown": tool("mail"),
        "approval": tool("refund", approval=True),
        # The first in each line holds its resource with an unknown outcome.
        "resource": tool("move", resource=lambda number: f"account:{number // 40}"),
    }

    @app.workflow(key="number")
    async def stuck(number: int, kind: str) -> None:
        await tools[kind](number)

    async def leave(number: int) -> None:
        if (kind := KINDS[number % len(KINDS)]) in tools:
            with contextlib.suppress(ow.Held):
                await stuck(number, kind)
        else:
            async with app.begin(f"turn:{number}") as block:
                block.suspend()

    return leave


@contextlib.asynccontextmanager
async def _contender(
    settings: dict[str, str], count: int, reports: "SimpleQueue[tuple[int, dict[str, int]]]"
) -> AsyncIterator[Contender]:
    """The worker that is measured is the one that they were left in."""
    os.environ.update(settings)
    logging.disable(logging.WARNING)
    app, numbers = ow.App(APP), iter(range(count))
    declared, leave = Onceward(app), _stuck(app)

    async def caller() -> None:
        for number in numbers:
            await leave(number)

    async with app:
        await asyncio.gather(*(caller() for _ in range(CALLERS)))
        with psycopg.connect(settings["ONCEWARD_DATABASE_URL"]) as connection:
            [(waiting,)], [(sessions,)] = connection.execute(_OPEN), connection.execute(_SESSIONS)
        expect("waiting workflows", waiting, count)
        process = psutil.Process()
        used = {"threads": process.num_threads(), "connections": sessions}
        reports.put((count, used | {"MiB": process.memory_info().rss >> 20}))
        yield declared


def run(cluster: Cluster, options: Namespace) -> Report:
    reports, counts = get_context("spawn").SimpleQueue(), (0, options.waiting)
    openers = {
        str(n): partial(_contender, create_ledger(cluster, f"waiting_{n}"), n, reports)
        for n in counts
    }
    results = asyncio.run(interleaved(cluster, openers, [BUSY], options))[BUSY]
    used = dict(reports.get() for _ in counts)
    rates = {n: results[str(n)].per_second for n in counts}
    table = Table("waiting", "workflows/s", "range", *used[0], title="Beside waiting workflows")
    for n in counts:
        table.add_row(
            f"{n:,}", f"{rates[n]:.0f}", results[str(n)].range, *map(str, used[n].values())
        )
    misses = [
        f"waiting workflows hold {more} more {what}"
        for what in ("threads", "connections")
        if (more := used[options.waiting][what] - used[0][what]) > MOST_EXTRA
    ]
    if (ratio := rates[options.waiting] / rates[0]) < TARGET:
        misses.append(f"beside waiting workflows, others have {ratio:.0%} of their rate")
    return Report({"per_second": rates, "used": used}, table, misses)
