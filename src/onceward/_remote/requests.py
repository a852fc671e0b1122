"""Serves each request of an agent's by the call that a local program would make."""

import asyncio
import dataclasses
import math
import shlex
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from .._app import tenants
from .._app.execute.calling import Script, play_async
from .._app.results import Missing
from .._app.scope import InHandler, scope
from .._app.tool import Declared
from .._core.effect.state import BARE
from .._core.errors import Error, Invalid, Refused
from .._core.messaging.message import checked_destination
from .._core.records.identity import Guess
from .._core.records.types import Json
from .._core.workflow.failures import Unusable
from .._runtime.ports import Call, Caller, Unkept
from .._tasks import Tasks
from . import shapes, tools
from .app import RemoteApp
from .arguments import Given
from .models import RemoteGuard
from .orders import Orders
from .scopes import serving


class Requests:
    """`transactions` are those that its producer's handlers may have open at the site."""

    def __init__(self, app: RemoteApp, orders: Orders, transactions: asyncio.Semaphore) -> None:
        self._app, self._orders, self._transactions = app, orders, transactions
        self._joined: dict[object, asyncio.Event] = {}  # set for each handler that has one
        self._tasks = Tasks()
        self._news: set[asyncio.Task[None]] = set()  # of earlier calls, on its way to the ledger
        guard = RemoteGuard(app)
        self.ops: dict[str, tuple[type[shapes.Request], Callable[[Any], Awaitable[Json]]]] = {
            "declare": (shapes.Declaring, self._declare),
            "call": (shapes.Call, self._call),
            "stage": (shapes.Call, self._stage),
            "step": (shapes.Call, self._step),
            "workflow": (shapes.Running, self._workflow),
            "start": (shapes.Starting, self._start),
            "begin": (shapes.Beginning, self._begin),
            "sleep": (shapes.Timed, lambda asked: app.sleep(_when(asked))),
            "receive": (shapes.Receiving, lambda asked: app.receive(asked.name, _when(asked))),
            "signal": (shapes.Signalling, self._signal),
            "result": (shapes.Awaiting, lambda asked: app.result(asked.workflow_id, asked.seconds)),
            "depend_on": (shapes.Awaiting, self._depend_on),
            "version": (shapes.Request, self._version),
            "send": (shapes.Sending, self._send),
            "ask": (shapes.Asking, self._ask),
            "status": (shapes.Naming, self._status),
            "holds": (shapes.Request, self._holds),
            "model_call": (shapes.ModelCall, lambda asked: guard.model_call(asked, _given(asked))),
            "allow_repeat": (shapes.Repeating, guard.on_repeat),
            "reminder": (shapes.Placed, guard.on_reminder),
            "finish": (shapes.Placed, guard.on_finish),
        }

    async def _declare(self, asked: shapes.Declaring) -> None:
        self._app.declare(asked.declaration)

    def _tool(self, asked: shapes.Call) -> Any:
        function = self._app.function("tool", asked.name)
        function._declared.signature.require_declared_key(asked.key)
        if asked.name in self._app.model_terms:
            raise Invalid(f"{asked.name} is a framework's tool, which only its model calls.")
        return function

    async def _call(self, asked: shapes.Call) -> Json:
        function = self._tool(asked)
        if (
            asked.within is not None
            or asked.key is not None
            or function._declared.contract.read_only
        ):
            return _usable(asked.name, await function(_given(asked)))
        await self.catch_up()
        return _usable(asked.name, await play_async(self._alone(function._declared, asked)))

    def _alone(self, tool: Declared, asked: shapes.Call) -> Script[Any]:
        """A call with no key, which the same call joins until its agent has had the answer."""
        call: Call = tool._request((_given(asked),), {}, None)
        call.is_distant, pending = True, serving.get()
        try:
            value = yield from tool._answer(call, None)
            _usable(asked.name, value)
        except Error as error:
            if not isinstance(error, Refused | Unusable):
                raise
            value = error
        if call.member and call.effect_id:
            pending.more["receipt"] = f"{call.effect_id} {call.member.removeprefix(BARE)}"
        if isinstance(value, Error):
            raise value
        return value

    def heard(self, receipt: str) -> None:
        effect_id, _, member = receipt.partition(" ")
        caller = Caller()
        caller.patience = math.inf  # or the next call could overtake it, and join the last
        self._tell(self._app._session().heard(caller, effect_id, BARE + member))

    def late(self, late: shapes.Late) -> None:
        effect_id, _, number = late.attempt.partition("#")
        self._tell(self._app.host.report(effect_id, int(number), tools.reply_in(late)))

    def _tell(self, command: Awaitable[object]) -> None:
        async def tell() -> None:
            await command

        self._news.add(task := self._tasks.spawn(tell()))
        task.add_done_callback(self._news.discard)

    async def catch_up(self) -> None:
        if self._news:
            await asyncio.wait(self._news)

    async def _stage(self, asked: shapes.Call) -> Json:
        return _usable(
            f"The quote of {asked.name}", await self._tool(asked).on_commit(_given(asked))
        )

    async def _step(self, asked: shapes.Call) -> Json:
        return await self._app.function("step", asked.name)(
            Given(asked.args, defaulted=asked.defaulted)
        )

    def _opening(self, asked: shapes.Call) -> tuple[Any, Given]:
        function = self._app.function("workflow", asked.name)
        function._declared.arguments.require_declared_key(asked.key)
        token = _key(asked, None)
        return function, _given(asked)._replace(
            key=[token] if asked.key is None and token else asked.key
        )

    async def _workflow(self, asked: shapes.Running) -> Json:
        function, given = self._opening(asked)
        return await (function.retry if asked.retry else function)(given)

    async def _start(self, asked: shapes.Starting) -> Json:
        (function, given), when = self._opening(asked), _when(asked)
        await self._join()
        return await (function.start(given) if when is None else function.start_after(when, given))

    async def _begin(self, asked: shapes.Beginning) -> None:
        terms = asked.model_dump(include={"deadline", "require", "on_unsafe"})
        async with self._app.begin(asked.workflow_id, **terms) as block:
            _, done = await self._orders.run("block")
            if done.suspend:
                block.suspend()

    async def _signal(self, asked: shapes.Signalling) -> None:
        await self._join()
        await self._app.signal(asked.workflow_id, asked.name, asked.payload, _key(asked, asked.key))

    async def _depend_on(self, asked: shapes.Awaiting) -> None:
        wait = {} if asked.seconds is None else {"wait": asked.seconds}
        await self._app.depend_on(asked.workflow_id, **wait)

    async def _version(self, asked: shapes.Request) -> int:
        return self._app.version()

    async def _send(self, asked: shapes.Sending) -> Json:
        self._require_sender(asked.destination)
        await self._join()
        key = _key(asked, asked.key)
        return await self._app.send(
            asked.destination, asked.payload, key=key, ordered=asked.ordered
        )

    async def _ask(self, asked: shapes.Asking) -> Json:
        self._require_sender(asked.destination)
        key = _key(asked, asked.key)
        return await self._app.ask(asked.destination, asked.payload, key=key, timeout=asked.seconds)

    def _require_sender(self, destination: str) -> None:
        """It is no refusal, for which a workflow would be undone."""
        producer = self._app.producer
        if checked_destination(destination) not in producer.sends_to:
            allow = ["onceward", "producers", "allow", producer.name]
            allow += [f"--send-to={name}" for name in (*producer.sends_to, destination)]
            allow += [f"--read={name}" for name in producer.reads]
            raise Invalid(
                f"{producer.name} may not send to {destination}. Nothing was sent. "
                f"The site allows it with `{shlex.join(allow)}`."
            )

    async def _join(self) -> None:
        """A handler's message, signal or start opens a transaction, and those are few."""
        if not isinstance(inside := scope.get(), InHandler):
            return
        handling, has_turn = inside.handling, asyncio.Event()

        async def keep() -> None:
            async with self._transactions:
                has_turn.set()
                while handling.job.task and not handling.job.task.done():
                    await asyncio.wait([handling.job.task])

        if handling not in self._joined:
            self._joined[handling] = has_turn
            self._tasks.spawn(keep()).add_done_callback(lambda _: self._joined.pop(handling))
        await self._joined[handling].wait()

    async def _status(self, asked: shapes.Naming) -> Json:
        """Unlike an operator's, it knows no messages, which may be another's."""
        tenants.require_own(asked.workflow_id)
        return dataclasses.asdict(await self._app._session().status(asked.workflow_id))

    async def _holds(self, asked: shapes.Request) -> Json:
        return list(map(dataclasses.asdict, await self._app.holds()))


def _given(asked: shapes.Call) -> Given:
    formers = [Guess(text) if is_guess else text for text, is_guess in asked.former_keys.items()]
    terms = asked.owner, asked.resource, asked.approval
    return Given(asked.args, asked.key, *terms, asked.defaulted, formers)


def _key(asked: shapes.Request, own: str | int | None) -> str | int | None:
    """A request that the agent makes by itself may be made again, in its next session."""
    return asked.token if own is None and asked.within is None else own


def _when(asked: shapes.Timed) -> Any:
    return asked.seconds if asked.time is None else datetime.fromtimestamp(asked.time, UTC)


def _usable(what: str, value: Any) -> Json:
    if type(value) is Missing:
        bool(value)  # the agent could not tell it from a result, so it waits for that
    if isinstance(value, Unkept):
        raise Unusable(f"{what} has ended, but its result could not be stored: {value.why}.")
    return value
