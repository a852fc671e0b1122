"""The same shop behind each door, as a process that a test can instruct, freeze and kill."""

import asyncio
import contextlib
import itertools
import json
import os
import sys
import uuid
from pathlib import Path

import pytest

from onceward._ops.session import OperatorSession

from .ledgers import new_database, set_up
from .remote import Remote
from .site import add_producer, operating, serving
from .typescript import install
from .waiting import until

HERE = Path(__file__).parent
REMOTE_DOORS = ["python", "typescript"]


class Failed(Exception):
    def __init__(self, error, message, residue):
        super().__init__(f"{error}: {message}")
        self.residue = residue


class Agent:
    def __init__(self, process):
        self.process = process
        self._numbers, self._answers = itertools.count(), {}
        self._reading = asyncio.create_task(self._read())

    async def _read(self):
        async for line in self.process.stdout:
            outcome = json.loads(line)
            answer = self._answers.pop(outcome.pop("number"))
            if "error" in outcome:
                answer.set_exception(Failed(**outcome))
            else:
                answer.set_result(outcome["value"])

    def __call__(self, what, **args):
        """It is under way at once."""
        answer = self._answers[number := next(self._numbers)] = asyncio.Future()
        self.process.stdin.write(json.dumps([number, what, args]).encode() + b"\n")
        return answer

    async def reaches(self, id, state):
        async def is_there():
            with contextlib.suppress(Failed):
                return await self("status", id=id) == state

        await until(is_there)

    async def hold(self, kind):
        """The id of its one hold of that kind."""

        async def found():
            return [hold["id"] for hold in await self("holds") if hold["kind"] == kind]

        (id,) = await until(found)
        return id

    async def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()

    async def stop(self):
        self.process.stdin.close()
        assert await self.process.wait() == 0


class Shop:
    """An app of its own, with a provider and, for a remote door, a producer of the same name."""

    def __init__(self, door, site, provider, folder):
        self.door, self.site, self.provider = door, site, provider
        self.name = f"shop-{uuid.uuid4().hex[:8]}"
        self.app = self.name if door == "library" else f"{self.name}@{self.name}"
        self.operator = OperatorSession(site.host, self.app)
        desk = [f"{self.name}-desk"]
        self.credential = add_producer(site.host, folder / "credential.json", self.name, desk, desk)
        self.agents = []

    async def agent(self, **settings):
        if self.door == "library":
            env = self.site.ledger.env
        else:  # it has no way to the database
            env = {n: value for n, value in os.environ.items() if not n.startswith("ONCEWARD_")}
            env |= {"ONCEWARD_URL": self.site.url, "ONCEWARD_CREDENTIAL": str(self.credential)}
        command = [sys.executable, "-P", "-m", "support.door_shop", self.door]
        if self.door == "typescript":
            command = ["node", HERE / "door_shop.mjs", self.site.package()]
        process = await asyncio.create_subprocess_exec(
            *(*command, self.name, str(self.provider.port)),
            env=env | {"PYTHONPATH": str(HERE.parent)} | settings,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        is_up = await process.stdout.readline()
        self.agents.append(agent := Agent(process))
        assert is_up
        return agent


class Site:
    def __init__(self, ledger, host, url, folders):
        self.ledger, self.host, self.url, self._folders = ledger, host, url, folders

    def package(self):
        return install(self._folders) / "node_modules" / "onceward" / "dist" / "index.js"


@contextlib.contextmanager
def shared_site(cluster, folders):
    with pytest.MonkeyPatch.context() as patch:
        ledger = set_up(cluster, new_database(cluster), folders.mktemp("site"), patch)
        with operating(ledger) as host, serving(ledger) as server:
            patch.undo()
            yield Site(ledger, host, server.url, folders)


@contextlib.asynccontextmanager
async def open_shop(door, site, folder):
    async with Remote() as provider:
        shop = Shop(door, site, provider, folder)
        try:
            yield shop
        finally:
            for agent in shop.agents:
                await agent.kill()
