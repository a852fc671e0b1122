"""Takes a workflow from the end of its run to its decision, or suspends it."""

from __future__ import annotations

from ..._core.effect import steps
from ..._core.errors import Error, Held, Unavailable
from ..._core.records import on_effect, on_workflow
from ..._core.records.identity import shorten
from ..._core.records.types import Fact, Record
from ..._core.workflow.commit import Known, next_move
from ..._core.workflow.failures import pause_in
from ..._core.workflow.held import MishapHold, WorkflowHeld
from ..._core.workflow.mishap import STALE
from ..._core.workflow.moves import Commit
from ..._core.workflow.outcome import Ending, stored_outcome
from ..._core.workflow.view import Snapshot
from ..store import Untrusted
from ..stream import Draft
from ..workspace import hooks
from . import abandoned_work, mishaps, undo
from .commit import commit
from .ending import leave_queues
from .run import Run
from .waiting import Waiting

LONGEST_RETRY = 60.0
FIRST_RETRY = 1.0  # after a mishap


async def finish(run: Run, ending: Ending | None) -> None:
    """Raises what stands in the way, with the claim still held."""
    run.require_claim(run.stream.state)
    if ending and run.stream.state.phase == "open":
        await _decide(run, ending)
    if run.stream.state.phase == "committing":
        await commit(run)
    if run.stream.state.phase == "aborting":
        await undo.undo(run)


async def _decide(run: Run, ending: Ending) -> None:
    if ahead := run.ahead:
        if ending.how == "returned" and _lacks_only_an_outcome(run):
            run.over, run.root.checking = True, False
            return await _ask_to_commit(run, ending)
        await ahead.wait()
    if ending.how == "returned":
        await run.drain(run.root)
    run.over, run.root.checking = True, False
    asks = run.stream.state.asks
    # A function is run again to see what it missed. A block cannot be, so it can commit later
    # on what it asked for, but never without something that it was kept from asking for.
    unmet = [e for slot, e in run.unmet.items() if not (run.is_block and slot in asks)]
    if unmet and not (run.is_block and ending.error):
        raise unmet[0]
    if ending.how == "interrupted":
        cause = run.cause(ending.error or Error())
        raise Unavailable(
            f"This run of {run.id} was cut short ({cause['type']}: {cause['message']}). "
            "A worker will run it again.",
            workflow_id=run.id,
        )
    if pause := pause_in(ending.error):
        raise pause
    if ending.error:
        decided = await mishaps.require_decision(run, run.root, ending.error)
        await undo.abort(run, run.cause(ending.error), undecided=not decided)
    else:
        await _ask_to_commit(run, ending)


def _lacks_only_an_outcome(run: Run) -> bool:
    """Whether asking for the commit is all that is left to do, but for recording that."""
    workflow = run.stream.state
    is_whole = len(run.pending) == 1 and not run.unmet and run.asked >= workflow.asks.keys()
    return is_whole and not (workflow.parts.all or workflow.staged)


async def _ask_to_commit(run: Run, ending: Ending) -> None:
    # Excused are: what a re-run no longer asks for, refusals that its code has caught, and those
    # that a block's earlier turns were given.
    excused = await abandoned_work.settle(run, run.root)
    if run.stream.state.workspaces:
        await hooks.conclude(run)
    excused |= {slot for slot, call in run.caught.items() if not call.overlooked}
    excused |= run.stream.state.seen & run.stream.state.asks.keys()
    result, unstorable, *_ = ending.answer
    body = stored_outcome(result, unstorable)

    def decide(draft: Draft) -> None:
        workflow = run.own(draft)
        for slot, staged in run.staged.items():
            if not draft.state(run.stream).parts.dropped(staged.part):
                draft.add(run.stream, staged.record(slot))
        asked = ((slot, workflow.asks[slot].effect_id) for slot in excused & workflow.asks.keys())
        missing = (s for s, id in asked if draft.state(run.key(id))[id].outcome != "confirmed")
        record = on_workflow.COMMITTING("", {**body, "excused": sorted(missing)})
        at_once = _can_commit_at_once(run, draft, record)
        draft.add(
            run.stream, record._replace(kind=on_workflow.COMMITTED.name) if at_once else record
        )

    await (run.ahead or run.store).change([run.stream], decide)


def _can_commit_at_once(run: Run, draft: Draft, committing: Record) -> bool:
    """Saves a write where the commit would be the first move, and nothing needs reading for it."""
    workflow = draft.state(run.stream).copy()
    if workflow.staged or workflow.resources or workflow.parts.all:
        return False
    workflow.apply(Fact(committing, draft.now.earliest, draft.epoch))
    view = Snapshot(workflow, lambda name: draft.state(run.key(name)))
    if not all(undo.beyond_dispute(run, view.effect(id)) for id in workflow.effect_ids):
        return False
    return next_move(view, Known(draft.now)) == Commit()


