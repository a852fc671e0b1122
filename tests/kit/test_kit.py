"""The barrier over both protocols, judged by its own contract and by the tool's own rows."""

import asyncio
import threading

import psycopg
import pytest
from pydantic import BaseModel
from support import kit_server
from support.kit_callers import Bench, acts, calling, sql
from support.kit_callers import protocol as protocol
from support.kit_callers import url as url
from support.waiting import until

import onceward as ow

ACT = kit_server.ACT


def sandbox(protocol, url, **options):
    return calling(kit_server.build(protocol, url, wait=30, **options))


async def test_a_key_takes_effect_once_and_keeps_its_result(protocol, url):
    async with sandbox(protocol, url) as c:
        assert await c.find("add_note", "lookup", "k") == ("absent", None)
        sent = await asyncio.gather(*(c.send("add_note", "k", text="hi") for _ in range(20)))
        seen, first = sent[0]
        assert (seen, first["json"]) == ("confirmed", {"id": 1, "text": "hi"})
        assert all(other == sent[0] for other in sent)
        assert (await c.send("add_note", "k", text="other"))[0] == "refused"
        assert await c.data("count") == {"notes": 1, "held": 0, "sold": 0}
    async with sandbox(protocol, url) as c:
        assert await c.send("add_note", "k", text="hi") == sent[0]
        for hook in ("lookup", "void"):
            seen, found = await c.find("add_note", hook, "k")
            assert seen == "confirmed"
            assert all(found[part] == first[part] for part in ("content", "json", "isError"))
    assert acts(url) == ["add_note"]


@pytest.mark.parametrize("arguments", [{"text": "refuse"}, {"text": "crash"}, {"text": [7]}, {}])
async def test_an_error_proves_that_nothing_happened_and_is_stored(protocol, url, arguments):
    async with sandbox(protocol, url) as c:
        seen, first = await c.send("add_note", "k", **arguments)
        assert seen == "refused for good"
        assert "secret" not in first["text"]
        assert await c.send("add_note", "k", **arguments) == (seen, first)
        assert (await c.send("add_note", "k", text="fine"))[0] == "refused"
        for hook in ("lookup", "void"):
            seen, found = await c.find("add_note", hook, "k")
            assert (seen, found["text"], found["isError"]) == (
                "refused for good",
                first["text"],
                True,
            )
    assert acts(url) == []
    assert sql(url, "SELECT last_value FROM acts_id_seq") == [(1,)], "the handler ran again"


async def test_a_void_bars_the_late_original(protocol, url):
    async with sandbox(protocol, url) as c:
        assert await c.find("add_note", "void", "k") == ("absent", None)
        assert (await c.send("add_note", "k", text="late"))[0] == "refused for good"
        assert await c.find("add_note", "lookup", "k") == ("absent", None)
    assert acts(url) == []


async def test_of_a_write_and_its_void_exactly_one_wins(protocol, url):
    async def race(n):
        async def void():
            await asyncio.sleep(n % 4 * 0.002)
            return await c.find("add_note", "void", f"k{n}")

        voided, sent = await asyncio.gather(void(), c.send("add_note", f"k{n}", text=f"{n}"))
        return voided[0], sent[0], len(sql(url, "SELECT FROM notes WHERE text = %s", [f"{n}"]))

    async with sandbox(protocol, url) as c:
        endings = {await race(n) for n in range(20)}
    assert endings <= {("confirmed", "confirmed", 1), ("absent", "refused for good", 0)}


async def test_an_undo_runs_once(protocol, url):
    async with sandbox(protocol, url) as c:
        await c.send("add_note", "k", text="hi")
        undos = await asyncio.gather(
            *(c.follow("add_note", "undo", f"u{n % 3}", "k") for n in range(9))
        )
        assert {seen for seen, _ in undos} == {"confirmed"}
        assert (await c.find("add_note", "lookup", "u0", "undo"))[0] == "confirmed"
        assert (await c.send("add_note", "k", text="hi"))[0] == "confirmed"
        assert (await c.data("barrier_status", tool="add_note", key="k"))["fate"] == "undone"
        assert (await c.data("count"))["notes"] == 0

        assert (await c.follow("add_note", "undo", "u4", "never"))[0] == "refused for good"
        assert (await c.send("add_note", "never", text="late"))[0] == "refused for good"
        assert (await c.follow("add_note", "undo", "u5", None))[0] == "refused for good"
    assert acts(url) == ["add_note", "remove_note"]


async def test_a_reservation_ends_one_way(protocol, url):
    async def ends(seat, *roles):
        return [
            (await c.follow("hold_seat", r, f"{seat}{n}", seat))[0] for n, r in enumerate(roles)
        ]

    async with sandbox(protocol, url) as c:
        for seat in "ab":
            assert (await c.send("hold_seat", seat, seat=seat))[0] == "confirmed"
        yes, no = "confirmed", "refused for good"
        assert await ends("a", "confirm", "confirm", "cancel") == [yes, yes, no]
        assert await ends("b", "cancel", "cancel", "confirm") == [yes, yes, no]
        assert await ends("c", "cancel", "confirm") == [yes, no]
        assert (await c.send("hold_seat", "c", seat="c"))[0] == no
        assert await c.data("count") == {"notes": 0, "held": 0, "sold": 1}
    assert acts(url) == ["hold_seat", "hold_seat", "sell_seat", "free_seat"]


