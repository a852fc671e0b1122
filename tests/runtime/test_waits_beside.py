"""Waits beside nested workflows, other workflows' outcomes, resources and secrets."""

import asyncio
import contextlib
import subprocess
import sys
import time

import pytest
from support.deploys import as_printed, command_line, hold_of
from support.shop import Provider, tool
from support.waiting import reaches, until

import onceward as ow


async def test_the_bug_of_a_workflow_that_is_awaited_undoes_nothing(app):
    refunds, broken, handled = Provider(), [True], []
    charge = tool(app, "charge", Provider(), undo=refunds)

    @app.workflow(key="id")
    async def check(id: str):
        return {}["verdict"] if broken else "fine"

    @app.workflow(key="id")
    async def order(id: str):
        await charge(id)
        try:
            return await app.result(f"check:{id}")
        except Exception as error:
            handled.append(error)
            raise

    with pytest.raises(ow.Aborted):
        await check("7")
    id = await order.start("7")
    await hold_of(app, "dependency")
    broken.clear()
    await check.retry("7")
    assert (await app.result(id), refunds.acts, handled) == ("fine", [], [])


async def test_a_timer_beside_another_workflows_outcome_fires(app):
    @app.workflow(key="id")
    async def slow(id: str):
        await app.receive("never")

    @app.workflow(key="id")
    async def impatient(id: str):
        tasks = [*map(asyncio.create_task, (app.result(f"slow:{id}"), app.sleep(2.5)))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return [task.cancel() for task in tasks]

    await slow.start("7")
    assert await app.result(await impatient.start("7"), timeout=30) == [True, False]


@pytest.mark.parametrize("then", ["retried", "alone", "caught"])
async def test_a_nested_workflow_that_aborts_keeps_its_signals(app, then):
    broken = [True]

    @app.workflow(key="id")
    async def vote(id: str):
        if broken:
            raise ValueError("no")
        return await app.receive("vote", timeout=0), await app.receive("vote", timeout=0)

    @app.workflow(key="id")
    async def board(id: str):
        with contextlib.suppress(*[ow.Aborted] * (then == "caught")):
            return await vote(id)

    await app.signal("vote:7", "vote", "yes", key=1)
    await app.signal("vote:7", "vote", "no", key=2)
    with contextlib.suppress(ow.Aborted):
        await board("7")
    assert (await app.status("board:7")).signals == ()
    broken.clear()
    await app.signal("vote:7", "vote", "yes", key=1)
    assert await (board.retry if then == "retried" else vote)("7") == ("yes", "no")


async def test_a_nested_workflow_that_has_returned_takes_no_signal(app):
    @app.workflow(key="id")
    async def inner(id: str): ...

    @app.workflow(key="id")
    async def outer(id: str):
        await inner(id)
        await app.receive("go")

    await reaches(app, await outer.start("7"), "waiting")
    with pytest.raises(ow.Conflict, match="inner:7 has ended"):
        await app.signal("inner:7", "go")


async def test_a_discarded_part_does_not_keep_a_re_run_from_its_signal(app, monkeypatch):
    monkeypatch.setattr("onceward._runtime.workflow.waits.PATIENCE", 600)
    charge = tool(app, "charge", Provider(), undo=Provider())

    @app.step
    async def price() -> int:
        return 9

    @app.workflow(key="id")
    async def inner(id: str):
        await charge(id, await price())
        await app.sleep(0)
        raise ValueError("no")

    @app.workflow(key="id")
    async def outer(id: str):
        with contextlib.suppress(ow.Aborted):
            await inner(id)
        word = await asyncio.wait_for(asyncio.create_task(app.receive("word")), 600)
        await app.receive("go")
        return word

    await app.signal("outer:7", "word", "yes")
    await reaches(app, id := await outer.start("7"), "waiting")
    await app.signal(id, "go")
    assert await app.result(id, timeout=30) == "yes"


async def test_those_who_wait_for_a_resource_leave_room_for_its_holder(app, monkeypatch):
    monkeypatch.setattr("onceward._runtime.room.MOST_THREADS", 20)
    began = set()

    @app.tool(key="number", resource="account", wait=600)
    def pay(number: int) -> None: ...

    @app.workflow(key="number")
    def job(number: int):
        began.add(number)
        pay(number)
        if number == 0:
            app.receive_sync("go")

    await reaches(app, await asyncio.to_thread(job.start, 0), "waiting")
    ids = await asyncio.to_thread(list, map(job.start, range(1, 25)))
    await until(lambda: len(began) > 20)
    await app.signal("job:0", "go")
    await asyncio.gather(*(app.result(id, timeout=60) for id in ids))


async def test_an_abort_of_a_sleeper_finds_the_arguments_of_its_undo(app, monkeypatch):
    monkeypatch.setattr("onceward._runtime.workflow.unstored_arguments.LONGEST_REPLAY", 600)
    refunds = []

    @app.tool(key="order", omit="client")
    async def charge(client: list, order: str) -> None: ...

    @charge.undo
    async def refund(result, client, order):
        client.append(order)

    @app.workflow(key="id")
    async def book(id: str):
        await charge(refunds, id)
        await app.receive("never")

    await reaches(app, id := await book.start("7"), "waiting")
    await app.abort(id, by="al")
    await reaches(app, id, "aborted")
    assert refunds == ["7"]


async def test_a_secret_stays_hidden_in_the_workflows_that_are_given_it(app):
    @app.workflow(key="id", secret="token")
    async def source(id: str, token: str):
        await app.signal(f"signalled:{id}", "token", {"is": token})
        return token

    @app.workflow(key="id")
    async def signalled(id: str):
        return await app.receive("token")

    @app.workflow(key="id")
    async def awaiting(id: str):
        return await app.result(f"source:{id}")

    token = await source("7", "sk_live_not_for_show")
    assert (await signalled("7"), await awaiting("7")) == ({"is": token}, token)
    for name in ("signalled", "awaiting"):
        assert token not in await command_line("show", f"{name}:7")


async def test_a_workflow_starts_others_once_and_they_go_on_without_it(app):
    mail = tool(app, "mail", provider := Provider(), key=None)

    @app.workflow(key="id", tenant="shop")
    async def renew(id: str, shop: str, token: str):
        await app.receive("paid")
        await mail(shop)

    @app.workflow
    async def remind(text: str):
        await mail(text)

    @app.workflow(key="id", secret="token")
    async def daily(id: str, token: str):
        ids = [await renew.start(id, shop, token) for shop in ("acme", "globex")]
        ids += [await remind.start_after(time.time() % 0.5, "reminder") for _ in range(2)]
        seen.append(ids)
        await app.receive("go")
        raise ValueError("no")

    seen = []
    await reaches(app, id := await daily.start("7", "sk_live_not_for_show"), "waiting")
    await app.signal(id, "go")
    assert len((await reaches(app, id, "residue")).residue) == 4
    assert seen[0] == seen[-1] and len(seen) > 1
    await app.signal("renew@acme:7", "paid")
    await asyncio.gather(*map(app.result, (seen[0][0], *seen[0][2:])))
    assert sorted(provider.acts) == ["acme", "reminder", "reminder"]
    await reaches(app, "renew@globex:7", "waiting")
    for shown in (id, "renew@globex:7"):
        assert "not_for_show" not in await command_line("show", shown)


async def test_a_payload_that_cannot_be_read_holds_until_a_person_has_it_given_as_json(app):
    @app.workflow(key="id")
    async def renew(id: str):
        return await app.receive("card")

    script = """if True:
        import dataclasses, onceward
        @dataclasses.dataclass
        class Card:
            last: str
        onceward.App("shop").signal_sync("renew:7", "card", Card("4242"))
    """
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", script], check=True)
    id = await renew.start("7")
    await as_printed(await hold_of(app, "bug"), "continue")
    assert await app.result(id) == {"last": "4242"}
