"""A model that calls again. The rule is the same in each framework, so most run in one."""

# ruff: noqa: F811

import re

import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.language_models import FakeListChatModel
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import RetryPolicy
from pydantic_ai.capabilities import ProcessHistory
from support.agents import FRAMEWORKS, call, driver, with_langchain
from support.agents.fixtures import app, ledger, shared_ledger  # noqa: F401

import onceward as ow
from onceward._core.dedup import conversation_position
from onceward._core.dedup.agent_repeats import Past, WriteRequest
from onceward._core.dedup.call_bindings import CallBinding
from onceward._core.records.identity import digest, given
from onceward.integrations import langchain

Lang, Pydantic, OpenAI = map(driver, FRAMEWORKS)
A, B, C = (call("pay", invoice=invoice) for invoice in "ABC")

each = pytest.mark.parametrize("framework", FRAMEWORKS)


def payer(**errors):
    """It acts, and then raises the error that it has for that invoice."""
    paid = []

    async def pay(invoice: str, idempotency_key: str = "") -> str:
        paid.append(invoice + idempotency_key)
        if invoice in errors:
            raise errors[invoice]
        return f"r{len(paid)}"

    return pay, paid


def effect_in(text):
    return re.search(r'effect_id \\?"([0-9a-f]{32}-\d+)', text)[1]


@each
async def test_a_repeat_is_no_success_until_it_is_made_on_purpose(app, framework):
    ids = []

    async def pay(invoice: str) -> str:
        ids.append(ow.current().effect_id)
        return f"r{len(ids)}"

    def script(_):
        allow = call("onceward_allow_repeat", effect_id=ids[0] if ids else "")
        return [[A], [A], [A], [allow], [A], [allow], [A]]

    told = (await driver(framework)(app, [pay], script).say("Pay twice")).told
    assert len(ids) == 2 and (told[0], told[4]) == ("r1", "r2")
    assert all("was not sent" in text and "r1" in text for text in told[1:3])
    assert [effect_in(told[n]) for n in (2, 6)] == ids


@each
async def test_a_b_a_is_three_effects_and_a_read_between_makes_none(app, framework):
    (pay, paid), reads = payer(), []

    def get_balance() -> int:
        reads.append(None)
        return len(paid)

    read = call("get_balance")
    script = [[A], [B], [A], [read], [read], [A]]
    await driver(framework)(app, [pay, get_balance], script).say("Go")
    assert (paid, len(reads)) == (["A", "B", "A"], 2)


@each
async def test_a_like_request_whose_history_was_not_kept_is_sent(app, framework):
    pay, paid = payer()
    for _ in range(2):  # with the same call ids, too
        done = await driver(framework)(app, [pay], [[A]]).say("Pay")
    assert (paid, done.told) == (["A", "A"], ["r2"])


@each
async def test_an_error_is_an_answer_and_its_call_is_not_sent_again(app, framework):
    pay, paid = payer(A=KeyError("receipt"))
    done = await driver(framework)(app, [pay], [[A], [A], [B], [B], [C]]).say("Go")
    assert (paid, done.output, await app.holds()) == (["A", "B", "C"], "done", [])
    assert "may have acted" in done.told[0] and "KeyError: 'receipt'" in done.told[0]
    assert "onceward_allow_repeat" in done.told[1] and "make this call again" in done.told[2]


@each
@pytest.mark.parametrize("error, sent", [(ValueError("no such invoice"), "AB"), (KeyError(), "A")])
async def test_the_users_correction_of_a_deliberate_error_goes_straight_out(
    app, framework, error, sent
):
    pay, paid = payer(A=error)
    agent = driver(framework)(app, [pay], lambda text: [[call("pay", invoice=text)]])
    await agent.say("B", after=await agent.say("A"))
    assert paid == list(sent)


async def test_an_error_of_a_write_with_a_key_is_unknown(app):
    pay, _ = payer(A=ValueError("odd"))
    paused = await Pydantic(app, [pay], [[A]], {"pay": {"key": "invoice"}}).say("Go")
    assert paused.paused and [hold.kind for hold in await app.holds()] == ["unknown"]


