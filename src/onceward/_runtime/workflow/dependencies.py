"""Notices when a workflow comes to rest on another's uncommitted work, and delays its commit."""

from collections.abc import Collection

from ..._core.errors import Invalid
from ..._core.isolation.dependencies import Fate, has_ended
from ..._core.isolation.read_set import Dependency
from ..._core.isolation.resource import Resource, workflow_of
from ..._core.records import on_workflow
from ..._core.records.identity import shorten
from ..._core.records.types import Record
from ..ports import Call, Caller
from ..stream import Draft
from . import waiting
from .run import Run
from .survey import Survey, survey


def _uncommitted(run: Run, resource: Resource) -> dict[tuple[str, int], tuple[str, ...]]:
    """The other runs that have written to a resource and not yet ended, with their effects."""
    return {
        writer: claim.wrote
        for party, claim in resource.holders.items()
        if claim.wrote and not claim.lingers and (writer := workflow_of(party))
        if writer[0] != run.id
    }


async def undone_in(run: Run, resource: Resource) -> set[str]:
    """The writes of its holders that are already gone, so that no read from now can see them."""
    ids = [id for wrote in _uncommitted(run, resource).values() for id in wrote]
    if ids:
        await run.store.refresh(map(run.key, ids))
    return {id for id in ids if run.effect(id).state in ("undone", "refused", "dropped")}


def of_read(
    run: Run, call: Call, resource: Resource, undone: Collection[str], mark: int
) -> list[Record]:
    name, wait, part = resource.name, call.request.contract.wait, (call.frame or run.root).part
    how = f"it read {shorten(name)!r} after that had written to it"
    found = [
        Dependency(id, number, effects, how, wait, part, name, mark)
        for (id, number), wrote in _uncommitted(run, resource).items()
        if (effects := tuple(effect for effect in wrote if effect not in undone))
    ]
    return run.workflow.depending_on(found)


async def declare(run: Run, caller: Caller, id: str, wait: float) -> None:
    """The first declaration stands, so that a re-run does not take a retry for the same run."""
    frame, stream = run.receive(caller), run.other(id)
    declared = [(d.on, d.part) for d in run.workflow.depends if not d.effects]
    if run.token is None or (id, frame.part) in declared:
        return
    with run.needing(frame, f"depends:{id}"):
        await run.store.refresh([stream])
        if stream.state.phase == "new":
            raise Invalid(f"There is no workflow with the id {shorten(id)!r} to depend on.")
        if run.id in (id, stream.state.parent):
            raise Invalid(f"The workflow {run.id} cannot depend on itself, or on one of its parts.")
        found = Dependency(id, stream.state.number, (), "it depends on that", wait, frame.part)
        await run.record(caller, *run.workflow.depending_on([found]))


def upheld(fate: Fate) -> Record:
    return on_workflow.UPHELD("", {"on": list(fate.basis)})


def awaited_by(run: Run) -> Record:
    """Has the other's end wake this run. If the other is asleep, it wakes that one now."""
    return on_workflow.AWAITED("", {"by": run.full_name})


async def wait(run: Run, seen: Survey, awaited: Dependency) -> None:
    """Waits until the awaited run has ended, or the commit has something else to do."""
    stream, is_current = run.other(awaited.on), True

    def record(draft: Draft) -> None:
        """All its waits are put on record at once, since any of them can close a deadlock."""
        behind = run.own(draft).behind
        outer = [] if stream in partners else [awaited]
        for on, number in dict.fromkeys((d.on, d.number) for d in (*pending, *outer)):
            if (on, number) not in behind:
                draft.add(run.stream, on_workflow.BEHIND("", {"on": on, "number": number}))
        for partner in partners:
            if not partner.state.finished and run.full_name not in partner.state.waiters:
                draft.add(partner, awaited_by(run))

    def rouse(draft: Draft) -> None:
        if stream.state.waiting and stream.state.phase == "committing":
            draft.add(stream, awaited_by(run))

    async def look_again() -> None:
        """A circle can close, or pass the turn on, with no member coming to its end."""
        nonlocal is_current
        now = (await survey(run)).outlook
        is_current = now.awaited == awaited
        if is_current and now.rouse:
            await run.store.change([stream], rouse)

    pending, partners = seen.outlook.fate.pending, [partner.stream for partner in seen.partners]
    await run.store.change([run.stream, *partners], record)
    if seen.outlook.rouse and stream.state.waiting:
        await run.store.change([stream], rouse)
    await waiting.until(
        run,
        None,
        stream,
        lambda other: has_ended(awaited, other) or not is_current,
        awaited.wait,
        lambda: waiting.told_of(run, stream.state, awaited.how),
        look_again,
    )
