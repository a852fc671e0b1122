"""What a status, the commands and the metrics tell of waits, signals, schedules and queues."""

import asyncio
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from support.commands import HOSTILE
from support.deploys import deployed
from support.doctor import doctor
from support.pruning import command, report
from support.pruning import prune as prune
from support.stored import stream_of
from support.waiting import reaches, until

import onceward as ow
from onceward._ops.monitoring import figures
from onceward._ops.session import OperatorSession

DAYS = timedelta(days=3)
PASSWORD = "correct-horse-battery"


@pytest.fixture
async def app(ledger):
    async with ow.App("shop", lease=60) as app:
        yield app


async def shown(*arguments):
    return " ".join((await command(*arguments)).split())


async def listed(state):
    return {row["id"]: row for row in await report("list", "--state", state)}


def ticket_on(app):
    @app.workflow(key="id", version=2)
    async def ticket(id: str):
        if (reply := await app.receive("reply", timeout=DAYS)) == "no":
            raise ValueError(reply)
        return reply

    return ticket


async def test_each_wait_shows_with_its_end_and_is_neither_held_nor_due(app, ledger):
    @app.workflow(key="who")
    async def vote(who: str):
        return await app.receive("vote")

    @app.workflow(key="id")
    async def board(id: str):
        await asyncio.gather(vote("al"), app.sleep(end))

    end, ticket = datetime.now(UTC).replace(microsecond=0) + DAYS, ticket_on(app)
    ids = [await ticket.start("7"), await ticket.start_after(end, "8"), await board.start("9")]
    receiving, delayed, both = [await reaches(app, id, "waiting") for id in ids]
    await app.signal("vote:al", "other", {"sum": Decimal("1.10")}, key=1)

    (wait,) = receiving.waits
    assert (wait.kind, wait.name) == ("signal", "reply")
    assert abs(wait.until - wait.since - DAYS) < timedelta(minutes=1)
    assert [(w.kind, w.until) for w in delayed.waits] == [("start", end)]
    assert {(w.kind, w.until) for w in both.waits} == {("signal", None), ("sleep", end)}
    nested = await reaches(app, "vote:al", "waiting")
    assert [str(wait) for wait in nested.waits] == ["the signal vote"]
    (signal,) = nested.signals
    assert (signal.key, signal.payload, signal.by) == ("1", {"sum": "1.10"}, "shop")
    assert (await app.status("board:9")).signals == (signal,)

    at = f"{end:%Y-%m-%d %H:%M:%S}Z"
    assert f"waits for its start, at {at}" in await shown("show", "ticket:8")
    told = await shown("show", "board:9")
    assert f"waits for the end of a sleep, at {at}" in told
    assert "not taken the signal other, from shop for vote:al" in told
    assert "version 2 waits for the signal reply, until" in await shown("show", "ticket:7")
    rows = await listed("waiting")
    assert rows.keys() == set(ids)
    assert (rows["ticket:8"]["version"], rows["ticket:8"]["waits"][0]["kind"]) == (2, "start")
    assert f"2 its start, at {at}" in await shown("list")

    app.export_metrics(registry := CollectorRegistry())
    metrics = generate_latest(registry).decode()
    assert "onceward_quarantine 0" in metrics
    assert "onceward_holds{" not in metrics and "onceward_due{" not in metrics
    assert await report("holds") == []
    assert (await doctor(ledger.url)).levels("code") == ["ok"]
    await app.abort("board:9", by="al")
    assert (await reaches(app, "board:9", "aborted")).waits == ()
    assert (await app.status("vote:al")).waits == ()


async def test_a_run_in_memory_shows_only_the_waits_that_it_is_in(app):
    @app.workflow(key="id")
    async def ask(id: str):
        await app.sleep(0)
        with pytest.raises(TimeoutError):
            await app.receive("first", timeout=0)
        left = asyncio.create_task(app.receive("second"))
        await until(is_in_second)
        left.cancel()
        await asyncio.wait_for(app.receive("third"), 60)

    async def names():
        return [wait.name for wait in (await app.status("ask:7")).waits]

    async def is_in_second():
        return await names() == ["second"]

    async def is_in_third():
        return await names() == ["third"]

    await ask.start("7")
    await until(is_in_third)
    assert (await app.status("ask:7")).state == "open"
    await app.signal("ask:7", "third", HOSTILE)
    await app.result("ask:7")

    (run,) = (await report("show", "ask:7"))["runs"]
    assert [signal["payload"] for signal in run["taken"]] == [HOSTILE]
    told = await shown("show", "ask:7")
    for words in ("Began to sleep until", "Woke up", "No signal first came in time"):
        assert words in told
    for words in ("Stopped waiting for the signal second", "shop sent the signal third"):
        assert words in told
    assert "Took the signal third" in told and "\x1b" not in told and "\u202e" not in told


