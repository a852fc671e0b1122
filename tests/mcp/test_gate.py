"""What the gateway makes of writes outside a workflow. Acts are counted at the server."""

import asyncio

import pytest
from support.counter import counter as counter
from support.counter import effect_id, is_replay, result, state, text
from support.counter import front as front
from support.counter import operator as operator
from support.street import cancel
from support.waiting import until

import onceward as ow
from onceward._core.dedup import admission
from onceward._core.records.types import Now
from onceward._runtime.lease import Lease


async def test_a_read_passes_once_and_leaves_nothing_in_the_ledger(front, counter, ledger):
    call = await front()
    records = ledger.sql("SELECT count(*) FROM onceward.log")
    counter.values["a"] = 4
    assert await call("get", name="a") == result(4)
    counter.faults["get"].append("lose")
    assert "can be repeated" in text(await call("get", name="a"))
    assert len(counter.requests) == 2
    assert ledger.sql("SELECT count(*) FROM onceward.log") == records


@pytest.fixture(params=[0.0, 2.0])
def vague_clock(request, monkeypatch):
    """On a busy machine, the bounds on the database's time lie this far apart."""
    now = Lease.now
    monkeypatch.setattr(
        Lease, "now", lambda lease: Now(now(lease)[0], now(lease)[1] + request.param)
    )


async def test_repeats_join_a_write_that_runs_or_is_still_queued(front, counter, vague_clock):
    call, answer = await front(), counter.stall("put")
    running = [asyncio.create_task(call("put", name="x", value=1)) for _ in range(3)]
    await until(lambda: counter.acts)
    queued = [asyncio.create_task(call("add", name=n, amount=1)) for n in "abab"]
    await call("onceward_status")
    answer.set()
    replies = await asyncio.gather(*running, *queued)
    assert counter.acts == ["put x 1", "add a 1", "add b 1"]
    assert sum(map(is_replay, replies)) == 4


async def test_repeats_that_are_queued_at_two_gateways_join(front, counter, vague_clock):
    one, other, answer = await front(), await front(), counter.stall("put")
    running = asyncio.create_task(one("put", name="x", value=1))
    await until(lambda: counter.acts)
    orders = ((one, "abc"), (other, "cba"))
    queued = [asyncio.create_task(call("mail", to=to)) for call, tos in orders for to in tos]
    await asyncio.gather(one("onceward_status"), other("onceward_status"))
    answer.set()
    await asyncio.gather(running, *queued)
    assert sorted(counter.acts[1:]) == ["mail a", "mail b", "mail c"]


@pytest.mark.parametrize("reply", [{"content": [], "_meta": "x"}, {"content": [{"type": "text"}]}])
async def test_a_malformed_reply_is_no_answer(front, counter, reply):
    counter.change("put", inputSchema=True)
    counter.change("add", inputSchema={"properties": None})
    call = await front(workflows=True)
    assert len(call.gate.listed("counter")) == 5
    counter.faults["mail"].append(reply)
    assert state(await call("mail", to="bo")) == "held"


async def test_writes_run_one_at_a_time_across_gateways(front, counter):
    calls = [await front(), await front()]
    replies = await asyncio.gather(*(calls[n % 2]("put", name=n, value=1) for n in range(30)))
    assert not any(reply["isError"] for reply in replies)
    assert (len(counter.values), len(counter.acts), counter.most_running) == (30, 30, 1)


async def test_parallel_writes_overlap_only_with_each_other(front, counter):
    call = await front({"put": {"parallel": True}})
    answers = [counter.stall("put") for _ in range(3)]
    puts = [asyncio.create_task(call("put", name=n, value=1)) for n in range(3)]
    await until(lambda: counter.running == 3)
    alone = asyncio.create_task(call("mail", to="bo"))
    await call("onceward_status")
    for answer in answers:
        answer.set()
    await asyncio.gather(alone, *puts)
    assert (counter.acts[-1], counter.most_running) == ("mail bo", 3)


