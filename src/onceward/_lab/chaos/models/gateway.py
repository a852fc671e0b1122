"""An MCP client on stdio, with an `onceward mcp` process of its own before the provider."""

import asyncio
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

from ...._contracts.pins import pin
from . import shop
from .clients import NO_REPLY, Brief, Client, Silent
from .model import Call, Reply
from .plan import LEASE, SETTLES_IN, TIMEOUT, WAIT, Task

_LOOKUP = {
    "settles_in": SETTLES_IN,
    "lookup": {
        "tool": shop.FIND,
        "arguments": {"id": "id"},
        "found": "starts_with(reply.text, 'receipt')",
        "absent": "reply.text == 'nothing'",
    },
}
_TERMS: dict[str, dict[str, Any]] = {
    "charge": {"key": ["order"], "wait": WAIT, **_LOOKUP},
    "ship": {"key": ["order"], "wait": WAIT},
    "mail": {"wait": WAIT, **_LOOKUP},
    shop.FIND: {"read_only": True},
}


def _server(folder: Path) -> list[str]:
    return [sys.executable, "-IS", shop.__file__, str(folder)]


def main(brief: Brief) -> None:
    command, *args = _server(brief.folder)
    if brief.url is None:
        os.execv(command, [command, *args])
    settings: dict[str, Any] = {"timeout": TIMEOUT}
    if brief.door.contract:
        tools = {name: terms | {"pin": pin(shop.TOOLS[name])} for name, terms in _TERMS.items()}
        settings["contracts"] = {"format": 1, "tools": tools}
    servers = {"shop": {"command": command, "args": args, "onceward": settings}}
    config = brief.folder / f"gateway-{os.getpid()}.json"
    config.write_text(json.dumps({"mcpServers": servers, "onceward": {"lease": LEASE}}))
    arguments = ["mcp", "--app", brief.app, "--config", str(config)]
    sys.argv = ["onceward", *arguments]
    runpy.run_module("onceward", run_name="__main__")


class Gateway(Client):
    async def connect(self) -> None:
        await self.start(main)
        about = {"clientInfo": {"name": self.brief.name, "version": "1"}, "capabilities": {}}
        if not await self._request("initialize", about | {"protocolVersion": "2025-11-25"}):
            raise Silent("did not start")
        self._send(method="notifications/initialized")

    async def begin(self, task: Task) -> None:
        """MCP has no conversations."""

    async def ask(self, call: Call) -> Reply:
        asking = self._request("tools/call", {"name": call.tool, "arguments": call.arguments})
        try:
            reply = await asyncio.wait_for(asking, None if self.brief.url else TIMEOUT)
        except TimeoutError:
            return NO_REPLY
        if reply is None and self.brief.url:
            raise Silent("ended by itself")
        if reply is None:
            await self.connect()
            return NO_REPLY
        if "error" in reply:
            return Reply(reply["error"]["message"])
        result = reply["result"]
        text = "\n".join(block["text"] for block in result["content"])
        held = result.get("_meta", {}).get("onceward/state") == "held"
        return Reply(text, result.get("isError", False), held)

    async def cancel(self) -> None:
        self._send(method="notifications/cancelled", params={"requestId": self.request_id})

    def _send(self, **message: object) -> None:
        self.process.send({"jsonrpc": "2.0", **message})

    async def _request(self, method: str, params: dict[str, Any]) -> Any:
        return await self.request({"jsonrpc": "2.0", "method": method, "params": params})
