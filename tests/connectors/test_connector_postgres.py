"""The PostgreSQL connector, with rows counted in a database that is not the ledger's."""

import asyncio
import inspect
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import date

import pytest
from support import charger
from support.charger import INSERT
from support.paths import ROOT
from support.shop_database import db as db
from support.shop_database import link as link
from support.shop_database import linked as linked
from support.shop_database import shop as shop
from support.waiting import reaches, until

import onceward as ow
from onceward.connectors.postgres import Postgres

COMMIT = "COMMIT\0"
RECORDS = "SELECT payload FROM onceward.log"
KINDS = pytest.mark.parametrize("kind", ["async", "plain"])


@pytest.fixture
async def charge(app, shop, link, kind, request, monkeypatch):
    timeout = getattr(request, "param", 30)
    monkeypatch.setattr("onceward.connectors._barrier.GRACE", 0.2)
    db, charge, plain = charger.declare(app, link.instead_of(shop.url), timeout=timeout)
    await asyncio.to_thread(db.migrate)
    yield charge if kind == "async" else lambda *args: asyncio.to_thread(plain, *args)
    db.close()


async def meets_the_open_transaction(ledger):
    await until(lambda: any(b"still open" in bytes(row[0]) for row in ledger.sql(RECORDS)))


@KINDS
@pytest.mark.parametrize(("how", "charge"), [("closed", 30), ("silent", 2)], indirect=["charge"])
async def test_a_lost_reply_to_commit_gives_one_row_and_its_result(app, shop, link, charge, how):
    trap = link.lose_reply(COMMIT, how)

    assert [await charge("7", 900), await charge("7", 900)] == [1, 1]
    assert trap.caught.is_set()
    assert (shop.rows(), await app.holds()) == ([(1, "7", 900)], [])


@KINDS
async def test_a_late_commit_is_waited_for(ledger, shop, link, charge):
    trap = link.delay(COMMIT)
    call = asyncio.ensure_future(charge("7", 900))
    await meets_the_open_transaction(ledger)
    assert shop.rows() == []
    await trap.release()

    assert shop.rows() == [(await call, "7", 900)]


@pytest.mark.parametrize(("kind", "charge"), [("async", 2)], indirect=["charge"])
async def test_a_commit_that_never_arrives_is_made_again(shop, link, charge):
    link.delay(COMMIT)

    assert await charge("7", 900) == 2
    assert shop.rows() == [(2, "7", 900)]


@KINDS
async def test_an_undo_whose_reply_is_lost_happens_once(app, shop, link, charge):
    traps = []

    @app.workflow
    async def book():
        await charge("7", 900)
        traps.append(link.lose_reply(COMMIT, "closed"))
        raise RuntimeError("no table")

    with pytest.raises(ow.Aborted) as aborted:
        await book()

    assert traps[0].caught.is_set()
    assert not aborted.value.residue
    assert shop.rows() == [(1, "7", 900), (2, "7 refunds 1", -900)]
    assert await charge("7", 900) == 3


@pytest.mark.parametrize(
    ("kind", "lands", "charge"),
    [("async", True, 30), ("plain", True, 30), ("plain", False, 2)],
    indirect=["charge"],
)
async def test_an_abort_in_doubt_undoes_the_write_or_bars_it(
    app, ledger, shop, link, charge, lands
):
    @app.workflow(key="order")
    async def book(order: str):
        await charge(order, 900)
        await asyncio.Event().wait()

    trap = link.delay(COMMIT)
    workflow = await book.start("7")
    await meets_the_open_transaction(ledger)
    await app.abort(workflow, by="test")
    if lands:
        await trap.release()
    await reaches(app, workflow, "aborted")

    assert [cents for *_, cents in shop.rows()] == [900, -900] * lands
    outcomes = shop.sql("SELECT DISTINCT outcome FROM onceward_kit.calls")
    assert outcomes == [("done" if lands else "voided",)]


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["before commit", "after commit", "frozen"])
async def test_a_killed_or_frozen_process_leaves_one_row(app, ledger, shop, link, moment):
    # The process first checks the barrier's table, and that COMMIT is not the one to catch.
    trap = link.hold("pg_try_advisory_xact_lock")
    command = [sys.executable, charger.__file__, link.instead_of(shop.url)]
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
    try:
        await trap.sprung()
        if moment == "frozen":
            process.send_signal(signal.SIGSTOP)
        else:
            lands = moment == "after commit"
            commit = link.lose_reply(COMMIT, "silent") if lands else link.hold(COMMIT)
            await trap.release()
            await commit.sprung()
            process.kill()
            link.sever()
            assert len(shop.rows()) == lands
        db, _, charge = charger.declare(app, shop.url)
        result = await asyncio.to_thread(charge, "7", 900)
        db.close()
        if moment == "frozen":
            await trap.release()
            process.send_signal(signal.SIGCONT)
            assert int((await process.communicate())[0]) == result
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()

    assert result == (2 if moment == "before commit" else 1)
    assert (shop.rows(), await app.holds()) == ([(result, "7", 900)], [])


