import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from support.engine_shop import Workers, hold_of, run_howto
from support.temporal_flows import Plan
from support.temporal_site import address as address
from support.temporal_site import failure, retrying
from support.temporal_site import site as site
from support.waiting import until
from temporalio import activity, workflow
from temporalio.client import WorkflowExecutionStatus
from temporalio.common import RetryPolicy
from temporalio.worker import Replayer

import onceward as ow
from onceward.integrations.temporal import OncewardPlugin


@pytest.mark.slow
async def test_a_saga_whose_workers_are_killed_duplicates_only_without_onceward(address, site):
    shop, saga, orders = site.shop, ("reserve", "charge", "notify"), ("once", "plain")
    for order in orders:
        shop.plan("stall", "charge", order)
        shop.plan("stall", "notify", order)
    with Workers("support.temporal_worker", address, shop.folder) as workers:
        workers.start("a")
        workers.start("b")
        once, plain = [
            await site.start(order, *saga, task_queue=order, tries=0, seconds=4) for order in orders
        ]
        workers.kill_and_replace([await shop.stalled("charge", order) for order in orders])
        hold = await hold_of(site.app, "once")
        await retrying(once, "onceward.wait")
        assert shop.did("once") == ["reserve", "charge"]

        await site.app.resolve(hold.effect_id, happened=True, result="found", by="ops")
        workers.kill_and_replace([await shop.stalled("notify", order) for order in orders])

        assert await once.result() == ["reserve 1", "found", "mail 3"]
        await plain.result()
    assert shop.did("once") == ["reserve", "charge", "mail"]
    assert shop.did("plain").count("charge") > 1 and shop.did("plain").count("mail") > 1
    assert await site.state("once") == "committed"


@pytest.mark.slow
def test_the_howto_acts_once(address, ledger, tmp_path):
    lines, shown = run_howto("temporal", tmp_path, TEMPORAL_ADDRESS=address)
    assert lines == ["charging 900", "mailing 7", "ch_1"]
    assert "committed" in shown and "send_email" in shown


async def test_a_retry_replays_its_calls_and_other_activities_make_new_ones(site):
    def twice(order: str) -> list:
        receipts = [site.shop.mail(order), site.shop.mail(order)]
        if activity.info().attempt == 1:
            raise RuntimeError("after its calls")
        return receipts

    with ThreadPoolExecutor(4) as pool:
        async with site.worker(twice, activity_executor=pool, max_concurrent_activities=4):
            plan = ["twice", ["charge", "charge", "reserve"], "local charge", "reserve"]
            results = await site.run("replay", *plan)

    assert results[0] == ["mail 1", "mail 2"] and results[3] == results[5]
    assert sorted(site.shop.did("replay")) == [*["charge"] * 3, "mail", "mail", "reserve"]
    assert await site.state("replay") == "committed"


async def test_a_zombie_neither_blocks_its_retry_nor_acts_after_the_commit(site):
    woken, seen = asyncio.Event(), []

    async def hangs(order: str) -> list:
        receipts = [await site.shop.charge(order)]
        if activity.info().attempt > 1:
            return [*receipts, await site.shop.charge(order)]
        while not woken.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await woken.wait()
        for _ in range(2):
            try:
                seen.append(await site.shop.charge(order))
            except ow.Conflict:
                seen.append("refused")

    async with site.worker(hangs):
        try:
            results = await site.run("zombie", "hangs", seconds=1, tries=0)
        finally:
            woken.set()
        await until(lambda: len(seen) == 2)

    assert results == [["charge 1", "charge 2"]] and seen == ["charge 2", "refused"]
    assert site.shop.did("zombie") == ["charge", "charge"]


