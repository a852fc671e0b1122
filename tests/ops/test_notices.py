"""Each new hold reaches a callback, or a signed webhook, once."""

import asyncio
import json
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from standardwebhooks import Webhook
from support import courier, hooks
from support.receiver import receiving  # noqa: F401
from support.running import WORKER, running
from support.waiting import reaches, until

import onceward as ow
from onceward._bus.arrivals import STRANGERS
from onceward._ledger.bus import Arrival
from onceward._ledger.sql import SQL

RELAY = ("-m", "onceward", "relay", "--holds", "--secret-env", "HOOK_STANDARD", "--webhook")
PASSWORD = "correct-horse-battery"


def listen(app):
    heard = []

    @app.on_hold
    async def notify(hold):
        heard.append(hold)

    return heard


def black_box(app):
    @app.tool(key="order", pause_after=None)
    async def mail(order: str) -> None:
        raise ConnectionError("the line went dead")

    return mail


async def held(call):
    with pytest.raises(ow.Held) as caught:
        await call
    return caught.value.effect_id


def notices(ledger, state="%"):
    query = "SELECT count(*) FROM onceward.streams WHERE app LIKE 'bus:holds:%%' AND state LIKE %s"
    return ledger.sql(query, [state])[0][0]


async def all_looked_at(ledger):
    query = """SELECT count(*) FROM onceward.streams
        WHERE held_at <= now() AND app_notice_at IS DISTINCT FROM 'infinity'"""
    await until(lambda: ledger.sql(query) == [(0,)] and not notices(ledger, "waiting"))


async def test_a_hold_is_told_once_among_workers_and_again_when_it_comes_back(app, ledger):
    mail, heard = black_box(app), listen(app)
    async with ow.App("shop") as other:
        other.on_hold(lambda hold: heard.append(hold))
        ids = await asyncio.gather(*(held(mail(str(order))) for order in range(20)))
        await all_looked_at(ledger)

        assert sorted(hold.effect_id for hold in heard) == sorted(ids)
        told = {replace(hold, since=None) for hold in heard}
        assert told == {replace(hold, since=None, args=None) for hold in await app.holds()}
        assert all(abs(datetime.now(UTC) - hold.since).total_seconds() < 120 for hold in heard)

        await app.resolve(ids[0], happened=False, by="ada")
        await until(lambda: len(heard) > 20)
        await all_looked_at(ledger)
    assert [(hold.effect_id, hold.kind) for hold in heard[20:]] == [(ids[0], "unknown")]


async def test_fruitless_lookups_are_no_news(app, ledger):
    heard, looks = listen(app), []

    @app.tool(key="order", wait=0.3)
    async def reserve(order: str) -> None:
        raise ConnectionError

    @reserve.lookup
    async def find(order):
        looks.append(order)
        raise ConnectionError(f"failure {len(looks)}")

    id = await held(reserve("7"))
    await until(lambda: heard)
    for _ in range(2):
        before = len(looks)
        await app.look_again(id, by="ada")
        await until(lambda: len(looks) > before)  # noqa: B023
        await all_looked_at(ledger)

    assert [(hold.effect_id, hold.kind) for hold in heard] == [(id, "unknown")]


async def test_a_hold_that_begins_with_no_write_is_told(app, caplog, tmp_path):
    heard, answer = listen(app), tmp_path / "answer"

    @app.tool(key="order", timeout=0.1, wait=1.5)
    def hang(order: str) -> None:
        asyncio.run(until(answer.exists))

    try:
        id = await held(asyncio.to_thread(hang, "7"))
        await until(lambda: heard and f"Held (unknown): hang (effect {id})" in caplog.text)
    finally:
        answer.touch()
    assert [hold.effect_id for hold in heard] == [id]


async def test_approvals_residue_and_messages_are_told_without_secrets(app, ledger):
    heard = listen(app)

    @app.tool(key="user", approval=True, secret="password", wait=0)
    async def enrol(user: str, password: str) -> None:
        raise ConnectionError(f"POST /enrol?password={password}")

    @app.tool(key="order")
    async def ship(order: str) -> None: ...

    @app.workflow(key="order")
    async def book(order: str) -> None:
        await ship(order)
        raise ValueError("sold out")

    @app.inbox("billing", tries=1)
    async def bill(message):
        raise ValueError("no such account")

    id = await held(enrol("ada", PASSWORD))
    with pytest.raises(ow.Aborted):
        await book("7")
    await app.send("billing", {})
    host = app._host()
    stranger = Arrival("arrival-" + "0" * 32, "envelope", "east", "billing", "its seal is bad")
    await host.ask(lambda _: host.bus.index.hold_arrival(stranger, b"{}", STRANGERS, ""))
    await until(lambda: len(heard) == 4)
    await app.approve(id, by="bob")
    await until(lambda: len(heard) == 5)

    told = {hold.kind: hold for hold in heard}
    assert told.keys() == {"approval", "residue", "failing", "unverified_message", "unknown"}
    assert told["approval"].args == {"user": "ada", "password": "[secret]"}
    assert told["residue"].workflow_ids == ("book:7",)
    assert PASSWORD not in repr(heard)


