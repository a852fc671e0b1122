"""Takes a workflow's call to its workspace, and words what became of it."""

import asyncio
import contextlib
import functools
from pathlib import Path

from ...._contracts.calls import is_reply
from ...._contracts.expressions import text_of
from ...._core.effect.no_result import of_error
from ...._core.errors import Error, Invalid
from ...._core.records.identity import shorten
from ...._core.records.types import Json
from ...._core.safety import secrets
from ...._core.workflow.workspace import Wanted, within_limit
from ...._runtime.session.gateway import GatewaySession, InCopy, Judging, Made, TakenBack
from ..ports import Incoming, Workspaces
from . import words
from .catalog import Tool

LONGEST_NEWS = 4000
LONGEST_QUOTES = 2000

_ONCE_MORE = "To do it once more on purpose, word the call differently."


async def call(
    session: GatewaySession,
    copies: Workspaces,
    workflow: str,
    tool: Tool,
    incoming: Incoming,
    window: float,
) -> Json:
    loop, args = asyncio.get_running_loop(), incoming.arguments
    hidden = secrets.in_args(args, tool.contract.secret)

    async def make(copy: Path) -> Json:
        sending = copies.call(copy, tool.name, args, incoming.meta)
        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(sending, loop))
        except Invalid:
            raise
        except Exception as error:
            why = hidden.text(of_error(error).note).removesuffix(".")
            raise TakenBack(f"It got no reply: {why}") from error

    asked = InCopy(Wanted(str(copies.folder)), make, None)
    if not tool.terms.read_only:
        entry = tool.entry(args, shorten(incoming.client), workflow)
        asked.write = Judging(entry, tool.nature, window, functools.partial(words.without, hidden))
        asked.wanted = asked.wanted._replace(approval=bool(tool.request(args, None).approval))

    def miss() -> None:
        session.note_workspace_reply(asked, False).tell()

    incoming.on_cancel(miss)
    try:
        made = await _outcome(session, workflow, asked)
        with contextlib.suppress(Error):
            await session.note_workspace_reply(asked, True)
    except BaseException as error:
        miss()
        if not isinstance(error, TakenBack):
            raise
        return words.said(
            f"{tool.name} has changed nothing, and can be repeated. {error}.", "failed"
        )
    reply = made.reply if made.action == "go" else _not_made(tool.name, made)
    if not made.news:
        return reply
    diff = within_limit(made.news, LONGEST_NEWS)
    told = (
        f"Others have changed {copies.folder}. Your workflow does not see that. Its commit will "
        f"merge it, and any conflict is then yours to mend:\n{diff}"
    )
    return words.noted(reply, {}, told)


async def _outcome(session: GatewaySession, workflow: str, asked: InCopy) -> Made:
    """What fails after the call, such as the end of its turn, does not take its outcome's place."""
    failure = Error("The call has no outcome.")
    try:
        await session.in_workspace(workflow, asked)
    except Error as error:
        failure = error
    if asked.made is None:
        raise failure
    return asked.made


def _not_made(name: str, made: Made) -> Json:
    def quoted(reply: Json) -> str:
        text = text_of(reply) if is_reply(reply) else "(not at hand)"
        return shorten(text, max(LONGEST_QUOTES // len(made.earlier), 100))

    first = made.earlier[-1][1]
    if made.action == "join":
        note = "This is a replay: the same call had already been made, and this is its result."
        return words.noted(first, {words.REPLAY: True}, note) if is_reply(first) else first
    if made.action == "decline":
        text = (
            f"{name} was not sent again: the same call has succeeded. If you were only trying that "
            f"again, it is done. {_ONCE_MORE} The first result: {quoted(first)}"
        )
        return words.said(text, "repeat")
    erred = "was answered with an error after it had changed files. Look at them. The error"
    if made.action == "doubt":
        text = f"{name} was not sent again. {_ONCE_MORE} The same call {erred}: {quoted(first)}"
        return words.said(text, "uncertain")
    missed = "has succeeded, though its reply may not have reached you. Its result"
    fates = {"confirmed": missed, "uncertain": erred}
    facts = "\n".join(
        f"An earlier call of {name} {fates[old.outcome]}: {quoted(reply)}"
        for old, reply in made.earlier
    )
    text = f"This call was not sent. If it is for something else, make it again.\n{facts}"
    return words.said(text, "not_sent" if made.action == "tell" else "uncertain")
