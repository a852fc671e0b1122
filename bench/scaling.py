"""The CPU time for ten times the work: callers of one key, staged effects, sharers of one key."""

import asyncio
import contextlib
import itertools
import os
import sys
import time
from argparse import Namespace, _ArgumentGroup
from collections import Counter
from collections.abc import Awaitable, Callable

from rich.table import Column, Table

import onceward as ow
from bench.harness import Report, create_ledger
from bench.workflows.contender import expect
from onceward._ledger.embedded import Cluster

TIMES = 10
TARGET = 15

Case = Callable[[str, int], Awaitable[None]]  # takes a name that is new, and the size


def add_options(options: _ArgumentGroup) -> None:
    options.add_argument(
        "--sizes",
        type=int,
        nargs="+",
        default=[100, 1000],
        metavar="N",
        help="each is compared with ten times as much (default: 100 1000)",
    )


def _cases(app: ow.App) -> dict[str, Case]:
    acts, undos = Counter[str](), Counter[str]()

    @app.tool(key=("name", "number"))
    async def act(name: str, number: int) -> str:
        acts[name] += 1
        return name

    @act.undo
    async def take_back(result: str) -> None:
        undos[result] += 1

    @app.tool(key="name")
    async def refuse(name: str) -> None:
        raise ow.Refused("it was meant to abort")

    @app.workflow(key="name")
    async def stage(name: str, size: int, aborts: bool) -> None:
        for number in range(size):
            await act.on_commit(name, number)
        if aborts:
            await refuse.on_commit(name)

    @app.workflow(key=("name", "number"))
    async def share(name: str, number: int) -> None:
        await act(name, 0)

    async def callers(name: str, size: int) -> None:
        await asyncio.gather(*(act(name, 0) for _ in range(size)))
        expect("effects", acts[name], 1)

    async def staged(name: str, size: int) -> None:
        await stage(name, size, False)
        expect("effects", acts[name], size)

    async def aborted(name: str, size: int) -> None:
        with contextlib.suppress(ow.Aborted):
            await stage(name, size, True)
        expect("undos", undos[name], size)

    async def sharers(name: str, size: int) -> None:
        for number in range(size):
            await share(name, number)
        expect("effects", acts[name], 1)

    return {
        "callers of one key, at once": callers,
        "staged effects": staged,
        "staged effects, released and undone": aborted,
        "workflows that share a key, in turn": sharers,
    }


async def _measure(sizes: list[int]) -> list[tuple[str, int, float, float]]:
    """Each case and size, with the CPU seconds for that size and for ten times as much."""
    app, names, rows = ow.App("scaling"), map(str, itertools.count()), []
    cases = _cases(app)

    async def seconds(case: Case, size: int, times: int = 1) -> float:
        began = time.process_time()
        for _ in range(times):
            await case(next(names), size)
        return (time.process_time() - began) / times

    async with app:
        for (title, case), size in itertools.product(cases.items(), sizes):
            print(f"scaling: {title}, {size:,}", file=sys.stderr)
            await case(next(names), TIMES)
            # Small runs on both sides of the large one, so that a change in the load evens out.
            before = await seconds(case, size, 2)
            large = await seconds(case, TIMES * size)
            rows.append((title, size, (before + await seconds(case, size, 2)) / 2, large))
    return rows


def run(cluster: Cluster, options: Namespace) -> Report:
    os.environ.update(create_ledger(cluster, "scaling"))
    columns = ("N", "CPU s for N", f"for {TIMES} N", "ratio")
    table = Table(
        "case", *(Column(name, justify="right") for name in columns), title="Ten times the work"
    )
    results, misses = [], []
    for title, size, small, large in asyncio.run(_measure(options.sizes)):
        ratio = large / small
        results.append({"case": title, "size": size, "cpu_s": [small, large], "ratio": ratio})
        table.add_row(title, f"{size:,}", f"{small:.2f}", f"{large:.2f}", f"{ratio:.1f}")
        if ratio > TARGET:
            misses.append(
                f"{title}: {TIMES * size:,} take {ratio:.1f} times the CPU of {size:,}, and "
                f"should take at most {TARGET} times"
            )
    return Report({"results": results}, table, misses)
