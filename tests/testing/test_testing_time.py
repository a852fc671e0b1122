"""`onceward.testing` on workflows that wait: in trials, and on a ledger that skips time."""

import asyncio
import os
import subprocess
import sys
from datetime import datetime, timedelta

import psycopg
import pytest
from support.trials import DAY, FAULTS, app, charge, ends, fails_in, provider, run
from support.waiting import reaches, until

import onceward as ow
from onceward.testing import _clock

__all__ = ["app", "charge", "ends", "provider", "run"]  # fixtures

WORKER = """
import os, onceward as ow
app = ow.App("shop", lease=600)

@app.tool(key="order", idempotent=True)
def charge(order: str) -> None:
    os.kill(os.getpid(), 9)

charge("7")
"""


@pytest.fixture
def follow_up(app, provider):
    @app.tool(dedupes_for=DAY)
    async def mail(text: str) -> None:
        provider.once(text)

    @app.workflow(key="ticket")
    async def follow_up(ticket: str) -> str:
        await mail("question")
        try:
            return await app.receive("reply", timeout=3 * DAY)
        except TimeoutError:
            await mail("reminder")
        return await app.receive("reply")

    return follow_up


def test_timers_end_in_their_order_under_every_fault(app, run, charge, provider):
    @app.tool(dedupes_for=DAY, settles_in=3600)
    def note(text: str) -> None:
        provider.once(text)

    @app.workflow(key="name")
    def naps(name: str, days: list[int]) -> None:
        for number, length in enumerate(days):
            app.sleep_sync(length * DAY)
            note(f"{name}{number}")

    def scenario():
        naps.start_after(2 * DAY, "b", [1])
        naps("a", [2, 2])

    def check(trial):
        assert (trial.state, provider.effects) == ("committed", ["a0", "b0", "a1"])

    assert len(run(scenario, check)) == 1 + 3 * len(FAULTS)


def test_a_receive_times_out_or_comes_to_rest_waiting(app, run, follow_up, ends):
    async def awaited():
        await app.result(await follow_up.start("7"))

    waits = ends("waiting", "question", "reminder")
    for only in ("clean", "crash_after:mail#2"):
        run(lambda: follow_up("7"), waits, only=only)
    run(awaited, waits, only="clean")


def test_a_signal_is_sent_early_or_by_the_signaller(app, run, follow_up, provider, ends):
    async def early():
        await app.signal("follow_up:7", "reply", "yes")
        await app.signal("follow_up:8", "reply", "to a workflow that never begins")
        await follow_up("7")

    run(early, ends("committed", "question"), only="crash_after:mail")
    asked = []

    async def after_the_reminder(id, name):
        asked.append((id, name))
        if "reminder" in provider.effects:
            await app.signal(id, name, "sorry")

    check = ends("committed", "question", "reminder")
    (trial,) = run(lambda: follow_up("7"), check, signaller=after_the_reminder, only="clean")
    assert (trial.result, asked) == ("sorry", [("follow_up:7", "reply")] * 2)


def test_what_a_signal_lets_out_is_a_step(app, run, charge, ends):
    @app.workflow(key="order")
    async def pay(order: str) -> None:
        await charge(await app.receive("go"))

    check = ends("committed", "charge")
    trials = run(lambda: pay("7"), check, signaller=lambda id, name: app.signal(id, name, "7"))
    assert [trial.fault for trial in trials] == [None, *FAULTS]
    with fails_in("clean", "waits for a signal"):
        run(lambda: pay("7"), check)
    with pytest.raises(ZeroDivisionError):
        run(lambda: pay("7"), check, signaller=lambda id, name: 1 / 0)
    with pytest.raises(ow.Invalid, match="id and a signal's name"):
        run(lambda: pay("7"), check, signaller=lambda wait: None)


def test_a_timer_is_skipped_while_its_function_stays_in_memory(app, run, charge, ends):
    @app.workflow
    async def lingers() -> None:
        await asyncio.wait_for(app.sleep(3 * DAY), 600)
        await charge("7")

    run(lingers, ends("committed", "charge"), only="clean")


def test_a_result_is_not_waited_for_through_a_hold(app, run, provider, ends):
    mail = app.tool(lambda: provider.do("mail"), name="mail")
    flow = app.workflow(lambda: mail(), name="flow")
    run(lambda: app.result_sync(flow.start()), ends("held", "mail"), only="reply_lost:mail")


