"""What the console's pages and `onceward show` tell of work, in one Chromium."""

import asyncio
import contextlib
import json
import re
from urllib.parse import urlencode

import pytest
import pytest_asyncio
from playwright.async_api import expect
from support.books import Books
from support.console import chromium, visiting
from support.exports import save
from support.ledger_ids import ids_in
from support.mailer import Mailer, lister, outcome
from support.pruning import command, report
from support.pruning import prune as prune
from support.shop import held
from support.site import serving
from support.stored import stream_of
from support.street import Street, aborted, hold_of
from support.waiting import reaches, until

import onceward as ow
from onceward._core.safety import brakes
from onceward._ledger.connection import Line
from onceward._ledger.overview import Overview

pytestmark = pytest.mark.asyncio(loop_scope="module")
expect.set_options(timeout=30_000)

PASSWORD = "hunter2-hunter2"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with contextlib.AsyncExitStack() as stack:
        yield await chromium(stack)


@pytest_asyncio.fixture(loop_scope="module")
async def app(ledger):
    async with ow.App("shop", lease=120) as app:
        yield app


@pytest_asyncio.fixture(loop_scope="module")
async def console(ledger, browser):
    with serving(ledger) as server:
        async with visiting(server.url, browser) as console:
            yield console


async def visit(page, console, id):
    reply = await page.goto(f"{console.url}/workflow?{urlencode({'id': id})}")
    assert reply.status == 200, await page.inner_text("main")
    return page.get_by_role("main")


async def require_fit(page):
    """On a phone and on a desk."""
    for width in (360, 1280):
        await page.set_viewport_size({"width": width, "height": 800})
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


async def shown(id, exits=0):
    return " ".join((await command("show", id, exits=exits)).split())


def entries(page, name):
    return page.locator("article", has=page.get_by_role("heading", name=name, exact=True))


def spoil(ledger, kind, stream):
    """Alters the stream's records of this kind."""
    assert ledger.sql(
        "UPDATE onceward.log SET payload = payload || ' '::bytea "
        "WHERE route_status = %s AND destination = %s RETURNING 1",
        [kind, stream],
    )


async def test_a_secret_that_later_work_repeats_is_masked_at_every_door(app, console, ledger):
    @app.tool(key="user", secret="password")
    async def enrol(user: str, password: str) -> None: ...

    @app.tool(key="user")
    async def profile(user: str) -> dict:
        return {"password": PASSWORD}

    @profile.undo
    async def erase(result: dict) -> None:
        raise ow.Refused(f"cannot erase {result}")

    @app.tool(key="user", wait=0)
    async def mail(user: str) -> None:
        raise ConnectionError(f"lost the mail with {PASSWORD}")

    @app.tool(key="user", approval=True, wait=0)
    async def publish(user: str, text: str) -> None: ...

    @app.workflow(key="user")
    async def describe(user: str) -> dict:
        return await profile(user)

    @app.workflow(key="user", secret="password")
    async def join(user: str, password: str, then: str) -> dict:
        await enrol(user, password)
        found = await describe(user)
        if then == "regret":
            raise ValueError("regret")
        if then == "mail":
            await mail(user)
        return found

    @app.workflow(key="user")
    async def share(user: str) -> None:
        await publish(user, f"It is {(await profile(user))['password']}")

    assert await join("ann", PASSWORD, "") == {"password": PASSWORD}
    asked = await held(share("ann"))  # it was given no secret, and shares an effect that has one
    await held(join("bo", PASSWORD, "mail"))
    with pytest.raises(ow.Aborted):
        await join("cy", PASSWORD, "regret")

    page, ids = await console.page(), ids_in(ledger)
    told = {"inbox": await page.content(), "holds": repr(await app.holds())}
    for id in ids:
        await visit(page, console, id)
        told[id] = await page.content()
    lines = [("show", id, "--json") for id in ids]  # the text is drawn from the same document
    for line in (("holds",), ("holds", "--json"), ("show", "join:cy"), *lines):
        told[line] = await command(*line)
    assert not [where for where, text in told.items() if "hunter2" in text]
    for words in ("lost the mail with [secret]", "cannot erase", "It is [secret]"):
        assert words in told["inbox"] and words in told["holds", "--json"]
    assert json.loads(told["show", "describe:ann", "--json"])["result"] == {"password": "[secret]"}
    with pytest.raises(ow.Invalid, match="in place of a value"):
        await app.approve(asked.effect_id, by="ada", args={"text": "It is [secret]!"})


