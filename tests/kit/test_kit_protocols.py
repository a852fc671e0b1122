"""What is particular to HTTP and to MCP, and mistakes in declarations."""

import contextlib
import subprocess
import sys
from typing import Annotated

import pytest
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from mcp.server.auth.middleware.auth_context import auth_context_var
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import CallToolResult, TextContent
from pydantic import Field
from support import kit_server
from support.kit_callers import Bench, acts, calling, living, sql
from support.kit_callers import protocol as protocol
from support.kit_callers import url as url

import onceward as ow
from onceward import kit

ACT = kit_server.ACT
NOWHERE = "postgresql:///none?host=/nonexistent"


def keyed(key, **more):
    return {"Idempotency-Key": key, **more}


async def test_the_header_is_read_as_in_the_draft(url):
    async with calling(kit_server.build("http", url)) as c:

        async def post(headers):
            return await c.client.post("/notes", json={"text": "hi"}, headers=headers)

        first, again = await post(keyed('"a\\\\b"')), await post(keyed("a\\b"))
        assert (again.content, again.headers["idempotent-replayed"]) == (first.content, "true")
        assert "idempotent-replayed" not in first.headers
        twice = [("Idempotency-Key", "a"), ("Idempotency-Key", "b")]
        bad = ['""', '"open', "a, b", "x" * 256, '"\\n"', "é".encode()]
        for headers in ({}, twice, *map(keyed, bad)):
            reply = await post(headers)
            assert (reply.status_code, reply.json()["onceward"]) == (400, "rejected"), headers
        other = await c.client.post("/notes", json={"text": "bye"}, headers=keyed("a\\b"))
        assert (other.status_code, other.headers["content-type"]) == (
            422,
            "application/problem+json",
        )
    assert acts(url) == ["add_note"]


async def test_a_bad_body_is_turned_away_and_spends_no_key(url):
    bodies = [
        (b"{", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b'{"text": "a", "text": "b"}', 400),
        (b'{"text": NaN}', 400),
        (b"[" * 100_000, 400),
        (b" " * (5 << 20), 413),
    ]
    json = keyed("k", **{"Content-Type": "application/json; charset=utf-8"})
    async with calling(kit_server.build("http", url)) as c:
        for body, status in bodies:
            reply = await c.client.post("/notes", content=body, headers=json)
            assert (reply.status_code, reply.json()["onceward"]) == (status, "rejected")
        assert (
            await c.client.post("/notes", data={"text": "a"}, headers=keyed("k"))
        ).status_code == 415
        assert (
            await c.client.post("/notes?text=a", json={"text": "a"}, headers=json)
        ).status_code == 400
        odd = await c.client.post("/notes", content=b'{"\\ud800": 1}', headers=json | keyed("odd"))
        assert odd.is_error and odd.json()["onceward"] == "rejected"
        for body in ('\ufeff{"text":\r\n"hi"}'.encode(), '{"text": "hi"}'.encode("utf-16")):
            assert (await c.client.post("/notes", content=body, headers=json)).json()["id"] == 1
        for query in ("tool=count&key=k", "tool=none&key=k", "tool=add_note&key=%00", "key=%ff"):
            assert (await c.client.get(f"/.well-known/onceward/status?{query}")).status_code == 400
    assert acts(url) == ["add_note"]


