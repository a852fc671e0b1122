"""What code has left behind when it ends: work that it gave up on, or no longer asks for."""

from ..._core.effect.state import Effect
from ..._core.records import on_workflow
from ..._core.records.types import Json, Record
from ..._core.workflow.frame import Frame
from ..._core.workflow.held import WorkflowHeld
from ..._core.workflow.parts import CANCELLED, UNFINISHED
from ..._core.workflow.state import WorkflowHold
from . import divergence, ending, undo
from .run import Run


async def settle(run: Run, frame: Frame) -> set[str]:
    """Drops what can be dropped, and raises a hold for the rest. Returns the slots to excuse."""
    if frame.expected and (diverged := divergence.before_return(run, frame)):
        raise diverged
    records = [await _unfinished(run, part) for part in _parts(run, frame)]
    excused = await _unasked(run, frame) if frame.reruns else set()
    for slot, item in run.workflow.staged.items() if frame.reruns else ():
        if item.part == frame.part and slot not in run.staged_live:
            records.append(on_workflow.UNSTAGED("", {"slot": slot}))
    if records:
        await run.record(None, *records)
    return excused


def abandoned(run: Run) -> list[Record]:
    """Discards the parts whose callers have left, unless it was a hold that made them leave."""
    parts, records = run.workflow.parts, []
    for part, frame in run.frames.items():
        resumable = run.unmet and not (run.is_block and f"{part}/0" in parts.all)
        if frame.abandoned and frame.outer and not (resumable or parts.dropped(part)):
            frame.outer.slots.used.add(part)
            records.append(_discarding(part, CANCELLED))
    return records


async def clear(run: Run, but: str = "") -> None:
    """Undoes what was walked away from, before anything new can come to rest on it."""
    if not (run.token and run.workflow.parts.all):
        return
    async with run.clearing:
        if records := abandoned(run):
            await run.record(None, *records)
            await ending.leave_queues(run, all_of_them=False)
        for name, part in run.workflow.parts.all.items():
            if part.state == "discarding" and part.cause in (CANCELLED, UNFINISHED) and name != but:
                await undo.discard(run, name)


def _discarding(part: str, cause: Json) -> Record:
    return on_workflow.DISCARDING("", {"part": part, "cause": cause})


def _parts(run: Run, frame: Frame) -> list[str]:
    """Those directly in it whose result its code does not have."""
    found = []
    for name, part in run.workflow.parts.all.items():
        if part.parent == frame.part and not run.workflow.parts.dropped(name):
            inner = run.frames.get(name)
            lacking = (inner.abandoned or not inner.completed) if inner else frame.reruns
            if (lacking and name not in run.workflow.let_go) or part.state == "open":
                found.append(name)
    return found


async def _unfinished(run: Run, part: str) -> Record:
    """Effects are undone unasked only where this very run has walked away from them."""
    workflow = run.workflow
    inner = () if part in run.frames else workflow.parts.within(part)
    for ask in [ask for ask in workflow.kept().values() if ask.part in inner]:
        effect = await _outcome(run, ask.effect_id)
        if effect.state == "confirmed":
            raise WorkflowHeld(workflow, WorkflowHold("unfinished", effect.id, part, ""), effect)
    cancelled = part in run.frames and run.frames[part].abandoned
    return _discarding(part, CANCELLED if cancelled else UNFINISHED)


async def _unasked(run: Run, frame: Frame) -> set[str]:
    workflow, excused = run.workflow, set()
    wanted = {workflow.asks[slot].effect_id for slot in run.asked & workflow.asks.keys()}
    for slot, ask in workflow.asks.items():
        if ask.part == frame.part and slot not in run.asked and slot not in workflow.excused:
            effect = await _outcome(run, ask.effect_id)
            if (
                effect.state == "confirmed"
                and effect.id not in wanted
                and slot not in workflow.let_go
            ):
                raise WorkflowHeld(workflow, WorkflowHold("unasked", effect.id, slot, ""), effect)
            excused.add(slot)
    return excused


async def _outcome(run: Run, id: str) -> Effect:
    return await run.effects.outcome(run.key(id), run.effect(id).id, run.id)