async def test_every_command_copes_with_signals_to_a_workflow_that_has_not_begun(
    app, ledger, prune, tmp_path
):
    ticket = ticket_on(app)
    await app.signal("ticket:7", "reply", "no", key="mail-1")
    await app.signal("ticket:7", "extra", {"order": 1042})

    assert "state unstarted No workflow with this id has begun" in await shown("show", "ticket:7")
    assert len((await listed("unstarted"))["ticket:7"]["signals"]) == 2
    for text, place in (("mail-1", "signal reply: key"), ("1042", "signal extra: payload.order")):
        (match,) = (await app.find(text)).matches
        assert (match.id, match.state, match.matched) == ("ticket:7", "unstarted", (place,))
        assert match.started == match.signals[0].sent
    assert "has not begun" in await command("resolve", "ticket:7", "--abort", exits=1)
    assert "Nothing was recorded" in await command("continue", "ticket:7", exits=1)
    assert await command("export") == ""
    await command("checkpoint", tmp_path / "checkpoint")
    await command("verify", "--reindex")
    assert (await prune())["left"] == {"unfinished": 1}
    await command("quarantine", "begin")
    await command("quarantine", "release", "--nothing-lost")
    assert (await doctor(ledger.url)).levels("code") == ["ok"]

    with pytest.raises(ow.Aborted):
        await ticket("7")
    assert [signal.name for signal in (await app.status("ticket:7")).signals] == ["extra"]
    assert (await app.find("mail-1")).matches[0].state == "aborted"
    (run,) = (await report("show", "ticket:7"))["runs"]
    records = [event["record"] for event in run["events"]]
    assert (records[:3], records[-1]) == (["signalled", "signalled", "begun"], "aborted")
    await command("verify", "--checkpoint", tmp_path / "checkpoint")


async def test_an_operator_signals_only_what_has_begun_unless_it_is_meant_to_be_early(app):
    ticket, anywhere = ticket_on(app), OperatorSession(app._host())
    in_shop = OperatorSession(app._host(), "shop")
    with pytest.raises(ow.Invalid, match="no workflow with the id 'ticket:7'"):
        await anywhere.signal("ticket:7", "reply", "yes", None, "ada")
    with pytest.raises(ow.Invalid, match="has begun, and nothing was sent"):
        await in_shop.signal("ticket:7", "reply", "yes", None, "ada")
    assert await in_shop.signal("ticket:7", "reply", "yes", "1", "ada", early=True)
    assert not await anywhere.signal("ticket:7", "reply", "yes", "1", "ada")
    assert await ticket("7") == "yes"


async def test_a_pruned_workflow_refuses_a_key_again_unless_a_retry_has_yet_to_take_it(app, prune):
    ticket = ticket_on(app)
    for id, word in (("7", "yes"), ("7", "spare"), ("8", "no"), ("8", "yes")):
        await app.signal(f"ticket:{id}", "reply", word, key=word)
    await asyncio.gather(ticket("7"), ticket("8"), return_exceptions=True)
    assert (await prune())["pruned"]["workflows"] == 2

    for id, word in (("7", "yes"), ("7", "spare"), ("8", "no")):
        await app.signal(f"ticket:{id}", "reply", word, key=word)
    with pytest.raises(ow.Conflict, match="is committed"):
        await app.signal("ticket:7", "reply", "new", key="new")
    assert (await report("show", "ticket:7"))["version"] == 2
    retry = asyncio.create_task(ticket.retry("8"))
    await reaches(app, "ticket:8", "waiting")
    for word in ("no", "yes"):
        await app.signal("ticket:8", "reply", word, key=word)
    assert await retry == "yes"


