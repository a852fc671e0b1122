"""The rig's side: plays a cycle's tasks at each door, stands in for the operator, and judges."""

import asyncio
import contextlib
import json
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

from ...._app.app import App
from ...._core.errors import Conflict, Invalid
from ..judge import Result
from . import plan, verdict
from .adapter import Adapter
from .clients import Brief, Client, Silent
from .gateway import Gateway
from .model import Model
from .plan import DOORS, Door, Task
from .shop import Shop

OPERATOR_TAKES = 0.5  # seconds to get back to a model

_CLIENTS = {"gateway": Gateway, "adapter": Adapter}


async def play(
    result: Result, parts: Collection[str], url: str | None, folder: Path, keep_in: str | None
) -> None:
    """With no `url`, the same models have plain retries in place of Onceward."""
    shutil.rmtree(folder, ignore_errors=True)
    problems = len(result.problems)
    async with asyncio.TaskGroup() as group:
        for door in DOORS:
            if door.part in parts:
                group.create_task(_at(door, result, url, folder / str(door).replace(" ", "-")))
    if len(result.problems) > problems:
        prefix = f"onceward-chaos-seed-{result.seed}-"
        result.kept = result.kept or tempfile.mkdtemp(prefix=prefix, dir=keep_in)
        shutil.copytree(folder, result.kept, dirs_exist_ok=True)


async def _at(door: Door, result: Result, url: str | None, folder: Path) -> None:
    shop, tasks = Shop(folder), plan.clients(result.seed, door)
    writes = [write for own in tasks for task in own for write in task.writes]
    shop.open({write.operation: list(write.faults) for write in writes})
    brief, models = Brief(door, "", folder, url), list[Model]()

    async def operate(report: str) -> None:
        """Decides on the hold that a model reports, by the provider's record."""
        for hold in await ledger.holds():
            if (id := hold.effect_id) and id in report:
                with contextlib.suppress(Conflict, Invalid):  # proof has come first
                    if hold.kind == "unknown":
                        await ledger.resolve(id, happened=bool(shop.find(id)), by="operator")
                    elif hold.kind == "unsent" and door.part == "adapter":
                        await ledger.abort(id, by="operator")
        await asyncio.sleep(OPERATOR_TAKES)

    async def work(client: Client, own: list[Task]) -> None:
        try:
            await client.connect()
            for task in own:
                models.append(model := Model(task, client, operate))
                await model.work()
        except Silent as silent:
            result.problems.append(f"At the {door}, the process of {client.brief.name} {silent}.")
        finally:
            client.close()
        for blow, times in client.dealt.items():
            result.add("models", "faults", blow, by=times)

    async with contextlib.AsyncExitStack() as stack:
        if url:
            ledger = await stack.enter_async_context(App(brief.app, database_url=url))
        async with asyncio.TaskGroup() as group:
            for n, own in enumerate(tasks):
                group.create_task(work(_CLIENTS[door.part](brief._replace(name=f"model-{n}")), own))
    beliefs = {write: belief for model in models for write, belief in model.beliefs.items()}
    verdict.judge(result, door, beliefs, shop.requests())
    for model in models:
        lines = (json.dumps(line) + "\n" for line in (model.task, *model.transcript))
        (folder / f"task-{model.task.name}.jsonl").write_text("".join(lines))
