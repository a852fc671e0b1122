"""A database that goes away, loses replies, rejects writes or keeps them waiting."""

import asyncio
import os
import signal
import threading
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import psycopg
import pytest
from support import faults
from support.agency import Agency
from support.faults import database_time_passes, observations
from support.link import Link
from support.remote import remote_tool
from support.shop import Provider, held, tool
from support.stored import stream_of
from support.waiting import reaches, until

import onceward as ow
from onceward._app.host import Host

provider, link, spawn = faults.provider, faults.link, faults.spawn

BOOKED = ["reserve 7", "charge 7", "ticket 7", "mail 7"]


def linked_app(ledger, link, lease=10):
    return ow.App("shop", database_url=link.instead_of(ledger.url), lease=lease)


def count(ledger, kind):
    return ledger.sql("SELECT count(*) FROM onceward.log WHERE route_status = %s", [kind])[0][0]


@pytest.mark.parametrize("how", ["closed", "silent"])
@pytest.mark.parametrize(
    ("kind", "sent_by_then"),
    [("begun", 0), ("claimed", 0), ("intent", 0), ("observed", 1)],
    ids=["start", "claim", "intent", "outcome"],
)
async def test_a_commit_whose_reply_is_lost_is_recognised_as_our_own(
    ledger, provider, link, kind, sent_by_then, how
):
    # Silence is given up on after a lease, and five seconds at least.
    app = linked_app(ledger, link, lease=5)
    mail = remote_tool(app, provider.port, "mail")

    @app.workflow(key="order")
    async def notify(order: str):
        return await mail(order)

    async def start_and_wait():
        await notify.start("7")
        return await notify("7")

    link.lose_reply(f'"{kind}"', how)
    repeat = link.hold(f'"{kind}"')
    async with app:
        answer = asyncio.create_task(start_and_wait())
        await repeat.sprung()
        assert count(ledger, kind) == 1
        assert len(provider.requests) == sent_by_then
        assert not answer.done()
        await repeat.release()
        assert await answer == {"receipt": 1}

    assert len(provider.requests) == 1
    assert [count(ledger, kind) for kind in ("begun", "claimed", "intent")] == [1] * 3
    # An attempt that has waited too long to start is given up unsent, and another is made.
    assert observations(ledger) in (["confirmed"], ["not_sent", "confirmed"])


async def test_a_read_that_overtakes_a_commits_reply_shows_all_of_the_commit(
    ledger, provider, link
):
    app = linked_app(ledger, link)
    mail = remote_tool(app, provider.port, "mail")
    link.lose_reply('"intent"', "closed")
    repeat = link.hold('"intent"')

    async with app, app.begin("chat"):
        first = asyncio.create_task(mail("7"))
        await repeat.sprung()
        # As a second caller of the workflow does, who has no need of its effects.
        await app._host().ask(lambda w: w.store.refresh([w.store.workflow(stream_of("chat"))]))
        second = asyncio.create_task(mail("7"))
        await asyncio.sleep(0)
        await app._host().ask(lambda _: asyncio.sleep(0))
        await repeat.release()
        assert await first == await second == {"receipt": 1}

    assert len(provider.requests) == 1


async def test_a_commit_that_arrives_after_its_own_repeat_changes_nothing(ledger, provider, link):
    original = link.delay('"intent"')
    async with linked_app(ledger, link) as app:
        mail = remote_tool(app, provider.port, "mail")
        assert await mail("7") == {"receipt": 1}
        index = ledger.sql("TABLE onceward.streams")

        await original.release()

        assert ledger.sql("TABLE onceward.streams") == index
        assert await mail("7") == {"receipt": 1}
    assert count(ledger, "intent") == len(provider.requests) == 1


async def test_work_that_was_handed_out_in_a_lost_reply_comes_due_again(ledger, provider, link):
    agency = Agency(linked_app(ledger, link, lease=2), provider.port)
    start_up = link.hold("SET due_at = clock_timestamp()")  # comes before the first sweep
    sweep = link.lose_reply("onceward.sweep", "closed")

    async with agency.app as app:
        await agency.book.start("7")
        await start_up.release()
        await sweep.sprung()
        await reaches(app, "book:7", "committed")

    assert provider.acts == BOOKED


