"""What an idle worker costs, and how long the import takes."""

import os
import statistics
import subprocess
import sys
import time
from argparse import Namespace, _ArgumentGroup

from rich.table import Table

import onceward as ow
from bench.harness import Report, create_ledger
from bench.workflows import on_onceward
from onceward._ledger.embedded import Cluster

IDLE_SECONDS = 30
MOST_IDLE = 1.0  # percent of a core
IMPORTS = 9
MOST_IMPORT = 0.4  # of the time of DBOS's
_TIMED = "import time; began = time.perf_counter(); import {}; print(time.perf_counter() - began)"


def add_options(options: _ArgumentGroup) -> None:
    """It has none."""


def _idle() -> float:
    app = ow.App(on_onceward.APP)
    book = on_onceward.declare(app, lambda _, order: order, plain=True)
    with app:
        book("first")
        began = time.process_time()
        time.sleep(IDLE_SECONDS)
        return 100 * (time.process_time() - began) / IDLE_SECONDS


def _imports() -> dict[str, float]:
    times: dict[str, list[float]] = {"onceward": [], "dbos": []}
    for name in list(times) * IMPORTS:
        printed = subprocess.check_output([sys.executable, "-c", _TIMED.format(name)])
        times[name].append(1000 * float(printed))
    return {name: statistics.median(taken) for name, taken in times.items()}


def run(cluster: Cluster, options: Namespace) -> Report:
    os.environ.update(create_ledger(cluster, "footprint"))
    idle, imports = _idle(), _imports()
    ratio, misses = imports["onceward"] / imports["dbos"], []
    table = Table("what", "takes", title="Footprint")
    table.add_row("an idle worker", f"{idle:.2f}% of a core")
    for name, taken in imports.items():
        table.add_row(f"import {name}", f"{taken:.0f} ms")
    if idle > MOST_IDLE:
        misses.append(f"an idle worker takes {idle:.1f}% of a core")
    if ratio > MOST_IMPORT:
        misses.append(f"the import takes {ratio:.2f} of the time of DBOS's")
    return Report({"idle_percent": idle, "import_ms": imports}, table, misses)
