"""A receiver of webhooks that answers as it is told."""

import asyncio
import contextlib
import time
from collections import deque
from typing import NamedTuple

import pytest

from .waiting import until

TOKEN = "a-token-in-the-url"


class Request(NamedTuple):
    target: str
    headers: dict
    body: bytes
    at: float


class Receiver:
    """`replies` are spent one per request: a status with any headers, hang_up or endless."""

    def __init__(self):
        self.replies = deque()
        self.requests = []
        self.stalled = False

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {n.lower(): v for n, v in (line.split(": ", 1) for line in lines)}
            body = await reader.readexactly(int(headers["content-length"]))
            self.requests.append(Request(first.split()[1], headers, body, time.monotonic()))
            await until(lambda: not self.stalled)
            reply = self.replies.popleft() if self.replies else "204 OK"
            if reply == "endless":
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                while True:
                    writer.write(b"x" * 65536)
                    await writer.drain()
                    await asyncio.sleep(0)
            elif reply != "hang_up":
                head = f"HTTP/1.1 {reply}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
                writer.write(head.encode())

    @property
    def ids(self):
        return [request.headers["webhook-id"] for request in self.requests]


@pytest.fixture(name="receiver")
async def receiving():
    receiver = Receiver()
    with contextlib.closing(await asyncio.start_server(receiver.serve, "127.0.0.1", 0)) as server:
        receiver.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/in?key={TOKEN}"
        yield receiver
