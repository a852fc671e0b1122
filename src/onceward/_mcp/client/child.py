"""Runs a server on stdio.

The SDK would read a line of any length, and leave the server running if the gateway were killed.
"""

import asyncio
import codecs
import contextlib
import json
import logging
import os
import signal
from collections.abc import AsyncIterator
from subprocess import DEVNULL, PIPE
from typing import Any

import anyio
import mcp_types as types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from ..._tasks import within
from .. import wire
from ..config.loading import Program

log = logging.getLogger("onceward")

LARGEST_MESSAGE = 64 << 20
GRACE = 2  # seconds from the end of a server's input to SIGTERM, and from that to SIGKILL
UNREADABLE = "its reply cannot be read"

# Its input names a process group, and ends when the gateway does, however that ends.
_WARDEN = (
    "read -r group || exit; read -r _; "
    f'for name in TERM KILL; do sleep {GRACE}; kill -s $name -- "-$group" || exit; done'
)


@contextlib.asynccontextmanager
async def started(program: Program, stderr: int | None = None) -> AsyncIterator[tuple[Any, Any]]:
    """The streams. It must not be cancelled before it has given them."""
    warden: Any = await asyncio.create_subprocess_shell(
        _WARDEN,
        stdin=PIPE,
        stdout=DEVNULL,
        stderr=DEVNULL,
        env={"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])},
        cwd="/",
        start_new_session=True,
    )
    try:
        server: Any = await asyncio.create_subprocess_exec(
            *program.command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=stderr,
            env={**get_default_environment(), **program.env},
            cwd=program.cwd,
            limit=LARGEST_MESSAGE,
            start_new_session=True,  # a terminal's Ctrl-C must not cut a write short
        )
        warden.stdin.write(b"%d\n" % server.pid)
        heard, read = anyio.create_memory_object_stream[SessionMessage]()
        write, said = anyio.create_memory_object_stream[SessionMessage]()
        reading = asyncio.create_task(_read(server.stdout, heard))
        writing = asyncio.create_task(_write(said, server.stdin))
        writing.add_done_callback(lambda _: heard.close())
        try:
            yield read, write
        finally:
            read.close()
            write.close()
            exited = asyncio.create_task(server.wait())
            try:
                with anyio.CancelScope(shield=True):
                    await within(GRACE / 4, writing)
                    server.stdin.close()
                    warden.stdin.close()
                    # A launcher may exit before the server that it started, which holds the pipe.
                    await asyncio.wait([exited, reading], timeout=2 * GRACE + 1)
            finally:  # the shield does not stop asyncio's own cancellation
                for task in (exited, reading, writing):
                    task.cancel()
                if server.returncode is None:
                    _kill(server.pid)
    finally:
        if warden.returncode is None:
            _kill(warden.pid)
        warden.stdin.close()
        with anyio.CancelScope(shield=True):
            await warden.wait()


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


async def _write(said: Any, stdin: asyncio.StreamWriter) -> None:
    with said, contextlib.suppress(OSError):
        async for item in said:
            text = item.message.model_dump_json(by_alias=True, exclude_unset=True)
            stdin.write(text.encode() + b"\n")
            await stdin.drain()


async def _read(stdout: asyncio.StreamReader, heard: Any) -> None:
    with heard, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
        try:
            while line := await stdout.readline():
                if message := _parsed(wire.from_server(line.removeprefix(codecs.BOM_UTF8))):
                    await heard.send(SessionMessage(message))
        except ValueError:
            log.warning("A server's message is over the limit of %s bytes.", f"{LARGEST_MESSAGE:,}")
    while await stdout.read(1 << 16):  # or a full pipe would keep it from exiting
        pass


def _parsed(line: bytes) -> types.JSONRPCMessage | None:
    with contextlib.suppress(ValueError):
        return types.jsonrpc_message_adapter.validate_json(line, by_name=False)
    with contextlib.suppress(ValueError, RecursionError):
        found = json.loads(line)
        if isinstance(found, dict) and {"jsonrpc", "id"} <= found.keys() and "method" not in found:
            error = types.ErrorData(code=types.PARSE_ERROR, message=UNREADABLE)
            return types.JSONRPCError(jsonrpc="2.0", id=found["id"], error=error)
    if line.strip():
        log.warning("A server has written a line to stdout that is not MCP.")
    return None
