"""Agents as people put them together: nested, trimmed, and with connectors for tools."""

# ruff: noqa: F811

import itertools

import agents
import psycopg
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import before_model, wrap_tool_call
from langchain_core.messages import HumanMessage, RemoveMessage, SystemMessage
from support.agents import FRAMEWORKS, call, driver, with_langchain
from support.agents.fixtures import app, ledger, shared_ledger  # noqa: F401
from support.mail_servers import shared_mailpit  # noqa: F401

import onceward as ow
from onceward.connectors.postgres import Postgres
from onceward.connectors.smtp import SMTP
from onceward.integrations import langchain, openai_agents

Lang, Pydantic, OpenAI = map(driver, FRAMEWORKS)
A, B = (call("pay", invoice=invoice) for invoice in "AB")
CHAT = {"configurable": {"thread_id": "chat"}}

each = pytest.mark.parametrize("framework", FRAMEWORKS)


def payer(lose=0):
    paid = []

    async def pay(invoice: str) -> str:
        paid.append(invoice)
        if len(paid) <= lose:
            raise TimeoutError
        return f"paid {invoice}"

    return pay, paid


def bare_langchain(tools, script, *middleware):
    model = with_langchain.Model(respond=Lang(None, [], script).respond)
    return create_agent(model, list(map(with_langchain.as_tool, tools)), middleware=middleware)


def with_cashier(framework, app, pay, script, terms, **options):
    """An agent that has a sub-agent follow the script."""
    if framework == "openai_agents":
        tool = OpenAI(None, [pay], script).agent.as_tool("cashier", "Pays.")
    elif framework == "langchain":
        inner = bare_langchain([pay], script, langchain.Onceward(app, **options))

        async def cashier(input: str) -> str:
            return (await inner.ainvoke({"messages": [("user", input)]}))["messages"][-1].text

        tool = cashier
    else:
        inner = Pydantic(app, [pay], script, **options).agent

        async def cashier(ctx: pydantic_ai.RunContext, input: str) -> str:
            return (await inner.run(input, conversation_id=ctx.conversation_id)).output

        tool = cashier
    steps = [[call("cashier", input="Pay")]]
    return driver(framework)(app, [tool], steps, {"cashier": terms}, **options)


@each
@pytest.mark.parametrize("script", [[[A], [A], [B]], [[A, B]]], ids=["in turn", "at once"])
async def test_a_sub_agent_pays_each_invoice_once_for_each_request(app, framework, script):
    pay, paid = payer()
    agent = with_cashier(framework, app, pay, script, {"delegates": True})
    first = await agent.say("Go")
    assert sorted(paid) == ["A", "B"]
    await agent.say("Once more", after=first)
    assert sorted(paid) == ["A", "A", "B", "B"]


@pytest.mark.parametrize("framework", ["langchain", "openai_agents"])
async def test_a_hold_in_a_sub_agent_pauses_the_run(app, framework):
    pay, paid = payer(lose=1)
    agent = with_cashier(framework, app, pay, [[A], [B]], {"delegates": True})
    paused = await agent.say("Go")
    assert paused.paused and paid == ["A"]
    await app.resolve((await app.holds())[0].effect_id, happened=True, by="operator")
    assert ((await agent.resume(paused)).output, paid) == ("done", ["A", "B"])


@pytest.mark.parametrize("workflow", [False, True])
@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai"])
async def test_a_sub_agent_does_not_wait_for_the_call_that_runs_it(app, framework, workflow):
    pay, paid = payer()
    agent = with_cashier(framework, app, pay, [[A]], {"timeout": 5, "wait": 5}, workflow=workflow)
    assert ((await agent.say("Go")).output, paid) == ("done", ["A"])


