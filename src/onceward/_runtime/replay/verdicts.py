"""Says of each unfinished workflow whether it would go on under this process's code."""

import asyncio
from collections.abc import Sequence

from ..._core.errors import Invalid
from ..._core.records.identity import normal_text, shorten, workflow_stream
from ..._core.safety import secrets
from ..._core.workflow import replay
from ..._core.workflow.replay import FINE, UNCHECKED, Finding
from ..._core.workflow.state import Workflow
from ..admin.nearby_secrets import Nearby
from ..admin.scan import require_vault
from ..room import MOST_THREADS
from ..stream import Stream
from ..worker import Worker
from ..workflow import versions
from .dry_run import DryRun

TRIES = 3


async def streams_of(worker: Worker, ids: Sequence[str]) -> list[str]:
    """For ids that a person has typed. A nested workflow stands for the one that runs it."""
    names = []
    for id in ids:
        spellings = [workflow_stream(worker.app, one) for one in (id, normal_text(id))]
        await worker.store.read(streams := [*map(worker.store.workflow, spellings)])
        if not (stream := next((s for s in streams if s.state.phase != "new" or s.fault), None)):
            raise Invalid(f"No workflow of {worker.app} with the id {shorten(id)!r} has begun.")
        if stream.state.name is None and not stream.fault:
            raise Invalid(f"{shorten(id)} is a block, which no worker runs again.")
        parent = stream.state.parent
        names.append(workflow_stream(worker.app, parent) if parent else stream.name)
    return list(dict.fromkeys(names))


async def of_all(worker: Worker, names: list[str], patience: float) -> list[Finding]:
    """Leaves out blocks, nested workflows and any that have finished."""
    found: dict[str, Finding | None] = dict.fromkeys(names)
    left = iter(names)

    async def judge() -> None:
        for name in left:
            found[name] = await _of_one(worker, name, patience)

    await asyncio.gather(*(judge() for _ in range(MOST_THREADS)))
    return list(filter(None, found.values()))


async def _of_one(worker: Worker, name: str, patience: float) -> Finding | None:
    """Its effects are read after it, so they may show an undo that a live worker began since."""
    for _ in range(TRIES):
        dry = DryRun(worker, patience)
        stream = await dry.read(name)
        if stream.fault:
            require_vault([stream.fault])
            reason = f"The ledger cannot be trusted here: {stream.fault}."
            return Finding(stream.state.id or name, UNCHECKED, reason)
        workflow = stream.state
        if workflow.name is None or workflow.parent or workflow.finished:
            return None
        finding = await _judged(worker, dry, stream)
        if finding.verdict == FINE:
            return finding
        await worker.store.read([now := worker.store.workflow(name)])
        if _stage(now.state) == _stage(workflow):
            break
    hidden = secrets.of(await Nearby(dry.worker.store).informed(stream.state))
    reason, traceback = hidden.text(finding.reason), hidden.text(finding.traceback)
    already = finding.verdict == replay.held_as(workflow)
    return Finding(finding.id, finding.verdict, reason, traceback, already)


def _stage(workflow: Workflow) -> object:
    return workflow.number, workflow.phase, workflow.parts


async def _judged(worker: Worker, dry: DryRun, stream: Stream[Workflow]) -> Finding:
    workflow, code, id = stream.state, worker.code, stream.state.id
    if workflow.phase == "open":
        if (function := code.workflows.get(workflow.name or "")) is None:
            return Finding(id, "gone", f"This code lacks the workflow function {workflow.name}.")
        if needed := versions.lacking(code, workflow):
            name, version = needed
            reason = f"It began under version {version} of {name}, and this code has version"
            return Finding(id, "newer", f"{reason} {code.workflows[name].version}.")
        if (finding := await dry.play(stream, function)).verdict != FINE:
            return finding
        if cause := replay.untimely_abort(workflow, stream.state):
            why = f"This code gives it up before its wait has ended ({cause.removesuffix('.')})"
            return Finding(id, "aborts", f"{why}, so its work would be undone.")
    keys = {id: dry.worker.store.key(id) for id in workflow.effect_ids}
    await dry.worker.store.read(keys.values())
    if fault := next(filter(None, (key.fault for key in keys.values())), None):
        return Finding(id, UNCHECKED, f"The ledger cannot be trusted here: {fault}.")
    effects = filter(None, (key.state.find(id) for id, key in keys.items()))
    if gone := replay.lacking(workflow, effects, {n: t.contract for n, t in code.tools.items()}):
        return Finding(id, "gone", f"This code lacks {gone}.")
    return Finding(id, FINE)