async def test_a_customer_who_was_charged_in_two_runs_shows_as_charged_twice(app, console):
    street = Street(app)
    charge, ship = street.tool("charge"), street.tool("ship")
    cards = ["visa", "amex"]

    @app.workflow(key="order")
    async def pay(order: str) -> str:
        return await charge(f"{order}/{cards.pop(0)}", 900)

    @app.workflow(key="order")
    async def buy(order: str) -> str:
        await pay(order)
        return await ship(order)

    street.faults["ship"].append(ow.Refused("no courier"))
    (left,) = (await aborted(buy("7"))).residue
    await buy.retry("7")
    assert street.acts == ["charge 7/visa 900", "charge 7/amex 900", "ship 7"]

    page = await console.page()
    for id in ("pay:7", "buy:7"):
        main = await visit(page, console, id)
        await expect(entries(page, "charge")).to_have_count(2)
        await expect(entries(page, "charge").first).to_contain_text("residue")
        await expect(main).to_contain_text("Residue of run 1. charge still stands")
        found = await report("show", id)
        charges = [(e["key"], e["runs"]) for e in found["effects"] if e["tool"] == "charge"]
        assert charges == [("7/visa", [1]), ("7/amex", [2])]
        assert [run["state"] for run in found["runs"]] == ["residue", "committed"]
        assert [item["effect_id"] for item in found["residue"]] == [left.effect_id]
        assert f"residue charge {left.effect_id} (of run 1)" in await shown(id)
    await expect(entries(page, "Run 1")).to_contain_text("no courier")
    await require_fit(page)

    await app.accept_residue(left.effect_id, by="grace", note="refunded by phone")
    main = await visit(page, console, "buy:7")
    await expect(main).to_contain_text("Accepted as residue by grace · refunded by phone")
    await expect(main.get_by_role("link", name="Open in the inbox")).to_have_count(0)
    assert "Accepted as residue by grace (refunded by phone)" in await shown("buy:7")


async def test_branches_keyless_workflows_and_messages_have_their_place(app, console):
    book = Street(app).tool("book", undo=True)

    @app.inbox("billing", tries=1)
    async def bill(message) -> None:
        raise ValueError(f"cannot read {message.payload}")

    @app.workflow
    async def meet(room: str) -> str:
        return await book(room)

    @app.workflow(key="day", secret="password")
    async def plan(day: str, password: str) -> None:
        await app.speculate(lambda: meet("A"), lambda: meet("B"), choose=max)
        await app.send("billing", {"login": password, "cents": 900}, key=day)

    await plan("monday", PASSWORD)
    id = (await hold_of(app, "failing")).effect_id
    page = await console.page()
    await expect(page.get_by_role("main")).to_contain_text("cannot read")
    assert "hunter2" not in await page.content()

    await visit(page, console, "plan:monday")
    parts = ["1 Speculation returned", "1.1 Branch discarded", "1.1.1 Nested workflow discarded"]
    parts += ["1.2 Branch won", "1.2.1 Nested workflow returned"]
    texts = await page.get_by_role("list", name="Parts").get_by_role("listitem").all_inner_texts()
    for text, part in zip(sorted(" ".join(text.split()) for text in texts), parts, strict=True):
        assert text.startswith(part)
    await expect(entries(page, "book").filter(has_text="book B")).to_contain_text("Part1.2.1")
    await require_fit(page)

    await app.abort(id, by="grace")
    await page.get_by_role("link", name=id).click()
    await expect(page.get_by_role("heading", level=1)).to_have_text(id)
    for words in ("from shop to billing", '"cents": 900', "cannot read", "Discarded by grace"):
        await expect(page.get_by_role("main")).to_contain_text(words)
    told = await shown(id)
    assert "Discarded by grace" in told and "hunter2" not in told + await page.content()
    await require_fit(page)
    await page.goto(f"{console.url}/?id={id}")
    await page.get_by_role("link", name="See where it stands").click()
    await expect(page.get_by_role("heading", level=1)).to_have_text(id)
    assert (await page.goto(f"{console.url}/workflow?id=msg-{'0' * 32}")).status == 404


