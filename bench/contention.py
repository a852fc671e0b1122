"""What waiting for a resource costs: in a long queue, and when it passes between processes."""

import asyncio
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import psycopg
from rich.table import Table

import onceward as ow
from bench.delay import delayed
from bench.harness import Report

CONTENDERS, DELAY = 200, 20.0  # the delay is in milliseconds for each round trip
PATIENCE = 120.0  # seconds, after which contenders that are not done count as a miss
PASSES = 100  # by each of two processes
HOLD = 0.02  # seconds in the tool, in which the other process joins the queue

MOST_SLOWDOWN = 2.0  # of the contenders, against the same workflows in turn
MOST_GROWTH = 1.5  # of what each costs, with ten times as many
SLOWEST_PASS = 20.0  # milliseconds


class Cost(NamedTuple):
    done: int
    seconds: float
    statements: float  # for each workflow, as is the next
    cpu_ms: float


class Turn(NamedTuple):
    """Its times are on a clock that all processes share."""

    tool_began: float
    tool_returned: float
    workflow_returned: float
    process: int


def _app(
    url: str, tool: Callable[[], Awaitable[None]]
) -> tuple[ow.App, Callable[[str], Awaitable[None]]]:
    app = ow.App("queue", database_url=url)

    @app.tool(resource="account:{account}")
    async def post(account: str) -> None:
        await tool()

    @app.workflow
    async def job(account: str) -> None:
        await post(account)

    return app, job


async def cost(url: str, count: int, at_once: bool) -> Cost:
    """Of so many workflows on one new resource."""
    app, job = _app(url, lambda: asyncio.sleep(0))
    account, done, statements = str(time.time()), 0, itertools.count()
    execute = psycopg.AsyncCursor.execute

    def counted(*args: object) -> object:
        next(statements)
        return execute(*args)  # type: ignore[call-overload]

    async def caller(times: int) -> None:
        nonlocal done
        for _ in range(times):
            await job(account)
            done += 1

    async with app:
        await job(f"before {account}")
        with mock.patch.object(psycopg.AsyncCursor, "execute", counted):
            began, cpu = time.monotonic(), time.process_time()
            shares = [1] * count if at_once else [count]
            callers = [asyncio.create_task(caller(share)) for share in shares]
            await asyncio.wait(callers, timeout=PATIENCE)
            seconds, cpu = time.monotonic() - began, time.process_time() - cpu
        for task in callers:
            task.cancel()
        await asyncio.gather(*callers, return_exceptions=True)
    return Cost(done, seconds, next(statements) / max(done, 1), 1000 * cpu / max(done, 1))


def queues(url: str) -> dict[str, Cost]:
    with delayed(url, DELAY) as far:
        return {
            "in turn": asyncio.run(cost(far, CONTENDERS, at_once=False)),
            "a tenth at once": asyncio.run(cost(far, CONTENDERS // 10, at_once=True)),
            "at once": asyncio.run(cost(far, CONTENDERS, at_once=True)),
        }


def _take_turns(url: str, account: str) -> list[Turn]:
    turns, times = [], []

    async def hold() -> None:
        times.append(time.monotonic())
        await asyncio.sleep(HOLD)
        times.append(time.monotonic())

    async def main() -> None:
        app, job = _app(url, hold)
        async with app:
            for _ in range(PASSES):
                await job(account)
                turns.append(Turn(times[-2], times[-1], time.monotonic(), os.getpid()))

    asyncio.run(main())
    return turns


def passing(url: str) -> dict[str, float]:
    """The median milliseconds until the next tool starts in another process."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        turns = sorted(itertools.chain(*pool.map(_take_turns, [url] * 2, [str(time.time())] * 2)))
    passes = [(a, b.tool_began) for a, b in itertools.pairwise(turns) if a.process != b.process]
    return {
        "workflow": 1000 * statistics.median(at - turn.workflow_returned for turn, at in passes),
        "tool": 1000 * statistics.median(at - turn.tool_returned for turn, at in passes),
    }


def report(url: str) -> Report:
    costs, passed = queues(url), passing(url)
    alone, few, many = costs.values()
    table = Table(
        *("workflows", "done", "seconds", "statements each", "CPU ms each"),
        title=f"One resource, with {DELAY:.0f} ms to the database",
        caption=f"With no delay, the next tool starts in another process {passed['workflow']:.1f} "
        f"ms after a workflow's end, and {passed['tool']:.1f} ms after its tool's.",
    )
    for name, (done, *figures) in costs.items():
        table.add_row(name, str(done), *(f"{figure:.1f}" for figure in figures))
    slowdown = many.seconds / alone.seconds
    statements, cpu = many.statements / few.statements, many.cpu_ms / few.cpu_ms
    missed = {
        f"{many.done} of {CONTENDERS} contenders finished": many.done < CONTENDERS,
        f"contenders took {slowdown:.1f} times their serial time": slowdown > MOST_SLOWDOWN,
        f"ten times the contenders took {10 * statements:.0f} times the statements and "
        f"{10 * cpu:.0f} times the CPU": max(statements, cpu) > MOST_GROWTH,
        f"a resource took {passed['workflow']:.1f} ms to pass between processes": (
            passed["workflow"] >= SLOWEST_PASS
        ),
    }
    queued = {name: cost._asdict() for name, cost in costs.items()}
    misses = [miss for miss, is_missed in missed.items() if is_missed]
    return Report({"queue": queued, "pass_ms": passed}, table, misses)
