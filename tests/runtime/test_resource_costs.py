"""What a resource costs grows with neither its queue nor its past."""

import asyncio
import json
from collections import Counter

import pytest
from support import pruning
from support.commands import report, run
from support.shop import held
from support.street import Pause, Street, aborted
from support.waiting import reaches, until

import onceward as ow
from onceward._core.isolation import resource
from onceward._core.records.identity import resource_stream
from onceward._ledger.postgres import Postgres
from onceward._ops.prune import rules
from onceward._ops.prune.owner import Owner
from onceward._runtime import watching
from onceward._runtime.workflow import lookout, waiting

prune = pruning.prune

STREAM = resource_stream("shop", "counter:a")
RESTATE_AFTER, NEVER = 10, 3600


@pytest.fixture
def counts(monkeypatch):
    """Of all apps: their reads, the resource's records that they read, and the waiters' checks."""
    counts, read, check = Counter(), Postgres.read, waiting._check

    async def counted_read(ledger, heads):
        tails = await read(ledger, heads)
        counts.update(reads=1, records=len(tails[STREAM].facts) if STREAM in tails else 0)
        return tails

    def counted_check(*args):
        counts.update(checks=1)
        return check(*args)

    monkeypatch.setattr(Postgres, "read", counted_read)
    monkeypatch.setattr(waiting, "_check", counted_check)
    monkeypatch.setattr(resource, "RESTATE_AFTER", RESTATE_AFTER)
    return counts


class Site:
    def __init__(self, app, **options):
        self.street, self.pause = Street(app), Pause()
        self.get, self.put, self.add = self.street.counters(**options)

        @app.workflow(key="value")
        async def write(value: int):
            await self.put("a", value)

        @app.workflow
        async def occupy():
            await self.put("a", -1)
            await self.pause()

        self.write, self.occupy = write, occupy


def records(ledger, kind="%"):
    statement = "SELECT log_id FROM onceward.log WHERE destination = %s AND route_status LIKE %s"
    return sorted(place for (place,) in ledger.sql(statement, [STREAM, kind]))


async def line_up(ledger, site, count):
    first = await site.pause.start(site.occupy())
    tasks = [asyncio.create_task(site.write(number)) for number in range(count)]
    await until(lambda: len(records(ledger, "queued")) == count + 1)
    return first, tasks


async def test_a_queue_is_served_with_no_read_for_any_waiter(app, ledger, counts, monkeypatch):
    monkeypatch.setattr(watching._Watch, "is_due", lambda watch, now: False)
    monkeypatch.setattr(waiting, "FIRST_CHECK", NEVER)
    site = Site(app, wait=NEVER)
    first, tasks = await line_up(ledger, site, 60)

    site.pause.end()
    await asyncio.gather(first, *tasks)

    assert sorted(site.street.acts) == sorted(f"put a {number}" for number in range(-1, 60))
    assert counts["reads"] < 10


async def test_waiters_share_one_search_for_deadlocks(app, ledger, counts, monkeypatch):
    monkeypatch.setattr(lookout, "CHECK_EVERY", 0.01)
    site = Site(app, wait=NEVER)
    first, tasks = await line_up(ledger, site, 30)

    enough = counts["reads"] + 30
    await until(lambda: counts["reads"] > enough)
    site.pause.end()
    await asyncio.gather(first, *tasks)

    assert counts["checks"] < 15  # one that gets the resource during a search may check too


async def test_the_last_of_a_long_queue_learns_that_it_was_aborted(app, ledger, monkeypatch):
    monkeypatch.setattr(lookout, "MOST_READ", 2)
    site = Site(app, wait=NEVER)
    first, tasks = await line_up(ledger, site, 6)

    async with ow.App("shop") as other:
        await other.abort("write:5", by="operator")
    await aborted(tasks.pop())
    site.pause.end()
    await asyncio.gather(first, *tasks)

    assert "put a 5" not in site.street.acts


async def test_a_waiter_that_holds_nothing_can_close_a_deadlock(app, ledger):
    site, pause = Site(app, wait=NEVER), Pause()

    @app.workflow(key="number")
    async def late(number: int):
        await pause()
        await site.put("a", number)

    @app.workflow(key="number")
    async def holder(number: int):
        await site.put("a", number)
        await app.depend_on("late:1", wait=0.1)

    waiter = await pause.start(late(1))
    await held(holder(2))  # so it is suspended, and looks for no deadlock
    pause.end()
    await asyncio.wait([waiter])
    waiter.exception()

    assert "deadlock" in (await reaches(app, "holder:2", "aborted")).cause


async def used(count):
    async with ow.App("shop") as app:
        site = Site(app)
        for number in range(count):
            await site.write(number)


@pytest.mark.parametrize("bare", [False, True])
async def test_a_new_process_reads_only_from_the_latest_restatement(ledger, counts, bare):
    async with ow.App("shop") as app:
        site = Site(app)
        for number in range(40):
            await (site.put("a", number) if bare else site.write(number))
    counts.clear()

    async with ow.App("shop") as app:
        await Site(app).write(40)

    assert 0 < counts["records"] <= RESTATE_AFTER + 2
    assert (await report("verify"))["ok"]


