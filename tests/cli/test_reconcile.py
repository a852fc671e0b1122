"""`onceward reconcile`, as a real process, against a provider that only has an export."""

import asyncio
from dataclasses import dataclass

import pytest
from support.books import Books, period
from support.commands import refusal, report, run, spoil
from support.exports import save, struck
from support.shop import held
from support.stored import stream_of
from support.street import aborted
from support.waiting import reaches, until

import onceward as ow


@dataclass
class Payment:
    receipt: str
    cents: int


@pytest.fixture
def books():
    return Books()


async def reconcile(file, *options, column="Order", tool="charge"):
    await save(file)
    options = [word for option in options for word in (option() if option is period else [option])]
    found = await report("reconcile", file, "--tool", tool, "--key", column, *options)
    return {(f["kind"], f["key"]) for f in found["findings"]}, found


async def no_holds(app):
    async def is_clear():
        return not await app.holds()

    await until(is_clear, 100)


@pytest.mark.slow
async def test_one_command_clears_an_outage_of_a_thousand_holds(app, books, tmp_path):
    charge = books.tool(app)

    @app.workflow(key="order")
    async def buy(order: str) -> str:
        return (await charge(order)).upper()

    await struck(books, buy("doubled"), "twice")
    await struck(books, buy("lost"), "forget")
    orders = [f"{number:05}" for number in range(1000)]
    books.faults += ["lose_reply", "lose_request", "lose_reply"] * 333 + ["lose_request"]
    for start in range(0, 1000, 100):
        await asyncio.gather(*(held(buy(order)) for order in orders[start : start + 100]))
    assert len(await app.holds()) == 1000
    file = books.export(tmp_path / "export.csv", ("9", "theirs", ""))

    _, found = await reconcile(file, "--result", "Receipt", period, "--apply")

    counts = {kind: count for kind, count in found["counts"].items() if count}
    assert counts == {"happened": 666, "not_happened": 334, "duplicate": 1, "lost": 1}
    assert [row["value"] for row in found["unexplained"]] == ["theirs"]
    await until(lambda: len(books.charges) >= 1002, 100)
    receipts = {charge.order: charge.receipt for charge in books.charges}
    for order in orders:
        assert (await reaches(app, f"buy:{order}", "committed")).result == receipts[order]
    assert books.counts == {"doubled": 2, **dict.fromkeys(orders, 1)}
    assert [hold.kind for hold in await app.holds()] == ["disputed"] * 2


@pytest.mark.parametrize("column", ["Order", "Reference"])
async def test_it_shows_first_and_a_missing_row_proves_nothing(app, books, tmp_path, column):
    charge = books.tool(app)
    await struck(books, charge("007"), "lose_reply")
    await struck(books, charge("7"), "lose_request")
    file = books.export(tmp_path / "export.csv")

    shown = await run("reconcile", file, "--tool", "charge", "--key", column)
    assert "Happened: 1" in shown.stdout and "Nothing was recorded" in shown.stdout
    assert len(await app.holds()) == 2

    found, _ = await reconcile(file, "--result", "Receipt", "--apply", column=column)
    assert found == {("happened", "007"), ("unproved", "7")}
    assert await charge("007") == "01"
    assert books.counts == {"007": 1}

    found, _ = await reconcile(file, period, "--apply", column=column)
    assert found == {("not_happened", "7")}
    await until(lambda: books.counts == {"007": 1, "7": 1})
    await no_holds(app)


async def test_an_old_file_says_nothing_of_a_later_attempt(app, books, tmp_path):
    charge = books.tool(app)
    await charge("1")
    file = books.export(tmp_path / "export.csv")
    await struck(books, charge("2"), "lose_reply")

    late = "--complete-from", "2020-01-01T00:00Z", "--complete-until", "2999-01-01T00:00Z"
    found = await report("reconcile", file, "--tool", "charge", "--key", "Order", *late, "--apply")

    assert [(f["kind"], f["key"]) for f in found["findings"]] == [("unproved", "2")]


async def test_an_attempt_that_may_yet_land_is_not_ruled_out(app, books, tmp_path):
    await struck(books, books.tool(app, settles_in=600)("1"), "lose_request")

    found, _ = await reconcile(books.export(tmp_path / "export.csv"), period, "--apply")

    assert found == {("unproved", "1")}


async def test_a_dispute_is_opened_once_and_a_loss_can_be_made_good(app, books, tmp_path):
    charge = books.tool(app)
    await struck(books, charge("doubled"), "twice")
    await struck(books, charge("lost"), "forget")
    file = books.export(tmp_path / "export.csv")
    both = {("duplicate", "doubled"), ("lost", "lost")}
    assert (await reconcile(file, period, "--apply"))[0] == both
    assert (await reconcile(file, period, "--apply"))[0] == both
    doubled, lost = sorted(await app.holds(), key=lambda hold: hold.reason)
    assert "more than once, going by export.csv (it has 2 rows: line 2, line 3)" in doubled.reason

    await app.resolve(doubled.effect_id, happened=True, by="operator")
    await app.resolve(lost.effect_id, happened=False, by="operator")

    await until(lambda: books.counts == {"doubled": 2, "lost": 1})
    await no_holds(app)
    assert (await reconcile(books.export(file), period, "--apply"))[0] == set()


