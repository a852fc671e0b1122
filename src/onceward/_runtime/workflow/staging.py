"""Effects that a workflow keeps back until its commit."""

import asyncio
from typing import Any, NamedTuple

from ..._core.effect.contract import is_apply
from ..._core.errors import Conflict, Error
from ..._core.isolation.profiles import vetted
from ..._core.records import on_workflow
from ..._core.records.identity import Request, canonical, digest
from ..._core.records.types import Json
from ..._core.safety import secrets
from ..._core.workflow import flow
from ..._core.workflow.frame import Frame
from ..._core.workflow.outcome import Answer
from ..._core.workflow.release import confirm_slot
from ..._core.workflow.state import Staged, Workflow
from ..ports import Call, Caller
from ..stream import Draft
from ..workspace import hooks
from . import abandoned_work, asking, divergence, ordering, write_conflicts
from .run import Run


class Unreleased(NamedTuple):
    """A staged effect, or a reservation with its result."""

    request: Request
    live: Any
    reserved: Answer | None = None


class Whole(NamedTuple):
    """What checks see."""

    unreleased: list[Unreleased]
    sent: list[flow.Result]
    earlier: list[flow.Result]  # of all effects, reads and steps
    changes: list[flow.Change]


async def stage(run: Run, call: Call) -> None:
    """It takes the effect's resource now, so that a commit waits for none and is never stale."""
    frame = run.receive(call)
    if call.request.former_keys or call.request.tenant:
        await asking.locate(run, frame, call)
    request = vetted(asking.doubted(run, call.request), frame.policies, True, run.id)
    name = run.effects.name(request, frame.home, "staged")
    taken: list[str] = []  # beside `slot`
    if request.key is None:
        slot = frame.slots.take(frame.identity(name))
        name = digest(frame.at_home(name, slot))
        if slot not in run.workflow.staged and (
            earlier := divergence.earlier_staging(run, frame, request)
        ):
            taken.append(slot)
            slot, name = earlier, run.workflow.staged[earlier].name
            frame.slots.used.add(slot)
    else:
        slot = f"{frame.identity(name)}:staged"
    item = Staged(name, request, frame.part)

    def admit(workflow: Workflow) -> bool:
        if _is_staged(run, workflow, slot, item):
            return False
        run.require_open(workflow, call)
        if request.resource:
            write_conflicts.require_no_hidden_write(run, item, staging=True)
        return True

    def decide(draft: Draft) -> None:
        if admit(draft.state(run.stream)):
            run.own(draft)
            draft.add(run.stream, item.record(slot))

    if run.token is None and not run.is_block:
        run.staged_live[slot] = call.live  # that is all that a function is played again for
        return

    def give_back() -> None:
        for one in (slot, *taken):
            frame.slots.give_back(one)

    call.when_gone(give_back)
    run.pending[call] = asyncio.Future()
    try:
        with run.needing(frame, slot), ordering.turn(run, frame, item) as turn:
            await abandoned_work.clear(run)
            if turn and not _is_staged(run, run.workflow, slot, item):
                run.require_nothing_skipped(frame, slot)
                await ordering.acquire(run, call, turn)
            if run.is_block:
                await run.store.change([run.stream], decide)
            elif admit(run.workflow):
                run.staged[slot] = item
    except Error:
        if not call.gone:
            give_back()
        call.on_gone = None
        raise
    finally:
        run.pending.pop(call).set_result(None)
    run.staged_live[slot] = call.live


async def quote(run: Run, call: Call) -> Answer:
    frame = run.receive(call)
    vetted(call.request, frame.policies, True, run.id)
    return await run.effects.read(call, "quote")


def _is_staged(run: Run, workflow: Workflow, slot: str, item: Staged) -> bool:
    request, parts = item.request, workflow.parts
    staged = (run.staged, workflow.staged)
    same = [items[slot] for items in staged if slot in items]
    others = (other for items in staged if parts.all for other in items.values())
    for first in (*same, *(other for other in others if other.name == item.name)):
        if parts.dropped(first.part) or parts.alternatives(item.part, first.part):
            continue
        # With no key, only the same arguments lead to the same slot.
        if request.key is not None and (changes := secrets.changed(first.request, request)):
            # Of all blocks, only an engine's has code that is run again.
            retried = run.is_block and run.root.reruns and slot not in run.staged_live
            if retried and first is workflow.staged.get(slot):
                divergence.require_same_staging(run, slot, request, changes)
                continue
            raise Conflict(
                f"{request.contract.tool} is already staged for {request.key!r} with other "
                f"arguments: {changes}. If this is a different operation, give it another key.",
                workflow_id=run.id,
            )
    return bool(same)


async def unreleased(run: Run, caller: Caller) -> Whole | None:
    """What a commit would release for the caller's part, each effect once; None if it has passed.

    This is final: the part takes nothing more, but for the reads of its checks.
    """
    frame: Frame = run.receive(caller)
    if run.token is None:
        return None
    await run.drain(frame)
    run.require_whole(frame)
    await abandoned_work.settle(run, frame)
    if frame is run.root:
        await hooks.conclude(run)
    workflow, found = run.workflow, {}
    parts = workflow.parts

    def counts(part: str) -> bool:
        inside = not frame.part or frame.part in parts.path(part)
        return inside and not (parts.dropped(part) or parts.rivals(frame.part, part))

    for ask in workflow.asks.values():
        effect = run.effect(ask.effect_id)
        if counts(ask.part) and effect.contract.confirm and effect.state != "refused":
            effect = await run.effects.outcome(run.key(effect.id), effect.id, run.id)
            if effect.state == "confirmed":
                request = Request(effect.contract, effect.key, effect.args)
                live = run.staged_live.get(confirm_slot(effect))
                found[effect.id[:32]] = Unreleased(request, live, Answer(effect.result))
    for slot, item in {**workflow.staged, **run.staged}.items():
        if counts(item.part):
            found.setdefault(item.name, Unreleased(item.request, run.staged_live.get(slot)))
    changes = await hooks.changes(run, frame)
    seen: list[Json] = [[name, item.request.args] for name, item in found.items()]
    frame.checked = digest(canonical([*seen, *map(str, changes)]))
    if frame.part and parts.all[frame.part].checked == frame.checked:
        return None  # a re-run must not take back what has passed
    frame.checking = True
    if not workflow.checked and any(item.request.approval for item in found.values()):
        await run.record(None, on_workflow.CHECKED("", {}))
    earlier = flow.results(workflow, map(run.effect, workflow.effect_ids))
    kept = {ask.effect_id for ask in workflow.asks.values() if counts(ask.part)}
    sent = [one for one in earlier if one.effect and one.effect.id in kept]
    items = [item for item in found.values() if not is_apply(item.request.contract.tool)]
    return Whole(items, sent, earlier, changes)