@pytest.mark.parametrize("result", [None, 0, [], date(2030, 1, 2)])
async def test_a_repeat_gives_any_result_with_its_type(shop, link, linked, result):
    @linked.write(key="order")
    async def note(order: str, *, tx) -> date | int | list[int] | None:
        await tx.execute(INSERT, [order, 1])
        return result

    link.lose_reply(COMMIT, "closed")

    assert (await note("7"), len(shop.rows())) == (result, 1)
    assert list(inspect.signature(note).parameters) == ["order"]


@pytest.mark.parametrize("result", [None, 0])
async def test_a_void_finds_a_write_whose_result_is_empty(app, ledger, shop, link, linked, result):
    @linked.write(key="order")
    async def note(tx, order: str):
        await tx.execute(INSERT, [order, 1])
        return result

    @app.workflow
    async def book():
        await note("7")
        await asyncio.Event().wait()

    trap, workflow = link.delay(COMMIT), await book.start()
    await meets_the_open_transaction(ledger)
    await app.abort(workflow, by="test")
    await trap.release()

    await reaches(app, workflow, "residue")


async def test_a_write_that_fails_is_rolled_back_and_frees_its_key(shop, db):
    @db.write(key="order")
    def charge(tx, order: str, how: str) -> object:
        tx.execute(INSERT, [order, 900])
        if how == "sold out":
            raise ow.Refused(how)
        return {
            "check constraint": lambda: tx.execute(INSERT, [order, 0]),
            "must not commit": lambda: tx.execute("COMMIT"),
            "cannot be stored": object,
            "more than 2 seconds": lambda: time.sleep(2.2),
            "fine": lambda: "ok",
        }[how]()

    for how in ("sold out", "check constraint", "must not commit", "cannot be stored"):
        with pytest.raises(ow.Refused, match=how):
            await asyncio.to_thread(charge, "7", how)
    with pytest.raises(ow.Refused, match="more than 2 seconds"):
        await asyncio.to_thread(charge, "7", "more than 2 seconds")
    assert shop.rows() == []

    assert await asyncio.to_thread(charge, "7", "fine") == "ok"
    assert len(shop.rows()) == 1


async def test_passing_trouble_is_tried_again(shop, db):
    troubles = [
        "DO $$ BEGIN RAISE serialization_failure; END $$",
        "DO $$ BEGIN RAISE lock_not_available; END $$",
        "SELECT pg_terminate_backend(pg_backend_pid())",
    ]

    @db.write(key="order")
    async def charge(tx, order: str) -> None:
        await tx.execute(INSERT, [order, 900])
        if troubles:
            await tx.execute(troubles.pop())

    await charge("7")

    assert shop.rows() == [(4, "7", 900)]


async def test_many_callers_share_a_few_connections(app, shop):
    db = Postgres(app, shop.url, connections=3)

    @db.write(key="order")
    async def charge(tx, order: int) -> int:
        await tx.execute(INSERT, [str(order), 1])
        return tx.info.backend_pid

    backends = await asyncio.gather(*(charge(order % 30) for order in range(60)))
    db.close()

    assert len(set(backends)) <= 3
    assert len(shop.rows()) == 30


async def test_a_reservation_is_confirmed_through_the_barrier(app, shop, db):
    @db.write(key="seat", expires_in=600)
    async def hold(tx, seat: str) -> None:
        await tx.execute(INSERT, [f"hold {seat}", 1])

    @hold.confirm
    async def sell(result, tx, seat):
        await tx.execute(INSERT, [f"sell {seat}", 1])

    @hold.cancel(name="free")
    async def cancel(result, tx, seat):
        await tx.execute(INSERT, [f"free {seat}", 1])

    async with app.begin("one"):
        await hold("A")
    with pytest.raises(RuntimeError):
        async with app.begin("two"):
            await hold("B")
            raise RuntimeError

    assert [what for _, what, _ in shop.rows()] == ["hold A", "sell A", "hold B", "free B"]


