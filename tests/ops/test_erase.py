"""`onceward erase`, judged by all that the holder of the key can still read."""

import asyncio
import json
import subprocess
import sys

import pytest
from support.pruning import command, prune, report  # noqa: F401
from support.shop import held
from support.stored import everything_readable, stream_of
from support.waiting import reaches, until

import onceward as ow
from onceward._core.records.identity import ERASED
from onceward._ops.erase.text import Role, Text

ALICE, BOB = "alice@example.com", "bob@example.com"


class Shop:
    """All that it knows of a customer derives from their name, but has not their address in it."""

    def __init__(self, app):
        self.acts = acts = []

        @app.tool(key="order", secret="card", resource="account:{card_id}")
        async def charge(order: str, card: str, card_id: str) -> dict:
            acts.append(f"charge {order}")
            return {"receipt": f"receipt-{order}"}

        @charge.undo
        async def refund(result: dict, order: str) -> None:
            acts.append(f"refund {order}")

        @app.tool(key="text")
        async def mail(to: str, text: str) -> None:
            acts.append(f"mail {to}")

        @app.tool(key="sku")
        async def list_item(sku: str, title: str) -> str:
            acts.append(f"list {sku}")
            return title

        @app.step
        async def address(order: str) -> str:
            return f"street-{order}"

        @app.workflow(key="email")
        async def book(email: str, order: str, regret: bool = False) -> str:
            await list_item(
                "sku-1", "A title that is far longer than what a prune would keep of it"
            )
            await charge(order, f"card-{order}", f"id-{order}")
            if regret:
                raise ValueError(f"{order} is sold out")
            await app.send("audit", {"order": order}, key=order)
            await mail(email, f"It goes to {await address(order)}")
            return f"booked-{order}"

        @app.workflow(key="issue")
        async def newsletter(issue: int, readers: list[str]) -> None:
            for reader in readers:
                await mail(reader, f"Issue {issue} for {reader}")

        @app.workflow(key="email")
        async def ask(email: str) -> None:
            await mail(email, "Any news?")
            await app.receive("reply")

        @app.inbox("audit")
        async def audit(message): ...

        self.charge, self.mail, self.list_item = charge, mail, list_item
        self.book, self.newsletter, self.ask = book, newsletter, ask


@pytest.fixture
def shop(app):
    return Shop(app)


@pytest.fixture
def erase(ledger):
    async def erase(text, *more, exits=0):
        waiting = "SELECT FROM onceward.streams WHERE app ^@ 'bus:' AND state = 'waiting'"
        await until(lambda: not ledger.sql(waiting))
        return await report("erase", text, *more, "--database-url", ledger.owner_url, exits=exits)

    return erase


def kinds(items):
    return sorted((item["kind"], item["tool"] or "", item["whole"]) for item in items)


async def test_nothing_of_theirs_can_be_read_and_nothing_happens_again(
    app, ledger, shop, erase, tmp_path
):
    await shop.book(BOB, "bobs")
    await shop.book(ALICE, "alices")
    assert (await app.find(ALICE)).matches
    await command("checkpoint", checkpoint := tmp_path / "before.checkpoint")
    before, acts = everything_readable(ledger), list(shop.acts)

    shown = await erase(" Alice@Example.com")
    assert everything_readable(ledger).count("alice") == before.count("alice") > 0
    done = await erase(ALICE, "--apply", "--by", "dpo")

    assert (done["erased"], done["left"]) == (shown["erased"], [])
    assert "alice" not in (after := everything_readable(ledger))
    assert all(value in after for value in (BOB, "card-bobs", "street-bobs", "far longer than"))
    assert not (await app.find(ALICE)).matches and (await app.find(BOB)).matches
    await command("verify", "--checkpoint", checkpoint)
    records = ledger.sql(
        "SELECT payload FROM onceward.log WHERE destination = %s ORDER BY log_id", [done["erasure"]]
    )
    begun, ended = (json.loads(record) for (record,) in records)
    assert begun["by"] == "dpo" and stream_of(f"book:{ALICE}") in begun["streams"]
    assert ended["erased"] == len(done["erased"])
    assert done["erasure"] in await command("show", f"book:{ALICE}")

    async with ow.App("shop") as fresh:
        for one in (shop, other := Shop(fresh)):
            for repeat in (
                one.book(ALICE, "alices"),
                one.charge("alices", "card-alices", "id-alices"),
                one.mail(BOB, "It goes to street-alices"),
            ):
                with pytest.raises(ow.Error, match=r"happened.*it was erased"):
                    await repeat
            assert await one.book(BOB, "bobs") == "booked-bobs"
        assert (await fresh.status(f"book:{ALICE}")).state == "committed"
        assert (shop.acts, other.acts) == (acts, [])
        await other.charge("later", "card", "id-alices")
    await command("verify")


async def test_of_work_for_many_people_only_their_part_goes(app, ledger, shop, erase):
    await shop.newsletter(1, [ALICE, BOB, "mary." + ALICE])

    done = await erase(ALICE, "--apply")

    assert [kind for kind in kinds(done["erased"]) if kind[2]] == [
        ("effect", "mail", True),
        ("workflow", "newsletter", True),
    ]
    assert done["longer_words"] == ["mary." + ALICE]
    after = everything_readable(ledger)
    assert f"Issue 1 for {BOB}" in after and f"Issue 1 for mary.{ALICE}" in after
    assert ALICE not in after.replace("mary." + ALICE, "")


