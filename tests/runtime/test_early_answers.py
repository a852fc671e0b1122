"""A workflow function goes on with a result while the outcome is on its way to the ledger."""

import asyncio
import itertools
import threading
import time

import pytest
from support.waiting import reaches, until

import onceward as ow
from onceward._core.records import on_effect
from onceward._ledger.postgres import Postgres
from onceward._runtime import early_answer
from onceward._runtime.session import Command


@pytest.fixture
async def app(ledger):
    """No busy machine can cost it its lease, after which an outcome would be written alone."""
    async with ow.App("shop", lease=60) as app:
        yield app


@pytest.fixture
def patient(monkeypatch):
    """An outcome is written only with the next write, or when something waits for it."""
    monkeypatch.setattr(early_answer, "COMMIT_DELAY", 600)


def outcomes(ledger):
    return ledger.sql("SELECT count(*) FROM onceward.log WHERE route_status = 'observed'")[0][0]


async def test_each_outcome_shares_a_commit_with_what_follows(app, ledger, patient):
    @app.tool(key=("order", "number"))
    async def post(order: str, number: int) -> int:
        assert outcomes(ledger) == number
        return number + 1

    @app.workflow(key="order")
    async def book(order: str) -> int:
        return await post(order, await post(order, await post(order, 0)))

    assert await book("1") == 3
    commits = "SELECT array_agg(route_status ORDER BY route_status) FROM onceward.log"
    assert [
        kinds for (kinds,) in ledger.sql(f"{commits} GROUP BY issued_at ORDER BY issued_at")
    ] == [
        ["begun"],
        ["asked", "intent"],
        ["asked", "intent", "observed"],
        ["asked", "intent", "observed"],
        ["committed", "observed"],
    ]
    assert ledger.sql("SELECT count(DISTINCT xmin::text) FROM onceward.log") == [(5,)]


@pytest.mark.parametrize("is_async", [True, False])
async def test_an_outcome_is_written_while_its_function_blocks(app, ledger, is_async):
    def block_until_written():
        give_up = time.monotonic() + 30
        while not outcomes(ledger) and time.monotonic() < give_up:
            time.sleep(0.01)
        return outcomes(ledger)

    async def post(order: str) -> None: ...

    async def book(order: str) -> int:
        await tool(order)
        return block_until_written()

    def plain_post(order: str) -> None: ...

    def plain_book(order: str) -> int:
        tool(order)
        return block_until_written()

    tool = app.tool(post if is_async else plain_post, key="order")
    workflow = app.workflow(book if is_async else plain_book, key="order")

    assert await (workflow("1") if is_async else asyncio.to_thread(workflow, "1")) == 1


@pytest.mark.parametrize("then", ["step", "read", "resource", "branch", "nested", "undo"])
async def test_nothing_leaves_a_workflow_before_the_outcome_is_durable(app, ledger, patient, then):
    seen = []

    async def look(order: str) -> None:
        seen.append(outcomes(ledger))

    @app.tool(key="order")
    async def charge(order: str) -> None: ...

    @charge.undo
    async def refund(result: None, order: str) -> None:
        await look(order)

    async def give_up(order):
        raise ValueError("sold out")

    branch = app.tool(look, name="branch")
    ways = {
        "step": app.step(look),
        "read": app.tool(look, name="read", read_only=True),
        "resource": app.tool(look, name="post", resource="account"),
        "branch": lambda order: asyncio.gather(branch(order)),
        "nested": app.workflow(look, name="nested"),
        "undo": give_up,
    }

    @app.workflow(key="order")
    async def book(order: str) -> None:
        await charge(order)
        await ways[then](order)

    await asyncio.gather(book("1"), return_exceptions=then == "undo")

    assert seen == [1]


