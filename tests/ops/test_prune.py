# ruff: noqa: F811
"""What a prune takes, what it leaves, and what a repeat gets afterwards."""

import asyncio
import contextlib
import gc
import json
import threading

import pytest
from support.commands import spoil
from support.pruned_shop import Shop, key_of
from support.pruning import command, prune, report  # noqa: F401
from support.shop import Provider, held, tool
from support.stored import decrypted, stream_of
from support.waiting import reaches, until

import onceward as ow
from onceward._core.effect import remainder, restatement
from onceward._core.effect.state import Effect


async def streams_of(app, id):
    return {stream_of(id), *map(key_of, (await app.status(id)).effect_ids)}


async def test_a_repeat_gets_its_first_answer_and_sends_nothing(app, prune):
    shop = Shop(app)
    booked, mailed = await shop.book("7"), await shop.mail("alone")
    await shop.regret("8")
    async with app.begin("chat"):
        await shop.note("chat")
    before, sent = prune.log(), shop.sent
    statuses = [await app.status(id) for id in ("book:7", "book:8", "chat")]
    listed = await report("list")

    counted = await prune("--dry-run")
    assert (prune.log(), list(prune.folder.iterdir())) == (before, [])
    done = await prune()

    assert all(counted[name] == done[name] for name in ("pruned", "records", "left"))
    assert done["pruned"] == {"workflows": 3, "keys": 7, "messages": 0}
    assert (done["records"], len(prune.log())) == (len(before), 10)
    assert prune.archived().items() > before.items()
    assert await shop.book("7") == booked == await shop.charge("7", 900)
    assert await shop.mail("alone") == mailed
    assert await shop.book.start("7") == "book:7"
    assert await shop.book.retry("7") == booked
    await shop.regret("8")
    with contextlib.suppress(ow.Conflict):  # it replays the block if it still has it in memory
        async with app.begin("chat"):
            await shop.note("chat")
    async with ow.App("shop") as other:
        with pytest.raises(ow.Conflict, match="has committed and was pruned"):
            async with other.begin("chat"):
                pass
    with pytest.raises(ow.Conflict, match="cents was 900 and is now 901"):
        await shop.charge("7", 901)
    with pytest.raises(ow.Conflict, match="other arguments"):
        await shop.book("7", regret=True)
    assert shop.sent == sent

    assert [await app.status(status.id) for status in statuses] == statuses
    assert [row for row in await report("list") if row in listed] == listed
    shown = await report("show", "book:7")
    assert done["archive"].endswith(shown["pruned"]["archive"] + ".jsonl")
    assert [effect["state"] for effect in shown["effects"]] == ["confirmed"] * 3
    assert "to the archive" in await command("show", "book:8")
    verified = await report("verify")
    assert (verified["ok"], verified["records"]) == (True, len(prune.log()))


async def test_work_goes_on_from_a_remainder_and_is_pruned_again(app, prune):
    shop = Shop(app)
    await shop.book("7")
    await shop.regret("8")
    await shop.note("twice")  # this worker keeps its stream in memory
    await prune()

    with pytest.raises(ValueError, match="no"):
        async with app.begin("sharer"):
            await shop.charge("7", 900)
            raise ValueError("no")
    await shop.book.retry("8")
    await shop.note("twice")

    assert [order for _, order, _ in shop.refunds.acts] == ["8"]
    assert shop.charges.acts == ["7", "8", "8"] and len(set(shop.charges.requests)) == 3
    assert shop.notes.acts.count("twice") == 2 and len(set(shop.notes.requests)) == 5
    sent = shop.sent
    assert (await prune())["pruned"] == {"workflows": 2, "keys": 5, "messages": 0}
    assert (await prune())["archive"] is None
    await shop.book("8")
    assert shop.sent == sent
    for file in prune.folder.iterdir():
        assert (await report("verify", "--archive", file))["ok"]


async def test_a_worker_that_last_saw_a_stream_long_ago_catches_up(app, prune):
    shop = Shop(app)
    await shop.note("again")
    async with ow.App("shop") as other:
        elsewhere = Shop(other)
        await elsewhere.note("again")
    await prune()

    await shop.note("again")

    assert [id[33:] for id in shop.notes.requests + elsewhere.notes.requests] == ["1", "3", "2"]