@pytest.mark.parametrize("found, times", [("r1", 1), (ow.ABSENT, 2)])
async def test_a_repeat_after_an_error_asks_the_lookup(app, found, times):
    pay, paid = payer(A=KeyError())
    contracts = {"pay": {"lookup": lambda invoice: found, "settles_in": 0}}
    done = await Pydantic(app, [pay], [[A], [A]], contracts).say("Go")
    assert paid == ["A"] * times and ("has succeeded" in done.told[1]) == (times == 1)


async def test_a_task_that_is_run_again_after_an_error_repeats_nothing(app):
    pay, paid = payer(C=KeyError())
    for _ in range(3):
        await Pydantic(app, [pay], [[A], [B], [C]]).say("Go")
    assert paid == ["A", "B", "C"]


async def test_a_task_that_is_run_again_after_its_model_failed_repeats_nothing(app):
    class Failing(list):
        def __getitem__(self, step):
            if step == 2:
                raise ConnectionError("the model is away")
            return super().__getitem__(step)

    pay, paid = payer()
    with pytest.raises(ConnectionError):
        await Pydantic(app, [pay], Failing([[A], [B], [C]])).say("Go")
    await Pydantic(app, [pay], [[A], [B], [C]]).say("Go")
    assert paid == ["A", "B", "C"]


async def test_a_new_token_makes_no_new_call_and_an_old_one_is_a_repeat_for_good(app):
    (pay, paid), script = payer(), {}
    one, two, three = (call("pay", invoice="A", idempotency_key=n) for n in "123")
    agent = Pydantic(app, [pay], script.get)
    script.update(First=[[one], [two]], Old=[[one], [two]], New=[[three]])
    last = None
    for request in script:
        last = await agent.say(request, after=last)
    await Pydantic(app, [pay], [[one]]).say("Go", "another")
    assert paid == ["A1", "A3"]


async def test_a_summary_of_the_history_causes_no_duplicate(app):
    pay, paid = payer()
    summary = SummarizationMiddleware(
        FakeListChatModel(responses=["So far."]), trigger=("messages", 4), keep=("messages", 2)
    )
    agent = Lang(app, [pay, balance], [], {"balance": {"read_only": True}}, outer=[summary])
    steps = iter([A, call("balance"), call("balance"), A])
    agent.script = lambda _: [[step]] * 9 if (step := next(steps, None)) else []
    assert "was not sent" in (await agent.say("Go")).told[-1] and paid == ["A"]


async def test_a_trimmed_history_causes_no_duplicate_and_drops_no_write(app):
    pay, paid = payer()
    steps = iter([A, call("balance"), A, B, A])
    agent = Pydantic(app, [pay, balance], [], {"balance": {"read_only": True}})
    agent.script = lambda _: [[step]] * 9 if (step := next(steps, None)) else []
    trim = ProcessHistory(lambda history: history[:1] + history[1:][-2:])
    await agent.agent.run("Go", conversation_id="chat", capabilities=[trim])
    assert paid == ["A", "B", "A"]


def balance() -> int:
    return 0


async def test_a_model_retry_reaches_the_model(app):
    pay, paid = payer(A=pydantic_ai.ModelRetry("try less"))
    done = await Pydantic(app, [pay], [[A], [A]]).say("Go")
    assert (paid, done.output) == (["A"], "done") and "try less" in done.told[0]


async def test_a_workflow_that_is_run_again_replays_its_agents_calls(app):
    (pay, paid), runs = payer(), []
    agent = Pydantic(app, [pay], [[A], [B]])

    @app.tool(approval=True)
    async def file_report() -> None: ...

    @app.workflow(key="job")
    async def work(job: str) -> list:
        runs.append((await agent.say("Go")).told)
        await file_report()
        return runs[-1]

    with pytest.raises(ow.Held) as held:
        await work("1")
    await app.approve(held.value.effect_id, by="operator")
    assert await work("1") == ["r1", "r2"] and len(runs) > 1 and paid == ["A", "B"]


def test_a_mention_of_the_first_release_is_found_by_its_saved_state_only():
    said, fingerprint = conversation_position.wording("pay", {}), digest("pay", given({}, ()))
    history = [
        conversation_position.Item("user", "Go"),
        conversation_position.Item("model", "", (("c1", said),)),
    ]
    old = conversation_position.place_of("chat", history, "c1", said, conversation_position.Stamp())
    released = CallBinding("e", "pay", fingerprint, old.turn, 1, said, "asked", old.call)
    assert conversation_position.is_same_call(released, old)
    assert Past([released], WriteRequest(old, "pay", "new", former={fingerprint})).concerned() == [
        "e"
    ]
    assert not conversation_position.is_in_turn(
        released, old._replace(stamp=conversation_position.Stamp("another").next())
    )


