import asyncio
import contextvars
from types import SimpleNamespace

import psycopg
import pytest
from dbos import DBOS, SetWorkflowAttributes, SetWorkflowID
from dbos import error as errors
from support import agents
from support.dbos_worker import configure, saga
from support.engine_shop import Shop, Workers, hold_of, run_howto
from support.waiting import reaches, until

import onceward as ow
from onceward.integrations import _engines
from onceward.integrations.dbos import Onceward

RETRIES = {"retries_allowed": True, "interval_seconds": 0.01}


@pytest.fixture(scope="module")
def system_url(cluster):
    with psycopg.connect(cluster.url(), autocommit=True) as connection:
        connection.execute("CREATE DATABASE dbos_system")
    return cluster.url(database="dbos_system")


@pytest.fixture(scope="module")
def launched(system_url):
    configure(system_url)
    DBOS.launch()
    yield
    DBOS.destroy(destroy_registry=True)


@pytest.fixture
def site(launched, app, tmp_path, monkeypatch):
    monkeypatch.setattr(_engines, "WATCH_EVERY", 0.3)
    return SimpleNamespace(once=Onceward(app), shop=Shop(tmp_path, app))


def apart(function, *args, **kwargs):
    """DBOS takes over the executor of any loop that calls it, so these call from a thread."""
    return asyncio.to_thread(contextvars.Context().run, function, *args, **kwargs)


async def start(workflow, id):
    def started():
        with SetWorkflowID(id):
            DBOS.start_workflow(workflow, id)

    await apart(started)


async def result(id):
    async def ended():
        status = await apart(DBOS.get_workflow_status, id)
        return status and status.status not in ("PENDING", "ENQUEUED")

    await until(ended, 60)
    return await apart(DBOS.get_result, id)


async def run(workflow, id):
    await start(workflow, id)
    return await result(id)


@pytest.mark.slow
async def test_a_saga_whose_workers_are_killed_duplicates_only_without_onceward(
    site, app, system_url
):
    shop, orders = site.shop, ("once", "plain")
    with Workers("support.dbos_worker", system_url, shop.folder) as workers:
        for order in orders:
            shop.plan("stall", "charge", order)
            shop.plan("stall", "notify", order)
            workers.start(order)
        workers.kill_and_replace([await shop.stalled("charge", order) for order in orders])
        hold = await hold_of(app, "once")
        pids = [await shop.stalled("notify", "plain")]
        assert shop.did("once") == ["reserve", "charge"]

        await app.resolve(hold.effect_id, happened=True, result="found", by="ops")
        workers.kill_and_replace([*pids, await shop.stalled("notify", "once")])

        assert await result("once") == ["reserve 1", "found", "mail 3"]
        await result("plain")
    assert shop.did("once") == ["reserve", "charge", "mail"]
    assert shop.did("plain") == ["reserve", "charge", "charge", "mail", "mail"]
    assert (await app.status("once")).state == "committed"


@pytest.mark.slow
def test_the_howto_acts_once(system_url, ledger, tmp_path):
    lines, shown = run_howto("dbos", tmp_path, DBOS_SYSTEM_DATABASE_URL=system_url)
    assert lines == ["charging 900", "mailing 7", "ch_1"]
    assert "committed" in shown and "send_email" in shown


@pytest.mark.parametrize("durable", [False, True])
async def test_a_retry_replays_its_calls_and_other_steps_make_new_ones(site, durable):
    @site.once.step(**RETRIES, durable_retries=durable)
    async def twice(order):
        receipts = [await site.shop.charge(order), await site.shop.charge(order)]
        if DBOS.step_status.current_attempt == 0:
            raise RuntimeError("after its calls")
        return receipts

    @site.once.workflow(name=f"replay {durable}")
    async def book(order):
        return [await twice(order), *await asyncio.gather(twice(order), twice(order))]

    results = await run(book, f"replay-{durable}")

    assert results[0] == ["charge 1", "charge 2"]
    assert site.shop.did(f"replay-{durable}") == ["charge"] * 6


async def test_a_hold_in_a_plain_step_is_a_wait_even_if_it_is_swallowed(site, app):
    @site.once.step()
    def careless(order):
        try:
            return site.shop.mail(order)
        except ow.Held:
            return "never mind"

    @site.once.workflow(name="held")
    def book(order):
        return careless(order)

    site.shop.plan("lose", "mail", "held")
    await start(book, "held")
    hold = await hold_of(app, "held")
    await app.resolve(hold.effect_id, happened=True, result="found", by="ops")

    assert await result("held") == "found"
    assert site.shop.did("held") == ["mail"]


