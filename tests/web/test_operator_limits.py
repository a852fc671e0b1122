"""An operator who is limited to apps or tenants neither sees nor decides anything else.

All that belongs to others has FOREIGN in its name, so that a page can be searched for it.
"""

import base64
import contextlib
import html
import json
import re
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from playwright.async_api import expect
from support import console as consoles
from support.commands import refusal, report, run
from support.inbox import card, cards, decide, listed, words
from support.shared_site import envelope
from support.shop import held
from support.waiting import reaches, until

import onceward as ow
from onceward import _settings
from onceward._core.messaging import wire
from onceward._ops.boundary import Limits
from onceward._ops.brakes import BrakeSession
from onceward._web.console import operators, pages, reconcile
from onceward._web.console.inbox import PAGE_SIZE

console = consoles.console
expect.set_options(timeout=30_000)

FOREIGN = "zzforeign"
OF_APP, OF_TENANT = Limits(apps=("shop",)), Limits(("shop",), ("acme",))


class Business:
    """Orders wait for an approval, an unknown mail or a signal. Its message keeps failing."""

    def __init__(self, app):
        self.app, self.sent = app, []

        @app.tool(key="order", approval=True, wait=0.1)
        async def refund(order: str) -> None:
            self.sent.append(order)

        @app.tool(key="order", wait=0.1, pause_after=None)
        async def mail(order: str) -> None:
            raise TimeoutError("no reply")

        @app.tool(key="order", tenant="merchant", approval=True, wait=0.1)
        async def pay(order: str, merchant: str) -> None:
            self.sent.append(order)

        @app.tool(key="name", tenant=ow.SHARED)
        async def register(name: str) -> None:
            pass

        @app.tool(key="order", resource="stock", wait=0.1)
        async def take(order: str) -> None:
            pass

        @app.tool(key="order", name=f"{app.name}-flaky", wait=0.1, pause_after=1)
        async def flaky(order: str) -> None:
            raise TimeoutError("no reply")

        @app.workflow(key="order")
        async def book(order: str, step: str, other: str = "") -> None:
            if step == "register":
                await register("everybody")
            elif step == "pay":
                await pay("payout" if other == "acme" else other, other)
            elif step != "wait":
                await {"refund": refund, "mail": mail, "take": take}[step](order)
            await app.receive("go")

        @app.inbox(f"{app.name}-jobs", tries=1)
        async def fail(message):
            raise ValueError("no")

        self.book, self.refund, self.flaky = book, refund, flaky

    async def start(self, tenant, order, step, other="", state="held"):
        with ow.tenant(tenant):
            id = await self.book.start(order, step, other)
        return await reaches(self.app, id, state)

    async def fill(self, tenant, prefix):
        steps = {"refund": "held", "mail": "held", "wait": "waiting"}
        found = [await self.start(tenant, f"{prefix}-{s}", s, state=at) for s, at in steps.items()]
        return [id for status in found for id in (status.id, *status.effect_ids)]

    async def trouble(self):
        """What concerns the whole app: a held message, and a paused tool."""
        id = await self.app.send(f"{self.app.name}-jobs", self.app.name, key="1")
        await reaches(self.app, id, "held")
        return [id, (await held(self.flaky(self.app.name))).effect_id]


@pytest.fixture
async def world(app, console):
    async with ow.App(FOREIGN, lease=2) as other:
        shop, bank = Business(app), Business(other)
        own = await shop.fill("acme", "own")
        of_other_app = await bank.fill("acme", FOREIGN) + await bank.trouble()
        stranger = wire.Credential(FOREIGN, "", 1, b"")
        forged = wire.dump(envelope(stranger, "shop-jobs", "1"))
        reply = await (await console.stranger()).post(
            f"{console.origin}/v1/messages", content=forged
        )
        of_other_app.append(reply.json()["arrival"])
        yield SimpleNamespace(shop=shop, own=own, foreign=of_other_app)


