"""A ledger that has been tampered with, moved, or sealed with another key."""

import asyncio
import json
import shutil
import subprocess
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pytest
from psycopg import sql
from support.paths import SUPPORT
from support.programs import need
from support.restoring import command
from support.shop import Provider, held, tool
from support.stored import stream_of
from support.waiting import reaches, until

import onceward as ow
from onceward._core.records.identity import digest
from onceward._core.records.types import Head
from onceward._ledger import keys, schema
from onceward._ledger.postgres import Postgres

SECOND = "destination = {stream} AND log_id = 2"
LAST = "(SELECT max(log_id) FROM onceward.log WHERE destination = {stream})"
FLIP_A_BYTE = "payload = set_byte(payload, 3, get_byte(payload, 3) # 1)"

CHANGES = {
    name: f"UPDATE onceward.log SET {change} WHERE {SECOND}"
    for name, change in {
        "event_id": "event_id = gen_random_uuid()",
        "effect_id": "effect_id = effect_id || 'u'",
        "log_id": "log_id = 1000",
        "producer_id": "producer_id = 'billing'",
        "schema_version": "schema_version = 2",
        "session_epoch": "session_epoch = session_epoch + 1",
        "destination": "destination = destination || '!'",
        "route_status": "route_status = 'committed'",
        "issued_at": "issued_at = issued_at + '1 microsecond'",
        "issued_at, to infinity": "issued_at = 'infinity'",
        "issued_at, to the last day": "issued_at = '294276-12-31'",
        "payload_digest": "payload_digest = 'v1:' || repeat('0', 64)",
        "payload_digest, to nothing": "payload_digest = ''",
        "payload": FLIP_A_BYTE,
        "payload, to no text": r"payload = '\xff00'",
    }.items()
}
DELETIONS = {
    "first": "DELETE FROM onceward.log WHERE destination = {stream} AND log_id = 1",
    "middle": f"DELETE FROM onceward.log WHERE {SECOND}",
    "tail": f"DELETE FROM onceward.log WHERE destination = {{stream}} AND log_id = {LAST}",
    "whole stream": "DELETE FROM onceward.log WHERE destination = {stream}",
}
COPY = """
    INSERT INTO onceward.log SELECT {place}, session_epoch, issued_at, event_id, schema_version,
        {{stream}}, effect_id, producer_id, route_status, payload_digest, payload
    FROM backup WHERE destination = {{donor}} AND {rows}
"""
MOVES = {
    "one record": DELETIONS["middle"] + ";" + COPY.format(place="log_id", rows="log_id = 2"),
    "a record at the end": COPY.format(place=f"{LAST} + 1", rows="log_id = 2"),
    "a whole history": DELETIONS["whole stream"] + ";" + COPY.format(place="log_id", rows="true"),
}


class Shop:
    """Its workflow reserves, charges and mails. Until `bank_is_up`, no charge can be sent."""

    def __init__(self):
        self.bank_is_up = False
        self.acts = []
        self.attempts = Counter()
        self.ids = {}

    def worker(self, **options):
        app = ow.App("shop", lease=1, **options)

        def declare(name):
            @app.tool(name=name, key="order")
            async def send(order: str) -> str:
                self.ids[name, order] = ow.current().effect_id
                self.attempts[name, order] += 1
                # A second attempt gives the reservation's stream a middle.
                busy = name == "reserve" and self.attempts[name, order] == 1
                if busy or (name == "charge" and not self.bank_is_up):
                    raise ow.NotSent("connection refused")
                self.acts.append((name, order))
                return f"{name} {order}"

            return send

        steps = [declare(name) for name in ("reserve", "charge", "mail")]

        @app.workflow(key="order")
        async def book(order: str) -> list[str]:
            return [await step(order) for step in steps]

        self.book = book
        return app

    async def leave_unfinished(self, orders):
        async with self.worker():
            for order in orders:
                await self.book.start(order)
            await until(lambda: all(self.attempts["charge", order] > 1 for order in orders))
        self.bank_is_up = True

    def stream(self, part, order):
        if part == "workflow":
            return stream_of(f"book:{order}")
        return f"effect:{self.ids[part, order][:32]}"

    def acts_for(self, order):
        return [name for name, its_order in self.acts if its_order == order]


def tamper(ledger, statement, **names):
    ledger.sql(sql.SQL(statement).format(**names))


