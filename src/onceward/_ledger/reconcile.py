"""The statements that find a tool's effects, and share its listings out among workers."""

from typing import NamedTuple

from .connection import Line
from .sql import SQL


class Turn(NamedTuple):
    is_ours: bool
    last_done: float | None
    next_in: float


class ToolIndex:
    """It says only where to look. Each method raises `Unavailable` when the database is away."""

    def __init__(self, line: Line) -> None:
        self._line = line

    async def tools(self) -> list[tuple[str, str, str]]:
        """Each app with each of its tools, and the newest stream of that."""
        return [(app, tool, last[1]) for app, tool, last in await self._line.once(SQL["tools"])]

    async def streams(self, app: str, tool: str, since: float | None = None) -> list[str]:
        """All of the tool's, or those that are held or have changed since then."""
        statement = SQL["streams_of_tool" if since is None else "active_streams_of_tool"]
        values = {"app": app, "code": f"tool:{tool}", "since": since}
        return [stream for (stream,) in await self._line.once(statement, values)]

    async def claim(self, app: str, tool: str, every: float) -> Turn:
        values = {"app": app, "tool": tool, "every": every}
        rows = await self._line.once(SQL["claim_listing"], values)
        return Turn(*rows[0]) if rows else Turn(False, None, every)

    async def end(self, app: str, tool: str, done_at: float | None, failure: str | None) -> None:
        values = {"app": app, "tool": tool, "done_at": done_at, "failure": failure}
        await self._line.once(SQL["end_listing"], values)
