"""A workflow function goes on with a result while the outcome is on its way to the ledger."""

import asyncio
import time

import pytest

import onceward as ow
from onceward._core.records import on_effect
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
