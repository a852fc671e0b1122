"""What the gateway does when a client calls again. Acts are counted at the server."""

import asyncio

import pytest
from support.counter import Counter, effect_id, is_replay, result, state, text
from support.counter import counter as counter
from support.counter import front as front
from support.counter import operator as operator
from support.street import cancel
from support.waiting import until

from onceward._core.dedup import dedup, doubts, series
from onceward._ledger.postgres import Postgres
from onceward._runtime.dedup.series_notes import Notes
from onceward._runtime.session.gateway import GatewaySession

FIND = {
    "tool": "find",
    "arguments": {"ref": "id"},
    "found": "reply.json == `1`",
    "absent": "reply.json == `0`",
}


async def give_up(call, counter, operator, tool="mail", **arguments):
    """The client cancels a write, which then succeeds."""
    answer, before = counter.stall(tool), len(counter.acts)
    running = asyncio.create_task(call(tool, **arguments))
    await until(lambda: len(counter.acts) > before)
    await cancel(running)
    (*_, effect) = (await call("onceward_status"))["structuredContent"]["effects"]
    answer.set()

    async def over():
        return (await operator.status(effect["effect_id"])).state == "committed"

    await until(over)


async def test_a_repeat_of_a_success_is_no_success_and_says_how_to_repeat(front, counter):
    call = await front()
    await call("add", name="a", amount=1)

    second = await call("add", amount=1.0, name="a")
    assert (second["isError"], state(second)) == (True, "repeat")
    assert "act 1" in text(second) and "onceward_repeat" in text(second)
    assert counter.values == {"a": 1}

    again = [await call("onceward_repeat", effect_id=effect_id(second)) for _ in range(2)]
    assert [reply["isError"] for reply in again] == [False, True]
    assert counter.values == {"a": 2}
    await call("onceward_repeat", effect_id=effect_id(again[1]))
    assert counter.values == {"a": 3}


async def test_a_then_b_then_a_leaves_a_also_across_gateways(front, counter):
    one, other = await front(), await front()
    for call, value in ((one, "A"), (other, "B"), (one, "A")):
        assert not (await call("put", name="x", value=value))["isError"]
    assert state(await other("put", name="x", value="A")) == "repeat"
    assert counter.acts == ["put x A", "put x B", "put x A"]


async def test_a_repeat_after_the_window_is_a_new_write(front, counter):
    call = await front(replay_window=0.2)

    async def sent():
        return not (await call("add", name="a", amount=1))["isError"]

    assert await sent()
    await until(sent)
    assert counter.values == {"a": 2}


async def test_a_clients_write_to_another_server_comes_between(front, counter):
    call, elsewhere = await front(), await front(server=Counter(), name="other")
    await call("mail", to="bo")
    await elsewhere("put", client="stranger", name="x", value=1)
    assert state(await call("mail", to="bo")) == "repeat"

    async def sent_after_another():  # the clock may be too vague to show it at first
        await elsewhere("onceward_status")
        await elsewhere("put", name="x", value=len(elsewhere.server.acts) + 1)
        return not (await call("mail", to="bo"))["isError"]

    await until(sent_after_another)
    assert state(await call("mail", to="bo")) == "repeat"
    assert counter.acts == ["mail bo"] * 2


@pytest.mark.parametrize("how", ["hint", "contract", "no window"])
async def test_what_is_harmless_to_repeat_is_never_answered_from_memory(front, counter, how):
    if how == "hint":
        counter.change("put", annotations={"idempotentHint": True})
    terms = {"contract": {"idempotent": True}, "no window": {"replay_window": 0}}.get(how)
    call = await front({"put": terms} if terms else {})
    for _ in range(2):
        counter.values["x"] = "changed from outside"
        assert not (await call("put", name="x", value=1))["isError"]
        assert counter.values == {"x": 1}


