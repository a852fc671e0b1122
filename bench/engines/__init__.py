"""One saga on Onceward, DBOS and LangGraph, under the same provider faults and worker kills."""

from argparse import Namespace, _ArgumentGroup
from dataclasses import asdict
from importlib.metadata import version

from rich.table import Table

from bench.engines import trial
from bench.engines.contenders import CONTENDERS
from bench.engines.judge import ANOMALIES, judge, misses
from bench.harness import Report
from onceward._ledger.embedded import Cluster

PACKAGES = ("onceward", "dbos", "langgraph", "langgraph-checkpoint-postgres")


def add_options(options: _ArgumentGroup) -> None:
    add = options.add_argument
    add("--orders", type=int, default=150, help="for each kind of provider (default: 150)")
    add("--crashes", type=int, default=3, help="SIGKILLs of each contender's worker (default: 3)")
    add("--fault-seed", type=int, default=1, help="of the provider's faults (default: 1)")


def run(cluster: Cluster, options: Namespace) -> Report:
    versions = {package: version(package) for package in PACKAGES}
    table = Table(
        *("provider", "run", "committed", "aborted", "held", *ANOMALIES, "faults", "killed"),
        title="Workflows with a duplicate (A1), a missing effect (A2), an effect left over (A4)",
        caption=", ".join(f"{package} {number}" for package, number in versions.items()),
        box=None,
        padding=(0, 1, 0, 0),
    )
    results, missed = [], []
    for contender in CONTENDERS:
        tried = trial.run(cluster, contender, options.orders, options.crashes, options.fault_seed)
        rows = judge(tried)
        missed += misses(contender, rows)
        results.append(
            {
                "contender": contender.name,
                "lines": contender.lines(),
                "seconds": tried.seconds,
                "providers": {kind: asdict(row) for kind, row in rows.items()},
            }
        )
        table.add_row(contender.name, f"{contender.lines()} lines", style="bold")
        for kind, row in rows.items():
            ended = (row.workflows, row.committed, row.aborted, row.held)
            figures = (*ended, *row.anomalies.values(), sum(row.faults.values()), row.killed)
            table.add_row(f"  {kind}", *map(str, figures))
    settings = {"crashes": options.crashes, "seed": options.fault_seed, "versions": versions}
    return Report({**settings, "results": results}, table, missed)
