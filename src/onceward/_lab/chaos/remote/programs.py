"""What the forks of a cycle turn into: a server, or an agent in either language."""

import asyncio
import json
import os
import runpy
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from pydantic.alias_generators import to_camel

from .. import terms
from ..supplier import CONTRACTS, TIMES
from . import agent
from .plan import PAUSE


class Server(NamedTuple):
    database_url: str
    log: Path


class Agent(NamedTuple):
    brief: agent.Brief
    package: str | None  # the TypeScript package's entry, for an agent in that language
    log: Path


def serve(server: Server, rig: Connection) -> None:
    _attach(rig, server.log)
    os.environ["ONCEWARD_DATABASE_URL"] = server.database_url
    sys.argv = ["onceward", "serve", "--port", "0"]
    runpy.run_module("onceward", run_name="__main__")


def act(given: Agent, rig: Connection) -> None:
    _attach(rig, given.log)
    for name in [name for name in os.environ if name.startswith("ONCEWARD_")]:
        del os.environ[name]
    if given.package:
        program = str(Path(__file__).with_name("agent.mjs"))
        os.execvp("node", ["node", program, _for_node(given.brief, given.package)])
    asyncio.run(agent.Agent(given.brief).run())


def _attach(rig: Connection, log: Path) -> None:
    os.dup2(rig.fileno(), 0)
    os.dup2(rig.fileno(), 1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    sys.stdout = open(1, "w", buffering=1)  # noqa: SIM115


def _for_node(brief: agent.Brief, package: str) -> str:
    contracts = {
        kind: {to_camel(name): value for name, value in (CONTRACTS[kind] | TIMES).items()}
        for kind in terms.KINDS
    }
    shared = {
        "package": package,
        "app": terms.APP,
        "lease": terms.LEASE,
        "work": [order._asdict() for order in brief.work],
        "contracts": contracts,
        "hooks": {terms.LOOKUP: "lookup", terms.VOIDABLE: "void"},
        "steps": terms.STEPS,
        "undos": terms.UNDOS,
        "unkeyed": terms.PAY,
        "pause": PAUSE,
        "retryAfter": agent.RETRY_AFTER,
        "landsWithin": terms.TIMEOUT + terms.LATE_BY,
        "clockOffset": time.time() - time.monotonic(),
    }
    return json.dumps(brief._asdict() | shared)
