"""Workflows served as tools."""

import asyncio
import contextlib
import threading

import pytest
from mcp import Client
from support import gateways
from support.kit_callers import Bench, calling, sql
from support.kit_callers import protocol as protocol
from support.kit_callers import url as url
from support.waiting import reaches, until

import onceward as ow


class Agency:
    """The order's name says how its workflow goes."""

    def __init__(self, app):
        self.world, self.go = [], threading.Event()

        @app.tool(key="order")
        async def reserve(order: str) -> int:
            self.world.append(f"reserve {order}")
            return 12

        @reserve.undo
        async def release(result, order):
            self.world.append(f"release {order}")

        @app.tool(key="order", wait=0)
        async def mail(order: str) -> None:
            self.world.append(f"mail {order}")
            if order == "held":
                raise ConnectionError

        @app.workflow(key="order")
        async def book(order: str, guests: int = 2) -> dict[str, int]:
            """Books a table."""
            table = await reserve(order)
            await until(lambda: order != "slow" or self.go.is_set())
            if order in ("held", "residue"):
                await mail(order)
            if order in ("aborted", "residue"):
                raise ow.Refused("The kitchen is closed.")
            return {"table": table}

        self.book = book


@contextlib.asynccontextmanager
async def serving(protocol, url, app):
    agency, bench = Agency(app), Bench(protocol, url, wait=0.1)
    bench.workflow(agency.book)
    async with calling(bench.served) as agency.caller:
        yield agency


async def ended(c, key, **arguments):
    async def outcome():
        sent = await c.send("book", key, **arguments)
        return sent if sent[0] not in ("pending", "unknown") else None

    return await until(outcome)


async def told(c, key, outcome):
    """While the sweep is looking at a workflow, a status and a void just say that it is pending."""
    for hook in ("barrier_status", "barrier_void"):
        while (said := (await c.data(hook, tool="book", key=key))["outcome"]) == "pending":
            await asyncio.sleep(0.02)
        assert said == outcome


async def test_a_repeat_joins_the_run_and_a_void_stops_no_run(protocol, url, app):
    async with serving(protocol, url, app) as served:
        c = served.caller
        assert (await c.find("book", "void", "barred"))[0] == "absent"
        assert (await c.send("book", "barred", order="never"))[0] == "refused for good"

        first = await asyncio.gather(
            *(c.send("book", key, order="slow") for key in ("k", "k", "k2"))
        )
        assert {seen for seen, _ in first} <= {"pending", "unknown"}
        await until(lambda: served.world)
        assert [(await c.find("book", hook, "k"))[0] for hook in ("lookup", "void")] == [
            "pending"
        ] * 2
        assert (await c.send("book", "k", order="other"))[0] == "refused"
        seen, clash = await ended(c, "k3", order="slow", guests=9)
        assert seen == "refused for good" and "guests" not in clash["text"]
        assert (await ended(c, "k4", order="x" * 600))[0] == "refused for good"
        assert (await ended(c, "k5", guests="many"))[0] == "refused for good"

        served.go.set()
        for key in ("k", "k2"):
            seen, reply = await ended(c, key, order="slow")
            assert (seen, reply["json"]) == ("confirmed", {"table": 12})
        assert (await c.find("book", "void", "k"))[1]["json"] == {"table": 12}
        assert served.world == ["reserve slow"]


async def test_status_and_void_tell_of_an_abort_a_residue_and_a_hold(protocol, url, app):
    async with serving(protocol, url, app) as served:
        c = served.caller
        seen, reply = await ended(c, "a", order="aborted")
        assert seen == "refused for good" and "The kitchen is closed" in reply["text"]
        await told(c, "a", "refused")

        seen, reply = await ended(c, "r", order="residue")
        assert seen == "partial" and "still stand: mail" in reply["text"]
        await told(c, "r", "residue")
        assert (await c.find("book", "void", "r"))[0] == "partial"

        await c.send("book", "h", order="held")
        await until(lambda: "mail held" in served.world)
        (hold,) = (await reaches(app, "book:held", "held")).holds
        await told(c, "h", "held")
        assert (await c.send("book", "h", order="held"))[0] == "pending"
        await app.resolve(hold.effect_id, happened=True, by="operator")
        assert (await ended(c, "h", order="held"))[0] == "confirmed"
        assert served.world == [
            *("reserve aborted", "release aborted"),
            *("reserve residue", "mail residue", "release residue"),
            *("reserve held", "mail held"),
        ]


