"""Handlers and senders that do what real code does: threads, tasks, snapshots and exits."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from support.bank import Bank
from support.waiting import reaches, until

import onceward as ow

PAY = {"cents": 900}


@pytest.fixture
def bank(ledger):
    return Bank(ledger)


def sent_to(ledger, destination):
    query = "SELECT count(*) FROM onceward.streams WHERE app = %s"
    return ledger.sql(query, [f"bus:{destination}"])[0][0]


async def test_an_old_snapshot_can_send_in_order_unless_its_lane_has_moved(ledger):
    async with await psycopg.AsyncConnection.connect(ledger.url) as tx:
        await tx.set_isolation_level(psycopg.IsolationLevel.REPEATABLE_READ)
        await tx.execute("SELECT 1")
        async with ow.App("shop") as app:
            await app.send("billing", PAY, ordered=True, tx=tx)
            await tx.commit()
            await tx.execute("SELECT 1")
            await app.send("billing", PAY, ordered=True)
            with pytest.raises(psycopg.errors.SerializationFailure):
                await app.send("billing", PAY, ordered=True, tx=tx)
            await tx.rollback()

    assert sent_to(ledger, "billing") == 2
    assert ledger.sql("SELECT count(*) FROM onceward.leases") == [(1,)]


async def test_a_pipeline_can_send(app, ledger):
    async with await psycopg.AsyncConnection.connect(ledger.url) as tx, tx.pipeline():
        id = await app.send("billing", PAY, tx=tx)

    assert (await app.status(id)).state == "waiting"


async def test_a_connection_that_was_used_after_its_handler_harms_no_later_message(app, bank):
    kept = []

    @app.inbox("billing")
    async def handle(message, tx):
        kept.append(tx)
        await bank.book(message, tx)

    await reaches(app, await app.send("billing", PAY, key="1"), "done")
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        await kept[0].execute("INSERT INTO entries (key) VALUES ('late')")
    await reaches(app, await app.send("billing", PAY, key="2"), "done")

    assert bank.keys == ["1", "2"]


async def test_a_handler_cannot_commit_after_a_rollback_of_its_own(app, bank):
    @app.inbox("billing", tries=1)
    async def handle(message, tx):
        await tx.execute("ROLLBACK")
        await bank.book(message, tx)
        await tx.execute("COMMIT")

    await reaches(app, await app.send("billing", PAY), "held")

    assert bank.keys == []


@pytest.mark.parametrize("ending", ["commit", "rollback"])
async def test_a_handler_that_tries_to_end_its_transaction_is_refused(app, bank, ending):
    @app.inbox("billing", concurrency=1, tries=1)
    async def handle(message, tx):
        await bank.book(message, tx)
        with pytest.raises(psycopg.ProgrammingError):
            await getattr(tx, ending)()

    for key in "12":
        await reaches(app, await app.send("billing", PAY, key=key), "done")

    assert bank.keys == ["1", "2"]


async def test_a_constraint_that_fails_at_the_commit_costs_that_message_alone_a_try(app, ledger):
    ledger.sql("CREATE TABLE seats (seat int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    ledger.sql("GRANT ALL ON seats TO PUBLIC")

    @app.inbox("seats", concurrency=1, tries=1)
    async def handle(message, tx):
        await tx.execute("INSERT INTO seats VALUES (%s)", [message.payload])

    for key, seat, state in (("a", 1, "done"), ("b", 1, "held"), ("c", 2, "done")):
        await reaches(app, await app.send("seats", seat, key=key), state)

    assert ledger.sql("SELECT seat FROM seats ORDER BY seat") == [(1,), (2,)]


async def test_a_send_that_is_under_way_when_its_handler_returns_fails_the_try(app, ledger):
    tasks = []

    @app.inbox("billing", tries=1)
    async def handle(message):
        tasks.append(asyncio.create_task(app.send("audit", PAY)))
        await asyncio.sleep(0)

    status = await reaches(app, await app.send("billing", PAY), "held")

    assert "Await it" in status.cause
    with pytest.raises(ow.Invalid, match="has ended"):
        await tasks[0]
    assert sent_to(ledger, "audit") == 0


async def test_the_threads_of_a_handler_share_its_transaction(app, ledger):
    @app.inbox("billing", tries=1)
    def handle(message):
        with ThreadPoolExecutor(4) as pool:
            runs = [contextvars.copy_context().run for _ in range(4)]
            list(pool.map(lambda run: run(app.send_sync, "audit", PAY, ordered=True), runs))

    await reaches(app, await app.send("billing", PAY), "done")

    assert sent_to(ledger, "audit") == 4


async def test_a_hung_thread_keeps_its_place(app):
    go, started = threading.Event(), []

    @app.inbox("billing", concurrency=1, timeout=0.2, tries=1)
    def handle(message):
        started.append(message.key)
        go.wait(30)

    @app.inbox("other")
    async def other(message): ...

    first, second = [await app.send("billing", PAY, key=key) for key in "12"]
    await reaches(app, first, "held")
    await reaches(app, await app.send("other", PAY), "done")
    assert started == ["1"]
    go.set()

    await reaches(app, second, "done")


def test_the_end_of_an_event_loop_costs_no_try(ledger):
    app, runs = ow.App("shop"), []

    @app.inbox("billing", tries=1)
    async def handle(message):
        runs.append(1)
        if len(runs) == 1:
            await asyncio.Future()

    async def script():
        id = await app.send("billing", PAY)
        await until(lambda: runs)
        return id

    id = asyncio.run(script())
    with app:
        assert asyncio.run(reaches(app, id, "done", "held")).state == "done"


async def test_a_message_dropped_out_of_turn_lets_no_other_pass_a_held_one(app, ledger):
    seen = []

    @app.inbox("billing", tries=1)
    async def handle(message):
        seen.append(message.key)
        raise ValueError

    ids = [await app.send("billing", PAY, key=key, ordered=True) for key in "123"]
    await reaches(app, ids[0], "held")
    await app.abort(ids[1], by="ops")
    ledger.sql("UPDATE onceward.streams SET place = NULL")

    async def both():
        return holds if len(holds := await app.holds()) == 2 else None

    assert ([hold.kind for hold in await until(both)], seen) == (["failing", "behind"], ["1"])


async def test_a_check_sees_a_message_and_can_veto_it(app, ledger):
    @app.workflow(key="cents")
    async def bill(cents: int) -> None:
        await app.send("billing", {"cents": cents})

    bill.check(lambda staged: staged[0].args["payload"].pop("cents") < 1000)

    await bill(900)
    with pytest.raises(ow.Aborted):
        await bill(1000)

    sent = ledger.sql("SELECT payload FROM onceward.log WHERE route_status = 'sent'")
    assert [b'"payload":{"cents":900}' in payload for (payload,) in sent] == [True]


def test_trials_come_to_rest_for_a_workflow_that_sends(onceward_rig):
    app = ow.App("shop")

    @app.tool(idempotent=True)
    async def reserve() -> None: ...

    @app.workflow
    async def book() -> str:
        await reserve()
        return await app.send("billing", PAY)

    async def check(trial):
        assert (await app.status(trial.result)).state == "waiting"

    assert len(onceward_rig.run(app, book, check)) > 1
