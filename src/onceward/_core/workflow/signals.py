"""Whether a signal is new, a repeat or refused."""

from typing import NamedTuple

from ..errors import Conflict, Invalid
from ..records import on_workflow
from ..records.identity import plain, shorten
from ..records.types import Json, Record
from . import waits
from .state import Workflow

MOST_UNTAKEN = 1000


class Sending(NamedTuple):
    """A signal that is yet to be recorded."""

    workflow_id: str
    name: str
    key: str
    payload: Json
    by: str
    too_early: str | None = None  # why it is refused if that workflow has not begun


def signalled(app: str, workflow: Workflow, sending: Sending) -> Record | None:
    """None for a repeat."""
    id, name, key, payload, by, too_early = sending
    known = workflow.waits.payloads.get(waits.identity(name, key))
    if known in ("", waits.mark(payload), waits.mark(plain(payload))):
        return None
    if known:
        raise Conflict(
            f"The signal {name} with the key {shorten(key, 80)!r} was first sent to {id} with "
            "another payload. Nothing was sent now. If this is a different one, give it another "
            "key.",
            workflow_id=id,
        )
    if workflow.phase == "new" and too_early:
        raise Invalid(f"No workflow {id} has begun, and {too_early}.", workflow_id=id)
    _require_taker(workflow, id, name)
    body: on_workflow.Signalled = {"name": name, "key": key, "payload": payload, "by": by}
    if workflow.phase == "new":
        body["app"], body["id"] = app, id
    return on_workflow.SIGNALLED("", body)


def handed_on(nested: Workflow, outer: Workflow, sending: Sending) -> Record:
    """The same signal in the stream of the workflow that runs the nested one."""
    _require_taker(outer, outer.id, sending.name)
    if not any(part.id == nested.id and part.state == "open" for part in outer.parts.all.values()):
        message = f"The workflow {nested.id} has ended, so the signal {sending.name} was not sent."
        raise Conflict(message, workflow_id=nested.id)
    _, name, key, payload, by, _ = sending
    body: on_workflow.Signalled = {"name": name, "key": key, "payload": payload, "by": by}
    return on_workflow.SIGNALLED("", body | {"to": nested.id})


def kept_for(nested: Workflow) -> list[Record]:
    """The same for those that were sent before it became a part."""
    return [on_workflow.SIGNALLED("", _stored(s) | {"to": nested.id}) for s in nested.waits.untaken]


def handed_back(aborting: Record, outer: Workflow, id: str) -> Record:
    """The abort of a nested workflow, with its untaken signals for whoever runs it next."""
    untaken = [_stored(signal) for signal in outer.waits.untaken if signal.to == id]
    return aborting._replace(body=aborting.body | {"signals": untaken}) if untaken else aborting


def _stored(signal: waits.Signal) -> on_workflow.Signalled:
    _, name, key, payload, at, by, _ = signal
    return {"name": name, "key": key, "payload": payload, "by": by, "at": at}


def _require_taker(workflow: Workflow, id: str, name: str) -> None:
    if workflow.phase not in ("new", "open"):
        why = f"is {workflow.phase}" if workflow.phase != "residue" else "is aborted"
    elif workflow.phase == "open" and workflow.name is None:
        why = "is a block, which cannot receive"
    elif len(workflow.waits.untaken) >= MOST_UNTAKEN:
        why = f"has {MOST_UNTAKEN:,} signals that it has not taken"
    else:
        return
    raise Conflict(f"The workflow {id} {why}, so the signal {name} was not sent.", workflow_id=id)
