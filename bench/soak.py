"""A worker's memory over a quarter of an hour of work, with faults at the provider and below."""

import asyncio
import contextlib
import itertools
import logging
import os
import random
import sqlite3
import statistics
import sys
import time
from argparse import Namespace, _ArgumentGroup
from multiprocessing import get_context
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import psutil
import psycopg
from rich.table import Table

import onceward as ow
from bench.harness import Report, create_ledger
from onceward._ledger.embedded import Cluster

MOST_MIB = 200
MOST_GROWTH = 1.1  # of the last fifth over the second
FIFTHS = 5
CALLERS = 32
LEASE = 3
BLOW_EVERY = 30  # seconds
FAULTS = 0.02  # the share of requests that meet each kind
_CUT = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = 'soak' AND application_name = 'onceward'"""


def add_options(options: _ArgumentGroup) -> None:
    options.add_argument("--minutes", type=float, default=15, help="(default: 15)")


class _Provider:
    """Its records are on disk, so that they are no part of the worker's memory."""

    def __init__(self, path: Path) -> None:
        self.chance = random.Random(1).random
        self._records = sqlite3.connect(path, isolation_level=None)
        self._records.executescript(
            "PRAGMA journal_mode = off; PRAGMA synchronous = off;"
            "CREATE TABLE acts (id text PRIMARY KEY, times integer) WITHOUT ROWID"
        )

    async def act(self) -> str:
        id, fault = ow.current().effect_id, int(self.chance() / FAULTS)
        if fault == 0:
            raise ow.NotSent("rate limited")
        if fault == 1:
            raise TimeoutError("the request was lost")
        upsert = "INSERT INTO acts VALUES (?, 1) ON CONFLICT DO UPDATE SET times = times + 1"
        self._records.execute(upsert, [id])
        if fault == 2:
            raise TimeoutError("the reply was lost")
        if fault == 3:
            await asyncio.sleep(60)  # past its timeout
        return id

    def has(self, id: str) -> bool:
        return bool(self._records.execute("SELECT 1 FROM acts WHERE id = ?", [id]).fetchall())

    async def find(self) -> Any:
        return id if self.has(id := ow.current().effect_id) else ow.ABSENT


def _declare(app: ow.App, provider: _Provider) -> Any:
    terms: dict[str, Any] = {"timeout": 0.3, "settles_in": 0.1, "pause_after": None}

    @app.tool(key="order", **terms)
    async def charge(order: int) -> str:
        return await provider.act()

    @charge.undo(**terms)
    async def refund(result: str) -> str:
        return await provider.act()

    @app.tool(key="order", wait=0, **terms)
    async def mail(order: int) -> str:
        return await provider.act()

    @charge.lookup
    async def find_charge() -> Any:
        return await provider.find()

    @refund.lookup
    async def find_refund(result: str) -> Any:
        return await provider.find()

    @app.workflow(key="order")
    async def book(order: int) -> None:
        await charge(order)
        if order % 10 == 0:
            raise ValueError("sold out")
        await mail.on_commit(order)

    return book


async def _work(records: Path, stop: Event) -> None:
    app, provider, orders = ow.App("soak", lease=LEASE), _Provider(records), itertools.count()
    book = _declare(app, provider)

    async def caller() -> None:
        while not stop.is_set():
            with contextlib.suppress(ow.Aborted, ow.Held, ow.Unavailable):
                await book(next(orders))

    async def operator() -> None:
        while not stop.is_set():
            await asyncio.sleep(2)
            with contextlib.suppress(ow.Unavailable, ow.Conflict):
                for hold in await app.holds():
                    if (hold.tool, hold.kind) == ("mail", "unknown"):
                        happened = provider.has(hold.effect_id)
                        await app.resolve(hold.effect_id, happened=happened, by="operator")

    async with app:
        await asyncio.gather(operator(), *(caller() for _ in range(CALLERS)))


def _worker(settings: dict[str, str], records: Path, stop: Event) -> None:
    os.environ.update(settings)
    logging.disable(logging.ERROR)
    asyncio.run(_work(records, stop))


def _strike(number: int, cluster: Cluster, worker: psutil.Process) -> None:
    if number % 3 == 0:
        with psycopg.connect(cluster.url()) as connection:
            connection.execute(_CUT)
    elif number % 3 == 1:
        cluster.kill()
        cluster.start()
    else:
        worker.suspend()
        time.sleep(LEASE + 1)
        worker.resume()


def _watch(cluster: Cluster, worker: psutil.Process, seconds: float) -> tuple[list[float], int]:
    """Its MiB each second, and how many blows it was dealt."""
    began, sizes, blows = time.monotonic(), [], 0
    while (elapsed := time.monotonic() - began) < seconds:
        time.sleep(1)
        sizes.append(worker.memory_info().rss / 2**20)
        if elapsed > BLOW_EVERY * (blows + 0.5):
            _strike(blows, cluster, worker)
            blows += 1
    return sizes, blows


def run(cluster: Cluster, options: Namespace) -> Report:
    print(f"soak: {options.minutes:g} minutes", file=sys.stderr)
    context, records = get_context("spawn"), cluster.folder / "provider.sqlite"
    stop = context.Event()
    worker = context.Process(target=_worker, args=(create_ledger(cluster, "soak"), records, stop))
    worker.start()
    try:
        sizes, blows = _watch(cluster, psutil.Process(worker.pid), 60 * options.minutes)
        stop.set()
        worker.join(120)
    finally:
        worker.kill()
    if worker.exitcode != 0:
        raise RuntimeError("the worker failed, or did not end: its own error is above")
    with contextlib.closing(sqlite3.connect(records)) as provider:
        [(effects, acts)] = provider.execute("SELECT count(*), sum(times) FROM acts")

    step = len(sizes) // FIFTHS
    medians = [statistics.median(sizes[n * step : (n + 1) * step]) for n in range(FIFTHS)]
    counts = {"effects": effects, "duplicates": acts - effects, "blows": blows}
    table = Table("what", "was", title=f"A soak of {options.minutes:g} minutes")
    table.add_row("median MiB of each fifth", ", ".join(f"{size:.1f}" for size in medians))
    table.add_row("peak MiB", f"{max(sizes):.1f}")
    for name, count in counts.items():
        table.add_row(name, f"{count:,}")
    checks = {
        f"the worker reached {max(sizes):.0f} MiB": max(sizes) * 2**20 > MOST_MIB * 10**6,
        f"the worker grew to {medians[-1]:.0f} MiB": medians[-1] > MOST_GROWTH * medians[1],
        f"the soak had {acts - effects} duplicates": acts > effects,
    }
    misses = [miss for miss, missed in checks.items() if missed]
    return Report({"median_mib": medians, "peak_mib": max(sizes), **counts}, table, misses)