@pytest.mark.parametrize("then", ["an effect", "a step", "its return"])
async def test_a_result_that_the_ledger_does_not_bear_out_leads_nowhere(app, patient, then):
    given, passed_on = [], []

    async def confirm_otherwise(worker, id):
        await worker.store.refresh([stream := worker.store.key(id)])
        body = {"attempt": 1, "ended": time.time(), "seen": "confirmed", "result": "theirs"}
        record = on_effect.OBSERVED(id, body)
        await worker.store.change([stream], lambda draft: draft.add(stream, record))

    @app.tool(key="order")
    async def charge(order: str) -> str:
        id = ow.current().effect_id
        await Command(other._host(), lambda worker: confirm_otherwise(worker, id))
        return "ours"

    async def pass_on(receipt: str) -> str:
        passed_on.append(receipt)
        return receipt

    ways = {"an effect": app.tool(pass_on), "a step": app.step(pass_on)}

    @app.workflow(key="order")
    async def book(order: str) -> str:
        given.append(receipt := await charge(order))
        return await ways[then](receipt) if then in ways else receipt

    async with ow.App("other") as other:
        assert await book("1") == "theirs"

    assert given == ["ours", "theirs"]
    assert passed_on == ["theirs"] * (then in ways)


@pytest.fixture
def flowing(app, monkeypatch):
    """The ledger takes no write while this is cleared."""
    flowing, append = threading.Event(), Postgres.append

    async def stalled(ledger, write):
        while not flowing.is_set():
            await asyncio.sleep(0.005)
        return await append(ledger, write)

    monkeypatch.setattr(Postgres, "append", stalled)
    flowing.set()
    yield flowing
    flowing.set()


@pytest.mark.parametrize("then", ["step", "staged", "nested", "effect"])
@pytest.mark.parametrize("behind", ["an outcome", "a busy runtime"])
async def test_a_call_that_is_given_up_while_it_waits_is_the_same_when_retried(
    app, flowing, then, behind
):
    ids, seen, sent = itertools.count(1), [], []

    @app.tool(key="order")
    async def charge(order: str) -> None:
        if behind == "an outcome":
            flowing.clear()

    @app.tool
    async def mail(order: str) -> None:
        sent.append(order)

    @app.step
    async def new_id(order: str) -> int:
        return next(ids)

    @app.workflow
    async def inner(order: str) -> None:
        await mail(order)

    call = {"step": new_id, "staged": mail.on_commit, "nested": inner, "effect": mail}[then]

    @app.workflow(key="order")
    async def book(order: str) -> None:
        await charge(order)
        if seen:
            return seen.append(await call(order))
        if behind == "a busy runtime":
            await app.holds()
            flowing.clear()
            app._host().post(flowing.wait)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05):
                await call(order)
        flowing.set()
        seen.append(await call(order))
        if then != "staged":
            raise TypeError("so that it is run again")

    await book.start("1")
    await reaches(app, "book:1", "committed")

    assert len(set(seen)) == 1
    assert sent == ["1"] * (then != "step")


async def test_commands_that_wait_for_an_outcome_keep_their_order(app, flowing):
    ids, seen = [], []

    @app.tool(key="order")
    async def charge(order: str) -> None:
        flowing.clear()

    @app.step
    async def new_id() -> int:
        ids.append(len(ids))
        return ids[-1]

    @app.workflow(key="order")
    async def book(order: str) -> None:
        await charge(order)
        branches = []
        # They keep coming until the first has run.
        while len(branches) < (len(seen[0]) if seen else 0 if ids else 300):
            branches.append(asyncio.create_task(new_id()))
            await asyncio.sleep(0)
            time.sleep(0.00002)
            flowing.set()
        seen.append(await asyncio.gather(*branches))
        if len(seen) == 1:
            raise TypeError("so that it is run again")

    await book.start("1")
    await reaches(app, "book:1", "committed")

    assert seen[0] == seen[1]


async def test_a_workflow_that_acts_as_an_operator_waits_for_the_outcome(app, ledger, patient):
    @app.tool(key="order", approval=True, wait=0)
    async def pay_out(order: str) -> None: ...

    @app.tool(key="order")
    async def charge(order: str) -> None: ...

    @app.workflow(key="order")
    async def book(order: str, payout: str) -> None:
        await charge(order)
        await app.approve(payout, by="book")

    with pytest.raises(ow.Held) as held:
        await pay_out("1")
    await book("1", held.value.effect_id)
    await until(lambda: outcomes(ledger) == 2)

    kinds = ledger.sql("SELECT route_status FROM onceward.log ORDER BY xmin::text::bigint")
    assert kinds.index(("observed",)) < kinds.index(("approved",))
