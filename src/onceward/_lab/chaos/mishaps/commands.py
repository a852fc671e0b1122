"""Runs an `onceward` command in a process of its own. That is forked, to spare it the imports."""

import asyncio
import contextlib
import math
import os
import runpy
import socket
import sys

from ..crew import forks, until

PRELOAD = ("onceward._cli", "rich.console")


async def run(command: list[str], url: str, typed: str) -> tuple[int, str]:
    """Its exit code, and all that it printed."""
    ours, theirs = socket.socketpair()
    process = forks.Process(target=_main, args=(command, url, theirs), daemon=True)
    with theirs:
        process.start()
    try:
        output, loop = b"", asyncio.get_running_loop()
        with ours, contextlib.suppress(ConnectionError):  # it may end with its input unread
            ours.sendall(typed.encode())
            ours.shutdown(socket.SHUT_WR)
            ours.setblocking(False)
            while more := await loop.sock_recv(ours, 1 << 16):
                output += more
        await until(lambda: process.exitcode is not None, math.inf)
    finally:
        process.kill()
        process.join()
    return process.exitcode or 0, output.decode()


def _main(command: list[str], url: str, rig: socket.socket) -> None:
    for stream in range(3):
        os.dup2(rig.fileno(), stream)
    os.environ["ONCEWARD_DATABASE_URL"] = url
    sys.stdin, sys.stdout, sys.stderr = open(0), open(1, "w"), open(2, "w")  # noqa: SIM115
    sys.argv = command
    runpy.run_module(command[0], run_name="__main__")
