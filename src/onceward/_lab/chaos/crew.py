"""A cycle's worker processes, each behind a link of its own to the database."""

import abc
import asyncio
import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import gettempdir
from typing import Self, TypeVar

import psutil

from . import appends, worker
from .database import Database
from .link import Link
from .mishaps.plan import Release
from .script import WORKERS, Script

B = TypeVar("B")

PATIENCE = 60.0

forks = multiprocessing.get_context("forkserver")


async def until(condition: Callable[[], object], seconds: float, pause: float = 0.01) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(pause)
    return True


class Member:
    def __init__(self, main: Callable[[B, Connection], None], brief: B) -> None:
        self._pipe, theirs = forks.Pipe()
        self._process = forks.Process(target=main, args=(brief, theirs), daemon=True)
        with theirs:
            self._process.start()
        self._handle = psutil.Process(self._process.pid)
        self.pid = self._handle.pid
        self.killed = False
        self._said: dict[str, str] = {}

    @property
    def said(self) -> dict[str, str]:
        with contextlib.suppress(EOFError, OSError):
            while self._pipe.poll():
                self._said.update([self._pipe.recv()])
        return self._said

    def check(self) -> None:
        if not self.killed and not self._process.is_alive():
            if "dying" not in self.said:
                raise RuntimeError(f"A worker ended by itself, with {self._process.exitcode}.")
            self.killed = True

    def freeze(self) -> None:
        self._pipe.send("freeze")

    async def frozen(self) -> None:
        if not await until(lambda: self._handle.status() == psutil.STATUS_STOPPED, PATIENCE):
            raise RuntimeError("A worker did not freeze.")

    def thaw(self) -> None:
        os.kill(self.pid, signal.SIGCONT)

    async def stop(self) -> None:
        """Lets it drain, as a deploy does."""
        self.killed = True
        self._process.terminate()
        if not await until(lambda: not self._process.is_alive(), PATIENCE):
            raise RuntimeError("A worker did not stop on SIGTERM.")

    def kill(self) -> None:
        self.killed = True
        self._process.kill()
        self._process.join()


class Team(abc.ABC):
    """`acknowledged` has every record that the database told a worker it had written."""

    def __init__(self, database: Database) -> None:
        self.members: dict[int, Member] = {}
        self.acknowledged: set[appends.Written] = set()
        self.links = [
            Link(database.cluster, self._note, within=gettempdir()) for _ in range(WORKERS)
        ]
        self._pending: dict[object, list[appends.Written]] = {}  # of each open transaction
        self._everyone: list[Member] = []
        self._url = database.worker_url
        self._stack = contextlib.AsyncExitStack()

    @abc.abstractmethod
    def _start(self, place: int, url: str, successor: bool) -> Member:
        """Starts the program under test."""

    async def __aenter__(self) -> Self:
        for link in self.links:
            await self._stack.enter_async_context(link)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.dismiss()
        await self._stack.aclose()

    def _note(self, request: bytes, reply: bytes) -> None:
        connection = asyncio.current_task()
        records = self._pending.pop(connection, []) + appends.appended(request, reply)
        if appends.committed(reply):
            self.acknowledged.update(records)
        elif appends.in_transaction(reply):
            self._pending[connection] = records

    @property
    def said(self) -> dict[str, str]:
        return {about: word for member in self._everyone for about, word in member.said.items()}

    async def fill(self) -> None:
        """Starts a worker in each place that has none, and waits until all are at work."""
        for place, link in enumerate(self.links):
            before = self.members.get(place)
            if before and not before.killed:
                continue
            link.restore()
            url = link.instead_of(self._url) + "&connect_timeout=2"
            self.members[place] = self._start(place, url, before is not None)
            self._everyone.append(self.members[place])
        if not await until(self._ready, PATIENCE):
            raise RuntimeError("A worker did not start.")

    def _ready(self) -> bool:
        self.check()
        return all("ready" in member.said or member.killed for member in self.members.values())

    def check(self) -> None:
        for member in self.members.values():
            member.check()

    def dismiss(self) -> None:
        for member in self.members.values():
            member.kill()
        for link in self.links:
            link.sever()


class Crew(Team):
    """The workers of a script's orders, deals, jobs and messages."""

    def __init__(
        self, script: Script, database: Database, port: int, log: Path, plain: bool, guarded: bool
    ) -> None:
        super().__init__(database)
        self.release = Release.OLD  # of the workers that start from now on
        self._script = script
        self._brief = worker.Brief("", port, log, [], False, None, plain, guarded, [], [], [])

    @property
    def deaths(self) -> int:
        """How many workers a step has killed."""
        return sum("dying" in member.said for member in self._everyone)

    def _start(self, place: int, url: str, successor: bool) -> Member:
        brief = self._brief._replace(
            url=url,
            orders=[order for order in self._script.orders if place in order.callers],
            deals=[deal for deal in self._script.deals if place in deal.callers],
            errands=[e for e in self._script.errands if place in e.callers],
            jobs=self._script.jobs,
            release=self.release,
            successor=successor,
            freezes=self._script.freezes if place == 0 and not successor else None,
        )
        return Member(worker.main, brief)
