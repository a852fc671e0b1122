"""An approver reads a workspace's diff, and what has led to it."""

from playwright.async_api import expect
from support.console import console as console
from support.folders import edit, project
from support.waiting import reaches

import onceward as ow

expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=alert(1)>"


async def test_the_diff_is_shown_as_text_and_lands_once_it_is_approved(ledger, console, tmp_path):
    app, folder = ow.App("shop", lease=120), project(tmp_path / "site")

    @app.tool
    async def open_ticket() -> str:
        return "TICKET-1234"

    @app.tool
    async def mail(text: str) -> None: ...

    @app.workflow(key="n")
    async def job(n: int):
        edit((await app.workspace(folder, approval=True)).path, 5, MARKUP + "wide" * 100)
        await mail.on_commit(f"See {await open_ticket()}.")

    async with app:
        await reaches(app, id := await job.start(1), "held")
        page = await console.page()
        for path in (f"/workflow?id={id}", f"/?id={id}"):
            await page.goto(console.url + path)
            diff = page.get_by_role("region", name="Changes to files")
            await expect(diff.locator(".added")).to_contain_text(f"+{MARKUP}")
            await expect(diff.locator(".removed")).to_contain_text("-line 5")
            assert await page.get_by_role("main").locator("img").count() == 0
            for width in (360, 1280):
                await page.set_viewport_size({"width": width, "height": 800})
                assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        await expect(page.get_by_role("region", name="Already sent")).to_contain_text("open_ticket")
        unsent = page.get_by_role("region", name="Waiting to go out")
        await expect(unsent).to_contain_text("Carries what came from open_ticket")
        await page.get_by_role("button", name="Approve").first.click()
        await reaches(app, id, "committed")
    assert MARKUP in (folder / "poem.txt").read_text()
