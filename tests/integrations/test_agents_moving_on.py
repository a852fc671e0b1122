"""A conversation, or a contract, that moves on while a call has no outcome."""

# ruff: noqa: F811

import asyncio
import json
import re
from dataclasses import dataclass

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic_ai import messages as m
from support.agents import FRAMEWORKS, call, driver, with_langchain
from support.agents.fixtures import app, ledger, shared_ledger  # noqa: F401
from support.paths import ROOT
from support.waiting import until
from typer.testing import CliRunner

import onceward as ow
from onceward._cli import cli
from onceward._core.dedup.agent_repeats import Past
from onceward._core.dedup.conversation_position import Stamp
from onceward.integrations.langchain import Onceward

Lang, Pydantic, OpenAI = map(driver, FRAMEWORKS)
A, B = (call("pay", invoice=invoice) for invoice in "AB")
KEY = {"pay": {"key": "invoice"}}

each = pytest.mark.parametrize("framework", FRAMEWORKS)


@dataclass
class Shop:
    shop: str


def payer(error=None):
    paid = []

    async def pay(invoice: str, memo: str = "", idempotency_key: str = "") -> str:
        paid.append(invoice + idempotency_key)
        if error and len(paid) == 1:
            raise error
        return f"r{len(paid)}"

    return pay, paid


def heeding(request):
    """A model that pays when its user says so, or makes the call that a reminder quotes."""
    if quoted := re.search(r"call of pay, with (\{.*\}), has been approved", request):
        return [[call("pay", **json.loads(quoted[1]))]]
    return [[A]] if request == "Pay" else []


@each
@pytest.mark.parametrize("terms", [{}, KEY["pay"]])
async def test_the_next_run_has_its_model_make_a_call_that_was_approved(app, framework, terms):
    pay, paid = payer()
    agent = driver(framework)(app, [pay], heeding, {"pay": {"approval": True, **terms}})
    await agent.say("Pay")
    await agent.say("Hello")
    assert agent.reminders == []
    await app.approve((await app.holds())[0].effect_id, by="operator")

    done = await agent.say("News?")
    assert (paid, done.told[-1], await app.holds()) == (["A"], "r1", [])
    assert "has been approved" not in json.dumps(done.state)
    await agent.say("Thanks", after=done)
    assert (paid, len(agent.reminders)) == (["A"], 1)


async def test_pydantic_moves_on_with_a_repaired_history(app):
    pay, paid = payer()
    agent = Pydantic(app, [pay], heeding, {"pay": {"approval": True}}).agent
    paused = await agent.run("Pay", conversation_id="chat")
    moved = await agent.run("Hello", message_history=m.repair_messages(paused.all_messages()))
    await app.approve((await app.holds())[0].effect_id, by="operator")
    done = await agent.run("News?", message_history=moved.all_messages())
    assert paid == ["A"] and b"has been approved" not in done.all_messages_json()


class Strict(with_langchain.Model):
    def _generate(self, messages, *args, **options):
        calls = [c["id"] for one in messages if one.type == "ai" for c in one.tool_calls]
        assert calls == [one.tool_call_id for one in messages if one.type == "tool"]
        return super()._generate(messages, *args, **options)


def shop_agent(app, pay):
    terms = {"key": "invoice", "approval": True, "tenant": lambda runtime: runtime.context.shop}
    return create_agent(
        Strict(respond=Lang(None, [], heeding).respond),
        [with_langchain.as_tool(pay)],
        middleware=[Onceward(app, {"pay": terms})],
        checkpointer=InMemorySaver(),
        context_schema=Shop,
    )


@pytest.mark.parametrize("requests", [["Pay"], ["Pay", "Hello"]])
async def test_the_documented_notice_sends_an_approved_call(app, requests):
    pay, paid = payer()
    agent, config = shop_agent(app, pay), {"configurable": {"thread_id": "chat"}}
    page = (ROOT / "docs" / "agents.md").read_text()
    recipe = re.search(r"```python\n(@app.on_decision.*?)```", page, re.DOTALL)[1]
    exec(recipe, {"app": app, "ow": ow, "agent": agent, "Command": Command, "Shop": Shop})
    for text in requests:
        await agent.ainvoke({"messages": [("user", text)]}, config, context=Shop("acme"))
    await app.approve(id := (await app.holds())[0].effect_id, by="operator")

    await until(lambda: "r1" in [one.text for one in agent.get_state(config).values["messages"]])
    assert paid == ["A"]
    shown = await asyncio.to_thread(CliRunner().invoke, cli, ["show", id])
    assert re.search(r"tenant +acme", shown.output)


