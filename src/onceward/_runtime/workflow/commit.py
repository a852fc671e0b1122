"""Carries a decision to commit out. Nothing is released until all that could stop it is past."""

from functools import partial
from typing import NoReturn

from ..._core.effect import sharing
from ..._core.effect.state import Effect
from ..._core.errors import Conflict
from ..._core.records.types import Json, Record
from ..._core.workflow import release
from ..._core.workflow.state import Staged, WorkflowHold
from ..store import Draft
from . import circle, dependencies, ending, outlook, outstanding, undo
from .opening import cause_of
from .outlook import Outlook
from .run import Run, Superseded
from .workflow_holds import WorkflowHeld


async def commit(run: Run) -> None:
    """Releases one effect at a time, each only while all before it still stands."""
    number = run.workflow.number
    try:
        for part in run.workflow.parts.in_state("discarding"):
            await undo.discard(run, part)
        await _carry_out(run)
    except Superseded:
        # Where a partner has committed it, its caller still gets the function's own result.
        if (run.stream.state.number, run.stream.state.phase) != (number, "committed"):
            raise


async def _carry_out(run: Run) -> None:
    first = True
    while True:
        quarantine = run.store.quarantine_seen
        await undo.resolved(run, run.workflow.effect_ids, or_parked=True)
        depends = bool(run.workflow.depends) and not run.workflow.upheld
        seen = await outlook.of(run) if depends else Outlook()
        if depends:
            run.require_claim(run.workflow)
            if outstanding.in_flight(run):
                continue
        fate, due = seen.fate(run), outstanding.unreleased(run)
        past_return = seen.past_return or _past_return(run)
        _require_no(run, outstanding.uncertainty(run))
        slot, cause = outstanding.failed(run)
        if not cause:
            _require_no(run, outstanding.residue(run))
            if fate.cause:
                return await undo.abort(run, fate.cause)
            if seen.awaited:
                await dependencies.wait(run, seen, seen.awaited)
                continue
            if depends and not seen.partners:
                await run.record(None, dependencies.upheld(fate))
                continue
            if not due:
                if await _conclude(run, seen, quarantine):
                    return
                continue
            if seen.partners:
                slot, cause = outstanding.conflict(run, due)
            elif first and len(due) > 1:
                await run.store.refresh(run.key(item.name) for item in due.values())
                slot, cause = outstanding.conflict(run, due)
            first = False
            if not cause:
                slot, cause = await _advance(run, due, past_return, seen)
        if cause:
            staged = slot in run.workflow.staged or slot in outstanding.reservations(run)
            if staged and past_return and not fate.cause:
                await _hold(run, slot, cause)
            if not seen.partners:
                return await undo.abort(run, cause)
            if await circle.back_out(run, seen, cause):
                return


async def _hold(run: Run, slot: str, cause: Json) -> NoReturn:
    snag = WorkflowHold("refused", cause["effect_id"], slot, cause["message"].removesuffix("."))
    if snag.effect_id not in run.workflow.effect_ids:
        await _leave_trace(run, snag.effect_id)
    raise WorkflowHeld(run.workflow, snag, run.effect(snag.effect_id))


async def _conclude(run: Run, seen: Outlook, quarantine: float) -> bool:
    """False if a later quarantine than this has put in doubt what the effects were seen to be."""
    if seen.partners:
        return seen.done and await circle.conclude(run, seen, quarantine)

    def decide(draft: Draft) -> bool:
        run.own(draft)
        if run.store.quarantine_seen != quarantine:
            return False
        ending.end(run, draft, Record("committed", "", {}))
        return True

    return await run.store.change(await ending.streams(run), decide)


async def _leave_trace(run: Run, effect_id: str) -> None:
    """A decision on somebody else's effect finds the workflow that is held on it by this."""
    key, record = run.key(effect_id), Record("noted", effect_id, {"by": run.id})
    await run.store.change([key], lambda draft: draft.add(key, record))


def _past_return(run: Run) -> bool:
    effects = map(run.effect, run.workflow.effect_ids)
    return any(effect.state == "confirmed" and not effect.contract.undo for effect in effects)


def _require_no(run: Run, snag: WorkflowHold | None) -> None:
    if snag:
        raise WorkflowHeld(run.workflow, snag, run.effect(snag.effect_id))


async def _advance(
    run: Run, due: dict[str, Staged], past_return: bool, seen: Outlook
) -> tuple[str, Json]:
    """Takes the next step. Returns a slot that cannot go out, with the cause."""
    asks = run.workflow.asks
    unapproved = [slot for slot, item in due.items() if item.request.approval]
    slot = next(iter(due))
    theirs = [effect for partner in seen.partners for effect in outstanding.unconfirmed(partner)]
    try:
        # All approvals are asked for together, and given before anything goes out.
        if unasked := [slot for slot in unapproved if slot not in asks]:
            for slot in unasked:
                await run.join(slot, due[slot], run.own, park=True)
            return "", None
        for id in (asks[other].effect_id for other in unapproved):
            if (await run.effects.outcome(run.key(id), id, run.id)).resolved:
                return "", None
        if not seen.ready:
            return "", None
        if cause := await _check_reservations(run, due, past_return):
            return slot, cause
        live, item = run.staged_live.get(slot), due[slot]
        send_by, for_good = None, not item.request.contract.undo
        if for_good and not past_return:
            for reservation in theirs:
                if release.expires(reservation, release.LAST_PART) <= run.store.lease.now().latest:
                    return slot, _expiry(reservation)
            at_stake = (*outstanding.unconfirmed(run), *theirs)
            send_by = min((release.expires(e, release.LAST_PART) for e in at_stake), default=None)
        admit = partial(circle.go_ahead, run, seen) if for_good else run.own
        effect, mine = await run.join(slot, item, admit, live is not None, send_by=send_by)
    except circle.Broken:
        return "", None
    except Conflict as conflict:
        return slot, cause_of(conflict)
    if effect.contract.confirm:
        run.staged_live[release.confirm_slot(effect)] = live
    await run.effects.attend(run.key(effect.id), effect, live, mine, run.id)
    return "", None


async def _check_reservations(run: Run, due: dict[str, Staged], past_return: bool) -> Json:
    """An expiry aborts while it still can. Afterwards it holds all that is left."""
    workflow = run.workflow
    for slot, reservation in outstanding.reservations(run).items():
        if slot not in due or slot in workflow.waived:
            continue
        if reservation.unstorable:
            snag = WorkflowHold("result_lost", reservation.id, slot, reservation.unstorable)
            raise WorkflowHeld(workflow, snag, reservation)
        spare = 0.0 if past_return else release.LAST_PART
        if run.store.lease.now().latest < release.expires(reservation, spare):
            continue
        key = run.key(due[slot].name)
        await run.store.refresh([key])
        if key.state.latest and key.state.latest.state == "confirmed":
            continue  # a workflow that shares it has confirmed it in time
        if past_return:
            raise WorkflowHeld(
                workflow, WorkflowHold("expired", reservation.id, slot, ""), reservation
            )
        return _expiry(reservation)
    return None


def _expiry(reservation: Effect) -> Json:
    message = f"the reservation {sharing.describe(reservation)} has expired, or is about to"
    return {"type": "Refused", "message": message, "effect_id": reservation.id}
