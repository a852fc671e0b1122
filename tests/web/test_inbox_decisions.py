"""Deciding in Chromium, as people click. Effects are counted at the provider."""

import asyncio
import contextlib
import re
from decimal import Decimal

import pytest
import pytest_asyncio
from playwright.async_api import expect
from pydantic import BaseModel
from support import console as consoles
from support import street as streets
from support.inbox import deciders, published, words
from support.shop import Provider, held, tool
from support.site import serving
from support.waiting import reaches, until

import onceward as ow
from onceward import _settings
from onceward._web.console import operators
from onceward._web.console.frame import MOST_FIELDS
from onceward._web.console.inbox import PAGE_SIZE

pytestmark = pytest.mark.asyncio(loop_scope="module")
fixture = pytest_asyncio.fixture(loop_scope="module")
street = streets.street
expect.set_options(timeout=30_000)


class Parcel(BaseModel):
    tracking: str


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with contextlib.AsyncExitStack() as stack:
        yield await consoles.chromium(stack)


@fixture
async def app(ledger):
    async with ow.App("shop", lease=5) as app:
        yield app


@fixture
async def console(ledger, browser):
    with serving(ledger) as server:
        async with consoles.visiting(server.url, browser) as console:
            yield console


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def item(page, key):
    return page.locator(".item", has_text=f"“{key}”")


async def opened(page, key):
    if await item(page, key).locator("details").get_attribute("open") is None:
        await item(page, key).locator("summary").click()
    return item(page, key)


async def middle_of(target):
    """Once it takes clicks."""
    await target.click(trial=True)
    box = await target.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def click_through(page, place):
    async with page.expect_navigation():
        await page.mouse.click(*place)


async def review(page, choice, which="Review the ticked"):
    await page.get_by_label("For many items").select_option(label=choice)
    await button(page, which).click()


async def unknown(street, orders):
    mail = street.tool("mail")
    street.faults["mail"] += ["lose_reply"] * len(orders)
    return [(await held(mail(order))).effect_id for order in orders]


async def sign_in_again(page, console):
    await page.get_by_label("Name").fill("ada")
    await page.get_by_label("Password").fill(console.passwords["ada"])
    await button(page, "Sign in").click()


def end_sessions(console):
    operators.remove(_settings.operator_path(), "ada")
    del console.passwords["ada"]
    console.add("ada")


async def test_a_second_click_decides_nothing_else(app, street, console, ledger):
    pay = street.tool("pay", approval=True)
    await unknown(street, "123")
    for order in "456":
        await held(pay(order, 5))

    for script in (False, True):
        page = await console.page(java_script_enabled=script)
        for what, label in (("hold", "It happened"), ("approval", "Approve")):
            await page.goto(f"{console.url}/?what={what}")
            x, y = await middle_of(button(page, label))
            await click_through(page, (x, y))
            # Wherever the notice has pushed it, no other choice is there to be hit.
            await expect(page.locator(".choice button:visible")).to_have_count(0)
            await page.mouse.click(x, y, click_count=2)
            await page.reload()
            await expect(page.locator("#receipt")).to_contain_text(f"Recorded: {label}.")

    assert deciders(ledger, "decided") == deciders(ledger, "approved") == ["ada"] * 2
    await until(lambda: sorted(street.acts[3:]) == ["pay 4 5", "pay 5 5"])


async def test_a_form_that_is_sent_twice_says_that_it_was_recorded(app, console, ledger):
    await held(tool(app, "reserve", Provider("lose_request"), lookup=True, wait=0.1)("7"))
    page = await console.page(java_script_enabled=False)

    for label, kind in (("Look again", "prompted"), ("It happened", "decided")):
        await opened(page, "7")
        async with page.expect_request(lambda request: request.method == "POST") as sent:
            await button(page, label).click()
        request = await sent.value
        form = {"content-type": "application/x-www-form-urlencoded"}
        again = page.request.post(request.url, data=request.post_data, headers=form)
        assert f"Recorded: {label}." in await (await again).text()
        await expect(page.locator("#receipt")).to_contain_text(f"Recorded: {label}.")
        assert deciders(ledger, kind) == ["ada"]


async def test_a_button_that_has_just_appeared_takes_no_click(app, street, console, ledger):
    """The browser's animations stand still, so that every click comes too early."""
    await unknown(street, "1")
    page = await console.page(java_script_enabled=False)
    await page.get_by_role("checkbox").check()
    await page.get_by_label("For many items").select_option(label="It happened")
    place = await middle_of(button(page, "Review the ticked"))
    devtools = await page.context.new_cdp_session(page)
    await devtools.send("Animation.enable")
    await devtools.send("Animation.setPlaybackRate", {"playbackRate": 0})
    await click_through(page, place)

    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request))
    await button(page, "Confirm for 1 item").click(force=True)
    await devtools.send("Animation.setPlaybackRate", {"playbackRate": 1})
    await button(page, "Confirm for 1 item").click(trial=True)
    assert posts == []

    await button(page, "Confirm for 1 item").dblclick()
    await page.wait_for_selector("text=was recorded for 1 of 1")
    await page.reload()
    await expect(page.get_by_role("heading")).to_contain_text("was recorded for 1 of 1")
    assert deciders(ledger, "decided") == ["ada"]