@pytest.mark.parametrize("key", [None, "once"])
async def test_a_secret_in_a_signal_is_neither_shown_nor_found(app, prune, key):
    @app.workflow(key="id", secret="password")
    async def issue(id: str, password: str):
        await app.signal(f"desk:{id}", "login", {"user": "ann", "password": password}, key=key)

    @app.tool(key="id", secret="pin")
    async def unlock(id: str, pin: str) -> None: ...

    @app.workflow(key="id")
    async def desk(id: str):
        await unlock(id, await app.receive("pin"))
        await app.receive("never")

    await app.signal("desk:7", "pin", "pin-55512345")
    await reaches(app, await desk.start("7"), "waiting")
    await issue("7", PASSWORD)
    assert (await app.status("desk:7")).signals[0].payload["password"] == PASSWORD
    told = await shown("show", "issue:7")
    assert "signal login, to desk:7" in told and "too_early" not in told
    assert '{"user": "ann", "password": "[secret]"}' in await shown("show", "desk:7")
    assert "desk:7" in [match.id for match in (await app.find("ann")).matches]

    for _ in ("before", "and after the sender is pruned"):
        for words in (("show", "desk:7"), ("show", "issue:7"), ("list",), ("find", "desk:7")):
            told = await command(*words) + await command(*words, "--json")
            assert PASSWORD not in told and "55512345" not in told
        for secret in (PASSWORD, "pin-55512345"):
            assert (await app.find(secret)).matches == ()
        await prune()
    assert stream_of("issue:7") in prune.pruned()


async def test_a_schedule_shows_on_its_runs_and_its_stream_troubles_no_command(
    ledger, prune, tmp_path
):
    def declare(app):
        @app.workflow(schedule="* * * * * *")
        async def tick(): ...

    async with deployed(declare):
        id, *_ = await until(lambda: listed("committed"))
    assert "schedule * * * * * * (UTC), last run for 20" in await shown("show", id)
    assert all(row["id"].startswith("tick:") for row in await report("list"))
    assert (await report("find", id))["complete"]
    events = map(json.loads, (await command("export")).splitlines())
    assert f"shop:{id}" in {event["workflow"] for event in events}
    await command("checkpoint", tmp_path / "checkpoint")
    await prune.forgetting()
    await command("verify", "--reindex", "--checkpoint", tmp_path / "checkpoint")
    assert "schedule:shop:tick" in {stream for stream, _ in prune.log()} - prune.pruned()


async def test_queued_effects_are_counted_and_name_no_tenant(ledger, monkeypatch):
    monkeypatch.setattr(figures, "FRESH_FOR", 0)

    def declare(app):
        @app.tool(key="order", rate=(1, 3600), wait=0.1)
        async def mail(order: int) -> None: ...

        @app.workflow(key="order")
        async def job(order: int):
            await mail(order)

        return mail, job

    async with deployed(declare) as (app, (mail, job)):
        app.export_metrics(registry := CollectorRegistry())
        with ow.tenant("acme"):
            await app.result(await job.start(0))
            id = await job.start(1)
            with pytest.raises(ow.Held) as held:
                await mail(2)
        for one in (id, held.value.effect_id):
            (wait,) = (await reaches(app, one, "waiting")).waits
            assert (wait.kind, wait.name, wait.until) == ("turn", "mail", None)
            assert f"waits for a turn at mail ({wait.effect_id})" in await shown("show", one)
        assert (await listed("waiting")).keys() == {id, held.value.effect_id}
        assert await report("holds") == []
        assert registry.get_sample_value("onceward_queued", {"app": "shop", "tool": "mail"}) == 2

        def with_a_hold():
            """As in a stream that has a held effect beside the queued one."""
            ledger.sql("UPDATE onceward.streams SET held_at = now() WHERE topic ^@ 'queued:'")
            metrics = generate_latest(registry).decode()
            return "onceward_holds{" in metrics and metrics

        assert "acme" not in await until(with_a_hold)
    await command("verify", "--reindex")
    found = (await doctor(ledger.url)).of("code")
    assert any("tool mail of shop (0 held, 0 due, 2 queued)" in one["text"] for one in found)
