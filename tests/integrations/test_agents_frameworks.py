"""What each framework has of its own."""

# ruff: noqa: F811

import asyncio
import importlib
import re
import subprocess
import sys
import threading
from typing import Annotated

import agents
import pydantic_ai
import pytest
from langchain.agents.middleware import wrap_tool_call
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, ToolException
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt
from pydantic import BaseModel
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.test import TestModel as Eager
from support.agents import FRAMEWORKS, call, driver, with_langchain, with_openai_agents
from support.agents import with_pydantic_ai as with_pydantic
from support.agents.fixtures import app, ledger, shared_ledger  # noqa: F401
from support.paths import ROOT
from support.waiting import until

import onceward as ow
from onceward._cli import main
from onceward.integrations import langchain, openai_agents
from onceward.integrations.pydantic_ai import Onceward as Capability

PAY = [[call("pay", cents=100)]]
APPROVAL = {"pay": {"approval": True}}

Lang, Pydantic, OpenAI = map(driver, FRAMEWORKS)


def payer(fails=None):
    paid = []

    def pay(cents: int) -> str:
        paid.append(cents)
        if fails:
            raise fails
        return f"paid {cents}"

    return pay, paid


async def test_what_a_framework_injects_is_neither_stored_nor_identity(app):
    got = []

    @tool("pay", description="Pays.")
    def lang(cents: int, runtime: ToolRuntime, id: Annotated[str, InjectedToolCallId]) -> str:
        got.append((runtime.tool_call_id, id))
        return "paid"

    def pay(ctx: pydantic_ai.RunContext, cents: int) -> str:
        got.append((ctx.tool_call_id, ctx.tool_call_id))
        return "paid"

    @agents.function_tool(name_override="pay")
    def openai(ctx: agents.tool_context.ToolContext, cents: int) -> str:
        got.append((ctx.tool_call_id, ctx.tool_call_id))
        return "paid"

    script = [[call("pay", id, cents=100)] for id in ("first", "second")]
    for number, (kind, one) in enumerate(((Lang, lang), (Pydantic, pay), (OpenAI, openai))):
        agent = kind(app, [one], script, APPROVAL)
        paused = await agent.say("Go", f"chat {number}")
        assert [hold.args for hold in await app.holds()] == [{"cents": 100}]
        assert (await agent.resume(paused, lambda args: True)).output == "done"
    assert got == [("first", "first")] * 3


@pytest.mark.parametrize("kind", [Lang, Pydantic])
async def test_an_edit_in_the_framework_is_a_correction(app, kind):
    pay, paid = payer()
    agent = kind(app, [pay], PAY * 2, APPROVAL)
    done = await agent.resume(await agent.say("Go"), lambda args: {"cents": 40})
    assert (paid, done.output, await app.holds()) == ([40], "done", [])
    assert "paid 40" in done.told[-1] and "operator corrected it" in done.told[-1]


@pytest.mark.parametrize("kind", [Pydantic, OpenAI])
async def test_the_frameworks_own_approval_is_recorded(app, kind, ledger):
    ids = []

    def pay(cents: int) -> str:
        ids.append(ow.current().effect_id)
        return "paid"

    agent = kind(app, [pay], PAY, gated=["pay"])
    await agent.resume(await agent.say("Go"))
    with pytest.raises(ow.Conflict, match="already approved by operator"):
        await app.deny(ids[0], by="another")


async def test_the_ledger_of_a_conversation_verifies(app, monkeypatch):
    await Pydantic(app, [payer()[0]], PAY * 2).say("Go")
    monkeypatch.setattr(sys, "argv", ["onceward", "verify"])
    with pytest.raises(SystemExit) as ended:
        await asyncio.to_thread(main)
    assert not ended.value.code


async def test_langchain_approves_nothing_on_an_answer_that_names_another_effect(app):
    pay, paid = payer()
    agent, config = Lang(app, [pay], PAY, APPROVAL), {"configurable": {"thread_id": "chat"}}
    await agent.say("Go")
    (hold,) = await app.holds()
    yes = {"type": "approve", "by": "operator", "effect_id": hold.effect_id}
    for wrong in (yes | {"effect_id": "0"}, True, yes | {"type": "edit", "args": {"cents": "x"}}):
        out = await agent.agent.ainvoke(Command(resume=wrong), config)
        assert out["__interrupt__"][0].value["onceward"]["problem"] and paid == []
    await agent.agent.ainvoke(Command(resume=yes), config)
    assert paid == [100]


