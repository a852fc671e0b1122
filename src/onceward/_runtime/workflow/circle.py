"""The writes that keep a circle together: workflows that rest on each other, and commit as one.

No member commits before the others do, so whatever makes one abort, none is left committed on work
that is undone. Pledges see to it that none aborts by itself after another's point of no return.
"""

from ..._core.errors import Error
from ..._core.records import on_workflow
from ..._core.records.types import Json
from ..._core.workflow.state import Workflow
from ..ports import Superseded
from ..stream import Draft
from . import dependencies, ending
from .run import Run
from .survey import Survey


class Broken(Error):
    """A partner has stopped committing since it was read."""


def go_ahead(run: Run, seen: Survey, draft: Draft) -> Workflow:
    """Pledges the partners to this run, in the write that releases something irreversible."""
    workflow = run.own(draft)
    for partner in seen.partners:
        if not _is_committing(partner):
            raise Broken(f"{partner.id} is no longer committing.")
        draft.add(partner.stream, dependencies.awaited_by(run))
        draft.add(partner.stream, on_workflow.PLEDGED("", {"to": run.id}))
    return workflow


async def back_out(run: Run, seen: Survey, cause: Json) -> bool:
    """Decides to abort. False if a partner has gone ahead since the survey."""

    def decide(draft: Draft) -> bool:
        if is_free := run.own(draft).pledged == seen.pledged:
            draft.add(run.stream, on_workflow.ABORTING("", {"cause": cause}))
        return is_free

    return await run.store.change([run.stream], decide)


async def conclude(run: Run, seen: Survey, quarantine: float) -> bool:
    """Commits all the members. False if what they were seen to be no longer holds."""
    members = (run, *seen.partners)
    asks = [member.workflow.asks for member in members]

    def decide(draft: Draft) -> bool:
        run.own(draft)
        if run.store.quarantine_seen != quarantine or not all(map(_is_committing, members)):
            return False
        if asks != [member.workflow.asks for member in members]:
            return False
        for partner in seen.partners:  # ends its claim, or the hold that it is suspended on
            draft.add(partner.stream, on_workflow.CLAIMED("", {"run": None}))
        for member, fate in zip(members, (seen.outlook.fate, *seen.fates), strict=True):
            draft.add(member.stream, dependencies.upheld(fate))
            ending.end(member, draft, on_workflow.COMMITTED("", {}))
        return True

    try:
        streams = {stream for member in members for stream in await ending.streams(member)}
    except Superseded:  # one of them was aborted and retried meanwhile
        run.require_claim(run.stream.state)
        return False
    return await run.store.change(list(streams), decide)


def _is_committing(member: Run) -> bool:
    try:
        return member.workflow.phase == "committing"
    except Superseded:
        return False
