"""A rig's process: one database and one provider. It reads seeds, and writes a result for each.

It ends, and takes all that it started with it, when its input closes.
"""

import asyncio
import contextlib
import json
import logging
import sys
from pathlib import Path
from typing import NamedTuple

from . import crew, restores, script, server, worker
from .client import Client
from .cycle import Cycle
from .database import Database
from .judge import Result
from .mishaps import commands
from .models import round
from .parts import NEEDS, REMOTE, RESTORES, WAITS, WORKFLOWS
from .waits import round as waits
from .waits import worker as waits_worker


class Setup(NamedTuple):
    folder: str
    power_cuts: bool
    plain: bool
    durable: bool
    guarded: bool
    parts: list[str]
    keep_in: str | None = None  # where the files of a failing cycle outlast the run
    typescript: str | None = None  # the entry of that package


def main() -> None:
    setup = Setup(*json.loads(sys.argv[1]))
    logging.getLogger("onceward").addHandler(logging.NullHandler())
    modules = [name for part in setup.parts if part in NEEDS for name in NEEDS[part].preload]
    modules += [waits_worker.__name__] * (WAITS in setup.parts)
    crew.forks.set_forkserver_preload([*modules, *commands.PRELOAD, worker.__name__])
    database = Database(Path(setup.folder), setup.power_cuts, setup.durable)
    # Plain retries use no database, and making one is most of the cost of a short run.
    with server.running() as provider, contextlib.nullcontext() if setup.plain else database:
        asyncio.run(_serve(setup, database, provider))


async def _serve(setup: Setup, database: Database, provider: Client) -> None:
    seeds = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(seeds)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    line = await seeds.readline()
    while line:
        cycle = asyncio.create_task(_cycle(int(line), setup, database, provider))
        following = asyncio.create_task(seeds.readline())
        await asyncio.wait([cycle, following], return_when=asyncio.FIRST_COMPLETED)
        if not cycle.done():
            return  # the next seed follows a result, so the input has closed
        print(json.dumps(vars(cycle.result())), flush=True)
        if not setup.plain:
            database.empty()
        line = await following


async def _cycle(seed: int, setup: Setup, database: Database, provider: Client) -> Result:
    result = Result(seed)
    if WORKFLOWS in setup.parts:
        plan, log = script.write(seed, setup.power_cuts), Path(setup.folder, "workers.log")
        if setup.plain:
            plan.deals.clear()
            plan.errands.clear()
        if setup.plain or not (setup.durable and setup.guarded):
            plan.jobs.clear()  # these controls are about something else
        cycle = Cycle(plan, database, provider, log, setup.plain, setup.guarded, setup.keep_in)
        result = await cycle.run()
    if WAITS in setup.parts and not setup.plain:
        database.empty()
        folder = Path(setup.folder, WAITS)
        await waits.play(result, database, provider, folder, setup.power_cuts, setup.keep_in)
    if RESTORES in setup.parts and not setup.plain:
        database.empty()
        folder = Path(setup.folder, RESTORES)
        await restores.play(result, database, provider, folder, setup.guarded, setup.keep_in)
        database.empty()
    if REMOTE in setup.parts and not setup.plain:
        from .remote import round as remote  # it needs an extra

        database.empty()
        folder, agents = Path(setup.folder, REMOTE), (setup.typescript, setup.guarded)
        await remote.play(result, database, provider, folder, *agents, setup.keep_in)
        database.empty()
    url = None if setup.plain else database.worker_url
    await round.play(result, setup.parts, url, Path(setup.folder, "models"), setup.keep_in)
    result.add("cycles")
    return result