async def test_a_workflows_own_hold_is_told_once_though_it_is_run_again(app, ledger):
    heard, runs = listen(app), []

    @app.workflow(key="order")
    async def book(order: str) -> None:
        runs.append(order)
        raise asyncio.CancelledError

    await book.start("7")
    await until(lambda: heard)
    before = len(runs)
    ledger.sql("UPDATE onceward.streams SET due_at = now() WHERE label = 'book'")
    await until(lambda: len(runs) > before)
    await reaches(app, "book:7", "held")
    await all_looked_at(ledger)

    assert [(hold.kind, hold.workflow_ids) for hold in heard] == [("stalled", ("book:7",))]


async def test_a_callback_that_keeps_failing_causes_no_notice_of_its_own(app, ledger, monkeypatch):
    monkeypatch.setattr("onceward._app.app.NOTICE_LIMITS", (1, 2, 30))
    calls = []

    @app.on_hold
    def page(hold):
        calls.append(hold.effect_id)
        if len(calls) <= 2:
            raise ConnectionError("the pager is down")

    id = await held(black_box(app)("7"))
    await until(lambda: notices(ledger, "held"))
    await all_looked_at(ledger)
    assert (notices(ledger), calls) == (1, [id, id])

    (notice,) = (hold for hold in await app.holds() if hold.kind == "failing")
    await app.resolve(notice.effect_id, happened=False, by="ada")
    await reaches(app, notice.effect_id, "done")
    assert calls == [id] * 3


async def test_a_hold_whose_finder_died_is_found_again_and_none_is_told_twice(app, ledger):
    mail, host = black_box(app), app._host()
    ids = [await held(mail("7"))]
    taken, _ = await host.ask(lambda _: host.bus.index.unnoticed(["shop"], 1, 10))
    assert len(taken) == 1 and not notices(ledger)

    heard = listen(app)
    await all_looked_at(ledger)
    ledger.sql("UPDATE onceward.streams SET app_notice_at = NULL")
    await all_looked_at(ledger)

    assert [hold.effect_id for hold in heard] == ids


async def test_the_webhook_tells_of_a_dead_workers_call_though_no_worker_is_left(
    ledger, receiver, tmp_path
):
    receiver.replies += ["hang_up", "503 Later"]
    async with ow.App("courier") as starter:

        @starter.workflow(key="parcel")
        async def ship(parcel: str) -> None:
            await asyncio.Event().wait()

        await ship.start("slow")
    with running(ledger, tmp_path, *RELAY, receiver.url, **hooks.SECRETS) as relay:
        with running(ledger, tmp_path, *WORKER, LEASE="1"):
            await until(lambda: courier.read(tmp_path, "provider"))
        await until(lambda: notices(ledger, "done"))
        relay.terminate()
        assert await relay.ends() == 0

    assert len(receiver.ids) == 3 and len(set(receiver.ids)) == notices(ledger) == 1
    _, headers, body, _ = receiver.requests[-1]
    notice = Webhook(hooks.STANDARD).verify(body, headers)
    assert notice["type"] == "hold.created"
    wanted = {"app": "courier", "tool": "collect", "kind": "unknown", "workflow_ids": ["ship:slow"]}
    assert wanted.items() <= notice["data"].items()


@pytest.mark.parametrize("scope", ["apps", "ledger"])
def test_a_poll_reads_none_of_the_old_holds(ledger, scope):
    ledger.sql(
        """INSERT INTO onceward.streams (
            head, opened_at, held_at, blocked, stream, app, code, state,
            app_notice_at, ledger_notice_at
        ) SELECT 1, now(), now() - n * interval '1 second', false, 'effect:' || n, 'shop',
            'tool:mail', '', 'infinity', 'infinity' FROM generate_series(1, 20000) n"""
    )
    query = b"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) " + SQL[f"unnoticed_in_{scope}"]
    for _ in range(2):
        ((plan,),) = ledger.sql(query, {"apps": ["shop", "bus:a"], "seconds": 1, "most": 100})
        top = plan[0]["Plan"]
        assert top["Shared Hit Blocks"] + top["Shared Read Blocks"] < 30, json.dumps(top)
        ledger.sql("ANALYZE")


def test_on_hold_takes_one_function_of_one_argument():
    app = ow.App("shop")
    for wrong in ("https://pager.example", lambda: None, lambda hold, tx: None):
        with pytest.raises(ow.Invalid, match="function of one argument"):
            app.on_hold(wrong)
    app.on_hold(lambda hold: None)
    with pytest.raises(ow.Invalid, match="already"):
        app.on_hold(lambda hold: None)
