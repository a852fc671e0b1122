"""Scheduled workflows run once for each time, however many workers there are."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from support.deploys import deployed
from support.shop import Provider, tool
from support.stored import workflows_in
from support.waiting import until

import onceward as ow
from onceward._core.workflow.schedule import Schedule


def declare(app, provider, schedule="* * * * * *"):
    mail = tool(app, "mail", provider, key=None)

    @app.workflow(schedule=schedule)
    async def report(time: datetime):
        await mail(time.isoformat())


def at(time):
    return f"{time.second} {time.minute} {time.hour} * * *"


async def test_each_time_is_run_once_across_workers_and_no_earlier(ledger):
    provider = Provider()
    async with deployed(declare, provider), deployed(declare, provider) as (app, _):
        await until(lambda: len(provider.acts) >= 3)
        assert max(map(datetime.fromisoformat, provider.acts)) <= datetime.now(UTC)
        await app.result(f"report:{provider.acts[0].replace('+00:00', 'Z')}")
    assert len(set(provider.acts)) == len(provider.acts)


async def test_of_the_times_that_were_missed_the_last_is_run(ledger):
    provider = Provider()
    async with deployed(declare, provider):
        await until(lambda: provider.acts)
    before = set(workflows_in(ledger))
    await asyncio.sleep(3)
    back = f"report:{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    async with deployed(declare, provider):
        new = await until(lambda: set(workflows_in(ledger)) - before)
    assert min(new) >= back


async def test_a_schedule_that_is_new_or_changed_has_missed_nothing(ledger):
    provider, noted = Provider(), "SELECT 1 FROM onceward.log WHERE route_status = 'scheduled'"
    for count, ago in enumerate((timedelta(hours=1), timedelta(seconds=0)), 1):
        async with deployed(declare, provider, at(datetime.now(UTC) - ago - timedelta(seconds=1))):
            await until(lambda: len(ledger.sql(noted)) == count)  # noqa: B023
    assert ledger.sql("SELECT label FROM onceward.streams WHERE label IS NOT NULL") == []


async def test_a_schedule_goes_on_after_the_ledger_has_lost_some_of_its_records(ledger):
    provider, last = Provider(), "SELECT max(log_id) FROM onceward.log WHERE destination ^@ 'sched'"
    async with deployed(declare, provider) as (app, _):
        await until(lambda: len(provider.acts) >= 2)
        ledger.sql(
            "DELETE FROM onceward.log WHERE destination ^@ 'schedule:' AND log_id > 1;"
            "UPDATE onceward.streams SET head = 1 WHERE stream ^@ 'schedule:'"
        )
        await app._host().ask(lambda worker: worker.watch.impose("al", "failover", None))
        await app._host().ask(lambda worker: worker.watch.release("al", [], False))
        await until(lambda: ledger.sql(last)[0][0] > 2)
    assert len(set(provider.acts)) == len(provider.acts)


async def test_a_time_from_before_a_released_quarantine_is_not_run(ledger, caplog):
    provider, schedule = Provider(), at(datetime.now(UTC) - timedelta(seconds=5))
    async with ow.App("shop") as app:
        record = Schedule().record(ow.Cron(schedule), declared=1.0)

        async def restored(worker):
            stream = worker.store.named("schedule:shop:report")
            await worker.store.change([stream], lambda draft: draft.add(stream, record))
            await worker.watch.impose("al", "a restore", None)
            await worker.watch.release("al", [], False)

        await app._host().ask(restored)
    async with deployed(declare, provider, schedule):
        await until(lambda: "may have run in records that were lost" in caplog.text)
    assert ledger.sql("SELECT label FROM onceward.streams WHERE label IS NOT NULL") == []


def test_a_scheduled_workflow_takes_only_the_time():
    with pytest.raises(ow.Invalid, match="at most one argument"):
        ow.App("shop").workflow(name="report", schedule="0 9 * * *")(lambda time, order: None)
