"""What the MCP gateway adds to a call, beside a proxy on the same SDK that only passes it on."""

import asyncio
import contextlib
import os
import statistics
import sys
import time
from argparse import Namespace, _ArgumentGroup
from pathlib import Path

from mcp import Client, StdioServerParameters
from rich.table import Table

from bench.harness import Report, create_ledger
from onceward._ledger.embedded import Cluster

TOOLS = ("read", "write")
TARGET = 2  # times what the bare proxy adds
REVISIONS = {"legacy": "2025-11-25", "auto": "2026-07-28"}
WARM_UP = 50
TURN = 25  # calls on one path before the next has its turn, so that all meet the same noise

BARE = [sys.executable, str(Path(__file__).with_name("bare_mcp.py"))]
GATEWAY = [str(Path(sys.executable).with_name("onceward")), "mcp", "--"]


def add_options(options: _ArgumentGroup) -> None:
    options.add_argument(
        "--mcp-calls", type=int, default=1000, help="of each kind on each path (default: 1000)"
    )


async def _time(client: Client, tool: str, number: int) -> float:
    began = time.perf_counter()
    result = await client.call_tool(tool, {"number": number})
    took = time.perf_counter() - began
    if result.is_error:
        raise RuntimeError(f"{tool} failed: {result.content}")
    return 1000 * took


async def _measure(mode: str, calls: int, env: dict[str, str]) -> dict[str, dict[str, float]]:
    """Median milliseconds, by tool and path."""
    commands = {"direct": BARE, "proxy": [*BARE, mode, *BARE], "gateway": [*GATEWAY, *BARE]}
    medians = {}
    async with contextlib.AsyncExitStack() as stack:
        clients = {}
        for path, (program, *args) in commands.items():
            server = StdioServerParameters(command=program, args=args, env=env)
            clients[path] = await stack.enter_async_context(Client(server, mode=mode))
            await clients[path].list_tools()
        numbers = range(WARM_UP + calls)
        for tool in TOOLS:
            times: dict[str, list[float]] = {path: [] for path in clients}
            for start in numbers[::TURN]:
                for path, client in clients.items():
                    for number in numbers[start : start + TURN]:
                        times[path].append(await _time(client, tool, number))
            medians[tool] = {path: statistics.median(t[WARM_UP:]) for path, t in times.items()}
        for path, client in clients.items():
            counted = (await client.call_tool("read", {})).structured_content["writes"]
            if counted != len(numbers):
                raise RuntimeError(f"{path}: the server counted {counted} of {len(numbers)} writes")
    return medians


def run(cluster: Cluster, options: Namespace) -> Report:
    table = Table(
        *("revision", "call", "direct", "bare proxy adds", "gateway adds"),
        title="Median milliseconds of an MCP call over stdio",
    )
    figures, misses = [], []
    for mode, revision in REVISIONS.items():
        env = {**os.environ, **create_ledger(cluster, f"gateway_{mode}")}
        for tool, median in asyncio.run(_measure(mode, max(options.mcp_calls, 1), env)).items():
            proxy, gateway = (median[path] - median["direct"] for path in ("proxy", "gateway"))
            table.add_row(
                revision, tool, *(f"{ms:.2f}" for ms in (median["direct"], proxy, gateway))
            )
            figures.append({"revision": revision, "call": tool, "median_ms": median})
            if gateway > TARGET * proxy:
                misses.append(
                    f"at {revision} the gateway adds {gateway:.2f} ms to a {tool}, "
                    f"and a bare proxy {proxy:.2f} ms"
                )
    return Report({"calls": options.mcp_calls, "results": figures}, table, misses)