async def test_a_dispute_does_not_cost_a_workflow_its_wake_up(app, books, tmp_path):
    def deploy():
        worker = ow.App("shop", lease=2)
        charge = books.tool(worker)

        @worker.workflow(key="order")
        async def book(order: str):
            await charge(order)

        return worker, book

    worker, book = deploy()
    async with worker:
        books.faults += ["lose_reply"]
        id = (await held(book("7"))).effect_id
    await app.resolve(id, happened=True, result="01", by="operator")  # no worker can run it yet
    books.charges.append(books.charges[0]._replace(receipt="02"))
    found, _ = await reconcile(books.export(tmp_path / "export.csv"), period, "--apply")
    assert found == {("duplicate", "7")}
    await app.resolve(id, happened=True, by="operator")

    async with deploy()[0]:
        await reaches(app, "book:7", "committed")


async def test_a_dispute_and_its_notice_to_a_live_run_are_one_write(app, books, ledger, tmp_path):
    charge, go_on = books.tool(app), asyncio.Event()

    @app.workflow(key="order")
    async def book(order: str):
        await charge(order)
        await go_on.wait()

    books.faults += ["twice"]
    booking = asyncio.create_task(held(book("7")))
    await until(lambda: ledger.sql("SELECT 1 FROM onceward.log WHERE route_status = 'observed'"))
    await reconcile(books.export(tmp_path / "export.csv"), period, "--apply")
    go_on.set()

    assert (await booking).kind == "disputed"
    assert ledger.sql(
        "SELECT count(*), count(DISTINCT xmin::text) FROM onceward.log "
        "WHERE route_status IN ('listed', 'disputed')"
    ) == [(2, 1)]


async def test_a_workflow_with_a_bad_seal_does_not_keep_its_effect_from_dispute(
    app, books, ledger, tmp_path
):
    charge = books.tool(app)

    @app.workflow(key="order")
    async def book(order: str):
        await charge(order)

    await struck(books, book("7"), "twice")
    spoil(ledger, stream_of("book:7"), 1)

    await reconcile(books.export(tmp_path / "export.csv"), period, "--apply")

    assert "disputed" in [hold.kind for hold in await app.holds()]


async def test_a_row_for_what_was_refused_is_a_dispute(app, books, tmp_path):
    @app.tool(key="order")
    async def charge(order: str) -> None:
        books.charge(order)
        raise ow.Refused("declined")

    with pytest.raises(ow.Refused):
        await charge("1")

    found, _ = await reconcile(books.export(tmp_path / "export.csv"), "--apply")

    assert found == {("unexpected", "1")}
    assert [hold.kind for hold in await app.holds()] == ["disputed"]


async def test_a_result_that_was_left_out_can_be_supplied_later(app, books, tmp_path):
    charge = books.tool(app)

    @app.workflow(key="order")
    async def buy(order: str) -> str:
        return (await charge(order)).upper()

    await struck(books, buy("1"), "lose_reply")
    file = books.export(tmp_path / "export.csv")
    await reconcile(file, "--apply")

    async def asks_for_it():
        return [hold.kind for hold in await app.holds()] == ["result_lost"]

    await until(asks_for_it)
    assert (await reconcile(file, "--result", "Receipt", "--apply"))[0] == {("result", "1")}
    assert (await reaches(app, "buy:1", "committed")).result == "01"


async def test_a_result_is_read_as_the_tools_type(app, books, ledger, tmp_path):
    @app.tool(key="order", wait=0)
    async def charge(order: str) -> Payment:
        books.charge(order)

    await struck(books, charge("1"), "lose_reply")
    await until(lambda: ledger.sql("SELECT 1 FROM onceward.tool_types WHERE tool = 'charge'"))
    file = tmp_path / "export.csv"
    options = "--result", "receipt=Receipt", "--result", "cents=Cents", "--apply"

    file.write_text("Order;Receipt;Cents\n1;007;9,00\n")
    said = await refusal("reconcile", file, "--tool", "charge", "--key", "Order", *options)
    assert "The result on line 2: cents must be a whole number" in said
    assert "give no result" in (await reconcile(file))[1]["notes"][0]

    file.write_text("Order;Receipt;Cents\n1;007;900\n")
    await reconcile(file, *options)
    assert await charge("1") == Payment("007", 900)


