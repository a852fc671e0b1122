"""Hands a stored result to the code that asked for it, or holds that code until it has one."""

import dis
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from .._core.errors import Held, Invalid
from .._core.safety import holds
from .._core.workflow.failures import Unusable
from .._core.workflow.outcome import Answer
from .._runtime.ports import Call
from .._runtime.session import Session
from .execute.calling import Script
from .scope import InWorkflow
from .values.codec import Codec

NOT_GIVEN = "a person said that it happened, and gave none"


def value_of(answer: Answer, codec: Codec, name: str, effect_id: str | None = None) -> Any:
    if answer.value:
        return answer.value[0]
    try:
        if not answer.unstorable:
            return restored(answer, codec)
        why = f"could not be stored: {answer.unstorable}"
    except Invalid as error:
        why = f"cannot be read: {str(error).removesuffix('.')}"
    raise Unusable(f"{name} happened, but its result {why}. Do not repeat it.", effect_id=effect_id)


def restored(answer: Answer, codec: Codec) -> Any:
    """Raises `Invalid` if it does not fit. What a person has typed must fit as it is."""
    if answer.vouched == "given":
        return codec.check(answer.result, strict=True)
    return None if answer.vouched else codec.restore(answer.result)


def of_effect(
    answer: Answer, codec: Codec, name: str, call: Call, session: Session, inside: InWorkflow | None
) -> Script[Any]:
    """`value_of`, where a result that is missing or does not fit is asked of a person."""
    effect_id = call.effect_id or ""

    def unheard(held: Held) -> Held:
        """Outside a workflow, a caller that is held has missed the outcome, so its retry joins."""
        if not inside:
            session.leave(call)
        return held

    if answer.vouched and answer.unstorable:  # an earlier caller has found that it does not fit
        raise unheard(_held(name, effect_id, answer.unstorable, session.id))
    if answer.value or answer.unstorable:
        return value_of(answer, codec, name, effect_id)
    if answer.vouched == "missing" and not _stands_for_none(codec, inside):
        return Missing(lambda: unheard(_needed(name, effect_id, inside)))
    try:
        return restored(answer, codec)
    except Invalid as error:
        why = str(error)
    yield session.reject_result(inside.caller() if inside else call, effect_id, answer.result, why)
    if answer.vouched:
        raise unheard(_held(name, effect_id, why, None))
    return value_of(answer, codec, name, effect_id)


def _stands_for_none(codec: Codec, inside: InWorkflow | None) -> bool:
    """In a function that can wait, None must not pass for a result that nobody has seen."""
    if codec.only_none or (inside and not inside.session.is_block):
        return codec.only_none
    try:
        return codec.check(None, strict=True) is None
    except Invalid:
        return False


def _needed(name: str, effect_id: str, inside: InWorkflow | None) -> Held:
    if inside:
        inside.session.note_needed_result(inside.frame, effect_id, NOT_GIVEN)
    return _held(name, effect_id, NOT_GIVEN, inside.session.id if inside else None)


def _held(name: str, effect_id: str, why: str, workflow_id: str | None) -> Held:
    reason = (
        f"{name} (effect {effect_id}) happened, but its result is needed: {why.removesuffix('.')}."
    )
    return Held(
        f"{reason} Do not repeat it in another form. {holds.supply(effect_id)}",
        reason=reason,
        kind="result_lost",
        effect_id=effect_id,
        workflow_id=workflow_id,
    )


class Missing:
    """Stands in for a result that nobody has given. Any use of it raises `Held`.

    So only code that needs the result waits for it.
    """

    __slots__ = ("_held",)

    def __init__(self, held: Callable[[], Held]) -> None:
        object.__setattr__(self, "_held", held)

    def __getattribute__(self, name: str) -> Any:
        _use(self)


def _use(missing: Missing, *_: Any, **__: Any) -> NoReturn:
    raise object.__getattribute__(missing, "_held")()


_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift divmod"
_USES = (
    "setattr bool len iter next reversed contains getitem setitem delitem call enter str bytes "
    "format hash eq ne lt le gt ge int float complex index round neg pos abs invert fspath"
)
for _name in (*_USES.split(), *_ARITHMETIC.split(), *(f"r{n}" for n in _ARITHMETIC.split())):
    setattr(Missing, f"__{_name}__", _use)


def uses_result(function: Callable[..., Any]) -> bool:
    """Whether an undo or its hook may look at its first parameter."""
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    first = next(iter(inspect.signature(function).parameters), None)
    if code is None or "locals" in code.co_names:
        return True
    names = (step.argval for step in dis.get_instructions(code))
    return any(name == first or (type(name) is tuple and first in name) for name in names)
