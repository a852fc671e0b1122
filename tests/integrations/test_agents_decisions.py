"""Whose call it is, what was declared for it, and who has decided on it."""

# ruff: noqa: F811

import sys

import agents
import pydantic_ai
import pytest
from agents.mcp import MCPServerStdio
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.tools import ToolRuntime
from langgraph.types import Command, interrupt
from pydantic_ai import messages as m
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from support.agents import FRAMEWORKS, call, driver
from support.agents.fixtures import app, ledger, shared_ledger  # noqa: F401
from support.paths import SUPPORT
from support.waiting import until

import onceward as ow
from onceward._core.dedup.dedup import is_business_key
from onceward.integrations import openai_agents
from onceward.integrations.pydantic_ai import Onceward as Capability

Lang, Pydantic, OpenAI = map(driver, FRAMEWORKS)
A, B = (call("pay", invoice=invoice) for invoice in "AB")
APPROVAL = {"pay": {"approval": True}}
BANK = SUPPORT / "agents" / "mcp_bank.py"

each = pytest.mark.parametrize("framework", FRAMEWORKS)


def payer(lose=0):
    paid = []

    async def pay(invoice: str) -> str:
        paid.append(invoice)
        if len(paid) <= lose:
            raise TimeoutError
        return f"r{len(paid)}"

    return pay, paid


@each
async def test_a_keyed_tool_that_takes_context_says_whose_effect_it_is(app, framework):
    paid, shops = [], ["acme"]
    kinds = ToolRuntime, pydantic_ai.RunContext, agents.RunContextWrapper
    kind = kinds[FRAMEWORKS.index(framework)]

    def pay(runtime: kind, invoice: str) -> str:
        paid.append(ow.current().tenant)
        return "paid"

    silent = driver(framework)(app, [pay], [[A]], {"pay": {"key": "invoice", "name": "old"}})
    with pytest.raises(Exception, match="has a key and takes runtime"):
        await silent.say("Go")
    terms = {"key": "invoice", "tenant": lambda runtime: runtime and shops[-1]}
    for shop in ("acme", "globex", "acme"):
        shops.append(shop)
        await driver(framework)(app, [pay], [[A]], {"pay": terms}).say("Go")
    assert paid == ["acme", "globex"]


@each
async def test_two_tenants_with_one_conversation_id_share_nothing(app, framework):
    pay, paid = payer(lose=1)
    with ow.tenant("acme"):
        assert (await driver(framework)(app, [pay], [[A]]).say("Go")).paused
    with ow.tenant("globex"):
        done = await driver(framework)(app, [pay], [[A]]).say("Go")
    assert (paid, done.told, done.output) == (["A", "A"], ["r2"], "done")


@each
@pytest.mark.parametrize("terms", [{}, {"key": "invoice"}])
async def test_a_deploy_adds_an_optional_argument_while_a_call_waits(app, framework, terms):
    (old, paid), contracts = payer(), {"pay": {"approval": True, **terms}}

    async def pay(invoice: str, reason: str = "asked") -> str:
        return await old(f"{invoice} {reason}")

    before = driver(framework)(app, [old], [[A]], contracts)
    paused = await before.say("Go")
    saver = {"saver": before.agent.checkpointer} if framework == "langchain" else {}
    after = driver(framework)(app, [pay], [[A]], contracts, **saver)
    done = await after.resume(paused, lambda args: True)
    assert (paid, done.output, await app.holds()) == (["A asked"], "done", [])


async def test_an_approved_call_whose_conversation_moved_on_is_listed_until_it_is_sent(app):
    pay, paid = payer()
    agent = Lang(app, [pay], lambda text: [] if text == "News?" else [[A]], APPROVAL)
    await agent.say("Pay")
    await agent.say("News?")
    (hold,) = await app.holds()
    assert hold.conversation == "chat" and "only when the conversation 'chat'" in hold.reason
    await app.approve(hold.effect_id, by="operator")
    (unsent,) = await until(app.holds)
    assert (unsent.kind, unsent.conversation, paid) == ("unsent", "chat", [])
    await agent.say("Pay")
    assert (paid, await app.holds()) == (["A"], [])