async def test_bulk_marks_nothing_as_done_that_was_never_sent(app, console, ledger, monkeypatch):
    monkeypatch.setattr("onceward._core.safety.brakes.FIRST_REST", 600)
    provider = Provider("lose_reply")
    mail = tool(app, "mail", provider, pause_after=1, wait=0.2)
    ids = [(await held(mail("sent"))).effect_id]
    await until(lambda: ledger.sql("SELECT 1 FROM onceward.log WHERE route_status = 'paused'"))
    ids.append((await held(mail("paused"))).effect_id)

    @app.inbox("billing", tries=1)
    async def bill(message: ow.Message) -> None:
        raise RuntimeError("no such account")

    message = await app.send("billing", {}, key="7")
    await reaches(app, message, "held")
    client = await console.client()

    async def has_banner():  # it can be a few seconds behind the ledger
        return "Resume mail" in words((await client.get("/")).text)

    await until(has_banner)
    page = await console.page()
    await expect(page.locator(".item")).to_have_count(3)

    await page.get_by_label("Tick all on this page").check()
    await review(page, "It happened")
    await expect(page.get_by_role("heading")).to_contain_text("can be recorded for 1 of 3")
    await button(page, "Confirm for 1 item").click()
    await button(page, "Resume mail").click()

    for id in ids:
        await reaches(app, id, "committed")
    assert provider.acts == ["sent", "paused"]
    assert (await app.status(message)).state == "held"


async def test_bulk_drops_nothing_that_is_typed(app, street, console):
    pay = street.tool("pay", approval=True)
    for order in "12":
        await held(pay(order, 9000))
    (mailed,) = await unknown(street, "3")
    page = await console.page(java_script_enabled=False)
    await item(page, "1").get_by_role("textbox", name="cents").fill("40")
    await (await opened(page, "3")).get_by_label("Result").fill('"found by hand"')
    for order in "12":
        await item(page, order).get_by_role("checkbox").check()

    await review(page, "Approve")
    await expect(page.get_by_text("You have edited cents")).to_be_visible()
    await button(page, "Confirm for 1 item").click()
    await until(lambda: street.acts[1:] == ["pay 2 9000"])

    for choice, shown in (
        ("Approve as corrected", "40, in place of 9000"),
        ("It happened", "found"),
    ):
        await page.get_by_role("link", name="Back to the inbox").click()
        await review(page, choice, "Review all that match this filter")
        await expect(page.locator(".said")).to_contain_text(shown)
        await button(page, "Confirm for 1 item").click()
    assert (await reaches(app, mailed, "committed")).result == "found by hand"
    await until(lambda: street.acts[1:] == ["pay 2 9000", "pay 1 40"])


@pytest.mark.parametrize(
    "count", [PAGE_SIZE * 5, pytest.param(MOST_FIELDS + 100, marks=pytest.mark.slow)]
)
async def test_all_that_match_decides_only_what_was_reviewed(app, street, console, ledger, count):
    pay, other = street.tool("pay", approval=True), street.tool("other", approval=True)
    await held(other("0"))
    errors = await asyncio.gather(*(held(pay(str(n))) for n in range(count)))
    page = await console.page(java_script_enabled=False)
    await page.goto(f"{console.url}/?tool=pay")
    page.set_default_timeout(100_000)

    await review(page, "Deny", "Review all that match this filter")
    await expect(page.locator(".report li")).to_have_count(count)
    await held(pay("late"))
    await app.approve(errors[0].effect_id, by="bo")
    await page.get_by_label("Reason").fill("a test run")
    await button(page, f"Confirm for {count:,} items").click()

    told = f"was recorded for {count - 1:,} of {count:,}"
    await expect(page.locator("h1")).to_contain_text(told, timeout=100_000)
    await expect(page.get_by_text("was by bo")).to_be_visible()
    assert len(deciders(ledger, "denied")) == count - 1
    waiting = sorted((hold.tool, hold.args["order"]) for hold in await app.holds() if hold.args)
    assert waiting == [("other", "0"), ("pay", "late")]
    assert "a test run" in (await app.status(errors[1].effect_id)).cause


async def test_items_with_no_key_and_messages_can_be_told_apart(app, console):
    @app.tool(approval=True, secret="pin")
    async def pay(to: str, pin: str) -> None: ...

    @app.workflow(key="order")
    async def settle(order: str) -> None:
        await pay("cy", "sesame-street")

    @app.inbox("billing", tries=1)
    async def bill(message: ow.Message) -> None:
        raise RuntimeError("no such account")

    await held(pay("al", "sesame-street"))
    with ow.tenant("acme"):
        await held(pay("bo", "sesame-street"))
    await held(settle("7"))
    for cents in (5, 6):
        await reaches(app, await app.send("billing", {"cents": cents}, key=f"k{cents}"), "held")
    page = await console.page(viewport={"width": 375, "height": 700})

    lines = ['to="al"', 'to="bo".*tenant acme', "workflow settle:7", '“k5”.*"cents":5', '"cents":6']
    timed = [re.compile(rf"{line}.*\d\d:\d\d:\d\dZ", re.S) for line in lines]
    await expect(page.locator("summary")).to_have_text(timed)
    assert "sesame" not in await page.content()
    assert await page.evaluate("document.documentElement.scrollWidth") <= 375
    await page.get_by_role("link", name="Messages").click()
    await expect(page).to_have_title("Messages · Inbox · Onceward")