async def test_a_repeat_is_known_although_its_tool_makes_up_an_argument(app):
    send, paid = payer()
    transfer = app.tool(send, name="transfer")

    async def pay(invoice: str) -> str:
        return await transfer(f"{invoice}-{len(paid)}")

    done = await Pydantic(app, [pay], [[A], [A]], {"pay": {"delegates": True}}).say("Go")
    assert paid == ["A-0"] and "was not sent" in done.told[-1]


async def test_a_parent_graph_that_runs_its_agent_again_repeats_nothing(app):
    (pay, paid), config = payer(), {"configurable": {"thread_id": "chat"}}
    model, runs = with_langchain.Model(respond=Lang(None, [], [[A]]).respond), []
    clerk = create_agent(model, [with_langchain.as_tool(pay)], middleware=[langchain.Onceward(app)])

    async def node(state):
        runs.append(await clerk.ainvoke({"messages": [("user", "Pay")]}))
        if len(runs) == 1:
            raise ConnectionError

    graph = StateGraph(MessagesState).add_edge(START, "node")
    graph.add_node("node", node, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    for times in (1, 2):
        await graph.compile().ainvoke({"messages": []}, config)
        assert (len(runs), paid) == (times + 1, ["A"] * times)


@pytest.mark.parametrize("again", ["state", "turn"])
async def test_openai_knows_what_the_first_release_did_for_a_request(app, monkeypatch, again):
    """That release stamped no call, although the SDK's saved states had their request ids."""
    (pay, paid), mention = payer(), WriteRequest.mention
    clerk = OpenAI(app, [pay], [[A]], gated=["pay"] * (again == "state"))
    paused = await clerk.say("Go") if again == "state" else None

    async def deliver():
        if paused:
            return await clerk.resume(paused)
        return await clerk.guard.run(clerk.agent, "Go", conversation="chat", turn="m-1")

    with monkeypatch.context() as patch:
        patch.setattr(
            WriteRequest, "mention", lambda *a: mention(*a)._replace(request="", response=0)
        )
        await deliver()
    await deliver()
    assert paid == ["A"]


@each
async def test_a_workflow_that_makes_one_request_twice_gets_two_effects(app, framework):
    (pay, paid), runs = payer(), []

    @app.tool(approval=True)
    async def sign() -> None: ...

    @app.workflow(key="order")
    async def work(order: str) -> list:
        runs.append(order)
        told = [(await driver(framework)(app, [pay], [[A]]).say("Go")).told[-1] for _ in range(2)]
        await sign()
        return told

    with pytest.raises(ow.Held) as held:
        await work("1")
    await app.approve(held.value.effect_id, by="operator")
    assert await work("1") == ["r1", "r2"] and len(runs) > 1 and paid == ["A", "A"]


async def test_a_permission_to_repeat_is_used_up_by_the_repeat_in_other_words(app):
    ids = []

    async def pay(invoice: str) -> str:
        ids.append(ow.current().effect_id)
        if invoice == "B":
            raise KeyError()
        return "paid"

    def script(_):
        return [[A], [A], [call("onceward_allow_repeat", effect_id="".join(ids[:1]))], [B], [A]]

    told = (await Pydantic(app, [pay], script).say("Pay twice")).told
    assert len(ids) == 2 and "has succeeded already" in told[-1]


@pytest.mark.parametrize(
    ("hints", "sent"),
    [
        ({}, 2),
        ({"readOnlyHint": True}, 2),
        ({"idempotentHint": False}, 1),
        ({"destructiveHint": True}, 1),
        ({"readOnlyHint": True, "destructiveHint": True}, 1),
    ],
)
async def test_a_hint_outweighs_a_name_like_a_reads(app, hints, sent):
    pay, paid = payer()
    tool = StructuredTool.from_function(None, pay, "get_receipt", "Pays.", metadata=hints)
    asked = call("get_receipt", invoice="A")

    await Lang(app, [tool], [[asked], [asked]]).say("Go")

    assert paid == ["A"] * sent