async def test_the_numbers_of_calls_after_a_quarantine_are_kept(app, prune):
    shop = Shop(app)
    await shop.note("again")
    await command("quarantine", "begin")
    before = prune.log()
    assert "in quarantine" in await prune.refusal()
    assert prune.log() == before
    await command("quarantine", "release")
    async with ow.App("shop") as other:
        later = Shop(other)
        await later.note("again")
        await prune()
        await later.note("again")

    first, second = (int(id[33:]) for id in later.notes.requests)
    assert 2 < first == second - 1
    assert "brakes" not in prune.pruned()


async def test_what_is_unresolved_or_needed_is_untouched(app, prune, ledger):
    shop = Shop(app, None, None, None, None, "lose_reply")

    @app.workflow(key="order")
    async def inner(order: str) -> None:
        await shop.charge(order)
        raise ValueError("no")

    for order in ("done", "shared", "depended on", "spoilt"):
        await shop.book(order)
    await held(shop.book("held"))
    async with app.begin("open") as block:
        await shop.charge("shared", 900)
        await app.depend_on("book:depended on")
        with pytest.raises(ow.Aborted):
            await inner("nested")
        block.suspend()
    with pytest.raises(ValueError, match="too late"):
        async with app.begin("residue"):
            await shop.charge("residue")
            await shop.mail("residue")
            raise ValueError("too late")
    shared = key_of(shop.charges.requests[1])
    free = await streams_of(app, "book:done") | await streams_of(app, "book:shared") - {shared}
    spoil(ledger, stream_of("book:spoilt"), 2)
    before = prune.log()

    assert (await prune(older_than="1h", exits=1))["archive"] is None
    done = await prune(exits=1)

    assert prune.pruned() == free
    assert prune.log().items() >= {at: s for at, s in before.items() if at[0] not in free}.items()
    assert done["left"] == {"needed": 13, "unfinished": 3, "residue": 2, "bad_seal": 1}

    await command("resolve", shop.mails.requests[-1], "--accept-residue")
    await app.resolve(shop.mails.requests[-2], happened=True, result={}, by="ada")
    await reaches(app, "book:held", "committed")
    async with app.begin("open"):
        pass
    assert (await prune(exits=1))["left"] == {"needed": 3, "bad_seal": 1}
    assert (await app.status("residue")).state == "residue"


async def test_what_waits_for_a_person_is_untouched(app, prune):
    shop, go = Shop(app), threading.Event()

    @app.tool(key="order", timeout=0.1, wait=0)
    def ship(order: str) -> None:
        go.wait(30)
        raise ow.Refused("no such address")

    doubted = await held(asyncio.to_thread(ship, "disputed"))
    await app.resolve(doubted.effect_id, happened=True, by="ada")
    go.set()
    await until(app.holds)
    await command("quarantine", "begin")
    await held(shop.mail("quarantined"))
    await command("quarantine", "release")
    await held(tool(app, "pay", Provider(), approval=True, wait=0)("unapproved"))
    assert {hold.kind for hold in await app.holds()} == {"approval", "disputed", "quarantined"}

    done = await prune.forgetting()

    assert (done["archive"], done["left"]) == (None, {"unfinished": 3})


async def test_a_pruned_workflow_is_not_run_again_as_a_part_of_another(app, prune):
    shop = Shop(app)

    @app.workflow(key="name")
    async def trip(name: str) -> dict:
        return await shop.book("7")

    booked, sent = await trip("first"), shop.sent
    assert (await prune())["pruned"] == {"workflows": 2, "keys": 3, "messages": 0}

    assert await trip("first") == await trip("second") == await shop.book("7") == booked
    assert shop.sent == sent
    assert (await report("show", "book:7"))["state"] == "committed"


async def test_the_index_is_not_believed(app, prune, ledger):
    shop = Shop(app, "lose_reply")
    await held(shop.book("7"))
    ledger.sql(
        "UPDATE onceward.streams SET state = 'committed', held_at = NULL, blocked = false, "
        "opened_at = '2001-01-01'"
    )
    assert (await prune.forgetting())["archive"] is None
    ledger.sql("DELETE FROM onceward.streams")
    assert (await prune.forgetting())["archive"] is None


async def test_an_attempt_that_may_still_land_is_left(app, prune):
    provider = Provider("delay")
    await tool(app, "put", provider, idempotent=True)("7")
    assert (await prune())["left"] == {"unsettled": 1}