async def test_a_role_with_few_rights_is_told_what_to_ask_for(app, ledger, cluster, shop):
    role = f"{ledger.database}_clerk"
    shop.sql(f"CREATE ROLE {role} LOGIN; GRANT ALL ON charges, charges_id_seq TO {role}")
    db = Postgres(app, cluster.url(role, f"{ledger.database}_shop") + "&password=hunter2")

    @db.write(key="order", wait=0.5)
    async def charge(tx, order: str) -> None:
        await tx.execute(INSERT, [order, 900])

    with pytest.raises(ow.Held, match=r"Postgres\(app, owner_url\)\.migrate"):
        await charge("7")
    Postgres(app, shop.url).migrate(grant_to=role)

    assert await until(shop.rows) == [(1, "7", 900)]
    assert not any(b"hunter2" in bytes(row[0]) for row in ledger.sql(RECORDS))
    db.close()


async def test_a_bad_declaration_names_its_fault(app, db):
    def no_tx(order) -> None: ...
    def fine(tx, order) -> None: ...

    for why, declare in {
        "needs a key": lambda: db.write()(fine),
        "named tx": lambda: db.write(key="order")(no_tx),
        "cannot have idempotent": lambda: db.write(key="order", idempotent=True)(fine),
        "Give the URL": lambda: Postgres(app, None),
    }.items():
        with pytest.raises(ow.Invalid, match=why):
            declare()


def test_the_how_to_writes_on_its_first_run_only_and_needs_no_extra(ledger, shop):
    page = (ROOT / "docs/howto/postgres.md").read_text()
    without = "import sys; sys.modules.update(jmespath=None, starlette=None, mcp=None)\n"
    code = without + re.search(r"```python\n(.*?)```", page, re.S)[1]
    env = ledger.env | {"SHOP_DATABASE_URL": shop.url}

    printed = [subprocess.check_output([sys.executable, "-c", code], env=env) for _ in range(2)]

    assert printed == [b"1\n"] * 2
    assert shop.rows() == [(1, "7", 900)]


async def test_an_undo_in_doubt_is_not_made_again_after_it_is_renamed(ledger, shop, link):
    def declare(app, url, undo):
        db = Postgres(app, url)

        @db.write(key="order")
        async def charge(tx, order: str) -> None:
            await tx.execute(INSERT, [order, 900])

        @charge.undo(name=undo, wait=0)
        async def refund(result, tx, order):
            await tx.execute(INSERT, [order, -900])
            if undo == "old":
                link.lose_reply(COMMIT, "closed")
                # It cannot learn the outcome itself, so that the next release has to.
                db._database.transact = lambda *_: 1 / 0

        return db, charge

    async with ow.App("shop", lease=1) as first:
        db, charge = declare(first, link.instead_of(shop.url), "old")
        with pytest.raises((RuntimeError, ow.Held)):
            async with first.begin("sale"):
                await charge("7")
                raise RuntimeError
        await until(lambda: len(shop.rows()) == 2)
    db.close()
    db, _ = declare(second := ow.App("shop", lease=1), shop.url, "new")
    async with second:
        await reaches(second, "sale", "aborted")
    db.close()

    assert [cents for *_, cents in shop.rows()] == [900, -900]


@pytest.mark.parametrize("fault", ["SELECT missing_column", "SELECT %s, %s"])
async def test_a_bug_ends_no_workflow_and_no_undo_but_bad_data_does(app, shop, db, fault):
    @db.write(key="order")
    async def charge(tx, order: str, cents: str) -> None:
        if order == "7" and ow.current().number == 1:
            await tx.execute(fault, [])
        await tx.execute(INSERT, [order, cents])

    @charge.undo
    async def refund(result: None, tx) -> None:
        if ow.current().number == 1:
            raise KeyError("a setting")
        await tx.execute(INSERT, ["refund", -900])

    @app.workflow
    async def book():
        await charge("7", "900")
        await charge("8", "no number")

    with pytest.raises(ow.Aborted, match="no number") as aborted:
        await book()
    assert not aborted.value.residue
    assert [cents for *_, cents in shop.rows()] == [900, -900]
