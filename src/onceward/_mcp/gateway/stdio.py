"""Serves one client on stdin and stdout.

The SDK would use threads for these, which are slow and cannot be stopped in the middle of a read.
"""

import asyncio
import codecs
import contextlib
import os
import stat
from collections.abc import AsyncIterator, Callable
from typing import Any

from mcp.server.lowlevel.server import Server
from mcp.server.stdio import stdio_server

from ..._core.errors import Invalid
from ..._tasks import settle
from .. import wire
from ..client.child import LARGEST_MESSAGE

CHUNK = 1 << 18


class Pipes:
    """Takes stdin and stdout for itself, so that nothing else that runs here can touch them."""

    def __init__(self) -> None:
        self._in, self._out = os.dup(0), os.dup(1)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        mode = os.fstat(self._out).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            os.set_blocking(self._out, False)
        self._overrun = False

    async def serve(self, server: Server[Any]) -> None:
        """Until the end of the input."""
        pipes: Any = self
        async with stdio_server(pipes, pipes) as (read, write):
            await server.run(read, write, server.create_initialization_options())
        if self._overrun:
            raise Invalid(f"A message is larger than the limit of {LARGEST_MESSAGE:,} bytes.")

    async def __aiter__(self) -> AsyncIterator[str]:
        loop, unread = asyncio.get_running_loop(), bytearray()
        while not self._overrun:
            # A plain file cannot be waited for, and need not be.
            with contextlib.suppress(PermissionError):
                await _until(loop.add_reader, loop.remove_reader, self._in)
            try:
                chunk = os.read(self._in, CHUNK)
            except BlockingIOError:
                continue
            except ConnectionError:
                return
            if not chunk:
                return
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                line = bytes(unread + end).removeprefix(codecs.BOM_UTF8)
                yield wire.from_client(line).decode(errors="replace")  # only junk is changed
                unread.clear()
            unread += rest
            self._overrun = len(unread) > LARGEST_MESSAGE

    async def write(self, text: str) -> None:
        loop, data = asyncio.get_running_loop(), memoryview(text.encode())
        while data:
            try:
                data = data[os.write(self._out, data) :]
            except BlockingIOError:
                await _until(loop.add_writer, loop.remove_writer, self._out)
            except ConnectionError:
                return  # the client has left, and the end of the input follows

    async def flush(self) -> None:
        """`write` keeps nothing back."""


async def _until(add: Callable[..., None], remove: Callable[[int], object], fd: int) -> None:
    ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    add(fd, settle, ready, None)
    try:
        await ready
    finally:
        remove(fd)
