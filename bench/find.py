"""`find` in a ledger with a million effects, and how quickly its index is filled.

The runtime makes 2,000 workflows of two effects, and every match is among them. The other effects
are made in SQL. Each has a copy of a real effect's records under another name, a row in `streams`,
and an entry with six hashes: four or five made-up ones, and the true hashes of the common currency
and, for every tenth, of the tenant. No seal of theirs verifies, so the benchmark fails if a search
has to read one. The index on the hashes is built in one go, and the tables are then vacuumed.
"""

import asyncio
import json
import multiprocessing
import os
import subprocess
import sys
import time
from argparse import Namespace, _ArgumentGroup
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psycopg
from rich.table import Column, Table

import onceward as ow
from bench.harness import Report, create_ledger
from bench.workflows.contender import expect
from onceward._ledger.embedded import Cluster
from onceward._ops.find import indexer

TARGET_MS = 200
CALLERS = 100
REAL = 2000  # workflows of two effects; half of them are made after nearly all else
FRESH = 20  # workflows that are not in the index when they are sought
REQUESTS = 20  # of each kind
COMMANDS = 5

# Copies of one real effect's records under other names. No seal of theirs verifies, so a search
# that had to read one would say so, and fail the benchmark. One in twenty is dated between the two
# halves of the real work, and the others before it.
_FILL = """
    CREATE TEMPORARY VIEW filler AS
    SELECT n, 'effect:' || lpad(to_hex(n * (4294967295 / %(count)s)), 8, '0')
              || left(md5(n::text), 24) AS name,
           CASE WHEN n %% 20 = 0 THEN to_timestamp(%(between)s) + n / 20 * interval '1 microsecond'
                ELSE to_timestamp(%(before)s - n) END AS at
    FROM generate_series(1::bigint, %(count)s) n;

    INSERT INTO onceward.log
    SELECT log_id, session_epoch, at, event_id, schema_version, name, effect_id, producer_id,
           route_status, payload_digest, payload
    FROM filler, (SELECT * FROM onceward.log WHERE destination = %(model)s) model;

    INSERT INTO onceward.streams (head, searched, opened_at, blocked, stream, app, code, state)
    SELECT head, head, at, false, name, app, code, state
    FROM filler, (SELECT * FROM onceward.streams WHERE stream = %(model)s) model;

    DROP INDEX onceward.search_terms;
    INSERT INTO onceward.search_entries (head, begun_at, secrets, stream, app, terms)
    SELECT 2, at, 0, name, 'shop', ARRAY[
        hashint8extended(n, 1), hashint8extended(n, 2), hashint8extended(n / 5, 3),
        hashint8extended(n %% 9000, 4), %(everywhere)s,
        CASE WHEN n %% 10 = 1 THEN %(dormant)s ELSE hashint8extended(n %% 100, 5) END
    ] FROM filler
"""


def add_options(options: _ArgumentGroup) -> None:
    options.add_argument(
        "--among", type=int, default=1_000_000, metavar="N", help="(default: 1000000)"
    )


class Cost(NamedTuple):
    """In milliseconds. Other jobs on the machine stretch the first far more than the second."""

    elapsed: float
    cpu: float


class _Stopwatch:
    """Counts the CPU of this process, of those that it has waited for, and of its sessions."""

    def __init__(self, owner_url: str) -> None:
        query = "SELECT pid FROM pg_stat_activity WHERE application_name = 'onceward'"
        with psycopg.connect(owner_url) as owner:
            self._sessions = [Path(f"/proc/{pid}/schedstat") for (pid,) in owner.execute(query)]
        self._began = self._now()

    def _now(self) -> Cost:
        server = sum(int(file.read_text().split()[0]) for file in self._sessions) / 1e9
        own = time.process_time() + os.times().children_user + os.times().children_system
        return Cost(time.perf_counter() * 1000, (own + server) * 1000)

    def stop(self) -> Cost:
        return Cost(*(now - began for now, began in zip(self._now(), self._began, strict=True)))


class _Shop:
    def __init__(self, owner_url: str) -> None:
        self._owner_url = owner_url
        self.app = app = ow.App("shop", lease=60)

        @app.tool(key="order")
        async def charge(order: int, email: str, cents: int, currency: str) -> dict[str, str]:
            return {"id": f"ch_{order}"}

        @app.tool(key="order")
        async def ship(order: int, email: str) -> dict[str, str]:
            return {"parcel": f"parcel-{order}"}

        @app.workflow(key="order")
        async def book(order: int, email: str) -> None:
            await charge(order, email, 900, "EUR")
            await ship(order, email)

        self._book = book

    async def sell(self, orders: Iterable[int], tenant: str) -> None:
        left = iter(orders)

        async def caller() -> None:
            for order in left:
                await self._book(order, f"guest{order // 5}@example.com")

        with ow.tenant(tenant):
            await asyncio.gather(*(caller() for _ in range(CALLERS)))

    async def timed(self, text: str, matches: int) -> Cost:
        watch = _Stopwatch(self._owner_url)
        found = await self.app.find(text)
        taken = watch.stop()
        expect(f"matches of {text}", len(found.matches), matches)
        expect("streams not searched", found.unsearched + found.unverified + found.partial, 0)
        return taken


