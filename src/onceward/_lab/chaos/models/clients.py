"""What the gateway's client and the agent's share: a process to talk to, and the blows it gets."""

import asyncio
import json
import os
import random
import socket
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..crew import PATIENCE, forks, until
from .model import Call, Reply
from .plan import Blow, Door, Task, Write
from .shop import Shop

NO_REPLY = Reply("The request timed out.")
LONGEST_LINE = 1 << 24

_KILLS = (Blow.KILL, Blow.EARLY_KILL, Blow.LATE_KILL)


class Silent(Exception):
    """A process has ended by itself, or does not answer."""


class Brief(NamedTuple):
    door: Door
    name: str  # of the client
    folder: Path  # of the door's provider
    url: str | None  # of the ledger. None is for plain retries.

    @property
    def app(self) -> str:
        return str(self.door).replace(" ", "-")


class Process:
    """Runs `main` with lines of JSON on its stdin and stdout. It is forked, to start quickly."""

    async def start(self, main: Callable[[Brief], None], brief: Brief) -> None:
        ours, theirs = socket.socketpair()
        self._process = forks.Process(target=_on_stdio, args=(main, brief, theirs), daemon=True)
        with theirs:
            self._process.start()
        self._lines, self._writer = await asyncio.open_connection(sock=ours, limit=LONGEST_LINE)

    def send(self, message: dict[str, Any]) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> Any:
        """None once it has ended."""
        try:
            async with asyncio.timeout(PATIENCE):
                line = await self._lines.readline()
        except ConnectionError:
            return None
        except TimeoutError:
            raise Silent(f"gave no answer in {PATIENCE:.0f} seconds") from None
        return json.loads(line) if line.endswith(b"\n") else None

    def hang_up(self) -> None:
        self._writer.close()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self.hang_up()


def _on_stdio(main: Callable[[Brief], None], brief: Brief, rig: socket.socket) -> None:
    os.dup2(rig.fileno(), 0)
    os.dup2(rig.fileno(), 1)
    os.dup2(os.open(brief.folder / "processes.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    os.environ["ONCEWARD_DATABASE_URL"] = brief.url or ""
    main(brief)


class Client(ABC):
    """Carries a model's calls. Only its blows are aimed by the provider's record."""

    def __init__(self, brief: Brief) -> None:
        self.dealt: Counter[Blow] = Counter()
        self.brief, self._shop = brief, Shop(brief.folder)
        self._processes: list[Process] = []
        self.request_id = 0
        self._struck: set[Write] = set()

    @abstractmethod
    async def connect(self) -> None: ...

    @abstractmethod
    async def begin(self, task: Task) -> None: ...

    @abstractmethod
    async def ask(self, call: Call) -> Reply: ...

    @abstractmethod
    async def cancel(self) -> None: ...

    async def start(self, main: Callable[[Brief], None]) -> None:
        self.process = Process()
        await self.process.start(main, self.brief)
        self._processes.append(self.process)

    async def request(self, message: dict[str, Any]) -> Any:
        """The answer to a request that was given up is dropped, as MCP says it should be."""
        self.request_id += 1
        self.process.send(message | {"id": self.request_id})
        while (answer := await self.process.receive()) and answer.get("id") != self.request_id:
            pass
        return answer

    def close(self) -> None:
        for process in self._processes:
            process.kill()

    async def call(self, call: Call, write: Write) -> Reply:
        if write.blow is None or write in self._struck:
            return await self.ask(call)
        stall = self._shop.stall(write.operation)
        if write.blow in (Blow.CANCEL, Blow.KILL, Blow.HANG_UP):
            stall.touch()
        asking = asyncio.create_task(self.ask(call))
        try:
            if not await self._aim(write, asking):
                return asking.result()
            self._struck.add(write)
            asking.cancel()
            await asyncio.wait([asking])
            await self._deal(write.blow)
            return NO_REPLY
        finally:
            asking.cancel()
            stall.unlink(missing_ok=True)

    async def _aim(self, write: Write, asking: asyncio.Task[Reply]) -> bool:
        """Waits for the blow's moment. A call that is turned back never has one."""

        def arrived() -> bool:
            return any(request.operation == write.operation for request in self._shop.requests())

        if write.blow in (Blow.EARLY_CANCEL, Blow.EARLY_KILL):
            await asyncio.wait([asking], timeout=random.Random(write.order).uniform(0, 0.02))
            return not asking.done()
        if write.blow in (Blow.LATE_CANCEL, Blow.LATE_KILL):
            await asking
        await until(lambda: asking.done() or arrived(), PATIENCE)
        return arrived()

    async def _deal(self, blow: Blow) -> None:
        self.dealt[blow] += 1
        if blow in _KILLS:
            self.process.kill()
            await self.connect()
        elif blow is Blow.HANG_UP:
            self.process.hang_up()
            await self.connect()
        else:
            await self.cancel()
