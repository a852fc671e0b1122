"""How the time and memory of `onceward check` grow with the length of a history."""

import itertools
import json
import subprocess
import sys
import tempfile
from argparse import Namespace, _ArgumentGroup
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.table import Table

from bench.harness import Report
from onceward._lab.checker import PROFILES
from onceward._ledger.embedded import Cluster

Event = dict[str, object]

GROWTH = 10
ALLOWANCE = 1.5  # for the time per event of the longer history, against that of the shorter

# A child inherits its parent's peak memory, so the command is started from a small process.
_MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss, file=sys.stderr)
"""


def add_options(options: _ArgumentGroup) -> None:
    options.add_argument(
        "--events", type=int, default=1_000_000, help="in the longer history (default: 1000000)"
    )


def _workflow(number: int, **attempt: object) -> Iterator[Event]:
    workflow, effect = {"workflow": f"shop:book:{number}"}, {"effect": f"{number:032x}-1"}
    about = {**effect, "tool": "charge", "operation": f"charge:{number}"}
    yield {"event": "required", **workflow, **effect}
    yield {"event": "decide", **workflow}
    yield {"event": "attempt", **about, "attempt": 1, **attempt}
    yield {"event": "externalize", **about, "instance": number}
    yield {"event": "observe", **effect, "attempt": 1, "outcome": "confirmed"}
    yield {"event": "commit", **workflow}


def _separate() -> Iterator[Event]:
    for number in itertools.count():
        yield from _workflow(number)


def _hot_resource() -> Iterator[Event]:
    """No workflow ever ends, so every effect holds the resource to the last."""
    yield {"event": "commute", "tool": "charge", "group": "sums"}
    for number in itertools.count():
        events = _workflow(number, resource="account:1", provisional=True)
        yield from (event for event in events if event["event"] not in ("decide", "commit"))


def _many_attempts() -> Iterator[Event]:
    for number in itertools.count(1):
        about = {"effect": "only", "attempt": number}
        yield {"event": "attempt", **about, "tool": "charge"}
        yield {"event": "observe", **about, "outcome": "unknown"}


def _chain() -> Iterator[Event]:
    """Its first link is an effect with no witness, so the doubt travels its whole length."""
    yield {"event": "attempt", "effect": f"{0:032x}-1", "tool": "mail"}
    for number in itertools.count(1):
        yield {"event": "depend", "effect": f"{number:032x}-1", "on": f"{number - 1:032x}-1"}
        yield from _workflow(number)


SHAPES: dict[str, Callable[[], Iterator[Event]]] = {
    "separate workflows": _separate,
    "one hot resource": _hot_resource,
    "one effect, many attempts": _many_attempts,
    "one chain of dependencies": _chain,
}


def _measure(events: Iterator[Event], length: int) -> tuple[float, float]:
    """CPU seconds and peak MiB of the whole command."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "history.jsonl")
        with path.open("w") as file:
            print(json.dumps({"event": "witness", "tools": ["charge"]}), file=file)
            for number, event in enumerate(itertools.islice(events, length - 1)):
                print(json.dumps({**event, "at": 1.8e9 + number / 1000}), file=file)
        profiles = (f"--profile={name}" for name in PROFILES)
        command = ["-m", "onceward", "check", str(path), "--json", *profiles]
        done = subprocess.run(
            [sys.executable, "-c", _MEASURED, sys.executable, *command],
            capture_output=True,
            check=True,
        )
    if (read := sum(json.loads(done.stdout)["events"].values())) != length:
        raise RuntimeError(f"{read} of {length} events were read")
    seconds, peak = map(float, done.stderr.split())
    return seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)


def run(cluster: Cluster, options: Namespace) -> Report:
    table = Table("history", "events", "CPU s", "peak MiB", title="onceward check, all of A1 to A8")
    figures, misses = [], []
    for shape, events in SHAPES.items():
        times = []
        for length in (options.events // GROWTH, options.events):
            seconds, peak = _measure(events(), length)
            table.add_row(shape, f"{length:,}", f"{seconds:.1f}", f"{peak:.0f}")
            figures.append({"history": shape, "events": length, "seconds": seconds, "mib": peak})
            times.append(seconds)
        if (factor := times[1] / times[0]) > GROWTH * ALLOWANCE:
            misses.append(f"{shape}: {GROWTH} times the events took {factor:.0f} times as long")
    return Report({"results": figures}, table, misses)
