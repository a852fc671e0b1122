"""The inbox in Chromium. Effects are counted at the provider."""

import asyncio

from playwright.async_api import expect
from support import console as consoles
from support import street as streets
from support.inbox import deciders
from support.shop import held
from support.waiting import reaches

console, street = consoles.console, streets.street
expect.set_options(timeout=30_000)

HOSTILE = "</textarea></pre><img src=x onerror=alert(1)><script>alert(2)</script>\"'{it}\n&amp;"


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


async def test_an_operator_clears_a_hold_and_approves_a_corrected_call(
    app, street, console, ledger
):
    mail, refund = street.tool("mail"), street.tool("refund", approval=True)

    @app.workflow(key="order")
    async def book(order: str) -> str:
        return await mail(order)

    @app.workflow(key="order")
    async def repay(order: str) -> str:
        return await refund(order, 9000)

    page = await console.page("ada")
    await expect(page.get_by_text("Nothing waits for a person.")).to_be_visible()
    street.faults["mail"].append("lose_reply")
    await held(book("7"))
    await held(repay("8"))

    await page.get_by_text("Did mail for “7” happen?", exact=True).click()
    await page.get_by_label("Result").fill('"found by')
    await button(page, "It happened").click()
    await expect(page.get_by_role("alert")).to_contain_text("The result is not valid JSON")
    await expect(page.get_by_label("Result")).to_have_value('"found by')
    await page.get_by_label("Result").fill('"found by hand"')
    await button(page, "It happened").click()

    await page.get_by_text("May refund for “8” go out?", exact=True).click()
    await page.get_by_role("textbox", name="cents").fill("40")
    await page.get_by_role("textbox", name="cents").press("Enter")
    await button(page, "Approve as corrected").click()
    await expect(page.get_by_text("Nothing waits for a person.")).to_be_visible()

    assert (await reaches(app, "book:7", "committed")).result == "found by hand"
    assert (await reaches(app, "repay:8", "committed")).result == "refund 8 40"
    assert street.acts == ["mail 7", "refund 8 40"]
    assert deciders(ledger, "decided") == deciders(ledger, "approved") == ["ada"]
    for id in ("book:7", "repay:8"):
        await page.get_by_role("link", name="Workflows").click()
        await page.get_by_role("link", name=id).click()
        await expect(page.locator("main .badge").first).to_have_text("committed")
        await expect(page.get_by_role("main")).to_contain_text("ada")


async def test_two_operators_who_race_make_one_decision(app, street, console, ledger):
    street.faults["mail"].append(TimeoutError("no reply"))
    id = (await held(street.tool("mail")("7"))).effect_id
    pages = [await console.page(name, java_script_enabled=False) for name in ("ada", "bo")]

    await asyncio.gather(*(button(page, "It did not").click() for page in pages))
    for page in pages:
        await expect(page.locator(".notice:visible")).to_be_visible()

    await reaches(app, id, "committed")
    (winner,) = deciders(ledger, "decided")
    loser = pages[winner == "ada"]
    await expect(loser.get_by_role("alert")).to_contain_text("Nothing was recorded")
    assert street.acts == ["mail 7"]


async def test_an_update_keeps_what_is_typed_and_swaps_nothing_unnoticed(app, street, console):
    mail = street.tool("mail")
    street.faults["mail"] += [TimeoutError("no reply")] * 5
    typed, ticked, other = [(await held(mail(order))).effect_id for order in "123"]
    page = await console.page()
    first, second, third = (page.locator(".item", has_text=f"“{order}”") for order in "123")
    await first.get_by_label("Result").fill('"half typ')
    await second.get_by_role("checkbox").check()

    await app.resolve(typed, happened=False, by="bo")
    await app.resolve(other, happened=True, by="bo")
    await held(mail("4"))

    await expect(page.get_by_text("Did mail for “4” happen?", exact=True)).to_be_visible()
    await expect(third).to_have_class("item gone")
    await expect(second.get_by_role("checkbox")).to_be_checked()
    await expect(first.get_by_role("alert")).to_contain_text("This has changed")
    await expect(button(first, "It did not")).to_be_disabled()
    await expect(first).not_to_contain_text("Attempt 2")
    await button(first, "Show how it stands now").click()
    await expect(first).to_contain_text("Attempt 2")
    await expect(first.get_by_label("Result")).to_have_value('"half typ')

    await page.get_by_label("For many items").select_option("It did not")
    await button(page, "Review the ticked").click()
    await button(page, "Confirm for 1 item").click()
    await reaches(app, ticked, "committed")
    assert street.acts == ["mail 2"]


async def test_hostile_text_stays_text_and_goes_out_as_it_was(app, console):
    sent = []

    @app.tool(key="to", approval=True)
    async def post(to: str, body: str, tabbed: str, urgent: bool, tags: list[str]) -> None:
        sent.append((to, body, tabbed, urgent, tags))

    async def turn():
        async with app.begin(HOSTILE):
            await post(HOSTILE, "\n" + HOSTILE, "a\tb\r\n\u202e", False, [HOSTILE])

    id = (await held(turn())).effect_id
    page = await console.page(viewport={"width": 375, "height": 700})

    await expect(page.locator(".title")).to_contain_text("<script>alert(2)</script>")
    await expect(page.locator('textarea[name^="argument-0."]')).to_have_value("\n" + HOSTILE)
    assert await page.locator("main img, main script").count() == 0
    assert await page.evaluate("document.documentElement.scrollWidth") <= 375
    await page.get_by_role("combobox", name="urgent").select_option("true")
    await button(page, "Approve as corrected").click()

    await reaches(app, id, "committed")
    assert sent == [(HOSTILE, "\n" + HOSTILE, "a\tb\r\n\u202e", True, [HOSTILE])]
