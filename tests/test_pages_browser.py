"""What the console's pages and `onceward show` tell of work, in one Chromium."""

import json
from urllib.parse import urlencode

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect
from support.console import FLAGS, visiting
from support.programs import need
from support.shop import held
from support.site import serving
from test_secrets_sweep import commands, ids_in

import onceward as ow

pytestmark = pytest.mark.asyncio(loop_scope="module")
expect.set_options(timeout=30_000)

PASSWORD = "hunter2-hunter2"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    path = need("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=FLAGS)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def app(ledger):
    async with ow.App("shop", lease=30) as app:
        yield app


@pytest_asyncio.fixture(loop_scope="module")
async def console(ledger, browser):
    with serving(ledger) as server:
        async with visiting(server.url) as console:
            console._browser = browser
            yield console
            for context in browser.contexts:
                await context.close()


async def visit(page, console, id):
    reply = await page.goto(f"{console.url}/workflow?{urlencode({'id': id})}")
    assert reply.status == 200, await page.inner_text("main")
    return page.get_by_role("main")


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
    told |= await commands(("holds",), ("list",), *[("show", id) for id in ids])
    assert not [where for where, text in told.items() if "hunter2" in text]
    for words in ("lost the mail with [secret]", "cannot erase", "It is [secret]"):
        assert words in told["inbox"] and words in told["holds", "--json"]
    assert json.loads(told["show", "describe:ann", "--json"])["result"] == {"password": "[secret]"}
    with pytest.raises(ow.Invalid, match="in place of a value"):
        await app.approve(asked.effect_id, by="ada", args={"text": "It is [secret]!"})
