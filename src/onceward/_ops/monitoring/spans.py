"""OpenTelemetry spans. They carry ids and outcomes, never arguments or an exception's text."""

import functools
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, TypeVar

from ..._core.errors import Aborted, Held
from ..._core.records.identity import effect_id_in
from ..._core.workflow.failures import pause_in
from ..._runtime.ports import Order

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

T = TypeVar("T")

WAITING = "waiting"  # for a time, a signal or a turn, which is no error
_FAILURES = ("unknown", "uncertain", "partial", "not_sent", "raised", "held", "aborted", "residue")


class Span:
    """Current from its start, in the context that started it."""

    def __init__(self, tracer: "Tracer", name: str, attributes: dict[str, Any]) -> None:
        from opentelemetry import context, trace

        self._outer = context.get_current()
        self._span = tracer.start_span(name, attributes=attributes)
        context.attach(trace.set_span_in_context(self._span))

    def end(self, outcome: str, error: BaseException | None) -> None:
        from opentelemetry.trace import StatusCode

        if error is not None and getattr(pause_in(error), "kind", None) == "queued":
            outcome = WAITING
        self._span.set_attribute("onceward.outcome", outcome)
        if error is not None and outcome != WAITING:
            self._span.set_attribute("error.type", type(error).__name__)
        if outcome in _FAILURES:
            self._span.set_status(StatusCode.ERROR)
        self._span.end()

    def around(
        self, script: Generator[Any, Any, T], outcome: str, error: BaseException | None = None
    ) -> Generator[Any, Any, T]:
        """Ends with the script, and makes the caller's own span current again."""
        from opentelemetry import context

        try:
            return (yield from script)
        except BaseException as raised:
            error = raised
            raise
        finally:
            # Not `detach`, which fails where a block is left in another task than entered it.
            context.attach(self._outer)
            self.end(outcome if error is None else _outcome(error), error)


def of_workflow(app: str, name: str | None, id: str) -> Span | None:
    if not (tracer := _tracer()):
        return None
    attributes = {"onceward.app": app, "onceward.workflow_id": id}
    return Span(tracer, f"workflow {name}" if name else "workflow", attributes)


def of_call(app: str, tool: str, role: str, order: Order) -> Span | None:
    """`role` is tool, undo or confirm."""
    if not (tracer := _tracer()):
        return None
    attributes: dict[str, Any] = {"onceward.app": app, "onceward.tool": tool}
    if effect_id := effect_id_in(order.sent_id):
        attributes |= {"onceward.effect_id": effect_id, "onceward.attempt": order.attempt}
    sending = "attempt" if role == "tool" else role
    return Span(tracer, f"{sending if order.hook == 'send' else order.hook} {tool}", attributes)


def _outcome(error: BaseException) -> str:
    if isinstance(error, Aborted):
        return "residue" if error.residue else "aborted"
    return "held" if isinstance(error, Held) else "raised"


def _tracer() -> "Tracer | None":
    """None until the program has set up an SDK, which it cannot do without that import."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    return _tracer_of(_provider()())


@functools.cache
def _provider() -> Any:
    from opentelemetry.trace import get_tracer_provider

    return get_tracer_provider


@functools.lru_cache(1)
def _tracer_of(provider: Any) -> "Tracer | None":
    from opentelemetry.trace import NoOpTracerProvider, ProxyTracerProvider, get_tracer

    if isinstance(provider, ProxyTracerProvider | NoOpTracerProvider):
        return None
    return get_tracer("onceward", tracer_provider=provider)