@pytest.mark.parametrize("kind", ["", "local "])
async def test_a_hold_uses_no_retry_even_if_it_is_swallowed_and_its_history_replays(site, kind):
    async def careless(order: str) -> str:
        try:
            return await site.shop.charge(order)
        except ow.Held:
            return "never mind"

    site.shop.plan("lose", "charge", "held")
    async with site.worker(careless):
        handle = await site.start("held", f"{kind}careless", "notify", tries=1)
        await retrying(handle, "onceward.wait")
        assert site.shop.did("held") == ["charge"]
        hold = await hold_of(site.app, "held")
        await site.app.resolve(hold.effect_id, happened=False, by="ops")
        assert await handle.result() == ["charge 2", "mail 3"]

    replayer = Replayer(workflows=[Plan], plugins=[OncewardPlugin(ow.App("unused"))])
    await replayer.replay_workflow(await handle.fetch_history())


async def test_a_wait_longer_than_the_activitys_timeout_is_no_failure(site):
    proof = asyncio.Event()

    @site.app.tool(wait=600)
    async def transfer(order: str) -> str:
        return ow.PENDING

    @transfer.lookup
    async def find(order: str):
        return "found" if proof.is_set() else ow.PENDING

    runs = []

    async def slow(order: str) -> str:
        runs.append(activity.info().attempt)
        return await transfer(order)

    async with site.worker(slow):
        handle = await site.start("patient", "slow", tries=1, seconds=4)
        await until(lambda: len(runs) > 1)
        proof.set()
        assert await handle.result() == ["found"]


async def test_a_workflow_that_gave_up_on_an_activity_cannot_succeed_while_it_is_unknown(site):
    @site.app.tool(timeout=3)
    async def wire(order: str) -> None:
        await asyncio.sleep(600)

    async def pay(order: str) -> None:
        await wire(order)

    async with site.worker(pay):
        handle = await site.start("unknown", "try pay", tries=1, seconds=1)
        await retrying(handle, "onceward.end")
        await handle.cancel()  # too late, since the commit is decided
        hold = await hold_of(site.app, "unknown")
        assert (await handle.describe()).status == WorkflowExecutionStatus.RUNNING
        await site.app.resolve(hold.effect_id, happened=True, by="ops")
        await handle.result()
    assert await site.state("unknown") == "committed"


async def test_a_refusal_is_not_retried_and_keeps_its_words(site):
    runs = []

    async def decline(order: str) -> None:
        runs.append(order)
        await site.shop.decline(order)

    async with site.worker(decline):
        refused = await failure(site.run("refused", "reserve", "notify", "decline"))
        caught = await site.run("caught", "reserve", "try decline")

    assert (refused.type, refused.non_retryable) == ("Refused", True)
    assert "card declined" in refused.message and "card declined" in caught[1]
    assert runs == ["refused", "caught"]
    assert site.shop.did("refused") == ["reserve", "mail", "decline", "release"]
    assert [item.tool for item in (await site.app.status("refused")).residue] == ["mail"]
    assert await site.state("caught") == "committed"


async def test_only_temporal_ends_a_sleeping_workflow_and_a_cancellation_aborts(site):
    async with site.worker():
        handle = await site.start("sleeper", "reserve", "child", "wait")
        await until(lambda: handle.query(Plan.waits))
        stream = await site.app._host().ask(lambda w: w.desk.workflow("shop", "sleeper"))
        assert stream.state.deadline - stream.state.begun > 50 * 365 * 86400
        await handle.cancel()
        await failure(handle.result())

    assert (await handle.describe()).status == WorkflowExecutionStatus.CANCELED
    assert site.shop.did("sleeper") == ["reserve", "release"]
    assert site.shop.did("sleeper-child") == ["reserve"]


@pytest.mark.parametrize("kind", ["", "patient "])
async def test_a_held_workflow_that_is_cancelled_is_undone_once_there_is_proof(site, kind):
    started, cancelled = asyncio.Event(), asyncio.Event()

    async def late(order: str) -> str:
        started.set()
        if kind:  # it meets its hold only after the cancellation
            await cancelled.wait()
        return await site.shop.charge(order)

    site.shop.plan("lose", "charge", "torn")
    async with site.worker(late):
        handle = await site.start("torn", "reserve", f"{kind}late")
        await (started.wait() if kind else retrying(handle, "onceward.wait"))
        await handle.cancel()
        await handle.query(Plan.waits)
        cancelled.set()
        await retrying(handle, "onceward.end")
        assert site.shop.did("torn") == ["reserve", "charge"]
        hold = await hold_of(site.app, "torn")
        await site.app.resolve(hold.effect_id, happened=False, by="ops")
        await failure(handle.result())
    assert site.shop.did("torn") == ["reserve", "charge", "release"]