@pytest.mark.parametrize("commit_takes", [0, 0.2])
async def test_a_harmless_repeat_does_not_pass_a_write_that_is_queued(
    front, counter, monkeypatch, commit_takes
):
    """Nor one that has left the queue, and whose intent a read does not show yet."""
    append = Postgres.append

    async def slowly(ledger, write):
        await asyncio.sleep(commit_takes)
        return await append(ledger, write)

    monkeypatch.setattr(Postgres, "append", slowly)
    counter.change("put", annotations={"idempotentHint": True})
    call, answer = await front(), counter.stall("put")
    calls = [asyncio.create_task(call("put", name="x", value="A"))]
    await until(lambda: counter.acts)
    calls += [asyncio.create_task(call("put", name="x", value=value)) for value in "BA"]
    await call("onceward_status")
    answer.set()
    await asyncio.gather(*calls)
    assert counter.acts == ["put x A", "put x B", "put x A"]


async def test_writes_go_out_in_the_order_of_arrival_however_long_each_takes_to_judge(
    front, counter
):
    call = await front()
    keys = ["first", None, "third", None]  # a key has to be looked for first
    await asyncio.gather(*(call("put", key=k, name="x", value=n) for n, k in enumerate(keys)))
    assert counter.acts == [f"put x {n}" for n in range(4)]


async def test_a_missed_outcome_is_joined_late_and_through_any_gateway(front, counter, operator):
    first = await front(replay_window=0)
    await give_up(first, counter, operator, to="bo")
    await first("put", name="x", value=1)
    await first.gate.__aexit__()
    second = await front(replay_window=0)

    assert state(await second("mail", client="stranger", to="bo")) == "repeat"
    joined = await second("mail", to="bo")
    assert is_replay(joined) and not joined["isError"]
    assert "Other writes have been made since" in text(joined)
    assert counter.acts == ["mail bo", "put x 1"]

    await second("mail", to="bo")  # it has heard now
    assert counter.acts[2:] == ["mail bo"]


async def test_a_client_that_has_only_looked_an_outcome_up_repeats_nothing(
    front, counter, operator
):
    call = await front(replay_window=0)
    await give_up(call, counter, operator, to="bo")
    assert "act 1" in text(await call("onceward_status"))

    assert state(await call("mail", to="bo")) == "repeat"
    await call("mail", to="cy")
    assert counter.acts == ["mail bo", "mail cy"]


async def test_no_write_in_doubt_is_forgotten(front, counter, operator, monkeypatch, ledger):
    monkeypatch.setattr(doubts, "MOST_IN_DOUBT", 1)
    monkeypatch.setattr(series, "REMEMBERED", 2)
    call = await front(replay_window=0)
    await give_up(call, counter, operator, to="bo")
    for n in range(6):
        counter.faults["add"].append("err")
        await call("add", client=str(n), name=n, amount=1)
    records = ledger.sql("SELECT payload FROM onceward.log WHERE route_status = 'written'")
    assert max(payload.count(b'"add"') for (payload,) in records) <= 3

    for one in (await front(replay_window=0), call):
        assert state(await one("add", name=0, amount=1)) == "uncertain"
    assert is_replay(await call("mail", to="bo"))
    assert len(counter.acts) == 7


ERRORS = ["err", {"error": {"code": -32603, "message": "the hook failed"}}]


@pytest.mark.parametrize("error", ERRORS)
async def test_the_repeat_of_an_error_is_sent_only_on_purpose(front, counter, operator, error):
    call = await front(replay_window=0)
    counter.faults["mail"].append(error)
    assert await call("mail", to="bo") in (result("the hook failed", error=True), error)
    await call("put", name="x", value=1)

    for one in (call, call, await front()):
        again = await one("mail", to="bo")
        assert state(again) == "uncertain" and "the hook failed" in text(again)
    assert len(counter.requests) == 2 and await operator.holds() == []

    assert not (await call("onceward_repeat", effect_id=effect_id(again)))["isError"]
    await call("mail", to="bo")
    assert len(counter.requests) == 4