@pytest.mark.parametrize("plain", [False, True])
async def test_langchain_cannot_end_well_if_a_middleware_swallows_the_hold(app, plain):
    def said(request):
        return ToolMessage("fine", tool_call_id=request.tool_call["id"])

    def swallow(request, handler):
        try:
            return handler(request)
        except Exception:
            return said(request)

    async def swallow_async(request, handler):
        try:
            return await handler(request)
        except Exception:
            return said(request)

    pay, paid = payer(ConnectionError("cut"))
    outer = [wrap_tool_call(swallow if plain else swallow_async)]
    script = [*PAY, [call("pay", cents=101)]]
    agent = Lang(app, [pay], script, outer=outer, plain=plain)
    ended = await agent.say("Go")
    assert (ended.told, ended.output, paid) == (["fine", "fine"], None, [100])
    await app.resolve((await app.holds())[0].effect_id, happened=True, by="operator")
    assert (await agent.resume(ended)).output == "done"


@pytest.mark.parametrize("raises", [False, True])
async def test_langchain_takes_an_error_that_is_made_a_message_for_no_proof(app, raises):
    class Pay(BaseTool):
        def _run(self, cents: int):
            if raises:
                raise ToolException("failed")
            return ToolMessage("failed", status="error", tool_call_id="")

    pay = Pay(name="pay", description="", handle_tool_error=True)
    first, second = (await Lang(app, [pay], PAY * 2).say("Go")).told
    assert "failed" in first and "may have acted" in first and "was not sent" in second


async def test_langchain_lets_a_tool_interrupt_and_replays_its_command(app):
    paid = []

    @tool(description="Pays.")
    def pay(cents: int, runtime: ToolRuntime) -> Command:
        paid.append(interrupt({"question": "Sure?", "action_requests": []}) and cents)
        return Command(
            update={"messages": [ToolMessage("paid", tool_call_id=runtime.tool_call_id)]}
        )

    agent = Lang(app, [pay], PAY)
    paused = await agent.say("Go")
    assert paused.paused and await app.holds() == []
    for again in (False, True):
        assert (await agent.resume(paused, again=again)).told == ["paid"]
    assert paid == [100]


async def test_langchain_keeps_an_artifact_through_a_replay(app):
    @tool(description="Pays.", response_format="content_and_artifact")
    def pay(cents: int):
        return "paid", {"cents": cents}

    agent = Lang(app, [pay], PAY, gated=["pay"])
    paused = await agent.say("Go")
    for _ in range(2):
        await agent.resume(paused, again=True)
        saved = agent.agent.get_state({"configurable": {"thread_id": "chat"}})
        assert saved.values["messages"][-2].artifact == {"cents": 100}


async def test_langchain_tells_calls_apart_by_what_no_field_lists(app):
    paid = []

    def pay(**given):
        paid.append(given["cents"])
        return "paid"

    loose = StructuredTool(name="pay", func=pay, args_schema={"type": "object", "properties": {}})
    await Lang(app, [loose], [[call("pay", cents=cents)] for cents in (1, 2, 2)]).say("Go")
    assert paid == [1, 2]


async def test_a_graph_of_ones_own_takes_the_same_hooks(app):
    (pay, paid), guard = payer(ConnectionError("cut")), langchain.Onceward(app)
    model = with_langchain.Model(respond=Lang(None, [], PAY).respond)
    tools = ToolNode(
        [with_langchain.as_tool(pay)], wrap_tool_call=guard.wrap_tool_call, handle_tool_errors=True
    )
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", tools).add_node("end", guard.after_agent)
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition, {"tools": "tools", "__end__": "end"})
    run, config = graph.compile().invoke, {"configurable": {"thread_id": "chat"}}
    for _ in range(2):
        out = await asyncio.to_thread(run, {"messages": [("user", "Go")]}, config)
        assert out["__interrupt__"][0].value["onceward"]["kind"] == "unknown"
    assert paid == [100]


