"""The console's pages about real work, over HTTP and in Chromium."""

import asyncio
import contextlib
import html
import json
import os
import re
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime

import psutil
import pytest
from playwright.async_api import expect
from support.console import console as console
from support.console import visiting
from support.stored import payloads_of
from support.waiting import reaches, until

import onceward as ow
from onceward._core import events
from onceward._core.effect.contract import Contract
from onceward._core.effect.state import Effect
from onceward._core.records.types import Fact, Record
from onceward._core.safety import secrets
from onceward._ledger.connection import Line
from onceward._ledger.overview import Overview, Place
from onceward._web.console import overview, timeline

HOSTILE = "../\"'><img src=x onerror=alert(1)>&{{7*7}}#?%2F\u202e\x1b[2J"
PHONE = {"width": 360, "height": 740}

expect.set_options(timeout=30_000)


@pytest.fixture
async def app(ledger):
    """Its lease outlasts a busy machine's pauses, which would add events to the timelines."""
    async with ow.App("shop", lease=120) as app:
        yield app


def words(reply):
    assert reply.status_code == 200, reply.text
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", reply.text)).split())


async def fits(page):
    return await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def booking(app):
    """The first reply about a table is lost, "poor" cannot pay, and no mail is ever answered."""
    tables = set()

    @app.tool(key="order", settles_in=0, resource="table:{order}")
    async def reserve(order: str):
        tables.add(order)
        raise TimeoutError("no reply")

    @reserve.lookup
    async def find(order: str):
        return {"table": 4} if order in tables else ow.ABSENT

    @reserve.undo(idempotent=True)
    async def release(result, order: str):
        tables.remove(order)

    @app.tool(key="order")
    async def charge(order: str):
        if order == "poor":
            raise ow.Refused("card declined")

    @app.tool(key="order", wait=0)
    async def mail(order: str):
        raise TimeoutError("no reply")

    @app.workflow(key="order")
    async def book(order: str, after: str | None = None):
        if after:
            await app.depend_on(after)
        await reserve(order)
        await charge(order)
        await mail.on_commit(order)

    return book, mail


async def test_a_workflows_page_tells_what_happened_without_javascript(app, console, ledger):
    book, mail = booking(app)
    with pytest.raises(ow.Aborted):
        await book("poor")
    with pytest.raises(ow.Held) as held:
        await book("7")
    page = await console.page("vi", "viewer", java_script_enabled=False)

    await page.get_by_role("link", name="Workflows").click()
    await page.get_by_label("State").select_option("aborted")
    await page.get_by_role("button", name="Filter").click()
    await expect(page.get_by_role("rowheader")).to_have_text(["book:poor"])
    await page.get_by_role("link", name="book:poor").click()
    lanes = page.get_by_role("region", name="Timeline").get_by_role("img")
    await expect(lanes).to_have_count(4)
    await page.wait_for_load_state()  # the style sheets decide where the bars are
    assert [await lane.get_attribute("aria-label") for lane in await lanes.all()] == [
        "Begun. Began to abort. Aborted",
        "Attempt 1: unknown. Lookup: confirmed (it had happened)",
        "Attempt 1: confirmed",
        "Attempt 1: refused",
    ]
    bars = [await lanes.nth(n).locator(".attempt").first.bounding_box() for n in (1, 3, 2)]
    assert bars[0]["x"] < bars[1]["x"] < bars[2]["x"]  # reserve, charge, and then the undo
    await expect(page.get_by_role("region", name="Dependencies")).to_contain_text("table:poor")
    await expect(page.get_by_role("region", name="Seals")).to_contain_text("verified")

    await page.goto(f"{console.url}/workflows")
    await page.get_by_role("searchbox").fill(" book:7 ")
    await page.keyboard.press("Enter")
    verdicts = page.locator(".guarantee .badge")
    await expect(verdicts).to_have_count(8)
    await expect(verdicts.nth(0)).to_have_text("excluded by holding")  # mail is a black box
    await expect(verdicts.nth(3)).to_have_text("not excluded")  # charge has no undo
    await page.get_by_role("link", name="Open in the inbox").click()
    await expect(page.locator("main")).to_contain_text(held.value.effect_id)

    await page.get_by_role("link", name="Overview").click()
    numbers = {"mail": ["1", "100.0% 1", "1 in the inbox"], "reserve": ["3", "66.7% 2", "0"]}
    for tool, expected in numbers.items():
        cells = page.get_by_role("row").filter(has_text=tool).locator("td.number")
        await expect(cells).to_have_count(4)
        assert (await cells.all_text_contents())[:3] == expected

    client = await console.client()
    await app.resolve(held.value.effect_id, happened=True, by="grace")
    await reaches(app, "book:7", "committed")
    with pytest.raises(ow.Held):
        await book("8", after="book:7")
    assert "grace said that it happened" in words(await client.get("/workflow?id=book:7"))
    assert "Depends on book:7" in words(await client.get("/workflow?id=book:8"))
    assert "Workflow book:7" in words(await client.get(f"/workflow?id={held.value.effect_id}"))
    with pytest.raises(ow.Held) as bare:
        await mail("9")
    told = words(await client.get(f"/workflow?id={bare.value.effect_id}"))
    assert "Call outside any workflow" in told and "A8" in told and "Held (unknown)" in told
    assert f"{bare.value.effect_id} call held" in words(await client.get("/workflows"))

    ledger.sql(
        "UPDATE onceward.log SET payload = %s WHERE route_status = 'observed'",
        [b'{"attempt":1,"ended":null,"seen":"refused","note":"FAKE"}'],
    )
    told = words(await client.get("/workflow?id=book:poor"))
    assert "Seals bad seal" in told and "cannot be trusted" in told and "FAKE" not in told


