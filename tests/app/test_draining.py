"""SIGTERM leaves no outcome unknown."""

import asyncio
import signal
import uuid

import pytest
from support import courier, hooks
from support.receiver import receiving  # noqa: F401
from support.running import COURIER, WORKER, running
from support.site import add_producer, operating, serving
from support.waiting import until

import onceward as ow
from onceward._ledger.postgres import Postgres
from onceward.client import Client


def count(ledger, where):
    return ledger.sql(f"SELECT count(*) FROM onceward.{where}")[0][0]


def unknowns(ledger):
    """Attempts that were seen as unknown, or never seen to end."""
    seen = str(ledger.sql("SELECT payload FROM onceward.log")).count('"seen":"unknown"')
    return seen + count(ledger, "streams WHERE stream LIKE 'effect:%' AND owner IS NOT NULL")


async def test_workers_under_load_hand_over_without_an_unknown_outcome(ledger, tmp_path):
    parcels = ["slow", *map(str, range(300))]
    async with ow.App("courier") as starter:

        @starter.workflow(key="parcel")
        async def ship(parcel: str) -> None:
            await asyncio.Event().wait()

        await asyncio.gather(*map(ship.start, parcels))

    with running(ledger, tmp_path, *WORKER, "--monitor", 0) as first:
        await until(lambda: "collect slow" in courier.read(tmp_path, "provider"))
        first.terminate()
        await first.says("Stopping")
        assert await first.get("/readyz") == (503, "The worker is draining.\n")
        assert await first.get("/healthz") == (200, "ok\n")
        (tmp_path / "answer").touch()
        assert await first.ends() == 0
    assert "deliver slow" not in courier.read(tmp_path, "provider")
    assert unknowns(ledger) == 0

    # Its lease was a minute long, which is more than this waits.
    with running(ledger, tmp_path, *WORKER):
        await until(lambda: count(ledger, "streams WHERE state = 'committed'") == len(parcels))
    calls = [f"{tool} {parcel}" for tool in ("collect", "deliver") for parcel in parcels]
    assert sorted(courier.read(tmp_path, "provider")) == sorted(calls)
    assert unknowns(ledger) == 0


async def test_a_worker_takes_no_work_while_a_handler_ends(ledger):
    app, handling, release, calls = ow.App("shop"), asyncio.Event(), asyncio.Event(), []

    @app.tool(key="order")
    async def mail(order: str) -> None:
        calls.append(order)

    @app.inbox("billing")
    async def bill(message):
        handling.set()
        await release.wait()

    async with app:
        id = await app.send("billing", {})
        await handling.wait()
        app._host().stop()
        late = asyncio.create_task(mail("7"))
        await until(lambda: calls or count(ledger, "log WHERE route_status = 'observed'"))
        release.set()
        with pytest.raises(ow.Held):
            await late
    assert calls == []

    async with app:
        assert (await app.status(id)).state == "done"
        await until(lambda: calls == ["7"])


async def test_a_relay_under_load_repeats_nothing(app, ledger, receiver, tmp_path):
    ids = await asyncio.gather(*(app.send("partner", n) for n in range(100)))
    relay = ("-m", "onceward", "relay", "partner", "--webhook", receiver.url, "--monitor", 0)
    relay += ("--secret-env", "HOOK_STANDARD")
    receiver.stalled = True
    with running(ledger, tmp_path, *relay, **hooks.SECRETS) as first:
        await until(lambda: receiver.ids and "Relaying" in first.output)
        first.terminate()
        await until(lambda: first.answers("/readyz", 503, "draining"))
        receiver.stalled = False
        assert await first.ends() == 0
    assert count(ledger, "streams WHERE state = 'done'") == len(receiver.ids) < len(ids)
    assert count(ledger, "streams WHERE owner IS NOT NULL") == 0

    with running(ledger, tmp_path, *relay, **hooks.SECRETS):
        await until(lambda: count(ledger, "streams WHERE state = 'done'") == len(ids))
    assert sorted(receiver.ids) == sorted(ids)


async def test_a_server_under_load_answers_all_that_it_has_recorded(ledger, tmp_path):
    with operating(ledger) as host:
        credential = add_producer(host, tmp_path / "east.json", "east", ["billing"])
    receipts = []

    async def keep_sending(client):
        with pytest.raises(ow.Unavailable):
            while True:
                receipts.append(await client.send("billing", None, key=uuid.uuid4().hex))

    with serving(ledger) as server:
        async with Client(server.url, credential, patience=0) as client:
            senders = asyncio.gather(*(keep_sending(client) for _ in range(8)))
            await until(lambda: len(receipts) > 50)
            server.terminate()
            await senders
        assert await asyncio.to_thread(server.wait, 30) == 0
    assert count(ledger, "streams WHERE app = 'bus:billing'") == len(receipts)
    assert count(ledger, "leases WHERE NOT ended") == 0


@pytest.mark.parametrize("kind", ["async", "plain"])
async def test_a_script_records_its_call_before_sigterm_ends_it(ledger, tmp_path, kind):
    with running(ledger, tmp_path, COURIER, kind) as script:
        await until(lambda: courier.read(tmp_path, "provider"))
        script.terminate()
        await until(lambda: courier.read(tmp_path, "draining"))
        (tmp_path / "answer").touch()
        assert await script.ends() == -signal.SIGTERM
    assert script.output == ""
    assert unknowns(ledger) == count(ledger, "leases WHERE NOT ended") == 0


async def test_a_handler_of_the_programs_own_is_left_alone(ledger):
    def own(*_):
        """Stands for a server's."""

    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        async with ow.App("shop"):
            ours = signal.getsignal(signal.SIGTERM)
            signal.signal(signal.SIGTERM, own)
            ours(signal.SIGTERM, None)  # as by a handler that chains to the one before
        assert signal.getsignal(signal.SIGTERM) is own

        async with ow.App("shop") as app:
            assert signal.getsignal(signal.SIGTERM) is own
            assert app.why_not_ready() is None
    finally:
        signal.signal(signal.SIGTERM, before)


async def test_what_a_stopping_worker_has_just_swept_is_due_again_at_once(ledger, monkeypatch):
    app, sweep, found = ow.App("courier", lease=600), Postgres.sweep, []

    @app.workflow
    async def ship() -> None: ...

    async def slowly(*args):
        found.extend(due := await sweep(*args))
        await until(lambda: not due or host.health.draining)
        await asyncio.sleep(0)
        return due

    monkeypatch.setattr(Postgres, "sweep", slowly)
    async with app:
        host = app._host()
        await ship.start()
        await until(lambda: found)
    assert count(ledger, "streams WHERE due_at > now() + interval '1 minute'") == 0