async def test_decisions_and_a_providers_records_are_told_in_words(app, console, ledger, tmp_path):
    books, listed, mailer = Books(), Books(), Mailer(app, "says so", lookup=False)
    charge, tip = books.tool(app), listed.tool(app, name="tip")
    refund = Street(app).tool("refund", approval=True, wait=0)
    lister(listed, tip, [])
    mailer.mail.complete(mailer.complete)
    books.faults += ["lose_reply", "twice"]
    listed.faults.append("lose_reply")
    await held(charge("1"))
    await charge("2")
    await outcome(tip, "3")
    await mailer.mail("4", ["a", "b"])
    await app.deny((await held(refund("5"))).effect_id, by="grace", reason="it was delivered")
    await save(file := books.export(tmp_path / "export.csv"))
    await command("reconcile", file, "--tool", "charge", "--key", "Order", "--apply", "--by", "bo")

    page = await console.page()
    intents = ledger.sql("SELECT payload, effect_id FROM onceward.log WHERE log_id = 1")
    ids = {json.loads(bytes(payload)).get("key"): id for payload, id in intents}
    for key, words in {
        "1": "bo said that it happened",
        "3": "The provider's records show that it happened",
        "4": "to complete what was partly done",
        "5": "Denied by grace.{1,3}it was delivered",
        "2": r"The provider's records \(export.csv\) have 2 rows for it",
    }.items():
        await expect(await visit(page, console, ids[key])).to_contain_text(re.compile(words))
        assert re.search(words, await shown(ids[key]))
    await require_fit(page)


async def test_what_a_bad_record_may_hide_is_unknown(app, console, ledger):
    street = Street(app)
    charge, pack, mail = street.tool("charge"), street.tool("pack"), street.tool("mail")

    async with app.begin("chat") as block:
        await mail.on_commit("7")
        block.suspend()
    async with app.begin("chat"):
        pass
    async with app.begin("order"):
        await charge("8")
        await pack("8")
    assert street.acts == ["mail 7", "charge 8", "pack 8"]
    charged, packed = (await app.status("order")).effect_ids
    spoil(ledger, "claimed", stream_of("chat"))
    spoil(ledger, "observed", f"effect:{charged[:32]}")
    spoil(ledger, "intent", f"effect:{packed[:32]}")

    page = await console.page()
    for id, names in {"chat": ["mail"], "order": ["charge", "An effect"]}.items():
        main = await visit(page, console, id)
        for name in names:
            await expect(entries(page, name).locator(".badge")).to_have_text("unknown")
        untrue = "not sent|no reply|sending|uses no resource|excluded"
        assert not re.search(untrue, await main.inner_text() + await shown(id, exits=1))
        await require_fit(page)
    chat, order = [await report("show", id, exits=1) for id in ("chat", "order")]
    assert [item["state"] for item in chat["staged"] + order["effects"]] == ["unknown"] * 2
    assert order["unread"] == [packed]


async def figure(page, console, name):
    await page.goto(f"{console.url}/overview")
    return (await page.locator(".figures div", has_text=name).locator("dd").inner_text()).strip()