async def test_what_users_wrote_stays_text_and_secrets_stay_out(app, console):
    @app.tool(key="name", secret="password", resource="{name}", wait=0)
    async def enrol(name: str, password: str, fail: bool):
        if fail:
            raise RuntimeError(f"{name} was not enrolled with {password}")
        return {name: f"{password} \U000e0041" + "x" * 100_000}

    @app.workflow(key="name", secret="password")
    async def join(name: str, password: str):
        await enrol(name, password, False)
        await enrol(name + "2", password, True)

    with pytest.raises(ow.Held):
        await join(HOSTILE, "hunter2-hunter2")
    page = await console.page(viewport=PHONE, color_scheme="dark")
    await page.goto(f"{console.url}/workflows")
    assert await fits(page)
    await page.get_by_role("rowheader").get_by_role("link").click()
    spelled = HOSTILE.replace("\u202e", "\\u202e").replace("\x1b", "\\x1b")
    await expect(page.get_by_role("heading", level=1)).to_have_text(f"join:{spelled}")
    await expect(page.locator("main img")).to_have_count(0)
    source = await page.content()
    assert "was not enrolled with [secret]" in source
    assert not re.search("hunter2|[\u202e\x1b\U000e0041]", source) and len(source) < 50_000
    assert await fits(page)
    await page.goto(f"{console.url}/overview")
    assert await fits(page)

    async with app.begin("chat") as block:
        await enrol.on_commit("later", "hunter2-hunter2", False)
        block.suspend()
    client = await console.client()
    told = words(await client.get("/workflow?id=chat"))
    assert "enrol staged, not sent" in told and "[secret]" in told and "hunter2" not in told
    missing = await client.get("/workflow", params={"id": HOSTILE})
    refused = await client.sign_in(HOSTILE, "x", next=HOSTILE)
    for reply in (missing, refused):
        assert "&lt;img src=x" in reply.text and "<img src=x" not in reply.text


async def test_long_workflows_and_lists_come_in_pages(app, console, ledger):
    @app.tool(key="n")
    async def ping(n: int):
        return n

    @app.workflow(key="name")
    async def many(name: str):
        await asyncio.gather(*map(ping, range(60)))

    await many("a")
    await asyncio.gather(*map(ping, range(100, 160)))
    async with ow.App("other") as other, other.begin("many:a"):
        pass
    client = await console.client()
    assert "Which app?" in words(await client.get("/workflow?id=many:a"))
    for number, entries in ((1, 51), (2, 11), (99, 11)):
        reply = await client.get(f"/workflow?app=shop&id=many:a&page={number}")
        assert reply.text.count('<article class="entry"') == entries

    first = await client.get("/workflows")
    older = html.unescape(re.search('rel="next" href="/console(.+?)"', first.text)[1])
    second = await client.get(older)
    listed = re.findall('href="/console/workflow\\?(.+?)"', first.text + second.text)
    assert len(listed) == len(set(listed)) == 62 and 'rel="next"' not in second.text
    assert listed[0].startswith("app=other") and listed[-1] == "app=shop&amp;id=many:a"


