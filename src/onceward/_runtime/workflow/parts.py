"""Nested workflows and speculative branches: parts that commit with their workflow, or not at all.

A part's effects are its workflow's own. A nested workflow with a key also takes its id, so that
whoever else calls it waits for the outcome instead of running it again.
"""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

from ..._core.effect import sharing
from ..._core.errors import Aborted, Conflict
from ..._core.isolation.profiles import Policy
from ..._core.records import on_workflow
from ..._core.records.types import Json, Record
from ..._core.safety import secrets
from ..._core.workflow import signals
from ..._core.workflow.failures import pause_in
from ..._core.workflow.frame import Frame
from ..._core.workflow.opening import Opening, begun
from ..._core.workflow.outcome import Answer, aborted, outcome
from ..._core.workflow.parts import CANCELLED
from ..._core.workflow.state import Workflow
from ..ports import Caller
from ..stream import Draft
from ..workspace import hooks
from . import abandoned_work, ending, mishaps, undo, waiting
from .run import Run

PATIENCE = 60.0
LOST: Json = {"type": "Error", "message": "another branch won", "effect_id": None}


class EnteredPart(NamedTuple):
    """The slot that the caller has taken, and the frames in which to run the code."""

    outer: Frame
    slot: str
    frames: list[Frame | None]  # None for a branch that an earlier run has discarded
    decided: bool = False  # an earlier run has chosen the winner


def _take(run: Run, caller: Caller, identity: str, formers: Iterable[str]) -> tuple[Frame, str]:
    outer = run.receive(caller)
    slot = run.take_slot(caller, identity, formers, run.workflow.parts.all)
    outer.expected.discard(slot)
    return outer, slot


def _enter(run: Run, frame: Frame) -> Frame:
    """A part is played from its top, so what this run did in it before counts no longer."""
    workflow = run.workflow
    inner = workflow.parts.within(frame.part)
    run.asked -= {slot for slot, ask in workflow.asks.items() if ask.part in inner}
    for slot, item in {**workflow.staged, **run.staged}.items():
        if item.part in inner:
            run.staged.pop(slot, None)
            run.staged_live.pop(slot, None)
    for part in inner:
        if earlier := run.frames.pop(part, None):
            earlier.closed = True
            for slot in earlier.missed:
                run.unmet.pop(slot, None)
    run.frames[frame.part] = frame
    run.expect(frame)
    if frame.outer:
        frame.outer.expected.discard(frame.part)
    return frame


async def nest(
    run: Run,
    caller: Caller,
    identity: str,
    formers: Iterable[str],
    opening: Opening,
    policy: Policy,
) -> EnteredPart | Answer:
    """Enters a nested workflow, or gives the outcome that it already has."""
    run.hide(secrets.in_args(opening.args, opening.secret))
    run.secrets.require_outside("the id of a workflow", opening.id)
    opening = opening._replace(secret=(*opening.secret, *run.secrets.carriers(opening.args)))
    outer, slot = _take(run, caller, identity, formers)
    if earlier := run.frames.get(slot):
        earlier.abandoned = False  # it is called again
    with run.needing(outer, slot):
        await abandoned_work.clear(run, but=slot)
        if slot not in run.workflow.parts.all:
            if not opening.keyed:
                await run.record(caller, _entered(outer, slot, opening))
            elif answer := await _take_id(run, caller, outer, slot, opening):
                return answer
        elif run.token and run.workflow.parts.all[slot].version > opening.version:
            run.require_claim(run.workflow)  # newer code has entered it, in a later run
        if not _is_played(run, slot):
            raise await _replayed_abort(run, caller, opening.id, slot)
    home = opening.id if opening.keyed else None
    frame = outer.inner(slot, outer.at_home(identity, slot), policy, home)
    with run.needing(outer, slot):
        await hooks.each(run, lambda use: use.enter(frame, caller.strand))
    return EnteredPart(outer, slot, [_enter(run, frame)])


def _entered(outer: Frame, slot: str, opening: Opening) -> Record:
    body: on_workflow.Entered = {"part": slot, "parent": outer.part, "name": opening.name or ""}
    if opening.keyed:
        body["id"] = opening.id
    if opening.version > 1:
        body["version"] = opening.version
    return on_workflow.ENTERED("", body)


