"""A workflow's request for an effect: replayed if it is known, else vetted, ordered and sent."""

import asyncio
import functools

from ..._core.effect import sharing
from ..._core.effect.approval import OWNERLESS
from ..._core.effect.contract import ASK
from ..._core.effect.state import Effect
from ..._core.errors import Conflict, Error, Refused, Stale
from ..._core.isolation.profiles import unsafe, vetted
from ..._core.records.identity import Request, difference, digest, given, is_derived
from ..._core.workflow.frame import Frame
from ..._core.workflow.held import WorkflowHeld
from ..._core.workflow.outcome import Answer
from ..._core.workflow.release import confirm_slot
from ..._core.workflow.state import Staged, WorkflowHold
from ..early_answer import EarlyAnswer
from ..ports import Call
from ..workspace import hooks
from . import abandoned_work, divergence, ordering, write_conflicts
from .joining import join
from .run import Run


async def ask(run: Run, call: Call) -> Answer:
    frame = run.receive(call)
    abandoned = [done for other, done in run.pending.items() if other.gone]
    run.pending[call] = asyncio.Future()
    try:
        if call.request.former_keys or call.request.tenant:
            await locate(run, frame, call)
        return await _ask_in_slot(run, call, frame, abandoned)
    finally:
        run.answered(call)


async def locate(run: Run, frame: Frame, call: Call) -> None:
    """Gives the call the key under which earlier code may have stored its effect."""

    def own() -> set[str]:
        """Less what this code, too, has asked for with no tenant: that is nobody's."""
        workflow = run.workflow
        met = {*run.asked, *workflow.spent, *run.staged_live} if call.request.tenant else ()
        asks = ((s, run.effect(ask.effect_id)) for s, ask in workflow.asks.items())
        names = {effect.id[:32] for s, effect in asks if effect.tenant or s not in met}
        staged = workflow.staged.items()
        return names | {item.name for s, item in staged if item.request.tenant or s not in met}

    with run.needing(frame, f"locate:{call.request.key}"):
        call.request = await run.effects.names.locate(call.request, own)


async def _ask_in_slot(
    run: Run, call: Call, frame: Frame, abandoned: list["asyncio.Future[None]"]
) -> Answer:
    keyless = call.request.key is None
    name = run.effects.name(call.request, frame.home)
    identity = frame.identity(name)
    taken = frame.slots.take(identity) if keyless else _keyed_slot(run, frame, identity, call)
    slot = taken
    if keyless:
        name = digest(frame.at_home(name, slot))
    if frame.replayable and slot not in run.workflow.asks and is_derived(call.request.key):
        slot = divergence.earlier_slot(run, frame, call.request) or slot
    if run.workflow.renamed and slot not in run.workflow.asks:
        slot = divergence.slot_before_rename(run, call.request) or slot
    if slot != taken:
        name = run.workflow.asks[slot].effect_id[:32]
        frame.slots.used.add(slot)
    frame.replayable.pop(slot, None)

    def give_back() -> None:
        frame.slots.give_back(taken)
        if slot != taken:
            frame.slots.give_back(slot)
            frame.replayable = {slot: None, **frame.replayable}

    def unsee() -> None:
        give_back()
        run.caught.pop(slot, None)

    call.when_gone(unsee)
    try:
        item = Staged(name, call.request, frame.part)
        with ordering.turn(run, frame, item) as turn:
            answer = await _ask_alike(run, call, frame, slot, item, turn, abandoned)
    except Refused:
        run.unmet.pop(slot, None)
        if not call.gone:
            frame.slots.used.add(slot)
            run.caught[slot] = call
        raise
    except Error as error:
        if not call.gone:
            give_back()
        call.on_gone = None
        if isinstance(error, Conflict) and slot in run.asked:
            run.unmet.pop(slot, None)  # it has been told the outcome of a corrected request
        if call.request.resource and slot not in run.workflow.asks and not isinstance(error, Stale):
            run.races.withdraw(call.request.resource, slot)
        run.miss(frame, slot, error)
        raise
    run.unmet.pop(slot, None)
    return answer