async def test_open_work_is_named_and_left_whole_until_it_has_ended(app, ledger, shop, erase):
    await reaches(app, id := await shop.ask.start(ALICE), "waiting")

    first = await erase(ALICE, "--apply", exits=1)

    assert first["erased"] == []
    assert [(item["kind"], item["why"]) for item in first["left"]] == [
        ("workflow", "unfinished"),
        ("effect", "needed"),
    ]
    await app.signal(id, "reply", {"from": "12 Alice Road"})
    await reaches(app, id, "committed")
    await erase(ALICE, "--apply")
    assert "alice" not in everything_readable(ledger).lower()
    assert shop.acts == [f"mail {ALICE}"]


async def test_a_held_effect_keeps_what_is_needed_to_decide_it(app, erase):
    @app.tool(key="to", approval=True)
    async def pay(to: str) -> str:
        return to

    id = (await held(pay(ALICE))).effect_id

    assert [item["id"] for item in (await erase(ALICE, "--apply", exits=1))["left"]] == [id]
    await app.approve(id, by="al")
    assert await pay(ALICE) == ALICE


async def test_an_aborted_workflow_loses_its_cause_and_can_still_be_retried(ledger, shop, erase):
    await shop.list_item("sku-1", "A title that is far longer than what a prune would keep of it")
    with pytest.raises(ow.Aborted):
        await shop.book(ALICE, "alices", regret=True)

    await erase(ALICE, "--apply")

    assert "alice" not in everything_readable(ledger)
    with pytest.raises(ow.Aborted, match="it was erased"):
        await shop.book(ALICE, "alices", regret=True)
    assert await shop.book.retry(ALICE, "alices") == "booked-alices"
    assert shop.acts[1:] == ["charge alices", "refund alices", "charge alices", f"mail {ALICE}"]


async def test_the_archives_that_it_is_given_lose_it_too_and_still_verify(
    ledger,
    shop,
    erase,
    prune,  # noqa: F811
):
    await shop.book(BOB, "bobs")
    await shop.book(ALICE, "alices")
    await erase("nobody@example.com")
    archive = prune.folder / (await prune())["archive"]

    assert (await erase(ALICE))["other_archives"] == [archive.stem]
    done = await erase(ALICE, "--archive", prune.folder, "--apply")

    assert done["other_archives"] == [] and done["archives"][str(archive)] > 0
    assert "alice" not in (after := everything_readable(ledger, archive))
    assert "street-bobs" in after and archive.stat().st_mode & 0o777 == 0o600
    await command("verify", "--archive", archive)
    await command("verify")
    await prune()
    with pytest.raises(ow.Error, match="it was erased"):
        await shop.book(ALICE, "alices")


async def test_a_damaged_archive_stops_it_before_anything_is_erased(ledger, shop, erase, prune):  # noqa: F811
    await shop.mail(ALICE, "Hello")
    archive = prune.folder / (await prune())["archive"]
    archive.write_text("".join(archive.read_text().splitlines(keepends=True)[:-1]))
    arguments = ("erase", ALICE, "--archive", archive, "--apply")

    assert "cut short" in await command(*arguments, "--database-url", ledger.owner_url, exits=1)
    assert "owner" in await command(*arguments, exits=1)
    assert ALICE in everything_readable(ledger)


@pytest.mark.parametrize("deletions", [1, 2])
async def test_one_that_is_killed_is_finished_by_the_next(ledger, shop, erase, deletions):
    await shop.book(ALICE, "alices")
    await erase("nobody@example.com")
    place = "onceward._ops.prune.owner:Owner.delete_behind"
    killed = [sys.executable, "-m", "support.pruning", place, str(deletions), "erase", ALICE]
    killed += ["--apply", "--database-url", ledger.owner_url]

    done = await asyncio.to_thread(subprocess.run, killed, cwd="tests", capture_output=True)

    assert done.returncode == -9, done
    await command("verify")
    await erase(ALICE, "--apply")
    assert "alice" not in everything_readable(ledger)


@pytest.mark.parametrize(
    ("text", "body", "role"),
    [
        (ALICE, {"args": {"text": f"Write to <{ALICE.upper()}>."}}, Role.OWN),
        (ALICE, {"note": "GET /users/alice%40example.com failed"}, Role.OWN),
        (ALICE, {"result": {ALICE: 1}}, Role.OWN),
        (ALICE, {"args": {"by": ALICE, "app": 1}}, Role.OWN),
        (ALICE, {"by": f"book:{ALICE}"}, Role.MENTION),
        (ALICE, {"args": [f"m{ALICE}", f"x.{ALICE}", f"{ALICE}.au"]}, Role.NONE),
        ("1042", {"args": {"customer": 1042}}, Role.OWN),
        ("1042", {"args": [10420, 1042.5, "3.1042"], "until": 1042}, Role.NONE),
        ("Zoë  Li", {"value": "Dear ZOE\u0308 LI,"}, Role.OWN),
        ("山田太郎", {"value": "拝啓山田太郎様"}, Role.OWN),
        ("charge", {"contract": {"tool": "charge"}}, Role.NONE),
        ("erased", {"args": {"to": ERASED}}, Role.NONE),
    ],
)
def test_where_a_text_counts(text, body, role):
    assert Text(text).role_in(body) is role


@pytest.mark.parametrize("text", ["", "  ", "7", "x" * 1001])
def test_a_text_that_can_stand_for_nobody_is_refused(text):
    with pytest.raises(ow.Invalid):
        Text(text)
