"""The ways in which programs call: plain and async, across loops, threads and processes."""

import asyncio
import contextvars
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from support.shop import Provider, tool
from support.waiting import reaches

import onceward as ow
from onceward._ledger.embedded import Cluster


def test_plain_tools_workflows_and_blocks(ledger):
    bank, refunds, mail = Provider("lose_reply"), Provider(), Provider()
    app = ow.App("shop")

    @app.tool(key="order", settles_in=0)
    def charge(order: str) -> dict:
        return bank.send(order)

    charge.lookup(lambda order: bank.find())
    charge.undo(name="refund")(lambda result, order: refunds.send(result))

    @app.tool(key="order")
    def send(order: str) -> None:
        mail.send(order)

    @app.workflow(key="order")
    def book(order: str) -> dict:
        send.on_commit(order)
        return charge(order)

    with app, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(book, ["7"] * 8)) == [{"receipt": 1}] * 8
        with pytest.raises(ValueError), app.begin("chat"):
            charge("8")
            raise ValueError
        with psycopg.connect(ledger.url) as tx:
            book.start("9", tx=tx)
        asyncio.run(reaches(app, "book:9", "committed"))

    assert (bank.acts, refunds.acts, mail.acts) == (["7", "8", "9"], [{"receipt": 2}], ["7", "9"])


async def test_a_plain_tool_with_an_async_lookup_in_an_async_workflow(app):
    bank = Provider("lose_reply")

    @app.tool(key="order", wait=20)
    def charge(order: str) -> dict:
        return bank.send(order)

    @charge.lookup
    async def find(order):
        return bank.find()

    @app.workflow
    async def book():
        return charge("7")

    assert await book() == {"receipt": 1}


def test_one_app_serves_one_event_loop_after_another(ledger):
    bank = Provider()
    with ow.App("shop") as app:
        charge = tool(app, "charge", bank)
        for order in "787":
            asyncio.run(charge(order))
    assert bank.acts == ["7", "8"]


def test_a_workflow_outlives_the_event_loop_that_began_it(ledger):
    bank, runs = Provider(), []
    with ow.App("shop") as app:
        charge = tool(app, "charge", bank)

        @app.workflow(key="order")
        async def book(order: str):
            await charge(order)
            runs.append(order)
            if len(runs) == 1:
                await asyncio.Event().wait()

        async def leave_early():
            booking = asyncio.create_task(book("7"))
            while not runs and not booking.done():
                await asyncio.sleep(0.01)

        asyncio.run(leave_early())
        asyncio.run(reaches(app, "book:7", "committed"))
    assert bank.acts == ["7"]


async def test_a_tool_runs_on_its_callers_loop_with_its_context(app):
    request = contextvars.ContextVar("request")

    @app.tool
    async def look_around():
        return [request.get(), id(asyncio.get_running_loop())]

    request.set("r1")
    assert await look_around() == ["r1", id(asyncio.get_running_loop())]
    with pytest.raises(ow.Invalid):
        ow.current()


async def test_the_runtime_keeps_nothing_of_its_callers_context(app):
    request = contextvars.ContextVar("request", default=None)
    request.set("what a long timer would keep in memory")

    async def look(worker):
        return request.get()

    assert [await app._host().ask(look) for _ in range(5)] == [None] * 5


async def test_stopping_waits_for_a_call_in_flight_and_records_it(ledger):
    bank, started = Provider(), asyncio.Event()
    app = ow.App("shop")

    @app.tool(key="order")
    async def charge(order: str):
        started.set()
        await asyncio.sleep(0.5)
        return bank.send(order)

    async with app:
        call = asyncio.create_task(charge("7"))
        await started.wait()
    assert await call == {"receipt": 1}
    async with app:
        assert await charge("7") == {"receipt": 1}


SCRIPT = """
    import asyncio, os, sys
    import onceward as ow

    app = ow.App("shop", embedded=True)

    @app.tool(key="order")
    def charge(order: str) -> int:
        with open(sys.argv[1], "a") as records:
            records.write(order + "\\n")
        return os.getpid()

    first = charge("7")
    if child := os.fork():
        os.waitpid(child, 0)
        print(first, charge("8") == child)
    else:
        charge("8")
        sys.exit()
"""


def test_a_script_on_the_embedded_database_starts_itself_forks_and_leaves_no_server(tmp_path):
    (tmp_path / "project").mkdir()
    script, records = tmp_path / "project" / "shop.py", tmp_path / "records"
    script.write_text(textwrap.dedent(SCRIPT))

    def run():
        command = [sys.executable, "-W", "ignore:This process", script, records]
        done = subprocess.run(command, capture_output=True, text=True, cwd=script.parent)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    first, second = run(), run()
    assert (first[1], second[0]) == ("True", first[0])
    assert records.read_text() == "7\n8\n"
    assert not Cluster(os.path.join(os.environ["ONCEWARD_HOME"], "postgres")).is_running()


def test_plain_calls_reuse_a_thread_which_ends_once_it_is_idle(ledger):
    app, threads = ow.App("shop"), []

    @app.tool(key="order")
    def mail(order: int) -> None:
        threads.append(threading.current_thread())

    with app:
        for order in range(20):
            mail(order)
        threads[-1].join(30)
        assert not threads[-1].is_alive()
        mail(20)
    assert (len(threads), len(set(threads)) < 20) == (21, True)
