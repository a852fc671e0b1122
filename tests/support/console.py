"""A real `onceward serve`, people to sign in to its console, and Chromium to look at it."""

import contextlib
import re

import httpx
import pytest
from playwright.async_api import async_playwright

from onceward import _settings
from onceward._web.console import operators

from .programs import need
from .site import serving

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class Client(httpx.AsyncClient):
    """Paths are relative to /console. It follows no redirect unless asked to."""

    csrf = ""

    async def sign_in(self, name, password, **more):
        reply = await self.post("/sign-in", data={"name": name, "password": password, **more})
        if reply.status_code == 303:
            self.csrf = re.search(r'name="csrf" value="(.+?)"', (await self.get("/")).text)[1]
        return reply

    async def submit(self, path, **fields):
        """Posts a form as a page would, and gives the page that it leads to."""
        return await self.post(path, data={"csrf": self.csrf, **fields}, follow_redirects=True)


async def chromium(stack):
    path = need("chromium")
    playwright = await stack.enter_async_context(async_playwright())
    browser = await playwright.chromium.launch(executable_path=path, args=FLAGS)
    stack.push_async_callback(browser.close)
    return browser


class Console:
    def __init__(self, origin, stack, browser=None):
        self.origin = origin
        self.url = f"{origin}/console"
        self.passwords = {}
        self.complaints = []  # script errors, and whatever the CSP had to stop
        self._stack = stack
        self._browser = browser

    def add(self, name, role="operator", limits=None):
        if name not in self.passwords:
            self.passwords[name] = operators.add(_settings.operator_path(), name, role, limits)
        return self.passwords[name]

    async def stranger(self, **options):
        client = Client(base_url=self.url, timeout=30, trust_env=False, **options)
        return await self._stack.enter_async_context(client)

    async def client(self, name="ada", role="operator"):
        client = await self.stranger()
        assert (await client.sign_in(name, self.add(name, role))).status_code == 303
        return client

    async def page(self, name="ada", role="operator", **context):
        """A signed-in page at the inbox, with cookies of its own. `context` is Playwright's."""
        self._browser = self._browser or await chromium(self._stack)
        password = self.add(name, role)
        page = await (await self._browser.new_context(**context)).new_page()
        self._stack.push_async_callback(page.context.close)
        page.on("pageerror", self.complaints.append)
        page.on("console", self._note)
        await page.goto(self.url)
        await page.get_by_label("Name").fill(name)
        await page.get_by_label("Password").fill(password)
        await page.get_by_role("button", name="Sign in").click()
        await page.wait_for_url(f"{self.url}/")
        return page

    def _note(self, message):
        if "Content Security Policy" in message.text:
            self.complaints.append(message.text)


@contextlib.asynccontextmanager
async def visiting(origin, browser=None):
    async with contextlib.AsyncExitStack() as stack:
        yield (console := Console(origin, stack, browser))
    assert not console.complaints, console.complaints


@pytest.fixture
async def console(ledger):
    with serving(ledger) as server:
        async with visiting(server.url) as console:
            yield console
