"""Makes the calls that a contract describes, and reads their replies."""

import asyncio
from collections.abc import Awaitable, Callable

from .._core.effect.evidence import Reply
from .._core.effect.no_result import of_error
from .._core.errors import NotSent
from .._core.records.types import Json
from . import exact, expressions, reading
from .expressions import Scope, Unworkable, holds, view
from .format import Call, Condition, Finder, Sending, Sequel, ToolContract, Verify

# Takes a tool, its arguments, and the effect id or, for a read, None. It gives the reply.
CallTool = Callable[[str, dict[str, Json], str | None], Awaitable[Json]]

LONGEST_AFTER = 10.0  # for which a confirmed write's record waits for the read after it


def scope_of(args: Json, id: str, outcome: Json = None) -> Scope:
    """`outcome` is the result of a write as `Calls` gave it, if this is about its sequel."""
    known = outcome if isinstance(outcome, dict) else {}
    names = {"result": "reply", "before": "before", "after": "after"}
    views = {name: view(known[kept]) for name, kept in names.items() if is_reply(known.get(kept))}
    return {"args": args, "id": id, "effect": known.get("sent_as"), **views}


def is_reply(value: Json) -> bool:
    """What a person gives as a result, or a contract finds, can be anything."""
    if not isinstance(value, dict):
        return False
    if "error" in value:
        return isinstance(value["error"], dict)
    if not isinstance(value.get("_meta") or {}, dict):
        return False
    blocks = value.get("content")
    return isinstance(blocks, list) and all(
        isinstance(b, dict) and (b.get("type") != "text" or isinstance(b.get("text"), str))
        for b in blocks
    )


def _legible(reply: Json) -> Json:
    """Text that was lost could be the very text that a rule looks for."""
    if exact.is_garbled(reply):
        raise Unworkable(f"The reply to a read proves nothing: it had {exact.mark_of(reply)}.")
    return reply


class Calls:
    """A write's result is its outcome: `reply` and `sent_as`, and any `before` and `after`."""

    def __init__(self, call: CallTool) -> None:
        self._call = call

    async def write(self, tool: str, contract: ToolContract, scope: Scope, undoable: bool) -> Reply:
        outcome = {}
        if undoable and contract.before:
            try:
                outcome["before"] = await self.read(contract.before, scope)
            except Unworkable as error:
                return Reply("refused", str(error))
            except Exception as error:
                raise NotSent(f"the read before it failed: {of_error(error).note}") from None
        reply = await self._send(tool, scope["args"], contract, scope)
        if reply.seen != "confirmed":
            return reply
        if undoable and contract.after:
            try:
                async with asyncio.timeout(LONGEST_AFTER):
                    known = scope_of(scope["args"], scope["id"], reply.result | outcome)
                    outcome["after"] = await self.read(contract.after, known)
            except Exception as error:
                # It has happened all the same. An undo that needs the read will be refused.
                outcome["after"] = {"error": {"message": of_error(error).note}}
        return reply._replace(result=reply.result | outcome)

    async def sequel(self, sequel: Sequel, scope: Scope) -> Reply:
        try:
            if holds(sequel.skip_if, scope):
                return Reply("confirmed", "there was nothing to do")
            for condition in sequel.only_if:
                if not await self._holds(condition, scope):
                    return Reply("refused", condition.otherwise)
            arguments = expressions.arguments(sequel.arguments, scope)
        except Unworkable as error:
            return Reply("refused", str(error))
        except Exception as error:
            raise NotSent(f"a read before it failed: {of_error(error).note}") from None
        for name, text in sequel.arguments.items():
            # Leaving it out could widen the call, as with a filter.
            if name not in arguments and expressions.names(text) - {"args"}:
                return Reply("refused", f"its argument {name} is not known ({text} is null)")
            for source in expressions.names(text) & {"result", "before", "after"} & scope.keys():
                if name in arguments and (flaws := exact.flaws_in(arguments[name], scope[source])):
                    why = f"it comes from a reply that had {flaws}"
                    return Reply("refused", f"its argument {name} is not known exactly: {why}")
        return await self._send(sequel.tool, arguments, sequel, scope)

    async def find(self, finder: Finder, scope: Scope) -> Reply:
        reply = reading.of_finder(finder, _legible(await self.read(finder, scope)), scope)
        found = reply.result if is_reply(reply.result) else None
        if reply.seen == "confirmed" or found:
            return reply._replace(result={"reply": found, "sent_as": scope["id"]})
        return reply._replace(result=None)

    async def verify(self, verify: Verify, scope: Scope) -> Reply:
        return reading.of_verify(verify, _legible(await self.read(verify, scope)), scope)

    async def read(self, call: Call, scope: Scope) -> Json:
        return await self._call(call.tool, expressions.arguments(call.arguments, scope), None)

    async def _holds(self, condition: Condition, scope: Scope) -> bool:
        if condition.tool:
            arguments = expressions.arguments(condition.arguments, scope)
            reply = _legible(await self._call(condition.tool, arguments, None))
            scope = {**scope, "reply": view(reply)}
        return holds(condition.holds, scope)

    async def _send(self, tool: str, arguments: Json, terms: Sending, scope: Scope) -> Reply:
        id = scope["id"]
        marked = {terms.id_argument: id} if terms.id_argument else {}
        reply = await self._call(tool, arguments | marked, id)
        match reply.get("resultType", "complete"):
            case "complete" if not is_reply({"content": [], **reply}):
                return Reply("unknown", "its reply is malformed")
            case "complete":
                read = reading.of_send(terms.replies, reply, scope)
                return read._replace(result={"reply": reply, "sent_as": id})
            case "input_required":
                return Reply("uncertain", "it asked for input, and the call was never finished")
            case other:
                return Reply("unknown", f"its reply is of the kind {other!r}")
