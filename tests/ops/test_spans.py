"""OpenTelemetry spans, as the SDK exports them."""

import asyncio
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support.waiting import reaches, until

import onceward as ow

CARD = "4242-4242-4242"


@pytest.fixture
def exporter(monkeypatch):
    """A process can set its provider only once, so this one is put in place by hand."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter


def span(name):
    return trace.get_tracer("test").start_as_current_span(name, record_exception=False)


def tree(exporter):
    """Each span's name, its parent's, and its outcome, in the order of their start."""
    spans = sorted(exporter.get_finished_spans(), key=lambda span: span.start_time)
    names = {span.context.span_id: span.name for span in spans}
    return [
        (s.name, s.parent and names[s.parent.span_id], s.attributes.get("onceward.outcome"))
        for s in spans
    ]


async def test_attempts_lookups_and_undos_nest_under_their_workflow(app, exporter):
    @app.tool(key="order")
    async def charge(order: str, card: str) -> str:
        raise ConnectionError(f"no reply for {card}")

    @charge.lookup
    async def find(order):
        with span("GET"):
            return "paid"

    @charge.undo
    def refund(result, order):
        with span("POST"):
            pass

    @app.workflow(key="order")
    async def book(order: str, card: str) -> None:
        await charge(order, card)
        raise ValueError(f"sold out for {card}")

    with span("request") as request:
        with pytest.raises(ow.Aborted):
            await book("7", CARD)
        assert trace.get_current_span() is request

    assert tree(exporter) == [
        ("request", None, None),
        ("workflow book", "request", "aborted"),
        ("attempt charge", "workflow book", "unknown"),
        ("lookup charge", "workflow book", "confirmed"),
        ("GET", "lookup charge", None),
        ("undo refund", "workflow book", "confirmed"),
        ("POST", "undo refund", None),
    ]
    attempt = exporter.get_finished_spans()[0]
    assert not attempt.status.is_ok and dict(attempt.attributes) == {
        "onceward.app": "shop",
        "onceward.tool": "charge",
        "onceward.effect_id": (await app.status("book:7")).effect_ids[0],
        "onceward.attempt": 1,
        "onceward.outcome": "unknown",
        "error.type": "ConnectionError",
    }
    assert not any(CARD in span.to_json() for span in exporter.get_finished_spans())


async def test_blocks_plain_callers_and_started_workflows_have_spans(app, exporter):
    @app.tool(key="order")
    def mail(order: str) -> None: ...

    @app.workflow(key="order")
    def remind(order: str) -> None:
        mail(order)

    def agent():
        with app.begin("chat"):
            mail("7")
        mail("8")
        return remind.start("9")

    with span("turn"):
        started = await asyncio.to_thread(agent)
    await reaches(app, started, "committed")

    assert tree(exporter) == [
        ("turn", None, None),
        ("workflow", "turn", "returned"),
        ("attempt mail", "workflow", "confirmed"),
        ("attempt mail", "turn", "confirmed"),
        ("workflow remind", None, "returned"),
        ("attempt mail", "workflow remind", "confirmed"),
    ]


def test_a_program_that_asks_for_no_signals_loads_none_of_their_libraries(ledger):
    code = """if True:
        import sys, onceward as ow
        app = ow.App("shop")
        app.workflow(name="book")(lambda: app.tool(name="mail")(lambda: None)())()
        print(*sys.modules)"""

    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert "onceward._ops.monitoring.spans" in loaded
    assert not {"opentelemetry", "prometheus_client"} & set(loaded)


async def test_a_run_that_is_suspended_for_a_wait_or_a_turn_is_no_error(app, exporter):
    free = asyncio.Event()

    @app.tool(key="order", concurrency=1)
    async def mail(order: str) -> None:
        await until(free.is_set)

    @app.workflow(key="order")
    async def send(order: str) -> None:
        await mail(order)

    @app.workflow(key="order")
    async def ask(order: str) -> None:
        await app.receive("reply")

    @app.workflow(key="order")
    def nap(order: str) -> None:
        app.sleep_sync(3600)

    def ended():
        found = [s for s in exporter.get_finished_spans() if s.name.startswith("workflow")]
        return len({span.name for span in found}) == 3 and found

    await asyncio.gather(
        send.start("1"), send.start("2"), ask.start("3"), asyncio.to_thread(nap.start, "4")
    )
    suspended = await until(ended)
    free.set()
    assert {s.name for s in suspended} == {"workflow send", "workflow ask", "workflow nap"}
    for one in suspended:
        assert one.attributes["onceward.outcome"] == "waiting", one.name
        assert one.status.is_ok and "error.type" not in one.attributes