async def test_a_contracts_limit_holds_across_gateways(front, counter):
    contracts = {"put": {"parallel": True, "concurrency": 2, "wait": 30}}
    calls, answers = [await front(contracts) for _ in "ab"], [counter.stall("put") for _ in "abc"]
    puts = asyncio.gather(*(calls[n % 2]("put", name=n, value=1) for n in range(6)))
    await until(lambda: counter.running == 2)
    await asyncio.sleep(0.3)
    for answer in answers:
        answer.set()
    await puts
    assert (len(counter.acts), counter.most_running) == (6, 2)


async def test_an_unanswered_write_is_held_with_its_rewordings(front, counter, operator):
    call = await front()
    counter.faults["mail"].append("lose")
    first = await call("mail", to="bo")
    assert (first["isError"], state(first)) == (True, "held")
    assert "do not repeat" in text(first)

    restarted = await front()
    for to in ("bo", "Bo"):
        reply = await restarted("mail", to=to)
        assert (state(reply), effect_id(reply)) == ("held", effect_id(first))
    refused = await restarted("onceward_repeat", effect_id=effect_id(first))
    assert "Only a success" in text(refused)
    assert state(await restarted("onceward_status")) == "held"
    assert state(await restarted("onceward_status", client="other")) == "none"
    await restarted("put", name="x", value=1)
    await restarted("mail", client="other", to="cy")
    assert state(await restarted("mail", client="other", to="bo")) == "held"
    assert counter.acts == ["mail bo", "put x 1", "mail cy"]

    await operator.resolve(effect_id(first), happened=True, by="operator")
    replay = await restarted("mail", to="bo")
    assert is_replay(replay) and not replay["isError"] and "operator has confirmed" in text(replay)
    await restarted("mail", to="di")
    assert counter.acts[3:] == ["mail di"]


async def test_a_write_that_did_not_happen_is_sent_again_by_a_later_gateway(
    front, counter, operator
):
    call = await front()
    counter.faults["mail"].append("lose")
    held = await call("mail", to="bo")
    await call.gate.__aexit__()
    counter.acts.clear()
    await operator.resolve(effect_id(held), happened=False, by="operator")
    await front()
    assert await until(lambda: counter.acts) == ["mail bo"]


async def test_a_late_reply_settles_a_write_and_a_rewording_is_told(front, counter, operator):
    call, answer = await front({"mail": {"timeout": 1, "wait": 0}}), counter.stall("mail")
    held = await call("mail", to="bo")
    assert state(held) == "held"
    assert text(await call("put", name="x", value=1)) == "act 2"
    answer.set()

    async def settled():
        return (await operator.status(effect_id(held))).state == "committed"

    await until(settled)
    told = await call("mail", to="Bo")
    assert told["isError"] and "has succeeded" in text(told) and "act 1" in text(told)
    assert counter.acts == ["mail bo", "put x 1"]
    assert "has succeeded" in text(await call("mail", to="cy"))
    await call("mail", to="cy")
    await call("mail", to="di")
    assert counter.acts[2:] == ["mail cy", "mail di"]


async def test_a_client_that_gives_up_stops_only_what_was_still_queued(front, counter):
    call, answer = await front(), counter.stall("mail")
    running = asyncio.create_task(call("mail", to="bo"))
    await until(lambda: counter.acts)
    queued = asyncio.create_task(call("put", name="x", value=1))
    await call("onceward_status")
    await cancel(queued)
    await cancel(running)
    assert state(await call("mail", to="Bo")) == "held"
    answer.set()
    assert is_replay(await call("mail", to="bo"))
    await call("put", name="y", value=1)
    assert counter.acts == ["mail bo", "put y 1"]


