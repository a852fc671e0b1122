"""`onceward.testing`, used as its users would. Effects are counted at the provider."""

import asyncio
import contextlib
import contextvars
import os
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import guide
from support.trials import DAY, FAULTS, fails_in
from support.trials import app as app
from support.trials import charge as charge
from support.trials import ends as ends
from support.trials import provider as provider
from support.trials import run as run

import onceward as ow
from onceward.testing import Rig


@pytest.fixture
def mail(app, provider):
    @app.tool(key="order")
    def mail(order: str) -> None:
        provider.do("mail")

    return mail


def test_a_correct_saga_passes_every_trial(app, provider, run, charge):
    @app.tool(key="order", settles_in=300)
    async def reserve(order: str) -> str:
        return provider.do("reserve", ow.current().effect_id)

    @reserve.lookup
    async def find(order: str):
        return provider.ids.get(ow.current().effect_id, ow.ABSENT)

    @app.workflow(key="order")
    async def book(order: str) -> str:
        await charge.on_commit(order)
        return await reserve(order)

    def check(trial):
        assert (trial.state, trial.result, trial.holds) == ("committed", "reserve", ())
        assert provider.effects == ["reserve", "charge"]
        repeated = trial.name in ("reply_lost:charge", "crash_after:charge")
        assert provider.requests.count("charge") == 1 + repeated

    names = [trial.name for trial in run(lambda: book("7"), check)]
    assert names == ["clean", *(f"{f}:{step}" for step in ("reserve", "charge") for f in FAULTS)]


def test_undos_are_steps(app, run, charge, ends):
    @app.workflow(key="order")
    async def book(order: str) -> None:
        await charge(order)
        raise ValueError("sold out")

    trials = run(lambda: book("7"), ends("aborted", "charge", "refund"))
    assert [trial.fault for trial in trials if trial.step == "refund"] == list(FAULTS)


def test_a_tool_that_does_not_pass_its_effect_id_is_exposed(app, provider, run, ends):
    @app.tool(key="order", dedupes_for=DAY)
    def charge(order: str) -> str:
        return provider.do("charge", uuid.uuid4(), dedupe=True)

    with fails_in("reply_lost:charge"):
        run(lambda: charge("7"), ends("committed", "charge"))
    assert provider.effects == ["charge", "charge"]


def test_a_lookup_for_the_wrong_thing_is_exposed(app, provider, run, ends):
    @app.tool(key="order", settles_in=300)
    def reserve(order: str) -> str:
        return provider.do("reserve", ow.current().effect_id)

    @reserve.lookup
    def find(order: str):
        return provider.ids.get(order, ow.ABSENT)

    with fails_in("crash_after:reserve"):
        run(lambda: reserve("7"), ends("committed", "reserve"), only="crash_after:reserve")
    assert provider.effects == ["reserve", "reserve"]


def test_a_random_value_outside_a_step_is_exposed(app, provider, run, ends):
    @app.tool(key="order", dedupes_for=DAY)
    def issue(order: str, code: str) -> str:
        return provider.once("issue")

    @app.step
    def new_code() -> str:
        return uuid.uuid4().hex

    @app.workflow
    def voucher(recorded: bool) -> None:
        issue("7", new_code() if recorded else uuid.uuid4().hex)

    with fails_in("crash_before:issue", "issue") as failure:
        run(lambda: voucher(False), ends("committed", "issue"))
    assert "An earlier run" in failure.value.__notes__[0]
    run(lambda: voucher(True), ends("committed", "issue"), only="crash_before:issue")


def test_a_black_box_is_held_until_it_is_resolved(app, provider, run, mail, charge):
    @app.workflow(key="order")
    async def book(order: str) -> None:
        mail(order)  # a plain call, so a crash freezes the whole event loop
        await charge(order)

    def check(trial):
        sent = trial.fault == "crash_after"
        assert (trial.state, provider.requests) == ("held", ["mail"] * sent)
        (hold,) = trial.holds
        trial.resolve(hold.effect_id, happened=sent)
        assert (trial.state, provider.requests) == ("committed", ["mail", "charge"])

    run(lambda: book("7"), check, only="request_lost:mail")
    (trial,) = run(lambda: book("7"), check, only="crash_after:mail")
    with pytest.raises(ow.Invalid, match="is over"):
        trial.resolve("any", happened=True)


