"""Run benchmarks. The exit status is 1 if one of them misses its target."""

import argparse
import json
import logging
import sys

from rich.console import Console

from bench import (
    checker,
    engines,
    find,
    footprint,
    gateway,
    growth,
    inbox,
    length,
    messages,
    outage,
    protection,
    remote,
    resources,
    scaling,
    sleepers,
    snapshot,
    soak,
    takeover,
    waiting,
    workers,
    workflows,
    workspaces,
)
from bench.harness import Benchmark, durable_cluster, machine

BENCHMARKS: dict[str, Benchmark] = {
    "workflows": workflows,
    "workers": workers,
    "protection": protection,
    "growth": growth,
    "length": length,
    "scaling": scaling,
    "waiting": waiting,
    "sleepers": sleepers,
    "outage": outage,
    "footprint": footprint,
    "soak": soak,
    "messages": messages,
    "takeover": takeover,
    "resources": resources,
    "checker": checker,
    "engines": engines,
    "remote": remote,
    "gateway": gateway,
    "inbox": inbox,
    "find": find,
    "snapshot": snapshot,
    "workspaces": workspaces,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of: {', '.join(BENCHMARKS)} (default: all)"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    for name, benchmark in BENCHMARKS.items():
        benchmark.add_options(parser.add_argument_group(name, benchmark.__doc__))
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")

    logging.getLogger("onceward").setLevel(logging.ERROR)  # the faults are meant
    console, reports = Console(highlight=False, quiet=options.json), {}
    with durable_cluster() as cluster:
        facts = machine(cluster)
        console.print(", ".join(f"{name} {value}" for name, value in facts.items()))
        for name in options.names or BENCHMARKS:
            reports[name] = BENCHMARKS[name].run(cluster, options)
            console.print(reports[name].display)

    if options.json:
        figures = {name: {**r.figures, "misses": r.misses} for name, r in reports.items()}
        print(json.dumps({"machine": facts, **figures}, indent=2))
    misses = [miss for report in reports.values() for miss in report.misses]
    for miss in misses:
        print(f"Target missed: {miss}", file=sys.stderr)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
