"""A remote agent's workflow function, whose runs and checks are orders."""

from collections.abc import Callable
from typing import Any

from .._app.checks import Flow
from .._app.declare.policy import policy_of
from .._app.execute.idleness import Question
from .._app.execute.mailbox import Mailbox
from .._app.owner import Owner
from .._app.scope import require_inside
from .._app.tenants import Tenancy
from .._app.workflow import Declared
from .._core.errors import Invalid
from .._core.records.identity import plain
from .._core.records.types import Json
from .._core.workflow.outcome import Answer
from .._runtime.ports import Unkept
from .arguments import Arguments, Given, tenant_of
from .orders import Orders
from .shapes import WorkflowDeclaration


class RemoteWorkflow(Declared):
    def __init__(
        self, app: Owner, orders: Orders, declared: WorkflowDeclaration, has_notes: bool
    ) -> None:
        name, self._orders = declared.name, orders

        async def run(given: Given) -> Any:
            id = require_inside(app, name).session.id
            return (await orders.run("run", name=name, args=given.args, workflow_id=id))[0]

        self.arguments = Arguments("a workflow", name, declared.secret, has_notes, declared.key)
        policy = policy_of(
            app, name, {"require": declared.require, "on_unsafe": declared.on_unsafe}
        )
        tenancy = Tenancy(self.arguments, tenant_of(declared), False)
        super().__init__(app, run, self.arguments, policy, tenancy, declared.version)
        for check in dict.fromkeys(declared.checks):
            self.check(self._check(check))

    def _check(self, check: str) -> Callable[..., Any]:
        async def ask(staged: Flow, given: Given) -> Any:
            shown = [
                {"tool": one.tool, "key": one.key, "args": _args(one.args)}
                | {"quote": _kept(one.quote), "result": one.result}
                for one in staged
            ]
            fields = {"name": self.name, "check": check, "args": given.args, "staged": shown}
            return (await self._orders.run("check", **fields))[0]

        ask.__name__ = check
        return ask

    def _probe(self, mailbox: Mailbox) -> Callable[[Question], None]:
        return self._orders.probe

    def _answer(self, value: Any) -> Answer:
        return Answer(None, value.why) if isinstance(value, Unkept) else super()._answer(value)


def _args(values: dict[str, Any]) -> Json:
    given = values.get("given")
    return given.args if isinstance(given, Given) else plain(values)


def _kept(quote: Any) -> Any:
    if isinstance(quote, Unkept):
        raise Invalid(f"A quote cannot be stored: {quote.why}.")
    return quote
