"""Commands that keep running, with their output in a file."""

import asyncio
import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from .waiting import until

COURIER = Path(__file__).with_name("courier.py")
WORKER = ("-m", "onceward", "worker", f"{COURIER}:app")


class Process(subprocess.Popen):
    @property
    def output(self):
        return self.log.read_text()

    async def says(self, pattern):
        return await until(lambda: re.search(pattern, self.output))

    async def ends(self):
        return await asyncio.to_thread(self.wait, 30)

    async def get(self, path, at="Monitoring"):
        url = (await self.says(rf"{at} on (\S+)"))[1]
        async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
            reply = await http.get(url + path)
        return reply.status_code, reply.text

    async def answers(self, path, status, text=""):
        found = await self.get(path)
        return found[0] == status and text in found[1]


@contextlib.contextmanager
def running(ledger, folder, *line, **env):
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".log", delete=False) as log:
        options = {"cwd": folder, "env": ledger.env | env, "stdout": log, "stderr": log}
        with Process([sys.executable, *map(str, line)], **options) as process:
            process.log = Path(log.name)
            try:
                yield process
            finally:
                process.kill()