async def test_a_call_that_was_taken_in_runs_though_nobody_comes_back(url, app):
    done, bench = [], Bench("http", url, wait=0)

    @app.workflow(key="order")
    def plain(order: str) -> None:
        done.append(order)

    bench.workflow(plain)
    async with calling(bench.served) as c:
        # With no time to wait, it stops where a server that is killed after its first commit does.
        assert (await c.send("plain", "k", order="7"))[0] == "pending"
        assert done == []

        async def swept():
            sql(url, "UPDATE onceward_kit.calls SET due_at = now() WHERE outcome = 'started'")
            await bench.barrier.sweep()
            return sql(url, "SELECT outcome FROM onceward_kit.calls") == [("done",)]

        await until(swept)
    assert done == ["7"]


async def test_a_call_is_not_taken_in_without_a_ledger(url):
    bench = Bench("http", url, wait=0.1)
    bench.workflow(Agency(ow.App("shop")).book)
    async with calling(bench.served) as c:
        assert (await c.send("book", "k", order="7"))[0] == "not_sent"
        assert (await c.find("book", "void", "k"))[0] == "absent"


async def test_a_key_is_not_given_the_outcome_of_a_retry_with_other_arguments(url, app):
    bench = Bench("http", url, wait=0.1)

    @app.tool()
    async def mail(guests: int) -> None: ...

    @app.workflow(key="order")
    async def book(order: str, guests: int) -> int:
        await mail(guests)
        if guests > 8:
            raise ow.Refused("Too many.")
        return guests

    bench.workflow(book)
    async with calling(bench.served) as c:
        assert (await ended(c, "k", order="7", guests=9))[0] == "partial"
        assert await book.retry("7", 2) == 2
        assert (await ended(c, "k", order="7", guests=9))[0] == "partial"
        assert (await ended(c, "new", order="7", guests=2))[1]["json"] == 2


async def test_a_result_that_was_not_kept_is_not_given_as_null(url, app):
    bench = Bench("http", url, wait=0.1)

    @app.workflow(key="order")
    async def book(order: str):
        return object()

    bench.workflow(book)
    async with calling(bench.served) as c:
        seen, reply = await ended(c, "k", order="7")
    assert seen == "confirmed" and "its result cannot be sent" in reply["text"]


@pytest.mark.slow
async def test_a_served_workflow_is_reported_through_the_gateway(ledger, url, tmp_path):
    server = gateways.fixture("kit_agency", url, ledger.url)
    env = {"ONCEWARD_KEY_FILE": str(ledger.key_file), "KIT_FAULTS": str(tmp_path)}
    entry = {"command": server[0], "args": server[1:], "env": env | gateways.PYTHON_PATH}
    config = gateways.config_file(tmp_path, {"agency": entry})
    (tmp_path / "killed").touch()

    async with Client(gateways.over_stdio("--config", config)) as client:
        (name,) = [t.name for t in (await client.list_tools()).tools if "book" in t.name]

        async def book(order):
            return await client.session.call_tool(name, {"order": order})

        for order in ("quick", "slow", "killed", "quick"):
            result = await book(order)
            assert result.structured_content == {"table": 12}, result
        assert not (tmp_path / "killed").exists()
        result = await book("aborted")
        assert result.is_error and "The kitchen is closed" in result.content[0].text
        async with ow.App("mcp") as operator:
            assert await operator.holds() == []
        result = await book("residue")
        assert result.is_error and result.meta["onceward/state"] == "held"
        assert "Only part of" in result.content[0].text
    assert sql(url, "SELECT tool || ' ' || what FROM acts ORDER BY id") == [
        (act,)
        for act in (
            *("reserve quick", "reserve slow", "reserve killed"),
            *("reserve aborted", "release aborted"),
            *("reserve residue", "mail residue", "release residue"),
        )
    ]
