"""Outcomes as tool results. Each says what happened, and what the model should do next."""

from ...._contracts.calls import is_reply
from ...._contracts.expressions import text_of
from ...._core.dedup import dedup
from ...._core.dedup.admission import MOST_OPEN
from ...._core.dedup.dedup import Stopped
from ...._core.effect import sharing
from ...._core.effect.state import Effect
from ...._core.errors import Error, Held, NotSent, Unavailable
from ...._core.records.identity import canonical, shorten
from ...._core.records.types import Json
from ...._core.safety import secrets
from ...._core.safety.holds import moment
from ...._core.workflow.held import HOW_TO_MEND, StaleWorkspace
from ...._runtime.session.gateway import Write
from .catalog import Tool

EFFECT, REPLAY, STATE = "onceward/effect", "onceward/replay", "onceward/state"

_OURS = "[Onceward] "
_ASK = "Tell the user. onceward_status says how it stands."


def said(text: str, state: str, effect_id: str | None = None, *, error: bool = True) -> Json:
    meta = {STATE: state} | ({EFFECT: effect_id} if effect_id else {})
    return {"content": [_block(text)], "isError": error, "_meta": meta}


def _block(text: str) -> Json:
    return {"type": "text", "text": _OURS + shorten(text, 20_000)}


def noted(reply: Json, meta: dict[str, Json], note: str = "") -> Json:
    if "error" in reply:
        return reply
    content = [*reply["content"], _block(note)] if note else reply["content"]
    return {**reply, "content": content, "_meta": {**(reply.get("_meta") or {}), **meta}}


def reply_of(effect: Effect) -> Json:
    """The server's own, if that is known."""
    kept = effect.result.get("reply") if isinstance(effect.result, dict) else None
    kept = kept if effect.outcome == "confirmed" else effect.error
    return kept if is_reply(kept) else None


def quoted(effect: Effect, reply: Json, most: int) -> str:
    """The text of its reply, for a client that need not be the one that made the call."""
    return secrets.of(effect).text(shorten(text_of(reply), most))


def without(found: secrets.Secrets, reply: Json) -> Json:
    """A reply that keeps the protocol's own names and our own notes, and repeats no secret."""

    def block(part: Json) -> Json:
        ours = str(part.get("text")).startswith(_OURS)
        return {n: v if ours or n == "type" else found.value(v) for n, v in part.items()}

    if not (found and is_reply(reply)):
        return reply
    if "error" in reply:
        return {
            "error": {n: v if n == "code" else found.value(v) for n, v in reply["error"].items()}
        }
    data = {n: found.value(reply[n]) for n in ("structuredContent",) if n in reply}
    return {**reply, **data, "content": list(map(block, reply["content"]))}


def of_effect(tool: Tool, write: Write, effect: Effect) -> Json:
    own = write.live.reply if not write.is_repeat and len(effect.attempts) == 1 else None
    answered = effect.attempts and effect.attempts[-1].seen == effect.outcome
    reply = own if answered and own is not None else reply_of(effect)
    if effect.state in ("refused", "uncertain"):
        then = "It did not happen." if effect.state == "refused" else "It may have acted first."
        if reply and write.is_repeat:
            note = "This is a replay of the first call's answer. The call was not sent again."
            return noted(reply, {EFFECT: effect.id, REPLAY: True}, f"{note} {then}")
        text = f"{tool.name} failed: {effect.refusal.removesuffix('.')}. {then}"
        return reply or said(text, effect.state, effect.id)
    if effect.state != "confirmed":
        return said(f"{tool.name} was given up, and is {effect.state}.", effect.state, effect.id)
    if not is_reply(reply):
        if reply and not write.is_repeat:
            return reply
        # A client that checks results against an output schema lets only errors do without.
        lacks = "outputSchema" in tool.definition
        reply = said(_without_reply(tool, effect), "confirmed", effect.id, error=lacks)
    if not write.is_repeat:
        return noted(
            reply, {EFFECT: effect.id}, _once_more(effect) * (write.arrival.identity == "again")
        )
    note = (
        f"This is a replay: the same call had already been made at {_time(effect)}. The two are "
        "one write, and this is its result. "
        f"{'Other writes have been made since. ' * write.overtaken}{_once_more(effect, tool)}"
    )
    return noted(reply, {EFFECT: effect.id, REPLAY: True}, note)


def _time(effect: Effect) -> str:
    return f"{moment(effect.created):%Y-%m-%d %H:%M:%S}Z"


def _once_more(effect: Effect, tool: Tool | None = None) -> str:
    if tool and tool.terms.key:
        return f"It happens only once for each {', '.join(tool.terms.key)}."
    if dedup.is_business_key(effect.key):
        return "To do it once more on purpose, use another key."
    if effect.pruned:
        return "It was pruned, so onceward_repeat cannot repeat it."
    return f'To do it once more on purpose, call onceward_repeat with effect_id "{effect.id}".'


def _without_reply(tool: Tool, effect: Effect) -> str:
    how = f", as {effect.decided_by} has confirmed" if effect.decided_by else ""
    given = f" They gave the result {shorten(canonical(secrets.shown(effect).result), 2000)}."
    given = given if effect.decided_by and effect.result is not None else ""
    return f"{tool.name} succeeded{how}, but its own reply is not at hand.{given} Do not repeat it."


