"""The person at the client is asked about a held write. The model has no say."""

import asyncio

import pytest
from support.counter import counter as counter
from support.counter import effect_id, state, text
from support.counter import front as front
from support.counter import operator as operator
from support.waiting import until

from onceward._mcp.gateway.writes import person


def answering(call, *answers):
    asked, answers = [], list(answers)

    async def ask(question, form):
        asked.append((question, form["properties"]["answer"]))
        return answers.pop(0)

    call.ask = ask
    return asked


@pytest.mark.parametrize(
    ("answer", "outcome", "requests"),
    [(person.HAPPENED, "committed", 1), (person.SEND, "committed", 2), (person.DROP, "aborted", 1)],
)
async def test_their_word_ends_the_hold(front, counter, operator, answer, outcome, requests):
    call = await front({"mail": {"secret": ["ref"]}})
    asked = answering(call, {"answer": answer})
    counter.faults["mail"].append("lose")

    reply = await call("mail", to="bo", ref="hunter2-hunter2")

    ((question, field),) = asked
    assert '"to":"bo"' in question and "hunter2" not in question and "default" not in field
    assert reply["isError"] == (outcome == "aborted")
    assert (await operator.status(effect_id(reply))).state == outcome
    assert len(counter.requests) == requests and await operator.holds() == []


@pytest.mark.parametrize("answer", [None, {}, {"answer": person.UNSURE}, {"answer": True}, []])
async def test_anything_else_leaves_it(front, counter, operator, answer):
    call = await front()
    asked = answering(call, answer)
    counter.faults["mail"].append("lose")

    assert state(await call("mail", to="bo")) == "held"
    assert len(asked) == len(await operator.holds()) == 1


async def test_a_rewording_asks_too_and_is_then_told(front, counter):
    call = await front()
    counter.faults["mail"].append("lose")
    await call("mail", to="bo")
    answering(call, {"answer": person.HAPPENED})

    assert "has succeeded" in text(await call("mail", to="Bo"))
    assert counter.acts == ["mail bo"]


async def test_nobody_is_asked_while_the_server_is_still_at_it(front, counter):
    call, answer = await front({"mail": {"timeout": 0.3, "wait": 0}}), counter.stall("mail")
    asked = answering(call)

    assert state(await call("mail", to="bo")) == "held"
    answer.set()
    assert asked == []


@pytest.mark.parametrize(("answer", "acts"), [(person.SAME, 1), (person.DIFFERENT, 2)])
async def test_they_can_say_whether_two_servers_are_one(front, counter, answer, acts):
    await (await front(place="old"))("mail", key="k", to="bo")
    call = await front(place="new")
    answering(call, {"answer": answer})

    assert not (await call("mail", key="k", to="bo"))["isError"]
    assert len(counter.acts) == acts


@pytest.mark.parametrize("retry", ["bo", "Bo"])
async def test_a_retry_whose_form_is_answered_later_sends_nothing(front, counter, retry):
    call, forms = await front(), []

    async def ask(question, form):
        forms.append(answer := asyncio.get_running_loop().create_future())
        return await answer

    call.ask = ask
    counter.faults["mail"].append("lose")
    calls = []
    for to in ("bo", retry):
        calls.append(asyncio.create_task(call("mail", to=to)))
        await until(lambda: len(forms) == len(calls))
    for form, running in zip(forms, calls, strict=True):
        form.set_result({"answer": person.HAPPENED})
        await running
        await call("put", name="x", value=len(counter.acts))

    assert [act for act in counter.acts if "mail" in act] == ["mail bo"]