@pytest.mark.parametrize("script", [False, True])
async def test_ticks_and_text_outlast_back_paging_and_signing_in(app, street, console, script):
    pay = street.tool("pay", approval=True)
    for n in range(PAGE_SIZE + 1):
        await held(pay(str(n), 9000))
    page = await console.page(java_script_enabled=script)
    cents = item(page, "0").get_by_role("textbox", name="cents")

    async def still(text):
        await expect(page.locator(".item:has(:checked[type=checkbox]) .title")).to_have_text(
            ["May pay for “2” go out?"]
        )
        await opened(page, "0")
        await expect(cents).to_have_value(text)

    await cents.fill("4")
    await item(page, "2").get_by_role("checkbox").check()
    await page.get_by_role("link", name="Workflows").click()
    await page.go_back()
    await still("4")

    await cents.fill("40")
    await page.get_by_text("Next page").click()
    await item(page, PAGE_SIZE).get_by_role("checkbox").check()
    await page.get_by_text("Back to the oldest").click()
    await still("40")

    await button(await opened(page, "1"), "Deny").click()
    await expect(page.locator("#receipt")).to_be_visible()
    await page.goto(f"{console.url}/")
    await item(page, PAGE_SIZE).get_by_role("checkbox").uncheck()
    await still("40")

    end_sessions(console)
    await cents.fill("41")
    await button(item(page, "0"), "Approve as corrected").click()
    await sign_in_again(page, console)
    await expect(page.get_by_role("alert")).to_contain_text("nothing was recorded")
    await still("41")
    assert street.acts == []


async def test_ticks_on_two_pages_are_reviewed_together_and_long_fields_fit(app, console):
    @app.tool(key="to", approval=True)
    async def post(to: str, head: str, body: str, foot: str) -> None: ...

    for n in range(12):  # together they are past the limit of a form
        await held(post(str(n), *["語" * 19_000] * 3))
    page = await console.page(java_script_enabled=False)
    await item(page, "0").get_by_role("checkbox").check()
    await page.get_by_text("Next page").click()
    await item(page, "4").get_by_role("checkbox").check()
    await review(page, "Deny")
    await expect(page.locator(".report a")).to_have_text([re.compile("“0”"), re.compile("“4”")])


async def test_forms_know_the_types_and_a_notice_follows_the_worker(console, ledger):
    app, sent = ow.App("shop", lease=5), []

    @app.tool(key="order", approval=True)
    async def refund(order: str, amount: Decimal) -> None:
        sent.append(amount)

    @app.tool(key="order", wait=0)
    async def ship(order: str) -> Parcel:
        raise TimeoutError("reply lost")

    @app.tool(key="order", wait=0)
    async def mail(order: str) -> None:
        raise TimeoutError("reply lost")

    @app.workflow(key="order")
    async def fulfil(order: str) -> str:
        return (await ship(order)).tracking

    async with app:
        for call in (refund("1", Decimal("90.00")), fulfil("2"), mail("3")):
            await held(call)
        await published(ledger, "refund", "ship", "mail")
    page = await console.page()
    notice = page.locator("#receipt")

    await expect(item(page, "3")).to_contain_text("No result is needed: mail returns nothing.")
    await expect(item(page, "2")).to_contain_text('a JSON object like {"tracking": text}')
    await (await opened(page, "2")).get_by_label("Result").fill('{"track": "T1"}')
    await button(item(page, "2"), "It happened").click()
    await expect(page.get_by_role("alert")).to_contain_text("The result lacks tracking.")
    await page.get_by_label("Result").fill('{"tracking": "T1"}')
    await button(page, "It happened").click()
    await expect(notice).to_contain_text('Result: {"tracking": "T1"}')
    await expect(notice).to_contain_text("No worker has taken fulfil:2 further yet.")
    shipped = page.url

    amount = (await opened(page, "1")).get_by_role("textbox", name="amount")
    await amount.fill("40,00")
    await button(page, "Approve as corrected").click()
    await expect(page.get_by_role("alert")).to_contain_text("amount must be a decimal number")
    await expect(amount).to_have_value("40,00")
    await amount.fill("40.00")
    await button(page, "Approve as corrected").click()
    await expect(notice).to_contain_text('amount: "40.00", in place of "90.00"')
    await expect(notice).to_contain_text("No worker has sent it yet.")

    async with app:
        await expect(notice).to_contain_text("A worker has sent it, and it happened.")
        await page.goto(shipped)
        await expect(notice).to_contain_text("A worker has acted on it, and fulfil:2 is committed.")
    assert sent == [Decimal("40.00")]
