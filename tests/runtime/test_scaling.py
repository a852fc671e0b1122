"""What many callers, sharers or staged effects cost, counted in records, wake-ups and reads."""

import asyncio
import gc

import pytest
from support.shop import Provider, held, tool
from support.waiting import until

import onceward as ow
from onceward._runtime.effect import shared_keys
from onceward._runtime.store import Store
from onceward._runtime.workflow import commit

MANY = 60


@pytest.fixture
async def app(ledger):
    """With a long lease, since a worker that loses its lease counts as another."""
    async with ow.App("shop", lease=60) as app:
        yield app


@pytest.fixture
def count(monkeypatch):
    """Gives a list, which gets the arguments of each call of a function."""

    def watch(owner, name):
        calls, function = [], getattr(owner, name)

        def counted(*args):
            calls.append(args)
            return function(*args)

        monkeypatch.setattr(owner, name, counted)
        return calls

    return watch


def joinings(ledger):
    return ledger.sql("SELECT count(*) FROM onceward.log WHERE route_status = 'joined'")[0][0]


async def test_callers_of_one_key_add_no_records(app, ledger):
    charges = Provider()
    charge = tool(app, "charge", charges)

    results = await asyncio.gather(*(charge("7") for _ in range(MANY)))

    assert (results, charges.acts, joinings(ledger)) == ([{"receipt": 1}] * MANY, ["7"], 0)


async def test_retries_of_a_held_call_add_one_record_for_each_other_worker(app, ledger):
    charges = Provider("lose_reply")
    async with ow.App("shop", lease=60) as other:
        for worker in (app, other):
            charge = tool(worker, "charge", charges)
            for _ in range(3):
                await held(charge("7"))

    assert (charges.acts, joinings(ledger)) == (["7"], 1)


async def test_a_call_wants_an_effect_anew_that_an_operator_has_given_up(app):
    charges = Provider("lose_request")
    charge = tool(app, "charge", charges)
    id = (await held(charge("7"))).effect_id
    await app.abort(id, by="operator")

    await held(charge("7"))
    await app.resolve(id, happened=False, by="operator")

    await until(lambda: charges.acts == ["7"])


async def test_a_workflow_that_joins_an_effect_wakes_only_one_of_those_who_wait(app, ledger, count):
    go, waits = asyncio.Event(), count(Store, "changed")

    @app.tool(key="order")
    async def charge(order: str) -> int:
        await go.wait()
        return 1

    @app.workflow
    async def buy() -> int:
        return await charge("7")

    buyers = asyncio.gather(*(buy() for _ in range(MANY)))
    await until(lambda: joinings(ledger) == MANY - 1)
    go.set()

    assert await buyers == [1] * MANY
    assert len([stream for _, stream, _ in waits if stream.name.startswith("effect:")]) <= 2 * MANY


async def test_workflows_that_share_a_key_in_turn_do_not_each_read_its_stream(app, count):
    charges = Provider()
    charge = tool(app, "charge", charges)

    @app.workflow
    async def buy() -> None:
        await charge("7")

    for _ in range(shared_keys.MANY):
        await buy()
    rereads = count(Store, "_catch_up")
    for _ in range(MANY):
        await buy()

    drafts = (draft for _, draft, _, verdict in rereads if verdict == "conflict")
    assert (charges.acts, list(drafts)) == (["7"], [])


def staging(app, mail, orders):
    @app.workflow(key="name")
    async def batch(name: str) -> None:
        for order in orders:
            await mail.on_commit(order)

    return batch


async def test_a_commit_does_not_look_over_its_workflow_for_each_staged_effect(app, count):
    mails, orders = Provider(ow.NotSent("busy")), [str(number) for number in range(MANY)]
    decisions = count(commit, "next_move")

    await staging(app, tool(app, "mail", mails), orders)("all")

    assert mails.acts == orders
    assert len(decisions) < 10


async def test_a_refusal_among_many_staged_effects_stops_the_rest(app):
    mails, refunds = Provider(None, None, ow.Refused("no")), Provider()

    with pytest.raises(ow.Aborted):
        await staging(app, tool(app, "mail", mails, undo=refunds), "abcde")("all")

    assert (mails.acts, [order for _, order, _ in refunds.acts]) == (["a", "b"], ["b", "a"])


async def test_an_effect_that_took_two_attempts_is_read_before_each_later_release(app, ledger):
    """Its stream is damaged meanwhile, of which no notice tells the workflow."""
    mails = Provider(ow.NotSent("busy"))

    @app.tool(key="order")
    async def mail(order: str) -> None:
        mails.send(order)
        if order == "c":
            damage = "UPDATE onceward.log SET payload_digest = 'x' WHERE effect_id = %s"
            ledger.sql(damage, [mails.requests[0]])

    error = await held(staging(app, mail, "abcde")("all"))

    assert (error.kind, mails.acts) == ("bad_seal", ["a", "b", "c"])


async def test_a_suspended_workflow_leaves_nothing_in_memory(app):
    @app.tool(key="order", wait=0)
    async def mail(order: int) -> None:
        raise TimeoutError("no reply")

    @app.workflow(key="order")
    async def book(order: int) -> None:
        await mail(order)

    for order in range(5):
        with pytest.raises(ow.Held):
            await book(order)

    def is_forgotten():
        gc.collect()
        return len(app._host().bus.store._streams) < 5

    await until(is_forgotten)
