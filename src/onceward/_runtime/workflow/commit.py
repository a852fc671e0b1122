"""Drives a commit: it carries out the moves that `_core/workflow/commit.py` decides on."""

import contextlib
from functools import partial
from typing import NoReturn, assert_never

from ..._core.errors import Conflict
from ..._core.records import on_effect, on_workflow
from ..._core.records.types import Head
from ..._core.workflow import moves, release
from ..._core.workflow.commit import Known, after_failure, next_move
from ..._core.workflow.held import WorkflowHeld
from ..._core.workflow.moves import Move
from ..._core.workflow.outcome import cause_of
from ..._core.workflow.outstanding import Failure
from ..._core.workflow.state import WorkflowHold
from ..._core.workflow.streak import Streak
from ..ports import Superseded
from ..stream import Draft
from . import circle, dependencies, ending, undo
from .joining import join
from .run import Run
from .survey import Survey, survey


async def commit(run: Run) -> None:
    """Returns once the workflow has committed or is aborting. Raises what holds it."""
    number = run.workflow.number
    try:
        for part in run.workflow.parts.in_state("discarding"):
            await undo.discard(run, part)
        await _Driver(run).drive()
    except Superseded:
        # Where a partner has committed it, its caller still gets the function's own result.
        if (run.stream.state.number, run.stream.state.phase) != (number, "committed"):
            raise


class _Driver:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._known = Known(run.store.lease.now())
        self._survey = Survey()
        self._quarantine = 0.0  # the latest that was known of when its effects were read
        self._ended = False

    async def drive(self) -> None:
        run = self._run
        move: Move | None = None
        while not self._ended:
            if move is None:
                self._quarantine = run.store.quarantine_seen
                self._survey = Survey(streams=self._survey.streams)
                self._known = self._known._replace(outlook=None, keys_read=())
                await undo.resolved(run, run.workflow.effect_ids, or_parked=True)
            move = await self._make(move or self._decide())

    def _decide(self) -> Move:
        return next_move(self._run, self._known._replace(now=self._run.store.lease.now()))

    async def _make(self, move: Move) -> Move | None:
        """Gives the move that follows at once, or None if everything is to be read anew."""
        run, seen = self._run, self._survey
        if isinstance(move, moves.AskApproval | moves.AwaitApproval | moves.Release):
            self._known = self._known._replace(release_started=True, keys_read=())
        match move:
            case moves.AwaitOutcomes() | moves.ReadAnew():
                pass
            case moves.ReadOthers():
                self._survey = await survey(run)
                run.require_claim(run.workflow)
                self._known = self._known._replace(outlook=self._survey.outlook)
                return self._decide()
            case moves.ReadKeys(names):
                await run.store.refresh(map(run.key, names))
                self._known = self._known._replace(keys_read={*self._known.keys_read, *names})
                return self._decide()
            case moves.AwaitOther(dependency):
                await dependencies.wait(run, seen, dependency)
            case moves.Uphold():
                await run.record(None, dependencies.upheld(seen.outlook.fate))
            case moves.AskApproval(items):
                for slot, item in items.items():
                    try:
                        await join(run, slot, item, run.own, park=True)
                    except Conflict as conflict:
                        return self._after(slot, conflict)
            case moves.AwaitApproval(effect_id):
                effect = await run.effects.outcome(run.key(effect_id), effect_id, run.id)
                return None if effect.resolved else self._decide()
            case moves.Release():
                with contextlib.suppress(circle.Broken):
                    return await self._release(move)
            case moves.Hold(hold):
                await self._hold(hold)
            case moves.Abort(cause):
                await undo.abort(run, cause)
                self._ended = True
            case moves.BackOut(cause):
                self._ended = await circle.back_out(run, seen, cause)
            case moves.Commit() if seen.partners:
                self._ended = await circle.conclude(run, seen, self._quarantine)
            case moves.Commit():
                self._ended = await run.store.change(await ending.streams(run), self._conclude)
            case _:
                assert_never(move)
        return None

    def _after(self, slot: str, conflict: Conflict) -> Move:
        return after_failure(self._run, self._survey.outlook, Failure(slot, cause_of(conflict)))

    async def _release(self, first: moves.Release) -> Move | None:
        """Makes this release, and then those of its streak."""
        run, store = self._run, self._run.store
        streak, footing = Streak(run, self._survey.outlook), store.footing
        watched = self._liable_to_change(run.workflow.effect_ids)
        move: moves.Release | None = first
        while move:
            slot, item = move.slot, move.item
            live, for_good = run.staged_live.get(slot), not item.request.contract.undo
            admit = partial(circle.go_ahead, run, self._survey) if for_good else run.own
            try:
                effect, mine = await join(
                    run, slot, item, admit, live is not None, send_by=move.send_by
                )
            except Conflict as conflict:
                return self._after(slot, conflict)
            if effect.contract.confirm:
                run.staged_live[release.confirm_slot(effect)] = live
            await run.effects.attend(run.key(effect.id), effect, live, mine, run.id)
            if not streak.has_more:
                break
            watched.pop(effect.id, None)
            watched |= self._liable_to_change([effect.id])
            await store.refresh(map(run.key, watched))
            if any(run.key(id).head != head for id, head in watched.items()):
                break
            if (store.footing, store.quarantine_seen) != (footing, self._quarantine):
                break
            move = streak.after(run.effect(effect.id), store.lease.now())
        return None

    def _liable_to_change(self, ids: list[str]) -> dict[str, Head]:
        """Of any other effect, only a dispute can change the outcome, and that takes the claim."""
        run = self._run
        return {id: run.key(id).head for id in ids if not undo.beyond_dispute(run, run.effect(id))}

    async def _hold(self, hold: WorkflowHold) -> NoReturn:
        run, id = self._run, hold.effect_id
        if id not in run.workflow.effect_ids:
            # A decision on somebody else's effect finds the workflow that is held on it by this.
            key, record = run.key(id), on_effect.NOTED(id, {"by": run.id})
            await run.store.change([key], lambda draft: draft.add(key, record))
        raise WorkflowHeld(run.workflow, hold, run.effect(id))

    def _conclude(self, draft: Draft) -> bool:
        """False if a quarantine has put in doubt what the effects were seen to be."""
        self._run.own(draft)
        if self._run.store.quarantine_seen != self._quarantine:
            return False
        ending.end(self._run, draft, on_workflow.COMMITTED("", {}))
        return True