async def test_after_an_error_each_other_wording_is_turned_back_until_one_comes_again(
    front, counter
):
    call, other = await front(), await front()
    counter.faults["mail"].append("err")
    await call("mail", to="bo")

    for to in ("Bo", "BO"):
        assert "may have acted" in text(await call("mail", to=to))
    await call("mail", client="stranger", to="cy")
    await other("mail", to="Bo")
    await call("mail", to="di")
    assert counter.acts == ["mail bo", "mail cy", "mail Bo", "mail di"]


async def test_calls_that_were_made_before_an_error_came_are_no_retries(front, counter):
    call, answer = await front(), counter.stall("put")
    counter.faults["mail"].append("err")
    calls = [asyncio.create_task(call("put", name="x", value=1))]
    await until(lambda: counter.acts)
    calls += [asyncio.create_task(call("mail", to=to)) for to in ("bo", "cy", "bo")]
    await call("onceward_status")
    answer.set()
    replies = await asyncio.gather(*calls)
    assert [reply["isError"] for reply in replies] == [False, True, False, True]
    assert counter.acts == ["put x 1", "mail bo", "mail cy"]


@pytest.mark.parametrize("hints", [{"openWorldHint": False}, {"idempotentHint": True}])
async def test_the_error_of_a_tool_that_hides_no_act_stops_nothing(front, counter, hints):
    counter.change("put", annotations=hints)
    call = await front()
    counter.faults["put"] += ["err", "err"]
    for value in (1, 1, 2):
        await call("put", name="x", value=value)
    assert counter.acts == ["put x 1", "put x 1", "put x 2"]


@pytest.mark.parametrize(
    ("fault", "settles_in", "failed", "acts"),
    [
        ("err", 0.2, False, 1),
        (result("timed out", error=True), 0.2, False, 1),
        (result("timed out", error=True), None, True, 0),
    ],
)
async def test_a_lookup_is_asked_about_an_error(front, counter, fault, settles_in, failed, acts):
    call = await front({"mail": {"id_argument": "ref", "lookup": FIND, "settles_in": settles_in}})
    counter.faults["mail"].append(fault)
    await call("mail", to="bo")

    assert (await call("mail", to="bo"))["isError"] == failed
    assert len(counter.acts) == acts


@pytest.mark.parametrize("key", [{"key": "k"}, {}])
async def test_the_error_of_a_write_with_a_key_is_unknown(front, counter, operator, key):
    call = await front({"mail": {"wait": 0} | ({} if key else {"key": ["to"]})})
    counter.faults["mail"].append("err")
    for _ in range(2):
        reply = await call("mail", to="bo", **key)
        assert state(reply) == "held" and "the hook failed" in text(reply)
    assert [hold.kind for hold in await operator.holds()] == ["unknown"]
    assert counter.acts == ["mail bo"]


async def test_equal_keys_are_one_write(front, counter):
    call = await front({"mail": {"key": ["to"]}})
    await call("mail", to="Zo\u00eb")
    assert state(await call("mail", to="Zoe\u0308")) in (None, "conflict")
    assert len(counter.acts) == 1


async def test_an_invented_idempotency_key_makes_no_new_call(front, counter):
    call = await front()
    await call("mail", to="bo", idempotency_key="one")
    turned_back = await call("mail", to="bo", idempotency_key="two")
    assert state(turned_back) == "repeat"

    await call("onceward_repeat", effect_id=effect_id(turned_back))
    first, second = (arguments["idempotency_key"] for _, arguments, _ in counter.requests)
    assert first == "one" != second


async def test_the_same_idempotency_key_is_a_repeat_for_good(front, counter, monkeypatch):
    monkeypatch.setattr(series, "REMEMBERED", 1)
    call = await front(replay_window=0)
    for _ in range(2):
        reply = await call("mail", to="bo", idempotency_key="one")
        for value in range(3):
            await call("put", name="x", value=value)
    await call("mail", to="cy", idempotency_key="one")
    assert is_replay(reply) and not reply["isError"]
    assert [act for act in counter.acts if "mail" in act] == ["mail bo", "mail cy"]


