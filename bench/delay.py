"""A database that is further away: a proxy for its socket, which delays what passes through it."""

import multiprocessing
import queue
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import quote

from psycopg.conninfo import conninfo_to_dict


@contextmanager
def delayed(url: str, milliseconds: float) -> Iterator[str]:
    """The URL through a proxy, in a process of its own, that adds so much to each round trip."""
    given = conninfo_to_dict(url)
    folder, name = str(given["host"]), f".s.PGSQL.{given['port']}"
    with tempfile.TemporaryDirectory() as front, socket.socket(socket.AF_UNIX) as door:
        door.bind(f"{front}/{name}")
        door.listen(200)
        values = (door, f"{folder}/{name}", milliseconds / 1000)
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=values)
        process.start()
        try:
            yield url.replace(quote(folder), quote(front))
        finally:
            process.kill()
            process.join()


def _serve(door: socket.socket, path: str, seconds: float) -> None:
    """With threads, since an event loop would round each delay up to a millisecond."""
    while True:
        client, server = door.accept()[0], socket.socket(socket.AF_UNIX)
        server.connect(path)
        for source, target in ((client, server), (server, client)):
            line: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
            threading.Thread(target=_take, args=(source, line, seconds / 2), daemon=True).start()
            threading.Thread(target=_give, args=(line, target), daemon=True).start()


def _take(
    source: socket.socket, line: queue.SimpleQueue[tuple[float, bytes]], seconds: float
) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            line.put((time.monotonic() + seconds, data))
    line.put((0, b""))


def _give(line: queue.SimpleQueue[tuple[float, bytes]], target: socket.socket) -> None:
    with suppress(OSError):
        for due, data in iter(line.get, (0, b"")):
            time.sleep(max(due - time.monotonic(), 0))
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