async def test_a_busy_log_is_read_in_bounded_stretches(app, ledger):
    @app.tool(key="n")
    async def ping(n: int):
        return {"seen": "unknown"}

    await asyncio.gather(*map(ping, range(40)))
    now = time.time() + 1
    # Ten calls in the last minutes, ten in the last hour, and twenty in one instant a day ago.
    ledger.sql(
        "UPDATE onceward.log SET issued_at = now() - CASE WHEN n <= 10 THEN interval '2 min' "
        "WHEN n <= 20 THEN n * interval '2 min' ELSE interval '20 h' END FROM (SELECT stream, "
        "row_number() OVER () n FROM onceward.streams) s WHERE stream = destination"
    )
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((line := Line(ledger.url, 30)).close)
        reader = Overview(line, most=45)
        traffic = await reader.traffic(now, 86400, payloads_of(ledger.key_file))
        total, (tool,) = overview.figures(traffic, [])
        assert (traffic.period, traffic.whole, tool.tool) == (6 * 3600, True, "ping")
        assert (sum(total.ended), sum(total.unknown)) == (20, 0)

        for state, expected in ((None, 40), ("aborted", 0)):
            found, place, reads = [], Place(datetime.fromtimestamp(now, UTC)), 0
            while place:
                rows, place = await reader.begun(place, None, state, 7)
                found, reads = found + rows, reads + 1
            assert found == sorted(set(found), reverse=True) and len(found) == expected
            assert reads > 1