@pytest.mark.parametrize("fault", ["err", "lose", "cancel"])
@pytest.mark.parametrize("servers", [1, 2])
async def test_a_task_that_is_run_again_repeats_none_of_its_writes(
    front, counter, operator, fault, servers
):
    call = await front({"mail": {"wait": 0}})
    shop = counter if servers == 1 else Counter()
    other = call if servers == 1 else await front(server=shop, name="shop")

    async def task(mail):
        await other("add", name="a", amount=1)
        await other("add", name="b", amount=1)
        await mail
        await other("add", name="c", amount=1)
        await other("add", name="d", amount=1)

    counter.faults["mail"] += [fault] * (fault != "cancel")
    await task(
        give_up(call, counter, operator, to="bo") if fault == "cancel" else call("mail", to="bo")
    )
    await task(call("mail", to="bo"))

    assert shop.values == dict.fromkeys("abcd", 1) and counter.acts.count("mail bo") == 1


@pytest.mark.parametrize("killed", [False, True])
async def test_the_last_reply_of_a_gateway_that_was_killed_is_in_doubt(
    front, counter, monkeypatch, killed
):
    first = await front()
    for name in "ab":
        await first("add", name=name, amount=1)
    if killed:
        monkeypatch.setattr(GatewaySession, "close", lambda _: asyncio.sleep(0))
    await first.gate.__aexit__()

    await (await front())("add", name="a", amount=1)
    assert counter.values["a"] == (1 if killed else 2)


async def test_another_clients_write_does_not_hide_that_a_gateway_was_killed(
    front, counter, monkeypatch
):
    first, other = await front(), await front()
    for to in ("bo", "cy"):
        await first("mail", to=to)
    monkeypatch.setattr(GatewaySession, "close", lambda _: asyncio.sleep(0))
    await first.gate.__aexit__()
    await other("put", client="stranger", name="x", value=1)

    second = await front()
    assert "has succeeded" in text(await second("mail", to="Cy"))
    assert [state(await second("mail", to=to)) for to in ("bo", "cy")] == ["repeat"] * 2
    assert counter.acts == ["mail bo", "mail cy", "put x 1"]


async def test_a_task_that_is_run_again_after_a_call_was_cancelled_in_the_queue(front, counter):
    call = await front()
    for to in ("bo", "cy"):
        await call("mail", to=to)
    answer = counter.stall("put")
    ahead = asyncio.create_task(call("put", client="stranger", name="x", value=1))
    await until(lambda: len(counter.acts) == 3)
    queued = asyncio.create_task(call("mail", to="di"))
    await call("onceward_status")
    await cancel(queued)
    answer.set()
    await ahead

    for to in ("bo", "cy", "di"):
        await call("mail", to=to)
    assert counter.acts == ["mail bo", "mail cy", "put x 1", "mail di"]

    async def sent():  # once it cannot have been made beside the write that ended the doubt
        return not (await call("mail", to="bo"))["isError"]

    await until(sent)


async def test_a_success_with_no_receipt_is_in_doubt_at_a_gateway_that_was_running(
    front, counter, monkeypatch
):
    first, other = await front(), await front(lease=1.0)
    with monkeypatch.context() as dying:
        dying.setattr(Notes, "passed", lambda notes, write: None)
        await first("mail", to="bo")
        await first("onceward_status")
    await other("put", client="stranger", name="x", value=1)

    assert "has succeeded" in text(await other("mail", to="Bo"))
    assert state(await other("mail", to="bo")) == "repeat"
    assert counter.acts == ["mail bo", "put x 1"]


async def test_a_success_has_its_receipt_though_nothing_holds_its_stream_any_more(front, counter):
    first, other, answer = await front(), await front(lease=1.0), counter.stall("mail")
    mailing = asyncio.create_task(first("mail", to="bo"))
    await until(lambda: counter.acts)
    first.gate._session._writes["counter"].log.keys.clear()  # as a read beside its intent does
    answer.set()
    await mailing
    await first.gate.__aexit__()

    assert not (await other("mail", to="cy"))["isError"]