async def test_a_run_without_the_context_of_its_tenant_function_is_told_so(app):
    pay, paid = payer()
    config = {"configurable": {"thread_id": "chat"}}
    with pytest.raises(ow.Misconfigured, match="tenant function raised AttributeError"):
        await shop_agent(app, pay).ainvoke({"messages": [("user", "Pay")]}, config)
    assert paid == []


@each
@pytest.mark.parametrize("workflow", [False, True])
async def test_a_new_token_is_no_conflict_under_a_business_key(app, framework, workflow):
    pay, paid = payer()
    tries = [{"idempotency_key": "1"}, {"idempotency_key": "2"}, {}, {"memo": "other"}]
    script = [[call("pay", invoice="A", **args)] for args in tries]
    told = (await driver(framework)(app, [pay], script, KEY, workflow=workflow).say("Go")).told
    assert paid == ["A1"] and all("has succeeded" in text for text in told[1:3])
    assert "asked for with other arguments" in told[3] and "another key" not in told[3]


@each
@pytest.mark.parametrize("workflow", [False, True])
async def test_other_arguments_under_a_key_pause_the_run_while_its_outcome_is_unknown(
    app, framework, workflow
):
    pay, paid = payer(TimeoutError())
    agent = driver(framework)(
        app, [pay], lambda text: [[call("pay", invoice="A", memo=text)]], KEY, workflow=workflow
    )
    await agent.say("Pay")
    paused = await agent.say("Again")
    assert paused.paused and not paused.told
    (hold,) = await app.holds()
    await app.resolve(hold.effect_id, happened=True, by="operator")
    done = await agent.resume(paused)
    assert paid == ["A"] and "That request happened" in done.told[-1]


@each
async def test_a_new_token_joins_a_keyed_call_that_waits_for_approval(app, framework):
    pay, paid = payer()
    contracts = {"pay": {"key": "invoice", "approval": True}}
    agent = driver(framework)(
        app, [pay], lambda text: [[call("pay", invoice="A", idempotency_key=text)]], contracts
    )
    await agent.say("1")
    done = await agent.resume(await agent.say("2", "other"), lambda args: True)
    assert (paid, done.told) == (["A1"], ["r1"])


@pytest.mark.parametrize("workflow", [False, True])
@pytest.mark.parametrize(
    "error, again, told",
    [
        (None, {}, "has succeeded already"),
        (None, {"idempotency_key": "new"}, "has succeeded already"),
        (KeyError(), {}, "may have acted"),
        (KeyError(), {"memo": "reworded"}, "may have acted"),
        (TimeoutError(), {}, None),
        (TimeoutError(), {"memo": "reworded"}, None),
    ],
)
async def test_a_key_that_is_added_sends_no_earlier_call_again(app, error, again, told, workflow):
    pay, paid = payer(error)
    await Pydantic(app, [pay], [[A]], workflow=workflow).say("Pay")
    async with ow.App(app.name, lease=2) as deployed:
        script = [[call("pay", invoice="A", **again)]]
        done = await Pydantic(deployed, [pay], script, KEY, workflow=workflow).say("Again")
    assert paid == ["A"]
    assert told in done.told[0] if told else done.paused


async def test_a_call_that_waits_while_a_key_is_added_goes_out_once(app):
    pay, paid = payer()
    paused = await Pydantic(app, [pay], [[A]], {"pay": {"approval": True}}).say("Pay")
    async with ow.App(app.name, lease=2) as deployed:
        agent = Pydantic(deployed, [pay], [[A], [A], [B]], KEY)
        await agent.resume(paused, lambda args: True)
    assert paid == ["A", "B"]


async def test_a_key_that_is_added_knows_a_keyless_call_of_the_first_release(app, monkeypatch):
    pay, paid = payer(TimeoutError())
    with monkeypatch.context() as patch:
        patch.setattr(Past, "key", lambda *_: "0123456789abcdef0123")
        patch.setattr("onceward.integrations.pydantic_ai.new_stamp", Stamp)
        await Pydantic(app, [pay], [[A]]).say("Pay")
    async with ow.App(app.name, lease=2) as deployed:
        done = await Pydantic(deployed, [pay], [[A]], KEY).say("Again")
    assert paid == ["A"] and done.paused
