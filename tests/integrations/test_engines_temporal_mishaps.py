"""Temporal workflows that end for no decision of their own code, and those of tenants."""

import asyncio
from datetime import timedelta

import pytest
from support.engine_shop import hold_of
from support.temporal_flows import Plan
from support.temporal_site import Site, failure, retrying
from support.temporal_site import address as address
from support.temporal_site import site as site
from support.waiting import reaches, until
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError

import onceward as ow
from onceward.integrations import _engines, _temporal_fate
from onceward.integrations.temporal import OncewardPlugin


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    """The ids that Temporal has answered the watch about."""
    ids, fate = [], _temporal_fate.fate

    async def noting(client, execution):
        answer = await fate(client, execution)
        ids.append(execution.id)
        return answer

    monkeypatch.setattr(_engines, "WATCH_EVERY", 0.1)
    monkeypatch.setattr(_temporal_fate, "fate", noting)
    return ids


async def waiting(site, order, *plan, **options):
    handle = await site.start(order, *plan, "wait", **options)
    await until(lambda: handle.query(Plan.waits))
    return handle


async def test_a_termination_or_a_timeout_undoes_and_the_servers_own_termination_holds(site):
    async with site.worker():
        await (await waiting(site, "terminated", "reserve", "continue")).terminate()
        await site.start("late", "reserve", "wait", execution_timeout=timedelta(seconds=5))
        await waiting(site, "replaced", "reserve")
        policy = WorkflowIDConflictPolicy.TERMINATE_EXISTING
        await site.run("replaced", id_conflict_policy=policy)

        for order in ("terminated", "late"):
            await reaches(site.app, order, "aborted")
            assert site.shop.did(order) == ["reserve", "release"]
        assert "server terminated" in (await hold_of(site.app, "replaced")).reason
    assert site.shop.did("replaced") == ["reserve"]


@pytest.mark.parametrize("cron", ["", "@every 1s"])
async def test_a_run_that_was_continued_or_reset_is_not_taken_for_the_end(site, asked, cron):
    order = f"goes-on-{len(cron)}"
    async with site.worker():
        handle = await waiting(
            site, order, "reserve", *["continue"] * (not cron), cron_schedule=cron
        )
        handle = await site.reset(handle, 0)
        asked.clear()
        await until(lambda: asked.count(order) > 1)
        assert (await site.state(order), site.shop.did(order)) == ("open", ["reserve"])
        await handle.terminate()
        await reaches(site.app, order, "aborted")


@pytest.mark.parametrize(
    ("fault", "kind"), [("int", "bug"), ("lost", "failing"), ("slow", "failing"), ("no", None)]
)
async def test_only_a_decision_undoes_and_a_reset_finishes_the_rest(site, fault, kind):
    faults = [fault]

    async def check(order: str) -> int:
        if "lost" in faults:
            raise ConnectionError
        if "no" in faults:
            raise ValueError("sold out")
        await until(lambda: "slow" not in faults)
        return int("x" if "int" in faults else "7")

    async with site.worker(check):
        seconds = 3 if fault == "slow" else 30
        handle = await site.start(fault, "reserve", "charge", "check", tries=1, seconds=seconds)
        await failure(handle.result())
        if kind:
            assert (await hold_of(site.app, fault)).kind == kind
            faults.clear()
            assert await (await site.reset(handle, 0)).result() == ["reserve 1", "charge 2", 7]
    assert site.shop.did(fault) == ["reserve", "charge"] + ["release"] * (not kind)
    assert await site.state(fault) == ("committed" if kind else "residue")


@pytest.mark.parametrize(
    ("key", "staged", "sent"),
    [(None, False, [1, 2]), (None, True, [1, 2]), ("order", False, [1]), ("order", True, [1])],
)
async def test_a_try_that_goes_another_way_is_held_until_a_person_lets_it(site, key, staged, sent):
    order, versions = f"astray-{key}-{staged}", []

    @site.app.tool(key=key)
    async def write(order: str, version: int) -> None:
        versions.append(version)

    async def wanders(order: str) -> None:
        tries.append(order)
        await (write.on_commit if staged else write)(order, min(len(tries), 2))
        if len(tries) == 1:
            raise ConnectionError("as its worker is replaced")

    tries = []
    async with site.worker(wanders):
        handle = await site.start(order, "reserve", "wanders")
        await retrying(handle, "onceward.wait")
        assert (await hold_of(site.app, order)).kind == "diverged"
        assert versions == ([] if staged else [1])
        await site.app.go_on(order, by="ops")
        await handle.result()
    assert (versions, site.shop.did(order)) == (sent, ["reserve"])


async def test_a_tool_that_was_renamed_between_two_tries_is_not_sent_again(site):
    async def pay(order: str) -> str:
        calls.append(order)
        return "paid"

    async def book(order: str) -> str:
        if activity.info().attempt == 1 and not calls:
            await site.app.tool(pay, key="order", name="old")(order)
            del site.app._tools["old"]
            raise ConnectionError("as its worker is replaced")
        return await new(order)

    calls, new = [], site.app.tool(pay, key="order", name="new")
    async with site.worker(book):
        handle = await site.start("renamed", "book")
        assert "renamed" in (await hold_of(site.app, "renamed")).reason
        await site.app.go_on("renamed", by="ops")
        assert (await handle.result(), calls) == (["paid"], ["renamed"])


