"""Claims that run out, and the commands for the bus, with real processes."""

import json
import signal
import stat
import subprocess

import psutil
import pytest
from support.bank import Bank
from support.commands import HOSTILE, ONCEWARD, refusal, report, run
from support.paths import TESTS
from support.street import Street
from support.waiting import reaches, until

import onceward as ow
from onceward._bus.intake import Intake
from onceward._core.messaging import wire
from onceward._core.messaging.message import MOST_LOST
from onceward._core.records.envelope import Envelope


@pytest.fixture
def start(ledger):
    started = []

    def start(*arguments):
        arguments = arguments or ("worker", "support.inbox_worker:app")
        started.append(subprocess.Popen([ONCEWARD, *arguments], cwd=TESTS))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def claimed(ledger):
    return ledger.sql("SELECT count(*) FROM onceward.streams WHERE owner IS NOT NULL")[0][0]


async def test_a_frozen_worker_is_reaped_and_commits_nothing_when_it_wakes(ledger, start):
    bank = Bank(ledger)
    async with ow.App("till") as till:
        id = await till.send("billing", {"cents": 1, "signal": "SIGSTOP"}, key="7")
    frozen = start()
    await until(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
    assert claimed(ledger) == 1

    reaper = start("reap")
    await until(lambda: not claimed(ledger))
    app = ow.App("shop")

    @app.inbox("billing")
    async def handle(message, tx):
        await bank.book(message, tx)

    async with app:
        await reaches(app, id, "done")
    for process in (frozen, reaper):
        process.send_signal(signal.SIGCONT)
        process.terminate()
        assert process.wait(30) == 0

    assert bank.keys == ["7"]
    assert await report("reap", "--once") == {"freed": 0}


async def test_a_message_that_kills_its_workers_is_held_and_its_neighbours_go_on(
    app, ledger, start
):
    bank, deaths = Bank(ledger), 0
    poison = await app.send("billing", {"cents": 1, "signal": "SIGKILL"}, key="poison")
    others = [await app.send("billing", {"cents": 1}, key=n) for n in range(5)]
    worker = start()

    async def is_held():
        nonlocal worker, deaths
        if worker.poll() is not None:
            worker, deaths = start(), deaths + 1
        return (await app.status(poison)).state == "held"

    await until(is_held, 100)
    for id in others:
        await reaches(app, id, "done")

    assert (deaths, sorted(bank.keys)) == (MOST_LOST, list("01234"))


async def test_an_operator_sees_a_held_message_and_decides(app):
    @app.inbox("billing", tries=1)
    async def handle(message):
        raise ValueError(HOSTILE)

    id = await app.send("billing", {"note": HOSTILE}, key=HOSTILE)
    await reaches(app, id, "held")

    assert [hold["effect_id"] for hold in await report("holds")] == [id]
    shown = await report("show", id)
    assert (shown["state"], shown["payload"], shown["key"]) == ("held", {"note": HOSTILE}, HOSTILE)
    assert "\x1b" not in (await run("show", id)).stdout
    assert (await report("resolve", id, "--happened", "--by", "ops"))["state"] == "done"
    assert "already done" in await refusal("resolve", id, "--abort")
    assert "no message" in await refusal("show", "msg-" + "0" * 32)


async def test_an_abort_does_not_mistake_a_workflow_for_the_message_that_it_is_named_after(app):
    street, id = Street(app), await app.send("billing", {"cents": 5}, key="7")
    mail = street.tool("mail")
    street.faults["mail"].append("lose_reply")
    with pytest.raises(ow.Held):
        async with app.begin(id):
            await mail("7")

    with pytest.raises(ow.Conflict, match="both a message and a workflow"):
        await app.abort(id, by="ops")
    assert "both a message and a workflow" in await refusal("resolve", id, "--abort")

    assert (await report("resolve", id, "--happened"))["state"] == "done"
    assert (await report("resolve", id, "--abort"))["app"] == app.name
    assert "already done" in await refusal("resolve", id, "--abort")


async def test_a_producer_is_rotated_and_revoked_while_the_site_runs(app, tmp_path):
    host, seen = app._host(), []

    async def issue(command, file, *options):
        await run("producers", command, "partner", "--output", str(tmp_path / file), *options)
        return wire.Credential.read((tmp_path / file).read_bytes())

    async def send(credential, key):
        envelope = Envelope("e", key, 1, "partner", 1, 0, "billing", "message", 0, "", b"1")
        body = wire.dump(credential.seal(envelope))
        return json.loads((await host.ask(lambda _: Intake(host.bus).receive(body))).payload)["id"]

    first = await issue("add", "first", "--send-to", "billing")
    assert stat.S_IMODE((tmp_path / "first").stat().st_mode) == 0o600
    again = ("producers", "add", "partner", "--output")
    assert "File exists" in await refusal(*again, str(tmp_path / "first"))
    assert "exists. To give it" in await refusal(*again, str(tmp_path / "other"))
    assert not (tmp_path / "other").exists()

    second = await issue("rotate", "second")
    ids = [await send(first, "1"), await send(second, "2")]
    assert (await report("producers", "retire", "partner"))["key_versions"] == [2]
    with pytest.raises(ow.Held, match="retired") as retired:
        await send(first, "3")
    assert (await report("resolve", retired.value.effect_id, "--abort"))["state"] == "discarded"
    assert "revoked" in (await run("producers", "revoke", "partner")).stdout
    third = await issue("rotate", "third")

    @app.inbox("billing", concurrency=1)  # side by side, the two could be held in either order
    async def handle(message):
        seen.append((message.producer, message.key))

    await reaches(app, await send(third, "4"), "done")
    assert [(hold.effect_id, hold.kind) for hold in await app.holds()] == [
        (id, "revoked") for id in ids
    ]
    await app.resolve(ids[1], happened=False, by="ops")
    await reaches(app, ids[1], "done")
    assert seen == [("remote:partner", "4"), ("remote:partner", "2")]
    assert await report("producers", "list") == [
        {"name": "partner", "key_versions": [3], "sends_to": ["billing"], "reads": []}
    ]


async def test_an_operator_drops_a_flood_of_arrivals_at_once(app):
    host = app._host()
    for key, name in enumerate(("stranger", "stranger", "other")):
        body = wire.dump(Envelope("e", str(key), 1, name, 1, 0, "billing", "message", 0, "", b"1"))
        with pytest.raises(ow.Held):
            await host.ask(lambda _, body=body: Intake(host.bus).receive(body))

    assert await report("drop-arrivals", "--producer", "remote:stranger") == {"dropped": 2}
    assert await report("drop-arrivals") == {"dropped": 1}
