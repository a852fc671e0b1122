"""`app.ask` on one site: outside any workflow, in a function and in a block."""

import asyncio
import subprocess
import sys

import pytest
from support.bank import Bank
from support.pruning import command, prune, report  # noqa: F401
from support.stored import everything_readable
from support.waiting import reaches, until

import onceward as ow

PAY = {"cents": 900}

ASKER = """
import os, onceward as ow
app = ow.App("shop", lease=0.5)

@app.tool(idempotent=True)
def die() -> None:
    os.kill(os.getpid(), 9)

@app.workflow(key="order")
def pay(order: str) -> list:
    reply = app.ask_sync("billing", {"cents": 900})
    die()

pay("7")
"""


class Billing:
    """Another app, which books each message once it is opened, and replies with the row."""

    def __init__(self, ledger):
        self.app, self.bank = ow.App("billing"), Bank(ledger)

    async def open(self):
        @self.app.inbox("billing")
        async def handle(message, tx):
            await self.bank.book(message, tx)
            (row,) = await (await tx.execute("SELECT lastval()")).fetchone()
            return {"row": row}

        await self.app.holds()


@pytest.fixture
async def billing(ledger):
    billing = Billing(ledger)
    async with billing.app:
        yield billing


async def timed_out(asking):
    with pytest.raises(TimeoutError, match="outcome is unknown") as raised:
        await asking
    assert isinstance(raised.value, ow.Error)
    return raised.value.effect_id


async def dormant(app, id):
    (wait,) = (await reaches(app, id, "waiting")).waits
    assert (wait.kind, await app.holds()) == ("reply", [])
    return wait.name


async def test_a_repeat_gets_the_same_reply_and_another_payload_none(app, billing):
    await billing.open()

    replies = await asyncio.gather(*(app.ask("billing", PAY, key=7) for _ in range(5)))
    replies[0]["row"] = "changed by its caller"

    assert replies[1:] == [{"row": 1}] * 4
    assert await asyncio.to_thread(app.ask_sync, "billing", PAY, key="7") == {"row": 1}
    with pytest.raises(ow.Conflict, match="another payload"):
        await app.ask("billing", {"cents": 1}, key=7)
    assert [await app.ask("billing", PAY) for _ in range(2)] == [{"row": 2}, {"row": 3}]
    assert len(billing.bank.keys) == 3


async def test_only_the_try_that_commits_replies(app, ledger):
    bank, replies = Bank(ledger), [object(), "x" * (2 << 20), None]

    @app.inbox("billing")
    def handle(message, tx):
        bank.book(message, tx)
        return replies.pop(0)

    assert await app.ask("billing", PAY, key="7") is None
    assert (replies, bank.keys) == ([], ["7"])


async def test_a_held_ask_waits_for_a_person(app):
    replies = [object(), "mended"]
    app.inbox("billing", tries=1)(lambda message: replies.pop(0))

    asking = asyncio.create_task(app.ask("billing", PAY))
    (hold,) = await until(app.holds)
    assert "The reply cannot be stored" in hold.reason and not asking.done()
    await app.resolve(hold.effect_id, happened=False, by="ada")

    assert await asking == "mended"


async def test_what_a_person_has_ended_has_no_reply(app):
    done, dropped = [await timed_out(app.ask("billing", PAY, key=k, timeout=0)) for k in (1, 2)]
    await app.resolve(done, happened=True, by="ada")
    await app.abort(dropped, by="ada")

    with pytest.raises(ow.Error, match="a person marked it done") as raised:
        await app.ask("billing", PAY, key=1)
    assert not isinstance(raised.value, ow.Refused)
    with pytest.raises(ow.Refused, match="discarded"):
        await app.ask("billing", PAY, key=2)


async def test_an_ask_with_no_key_joins_one_whose_caller_got_no_outcome(app, billing):
    first = await timed_out(app.ask("billing", PAY, timeout=0))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(app.ask("billing", PAY), 0.2)
    assert await timed_out(app.ask("billing", PAY, timeout=0)) == first
    await billing.open()

    assert await app.ask("billing", PAY) == {"row": 1}
    assert await app.ask("billing", PAY) == {"row": 2}
    assert len(billing.bank.keys) == 2


async def test_a_plain_message_keeps_no_reply(app, ledger):
    app.inbox("billing")(lambda message: f"secret-{message.key}")

    await reaches(app, await app.send("billing", PAY, key="sent"), "done")
    with pytest.raises(ow.Conflict, match="first sent with send"):
        await app.ask("billing", PAY, key="sent")
    assert await app.ask("billing", PAY, key="asked") == "secret-asked"
    id = await app.send("billing", PAY, key="asked")

    assert "secret-sent" not in everything_readable(ledger)
    assert "secret-asked" not in str(ledger.raw_sql("SELECT payload FROM onceward.log"))
    assert "secret-asked" not in repr(await app.status(id)) + await command("show", id, "--json")


