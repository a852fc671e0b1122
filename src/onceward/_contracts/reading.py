"""What a contract makes of a reply. Each function may raise `Unworkable`."""

from .._core.effect.evidence import Reply
from .._core.records.identity import shorten
from .._core.records.types import Json
from .expressions import Scope, failed, holds, text_of, value, view
from .format import Finder, Replies, Verify


def of_send(rules: Replies, reply: Json, scope: Scope) -> Reply:
    """An error that no rule explains is uncertain: the tool may have acted before it failed."""
    if rules.model_fields_set:
        scope = {**scope, "reply": view(reply)}
        for seen in ("unknown", "partial", "pending", "not_sent", "refused_for_good", "refused"):
            if holds(getattr(rules, seen), scope):
                stored = seen == "refused_for_good"
                return Reply("refused" if stored else seen, _note(reply), stored=stored)
    if failed(reply) or holds(rules.error, scope):
        return Reply("uncertain", _note(reply))
    return Reply("confirmed")


def of_finder(finder: Finder, reply: Json, scope: Scope) -> Reply:
    """Its `result` is the tool result that was found, if the contract says where that is."""
    scope = {**scope, "reply": view(reply)}
    rules = ("found", "absent", "pending", "partial", "refused")
    match [rule for rule in rules if holds(getattr(finder, rule), scope)]:
        case ["found" | "refused" as rule]:
            result = value(finder.result, scope) if finder.result else None
            if rule == "found":
                return Reply("confirmed", result=result)
            return Reply("refused", _note(reply), result, stored=True)
        case [rule]:
            return Reply(rule)
        case []:
            return Reply("unknown", f"no rule fits its reply: {_note(reply)}")
        case several:
            return Reply("unknown", f"its reply fits both {' and '.join(several)}")


def of_verify(verify: Verify, reply: Json, scope: Scope) -> Reply:
    scope = {**scope, "reply": view(reply)}
    gone, stands = holds(verify.gone, scope), holds(verify.stands, scope)
    if gone == stands:
        return Reply("unknown", f"its reply does not tell: {_note(reply)}")
    return Reply("gone" if gone else "stands")


def _note(reply: Json) -> str:
    return shorten(text_of(reply), 500) or "a reply with no text"