def repair(ledger, stream):
    statement = """
        DELETE FROM onceward.log WHERE destination IN ({stream}, {stream} || '!');
        INSERT INTO onceward.log SELECT * FROM backup WHERE destination = {stream}
    """
    tamper(ledger, statement, stream=stream)


async def with_bad_seals(app):
    holds = await app.holds()
    return {id for hold in holds if hold.kind == "bad_seal" for id in hold.workflow_ids}


@pytest.mark.parametrize("part", ["workflow", "reserve", "charge"])
@pytest.mark.parametrize("ways", [CHANGES, DELETIONS, MOVES], ids=["changed", "deleted", "moved"])
async def test_a_tampered_workflow_is_held_alone_and_goes_on_once_repaired(ledger, ways, part):
    """Each order is tampered with in the way that it is named for."""
    shop = Shop()
    await shop.leave_unfinished([*ways, "untouched"])
    ledger.sql("CREATE TABLE backup AS TABLE onceward.log")
    for order, statement in ways.items():
        donor = shop.stream(part, "untouched")
        tamper(ledger, statement, stream=shop.stream(part, order), donor=donor)
    # A charge whose own records are sound was asked for in good faith, and may still go out.
    allowed = ["reserve"] if part == "charge" else ["reserve", "charge"]

    async with shop.worker() as app:
        await reaches(app, "book:untouched", "committed")
        assert await shop.book("new") == ["reserve new", "charge new", "mail new"]

        noticed = set()

        async def all_are_noticed():
            # Where an effect has no record left, only its workflow names itself, between its runs.
            noticed.update(map(stream_of, await with_bad_seals(app)))
            return len(noticed) >= len(ways)

        with suppress(TimeoutError):  # the comparison names the ones that were missed
            await until(all_are_noticed)
        assert noticed == {stream_of(f"book:{order}") for order in ways}
        for order in ways:
            assert (await app.status(f"book:{order}")).state == "held"
            assert "cannot be trusted" in str(await held(shop.book(order)))
            assert shop.acts_for(order) in (["reserve"], allowed), order

        for order in ways:
            repair(ledger, shop.stream(part, order))
        # Only the provider is watched, since asking the worker would make it read again.
        await until(lambda: all(("mail", order) in shop.acts for order in ways))
        for order in ways:
            await reaches(app, f"book:{order}", "committed")
            assert shop.acts_for(order) == ["reserve", "charge", "mail"]
        assert await app.holds() == []


async def test_an_effect_that_is_erased_from_log_and_index_is_missed_by_its_workflow(ledger):
    shop = Shop()
    await shop.leave_unfinished(["7"])
    erase = DELETIONS["whole stream"] + "; DELETE FROM onceward.streams WHERE stream = {stream}"
    tamper(ledger, erase, stream=shop.stream("reserve", "7"))

    async with shop.worker() as app:
        await reaches(app, "book:7", "held")
        await until(lambda: with_bad_seals(app))

    assert shop.acts_for("7") in (["reserve"], ["reserve", "charge"])


@pytest.mark.parametrize("way", ["tail", "whole stream"])
async def test_deleting_a_finished_effect_does_not_free_its_key(ledger, way):
    bank = Provider()
    async with ow.App("shop") as app:
        await tool(app, "charge", bank)("7")
    tamper(ledger, DELETIONS[way], stream=f"effect:{bank.requests[0][:32]}")

    async with ow.App("shop") as app:
        error = await held(tool(app, "charge", bank)("7"))
        assert [hold.kind for hold in await app.holds()] == ["bad_seal"]

    assert "is missing" in error.reason
    assert len(bank.requests) == 1


async def test_a_record_deleted_under_a_running_workflow_stops_it_until_it_is_back(ledger, app):
    bank, stream = Provider(), stream_of("book:7")
    reserve, charge = tool(app, "reserve", bank), tool(app, "charge", bank)
    reserved, deleted = asyncio.Event(), asyncio.Event()

    @app.workflow(key="order")
    async def book(order: str):
        await reserve(order)
        reserved.set()
        await deleted.wait()
        await charge(order)

    booking = asyncio.create_task(book("7"))
    await reserved.wait()
    ledger.sql("CREATE TABLE backup AS TABLE onceward.log")
    tamper(ledger, DELETIONS["tail"], stream=stream)
    deleted.set()

    await held(booking)
    assert await with_bad_seals(app) == {"book:7"}
    assert len(bank.requests) == 1

    repair(ledger, stream)
    await reaches(app, "book:7", "committed")
    assert len(bank.requests) == 2


