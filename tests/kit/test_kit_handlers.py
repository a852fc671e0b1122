"""Handlers that change what they are given, meet passing trouble, or never end."""

import asyncio
import json
import threading
from typing import Any

import psycopg
import pytest
from fastapi import HTTPException, Response
from psycopg.rows import dict_row
from support import kit_server
from support.kit_callers import Bench, acts, calling, sql
from support.kit_callers import protocol as protocol
from support.kit_callers import url as url
from support.waiting import until

import onceward as ow
from onceward import kit

ACT = kit_server.ACT
RAISE = "DO $$ BEGIN RAISE SQLSTATE '{}'; END $$"


async def test_a_handler_that_changes_its_arguments_changes_no_record(protocol, url):
    bench, given, troubles = Bench(protocol, url, wait=30), [], ["40001"]

    @bench.write
    def pack(tx, order: dict[str, Any]) -> None:
        tx.execute(ACT, [order["items"].pop(), ""])
        if troubles:
            tx.execute(RAISE.format(troubles.pop()))

    @pack.undo
    def unpack(result, tx, order):
        given.append(order)

    async with calling(bench.served) as c:
        for _ in range(2):
            assert (await c.send("pack", "k", order={"items": ["a", "b"]}))[0] == "confirmed"
        await c.follow("pack", "undo", "u", "k")
    assert (acts(url), given) == (["b"], [{"items": ["a", "b"]}])


@pytest.mark.parametrize("wrapper", [None, RuntimeError, ExceptionGroup])
async def test_passing_trouble_in_the_database_is_not_stored(url, wrapper):
    bench, troubles = Bench("http", url, wait=0), []

    @bench.write
    def add(tx) -> None:
        tx.execute(ACT, ["add", ""])
        try:
            if troubles:
                tx.execute(RAISE.format(troubles.pop()))
        except psycopg.Error as error:
            if wrapper is ExceptionGroup:
                raise ExceptionGroup("tasks", [error]) from None
            if wrapper:
                raise wrapper from error
            raise

    passing = ["40001", "40P01", "55P03", "53100", "53200", "57014", "58030"]
    async with calling(bench.served) as c:
        for state in passing:
            troubles.append(state)
            assert [(await c.send("add", state))[0] for _ in "12"] == ["not_sent", "confirmed"]
        troubles.append("23505")
        assert [(await c.send("add", "k"))[0] for _ in "12"] == ["refused for good"] * 2
    assert acts(url) == ["add"] * len(passing)


async def test_a_handler_may_refuse_what_is_locked(url):
    bench = Bench("http", url)

    @bench.write
    def add(tx) -> None:
        try:
            tx.execute(RAISE.format("55P03"))
        except psycopg.Error as error:
            raise ow.Refused("Someone else has it.") from error

    async with calling(bench.served) as c:
        assert (await c.send("add", "k"))[0] == "refused for good"


async def test_a_handlers_settings_do_not_reach_the_next_call(url):
    bench = Bench("http", url)

    @bench.write
    def enter(tx) -> None:
        tx.row_factory = dict_row
        tx.execute("SET app.tenant = 'first'; SET ROLE pg_monitor")

    @bench.write
    def look(tx) -> str:
        return tx.execute("SELECT coalesce(current_setting('app.tenant', true), '')").fetchone()[0]

    async with calling(bench.served) as c:
        assert (await c.send("enter", "k"))[0] == "confirmed"
        seen, reply = await c.send("look", "k")
    assert (seen, reply["json"]) == ("confirmed", "")


async def test_a_plain_handler_that_keeps_busy_is_stopped(url):
    bench, over = Bench("http", url, timeout=0.5, wait=30), threading.Event()

    @bench.write
    def loops(tx) -> None:
        while not over.wait(0.01):
            tx.execute(ACT, ["loops", ""])

    async with calling(bench.served) as c:
        try:
            assert (await asyncio.wait_for(c.send("loops", "k"), 15))[0] == "refused for good"
        finally:
            over.set()
    assert acts(url) == []


async def test_a_handler_that_awaits_something_cancelled_has_failed(protocol, url):
    bench = Bench(protocol, url)

    @bench.write
    async def waits(tx) -> None:
        await tx.execute(ACT, ["waits", ""])
        (lost := asyncio.Future()).cancel()
        await lost

    async with calling(bench.served) as c:
        sending = asyncio.create_task(c.send("waits", "k"))
        await asyncio.wait([sending], timeout=15)
        assert not sending.cancelled() and sending.result()[0] == "refused for good"
    assert acts(url) == []