async def go_dormant(run: Run, held: BaseException | None) -> None:
    """Gives up the claim until a wait that its code is in can end. Raises any other reason."""
    if why := next(iter(run.unmet.values()), held):
        raise why
    await run.record(None, on_workflow.SUSPENDED("", {"waits": list(run.waiter.slots)}))


async def suspend(run: Run, why: Error | None, turn_over: bool = False) -> bool:
    """Gives up the claim until `why` is over. True if it is over already.

    A block whose turn is not over may be played again from its start, so what it asked for is
    kept for replay. Only the end of a turn makes the same request again a new one.
    """
    run.over = True
    awaited = _awaited(run, why)
    watched = _with_unapproved(run, awaited) if awaited else []
    idle = run.is_block and run.stream.state.phase == "open"  # until somebody enters it again
    behind = why if isinstance(why, Waiting) and not idle else None
    body: on_workflow.Suspended = {}
    given_up: list[Record] = []
    if run.is_block:
        for call in list(run.pending):
            call.leave()
        given_up = abandoned_work.abandoned(run) if turn_over and idle else []
        seen = run.root.slots.used - run.stream.state.seen - _unfinished(run, given_up)
        seen -= {*why.forget} if isinstance(why, MishapHold) else set()
        body = {"seen": sorted(seen), "turn_over": turn_over}
    if idle and not isinstance(why, Untrusted):
        await leave_queues(run)

    def decide(draft: Draft) -> bool:
        workflow, now = run.own(draft), draft.now.earliest
        for record in given_up:
            draft.add(run.stream, record)
        pause = steps.BACKOFF.lasting(now - workflow.begun)
        until: on_workflow.Suspended = {}
        on, over = "", False
        if isinstance(why, Untrusted):
            until = {"fault": why.fault, "resume_at": now + min(pause, LONGEST_RETRY)}
        elif isinstance(why, WorkflowHeld):
            until = {"snag": why.own_hold}
        elif isinstance(why, MishapHold):
            until = {
                "mishap": why.mishap.stored,
                "forget": list(why.forget),
                "let_go": list(why.let_go),
            }
            if not (idle or why.mishap.kind in ("crashed", STALE)):
                since = workflow.mishap.since if workflow.mishap else now
                until["resume_at"] = now + max(steps.BACKOFF.lasting(now - since), FIRST_RETRY)
        elif behind and not behind.over(draft.state(behind.stream)):
            # Recorded in the other stream too, so that the change cannot slip in between.
            until = {"waiting": behind.told}
            draft.add(behind.stream, on_workflow.AWAITED("", {"by": run.full_name}))
        elif awaited and not behind and all(_is_awaited(run, draft, id) for id in watched):
            on = awaited
            if not idle and draft.state(run.key(on))[on].queued:
                until = {"queued": True}
            for id in watched:
                draft.add(run.key(id), on_effect.AWAITED(id, {"by": run.full_name}))
        elif not idle:
            over = awaited is not None or behind is not None
            longest = LONGEST_RETRY if workflow.stall else run.store.lease.seconds
            until = {"resume_at": now if over else now + min(pause, longest)}
            if not over:
                until["cut_short"] = shorten(str(why), 500)
        draft.add(run.stream, on_workflow.SUSPENDED(on, body | until))
        return over

    others = [behind.stream] if behind else [*{run.key(id) for id in watched}]
    return await run.store.change([run.stream, *others], decide)


def _unfinished(run: Run, given_up: list[Record]) -> set[str]:
    """The parts that a later turn goes on with, when it makes the same call."""
    parts, gone = run.workflow.parts, {record.body["part"] for record in given_up}
    unfinished = (part for part, frame in run.frames.items() if not frame.completed)
    return {part for part in unfinished if not parts.dropped(part)} - gone


def _with_unapproved(run: Run, awaited: str) -> list[str]:
    """A denial of any staged effect ends a commit's wait for the approval of another."""
    workflow = run.stream.state
    if workflow.phase != "committing" or run.effect(awaited).state != "parked":
        return [awaited]
    effects = map(run.effect, workflow.effect_ids)
    others = (e.id for e in effects if e.state == "parked" and not e.at_rest)
    return list(dict.fromkeys((awaited, *others)))


def _is_awaited(run: Run, draft: Draft, id: str) -> bool:
    key = draft.state(run.key(id))
    return not key[id].at_rest or steps.next_step(key, key[id], draft.now) is steps.HOLD


def _awaited(run: Run, why: Error | None) -> str | None:
    if isinstance(why, Held) and why._awaited and run.key(why._awaited).state.find(why._awaited):
        return why._awaited
    if not run.is_block:
        return None
    return next((id for id in run.stream.state.effect_ids if not run.effect(id).at_rest), None)
