"""The app of an agent that has a credential, and no access to the database."""

import asyncio
import functools
import os
import ssl
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, Literal, ParamSpec, Self, TypeVar, Unpack, overload

from pydantic import TypeAdapter

from ... import _settings
from ..._app.declare.signature import KeySpec, Signature
from ..._app.declare.tool_options import CallTerms, contract_of
from ..._app.declare.tool_types import Duration, Tool, ToolOptions
from ..._app.declare.version import Version
from ..._app.inbox import Message, is_function_of
from ..._app.tenants import TenantSpec
from ..._app.values.codec import Codec
from ..._app.waiting import When
from ..._app.workflow import Workflow
from ..._core.effect.contract import seconds
from ..._core.errors import Invalid, Misconfigured, NotSent
from ..._core.messaging.wire import MAX_VALUE
from ..._core.records.identity import checked_name
from ..._core.records.types import Json
from ..._core.safety.holds import Hold
from ..._core.workflow.schedule import Cron
from ..._runtime.session import Status
from .._credential import CredentialFile
from .._link import Link, checked_url
from .block import Block
from .declared import RemoteStep, RemoteTool, RemoteWorkflow, checked, restored, returned, timed
from .line import Line
from .orders import Code, Order, order_of

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
Names = str | Sequence[str]
OnUnsafe = Literal["raise", "hold"]


