"""A tool's calls keep within its limits across workers, and a backlog waits in the ledger."""

import asyncio
import threading
import time
from collections import Counter
from datetime import timedelta

import pytest
from support.deploys import deployed, hold_of
from support.shop import held
from support.waiting import reaches, until

import onceward as ow
from onceward._ledger.postgres import Postgres
from onceward._runtime.workflow import finish


class Gauge:
    """A provider that counts its requests, and answers while it is open."""

    def __init__(self, is_open=True):
        self.calls, self.running, self.peak = [], Counter(), Counter()
        self.is_open, self.error, self.first_error = is_open, None, None

    async def serve(self, order):
        tenant = ow.current().tenant
        self.calls.append((time.monotonic(), tenant, order))
        for whose in {tenant, None}:
            self.running[whose] += 1
            self.peak[whose] = max(self.peak[whose], self.running[whose])
        try:
            await asyncio.sleep(0.03)
            await until(lambda: self.is_open)
        finally:
            self.running.subtract({tenant, None})
        error, self.first_error = self.error or self.first_error, None
        if error:
            raise error

    def most_within(self, seconds, tenant=None):
        times = [at for at, whose, _ in self.calls if tenant in (None, whose)]
        return max(sum(first <= at < first + seconds for at in times) for first in times)


def declare(app, gauge, **options):
    @app.tool(key="order", **options)
    async def mail(order: int) -> None:
        await gauge.serve(order)

    @app.workflow(key="order")
    async def job(order: int):
        await mail(order)

    return mail, job


async def of(tenant, call, order):
    with ow.tenant(tenant):
        return await call(order)


def count(ledger, where):
    return ledger.sql(f"SELECT count(*) FROM onceward.streams WHERE {where}")[0][0]


