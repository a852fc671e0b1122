"""Talks to a provider process; see `server`. It never retries, and costs one socket a request."""

import asyncio
import os
import socket
from typing import Any

from pydantic_core import from_json, to_json

from .plan import Call, Plan, Records
from .provider import Answer, Request

PATIENCE = 30.0


class NoReply(Exception):
    """The connection closed or timed out. The request may or may not have taken effect."""


class Client:
    """`lands_by` is a `time.monotonic()`. The provider drops a send that would land after it."""

    def __init__(self, port: int) -> None:
        self.port = port
        self._address = ("127.0.0.1", port)

    def send(
        self, request: Request, timeout: float = PATIENCE, lands_by: float | None = None
    ) -> Answer:
        return Answer(*self._post("send", _body(request, lands_by), timeout))

    def lookup(self, tool: str, id: str, timeout: float = PATIENCE) -> Answer:
        return Answer(*self._post("lookup", _body(Request(tool, id, "")), timeout))

    def void(self, tool: str, id: str, timeout: float = PATIENCE) -> Answer:
        return Answer(*self._post("void", _body(Request(tool, id, "")), timeout))

    async def asend(
        self, request: Request, timeout: float = PATIENCE, lands_by: float | None = None
    ) -> Answer:
        return Answer(*await self._apost("send", _body(request, lands_by), timeout))

    async def alookup(self, tool: str, id: str, timeout: float = PATIENCE) -> Answer:
        return Answer(*await self._apost("lookup", _body(Request(tool, id, "")), timeout))

    async def avoid(self, tool: str, id: str, timeout: float = PATIENCE) -> Answer:
        return Answer(*await self._apost("void", _body(Request(tool, id, "")), timeout))

    async def ask(self, verb: str, **body: object) -> Any:
        """What is no effect, such as `read`, `listing` or `missing`; see `server`."""
        return await self._apost(verb, body, 2 * PATIENCE)

    def reset(self, plan: Plan) -> None:
        """Forgets everything, and follows this plan from now on."""
        self._post("reset", plan)

    def stall(
        self,
        tool: str | None = None,
        order: str | None = None,
        pid: int | None = None,
        applied: bool = True,
        of_deals_after: int | None = None,
    ) -> None:
        """Keeps the next matching send waiting until `release`, before or after it is applied.

        With `of_deals_after` it must be a deal's, and so many of those go through first.
        """
        aim = {"tool": tool, "order": order, "pid": pid, "passes": of_deals_after}
        self._post("stall", aim | {"applied": applied})

    def caught(self, timeout: float) -> Call | None:
        """Waits until each stall has a send, and gives the first. None if none came in time."""
        calls = self._post("caught", {"timeout": timeout}, timeout + PATIENCE)
        return Call(**calls[0]) if calls else None

    def release(self) -> None:
        """Lets stalled sends go on, and withdraws stalls that have caught nothing."""
        self._post("release", {})

    def outage(self, seconds: float) -> None:
        self._post("outage", {"seconds": seconds})

    def records(self) -> Records:
        found = self._post("records", {})
        return Records(**found | {"calls": [Call(**call) for call in found["calls"]]})

    def _post(self, verb: str, body: object, timeout: float = PATIENCE) -> Any:
        try:
            with socket.socket() as connection:
                connection.settimeout(timeout)
                connection.connect(self._address)
                connection.sendall(_message(verb, body))
                return _parsed(b"".join(iter(lambda: connection.recv(1 << 16), b"")))
        except OSError as error:
            raise NoReply(repr(error)) from error

    async def _apost(self, verb: str, body: object, timeout: float) -> Any:
        loop, reply = asyncio.get_running_loop(), b""
        try:
            with socket.socket() as connection:
                connection.setblocking(False)
                async with asyncio.timeout(timeout):
                    await loop.sock_connect(connection, self._address)
                    await loop.sock_sendall(connection, _message(verb, body))
                    while more := await loop.sock_recv(connection, 1 << 16):
                        reply += more
        except OSError as error:
            raise NoReply(repr(error)) from error
        return _parsed(reply)


def _body(request: Request, lands_by: float | None = None) -> dict[str, object]:
    return {"request": request, "pid": os.getpid(), "lands_by": lands_by}


def _message(verb: str, body: object) -> bytes:
    line = to_json(body) + b"\n"
    return b"POST /%s HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (verb.encode(), len(line), line)


def _parsed(reply: bytes) -> Any:
    if not reply:
        raise NoReply("the connection was closed")
    return from_json(reply.partition(b"\r\n\r\n")[2])