def sibling(ledger):
    """An empty database on the same server, with the same key."""
    other = replace(ledger, database=f"{ledger.database}_sibling")
    ledger.sql(f"CREATE DATABASE {other.database}")
    return other


async def test_a_history_from_another_ledger_with_the_same_key_is_held(ledger):
    staging, rehearsal = sibling(ledger), Shop()
    schema.migrate(staging.owner_url, "onceward_runtime")
    rehearsal.bank_is_up = True
    async with rehearsal.worker(database_url=staging.url):
        await rehearsal.book("7")
    shop = Shop()
    await shop.leave_unfinished(["7"])
    stream = shop.stream("workflow", "7")
    ledger.sql("CREATE TABLE backup AS TABLE onceward.log")
    tamper(ledger, DELETIONS["whole stream"], stream=stream)
    for row in staging.sql("SELECT * FROM onceward.log WHERE destination = %s", [stream]):
        ledger.sql(f"INSERT INTO onceward.log VALUES ({', '.join(['%s'] * len(row))})", row)

    async with shop.worker() as app:
        assert await until(lambda: with_bad_seals(app)) == {stream}  # its id is in that record
        error = await held(shop.book("7"))
        assert f"record 1 of {stream}: its seal does not match" in error.reason
        assert "mail" not in shop.acts_for("7")

        repair(ledger, stream)
        await reaches(app, "book:7", "committed")
    assert shop.acts_for("7") == ["reserve", "charge", "mail"]


def key_versions(ledger, stream):
    rows = ledger.sql(
        "SELECT split_part(payload_digest, ':', 1) FROM onceward.log WHERE destination = %s "
        "ORDER BY log_id",
        [stream],
    )
    return [version for (version,) in rows]


async def test_keys_rotate_under_a_running_worker_and_old_seals_still_verify(ledger):
    shop = Shop()
    async with shop.worker():
        booking = asyncio.create_task(shop.book("7"))
        await until(lambda: shop.attempts["charge", "7"])

        keys.rotate(ledger.key_file)
        await until(lambda: "v2" in key_versions(ledger, shop.stream("charge", "7")))
        shop.bank_is_up = True
        result = await booking

    versions = key_versions(ledger, shop.stream("workflow", "7"))
    assert (versions[0], versions[-1]) == ("v1", "v2")
    assert await faults_in(ledger) == {}
    async with shop.worker():
        assert await shop.book("7") == result
    assert shop.acts_for("7") == ["reserve", "charge", "mail"]


async def test_a_worker_that_lacks_the_new_key_holds_until_its_key_file_is_replaced(
    ledger, app, tmp_path, monkeypatch
):
    bank, rotated = Provider(), tmp_path / "rotated.json"
    charge = tool(app, "charge", bank)
    shutil.copy(ledger.key_file, rotated)
    keys.rotate(rotated)
    monkeypatch.setenv("ONCEWARD_KEY_FILE", str(rotated))
    async with ow.App("shop") as newer:
        await tool(newer, "charge", bank)("7")

    assert "'v2', which the key file lacks" in (await held(charge("7"))).reason
    rotated.replace(ledger.key_file)

    assert await charge("7") == {"receipt": 1}
    await until(lambda: no_holds(app))
    assert len(bank.requests) == 1


async def no_holds(app):
    return not await app.holds()


async def faults_in(ledger):
    """Each stream that fails verification, and why."""
    reader = Postgres(ledger.url, ledger.key_file, "reader", 10)
    try:
        await reader.open()
        tails = await reader.read(dict.fromkeys(await reader.stream_names("", 1000), Head()))
    finally:
        await reader.close()
    if not tails:
        raise AssertionError("the ledger is empty")
    return {stream: tail.fault for stream, tail in tails.items() if tail.fault}