class Outage(NamedTuple):
    ledger: Any
    url: str
    lasting: Any  # a context manager, inside which the database is away


@pytest.fixture(params=["stopped", "killed", "silent"])
async def outage(request, private_ledger):
    cluster = private_ledger.cluster

    @asynccontextmanager
    async def down():
        await asyncio.to_thread(cluster.stop if request.param == "stopped" else cluster.kill)
        yield
        await asyncio.to_thread(cluster.start)

    @asynccontextmanager
    async def silence():
        link.go_silent()
        yield
        link.restore()

    async with Link(cluster) as link:
        if request.param == "silent":
            yield Outage(private_ledger, link.instead_of(private_ledger.url), silence)
        else:
            yield Outage(private_ledger, private_ledger.url, down)


async def test_an_outage_sends_nothing_and_loses_nothing(provider, outage):
    app = ow.App("shop", database_url=outage.url, lease=2)
    mail, text = (remote_tool(app, provider.port, name) for name in ("mail", "text"))

    @app.workflow(key="order")
    async def notify(order: str):
        return [await mail(order), await text(order)]

    gate = provider.stall_reply("mail")
    async with app:
        under_way = asyncio.create_task(notify("7"))
        await gate.reached()

        async with outage.lasting():
            await gate.open()
            with pytest.raises(ow.Unavailable, match=r"database is unreachable.*Nothing was sent"):
                await mail("8")
            assert provider.acts == ["mail 7"]
            assert not under_way.done()

        # Nothing can be asked of a black box, so its receipt must have been kept.
        assert await under_way == [{"receipt": 1}, {"receipt": 2}]
        assert await mail("9") == {"receipt": 3}
        await database_time_passes(outage.ledger, 1)
        assert provider.acts == ["mail 7", "text 7", "mail 9"]
        assert await app.holds() == []
        assert await mail("8") == {"receipt": 4}


async def test_an_app_that_starts_during_an_outage_says_so_and_works_afterwards(
    private_ledger, provider
):
    app = ow.App("shop")
    mail = remote_tool(app, provider.port, "mail")
    private_ledger.cluster.stop()

    with pytest.raises(ow.Unavailable, match=r"database is unreachable.*Nothing was sent"):
        await mail("7")
    assert provider.requests == []

    private_ledger.cluster.start()
    async with app:
        assert await mail("7") == {"receipt": 1}


def test_a_caller_who_finds_the_runtime_just_closed_is_told_why(tmp_path):
    closed, asked = threading.Event(), threading.Event()

    class Lingering(asyncio.SelectorEventLoop):
        def close(self):
            super().close()
            closed.set()
            asked.wait(30)

    host = Host("shop", f"host={tmp_path}", False, 10, None, loop=Lingering())
    try:
        assert closed.wait(30)
        with pytest.raises(ow.Unavailable, match="database is unreachable"):
            host.wait(lambda _: asyncio.sleep(0))
    finally:
        asked.set()
    host.ended.result(30)


async def test_a_caller_is_told_when_the_server_has_no_connection_left_for_writes(ledger, provider):
    ledger.sql(f"ALTER DATABASE {ledger.database} CONNECTION LIMIT 2")
    app = ow.App("shop", lease=2)
    mail = remote_tool(app, provider.port, "mail")

    with pytest.raises(ow.Unavailable, match="too many connections"):
        async with app:
            await asyncio.wait_for(mail("7"), 20)

    assert provider.requests == []


async def test_an_outcome_whose_process_dies_before_it_is_written_is_unknown(
    ledger, provider, link, spawn
):
    outcome, worker = link.hold('"observed"'), await spawn(link.instead_of(ledger.url))
    answer = worker.call("mail", "7")
    await outcome.sprung()
    await worker.kill()
    assert not answer.done()
    agency = Agency(ow.App("shop", lease=2), provider.port)

    async with agency.app:
        error = await held(agency.mail("7"))

    assert "unknown whether mail" in error.reason
    assert observations(ledger) == ["unknown"]
    assert len(provider.requests) == 1


