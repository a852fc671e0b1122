"""Workflows that sleep, and that wait for signals."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import anyio
import psycopg
import pytest
from support.deploys import deployed, hold_of
from support.shop import Provider, tool
from support.waiting import reaches, until

import onceward as ow

DAYS = timedelta(days=3)


def records(ledger, kind):
    return ledger.sql("SELECT count(*) FROM onceward.log WHERE route_status = %s", [kind])[0][0]


def ticket_on(app, provider, timeout=None):
    mail = tool(app, "mail", provider)

    @app.workflow(key="id")
    async def ticket(id: str):
        await mail(f"ask {id}")
        reply = await app.receive("reply", timeout)
        await mail(f"thank {id}")
        return reply

    return ticket


@pytest.mark.parametrize("seconds", [0.2, 1.5])
async def test_a_sleep_lasts_its_time_and_repeats_nothing(app, seconds):
    mail, times = tool(app, "mail", provider := Provider()), []

    @app.step
    async def now() -> float:
        return time.time()

    @app.workflow(key="id")
    async def remind(id: str):
        await mail("first")
        times.append(await now())
        await app.sleep(seconds)
        await mail("second")
        return await now() - times[0]

    assert await remind("7") >= seconds
    assert provider.acts == ["first", "second"]
    assert len(times) == (1 if seconds < 1 else 2)


async def test_a_long_wait_holds_no_task_or_thread_and_an_abort_ends_it(app):
    refunds, ended = Provider(), []
    charge = tool(app, "charge", Provider(), undo=refunds)

    @app.workflow(key="id")
    async def later(id: str):
        await charge(id)
        try:
            await app.sleep(DAYS)
        finally:
            ended.append(asyncio.current_task())

    @app.workflow(key="id")
    def plain(id: str):
        try:
            app.sleep_sync(datetime.now(UTC) + DAYS)
        except Exception:
            ended.append("swallowed")
        finally:
            ended.append(threading.current_thread())

    ids = [await later.start("7"), await asyncio.to_thread(plain.start, "8")]
    for id in ids:
        assert (await reaches(app, id, "waiting")).holds == ()
    await until(lambda: len(ended) == 2)
    await until(lambda: all(e.done() if asyncio.isfuture(e) else not e.is_alive() for e in ended))
    assert await app.holds() == []
    await app.abort(ids[0], by="al")
    with pytest.raises(ow.Aborted, match="al aborted it"):
        await app.result(ids[0])
    assert len(refunds.acts) == 1


async def test_what_a_finally_block_asks_for_is_not_sent_at_a_suspension(app):
    release, noted = tool(app, "release", provider := Provider()), []

    @app.step
    async def note() -> None:
        noted.append(1)

    @app.workflow(key="id")
    async def inner(id: str):
        try:
            await app.receive("done")
        finally:
            try:
                await note()
            finally:
                await release(id)

    @app.workflow(key="id")
    async def outer(id: str):
        await inner(id)

    await reaches(app, id := await outer.start("7"), "waiting")
    assert provider.requests == []
    await app.signal(id, "done")
    await app.result(id)
    assert (provider.acts, noted) == (["7"], [1])


async def test_a_signal_comes_back_as_it_was_sent_in_another_worker(ledger):
    provider, payload = Provider(), {"sum": Decimal("1.10"), "at": datetime.now(UTC), "raw": b"\0"}
    async with deployed(ticket_on, provider) as (app, ticket):
        await reaches(app, id := await ticket.start("7"), "waiting")
    async with ow.App("shop") as sender:
        await sender.signal(id, "reply", payload)
    async with deployed(ticket_on, provider) as (app, _):
        assert await app.result(id) == payload
    assert provider.acts == ["ask 7", "thank 7"]


async def test_signals_are_kept_in_order_taken_once_and_deduplicated(app):
    @app.workflow(key="id")
    async def chat(id: str):
        return [await app.receive("say") for _ in range(3)]

    await app.signal("chat:7", "say", "one", key=1)
    await app.signal("chat:7", "other", "never")
    assert (await app.status("chat:7")).state == "unstarted"
    await app.signal("chat:7", "say", "one", key="1")
    await app.signal("chat:7", "say", "two")
    with pytest.raises(ow.Conflict, match="another payload"):
        await app.signal("chat:7", "say", "uno", key=1)
    called = asyncio.create_task(chat("7"))
    await reaches(app, "chat:7", "waiting")
    await asyncio.gather(*(app.signal("chat:7", "say", "three", key=3) for _ in range(5)))
    assert await called == ["one", "two", "three"]
    await app.signal("chat:7", "say", "three", key=3)
    with pytest.raises(ow.Conflict, match="is committed"):
        await app.signal("chat:7", "say", "late")


async def test_a_signal_after_the_timeout_is_kept_for_the_next_receive(ledger):
    def declare(app):
        @app.workflow(key="id")
        async def ask(id: str):
            try:
                return "in time", await app.receive("reply", timeout=2)
            except TimeoutError:
                return "late", await app.receive("reply")

        return ask

    async with deployed(declare) as (app, ask):
        await ask.start("7")
        await until(lambda: records(ledger, "waits"))
    await asyncio.sleep(2.1)
    async with ow.App("shop") as sender:
        await sender.signal("ask:7", "reply", "yes")
    async with deployed(declare) as (app, _):
        assert await app.result("ask:7") == ("late", "yes")


async def test_a_timeout_that_is_not_caught_aborts(app):
    with pytest.raises(ow.Aborted, match="No signal reply came to ticket:7 in time"):
        await ticket_on(app, Provider(), timeout=0.1)("7")


async def test_a_retry_gets_no_signal_a_second_time(app):
    @app.workflow(key="id")
    async def decide(id: str):
        if (word := await app.receive("word")) == "no":
            raise ValueError(word)
        return word

    for word in ("no", "yes"):
        await app.signal("decide:7", "word", word, key=word)
    with pytest.raises(ow.Aborted):
        await decide("7")
    await app.signal("decide:7", "word", "no", key="no")
    assert await decide.retry("7") == "yes"


async def test_a_signal_commits_and_rolls_back_with_a_transaction_or_a_handler(app, ledger):
    id = await ticket_on(app, Provider()).start("7")
    async with await psycopg.AsyncConnection.connect(ledger.url) as tx:
        await app.signal(id, "reply", "rolled back", tx=tx)
        await tx.rollback()
    tries = []

    @app.inbox("replies")
    async def on_reply(message):
        tries.append(1)
        await app.signal(id, "reply", len(tries))
        if len(tries) == 1:
            raise RuntimeError("once")

    await app.send("replies", {})
    assert await app.result(id) == 2
    assert records(ledger, "signalled") == 1


async def test_workflows_signal_each_other_once_across_re_runs(app, ledger):
    @app.workflow(key="id")
    async def pong(id: str):
        for _ in range(3):
            await app.signal(f"ping:{id}", "ball", await app.receive("ball") + 1)

    @app.workflow(key="id")
    async def ping(id: str):
        ball = 0
        for _ in range(3):
            await app.signal(f"pong:{id}", "ball", ball)
            ball = await app.receive("ball")
        return ball, await app.result(f"pong:{id}")

    await pong.start("7")
    assert await ping("7") == (3, None)
    assert records(ledger, "signalled") == 6


async def test_a_nested_workflow_takes_its_own_signals_and_those_of_its_parent(app):
    @app.workflow(key="who")
    async def vote(who: str):
        return await app.receive("vote")

    @app.workflow(key="id")
    async def board(id: str):
        return await asyncio.gather(vote("al"), vote("bo"), vote("cy"))

    await app.signal("vote:cy", "vote", "early", key=1)
    await reaches(app, id := await board.start("7"), "waiting")
    await app.signal("vote:cy", "vote", "early", key=1)
    await app.signal("vote:bo", "vote", "late", key=1)
    await app.signal(id, "vote", "any")
    assert await app.result(id) == ["any", "late", "early"]


async def test_a_race_of_waits_goes_the_same_way_in_every_re_run(app):
    note, seen = tool(app, "note", provider := Provider()), []

    @app.workflow(key="id")
    async def desk(id: str):
        order = []
        while len(order) < 5:
            tasks = {asyncio.create_task(app.receive(name)): name for name in ("a", "b")}
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            order += [f"{tasks[task]}{task.result()}" for task in done]
            seen.append(tuple(order))
        await note(" ".join(order))

    id = await desk.start("7")
    for burst in (["b"], ["b", "a"], ["a", "b"]):
        await reaches(app, id, "waiting")
        for name in burst:
            await app.signal(id, name, len(burst))
        await until(lambda: len(max(seen, key=len, default=())) >= len(burst))  # noqa: B023
    await app.result(id)
    assert provider.acts == ["b1 b2 a2 a2 b2"]
    assert all(order == ("b1", "b2", "a2", "a2", "b2")[: len(order)] for order in seen)


async def test_a_wait_in_one_branch_does_not_stop_the_others(app):
    mail = tool(app, "mail", provider := Provider())

    @app.workflow(key="id")
    async def watch(id: str):
        async with asyncio.TaskGroup() as group:
            group.create_task(app.receive("stop"))
            await asyncio.sleep(0.3)
            await mail(id)

    @app.workflow(key="id")
    def plain(id: str):
        with ThreadPoolExecutor() as pool:
            pool.submit(lambda: time.sleep(0.3) or asyncio.run(mail(id)))
            app.receive_sync("stop")

    @app.workflow(key="id")
    def threaded(id: str):
        threading.Thread(target=lambda: time.sleep(0.3) or asyncio.run(mail(id))).start()
        app.receive_sync("stop")

    ids = [await asyncio.to_thread(flow.start, id) for flow, id in ((plain, "8"), (threaded, "9"))]
    for id in (await watch.start("7"), *ids):
        await reaches(app, id, "waiting")
    assert sorted(provider.acts) == ["7", "8", "9"]


async def within_wait_for(app):
    await asyncio.wait_for(app.receive("reply"), 0.3)


async def within_timeout(app):
    async with asyncio.timeout(0.3):
        await app.receive("reply")


async def within_anyio(app):
    with anyio.fail_after(0.3):
        await app.receive("reply")


async def within_stack(app):
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(asyncio.timeout(0.3))
        await app.receive("reply")


@pytest.mark.parametrize("wait", [within_wait_for, within_timeout, within_anyio, within_stack])
async def test_a_timeout_of_the_event_loop_fires_and_loses_no_later_signal(app, wait):
    mail = tool(app, "mail", provider := Provider())

    @app.workflow(key="id")
    async def ask(id: str):
        with contextlib.suppress(TimeoutError):
            await wait(app)
            return "at once"
        await mail("reminder")
        return await app.receive("reply")

    await reaches(app, id := await ask.start("7"), "waiting")
    await app.signal(id, "reply", "after the reminder")
    assert await app.result(id) == "after the reminder"
    assert provider.acts == ["reminder"]


async def test_a_delayed_start_runs_no_earlier(app):
    @app.workflow(key="id")
    async def job(id: str, when: str = ""):
        return time.time()

    began = time.time()
    far = await job.start_after(datetime.now(UTC) + DAYS, "far", when="mine")
    assert await job.start("far", when="mine") == far
    await job.start_after(1.5, "near")
    assert await job("near") - began >= 1.5
    assert (await app.status(far)).state == "waiting"
    with pytest.raises(TimeoutError, match="job:far is still waiting"):
        await app.result(far, timeout=0.1)


@pytest.mark.parametrize("change", ["removed", "added", "returns", "gathered"])
async def test_a_deploy_that_moves_a_wait_holds_before_anything_is_sent(ledger, change):
    provider, gathers = Provider(), change == "gathered"

    def declare(app, change):
        mail = tool(app, "mail", provider)

        @app.workflow(key="id")
        async def remind(id: str):
            if change == "added":
                await app.receive("first")
            await mail("hello")
            if change in (None, "added"):
                await (asyncio.gather(app.sleep(4)) if gathers else app.sleep(2))
            await (mail.on_commit if change == "returns" else mail)("reminder")

        return remind

    async with deployed(declare, None) as (app, remind):
        await remind.start("7")
        await until(lambda: records(ledger, "suspended" if gathers else "waits"))
    async with deployed(declare, change) as (app, _):
        assert "a sleep" in (await hold_of(app, "diverged")).reason
    assert provider.acts == ["hello"]
    async with deployed(declare, None) as (app, _):
        await app.result("remind:7")
    assert provider.acts == ["hello", "reminder"]


async def test_what_cannot_wait_or_be_signalled_is_refused(app):
    @app.workflow(key="id", tenant="shop")
    async def owned(id: str, shop: str):
        await app.speculate(lambda: app.receive("reply"))

    with pytest.raises(ow.Invalid, match="only inside a workflow"):
        await app.sleep(1)
    async with app.begin("block:7"):
        with pytest.raises(ow.Invalid, match="only in a workflow function"):
            await app.receive("reply")
    with pytest.raises(ow.Invalid, match="with a zone"):
        await owned.start_after(datetime(2030, 1, 1), "7", "acme")
    with pytest.raises(ow.Aborted, match="may lose cannot take the signal"):
        await owned("7", "acme")
    with pytest.raises(ow.Invalid, match="owned@TENANT:8"):
        await app.signal("owned:8", "reply")
    with pytest.raises(ow.Invalid, match="no workflow function named onwed"):
        await app.signal("onwed@acme:8", "reply")
    with pytest.raises(ow.Invalid, match="no id of one"):
        await app.signal("8", "reply")
    with ow.tenant("globex"), pytest.raises(ow.Conflict, match="another tenant's"):
        await app.signal("owned@acme:8", "reply")
    with ow.tenant("globex"), pytest.raises(ow.Conflict, match="another tenant's"):
        await app.result("owned@acme:7")
    with pytest.raises(ow.Invalid, match="has begun"):
        await app.result("owned@acme:8")
