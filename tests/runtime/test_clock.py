"""Workers date their records by the database's clock, which each knows only within bounds."""

import asyncio
import json
import time

from support import forked
from support.shop import Provider, tool
from support.stored import stream_of

import onceward as ow
from onceward._core.records.types import Head
from onceward._core.workflow.opening import Opening
from onceward._runtime.lease import Lease
from onceward._runtime.ports import Caller

SLOW_OPENING = """
CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_sleep(2); RETURN NULL; END';
CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON onceward.leases INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION dawdle();
"""


async def test_a_slow_commit_at_the_start_does_not_backdate_records(ledger):
    ledger.sql(SLOW_OPENING)
    async with ow.App("shop") as app:
        before = time.time()
        await tool(app, "mail", Provider())("7")

    lines = (await asyncio.to_thread(forked.run, ["export"])).stdout.splitlines()
    assert min(json.loads(line)["at"] for line in lines) > before - 1


async def test_what_follows_from_a_record_is_not_dated_before_it():
    class Far:
        elapsed = 0.0

        async def renew(self, epoch, seconds):
            self.elapsed += 1
            return 1, 100.0, ""

    far = Far()
    lease = Lease(far, 10, lambda: far.elapsed)
    await lease.renew()
    assert lease.now() == (100, 101)

    for time_of_record in (99, 100.5, 500):  # the last is from a server whose clock was wrong
        lease.passed(time_of_record)

    assert lease.now() == (100.5, 101)


async def test_a_writer_remembers_the_very_times_that_others_read(app):
    ids = [f"order {number}" for number in range(20)]

    async def compare(worker):
        streams = [worker.store.workflow(stream_of(id)) for id in ids]
        for id in ids:
            await worker.workflows.start(Caller(), Opening(id, "absent"))
        tails = await worker.store.ledger.read({stream.name: Head() for stream in streams})
        return [s.state.begun for s in streams], [tails[s.name].facts[0].at for s in streams]

    remembered, read = await app._host().ask(compare)
    assert remembered == read