async def _take_id(
    run: Run, caller: Caller, outer: Frame, slot: str, opening: Opening
) -> Answer | None:
    if opening.id == run.id:
        raise Conflict(f"The workflow {run.id} cannot be a part of itself.", workflow_id=run.id)
    stream = run.other(opening.id)

    def decide(draft: Draft) -> bool:
        nested = draft.state(stream)
        number = draft.state(run.stream).number
        record = begun(run.effects.app, nested, opening, run=None, parent=run.id, parent_run=number)
        if record:
            run.admit(draft, caller)
            for signal in signals.kept_for(nested):
                draft.add(run.stream, signal)
            draft.add(stream, record)
            draft.add(run.stream, _entered(outer, slot, opening))
        return record is not None

    while not await run.store.change([run.stream, stream], decide):
        if stream.state.finished:
            return outcome(stream.state, None)
        if stream.state.parent == run.id:
            return _own_outcome(run.workflow, outer, opening.id)
        why = f"it needs the outcome of {opening.id}"
        await waiting.for_end(run, caller, stream, stream.state.number, PATIENCE, why)
    return None


def _own_outcome(workflow: Workflow, outer: Frame, id: str) -> Answer:
    parts = workflow.parts
    for name, part in parts.all.items():
        if part.id == id and part.state == "returned" and not parts.rivals(outer.part, name):
            return Answer(part.result, part.unstorable)
    raise Conflict(
        f"{id} is still running, or may still be undone, elsewhere in {workflow.id}. Call it once, "
        "and pass its result on.",
        workflow_id=id,
    )


async def _returned(run: Run, frame: Frame, answer: Answer | None) -> Record:
    """Closes the frame. Raises what keeps it from being whole."""
    await run.drain(frame)
    frame.checking = False
    run.require_whole(frame)
    excused = await abandoned_work.settle(run, frame) if run.token else set()
    asks = run.workflow.asks
    excused |= {slot for slot, call in run.caught.items() if not call.overlooked}
    body: on_workflow.Returned = {"part": frame.part}
    body["excused"] = sorted(s for s in excused if s in asks and asks[s].part == frame.part)
    if frame.checked:
        body["checked"] = frame.checked
    if answer:
        body |= {"result": answer.result, "unstorable": answer.unstorable}
    return on_workflow.RETURNED("", body)


def _is_news(run: Run, returned: Record) -> bool:
    workflow = run.workflow
    state = workflow.parts.all[returned.body["part"]].state
    return state == "open" or not workflow.excused.issuperset(returned.body["excused"])


async def complete(run: Run, caller: Caller, entry: EnteredPart, answer: Answer) -> None:
    """A nested workflow has returned. It now stands or falls with the part that it is in."""
    run.receive(caller)
    with run.needing(entry.outer, entry.slot):
        for frame in filter(None, entry.frames):
            has_id = run.workflow.parts.all[frame.part].id
            returned = await _returned(run, frame, answer if has_id else None)
            if _is_news(run, returned):
                await run.record(caller, returned)
            frame.completed = True


async def fail(run: Run, caller: Caller, entry: EnteredPart, id: str, error: BaseException) -> None:
    """Raises `Aborted` once the parts are undone, or else what holds them."""
    run.receive(caller)
    frames = list(filter(None, entry.frames))
    with run.needing(entry.outer, entry.slot):
        if pause := pause_in(error):
            raise pause
        for frame in frames:
            run.require_whole(frame)
        for frame in frames:
            await mishaps.require_decision(run, frame, error)
        await hooks.leave(run, entry.frames, at_once=False)
        await _drop(run, caller, [frame.part for frame in frames], run.cause(error))
        raise await _discarded(run, id, entry.slot, error)


def abandon(caller: Caller, entry: EnteredPart) -> None:
    """What was cancelled counts for nothing, unless it is a nested workflow called again."""
    if whole := entry.frames[0]:
        whole.abandoned = True
    if len(entry.frames) == 1:
        caller.leave()


