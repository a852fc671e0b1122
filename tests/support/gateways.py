"""Starts gateways, and servers for them to front."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import mcp_types as types
from mcp import Client, StdioServerParameters

from onceward._mcp.client.upstream import Upstream
from onceward._mcp.config.loading import Program, ServerConfig
from onceward._mcp.gateway.clients import Audience

ONCEWARD = str(Path(sys.executable).with_name("onceward"))
PYTHON_PATH = {"PYTHONPATH": str(Path(__file__).parents[1])}
OLD, NEW = "legacy", "auto"  # the modes of the SDK's client


def fixture(module, *args):
    """The command of a server in this package."""
    return [sys.executable, "-m", f"support.{module}", *map(str, args)]


def config_file(folder, servers, **top):
    path = Path(folder) / "mcp.json"
    path.write_text(json.dumps({"mcpServers": servers, **top}))
    return path


def over_stdio(*args, env=None):
    """For the SDK's client."""
    env = {**os.environ, **PYTHON_PATH, **(env or {})}
    return StdioServerParameters(command=ONCEWARD, args=["mcp", *map(str, args)], env=env)


@contextlib.contextmanager
def listening(command, log, env=None):
    """A process that prints its URL, which becomes its `url`. All that it prints goes to `log`."""
    env = {**os.environ, **PYTHON_PATH, **(env or {})}
    with open(log, "w") as out:
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=out
        )
    try:
        deadline = time.monotonic() + 60
        while not (found := re.search(r"(https?://\S+/mcp)\n", Path(log).read_text())):
            assert process.poll() is None and time.monotonic() < deadline, Path(log).read_text()
            time.sleep(0.02)
        process.url = found[1]
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        process.kill()
        process.wait()


def over_http(log, *args, env=None):
    return listening([ONCEWARD, "mcp", "--http", "--port", "0", *map(str, args)], log, env)


@contextlib.asynccontextmanager
async def reached(source):
    upstream = Upstream(ServerConfig(source, "", "shop", "", {}, 50), Audience(shared=True))
    try:
        yield upstream
    finally:
        await upstream.stop()


def program(command, journal, **env):
    return Program(command, {**PYTHON_PATH, **journal.env, **env}, ".")


def http_server(tmp_path, journal, *args):
    return listening(fixture("gateway_server", *args), tmp_path / "server.log", journal.env)


class Journal:
    """What `gateway_server` has noted."""

    def __init__(self, folder):
        self.path = Path(folder) / "journal"
        self.path.touch()
        self.env = {"JOURNAL": str(self.path)}

    def count(self, line):
        return self.path.read_text().splitlines().count(line)


class Person:
    """Answers whatever a server asks, and keeps all that it is told."""

    def __init__(self, name, mode):
        self.name, self.mode = name, mode
        self.asked, self.logs, self.progress, self.notices = [], [], [], []

    def client(self, server, **options):
        return Client(
            server,
            mode=self.mode,
            client_info=types.Implementation(name=self.name, version="1"),
            elicitation_callback=self._elicit,
            sampling_callback=self._sample,
            logging_callback=self._log,
            message_handler=self._notice,
            log_level="info",
            **options,
        )

    async def _elicit(self, context, params):
        self.asked.append(params.message)
        return types.ElicitResult(action="accept", content={"name": self.name})

    async def _sample(self, context, params):
        content = types.TextContent(type="text", text=f"{self.name}'s model")
        return types.CreateMessageResult(role="assistant", content=content, model="none")

    async def _log(self, params):
        self.logs.append(params.data)

    async def _notice(self, message):
        self.notices.append(message.method.removeprefix("notifications/"))

    async def on_progress(self, done, total, message):
        self.progress.append((done, message))


def said(result):
    """What one of `gateway_server`'s tools returned."""
    assert not result.is_error, result.content
    return json.loads(result.content[0].text)