async def test_a_persons_abort_fails_the_workflow(site):
    async with site.worker():
        handle = await site.start("given-up", "reserve", "wait")
        await until(lambda: handle.query(Plan.waits))
        await site.app.abort("given-up", by="ops")
        await handle.signal(Plan.proceed)
        error = await failure(handle.result())
    assert error.type == "Aborted" and "ops aborted it" in error.message


async def test_staged_calls_and_nested_workflows_go_with_the_whole(site):
    @site.app.workflow(key="order")
    async def inner(order: str) -> str:
        await site.shop.reserve(order)
        return await site.shop.charge(order)

    async def stage(order: str) -> None:
        await asyncio.to_thread(site.shop.mail.on_commit, order)
        await inner(order)
        if activity.info().attempt == 1:
            raise RuntimeError("after its calls")

    async with site.worker(stage):
        await site.run("staged", "stage", "charge")
        await failure(site.run("dropped", "stage", "fail"))
    assert site.shop.did("staged") == ["reserve", "charge", "charge", "mail"]
    assert site.shop.did("dropped") == ["reserve", "charge", "release"]
    assert await site.state("inner:staged") == "committed"


async def test_continue_as_new_stays_one_workflow_and_a_reused_id_does_not(site):
    async with site.worker():
        await failure(
            site.run("long", "reserve", "charge", "continue", "charge", "continue", "fail")
        )
        assert site.shop.did("long") == ["reserve", "charge", "charge", "release"]
        again = await site.start("long", "charge")
        assert await again.result() == ["charge 5"]
    assert await site.state("long") == "residue"
    assert await site.state(f"long~{again.first_execution_run_id}") == "committed"


async def test_a_workflow_retry_redoes_only_what_was_undone(site):
    policy = RetryPolicy(timedelta(seconds=0.05), maximum_attempts=2)
    async with site.worker():
        await site.run("again", "reserve", "charge", "fail once", retry_policy=policy)
        late = site.run("late", "reserve", "continue", "fail once", retry_policy=policy)
        assert (await failure(late)).type == "Aborted"
    assert site.shop.did("again") == ["reserve", "charge", "release", "reserve"]
    assert await site.state("again") == "committed"


async def test_each_cron_run_has_effects_of_its_own(site):
    async with site.worker():
        handle = await site.start("cron", "charge", cron_schedule="@every 1s")
        await until(lambda: len(site.shop.did("cron")) > 1)
        await handle.terminate()
    assert await site.state("cron") == "committed"


async def test_a_reset_replays_and_cannot_revive_what_was_undone(site):
    async with site.worker():
        handle = await site.start("reset", "charge", "notify")
        results = await handle.result()
        assert await (await site.reset(handle, 0)).result() == results

        handle = await site.start("undone", "reserve", "wait", "charge")
        await until(lambda: handle.query(Plan.waits))
        await handle.cancel()
        await failure(handle.result())
        assert (await failure((await site.reset(handle, 0)).result())).type == "Aborted"
    assert site.shop.did("reset") == ["charge", "mail"]
    assert site.shop.did("undone") == ["reserve", "release"]


@workflow.defn
class Direct:
    tool = None

    @workflow.run
    async def run(self) -> str:
        try:
            return await Direct.tool("direct")
        except ow.Invalid as error:
            return str(error)


async def test_a_tool_is_refused_in_workflow_code(site, monkeypatch):
    monkeypatch.setattr(Direct, "tool", site.shop.charge)
    async with site.worker(workflows=[Direct]):
        told = await site.client.execute_workflow(Direct.run, id="direct", task_queue=site.queue)
    assert "Call it from an activity" in told and site.shop.did("direct") == []