async def test_secrets_and_large_values_leave_the_ledger(app, prune, ledger):
    sent, essay = [], "words " * 500

    @app.tool(key="user", secret=["password"])
    async def enrol(user: str, password: str, bio: str, hint: str = "it is hunter2!") -> str:
        sent.append(user)
        return {"echo": f"your password is {password}", "long": bio}.get(user, "welcome")

    @app.workflow(key="user")
    async def greet(user: str) -> str:
        return await enrol(user, "hunter2!", essay)

    for user in ("plain", "echo", "long"):
        await greet(user)
    archive = (await prune())["archive"]

    stored = b"".join(payload for (payload,) in ledger.sql("SELECT payload FROM onceward.log"))
    assert b"hunter2" not in stored and b"words" not in stored
    lines = (await asyncio.to_thread(prune.folder.joinpath(archive).read_text)).splitlines()
    payloads = [(json.loads(line)["payload"].encode(),) for line in lines[1:]]
    assert "hunter2!" in str(decrypted(payloads, ledger.key_file)) and "hunter2!" not in str(lines)
    assert prune.folder.joinpath(archive).stat().st_mode & 0o777 == 0o600
    assert await greet("plain") == await enrol("plain", "hunter2!", essay) == "welcome"
    for user in ("echo", "long"):
        for repeat in (greet(user), enrol(user, "hunter2!", essay)):
            with pytest.raises(ow.Error, match=r"happened, .* it was pruned.* Do not repeat it"):
                await repeat
    for other in (("hunter3!", essay), ("hunter2!", essay + "!")):
        with pytest.raises(ow.Conflict, match="other arguments"):
            await enrol("plain", *other)
    assert sent == ["plain", "echo", "long"]
    shown = (await report("show", "greet:plain"))["effects"][0]["args"]
    assert shown["password"] == shown["hint"] == "[secret]" and shown["bio"].startswith("pruned:")


async def test_a_later_sharer_waits_for_a_result_that_was_pruned(app, prune):
    sent = []

    @app.tool(key="topic", wait=0)
    async def write(topic: str) -> str:
        sent.append(topic)
        return "words " * 500

    @app.workflow(key="name")
    async def quote(name: str) -> str:
        return await write("owls")

    await quote("first")
    await prune()

    hold = await held(quote("second"))
    assert hold.kind == "result_lost" and "pruned" in hold.reason
    await app.resolve(hold.effect_id, happened=True, result="from the archive", by="ada")
    assert (await reaches(app, "quote:second", "committed")).result == "from the archive"
    assert sent == ["owls"]


async def test_a_message_still_dedupes_and_its_lane_goes_on(app, prune):
    handled, payload = [], {"text": "words " * 50}
    app.inbox("billing")(lambda message: handled.append(message.key))
    first = await app.send("billing", payload, key="1", ordered=True)
    await reaches(app, first, "done")
    await app.send("nobody", payload, key="waits")

    done = await prune.forgetting()

    assert (done["pruned"]["messages"], done["left"]) == (1, {"unfinished": 1})
    assert done["forgotten"]["messages"] == 0  # the next of its lane will name it
    assert await app.send("billing", payload, key="1", ordered=True) == first
    with pytest.raises(ow.Conflict, match="another payload"):
        await app.send("billing", {"text": "other"}, key="1", ordered=True)
    await reaches(app, await app.send("billing", None, key="2", ordered=True), "done")
    assert handled == ["1", "2"]
    assert (await report("show", first))["pruned"]
    assert (await prune.forgetting())["forgotten"]["messages"] == 1


async def test_keys_are_forgotten_only_on_request_and_after_their_provider(app, prune):
    terms = {
        "plain": {},
        "dedupes": {"dedupes_for": 3600},
        "retains": {"lookup": {"retained_for": 3600}},
        "finds": {"lookup": True},
        "voids": {"void": True},
    }
    providers = {name: Provider() for name in terms}
    tools = {name: tool(app, name, providers[name], **terms[name]) for name in terms}
    runs = []

    @app.workflow(key="name")
    async def use(name: str) -> None:
        runs.append(name)
        await tools[name]("7")

    for name in terms:
        await use(name)
    assert not any((await prune())["forgotten"].values())
    assert (await prune("--forget-after", "1h"))["archive"] is None

    for done in (await prune.forgetting("--dry-run"), await prune.forgetting()):
        assert done["forgotten"] == {"workflows": 1, "keys": 1, "messages": 0}
    assert (await report("verify"))["ok"]
    gc.collect()  # a worker that still has the stream in memory would hold the repeat
    for name in terms:
        await use(name)

    assert runs == [*terms, "plain"]
    assert [len(provider.requests) for provider in providers.values()] == [2, 1, 1, 1, 1]
    assert len(set(providers["plain"].requests)) == 1


