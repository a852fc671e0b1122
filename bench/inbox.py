"""The console's inbox, served by `onceward serve` from a ledger full of holds."""

import asyncio
import contextlib
import html
import logging
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from argparse import Namespace, _ArgumentGroup
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import httpx
import psycopg
from rich.table import Column, Table

from bench.harness import Report, create_ledger
from bench.workflows.contender import expect
from onceward._ledger.embedded import Cluster
from onceward._ledger.inbox import Place
from onceward._web.console import inbox_forms, operators
from onceward._web.console.inbox import PAGE_SIZE

TARGET_MS = 200
CALLERS = 200
REQUESTS = 40  # of each kind
RARE = 30


def add_options(options: _ArgumentGroup) -> None:
    options.add_argument(
        "--holds", type=int, default=100_000, metavar="N", help="(default: 100000)"
    )


async def _hold(count: int) -> None:
    """Through the runtime, as any app would. The rare ones come last, behind all others."""
    import onceward as ow

    app = ow.App("shop", lease=30)

    async def unanswered(order: int, to: str) -> None:
        raise TimeoutError("no reply")

    mail, fax = (
        app.tool(name=n, key="order", pause_after=None)(unanswered) for n in ("mail", "fax")
    )
    refund = app.tool(name="refund", key="order", approval=True)(unanswered)

    @app.workflow(key="order")
    async def book(order: int, to: str) -> None:
        await mail(order, to)

    left = iter(range(count))

    async def caller() -> None:
        for order in left:
            common = book if order % 10 == 0 else mail
            call = fax if order >= count - RARE else refund if order >= count * 0.95 else common
            with contextlib.suppress(ow.Held):
                await call(order, f"guest{order}@example.com")

    async with app:
        await asyncio.gather(*(caller() for _ in range(CALLERS)))


def _fill(settings: dict[str, str], count: int) -> None:
    os.environ.update(settings)
    logging.disable(logging.WARNING)
    asyncio.run(_hold(count))


@contextlib.contextmanager
def _signed_in(settings: dict[str, str], password: str) -> Iterator[httpx.Client]:
    command = [sys.executable, "-m", "onceward", "serve", "--port", "0"]
    env = {**os.environ, **settings}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            origin = next(iter(server.stdout or ())).split()[-1]
            with httpx.Client(
                base_url=f"{origin}/console", follow_redirects=True, trust_env=False, timeout=60
            ) as client:
                client.post("/sign-in", data={"name": "bench", "password": password})
                yield client
        except Exception:
            log.seek(0)
            print(log.read(), file=sys.stderr)
            raise
        finally:
            server.terminate()


def _field(name: str, page: httpx.Response) -> list[str]:
    found = re.findall(f'type="hidden" name="{name}" value="(.+?)"', page.raise_for_status().text)
    return list(map(html.unescape, found))


def _timed(request: Callable[[], httpx.Response], items: int) -> list[float]:
    times = []
    for _ in range(REQUESTS):
        began = time.perf_counter()
        page = request()
        times.append((time.perf_counter() - began) * 1000)
        expect("items on the page", len(_field("item", page)), items)
    return times


def _measure(client: httpx.Client, deep: Place) -> dict[str, list[float]]:
    queries = {
        "first page": {},
        "a page 90% of the way in": {"after": inbox_forms.cursor(deep)},
        "a rare tool": {"tool": "fax"},
        "approvals": {"what": "approval"},
    }
    times = {
        name: _timed(lambda query=query: client.get("/", params=query), PAGE_SIZE)  # type: ignore[misc]
        for name, query in queries.items()
    }
    times["a workflow by its id"] = _timed(lambda: client.get("/", params={"id": "book:10"}), 1)
    page = client.get("/")

    def decide() -> httpx.Response:
        nonlocal page
        form = {name: _field(name, page)[0] for name in ("csrf", "item")}
        page = client.post("/inbox/decide", data={**form, "choice": "happened"})
        return page

    return times | {"a decision, and the page after it": _timed(decide, PAGE_SIZE)}


def run(cluster: Cluster, options: Namespace) -> Report:
    count, settings = options.holds, create_ledger(cluster, "inbox")
    if count < 2000:
        raise SystemExit("--holds must be at least 2000, or some pages would not be full.")
    print(f"inbox: making {count:,} holds", file=sys.stderr)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_fill, settings, count).result()
    accounts = cluster.folder / "operators.json"
    settings["ONCEWARD_OPERATOR_FILE"] = str(accounts)
    held = "SELECT held_at, stream FROM onceward.streams WHERE held_at <= now() ORDER BY 1, 2"
    decided = "SELECT FROM onceward.log WHERE route_status = 'decided'"
    with psycopg.connect(settings["ONCEWARD_DATABASE_URL"], autocommit=True) as connection:
        places = connection.execute(held).fetchall()
        expect("holds", len(places), count)
        with _signed_in(settings, operators.add(accounts, "bench", "operator")) as client:
            times = _measure(client, Place(*places[count * 9 // 10]))
        expect("sealed decisions", connection.execute(decided).rowcount, REQUESTS)
    return _report(times, count)


def _report(times: dict[str, list[float]], count: int) -> Report:
    columns = ("median ms", "slowest ms")
    table = Table(
        "request",
        *(Column(name, justify="right") for name in columns),
        title=f"The inbox with {count:,} holds",
        caption=f"{REQUESTS} requests each, over HTTP, with every seal on the page verified",
    )
    figures, misses = {}, []
    for name, taken in times.items():
        figures[name] = dict(zip(columns, (median(taken), max(taken)), strict=True))
        table.add_row(name, *(f"{ms:.0f}" for ms in figures[name].values()))
        if max(taken) >= TARGET_MS:
            misses.append(
                f"{name} took up to {max(taken):.0f} ms, and should take under {TARGET_MS}"
            )
    return Report({"holds": count, "results": figures}, table, misses)