async def test_a_stream_with_no_restatement_gets_one_at_its_next_use(ledger, monkeypatch):
    await used(10)
    assert records(ledger, "restated") == []
    monkeypatch.setattr(resource, "RESTATE_AFTER", RESTATE_AFTER)

    await used(11)

    assert records(ledger, "restated") == [32]


async def test_a_new_process_keeps_to_a_restated_holder_and_queue(app, ledger, counts):
    site = Site(app, wait=NEVER)
    first, tasks = await line_up(ledger, site, 30)
    assert records(ledger, "restated")

    async with ow.App("shop") as other:
        late = Street(other).counters(wait=0.1)[1]
        with pytest.raises(ow.Held, match="held by occupy"):
            async with other.begin("late"):
                await late("a", 99)
    site.pause.end()
    await asyncio.gather(first, *tasks)


CHANGE = "UPDATE onceward.log SET {} WHERE destination = %s AND log_id = %s"
DELETE = "DELETE FROM onceward.log WHERE destination = %s AND log_id {} %s"


@pytest.mark.parametrize(
    ("statement", "offset"),
    [
        (CHANGE.format("payload = payload || ' '"), 0),
        (CHANGE.format("payload = payload || ' '"), 1),
        (CHANGE.format("route_status = 'queued'"), 0),
        (CHANGE.format("route_status = 'restated'"), 2),
        (CHANGE.format("payload_digest = ''"), -1),
        (CHANGE.format("payload_digest = 'v1:0'"), -1),
        *((DELETE.format("="), offset) for offset in (-1, 0, 1)),
        *((DELETE.format(">="), offset) for offset in (0, 1)),
    ],
)
async def test_damage_from_the_restatement_on_holds(ledger, counts, statement, offset):
    await used(8)
    place = records(ledger, "restated")[-1] + offset
    assert place in records(ledger)
    ledger.sql(statement, [STREAM, place])

    async with ow.App("shop") as app:
        site = Site(app)
        assert STREAM in str(await held(site.write(8)))

    assert site.street.acts == []


async def test_verify_finds_damage_before_the_restatement(ledger, counts):
    await used(8)
    ledger.sql(CHANGE.format("payload = payload || ' '"), [STREAM, 2])

    assert f"record 2 of {STREAM}" in str(await report("verify", exits=1))


async def test_a_restated_ledger_is_exported_checked_and_pruned(ledger, counts, prune):
    await used(8)

    await run("check", "-", input=(await run("export")).stdout)
    await prune("--forget-after", "30d")
    assert prune.pruned()
    await used(9)

    assert (await report("verify"))["ok"]


async def test_a_prune_leaves_one_record_of_a_resource(ledger, counts, prune, monkeypatch):
    await used(8)
    checkpoint = prune.folder.parent / "checkpoint.json"
    await run("checkpoint", str(checkpoint))
    assert (await prune(older_than="30d"))["resources"] == 0
    monkeypatch.setattr(rules, "QUIET", 0)
    before = records(ledger)

    counted = await prune("--dry-run", older_than="30d")
    done = await prune("--forget-after", "30d", older_than="30d")

    assert records(ledger) == [len(before) + 1] and prune.pruned() == {STREAM}
    assert {place for _, place in prune.archived()} == set(before)
    for totals in (counted, done):
        assert (totals["resources"], totals["records"]) == (1, len(before))
    await run("verify", "--archive", done["archive"])
    await used(9)
    assert records(ledger, "restated") == [len(before) + 3]
    assert (await prune.forgetting())["resources"] == 1
    await used(10)
    assert (await report("verify", "--checkpoint", str(checkpoint)))["ok"]


async def test_a_prune_that_stops_before_it_deletes_holds_nothing(
    ledger, counts, prune, monkeypatch
):
    await used(8)
    monkeypatch.setattr(Owner, "delete_behind", lambda *_: 0)
    await prune()
    assert records(ledger, "restated")[-1] < records(ledger, "pruned")[0]

    await used(9)

    assert (await report("verify"))["ok"]


async def test_a_pruned_resource_keeps_its_holder_and_its_queue(app, ledger, prune):
    site = Site(app, wait=NEVER)
    first, tasks = await line_up(ledger, site, 3)

    assert (await prune())["resources"] == 1
    async with ow.App("shop") as other:
        late = Street(other).counters(wait=0.1)[1]
        with pytest.raises(ow.Held, match="held by occupy"):
            async with other.begin("late"):
                await late("a", 99)
        await other.abort("late", by="operator")
    assert site.street.acts == ["put a -1"]
    site.pause.end()
    await asyncio.gather(first, *tasks)

    assert sorted(site.street.acts) == [f"put a {number}" for number in range(-1, 3)]
    assert (await report("verify"))["ok"]


async def test_a_groups_claims_do_not_pile_up(app, ledger, counts):
    site = Site(app, idempotent=True, settles_in=2)

    @app.workflow(key="amount")
    async def add(amount: int):
        await site.add("a", amount)

    site.street.faults["add"].append(TimeoutError())
    await add(0)
    amounts = iter(range(1, 100_000))

    async def all_are_ended():
        await add(next(amounts))
        ends = ledger.sql("SELECT payload FROM onceward.log WHERE route_status = 'ended'")
        for_good = [end for (end,) in ends if not json.loads(end)["lingers"]]
        return len(for_good) == len(records(ledger, "queued"))

    await until(all_are_ended)