async def test_rows_are_matched_by_an_argument_only_where_that_is_plain(app, books, tmp_path):
    charge = books.tool(app, key=None)
    for order, email in (("1", "a@example.com"), ("2", "b@example.com"), ("3", "b@example.com")):
        await struck(books, charge(order, email), "lose_reply")
    file = tmp_path / "export.csv"
    file.write_text("To\na@example.com\nb@example.com\n")

    _, found = await reconcile(file, "--argument", "email", period, "--apply", column="To")

    assert [f["kind"] for f in found["findings"]] == ["happened", "unclear", "unclear"]
    assert len(await app.holds()) == 2


async def test_a_column_of_keys_rules_out_no_call_that_has_none(app, books, tmp_path):
    await struck(books, books.tool(app, key=None)("1"), "lose_reply")

    found, _ = await reconcile(books.export(tmp_path / "export.csv"), period, "--apply")

    assert found == {("unproved", None)}


async def test_one_tenants_export_decides_nothing_of_anothers(app, books, tmp_path):
    charge = books.tool(app)
    for tenant, order in (("east", "1"), ("west", "1"), ("west", "2")):
        with ow.tenant(tenant):
            await struck(books, charge(order), "lose_reply")
    file = tmp_path / "east.csv"
    file.write_text("Order\n1\n")

    assert "2 tenants" in await refusal("reconcile", file, "--tool", "charge", "--key", "Order")
    _, found = await reconcile(file, "--tenant", "east", period, "--apply")

    assert [(f["kind"], f["tenant"]) for f in found["findings"]] == [("happened", "east")]
    assert len(await app.holds()) == 2


async def test_an_undo_and_a_later_generation_of_its_key(app, books, tmp_path):
    charge, refunds = books.tool(app), Books()

    @charge.undo
    async def refund(receipt: str, order: str) -> str:
        return refunds.charge(order)

    @app.workflow(key="order")
    async def cancel(order: str):
        await charge(order)
        raise ValueError("cancelled")

    await struck(refunds, cancel("1"), "lose_reply")
    found, _ = await reconcile(refunds.export(tmp_path / "refunds.csv"), "--apply", tool="refund")
    assert found == {("happened", "1")}
    await aborted(cancel("1"))

    await struck(books, charge("1"), "lose_request")
    file = books.export(tmp_path / "export.csv")
    assert (await reconcile(file, period, "--apply"))[0] == {("unclear", "1")}
    found, _ = await reconcile(file, period, "--apply", column="Reference")
    assert found == {("not_happened", "1")}
    await until(lambda: books.counts == {"1": 2})
    assert refunds.counts == {"1": 1}


async def test_an_export_that_would_mislead_is_refused(app, books, tmp_path):
    charge = books.tool(app)
    for number in range(5):
        await charge(f"A{number}")
    await struck(books, charge("A5"), "lose_reply")
    file = tmp_path / "export.csv"

    async def refused(text, *options, column="Order"):
        file.write_text(text)
        await save(file)
        line = file, "--tool", "charge", "--key", column, *options, "--apply"
        return " ".join((await refusal("reconcile", *line)).split())

    whole = books.export(file).read_text()
    assert "'Order' names 6" in await refused(whole, column="Receipt")
    assert "4 effects that are known to have happened" in await refused("Order\nA0\n", *period())
    assert "--where 'Status=VALUE'" in await refused("Order,Status\nA4,paid\nA5,failed\n")
    assert "no time with a zone" in await refused(whole, *period()[:3], "2026-03-01 09:00")
    assert [hold.kind for hold in await app.holds()] == ["unknown"]
    assert max(books.counts.values()) == 1


async def test_only_rows_that_were_carried_out_confirm(app, books, tmp_path):
    charge = books.tool(app)
    for order in "123":
        await struck(books, charge(order), "lose_request")
    file = tmp_path / "export.csv"
    file.write_text("Order,Status\n1,Failed\n1,Paid\n2,Failed\n3,Pending\n")

    found, _ = await reconcile(file, "--where", "status=paid", "--ignore", "Status=Failed", period)

    assert found == {("happened", "1"), ("not_happened", "2"), ("unclear", "3")}


@pytest.mark.parametrize(
    ("key", "saved"),
    [("0070", "70"), ("1234567890123456789", "1234567890123450000"), ("Zoë-1", "Zo?-1")],
)
async def test_a_key_that_a_spreadsheet_has_changed_is_not_sent_again(
    app, books, tmp_path, key, saved
):
    charge = books.tool(app)
    await charge("1")
    await struck(books, charge(key), "lose_reply")
    file = tmp_path / "export.csv"
    file.write_text(f"Order\n1\n{saved}\n")

    assert (await reconcile(file, period, "--apply"))[0] == {("unclear", key)}


async def test_a_row_that_may_have_lost_its_zeros_is_not_another_keys(app, books, tmp_path):
    charge = books.tool(app)
    await struck(books, charge("007"), "lose_reply")
    await struck(books, charge("7"), "lose_request")
    file = tmp_path / "export.csv"
    file.write_text("Order\n7\n")

    found, _ = await reconcile(file, period, "--apply")

    assert found == {("unclear", "007"), ("unclear", "7")}