@pytest.mark.parametrize("replays", [0, 1, 2])
async def test_only_a_client_that_never_had_a_success_is_given_it_for_another_call(
    front, counter, replays
):
    call = await front()
    for n in range(1 + replays):
        await call("mail", to="bo", idempotency_key="first")
        if n or not replays:
            call.cancels[-1]()

    later = await call("mail", to="bo", idempotency_key="second")

    assert (is_replay(later), later["isError"]) == (not replays, bool(replays))
    assert counter.acts == ["mail bo"]


async def test_a_task_that_is_run_again_after_a_hold_repeats_nothing(front, counter, operator):
    call = await front({"mail": {"wait": 0}})
    counter.faults["mail"].append("lose")
    first = await call("mail", to="bo")
    assert state(await call("mail", to="cy")) == "held"  # as if beside the retry below
    await operator.resolve(effect_id(first), happened=True, by="Operator")
    assert not (await call("mail", to="bo"))["isError"]
    await call("put", client="stranger", name="x", value=1)

    assert state(await call("mail", to="bo")) == "repeat"
    assert counter.acts == ["mail bo", "put x 1"]


async def test_a_write_that_was_asked_for_beside_a_cancelled_call_ends_no_doubt(
    front, counter, monkeypatch
):
    monkeypatch.setattr(doubts, "_BESIDE", -1)
    call = await front()
    await call("mail", to="bo")
    answer = counter.stall("put")
    ahead = asyncio.create_task(call("put", client="stranger", name="x", value=1))
    await until(lambda: len(counter.acts) == 2)
    beside = asyncio.create_task(call("add", name="a", amount=1))
    queued = asyncio.create_task(call("mail", to="cy"))
    await call("onceward_status")
    await cancel(queued)
    answer.set()
    await asyncio.gather(ahead, beside)

    assert state(await call("mail", to="bo")) == "repeat"


async def test_a_repeat_on_purpose_that_is_held_names_the_tool(front, counter):
    call = await front({"mail": {"wait": 0}})
    first = effect_id(await call("mail", to="bo"))
    counter.faults["mail"].append("lose")
    await call("mail", to="cy")

    assert "An earlier call of mail," in text(await call("onceward_repeat", effect_id=first))


async def test_a_stranger_with_a_token_of_its_own_joins_what_it_has_missed(
    front, counter, operator
):
    call = await front({"mail": {"wait": 0}})
    counter.faults["mail"].append("lose")
    first = await call("mail", to="bo", idempotency_key="a")
    assert state(await call("mail", client="stranger", to="bo", idempotency_key="b")) == "held"
    await operator.resolve(effect_id(first), happened=True, by="Operator")
    await call("mail", to="bo", idempotency_key="a")
    await call("put", name="x", value=1)

    assert is_replay(await call("mail", client="stranger", to="bo", idempotency_key="b"))
    assert counter.acts == ["mail bo", "put x 1"]


async def test_a_client_that_polls_a_hold_pushes_no_write_out_of_memory(
    front, counter, monkeypatch
):
    monkeypatch.setattr(series, "REMEMBERED", 8)
    call = await front({"mail": {"wait": 0}})
    await call("add", name="a", amount=1)
    counter.faults["mail"].append("lose")
    await call("mail", to="bo")
    for _ in range(12):
        assert state(await call("mail", to="cy")) == "held"

    assert state(await call("add", name="a", amount=1)) == "repeat"


async def test_a_staged_repeat_is_not_sent_whatever_else_is_in_line(front, counter):
    call = await front({"mail": {"staged": True}}, workflows=True)
    inside, first = await call.begin()
    await call("mail", to="bo", **inside)
    await call("onceward_commit", workflow=first)
    inside, _ = await call.begin()
    call.gate._session._writes["counter"]._line.enter("a call that is about to be turned back")

    assert state(await call("mail", to="bo", **inside)) == "repeat"


async def test_a_call_that_waits_for_a_lookup_lets_other_writes_pass(front, counter):
    call = await front({"mail": {"id_argument": "ref", "lookup": FIND}})
    counter.faults["mail"].append("err")
    await call("mail", to="bo")
    answer = counter.stall("find")
    retry = asyncio.create_task(call("mail", to="bo"))
    await until(lambda: counter.requests[-1][0] == "find")

    assert not (await call("put", client="stranger", name="x", value=1))["isError"]
    assert not retry.done()
    answer.set()
    await retry
    assert len(counter.acts) == 2


