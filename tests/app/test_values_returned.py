"""A return value that shows that nothing was done, or that it failed, confirms nothing."""

import asyncio
import concurrent.futures
import contextlib
import http.client
import http.server
import inspect
import io
import sqlite3
import subprocess
import threading
from typing import Any

import aiohttp
import httpx
import httpx2
import pytest
import requests
import urllib3
from support.shop import Provider
from support.waiting import until

import onceward as ow
from onceward._app import replies
from onceward._app.values.codec import Codec
from onceward.client import _effect


async def post():
    raise AssertionError("nobody awaits this")


async def stream():
    yield


def failed_future():
    future = concurrent.futures.Future()
    future.set_exception(OSError("reset"))
    return future


NO_PROOF = [
    (post, "never awaited"),
    (lambda: {"sent": [post()]}, "never awaited"),
    (lambda: asyncio.get_running_loop().create_future(), "has not finished"),
    (concurrent.futures.Future, "has not finished"),
    (failed_future, "OSError: reset"),
    (lambda: (n for n in [1]), "lazy iterator"),
    (lambda: map(str, [1]), "lazy iterator"),
    (stream, "lazy iterator"),
    (lambda: httpx.Response(500), "status 500"),
    (lambda: httpx2.Response(402), "status 402"),
    (lambda: [httpx.Response(200), OSError("reset")], "OSError: reset"),
    (lambda: subprocess.CompletedProcess([], 3), "code 3"),
]


@pytest.mark.parametrize(("make", "cause"), NO_PROOF)
async def test_such_a_value_confirms_nothing_from_any_hook_or_a_remote_producer(make, cause):
    for hook in ("send", "lookup", "void", "quote"):
        reply = replies.of_value(hook, make(), Codec("The result", Any, 1000), None)
        assert reply.seen == "unknown" and cause in reply.note
    outcome = _effect._of_result(make())
    assert outcome["seen"] == "unknown" and cause in outcome["note"]


@pytest.fixture
async def app(ledger):
    """With no `wait`, a call that a short lease has kept from starting would be the hold."""
    async with ow.App("shop", lease=60) as app:
        yield app


async def test_the_effect_is_held_and_never_sent_again(app):
    for number, (make, cause) in enumerate(NO_PROOF):
        bank = Provider()

        @app.tool(name=f"pay{number}", key="order", wait=0, omit=["bank", "make"])
        async def pay(order: str, bank=bank, make=make):
            bank.send(order)
            return make()

        for _ in range(2):
            with pytest.raises(ow.Held, match=cause):
                await pay("7")
        assert bank.acts == ["7"]


async def test_the_error_response_of_each_http_client_is_held(app):
    class Down(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(self.path)
            self.send_response(503)
            self.send_header("Content-Length", "0")
            self.end_headers()

    posts = []
    with http.server.HTTPServer(("127.0.0.1", 0), Down) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"

        def by_the_standard_library():
            with contextlib.closing(http.client.HTTPConnection(*server.server_address)) as link:
                link.request("POST", "/")
                return link.getresponse()

        async def by_aiohttp():
            async with aiohttp.ClientSession() as session, session.post(url) as response:
                return response

        def by_requests():
            with requests.Session() as session:
                session.trust_env = False
                return session.post(url)

        def by_urllib3():
            return urllib3.request("POST", url, retries=False)

        for send in (by_the_standard_library, by_aiohttp, by_requests, by_urllib3):
            tool = app.tool(wait=0)(send)
            with pytest.raises(ow.Held, match="status 503"):
                await (tool() if send is by_aiohttp else asyncio.to_thread(tool))
        server.shutdown()
    assert len(posts) == 4


async def test_a_read_that_returns_an_error_response_gives_no_value(app):
    @app.tool(read_only=True)
    async def balance():
        return httpx.Response(503)

    with pytest.raises(ow.Error, match="status 503"):
        await balance()


async def test_an_undo_that_returns_an_error_response_has_not_undone_anything(app):
    bank = Provider()

    @app.tool
    async def charge():
        return bank.send("charge")

    @charge.undo(wait=0)
    async def refund(result):
        bank.send("refund")
        return httpx.Response(500)

    with pytest.raises((ValueError, ow.Held)):
        async with app.begin("chat"):
            await charge()
            raise ValueError("changed our mind")

    async def is_held_for_the_status():
        return any("status 500" in hold.reason for hold in await app.holds())

    await until(is_held_for_the_status)
    assert (await app.status("chat")).state == "held"
    assert bank.acts == ["charge", "refund"]


async def test_a_classifier_sees_the_response_first_but_none_vouches_for_no_error(app):
    @app.tool(key="status", wait=0)
    async def pay(status: int):
        return httpx.Response(status)

    @pay.classify
    def declined(response):
        if response.status_code == 402:
            raise ow.Refused("declined")

    assert (await pay(201)).status_code == 201
    with pytest.raises(ow.Refused, match="declined"):
        await pay(402)
    with pytest.raises(ow.Held, match="status 500"):
        await pay(500)


def test_the_coroutine_is_closed():
    coroutine = post()
    replies.of_value("verify", coroutine, Codec("The result", Any, 1000), None)
    assert inspect.getcoroutinestate(coroutine) == inspect.CORO_CLOSED


def test_what_shows_finished_work_still_confirms():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        done = subprocess.CompletedProcess([], 0)
        for value in (database.execute("SELECT 1"), io.BytesIO(), done, {"status": 500}):
            reply = replies.of_value("send", value, Codec("The result", Any, 1000), None)
            assert reply.seen == "confirmed"
