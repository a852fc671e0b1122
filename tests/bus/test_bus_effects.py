"""A remote producer's own effects, which follow the same rules as a tool's."""

import asyncio

import pytest
from support.remote_agent import Agent

import onceward as ow
from onceward._bus import effects


@pytest.fixture
def agent(app):
    return Agent(app)


async def test_only_one_of_many_is_told_to_send_and_all_get_its_result(agent):
    answers = await asyncio.gather(*(agent.intend(token=f"t{n}") for n in range(5)))
    (leave,) = [answer for answer in answers if answer["state"] == "send"]

    assert (await agent.report(leave, "confirmed", result="ch_1"))["result"] == "ch_1"
    assert (await agent.intend(key="7"))["result"] == "ch_1"
    with pytest.raises(ow.Conflict, match="cents was 900 and is now 901"):
        await agent.intend(args={"cents": 901})


async def test_leave_whose_reply_was_lost_is_given_again_to_its_token_alone(agent):
    first, again = await agent.intend(token="a"), await agent.intend(token="a")

    assert (again["state"], again["attempt"]) == ("send", 1)
    assert again["start_within"] < first["start_within"]
    assert (await agent.intend())["state"] == "wait"


async def test_a_producer_cannot_resolve_its_own_hold_but_an_operator_can(app, agent):
    leave = await agent.intend()
    assert (await agent.report(leave, "unknown"))["state"] == "held"
    assert (await agent.report(leave, "unknown"))["state"] == "held"

    for seen in ("not_sent", "confirmed"):
        with pytest.raises(ow.Conflict, match="only an operator"):
            await agent.report(leave, seen)
    with pytest.raises(ow.Invalid, match="no effect"):
        await Agent(app, "other").report(leave, "not_sent")
    assert (await agent.intend())["state"] == "held"

    id = leave["effect_id"]
    await app._host().ask(lambda w: w.decisions.resolve(None, id, False, [], "ops"))
    assert (await agent.comes_to("send"))["attempt"] == 2


async def test_a_silent_producer_is_held_until_its_late_reply(agent, monkeypatch):
    monkeypatch.setattr(effects, "START_WITHIN", 0.1)
    leave = await agent.intend(timeout=0.1)
    await agent.comes_to("held", timeout=0.1)

    assert (await agent.report(leave, "confirmed", result=1))["state"] == "confirmed"


async def test_a_repeat_needs_a_promise_that_was_made_before_the_first_attempt(agent):
    first = await agent.intend(dedupes_for=3600)
    await agent.report(first, "unknown")
    second = await agent.comes_to("send", dedupes_for=3600)
    assert (second["attempt"], second["send_as"]) == (2, first["send_as"])
    assert (await agent.report(second, "refused", note="401"))["state"] == "wait"

    await agent.report(await agent.intend(key=8), "unknown")
    assert (await agent.intend(key=8, dedupes_for=3600))["state"] == "held"


async def test_a_refusal_frees_the_key(agent):
    first = await agent.intend()
    assert (await agent.report(first, "refused", note="declined"))["reason"] == "declined"

    assert (await agent.intend(args={"cents": 1}))["send_as"] != first["send_as"]


@pytest.mark.parametrize(
    "wrong", [{"timeout": 0}, {"dedupes_for": -1}, {"key": ""}, {"tool": "a:b"}, {"lookup": True}]
)
async def test_a_bad_intent_is_refused(agent, ledger, wrong):
    with pytest.raises(ow.Invalid):
        await agent.intend(**wrong)

    assert ledger.sql("SELECT count(*) FROM onceward.log") == [(0,)]


async def test_a_result_that_was_lost_is_not_replayed_as_null(agent):
    await agent.report(await agent.intend(), "confirmed", unstorable="it is a socket")

    answer = await agent.intend()
    assert answer["state"] == "held"
    assert "happened, but its result could not be stored: it is a socket" in answer["reason"]


@pytest.mark.parametrize("first", ["unknown", "not_sent", "refused"])
async def test_late_word_that_it_happened_after_all_stops_a_second_send(app, agent, first):
    leave = await agent.intend()
    await agent.report(leave, first)
    if first == "unknown":
        id = leave["effect_id"]
        await app._host().ask(lambda w: w.decisions.resolve(None, id, False, [], "ops"))

    assert (await agent.report(leave, "confirmed"))["state"] == "held"
    assert "in dispute" in (await agent.intend())["reason"]
