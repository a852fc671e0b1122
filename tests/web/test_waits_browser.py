"""An operator sees what a workflow waits for, sends it a signal, and aborts another."""

import re
from datetime import timedelta

import pytest
from playwright.async_api import expect
from support.console import console as console
from support.shop import Provider, tool
from support.waiting import reaches, until

import onceward as ow

expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
async def app(ledger):
    async with ow.App("shop", lease=120) as app:
        yield app


def ticket_on(app, refunds):
    charge = tool(app, "charge", Provider(), undo=refunds)

    @app.workflow(key="id", version=2)
    async def ticket(id: str):
        await charge(id)
        return [await app.receive("reply", timeout=timedelta(days=3)) for _ in range(2)]

    return ticket


def fields(page):
    return dict(re.findall(r'type="hidden" name="(app|id|key|stamp)" value="(.*?)"', page.text))


async def test_an_operator_signals_and_aborts_on_a_workflows_page(app, console):
    ticket = ticket_on(app, refunds := Provider())
    await reaches(app, id := await ticket.start("7"), "waiting")
    await app.signal(id, "note", MARKUP, key=MARKUP)
    page = await console.page()
    main = page.get_by_role("main")

    await page.goto(f"{console.url}/workflows?state=waiting")
    await expect(main).to_contain_text("Waits for the signal reply, until 20")
    await page.get_by_role("link", name=id).click()
    waits = page.get_by_role("region", name="Waits and signals")
    await expect(waits).to_contain_text("(in 2 d)")
    await expect(waits).to_contain_text(f'"{MARKUP}"')
    await expect(main).to_contain_text("version 2")
    assert await main.locator("img").count() == 0
    for width in (360, 1280):
        await page.set_viewport_size({"width": width, "height": 800})
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    await expect(page.get_by_label("Signal’s name")).to_have_value("reply")  # noqa: RUF001
    await page.get_by_label("Payload").fill("{yes")
    await page.get_by_role("button", name="Send").click()
    await expect(page.get_by_role("alert")).to_contain_text("The payload is not valid JSON")
    await expect(page.get_by_label("Payload")).to_have_value("{yes")
    await page.get_by_label("Payload").fill('{"ok": true}')
    await page.get_by_role("button", name="Send").click()
    await expect(page.get_by_role("status")).to_have_text("Sent the signal reply.")
    await expect(main).to_contain_text('ada sent the signal reply · {"ok": true}')

    async def waits_again():
        status = await app.status(id)
        return status.state == "waiting" and len(status.signals) == 1

    await until(waits_again)
    await page.reload()
    await page.get_by_text("Abort this workflow").click()
    await page.get_by_role("button", name="Abort").click()
    await expect(page.get_by_role("status")).to_contain_text("Recorded the abort")
    with pytest.raises(ow.Aborted, match="ada aborted it"):
        await app.result(id)
    assert len(refunds.acts) == 1
    await page.reload()
    await expect(waits).to_contain_text("Not taken")
    assert await waits.locator("form").count() == 0


async def test_a_form_sends_one_signal_and_is_guarded_like_any_other(app, console):
    await reaches(app, id := await ticket_on(app, Provider()).start("7"), "waiting")
    ada, viewer = await console.client(), await console.client("vic", "viewer")
    form = fields(await ada.get("/workflow", params={"id": id})) | {"name": "reply", "payload": "1"}

    assert "/workflow/" not in (await viewer.get("/workflow", params={"id": id})).text
    for path in ("/workflow/signal", "/workflow/abort"):
        assert (await viewer.submit(path, **form)).status_code == 403
        assert (await ada.post(path, data=form)).status_code == 403
    for wrong in ({"name": "a:b"}, {"key": ""}, {"payload": "NaN"}, {"app": ""}):
        assert (await ada.submit("/workflow/signal", **form | wrong)).status_code == 400
    assert (await ada.submit("/workflow/signal", **form | {"id": "ticket:8"})).status_code == 404
    assert "Sent the signal reply" in (await ada.submit("/workflow/signal", **form)).text
    assert "Nothing more was sent" in (await ada.submit("/workflow/signal", **form)).text
    assert (await ada.submit("/workflow/signal", **form | {"payload": "2"})).status_code == 409

    async def has_taken():
        return not (await app.status(id)).signals

    await until(has_taken)
    stale = await ada.submit("/workflow/abort", **form)
    assert (stale.status_code, "changed since you saw it" in stale.text) == (409, True)
    await ada.submit("/workflow/signal", **form | fields(stale) | {"payload": ""})
    assert await app.result(id) == [1, None]
    late = await ada.submit("/workflow/signal", **form | {"key": "another"})
    assert (late.status_code, "is committed" in late.text) == (409, True)


async def test_the_lists_show_what_is_queued_and_what_has_not_begun(app, console):
    @app.tool(key="order", rate=(1, 3600))
    async def mail(order: int) -> None: ...

    @app.workflow(key="order")
    async def job(order: int):
        await mail(order)

    await app.result(await job.start(1))
    await reaches(app, await job.start(2), "waiting")
    await app.signal("job:9", "reply")
    ada = await console.client()
    assert "1 queued" in (await ada.get("/overview")).text
    assert "a turn at mail" in (await ada.get("/workflows", params={"state": "waiting"})).text
    assert "not begun" in (await ada.get("/workflows", params={"state": "unstarted"})).text
    assert "kept until one does" in (await ada.get("/workflow", params={"id": "job:9"})).text