@pytest.mark.parametrize("trouble", ["hangs", "cut"])
async def test_one_bad_cancel_keeps_no_other_reservation(url, trouble):
    bench, over = Bench("http", url, timeout=1, wait=0), threading.Event()
    seat = bench.write(kit_server.hold_seat, expires_in=900)
    seat.confirm(kit_server.sell_seat)

    @seat.cancel
    def free(result, tx, seat):
        if seat == "bad" and trouble == "cut":
            tx.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        if seat == "bad":
            over.wait()
        kit_server.free_seat(result, tx, seat)

    async def freed():
        sql(url, "UPDATE onceward_kit.calls SET expires_at = created_at, due_at = created_at")
        return sql(url, "SELECT seat FROM seats") == [("bad",)]

    async with calling(bench.served) as c:
        for name in ("bad", "good"):
            await c.send("hold_seat", name, seat=name)
        try:
            await until(freed, 15)
        finally:
            over.set()


async def test_arguments_that_cannot_be_kept_are_turned_away(url):
    bench = Bench("http", url)

    @bench.write
    def echo(tx, value: Any) -> None:
        raise ow.Refused(f"Not {value}.")

    headers = {"Idempotency-Key": "k", "Content-Type": "application/json"}
    async with calling(bench.served) as c:
        for body in (b'{"value": 1e999}', b'{"value": "\\ud800"}'):
            reply = await c.client.post("/echo", content=body, headers=headers)
            assert (reply.status_code, reply.json()["onceward"]) == (400, "rejected")
    async with calling(kit_server.build("mcp", url)) as c:
        for text in ("x" * (5 << 20), json.loads("[" * 120 + "]" * 120)):
            assert (await c.send("add_note", "k", text=text))[0] == "refused"
    assert sql(url, "SELECT key FROM onceward_kit.calls") == []


async def test_a_reply_that_cannot_be_sent_is_a_failure(url):
    bench = Bench("http", url)

    @bench.write
    def move(tx, how: str):
        tx.execute(ACT, [how, ""])
        if how == "header":
            return Response(headers={"Location": "/a\r\nX-More: 1"})
        if how == "odd":
            return Response(b'"\\ud800"')
        raise HTTPException(400, *{"detail": [object()], "raised": ["No.", {"X-To": "☃"}]}[how])

    async with calling(bench.served) as c:
        for how in ("header", "detail", "raised"):
            assert (await c.send("move", how, how=how))[0] == "refused for good"
        await c.send("move", "odd", how="odd")
        assert (await c.find("move", "void", "odd"))[0] == "confirmed"
    assert acts(url) == ["odd"]


async def test_a_wide_route_does_not_take_the_undo(url):
    service = kit.Service(kit.Barrier("shop", url), caller=lambda _: "anyone")
    service.write("POST", "/{text:path}")(kit_server.add_note).undo(kit_server.remove_note)
    async with calling(service) as c:
        await c.send("add_note", "k", text="hi")
        assert (await c.follow("add_note", "undo", "u", "k"))[0] == "confirmed"
    assert acts(url) == ["add_note", "remove_note"]


async def test_an_mcp_error_that_is_not_the_kits_asks_for_the_status(url):
    async def audit(context, call_next):
        result = await call_next(context)
        if context.method == "tools/call" and context.params["name"] == "add_note":
            return {**result, "isError": True}
        return result

    server = kit.Server(kit.Barrier("shop", url), middleware=[audit], log_level=None)
    server.write()(kit_server.add_note)
    async with calling(server) as c:
        assert (await c.send("add_note", "k", text="hi"))[0] == "unknown"
        assert (await c.find("add_note", "void", "k"))[0] == "confirmed"


async def test_an_mcp_caller_with_an_empty_name_is_turned_away(url):
    server = kit.Server(kit.Barrier("shop", url), caller=lambda _: "", log_level=None)
    server.write()(kit_server.add_note).undo(kit_server.remove_note)
    async with calling(server) as c:
        assert (await c.send("add_note", "k", text="hi"))[0] == "refused"
        assert (await c.follow("add_note", "undo", "ku", "k"))[0] == "not_sent"
    assert acts(url) == []