async def test_a_call_does_not_wait_out_one_that_only_another_run_could_send(app):
    pay, paid = payer()
    contracts = {"pay": {"approval": True, "wait": 3600}}
    agent = Lang(app, [pay], lambda text: [[A if text == "Pay" else B]], contracts)
    await agent.say("Pay")
    (hold,) = await app.holds()
    await app.approve(hold.effect_id, by="operator")

    await agent.say("Pay B")
    assert ([hold.kind for hold in await app.holds()], paid) == (["unsent"], [])


@pytest.mark.parametrize("verdict, sent", [("approve", ["A"]), ("deny", [])])
async def test_the_notice_of_a_decision_resumes_its_conversation(app, verdict, sent):
    (pay, paid), paused, ends = payer(), {}, []
    agent = Pydantic(app, [pay], [[A]], APPROVAL)

    @app.on_decision
    async def resume(decision: ow.Decision):
        done = await agent.resume(paused[decision.conversation])
        ends.append((decision.verdict, decision.by, done.output))

    paused["chat-7"] = await agent.say("Go", "chat-7")
    await getattr(app, verdict)((await app.holds())[0].effect_id, by="operator")
    await until(lambda: ends)
    assert (paid, ends) == (sent, [("approved" if sent else "denied", "operator", "done")])


@pytest.mark.parametrize("framework", FRAMEWORKS[1:])
async def test_an_answer_to_a_blocked_call_approves_nothing_however_often_it_comes(app, framework):
    pay, paid = payer(lose=1)
    contracts = {"pay": {"approval": lambda invoice: invoice == "B"}}
    agent = driver(framework)(app, [pay], {"A": [[A]], "B": [[B], [B]]}.get, contracts)
    await agent.say("A")
    blocked = await agent.say("B")
    await app.abort(id := (await app.holds())[0].effect_id, by="operator")
    await app.resolve(id, happened=False, by="operator")
    for _ in range(2):
        asked = await agent.resume(blocked)
        assert asked.paused and paid == ["A"]
    await agent.resume(asked, lambda args: True)
    assert paid == ["A", "B"]


@each
async def test_a_contract_that_matches_no_tool_is_refused_with_the_near_miss(app, framework):
    pay, paid = payer()
    with pytest.raises(Exception, match=r"'pays' matches no tool of this agent, and 'pay' has"):
        await driver(framework)(app, [pay], [[A]], {"pays": {"approval": True}}).say("Go")
    assert paid == []
    await driver(framework)(app, [pay], [[A]], {"pays": {"approval": True}, "pay": {}}).say("Go")
    assert paid == ["A"]


async def test_a_contract_for_what_cannot_be_guarded_is_refused(app):
    with pytest.raises(ow.Invalid, match="web_search is no function tool"):
        await OpenAI(app, [agents.WebSearchTool()], [], {"web_search": {"approval": True}}).say("?")
    agent = Pydantic(app, [], [], {"pay": {"approval": True}}).agent
    with pytest.raises(ow.Invalid, match="pay is an output tool"):
        await agent.run("Go", output_type=pydantic_ai.ToolOutput(payer()[0], name="pay"))


@pytest.mark.parametrize("name", ["pay", "billing.pay"])
async def test_openai_guards_a_tool_in_a_namespace(app, name):
    (pay, paid), guard = payer(), openai_agents.Onceward(app, {name: {"approval": True}})
    asked = function_call("pay", {"invoice": "A"}, call_id="c1")
    steps = [[asked.model_copy(update={"namespace": "billing"})], [assistant_message("done")]]
    tools = agents.tool_namespace(
        name="billing", description="d", tools=[agents.function_tool(pay)]
    )
    agent = agents.Agent("a", model=ScriptedModel(steps), tools=[*tools, agents.ToolSearchTool()])
    paused = await guard.run(guard.protect(agent), "Go", conversation="chat")
    assert paid == []
    (state := paused.to_state()).approve(paused.interruptions[0])
    done = await guard.run(agent, state, conversation="chat")
    assert (paid, done.final_output) == (["A"], "done")