def assert_blind(reply, *asked):
    """A page may repeat what was asked for, and a form has the names of streams in base64."""
    text = html.unescape(reply.text)
    for part in re.findall(r"\.([\w-]{20,})\b", text):
        with contextlib.suppress(ValueError):
            text += base64.urlsafe_b64decode(part + "==").decode(errors="ignore")
    for echo in asked:
        text = text.replace(echo, "").replace(quote(echo, ":"), "").replace(quote(echo), "")
    assert reply.status_code < 500 and FOREIGN not in text, (reply.url, words(text))
    return reply


class Walk:
    """Notes the routes that it has been to."""

    def __init__(self, client):
        self.client, self.routes = client, set()

    async def get(self, path, **query):
        self.routes.add(("GET", path))
        reply = await self.client.get(path, params=query, follow_redirects=True)
        return assert_blind(reply, *query.values())

    async def post(self, path, query="", **fields):
        self.routes.add(("POST", path))
        reply = await self.client.submit(path + query, **fields)
        return assert_blind(reply, *fields.values())


def people_on_record(ledger):
    kinds = ["decided", "approved", "denied", "signalled", "aborting", "discarded", "resumed"]
    return ledger.sql("SELECT count(*) FROM onceward.log WHERE route_status = ANY (%s)", [kinds])


@pytest.mark.parametrize("limits", [OF_APP, OF_TENANT], ids=["app", "tenant"])
async def test_every_route_keeps_to_the_limits(world, console, ledger, limits):
    shop, foreign, expected = world.shop, world.foreign, 2
    whole_app = await shop.trouble()
    if limits.tenants:
        foreign += whole_app + await shop.fill(f"{FOREIGN}-corp", FOREIGN)
    else:
        expected += len(whole_app)
    root = await console.client("root")
    console.add("lim", limits=limits)
    walk = Walk(await console.client("lim"))
    theirs = {c.token: c for id in foreign for c in await listed(root, id=id)}.values()
    before = people_on_record(ledger)
    assert len(theirs) >= 5 and FOREIGN in (await root.get("/overview")).text

    for path in "/", "/inbox/items":
        page = await walk.get(path)
        assert len(cards(page)) == expected and f"All {expected} " in words(page.text)
        assert ("shop-flaky of shop is paused" in page.text) == (not limits.tenants)
        assert not cards(await walk.get(path, app=FOREIGN))
    assert "own-refund" in (await walk.get("/workflows")).text
    assert "None found" in (await walk.get("/workflows", app=FOREIGN)).text
    assert "own-mail" in (await walk.get("/workflows", q="acme")).text
    assert "0 found" in (await walk.get("/workflows", q=f"{FOREIGN}-mail")).text
    assert (await walk.get("/overview")).status_code == (403 if limits.tenants else 200)
    for id in world.own:
        assert "Timeline" in (await walk.get("/workflow", id=id)).text

    nothing = words((await walk.get("/workflow", id="nothing")).text)
    for id in foreign:
        assert not cards(await walk.get("/", id=id))
        assert "<tbody>" not in (await walk.get("/workflows", q=id)).text
        assert words((await walk.get("/workflow", id=id)).text) == nothing.replace("nothing", id)
        for app in "shop", FOREIGN:
            assert (await walk.get("/workflow", id=id, app=app)).status_code == 404
        if id.endswith("-wait"):
            app = "shop" if "-corp" in id else FOREIGN
            shown = await root.get("/workflow", params={"id": id, "app": app})
            stamp = re.search(r'name="stamp" value="(\w+)"', shown.text)[1]
            form = {"app": app, "id": id, "stamp": stamp, "name": "go", "key": "1"}
            for path in "/workflow/signal", "/workflow/abort":
                assert (await walk.post(path, **form)).status_code == 404
    for app in [FOREIGN, *["shop"] * bool(limits.tenants)]:
        assert (await walk.post("/resume", app=app, tool=f"{app}-flaky")).status_code == 403

    for one in theirs:
        walk.routes.add(("POST", "/inbox/decide"))
        for choice in one.choices:
            reply = await decide(walk.client, one, choice, 409)
            assert "no longer waits" in reply.text and "own-" not in assert_blind(reply).text
    mine = await listed(walk.client, what="approval")
    ticks = {pages.inbox.forms.read_token(one.token).tick: "on" for one in theirs}
    walk.routes.add(("POST", "/inbox/keep"))
    await walk.client.submit("/inbox/keep", item=[one.token for one in theirs], **ticks)
    for form in {}, {"matching": "", "app": FOREIGN}, {"matching": "", "id": foreign[0]}:
        review = (await walk.post("/inbox/bulk", bulk="approve", **form)).url.params["id"]
        await walk.post("/inbox/confirm", review=review)
        await walk.get("/inbox/review", id=review)

    await walk.get("/reconcile")
    walk.routes.add(("POST", "/reconcile"))
    export = f"Order\nown-mail\n{FOREIGN}-mail\n".encode()
    form = {"data": {"csrf": walk.client.csrf}, "files": {"file": ("export.csv", export)}}
    file = (await walk.client.post("/reconcile", follow_redirects=True, **form)).url.params["id"]
    assert "shop|mail" in (await walk.get("/reconcile/file", id=file)).text
    beyond = [(f"{FOREIGN}|mail", "acme"), ("|mail", "acme")]
    beyond += [("shop|mail", tenant) for tenant in ("*", f"{FOREIGN}-corp") if limits.tenants]
    for tool, tenant in beyond:
        form = {"tool": tool, "key": "Order", "tenant": tenant}
        assert (
            "within your limits" in (await walk.post("/reconcile/file", f"?id={file}", **form)).text
        )
    assert people_on_record(ledger) == before

    shown = await walk.client.submit(f"/reconcile/file?id={file}", tool="shop|mail", key="Order")
    for method in walk.client.get, walk.client.submit:  # these repeat the rows of the export
        walk.routes.add(("GET" if method == walk.client.get else "POST", "/reconcile/findings"))
        page = await method(str(shown.url))
        assert not any(id in page.text for id in foreign)
    assert "Recorded for lim: 1 effect." in page.text
    await decide(walk.client, *mine, "approve")
    await until(lambda: shop.sent == ["own-refund"])
    await walk.post("/workflow/signal", app="shop", id=world.own[-1], name="go", key="1")
    await reaches(shop.app, world.own[-1], "committed")

    await BrakeSession(shop.app._host()).impose("root", f"{FOREIGN} was restored", None)

    async def is_told():
        return "in quarantine" in (await walk.get("/")).text

    await until(is_told)

    routers = [page.routes for page in (*pages.PAGES, reconcile)]
    assert walk.routes == {(m, r.path) for rs in routers for r in rs.routes for m in r.methods}