async def test_the_overview_reads_no_more_bytes_than_its_limit_and_survives_damage(app, ledger):
    @app.tool(key="n")
    async def fetch(n: int):
        return "x" * 10_000

    await asyncio.gather(*map(fetch, range(10)))
    ledger.sql(
        "UPDATE onceward.log SET issued_at = issued_at - interval '10 min' WHERE destination IN "
        "(SELECT stream FROM onceward.streams ORDER BY stream LIMIT 4)"
    )

    async def counted(most_bytes):
        payloads = payloads_of(ledger.key_file)
        traffic = await Overview(line, most_bytes=most_bytes * 4 // 3).traffic(now, 900, payloads)
        return traffic.period, traffic.whole, sum(bar.ended for bar in traffic.attempts)

    ledger.sql(
        "UPDATE onceward.log SET issued_at = (SELECT max(issued_at) FROM onceward.log) "
        "WHERE issued_at > now() - interval '9 min'"
    )
    ((now,),) = ledger.sql("SELECT date_part('epoch', max(issued_at)) FROM onceward.log")
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((line := Line(ledger.url, 30)).close)
        assert await counted(110_000) == (900, True, 10)
        assert await counted(70_000) == (300, True, 6)
        assert await counted(35_000) == (30, False, 3)

        for left, damaged in enumerate([b"{", b"[]", b"{}", b"\xff"]):
            ledger.sql(
                f"UPDATE onceward.log SET payload = decode('{damaged.hex()}', 'hex') WHERE ctid = "
                "(SELECT ctid FROM onceward.log WHERE octet_length(payload) > 10000 LIMIT 1)"
            )
            assert await counted(110_000) == (900, True, 9 - left)


def test_a_long_hold_hides_neither_a_short_call_nor_the_end_of_its_lane():
    facts = [Fact(Record("claimed", "", {}), 1000 + n * 3600, 1) for n in range(1, 500)]
    lane = timeline.lane("", "", events.of_workflow(facts, secrets.NONE), False, 0)
    assert (len(lane.events), lane.left_out, lane.events[-1].at) == (30, 469, facts[-1].at)
    call = timeline.Event(1000.0, "attempt", "warn", "", until=1000.02)
    scale = timeline.Scale([timeline.Lane("", "", [call], 0, True)], now=1000 + 5 * 3600)
    assert scale.x[1000.02] > 5 and scale.offset(scale.ticks[-1]) == "+5 h"


def test_events_keep_their_streams_order_when_a_clock_steps_back():
    times = {"begun": 1000.2, "aborting": 1000.1, "aborted": 1000.3}
    facts = [Fact(Record(kind, "", {}), at, 1) for kind, at in times.items()]
    lane = timeline.lane("", "", events.of_workflow(facts, secrets.NONE), False, 0)
    assert [event.text for event in lane.events] == ["Begun", "Began to abort", "Aborted"]
    assert [event.at for event in lane.events] == [1000.2, 1000.2, 1000.3]


def test_a_decision_names_its_source_and_is_never_left_out_of_a_long_lane():
    effect = Effect("e-1", Contract("charge"), "7", {}, "buy:7", 0)
    look = Record("looked", "e-1", {"hook": "lookup", "seen": "absent"})
    word = Record("decided", "e-1", {"happened": False, "by": "bo", "source": "export.csv"})
    facts = [Fact(record, n, 1) for n, record in enumerate([look] * 40 + [word] + [look] * 40)]
    lane = timeline.lane("", "", events.of_effect(effect, facts, secrets.NONE, True), False, 0)
    assert lane.events[10].text == "bo said that it did not happen, going by export.csv"
    assert (len(lane.events), lane.left_out) == (31, 50)


async def test_banners_tell_of_a_paused_tool_and_of_a_quarantine(app, console, ledger):
    @app.tool(key="n", pause_after=2, wait=0)
    async def mail(n: int):
        raise TimeoutError

    for n in range(2):
        with pytest.raises(ow.Held):
            await mail(n)
    ada, viewer = await console.client("ada"), await console.client("vi", "viewer")

    async def shows(text):
        return text in words(await viewer.get("/workflows"))

    await until(lambda: shows("mail of shop is paused"))
    assert not await shows("Resume") and "Resume mail" in words(await ada.get("/overview"))
    reply = await ada.submit("/resume", app="shop", tool="mail", back="/console/overview")
    assert reply.url.path == "/console/overview" and "Resumed mail." in words(reply)
    assert not await shows("is paused")
    ((record,),) = ledger.sql("SELECT payload FROM onceward.log WHERE route_status = 'resumed'")
    assert json.loads(record)["by"] == "ada"

    begin = [sys.executable, "-m", "onceward", "quarantine", "begin", "--reason", "a drill"]
    await asyncio.to_thread(subprocess.run, begin, check=True, capture_output=True)
    await until(lambda: shows("in quarantine: a drill."))
    for path in ("/", "/overview", "/workflow?id=none"):
        assert "The ledger is in quarantine" in (await ada.get(path)).text


async def test_the_demo_has_live_work_and_leaves_nothing_behind(tmp_path):
    scratch, nowhere = tmp_path / "scratch", "postgresql://127.0.0.1:1/none"
    scratch.mkdir()
    env = {**os.environ, "TMPDIR": str(scratch), "ONCEWARD_DATABASE_URL": nowhere}
    command = [sys.executable, "-m", "onceward", "demo", "--console", "--json"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as demo:
        try:
            told = json.loads(await asyncio.to_thread(demo.stdout.readline))
            (pid_file,) = scratch.glob("**/postmaster.pid")
            database = psutil.Process(int(pid_file.read_text().split()[0]))
            async with visiting(told["url"].removesuffix("/console/")) as site:
                site.passwords[told["name"]] = told["password"]
                client = await site.client(told["name"])
                listed = words(await client.get("/workflows"))
                for row in ("claim:1043 held", "1044 residue", "1046 committed", "1047 aborted"):
                    assert row in listed
                assert "1041" in told["mailed"] and "1045" not in told["mailed"]

                page = await site.page(told["name"])
                await page.goto(f"{site.url}/workflow?id=book:1045")
                await page.get_by_role("link", name="Open in the inbox").click()
                await page.get_by_role("button", name="It did not").click()

                async def finished():
                    return "book:1045 committed" in words(await client.get("/workflows"))

                await until(finished)
        finally:
            demo.send_signal(signal.SIGINT)
            assert demo.wait(60) == 0
    await until(lambda: not database.is_running() or database.status() == psutil.STATUS_ZOMBIE)
    assert not list(scratch.iterdir()) and not os.path.exists(os.environ["ONCEWARD_HOME"])