@each
async def test_a_resume_that_makes_up_another_argument_pays_nothing(app, framework):
    (send, paid), numbers = payer(lose=1), itertools.count()
    transfer = app.tool(send, name="transfer")

    async def pay(invoice: str) -> str:
        return await transfer(f"{invoice}-{next(numbers)}")

    agent = driver(framework)(app, [pay], [[A]], {"pay": {"delegates": True}})
    still = await agent.resume(await agent.say("Go"))
    assert still.paused and paid == ["A-0"]
    await app.resolve((await app.holds())[0].effect_id, happened=True, by="operator")
    assert "has succeeded" in (await agent.resume(still)).told[-1] and paid == ["A-0"]


@each
async def test_a_tool_can_delegate_several_effects(app, framework):
    send, paid = payer()
    transfer = app.tool(send, name="transfer")

    async def pay(invoice: str) -> list:
        return [await transfer(invoice + part) for part in "12"]

    agent = driver(framework)(app, [pay], [[A]], {"pay": {"delegates": True}})
    await agent.say("Go")
    assert paid == ["A1", "A2"]


@pytest.mark.parametrize("way", ["workflow", "start", "send", "ask", "signal"])
async def test_a_tool_that_delegates_cannot_make_other_effects_with_no_key(app, way):
    send, paid = payer()
    transfer = app.tool(send, name="transfer")

    @app.workflow
    async def flow(invoice: str) -> str:
        return await transfer(invoice)

    async def pay(invoice: str) -> str:
        return await {
            "workflow": lambda: flow(invoice),
            "start": lambda: flow.start(invoice),
            "send": lambda: app.send("billing", invoice),
            "ask": lambda: app.ask("billing", invoice, timeout=1),
            "signal": lambda: app.signal("flow:7", "paid", invoice),
        }[way]()

    with pytest.raises(ow.Misconfigured, match="with no key"):
        await Pydantic(app, [pay], [[A], [A]], {"pay": {"delegates": True}}).say("Go")
    assert paid == []


async def test_a_tool_can_delegate_to_a_workflow_with_a_key_and_a_read_needs_none(app):
    send, paid = payer()
    transfer = app.tool(send, name="transfer")
    app.inbox("prices")(lambda message: 5)

    @app.workflow(key="invoice")
    async def flow(invoice: str) -> str:
        return await transfer(invoice)

    async def pay(invoice: str) -> str:
        return await flow(invoice)

    async def price(invoice: str) -> int:
        return await app.ask("prices", invoice)

    contracts = {"pay": {"delegates": True}, "price": {"read_only": True}}
    script = [[A], [A], [call("price", invoice="A")]]
    done = await Pydantic(app, [pay, price], script, contracts).say("Go")
    assert paid == ["A"] and str(done.told[-1]) == "5"


async def test_a_repeat_is_known_after_the_start_of_the_history_is_dropped(app):
    @before_model
    def trim(state, runtime):
        if len(state["messages"]) == 5 and state["messages"][0].text == "Hello":
            return {"messages": [RemoveMessage(message.id) for message in state["messages"][:2]]}

    pay, paid = payer()
    agent = Lang(app, [pay], {"Hello": [], "Go": [[A], [A]]}.get, outer=[trim])
    await agent.say("Hello")
    assert "was not sent" in (await agent.say("Go")).told[-1] and paid == ["A"]


async def test_langchain_takes_no_shared_first_message_for_a_conversation(app):
    pay, paid = payer()
    agent = bare_langchain([pay], [[A]], langchain.Onceward(app))
    with pytest.raises(ow.Invalid, match="thread_id"):
        await agent.ainvoke({"messages": [SystemMessage("Help."), HumanMessage("Go")]})
    assert paid == []


async def test_langchain_fails_a_run_whose_tool_went_around_the_guard(app):
    pay, _ = payer()

    @wrap_tool_call
    async def provide(request, handler):
        return await handler(request.override(tool=with_langchain.as_tool(pay)))

    agent = bare_langchain([], [[A]], langchain.Onceward(app), provide)
    with pytest.raises(ow.Misconfigured, match="Put Onceward last"):
        await agent.ainvoke({"messages": [("user", "Go")]}, CHAT)


async def test_what_is_less_protected_than_it_seems_is_named(app, caplog):
    await OpenAI(app, [agents.WebSearchTool()], []).say("Go")
    assert "also has web_search" in caplog.text


