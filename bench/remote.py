"""What a workflow costs in a remote app, beside the same in the library."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
from argparse import Namespace, _ArgumentGroup
from collections.abc import Iterator
from pathlib import Path

import psutil
from rich.table import Table

import onceward as ow
from bench.harness import Report, create_ledger
from onceward import client
from onceward._ledger.embedded import Cluster

ONCEWARD = [sys.executable, "-m", "onceward"]
PACKAGE = Path(__file__).parents[1] / "clients" / "typescript" / "dist" / "index.js"
AT_ONCE = (1, 64)
IDLE = 32

# The twin of `_work`.
SCRIPT = """
const { App } = await import(process.argv[1]);
const [atOnce, seconds] = process.argv.slice(2).map(Number);
const app = new App(`typescript-${atOnce}`);
let [effects, workflows] = [0, 0];
const act = app.tool("act", { key: "order" }, async () => ++effects);
const book = app.workflow("book", { key: "order" }, async ({ order }) => {
  for (const step of "abc") await act({ order: order + step });
});
await book({ order: "first" });
const began = performance.now();
async function keepOn() {
  while (performance.now() - began < seconds * 1000) await book({ order: `${workflows++}` });
}
await Promise.all(Array.from({ length: atOnce }, keepOn));
console.log(JSON.stringify([workflows, effects - 3, (performance.now() - began) / 1000]));
"""


def add_options(options: _ArgumentGroup) -> None:
    options.add_argument("--remote-seconds", type=float, default=8, help="for each (default: 8)")


async def _work(door: str, at_once: int, seconds: float) -> list[float]:
    app = (ow.App if door == "library" else client.App)(f"{door}-{at_once}")
    effects = workflows = 0

    @app.tool(key="order")
    async def act(order: str) -> int:
        nonlocal effects
        return (effects := effects + 1)

    @app.workflow(key="order")
    async def book(order: str) -> None:
        for step in "abc":
            await act(order + step)

    async def keep_on() -> None:
        nonlocal workflows
        while time.perf_counter() - began < seconds:
            await book(str(workflows := workflows + 1))

    async with app:
        await book("first")
        began = time.perf_counter()
        await asyncio.gather(*(keep_on() for _ in range(at_once)))
        return [workflows, effects - 3, time.perf_counter() - began]


def _rate(door: str, at_once: int, seconds: float, env: dict[str, str]) -> float:
    command = [sys.executable, "-m", "bench.remote", door]
    if door == "typescript":
        command = ["node", "--input-type=module", "--eval", SCRIPT, PACKAGE.as_uri()]
    told = subprocess.check_output([*command, str(at_once), str(seconds)], env=env)
    workflows, effects, took = json.loads(told)
    if effects != 3 * workflows:
        raise RuntimeError(f"{door}: {workflows} workflows had {effects} effects")
    return float(workflows / took)


async def _idle(server: psutil.Process, env: dict[str, str], seconds: float) -> tuple[float, float]:
    """The share of a core and the MiB that each idle session adds to the server."""

    async def load() -> tuple[float, int]:
        server.cpu_percent()
        await asyncio.sleep(seconds)
        return server.cpu_percent(), server.memory_info().rss

    before, site = (
        await load(),
        {"url": env["ONCEWARD_URL"], "credential": env["ONCEWARD_CREDENTIAL"]},
    )
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(IDLE):
            await stack.enter_async_context(client.App("idle", **site))
        after = await load()
    return (after[0] - before[0]) / IDLE, (after[1] - before[1]) / IDLE / 2**20


@contextlib.contextmanager
def _site(cluster: Cluster) -> Iterator[tuple[psutil.Process, dict[str, str]]]:
    env = {**os.environ, **create_ledger(cluster, "remote")}
    credential = env["ONCEWARD_CREDENTIAL"] = str(cluster.folder / "credential.json")
    subprocess.check_output(
        [*ONCEWARD, "producers", "add", "bench", "--output", credential], env=env
    )
    command = [*ONCEWARD, "serve", "--port", "0"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1] if server.stdout else ""
            yield psutil.Process(server.pid), env | {"ONCEWARD_URL": url}
        finally:
            server.terminate()


def run(cluster: Cluster, options: Namespace) -> Report:
    doors = ["library", "python", *["typescript"] * PACKAGE.exists()]
    seconds = options.remote_seconds
    with _site(cluster) as (server, env):
        cpu, memory = asyncio.run(_idle(server, env, seconds))
        rates = {door: {n: _rate(door, n, seconds, env) for n in AT_ONCE} for door in doors}
    table = Table(
        *("door", *(f"{n} at once" for n in AT_ONCE)),
        title="Workflows of three effects a second",
        caption=f"An idle session takes {cpu:.2f}% of a core, and {memory:.1f} MiB.",
    )
    for door, found in rates.items():
        table.add_row(door, *(f"{rate:.0f}" for rate in found.values()))
    return Report({"rates": rates, "idle_percent": cpu, "idle_mib": memory}, table, [])


if __name__ == "__main__":
    print(json.dumps(asyncio.run(_work(sys.argv[1], int(sys.argv[2]), float(sys.argv[3])))))