async def test_seals_survive_a_dump_a_restore_and_another_time_zone(ledger):
    shop = Shop()
    await shop.leave_unfinished(["7", "8 \N{PINEAPPLE}"])
    restored, programs = sibling(ledger), ledger.cluster.bindir
    ledger.sql(f"ALTER DATABASE {ledger.database} SET timezone = 'America/St_Johns'")
    ledger.sql(f"ALTER DATABASE {restored.database} SET timezone = 'Asia/Kathmandu'")
    ledger.sql(f"ALTER DATABASE {restored.database} SET datestyle = 'German'")
    ledger.sql(f"ALTER DATABASE {restored.database} SET bytea_output = 'escape'")
    dump = subprocess.check_output([programs / "pg_dump", "--format=custom", ledger.owner_url])
    restore = [programs / "pg_restore", "--exit-on-error", f"--dbname={restored.owner_url}"]
    subprocess.run(restore, input=dump, check=True)

    assert await faults_in(restored) == {}
    await command("quarantine", "release", "--nothing-lost", "--database-url", restored.url)

    stream = shop.stream("workflow", "7")
    tamper(restored, CHANGES["payload"], stream=stream)
    assert await faults_in(restored) == {stream: f"record 2 of {stream}: its seal does not match"}
    async with shop.worker(database_url=restored.url) as app:
        await reaches(app, "book:8 \N{PINEAPPLE}", "committed")
        assert await until(lambda: with_bad_seals(app)) == {"book:7"}
    assert shop.acts_for("8 \N{PINEAPPLE}") == ["reserve", "charge", "mail"]


def verified_by_node(ledger):
    ((export,),) = ledger.sql("""
        SELECT json_build_object('ledger', (SELECT id FROM onceward.ledger), 'log', json_agg(log))
        FROM (
            SELECT event_id, effect_id, log_id::text, producer_id, schema_version::text,
                   session_epoch::text, destination, route_status, payload_digest,
                   (extract(epoch FROM issued_at) * 1000000)::bigint::text AS issued_at,
                   encode(payload, 'hex') AS payload
            FROM onceward.log stored ORDER BY destination, stored.log_id
        ) log
    """)
    script = SUPPORT / "verify_seals.mjs"
    command = [need("node"), script, ledger.key_file]
    return json.loads(subprocess.check_output(command, input=json.dumps(export), text=True))


def paying(app, paid, **options):
    @app.tool(**options)
    async def pay(amount: Any, order: str = "7") -> Any:
        paid.append(amount)
        return amount

    return pay


# UTF-16 and UTF-8 put the last two keys in opposite orders.
AWKWARD = [0.00001, 1e21, -0.0, 2**53 + 1, 2**70, "\0\u2028\\", {"\U0001f600": 1, "\uff5e": 2}]


async def test_a_second_language_verifies_the_stored_bytes(ledger):
    paid = []
    for _ in range(2):
        async with ow.App("b\N{LATIN SMALL LETTER U WITH DIAERESIS}ro") as app:
            pay = paying(app, paid, key="order")
            async with app.begin("\U0001f600"):
                results = [await pay(amount, str(n)) for n, amount in enumerate(AWKWARD)]
            assert repr(results) == repr(paid) == repr(AWKWARD)
            keys.rotate(ledger.key_file)
    async with ow.App("shop") as app:
        await paying(app, paid)(AWKWARD)
    ((records,),) = ledger.sql("SELECT count(*) FROM onceward.log")

    assert verified_by_node(ledger) == {"good": records, "bad": []}

    ((stream,),) = ledger.sql(
        "SELECT stream FROM onceward.streams WHERE stream LIKE %s", ["%#" + digest("\U0001f600")]
    )
    tamper(ledger, CHANGES["payload"], stream=stream)
    assert verified_by_node(ledger) == {"good": records - 1, "bad": [[stream, 2]]}


async def test_what_json_cannot_carry_is_refused_before_it_is_sealed(ledger, app):
    paid = []
    pay = paying(app, paid)

    for amount in (float("nan"), [float("inf")], {1: 100, "1": 900}, {"\ud83d": 1}, "\ud83d"):
        with pytest.raises(ow.Invalid, match="cannot be stored"):
            await pay(amount)

    assert paid == []
    assert ledger.sql("TABLE onceward.log") == []


NEIGHBOURS = [
    (2**53, 2**53 + 1),
    (float(2**54), 2**54 + 1),
    (2**70, 2**70 + 1),
    (0.00001, 0.000010000000000000003),
    (0.3, 0.1 + 0.2),
    ({"\U0001f600": 1}, {"\U0001f601": 1}),
]


async def test_two_different_amounts_never_share_an_identity(app):
    paid = []
    by_amount = paying(app, paid, name="by amount", key="amount")
    by_order = paying(app, [], name="by order", key="order")

    for order, (amount, neighbour) in enumerate(NEIGHBOURS):
        assert [await by_amount(amount), await by_amount(neighbour)] == [amount, neighbour]
        await by_order(amount, str(order))
        with pytest.raises(ow.Conflict, match="amount was"):
            await by_order(neighbour, str(order))

    assert paid == [amount for pair in NEIGHBOURS for amount in pair]