def test_a_route_reaches_the_runtime_only_through_its_operators_view():
    """So a new route has no way past the limits. Nor can one be added that the walk would miss."""
    sources = {path.stem: path.read_text() for path in Path(pages.__file__).parent.glob("*.py")}
    with_routes = {name for name, text in sources.items() if "APIRouter(" in text}
    walked = {page.__name__.rpartition(".")[2] for page in (*pages.PAGES, reconcile)}

    assert with_routes == walked | {"signin"}
    assert {n for n, text in sources.items() if re.search(r"\bSite\b|\._host|\._site", text)} == {
        "pages",
        "view",
    }
    assert {name for name, text in sources.items() if "views.within(" in text} == {"frame"}


async def test_work_that_tenants_share_names_no_other(app, console):
    shop, corp = Business(app), f"{FOREIGN}-corp"
    alone = await shop.start("acme", "shares", "register", state="waiting")
    console.add("lim", limits=Limits(tenants=("acme",)))
    walk = Walk(client := await console.client("lim"))
    assert "Timeline" in (await walk.get("/workflow", id=alone.id)).text

    await shop.start(corp, FOREIGN, "register", state="waiting")
    paying = await shop.start("acme", "pays", "pay", corp)
    for status in alone, paying:
        assert "only your own effects" in (await walk.get("/workflow", id=status.id)).text
        assert (await walk.get("/workflow", id=status.effect_ids[0])).status_code == 404
        for path in "/workflow/signal", "/workflow/abort":
            form = {"app": "shop", "id": status.id, "name": "go", "key": "1"}
            assert (await walk.post(path, **form)).status_code == 403

    await shop.start(corp, f"{FOREIGN}-has", "take", state="waiting")
    behind = await shop.start("acme", "queues", "take")
    page = (await walk.get("/workflow", id=behind.id)).text
    assert "held by work outside your limits" in words(page)
    assert "It waits for other work" in (await card(client, behind.id)).text

    (payout,) = (await shop.start(corp, f"{FOREIGN}-pays", "pay", "acme")).effect_ids
    assert "work outside your limits" in (await walk.get("/workflow", id=payout)).text
    assert payout in (await walk.get("/workflows", q="payout")).text
    assert not cards(await walk.get("/", id=f"book@{corp}:{FOREIGN}-pays"))
    assert len(cards(await walk.get("/"))) == 2
    item = await card(client, payout)
    assert "abort" in (await card(await console.client("root"), payout)).choices
    assert_blind(await decide(client, item, "abort", 409))
    assert_blind(await decide(client, item, "approve"))
    await until(lambda: shop.sent == ["payout"])


