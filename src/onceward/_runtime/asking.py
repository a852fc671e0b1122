"""A workflow's request for an effect: replayed if it is known, else vetted, ordered and sent."""

import asyncio
import functools

from .._core import secrets, sharing
from .._core.effect import Effect
from .._core.errors import Conflict, Error, Refused
from .._core.identity import Request, difference, digest
from .._core.profiles import unsafe, vetted
from .._core.release import confirm_slot
from .._core.workflow import Snag, Staged
from . import crossing, leftovers, ordering
from .frame import Frame
from .ports import Answer, Call
from .run import Run, Snagged

REORDERING = 1.0  # the least time that a re-run's other branches get to ask for what is theirs


async def ask(run: Run, call: Call) -> Answer:
    frame = run.receive(call)
    keyless = call.request.key is None
    name = run.effects.name(call.request, frame.home)
    identity = frame.identity(name)
    slot = frame.slots.take(identity) if keyless else _keyed_slot(run, frame, identity, call)
    frame.expected.discard(slot)

    def unsee() -> None:
        frame.slots.give_back(slot)
        run.caught.pop(slot, None)

    call.on_gone = unsee
    abandoned = [done for other, done in run.pending.items() if other.gone]
    run.pending[call] = asyncio.Future()
    try:
        name = digest(frame.at_home(name, slot)) if keyless else name
        item = Staged(name, call.request, frame.part)
        with ordering.turn(run, frame, item) as turn:
            answer = await _ask(run, call, frame, slot, item, turn, abandoned)
    except Refused:
        run.unmet.pop(slot, None)
        if not call.gone:
            frame.slots.used.add(slot)
            run.caught[slot] = call
        raise
    except Error as error:
        if not call.gone:
            frame.slots.give_back(slot)
        call.on_gone = None
        if isinstance(error, Conflict) and slot in run.asked:
            run.unmet.pop(slot, None)  # it has been told the outcome of a corrected request
        run.miss(frame, slot, error)
        raise
    finally:
        run.pending.pop(call).set_result(None)
    run.unmet.pop(slot, None)
    return answer


def _keyed_slot(run: Run, frame: Frame, identity: str, call: Call) -> str:
    """In a block, a corrected request skips a refusal that an earlier turn left unread."""
    request, asks = call.request, run.workflow.asks
    while (slot := frame.slots.peek(identity)) in asks and not frame.reruns:
        effect = run.effect(asks[slot].effect_id)
        corrected = difference(effect.args, request.args, request.defaulted)
        if effect.state not in ("refused", "uncertain") or not corrected:
            break
        frame.slots.used.add(slot)
        run.caught[slot] = call
    return slot


async def _ask(
    run: Run,
    call: Call,
    frame: Frame,
    slot: str,
    item: Staged,
    turn: str,
    abandoned: list["asyncio.Future[None]"],
) -> Answer:
    stream, after, request = run.key(item.name), run.shown, call.request
    if abandoned and slot not in run.workflow.asks:
        for done in abandoned:
            await asyncio.shield(done)
    if ask := run.workflow.asks.get(slot):
        effect, mine = run.effect(ask.effect_id), False
        sharing.require_same(effect, request)
    else:
        if (allowed := _vetted(run, frame, request)) is not request:
            item = item._replace(request=allowed)
        if run.unmet or run.unseen or run.untrusted or frame.expected:
            await _clear_the_way(run, frame, call, slot)
        await leftovers.clear(run)
        if turn:
            await ordering.acquire(run, call, turn)
            crossing.require_no_hidden_write(run, item)
        admit = functools.partial(run.admit, caller=call)
        effect, mine = await run.join(slot, item, admit, after=after, rider=call.rider)
    first = slot not in run.asked
    run.asked.add(slot)
    call.effect_id, call.patience = effect.id, max(call.patience, effect.contract.wait)
    effect = await run.effects.attend(stream, effect, call.live, mine, run.id)
    answer = run.effects.answer(stream, effect)
    if answer.unstorable and not answer.value and not run.is_block:
        snag = Snag("result_lost", effect.id, slot, answer.unstorable)
        raise Snagged(run.workflow, snag, effect)
    if effect.contract.confirm:
        run.staged_live[confirm_slot(effect)] = call.live
    run.shown = len(run.workflow.asks)
    if effect.approval and not (first and frame.reruns and _was_overruled(run, effect)):
        sharing.require_as_asked(effect, request)
    return answer


def _was_overruled(run: Run, effect: Effect) -> bool:
    """A function cannot ask any differently when it is run again, so it gets the result."""
    return effect.approval is not None and run.id in effect.approval.askers


def _vetted(run: Run, frame: Frame, request: Request) -> Request:
    tool = request.contract.tool
    if frame.speculative and not request.contract.undo:
        why = f"{tool} has no undo, and this branch may lose. Stage it with {tool}.on_commit(...)"
        raise unsafe(why, run.id)
    return vetted(request, frame.policies, False, run.id)


async def _clear_the_way(run: Run, frame: Frame, call: Call, slot: str) -> None:
    """Nothing new goes out while something that it could depend on is unknown."""
    if run.untrusted:
        raise run.untrusted
    run.require_nothing_skipped(frame, slot)
    for id in list(run.unseen):
        await run.effects.outcome(run.key(id), id, run.id)
        run.unseen.pop(id, None)
        run.require_nothing_skipped(frame, slot)
    request, waited = call.request, 0.0
    while request.key is None and (left := len(frame.expected)):
        if waited >= max(REORDERING, request.contract.wait if call.branch else 0):
            raise _diverged(run, frame, request)
        await asyncio.sleep(REORDERING / 20)
        waited = waited + REORDERING / 20 if len(frame.expected) == left else 0.0


def _diverged(run: Run, frame: Frame, request: Request) -> Conflict:
    asks = run.workflow.asks
    earlier = run.effect(next(a for s, a in asks.items() if s in frame.expected).effect_id)
    tool, what = request.contract.tool, "instead"
    if earlier.contract.tool == tool:
        what = f"where {secrets.changed(earlier, request)}"
    return Conflict(
        f"An earlier run of {run.id} asked for {sharing.describe(earlier)}, and this run asks "
        f"for {tool} {what}. Nothing was sent. Record values that vary with @app.step.",
        effect_id=earlier.id,
        workflow_id=run.id,
    )
