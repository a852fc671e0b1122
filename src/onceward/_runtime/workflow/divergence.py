"""Holds a re-run that goes another way than earlier runs did, before it sends or undoes a thing."""

import asyncio
import itertools
from collections.abc import Collection

from ..._core.effect import sharing
from ..._core.effect.state import Effect
from ..._core.errors import Error
from ..._core.records.identity import Request
from ..._core.safety import secrets
from ..._core.workflow.frame import Frame
from ..._core.workflow.mishap import Mishap
from ..._core.workflow.state import Ask
from .run import Run

REORDERING = 1.0  # the least time that a re-run's other branches get to ask for what is theirs
MOST_NAMED = 3


def earlier_slot(run: Run, frame: Frame, request: Request) -> str | None:
    """Where earlier code asked for this very call, under another identity."""
    for slot in frame.replayable:
        effect = run.effect(run.workflow.asks[slot].effect_id)
        alike = (effect.contract.tool, effect.key is None) == (
            request.contract.tool,
            request.key is None,
        )
        ours = alike and effect.tenant in (None, request.tenant)
        if ours and not sharing.differences(effect, request):
            return slot
    return None


def slot_before_rename(run: Run, request: Request) -> str | None:
    """That of the earlier effect which a person has let this request take for its own."""
    workflow = run.workflow
    old = workflow.renamed.get(request.contract.tool)
    for slot, ask in _asks(run, workflow.let_go).items() if old else ():
        effect = run.effect(ask.effect_id)
        if slot not in run.asked and effect.contract.tool == old and _is_twin(effect, request):
            return slot
    return None


def _is_twin(effect: Effect, request: Request) -> bool:
    same_key = effect.key in (request.key, *request.former_keys)
    ours = same_key and effect.tenant in (None, request.tenant)
    return ours and not sharing.differences(effect, request)


def earlier_staging(run: Run, frame: Frame, request: Request) -> str | None:
    """The same for a call with no key that a block has staged in a turn that was cut short."""
    staged = run.workflow.staged
    for slot in itertools.filterfalse(frame.slots.used.__contains__, staged):
        _, earlier, part = staged[slot]
        alike = (earlier.contract.tool, earlier.key) == (request.contract.tool, None)
        free = part == frame.part and frame.owns(slot)
        ours = alike and free and earlier.tenant in (None, request.tenant)
        if ours and not secrets.changes(earlier.args, request.args, request.defaulted, (), None):
            return slot
    return None


def require_same(run: Run, slot: str, effect: Effect, request: Request) -> None:
    """For a re-run's first request in a slot that an earlier run has filled."""
    if slot not in run.workflow.let_go and (changes := sharing.differences(effect, request)):
        reason = (
            f"An earlier run of {run.id} asked for {sharing.describe(effect)}, and this run asks "
            f"for it where {changes}. Nothing was sent."
        )
        then = "the workflow is given the earlier effect, with its earlier arguments"
        raise run.diverged(Mishap("diverged", reason, then, (slot,)))


def require_same_staging(run: Run, slot: str, request: Request, changes: str) -> None:
    """The same for a key that an earlier run has staged with other arguments."""
    if slot not in run.workflow.let_go:
        reason = (
            f"An earlier run of {run.id} staged {request.contract.tool} for {request.key!r}, and "
            f"this run stages it where {changes}. Nothing was sent."
        )
        then = "it stays staged with its earlier arguments"
        raise run.diverged(Mishap("diverged", reason, then, (slot,)))


async def catch_up(run: Run, frame: Frame, patience: float) -> set[str]:
    """Waits while other branches ask for what earlier runs did. Gives what nobody has."""
    waited = 0.0
    while (left := len(frame.outstanding)) and waited < patience and not run.unmet:
        if not run.dry:
            await asyncio.sleep(REORDERING / 20)
        elif await run.dry.is_stuck(REORDERING / 20):
            break
        waited = waited + REORDERING / 20 if len(frame.outstanding) == left else 0.0
    return set(frame.outstanding)


async def before_new(run: Run, frame: Frame, request: Request, in_branch: bool) -> Error | None:
    """Why a request that no earlier run made cannot go out, if it cannot."""
    if not frame.outstanding:
        return None
    concurrent = in_branch or any(ask.in_branch for ask in _asks(run, frame.outstanding).values())
    patience = max(REORDERING, request.contract.wait if concurrent else 0)
    if not (missing := await catch_up(run, frame, patience)):
        return None
    tool, earlier = request.contract.tool, _effects(run, missing)
    slots, start = tuple(sorted(missing)), f"An earlier run of {run.id} asked for"
    for effect in earlier:
        old = effect.contract.tool
        if _is_twin(effect, request) and (old == tool or not run.effects.has_tool(old)):
            how = "from another nested workflow" if old == tool else f"of {tool}"
            reason = (
                f"{start} {_named([effect])}, and this run asks the same {how}. Nothing new was "
                "sent. If that was renamed, give it its old name with name=: an undo needs it."
            )
            then = "the earlier effect is taken for this one, which is not sent"
            return run.diverged(Mishap("diverged", reason, then, slots, {tool: old}))
    like = next((e for e in earlier if e.contract.tool == tool), None)
    changes = like and sharing.differences(like, request)
    how = f"where {changes}" if changes else "instead"
    reason = (
        f"{start} {_missing(run, missing)}, and this run asks for {tool} {how}. Nothing new was "
        "sent. Record values that vary with @app.step, and give changed code a new version=."
    )
    then = f"{tool} is sent too, on top of what has already happened"
    return run.diverged(Mishap("diverged", reason, then, slots))


