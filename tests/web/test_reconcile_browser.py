"""Reconciling by an upload, in Chromium. Effects are counted at the provider."""

import asyncio
import os
import time
from datetime import UTC, datetime

import pytest
from playwright.async_api import expect
from support import console as consoles
from support.books import Books
from support.exports import save as save_exactly
from support.exports import struck
from support.inbox import deciders
from support.shop import held
from support.waiting import reaches, until

from onceward._web.console import uploads

console = consoles.console
expect.set_options(timeout=30_000)

HOSTILE = "<img src=x onerror=alert(1)>'&amp;"
LONG_AGO = "2020-01-01T00:00Z"


@pytest.fixture
def books():
    return Books()


def button(page, name):
    return page.get_by_role("button", name=name)


def field(page, label):
    return page.get_by_label(label, exact=True)


def now():
    return datetime.now(UTC).isoformat()


async def save(file):
    """A browser rounds the time down to a millisecond."""
    await save_exactly(file)
    os.utime(file, (file.stat().st_mtime + 0.002,) * 2)


async def choose(page, file):
    await page.get_by_role("link", name="Reconcile", exact=True).click()
    await page.wait_for_url("**/reconcile")
    async with page.expect_file_chooser() as chooser:
        await page.get_by_label("The provider").click()
    await (await chooser.value).set_files(file)


async def tally(page):
    await expect(page.locator(".tally")).to_be_visible()
    lines = [text.split("\n") for text in await page.locator(".tally li").all_inner_texts()]
    return {title: int(count.replace(",", "")) for count, title, *_ in lines}


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_four_clicks_clear_an_outage_of_a_thousand_holds(app, books, console, tmp_path):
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
    await save(file := books.export(tmp_path / "export.csv", ("9", "theirs", "")))
    page = await console.page()
    count = "sessionStorage.clicks = Number(sessionStorage.clicks ?? 0) + 1"
    await page.add_init_script(f"addEventListener('pointerdown', () => {count}, true)")
    await page.reload()

    await choose(page, file)
    await expect(field(page, "Key column")).to_be_focused()
    for text in ("Order", "Receipt", LONG_AGO, now()):
        await page.keyboard.type(text)
        await page.keyboard.press("Tab")
    await button(page, "Compare").click()
    assert await tally(page) == {
        "Happened": 666,
        "Did not happen": 334,
        "Duplicate": 1,
        "Lost": 1,
        "Unexplained rows": 1,
    }
    await expect(page.locator("#duplicate")).to_contain_text("doubled")
    await expect(page.locator("#lost").get_by_role("link")).to_have_text("lost")
    await expect(page.locator("#happened")).to_contain_text("656 more not shown")
    await button(page, "Apply to 1,002 effects").click()

    await expect(page.get_by_text("Recorded for ada: 1,002 effects")).to_be_visible(timeout=120_000)
    assert await page.evaluate("sessionStorage.clicks") == "4"
    await until(lambda: len(books.charges) >= 1002, 100)
    receipts = {charge.order: charge.receipt for charge in books.charges}
    for order in orders:
        assert (await reaches(app, f"buy:{order}", "committed")).result == receipts[order]
    assert books.counts == {"doubled": 2, **dict.fromkeys(orders, 1)}
    assert [hold.kind for hold in await app.holds()] == ["disputed"] * 2


async def test_without_javascript_errors_keep_the_file_and_what_was_typed(
    app, books, console, ledger, tmp_path
):
    charge = books.tool(app)
    await struck(books, charge("007"), "lose_reply")
    await struck(books, charge("8"), "lose_request")
    file = tmp_path / "export.csv"
    file.write_text(f"Receipt;Order;Status;{HOSTILE[:-1]}\n01;007;Paid;\n02;8;Failed;\n")
    await save(file)
    made = now()
    page = await console.page(java_script_enabled=False, viewport={"width": 375, "height": 700})
    await choose(page, file)
    await button(page, "Upload").click()

    async def refused(saying, **typed):
        for name, text in typed.items():
            await page.locator(f"#{name}").fill(text)
        await button(page, "Compare").click()
        await expect(page.get_by_role("alert")).to_contain_text(saying)
        await page.reload()
        for name, text in typed.items():
            await expect(page.locator(f"#{name}")).to_have_value(text)
        assert await page.locator("main img").count() == 0

    await expect(page.locator(".names code")).to_have_text(
        ["Receipt", "Order", "Status", HOSTILE[:-1]]
    )
    await refused("has no column", key=HOSTILE + '"', result="Receipt", **{"from": LONG_AGO})
    await expect(field(page, "Tenant")).to_be_hidden()
    await refused("Status=VALUE under “Rows that were carried out”", key="Order")
    await refused("after the export was made", where="Status=Paid", until=now())
    await field(page, "Rows that failed for good").fill("Status=Failed")
    await field(page, "Complete until").fill(made)
    await button(page, "Compare").click()

    assert await tally(page) == {"Happened": 1, "Did not happen": 1}
    assert not deciders(ledger, "decided")
    await page.wait_for_load_state()
    await button(page, "Apply to 2 effects").press("Enter")
    await expect(page.get_by_role("status")).to_contain_text("Recorded for ada: 2 effects")
    await until(lambda: books.counts == {"007": 1, "8": 1})
    assert await charge("007") == "01"


