"""The app: what is declared on it, and what its code can ask for."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from .._core.dedup import decided
from .._core.effect.contract import seconds
from .._core.errors import Invalid
from .._core.messaging.message import checked_destination
from .._core.records.identity import checked_name, workflow_stream
from .._core.workflow.opening import Opening
from .._core.workflow.schedule import Cron
from .._ops.monitoring import notices
from . import (
    asking,
    nesting,
    sending,
    settling,
    signalling,
    step,
    tool,
    waiting,
    workflow,
    workspace,
)
from .admin import Admin
from .block import Block
from .checks import Check, Flow, name_of
from .declare.cells import Cells
from .declare.policy import PolicyOptions, policy_of
from .declare.signature import KeySpec, Signature, is_async
from .declare.tool_options import CallTerms, contract_of
from .declare.tool_types import Duration, Tool, ToolOptions
from .execute.calling import Do, Script, play, play_async
from .inbox import Inbox, Message, is_function_of
from .scope import require_inside, scope
from .tenants import Tenancy, TenantSpec, ambient
from .values.codec import DEFAULT_MAX_BYTES, Codec
from .waiting import When
from .workflow import Workflow
from .workspace import Folder, Snapshot, Workspace

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
Names = str | Sequence[str]

SHORTEST_LEASE = 0.1
LARGEST_MAX_BYTES = 32 << 20
NOTICE_LIMITS = (8, 300, 30)  # at once, tries (about a day's), and seconds for each
DECISION_LIMITS = (8, 300, 900)  # the same, with time for an agent's run

_Tool = tool.Declared


class App(Admin):
    """Tools and workflows under one name, which scopes their keys and ids.

    The ledger is at `database_url`, else at $ONCEWARD_DATABASE_URL, else, with `embedded=True`,
    in a private PostgreSQL under $ONCEWARD_HOME. A worker that has not renewed its `lease` for
    that long loses its work to the others. `max_bytes` limits a call's arguments, and a result.
    """

    def __init__(
        self,
        name: str,
        *,
        database_url: str | None = None,
        embedded: bool = False,
        lease: Duration = 10,
        max_bytes: int = DEFAULT_MAX_BYTES,
    ) -> None:
        name = checked_name("an app", name)
        super().__init__(name, database_url, embedded, seconds("lease", lease))
        if self._lease < SHORTEST_LEASE:
            raise Invalid(f"lease must be at least {SHORTEST_LEASE} seconds.")
        if not (isinstance(max_bytes, int) and 0 < max_bytes <= LARGEST_MAX_BYTES):
            raise Invalid(f"max_bytes must be a whole number from 1 to {LARGEST_MAX_BYTES:,}.")
        self._max_bytes = max_bytes
        self._payloads = Codec("The payload", Any, max_bytes, replayed=False)
        self._replies = Codec("The reply", Any, max_bytes, replayed=False)
        self._signals = Codec("The payload", Any, max_bytes)
        self._cells = Cells()
        self._replace_earlier_apps()

    @overload
    def tool(self, function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
    @overload
    def tool(self, /, **options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
    def tool(self, function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
        """Declares a function with a side effect. The options are its provider's contract."""
        if function is None:
            return functools.partial(self.tool, **options)
        contract = contract_of(function, options, ToolOptions)
        key, omit = options.get("key"), options.get("omit", ())
        secret = options.get("secret", ())
        signature = Signature(contract.tool, function, key, omit, self._max_bytes, secret)
        contract = contract.hiding(signature.secret)
        declared = tool.Declared(self, function, contract, signature, CallTerms(signature, options))
        self._add_tool(declared)
        return declared.public()

    def _add_tool(self, declared: "_Tool") -> None:
        if self._register(self._tools, "tool", declared.contract.tool, declared):
            self._restart()

    def _register(self, declared: dict[str, Any], kind: str, name: str, code: object) -> bool:
        """Whether it has replaced an earlier one."""
        if not self._cells.admit((kind, name), earlier := declared.get(name)):
            raise Invalid(
                f"This app already has a {kind} named {name}, and the two would share their keys. "
                "Give one another name with name=."
            )
        declared[name] = code
        if earlier:
            earlier.is_replaced = True
        return earlier is not None

    def _add_inbox(self, destination: str, inbox: Inbox, refusal: str) -> None:
        if not self._cells.admit(("inbox", destination), earlier := self._inboxes.get(destination)):
            raise Invalid(f"This app already has {refusal}")
        self._inboxes[destination] = inbox
        if earlier:
            self._restart()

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
        **policy: Unpack[PolicyOptions],
    ) -> Callable[[Callable[P, R]], Workflow[P, R]]: ...
    def workflow(
        self,
        function: Any = None,
        /,
        *,
        key: KeySpec = None,
        name: str | None = None,
        secret: Names = (),
        tenant: TenantSpec = None,
        version: int = 1,
        schedule: str | Cron | None = None,
        **policy: Unpack[PolicyOptions],
    ) -> Any:
        """Declares a function whose effects commit or abort together. It may be run again."""
        if function is None:
            declare = functools.partial(self.workflow, key=key, name=name, secret=secret, **policy)
            return functools.partial(declare, tenant=tenant, version=version, schedule=schedule)
        name = checked_name("a workflow", name or getattr(function, "__name__", ""))
        signature = Signature(name, function, key, (), self._max_bytes, secret)
        rules, tenancy = policy_of(self, name, policy), Tenancy(signature, tenant, False)
        declared = workflow.Declared(self, function, signature, rules, tenancy, version)
        cron = schedule if schedule is None or isinstance(schedule, Cron) else Cron(schedule)
        scheduled = cron and declared.scheduled(cron)
        has_replaced = self._register(self._workflows, "workflow", name, declared)
        if scheduled:
            self._schedules[name] = scheduled
        else:
            self._schedules.pop(name, None)
        if has_replaced:
            self._restart()
        return declared.public()

    @overload
    def step(self, function: F, /) -> F: ...
    @overload
    def step(
        self, /, *, name: str | None = None, omit: Names = (), secret: Names = ()
    ) -> Callable[[F], F]: ...
    def step(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        omit: Names = (),
        secret: Names = (),
    ) -> Any:
        """Declares a function with no side effect whose value a workflow records."""
        if function is None:
            return functools.partial(self.step, name=name, omit=omit, secret=secret)
        name = checked_name("a step", name or getattr(function, "__name__", ""))
        signature = Signature(name, function, None, omit, self._max_bytes, secret)
        self._version.add(function)
        if signature.secret:
            self._steps_with_secrets.add(name)
        return step.declare(self, function, signature)

    def begin(
        self,
        workflow_id: str,
        *,
        deadline: Duration | None = None,
        checks: Sequence[Callable[[Flow], Any]] = (),
        **policy: Unpack[PolicyOptions],
    ) -> Block:
        """A workflow as a `with` block. Left open, it aborts after `deadline`: a day by default."""
        workflow_stream(self.name, workflow_id)
        after = None if deadline is None else seconds("deadline", deadline)
        vetoes = [Check(name_of(check), check) for check in checks]
        if any(getattr(check, "__name__", "<lambda>") == "<lambda>" for check in checks):
            raise Invalid("Later turns must give the same checks by name, so define each with def.")
        rules = policy_of(self, workflow_id, policy)._replace(checks=tuple(c.name for c in vetoes))
        opening = Opening(workflow_id, None, deadline=after, policy=rules, tenant=ambient.get())
        return Block(self, opening, vetoes)

    def inbox(
        self, destination: str, *, concurrency: int = 8, tries: int = 10, timeout: Duration = 30
    ) -> Callable[[F], F]:
        """Declares `handle(message, tx)`, which runs in the transaction that marks it done.

        A worker runs `concurrency` of them at once. One that fails `tries` times is held. What it
        returns is the reply to an `ask`.
        """
        checked_destination(destination)

        def declare(function: F) -> F:
            inbox = Inbox(self, function, concurrency, tries, seconds("timeout", timeout))
            self._add_inbox(destination, inbox, f"an inbox for {destination}.")
            return function

        return declare

    def on_hold(self, function: F, /) -> F:
        """Declares `notify(hold)`, which some worker calls for each new hold until it returns."""
        if not is_function_of(function, 1):
            raise Invalid("on_hold takes a function of one argument, the hold.")

        async def asynchronous(message: Message) -> Any:
            return await function(notices.hold_in(message.payload))

        def plain(message: Message) -> Any:
            return function(notices.hold_in(message.payload))

        handle = asynchronous if is_async(function) else plain
        refusal = "an on_hold function. Have that call the other."
        self._add_inbox(
            notices.destination(self.name), Inbox(self, handle, *NOTICE_LIMITS), refusal
        )
        return function

    def on_decision(self, function: F, /) -> F:
        """Declares `resume(decision)`, which some worker calls until it returns.

        It is told when an agent's hold is ended outside its framework, by a person or by proof.
        """
        if not is_function_of(function, 1):
            raise Invalid("on_decision takes a function of one argument, the decision.")

        def script(message: Message) -> Script[None]:
            token = scope.set(None)  # unlike a handler, it may run an agent that calls tools
            try:
                yield Do(lambda: function(decided.Decision(**message.payload)))
            finally:
                scope.reset(token)

        async def asynchronous(message: Message) -> None:
            await play_async(script(message))

        handle = asynchronous if is_async(function) else lambda message: play(script(message))
        refusal = "an on_decision function. Have that call the other."
        self._add_inbox(
            decided.destination(self.name), Inbox(self, handle, *DECISION_LIMITS), refusal
        )
        return function

    async def send(
        self,
        destination: str,
        payload: Any,
        *,
        key: str | int | None = None,
        ordered: bool = False,
        tx: Any = None,
    ) -> str:
        """Sends a message, once for each key, and gives its id.

        It is a part of the transaction `tx`, or of the handler or workflow that it is in.
        """
        return await play_async(sending.send(self, destination, payload, key, ordered, tx, True))

    def send_sync(
        self,
        destination: str,
        payload: Any,
        *,
        key: str | int | None = None,
        ordered: bool = False,
        tx: Any = None,
    ) -> str:
        """`send` for plain code."""
        return play(sending.send(self, destination, payload, key, ordered, tx, False))

    async def ask(
        self,
        destination: str,
        payload: Any,
        *,
        key: str | int | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Sends a message at once, once for each key, and gives what its handler has returned.

        After `timeout` it raises TimeoutError. The outcome is unknown then: make the same ask
        again to go on waiting.
        """
        return await play_async(asking.ask(self, destination, payload, key, timeout, True))

    def ask_sync(
        self,
        destination: str,
        payload: Any,
        *,
        key: str | int | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """`ask` for plain code."""
        return play(asking.ask(self, destination, payload, key, timeout, False))

    async def sleep(self, when: When, /) -> None:
        """Waits in a workflow function, for a duration or until a time, by the database's clock."""
        await play_async(waiting.sleep(self, when, True))

    def sleep_sync(self, when: When, /) -> None:
        """`sleep` for a plain function."""
        play(waiting.sleep(self, when, False))

    async def receive(self, name: str, timeout: When | None = None) -> Any:
        """Waits in a workflow function for a signal. Gives its payload, or raises TimeoutError."""
        return await play_async(waiting.receive(self, name, timeout, True))

    def receive_sync(self, name: str, timeout: When | None = None) -> Any:
        """`receive` for a plain function."""
        return play(waiting.receive(self, name, timeout, False))

    async def signal(
        self,
        workflow_id: str,
        name: str,
        payload: Any = None,
        key: str | int | None = None,
        *,
        tx: Any = None,
    ) -> None:
        """Sends a signal, once for each key. It is kept until the workflow receives it.

        It is a part of the transaction `tx`, or of the handler that it is in.
        """
        await play_async(signalling.signal(self, workflow_id, name, payload, key, tx, True))

    def signal_sync(
        self,
        workflow_id: str,
        name: str,
        payload: Any = None,
        key: str | int | None = None,
        *,
        tx: Any = None,
    ) -> None:
        """`signal` for plain code."""
        play(signalling.signal(self, workflow_id, name, payload, key, tx, False))

    async def result(self, workflow_id: str, timeout: Duration | None = None) -> Any:
        """Waits for a workflow's end, through any hold. Gives its result, or raises `Aborted`."""
        return await play_async(waiting.result(self, workflow_id, timeout, True))

    def result_sync(self, workflow_id: str, timeout: Duration | None = None) -> Any:
        """`result` for plain code."""
        return play(waiting.result(self, workflow_id, timeout, False))

    def version(self) -> int:
        """The `version=` that the calling workflow function had when this work began."""
        return waiting.version(self)

    async def settle(
        self, effect_id: str | None, *, result: Any = settling.NOTHING, refused: str | None = None
    ) -> bool:
        """Takes the webhook that is being handled as proof of an effect's outcome.

        `effect_id` is the id as the provider saw it. False if this app never sent that id.
        """
        return await play_async(settling.settle(self, effect_id, result, refused, True))

    def settle_sync(
        self, effect_id: str | None, *, result: Any = settling.NOTHING, refused: str | None = None
    ) -> bool:
        """`settle` for a plain handler."""
        return play(settling.settle(self, effect_id, result, refused, False))

    async def speculate(
        self,
        *branches: Callable[[], Awaitable[R] | R],
        choose: Callable[[list[R]], R] | None = None,
    ) -> R:
        """Runs branches side by side inside a workflow. One wins, and the others are undone.

        The first to return wins, unless `choose` picks one of the results of all that return.
        """
        inside = require_inside(self, "speculate()")
        result: R = await nesting.speculate(inside, branches, choose)
        return result

    async def workspace(
        self,
        folder: Folder,
        *,
        start: str | None = None,
        keep: Duration = 0,
        approval: bool = False,
    ) -> Workspace:
        """Gives the calling workflow a private copy of a folder, whose changes commit with it.

        It can `start` from a snapshot, and `keep` its own for a time after the workflow has ended.
        With `approval`, a person sees the diff first.
        """
        return await play_async(workspace.open_one(self, folder, start, keep, approval))

    def workspace_sync(
        self,
        folder: Folder,
        *,
        start: str | None = None,
        keep: Duration = 0,
        approval: bool = False,
    ) -> Workspace:
        """`workspace` for plain code."""
        return play(workspace.open_one(self, folder, start, keep, approval))

    async def snapshots(self, workflow_id: str) -> list[Snapshot]:
        """Those that this host has of a workflow's workspaces, oldest first."""
        return await play_async(workspace.snapshots(self, workflow_id))

    def snapshots_sync(self, workflow_id: str) -> list[Snapshot]:
        """`snapshots` for plain code."""
        return play(workspace.snapshots(self, workflow_id))

    async def depend_on(self, workflow_id: str, *, wait: Duration = 60) -> None:
        """Has the calling workflow commit only once that one has, and abort if that one does."""
        inside, patience = require_inside(self, "depend_on()"), seconds("wait", wait)
        await inside.session.depend_on(inside.caller(), workflow_id, patience)