class App:
    """As `onceward.App`, for async code on one event loop. Its site applies the rules.

    The site is at `url`, else at $ONCEWARD_URL. `credential`, or else $ONCEWARD_CREDENTIAL, is the
    file that `onceward producers add` wrote. A caller waits `patience` for a site that is away.
    """

    def __init__(
        self,
        name: str,
        *,
        url: str | None = None,
        credential: str | os.PathLike[str] | None = None,
        lease: Duration = 10,
        patience: Duration = 30,
        tls: ssl.SSLContext | None = None,
        plaintext: bool = False,
    ) -> None:
        self.name = checked_name("an app", name)
        url, credential = url or _settings.site_url(), credential or _settings.credential_path()
        if not (url and credential):
            raise Misconfigured(
                "A remote app needs url= and credential=, or ONCEWARD_URL and ONCEWARD_CREDENTIAL. "
                "To try it on this machine, put `onceward dev --` before its command."
            )
        checked_url(url, plaintext)
        self._lease, self._patience = seconds("lease", lease), seconds("patience", patience)
        self._new_link = functools.partial(Link, url, tls, plaintext, self._patience)
        self._credential = CredentialFile(credential)
        self._max_bytes = MAX_VALUE
        self._payloads = Codec("The payload", Any, MAX_VALUE, replayed=False)
        self._signals = Codec("The payload", Any, MAX_VALUE)
        self._version = Version()
        self._tools: dict[str, Any] = {}
        self._workflows: dict[str, RemoteWorkflow] = {}
        self._declared: dict[tuple[str, str], Any] = {}  # by kind and name
        self._sent: set[object] = set()  # those of them that a site has been told of
        self._running: Line | None = None

    @overload
    def tool(self, function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
    @overload
    def tool(self, /, **options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
    def tool(self, function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
        """Declares a function with a side effect. The options are its provider's contract."""
        if function is None:
            return functools.partial(self.tool, **options)
        contract = contract_of(function, options, ToolOptions)
        given = options.get("key"), options.get("omit", ()), MAX_VALUE, options.get("secret", ())
        signature = checked(Signature(contract.tool, function, *given), function)
        owner: Any = self
        declared = RemoteTool(owner, function, contract, signature, CallTerms(signature, options))
        declared.tenant = options.get("tenant")
        self._tools[contract.tool] = self._register("tool", contract.tool, declared)
        return declared.public()

    def _add_tool(self, confirm: object) -> None:
        """A confirm is declared with its reservation."""

    @overload
    def workflow(self, function: Callable[P, R], /) -> Workflow[P, R]: ...
    @overload
    def workflow(
        self,
        /,
        *,
        key: KeySpec = None,
        name: str | None = None,
        secret: Names = (),
        tenant: TenantSpec = None,
        version: int = 1,
        schedule: str | Cron | None = None,
        require: Sequence[str] = (),
        on_unsafe: OnUnsafe = "raise",
    ) -> Callable[[Callable[P, R]], Workflow[P, R]]: ...
    def workflow(self, function: Any = None, /, **options: Any) -> Any:
        """Declares a function whose effects commit or abort together. It may be run again."""
        return (
            self._workflow(function, **options)
            if function
            else functools.partial(self._workflow, **options)
        )

    def _workflow(
        self,
        function: Any,
        *,
        key: KeySpec = None,
        name: str | None = None,
        secret: Names = (),
        tenant: TenantSpec = None,
        version: int = 1,
        schedule: str | Cron | None = None,
        require: Sequence[str] = (),
        on_unsafe: OnUnsafe = "raise",
    ) -> Any:
        name = checked_name("a workflow", name or getattr(function, "__name__", ""))
        terms = _policy(require, on_unsafe) | {"version": version, "schedule": schedule}
        if isinstance(schedule, Cron):
            terms |= {"schedule": schedule.expression, "timezone": str(schedule.timezone)}
        signature = Signature(name, function, key, (), MAX_VALUE, secret)
        owner: Any = self
        declared = RemoteWorkflow(owner, function, signature, tenant, terms)
        self._version.add(function)
        self._workflows[name] = self._register("workflow", name, declared)
        return declared.public()

    @overload
    def step(self, function: F, /) -> F: ...
    @overload
    def step(self, /, *, name: str | None = None, secret: Names = ()) -> Callable[[F], F]: ...
    def step(self, function: Any = None, /, *, name: str | None = None, secret: Names = ()) -> Any:
        """Declares a function with no side effect whose value a workflow records."""
        if function is None:
            return functools.partial(self.step, name=name, secret=secret)
        name = checked_name("a step", name or getattr(function, "__name__", ""))
        owner: Any = self
        step = RemoteStep(owner, function, Signature(name, function, None, (), MAX_VALUE, secret))
        self._version.add(function)
        return self._register("step", name, step).public()

    def inbox(
        self, destination: str, *, concurrency: int = 8, tries: int = 10, timeout: Duration = 30
    ) -> Callable[[F], F]:
        """Declares `handle(message)`. What it returns is the reply to an `ask`."""

        def declare(function: F) -> F:
            terms = {
                "kind": "inbox",
                "name": destination,
                "concurrency": concurrency,
                "tries": tries,
            }
            inbox = _Inbox(function, terms | {"timeout": seconds("timeout", timeout)})
            self._register("inbox", destination, inbox)
            return function

        return declare

    def _register(self, kind: str, name: str, declared: R) -> R:
        if (kind, name) in self._declared:
            raise Invalid(f"This app already has a {kind} named {name}. Give one another name.")
        self._declared[kind, name] = declared
        return declared

    def _require_unsent(self, declared: object, what: str) -> None:
        if declared in self._sent:
            raise Invalid(f"{what} must be declared before the app's next call.")

    def _opening(self) -> dict[str, Json]:
        self._sent = {*self._declared.values()}
        declarations = [one.declaration() for one in self._declared.values()]
        told = {"app": self.name, "lease": self._lease, "version": self._version()}
        return told | {"declarations": declarations, "notes": True}

    def _code_for(self, order: Json) -> Code:
        kind = {"tool": "tool", "handle": "inbox"}.get(order["op"], "workflow")
        declared = self._declared.get((kind, order.get("name")))
        return declared.carry_out if declared else _lacking

    def _line(self) -> Line:
        order_of(self)  # code that has outlived its session opens no other
        line = self._running
        if line is None or line.ended.done():
            limits = self._lease, self._patience
            line = self._running = Line(
                self, self._new_link(), self._credential, *limits, self._opening, self._code_for
            )
        elif line.loop is not asyncio.get_running_loop():
            raise Invalid(f"The app {self.name} is in use on another event loop.")
        if len(self._sent) < len(self._declared):
            for declared in [one for one in self._declared.values() if one not in self._sent]:
                self._sent.add(declared)
                line.declare(declared.declaration())
        return line

    async def __aenter__(self) -> Self:
        """Makes it a worker, which also takes up the work of others, until it is left."""
        try:
            await self._line().opened()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if line := self._running:
            await line.close()
            if self._running is line:
                self._running = None

    def begin(
        self,
        workflow_id: str,
        *,
        deadline: Duration | None = None,
        require: Sequence[str] = (),
        on_unsafe: OnUnsafe = "raise",
    ) -> Block:
        """A workflow as an `async with` block."""
        terms = _policy(require, on_unsafe) | {"deadline": _span("deadline", deadline)}
        return Block(self._line(), workflow_id, terms)

    async def sleep(self, when: When, /) -> None:
        """Waits in a workflow function, for a duration or until a time."""
        await self._line().ask("sleep", **timed("sleep()", when))

    async def receive(self, name: str, timeout: When | None = None) -> Any:
        """Waits in a workflow function for a signal. Gives its payload, or raises TimeoutError."""
        payload = await self._line().ask("receive", name=name, **timed("timeout", timeout))
        return restored(self._signals, payload, f"The signal {name}")

    async def signal(
        self, workflow_id: str, name: str, payload: Any = None, key: str | int | None = None
    ) -> None:
        """Sends a signal to a workflow of this app, once for each key."""
        told = {"workflow_id": workflow_id, "name": name, "payload": self._signals.store(payload)}
        await self._line().ask("signal", None, **told, key=key)

    async def result(self, workflow_id: str, timeout: Duration | None = None) -> Any:
        """Waits for a workflow's end, through any hold. Gives its result, or raises `Aborted`."""
        limit = _span("timeout", timeout)
        stored = await self._line().ask("result", workflow_id=workflow_id, seconds=limit)
        declared = self._workflows.get(workflow_id.partition(":")[0].partition("@")[0])
        return restored(declared.signature.result, stored, workflow_id) if declared else stored

    async def version(self) -> int:
        """The `version=` that the calling workflow function had when this work began."""
        return int(await self._line().ask("version"))

    async def depend_on(self, workflow_id: str, *, wait: Duration = 60) -> None:
        """Has the calling workflow commit only once that one has, and abort if that one does."""
        await self._line().ask("depend_on", workflow_id=workflow_id, seconds=seconds("wait", wait))

    async def send(
        self, destination: str, payload: Any, *, key: str | int | None = None, ordered: bool = False
    ) -> str:
        """Sends a message, once for each key, and gives its id."""
        told = {"destination": destination, "payload": self._payloads.store(payload), "key": key}
        return str(await self._line().ask("send", None, **told, ordered=bool(ordered)))

    async def ask(
        self,
        destination: str,
        payload: Any,
        *,
        key: str | int | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Sends a message at once, once for each key, and gives what its handler has returned."""
        told = {"destination": destination, "payload": self._payloads.store(payload), "key": key}
        return await self._line().ask("ask", None, **told, seconds=_span("timeout", timeout))

    async def status(self, workflow_id: str) -> Status:
        """Where a workflow of this app stands, or a call outside any."""
        told = await self._line().ask("status", workflow_id=workflow_id)
        return TypeAdapter(Status).validate_python(told)

    async def holds(self) -> list[Hold]:
        """All of this app's work that waits for proof or for an operator, oldest first."""
        return TypeAdapter(list[Hold]).validate_python(await self._line().ask("holds"))


class _Inbox:
    def __init__(self, function: Callable[..., Any], terms: dict[str, Json]) -> None:
        if not (is_function_of(function, 1) and asyncio.iscoroutinefunction(function)):
            raise Invalid("A remote app's handler must be an async function of (message).")
        self._function, self._terms = function, terms

    def declaration(self) -> dict[str, Json]:
        return self._terms

    async def carry_out(self, order: Order) -> dict[str, Json]:
        told = order.fields["message"]
        message = Message(**told | {"sent_at": datetime.fromisoformat(told["sent_at"])})
        replies = Codec("The reply", Any, MAX_VALUE, replayed=False)
        return returned(replies, await self._function(message))


async def _lacking(order: Order) -> dict[str, Json]:
    raise NotSent("this process lacks its code")


def _span(name: str, duration: Duration | None) -> float | None:
    return None if duration is None else seconds(name, duration)


def _policy(require: Sequence[str], on_unsafe: str) -> dict[str, Json]:
    profiles = [require] if isinstance(require, str) else list(require)
    return {"require": profiles, "on_unsafe": on_unsafe}
