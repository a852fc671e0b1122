"""Takes a workflow's call to its workspace, and words what became of it."""

import asyncio
from pathlib import Path

from ...._core.effect.no_result import of_error
from ...._core.errors import Error, Invalid
from ...._core.records.types import Json
from ...._core.workflow.workspace import Wanted, within_limit
from ...._runtime.session.gateway import GatewaySession, InCopy
from ..ports import Workspaces
from . import words
from .catalog import Tool

LONGEST_NEWS = 4000


class _NoReply(Exception):
    pass


async def call(
    session: GatewaySession,
    copies: Workspaces,
    workflow: str,
    tool: Tool,
    args: dict[str, Json],
    meta: dict[str, Json],
    window: float,
) -> Json:
    loop, is_write = asyncio.get_running_loop(), not tool.terms.read_only

    async def make(copy: Path) -> Json:
        made = asyncio.run_coroutine_threadsafe(copies.call(copy, tool.name, args, meta), loop)
        try:
            return await asyncio.wrap_future(made)
        except Invalid:
            raise
        except Exception as error:
            raise _NoReply(of_error(error).note.removesuffix(".")) from error

    needs_approval = bool(tool.request(args, None).approval) if is_write else False
    wanted = Wanted(str(copies.folder), approval=needs_approval)
    fingerprint = "" if tool.nature.harmless else tool.entry(args, None, None).fingerprint
    try:
        reply, news = await session.in_workspace(
            workflow, InCopy(wanted, tool.name, make, is_write, fingerprint, window)
        )
    except _NoReply as why:
        text = f"{tool.name} got no reply: {why}. It has changed nothing, and can be repeated."
        return words.said(text, "failed")
    except Error as error:
        return words.of_error(tool.name, error)
    if reply is None:
        reply = words.said(
            f"{tool.name} was not sent again: your last write was the same, and it succeeded. To "
            "do it once more on purpose, word the call differently.",
            "repeat",
        )
    if not news:
        return reply
    told = (
        f"Others have changed {copies.folder}. Your workflow does not see that. Its commit will "
        f"merge it, and any conflict is then yours to mend:\n{within_limit(news, LONGEST_NEWS)}"
    )
    return words.noted(reply, {}, told)