async def _drop(run: Run, caller: Caller, parts: list[str], cause: Json, *first: Record) -> None:
    living = [part for part in parts if not run.workflow.parts.dropped(part)]
    records = [on_workflow.DISCARDING("", {"part": part, "cause": cause}) for part in living]
    if first or records:
        await run.record(caller, *first, *records)
    if parts and run.token:
        await ending.leave_queues(run, all_of_them=False)


async def _discarded(run: Run, id: str, part: str, error: BaseException | None) -> Aborted:
    effects = await undo.discard(run, part)
    residue = list(filter(None, map(sharing.residue, effects)))
    exposed = list(filter(None, map(sharing.exposure, effects)))
    return aborted(id, run.workflow.parts.all[part].cause, error, residue, exposed)


def _is_played(run: Run, part: str) -> bool:
    """One that is being undone is played only with no claim, for the arguments of its undos."""
    parts = run.workflow.parts
    played = not parts.dropped(part) or (not run.token and parts.all[part].state == "discarding")
    if not played and run.workflow.waits.all and part not in run.frames:
        run.skipped[part] = run.workflow.done_in(part)
    return played


async def _replayed_abort(run: Run, caller: Caller, id: str, part: str) -> Aborted:
    """A call that was cancelled waits for that again, so that its caller goes the same way."""
    cancelled = run.workflow.parts.all[part].cause == CANCELLED
    if cancelled:
        caller.on_gone = None
    error = await _discarded(run, id, part, None)
    give_up = run.store.lease.elapsed() + PATIENCE
    while cancelled and not (caller.gone or run.over) and run.store.lease.elapsed() < give_up:
        await asyncio.sleep(0.05)
    return error


async def branch(
    run: Run, caller: Caller, identity: str, formers: Iterable[str], count: int
) -> EnteredPart:
    """Enters a part for the speculation, and one in it for each branch. That is the first frame."""
    outer, slot = _take(run, caller, identity, formers)
    names = [f"{slot}/{number}" for number in range(count)]
    with run.needing(outer, slot):
        await abandoned_work.clear(run, but=slot)
        parents = {slot: outer.part} | dict.fromkeys(names, slot)
        known = run.workflow.parts
        if new := [name for name in parents if name not in known.all]:
            records = (on_workflow.ENTERED("", {"part": n, "parent": parents[n]}) for n in new)
            await run.record(caller, *records)
        parts = run.workflow.parts
        if not _is_played(run, slot):
            raise await _replayed_abort(run, caller, run.id, slot)
    whole = _enter(run, outer.inner(slot, outer.at_home(identity, slot), Policy()))
    whole.speculative = True
    frames: list[Frame | None] = [whole]
    for number, name in enumerate(names):
        frame = whole.inner(name, f"{whole.path}/{number}", Policy())
        frames.append(_enter(run, frame) if _is_played(run, name) else None)
    played = [frame.part for frame in frames[1:] if frame]
    with run.needing(outer, slot):
        await hooks.each(run, lambda use: use.fork(outer, caller.strand, slot, played))
    return EnteredPart(outer, slot, frames, parts.all[slot].state == "returned")


async def choose(run: Run, caller: Caller, entry: EnteredPart, winner: Frame) -> None:
    """Records the winner and the losers in one write, and then undoes the losers."""
    run.receive(caller)
    parts = run.workflow.parts
    whole, *branches = parts.within(entry.slot)
    losers = [n for n in branches if parts.all[n].parent == whole and n != winner.part]
    with run.needing(entry.outer, entry.slot):
        won = [await _returned(run, winner, None), on_workflow.RETURNED("", {"part": whole})]
        won = won if _is_news(run, won[0]) else []
        await hooks.win(run, entry.outer, entry.slot, winner.part, entry.decided)
        await _drop(run, caller, losers, LOST, *won)
        await hooks.each(run, lambda use: use.adopt(entry.outer, winner.part))
        for frame in filter(None, entry.frames):
            for slot in frame.missed if frame is not winner else ():
                run.unmet.pop(slot, None)
        for loser in losers:
            await undo.discard(run, loser)
        for frame in filter(None, (entry.frames[0], winner)):
            frame.completed = True
