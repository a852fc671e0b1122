"""One process wakes another through the database. Here nothing polls, so nothing else could."""

import asyncio

import pytest
from support.pooler import pgbouncer
from support.shop import held
from support.street import Pause, Street
from support.waiting import until

import onceward as ow
from onceward._bus import consumer
from onceward._core.backoff import Backoff
from onceward._ledger.channel import Channel
from onceward._ledger.connection import Line
from onceward._runtime import watching, worker
from onceward._runtime.workflow import waiting

NEVER = 3600
LISTENERS = """
    SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND query LIKE 'LISTEN%' AND state = 'idle'
"""


@pytest.fixture(autouse=True)
def no_polling(monkeypatch):
    monkeypatch.setattr(consumer, "POLL", Backoff(NEVER, NEVER))
    monkeypatch.setattr(watching._Watch, "is_due", lambda watch, now: False)
    monkeypatch.setattr(waiting, "FIRST_CHECK", NEVER)


async def test_a_message_wakes_its_consumer_also_after_the_connection_was_cut(app, ledger):
    billing, handled = ow.App("billing"), []
    billing.inbox("billing")(lambda message: handled.append(message.key))

    async with billing:
        await until(lambda: ledger.sql(LISTENERS))
        await app.send("billing", {}, key="first")
        await until(lambda: handled == ["first"])

        ((cut,),) = ledger.sql(LISTENERS)
        ledger.sql("SELECT pg_terminate_backend(%s)", [cut])
        await until(lambda: {pid for (pid,) in ledger.sql(LISTENERS)} - {cut})
        await app.send("billing", {}, key="second")
        await until(lambda: handled == ["first", "second"])


async def test_the_end_of_a_workflow_wakes_the_next_at_its_resource(app, ledger):
    other, paid = ow.App("shop"), []

    def declare(app):
        @app.tool(key="order", resource="till", wait=NEVER)
        async def pay(order: str) -> None:
            paid.append(order)

        return pay

    first, second = declare(app), declare(other)
    has_paid = asyncio.Event()

    async def pay_second():
        await has_paid.wait()
        async with other.begin("second"):
            await second("2")

    async with other:
        waiter = asyncio.create_task(pay_second())
        async with app.begin("first"):
            await first("1")
            has_paid.set()
            await until(lambda: ledger.sql(LISTENERS))
            assert paid == ["1"]
        await waiter

    assert paid == ["1", "2"]


async def test_the_end_of_a_workflow_resumes_a_suspended_one_at_its_resource(ledger, monkeypatch):
    monkeypatch.setattr(worker, "SWEEP_PAUSE", NEVER)
    street, pause = Street(app := ow.App("shop")), Pause()
    put = street.counters(wait=0.1)[1]

    @app.workflow(key="value")
    async def write(value: int):
        await put("a", value)
        await pause()

    async with app:
        first = await pause.start(write(1))
        await held(write(2))
        pause.end()
        await first

        await until(lambda: street.acts == ["put a 1", "put a 2"])


async def test_a_worker_that_waits_for_nobody_does_not_listen(app, ledger):
    await app.send("billing", {}, key="7")

    assert ledger.sql(LISTENERS) == []


async def test_nothing_listens_through_a_pooler(ledger):
    with pgbouncer(ledger.cluster) as pooler:
        line = Line(pooler.url("onceward_runtime", ledger.database), 10)

        await Channel(line, line).listen(print)

        assert line.backend is None
        assert ledger.sql(LISTENERS) == []
