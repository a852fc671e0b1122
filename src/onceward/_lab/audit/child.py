"""A server on stdio. The SDK's own transport takes lines of any length, and shows its stderr."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream, ObjectReceiveStream, ObjectSendStream
from mcp.os.posix.utilities import terminate_posix_process_tree
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter
from pydantic import ValidationError

from ..._mcp.config.identity import Program
from .bounds import Bounds, Unreached

_GRACE = 2.0
_TAIL = 300
_GONE = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class Child:
    def __init__(self, command: Sequence[str], bounds: Bounds) -> None:
        self._command, self._bounds = command, bounds
        self._stderr = b""

    @property
    def last_words(self) -> str:
        return " ".join(self._stderr.decode(errors="replace").split())

    @contextlib.asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        self._stderr = b""
        try:
            env = Program.inheriting(self._command).env
            process: Any = await anyio.open_process(self._command, env=env, start_new_session=True)
        except OSError as error:
            raise Unreached(f"it cannot be started: {error.strerror}") from None
        to_client, incoming = anyio.create_memory_object_stream[SessionMessage]()
        outgoing, from_client = anyio.create_memory_object_stream[SessionMessage]()
        with to_client, incoming, outgoing, from_client:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._read, process.stdout, to_client)
                tasks.start_soon(self._keep_tail, process.stderr)
                tasks.start_soon(_write, from_client, process.stdin)
                try:
                    yield incoming, outgoing
                finally:
                    with anyio.move_on_after(_GRACE, shield=True), contextlib.suppress(*_GONE):
                        await process.stdin.aclose()
                        await process.wait()
                    tasks.cancel_scope.cancel()
                    with anyio.move_on_after(2 * _GRACE, shield=True):
                        await terminate_posix_process_tree(process, _GRACE)
                        await process.aclose()

    async def _read(self, stdout: ByteReceiveStream, to: ObjectSendStream[SessionMessage]) -> None:
        pending = bytearray()
        with contextlib.suppress(*_GONE):
            async for chunk in stdout:
                self._bounds.receive(chunk)
                pending += chunk
                if b"\n" not in chunk:
                    continue
                *lines, pending = pending.split(b"\n")
                # Some servers also log to stdout.
                for line in (line for line in lines if line.lstrip().startswith(b"{")):
                    await anyio.lowlevel.checkpoint()
                    if message := self._message(line):
                        await to.send(message)
        await to.aclose()

    def _message(self, line: bytearray) -> SessionMessage | None:
        try:
            return SessionMessage(jsonrpc_message_adapter.validate_json(line, by_name=False))
        except ValidationError as error:
            if b'"jsonrpc"' in line and (first := error.errors()[0])["type"] == "json_invalid":
                self._bounds.stop(Unreached(f"its answer cannot be read: {first['msg']}"))
            return None

    async def _keep_tail(self, stderr: ByteReceiveStream) -> None:
        with contextlib.suppress(*_GONE):
            async for chunk in stderr:
                self._stderr = (self._stderr + chunk)[-_TAIL:]


async def _write(messages: ObjectReceiveStream[SessionMessage], stdin: ByteSendStream) -> None:
    async for sent in messages:
        line = sent.message.model_dump_json(by_alias=True, exclude_unset=True)
        with contextlib.suppress(*_GONE):  # the end of its stdout says so
            await stdin.send(line.encode() + b"\n")