async def test_a_standalone_activity_whose_last_try_fails_is_held(site):
    async def fails(order: str) -> None:
        await site.shop.reserve(order)
        raise ConnectionError

    async with site.worker(fails):
        await site.client.start_activity(
            "fails",
            "lone",
            id="lone",
            task_queue=site.queue,
            start_to_close_timeout=timedelta(seconds=30),
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
        assert "FAILED" in (await hold_of(site.app, "lone")).reason
    assert site.shop.did("lone") == ["reserve"]


async def test_the_starters_tenant_reaches_every_activity(address, site):
    @site.app.tool(key="order")
    async def whose(order: str) -> str:
        return ow.current().tenant

    async def ask(order: str) -> str:
        return await whose("7")

    client = await Client.connect(address, plugins=[OncewardPlugin(site.app)])
    site = Site(client, site.app, site.shop)

    async def run(tenant):
        with ow.tenant(tenant):
            options = {"id": tenant}
            return await site.run("7", "continue", "reserve", "ask", "local ask", **options)

    async with site.worker(ask, plugin=False):
        acme, bolt = await asyncio.gather(run("acme"), run("bolt"))
    assert (acme[1:], bolt[1:]) == (["acme"] * 2, ["bolt"] * 2)
    assert site.shop.did("7") == ["reserve"] * 2


@workflow.defn
class Deployed:
    activities = ("charge", "broken")

    @workflow.run
    async def run(self, order: str) -> None:
        for name in Deployed.activities:
            await workflow.execute_activity(
                name,
                order,
                start_to_close_timeout=timedelta(seconds=30),
                retry_policy=RetryPolicy(maximum_attempts=1),
            )


async def test_a_reset_under_code_that_has_renamed_an_activity_repeats_nothing(site, monkeypatch):
    async def broken(order: str) -> None:
        raise KeyError(order)

    async def pay(order: str) -> None:
        await site.shop.charge(order)

    async with site.worker(broken, pay, workflows=[Deployed]):
        options = {"id": "deployed", "task_queue": site.queue}
        handle = await site.client.start_workflow(Deployed.run, "deployed", **options)
        await failure(handle.result())
        monkeypatch.setattr(Deployed, "activities", ["pay"])
        await retrying(await site.reset(handle, 0), "onceward.wait")
        assert (await hold_of(site.app, "deployed")).kind == "diverged"
    assert site.shop.did("deployed") == ["charge"]


async def test_a_new_start_shares_the_keys_of_a_held_one(site):
    async def broken(order: str) -> None:
        raise KeyError(order)

    async with site.worker(broken):
        await failure(site.run("twice", "reserve", "broken", tries=1))
        assert await asyncio.wait_for(site.run("twice", "reserve"), 20) == ["reserve 1"]
        await site.app.abort("twice", by="ops")
        await reaches(site.app, "twice", "aborted")
    assert site.shop.did("twice") == ["reserve"]


@pytest.mark.parametrize("early", [True, False])
async def test_a_try_that_gives_up_sooner_than_an_earlier_one_undoes_nothing(site, early):
    async def strict(order: str) -> None:
        if activity.info().attempt == 1 or not early:
            await site.shop.reserve(order)
        if activity.info().attempt == 1:
            raise ConnectionError("as its worker is replaced")
        raise ApplicationError("a new rule", "detail", type="Rule", non_retryable=True)

    order = f"strict-{early}"
    async with site.worker(strict):
        error = await failure(site.run(order, "strict"))
    assert (error.message, error.type, error.details[0]) == ("a new rule", "Rule", "detail")
    assert await site.state(order) == ("held" if early else "aborted")


async def test_a_reset_under_code_that_gives_up_sooner_undoes_nothing(site, monkeypatch):
    async def broken(order: str) -> None:
        raise KeyError(order)

    async def strict(order: str) -> None:
        raise ApplicationError("a new rule")

    async with site.worker(broken, strict, workflows=[Deployed]):
        monkeypatch.setattr(Deployed, "activities", ["reserve", "broken"])
        options = {"id": "stricter", "task_queue": site.queue}
        handle = await site.client.start_workflow(Deployed.run, "stricter", **options)
        await failure(handle.result())
        monkeypatch.setattr(Deployed, "activities", ["strict", "reserve"])
        await failure((await site.reset(handle, 0)).result())
    assert (await site.state("stricter"), site.shop.did("stricter")) == ("held", ["reserve"])


async def test_an_ask_that_outlasts_its_activity_is_waited_for_and_made_once(site):
    handled, tries = [], []

    async def check(order: str) -> int:
        tries.append(order)
        return await site.app.ask("credit", order)

    async with site.worker(check):
        handle = await site.start("asks", "reserve", "check", tries=1, seconds=5)
        result = asyncio.ensure_future(handle.result())
        await until(lambda: len(tries) > 1 or result.done())
        site.app.inbox("credit")(lambda message: handled.append(message.key) or 7)
        assert await result == ["reserve 1", 7]
    assert (len(handled), await site.state("asks")) == (1, "committed")
