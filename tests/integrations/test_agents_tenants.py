"""Tenants whose conversations have the same id."""

# ruff: noqa: F811

from contextvars import ContextVar

import pytest
from support.agents import FRAMEWORKS, call, driver
from support.agents.fixtures import app, ledger, shared_ledger  # noqa: F401

import onceward as ow

A, B = (call("pay", invoice=invoice) for invoice in "AB")
SHOP = ContextVar("shop")
BY_CONTEXT = {"tenant": lambda: SHOP.get()}
BY_CALL = {"tenant": lambda invoice: SHOP.get()}

each = pytest.mark.parametrize("framework", FRAMEWORKS)


def payer(first_error=None):
    paid = []

    async def pay(invoice: str) -> str:
        paid.append(invoice)
        if first_error and len(paid) == 1:
            raise first_error
        return f"r{len(paid)}"

    return pay, paid


async def refund(invoice: str) -> str:
    return "refunded"


@each
@pytest.mark.parametrize(
    "contracts",
    [{"pay": BY_CONTEXT}, {"pay": BY_CALL}, {"refund": BY_CONTEXT}],
    ids=["context", "call", "another tool"],
)
async def test_a_tenant_from_a_contract_does_not_wait_for_anothers_hold(app, framework, contracts):
    pay, paid = payer(TimeoutError)
    SHOP.set("acme")
    assert (await driver(framework)(app, [pay, refund], [[A]], contracts).say("Go")).paused
    SHOP.set("globex")
    assert (await driver(framework)(app, [pay, refund], [], contracts).say("Go")).output == "done"
    done = await driver(framework)(app, [pay, refund], [[A]], contracts).say("Go")
    assert (paid, done.told, done.output) == (["A", "A"], ["r2"], "done")


@each
@pytest.mark.parametrize("terms", [BY_CONTEXT, BY_CALL], ids=["context", "call"])
async def test_a_tenants_later_run_still_waits_for_its_own_hold(app, framework, terms):
    pay, _ = payer(TimeoutError)
    SHOP.set("acme")
    agent = driver(framework)(app, [pay], {"Go": [[A]], "News?": []}.get, {"pay": terms})
    paused = await agent.say("Go")
    if framework == "langchain":
        assert (await agent.say("News?")).paused
    elif terms is BY_CONTEXT:
        with pytest.raises(ow.Held):
            await agent.say("News?")
    assert (await agent.resume(paused)).paused


@pytest.mark.parametrize("second", ["globex", None])
@pytest.mark.parametrize("terms", [{}, {"tenant": ow.SHARED}], ids=["own", "shared"])
async def test_no_turn_back_tells_of_another_tenants_call(app, terms, second):
    pay, paid = payer(RuntimeError("acme's card"))
    with ow.tenant("acme"):
        await driver("pydantic_ai")(app, [pay], [[A]], {"pay": terms}).say("Go")
    agent = driver("pydantic_ai")(app, [pay], [[B]], {"pay": terms})
    if second:
        with ow.tenant(second):
            done = await agent.say("Go")
    else:
        done = await agent.say("Go")
    assert (paid, done.told) == (["A", "B"], ["r2"])


@each
async def test_a_resume_that_has_lost_its_tenant_repeats_nothing(app, framework):
    pay, paid = payer(TimeoutError)
    agent = driver(framework)(app, [pay], [[A]])
    with ow.tenant("acme"):
        paused = await agent.say("Go")
    assert (await agent.resume(paused)).paused and paid == ["A"]


@pytest.mark.parametrize("framework", FRAMEWORKS[1:])
async def test_a_rejection_is_recorded_for_a_call_of_another_tenant_than_the_runs(app, framework):
    pay, paid = payer()
    agent = driver(framework)(app, [pay], [[A]], {"pay": {"approval": True, "tenant": "invoice"}})
    with ow.tenant("acme"):
        await agent.resume(await agent.say("Go"), lambda args: False)
    assert (paid, await app.holds()) == ([], [])


async def test_two_tenants_do_not_share_a_conversations_workflow(app):
    pay, paid = payer()
    for shop in ("acme", "globex"):
        SHOP.set(shop)
        agent = driver("pydantic_ai")(app, [pay], [[A]], {"pay": BY_CONTEXT}, workflow=True)
        done = await agent.say("Go")
    assert paid == ["A"] and "taken by another tenant" in done.told[-1]


@pytest.mark.parametrize("framework", FRAMEWORKS[1:])
async def test_an_approval_of_a_call_does_not_say_whose_an_earlier_effect_was(app, framework):
    pay, paid = payer()
    agent = driver(framework)(app, [pay], [[A]], {"pay": {"key": "invoice"}}, gated=["pay"])
    await agent.resume(await agent.say("Go", "before tenants"))
    with ow.tenant("acme"):
        doubted = await agent.resume(await agent.say("Go"))
        (hold,) = await app.holds()
        assert doubted.paused and paid == ["A"] and "may be this very effect" in hold.reason
        await app.approve(hold.effect_id, by="operator")
        assert ((await agent.resume(doubted)).output, paid) == ("done", ["A", "A"])


@each
async def test_a_resume_that_has_lost_its_tenant_makes_no_effect_of_nobodys(app, framework):
    pay, paid = payer()
    contracts = {"pay": {"key": "invoice", "approval": lambda invoice: invoice == "A"}}
    agent = driver(framework)(app, [pay], [[A], [B]], contracts)
    with ow.tenant("acme"):
        paused = await agent.say("Go")
    with pytest.raises(Exception, match="began under a tenant"):
        await agent.resume(paused, lambda args: True)
    assert paid == ["A"]
    with ow.tenant("acme"):
        done = await agent.resume(paused, lambda args: True, again=True)
    assert (paid, done.output) == (["A", "B"], "done")