def _fill(owner_url: str, values: dict[str, Any]) -> None:
    with psycopg.connect(owner_url, autocommit=True, cursor_factory=psycopg.ClientCursor) as owner:
        [(definition,)] = owner.execute("SELECT pg_get_indexdef('onceward.search_terms'::regclass)")
        [(model,)] = owner.execute("SELECT min(stream) FROM onceward.streams")
        owner.execute("SET maintenance_work_mem = '256MB'")
        owner.execute(_FILL, values | {"model": model})
        owner.execute(definition)
        owner.execute("VACUUM ANALYZE")
        owner.execute("CHECKPOINT")


async def _in_process(owner_url: str, count: int) -> tuple[dict[str, list[Cost]], Cost]:
    indexer.PAUSE = 86400  # so that the indexing can be timed by itself
    shop, first, before = _Shop(owner_url), 100_000, time.time()
    async with shop.app:
        await shop.sell(range(first, first + REAL // 2), "dormant")
        between = time.time()
        await asyncio.sleep(1 + count / 20e6)
        await shop.sell(range(first + REAL // 2, first + REAL), "busy")

        host = shop.app._host()
        key = (await host.ask(lambda _: host.ledger.search.backlog(1))).key
        values = {"count": count - 2 * REAL, "before": before, "between": between}
        for name, term in (("everywhere", "eur"), ("dormant", "dormant")):
            values[name] = int(key.hashes([term]).strip("{}"))
        await asyncio.to_thread(_fill, owner_url, values)

        watch = _Stopwatch(owner_url)
        await host.ask(lambda worker: indexer.Indexer(worker, host.ledger).catch_up())
        indexing = watch.stop()

        orders = range(first, first + REAL, REAL // REQUESTS)
        queries = {
            "an order number": [(str(order), 3) for order in orders],
            "a provider's id in a result": [(f"ch_{order}", 1) for order in orders],
            "a customer's email": [(f"guest{order // 5}@example.com", 15) for order in orders],
            "a value that none has": [(f"none-{order}", 0) for order in orders],
            "a value that nearly all have": [("EUR", 50)] * REQUESTS,
            "a tenant with a tenth of all, none of it recent": [("dormant", 50)] * REQUESTS,
        }
        times = {name: [await shop.timed(*one) for one in asked] for name, asked in queries.items()}
        fresh = times[f"an order among {FRESH} that are not indexed yet"] = []
        for order in range(2 * first, 2 * first + FRESH * REQUESTS, FRESH):
            await shop.sell(range(order, order + FRESH), "busy")
            fresh.append(await shop.timed(str(order), 3))
    return times, indexing


def _measure(
    owner_url: str, settings: dict[str, str], count: int
) -> tuple[dict[str, list[Cost]], Cost]:
    os.environ.update(settings)
    return asyncio.run(_in_process(owner_url, count))


def _command(settings: dict[str, str], *words: str) -> tuple[Cost, bytes]:
    """Its CPU is that of the command alone."""
    watch = _Stopwatch(settings["ONCEWARD_DATABASE_URL"])
    line = [sys.executable, "-m", "onceward", *words]
    output = subprocess.check_output(line, env=os.environ | settings)
    return watch.stop(), output


def run(cluster: Cluster, options: Namespace) -> Report:
    count, settings = options.among, create_ledger(cluster, "find")
    if count <= 2 * REAL:
        raise SystemExit(f"--among must be more than the {2 * REAL} that are real.")
    print(f"find: making {count:,} effects", file=sys.stderr)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        times, indexing = process.submit(
            _measure, cluster.url(database="find"), settings, count
        ).result()
    misses = [
        f"finding {name} took up to {max(taken).elapsed:.0f} ms, and should take under {TARGET_MS}"
        for name, taken in times.items()
        if max(taken).elapsed >= TARGET_MS
    ]
    whole, idle = [], []
    for order in range(100_001, 100_001 + COMMANDS):
        taken, output = _command(settings, "find", str(order), "--json")
        expect("matches of the command", len(json.loads(output)["matches"]), 3)
        whole.append(taken)
        idle.append(_command(settings, "--version")[0])
    times |= {"`onceward find`, with start-up": whole, "`onceward --version`, to compare": idle}
    with psycopg.connect(cluster.url(database="find")) as owner:
        [(size,)] = owner.execute("SELECT pg_total_relation_size('onceward.search_entries')")

    columns = ("median ms", "slowest ms", "median CPU ms")
    rate, cpu_rate = (3 * REAL * 1000 / taken for taken in indexing)
    table = Table(
        "sought",
        *(Column(name, justify="right") for name in columns),
        title=f"Find among {count:,} effects",
        caption=f"Indexed {rate:,.0f} streams a second, or {cpu_rate:,.0f} in a second of CPU. "
        f"The index takes {size >> 20:,} MiB.",
    )
    results = {}
    for name, costs in times.items():
        elapsed, cpu = zip(*costs, strict=True)
        results[name] = dict(
            zip(columns, (median(elapsed), max(elapsed), median(cpu)), strict=True)
        )
    for name, figures in results.items():
        table.add_row(name, *(f"{ms:.0f}" for ms in figures.values()))
    totals = {"effects": count, "index_bytes": size, "streams_per_second": rate}
    totals["streams_per_cpu_second"] = cpu_rate
    return Report({**totals, "results": results}, table, misses)
