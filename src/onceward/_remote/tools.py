"""A remote agent's tool, whose every function is an order."""

import dataclasses
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, cast

from .._app import replies
from .._app.declare.signature import Bound, Fit
from .._app.declare.tool_options import CallTerms, contract_of
from .._app.declare.tool_types import ToolOptions, UndoOptions
from .._app.execute.calling import Script
from .._app.owner import Owner
from .._app.scope import InWorkflow, current
from .._app.tool import Declared, Live
from .._app.values.codec import Codec
from .._bus.effects import as_reported
from .._core.effect.contract import Contract
from .._core.effect.evidence import Reply
from .._core.errors import Invalid
from .._core.messaging.wire import MAX_VALUE
from .._core.records.identity import Request, effect_id_in
from .._core.records.types import Json
from .._runtime.ports import Call, Cancel, Order, Unkept
from ..integrations._agents.declared import SEND
from ..integrations._agents.sender import Erred
from .arguments import Arguments, Given, takes_given, tenant_of
from .orders import Orders, value_of
from .scopes import being_served
from .shapes import Late, Sequel, ToolDeclaration

LONGEST_TIMEOUT = 3600

# In the call of a framework's tool: gives the order, which is for the request with that id.
ordering: ContextVar[Callable[[int], Awaitable[Any]]] = ContextVar("onceward remote order")

_RESULTS = Codec("The result", Any, MAX_VALUE)


async def _with_result(given: Given) -> Any: ...
async def _with_none(given: Given) -> None: ...
async def _following(result: Any, given: Given) -> Any:
    return result  # so that it counts as needing that


class _Terms(CallTerms):
    def __init__(self, signature: Arguments, options: Any, fixed: list[str] | None) -> None:
        super().__init__(signature, options)
        self._named = fixed

    def request(self, contract: Contract, bound: Bound) -> Request:
        fixed = bound.stored if self._named is None else self._named
        return super().request(contract, bound)._replace(fixed=tuple(fixed))


class RemoteTool(Declared):
    """Also its undo, cancel or confirm."""

    signature: Arguments
    orders: Orders
    terms: dict[str, Any]  # as an adapter has them

    @classmethod
    def of(
        cls, app: Owner, orders: Orders, declared: ToolDeclaration, has_notes: bool
    ) -> "RemoteTool":
        name, options = declared.name, _checked(declared.name, declared.options)
        if strange := options.keys() & {"name", "key", "tenant", "secret", "omit"}:
            raise Invalid(f"{name} cannot have {min(strange)!r} among its options.")
        if options.pop("resource", None):
            options["resource"] = lambda given: given.resource
        if options.get("approval") == "rule":
            options["approval"] = lambda given: given.approval
        retained = options.pop("retained_for", None)
        options |= {"name": name, "tenant": tenant_of(declared)}
        signature = Arguments("a tool", name, declared.secret, has_notes, declared.key)
        contract = contract_of(takes_given, options, ToolOptions).hiding(signature.secret)
        contract = dataclasses.replace(contract, needs_run=declared.model is not None)
        function = _with_result if declared.returns else _with_none
        tool = cls(app, function, contract, signature, _Terms(signature, options, declared.fixed))
        tool.orders, tool.terms = orders, {"key": declared.key or None}
        tool._add_hooks(list(declared.hooks), retained)
        for role in ("undo", "cancel", "confirm"):
            if sequel := getattr(declared, role):
                tool._add_sequel(role, sequel)
        return tool

    def _sequel_type(self) -> type[Declared]:
        return RemoteTool

    def _add_hooks(self, hooks: list[str], retained_for: Any) -> None:
        if retained_for is not None and "lookup" not in hooks:
            raise Invalid(f"{self.contract.tool} has retained_for, and no lookup.")
        function = _following if self._follows else _with_result
        for hook in hooks:
            options = {"retained_for": retained_for} if hook == "lookup" else {}
            getattr(self, hook)(function, **options)

    def _add_sequel(self, role: str, sequel: Sequel) -> None:
        name = f"{self.contract.tool}.{role}"
        options = {"name": name} | _checked(name, sequel.options)
        retained = options.pop("retained_for", None)
        getattr(self, role)(_following, **cast(UndoOptions, options))
        if role == "confirm" and "verify" in sequel.hooks:
            raise Invalid(f"{name} cannot have verify, which is for an undo or a cancel.")
        code = cast(RemoteTool, self.confirm_code if role == "confirm" else self.undo_code)
        code._add_hooks(list(sequel.hooks), retained)

    def _answer(self, call: Call, inside: InWorkflow | None) -> Script[Any]:
        """Only the agent can tell whether the result fits its tool."""
        value = yield from super()._answer(call, inside)
        if pending := being_served():
            pending.more["effect_id"] = call.effect_id
        return value

    def can(self, hook: str, live: Live | None) -> bool:
        needs_run = self.contract.needs_run and hook == "send"
        return live is not None if needs_run else super().can(hook, live)

    def start(self, order: Order, done: Callable[[Reply, Any], None]) -> Cancel:
        """No result is given early, since its agent may have several calls under way."""

        def ended(reply: Reply, value: Any) -> None:
            done(as_reported(reply) if order.leeway else reply, value)

        return super().start(order._replace(shortcut=None), ended)

    def _fit(self, order: Order) -> Fit:
        tool = cast(RemoteTool, self._follows or self)
        is_cancel = self.role == "undo" and tool.contract.expires_in is not None
        role = "cancel" if is_cancel else self.role

        async def give(given: Given, **more: Json) -> Any:
            if order.leeway:
                more["attempt"] = f"{effect_id_in(order.sent_id)}#{order.attempt}"
            shown = ("effect_id", "number", "key", "tenant")
            value = await tool.orders.call(
                order.leeway() if order.leeway else None,
                name=tool.contract.tool,
                role=role,
                hook=order.hook,
                args=given.args,
                current={name: getattr(current(), name) for name in shown},
                timeout=self.contract.timeout,
                **more,
            )
            is_result = order.hook in ("send", "complete") and not isinstance(
                value, replies.NoResult
            )
            return None if is_result and self.result.only_none else value

        async def own(given: Given) -> Any:
            if not (self.contract.needs_run and order.hook == "send"):
                return await give(given)
            ordering.set(lambda id: give(given, **{"for": id}))
            return await order.live.values[SEND](order.args)

        async def following(result: Any, given: Given) -> Any:
            return await give(given, result=result)

        function = following if self._follows else own
        return Fit(self.contract.tool, function, self.signature, 1 if self._follows else 0)

    def _read_reply(self, hook: str, fit: Fit, value: Any) -> tuple[Reply, Any]:
        if isinstance(value, Erred):
            return Reply("uncertain", value.note), None
        if isinstance(value, Unkept) and hook != "verify":
            return Reply("confirmed", unstorable=value.why), value
        return super()._read_reply(hook, fit, value)


def reply_in(late: Late) -> Reply:
    """What an attempt has ended in, whose order was given in an earlier session."""
    try:
        value = value_of(late, lambda _: None)
    except Exception as error:
        return as_reported(replies.of_error(error))
    if isinstance(value, Unkept):
        return Reply("confirmed", unstorable=value.why)
    return as_reported(replies.of_value("send", value, _RESULTS, None))


def _checked(name: str, options: dict[str, Any]) -> dict[str, Any]:
    timeout = options.get("timeout")
    if isinstance(timeout, int | float) and timeout > LONGEST_TIMEOUT:
        raise Invalid(f"The timeout of {name} can be {LONGEST_TIMEOUT} seconds at most.")
    return dict(options)
