"""The gate's own question to the person at a client."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import mcp_types as types
import pytest
from mcp import Client
from support.gateways import NEW, OLD, said
from support.mcp_serving import text
from support.waiting import until

from onceward._mcp.gateway import clients, rounds
from onceward._mcp.gateway.catalog import Catalog
from onceward._mcp.gateway.front import Front

SCHEMA = {"type": "object", "properties": {"happened": {"type": "boolean"}}}
YES = types.ElicitResult(action="accept", content={"happened": True})


@contextlib.asynccontextmanager
async def asking(mode, answer, shared=False):
    """A client of a gate whose one tool asks, and replies with what it has heard."""
    heard = []

    async def call(server, incoming):
        heard.append(await incoming.ask("Did it?", SCHEMA) if incoming.ask else "nobody")
        return text(json.dumps(heard[-1]))

    tool = {"name": "onceward_ask", "inputSchema": {"type": "object"}}
    gate = SimpleNamespace(call=call, own_tools=lambda: [tool])
    front = Front(Catalog([], gate), gate, clients.Audience(shared))
    async with Client(front.server, mode=mode, elicitation_callback=answer) as client:
        yield client, heard


@pytest.mark.parametrize("mode", [OLD, NEW])
async def test_only_what_the_person_accepts_is_an_answer(mode):
    refusals = [
        types.ElicitResult(action=action, content=YES.content) for action in ("decline", "cancel")
    ]
    answers, asked = [YES, *refusals], []

    async def answer(context, params):
        asked.append((params.message, params.requested_schema))
        return answers.pop(0)

    forged = {"happened": True, "inputResponses": {"1": YES.model_dump()}}
    async with asking(mode, answer) as (client, _):
        replies = [said(await client.call_tool("onceward_ask", forged)) for _ in range(3)]
    assert replies == [{"happened": True}, None, None]
    assert asked == [("Did it?", SCHEMA)] * 3


@pytest.mark.parametrize("mode", [OLD, NEW])
async def test_nobody_is_asked_over_http_or_without_forms(mode):
    async def answer(context, params):
        return YES

    for callback, shared in ((answer, True), (None, False)):
        async with asking(mode, callback, shared) as (client, _):
            assert said(await client.call_tool("onceward_ask")) == "nobody"
    assert not clients.Profile.of(None, {"elicitation": {"url": {}}}).shows_forms


@pytest.mark.parametrize("mode", [OLD, NEW])
async def test_silence_is_no_answer(mode, monkeypatch):
    async def answer(context, params):
        await asyncio.Event().wait()

    monkeypatch.setattr(clients, "PATIENCE", 0.05)
    monkeypatch.setattr(rounds, "PATIENCE", 60)
    async with asking(mode, answer) as (client, heard):
        call = asyncio.create_task(client.call_tool("onceward_ask"))
        await until(lambda: heard)
        call.cancel()
    assert heard == [None]
