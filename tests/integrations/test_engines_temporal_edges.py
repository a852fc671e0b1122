"""Where a Temporal workflow and its block could come apart: handlers, deployments, zombies."""

import asyncio
import contextlib
from datetime import timedelta

import pytest
from support.engine_shop import hold_of
from support.temporal_flows import Plan
from support.temporal_site import address as address
from support.temporal_site import failure, retrying
from support.temporal_site import site as site
from support.waiting import until
from temporalio import activity
from temporalio.client import WorkflowUpdateFailedError
from temporalio.common import RetryPolicy
from temporalio.worker import Replayer, Worker

import onceward as ow
from onceward.integrations.temporal import OncewardPlugin

HANDLERS_LEFT = pytest.mark.filterwarnings(
    "ignore::temporalio.workflow.UnfinishedSignalHandlersWarning"
)


async def replay(handle):
    replayer = Replayer(workflows=[Plan], plugins=[OncewardPlugin(ow.App("unused"))])
    await replayer.replay_workflow(await handle.fetch_history())


async def test_a_signal_handler_that_fails_the_workflow_aborts_it(site):
    async with site.worker():
        handle = await site.start("signalled", "reserve", "wait")
        await until(lambda: handle.query(Plan.waits))
        await handle.signal(Plan.give_up)
        assert (await failure(handle.result())).message == "given up"
    assert site.shop.did("signalled") == ["reserve", "release"]
    await replay(handle)


@HANDLERS_LEFT
async def test_no_handler_changes_the_outcome_of_a_workflow_that_is_committing(site):
    sending, sent = asyncio.Event(), asyncio.Event()

    @site.app.tool
    async def ship(order: str) -> None:
        sending.set()
        await sent.wait()

    async def stage(order: str) -> None:
        await ship.on_commit(order)

    async with site.worker(stage, max_cached_workflows=0):  # so it is evicted after each task
        handle = await site.start("decided", "stage")
        await sending.wait()
        try:
            await handle.signal(Plan.give_up)
            await handle.signal(Plan.start_over)
            with pytest.raises(WorkflowUpdateFailedError):
                await handle.execute_update(Plan.amend)
        finally:
            sent.set()
        assert await handle.result() == [None]
    assert await site.state("decided") == "committed"
    await replay(handle)


@HANDLERS_LEFT
async def test_a_signal_that_was_first_to_end_the_workflow_outranks_a_cancellation(site):
    site.shop.plan("lose", "charge", "raced")
    async with site.worker(max_cached_workflows=0):
        handle = await site.start("raced", "reserve", "charge")
        hold = await hold_of(site.app, "raced")
        await handle.signal(Plan.give_up)
        await retrying(handle, "onceward.end")
        await handle.cancel()
        await handle.query(Plan.waits)
        await site.app.resolve(hold.effect_id, happened=False, by="ops")
        assert (await failure(handle.result())).message == "given up"
    assert site.shop.did("raced") == ["reserve", "charge", "release"]


async def test_a_result_that_temporal_cannot_store_commits_nothing(site):
    async with site.worker(workflow_failure_exception_types=[Exception]):
        await failure(site.run("unstorable", "reserve", "unstorable"))
    assert site.shop.did("unstorable") == ["reserve"]
    assert await site.state("unstorable") == "held"


@pytest.mark.parametrize("kind", ["", "local "])
async def test_a_workflow_from_before_the_plugin_goes_on_and_repeats_nothing(site, kind):
    order = f"old-{len(kind)}"

    async def flaky(order: str) -> str:
        receipt = await site.shop.charge(order)
        if activity.info().attempt == 1:
            raise RuntimeError("after its call")
        return receipt

    async with site.worker(plugin=False, max_cached_workflows=0):
        plan = "charge", "wait", f"{kind}flaky", f"{kind}flaky"
        # The last poll of the worker that has stopped can take a task with it.
        handle = await site.start(order, *plan, task_timeout=timedelta(seconds=2))
        await until(lambda: handle.query(Plan.waits))
    async with site.worker(flaky):
        await handle.signal(Plan.proceed)
        assert await handle.result() == ["charge 1", "charge 2", "charge 3"]
    await replay(handle)


async def test_an_activity_that_was_scheduled_without_the_plugin_is_a_workflow_of_its_own(site):
    async def stage(order: str) -> str:
        await asyncio.to_thread(site.shop.mail.on_commit, order)
        return await site.shop.charge(order)

    site.shop.plan("lose", "charge", "half")
    flows = Worker(site.client, task_queue=site.queue, workflows=[Plan])
    async with flows, site.worker(stage, workflows=[]):
        handle = await site.start("half", "stage", tries=0)
        await retrying(handle, "stage")
        hold = await hold_of(site.app, "half/1")
        await site.app.resolve(hold.effect_id, happened=True, result="found", by="ops")
        assert await handle.result() == ["found"]
    assert site.shop.did("half") == ["charge", "mail"]
    assert await site.state("half/1") == "committed"


async def test_an_activity_of_another_app_is_refused_since_nothing_would_commit_it(site):
    plugins = [OncewardPlugin(ow.App("other"))]
    flows = Worker(
        site.client,
        task_queue=site.queue,
        workflows=[Plan],
        plugins=plugins,
        no_remote_activities=True,
    )
    async with flows, site.worker(workflows=[]):
        error = await failure(site.run("foreign", "charge"))
    assert error.type == "Invalid" and site.shop.did("foreign") == []


async def test_a_zombie_and_its_retry_agree_on_a_steps_value(site):
    retried, ended = asyncio.Event(), asyncio.Event()

    @site.app.step
    async def new_key() -> str:
        while activity.info().attempt == 1 and not retried.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await retried.wait()
        return f"key-{activity.info().attempt}"

    async def book(order: str) -> None:
        try:
            await site.shop.reserve(await new_key())
        finally:
            (ended if retried.is_set() else retried).set()

    async with site.worker(book):
        handle = await site.start("twins", "book", "wait", seconds=1, tries=0)
        await ended.wait()
        await handle.signal(Plan.proceed)
        await handle.result()
    assert site.shop.did("key-1") == []


async def test_like_nested_workflows_in_two_activities_are_two(site):
    @site.app.workflow
    async def inner(order: str) -> str:
        return await site.shop.charge(order)

    async def nest(order: str) -> str:
        return await inner(order)

    async with site.worker(nest):
        assert await site.run("nested", "nest", "nest") == ["charge 1", "charge 2"]


async def test_a_standalone_activity_repeats_nothing(site):
    async def flaky(order: str) -> str:
        receipt = await site.shop.charge(order)
        if activity.info().attempt == 1:
            raise RuntimeError("after its call")
        return receipt

    async with site.worker(flaky):
        receipt = await site.client.execute_activity(
            "flaky",
            "alone",
            id="alone",
            task_queue=site.queue,
            start_to_close_timeout=timedelta(seconds=30),
            retry_policy=RetryPolicy(timedelta(seconds=0.05)),
        )
    assert receipt == "charge 1" and await site.state("alone") == "committed"
