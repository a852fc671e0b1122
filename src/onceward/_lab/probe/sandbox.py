"""What is probed, and the one way in which calls reach it."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

import httpx

from ..._contracts.calls import CallTool
from ..._contracts.format import TIMEOUT
from ..._core.errors import Invalid
from ..._core.records.types import Json
from .verdicts import Stopped


class Sandbox(NamedTuple):
    listed: Mapping[str, Json]  # as `tools/list` gives them
    call: CallTool  # makes one request, and raises `Stopped` if no answer comes
    remark: str = ""  # why a tool that was expected may be missing


class Meter:
    """Nothing follows an unanswered call, which could land late and pass for a later one."""

    def __init__(self, call: CallTool, most: int) -> None:
        self.made = 0
        self.timeout = TIMEOUT
        self.stopped: str | None = None
        self._call, self._most = call, most

    async def __call__(self, tool: str, arguments: dict[str, Json], id: str | None) -> Json:
        if self.made >= self._most:
            self.stopped = self.stopped or f"the limit of {self._most:,} calls was reached"
        if not self.stopped:
            self.made += 1
            try:
                async with asyncio.timeout(self.timeout):
                    return await self._call(tool, arguments, id)
            except TimeoutError:
                why = f"it took over {self.timeout:g} seconds"
            except Stopped as error:
                why = str(error)
            self.stopped = self.stopped or f"a call of {tool} got no answer: {why}"
        raise Stopped(self.stopped)


def checked_url(text: str) -> str:
    """The message does not repeat it, as it may hold a password."""
    try:
        url = httpx.URL(text)
        whole = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 1 << 16
    except (httpx.InvalidURL, ValueError):
        whole = False
    if not whole:
        raise Invalid(
            "The sandbox's URL must be http:// or https://, a host, and any port or path."
        )
    if url.userinfo:
        raise Invalid("The sandbox's URL cannot hold a user or a password. Use --header.")
    return text
