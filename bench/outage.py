"""A backlog of started workflows meets a provider that hangs, and then fails."""

import asyncio
import os
import threading
import time
from argparse import Namespace, _ArgumentGroup
from collections import Counter

import psycopg
from rich.table import Table

import onceward as ow
from bench.harness import Report, create_ledger
from onceward._ledger.embedded import Cluster

MOST_HOLDS = 100
HANGS, LASTS = 5.0, 20.0
_ENDED = "SELECT count(*) FROM onceward.streams WHERE label IS NOT NULL AND state = 'committed'"


def add_options(options: _ArgumentGroup) -> None:
    options.add_argument("--backlog", type=int, default=1000, metavar="N", help="(default: 1000)")


async def _measure(url: str, backlog: int, plain: bool) -> dict[str, int]:
    app, ends = ow.App("outage"), time.monotonic() + LASTS
    requests: list[tuple[int, float]] = []  # each order, and when it came

    def hangs(order: int) -> bool:
        requests.append((order, time.monotonic()))
        return time.monotonic() < ends

    async def asynchronous(order: int) -> None:
        if hangs(order):
            await asyncio.sleep(HANGS)
            raise TimeoutError("no reply")

    def blocking(order: int) -> None:
        if hangs(order):
            time.sleep(HANGS)
            raise TimeoutError("no reply")

    mail = app.tool(name="mail", key="order")(blocking if plain else asynchronous)

    async def job(order: int) -> None:
        await mail(order)  # type: ignore[misc]

    workflow = app.workflow(name="job", key="order")((lambda order: mail(order)) if plain else job)
    threads = 0
    async with app:
        if plain:
            starting = asyncio.ensure_future(
                asyncio.to_thread(list, map(workflow.start, range(backlog)))
            )
        else:
            starting = asyncio.gather(*map(workflow.start, range(backlog)))
        with psycopg.connect(url, autocommit=True) as connection:
            while True:
                await asyncio.sleep(0.25)
                threads = max(threads, threading.active_count())
                failed = [at for _, at in requests if at < ends]
                [(ended,)] = connection.execute(_ENDED)
                if starting.done() and ended + len(failed) >= backlog and time.monotonic() > ends:
                    break
        await asyncio.sleep(HANGS)
        holds = await app.holds()
    return {
        "at once": max(sum(at <= other < at + HANGS for other in failed) for at in failed),
        "holds": len(holds),
        "committed": ended,
        "duplicates": sum(n > 1 for n in Counter(order for order, _ in requests).values()),
        "threads": threads,
    }


def run(cluster: Cluster, options: Namespace) -> Report:
    figures = {}
    for kind in ("async", "plain"):
        os.environ.update(settings := create_ledger(cluster, f"outage_{kind}"))
        url = settings["ONCEWARD_DATABASE_URL"]
        figures[kind] = asyncio.run(_measure(url, options.backlog, kind == "plain"))
    table = Table("functions", *figures["async"], title="After an outage")
    for kind, found in figures.items():
        table.add_row(kind, *map(str, found.values()))
    misses = [
        f"the outage left {found['holds']} holds and {found['duplicates']} duplicates"
        for found in figures.values()
        if found["holds"] > MOST_HOLDS or found["duplicates"]
    ]
    return Report(dict(figures), table, misses)
