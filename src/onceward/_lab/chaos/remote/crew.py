"""A cycle's server, and its agents, each behind a link of its own."""

import contextlib
import json
import os
import random
from typing import Any, Self

from ..crew import PATIENCE, Member, until
from ..script import WORKERS
from . import programs
from .link import Link
from .plan import UNKEYED, Draw


class Program(Member):
    """It speaks in lines, so it need not be Python."""

    _output = b""

    def lines(self) -> list[bytes]:
        with contextlib.suppress(OSError):
            while self._pipe.poll() and (more := os.read(self._pipe.fileno(), 1 << 16)):
                self._output += more
        return self._output.split(b"\n")[:-1]

    @property
    def said(self) -> dict[str, Any]:
        lines = b",".join(line for line in self.lines() if line.startswith(b"["))
        return dict(json.loads(b"[%s]" % lines))

    def freeze(self, when: str = "now") -> None:
        os.write(self._pipe.fileno(), f"{when}\n".encode())


class Crew:
    """`abandoned` has the calls without a key that nobody repeats after their caller's death."""

    def __init__(self, draw: Draw, server: programs.Server, agent: programs.Agent) -> None:
        self.agents: dict[int, Program] = {}
        self.everyone: list[Program] = []
        self.abandoned: set[str] = set()
        dice = random.Random(f"links:{draw.script.seed}")
        self.links = [Link(lambda: self._port, dice) for _ in range(WORKERS)]
        self._work, self._serving, self._acting = draw.work, server, agent
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        for link in self.links:
            await self._stack.enter_async_context(link)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def serve(self) -> None:
        self.server = Program(programs.serve, self._serving)
        self._stack.callback(self.server.kill)

        def is_listening() -> bool:
            self.server.check()
            return bool(self.server.lines())

        if not await until(is_listening, PATIENCE):
            raise RuntimeError("The server did not start.")
        self._port = int(self.server.lines()[0].rpartition(b":")[2])

    def start(self, place: int, unanswered: str | None = None) -> None:
        """A successor repeats a call without a key only if that is known to be `unanswered`."""
        work = [order for order in self._work if place in order.callers]
        if before := self.agents.get(place):
            unkeyed = {order.id for order in work if order.workflow == UNKEYED}
            self.abandoned |= unkeyed - {unanswered, *before.said}
            work = [o for o in work if o.id not in {*self.abandoned, *before.said}]
        url = self.links[place].url
        brief = self._acting.brief._replace(url=url, work=work, successor=bool(before))
        agent = self.agents[place] = Program(programs.act, self._acting._replace(brief=brief))
        self._stack.callback(agent.kill)
        self.everyone.append(agent)

    async def ready(self) -> None:
        def is_ready() -> bool:
            self.check()
            return all("ready" in agent.said for agent in self.agents.values())

        if not await until(is_ready, PATIENCE):
            raise RuntimeError("An agent did not start.")

    def check(self) -> None:
        for program in (self.server, *self.agents.values()):
            program.check()
