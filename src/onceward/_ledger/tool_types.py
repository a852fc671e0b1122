"""The table of tools' types. It is not sealed, so no worker acts on what it says."""

import json
from collections.abc import Mapping

from .._core.records.types import Json
from .connection import Line
from .sql import SQL


class TypeTable:
    """Each of these raises `Unavailable` when the database is away."""

    def __init__(self, line: Line) -> None:
        self._line = line

    async def read(self, app: str, tool: str) -> Json:
        rows = await self._line.once(SQL["tool_types"], {"app": app, "tool": tool})
        return rows[0][0] if rows else None

    async def publish(self, app: str, by_tool: Mapping[str, Json]) -> None:
        texts = [json.dumps(types) for types in by_tool.values()]
        values = {"app": app, "tools": list(by_tool), "types": texts}
        await self._line.once(SQL["publish_tool_types"], values)
