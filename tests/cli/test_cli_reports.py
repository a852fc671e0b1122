"""What `show`, `list`, `holds` and `verify` tell of resources, parts and dependencies."""

import pytest
from support.commands import report, run, spoil
from support.shop import Provider, held, tool
from support.waiting import reaches

import onceward as ow


async def page(*arguments, **options):
    """The text, however it was wrapped."""
    return " ".join((await run(*arguments, **options)).stdout.split())


class Shelf:
    """The first workflow takes the shelf, and is then held with it."""

    def __init__(self, app, *faults):
        self.stock = Provider(*faults)
        self.put = tool(app, "put", self.stock, resource="shelf", wait=0.1)

        @app.workflow(key="order")
        async def fill(order: str) -> None:
            await self.put(order)

        self.fill = fill


async def test_show_names_who_holds_a_resource_and_who_waits(app):
    shelf = Shelf(app, "lose_reply")
    unknown = (await held(shelf.fill("a"))).effect_id
    await held(shelf.fill("b"))
    bare = (await held(shelf.put("c"))).effect_id

    for id in ("fill:b", bare):
        assert (await report("show", id))["resources"] == [
            {"name": "shelf", "held_by": ["fill:a"], "waiting": ["fill:b", bare]}
        ]
    assert "resource shelf held by fill:a awaited by fill:b" in await page("show", "fill:b")
    assert sorted(h["kind"] for h in await report("holds")) == ["resource", "resource", "unknown"]
    assert "held (resource) workflow fill:b" in await page("holds")
    assert {r["id"]: r["state"] for r in await report("list")} == dict.fromkeys(
        ("fill:a", "fill:b", bare), "held"
    )

    await run("resolve", unknown, "--happened")
    await reaches(app, bare, "committed")
    assert shelf.stock.acts == ["a", "b", "c"]
    assert "shelf (free)" in await page("show", "fill:b")


async def test_a_queue_goes_on_after_the_index_was_emptied(ledger):
    async with ow.App("shop") as app:
        shelf = Shelf(app, "lose_reply")
        unknown = (await held(shelf.fill("a"))).effect_id
        await held(shelf.fill("b"))
        bare = (await held(shelf.put("c"))).effect_id
    await run("resolve", unknown, "--happened")
    ledger.sql("TRUNCATE onceward.streams")

    rebuilt = await report("verify", "--reindex")

    assert rebuilt["reindexed"] == rebuilt["streams"] == 5
    app = ow.App("shop")
    shelf = Shelf(app)
    async with app:
        await reaches(app, bare, "committed")
    assert shelf.stock.acts == ["b", "c"]


async def test_a_bad_record_of_a_resource_is_named(ledger):
    async with ow.App("shop") as app:
        await Shelf(app).fill("a")
    ((stream,),) = ledger.sql("SELECT stream FROM onceward.streams WHERE stream LIKE 'resource:%'")
    spoil(ledger, stream, 2)
    fault = f"record 2 of {stream}: its seal does not match"

    assert (await report("verify", exits=1))["faults"] == [{"stream": stream, "fault": fault}]
    assert (await report("show", "fill:a", exits=1))["faults"] == [fault]
    assert [hold["kind"] for hold in await report("holds")] == ["bad_seal"]
    assert fault in (await run("export", exits=1)).stderr


async def test_show_tells_of_branches_and_nested_workflows(app):
    book = tool(app, "book", Provider(), undo=Provider())
    mail = tool(app, "mail", Provider("lose_reply"), wait=0.1)

    @app.workflow(key="order")
    async def invite(order: str) -> None:
        await mail(order)

    @app.workflow(key="order")
    async def plan(order: str) -> None:
        await app.speculate(lambda: book("north"), lambda: book("south"), choose=lambda r: r[1])
        await invite(order)

    id = (await held(plan("7"))).effect_id

    outer, inner = await report("show", "plan:7"), await report("show", "invite:7")
    assert [(p["part"], p["kind"], p["workflow_id"], p["state"]) for p in outer["parts"]] == [
        ("1", "speculation", None, "returned"),
        ("1.1", "branch", None, "discarded"),
        ("1.2", "branch", None, "won"),
        ("2", "nested workflow", "invite:7", "open"),
    ]
    assert {e["key"]: (e["parts"], e["state"]) for e in outer["effects"]} == {
        "north": (["1.1"], "undone"),
        "south": (["1.2"], "confirmed"),
        "7": (["2"], "unknown"),
    }
    assert "1.1 branch: discarded (another branch won)" in await page("show", "plan:7")
    assert (inner["part_of"], inner["parts"]) == ("plan:7", [])
    assert [e["id"] for e in inner["effects"]] == [h["effect_id"] for h in inner["holds"]] == [id]
    assert "part of plan:7" in await page("show", "invite:7")
    assert "Abort that one" in (await run("resolve", "invite:7", "--abort", exits=1)).stderr

    await run("resolve", id, "--happened")
    await reaches(app, "plan:7", "committed")
    assert (await report("verify", "--reindex"))["ok"]
    listed = {row["id"]: row["state"] for row in await report("list")}
    assert listed == {"plan:7": "committed", "invite:7": "committed"}


async def test_show_and_holds_name_what_a_commit_waits_for(app):
    mail = tool(app, "mail", Provider(), approval=True)
    async with app.begin("draft") as draft:
        await mail.on_commit("8")
        draft.suspend()

    @app.workflow(key="order", require=["speculation-safe"])
    async def announce(order: str) -> None:
        await app.depend_on("draft", wait=0.1)
        await mail.on_commit(order)

    await held(announce("7"))

    shown = await report("show", "announce:7")
    assert [item["workflow_id"] for item in shown["depends_on"]] == ["draft"]
    assert [(item["tool"], item["key"]) for item in shown["staged"]] == [("mail", "7")]
    text = await page("show", "announce:7")
    for words in ("requires speculation-safe", "depends on draft", "asked for at the commit"):
        assert words in text
    assert "held (dependency) workflow announce:7" in await page("holds")


async def test_show_tells_of_reservations_and_of_an_undo_that_did_not_work(app):
    @app.tool(key="order", expires_in=900)
    async def reserve(order: str) -> str:
        return "seat 4"

    reserve.confirm(lambda result: None)
    reserve.cancel(name="release")(lambda result: None).verify(lambda result: False)

    @app.workflow(key="order")
    async def travel(order: str) -> None:
        await reserve(order)
        if order == "bad":
            raise ValueError("no hotel")

    await travel("good")
    with pytest.raises(ow.Aborted):
        await travel("bad")

    good, bad = await report("show", "travel:good"), await report("show", "travel:bad")
    assert [effect["tool"] for effect in good["effects"]] == ["reserve", "reserve.confirm"]
    (seat,) = bad["effects"]
    assert (bad["state"], seat["undo"]["verified"]) == ("residue", False)
    assert seat["expires"] > seat["attempts"][0]["started"]
    text = await page("show", "travel:bad")
    assert "verified what it undoes still stands" in text and "expires_in=900s" in text
