"""Workflows of three no-op effects, beside DBOS workflows of three no-op steps."""

import asyncio
import math
from argparse import ArgumentTypeError, Namespace, _ArgumentGroup
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from rich.table import Column, Table

from bench.harness import Report, create_database, create_ledger
from bench.workflows.contender import Opener
from bench.workflows.rounds import Results, interleaved
from onceward._ledger.embedded import Cluster

OURS = "onceward"
DBOS = ("dbos-sync", "dbos-async")
CONTENDERS = (OURS, "onceward-plain", *DBOS, "floor")
BUSY = 64
TARGETS = {BUSY: 10, 1: 1.5}  # times the rate of DBOS, by the number of workflows at once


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
    add("--only", choices=CONTENDERS, help="run one contender, in this process, for a profiler")
    add("--dbos-pool", type=_positive(int), default=64, help="DBOS's connections (default: 64)")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return number


def run(cluster: Cluster, options: Namespace) -> Report:
    names = [options.only] if options.only else CONTENDERS
    openers = {name: _opener(name, cluster, options) for name in names}
    return report(asyncio.run(interleaved(cluster, openers, options.concurrency, options)))


def _opener(name: str, cluster: Cluster, options: Namespace) -> Opener:
    # Imported late, so that no process carries another contender's code.
    database = name.replace("-", "_")
    if name.startswith(OURS):
        from bench.workflows import on_onceward

        return partial(on_onceward.contender, create_ledger(cluster, database), name != OURS)
    url = create_database(cluster, database)
    if name in DBOS:
        from bench.workflows import on_dbos

        return partial(on_dbos.contender, name == "dbos-async", url, options.dbos_pool)
    from bench.workflows import on_floor

    return partial(on_floor.contender, url)


def report(results: Results) -> Report:
    numbers = ("a second", "range", "p50 ms", "p99 ms", "commits", "bytes", "ratio")
    table = Table(
        Column("at once", justify="right"),
        Column("contender", no_wrap=True),
        *(Column(name, justify="right", no_wrap=True) for name in numbers),
        title="Three no-op effects or steps for each workflow",
        caption="commits, bytes: of the write-ahead log, each; ratio: to DBOS's faster mode",
        padding=0,
    )
    figures, misses = [], []
    for concurrency, by_name in results.items():
        theirs = max((by_name[name].per_second for name in DBOS if name in by_name), default=0)
        ratios = {n: r.per_second / theirs for n, r in by_name.items() if theirs and n not in DBOS}
        for name, result in by_name.items():
            table.add_row(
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
        figures.append({"concurrency": concurrency, "ratios": ratios, "contenders": contenders})
        if ratios.get(OURS, math.inf) < (target := TARGETS.get(concurrency, 0)):
            misses.append(
                f"with {concurrency} at once, workflows run at {ratios[OURS]:.2f} times the rate "
                f"of DBOS, and should reach {target} times"
            )
    return Report({"results": figures}, table, misses)
