"""Workflows of three no-op effects, beside DBOS workflows of three no-op steps."""

import asyncio
import math
import re
from argparse import ArgumentTypeError, Namespace, _ArgumentGroup
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial

from rich.table import Column, Table

from bench.delay import delayed
from bench.harness import Report, create_database, create_ledger
from bench.workflows.contender import Opener
from bench.workflows.rounds import Results, interleaved
from onceward._ledger.embedded import Cluster

OURS, PLAIN = "onceward", "onceward-plain"
DBOS = ("dbos-sync", "dbos-async")
CONTENDERS = (OURS, PLAIN, *DBOS, "floor")
BUSY = 64
# Times the rate of DBOS, by the number of workflows at once.
TARGETS = {BUSY: {OURS: 7, PLAIN: 4}, 1: {OURS: 1.5, PLAIN: 1.2}}
DELAYED_TARGETS = {1: {OURS: 1.0, PLAIN: 1.0}}
DELAYS = [2, 20]


def add_options(options: _ArgumentGroup) -> None:
    add = options.add_argument
    add("--seconds", type=_positive(float), default=2.5, help="of one round (default: 2.5)")
    add("--rounds", type=_positive(int), default=5, help="for each figure (default: 5)")
    add(
        "--concurrency",
        type=_positive(int),
        nargs="+",
        default=list(TARGETS),
        metavar="N",
        help=f"workflows at a time (default: {BUSY} 1)",
    )
    add(
        "--delays",
        type=_positive(float),
        nargs="*",
        default=DELAYS,
        metavar="MS",
        help="added to each round trip, for more runs of one at a time (default: 2 20)",
    )
    add("--only", choices=CONTENDERS, help="run one contender, in this process, for a profiler")
    add("--dbos-pool", type=_positive(int), default=64, help="DBOS's connections (default: 64)")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return number


def run(cluster: Cluster, options: Namespace) -> Report:
    results = {0.0: _measure(cluster, 0, options.concurrency, options)}
    results |= {delay: _measure(cluster, delay, [1], options) for delay in options.delays}
    return report(results)


def _measure(cluster: Cluster, delay: float, levels: list[int], options: Namespace) -> Results:
    with ExitStack() as proxies:

        def reach(url: str) -> str:
            return proxies.enter_context(delayed(url, delay)) if delay else url

        names = [options.only] if options.only else CONTENDERS
        openers = {name: _opener(name, delay, reach, cluster, options) for name in names}
        return asyncio.run(interleaved(cluster, openers, levels, options))


def _opener(
    name: str, delay: float, reach: Callable[[str], str], cluster: Cluster, options: Namespace
) -> Opener:
    # Imported late, so that no process carries another contender's code.
    database = re.sub(r"\W", "_", f"{name}_{delay:g}")
    if name.startswith(OURS):
        from bench.workflows import on_onceward

        settings = create_ledger(cluster, database)
        settings["ONCEWARD_DATABASE_URL"] = reach(settings["ONCEWARD_DATABASE_URL"])
        return partial(on_onceward.contender, settings, name != OURS)
    url = reach(create_database(cluster, database))
    if name in DBOS:
        from bench.workflows import on_dbos

        return partial(on_dbos.contender, name == "dbos-async", url, options.dbos_pool)
    from bench.workflows import on_floor

    return partial(on_floor.contender, url)


def report(by_delay: dict[float, Results]) -> Report:
    numbers = ("a second", "range", "p50 ms", "p99 ms", "commits", "bytes", "ratio")
    table = Table(
        Column("+ms", justify="right"),
        Column("at once", justify="right"),
        Column("contender", no_wrap=True),
        *(Column(name, justify="right", no_wrap=True) for name in numbers),
        title="Three no-op effects or steps for each workflow",
        caption="commits, bytes: of the write-ahead log, each; ratio: to DBOS's faster mode",
        padding=0,
    )
    figures, misses = [], []
    runs = ((delay, *run) for delay, results in by_delay.items() for run in results.items())
    for delay, concurrency, by_name in runs:
        theirs = max((by_name[name].per_second for name in DBOS if name in by_name), default=0)
        ratios = {n: r.per_second / theirs for n, r in by_name.items() if theirs and n not in DBOS}
        for name, result in by_name.items():
            table.add_row(
                f"{delay:g}",
                str(concurrency),
                name,
                f"{result.per_second:.0f}",
                result.range,
                f"{result.p50_ms:.1f}",
                f"{result.p99_ms:.1f}",
                f"{result.commits_each:.2f}",
                f"{result.wal_bytes_each:,.0f}",
                f"{ratios[name]:.2f}" if name in ratios else "",
            )
        table.add_section()
        contenders = {name: asdict(result) for name, result in by_name.items()}
        setting = {"concurrency": concurrency, "delay_ms": delay}
        figures.append({**setting, "ratios": ratios, "contenders": contenders})
        for name, target in (DELAYED_TARGETS if delay else TARGETS).get(concurrency, {}).items():
            if ratios.get(name, math.inf) < target:
                misses.append(
                    f"with {concurrency} at once and {delay:g} ms added, {name} runs at "
                    f"{ratios[name]:.2f} times the rate of DBOS, and should reach {target:g} times"
                )
    return Report({"results": figures}, table, misses)
