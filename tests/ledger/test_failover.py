"""Four workers under load, while a synchronous Patroni pair loses its primary and switches back."""

import asyncio
import itertools
import json
import os
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress

import psycopg
import pytest
from support import faults
from support.agency import Worker
from support.commands import report
from support.doctor import doctor
from support.patroni import patroni_pair
from support.stored import WORKFLOWS, decrypted
from support.waiting import until

from onceward import _settings
from onceward._ledger import keys, schema

provider = faults.provider

BOOKED = ["reserve", "charge", "ticket", "mail"]
UNDONE = ["reserve", "charge", "undo-charge", "undo-reserve"]


@pytest.fixture
async def pair(tmp_path, monkeypatch):
    with patroni_pair(tmp_path / "pair") as pair:
        pair.start("east")
        await until(lambda: pair.has("east", "primary"), timeout=90)
        pair.start("west")
        await until(lambda: pair.has("west", "synchronous"), timeout=90)
        sql(pair, f"CREATE ROLE shop LOGIN PASSWORD '{pair.password}'")
        schema.migrate(pair.url("owner"), "shop")
        keys.create(tmp_path / "keys.json")
        monkeypatch.setenv("ONCEWARD_DATABASE_URL", pair.url("shop"))
        monkeypatch.setenv("ONCEWARD_KEY_FILE", str(tmp_path / "keys.json"))
        yield pair


def sql(pair, statement):
    with psycopg.connect(pair.url("owner"), target_session_attrs="read-write") as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


def has_primary(pair):
    """Patroni says so a moment before PostgreSQL takes writes."""
    with suppress(psycopg.OperationalError):
        return sql(pair, "SELECT 1")


class Customers:
    """Each books one order after another at one worker. Every fifth order is sold out."""

    def __init__(self, workers):
        self.told = {}
        self.served = defaultdict(list)  # when each worker gave a receipt
        self._orders, self._leaving = itertools.count(), False
        self._workers = workers
        self._tasks = [asyncio.create_task(self._book(worker)) for worker in workers * 3]

    async def _book(self, worker):
        while not self._leaving:
            order = next(self._orders)
            self.told[str(order)] = answer = await worker.call("book", str(order), order % 5 == 0)
            if isinstance(answer, dict):
                self.served[worker].append(time.monotonic())

    async def are_served_by_all(self):
        enough = {worker: len(self.served[worker]) + 20 for worker in self._workers}
        await until(lambda: all(len(self.served[w]) >= n for w, n in enough.items()), timeout=90)

    def longest_pause(self, since):
        times = sorted(at for times in self.served.values() for at in times if at > since)
        return max(later - at for at, later in itertools.pairwise([since, *times]))

    async def leave(self):
        self._leaving = True
        await asyncio.gather(*self._tasks)


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_a_failover_and_a_switchover_duplicate_nothing_and_lose_nothing(pair, provider):
    async with AsyncExitStack() as stack:
        workers = []
        for _ in range(4):
            workers.append(await Worker.start(os.environ, provider.port, lease=10))
            stack.push_async_callback(workers[-1].kill)
        provider.lose_reply("mail")  # so one workflow is rightly held all the way through
        customers = Customers(workers)
        await customers.are_served_by_all()

        # These outcomes arrive when there is no ledger to write them to.
        in_flight = [provider.stall_reply(step) for step in (*BOOKED, "undo-charge")]
        await asyncio.gather(*(gate.reached() for gate in in_flight))
        pair.kill("east")
        killed = time.monotonic()
        await asyncio.gather(*(gate.open() for gate in in_flight))

        await until(lambda: asyncio.to_thread(has_primary, pair), timeout=90)
        promoted = time.monotonic()
        # In strict mode nothing commits until there is a standby again.
        assert "is missing" in (await doctor(pair.url("shop"))).one("replication", "fault")
        pair.start("east")
        await customers.are_served_by_all()
        failover = customers.longest_pause(since=killed)

        await until(lambda: pair.has("east", "synchronous"), timeout=90)
        switched = time.monotonic()
        await pair.switch_over("west", "east")
        await until(lambda: pair.has("west", "synchronous"), timeout=90)
        await customers.are_served_by_all()
        switchover = customers.longest_pause(since=switched)

        await customers.leave()
        unfinished = """
            SELECT FROM onceward.streams
            WHERE stream ^@ 'workflow:' AND state NOT IN ('committed', 'aborted')
        """
        await until(lambda: len(sql(pair, unfinished)) <= 1, timeout=60)
        examined = await doctor(pair.url("shop"))
        holds = await report("holds")

    acts = defaultdict(list)
    for request in provider.done:
        acts[request.order].append(request.action)
    listed = decrypted(sql(pair, WORKFLOWS), _settings.key_path())
    states = {json.loads(first)["id"].removeprefix("book:"): state for first, state in listed}
    assert acts == {order: BOOKED if int(order) % 5 else UNDONE for order in states}
    for order, answer in customers.told.items():
        if isinstance(answer, dict):
            assert states[order] == "committed"
            assert provider.done[answer["receipt"] - 1][:2] == ("charge", order)
        elif answer != "Unavailable":  # which promises nothing
            assert order in states
    lost = next(request for request in provider.done if request.action == "mail")
    assert [(hold["effect_id"], hold["kind"]) for hold in holds] == [(lost.effect_id, "unknown")]
    assert (await report("verify"))["ok"]
    assert not sql(pair, "SELECT FROM onceward.log WHERE route_status = 'quarantined'")
    assert examined.ok, examined.findings
    assert sql(pair, "SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)") == [("00000003",)]
    print(
        f"{len(states)} workflows: {dict(Counter(states.values()))}, with {len(provider.done)} "
        "effects. Without service for "
        f"{failover:.1f} s at the failover (promoted after {promoted - killed:.1f} s), and for "
        f"{switchover:.1f} s at the switchover."
    )