async def test_pages_and_reviews_follow_a_change_of_limits_in_a_browser(app, console, tmp_path):
    shop = Business(app)
    for number in range(PAGE_SIZE + 2):
        for tenant in "acme", f"{FOREIGN}-corp":
            with ow.tenant(tenant):
                await shop.book.start(f"{tenant}-{number}", "refund")

    async def all_wait():
        return len(await app.holds()) == 2 * (PAGE_SIZE + 2)

    await until(all_wait)
    page, ada = await console.page("ada"), await console.client("ada")
    review = await ada.submit("/inbox/bulk", bulk="approve", matching="")
    assert FOREIGN in review.text

    await run("operators", "add", "ada", "--tenant", "acme")
    assert (await ada.submit("/inbox/confirm", review=review.url.params["id"])).status_code == 404
    await page.reload()
    await expect(page.locator("#limits")).to_have_text("You see only the work of tenant acme.")
    await expect(page.get_by_role("link", name="Overview")).to_have_count(0)
    await expect(page.locator("li.item")).to_have_count(PAGE_SIZE)
    await page.screenshot(path=tmp_path / "limited.png")
    await page.get_by_role("button", name="Next page").click()
    await expect(page.locator("li.item")).to_have_count(2)
    assert FOREIGN not in await page.content()

    await page.get_by_label("For many items").select_option("approve")
    await page.get_by_role("button", name="Review all that match").click()
    await page.locator("main form button.primary").click()
    await until(lambda: len(shop.sent) == PAGE_SIZE + 2)
    assert all(order.startswith("acme-") for order in shop.sent)

    mixed = await shop.start("acme", "pays", "pay", FOREIGN)
    await page.get_by_role("link", name="Workflows").click()
    await page.get_by_role("link", name=mixed.id).click()
    await expect(page.locator("main")).to_contain_text("only your own effects are shown")
    await page.screenshot(path=tmp_path / "summary.png")


async def test_the_command_keeps_what_it_is_not_told_to_change():
    path = _settings.operator_path()
    released = {"format": 1, "operators": [{"name": "vi", "role": "viewer", "sha256": "0" * 64}]}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    path.write_text(json.dumps(released))
    assert not operators.load(path)["vi"].limits

    options = "--app", "shop", "--app", " remote:east", "--tenant", "acme"
    limited = {"name": "vi", "apps": ["remote:east", "shop"], "tenants": ["acme"], "password": None}
    assert await report("operators", "add", "vi", *options) == limited | {"role": "viewer"}
    assert await report("operators", "add", "vi") == limited | {"role": "operator"}
    for option, name in ("--app", ""), ("--app", "a,b"), ("--tenant", ""), ("--tenant", "*"):
        assert "names no" in await refusal("operators", "add", "vi", option, name)
    assert "apps remote:east, shop; tenant acme" in (await run("operators", "list")).stdout

    await run("operators", "add", "vi", "--unlimited", "--role", "viewer")
    assert json.loads(path.read_text()) == released
