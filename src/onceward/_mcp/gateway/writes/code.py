"""A server's tool as the runtime calls it. Its requests are made on the gateway's event loop."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any

from mcp_types.methods import is_input_required

from ...._app.execute.executors import Job, Origin
from ...._app.execute.runner import Runner, serving
from ...._app.values.codec import Codec
from ...._contracts.calls import Calls, scope_of
from ...._contracts.expressions import Scope
from ...._contracts.format import KEY, Sending, Sequel, Undo
from ...._core.dedup.dedup import is_business_key
from ...._core.effect.contract import Contract
from ...._core.effect.evidence import Reply
from ...._core.effect.no_result import of_error
from ...._core.errors import NotSent
from ...._core.records.identity import effect_id_in
from ...._core.records.types import Json
from ...._runtime.ports import Caller, Cancel, Order
from ...._runtime.session import Session
from ..ongoing import ongoing
from ..ports import Send
from .catalog import Catalog, Tool
from .order import Turn, Turns

MAX_BYTES = 8 << 20  # of a write's arguments, and of what is kept of its reply

_RESULT = Codec("The result", Any, MAX_BYTES, replayed=False)


class Live:
    """What a client's own call brings. A write that is sent again later goes without."""

    reply: Json = None  # the server's latest

    def __init__(self, send: Send, meta: dict[str, Json], undoable: bool) -> None:
        self.send = send
        self.meta = meta
        self.undoable = undoable


class _Attempt:
    """One attempt at a write, through all of its rounds. It is the `Ongoing` of its request."""

    rejected = False

    def __init__(
        self,
        order: Order,
        host: Runner,
        turn: Turn,
        timeout: float,
        enter: Callable[[], Awaitable[None]],
    ) -> None:
        self._extension, self._host, self._timeout = order.extension, host, timeout
        self._turn, self._enter = turn, enter
        self._lease = host.bus.lease
        self._epoch, self._began = self._lease.epoch, self._lease.elapsed()

    def require_timely(self) -> None:
        lease = self._lease
        if not (lease.holds(self._epoch) and lease.elapsed() < self._began + self._timeout):
            raise NotSent("the reads before it outlasted its timeout, or its worker's lease")

    def note_progress(self) -> None:
        if self._extension:
            self._extension.note_progress()

    def note_rejection(self) -> None:
        self.rejected = True

    async def pause(self) -> None:
        await self._set_idle(True)
        self._turn.give_up()

    async def resume(self) -> None:
        await self._turn.take()
        await self._enter()
        self._began = self._lease.elapsed()
        await self._set_idle(False)
        self.require_timely()

    async def _set_idle(self, idle: bool) -> None:
        extension, caller = self._extension, Caller()
        caller.patience = max(caller.patience, self._timeout)
        if extension is None or not await Session(self._host).set_idle(caller, extension, idle):
            raise NotSent("the attempt has been given up")


