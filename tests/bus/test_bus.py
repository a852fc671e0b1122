"""Sending messages and handling them, inside one ledger."""

import asyncio
import threading

import psycopg
import pytest
from psycopg.rows import dict_row
from support.bank import Bank
from support.waiting import reaches, until

import onceward as ow

PAY = {"cents": 900}


@pytest.fixture
def bank(ledger):
    return Bank(ledger)


@pytest.fixture
def billing(app, bank):
    """The messages that a handler has booked."""
    seen = []

    @app.inbox("billing")
    async def handle(message, tx):
        await bank.book(message, tx)
        seen.append(message)

    return seen


def connect(ledger, **options):
    return psycopg.AsyncConnection.connect(ledger.url, **options)


async def test_the_same_key_twice_is_one_message(app, bank, billing):
    ids = await asyncio.gather(*(app.send("billing", PAY, key=key) for key in ("7", 7, "7")))
    await reaches(app, ids[0], "done")

    assert {*ids, await app.send("billing", {"cents": 900.0}, key="7")} == {ids[0]}
    await reaches(app, await app.send("billing", PAY, key="8"), "done")
    assert bank.keys == ["7", "8"]
    first = billing[0]
    assert (first.id, first.producer, first.destination) == (ids[0], "shop", "billing")


async def test_the_same_key_with_another_payload_is_a_conflict(app):
    await app.send("billing", PAY, key="7")

    with pytest.raises(ow.Conflict, match=r'was \{"cents":900\} and is now \{"cents":901\}'):
        await app.send("billing", {"cents": 901}, key="7")


@pytest.mark.parametrize(
    ("destination", "payload", "key", "cause"),
    [
        ("bill:ing", PAY, "7", "name of a destination"),
        ("billing", PAY, "", "key must be"),
        ("billing", PAY, "a\0", "key must be"),
        ("billing", PAY, 1.5, "key must be"),
        ("billing", float("nan"), "7", "JSON has no nan"),
        ("billing", "x" * (2 << 20), "7", "larger than the limit"),
    ],
    ids=["destination", "empty key", "NUL", "fraction", "NaN", "large"],
)
async def test_bad_input_is_refused_unrecorded(app, ledger, destination, payload, key, cause):
    with pytest.raises(ow.Invalid, match=cause):
        await app.send(destination, payload, key=key)

    assert ledger.sql("SELECT count(*) FROM onceward.log") == [(0,)]


async def test_a_late_commit_is_handled_and_a_rollback_blocks_nothing(app, ledger, bank, billing):
    async with await connect(ledger) as first, await connect(ledger) as third:
        one = await app.send("billing", PAY, key="1", tx=first)
        two = await app.send("billing", PAY, key="2")
        three = await app.send("billing", PAY, key="3", tx=third)
        await reaches(app, two, "done")
        await third.rollback()
        await first.commit()
    await reaches(app, one, "done")
    await reaches(app, await app.send("billing", PAY, key="4"), "done")

    assert bank.keys == ["2", "1", "4"]
    with pytest.raises(ow.Invalid, match="no message"):
        await app.status(three)


async def test_a_transaction_sees_its_own_messages(app, ledger, bank, billing):
    kinds = {"row_factory": dict_row, "cursor_factory": psycopg.AsyncRawCursor}
    async with await connect(ledger, **kinds) as tx:
        await app.send("billing", PAY, key="0", ordered=True, tx=tx)
        await tx.rollback()
        ids = [await app.send("billing", PAY, key=key, ordered=True, tx=tx) for key in "1213"]
        with pytest.raises(ow.Conflict):
            await app.send("billing", {"cents": 1}, key="1", tx=tx)
    await reaches(app, ids[-1], "done")

    assert bank.keys == ["1", "2", "3"]