async def test_the_overview_counts_once_what_needs_a_person(
    app, console, ledger, prune, monkeypatch
):
    monkeypatch.setattr(brakes, "FIRST_REST", 3600)  # so that no trial ends the pause
    street, answer = Street(app), asyncio.Event()
    mail = street.tool("mail", wait=0, pause_after=1)
    put = street.tool("put", wait=0, resource="shelf")
    seat = street.tool("seat", undo=True)

    @app.tool(key="order", timeout=1, wait=0)
    async def slow(order: str) -> None:
        while not answer.is_set():  # its reply comes late
            with contextlib.suppress(asyncio.CancelledError):
                await answer.wait()

    @app.inbox("billing", tries=1)
    async def bill(message) -> None:
        raise ValueError("no such account")

    @app.workflow(key="order")
    async def attempt(order: str) -> None:
        await seat(order)
        raise ValueError("no")

    @app.workflow(key="order")
    async def plan(order: str) -> None:
        with contextlib.suppress(ow.Aborted):
            await attempt(order)

    @app.workflow(key="order")
    async def stock(order: str) -> None:
        await put(order)

    late = await held(slow("0"))
    answer.set()
    await reaches(app, late.effect_id, "committed")
    page = await console.page()
    replies = ledger.sql("SELECT payload FROM onceward.log WHERE route_status = 'observed'")
    attempts = {json.loads(bytes(payload))["attempt"] for (payload,) in replies}
    assert int(await figure(page, console, "Attempts in")) == len(attempts) < len(replies)
    await prune(older_than="1h")
    await page.reload()
    await expect(page.get_by_role("main")).not_to_contain_text("pruned")

    street.faults["mail"].append(TimeoutError())
    street.faults["put"].append(TimeoutError())
    street.faults["undo-seat"].append(ow.Refused("too late"))
    await held(mail("1"))
    await until(lambda: ledger.sql("SELECT 1 FROM onceward.log WHERE route_status = 'paused'"))
    for order, call in enumerate((mail, put, put, stock, plan), 2):
        await held(call(str(order)))
    await app.send("billing", {}, key="7")
    kinds = ["failing", "paused", "residue", "resource", "resource", "unknown", "unknown"]

    async def are_all_held():
        return sorted(hold.kind for hold in await app.holds()) == kinds

    await until(are_all_held)

    assert await figure(page, console, "Waiting for a person") == "4"
    for tool in ("mail shop", "put shop", "seat shop", "billing messages"):
        row = page.get_by_role("row").filter(has_text=tool)
        await expect(row.get_by_role("link")).to_have_text("1 in the inbox")
    async with contextlib.AsyncExitStack() as stack:  # with more than are read, workflows go first
        stack.push_async_callback((line := Line(ledger.url, 30)).close)
        rows = await Overview(line).holds([60], named=3)
    assert {stream_of("stock:5"), stream_of("plan:6")} <= {row.stream for row in rows}
    assert sum(row.number for row in rows if not row.stream) >= 4

    await prune()
    await page.reload()
    await expect(page.get_by_role("main")).to_contain_text("This period was pruned")
    await require_fit(page)


async def test_sign_out_works_in_a_tab_of_an_earlier_session(console):
    old = await console.page("ada")
    first = await console.stranger(cookies=await cookies_of(old))
    new = await old.context.new_page()
    await new.goto(f"{console.url}/sign-in")
    await new.get_by_label("Name").fill("ada")
    await new.get_by_label("Password").fill(console.add("ada"))
    await new.get_by_role("button", name="Sign in").click()
    await new.wait_for_url(f"{console.url}/")
    await new.goto(f"{console.url}/overview")
    second = await console.stranger(cookies=await cookies_of(new))
    assert (await second.get("/overview")).status_code == 200

    for tab in (old, new):
        await tab.get_by_role("button", name="Sign out").click()
        await expect(tab.get_by_role("heading", name="Sign in")).to_be_visible()
        assert [(await one.get("/overview")).status_code for one in (first, second)] == [303] * 2


async def cookies_of(page):
    return {cookie["name"]: cookie["value"] for cookie in await page.context.cookies()}