class Code:
    """A tool, or with a `sequel` its undo or its confirm."""

    def __init__(
        self,
        catalog: Catalog,
        turns: Turns,
        tool: Tool,
        contract: Contract,
        sequel: Sequel | None = None,
    ) -> None:
        self.contract = contract
        self.undo_code = None
        if contract.undo:
            undo = tool.terms.undo or tool.terms.cancel
            self.undo_code = Code(catalog, turns, tool, contract.undo, undo)
        self._catalog = catalog
        self._turns = turns
        self._tool = tool
        self._sequel = sequel
        self._terms: Sending = sequel or tool.terms
        self._loop = asyncio.get_running_loop()
        self._origin = Origin(self._loop, Context())

    def can(self, hook: str, live: Any) -> bool:
        return hook == "send" or bool(getattr(self.contract, hook))

    def start(self, order: Order, done: Callable[[Reply, Any], None]) -> Cancel:
        host, turn = serving.host, Turn(self._turns, self._tool.terms.parallel)

        def work() -> Awaitable[Reply]:
            return self._write(order, job, host, turn) if is_write else self._ask(order)

        def ended(reply: Reply | None, error: BaseException | None) -> None:
            reply = _storable(reply) if reply else of_error(error or NotSent())
            if reply.seen == "unknown" and is_write and not job.started:
                reply = Reply("not_sent", reply.note)
            host.mailbox.post(done, reply, reply.result or error)

        is_write = order.hook == "send" and not self.contract.read_only
        job = Job(work, ended)
        host.places.start(job, True, self._origin)
        # A write is left to run past its timeout, since its late reply is proof.
        return functools.partial(self._end, turn) if is_write else job.cancel

    def _end(self, turn: Turn) -> None:
        """One that hangs keeps the others waiting only for its timeout."""
        with contextlib.suppress(RuntimeError):  # the gateway's loop has closed
            self._loop.call_soon_threadsafe(turn.end)

    async def _write(self, order: Order, job: Job, host: Runner, turn: Turn) -> Reply:
        server, tool, scope = self._catalog.fronted.server, self._tool, self._scope(order)
        live: Live | None = None if self._sequel else order.live

        async def call(name: str, arguments: dict[str, Json], id: str | None) -> Json:
            if id is None:
                return await self._read(name, arguments, id)
            await self._require_fit()
            attempt.require_timely()
            job.started, token = True, ongoing.set(attempt)
            try:
                if live is None:
                    return await server.call(name, arguments, {KEY: id})
                live.reply = None
                reply = await live.send(arguments, {**live.meta, KEY: id})
            finally:
                ongoing.reset(token)
            live.reply = None if is_input_required(reply) else reply
            return reply

        async def enter(noted: bool = False) -> None:
            await self._require_fit()
            if not noted:
                entry = tool.entry(order.args, None, None)
                if self._sequel:
                    entry = entry._replace(fingerprint="", token="", tool="")
                await self._turns.note(effect_id_in(order.sent_id) or "", entry)

        try:
            await turn.take()
            await enter(noted=bool(live and order.with_intent))
            attempt = _Attempt(order, host, turn, self.contract.timeout, enter)
            if not order.may_start():
                raise NotSent(
                    "its server or the ledger was slow to answer, or the gateway was stopping"
                )
            if self._sequel:
                return await Calls(call).sequel(self._sequel, scope)
            # A read before a repeat could show what an earlier attempt has done.
            undoable = (live is None or live.undoable) and order.untouched
            reply = await Calls(call).write(tool.name, tool.terms, scope, undoable)
        finally:
            turn.end()
        if reply.seen == "uncertain" and attempt.rejected:
            return reply._replace(seen="refused")
        if reply.seen == "uncertain" and is_business_key(order.key):
            return Reply("unknown", reply.note)  # its key must not be free for a second effect
        return reply

    async def _read(self, name: str, arguments: dict[str, Json], id: str | None) -> Json:
        await self._require_fit()
        return await self._catalog.fronted.server.call(name, arguments, {})

    async def _ask(self, order: Order) -> Reply:
        terms, scope, calls, live = self._terms, self._scope(order), Calls(self._read), order.live
        order.may_start()
        if order.hook == "send" and live:
            live.reply = await live.send(order.args, live.meta)
            return Reply("confirmed")
        if order.hook == "quote" and (quote := self._tool.terms.quote):
            return Reply("confirmed", result={"reply": await calls.read(quote, scope)})
        if order.hook == "verify" and isinstance(terms, Undo) and terms.verify:
            return await calls.verify(terms.verify, scope)
        return await calls.find(getattr(terms, order.hook), scope)

    def _scope(self, order: Order) -> Scope:
        if self._sequel is None:
            return scope_of(order.args, order.sent_id)
        if order.undoes is None:
            return scope_of(order.args["args"], order.sent_id, order.args["reservation"])
        return scope_of(order.args, order.sent_id, order.undoes.result)

    async def _require_fit(self) -> None:
        """A server that has been restarted may be another version."""
        await self._catalog.fronted.server.ready()
        now = self._catalog.tools.get(self._tool.name)
        if now is None:
            raise NotSent(f"the server no longer has {self._tool.name}")
        if now is not self._tool and now.terms != self._tool.terms:
            raise NotSent(f"the contract of {self._tool.name} has just changed")
        if now.choice.misfit:
            raise NotSent(now.choice.misfit)


def _storable(reply: Reply) -> Reply:
    """Whatever is left out, the client that made the call still gets the whole reply."""
    if reply.result is None:
        return reply
    if reply.seen in ("refused", "uncertain"):
        return reply._replace(result=None, error=_RESULT.try_store(reply.result["reply"])[0])
    if reply.seen != "confirmed":
        return reply._replace(result=None)
    stored, why = _RESULT.try_store(reply.result)
    if why:
        stored = {"sent_as": reply.result.get("sent_as")}
    return reply._replace(result=stored)


def codes(catalog: Catalog, turns: Turns) -> dict[str, Code]:
    """By the names that the runtime knows them by."""
    found = []
    for tool in catalog.tools.values():
        if tool.choice.misfit or tool.terms.hidden:
            continue
        found.append(Code(catalog, turns, tool, tool.contract))
        if tool.contract.confirm:
            found.append(Code(catalog, turns, tool, tool.contract.confirm, tool.terms.confirm))
    return {code.contract.tool: code for code in found}
