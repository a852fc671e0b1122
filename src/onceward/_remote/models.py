"""The calls of a remote agent's model, under the rules of the adapters."""

from typing import Any

from .._app.execute.calling import play_async
from .._core.dedup.conversation_position import Item, Place, Stamp, place_of
from .._core.errors import Invalid
from .._core.records.identity import canonical, digest, plain
from .._core.records.types import Json
from .._runtime.ports import Unkept
from .._runtime.session.agents import ModelCall
from ..integrations._agents import words
from ..integrations._agents.guard import Guard, Use
from ..integrations._agents.sender import Dialect
from ..integrations._agents.tenancy import Context
from . import shapes
from .app import RemoteApp
from .arguments import Given
from .tools import ordering


class RemoteGuard(Guard):
    """It takes no decisions: only an operator can end a remote agent's hold."""

    _app: RemoteApp

    def __init__(self, app: RemoteApp) -> None:
        super().__init__(app, None, False, Dialect(lambda value: value))
        self._terms = app.model_terms  # type: ignore[assignment]

    def _foreign(self, use: Use) -> Any:
        return use.function._declared

    def _request(self, tool: Any, use: Use) -> ModelCall:
        bound = tool.signature.bind((use.context.values["given"],), {})
        request = tool._terms.request(tool.contract, bound)
        return ModelCall(self._placed_request(request, use), None)

    async def model_call(self, request: shapes.ModelCall, given: Given) -> Json:
        function, place = self._app.function("tool", request.name), _place(request.place)
        if request.name not in self._terms:
            raise Invalid(f"{request.name} is not declared as a framework's tool.")
        function._declared.signature.require_declared_key(given.key)
        use = Use(request.name, given.args, {}, place, lambda _: ordering.get()(request.id), True)
        use = use._replace(function=function, context=Context({"given": given}))
        outcome = await play_async(self.call(use))
        if hold := outcome.hold:
            return {"hold": {name: hold[name] for name in ("kind", "effect_id", "message")}}
        if outcome.text is not None or isinstance(outcome.value, Unkept):
            text = outcome.text or words.said(f"{request.name} has succeeded.")
            return {"text": text, "failed": outcome.failed}
        return {"value": plain(outcome.value) if outcome.stored else outcome.value}

    async def on_repeat(self, request: shapes.Repeating) -> Json:
        script = self.allow_repeat(_place(request.place), Context(), request.effect_id)
        return await play_async(script)

    async def on_reminder(self, request: shapes.Placed) -> Json:
        return await play_async(self.reminder(_place(request.place), Context()))

    async def on_finish(self, request: shapes.Placed) -> None:
        await play_async(self.finish(_place(request.place), Context()))


def _place(told: shapes.Position) -> Place:
    history = [
        Item(item.role, item.text, tuple((id, _token(said)) for id, said in item.calls))
        for item in told.history
    ]
    stamp = Stamp(_token(told.request), told.response)
    return place_of(told.conversation, history, told.call_id, _token(told.wording), stamp)


def _token(text: str) -> str:
    """The agent's own text is never stored."""
    return text and digest(canonical(text))