@pytest.mark.parametrize("only", ["clean", "reply_lost:mail#2", "crash_before:mail#2"])
def test_a_rate_is_waited_out_to_the_next_turn(app, run, provider, charge, ends, only):
    @app.tool(dedupes_for=7 * DAY, rate=(2, DAY))
    async def mail(number: int) -> None:
        provider.once(f"mail {number}")

    @app.workflow
    async def newsletter() -> None:
        for number in range(3):
            await mail(number)

    @app.workflow
    async def clock() -> None:
        await app.sleep(DAY - 600)
        await charge("before the turn")
        await app.sleep(1200)
        await charge("after it")

    async def scenario():
        await clock.start()
        await newsletter.start()

    effects = ["mail 0", "mail 1", "charge", "mail 2", "charge"]
    if only == "crash_before:mail#2":
        effects[1:3] = "charge", "mail 1"
    run(scenario, ends("committed", *effects), only=only)


def test_a_retry_after_is_waited_out_and_no_schedule_fires(app, run, provider, ends):
    @app.tool(key="order", dedupes_for=DAY)
    async def mail(order: str) -> None:
        if not provider.requests:
            provider.requests.append("too many")
            raise ow.NotSent("too many", retry_after=3600)
        provider.once(f"mail {order}")

    @app.workflow(schedule="* * * * *")
    async def report() -> None:
        await mail("scheduled")

    @app.workflow(key="order")
    async def send(order: str) -> None:
        await mail(order)

    async def scenario():
        await send.start_after(200, "8")
        await send.start("7")

    def check(trial):
        assert (trial.state, sorted(provider.effects)) == ("committed", ["mail 7", "mail 8"])

    run(scenario, check, only="clean")


async def test_a_skip_ends_timers_and_fires_schedules(onceward_ledger, app, follow_up, provider):
    times = []

    @app.workflow(schedule="0 9 * * *")
    async def report(time: datetime) -> None:
        times.append(time)

    def leases():
        with psycopg.connect(onceward_ledger.url) as connection:
            return connection.execute("SELECT epoch FROM onceward.leases").fetchall()

    async with app:
        await reaches(app, id := await follow_up.start("7"), "waiting")
        before, began = leases(), onceward_ledger.now()
        onceward_ledger.skip(timedelta(days=2))
        assert onceward_ledger.now() - began >= timedelta(days=2)
        await until(lambda: times and times[-1] > began + timedelta(days=1))
        # One that begins now counts from the new time.
        await reaches(app, await follow_up.start("8"), "waiting")
        assert provider.effects == ["question"] * 2

        onceward_ledger.skip(timedelta(days=1, seconds=1))
        await until(lambda: "reminder" in provider.effects)
        for ticket in "78":
            await app.signal(f"follow_up:{ticket}", "reply", "yes")
        assert await app.result(id) == await app.result("follow_up:8") == "yes"
        assert (provider.effects, leases()) == (["question", "question", "reminder"], before)


async def test_a_skip_ends_a_dead_workers_lease(onceward_ledger, app, provider):
    app.tool(lambda order: provider.do("charge"), name="charge", key="order", idempotent=True)
    assert subprocess.run([sys.executable, "-c", WORKER]).returncode == -9
    async with app:
        onceward_ledger.skip(601)
        await until(lambda: provider.effects == ["charge"])


def test_the_users_ledger_is_left_alone(ledger, onceward_rig, provider, monkeypatch):
    app, running = ow.App("shop", database_url=ledger.url), ow.App("running")
    mail = app.tool(lambda order: provider.do("mail"), name="mail", key="order")
    stray = running.tool(lambda: provider.do("stray"), name="stray")
    names_it = WORKER.replace("lease=600", f"database_url={ledger.url!r}")
    with running:
        monkeypatch.setenv("ONCEWARD_VAULT_KEY", "transit/theirs")
        settings = dict(os.environ)
        for _ in range(2):
            with onceward_rig.ledger() as private:
                mail("7"), mail("7")
                with pytest.raises(ow.Invalid, match="already running on another ledger"):
                    stray()
        assert dict(os.environ) == settings
        monkeypatch.delenv("ONCEWARD_VAULT_KEY")
    with onceward_rig.ledger():
        done = subprocess.run([sys.executable, "-c", names_it], capture_output=True, text=True)
        assert "is the wrong key" in done.stderr
        with pytest.raises(ow.Invalid, match="open already"), onceward_rig.ledger():
            pass
    assert provider.effects == ["mail"] * 2
    assert ledger.sql("SELECT count(*) FROM onceward.streams") == [(0,)]
    with pytest.raises(ow.Invalid, match="is gone"):
        private.skip(1)
    with app:
        mail("7")
    assert ledger.sql("SELECT count(*) FROM onceward.streams") == [(1,)]


def test_a_skip_says_why_it_cannot(onceward_ledger, app, monkeypatch):
    monkeypatch.setattr(_clock, "PATIENCE", 0.2)
    with pytest.raises(ow.Invalid, match="between zero and"):
        onceward_ledger.skip(-1)
    with app, psycopg.connect(onceward_ledger.url) as tx:
        app.signal_sync("follow_up:7", "reply", tx=tx)
        with pytest.raises(ow.Unavailable, match="transaction"):
            onceward_ledger.skip(DAY)