async def test_a_steps_timeout_spares_a_hold_and_an_unknown_effect_holds_the_end(site, app):
    @app.tool(timeout=3)
    async def wire(order: str) -> None:
        await asyncio.sleep(600)

    @site.once.step(timeout_seconds=2)
    async def step(tool, order):
        return await tool(order)

    @site.once.workflow(name="timed")
    async def book(order):
        receipt = await step(site.shop.charge, order)
        try:
            await step(wire, order)
        except errors.DBOSStepTimeoutError:
            return receipt

    site.shop.plan("lose", "charge", "timed")
    await start(book, "timed")
    hold = await hold_of(app, "timed")
    await asyncio.sleep(2.1)  # the hold outlasts the timeout
    await app.resolve(hold.effect_id, happened=True, result="found", by="ops")
    hold = await hold_of(app, "timed")
    assert (await apart(DBOS.get_workflow_status, "timed")).status == "PENDING"
    await app.resolve(hold.effect_id, happened=True, by="ops")

    assert await result("timed") == "found"


async def test_a_refusal_is_not_retried_and_aborts_unless_it_is_caught(site, app):
    runs = []

    @site.once.step(**RETRIES)
    async def step(tool, order):
        runs.append(tool.__name__)
        return await tool(order)

    @site.once.workflow(name="refusals")
    async def book(order):
        await step(site.shop.reserve, order)
        await step(site.shop.charge, order)
        try:
            await step(site.shop.decline, order)
        except ow.Refused:
            if order != "caught":
                raise

    with pytest.raises(ow.Refused, match="card declined") as raised:
        await run(book, "refused")
    await run(book, "caught")

    assert raised.value.reason == "card declined" and "residue" in raised.value.__notes__[0]
    assert runs.count("decline") == 2
    assert site.shop.did("refused") == ["reserve", "charge", "decline", "release"]
    assert (await app.status("caught")).state == "committed"


async def test_a_cancellation_aborts_and_a_resume_cannot_revive_what_was_undone(site, app):
    site.shop.plan("lose", "charge", "torn")
    await start(saga(site.once, site.shop, "torn"), "torn")
    hold = await hold_of(app, "torn")

    await apart(DBOS.cancel_workflow, "torn")

    async def given_up():
        return (await app.status("torn")).cause

    assert "cancelled" in await until(given_up)
    assert site.shop.did("torn") == ["reserve", "charge"]
    await app.resolve(hold.effect_id, happened=False, by="ops")
    await reaches(app, "torn", "aborted")
    await apart(DBOS.resume_workflow, "torn")
    with pytest.raises(ow.Aborted):
        await result("torn")
    assert site.shop.did("torn") == ["reserve", "charge", "release"]


async def test_a_cancellation_between_steps_aborts_but_spares_a_child_that_is_done(site, app):
    cancelled = []

    @site.once.step()
    async def reserve(order):
        return await site.shop.reserve(order)

    @site.once.workflow(name="child")
    async def child(order):
        await reserve(order)

    @site.once.workflow(name="parent")
    async def parent(order):
        await reserve(order)
        with SetWorkflowID("child"):
            await child("child")
        cancelled.append(await apart(DBOS.cancel_workflow, order))

    await start(parent, "parent")
    await until(lambda: cancelled)
    await reaches(app, "parent", "aborted")

    assert site.shop.did("parent") == ["reserve", "release"]
    assert (await app.status("child")).state == "committed"


async def test_a_rewind_replays_a_fork_that_skips_steps_is_refused_and_a_reused_id_is_new(site):
    book = saga(site.once, site.shop, "forked")
    results = await run(book, "forked")

    await apart(DBOS.rewind_workflow, "forked")
    assert await result("forked") == results
    fork = await apart(DBOS.fork_workflow, "forked", 3, application_version="test")
    with pytest.raises(ow.Conflict, match="fork"):
        await result(fork.workflow_id)
    assert site.shop.did("forked") == ["reserve", "charge", "mail"]

    await apart(DBOS.delete_workflow, "forked")
    assert await run(book, "forked") == ["reserve 1", "charge 4", "mail 5"]


async def test_calls_that_would_not_be_protected_are_refused(site):
    @DBOS.step(name="theirs")
    def theirs(order):
        site.shop.mail(order)

    @site.once.step()
    def ours(order):
        site.shop.mail(order)

    for id, engine, call in [
        ("in-body", site.once, site.shop.mail),
        ("their-step", site.once, theirs),
        ("their-workflow", DBOS, ours),
    ]:
        book = engine.workflow(name=id)(lambda order, call=call: call(order))
        with pytest.raises(ow.Invalid, match="Onceward"):
            await run(book, id)
        assert site.shop.did(id) == []
    with pytest.raises(ow.Invalid, match="retries"):
        site.once.step(retries=3)