async def test_the_history_of_what_is_left_shows_no_false_anomaly(app, prune, tmp_path):
    shop = Shop(app)
    await shop.book("7")
    await shop.regret("8")
    await prune()
    with pytest.raises(ValueError, match="no"):
        async with app.begin("sharer"):
            await shop.charge("7", 900)
            raise ValueError("no")
    await shop.book.retry("8")

    ours, (shared, undone, fresh) = await command("export"), shop.charges.requests
    theirs = [
        {"event": "witness", "tools": ["charge"]},
        *({"event": "externalize", "tool": "charge", "effect": id} for id in (shared, undone)),
        {"event": "neutralize", "effect": undone},
        {"event": "externalize", "tool": "charge", "effect": fresh},
    ]
    file = tmp_path / "history.jsonl"
    file.write_text("".join(json.dumps({"at": 0} | event) + "\n" for event in theirs) + ours)

    assert "book:7" not in ours and fresh in ours and undone not in ours
    assert (await report("check", file))["findings"] == []


async def test_a_lost_index_is_rebuilt_from_remainders(app, prune, ledger):
    shop = Shop(app)
    await shop.book("7")
    await shop.regret("8")
    await shop.mail("alone")
    await prune()
    rows = "SELECT stream, head, app, label, code, state, due_at FROM onceward.streams ORDER BY 1"
    before = ledger.sql(rows)

    ledger.sql("DELETE FROM onceward.streams")
    await command("verify", "--reindex")

    assert ledger.sql(rows) == before


async def test_only_ended_leases_go(app, prune, ledger):
    async with ow.App("shop") as other:
        await Shop(other).book("7")
    shop = Shop(app)
    await shop.book("8")

    assert (await prune(older_than="1h"))["leases"] == 0
    assert (await prune())["leases"] == 2  # the other worker's, and that of the prune before

    assert ledger.sql("SELECT count(*) FROM onceward.leases WHERE NOT ended") == [(1,)]
    await shop.book("9")
    assert shop.charges.acts == ["8", "9"]


async def test_the_ledger_shrinks(app, prune, ledger):
    shop = Shop(app)
    for order in range(120):  # one at a time, since the mail waits for nothing
        await shop.book(str(order))

    def size():
        ledger.sql("VACUUM FULL onceward.log, onceward.streams")
        tables = (
            "pg_total_relation_size('onceward.log'), pg_total_relation_size('onceward.streams')"
        )
        return sum(*ledger.sql(f"SELECT {tables}"))

    whole = size()
    assert (await prune())["pruned"] == {"workflows": 120, "keys": 360, "messages": 0}
    pruned = size()
    await prune.forgetting()

    assert pruned < whole * 0.8 and size() < whole * 0.3


async def test_bad_requests_are_refused_before_anything_happens(ledger, tmp_path):
    async def refusal(*arguments):
        return await command("prune", *arguments, exits=1)

    assert "database's owner" in await refusal(tmp_path, "--older-than", "30d")
    assert "at least a minute" in await refusal(tmp_path, "--older-than", "59s")
    for age in ("30", "-1d", "1e3s", "nan", "1 month", ""):
        assert "such as 30d" in await refusal(tmp_path, "--older-than", age)
    assert "hundred years" in await refusal(tmp_path, "--older-than", "99999d")
    assert "less than" in await refusal(tmp_path, "--older-than", "2d", "--forget-after", "1d")
    assert "not a folder" in await refusal(ledger.key_file, "--older-than", "1d")
    assert "--dry-run" in await refusal("--older-than", "1d")
    counting = ("--older-than", "1.5h", "--dry-run", "--database-url", ledger.owner_url)
    assert "Would prune 0 workflows" in await command("prune", *counting)


def test_every_field_of_an_effect_is_kept_or_known_to_be_over():
    kept = {*remainder.PLAIN, "attempts", "look", "reports", "reactions", "approval", "undo"}
    over = {"dispute", "partial", "troubled", "prompted", "send_by", "suspicion", "deferred"}
    over |= {"code", "losses", "reprieved", "waiting", "completions", "queued"}
    assert over | {"pruned"} == set(restatement.REST)
    plain = (name for name, value in vars(Effect).items() if not hasattr(value, "__get__"))
    assert {name for name in plain if name[0] != "_"} == kept | over | {"pruned"}
