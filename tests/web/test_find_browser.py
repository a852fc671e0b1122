"""The console's search in Chromium."""

import asyncio

from playwright.async_api import expect
from support import console as consoles
from support.shop import held

import onceward as ow

console = consoles.console
expect.set_options(timeout=30_000)

HOSTILE = '<img src=x onerror=alert(1)>"&amp;'
FITS = "[...document.querySelectorAll('html, .card')].every(e => e.scrollWidth <= e.clientWidth)"


async def search(page, text):
    await page.get_by_role("searchbox").fill(text)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


async def test_support_finds_an_order_by_what_the_customer_knows(app, console, ledger, tmp_path):
    @app.tool(key="order", secret="card")
    async def charge(order: int, card: str, note: str) -> dict:
        return {"id": f"ch_{order}", "with": card}

    @app.tool(key="order")
    async def mail(order: int, to: str) -> None:
        if order == 1042:
            raise TimeoutError("no reply")

    @app.workflow(key="order")
    async def book(order: int, to: str) -> None:
        await charge(order, "4242424242424242", HOSTILE + " and so on" * 30)
        await mail(order, to)

    await asyncio.gather(*(mail(order, "shop@example.com") for order in range(51)))
    with ow.tenant("acme"):
        await held(book(1042, "ann@example.com"))
    page = await console.page("vi", "viewer")
    await page.get_by_role("link", name="Workflows").click()
    rows = page.locator("tbody tr")
    await expect(rows.first).to_contain_text('book for 1042 of tenant acme {"order": 1042, "to"')
    await page.screenshot(path=tmp_path / "list-wide.png")

    await search(page, " #1042 ")
    await expect(rows).to_have_count(3)
    await expect(rows.filter(has_text="mail for")).to_contain_text("held")
    await expect(rows.filter(has_text="charge for")).to_contain_text("more characters)")
    await expect(page.locator("main img")).to_have_count(0)
    assert "42424242" not in await page.content()
    await page.screenshot(path=tmp_path / "found-wide.png")
    await page.set_viewport_size({"width": 375, "height": 740})
    assert await page.evaluate(FITS)
    await page.screenshot(path=tmp_path / "found-narrow.png")

    await search(page, "4242424242424242")
    await expect(page.get_by_role("heading", level=2)).to_contain_text("0 found")
    await search(page, HOSTILE)
    await expect(page.get_by_role("searchbox")).to_have_value(HOSTILE)

    await search(page, "Shop@Example.com")
    await expect(page.get_by_role("heading", level=2)).to_contain_text("The newest 50")
    await page.get_by_role("link", name="Show more").click()
    await expect(rows).to_have_count(51)

    await search(page, "ch_1042")
    await expect(rows).to_contain_text("Found in result.id")
    await rows.get_by_role("link", name="book@acme:1042").click()
    await expect(page.get_by_role("heading", level=1)).to_have_text("book@acme:1042")

    await page.get_by_role("link", name="Workflows").first.click()
    await expect(rows).to_have_count(50)
    assert await page.evaluate(FITS)
    await page.screenshot(path=tmp_path / "list-narrow.png")
    ledger.sql("UPDATE onceward.log SET producer_id = 'x' WHERE destination LIKE 'workflow:%'")
    await search(page, "ann@example.com")
    await expect(page.get_by_role("alert")).to_contain_text("does not verify")
