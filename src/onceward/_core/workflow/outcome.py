"""How a run ends, and what its caller gets: a result, or the error of an abort."""

from typing import Any, NamedTuple

from ..errors import Aborted, Conflict, Error, Exposure, Refused, Residue, Stale, Unsafe
from ..records import on_workflow
from ..records.identity import plain, shorten
from ..records.types import Json
from .failures import kind_of
from .state import Workflow

END_OF = "onceward:end_of"  # marks the value of a step that is the outcome of another workflow
_CAUSES = {kind.__name__: kind for kind in (Refused, Conflict, Stale, Unsafe, Error)}


class Answer(NamedTuple):
    """A stored result. `value` holds the object that it was made from, if that is at hand."""

    result: Json
    unstorable: str | None = None
    value: tuple[Any, ...] = ()
    vouched: str = ""  # as in an effect: no code has checked such a result yet


class Ending(NamedTuple):
    """How a workflow function or a block ended."""

    how: str  # returned, raised, suspended, waiting, interrupted, or idle if nobody was inside
    answer: Answer = Answer(None)
    error: BaseException | None = None


def outcome(workflow: Workflow, ending: Ending | None) -> Answer:
    """A finished workflow's result, or its abort raised. `ending` is that of its last run."""
    if workflow.phase == "committed":
        return ending.answer if ending else Answer(workflow.result, workflow.unstorable)
    raise _abort(workflow.id, end_of(workflow), ending.error if ending else None)


def end_of(workflow: Workflow) -> Json:
    """A finished workflow's outcome, in a form that another workflow can record."""
    fields = ("name", "phase", "result", "unstorable", "cause")
    left = {"residue": list(workflow.residue), "exposed": list(workflow.exposed)}
    return {name: getattr(workflow, name) for name in fields} | left | {END_OF: workflow.id}


def of_end(id: str, end: Json, typed: bool) -> Answer:
    """`outcome` from that form. The result is plain JSON unless its type is at hand."""
    if end["phase"] != "committed":
        raise _abort(id, end, None)
    return Answer(end["result"] if typed else plain(end["result"]), end["unstorable"])


def _abort(id: str, end: Json, error: BaseException | None) -> Aborted:
    residue = [Residue(**item) for item in end["residue"]]
    exposed = [Exposure(**i | {"reactions": tuple(i["reactions"])}) for i in end["exposed"]]
    return aborted(id, end["cause"], error, residue, exposed)


def aborted(
    id: str,
    stored: Json,
    error: BaseException | None,
    residue: list[Residue],
    exposed: list[Exposure],
) -> Aborted:
    """`error` is the cause itself, if this process has it."""
    kind, message = stored["type"], stored["message"]
    if error is None or cause_of(error) != stored:
        text = message if kind in _CAUSES else f"{kind}: {message}"
        error = _CAUSES.get(kind, Error)(text, effect_id=stored["effect_id"])
    left = "Nothing that it alone did still stands."
    if residue:
        left = f"It left residue, which nothing will take back: {'; '.join(map(str, residue))}."
    if exposed:
        left += f" Some of it was undone, but exposed: {'; '.join(map(str, exposed))}."
    made = Aborted(
        f"The workflow {id} gave up ({kind}: {message.removesuffix('.')}). {left}",
        cause=error,
        residue=residue,
        exposed=exposed,
        kind=stored.get("kind"),
        workflow_id=id,
    )
    made.__cause__ = error
    return made


def cause_of(error: BaseException) -> Json:
    effect_id = error.effect_id if isinstance(error, Error) else None
    message = shorten(str(error), 2000)
    return {"type": kind_of(error), "message": message, "effect_id": effect_id}


def stored_outcome(result: Json, unstorable: str | None) -> on_workflow.Outcome:
    return {"unstorable": unstorable} if unstorable else {"result": result}