async def test_a_response_is_replayed_whole_and_an_error_rolls_back(url):
    service = kit.Service(kit.Barrier("shop", url), caller=lambda _: "anyone")

    @service.write("PUT", "/files/{name:path}", body="form")
    def put(
        tx, request: Request, name: str, tags: list[int], size: Annotated[int, Field(gt=0)] = 1
    ):
        tx.execute(ACT, ["put", f"{name} {tags} {size} {request.headers['x-by']}"])
        if name == "raised":
            raise HTTPException(402, "Pay first.", {"X-Price": "9"})
        if name == "stream":
            return StreamingResponse(iter([b""]))
        response = Response(b"\xff\0", 409 if name == "returned" else 201, {"Location": "/there"})
        response.set_cookie("a", "1")
        response.set_cookie("b", "2")
        return response

    @put.undo
    def remove(result, tx):
        tx.execute(ACT, ["remove", ""])
        return JSONResponse({"why": "It is in use."}, 423)

    async with calling(service) as c:
        assert c.operations["put"] == {"method": "PUT", "path": "/files/{name}", "body": "form"}
        for name, status in {"a/b": 201, "raised": 402, "returned": 409, "stream": 500}.items():
            how = {"data": {"tags": "3"}, "headers": keyed(name, **{"X-By": "me"})}
            first, again = [await c.client.put(f"/files/{name}", **how) for _ in range(2)]
            assert (first.status_code, again.status_code) == (status, status)
            assert again.content == first.content
            cookies = first.headers.get_list("set-cookie")
            assert len(cookies) == (2 if status in (201, 409) else 0)
            lasting = [pair for pair in first.headers.raw if pair[0] != b"set-cookie"]
            assert again.headers.raw == [*lasting, (b"idempotent-replayed", b"true")]
        assert sql(url, "SELECT key FROM onceward_kit.calls WHERE reply ~ 'cookie'") == []
        # Its own error could be a proxy's, so it takes a lookup to prove the refusal.
        assert (await c.send("put", "returned", name="returned", tags=3))[0] == "unknown"
        assert (await c.find("put", "lookup", "returned"))[0] == "refused for good"
        assert (await c.follow("put", "undo", "u", "a/b"))[1]["status"] == 423
    assert sql(url, "SELECT what FROM acts") == [("a/b [3] 1 me",)]


async def test_keys_belong_to_their_caller_and_the_rest_goes_to_the_app(url):
    events = []

    @contextlib.asynccontextmanager
    async def lifespan(_):
        events.append("up")
        yield
        events.append("down")

    async def account(request):
        return request.headers.get("x-account")

    app = FastAPI(lifespan=lifespan)
    app.get("/health")(lambda: "fine")
    service = kit.Service(kit.Barrier("shop", url), app, caller=account)
    service.write("POST", "/notes")(kit_server.add_note).undo(kit_server.remove_note)

    async with calling(service) as c:
        assert (await c.client.get("/health")).json() == "fine"
        assert (await c.send("add_note", "k", text="hi"))[1]["status"] == 401
        assert (await c.find("add_note", "void", "k"))[0] == "unknown"
        c.client.headers["x-account"] = "first"
        await c.send("add_note", "k", text="hi")
        await c.send("add_note", "mine", text="hi")
        c.client.headers["x-account"] = "second"
        assert (await c.find("add_note", "lookup", "k"))[0] == "absent"
        assert (await c.follow("add_note", "undo", "u", "mine"))[0] == "refused for good"
        assert (await c.send("add_note", "k", text="other"))[1]["json"]["id"] == 3
    assert (acts(url), events) == (["add_note"] * 3, ["up", "down"])


async def test_an_app_with_no_lifespan_can_be_wrapped(url):
    async def app(scope, receive, send):
        assert scope["type"] == "http"

    async with calling(kit.Service(kit.Barrier("shop", url), app, caller=str)) as c:
        assert set(c.operations) == {"barrier_status", "barrier_void"}


