"""What ends with a workflow, in the same write: its claims on resources, and its nested runs."""

from collections.abc import Iterable
from typing import Any

from ..._core.effect import steps
from ..._core.isolation.resource import Resource
from ..._core.records import on_workflow
from ..._core.records.types import Record
from ..._core.workflow import abort, signals
from ..._core.workflow.outcome import stored_outcome
from ..._core.workflow.state import Workflow
from ..stream import Draft, Stream
from .run import Run


def _resources(run: Run) -> list[Stream[Resource]]:
    return [run.effects.resources.stream(name) for name in run.workflow.resources]


async def nested(run: Run, parts: Iterable[str]) -> list[Stream[Workflow]]:
    """The streams of those parts that have an id, as just read."""
    ids = dict.fromkeys(run.workflow.parts.all[part].id for part in parts)
    found = [run.other(id) for id in ids if id]
    if found:
        await run.store.refresh(found)
    return found


async def streams(run: Run) -> list[Stream[Any]]:
    """Those that `end` adds to."""
    party, resources = run.workflow.party, _resources(run)
    if behind := [s for s in resources if party not in s.state.holders]:
        await run.store.refresh(behind)
    return [run.stream, *resources, *await nested(run, run.workflow.parts.all)]


def end(run: Run, draft: Draft, last: Record) -> None:
    workflow, committed = draft.state(run.stream), last.kind == "committed"
    kept = {ask.effect_id for ask in workflow.kept().values() if committed}
    for stream in _resources(run):
        _leave_queue(draft, stream, workflow.party)
        if claim := draft.state(stream).holders.get(workflow.party):
            clear = {id: steps.frees_resource_at(run.effect(id)) for id in claim.wrote}
            strays = [id for id, at in clear.items() if at is None or at > draft.now.earliest]
            body = {"by": workflow.party, "lingers": strays, "setback": not kept >= {*claim.wrote}}
            run.effects.resources.add(draft, stream, Record("ended", "", body))
    end_nested(run, draft, workflow.parts.all, committed)
    draft.add(run.stream, last)


def end_nested(run: Run, draft: Draft, parts: Iterable[str], committed: bool) -> None:
    workflow = draft.state(run.stream)
    for name in parts:
        part = workflow.parts.all[name]
        if part.id is None or part.state == "discarded":
            continue
        stream = run.other(part.id)
        if draft.state(stream).finished or draft.state(stream).parent != run.id:
            continue
        if committed:
            body = stored_outcome(part.result, part.unstorable)
            draft.add(stream, on_workflow.COMMITTED("", body))
        else:
            undecided = workflow.undecided and not part.cause
            aborting = abort.aborting(part.cause or workflow.cause, undecided)
            draft.add(stream, signals.handed_back(aborting, workflow, part.id))
            draft.add(stream, abort.last_record(run, abort.asked_in(workflow, name)))


def _leave_queue(draft: Draft, stream: Stream[Resource], party: str) -> bool:
    if queued := party in draft.state(stream).queue:
        draft.add(stream, Record("withdrew", "", {"by": party}))
    return queued


async def leave_queues(run: Run, all_of_them: bool = True) -> None:
    """Gives up its place where it waits, so that it is not granted what it will not use."""

    def decide(draft: Draft) -> None:
        workflow = run.own(draft)
        live = (name for name, part in run.waiting.values() if not workflow.parts.dropped(part))
        needed = set() if all_of_them else {*live}
        unwanted = (stream for stream in resources if stream.state.name not in needed)
        if [stream for stream in unwanted if _leave_queue(draft, stream, workflow.party)]:
            draft.add(run.stream, on_workflow.WITHDREW("", {}))

    if resources := _resources(run):
        await run.store.change([run.stream, *resources], decide)