async def test_a_reservation_expires_by_itself_also_after_a_restart(protocol, url):
    async with sandbox(protocol, url, expires_in=0.001) as c:
        await c.send("hold_seat", "k", seat="a")
        assert (await c.follow("hold_seat", "confirm", "c", "k"))[0] == "refused for good"
    async with sandbox(protocol, url) as c:
        await until(lambda: not sql(url, "SELECT FROM seats"))
        assert (await c.follow("hold_seat", "cancel", "x", "k"))[0] == "confirmed"
        assert (await c.data("barrier_status", tool="hold_seat", key="k"))["fate"] == "expired"
    assert acts(url) == ["hold_seat", "free_seat"]


async def test_a_cancel_that_fails_at_expiry_is_tried_again(url, caplog):
    bench, broken = Bench("http", url), [True]
    seat = bench.write(kit_server.hold_seat, expires_in=0.001)
    seat.confirm(kit_server.sell_seat)

    @seat.cancel
    def free(result, tx, seat):
        kit_server.free_seat(result, tx, seat)
        if broken:
            raise RuntimeError("jammed")

    async with calling(bench.served) as c:
        await c.send("hold_seat", "k", seat="a")
        await until(lambda: "jammed" in caplog.text)
        assert acts(url) == ["hold_seat"]
        broken.clear()
        sql(url, "UPDATE onceward_kit.calls SET due_at = now()")
        await until(lambda: acts(url) == ["hold_seat", "free_seat"])


async def test_pruning_drops_replies_and_forgets_no_outcome(protocol, url):
    served = kit_server.build(protocol, url, dedupes_for=3600)
    barrier = served._front.barrier

    async def after(seconds):
        sql(url, "UPDATE onceward_kit.calls SET due_at = due_at - %s * interval '1 s'", [seconds])
        await barrier.sweep()
        return sql(
            url,
            "SELECT key FROM onceward_kit.calls WHERE coalesce(reply, kept) IS NOT NULL ORDER BY 1",
        )

    async with calling(served) as c:
        assert c.contracts["add_note"].dedupes_for == 3600
        await c.send("add_note", "done", text="hi")
        await c.send("add_note", "no", text="refuse")
        await c.send("hold_seat", "open", seat="a")
        await c.find("add_note", "void", "void")
        assert await after(3500) == [("done",), ("no",), ("open",)]
        await after(100)

        async def pruned():  # perhaps by the server's own sweep, which may not have committed yet
            return await after(0) == [("open",)]

        await until(pruned)

        assert (await c.send("add_note", "done", text="hi"))[0] == "unknown"
        seen, found = await c.find("add_note", "void", "done")
        assert (seen, found["isError"]) == ("confirmed", False)
        assert (await c.find("add_note", "void", "no"))[0] == "refused for good"
        assert (await c.send("add_note", "void", text="late"))[0] == "refused for good"
        assert (await c.follow("add_note", "undo", "u", "done"))[0] == "refused for good"
        assert (await c.follow("hold_seat", "confirm", "c", "open"))[0] == "confirmed"
    assert acts(url) == ["add_note", "hold_seat", "sell_seat"]


async def test_a_repeat_is_told_that_the_first_is_running_even_if_its_caller_left(protocol, url):
    bench, entered, go = (
        Bench(protocol, url, wait=0.05, connections=2),
        asyncio.Event(),
        asyncio.Event(),
    )

    @bench.write
    async def slow(tx) -> int:
        await tx.execute(ACT, ["slow", ""])
        entered.set()
        await go.wait()
        return 7

    async with calling(bench.served) as c:
        first = asyncio.create_task(c.send("slow", "k"))
        await entered.wait()
        first.cancel()
        assert (await c.send("slow", "k"))[0] == "unknown"
        assert [(await c.find("slow", h, "k"))[0] for h in ("lookup", "void")] == ["pending"] * 2
        assert (await c.find("slow", "lookup", "another"))[0] == "absent"
        go.set()
        await until(lambda: acts(url))
        assert (await c.send("slow", "k"))[0] == "confirmed"
    assert acts(url) == ["slow"]


