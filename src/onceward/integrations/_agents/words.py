"""What a model, or whoever sees a paused run, is told."""

from typing import Any

from ..._core import secrets
from ..._core.dedup import Stopped
from ..._core.effect import Effect
from ..._core.errors import Error, Held
from ..._core.identity import canonical, shorten


def said(text: str) -> str:
    return "[Onceward] " + shorten(text, 20_000)


def _result(effect: Effect) -> str:
    if effect.unstorable or (effect.decided_by and effect.result is None):
        return "Its own reply is not at hand."
    return f"Its result: {shorten(canonical(secrets.shown(effect).result), 16_000)}"


def of_success(tool: str, effect: Effect, repeat: bool) -> str:
    how = f", as {effect.decided_by} has confirmed" if effect.decided_by else ""
    again = " This call repeats that one, so it was not sent again." * repeat
    return said(f"{tool} has succeeded{how}.{again} {_result(effect)}")


def of_error(tool: str, error: Error) -> str:
    if not (isinstance(error, Stopped) and (earlier := error.earlier)):
        return said(str(error))
    return said(
        f"This call was not sent. An earlier call of {tool}, with "
        f"{shorten(canonical(secrets.args_of(earlier)), 500)}, has succeeded, though its reply did "
        "not reach you. If you were trying that again, it is done. If this call is for something "
        f"else, make it again. {_result(earlier)}"
    )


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