async def test_a_result_that_dbos_cannot_store_commits_nothing(site, app):
    @site.once.step()
    async def reserve(order):
        await site.shop.reserve(order)

    @site.once.workflow(name="unstorable")
    async def book(order):
        await reserve(order)
        return lambda: None

    with pytest.raises(Exception, match="pickle"):
        await run(book, "unstorable")
    assert site.shop.did("unstorable") == ["reserve"]
    assert (await app.status("unstorable")).state == "held"


async def test_a_recovery_that_goes_another_way_fails_and_is_held(site, app):
    runs = []

    @site.once.step()
    async def reserve(order):
        await site.shop.reserve(order)

    @site.once.workflow(name="astray")
    async def book(order):
        runs.append(order)
        if len(runs) > 1:
            raise ValueError("a setting\x00")
        await reserve(order)
        runs.append("reserved")
        await until(lambda: "over" in runs, 60)  # it stays pending, as after a crash

    await start(book, "astray")
    await until(lambda: "reserved" in runs)
    await apart(DBOS.resume_workflow, "astray")
    with pytest.raises(Exception, match=r"a setting|onceward\.end"):
        await result("astray")
    runs.append("over")
    assert site.shop.did("astray") == ["reserve"]
    assert (await app.status("astray")).state == "held"


async def test_a_cancellation_while_the_ledger_is_away_commits_nothing(site, app, monkeypatch):
    end, asked = _engines.end, []

    def away(app, execution, failure):
        asked.append(failure)
        if len(asked) == 1:
            contextvars.Context().run(DBOS.cancel_workflow, "away")
            raise ow.Unavailable("The database is away.")
        return end(app, execution, failure)

    @site.once.step()
    def stage(order):
        site.shop.mail.on_commit(order)

    monkeypatch.setattr(_engines, "end", away)
    await start(site.once.workflow(name="away")(lambda order: stage(order)), "away")
    await until(lambda: len(asked) > 1)
    await reaches(app, "away", "aborted")
    assert site.shop.did("away") == []


async def test_a_plain_step_may_not_block_an_event_loop(site):
    mail = site.once.step()(lambda order: site.shop.mail(order))

    @site.once.workflow(name="mixed")
    async def book(order):
        await asyncio.to_thread(mail, order)
        mail(order)

    with pytest.raises(ow.Invalid, match="to_thread"):
        await run(book, "mixed")
    assert site.shop.did("mixed") == ["mail"]


@pytest.mark.parametrize(
    ("fault", "kind", "options"),
    [("int", "bug", {}), ("timeout", "failing", RETRIES), ("refusal", None, RETRIES)],
)
async def test_only_a_decision_undoes_and_a_rewind_finishes_the_rest(
    site, app, fault, kind, options
):
    faults = [fault]

    @site.once.step(**options)
    async def step(order):
        await site.shop.reserve(order)
        await site.shop.charge(order)
        if "timeout" in faults:
            raise TimeoutError
        if "refusal" in faults:
            raise ValueError("sold out")
        return int("x" if faults else "7")

    @site.once.workflow(name=fault)
    async def book(order):
        return await step(order)

    with pytest.raises((ValueError, errors.DBOSMaxStepRetriesExceeded)):
        await run(book, fault)
    if kind:
        assert (await hold_of(app, fault)).kind == kind
        faults.clear()
        await apart(DBOS.rewind_workflow, fault)
        assert await result(fault) == 7
    assert site.shop.did(fault) == ["reserve", "charge"] + ["release"] * (not kind)
    assert (await app.status(fault)).state == ("committed" if kind else "residue")


class Death(BaseException):
    """Leaves a workflow pending, with nobody running it, as a crash does."""


def mortal(site, id, *tools):
    """A workflow whose run dies in its step, until that has another name."""
    names, died = ["first"], []

    def step(order):
        results = [tool(order) for tool in tools]
        if not died:
            died.append(order)
            raise Death
        return results

    book = site.once.workflow(name=id)(lambda order: site.once.step(name=names[0])(step)(order))
    return book, names, died


@pytest.mark.parametrize("fate", ["cancelled", "deleted", "given up"])
async def test_a_workflow_that_closes_while_nobody_runs_it_does_not_stay_open(
    site, app, system_url, fate
):
    book, _, died = mortal(site, fate, site.shop.mail)
    await start(book, fate)
    await until(lambda: died)
    if fate == "given up":
        with psycopg.connect(system_url, autocommit=True) as connection:
            connection.execute(
                "UPDATE dbos.workflow_status SET status = 'MAX_RECOVERY_ATTEMPTS_EXCEEDED' "
                "WHERE workflow_uuid = 'given up'"
            )
    else:
        await apart(DBOS.cancel_workflow if fate == "cancelled" else DBOS.delete_workflow, fate)

    await reaches(app, fate, "residue" if fate == "cancelled" else "held")
    if fate == "given up":
        await apart(DBOS.resume_workflow, fate)
        assert await result(fate) == ["mail 1"]
    elif fate == "deleted":
        async with app.begin(fate):
            pass
    assert (await app.status(fate)).state == ("residue" if fate == "cancelled" else "committed")