async def test_a_write_that_was_asked_for_before_a_retrys_answer_ends_no_doubt(
    front, counter, operator
):
    call = await front()
    await call("add", name="a", amount=1)
    await give_up(call, counter, operator, to="bo")
    answer = counter.stall("put")
    ahead = asyncio.create_task(call("put", client="stranger", name="y", value=1))
    await until(lambda: len(counter.acts) == 3)
    beside = asyncio.create_task(call("put", name="x", value=1))
    await call("onceward_status", client="stranger")
    assert is_replay(await call("mail", to="bo"))
    answer.set()
    await asyncio.gather(ahead, beside)

    assert state(await call("add", name="a", amount=1)) == "repeat"


async def test_a_hold_for_a_write_under_another_name_leaves_no_lasting_doubt(
    front, counter, operator, monkeypatch
):
    monkeypatch.setattr(doubts, "_BESIDE", -1)
    old = await front({"mail": {"wait": 0}}, name="old", place="here", program="counter")
    counter.faults["mail"].append("lose")
    first = await old("mail", to="bo")
    call = await front({"mail": {"wait": 0}}, name="new", place="there", program="counter")
    assert state(await call("mail", to="cy")) == "held"
    await operator.resolve(effect_id(first), happened=True, by="Operator")
    await old("mail", to="bo")
    await old.gate.__aexit__()

    for value in "ZABA":
        await call("put", name="x", value=value)
    assert counter.values["x"] == "A"


async def test_earlier_writes_are_repeats_until_a_write_follows_the_end_of_a_doubt(
    front, counter, operator
):
    call = await front()
    await call("add", name="a", amount=1)
    await give_up(call, counter, operator, to="bo")
    await call("put", name="x", value=1)
    assert is_replay(await call("mail", to="bo"))
    await call.gate.__aexit__()

    assert state(await (await front())("add", name="a", amount=1)) == "repeat"
    assert counter.values["a"] == 1


async def test_a_call_that_is_turned_back_is_told_of_every_write_that_it_could_be(front, counter):
    call = await front()
    counter.faults["mail"] += ["err", "err"]
    await asyncio.gather(call("mail", to="bo"), call("mail", to="cy"))

    facts = text(await call("mail", to="Bo"))
    assert '"bo"' in facts and '"cy"' in facts
    assert len(counter.acts) == 2


async def test_a_call_is_turned_back_again_if_that_reply_never_left(front, counter, monkeypatch):
    call = await front()
    counter.faults["mail"].append("err")
    await call("mail", to="bo")
    with monkeypatch.context() as dying:
        dying.setattr(Notes, "passed", lambda notes, write: None)
        await call("mail", to="Bo")
        await call("onceward_status")

    assert "may have acted" in text(await call("mail", to="Bo"))
    assert counter.acts == ["mail bo"]


async def test_a_success_that_a_client_was_told_of_is_no_later_calls(front, counter, operator):
    call = await front()
    await give_up(call, counter, operator, to="bo")
    assert "has succeeded" in text(await call("mail", to="Bo"))

    assert state(await call("mail", to="bo")) == "repeat"


async def test_a_cancelled_call_puts_a_task_at_another_server_in_doubt(front, counter):
    call, shop = await front(), await front(server=Counter(), name="shop")
    for name in "ab":
        await shop("add", name=name, amount=1)
    answer = counter.stall("put")
    ahead = asyncio.create_task(call("put", client="stranger", name="x", value=1))
    await until(lambda: counter.acts)
    queued = asyncio.create_task(call("mail", to="bo"))
    await call("onceward_status")
    await cancel(queued)
    await call("onceward_status")

    assert state(await shop("add", name="a", amount=1)) == "repeat"
    answer.set()
    await ahead


