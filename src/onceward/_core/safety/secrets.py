"""What may be shown of arguments that are marked secret, and of whatever repeats them.

A mark is a path into the arguments, such as `password` or `login/keys/*`. Marks are stored with
the effect or the workflow, so a process that has none of the code hides the same.
"""

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from ..effect.state import Effect
from ..errors import Invalid
from ..records.identity import Request, canonical, difference, plain, same
from ..records.masking import MASK as MASK
from ..records.masking import MASKS, OTHER
from ..records.masking import NONE as NONE
from ..records.masking import Secrets as Secrets
from ..records.masking import leaves as leaves
from ..records.masking import path as path
from ..records.masking import shown_as as shown_as
from ..records.types import Json
from ..workflow.state import Workflow

EVERY = "*"  # in a path: each item of a list, or each value of a mapping
Marked = Effect | Request | Workflow
State = TypeVar("State", Effect, Workflow)

_BESIDE = "secrets_beside"  # no record sets this attribute, so only a copy for showing has it


def argument(mark: str) -> str:
    """The name of the argument that a mark lies in."""
    return _steps(mark)[0]


def marks_of(marked: Marked) -> tuple[str, ...]:
    return marked.secret if isinstance(marked, Workflow) else marked.contract.secret


def in_args(args: Json, marks: Iterable[str]) -> Secrets:
    found: list[str] = []
    for mark in marks:
        _replaced(args, _steps(mark), lambda value: found.extend(leaves(value)))
    return Secrets(found) if found else NONE


def beside(state: State, others: Secrets) -> State:
    """A copy for showing, in which these are hidden as if they were its own."""
    if not others:
        return state
    twin = state.copy()
    vars(twin)[_BESIDE] = others
    if isinstance(twin, Effect) and twin.undo:
        twin.undo = beside(twin.undo, others)
    return twin


def of(*marked: Marked) -> Secrets:
    """The secrets of effects, requests and workflows, with those that an approver replaced."""
    found = NONE
    for item in marked:
        if not isinstance(item, Request):
            found |= vars(item).get(_BESIDE, NONE)
        if marks := marks_of(item):
            found |= in_args(item.args, marks)
            if isinstance(item, Effect) and item.approval:
                found |= in_args(item.approval.replaced, marks)
    return found


def masked(args: Json, marks: Iterable[str], others: Secrets = NONE) -> Json:
    """Arguments as they may be shown. One that is None has nothing to hide."""
    marks = tuple(marks)
    found, args = in_args(args, marks) | others, plain(args)
    for mark in marks:
        args = _replaced(args, _steps(mark), lambda value: None if value is None else MASK)
    if found and isinstance(args, dict):
        args = {name: found.value(value) for name, value in args.items()}
    return args


def args_of(marked: Marked, others: Secrets = NONE) -> Json:
    return masked(marked.args, marks_of(marked), of(marked) | others)


def shown(effect: Effect, others: Secrets = NONE) -> Effect:
    """The effect as people may see it: for reading only. `others` are hidden beside its own."""
    found, twin = of(effect) | others, effect.copy()
    text = found.text

    def value(stored: Json) -> Json:
        return found.value(plain(stored))

    twin.args, twin.result = args_of(effect, found), value(effect.result)
    twin.error, twin.refusal = value(effect.error), text(effect.refusal)
    twin.dispute = effect.dispute and text(effect.dispute)
    twin.unstorable = effect.unstorable and text(effect.unstorable)
    twin.reactions = tuple(map(text, effect.reactions))
    twin.attempts = tuple(a._replace(note=text(a.note)) for a in effect.attempts)
    twin.reports = tuple(
        r._replace(note=text(r.note), result=value(r.result)) for r in effect.reports
    )
    twin.suspicion = effect.suspicion and effect.suspicion._replace(
        note=text(effect.suspicion.note)
    )
    twin.look = effect.look and effect.look._replace(note=text(effect.look.note))
    twin.undo = effect.undo and shown(effect.undo, found)
    if approval := effect.approval:
        if (first := approval.replaced) is not None:
            first, _ = _compared(first, effect.args, effect.contract.secret, found)
        twin.approval = approval._replace(replaced=first, reason=text(approval.reason))
    return twin


def shown_workflow(workflow: Workflow, others: Secrets = NONE) -> Workflow:
    """Like `shown`. `others` are those of its effects, which its result may repeat."""
    found, twin = of(workflow) | others, workflow.copy()

    def cause(stored: Json) -> Json:
        return stored and stored | {"message": found.text(stored["message"])}

    twin.args, twin.result = args_of(workflow, found), found.value(plain(workflow.result))
    twin.cause, twin.steps = cause(workflow.cause), {}
    twin.staged = {
        slot: item._replace(request=item.request._replace(args=args_of(item.request, found)))
        for slot, item in workflow.staged.items()
    }
    parts = {
        name: part._replace(result=found.value(plain(part.result)), cause=cause(part.cause))
        for name, part in workflow.parts.all.items()
    }
    twin.parts = workflow.parts._replace(all=parts)
    return twin


def _compared(
    first: dict[str, Json], now: dict[str, Json], marks: Iterable[str], others: Secrets = NONE
) -> tuple[dict[str, Json], dict[str, Json]]:
    """Two sets of arguments as they may be shown. Those that differ still do."""
    marks = tuple(marks)
    found = in_args(first, marks) | in_args(now, marks) | others
    old, new = masked(first, marks, found), masked(now, marks, found)
    for name in first.keys() & now.keys():
        if old[name] == new[name] and not same(first[name], now[name]):
            old = old | {name: OTHER}
    return old, new


def changes(
    first: Json,
    now: Json,
    defaulted: Collection[str],
    marks: Collection[str],
    first_defaulted: Collection[str] | None = (),
) -> str:
    """How two sets of arguments differ, in words that may be shown; empty if they do not.

    A call whose record does not say what it left to a default is taken to have left the same.
    """
    first_defaulted = defaulted if first_defaulted is None else first_defaulted
    if (words := difference(first, now, defaulted, first_defaulted)) and marks:
        return (
            difference(*_compared(first, now, marks), defaulted, first_defaulted)
            or "a secret differs"
        )
    return words


def changed(first: Effect | Request, now: Request) -> str:
    marks = (*first.contract.secret, *now.contract.secret)
    return changes(first.args, now.args, now.defaulted, marks, first.defaulted)


def unmasked(given: Json, shown: Json, real: Json) -> Json:
    """A correction, with the real value wherever it repeats what was shown in its place."""
    if canonical(given) == canonical(shown):
        return real
    if all(isinstance(value, dict) for value in (given, shown, real)):
        both = shown.keys() & real.keys()
        return {n: unmasked(v, shown[n], real[n]) if n in both else v for n, v in given.items()}
    if MASKS.search(canonical(given)):
        raise Invalid(f"The correction holds {MASK} in place of a value. Give the value itself.")
    return given


def _steps(mark: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in mark.split("/")]


def _replaced(value: Json, steps: list[str], by: Callable[[Json], Json]) -> Json:
    if not (steps and isinstance(value, dict | list)):
        return by(value)
    step, *rest = steps
    if isinstance(value, dict):
        return {n: _replaced(v, rest, by) if step in (n, EVERY) else v for n, v in value.items()}
    return [_replaced(v, rest, by) if step in (str(n), EVERY) else v for n, v in enumerate(value)]