def test_a_sibling_that_the_crash_kept_from_starting_is_waited_for(app, provider, run, charge):
    @app.tool(key="order", settles_in=7 * DAY)
    async def reserve(order: str) -> str:
        return provider.do("reserve", ow.current().effect_id)

    reserve.lookup(lambda order: provider.ids.get(ow.current().effect_id, ow.ABSENT))

    @app.workflow(key="order")
    async def book(order: str) -> None:
        await asyncio.gather(charge(order), reserve(order))

    def check(trial):
        assert (trial.state, sorted(provider.effects)) == ("committed", ["charge", "reserve"])

    run(lambda: book("7"), check, only="crash_after:charge")


def test_a_lookup_that_can_prove_nothing_comes_to_rest_held(run, mail, ends):
    mail.lookup(lambda order: ow.ABSENT)
    run(lambda: mail("7"), ends("held"), only="request_lost:mail")


@pytest.mark.parametrize("plain", [False, True])
def test_dead_code_sends_nothing_and_its_objects_are_gone(app, provider, run, mail, plain):
    made, seen, unwound = [], [], []

    @app.tool(dedupes_for=DAY)
    def pick(n: int) -> dict:
        made.append({provider.once("pick"): (n, n)})
        return made[-1]

    @contextlib.contextmanager
    def cleaning_up():
        try:
            yield
        except BaseException:
            provider.do("by hand")
            try:
                mail("7")
            finally:
                unwound.append(provider.effects[-1])

    def in_a_thread() -> None:
        with cleaning_up():
            seen.append(pick(1))
            pick(2)

    @app.tool(dedupes_for=DAY, name="slow")
    async def slow() -> None:
        provider.once("pick")

    async def on_the_loop() -> None:
        with cleaning_up():
            seen.append(pick(1))
            await asyncio.gather(slow())

    def check(trial):
        assert (trial.state, provider.effects) == ("committed", ["pick", "pick"])
        assert seen == [{"pick": (1, 1)}] * 2 and seen[1] is not seen[0]

    workflow = app.workflow(in_a_thread if plain else on_the_loop)
    run(workflow, check, only="crash_after:pick#2" if plain else "crash_after:slow")
    assert unwound == ["by hand"]


async def test_a_block_is_entered_again_on_the_tests_own_loop(onceward_rig, app, provider, charge):
    loops = set()

    @app.tool
    async def mail() -> None:
        loops.add(asyncio.get_running_loop())
        provider.do("mail")

    async def turn():
        async with app, app.begin("chat"):
            await mail()
            await charge("7")

    async def check(trial):
        for hold in trial.holds:
            with pytest.raises(ow.Invalid, match="resolve_async"):
                trial.resolve(hold.effect_id, happened=True)
            await trial.resolve_async(hold.effect_id, happened=bool(provider.effects))
        assert provider.effects == ["mail", "charge"]
        assert (await app.status("chat")).state == trial.state == "committed"

    for only in ("request_lost:mail", "crash_after:charge"):
        await onceward_rig.run_async(app, turn, check, reset=provider.clear, only=only)
    assert loops == {asyncio.get_running_loop()}


def test_a_call_is_repeated_to_bring_an_omitted_argument(app, provider, run, ends):
    @app.tool(dedupes_for=DAY, omit="client")
    def charge(client, order: str) -> str:
        return client.once("charge")

    run(lambda: charge(provider, "7"), ends("committed", "charge"), only="crash_after:charge")


def test_nothing_passes_silently(app, run, mail):
    @app.workflow
    def idle() -> None:
        pass

    def passes(trial):
        pass

    with fails_in("clean", "sent no effect"):
        run(idle, passes)
    with fails_in("reply_lost:mail#2", "never fired.*only mail"):
        run(lambda: mail("7"), passes, only="reply_lost:mail#2")
    with fails_in("clean", "returned False"):
        run(lambda: mail("7"), lambda trial: trial.state == "held")
    for verdict, shown in (([], r"\[\]"), (0, "0"), ((n for n in ()), "a generator")):
        with fails_in("clean", f"returned {shown}"):
            run(lambda: mail("7"), lambda trial, verdict=verdict: verdict)
    with pytest.raises(ZeroDivisionError):
        run(lambda: (mail("7"), 1 / 0), passes)
    with pytest.raises(ow.Invalid, match="No trial is named"):
        run(idle, passes, only="lost:mail")
    with pytest.raises(ow.Invalid, match="not open"):
        Rig().run(app, idle, passes)