def test_a_service_needs_no_mcp_package():
    code = """
import sys
sys.modules["mcp"] = sys.modules["mcp_types"] = None
from onceward import kit
kit.Service(kit.Barrier("shop", "postgresql:///shop"), caller=str)
print("made")
kit.Server
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "made\n"
    assert "pip install" in done.stderr and " 'mcp<" in done.stderr


async def test_an_mcp_call_with_no_key_is_new_each_time(url):
    async with calling(kit_server.build("mcp", url)) as c:
        replies = [(await c.send("add_note", None, text="hi"))[1] for _ in range(2)]
        assert [reply["json"]["id"] for reply in replies] == [1, 2]
        assert (await c.follow("add_note", "undo", None, replies[0]["_meta"]["onceward/key"]))[
            0
        ] == "confirmed"
        for key in (7, "", "\0", "x" * 256, ["k"]):
            assert (await c.send("add_note", key, text="hi"))[0] == "refused"
    assert sql(url, "SELECT id FROM notes") == [(2,)]


async def test_an_mcp_handler_has_the_sdks_context_results_and_errors(url):
    server = kit.Server(kit.Barrier("shop", url), log_level=None)

    @server.write(title="Say", contract={"resource": "args.how"})
    async def say(how: str, tx: "Unresolvable", ctx: Context) -> CallToolResult:  # noqa: F821
        """Says it."""
        await tx.execute(ACT, ["say", ctx.request_context.meta["onceward/key"]])
        if how == "raise":
            raise ToolError("Not so.")
        return CallToolResult(content=[TextContent(text="Not so.")], is_error=how == "error")

    @server.read()
    def sneak(tx) -> None:
        tx.execute(ACT, ["sneak", ""])

    @server.tool()
    def plain() -> int:
        return 1

    async with calling(server) as c:
        listed = {tool.name: tool for tool in await server.list_tools()}["say"]
        assert (listed.title, listed.description) == ("Say", "Says it.")
        assert list(listed.input_schema["properties"]) == ["how"]
        assert c.contracts["say"].resource == "args.how" and "plain" not in c.contracts
        for how in ("raise", "error", "fine"):
            seen, reply = await c.send("say", how, how=how)
            assert (seen, reply["text"]) == (
                "confirmed" if how == "fine" else "refused for good",
                "Not so.",
            )
            assert (await c.find("say", "lookup", how))[1]["content"] == reply["content"]
        assert (await c.raw("sneak", None, {}))["isError"]
        assert await c.data("plain") == {"result": 1}
    assert sql(url, "SELECT what FROM acts") == [("fine",)]


async def test_mcp_keys_belong_to_the_principal_and_outlast_its_token(url):
    server = kit_server.build("mcp", url)

    async def as_(subject, token, tool, /, **arguments):
        access = AccessToken(token=token, client_id="app", scopes=[], subject=subject)
        auth_context_var.set(AuthenticatedUser(access))
        return await server.call_tool(tool, arguments)

    async with server._front.barrier:
        key = (await as_("first", "old", "add_note", text="hi")).meta["onceward/key"]
        for subject, outcome in (("first", "done"), ("second", "absent")):
            found = await as_(subject, "new", "barrier_status", tool="add_note", key=key)
            assert found.structured_content["outcome"] == outcome
    # As the first release stored it. Never change this.
    assert sql(url, "SELECT caller FROM onceward_kit.calls") == [
        ("ae26c286f06c169d3ab2bdc06ca1b3dc",)
    ]


def test_mistakes_in_declarations_are_named(protocol):
    def no_tx(text: str): ...
    def starred(tx, *texts): ...
    def barrier_void(tx): ...
    def fine(tx, text: str): ...

    bench = Bench(protocol, NOWHERE)
    mistakes = {
        "named tx": lambda: bench.write(no_tx),
        "given by name": lambda: bench.write(starred),
        "already a tool": lambda: bench.write(barrier_void),
        "not a parameter": lambda: bench.write(fine, key="order"),
        "but not settles_in": lambda: bench.write(fine, contract={"settles_in": 1}),
        "at resource": lambda: bench.write(fine, contract={"resource": "text"}),
        "no option keys": lambda: bench.write(fine, keys="text"),
        "more than zero": lambda: bench.write(fine, expires_in=0),
        "ASCII letters": lambda: bench.write(fine, name="it's"),
        "@app.workflow": lambda: bench.workflow(fine),
        "cannot have this cancel": lambda: bench.write(fine).cancel(fine),
        "needs the URL": lambda: kit.Barrier("shop", ""),
        "connections": lambda: kit.Barrier("shop", NOWHERE, connections=0),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(ow.Invalid, match=words):
            mistake()


async def test_a_reservation_with_no_cancel_does_not_start():
    bench = Bench("http", NOWHERE)
    bench.write(kit_server.hold_seat, expires_in=60).confirm(kit_server.sell_seat)
    async with living(bench.served) as started:
        assert started["type"] == "lifespan.startup.failed"
        assert "a reservation has expires_in, confirm and cancel" in started["message"]
