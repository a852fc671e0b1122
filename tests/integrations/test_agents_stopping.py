"""An app that stops, or loses its database, between an agent's write and the answer to it."""

import asyncio

from support.link import Link

import onceward as ow
from onceward._app.execute.calling import play_async
from onceward._core.dedup.conversation_position import Place
from onceward._runtime.dedup.conversation import Conversation
from onceward.integrations._agents.guard import Guard, Use
from onceward.integrations._agents.sender import Dialect


def paying(app, pay):
    place = Place("chat", "turn", 1, "pay", call="first")
    use = Use("pay", {"order": "7"}, {"order": {}}, place, pay, True, passed={"order"})
    return play_async(Guard(app, None, False, Dialect(lambda value: value)).call(use))


async def test_a_write_that_ends_while_the_app_drains_gives_its_result(ledger):
    app, began, paid = ow.App("shop"), asyncio.Event(), []

    async def pay(_):
        began.set()
        while app.why_not_ready() is None:
            await asyncio.sleep(0.01)
        paid.append("7")
        return "paid"

    async with app:
        call = asyncio.create_task(paying(app, pay))
        await began.wait()
    outcome = await call

    async with app:
        assert paid == ["7"]
        assert outcome.value == "paid" or outcome.hold["effect_id"]


async def test_an_outage_after_a_write_is_a_hold_that_names_it(ledger, monkeypatch):
    paid, hear, loop = [], Conversation.hear, asyncio.get_running_loop()

    async def pay(_):
        paid.append("7")
        return "paid"

    async with Link(ledger.cluster) as link:

        async def cut_off(*args):
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(sever(), loop))
            return await hear(*args)

        async def sever():
            link.sever()

        monkeypatch.setattr(Conversation, "hear", cut_off)
        async with ow.App("shop", database_url=link.instead_of(ledger.url), lease=2) as app:
            outcome = await paying(app, pay)
            link.restore()

            assert (await app.status(outcome.hold["effect_id"])).state == "committed"
    assert paid == ["7"]