def test_a_trial_that_never_comes_to_rest_fails(app, run):
    @app.workflow
    async def stuck() -> None:
        await asyncio.Event().wait()

    with fails_in("clean", "did not come to rest within 0.3 seconds.*workflow function"):
        run(stuck, print, timeout=0.3)


def test_the_users_ledger_and_key_are_left_alone(ledger, onceward_rig, provider):
    app, other = ow.App("shop", database_url=ledger.url), ow.App("other")
    mail = app.tool(lambda order: provider.do("mail"), name="mail", key="order")
    stray = other.tool(lambda: provider.do("stray"), name="stray")
    run_is_over, late = threading.Event(), []

    def outlive_the_run():
        run_is_over.wait()
        with contextlib.suppress(asyncio.CancelledError):
            mail("late")

    def scenario():
        mail("7")
        late.append(threading.Thread(target=contextvars.copy_context().run, args=[outlive_the_run]))
        late[0].start()
        stray()

    key = ledger.key_file.rename(ledger.key_file.with_name("away"))
    with pytest.raises(ow.Invalid, match="another app"):
        onceward_rig.run(app, scenario, print)
    key.rename(ledger.key_file)
    run_is_over.set()
    late[0].join()
    assert provider.effects == ["mail"]
    assert ledger.sql("SELECT count(*) FROM onceward.leases") == [(0,)]
    assert not Path(os.environ["ONCEWARD_HOME"]).exists()

    with app:
        mail("7")
    assert provider.effects == ["mail", "mail"]
    assert ledger.sql("SELECT count(*) FROM onceward.streams") == [(1,)]


def test_what_reset_ran_is_not_judged(onceward_rig, app, mail, charge):
    @app.workflow
    async def prepare() -> None:
        await charge("7")

    (trial,) = onceward_rig.run(
        app, lambda: mail("7"), lambda trial: None, reset=prepare, only="reply_lost:mail"
    )
    assert trial.state == "held"


def test_another_app_fails_the_trial_from_any_thread(ledger, provider, run, mail):
    other = ow.App("other", database_url=ledger.url)
    stray = other.tool(lambda: provider.do("stray"), name="stray")

    async def scenario():
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(None, mail, "7")
        for use in (stray, other.__enter__):
            with contextlib.suppress(ow.Invalid):
                await loop.run_in_executor(None, use)

    for around in (contextlib.nullcontext(), other):
        with around, pytest.raises(ow.Invalid, match=r"(?s)other during a trial.*only='clean'"):
            run(scenario, lambda trial: None)
        assert provider.effects == ["mail"]
    assert other._running is None


def test_a_thread_that_outlives_the_run_starts_no_real_worker(ledger, onceward_rig, provider):
    app = ow.App("shop", database_url=ledger.url)
    mail = app.tool(lambda order: provider.do(order), name="mail", key="order")
    with ThreadPoolExecutor(1) as pool:
        onceward_rig.run(app, lambda: pool.submit(mail, "7").result(), print, only="clean")
        for use in (lambda: mail("late"), app.__enter__):
            with pytest.raises(ow.Invalid, match="left over from a trial"):
                pool.submit(use).result()
        assert ledger.sql("SELECT count(*) FROM onceward.leases") == [(0,)]
        with app:
            pool.submit(mail, "meant").result()
            with app.begin("real"), pytest.raises(ow.Invalid, match="inside a workflow"):
                onceward_rig.run(app, lambda: mail("8"), print)
    assert provider.effects == ["7", "meant"]


def test_the_example_in_the_docs_passes_without_pytest_asyncio(tmp_path):
    inert = "import sys\ndef test_inert():\n    assert 'psycopg' not in sys.modules\n"
    (tmp_path / "test_a.py").write_text(inert)
    for page in guide.PAGES:
        for _, code in guide.examples(page):
            guide.save(code, tmp_path)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-W", "error", "-p", "onceward"],
        cwd=tmp_path,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert "2 passed" in done.stdout, done.stdout + done.stderr
    assert done.stderr == ""
