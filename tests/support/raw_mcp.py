"""An MCP server on loopback that a test scripts byte for byte, and a gateway in this process."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from onceward._contracts.format import ToolContract
from onceward._contracts.pins import pin
from onceward._mcp.config.loading import Endpoint
from onceward._mcp.gateway.catalog import Catalog
from onceward._mcp.gateway.front import Front
from onceward._mcp.gateway.gate import Gate
from onceward._mcp.gateway.ports import Fronted, Rules

from .gateways import reached
from .mcp_serving import NEW, text

COMPLETE = {"resultType": "complete"}


class Raw(NamedTuple):
    """A whole response, in whose body ID stands for the call's id."""

    status: int
    body: bytes
    headers: dict = {"content-type": "application/json"}  # noqa: RUF012


def done(words):
    return COMPLETE | text(words)


class Server:
    """A new server. Each tool takes a call's parameters and what reports progress."""

    def __init__(self, **tools):
        self.tools, self.bodies = tools, []

    def definition(self, name):
        schema = getattr(self.tools[name], "schema", {"type": "object"})
        return {"name": name, "inputSchema": schema, "annotations": {"readOnlyHint": name == "get"}}

    def answer(self, message, progress):
        kept = COMPLETE | {"ttlMs": 60_000, "cacheScope": "private"}
        if message["method"] == "server/discover":
            return kept | {"supportedVersions": [NEW], "capabilities": {"tools": {}}}
        if message["method"] == "tools/list":
            return kept | {"tools": list(map(self.definition, self.tools))}
        return self.tools[message["params"]["name"]](message["params"], progress)

    @contextlib.contextmanager
    def listening(self):
        with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as http:
            http.script = self
            threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{http.server_port}/mcp"
            finally:
                http.shutdown()


class _Handler(BaseHTTPRequestHandler):
    streaming = False

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.message = json.loads(body)
        if self.message["method"] == "initialize" or "id" not in self.message:
            return self.begin(400, {})
        if self.message["method"] == "tools/call":
            self.server.script.bodies.append(body)
        with contextlib.suppress(ConnectionError):
            reply = self.server.script.answer(self.message, self.progress)
            if not isinstance(reply, Raw):
                return self.event({"id": self.message["id"], "result": reply})
            self.begin(reply.status, reply.headers)
            self.wfile.write(reply.body.replace(b"ID", json.dumps(self.message["id"]).encode()))

    def begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def event(self, message):
        if not self.streaming:
            self.streaming = True
            self.begin(200, {"content-type": "text/event-stream"})
        self.wfile.write(f"data: {json.dumps({'jsonrpc': '2.0', **message})}\n\n".encode())

    def progress(self, amount):
        if (token := self.message["params"]["_meta"].get("progressToken")) is not None:
            params = {"progressToken": token, "progress": amount}
            self.event({"method": "notifications/progress", "params": params})


@contextlib.asynccontextmanager
async def fronting(ledger, source, contracts=(), timeout=50.0, **rules):
    """A gateway, for the SDK's client. `source` is a URL or a `Program`."""
    async with reached(
        Endpoint(source, {}, False) if isinstance(source, str) else source
    ) as server:
        await server.ready()
        written = {
            tool: ToolContract.model_validate({"pin": pin(server.listed[tool]), **terms})
            for tool, terms in dict(contracts).items()
        }
        fronted = Fronted(server, "shop", "", written, timeout)
        async with Gate([fronted], Rules(**rules), ledger.url) as gate:
            front = Front(Catalog([server], gate), gate, server._audience)
            try:
                yield front.server
            finally:
                front.stop()


@contextlib.asynccontextmanager
async def serving(ledger, server, *args, **options):
    with server.listening() as url:
        async with fronting(ledger, url, *args, **options) as gateway:
            yield gateway


def words(result):
    return "\n".join(block.text for block in result.content)


async def latest(client):
    """The state of the client's latest write."""
    status = await client.call_tool("onceward_status")
    return status.structured_content["effects"][-1]["state"]
