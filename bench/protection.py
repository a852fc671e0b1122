"""What encryption and the witness cost: the same workflows with both, and with neither."""

import asyncio
import contextlib
import os
from argparse import Namespace, _ArgumentGroup
from collections.abc import AsyncIterator
from functools import partial
from unittest import mock

from rich.table import Table

import onceward as ow
from bench.harness import Report, create_ledger
from bench.workflows import BUSY
from bench.workflows.contender import Contender
from bench.workflows.on_onceward import APP, Onceward
from bench.workflows.rounds import interleaved
from onceward._ledger.attendance import Attendance
from onceward._ledger.embedded import Cluster
from onceward._ledger.payload import Payloads

MOST = 0.1  # of the rate with neither
BOTH, NEITHER = "both", "neither"


def add_options(options: _ArgumentGroup) -> None:
    """It takes those of `workflows`."""


@contextlib.asynccontextmanager
async def _contender(settings: dict[str, str], protected: bool) -> AsyncIterator[Contender]:
    """Neither can be switched off, so they are patched out of this process."""

    async def unwitnessed(*_: object) -> None: ...

    os.environ.update(settings)
    if not protected:
        mock.patch.object(Payloads, "encrypted", lambda _, data: data).start()
        mock.patch.object(Attendance, "wrote", unwitnessed).start()
    declared = Onceward(app := ow.App(APP))
    async with app:
        yield declared


def run(cluster: Cluster, options: Namespace) -> Report:
    openers = {
        name: partial(_contender, create_ledger(cluster, f"protection_{name}"), name == BOTH)
        for name in (BOTH, NEITHER)
    }
    results = asyncio.run(interleaved(cluster, openers, [BUSY, 1], options))
    table = Table(
        "at once", NEITHER, "range", BOTH, "range", "cost", title="Encryption and witness"
    )
    costs = {}
    for load, found in results.items():
        both, neither = found[BOTH], found[NEITHER]
        costs[str(load)] = cost = 1 - both.per_second / neither.per_second
        rates = (text for one in (neither, both) for text in (f"{one.per_second:.0f}", one.range))
        table.add_row(str(load), *rates, f"{cost:.1%}")
    misses = [f"they cost {cost:.0%} at {load}" for load, cost in costs.items() if cost >= MOST]
    return Report({"cost": costs}, table, misses)