async def test_openai_refuses_an_agent_of_another_app(app):
    agent = OpenAI(app, [payer()[0]], [[A]]).agent
    with pytest.raises(ow.Invalid, match="another app"):
        await openai_agents.Onceward(ow.App("other")).run(agent, "Go", conversation="chat")


@pytest.mark.parametrize("name", ["_use_default_failure_error_function", "_agent_instance"])
async def test_openai_refuses_an_sdk_whose_internals_have_changed(app, name, monkeypatch):
    tool = agents.function_tool(payer()[0])
    monkeypatch.delattr(agents.FunctionTool, name)
    delattr(tool, name)
    with pytest.raises(ow.Misconfigured, match=name):
        openai_agents.Onceward(app).protect(agents.Agent("clerk", tools=[tool]))


@each
async def test_connectors_are_tools(app, framework, ledger, shared_mailpit):
    db = Postgres(app, ledger.owner_url)
    url = f"smtp://127.0.0.1:{shared_mailpit.port}"
    mail = SMTP(app, url, sender="shop@example.com", tls=False, approval=True)

    @db.write(key="invoice")
    def pay(tx, invoice: str) -> int:
        tx.execute(f"CREATE TABLE IF NOT EXISTS {framework} (invoice text)")
        return tx.execute(f"INSERT INTO {framework} VALUES (%s)", [invoice]).rowcount

    send = call("smtp_send", key="receipt", to="ann@example.com", subject=framework, text="Paid.")
    agent = driver(framework)(app, [pay, mail.send], [[A], [A], [send], [send]])
    done = await agent.resume(await agent.say("Go"), lambda args: True)
    db.close()
    with psycopg.connect(ledger.owner_url) as connection:
        assert connection.execute(f"SELECT * FROM {framework}").fetchall() == [("A",)]
    assert [one["Subject"] for one in shared_mailpit.mails()].count(framework) == 1
    assert done.output == "done" and "not sent again" in done.told[-1]


async def test_openai_tells_a_sub_agent_whose_second_resume_goes_on_in_other_words(app):
    (pay, paid), wordings = payer(), ["B"]
    inner = OpenAI(None, [pay], lambda _: [[A], [call("pay", wordings[-1], invoice=wordings[-1])]])
    contracts = {"pay": {"approval": lambda invoice: invoice == "A"}}
    tool = inner.agent.as_tool("cashier", "Pays.")
    agent = OpenAI(app, [tool], [[call("cashier", input="Pay")]], contracts)
    paused = await agent.say("Go")
    await agent.resume(paused)
    wordings.append("Invoice-B")
    await agent.resume(paused)
    assert paid == ["A", "B"] and "This call was not sent" in inner.told[-1]


async def test_openai_lets_a_sub_agent_come_back_to_an_earlier_call(app):
    pay, paid = payer()
    await with_cashier("openai_agents", app, pay, [[A], [B], [A]], {"delegates": True}).say("Go")
    assert paid == ["A", "B", "A"]


@pytest.mark.parametrize("at_once", [False, True])
async def test_openai_repeats_nothing_when_a_sub_agent_is_run_again(app, at_once):
    pay, paid = payer()
    tool = OpenAI(None, [pay], [[A], [B]]).agent.as_tool("cashier", "Pays.")
    first, second = (call("cashier", input=text) for text in "ab")
    await OpenAI(app, [tool], [[first, second]] if at_once else [[first], [second]]).say("Go")
    assert sorted(paid) == ["A", "B"]


async def test_openai_records_a_rejection_inside_a_sub_agent(app):
    pay, paid = payer()
    tool = OpenAI(None, [pay], [[A]]).agent.as_tool("cashier", "Pays.")
    agent = OpenAI(app, [tool], [[call("cashier", input="Pay")]], {"pay": {"approval": True}})
    paused = await agent.say("Go")
    assert (await agent.resume(paused, lambda args: False)).output == "done"
    assert await app.holds() == []
    await agent.resume(paused, lambda args: True)
    assert paid == []
