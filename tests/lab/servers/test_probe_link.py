"""What the probe makes of a server on stdio that answers badly, or will not end."""

import asyncio
import sys

import psutil
import pytest
from support import listers
from support.waiting import until

from onceward import Invalid
from onceward._lab.probe import over_mcp
from onceward._lab.probe.verdicts import Stopped

# It gives a malformed result for every call, and outlives its input.
STUBBORN = """
import json, os, signal, sys, time
from pathlib import Path
sys.path.insert(0, sys.argv[1])
import listers

signal.signal(signal.SIGTERM, signal.SIG_IGN)
for request in map(json.loads, sys.stdin):
    if "id" in request:
        reply = listers.answer(request, [listers.tool("pay")], "old")
        if request["method"] == "tools/call":
            reply = {"jsonrpc": "2.0", "id": request["id"], "result": {"content": "oops"}}
        print(json.dumps(reply), flush=True)
Path(sys.argv[2]).write_text(str(os.getpid()))
time.sleep(100)
"""


async def test_a_malformed_list_is_refused(tmp_path):
    command, _ = listers.command(tmp_path, [{"name": "pay", "inputSchema": "x"}])

    with pytest.raises(Invalid, match="not valid MCP"):
        async with over_mcp.start(command):
            pass


async def test_a_malformed_result_is_no_answer_and_an_interrupt_leaves_no_server(tmp_path):
    pid, folder = tmp_path / "pid", listers.__file__.rpartition("/")[0]

    async def probe():
        async with over_mcp.start([sys.executable, "-c", STUBBORN, folder, str(pid)]) as sandbox:
            with pytest.raises(Stopped, match="not valid MCP"):
                await sandbox.call("pay", {}, None)

    probing = asyncio.create_task(probe())
    await until(lambda: pid.exists() and pid.read_text())
    probing.cancel()
    ended = await asyncio.gather(probing, return_exceptions=True)

    assert ended == [None] or isinstance(ended[0], asyncio.CancelledError)
    await until(lambda: not psutil.pid_exists(int(pid.read_text())))
