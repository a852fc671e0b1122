"""Carries a decision to commit out. Nothing is released until all that could stop it is past."""

from .._core import release, sharing
from .._core.effect import Effect
from .._core.errors import Conflict
from .._core.records import Json, Record
from .._core.workflow import Snag, Staged, Workflow
from . import dependencies, ending, undo
from .opening import cause_of
from .run import Run, Snagged
from .store import Draft


async def commit(run: Run) -> None:
    """Releases one effect at a time, each only while all before it still stands."""
    for part in run.workflow.parts.in_state("discarding"):
        await undo.discard(run, part)
    first = True
    while True:
        quarantine = run.store.quarantine_seen
        effects = await undo.resolved(run, run.workflow.effect_ids, or_parked=True)
        workflow = run.workflow
        due = _unreleased(run, workflow)
        _require_certainty(run, workflow)
        slot, cause = _failed(run, workflow)
        if not cause:
            _require_no_residue(run, workflow)
            if workflow.depends and not workflow.upheld:
                if cause := await dependencies.await_all(run):
                    return await undo.abort(run, cause)
                continue
            if not due:
                if await _conclude(run, quarantine):
                    return
                continue
            if first and len(due) > 1:
                slot, cause = await _foreseen_conflict(run, due)
            first = False
            if not cause:
                slot, cause = await _advance(run, due, _past_return(effects))
        if cause:
            staged = slot in workflow.staged or slot in _reservations(run)
            if not (staged and _past_return(effects)):
                return await undo.abort(run, cause)
            snag = Snag("refused", cause["effect_id"], slot, cause["message"].removesuffix("."))
            if snag.effect_id not in workflow.effect_ids:
                await _leave_trace(run, snag.effect_id)
            raise Snagged(workflow, snag, run.effect(snag.effect_id))


async def _conclude(run: Run, quarantine: float) -> bool:
    """False if a later quarantine than this has put in doubt what the effects were seen to be."""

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


def _past_return(effects: list[Effect]) -> bool:
    return any(effect.state == "confirmed" and not effect.contract.undo for effect in effects)


def _failed(run: Run, workflow: Workflow) -> tuple[str, Json]:
    """A required slot that has failed, with the cause."""
    for slot, ask in workflow.asks.items():
        effect = run.effect(ask.effect_id)
        if slot not in workflow.excused and effect.state not in ("confirmed", "parked"):
            late = "a reservation has expired, or is about to" if effect.send_by else "given up"
            why = effect.refusal or late
            message = f"{sharing.describe(effect)} was {effect.state}: {why}"
            return slot, {"type": "Refused", "message": message, "effect_id": effect.id}
    return "", None


def _require_certainty(run: Run, workflow: Workflow) -> None:
    for slot, ask in workflow.asks.items():
        if (effect := run.effect(ask.effect_id)).state == "uncertain":
            snag = Snag("uncertain", effect.id, slot, effect.refusal.removesuffix("."))
            raise Snagged(workflow, snag, effect)


def _require_no_residue(run: Run, workflow: Workflow) -> None:
    for slot, ask in workflow.asks.items() if workflow.parts.all else ():
        if workflow.parts.dropped(ask.part) and slot not in workflow.waived:
            effect = run.effect(ask.effect_id)
            if residue := sharing.residue(effect):
                raise Snagged(workflow, Snag("residue", effect.id, slot, residue.reason), effect)


def _reservations(run: Run) -> dict[str, Effect]:
    """By the slot of their confirm."""
    effects = (run.effect(ask.effect_id) for ask in run.workflow.kept().values())
    standing = (e for e in effects if e.contract.confirm and e.state == "confirmed")
    return {release.confirm_slot(effect): effect for effect in standing}


def _unreleased(run: Run, workflow: Workflow) -> dict[str, Staged]:
    """In the order in which they are to go out."""
    confirms = {
        slot: release.confirm_of(effect, effect.contract.confirm)
        for slot, effect in _reservations(run).items()
        if effect.contract.confirm
    }
    items = workflow.staged | confirms

    def is_due(slot: str) -> bool:
        ask = workflow.asks.get(slot)
        waits = ask is None or run.effect(ask.effect_id).state == "parked"
        return waits and slot not in workflow.excused

    return {s: items[s] for s in release.in_order(workflow.staged, confirms) if is_due(s)}


async def _foreseen_conflict(run: Run, due: dict[str, Staged]) -> tuple[str, Json]:
    """A key that is taken with other arguments should stop the release before it has begun."""
    await run.store.refresh(run.key(item.name) for item in due.values())
    for slot, item in due.items():
        key = run.key(item.name).state
        if key.latest and not (sharing.is_free(key) or sharing.obstacle(key)):
            try:
                sharing.require_same(key.latest, item.request)
            except Conflict as conflict:
                return slot, cause_of(conflict)
    return "", None


async def _advance(run: Run, due: dict[str, Staged], past_return: bool) -> tuple[str, Json]:
    """Takes the next step. Returns a slot that cannot go out, with the cause."""
    asks = run.workflow.asks
    unapproved = [slot for slot, item in due.items() if item.request.approval]
    slot = next(iter(due))
    try:
        # All approvals are asked for together, and given before anything goes out.
        if unasked := [slot for slot in unapproved if slot not in asks]:
            for slot in unasked:
                await run.join(slot, due[slot], run.own, park=True)
            return "", None
        for id in (asks[other].effect_id for other in unapproved):
            if (await run.effects.outcome(run.key(id), id, run.id)).resolved:
                return "", None
        if cause := await _check_reservations(run, due, past_return):
            return slot, cause
        live, item = run.staged_live.get(slot), due[slot]
        open_ones = (e for s, e in _reservations(run).items() if s in due)
        ends = [
            release.expires(e, release.LAST_PART)
            for e in open_ones
            if not ending.confirm_of(run, e)
        ]
        send_by = None if past_return or item.request.contract.undo else min(ends, default=None)
        effect, mine = await run.join(slot, item, run.own, live is not None, send_by=send_by)
    except Conflict as conflict:
        return slot, cause_of(conflict)
    if effect.contract.confirm:
        run.staged_live[release.confirm_slot(effect)] = live
    await run.effects.attend(run.key(effect.id), effect, live, mine, run.id)
    return "", None


async def _check_reservations(run: Run, due: dict[str, Staged], past_return: bool) -> Json:
    """An expiry aborts while it still can. Afterwards it holds all that is left."""
    workflow = run.workflow
    for slot, reservation in _reservations(run).items():
        if slot not in due or slot in workflow.waived:
            continue
        if reservation.unstorable:
            snag = Snag("result_lost", reservation.id, slot, reservation.unstorable)
            raise Snagged(workflow, snag, reservation)
        spare = 0.0 if past_return else release.LAST_PART
        if run.store.lease.now().latest < release.expires(reservation, spare):
            continue
        key = run.key(due[slot].name)
        await run.store.refresh([key])
        if key.state.latest and key.state.latest.state == "confirmed":
            continue  # a workflow that shares it has confirmed it in time
        if past_return:
            raise Snagged(workflow, Snag("expired", reservation.id, slot, ""), reservation)
        message = f"the reservation {sharing.describe(reservation)} has expired, or is about to"
        return {"type": "Refused", "message": message, "effect_id": reservation.id}
    return None