async def test_a_key_outlasts_the_window_and_other_writes(front, counter):
    call = await front({"mail": {"key": ["to"]}}, replay_window=0)
    for _ in range(2):
        added = await call("add", key=7, name="a", amount=1)
        mailed = await call("mail", to="bo", ref="x")
    assert is_replay(added) and is_replay(mailed) and "another key" in text(added)
    assert "amount was 1 and is now 2" in text(await call("add", key="7", name="a", amount=2))
    assert state(await call("mail", to="bo", ref="y")) == "conflict"
    assert "only once for each to" in text(
        await call("onceward_repeat", effect_id=effect_id(mailed))
    )
    await call("add", key=8, name="a", amount=1)
    assert counter.acts == ["add a 1", "mail bo x", "add a 1"]


async def test_other_arguments_under_a_key_are_held_while_its_outcome_is_unknown(
    front, counter, operator
):
    call = await front({"mail": {"key": ["to"]}})
    counter.faults["mail"].append("lose")
    first, reworded = await call("mail", to="bo", ref="x"), await call("mail", to="bo", ref="y")
    assert state(reworded) == "held" and effect_id(reworded) == effect_id(first)
    await call("mail", to="al", ref="x")
    await operator.resolve(effect_id(first), happened=True, by="operator")
    told = await call("mail", to="bo", ref="y")
    assert state(told) == "conflict" and "has succeeded" in text(told)
    assert counter.acts == ["mail bo x", "mail al x"]


@pytest.mark.parametrize("key", ["", "x" * 513, "a\0", True, 1.5, ["a"]])
async def test_a_bad_key_sends_nothing(front, counter, key):
    call = await front()
    assert state(await call("mail", key=key, to="bo")) == "invalid"
    assert counter.requests == []


async def test_an_error_after_an_unknown_attempt_ends_the_repeats(front, counter):
    call = await front({"put": {"idempotent": True}})
    counter.faults["put"] += ["lose", "err"]
    assert state(await call("put", name="x", value=1)) == "held"
    assert len(counter.requests) == 2


async def test_a_contract_reads_replies(front, counter):
    rules = {
        "refused": "reply.text == 'no'",
        "not_sent": "reply.text == 'busy'",
        "error": "starts_with(reply.text, 'SQL')",
        "unknown": "reply.error.code == `-32001`",
    }
    call = await front({"mail": {"replies": rules}})

    async def outcome(*faults):
        counter.faults["mail"] += faults
        client = f"client {len(counter.requests)}"
        await call("mail", client=client, to=len(counter.requests))
        return (await call("onceward_status", client=client))["structuredContent"]["effects"][-1][
            "state"
        ]

    assert await outcome(result("no", error=True)) == "refused"
    assert await outcome(result("SQL error")) == "uncertain"
    assert await outcome(result("busy", error=True)) == "confirmed"
    assert await outcome({"error": {"code": -32001, "message": "timed out"}}) == "unknown"
    assert counter.acts == ["mail 2"]


FIND = {"tool": "find", "arguments": {"ref": "id"}, "found": "reply.json == `1`"}


async def test_a_lookup_by_the_effect_id_ends_an_unknown(front, counter):
    call = await front({"mail": {"id_argument": "ref", "lookup": FIND}})
    counter.change("mail", outputSchema=None)
    counter.faults["mail"].append("lose")
    reply = await call("mail", to="bo", ref="the model's own")
    assert "succeeded" in text(reply)
    assert counter.acts == [f"mail bo {effect_id(reply)}"]
    assert counter.requests[0][2] == {"onceward/key": effect_id(reply)}


async def test_a_refuted_property_is_not_relied_on(front, counter):
    call = await front({"add": {"dedupes_for": 3600, "probed": {"dedupes_for": "refuted"}}})
    counter.faults["add"].append("lose")
    assert state(await call("add", name="a", amount=1)) == "held"
    assert counter.values == {"a": 1}