async def test_a_handler_cannot_commit_or_carry_on_outside_its_transaction(protocol, url):
    bench = Bench(protocol, url)
    sql(url, "CREATE TABLE late (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")

    @bench.write
    def rogue(tx, statement: str) -> None:
        tx.execute(ACT, ["before", ""])
        for step in (statement, "INSERT INTO acts (tool, what) VALUES ('after', '')"):
            try:
                tx.commit() if step == "commit()" else tx.execute(step)
            except psycopg.Error:
                if step == "commit()":
                    raise

    statements = [
        "commit()",
        "COMMIT",
        "ROLLBACK",
        "SELECT 1/0",
        "INSERT INTO late VALUES (1), (1)",
    ]
    async with calling(bench.served) as c:
        for n, statement in enumerate(statements):
            assert (await c.send("rogue", f"k{n}", statement=statement))[0] == "refused for good"
        assert acts(url) == []
        assert (await c.send("rogue", "fine", statement="SELECT 1"))[0] == "confirmed"
    assert acts(url) == ["before", "after"]


async def test_a_handler_that_outstays_its_time_is_refused_for_good(protocol, url):
    bench, go = Bench(protocol, url, timeout=1), threading.Event()

    @bench.write
    async def hangs(tx) -> None:
        await tx.execute(ACT, ["hangs", ""])
        await asyncio.Event().wait()

    @bench.write
    def sleeps(tx) -> None:
        tx.execute(ACT, ["sleeps", ""])
        go.wait()

    async with calling(bench.served) as c:
        sleeping = asyncio.create_task(c.send("sleeps", "k"))
        assert (await c.send("hangs", "k"))[0] == "refused for good"
        await until(lambda: sql(url, "SELECT FROM acts_id_seq WHERE last_value = 2"))
        await until(lambda: not sql(url, "SELECT FROM pg_locks WHERE relation = 'acts'::regclass"))
        go.set()
        assert (await sleeping)[0] == "refused for good"
    assert acts(url) == []


async def test_what_may_pass_is_not_stored(protocol, url):
    bench, troubles = Bench(protocol, url), ["busy", "cut"]

    @bench.write
    async def flaky(tx) -> None:
        await tx.execute(ACT, ["flaky", ""])
        match troubles and troubles.pop():
            case "cut":
                await tx.execute("SELECT pg_terminate_backend(pg_backend_pid())")
            case "busy":
                raise ow.NotSent("rate limited")

    async with calling(bench.served) as c:
        seen = [(await c.send("flaky", "k"))[0] for _ in range(3)]
    assert (seen, acts(url)) == (["not_sent", "not_sent", "confirmed"], ["flaky"])


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
async def test_it_keeps_the_isolation_level_of_the_database(url, empty_database, level):
    sql(url, f"ALTER DATABASE {empty_database} SET default_transaction_isolation = '{level}'")
    sql(url, "CREATE TABLE counter AS SELECT 0 AS n")
    bench = Bench("http", url, wait=30)

    @bench.write
    async def add(tx) -> int:
        (n,) = await (await tx.execute("SELECT n FROM counter")).fetchone()
        await tx.execute("UPDATE counter SET n = %s", [n + 1])
        return n

    async with calling(bench.served) as c:
        sent = await asyncio.gather(*(c.send("add", f"k{n % 6}") for n in range(24)))
    assert sorted(reply["json"] for _, reply in sent) == sorted([*range(6)] * 4)
    assert sql(url, "SELECT n FROM counter") == [(6,)]


class Parcel(BaseModel):
    grams: int


async def test_an_undo_gets_typed_values_and_can_refuse(protocol, url):
    bench, given = Bench(protocol, url), []

    @bench.write
    def ship(tx, parcel: Parcel, json: str = "\0") -> Parcel:
        tx.execute(ACT, ["ship", ""])
        return Parcel(grams=parcel.grams + 1)

    @ship.undo
    async def recall(result, tx, json, parcel):
        await tx.execute(ACT, ["recall", ""])
        given.append((result, parcel, json))
        if len(given) == 1:
            raise ow.Refused("It has left.")

    async with calling(bench.served) as c:
        await c.send("ship", "k", parcel={"grams": 5})
        assert (await c.follow("ship", "undo", "u1", "k"))[0] == "refused for good"
        assert (await c.follow("ship", "undo", "u2", "k"))[0] == "confirmed"
    assert given == [(Parcel(grams=6), Parcel(grams=5), "\0")] * 2
    assert acts(url) == ["ship", "recall"]


async def test_the_contract_marks_only_what_the_kit_enforces(protocol, url):
    async with sandbox(protocol, url) as c:
        shown = {name for name, contract in c.contracts.items() if not contract.hidden}
        note, seat = c.contracts["add_note"], c.contracts["hold_seat"]
    assert shown == {"add_note", "hold_seat", "count"}
    assert note.hook_tools() | seat.hook_tools() == c.contracts.keys() - shown
    assert note.parallel and c.contracts["count"].read_only
    basis = note.contract("add_note").basis()
    assert [basis[p] for p in ("dedupes_for", "lookup", "void")] == ["established"] * 3
    assert (basis["undo"], basis["settles_in"]) == ("assumed", "unknown")
    assert seat.contract("hold_seat").basis()["expires_in"] == "established"