def of_error(name: str, error: Error) -> Json:
    if isinstance(error, Stopped):
        return _of_stop(name, error)
    if isinstance(error, StaleWorkspace):
        files = shorten(", ".join(f"{error.folder}/{path}" for path in error.paths), 2000)
        text = (
            f"Nothing was kept or sent yet, as others have changed the same files: {files}. "
            f"{HOW_TO_MEND} The workflow is still open: mend them in it, and commit again."
        )
        return said(f"{text} What the others did:\n{error.diff}" if error.diff else text, "stale")
    if isinstance(error, Held):
        return said(f"{error} {_ASK}", "held", error.effect_id)
    earlier = "An earlier call like it may have happened: onceward_status can tell."
    if isinstance(error, NotSent):
        why = str(error).removesuffix(".")
        return said(f"This call of {name} was not sent: {why}. {earlier}", "not_sent")
    text = f"{error} {earlier}" if isinstance(error, Unavailable) else str(error)
    return said(text, type(error).__name__.lower(), error.effect_id)


def of_conflict(tool: Tool, write: Write, effect: Effect) -> Json:
    """A model that was told to use another key would invent an order number."""
    key = ", ".join(tool.terms.key) if write.arrival.contract_key else "key"
    outcome = "has no outcome yet" if not effect.resolved else f"is {effect.state}"
    if effect.state == "confirmed":
        outcome = f"has succeeded, with the result: {_result(effect, 2000)}"
    text = (
        f"This call was not sent. {tool.name} happens only once for each {key}, and this one was "
        f"asked for with other arguments: {sharing.differences(effect, write.request)}. Do not "
        f"change the {key} to get around that. The earlier call {outcome}"
    )
    return said(text, "conflict", effect.id)


def of_obstacle(name: str, held: Held) -> Json:
    """For a write that has no effect of its own, since something else is held."""
    why = "It had to wait too long for its resource." if held.kind == "resource" else held.reason
    return said(
        f"This call of {name} was not sent, and will not be unless you make it again later. {why}",
        "not_sent",
    )


def _of_stop(name: str, stop: Stopped) -> Json:
    if (earlier := stop.earlier) is None:
        text = f"{name} was not sent: {MOST_OPEN} writes to its server have no outcome yet."
        return said(f"{text} An operator sees to them with `onceward holds`. {_ASK}", "held")
    if stop.action == "decline":
        corrected = f", after {told}" if (told := sharing.correction(earlier)) else ""
        text = (
            f"This call was not sent, and has done nothing. The same call succeeded at "
            f"{_time(earlier)}{corrected}. If you were only trying that again, it is done. "
            f"{_once_more(earlier)} The first result: {_result(earlier, 2000)}"
        )
        return said(text, "repeat", earlier.id)
    if stop.action in ("tell", "warn"):
        named = [earlier, *stop.others]
        facts = "\n".join(_objection(name, effect, 2000 // len(named)) for effect in named)
        text = (
            "This call was not sent. If it is for something else, or what follows shows that "
            f"nothing has happened yet, make it again.\n{facts}"
        )
        return said(text, "not_sent" if stop.action == "tell" else "uncertain", earlier.id)
    if stop.action == "doubt":
        then = f'If it did not, call onceward_repeat with effect_id "{earlier.id}" to send it.'
        if dedup.is_business_key(earlier.key):
            then = f"Tell the user: an operator says so with `onceward resolve {earlier.id}`."
        text = f"This call was not sent. {_of_doubt(name, earlier, then, 2000)}"
        return said(text, "uncertain", earlier.id)
    before = _before(name, earlier, 500)
    return said(
        f"This call is held, and was not sent. {before} has no known outcome yet (effect "
        f"{earlier.id}), and this one could do the same thing twice. Do not repeat it, in this or "
        f"any other form, until that is resolved. {_ASK}",
        "held",
        earlier.id,
    )


def _before(name: str, earlier: Effect, most: int) -> str:
    args = shorten(canonical(secrets.args_of(earlier)), min(max(most, 200), 500))
    return f"An earlier call of {name}, with {args},"


def _result(earlier: Effect, most: int) -> str:
    return quoted(earlier, reply, most) if (reply := reply_of(earlier)) else "(not at hand)"


def _objection(name: str, earlier: Effect, most: int) -> str:
    if earlier.state == "uncertain":
        then = f"If it did, do not do it again in other words. Its effect is {earlier.id}."
        return _of_doubt(name, earlier, then, most)
    return (
        f"{_before(name, earlier, most)} has succeeded, though its reply may not have reached you. "
        f"If you were trying that again, it is done. Its effect is {earlier.id}. The earlier "
        f"result: {_result(earlier, most)}"
    )


def _of_doubt(name: str, earlier: Effect, then: str, most: int) -> str:
    error = shorten(secrets.of(earlier).text(earlier.refusal), most)
    return (
        f"{_before(name, earlier, most)} was answered with an error, and may have acted before "
        f"that. Find out whether it did. {then} The error: {error}"
    )


def of_misfit(tool: Tool) -> Json:
    return said(
        f"{tool.name} is held, and nothing was sent: {tool.choice.misfit}. Do not repeat the call, "
        "or work around it. Tell the user: an operator must mend the contract, and restart the "
        "gateway.",
        "held",
    )


def of_staging(tool: Tool, workflow: str, quote: Json, is_repeat: bool) -> Json:
    text = (
        f"{tool.name} is {'already ' * is_repeat}staged. It has not happened, and goes out once "
        f"when you call onceward_commit for {workflow}."
    )
    text += f" Its quote: {text_of(quote)}" if is_reply(quote) else ""
    return said(text, "staged", error=False)
