"""A server for the gateway to front. It notes what happens to it in the file $JOURNAL."""

import asyncio
import json
import os
from pathlib import Path

import mcp_types as types
from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import ResourceUpdated, ToolsListChanged
from starlette.requests import Request
from starlette.responses import Response

from support.mcp_serving import announce, ask, build, form, log, run, sampling, text

NAME = os.environ.get("NAME", "one")
PAGE = 4
SESSION = b"mcp-session-id"
READS = ("echo", "linger", *os.environ.get("READS", "").split())
ODD = {"annotations": {"readOnlyHint": True, "vendorHint": "yes"}, "_meta": {"vendor/x": [None]}}
EVENTS = {"content-type": "text/event-stream"}
JSON = {"content-type": "application/json"}
ERROR = b'{"jsonrpc": "2.0", "id": null, "error": {"code": -32603, "message": "Its own."}}'
# What a call of `garble` gets over HTTP.
GARBLED = {
    "500": (b"", 500, {}),
    "500 with an error": (ERROR, 500, JSON),
    "400 with an error": (ERROR, 400, JSON),
    "404": (b"", 404, {}),
    "429": (b"", 429, {}),
    "202": (b"", 202, {}),
    "redirect": (b"", 307, {"location": "/mcp/"}),
    "page": (b"<html>", 200, {"content-type": "text/html"}),
    "bad JSON": (b"{", 200, JSON),
    "bad event": (b"data: {\n\n", 200, EVENTS),
    "no event": (b"", 200, EVENTS),
    "resumable, and then gone": (b"id: 1\nretry: 200\ndata:\n\n", 200, EVENTS),
}


def note(*words):
    with open(os.environ["JOURNAL"], "a") as journal:
        print(*words, file=journal)


async def appeared(path):
    while path and not Path(path).exists():
        await asyncio.sleep(0.01)


async def echo(ctx, **arguments):
    return {"server": NAME, "pid": os.getpid(), "env": dict(os.environ), "params": ctx.params}


async def linger(ctx):
    try:
        await asyncio.Event().wait()
    finally:
        note("cancelled")


async def work(ctx, label, until=None):
    await appeared(until)
    await log(ctx, f"{label} chatter", "debug")
    for step in (1, 2, 3):
        await ctx.session.report_progress(step, 3, label)
    await log(ctx, label)
    note("worked", label)


async def interview(ctx, label, until=None):
    await appeared(until)
    answers = await ask(ctx, "s", who=form(label, name={"type": "string"}), ai=sampling(label))
    note("interviewed", label)
    return [answers["who"]["content"]["name"], answers["ai"]["content"]["text"]]


async def die(ctx):
    os._exit(1)


async def fail(ctx, code, message):
    raise MCPError(code, message, {"why": "asked to"})


async def grow(ctx, name, quietly=False):
    TOOLS[name] = echo
    if not quietly:
        await announce(ctx, ToolsListChanged())


async def touch(ctx, uri):
    await announce(ctx, ResourceUpdated(uri))


TOOLS = {tool.__name__: tool for tool in (echo, linger, work, interview, die, fail, grow, touch)}
TOOLS["onceward_status"] = echo
SCHEMA = {"type": "object", "properties": {"label": {"type": "string", "x-mcp-header": "Label"}}}


def definition(name):
    return {"name": name, "inputSchema": SCHEMA, **(ODD if name in READS else {})}


async def answer(ctx, method, params):
    match method:
        case "tools/list":
            start = int(params.get("cursor", 0))
            more = {"nextCursor": str(start + PAGE)} if start + PAGE < len(TOOLS) else {}
            more["ttlMs"] = int(os.environ.get("TTL", 60_000))
            return {"tools": [definition(name) for name in [*TOOLS][start : start + PAGE]], **more}
        case "tools/call":
            note("called", params["name"])
            return text(json.dumps(await TOOLS[params["name"]](ctx, **params["arguments"])))
        case "prompts/list":
            return {"prompts": [{"name": "hello"}]}
        case "prompts/get":
            content = text(f"{params['name']} from {NAME}")["content"][0]
            return {"messages": [{"role": "user", "content": content}]}
        case "resources/list":
            return {"resources": [{"name": "doc", "uri": f"doc://{NAME}"}]}
        case "resources/templates/list":
            return {"resourceTemplates": [{"name": "row", "uriTemplate": f"row://{NAME}/{{id}}"}]}
        case "resources/read":
            note("read", NAME, params["uri"])
            if NAME not in params["uri"]:
                raise MCPError(types.INVALID_PARAMS, "Resource not found")
            return {"contents": [{"uri": params["uri"], "text": NAME}]}
        case "completion/complete":
            return {"completion": {"values": [NAME]}}
    note(method, params.get("uri", ""))
    return {}


def garbling(app):
    async def wrapped(scope, receive, send):
        if scope["method"] != "POST":
            return await app(scope, receive, send)
        request = Request(scope, receive)
        unread = [{"type": "http.request", "body": await request.body()}]
        params = (await request.json()).get("params", {})
        trouble = Path(os.environ["JOURNAL"]).with_name("trouble")
        if "name" in params and trouble.exists():
            # The file holds the status and the body that calls get. ID stands for the call's id.
            status, _, body = trouble.read_text().partition(" ")
            note("troubled", params["name"])
            body = body.replace("ID", json.dumps((await request.json())["id"]))
            kind = {"content-type": "text/plain"} if body[:1].isalpha() else JSON
            return await Response(body, int(status), kind)(scope, receive, send)
        if (forget := trouble.with_name("forget")).exists():
            forget.unlink()
            scope["headers"] = [(k, b"old" if k == SESSION else v) for k, v in scope["headers"]]
        if scope["path"] == "/moved":
            return await Response(b"", 307, {"location": "/moved/"})(scope, receive, send)
        if params.get("name") == "garble":
            how = params["arguments"]["how"]
            note("garbled", how, request.headers.get("x-secret"))
            await Response(*GARBLED[how])(scope, receive, send)
            return os._exit(1) if how.endswith("gone") else None

        async def again():
            return unread.pop() if unread else await receive()

        await app(scope, again, send)

    return wrapped


if __name__ == "__main__":
    run(build(answer, lambda name: SCHEMA), garbling)