async def in_one_commit(app, link, opener, calls):
    """Starts the calls while another commit is under way, so that their writes share the next."""
    commit = link.hold("onceward.append")
    first = asyncio.create_task(opener)
    await commit.sprung()
    tasks = [asyncio.create_task(call) for call in calls]
    await asyncio.sleep(0)
    await app.holds()  # requests are served in order, so theirs have been queued by now
    await commit.release()
    await first
    return tasks


async def test_a_write_that_the_server_rejects_does_not_fail_its_neighbours(ledger, link):
    ledger.sql("ALTER TABLE onceward.log ADD CHECK (octet_length(payload) < 1200)")
    bank, orders = Provider(), [str(number) for number in range(10)]

    async with linked_app(ledger, link) as app:
        charge = tool(app, "charge", bank)
        calls = map(charge, [*orders[:5], "poison" * 80, *orders[5:]])
        tasks = await in_one_commit(app, link, charge("opener"), calls)

        with pytest.raises(ow.Unavailable, match="rejected a write"):
            await tasks.pop(5)
        await asyncio.gather(*tasks)

    assert sorted(bank.acts) == [*orders, "opener"]


async def test_a_write_that_an_open_transaction_blocks_does_not_stall_its_neighbours(ledger, link):
    bank, orders = Provider(), [str(number) for number in range(10)]
    app = linked_app(ledger, link)
    charge = tool(app, "charge", bank)

    @app.workflow(key="order")
    async def pay(order: str):
        return await charge(order)

    async with app, await psycopg.AsyncConnection.connect(ledger.url) as tx:
        await pay.start("blocked", tx=tx)
        calls = map(pay, ["blocked", *orders])
        blocked, *others = await in_one_commit(app, link, pay("opener"), calls)

        await asyncio.gather(*others)
        assert sorted(bank.acts) == [*orders, "opener"]
        assert not blocked.done()

        await tx.commit()
        assert await blocked == {"receipt": 12}
    assert bank.acts.count("blocked") == 1


async def test_many_workflows_share_their_commits(ledger):
    bank, app = Provider(), ow.App("shop")
    steps = [tool(app, name, bank) for name in ("reserve", "charge", "mail")]

    @app.workflow(key="order")
    async def book(order: str):
        for step in steps:
            await step(order)

    async with app:
        await asyncio.gather(*(book(str(order)) for order in range(200)))

    assert len(bank.acts) == 600
    # Alone, each of them would take eight.
    ((transactions,),) = ledger.sql("SELECT count(DISTINCT xmin::text) FROM onceward.log")
    assert transactions < 200


async def test_no_transaction_stays_open_across_a_call(ledger, provider):
    agency = Agency(ow.App("shop", lease=2), provider.port)
    gates = [provider.stall_reply(action) for action in ("charge", "undo-charge")]

    async with agency.app:
        booking = asyncio.create_task(agency.book("7", sold_out=True))
        for gate in gates:
            await gate.reached()
            ((during,),) = ledger.sql("SELECT clock_timestamp()")
            await database_time_passes(ledger, 0.5)
            sessions = ledger.sql(
                "SELECT coalesce(xact_start < %s, false) FROM pg_stat_activity "
                "WHERE datname = current_database() AND application_name = 'onceward'",
                [during],
            )
            assert set(sessions) == {(False,)}
            await gate.open()
        with pytest.raises(ow.Aborted):
            await booking


async def test_an_intent_survives_a_crash_although_the_role_has_synchronous_commit_off(
    private_ledger, provider
):
    ledger = private_ledger
    ledger.sql("ALTER ROLE onceward_runtime SET synchronous_commit = off")
    # With the background writer frozen, what a commit does not flush dies with the server.
    writer = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'"
    ((pid,),) = await until(lambda: ledger.sql(writer))
    os.kill(pid, signal.SIGSTOP)
    with psycopg.connect(ledger.url) as connection:
        assert connection.execute("SHOW synchronous_commit").fetchall() == [("off",)]
    gate = provider.stall_reply("mail")

    async with ow.App("shop") as app:
        answer = asyncio.create_task(remote_tool(app, provider.port, "mail")("7"))
        await gate.reached()
        ledger.cluster.kill()
        ledger.cluster.start()
        intents = count(ledger, "intent")
        await gate.open()

        assert intents == 1
        assert await answer == {"receipt": 1}