async def test_it_is_recorded_once_and_only_for_what_has_not_changed(
    app, books, console, ledger, tmp_path
):
    charge = books.tool(app)
    await charge("0")
    books.faults += ["lose_request"] * 2
    again, changed = [(await held(charge(order))).effect_id for order in "12"]
    await save(file := books.export(tmp_path / "export.csv"))
    page = await console.page()
    await choose(page, file)
    await field(page, "Key column").fill("Order")
    await field(page, "Complete from").fill(LONG_AGO)
    await field(page, "Complete until").fill(now())
    await button(page, "Compare").click()
    assert await tally(page) == {"Did not happen": 2, "Agrees": 1}
    stale = await page.context.new_page()
    await stale.goto(page.url)
    # From here on each request is carried out and its reply lost, so a stale word would double it.
    books.faults += ["lose_reply"] * 3
    await app.resolve(changed, happened=False, by="bo")
    await until(lambda: books.counts["2"])
    await held(charge("3"))

    await page.bring_to_front()
    await button(page, "Apply to 2 effects").dblclick()

    recorded = "Recorded for ada: 1 effect."
    await expect(page.get_by_role("status")).to_contain_text(recorded)
    await expect(page.locator("#changed").get_by_role("link")).to_have_text("2")
    await until(lambda: books.counts["1"])
    await page.reload()
    await expect(page.get_by_role("status")).to_contain_text(recorded)
    await page.go_back()
    await page.go_forward()
    await expect(page.get_by_role("status")).to_contain_text(recorded)
    await stale.bring_to_front()
    await button(stale, "Apply to 2 effects").click()
    await expect(stale.get_by_role("status")).to_contain_text(recorded)
    await reaches(app, again, "held")
    assert sorted(deciders(ledger, "decided")) == ["ada", "bo"]
    assert books.counts == dict.fromkeys("0123", 1)


async def test_an_old_file_rules_out_nothing_and_long_lists_are_text_and_whole(
    app, books, console, tmp_path
):
    charge = books.tool(app)
    await charge("1")
    await struck(books, charge("2"), "lose_request")
    strays = [("", f"{HOSTILE} {number}", "") for number in range(501)]
    await save(file := books.export(tmp_path / "export.csv", *strays))
    os.utime(file, (time.time() - 600,) * 2)
    page = await console.page(viewport={"width": 375, "height": 700})
    await choose(page, file)
    await field(page, "Key column").fill("Order")
    await field(page, "Complete from").fill(LONG_AGO)
    await field(page, "Complete until").fill(now())
    await button(page, "Compare").click()

    assert await tally(page) == {"Still unknown": 1, "Agrees": 1, "Unexplained rows": 501}
    await expect(page.get_by_text("There is nothing to record.")).to_be_visible()
    await expect(page.get_by_text("491 more not shown")).to_be_visible()
    assert await page.evaluate("document.documentElement.scrollWidth") <= 375
    await page.get_by_role("link", name="Show all").click()
    await expect(page.locator(".findings li")).to_have_count(500)
    await page.get_by_role("link", name="Next").click()
    await expect(page.locator(".findings code")).to_have_text([f"{HOSTILE} 500"])


@pytest.mark.parametrize("scripts", [True, False])
async def test_a_file_that_is_too_large_gets_a_message(console, tmp_path, scripts):
    (file := tmp_path / "export.csv").touch()
    os.truncate(file, 2 * uploads.LARGEST)
    page = await console.page(java_script_enabled=scripts)

    await choose(page, file)
    await button(page, "Upload").click()

    if scripts:
        await expect(page.locator("[type=file]")).to_have_js_property(
            "validationMessage", uploads.TOO_LARGE
        )
    else:
        await expect(page.get_by_role("main")).to_contain_text(uploads.TOO_LARGE)