async def test_a_send_that_a_late_reply_has_overtaken_forgets_no_client(front, counter, operator):
    call = await front(replay_window=0)
    await give_up(call, counter, operator, to="bo")
    log = call.gate._session._writes["counter"].log
    ((id, entry),) = log.state.writes.items()
    await call.gate._note("counter", id, entry._replace(client=None, unheard=()))

    assert is_replay(await call("mail", to="bo"))
    assert counter.acts == ["mail bo"]


async def test_a_token_that_was_given_a_success_stays_a_repeat(front, counter, operator):
    call = await front()
    await give_up(call, counter, operator, to="bo", idempotency_key="one")
    for value in range(2):
        assert is_replay(await call("mail", to="bo", idempotency_key="two"))
        await call("put", name="x", value=value)
    assert counter.acts.count("mail bo") == 1


async def test_a_write_whose_fingerprint_has_its_token_is_still_known(
    front, counter, operator, monkeypatch
):
    """As the last release stored it."""
    counter.faults["mail"].append("lose")
    with monkeypatch.context() as patch:
        patch.setattr(dedup, "without_tokens", lambda args: (args, []))
        held = await (await front({"mail": {"wait": 0}}))("mail", to="bo", idempotency_key="k")
    call = await front({"mail": {"wait": 0}})

    assert state(await call("mail", client="other", to="bo", idempotency_key="k")) == "held"
    await operator.resolve(effect_id(held), happened=True, by="operator")
    await call("mail", to="bo", idempotency_key="k")
    assert counter.acts == ["mail bo"]


async def test_anothers_like_write_does_not_end_what_a_client_has_missed(front, counter, operator):
    call = await front()
    await give_up(call, counter, operator, to="bo")
    await call("mail", client="other", key="theirs", to="bo")
    await call("put", client="other", name="x", value=1)

    assert "act 1" in text(await call("mail", to="bo"))
    assert counter.acts.count("mail bo") == 2


@pytest.mark.parametrize("fault", ["lose", "err", None])
async def test_a_key_that_is_added_later_sends_no_earlier_write_again(front, counter, fault):
    counter.faults["mail"].append(fault)
    before = await front({"mail": {"wait": 0}})
    await before("mail", to="bo")
    await before("put", name="x", value=1)
    call = await front({"mail": {"wait": 0, "key": ["to"]}})

    for _ in range(2):
        assert (await call("mail", to="bo"))["isError"]
    if fault:
        assert (await call("mail", to="bo", ref="in other words"))["isError"]
    assert counter.acts == ["mail bo", "put x 1"]


async def test_under_a_key_a_new_token_is_no_conflict(front, counter):
    call = await front({"mail": {"key": ["to"]}})
    await call("mail", to="bo", idempotency_key="one")

    assert is_replay(await call("mail", to="bo", idempotency_key="two"))
    conflict = text(await call("mail", to="bo", ref="x", idempotency_key="one"))
    assert "Do not change the to" in conflict and conflict.endswith("result: act 1")
    assert counter.acts == ["mail bo"]


@pytest.mark.parametrize(
    "terms",
    [
        {"id_argument": "reff", "lookup": FIND},
        {"id_argument": "ref", "lookup": FIND | {"arguments": {"reff": "id"}}},
        {"lookup": FIND | {"arguments": {"ref": "args.reff"}}},
        {"undo": {"tool": "mail", "arguments": {"to": "args.to"}, "id_argument": "reff"}},
    ],
)
async def test_a_contract_with_a_misspelt_argument_sends_nothing(front, counter, terms):
    call = await front({"mail": terms})

    reply = await call("mail", to="bo")

    assert "names reff" in text(reply) and "Did you mean 'ref'" in text(reply)
    assert counter.requests == []


async def test_a_doubt_that_ends_within_its_own_call_makes_no_write_a_repeat(front, counter):
    call = await front({"mail": {"id_argument": "ref", "lookup": FIND}})
    counter.faults["mail"].append("lose")
    for tool, arguments in (("add", {"name": "a", "amount": 1}), ("mail", {"to": "bo"})) * 2:
        await call(tool, **arguments)
    assert counter.values == {"a": 2}