async def test_openai_guards_the_tools_of_an_mcp_server(app, tmp_path):
    bad, flush, book = call("pay", invoice="bad"), call("flush"), tmp_path / "book"
    contracts = {"pay": {"approval": lambda invoice: invoice == "A"}}
    clerk = OpenAI(app, [], [[A], [A], [flush], [flush], [bad], [bad]], contracts)
    command = {"command": sys.executable, "args": [str(BANK), str(book)]}
    async with MCPServerStdio(command, client_session_timeout_seconds=90) as server:
        clerk.agent.mcp_servers = [server]
        clerk.guard.protect(clerk.agent)
        paused = await clerk.say("Go")
        assert paused.paused and not book.exists()
        done = await clerk.resume(paused)
    assert book.read_text().split() == ["A", "flush", "flush", "bad"]
    assert "may have acted" in done.told[-2] and "was not sent" in done.told[-1]


async def test_langchain_streams_a_repeat_and_a_hold(app):
    pay, paid = payer()
    contracts = {"pay": {"approval": lambda invoice: invoice == "B"}}
    agent, config = Lang(app, [pay], [[A], [A], [B]], contracts).agent, {"thread_id": "chat"}
    stream = agent.astream({"messages": [("user", "Go")]}, {"configurable": config})
    updates = [update async for update in stream]
    assert paid == ["A"] and updates[-1]["__interrupt__"][0].value["onceward"]["kind"] == "approval"


async def test_pydantic_streams_a_repeat_and_a_new_request(app):
    async def stream(history, info):
        step = sum(isinstance(message, m.ModelResponse) for message in history)
        asked = DeltaToolCall("pay", '{"invoice": "A"}', tool_call_id=f"c{step}")
        yield {0: asked} if step < 2 else "done"

    pay, paid = payer()
    model = FunctionModel(stream_function=stream)
    agent = pydantic_ai.Agent(model, tools=[pay], capabilities=[Capability(app)])
    for times in (1, 2):
        async with agent.run_stream("Go", conversation_id="chat") as run:
            assert await run.get_output() == "done"
        assert paid == ["A"] * times


async def test_openai_streams_a_repeat_across_a_handoff(app):
    pay, paid = payer()
    script = [[A], [call("transfer_to_cashier")], [A]]
    front = OpenAI(app, [pay], script)
    cashier = agents.Agent("cashier", model=front.agent.model, tools=[agents.function_tool(pay)])
    front.agent.handoffs = [cashier]
    front.guard.protect(front.agent)
    for times in (1, 2):
        run = front.guard.run_streamed(front.agent, "Go", conversation="chat")
        async for _ in run.stream_events():
            pass
        assert (run.last_agent, paid) == (cashier, ["A"] * times)


async def test_langchain_gives_a_tool_no_answer_that_was_meant_for_a_hold(app):
    answers = []

    async def pay(invoice: str) -> str:
        if invoice == "A":
            raise TimeoutError
        answers.append(interrupt("Sure?"))
        return "paid"

    agent, config = Lang(app, [pay], {"A": [[A]], "B": [[B]]}.get), {"thread_id": "chat"}
    await agent.say("A")
    await agent.say("B")
    await app.abort(id := (await app.holds())[0].effect_id, by="operator")
    await app.resolve(id, happened=False, by="operator")
    asked = await agent.agent.ainvoke(Command(resume="go on"), {"configurable": config})
    assert (asked["__interrupt__"][0].value, answers) == ("Sure?", [])
    await agent.agent.ainvoke(Command(resume="no"), {"configurable": config})
    assert answers == ["no"]


async def test_a_tool_that_stages_with_no_key_is_refused(app):
    send, paid = payer()
    transfer = app.tool(send, name="transfer")

    async def pay(invoice: str) -> None:
        await transfer.on_commit(invoice)

    with pytest.raises(ow.Invalid, match="so it needs a key"):
        async with app.begin("job"):
            await Pydantic(app, [pay], [[A]], {"pay": {"delegates": True}}).say("Go")
    assert paid == []