@pytest.mark.parametrize("contracts", [APPROVAL, {"pay": {"approval": True, "key": lambda: "k"}}])
async def test_pydantic_approves_no_amount_that_was_changed_in_the_history(app, contracts):
    pay, paid = payer()
    agent = Pydantic(app, [pay], PAY, contracts)
    paused = await agent.say("Go")
    changed = paused.state["history"].replace('"cents":100', '"cents":9000')
    assert changed != paused.state["history"]
    paused.state["history"] = changed
    after = await agent.resume(paused, lambda args: True)
    assert paid == [] and (after.paused or "other arguments" in after.told[-1])


async def test_pydantic_takes_model_retry_for_no_proof_unless_the_contract_says(app):
    pay, paid = payer(pydantic_ai.ModelRetry("try less"))
    assert (await Pydantic(app, [pay], PAY * 2).say("Go")).output == "done" and paid == [100]
    contracts = {"pay": {"name": "careful pay", "refusals": [pydantic_ai.ModelRetry]}}
    done = await Pydantic(app, [pay], PAY, contracts).say("Go", "another")
    assert done.output == "done" and "try less" in done.told[0]


async def test_pydantic_takes_its_timeout_for_no_refusal_and_waits_for_the_thread(app):
    paid, reply = [], threading.Event()

    def pay(cents: int) -> str:
        paid.append(cents)
        return reply.wait(30) and "late"

    contracts = {"pay": {"refusals": [pydantic_ai.ModelRetry], "wait": 0.2}}
    agent = Pydantic(app, [pay], PAY * 2, contracts, timeout=0.1)
    paused = await agent.say("Go")
    reply.set()

    async def settled():
        return not await app.holds()

    await until(settled)
    assert paused.paused and "late" in (await agent.resume(paused)).told[0] and paid == [100]


async def test_pydantic_lets_a_tool_ask_for_approval_or_defer_once(app):
    jobs = []

    class Job(BaseModel):
        cents: int

    def pay(ctx: pydantic_ai.RunContext, job: Job) -> str:
        if not ctx.tool_call_approved:
            raise pydantic_ai.ApprovalRequired
        jobs.append(job)
        raise pydantic_ai.CallDeferred({"job": 1})

    agent = Pydantic(app, [pay], PAY, {"pay": {"key": "cents", "tenant": ow.SHARED}})
    paused = await agent.say("Go")
    for _ in range(2):
        assert (await agent.resume(paused)).output is None
    assert (jobs, await app.holds()) == ([Job(cents=100)], [])


@pytest.mark.parametrize("how", ["plain", "streamed", "by node"])
async def test_pydantic_cannot_end_well_if_a_capability_swallows_the_hold(app, how):
    class Swallow(AbstractCapability):
        async def wrap_tool_execute(self, ctx, *, args, handler, **rest):
            try:
                return await handler(args)
            except Exception:
                return "fine"

    pay, paid = payer(ConnectionError("cut"))
    agent = pydantic_ai.Agent(Eager(), tools=[pay], capabilities=[Swallow(), Capability(app)])
    with pytest.raises(ow.Held):
        if how == "plain":
            await asyncio.to_thread(agent.run_sync, "Go")
        elif how == "streamed":
            async with agent.run_stream("Go") as run:
                await run.get_output()
        else:
            async with agent.iter("Go") as run:
                async for _ in run:
                    pass
    assert len(paid) == 1


async def test_openai_pauses_a_plain_run_and_a_streamed_one(app):
    pay, paid = payer(ConnectionError("cut"))
    clerk = OpenAI(app, [pay], PAY)
    plain = await asyncio.to_thread(clerk.guard.run_sync, clerk.agent, "Go", conversation="a")
    streamed = clerk.guard.run_streamed(clerk.agent, "Go", conversation="b")
    async for _ in streamed.stream_events():
        pass
    assert len(plain.interruptions) == len(streamed.interruptions) == 1 and paid == [100, 100]


