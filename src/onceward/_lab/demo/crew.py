"""Starts worker processes, hands them orders, and kills them."""

import asyncio
import contextlib
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable
from typing import IO

from ..._core.errors import Error


class Process:
    def __init__(self, process: asyncio.subprocess.Process, log: IO[bytes]) -> None:
        if process.stdin is None or process.stdout is None:
            raise ValueError("a worker needs both of its pipes")
        self.pid = process.pid
        self._orders, self._outcomes, self._log = process.stdin, process.stdout, log

    def give(self, orders: Iterable[str]) -> None:
        self._orders.write("".join(f"{order}\n" for order in orders).encode())

    async def outcome(self) -> tuple[str, str]:
        """The next order to end, and how."""
        if line := await self._outcomes.readline():
            order, outcome = line.decode().split()
            return order, outcome
        self._log.seek(0)
        said = " ".join(self._log.read().decode(errors="replace").split())
        raise Error(f"A worker of the demo ended by itself. Its last words: {said[-500:]}")


@contextlib.asynccontextmanager
async def worker(arguments: list[str], database_url: str) -> AsyncIterator[Process]:
    """Leaving the block kills the process with SIGKILL."""
    with tempfile.TemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", f"{__package__}.worker", *arguments),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
            env={**os.environ, "ONCEWARD_DATABASE_URL": database_url},
            start_new_session=True,  # Ctrl-C reaches the demo alone, which then ends its workers.
        )
        try:
            yield Process(process, log)
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()
