"""Notices when a workflow comes to rest on another's uncommitted work, and delays its commit."""

from collections.abc import Collection

from .._core.errors import Invalid
from .._core.identity import shorten
from .._core.premises import Dependency
from .._core.records import Json, Record
from .._core.resource import Resource, workflow_of
from . import waiting
from .ports import Call, Caller
from .run import Run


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


async def await_all(run: Run) -> Json:
    """Waits for all that the workflow depends on. Returns the cause if some did not survive."""
    workflow = run.workflow
    kept = {ask.effect_id for ask in workflow.kept().values()}
    basis: list[str] = []
    for dependency in workflow.depends:
        if dependency.via and not _matter(run, [dependency.via]):
            continue
        stream = run.other(dependency.on)
        ids = [id for id in dependency.effects if id not in kept]
        await run.store.refresh([stream, *map(run.key, ids)])
        if not dependency.effects or _matter(run, ids):
            number, wait, how = dependency.number, dependency.wait, dependency.how
            await waiting.for_end(run, None, stream, number, wait, how)
            await run.store.refresh(map(run.key, ids))
        other = stream.state
        committed = (other.number, other.phase) == (dependency.number, "committed")
        theirs = {ask.effect_id for ask in other.kept().values()} if committed else set()
        lost = [id for id in _matter(run, ids) if id not in theirs]
        if lost or not (committed or dependency.effects):
            fate = "discarded that work" if committed else "aborted"
            message = f"it rests on {dependency.on}, which {fate}: {dependency.how}"
            cause = {"type": "Conflict", "message": message, "effect_id": next(iter(lost), None)}
            return cause | {"kind": "dependency"}
        required = [ask.effect_id for s, ask in other.asks.items() if s not in other.excused]
        basis += _matter(run, dependency.effects) if dependency.effects else required
    await run.record(None, Record("upheld", "", {"on": list(dict.fromkeys(basis))}))
    return None


def _matter(run: Run, ids: Collection[str]) -> list[str]:
    """All but those that never happened, which nobody can have seen."""
    return [id for id in ids if run.effect(id).state not in ("refused", "dropped")]
