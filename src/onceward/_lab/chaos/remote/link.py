"""A faulty link from an agent to its site, on loopback. It passes whole HTTP messages."""

import asyncio
import contextlib
import random
import re
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable
from typing import Self

from .plan import Blow

LOOPBACK = "127.0.0.1"
LOSSES = 0.01  # the share of requests, and of replies, that it loses at any time

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


class Link:
    """`site` gives the server's port, which changes when that is restarted."""

    def __init__(self, site: Callable[[], int], dice: random.Random) -> None:
        self.lost = 0  # messages
        self._site, self._dice = site, dice
        self._fault: Blow | None = None
        self._hangs = False
        self._healed = asyncio.Event()
        self._connections: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._accept, LOOPBACK, 0)
        self.url = f"http://{LOOPBACK}:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        self.fail(Blow.CUT, hangs=False)
        await asyncio.gather(*self._connections, return_exceptions=True)

    def fail(self, fault: Blow, hangs: bool) -> None:
        """Until `heal`. If it `hangs`, a connection that loses a message stays open for good.

        A silent link that does not hang delivers all that it has kept, once it is healed.
        """
        self._fault, self._hangs = fault, hangs
        self._healed.clear()
        if fault is Blow.CUT:
            self.lost += sum(connection.cancel() for connection in self._connections)

    def heal(self) -> None:
        self._fault = None
        self._healed.set()

    def _accept(self, reader: StreamReader, writer: StreamWriter) -> None:
        if self._fault is Blow.CUT:
            self.lost += 1
            writer.close()
            return
        connection = asyncio.create_task(self._serve(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.close())

    async def _serve(self, agent: StreamReader, to_agent: StreamWriter) -> None:
        with contextlib.suppress(OSError):
            site, to_site = await asyncio.open_connection(LOOPBACK, self._site())
            ways = [
                asyncio.create_task(self._carry(agent, to_site, Blow.REQUESTS_DROPPED)),
                asyncio.create_task(self._carry(site, to_agent, Blow.REPLIES_DROPPED)),
            ]
            try:
                await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
            finally:
                to_site.close()
                for way in ways:
                    way.cancel()

    async def _carry(self, source: StreamReader, sink: StreamWriter, dropping: Blow) -> None:
        """Returns when the connection is to be closed."""
        with contextlib.suppress(OSError, EOFError):
            while True:
                head = await source.readuntil(b"\r\n\r\n")
                length = _LENGTH.search(head)
                message = head + await source.readexactly(int(length[1]) if length else 0)
                if self._fault is Blow.SILENT and not self._hangs:
                    await self._healed.wait()
                is_struck = self._fault in (dropping, Blow.SILENT)
                if is_struck or self._dice.random() < LOSSES:
                    self.lost += 1
                    if is_struck and self._hangs:
                        await self._hang(source, dropping)
                    return
                sink.write(message)

    async def _hang(self, source: StreamReader, dropping: Blow) -> None:
        """Until the agent gives up. It is not told if the site closes its end."""
        await (source.read() if dropping is Blow.REQUESTS_DROPPED else asyncio.Future())
