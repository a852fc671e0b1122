"""`onceward versions` and `onceward signal`."""

import asyncio

from support.commands import HOSTILE, refusal, report, run, spoil
from support.deploys import deployed
from support.stored import stream_of
from support.waiting import reaches

from onceward._runtime.workflow import parts


def declare(app, version):
    @app.workflow(key="id", version=version)
    async def ask(id: str):
        return await app.receive("reply")

    @app.workflow(version=version)
    async def pause():
        await app.receive("reply")

    @app.workflow(key="id")
    async def outer(id: str):
        await asyncio.gather(ask(f"{id} a"), ask(f"{id} b"), pause())

    return ask, outer


async def test_versions_shows_when_an_old_path_can_go(ledger):
    async with deployed(declare, 1) as (app, (ask, outer)):
        for flow in (outer, ask):
            await reaches(app, await flow.start("7"), "waiting")
    async with deployed(declare, 2) as (app, (ask, _)):
        await reaches(app, await ask.start("8"), "waiting")
        await app.signal("ask:9", "reply")  # which has not begun

        found, needed, other = await asyncio.gather(
            report("versions"),
            run("versions", "--at-least", "ask=2", "--at-least", "outer=1", exits=1),
            report("versions", "--app", "sho"),
        )

        rows = [
            (r["function"], r["version"], r["workflows"], r["oldest"]) for r in found["versions"]
        ]
        assert rows == [
            ("ask", 1, 2, "outer:7"),
            ("ask", 2, 1, "ask:8"),
            ("outer", 1, 1, "outer:7"),
            ("pause", 1, 1, "outer:7"),
        ]
        assert "Version 1 of ask is needed by 2 workflows of shop" in needed.stderr
        assert other == {"versions": [], "unread": []}

        for id in ("outer:7", "ask:7"):
            await app.abort(id, by="al")
            await reaches(app, id, "aborted")
    drained, _ = await asyncio.gather(
        run("versions", "--at-least", "ask=2"), run("versions", "--at-least", "ask", exits=2)
    )
    assert [line.split()[1:4] for line in drained.stdout.splitlines()[1:]] == [["ask", "2", "1"]]

    spoil(ledger, stream_of("ask:8"), 1)
    assert (await report("versions", exits=1))["unread"] == [stream_of("ask:8")]


async def test_versions_counts_nested_workflows_that_have_no_name_on_record(ledger, monkeypatch):
    def as_released(*args, entered=parts._entered):
        del (record := entered(*args)).body["name"]
        return record

    monkeypatch.setattr(parts, "_entered", as_released)
    async with deployed(declare, 1) as (app, (_, outer)):
        await reaches(app, await outer.start("7"), "waiting")

    needed = await run("versions", "--at-least", "pause=2", exits=1)

    assert [line.split()[1] for line in needed.stdout.splitlines()[1:4]] == ["ask", "outer", "(no"]
    assert "Version 1 of pause may be needed by 1 workflow of shop" in needed.stderr


async def test_a_signal_arrives_once_as_it_was_typed(ledger):
    async with deployed(declare, 1) as (app, (ask, _)):
        for key in ("7", "8", HOSTILE):
            await reaches(app, last := await ask.start(key), "waiting")

        sent = await report("signal", "ask:7", "reply", '{"n": 1.5}', "--key", "k", "--by", "al")
        repeat, other, piped, bare, early, *refused = await asyncio.gather(
            report("signal", "ask:7", "reply", '{"n": 1.5}', "--key", "k"),
            refusal("signal", "ask:7", "reply", "2", "--key", "k"),
            run("signal", "ask:8", "reply", "-", input='\ufeff"ja, schön"\r\n'),
            run("signal", last, "reply"),
            run("signal", "ask:9", "reply", "true", "--early", "--app", "shop"),
            refusal("signal", "ask:10", "reply", "--app", "shop"),
            refusal("signal", "ask:10", "reply"),
            refusal("signal", "ask:7", "reply", "yes"),
        )

        ids = ["ask:7", "ask:8", last, await ask.start("9")]
        assert [await app.result(id) for id in ids] == [{"n": 1.5}, "ja, schön", None, True]
    told = {"id": "ask:7", "app": "shop", "decision": "signal", "by": "al", "name": "reply"}
    assert (sent, repeat["repeat"]) == (told | {"repeat": False}, True)
    assert "another payload" in other
    assert all("is kept until" in done.stdout for done in (piped, bare, early))
    assert "\x1b" not in bare.stdout
    causes = ["--early", "There is no workflow", "Text needs double quotes"]
    assert all(cause in message for cause, message in zip(causes, refused, strict=True))
    signalled = "SELECT count(*) FROM onceward.log WHERE route_status = 'signalled'"
    assert ledger.sql(signalled) == [(4,)]