@pytest.mark.parametrize("read_only", [False, True])
async def test_concurrency_holds_across_workers_and_for_each_tenant(ledger, read_only):
    gauge = Gauge(is_open=False)
    options = {"concurrency": 3, "tenant_concurrency": 2, "read_only": read_only}
    async with (
        deployed(declare, gauge, **options) as (_, (one, _)),
        deployed(declare, gauge, **options) as (_, (other, _)),
    ):
        calls = asyncio.gather(*(of("ab"[n % 4 // 2], (one, other)[n % 2], n) for n in range(24)))
        await until(lambda: gauge.running[None] == 3)
        await until(lambda: read_only or count(ledger, "topic ^@ 'queued:'") == 21)
        gauge.is_open = True
        await calls
    assert sorted(order for *_, order in gauge.calls) == list(range(24))
    assert (gauge.peak[None], max(gauge.peak["a"], gauge.peak["b"])) == (3, 2)
    assert ledger.sql("SELECT * FROM onceward.permits") == []


async def test_a_rate_holds_across_workers_and_for_each_tenant(ledger):
    gauge, options = Gauge(), {"rate": (6, timedelta(seconds=2)), "tenant_rate": (4, 2)}
    async with (
        deployed(declare, gauge, **options) as (app, (_, job)),
        deployed(declare, gauge, **options),
    ):
        ids = [await of("ab"[n // 10], job.start, n) for n in range(14)]
        await asyncio.gather(*map(app.result, ids))
    assert len(gauge.calls) == 14
    assert gauge.most_within(2) <= 6
    assert gauge.most_within(2, "a") <= 4


async def test_a_backlog_waits_in_the_ledger_is_no_hold_and_starves_no_tenant(ledger):
    gauge = Gauge(is_open=False)
    async with deployed(declare, gauge, concurrency=2, wait=0.5) as (app, (mail, job)):
        ids = [await of("busy", job.start, order) for order in range(150)]
        await until(lambda: count(ledger, "state = 'waiting'") == 148)
        ids.append(await of("quiet", job.start, 0))
        await reaches(app, ids[-1], "waiting")
        assert (await held(of("busy", mail, 150))).kind == "queued"
        assert (await app.holds(), count(ledger, "owner IS NOT NULL")) == ([], 4)
        await app.abort(ids.pop(100), by="al")
        gauge.is_open = True
        await asyncio.gather(*map(app.result, ids))
        await until(lambda: len(gauge.calls) == 151)
    served = [(tenant, order) for _, tenant, order in gauge.calls]
    assert served.index(("quiet", 0)) < 100
    assert len(set(served)) == 151 and ("busy", 100) not in served


async def test_by_default_a_provider_that_hangs_leaves_few_holds(app, ledger):
    gauge = Gauge(is_open=False)
    _, job = declare(app, gauge)
    await asyncio.gather(*(job.start(order) for order in range(200)))
    await until(lambda: count(ledger, "state = 'waiting'") == 200 - 64)
    gauge.error, gauge.is_open = TimeoutError(), True
    await until(lambda: count(ledger, "topic ^@ 'queued:'") == 0)
    assert gauge.peak[None] == 64
    assert len(gauge.calls) <= 100


async def test_the_default_keeps_a_caller_waiting_and_never_fails_it(app):
    gauge = Gauge(is_open=False)

    @app.tool(key="order", omit="client", wait=0.1)
    async def text(client: Gauge, order: int) -> None:
        await client.serve(order)

    mail, _ = declare(app, gauge, wait=0.1)
    calls = asyncio.gather(*map(mail, range(70)), *(text(gauge, order) for order in range(70)))
    await until(lambda: gauge.running[None] == 128)
    await asyncio.sleep(1.5)
    gauge.is_open = True
    await calls
    assert (len(gauge.calls), gauge.peak[None]) == (140, 128)


async def test_one_retry_after_slows_every_effect_in_every_worker(ledger):
    gauge = Gauge()
    gauge.error = ow.NotSent("429", retry_after=3)
    async with deployed(declare, gauge, wait=0.1) as (_, (mail, _)):
        await held(mail(0))
    gauge.error = None
    async with deployed(declare, gauge) as (_, (mail, _)):
        await asyncio.gather(*map(mail, range(1, 5)))
        await until(lambda: len(gauge.calls) == 6)
    first, *others = (at for at, *_ in gauge.calls)
    assert min(others) - first >= 3


async def test_a_retry_after_that_comes_after_the_timeout_counts_too(app, ledger):
    answers = threading.Event()

    @app.tool(key="order", timeout=0.2, wait=0.1)
    def mail(order: int) -> None:
        answers.wait(60)
        raise ow.NotSent("429", retry_after=300)

    await held(asyncio.to_thread(mail, 0))
    answers.set()
    await until(lambda: ledger.sql("SELECT tool FROM onceward.cooldowns") == [("mail",)])


async def test_a_permit_whose_reply_was_lost_is_given_back(app, ledger, monkeypatch):
    permit, lost = Postgres.permit, threading.Event()

    async def losing(self, request):
        answer = await permit(self, request)
        if request.wanted:
            await until(lost.is_set)
            raise ow.Unavailable("The connection broke.")
        return answer

    monkeypatch.setattr(Postgres, "permit", losing)
    monkeypatch.setattr("onceward._runtime.effect.backlog.BATCH", 0)  # others take what is queued
    _, job = declare(app, Gauge(), concurrency=1)
    await reaches(app, await job.start(0), "waiting")
    await until(lambda: ledger.sql("SELECT 1 FROM onceward.permits"))
    lost.set()
    await until(lambda: not ledger.sql("SELECT 1 FROM onceward.permits"))


async def test_a_backlog_of_plain_functions_takes_few_threads_and_starves_no_tenant(ledger):
    began, gate = [], threading.Semaphore(0)

    def declare(app):
        @app.workflow(key="order")
        def slow(order: int):
            began.append(order)
            gate.acquire()

        return slow

    async with deployed(declare) as (_, slow):
        try:
            for tenant, orders in (("busy", range(300)), ("quiet", [-1])):
                with ow.tenant(tenant):
                    await asyncio.to_thread(list, map(slow.start, orders))
            await until(lambda: len(began) > 90)
            for most in range(100, 250, 10):
                assert len(began) <= most
                gate.release(10)
                await until(lambda: len(began) > most)  # noqa: B023
            assert -1 in began
        finally:
            gate.release(301)


async def test_the_code_of_a_workflow_does_not_notice_that_it_was_queued(app, monkeypatch):
    gauge, handled, suspend = Gauge(is_open=False), [], finish.suspend
    mail, _ = declare(app, gauge, concurrency=1)

    async def slowly(*arguments):
        await asyncio.sleep(1.5)  # in which its other call looks at the queue again
        return await suspend(*arguments)

    monkeypatch.setattr(finish, "suspend", slowly)

    @app.workflow(key="order")
    async def careful(order: int):
        try:
            await asyncio.gather(mail(order), mail(order + 10))
        except Exception as error:
            handled.append(error)

    @app.workflow(key="order")
    def plain(order: int):
        try:
            blocking(order)
        except Exception as error:
            handled.append(error)

    @app.tool(key="order", rate=(1, 3))
    def blocking(order: int) -> None: ...

    first = asyncio.create_task(mail(0))
    await until(lambda: gauge.calls)
    await reaches(app, id := await careful.start(1), "waiting")
    gauge.is_open = True
    ids = [id, *await asyncio.to_thread(list, map(plain.start, range(2)))]
    await asyncio.gather(first, *map(app.result, ids))
    assert (handled, len(gauge.calls)) == ([], 3)


@pytest.mark.parametrize("options", [{}, {"rate": 100}])
async def test_a_retry_after_stops_other_tenants_only_if_they_share_a_quota(app, options):
    @app.tool(key="order", wait=0.5, **options)
    async def post(order: int) -> None:
        if ow.current().tenant == "a":
            raise ow.NotSent("429", retry_after=600)

    assert (await held(of("a", post, 1))).kind == "unsent"
    assert (await held(of("a", post, 2))).kind == "queued"
    if options:
        assert (await held(of("b", post, 1))).kind == "queued"
    else:
        await of("b", post, 1)


async def test_an_effect_that_was_tried_does_not_go_to_the_back_of_the_queue(app, ledger):
    gauge = Gauge(is_open=False)
    _, job = declare(app, gauge, concurrency=1)
    await job.start(0)
    await until(lambda: gauge.calls)
    await asyncio.gather(*map(job.start, range(1, 80)))
    await until(lambda: count(ledger, "state = 'waiting'") == 79)
    gauge.first_error, gauge.is_open = ow.NotSent("connection refused"), True
    await app.result("job:0")
    assert len(gauge.calls) < 70


async def test_a_tool_that_calls_itself_does_not_wait_for_itself(app):
    gauge = Gauge(is_open=False)

    @app.tool(key="path")
    async def mkdir(path: str) -> None:
        if "/" in path:
            await gauge.serve(path)
            await mkdir(path.partition("/")[0])

    calls = asyncio.gather(*(mkdir(f"{number}/inner") for number in range(64)))
    await until(lambda: len(gauge.calls) == 64)
    gauge.is_open = True
    assert await calls == [None] * 64


async def test_a_limit_holds_whatever_the_databases_default_isolation(ledger):
    ledger.sql(f"ALTER DATABASE {ledger.database} SET default_transaction_isolation = serializable")
    gauge, options = Gauge(), {"concurrency": 1, "read_only": True}
    async with (
        deployed(declare, gauge, **options) as (_, (one, _)),
        deployed(declare, gauge, **options) as (_, (other, _)),
    ):
        for order in range(15):
            await asyncio.gather(one(order), other(order))
            await asyncio.sleep(0.04)
    assert gauge.peak[None] == 1


@pytest.mark.parametrize("due_at", ["NULL", "now()"], ids=["in the queue", "taken out"])
async def test_the_queue_of_a_tool_that_is_gone_turns_into_holds(ledger, monkeypatch, due_at):
    gauge = Gauge()
    async with deployed(declare, gauge, rate=(1, 600), wait=0.3) as (app, (mail, job)):
        await mail(0)
        await reaches(app, await job.start(1), "waiting")
    ledger.sql(f"UPDATE onceward.streams SET due_at = {due_at} WHERE topic ^@ 'queued:'")
    monkeypatch.setattr("onceward._runtime.effect.backlog.STRANDED_AFTER", 1)
    async with deployed(declare, gauge, name="email") as (app, _):
        await hold_of(app, "unsent")
        await reaches(app, "job:1", "held")
    assert len(gauge.calls) == 1


@pytest.mark.parametrize(
    "options",
    [{"concurrency": 0}, {"rate": "10/s"}, {"tenant_rate": (5, 0)}, {"rate": True}, {"rate": 1e9}],
)
def test_a_limit_that_cannot_be_kept_is_refused(options):
    with pytest.raises(ow.Invalid, match=f"{next(iter(options))} of mail must be"):
        declare(ow.App("shop"), None, **options)