async def test_a_step_that_was_renamed_while_cut_short_is_held_and_repeats_nothing(site, app):
    book, names, died = mortal(site, "renamed", site.shop.mail)
    await start(book, "renamed")
    await until(lambda: died)
    names[0] = "second"
    await apart(DBOS.resume_workflow, "renamed")

    assert (await hold_of(app, "renamed")).kind == "diverged"
    assert site.shop.did("renamed") == ["mail"]
    await app.abort("renamed", by="ops")
    with pytest.raises(ow.Aborted):
        await result("renamed")


async def test_a_tenant_outlasts_a_queue_and_a_rewind(site, app):
    charged = []

    @app.tool(key="order")
    def bill(order: str) -> str:
        charged.append(ow.current().tenant)
        return charged[-1]

    step = site.once.step(name="tenants")(lambda: bill("7"))
    book = site.once.workflow(name="tenants")(lambda: step())

    def enqueue(tenant):
        queue = DBOS.register_queue("tenants")
        with ow.tenant(tenant), SetWorkflowID(tenant), SetWorkflowAttributes({"own": 1}):
            return queue.enqueue(book).get_status().attributes["own"]

    assert [await apart(enqueue, tenant) for tenant in ("acme", "bolt")] == [1, 1]
    assert [await result("acme"), await result("bolt")] == ["acme", "bolt"]
    await apart(DBOS.rewind_workflow, "acme")
    assert (await result("acme"), sorted(charged)) == ("acme", ["acme", "bolt"])


async def test_a_try_that_gives_up_sooner_than_an_earlier_one_undoes_nothing(site, app):
    @site.once.step(**RETRIES)
    async def strict(order):
        if site.shop.did(order):
            raise ValueError("a new rule")
        await site.shop.reserve(order)
        raise ConnectionError

    @site.once.workflow(name="strict")
    async def book(order):
        await strict(order)

    with pytest.raises(errors.DBOSMaxStepRetriesExceeded):
        await run(book, "strict")
    assert ((await app.status("strict")).state, site.shop.did("strict")) == ("held", ["reserve"])


async def test_a_recovery_that_gives_up_before_its_cut_short_step_undoes_nothing(site, app):
    died = []

    @site.once.step()
    def reserve(order):
        site.shop.mail(order)
        if not died:
            died.append(order)
            raise Death

    @site.once.workflow(name="stricter")
    def book(order):
        if died:
            raise ValueError("a new rule")
        reserve(order)

    await start(book, "stricter")
    await until(lambda: died)
    await apart(DBOS.resume_workflow, "stricter")
    with pytest.raises(ValueError, match="a new rule"):
        await result("stricter")
    assert (await app.status("stricter")).state == "held"


async def test_the_retry_of_a_step_replays_the_calls_of_its_agent(site, app):
    paid = []

    async def pay(invoice: str) -> str:
        paid.append(invoice)
        return f"r{len(paid)}"

    agent = agents.driver("pydantic_ai")(app, [pay], [[agents.call("pay", invoice="A")]])

    @site.once.step(**RETRIES)
    async def ask(order):
        done = await agent.say("Go", order)
        if DBOS.step_status.current_attempt == 0:
            raise ConnectionError
        return done.told

    @site.once.workflow(name="agent")
    async def book(order):
        return [await ask(order), await ask(order)]

    assert (await run(book, "agent"), paid) == ([["r1"], ["r2"]], ["A", "A"])
    assert (await app.status("agent")).state == "committed"


async def test_a_step_that_is_tried_again_makes_the_same_ask(site, app):
    handled = []

    @site.once.step(**RETRIES)
    async def check(order):
        if DBOS.step_status.current_attempt == 0:
            with pytest.raises(TimeoutError):
                await app.ask("credit", order, timeout=0)
            await app.ask("credit", order, timeout=0)
        app.inbox("credit")(lambda message: handled.append(message.key) or len(handled))
        return [await app.ask("credit", order), await app.ask("credit", order)]

    @site.once.workflow(name="asks")
    async def book(order):
        return await check(order)

    assert await run(book, "asks") == [1, 2]
    assert (len(handled), (await app.status("asks")).state) == (2, "committed")
