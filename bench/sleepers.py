"""A worker beside 100,000 sleeping workflows, and how soon a signal wakes one."""

import asyncio
import contextlib
import os
import statistics
import time
from argparse import Namespace, _ArgumentGroup
from collections.abc import AsyncIterator
from datetime import timedelta
from functools import partial
from multiprocessing import get_context
from multiprocessing.connection import Connection
from multiprocessing.queues import SimpleQueue
from typing import Any

import psutil
import psycopg
from rich.console import Group
from rich.table import Table

import onceward as ow
from bench.harness import Report, create_ledger
from bench.workflows import BUSY
from bench.workflows.contender import Contender, expect
from bench.workflows.on_onceward import APP, Onceward
from bench.workflows.rounds import interleaved
from onceward._ledger.embedded import Cluster

WITHIN = 0.1  # of the rate and the memory with none
WAKE_MS = 50
SIGNALS = 200
BATCH = 100
_WAITING = "SELECT count(*) FROM onceward.streams WHERE state = 'waiting'"


def add_options(options: _ArgumentGroup) -> None:
    options.add_argument(
        "--sleepers", type=int, default=100_000, metavar="N", help="(default: 100000)"
    )


def _declare(app: ow.App, unwound: asyncio.Semaphore) -> Any:
    @app.workflow(key="number")
    async def nap(number: int) -> None:
        try:
            await app.sleep(timedelta(days=3))
        finally:
            unwound.release()

    return nap


def _mib() -> float:
    return psutil.Process().memory_info().rss / 2**20


def _waiting(settings: dict[str, str]) -> int:
    with psycopg.connect(settings["ONCEWARD_DATABASE_URL"]) as connection:
        [(count,)] = connection.execute(_WAITING)
    return int(count)


def _put_to_sleep(settings: dict[str, str], count: int, pipe: Connection) -> None:
    """Tells its size after a tenth of them, and after all."""

    async def main() -> None:
        app, room = ow.App(APP), asyncio.Semaphore(BATCH)
        nap, numbers = _declare(app, room), iter(range(count))

        async def caller() -> None:
            for number in numbers:
                await room.acquire()
                await nap.start(number)
                if number == count // 10:
                    pipe.send(_mib())

        async with app:
            await asyncio.gather(*(caller() for _ in range(BATCH)))
            for _ in range(BATCH):
                await room.acquire()
            pipe.send(_mib())

    os.environ.update(settings)
    asyncio.run(main())


@contextlib.asynccontextmanager
async def _contender(
    settings: dict[str, str], count: int, sizes: "SimpleQueue[tuple[int, float]]"
) -> AsyncIterator[Contender]:
    os.environ.update(settings)
    app = ow.App(APP)
    declared = Onceward(app)
    _declare(app, asyncio.Semaphore())
    async with app:
        yield declared
        sizes.put((count, _mib()))


def _receive(settings: dict[str, str], pipe: Connection) -> None:
    os.environ.update(settings)
    app = ow.App(APP)

    @app.workflow(key="number")
    async def ticket(number: int) -> None:
        await app.receive("reply")
        pipe.send(time.monotonic())

    async def main() -> None:
        async with app:
            pipe.send([await ticket.start(number) for number in range(SIGNALS)])
            await asyncio.to_thread(pipe.recv)

    asyncio.run(main())


async def _wake(settings: dict[str, str], sleepers: int) -> list[float]:
    """Milliseconds from the call of `signal` to the return of `receive`, in another process."""
    os.environ.update(settings)
    context, delays = get_context("spawn"), []
    ours, theirs = context.Pipe()
    receiver = context.Process(target=_receive, args=(settings, theirs), daemon=True)
    receiver.start()
    theirs.close()
    ids = await asyncio.to_thread(ours.recv)
    async with ow.App(APP) as sender:
        while _waiting(settings) < sleepers + SIGNALS:
            await asyncio.sleep(1)
        for id in ids:
            await asyncio.sleep(0.037)
            sent = time.monotonic()
            await sender.signal(id, "reply")
            delays.append(1000 * (await asyncio.to_thread(ours.recv) - sent))
    ours.send(None)
    receiver.join()
    return delays


def run(cluster: Cluster, options: Namespace) -> Report:
    context, many = get_context("spawn"), options.sleepers
    ledgers = {count: create_ledger(cluster, f"sleepers_{count}") for count in (0, many)}
    ours, theirs = context.Pipe()
    filler = context.Process(target=_put_to_sleep, args=(ledgers[many], many, theirs))
    filler.start()
    theirs.close()
    early, late = ours.recv(), ours.recv()
    filler.join()
    expect("sleeping workflows", _waiting(ledgers[many]), many)

    sizes = context.SimpleQueue()
    openers = {str(n): partial(_contender, settings, n, sizes) for n, settings in ledgers.items()}
    results = asyncio.run(interleaved(cluster, openers, [BUSY], options))[BUSY]
    mib = dict(sizes.get() for _ in ledgers)
    rates = {n: results[str(n)].per_second for n in ledgers}
    delays = asyncio.run(_wake(ledgers[many], many))
    median, p99 = statistics.median(delays), statistics.quantiles(delays, n=100)[98]

    table = Table("sleeping", "workflows/s", "range", "MiB", title="Beside sleeping workflows")
    for n in ledgers:
        table.add_row(f"{n:,}", f"{rates[n]:.0f}", results[str(n)].range, f"{mib[n]:.1f}")
    told = (
        f"The worker that put them to sleep had {early:.1f} MiB after a tenth, and {late:.1f} "
        f"after all. A signal wakes one in {median:.1f} ms at the median, and {p99:.1f} at p99."
    )
    checks = {
        "sleepers slow others": rates[many] < (1 - WITHIN) * rates[0],
        "sleepers take memory": mib[many] > (1 + WITHIN) * mib[0] or late > (1 + WITHIN) * early,
        f"a signal takes {median:.0f} ms": median >= WAKE_MS,
    }
    figures = {"per_second": rates, "mib": mib, "filler_mib": [early, late], "wake_ms": delays}
    return Report(
        dict(figures), Group(table, told), [miss for miss, is_so in checks.items() if is_so]
    )
