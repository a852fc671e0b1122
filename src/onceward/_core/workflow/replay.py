"""What a replay finds out about a workflow, before the code that it tries is deployed."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..effect.contract import Contract
from ..effect.sharing import describe
from ..effect.state import Effect
from ..errors import Unavailable
from .state import Workflow
from .waits import START

FINE, UNCHECKED = "fine", "unchecked"


class Finding(NamedTuple):
    id: str
    verdict: str  # fine, unchecked, gone, newer, aborts, or the kind of the hold that it would meet
    reason: str = ""
    traceback: str = ""
    already: bool = False  # it is held in that way now


class NotInReplay(Unavailable):
    def __init__(self, what: str) -> None:
        super().__init__(f"A replay {what}, so this call was refused.")


def held_as(workflow: Workflow) -> str | None:
    """The kind of its hold, if that is one which its code can cause."""
    if hold := workflow.mishap or workflow.own_hold:
        return hold.kind
    return "stalled" if workflow.stall else None


def untimely_abort(before: Workflow, after: Workflow) -> str | None:
    """Why a replay has aborted a workflow that the earlier code would have left waiting."""
    still_waits = before.dormant not in ((), (START,)) and after.waits.ended == before.waits.ended
    return (
        f"{after.cause['type']}: {after.cause['message']}" if after.cause and still_waits else None
    )


def lacking(
    workflow: Workflow, effects: Iterable[Effect], declared: Mapping[str, Contract]
) -> str | None:
    """An undo or a tool that the workflow may need, though its function will not ask for it."""
    sent = [item.request.contract for item in workflow.staged.values()]
    for effect in effects:
        contract, now = effect.contract, declared.get(effect.contract.tool)
        if contract.needs_run or effect.state in ("refused", "dropped", "undone"):
            continue
        if contract.undo and not (now and now.undo) and not effect.is_residue:
            return f"the undo of {describe(effect)}, which an abort of {workflow.id} needs"
        sent += filter(None, [contract.confirm])
    gone = (c.tool for c in sent if c.tool not in declared and workflow.phase == "committing")
    return next(
        (f"the tool {tool}, which the commit of {workflow.id} needs" for tool in gone), None
    )
