"""The real `Gate`, without MCP's transport, and how a model reads its replies."""

import functools
import json

from onceward._contracts.format import KEY, ToolContract
from onceward._contracts.pins import pin
from onceward._mcp.gateway.gate import Gate
from onceward._mcp.gateway.ports import Fronted, Incoming, Rules
from onceward._runtime.dedup.series_notes import Write
from onceward._runtime.ports import Code

from ..plan import LEASE, TIMEOUT
from . import site
from .client import Client, Reply
from .server import UpstreamError

_FIND = {"name": "find", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
_LOOKUP = {
    "tool": "find",
    "arguments": {"ref": "id"},
    "found": "reply.json.found",
    "absent": "!(reply.json.found)",
}
_PHRASES = {
    "The same call succeeded": "repeat",
    "An earlier call of": "earlier",
    "asked for with other arguments": "conflict",
}


def _result(text, error=False):
    return {"content": [{"type": "text", "text": text}], "isError": error}


def _definition(tool):
    hints = {"idempotentHint": tool.has("harmless")}
    return {"name": tool.name, "inputSchema": {"type": "object"}, "annotations": hints}


@functools.cache
def _contract(tool):
    terms = tool.terms | {"pin": pin(_definition(tool))}
    terms |= {"id_argument": "ref"} if tool.has("lookup") or tool.has("dedupe") else {}
    terms |= {"lookup": _LOOKUP} if tool.has("lookup") else {}
    return ToolContract.model_validate(terms | ({"key": ["what"]} if tool.has("key") else {}))


class Link:
    """One gateway's connection to one server."""

    def __init__(self, site, tools):
        self.listed = {tool.name: _definition(tool) for tool in tools} | {"find": _FIND}
        self._site = site

    async def ready(self):
        """It always is."""

    async def call(self, tool, arguments, meta):
        world = self._site.world
        if tool == "find":
            found = await world.servers.find(arguments["ref"])
            return _result(json.dumps({"found": bool(found)}))
        wish = world.judge.sending(meta[KEY], meta.get("wish"))
        try:
            return _result(await world.servers.write(self._site, wish, meta[KEY]))
        except UpstreamError as error:
            return _result(str(error), error=True)


class Site(site.Site):
    Client = Client

    def _code(self):
        plan, self._links, fronted = self.world.plan, {}, []
        for name in dict.fromkeys(tool.server for tool in plan.tools):
            tools = [tool for tool in plan.tools if tool.server == name]
            contracts = {t.name: _contract(t) for t in tools if t.kind not in ("none", "harmless")}
            self._links[name] = Link(self, tools)
            fronted.append(Fronted(self._links[name], name, "", contracts, TIMEOUT))
        self._gate = Gate(fronted, Rules("shop", plan.window, lease=LEASE), None)
        return Code(self._gate._code, {})

    async def open(self):
        await self._gate.__aenter__()

    async def close(self):
        await self._gate.__aexit__()

    def answering(self, caller):
        if isinstance(caller, Write) and not caller.gone:
            self.world.faults.strike(self, caller.live.meta["wish"], "reply")

    async def answer(self, client, call):
        server, tool, arguments = call.wish.tool.server, call.wish.tool.name, call.arguments
        send = functools.partial(self._links[server].call, tool)
        if call.repeats:
            server, tool, arguments = None, "onceward_repeat", {"effect_id": call.repeats}
        meta = {"wish": call.wish.id}
        incoming = Incoming(client.name, tool, arguments, meta, send, on_cancel=self.on_cancel)
        return _read(await self._gate.call(server, incoming))


def _read(reply):
    text, meta = "\n".join(block["text"] for block in reply["content"]), reply.get("_meta", {})
    state, id = meta.get("onceward/state"), meta.get("onceward/effect")
    if not reply["isError"]:
        return Reply("success", text, id, id)
    if state is None:
        return Reply("error", text)
    if state == "held":
        return Reply("held", text, id, id)
    return Reply(next((v for k, v in _PHRASES.items() if k in text), "not sent"), text, id, id)
