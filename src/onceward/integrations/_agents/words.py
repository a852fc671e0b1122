"""What a model, or whoever sees a paused run, is told."""

from collections.abc import Sequence
from typing import Any

from ..._core.dedup.dedup import Stopped
from ..._core.effect import sharing
from ..._core.effect.state import Effect
from ..._core.errors import Error, Held, Uncertain
from ..._core.records.identity import canonical, shorten
from ..._core.safety import secrets

OURS = "onceward_"  # starts the names of this tool, and of those that a gateway adds
REPEAT = "onceward_allow_repeat"
REPEAT_DESCRIPTION = (
    "Lets a call be sent a second time, after Onceward has turned it back as a repeat. Use it only "
    "if the user wants the action done once more, or you have found out that it did not happen."
)
REPEAT_SCHEMA = {
    "type": "object",
    "properties": {"effect_id": {"type": "string", "description": "As Onceward has named it."}},
    "required": ["effect_id"],
    "additionalProperties": False,
}

NO_RESULT = (
    "[Onceward] The conversation moved on before this call had a result. It has not failed: it may "
    "have happened, or may have been waiting for a person. Do not ask for it in another form."
)


def said(text: str) -> str:
    return "[Onceward] " + shorten(text, 20_000)


def _result(effect: Effect, whose: str = "Its") -> str:
    if effect.unstorable or (effect.vouched and effect.result is None):
        return "Its own reply is not at hand."
    return f"{whose} result: {shorten(canonical(secrets.shown(effect).result), 16_000)}"


def of_success(tool: str, effect: Effect, repeat: bool) -> str:
    how = f", as {effect.decided_by} has confirmed" if effect.vouched else ""
    again = " This call repeats that one, so it was not sent again." * repeat
    return said(f"{tool} has succeeded{how}.{again} {_result(effect)}")


def of_error(tool: str, error: Error) -> str:
    if isinstance(error, Stopped) and error.earlier:
        why = _why_not(tool, error.action, error.earlier, error.others)
        return said(f"This call was not sent. {why}")
    if isinstance(error, Uncertain):
        return said(f"{error} Find out whether it did before you try it again.")
    return said(str(error))


def _erred(effect: Effect) -> str:
    error = effect.refusal.removesuffix(".")
    return f"answered with an error, and may have acted before that: {error}."


def _other(tool: str, effect: Effect) -> str:
    return f"An earlier call of {tool}, with {shorten(canonical(secrets.args_of(effect)), 500)},"


def _why_not(tool: str, action: str, earlier: Effect, others: Sequence[Effect]) -> str:
    how = f'call {REPEAT} with the effect_id "{earlier.id}", and then make this call again.'
    if action == "decline":
        corrected = f" after {told}" if (told := sharing.correction(earlier)) else ""
        return (
            f"The same call of {tool} has succeeded already{corrected}, and this one did nothing. "
            f"If it is really to be done once more, {how} "
            f"{_result(earlier, 'The first')}"
        )
    if action == "doubt":
        return (
            f"The same call of {tool} {_erred(earlier)} Find out whether it did, or ask "
            f"the user. If it is to be sent all the same, {how}"
        )
    if action == "warn":
        errors = " ".join(f"{_other(tool, one)} {_erred(one)}" for one in (*others, earlier))
        return (
            f"{errors} If that error shows that nothing happened, or "
            "this call is for something else, make this call again, and it will be sent."
        )
    return (
        f"{_other(tool, earlier)} has succeeded, though its reply did not reach you. If you were "
        "trying that again, it is done. If this call is for something else, make it again. "
        f"{_result(earlier)}"
    )


def of_repeat(tool: str | None) -> str:
    if tool is None:
        return said("No call of this conversation was turned back as a repeat of that effect_id.")
    return said(f"Nothing has been sent yet. Make that call of {tool} again now, and it goes out.")


def of_rejection(effect: Effect) -> str | None:
    """What to say in place of "rejected", unless that is true."""
    tool = effect.contract.tool
    if effect.state == "confirmed":
        return of_success(tool, effect, False) + " It was turned down only after that."
    if effect.resolved:
        return None
    return said(
        f"{tool} was turned down too late: it has no outcome yet (effect {effect.id}), and may "
        "have happened, or may still. Do not repeat it, in this or any other form. Tell the user."
    )


def of_unsent(effects: Sequence[Effect]) -> str:
    lines = []
    for effect in map(secrets.shown, effects):
        approval = effect.approval
        args = effect.args if not approval or approval.replaced is None else approval.replaced
        why = "has been approved since" if approval else "can be sent now"
        lines.append(
            f"Your earlier call of {effect.contract.tool}, with {shorten(canonical(args), 2000)}, "
            f"{why}, and has not happened yet."
        )
    return said(
        f"{' '.join(lines)} Such a call goes out, once, when you make it again with the very same "
        "arguments. Do that now, unless the user no longer wants it."
    )


def of_hold(held: Held, own: str | None, args: Any) -> dict[str, Any]:
    """`own` is the effect of the call that is paused, if it has one."""
    behind = own is None and args is not None
    text = f"This call was not sent, and waits for another. {held}" if behind else str(held)
    return {
        "kind": "blocked" if behind else held.kind,
        "effect_id": held.effect_id,
        "args": args,
        "message": said(text),
    }