async def test_a_handler_that_fails_leaves_nothing_and_is_held_alone(app, bank):
    broken, tries = True, []

    @app.workflow(key="order")
    async def ship(order: str) -> None: ...

    @app.inbox("billing", tries=2)
    async def handle(message, tx):
        await bank.book(message, tx)
        sent[message.key] = await app.send("audit", PAY, key=message.key), await ship.start("7")
        if broken and message.key == "bad":
            tries.append(message.key)
            raise RuntimeError("no such account")

    sent = {}
    bad = await app.send("billing", PAY, key="bad")
    await reaches(app, bad, "held")

    for id in sent["bad"]:
        with pytest.raises(ow.Invalid, match="There is no"):
            await app.status(id)
    await reaches(app, await app.send("billing", PAY, key="good"), "done")
    (hold,) = await app.holds()
    assert (hold.effect_id, hold.kind, len(tries), bank.keys) == (bad, "failing", 2, ["good"])
    assert "RuntimeError: no such account" in hold.reason

    broken = False
    await app.resolve(bad, happened=False, by="ops")
    await reaches(app, bad, "done")
    await reaches(app, "ship:7", "committed")
    assert (await app.status(sent["bad"][0])).state == "waiting"
    assert (bank.keys, await app.holds()) == (["good", "bad"], [])


async def commits(tx):
    await tx.commit()


async def commits_in_sql(tx):
    await tx.execute("COMMIT")


async def rolls_back_in_sql(tx):
    await tx.execute("ROLLBACK")
    await tx.execute("SELECT 1")


async def swallows_an_error(tx):
    with pytest.raises(psycopg.errors.DivisionByZero):
        await tx.execute("SELECT 1 / 0")


async def hangs(tx):
    await asyncio.Future()


@pytest.mark.parametrize(
    "slip", [commits, commits_in_sql, rolls_back_in_sql, swallows_an_error, hangs]
)
async def test_a_handler_cannot_part_its_sql_from_the_mark_that_it_is_done(app, bank, slip):
    @app.inbox("billing", tries=1, timeout=1 if slip is hangs else 30)
    async def handle(message, tx):
        await bank.book(message, tx)
        await slip(tx)

    await reaches(app, await app.send("billing", PAY), "held")

    assert bank.keys == []


async def test_a_handler_cannot_call_a_tool(app):
    calls = []

    @app.tool
    async def charge() -> None:
        calls.append(1)

    @app.inbox("billing", tries=1)
    async def handle(message):
        await charge()

    id = await app.send("billing", PAY)
    await reaches(app, id, "held")

    assert calls == []
    assert ".start()" in (await app.status(id)).cause


async def test_a_plain_handler_that_outlives_its_timeout_commits_nothing(app, bank):
    late, ended = threading.Event(), []

    @app.inbox("billing", timeout=0.5)
    def handle(message, tx):
        bank.book(message, tx)
        ids.append(app.send_sync("audit", PAY) if ids else None)
        if len(ids) == 1:
            late.wait(30)
            ended.append(tx)

    ids = []
    await reaches(app, await app.send("billing", PAY, key="7"), "done")
    late.set()
    await until(lambda: ended and ended[0].closed)

    assert bank.keys == ["7"]
    assert (await app.status(ids[-1])).state == "waiting"


async def test_order_is_kept_across_workers_and_failures(app, ledger, bank):
    failed = set()

    async def handle(message, tx):
        await bank.book(message, tx)
        if message.key in ("3", "17") and message.key not in failed:
            failed.add(message.key)
            raise RuntimeError

    other = ow.App("shop", lease=2)
    for worker in (app, other):
        worker.inbox("billing")(handle)
    async with other:
        for n in range(30):
            id = await (app, other)[n % 2].send("billing", PAY, key=n, ordered=True)
        await reaches(app, id, "done")

    assert bank.keys == [str(n) for n in range(30)]