async def before_wait(run: Run, frame: Frame, signal: str | None, ask: str | None) -> Error | None:
    """The same for a sleep or a receive, which may come before what a branch asks for."""
    apart = {slot for slot, one in _asks(run, frame.outstanding).items() if one.in_branch}
    waits = run.workflow.waits.all
    apart |= {slot for slot in frame.outstanding if slot in waits and waits[slot].in_branch}
    if not frame.outstanding - apart or not (
        missing := await catch_up(run, frame, REORDERING) - apart
    ):
        return None
    reason = (
        f"An earlier run of {run.id} asked for {_missing(run, missing)}, and this run first asks "
        f"for {_wait(signal, ask)}. Nothing new was sent. Give changed code a new version=."
    )
    return run.diverged(Mishap("diverged", reason, "it waits too", tuple(sorted(missing))))


def before_return(run: Run, frame: Frame) -> Error | None:
    """Code that no longer waits where it did would release what it has staged before its time."""
    waits = run.workflow.waits.all
    if not (slots := sorted(s for s in frame.expected if s in waits and not waits[s].ended)):
        return None
    reason = (
        f"An earlier run of {run.id} asked for {_missing(run, slots)}, and this run returns "
        "without. Nothing new was sent. Give changed code a new version=."
    )
    return run.diverged(Mishap("diverged", reason, "it ends without waiting", tuple(slots)))


async def before_abort(run: Run, frame: Frame, told: str, replayed: bool) -> Mishap | None:
    """Why an exception is no decision to abort: earlier runs got past the place that raised it.

    A branch that meets an outcome which was `replayed` may well get there before the others.
    """
    asks = _asks(run, frame.expected).values()
    waited = not frame.expected.isdisjoint(run.workflow.waits.all)
    if asks and all(ask.in_branch for ask in asks) and not waited:
        if replayed:
            return None
        await catch_up(run, frame, REORDERING)
    if not frame.expected:
        return None
    reason = (
        f"An earlier run of {run.id} asked for {_missing(run, frame.expected)}, and this "
        f"run raised {told} before it got there. Nothing was undone."
    )
    then = "the exception counts, so that the work is undone"
    return Mishap("diverged", reason, then, tuple(sorted(frame.expected)))


def unreached(run: Run, in_branches: bool = False) -> str:
    """What earlier runs asked for, and this one has yet to, in words.

    A short wait in a branch may be left out with no hold, so those count only if asked for.
    """
    workflow, frames = run.workflow, [run.root, *run.frames.values()]
    ended = {f.part for f in frames if f.completed or workflow.parts.dropped(f.part)}
    slots = {slot for frame in frames if frame.part not in ended for slot in frame.expected}
    for slot, wait in workflow.waits.all.items() if in_branches else ():
        is_over = wait.left or wait.part in ended or workflow.parts.dropped(wait.part)
        if wait.in_branch and not (is_over or any(slot in frame.slots.used for frame in frames)):
            slots.add(slot)
    return _missing(run, slots)


def of_step(run: Run, slot: str, name: str, why: str) -> Error:
    """For a step whose value or exception cannot be given again as it was."""
    reason = (
        f"This run of {run.id} cannot be given what an earlier one got from {name}: "
        f"{why.removesuffix('.')}."
    )
    lost = (other for other, how in run.workflow.failures.items() if "unstorable" in how)
    slots = tuple(dict.fromkeys((slot, *lost)))
    then = "that is run again, as is each step whose value could not be stored"
    return run.diverged(Mishap("diverged", reason, then, slots))


def of_signal(run: Run, slot: str, name: str, why: str) -> Error:
    reason = f"This code of {run.id} cannot read the signal {name}: {why.removesuffix('.')}."
    return run.diverged(Mishap("bug", reason, "its payload is given as plain JSON", (slot,)))


def _asks(run: Run, slots: Collection[str]) -> dict[str, Ask]:
    """Those in these slots, or in the parts that they stand for."""
    parts = run.workflow.parts
    return {
        slot: ask
        for slot, ask in (run.workflow.kept().items() if slots else ())
        if slot in slots or any(part in slots for part in parts.path(ask.part))
    }


def _effects(run: Run, slots: Collection[str]) -> list[Effect]:
    return [run.effect(ask.effect_id) for ask in _asks(run, slots).values()]


def _missing(run: Run, slots: Collection[str]) -> str:
    waits = (_wait(w.name, w.reply) for slot, w in run.workflow.waits.all.items() if slot in slots)
    return ", ".join(filter(None, (_named(_effects(run, slots)), *dict.fromkeys(waits))))


def _wait(signal: str | None, ask: str | None) -> str:
    if ask:
        return f"the reply to {ask}"
    return f"the signal {signal}" if signal else "a sleep"


def _named(effects: list[Effect]) -> str:
    more = f" and {len(effects) - MOST_NAMED} more" if len(effects) > MOST_NAMED else ""
    return ", ".join(map(_told, effects[:MOST_NAMED])) + more


def _told(effect: Effect) -> str:
    state = "has happened" if effect.state == "confirmed" else f"is {effect.state}"
    return f"{sharing.describe(effect)}, which {state}"