async def test_langchain_keeps_an_approval_through_the_tools_own_question(app):
    answers = []

    async def pay(invoice: str) -> str:
        answers.append(interrupt({"action_requests": []}))
        return "paid"

    agent = Lang(app, [pay], [[A]], APPROVAL)
    asked = await agent.resume(await agent.say("Go"), lambda args: True)
    assert (await agent.resume(asked)).output == "done" and answers == [{"decisions": []}]


def resuming(app, agent, paused):
    ends = []

    @app.on_decision
    async def resume(decision: ow.Decision):
        done = await agent.resume(paused[decision.conversation])
        ends.append((decision.verdict, decision.by, done.output))

    return ends


@pytest.mark.parametrize("found", [True, False])
@pytest.mark.parametrize("framework", FRAMEWORKS[1:])
async def test_proof_that_ends_a_hold_resumes_its_conversation(app, framework, found):
    (pay, paid), paused = payer(lose=1), {}

    def find(invoice):
        if not paused:
            raise ConnectionError
        return "found" if found else ow.ABSENT

    contracts = {"pay": {"lookup": find, "settles_in": 0, "wait": 0.2}}
    agent = driver(framework)(app, [pay], [[A]], contracts)
    ends = resuming(app, agent, paused)
    paused["chat"] = await agent.say("Go")
    await until(lambda: ends)
    assert ends == [("happened" if found else "not_happened", "Onceward", "done")]
    assert paid == (["A"] if found else ["A", "A"])


async def test_the_abort_of_its_workflow_resumes_a_conversation(app):
    (pay, paid), paused = payer(), {}
    agent = Pydantic(app, [pay], [[A]], APPROVAL, workflow=True)
    ends = resuming(app, agent, paused)
    paused["chat"] = await agent.say("Go")
    await app.abort("chat", by="operator")
    await until(lambda: ends)
    assert (paid, ends) == ([], [("aborted", "operator", "done")])


@each
async def test_a_conversation_gets_no_notice_of_what_it_has_seen_itself(app, framework):
    (pay, paid), told = payer(lose=1), []
    app.on_decision(lambda decision: told.append(decision.conversation))
    contracts = {"pay": {"approval": True, "lookup": lambda invoice: "found"}}
    agent = driver(framework)(app, [pay], [[A]], contracts)
    assert (await agent.resume(await agent.say("Go"), lambda args: True)).output == "done"
    await agent.say("Go", "other")
    await app.deny((await app.holds())[0].effect_id, by="operator")
    await until(lambda: told)
    assert (paid, told) == (["A"], ["other"])


@each
async def test_a_misspelt_contract_is_refused_beside_a_tool_of_the_apps_own(app, framework):
    send, paid = payer()
    pay = app.tool(send)
    with pytest.raises(Exception, match=r"'pays' matches no tool of this agent, and 'pay' has"):
        await driver(framework)(app, [pay], [[A]], {"pays": {"approval": True}}).say("Go")
    assert paid == []
    contracts = {"pays": {"approval": True}, "pay": {"repeatable": True}}
    await driver(framework)(app, [pay], [[A], [A]], contracts).say("Go")
    assert paid == ["A", "A"]


async def test_openai_refuses_a_misspelt_contract_when_its_tool_comes_later(app):
    pay, paid = payer()

    async def unlock() -> None:
        clerk.agent.tools.append(agents.function_tool(pay))
        clerk.guard.protect(clerk.agent)

    clerk = OpenAI(app, [unlock], [[call("unlock")], [A]], {"unlock": {}, "pays": APPROVAL["pay"]})
    with pytest.raises(Exception, match="'pays' matches no tool"):
        await clerk.say("Go")
    assert paid == []


async def test_a_made_up_key_passes_for_no_business_key(app):
    keys = []

    async def pay(invoice: str) -> None:
        keys.append(ow.current().key)

    await Pydantic(app, [pay], [[A]]).say("Go")
    assert keys[0] and not is_business_key(keys[0])