async def test_no_other_tenant_or_app_gets_the_reply(app, billing):
    await billing.open()
    rows = []
    for tenant in ("acme", "zenith", "acme"):
        with ow.tenant(tenant):
            rows.append((await app.ask("billing", PAY, key=7))["row"])

    assert rows == [1, 2, 1]
    assert await app.ask("billing", PAY, key=7) == {"row": 3}
    assert await billing.app.ask("billing", PAY, key=7) == {"row": 4}


async def test_a_key_that_spells_out_a_tenant_gets_no_reply_of_theirs(app, billing, prune):  # noqa: F811
    await billing.open()

    @app.workflow
    async def pay() -> dict:
        return await app.ask("billing", PAY, key=7)

    await app.ask("billing", PAY, key="acme:8")
    with ow.tenant("acme"):
        reply = await pay()
    for _ in range(2):
        with pytest.raises(ow.Conflict, match="sent for a tenant"):
            await app.ask("billing", PAY, key="acme:7")
        with ow.tenant("acme"):
            assert await app.ask("billing", PAY, key=7) == reply
            with pytest.raises(ow.Conflict, match="sent with no tenant"):
                await app.ask("billing", PAY, key=8)
        await prune()


@pytest.mark.parametrize("payload", [PAY, {"other": 1}])
async def test_a_key_that_spells_out_a_tenant_is_not_taken_for_their_message(app, payload):
    @app.workflow
    async def post(key: str) -> str:
        return await app.send("billing", PAY, key=key)

    await app.send("billing", payload, key="acme:8")
    with ow.tenant("acme"):
        first = await post("7")
        assert await app.send("billing", PAY, key=7) == first
        with pytest.raises(ow.Conflict, match="sent with no tenant"):
            await app.send("billing", PAY, key=8)
    with pytest.raises(ow.Conflict, match="sent for a tenant, so it may be somebody else's"):
        await app.send("billing", payload, key="acme:7")


async def test_where_it_cannot_be_made_it_says_why(app, ledger):
    @app.inbox("outer", tries=1)
    async def handle(message):
        await app.ask("billing", PAY)

    @app.step
    async def look():
        await app.ask("billing", PAY)

    @app.workflow
    async def in_step():
        await look()

    @app.workflow(require="compensation-safe")
    async def careful():
        await app.ask("billing", PAY)

    await app.send("outer", 1)
    assert "inside a handler" in (await until(app.holds))[0].reason
    with pytest.raises(ow.Error, match="inside the step"):
        await in_step()
    with pytest.raises(ow.Aborted, match="Use send"):
        await careful()
    with pytest.raises(ow.Invalid, match="block this event loop"):
        app.ask_sync("billing", PAY)
    with pytest.raises(ow.Invalid, match="timeout"):
        await app.ask("billing", PAY, timeout=-1)
    assert not ledger.sql("SELECT FROM onceward.streams WHERE app = 'bus:billing'")


async def test_each_attempt_of_a_tool_makes_the_same_ask(app, billing):
    await billing.open()
    seen = []

    @app.tool(idempotent=True)
    async def bill() -> None:
        seen.append(await app.ask("billing", PAY))
        if len(seen) == 1:
            raise ConnectionError

    await bill()
    assert (seen, len(billing.bank.keys)) == ([{"row": 1}] * 2, 1)


async def test_a_tool_that_asks_again_after_a_timeout_joins_its_first_ask(app, billing):
    seen = []

    @app.tool(idempotent=True)
    async def bill() -> None:
        if not seen:
            await timed_out(app.ask("billing", PAY, timeout=0))
            await billing.open()
        seen.append([await app.ask("billing", PAY), await app.ask("billing", {"cents": 1})])
        if len(seen) == 1:
            raise ConnectionError

    await bill()
    assert (seen, len(billing.bank.keys)) == ([[{"row": 1}, {"row": 2}]] * 2, 2)


async def test_workflows_are_suspended_until_the_reply_that_they_share(app, billing):
    @app.workflow(key="n")
    async def pay(n: int) -> dict:
        return await app.ask("billing", PAY, key="7")

    ask = await dormant(app, await pay.start(1))
    called = asyncio.create_task(pay(2))
    assert await dormant(app, await pay.start(3)) == ask
    await billing.open()

    assert [await app.result("pay:1"), await called, await app.result("pay:3")] == [{"row": 1}] * 3
    assert billing.bank.keys == ["7"]
    assert f"the reply to {ask}" in await command("show", "pay:1", "--json")


