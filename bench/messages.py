"""No-op messages, beside Procrastinate's no-op jobs."""

import asyncio
import multiprocessing
import os
import sys
import time
from argparse import Namespace, _ArgumentGroup
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean

import psycopg
from rich.table import Column, Table

from bench.harness import Report, create_database, create_ledger
from bench.workflows.contender import expect
from onceward._ledger.embedded import Cluster
from onceward._ledger.embedded.cluster import SUPERUSER

OURS, OURS_WITH_TX, THEIRS = "onceward", "onceward, with tx", "procrastinate"
TARGET_RATIO = 3
SENDERS = 64
ROUNDS = 3

Times = tuple[float, float]  # seconds to send them all, and to handle them all


def add_options(options: _ArgumentGroup) -> None:
    add = options.add_argument
    add("--messages", type=int, default=4000, metavar="N", help="in one round (default: 4000)")
    add("--handlers", type=int, default=8, metavar="N", help="at once (default: 8)")
    add("--jobs-pool", type=int, default=8, metavar="N", help="Procrastinate's (default: 8)")


async def _timed(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def _send_all(send: Callable[[int], Awaitable[object]], numbers: range) -> None:
    left = iter(numbers)

    async def sender() -> None:
        for number in left:
            await send(number)

    await asyncio.gather(*(sender() for _ in range(SENDERS)))


async def _ours(name: str, settings: dict[str, str], numbers: range, options: Namespace) -> Times:
    import onceward as ow

    os.environ.update(settings)
    till, billing, seen, ended = ow.App("till"), ow.App("billing"), [], asyncio.Event()

    async def handle(message: ow.Message) -> None:
        seen.append(message.payload["number"])
        if len(seen) == len(numbers):
            ended.set()

    async def handle_with_tx(message: ow.Message, tx: object) -> None:
        await handle(message)

    async def handle_all() -> None:
        async with billing:  # leaving it waits until each is stored as done
            await ended.wait()

    inbox = billing.inbox("billing", concurrency=options.handlers)
    inbox(handle) if name == OURS else inbox(handle_with_tx)
    async with till:
        sent = _send_all(lambda n: till.send("billing", {"number": n}, key=n), numbers)
        sending = await _timed(sent)
        _analyze(settings["ONCEWARD_DATABASE_URL"])
        times = sending, await _timed(handle_all())
    done = "SELECT count(*) FROM onceward.log WHERE route_status = 'done'"
    _verify(settings["ONCEWARD_DATABASE_URL"], done, seen, numbers)
    return times


async def _theirs(url: str, numbers: range, options: Namespace) -> Times:
    import procrastinate

    pool = {"min_size": options.jobs_pool, "max_size": options.jobs_pool}
    app, seen = (
        procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url, **pool)),
        [],
    )

    @app.task(name="billing")
    async def handle(number: int) -> None:
        seen.append(number)

    async with app.open_async():
        if not numbers.start:
            await app.schema_manager.apply_schema_async()
        sending = await _timed(_send_all(lambda n: handle.defer_async(number=n), numbers))
        _analyze(url)
        worker = app.run_worker_async(concurrency=options.handlers, wait=False, listen_notify=False)
        times = sending, await _timed(worker)
    _verify(
        url, "SELECT count(*) FROM procrastinate_jobs WHERE status = 'succeeded'", seen, numbers
    )
    return times


def _analyze(url: str) -> None:
    """As autovacuum would in a longer run. Procrastinate's plans need it."""
    with psycopg.connect(url, user=SUPERUSER, autocommit=True) as connection:
        connection.execute("VACUUM ANALYZE")


def _verify(url: str, count_done: str, seen: list[int], numbers: range) -> None:
    expect("calls of the handler", len(seen), len(numbers))
    expect("distinct calls of the handler", len(set(seen)), len(numbers))
    with psycopg.connect(url) as connection:
        expect("stored as done", connection.execute(count_done).fetchall()[0][0], numbers.stop)


def _round(name: str, place: dict[str, str] | str, numbers: range, options: Namespace) -> Times:
    if isinstance(place, str):
        return asyncio.run(_theirs(place, numbers, options))
    return asyncio.run(_ours(name, place, numbers, options))


def run(cluster: Cluster, options: Namespace) -> Report:
    places = {
        OURS: create_ledger(cluster, "messages"),
        OURS_WITH_TX: create_ledger(cluster, "messages_with_tx"),
        THEIRS: create_database(cluster, THEIRS),
    }
    names, count = list(places), options.messages
    times: dict[str, list[Times]] = {name: [] for name in names}
    for number in range(ROUNDS):
        print(f"messages: round {number + 1} of {ROUNDS}", file=sys.stderr)
        for name in names:
            numbers = range(number * count, (number + 1) * count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                times[name].append(
                    process.submit(_round, name, places[name], numbers, options).result()
                )
        names.append(names.pop(0))
    return _report(times, count)


def _report(times: dict[str, list[Times]], count: int) -> Report:
    columns = ("sent/s", "handled/s", "both/s", "ratio")
    table = Table(
        "contender",
        *(Column(name, justify="right") for name in columns),
        title="No-op messages or jobs",
        caption="both: sent, and then handled; ratio: of that, to Procrastinate's",
    )
    figures: dict[str, dict[str, float]] = {}
    for name, rounds in times.items():
        sending, handling = map(fmean, zip(*rounds, strict=True))
        rates = [count / seconds for seconds in (sending, handling, sending + handling)]
        ratio = fmean(map(sum, times[THEIRS])) / (sending + handling)
        figures[name] = dict(zip(columns, (*rates, ratio), strict=True))
        table.add_row(name, *(f"{rate:.0f}" for rate in rates), f"{ratio:.2f}")
    misses = [
        f"{name}: messages go at {ratio:.2f} times the rate of Procrastinate's jobs, and should go "
        f"at least at {TARGET_RATIO} times"
        for name in (OURS, OURS_WITH_TX)
        if (ratio := figures[name]["ratio"]) < TARGET_RATIO
    ]
    return Report({"results": figures}, table, misses)