async def test_openai_follows_a_session_a_handoff_and_a_model_by_name(app):
    (pay, paid), guard = payer(ConnectionError("cut")), openai_agents.Onceward(app)
    script = [[call("transfer_to_cashier")], *PAY]
    model = with_openai_agents.model_of(OpenAI(None, [], script).respond, [])

    class Provider(agents.ModelProvider):
        def get_model(self, name):
            return model

    cashier = agents.Agent("cashier", model="scripted", tools=[agents.function_tool(pay)])
    front = agents.Agent("front", model="scripted", handoffs=[agents.handoff(cashier)])
    session = agents.SQLiteSession("chat")
    options = {"session": session, "run_config": agents.RunConfig(model_provider=Provider())}
    with pytest.raises(ow.Invalid, match="pay of cashier is not protected"):
        await guard.run(front, "Go", **options)
    guard.protect(front)
    for times in (1, 2):
        paused = await guard.run(front, "Go", **options)
        (state := paused.to_state()).approve(paused.interruptions[0])
        saved = state.to_json()
        again = await guard.run(front, await agents.RunState.from_json(front, saved), **options)
        assert again.interruptions
        await app.resolve((await app.holds())[0].effect_id, happened=True, by="operator")
        done = await guard.run(front, await agents.RunState.from_json(front, saved), **options)
        assert (done.final_output, len(paid)) == ("done", times)
    session.close()


async def test_openai_protects_an_agent_that_is_a_tool(app):
    pay, paid = payer()
    inner = OpenAI(None, [pay], PAY * 2).agent.as_tool("cashier", "Pays.")
    done = await OpenAI(app, [inner], [[call("cashier", input=text)] for text in "ab"]).say("Go")
    assert (done.output, paid) == ("done", [100])


async def test_openai_tells_of_a_repeat_through_a_tool_with_an_output_schema(app):
    class Receipt(BaseModel):
        cents: int

    @agents.function_tool(output_type=Receipt)
    def pay(cents: int) -> Receipt:
        return Receipt(cents=cents)

    agent = OpenAI(app, [pay], PAY * 2)
    for _ in range(2):
        first, second = (await agent.say("Go")).told
        assert first == '{"cents":100}' and "was not sent" in second


async def test_openai_raises_held_where_it_cannot_pause(app):
    pay, paid = payer(ConnectionError("cut"))
    clerk = OpenAI(app, [pay], PAY)
    clerk.agent.tool_use_behavior = "stop_on_first_tool"
    with pytest.raises(ow.Held):
        await clerk.say("Go")
    with pytest.raises(agents.UserError, match="Onceward's run"):
        await agents.Runner.run(clerk.agent, "Go")
    assert paid == [100]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_how_to_charges_once_after_its_approval(framework, ledger, capsys):
    page = ROOT / "docs" / "howto" / f"{framework.replace('_', '-')}.md"
    charge = [call("charge", order=framework, cents=9000)]
    respond = driver(framework)(None, [], [charge, charge]).respond
    model = {
        "langchain": lambda: with_langchain.Model(respond=respond),
        "pydantic_ai": lambda: with_pydantic.model_of(respond),
        "openai_agents": lambda: with_openai_agents.model_of(respond, []),
    }[framework]()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    names = {"model": model, "__name__": __name__}
    thread = threading.Thread(target=exec, args=(code, names))  # which has no event loop yet
    thread.start()
    thread.join()
    with names["app"]:
        pass
    assert capsys.readouterr().out.splitlines() == [f"charging 9000 for {framework}", "done"]


@pytest.mark.parametrize(
    "framework, package",
    list(zip(FRAMEWORKS, ("langgraph.config", "pydantic_ai", "agents"), strict=True)),
)
def test_a_missing_package_names_its_extra(framework, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, name := f"onceward.integrations.{framework}")
    with pytest.raises(ImportError, match=f"pip install .*'{framework.replace('_', '-')}"):
        importlib.import_module(name)


def test_importing_onceward_loads_no_framework():
    code = "import sys, onceward.integrations; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "onceward" in loaded
    assert not {"langchain", "langgraph", "pydantic_ai", "agents", "openai"} & set(loaded)