async def test_a_held_message_stops_only_its_own_lane_even_if_the_index_lies(app, ledger, bank):
    @app.inbox("billing", tries=1)
    async def handle(message, tx):
        await bank.book(message, tx)
        assert message.key != "first"

    first = await app.send("billing", PAY, key="first", ordered=True)
    second = await app.send("billing", PAY, key="second", ordered=True)
    await reaches(app, first, "held")
    ledger.sql("UPDATE onceward.streams SET place = NULL")
    async with ow.App("till") as till:
        await reaches(app, await till.send("billing", PAY, key="other", ordered=True), "done")

    async def is_behind():
        return [hold.kind for hold in await app.holds()] == ["failing", "behind"]

    await until(is_behind)
    assert bank.keys == ["other"]
    await app.abort(first, by="ops")
    await reaches(app, second, "done")
    assert (bank.keys, (await app.status(first)).state) == (["other", "second"], "discarded")


CHANGES = {
    "event_id": "gen_random_uuid()",
    "effect_id": "effect_id || 'x'",
    "log_id": "2",
    "producer_id": "'till'",
    "schema_version": "2",
    "session_epoch": "session_epoch + 1",
    "destination": "destination || 'x'",
    "route_status": "'done'",
    "issued_at": "issued_at + interval '1 microsecond'",
    "payload_digest": "''",
    "payload": "set_byte(payload, 30, get_byte(payload, 30) # 1)",
}


async def test_a_change_to_any_field_in_the_table_holds_the_message_until_mended(app, ledger, bank):
    ids = {name: await app.send("billing", PAY, key=name) for name in CHANGES}
    ledger.sql("CREATE TABLE backup AS TABLE onceward.log")
    for name, value in CHANGES.items():
        ledger.sql(f"UPDATE onceward.log SET {name} = {value} WHERE effect_id = %s", [ids[name]])

    async def handle(message, tx):
        await bank.book(message, tx)

    app.inbox("billing")(handle)
    await reaches(app, await app.send("billing", PAY, key="sound"), "done")

    holds = {(hold.effect_id, hold.kind) for hold in await app.holds()}
    assert holds == {(id, "bad_seal") for id in ids.values()}
    assert bank.keys == ["sound"]

    ledger.sql(
        "DELETE FROM onceward.log WHERE rtrim(effect_id, 'x') IN (SELECT effect_id FROM backup); "
        "INSERT INTO onceward.log TABLE backup"
    )
    for id in ids.values():
        await reaches(app, id, "done")
    assert sorted(bank.keys) == sorted([*CHANGES, "sound"])


async def test_a_workflow_sends_only_if_it_commits(app, bank, billing):
    @app.tool(key="order")
    async def mail(order: str) -> None:
        if order == "refused":
            raise ow.Refused("no such address")

    @app.workflow(key="order", require=["speculation-safe"], tools=[mail])
    async def book(order: str) -> str:
        await app.send("billing", PAY, key=order, ordered=True)
        id = await app.send("billing", PAY, ordered=True)
        await mail.on_commit(order)
        assert order != "raises"
        return id

    for order in ("raises", "refused"):
        with pytest.raises(ow.Aborted):
            await book(order)
    await reaches(app, await book("7"), "done")

    assert bank.keys == ["7", billing[1].key]


async def test_a_workflow_learns_of_a_conflict_where_it_sends(app):
    await app.send("billing", PAY, key="7")

    async with app.begin("turn"):
        with pytest.raises(ow.Conflict):
            await app.send("billing", {"cents": 1}, key="7")


async def test_leaving_the_app_lets_a_running_handler_finish(ledger, bank):
    app, inside = ow.App("shop"), asyncio.Event()

    @app.inbox("billing")
    async def handle(message, tx):
        inside.set()
        await until(lambda: app._running is None)
        await bank.book(message, tx)
        await app.send("audit", PAY)

    async with app:
        await app.send("billing", PAY, key="7")
        await inside.wait()

    assert (bank.keys, app._running) == (["7"], None)
