"""A server's tools as raw JSON, and the limits on reading them."""

import re
from pathlib import Path
from typing import NamedTuple

from ..._contracts.files import LARGEST, read_json
from ..._core.errors import Invalid
from ..._core.records.identity import shorten
from ..._core.records.types import Json

MOST_TOOLS = 10_000


class Listing(NamedTuple):
    tools: list[Json]  # objects, each with a name
    partial: bool = False  # one page of a longer list


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def shown(source: str) -> str:
    """Without the parts of a URL that may hold a secret."""
    return re.sub(r"(?s)(?<=://)[^/?#]*@|[?#].*", "", source) if is_url(source) else source


def from_file(path: Path) -> Listing:
    """It holds a bare list, a result of `tools/list`, or the JSON-RPC reply around one."""
    found = read_json(path, LARGEST)
    if isinstance(found, dict) and "tools" not in found:
        if error := found.get("error"):
            said = error.get("message") if isinstance(error, dict) else error
            raise Invalid(f"{path} holds an error, and no tools: {shorten(str(said))}")
        found = found.get("result")
    if isinstance(found, list):
        found = {"tools": found}
    if not isinstance(found, dict):
        raise Invalid(f"{path} is no list of tools, nor a result or a reply of tools/list.")
    return Listing(checked(found.get("tools"), str(path)), bool(found.get("nextCursor")))


def checked(tools: Json, where: str) -> list[Json]:
    if not isinstance(tools, list):
        raise Invalid(f'{where} has no list under "tools".')
    if len(tools) > MOST_TOOLS:
        raise Invalid(f"{where} has more than the limit of {MOST_TOOLS:,} tools.")
    for place, tool in enumerate(tools, 1):
        if not (isinstance(tool, dict) and isinstance(tool.get("name"), str) and tool["name"]):
            raise Invalid(f"{where} has no name for tool {place}.")
    return tools
