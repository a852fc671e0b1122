"""How long after a worker is killed another one runs its workflow."""

import asyncio
import multiprocessing
import os
import statistics
import time
from argparse import Namespace, _ArgumentGroup
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection

from rich.table import Table

import onceward as ow
from bench.harness import Report, create_ledger
from onceward._ledger.embedded import Cluster

LEASES = (2.0, 10.0)
ALLOWANCE = 1.0  # seconds beyond the lease
RENEWAL = 1.0  # the longest time between two renewals of a lease


def add_options(options: _ArgumentGroup) -> None:
    options.add_argument("--kills", type=int, default=10, help="for each lease (default: 10)")


def _app(
    lease: float, inside: Callable[[int], Awaitable[None]]
) -> tuple[ow.App, Callable[[int], Awaitable[None]]]:
    app = ow.App(f"takeover-{lease:g}", lease=lease)

    @app.workflow(key="number")
    async def job(number: int) -> None:
        await inside(number)

    return app, job


def _own(lease: float, number: int, pipe: Connection) -> None:
    async def stay(asked: int) -> None:
        pipe.send(asked)
        await asyncio.Event().wait()

    _, job = _app(lease, stay)

    async def main() -> None:
        await job(number)

    asyncio.run(main())


async def _measure(lease: float, kills: int) -> list[float]:
    taken: asyncio.Queue[float] = asyncio.Queue()

    async def note(number: int) -> None:
        taken.put_nowait(time.monotonic())

    app, _ = _app(lease, note)
    context, delays = multiprocessing.get_context("spawn"), []
    async with app:
        for number in range(kills):
            ours, theirs = context.Pipe()
            owner = context.Process(target=_own, args=(lease, number, theirs))
            owner.start()
            theirs.close()
            try:
                await asyncio.to_thread(ours.recv)
                # The kills are spread over the time between two renewals.
                await asyncio.sleep(RENEWAL * number / kills)
            finally:
                owner.kill()
            killed = time.monotonic()
            delays.append(await asyncio.wait_for(taken.get(), 3 * lease + 10) - killed)
            owner.join()
    return delays


def run(cluster: Cluster, options: Namespace) -> Report:
    os.environ.update(create_ledger(cluster, "takeover"))
    table = Table("lease s", "kills", "median s", "slowest s", title="From SIGKILL to the re-run")
    figures, misses = [], []
    for lease in LEASES:
        delays = asyncio.run(_measure(lease, options.kills))
        median, slowest = statistics.median(delays), max(delays)
        table.add_row(f"{lease:g}", str(len(delays)), f"{median:.2f}", f"{slowest:.2f}")
        figures.append({"lease": lease, "seconds": delays})
        if slowest > lease + ALLOWANCE:
            misses.append(f"with a lease of {lease:g} s, a takeover took {slowest:.2f} s")
    return Report({"results": figures}, table, misses)
