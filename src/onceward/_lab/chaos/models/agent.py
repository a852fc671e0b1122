"""An agent's process: Pydantic AI with the adapter. Its model and its saved state are in the rig.

Each line of its input is the model's next response, or a cancel. It answers each response with the
tool's result, and with the history to resume from.
"""

import asyncio
import json
import os
import socket
from typing import Any

from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ModelRetry, Tool
from pydantic_ai import messages as m
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import UsageLimits

import onceward as ow

from ....integrations.pydantic_ai import Onceward
from .clients import LONGEST_LINE, Brief
from .model import Reply
from .plan import LEASE, SETTLES_IN, TIMEOUT, WAIT
from .shop import WRITES, Fault, Shop

RETRIES = 100  # the model decides when to give up, and not the framework


def main(brief: Brief) -> None:
    asyncio.run(_Host(brief).serve())
    os._exit(0)  # as an app does that is restarted without waiting for its tools


def _tool(name: str, shop: Shop, guarded: bool) -> Tool[None]:
    async def write(order: str, note: str, idempotency_key: str = "") -> str | None:
        id = ow.current().effect_id if guarded else ""
        request = await asyncio.to_thread(shop.write, f"{name} {order}", id)
        if request.fault in (Fault.ERRS_AFTER, Fault.ERRS_BEFORE):
            raise ModelRetry("upstream timed out")
        if request.fault in (Fault.DIES_AFTER, Fault.DIES_BEFORE):
            raise ConnectionResetError("the provider closed the connection")
        if request.fault:
            await asyncio.Event().wait()
        return request.receipt

    return Tool(write, name=name, timeout=TIMEOUT, max_retries=RETRIES)


def _guard(brief: Brief, shop: Shop) -> Onceward:
    def find() -> object:
        return shop.find(ow.current().effect_id) or ow.ABSENT

    lookup = {"lookup": find, "settles_in": SETTLES_IN, "wait": WAIT}
    contracts: dict[str, dict[str, Any]] = {
        "charge": {"key": "order", **lookup},
        "ship": {"key": "order", "wait": WAIT},
        "mail": lookup,
    }
    return Onceward(ow.App(brief.app, lease=LEASE), contracts if brief.door.contract else None)


class _Host:
    def __init__(self, brief: Brief) -> None:
        shop, self._name = Shop(brief.folder), brief.name
        self._agent: Agent[None, Any] = Agent(
            FunctionModel(self._respond),
            tools=[_tool(name, shop, bool(brief.url)) for name in WRITES],
            capabilities=[_guard(brief, shop)] if brief.url else [],
            output_type=[str, DeferredToolRequests],
        )
        self._responses: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self._awaited: int | None = None  # the response whose result is due

    async def serve(self) -> None:
        rig = socket.socket(fileno=0)
        lines, self._rig = await asyncio.open_connection(sock=rig, limit=LONGEST_LINE)
        run: asyncio.Task[None] | None = None
        async for line in lines:
            if (message := json.loads(line)).get("cancel"):
                if run and run.cancel():
                    await asyncio.wait([run])
            elif run and not run.done():
                self._responses.put_nowait(message)
            else:
                run = asyncio.create_task(self._run(message))

    async def _run(self, message: dict[str, Any]) -> None:
        self._responses, self._awaited, answers = asyncio.Queue(), None, None
        if paused := message.get("paused"):
            self._awaited, answers = message["id"], DeferredToolResults(approvals={paused: True})
        else:
            self._responses.put_nowait(message)
        try:
            result = await self._agent.run(
                message["prompt"],
                message_history=m.ModelMessagesTypeAdapter.validate_python(message["history"]),
                deferred_tool_results=answers,
                conversation_id=self._name,
                usage_limits=UsageLimits(request_limit=None),
            )
        except Exception as error:
            self._awaited = self._awaited or message["id"]
            return self._answer(Reply(f"{type(error).__name__}: {error}"), None)
        if isinstance(waiting := result.output, DeferredToolRequests):
            id = waiting.approvals[0].tool_call_id
            text = waiting.metadata[id]["onceward"]["message"]
            return self._answer(Reply(text, held=True), result.all_messages(), id)
        self._answer(Reply(result.output, False), result.all_messages())

    async def _respond(self, history: list[m.ModelMessage], _: object) -> m.ModelResponse:
        for part in history[-1].parts if self._awaited else ():
            if isinstance(part, m.RetryPromptPart):
                self._answer(Reply(part.model_response()), history)
            elif isinstance(part, m.ToolReturnPart):
                self._answer(Reply(str(part.content), part.outcome != "success"), history)
        message = await self._responses.get()
        self._awaited = message["id"]
        call = message["call"]
        return m.ModelResponse([m.ToolCallPart(*call) if call else m.TextPart("That is all.")])

    def _answer(self, reply: Reply, history: Any, paused: str | None = None) -> None:
        saved = history and m.ModelMessagesTypeAdapter.dump_python(history, mode="json")
        answer = {"id": self._awaited, "reply": reply, "history": saved, "paused": paused}
        self._rig.write(json.dumps(answer).encode() + b"\n")