async def test_a_hint_permits_no_repeat_but_a_published_contract_does(front, counter):
    counter.change("add", annotations={"idempotentHint": True})
    counter.change("put", _meta={"onceward/contract": {"idempotent": True}})
    counter.change("mail", _meta={"onceward/contract": {"idempotent": "yes"}})
    call = await front()
    counter.faults["add"].append("lose")
    counter.faults["put"].append("lose")
    assert state(await call("add", name="a", amount=1)) == "held"
    assert not (await call("put", name="x", value=1))["isError"]
    assert "publishes, at idempotent" in text(await call("mail", to="bo"))
    assert counter.acts == ["add a 1", "put x 1", "put x 1"]


async def test_writes_are_held_when_a_schema_drifts(front, counter):
    call = await front({"mail": {"lookup": FIND}, "put": {}, "find": {"read_only": True}})
    counter.change("put", description="Reworded.")
    assert text(await call("put", name="x", value=1)) == "act 1"
    for tool in ("put", "find"):
        counter.change(tool, inputSchema={"type": "object", "properties": {"other": {}}})
    for reply in (await call("put", name="x", value=2), await call("mail", to="bo")):
        assert state(reply) == "held" and "has changed" in text(reply)
    assert counter.acts == ["put x 1"]


async def test_an_approval_is_a_persons_alone(front, counter, operator):
    call = await front({"add": {"approval": "args.amount > `10`"}}, workflows=True)
    await call("add", name="a", amount=1)
    held = await call("add", name="a", amount=100)
    assert state(held) == "held"
    own = {tool["name"].removeprefix("onceward_") for tool in call.gate.own_tools()}
    assert own == {"status", "repeat", "begin", "commit", "abort"}

    await operator.approve(effect_id(held), by="operator", args={"amount": 40})
    await until(lambda: counter.values == {"a": 41})
    assert "amount was 100 and is now 40" in text(await call("add", name="a", amount=100))
    assert counter.values == {"a": 41}


async def test_a_hidden_tool_is_neither_listed_nor_called(front, counter):
    call = await front({"put": {"hidden": True}})
    assert "put" not in [tool["name"] for tool in call.gate.listed("counter")]
    assert (await call("put", name="x", value=1))["error"]["code"] == -32602
    assert counter.requests == []


async def test_only_repeats_are_answered_for_a_server_that_is_down(front, counter, ledger):
    call = await front()
    await call("mail", to="bo")
    of_effects = "SELECT count(*) FROM onceward.log WHERE route_status <> 'written'"
    counter.down, records = True, ledger.sql(of_effects)
    assert state(await call("mail", to="cy")) == "not_sent"
    assert state(await call("mail", to="bo")) == "repeat"
    assert ledger.sql(of_effects) == records


async def test_what_is_too_large_is_refused_or_else_passed_on(front, counter):
    call, large = await front(), "x" * (9 << 20)
    assert "larger than the limit" in text(await call("put", name="x", value=large))
    counter.faults["mail"].append(result(large))
    assert text(await call("mail", to="bo")) == large
    assert "succeeded" in text(await call("mail", to="bo"))
    assert len(counter.requests) == 1


async def test_a_server_takes_only_so_many_unresolved_writes(front, counter, monkeypatch):
    monkeypatch.setattr(admission, "MOST_OPEN", 2)
    call = await front()
    counter.faults["mail"] += ["lose", "lose"]
    replies = [await call("mail", key=n, to=n) for n in range(3)]
    assert "have no outcome yet" in text(replies[2])
    assert counter.acts == ["mail 0", "mail 1"]


async def test_an_altered_record_holds_the_servers_writes(front, counter, ledger):
    await (await front())("mail", to="bo")
    ledger.sql("ALTER TABLE onceward.log DISABLE TRIGGER ALL")
    ledger.sql("UPDATE onceward.log SET payload = %s WHERE route_status = 'written'", [b"{}"])
    reply = await (await front())("mail", to="bo")
    assert reply["isError"] and "cannot be trusted" in text(reply)
    assert counter.acts == ["mail bo"]


async def test_the_gate_says_why_it_cannot_start(front, ledger):
    ledger.key_file.unlink()
    with pytest.raises(ow.Error, match="key"):
        await front()
