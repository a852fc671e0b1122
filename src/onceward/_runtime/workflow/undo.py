"""Takes a workflow's work back: all of it in an abort, or that of a part that is discarded."""

from collections.abc import Callable, Iterable
from typing import Any

from ..._core.effect import sharing
from ..._core.effect.key import Key
from ..._core.effect.state import Effect
from ..._core.records import on_effect, on_workflow
from ..._core.records.types import Json
from ..._core.workflow.abort import aborting, asked_in, have_ended, is_kept, last_record
from ..._core.workflow.outstanding import final_confirm
from ..._core.workflow.release import confirm_name
from ..._core.workflow.state import Workflow
from ..admin.seen import Seen, decide_on
from ..store import Store
from ..stream import Draft, Stream
from ..workspace import hooks
from . import ending
from .run import Run


def beyond_dispute(run: Run, effect: Effect) -> bool:
    """Its only attempt was answered, so no reply or lookup is left to contradict that."""
    answered = len(effect.attempts) == 1 and effect.attempts[0].seen == effect.outcome
    reopened = effect.dispute or effect.suspicion or run.key(effect.id).fault
    return answered and effect.outcome in ("confirmed", "refused") and not reopened


async def resolved(run: Run, ids: list[str], or_parked: bool = False) -> list[Effect]:
    """These effects, as just read and all at rest."""
    while True:
        await run.store.refresh(
            run.key(id) for id in ids if not beyond_dispute(run, run.effect(id))
        )
        unresolved = [id for id in ids if not run.effect(id).at_rest]
        if or_parked:
            unresolved = [id for id in unresolved if run.effect(id).state != "parked"]
        if not unresolved:
            return [run.effect(id) for id in ids]
        for id in unresolved:
            await run.effects.outcome(run.key(id), id, run.id)


async def abort(run: Run, cause: Json | None, undecided: bool = False) -> None:
    """Decides to abort, unless that is decided, and in the same write stops all sending."""
    doubtful = await _doubtful(run, run.workflow.effect_ids)

    def decide(draft: Draft) -> None:
        if run.own(draft).phase != "aborting":
            draft.add(run.stream, aborting(cause, undecided))
        _withdraw(draft, run.stream, doubtful)

    if cause or doubtful:
        await run.store.change([run.stream, *set(doubtful.values())], decide)


async def abort_from_outside(
    store: Store,
    stream: Stream[Workflow],
    by: str,
    cause: Callable[[Workflow], Json],
    seen: Seen | None = None,
) -> None:
    """Takes the claim from whoever has it. `cause` can raise or return None to leave it be."""
    keys = {effect_id: store.key(effect_id) for effect_id in stream.state.effect_ids}
    await store.refresh(keys.values())

    def decide(draft: Draft) -> None:
        if why := cause(draft.state(stream)):
            draft.add(stream, on_workflow.ABORTING("", {"cause": why, "by": by}))
            _withdraw(draft, stream, keys)

    await decide_on(seen, store, [stream, *set(keys.values())], decide)


async def _doubtful(run: Run, ids: Iterable[str]) -> dict[str, Stream[Key]]:
    keys = {id: run.key(id) for id in ids if not beyond_dispute(run, run.effect(id))}
    if keys:
        await run.store.refresh(keys.values())
    return keys


def _withdraw(draft: Draft, stream: Stream[Workflow], keys: dict[str, Stream[Key]]) -> None:
    """Stops unresolved effects from being sent on behalf of work that is given up."""
    for id, key in keys.items():
        workflow, effect = draft.state(stream), draft.state(key)[id]
        wanted = effect.members.get(workflow.id, False) is not False
        if wanted and not effect.resolved and not is_kept(workflow, id):
            draft.add(key, on_effect.WITHDRAWN(id, {"by": workflow.id}))
            draft.add(stream, on_workflow.WITHDREW(id, {}))


async def undo(run: Run) -> None:
    run.over = True
    await abort(run, None)  # for requests that were recorded while the abort was being written
    await ending.leave_queues(run)
    ids = run.workflow.effect_ids

    def conclude(draft: Draft) -> bool:
        run.own(draft)
        if not have_ended(run.id, map(run.effect, ids)):
            return False
        ending.end(run, draft, last_record(run, ids))
        return True

    while True:
        await _take_back(run, ids)
        if await run.store.change(await ending.streams(run), conclude):
            return


async def discard(run: Run, part: str) -> list[Effect]:
    """Undoes a part that is to be discarded, and returns the effects that were its alone."""
    workflow = run.workflow
    inner = workflow.parts.within(part)
    ids = [id for id in asked_in(workflow, part) if not is_kept(workflow, id)]
    nested: list[Stream[Any]] = await ending.nested(run, inner)

    def withdraw(draft: Draft) -> None:
        run.own(draft)
        _withdraw(draft, run.stream, doubtful)

    def conclude(draft: Draft) -> bool:
        if run.own(draft).parts.all[part].state == "discarded":
            return True
        alone = [id for id in ids if not is_kept(draft.state(run.stream), id)]
        if not have_ended(run.id, map(run.effect, alone)):
            return False
        ending.end_nested(run, draft, inner, committed=False)
        draft.add(run.stream, on_workflow.DISCARDED("", {"part": part}))
        return True

    while run.workflow.parts.all[part].state != "discarded":
        if doubtful := await _doubtful(run, ids):
            await run.store.change([run.stream, *set(doubtful.values())], withdraw)
        await _take_back(run, ids)
        await run.store.change([run.stream, *nested], conclude)
    await hooks.discard(run, part)
    return [run.effect(id) for id in reversed(ids)]


async def _take_back(run: Run, ids: list[str]) -> None:
    for id in [id for id in ids if sharing.is_others(run.id, run.effect(id))]:
        await _leave(run, id)
    ids = [id for id in ids if not sharing.is_others(run.id, run.effect(id))]
    await resolved(run, ids)
    reservations = (effect for effect in map(run.effect, ids) if effect.contract.confirm)
    await run.store.refresh(run.key(confirm_name(effect)) for effect in reservations)
    for id in reversed(ids):
        while awaited := await _leave(run, id):
            await run.effects.outcome(run.key(id), awaited, run.id)


async def _leave(run: Run, id: str) -> str | None:
    """Gives up the workflow's share in an effect. Returns what must be resolved before it ends."""
    stream = run.key(id)

    def decide(draft: Draft) -> str | None:
        if is_kept(run.own(draft), id):
            return None
        effect = draft.state(stream)[id]
        if sharing.is_others(run.id, effect):
            _give_up(run, draft, id)
            return None
        if not effect.at_rest:
            return id
        if not final_confirm(run, effect):
            _give_up(run, draft, id)
        draft.add(stream, sharing.lapse(draft.state(stream)[id], draft.now))
        undo = draft.state(stream)[id].undo
        return undo.id if undo and not undo.resolved else None

    return await run.store.change([run.stream, stream], decide)


def _give_up(run: Run, draft: Draft, id: str) -> None:
    stream = run.key(id)
    if run.id in draft.state(stream)[id].members:
        # The workflow's own record ties this to the claim: a run that was superseded must not
        # give up an effect that a retry of the workflow has joined since.
        draft.add(run.stream, on_workflow.LEFT(id, {}))
        draft.add(stream, on_effect.LEFT(id, {"by": run.id}))
        draft.add(stream, sharing.undo_if_abandoned(draft.state(stream)[id]))