async def _ask_alike(
    run: Run,
    call: Call,
    frame: Frame,
    slot: str,
    item: Staged,
    turn: str,
    abandoned: list["asyncio.Future[None]"],
) -> Answer:
    """A request that met another's key is told so on every re-run, even once that key is free."""
    request = call.request

    def identity() -> str:
        return digest("conflict", slot, given(request.args, request.defaulted))

    if run.workflow.failures and (met := run.workflow.failures.get(frame.slots.peek(identity()))):
        frame.slots.take(identity())
        raise Conflict(met["message"], effect_id=met["effect_id"])
    try:
        return await _ask(run, call, frame, slot, item, turn, abandoned)
    except Conflict as conflict:
        if not (run.is_block or run.over or call.gone or slot in run.workflow.asks):
            failure = run.cause(conflict)
            await run.remember(call, frame.slots.take(identity()), None, failure=failure)
        raise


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
    stream, request = run.key(item.name), call.request
    after = len(run.workflow.asks) if run.ahead else run.shown
    if abandoned and slot not in run.workflow.asks:
        for done in abandoned:
            await asyncio.shield(done)
    if ask := run.workflow.asks.get(slot):
        effect, mine = run.effect(ask.effect_id), None
        if frame.reruns and slot not in run.asked:
            divergence.require_same(run, slot, effect, request)
        elif slot not in run.workflow.let_go:
            sharing.require_same(effect, request)
        frame.expected.discard(slot)
        if effect.resource:
            run.races.write(effect.resource, call.strand, slot)
        if run.workflow.workspaces:
            await hooks.each(run, lambda use: use.before_effect(frame, call.strand, slot, True))
    else:
        if (allowed := _vetted(run, frame, request)) is not request:
            item = item._replace(request=allowed)
        if (ahead := run.ahead) and (_is_blocked(run, frame) or turn or run.workflow.parts.all):
            await ahead.wait()  # since these take writes of their own
        if _is_blocked(run, frame):
            await _clear_the_way(run, frame, call, slot)
        await abandoned_work.clear(run)
        if turn:
            await ordering.acquire(run, call, turn, slot)
            write_conflicts.require_no_hidden_write(run, item)
        if run.workflow.workspaces:
            await hooks.each(run, lambda use: use.before_effect(frame, call.strand, slot, False))
        admit = functools.partial(run.admit, caller=call)
        effect, mine = await join(
            run, slot, item, admit, after=after, extra=call.extra, in_branch=bool(call.branch)
        )
    first = slot not in run.asked
    run.asked.add(slot)
    if run.step_errors:
        run.aftermath.append((call.strand, slot))
    call.effect_id, call.patience = effect.id, max(call.patience, effect.contract.wait)
    if run.dry and not effect.resolved:
        await run.dry.stop_at(None)
    early = None
    if mine and _can_answer_early(run, call, effect):
        early = run.early = EarlyAnswer(run.store, call, stream, effect.id, run.pending[call])
    try:
        effect = await run.effects.attend(
            stream, effect, call.live, mine, run.id, run.secrets, early
        )
    finally:
        if early:
            run.vet(early)
    if run.stream.state.workspaces:
        tool = effect.contract.tool
        await hooks.each(run, lambda use: use.after_effect(frame, call.strand, slot, tool))
    answer = run.effects.answer(stream, effect)
    if answer.unstorable and not answer.value and not run.is_block:
        own_hold = WorkflowHold("result_lost", effect.id, slot, answer.unstorable)
        raise WorkflowHeld(run.workflow, own_hold, effect)
    if effect.contract.confirm:
        run.staged_live[confirm_slot(effect)] = call.live
    run.shown = len(run.workflow.asks)
    if effect.approval and not (first and frame.reruns and _was_overruled(run, effect)):
        sharing.require_as_asked(effect, request)
    return answer


def _can_answer_early(run: Run, call: Call, effect: Effect) -> bool:
    """Only a function can be run again, and only its own strand makes one call at a time."""
    is_own = not (run.is_block or run.over or call.branch or call.frame or run.unmet)
    is_own = is_own and not run.workspaces  # whose snapshot must come first
    is_simple = not (effect.contract.confirm or effect.contract.verify or effect.approval)
    return is_own and is_simple and call.answer_early is not None


def _was_overruled(run: Run, effect: Effect) -> bool:
    """A function cannot ask any differently when it is run again, so it gets the result."""
    return effect.approval is not None and run.id in effect.approval.askers


def _vetted(run: Run, frame: Frame, request: Request) -> Request:
    tool = request.contract.tool
    if frame.speculative and not request.contract.undo:
        how = "Use send" if tool == ASK.tool else f"Stage it with {tool}.on_commit(...)"
        raise unsafe(f"{tool} has no undo, and this branch may lose. {how}", run.id)
    return vetted(doubted(run, request), frame.policies, False, run.id)


def doubted(run: Run, request: Request) -> Request:
    """Work that may have been done before it had a tenant needs approval to be done now."""
    if not (namesake := run.workflow.namesake):
        return request
    return request._replace(
        approval=f"the workflow {namesake} has this one's {OWNERLESS} the same "
        f"work. Approve this only if that one is not {run.workflow.tenant}'s"
    )


def _is_blocked(run: Run, frame: Frame) -> bool:
    return bool(run.unmet or run.unseen or run.untrusted or frame.outstanding)


async def _clear_the_way(run: Run, frame: Frame, call: Call, slot: str) -> None:
    """Nothing new goes out while something that it could depend on is unknown."""
    if run.untrusted:
        raise run.untrusted
    run.require_nothing_skipped(frame, slot)
    for id in list(run.unseen):
        await run.effects.outcome(run.key(id), id, run.id)
        run.unseen.pop(id, None)
        run.require_nothing_skipped(frame, slot)
    if diverged := await divergence.before_new(run, frame, call.request, bool(call.branch)):
        run.require_nothing_skipped(frame, slot)
        raise diverged
    run.require_nothing_skipped(frame, slot)
