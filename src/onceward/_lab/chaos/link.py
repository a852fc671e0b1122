"""A faulty link to PostgreSQL. It reads the wire protocol, so a fault can hit one statement.

It runs on the caller's event loop. Its socket is in a private folder, as the server's own is,
since the server trusts whoever connects.
"""

import asyncio
import tempfile
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, Self
from urllib.parse import quote

from ..._ledger.embedded import Cluster


class Trap:
    """Catches the statements that contain a marker, in their text or in their values."""

    def __init__(self, marker: str, fault: str) -> None:
        self.marker, self.fault = marker.encode(), fault
        self.caught, self.released, self.answered = (asyncio.Event() for _ in range(3))
        self.request = self.reply = b""

    async def sprung(self) -> None:
        await asyncio.wait_for(self.caught.wait(), 60)

    async def release(self) -> None:
        """Lets what was held through, and returns once the server has answered it."""
        self.released.set()
        await asyncio.wait_for(self.answered.wait(), 60)


class Link:
    """`delivered` is given each request and its reply, as that is passed on to the client."""

    def __init__(
        self,
        cluster: Cluster,
        delivered: Callable[[bytes, bytes], None] | None = None,
        within: str = "/tmp",
    ) -> None:
        self._cluster = cluster
        self._delivered = delivered
        self._within = within  # it must be short, as the path of a socket must
        self._traps: list[Trap] = []
        self._connections: set[asyncio.Task[Any]] = set()
        self._silent = self._refusing = False
        self._silenced: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(dir=self._within)
        path = f"{self._folder.name}/.s.PGSQL.5432"
        self._server = await asyncio.start_unix_server(self._accept, path)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        self._folder.cleanup()
        self.sever()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def instead_of(self, url: str) -> str:
        """The URL that reaches the same database through this link."""
        return f"{url.partition('?')[0]}?host={quote(self._folder.name)}&port=5432"

    def lose_reply(self, marker: str, how: str) -> Trap:
        """The next such statement commits. Then its connection is `closed`, or stays `silent`."""
        return self._set(Trap(marker, how))

    def hold(self, marker: str) -> Trap:
        """Keeps every such statement from the server until it is released."""
        return self._set(Trap(marker, "hold"))

    def delay(self, marker: str) -> Trap:
        """Closes the connection of the next such statement, which arrives once it is released."""
        return self._set(Trap(marker, "delay"))

    def go_silent(self) -> None:
        """Connections stay open and carry nothing, for good. So do new ones, until `restore`."""
        self._silent = True
        self._silenced |= self._connections

    def sever(self) -> None:
        """Closes every connection, and new ones too until `restore`."""
        self._refusing = True
        for connection in self._connections:
            connection.cancel()

    def restore(self) -> None:
        self._silent = self._refusing = False

    def _set(self, trap: Trap) -> Trap:
        self._traps.append(trap)
        return trap

    def _trap_for(self, request: bytes) -> Trap | None:
        for trap in self._traps:
            if trap.marker in request and not trap.released.is_set():
                if trap.fault != "hold":
                    self._traps.remove(trap)
                return trap
        return None

    def _accept(self, reader: StreamReader, writer: StreamWriter) -> None:
        if self._refusing:
            writer.close()
            return
        connection = asyncio.create_task(self._serve(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        # Here, since a task that is cancelled before its first step runs none of its own code.
        connection.add_done_callback(lambda _: writer.close())
        if self._silent:
            self._silenced.add(connection)

    async def _serve(self, client: StreamReader, to_client: StreamWriter) -> None:
        with suppress(OSError, EOFError):
            server, to_server = await asyncio.open_unix_connection(self._cluster.socket_path)
            with closing(to_server):
                await self._relay(client, to_client, server, to_server)
            await client.read()

    async def _relay(
        self,
        client: StreamReader,
        to_client: StreamWriter,
        server: StreamReader,
        to_server: StreamWriter,
    ) -> None:
        """Returns when the connection is to carry nothing more."""
        connection = asyncio.current_task()
        request = await client.readexactly(4)  # the greeting alone has no type
        request += await client.readexactly(int.from_bytes(request) - 4)
        while connection not in self._silenced:
            trap = self._trap_for(request)
            fault = trap.fault if trap else None
            if fault == "delay":
                to_client.close()
            if trap and fault in ("hold", "delay"):
                trap.caught.set()
                await trap.released.wait()
            to_server.write(request)
            reply = await _through(server, b"Z")  # ReadyForQuery follows the commit
            if trap:
                trap.request, trap.reply = request, reply
                trap.caught.set()
                trap.answered.set()
            if fault == "closed":
                to_client.close()
            if fault not in (None, "hold") or connection in self._silenced:
                return
            to_client.write(reply)
            if self._delivered:
                self._delivered(request, reply)
            request = await _through(client, b"SQ")  # Sync, or a simple Query


async def _through(reader: StreamReader, last_types: bytes) -> bytes:
    """The messages up to the next that has one of these types."""
    messages = b""
    while True:
        head = await reader.readexactly(5)
        messages += head + await reader.readexactly(int.from_bytes(head[1:]) - 4)
        if head[0] in last_types:
            return messages
