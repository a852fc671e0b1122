"""Secrets and hostile text are planted, and then looked for wherever a person could read."""

import asyncio
import json
import logging
import subprocess
import sys
import traceback
from urllib.parse import urlencode

import pytest
from support.canaries import PIN, TELLTALE, Leaky, Login, assert_clean, canary
from support.console import console as console
from support.ledger_ids import ids_in
from support.waiting import reaches, until

import onceward as ow

HOSTILE = "=1+1 [bold]x[/] <b id=x> \x1b[2J\x1b]0;title\x07 \x9b31m \u202e\u2066\u2028\r\nforged"

IN_ONE_PROCESS = """
import contextlib, json, sys
from onceward._cli import main
for sys.argv[1:] in json.load(sys.stdin):
    with contextlib.suppress(SystemExit):
        main()
    print(end="\\0", flush=True)
"""


async def commands(*lines):
    """Each command's stdout and stderr, as text and as JSON."""
    lines = [(*line, *flag) for line in lines for flag in ((), ("--json",))]
    lines = [line for line in lines if line != ("export", "--json")]
    done = await asyncio.to_thread(
        subprocess.run,
        [sys.executable, "-u", "-c", IN_ONE_PROCESS],
        input=json.dumps(lines).encode(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert done.returncode == 0, done.stdout
    outputs = dict(zip(lines, done.stdout.decode().split("\0")[:-1], strict=True))
    assert all(text and "Usage:" not in text for text in outputs.values()), outputs
    return outputs


async def failure(kind, call):
    with pytest.raises(kind) as raised:
        await call
    return raised.value


async def plant(app, leaky):
    """Gives the errors that callers got, and the ids of all workflows and effects."""
    card = {"number": canary(1), "more": [{"pin": PIN}]}
    other = {"number": canary(2), "more": []}
    login = Login(user="fay", password=canary(3), spare=[canary(4)])
    assert (await leaky.join("ann", card))["card"] == card
    assert await leaky.outer("bob", canary(5)) == f"Bearer {canary(5)}"
    await leaky.outer.start("bea", canary(5))
    errors = [
        await failure(ow.Conflict, leaky.join("ann", other)),
        await failure(ow.Conflict, leaky.enrol("ann", other)),
        await failure(ow.Conflict, leaky.outer("bob", canary(6))),
        await failure(ow.Aborted, leaky.join("cy", card, regret=True)),
        await failure(ow.Aborted, leaky.join("cy", card, regret=True)),
        await failure(ow.Held, leaky.lose("dee", canary(7))),
        await failure(ow.Refused, leaky.refuse("eve", canary(8))),
        await failure(ow.Held, leaky.grant(login, 1)),
        await failure(ow.Held, leaky.grant(login.model_copy(update={"user": "gus"}), 1)),
        await failure(ow.Held, leaky.book("hal", canary(9))),
        await failure(ow.Held, leaky.think("ida", canary(10), reads=True)),
        await failure(ow.Aborted, leaky.think("jo", canary(11), reads=False)),
    ]
    with pytest.raises(ow.Conflict) as staged:
        async with app.begin("block") as block:
            await leaky.refuse.on_commit("kim", canary(12))
            block.suspend()
        async with app.begin("block") as block:
            block.suspend()
            await leaky.refuse.on_commit("kim", canary(13))
    async with app.begin("open") as block:
        await leaky.refuse.on_commit("lee", canary(14))
        block.suspend()
    await reaches(app, "outer:bea", "committed")

    async def looked():
        return any("no index" in hold.reason for hold in await app.holds())

    await until(looked)
    return [*errors, staged.value]


async def pages(console, ledger):
    client = await console.client()
    paths = ["/", "/workflows", "/overview"]
    paths += [f"/workflow?{urlencode({'id': id})}" for id in ids_in(ledger)]
    return {path: (await client.get(path)).raise_for_status().text for path in paths}


async def test_a_secret_is_in_no_error_command_page_log_or_repr(
    capfd, caplog, app, ledger, console
):
    caplog.set_level(logging.DEBUG)
    leaky = Leaky(app)
    errors = await plant(app, leaky)
    fay, gus = [hold for hold in await app.holds() if hold.kind == "approval"]
    assert fay.args == {
        "login": {"user": "fay", "password": "[secret]", "spare": ["[secret]"]},
        "days": 1,
    }
    for misfit in ({"login": canary(15)}, {"login": {"password": [canary(15)]}}):
        errors.append(await failure(ow.Invalid, app.approve(fay.effect_id, by="al", args=misfit)))
    fixed = json.dumps({"login": fay.args["login"] | {"password": canary(16)}, "days": 2})
    waiting = await pages(console, ledger)
    assert "[secret]" in waiting["/"] and "fay" in waiting["/"]
    outputs = await commands(
        ("holds",),
        ("approve", fay.effect_id, "--by", "al", "--args", json.dumps({"login": canary(15)})),
        ("approve", fay.effect_id, "--by", "al", "--args", fixed),
        ("deny", gus.effect_id, "--by", "al", "--reason", f"It has {canary(3)}"),
    )
    await until(lambda: (canary(16), 2) in leaky.got)
    ids = ids_in(ledger)
    shows = [("show", id) for id in ids]
    outputs |= await commands(("list",), ("export",), ("verify",), *shows)

    assert (
        "[secret]" in outputs["show", "join:ann"] and '"user": "ann"' in outputs["show", "join:ann"]
    )
    assert "cannot expel" in outputs["show", "join:cy"] and "regret" in outputs["show", "join:cy"]
    assert "token was" in str(errors[2]) and "[another secret]" in str(errors[2])
    ended = await pages(console, ledger)
    assert "cannot expel" in ended["/workflow?id=join%3Acy"]
    for where, output in (*outputs.items(), *waiting.items(), *ended.items()):
        assert_clean(output, where)
    for error in errors:
        assert_clean("".join(traceback.format_exception(error)) + repr(vars(error)), "An error")
    statuses = [await app.status(id) for id in ids]
    assert_clean(repr([statuses, await app.holds()]), "A repr")
    assert "is unknown: ConnectionError: lost [secret]" in caplog.text
    assert_clean(caplog.text + "".join(capfd.readouterr()), "A log")

    # The ledger has the values themselves, and no note or cause that repeats one.
    bodies = [json.loads(bytes(p)) for (p,) in ledger.sql("SELECT payload FROM onceward.log")]
    assert TELLTALE in json.dumps(bodies)
    words = [
        body.get(name)
        for body in bodies
        for name in ("note", "cause", "reason", "residue", "mishap", "failure")
    ]
    assert "declined" in json.dumps(words)
    assert_clean(json.dumps(words), "A stored note")


async def test_hostile_text_stays_text_in_every_command_and_page(app, ledger, console):
    @app.tool(key="name", resource="{name}", visible=True)
    async def post(name: str, fields: dict) -> dict:
        return fields

    @post.undo
    async def unpost(result: dict) -> None:
        raise ow.Refused(HOSTILE)

    @app.tool(key="name", wait=0)
    async def lose(name: str) -> None:
        raise ConnectionError(HOSTILE)

    @app.tool(approval=True, wait=0)
    async def ask(text: str) -> None: ...

    @app.workflow(key="name")
    async def regret(name: str) -> None:
        await post(name, {HOSTILE: [HOSTILE]})
        raise ValueError(HOSTILE)

    await failure(ow.Aborted, regret(HOSTILE))
    lost = await failure(ow.Held, lose(HOSTILE))
    first, second = [await failure(ow.Held, ask(HOSTILE * n)) for n in (1, 2)]
    shown = await pages(console, ledger)
    assert "&lt;b id=x&gt;" in shown["/"]
    for path, page in shown.items():
        assert not [sign for sign in ("<b id=x>", "\x1b", "\u202e") if sign in page], path
    outputs = await commands(
        ("holds",),
        ("approve", first.effect_id, "--by", HOSTILE, "--args", json.dumps({HOSTILE: 1})),
        ("approve", first.effect_id, "--by", HOSTILE, "--args", json.dumps({"text": HOSTILE * 3})),
        ("deny", second.effect_id, "--by", HOSTILE, "--reason", HOSTILE),
        ("resolve", lost.effect_id, "--by", HOSTILE, "--happened", "--result", json.dumps(HOSTILE)),
        ("resolve", HOSTILE, "--by", HOSTILE, "--abort"),
        *[("show", id) for id in (HOSTILE, *ids_in(ledger))],
        ("list",),
        ("export",),
        ("verify",),
    )
    for line, output in outputs.items():
        assert output.replace("\n", "").isprintable(), line
        assert "\nforged" not in output, line
    assert "[bold]x[/]" in outputs["list",] and "\\x1b[2J" in outputs["show", f"regret:{HOSTILE}"]
    events = [json.loads(line) for line in outputs["export",].splitlines() if line.startswith("{")]
    assert f"shop:regret:{HOSTILE}" in {event.get("workflow") for event in events}