async def test_a_reply_wakes_its_workflow_however_long_that_has_waited(app, billing, ledger):
    @app.workflow(key="n")
    async def pay(n: int) -> dict:
        return await app.ask("billing", PAY)

    await dormant(app, id := await pay.start(1))
    ledger.sql("UPDATE onceward.streams SET due_at = NULL WHERE app = 'shop' RETURNING 1")
    await billing.open()

    assert await app.result(id, 30) == {"row": 1}


async def test_asks_side_by_side_keep_their_replies_through_re_runs(app, billing):
    runs = []

    @app.workflow(key="n")
    async def pay(n: int) -> list:
        replies = await asyncio.gather(*(app.ask("billing", {"cents": c}) for c in (1, 2, 3, 3)))
        runs.append([reply["row"] for reply in replies])
        await app.receive("go")
        return runs[-1]

    await reaches(app, id := await pay.start(1), "waiting")
    await billing.open()
    await until(lambda: runs)
    await reaches(app, id, "waiting")
    await app.signal(id, "go")

    assert sorted(await app.result(id)) == [1, 2, 3, 4]
    assert len(runs) == 2 and runs[0] == runs[1] and len(billing.bank.keys) == 4


async def test_a_re_run_meets_a_caught_timeout_again_and_its_retry_joins(app, billing):
    @app.workflow(key="n")
    async def pay(n: int) -> list:
        try:
            return ["in time", await app.ask("billing", PAY, timeout=0.05)]
        except TimeoutError:
            return ["late", await app.ask("billing", PAY)]

    await dormant(app, id := await pay.start(1))
    await billing.open()

    assert await app.result(id) == ["late", {"row": 1}]
    assert len(billing.bank.keys) == 1


async def test_a_timeout_that_is_not_caught_undoes_nothing(app, billing):
    acts = []

    @app.tool
    async def reserve() -> None:
        acts.append("reserve")

    @reserve.undo
    async def release(result) -> None:
        acts.append("release")

    @app.workflow(key="n")
    async def pay(n: int) -> dict:
        await reserve()
        return await app.ask("billing", PAY, timeout=0.05)

    with pytest.raises(ow.Held, match="outcome is unknown"):
        await pay(1)
    await billing.open()

    assert await app.result("pay:1", 30) == {"row": 1}
    assert (acts, len(billing.bank.keys)) == (["reserve"], 1)


async def test_a_workflow_whose_worker_died_sees_the_same_reply(ledger, billing):
    await billing.open()
    died = await asyncio.to_thread(subprocess.run, [sys.executable, "-c", ASKER], env=ledger.env)
    assert died.returncode == -9
    app = ow.App("shop")

    @app.tool(idempotent=True)
    def die() -> None: ...

    @app.workflow(key="order")
    def pay(order: str) -> list:
        reply = app.ask_sync("billing", PAY)
        die()
        return [reply]

    async with app:
        assert await app.result("pay:7", 30) == [{"row": 1}]
    assert len(billing.bank.keys) == 1


async def test_a_block_asks_at_once_and_goes_on_after_a_timeout(app, billing):
    async def turn(timeout):
        async with app.begin("order-7"):
            return await app.ask("billing", PAY, timeout=timeout)

    await timed_out(turn(0.05))
    await billing.open()

    assert await turn(None) == await turn(None) == {"row": 1}
    assert (await app.status("order-7")).state == "committed"
    assert len(billing.bank.keys) == 1


async def test_a_prune_keeps_short_replies_and_an_erasure_none_of_theirs(app, ledger, prune):  # noqa: F811
    replies, handled = {"short": "yes", "long": "x" * 2000, "who": "alice@example.com"}, []

    @app.inbox("billing")
    def handle(message):
        handled.append(message.key)
        return replies[message.key]

    for key in replies:
        await app.ask("billing", PAY, key=key)
    await report("erase", replies["who"], "--apply", "--database-url", ledger.owner_url)
    await prune()

    assert "alice" not in everything_readable(ledger)
    assert await app.ask("billing", PAY, key="short") == "yes"
    with pytest.raises(ow.Error, match="it was pruned"):
        await app.ask("billing", PAY, key="long")
    with pytest.raises(ow.Error):
        await app.ask("billing", PAY, key="who")
    assert handled == [*replies]
    await command("verify")
