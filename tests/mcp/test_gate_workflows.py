"""Workflows that a model begins, commits and aborts through the gateway."""

import asyncio
import json
import subprocess
import sys

import pytest
from support.counter import counter as counter
from support.counter import effect_id, is_replay, result, state, text
from support.counter import front as front
from support.counter import operator as operator
from support.waiting import reaches, until

GET = {"tool": "get", "arguments": {"name": "args.name"}}
SUBTRACT = {"tool": "add", "arguments": {"name": "args.name", "amount": "`-1`"}}
UNCHANGED = {**GET, "holds": "reply.json == args.value", "otherwise": "it has been changed"}
RESTORE = {"tool": "put", "arguments": {"name": "args.name", "value": "before.json"}}
TERMS = {
    "get": {"read_only": True, "resource": "args.name"},
    "put": {"resource": "args.name", "before": GET, "undo": {**RESTORE, "only_if": [UNCHANGED]}},
    "add": {"undo": SUBTRACT, "replies": {"refused": "reply.text == 'no'"}},
}


@pytest.fixture
async def call(front, counter):
    counter.values["x"] = 0
    return await front(TERMS, workflows=True)


async def test_an_abort_undoes_in_reverse_from_any_gateway(call, front, counter):
    inside, id = await call.begin()
    for value in (1, 2, 2, 1):
        await call("put", name="x", value=value, **inside)
    await call("add", name="a", amount=1, **inside)
    await call("add", name="b", amount=1, onceward_workflow="none")

    later = await front(TERMS, workflows=True)
    for _ in range(2):
        reply = await later("onceward_abort", workflow=id)
        assert (state(reply), reply["isError"]) == ("aborted", False)
    assert counter.acts[5:] == ["add a -1", "put x 2", "put x 1", "put x 0"]
    assert counter.values == {"x": 0, "a": 0, "b": 1}
    assert (await later("onceward_commit", workflow=id))["isError"]
    assert "gave up" in text(await later("add", name="a", amount=1, **inside))
    assert not is_replay(await call("add", name="a", amount=1))


async def test_a_commit_keeps_all_and_takes_nothing_more(call, counter):
    inside, id = await call.begin()
    await call("put", name="x", value=1, **inside)
    for _ in range(2):
        assert state(await call("onceward_commit", workflow=id)) == "committed"
    aborted = await call("onceward_abort", workflow=id)
    assert (state(aborted), aborted["isError"]) == ("committed", True)
    for tool, args in (("put", {"name": "x", "value": 2}), ("mail", {"to": "bo"})):
        assert "takes nothing new" in text(await call(tool, **args, **inside))
    assert counter.acts == ["put x 1"]


async def test_a_write_must_say_whether_it_belongs_to_an_open_workflow(call, front, counter):
    _, id = await call.begin()
    assert id in text(await call("mail", to="bo"))
    assert "no workflow" in text(await call("mail", to="bo", onceward_workflow="mcp-1"))
    plain = await front()
    assert "--workflows" in text(await plain("mail", to="bo", onceward_workflow=id))
    assert (await plain("onceward_begin"))["error"]["code"] == -32602
    assert counter.acts == []
    await call("mail", client="other", to="cy")
    await call("onceward_commit", workflow=id)
    await call("mail", to="bo")
    assert counter.acts == ["mail cy", "mail bo"]


async def test_what_cannot_be_undone_is_named_as_residue(call, counter):
    inside, id = await call.begin()
    stood = [await call("put", name="x", value=1, **inside), await call("mail", to="bo", **inside)]
    stood.append(await call("put", name="new", value=1, **inside))
    counter.values["x"] = 5
    reply = await call("onceward_abort", workflow=id)
    assert (state(reply), reply["isError"]) == ("residue", True)
    assert reply["structuredContent"]["residue"] == [effect_id(r) for r in reversed(stood)]
    for why in ("it has been changed", "it has no undo", "its argument value is not known"):
        assert why in text(reply)
    assert counter.values == {"x": 5, "new": 1}


async def test_a_tools_error_is_never_undone_and_leaves_residue(call, counter, operator, ledger):
    inside, id = await call.begin()
    counter.faults["add"].append("err")
    assert await call("add", name="a", amount=1, **inside) == result("the hook failed", True)
    assert state(await call("add", name="b", amount=1, **inside)) == "uncertain"
    await call("add", name="b", amount=1, **inside)
    reply = await call("onceward_abort", workflow=id)
    assert state(reply) == "residue" and "may have acted" in text(reply)

    await operator.resolve(reply["structuredContent"]["residue"][0], happened=True, by="operator")
    await call("mail", to="bo")
    assert counter.acts == ["add a 1", "add b 1", "add b -1", "mail bo"]
    for command in (["verify"], ["export"], ["list"], ["show", id]):
        run = [sys.executable, "-m", "onceward", *command]
        done = subprocess.run(run, env=ledger.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        if command == ["export"]:
            events = [json.loads(line) for line in done.stdout.splitlines()]
            assert [len(e["residue"]) for e in events if e.get("event") == "abort"] == [1]


@pytest.mark.parametrize("happened", [True, False])
async def test_a_tools_error_holds_the_commit_for_a_person(call, counter, operator, happened):
    inside, id = await call.begin()
    counter.faults["add"].append("err")
    await call("add", name="a", amount=1, **inside)
    held = await call("onceward_commit", workflow=id)
    assert state(held) == "held" and "will commit once" in text(held)
    (hold,) = await operator.holds()
    assert (hold.kind, hold.workflow_ids) == ("uncertain", (id,))
    await operator.resolve(hold.effect_id, happened=happened, by="operator")
    await reaches(operator, id, "committed")
    assert counter.acts == ["add a 1"]


async def test_a_commit_that_is_held_can_be_aborted(front, counter, operator):
    call = await front(TERMS | {"mail": {"staged": True}}, workflows=True)
    inside, id = await call.begin()
    await call("add", name="a", amount=1, **inside)
    counter.faults["add"].append("err")
    await call("add", name="b", amount=1, **inside)
    await call("mail", to="bo", **inside)
    await call("onceward_commit", workflow=id)
    assert state(await call("onceward_abort", workflow=id)) == "residue"
    assert (counter.acts[2:], await operator.holds()) == (["add a -1"], [])


async def test_a_staged_write_that_is_unknown_holds_its_retries(front, counter):
    call = await front({"mail": {"staged": True}}, workflows=True)
    inside, id = await call.begin()
    await call("mail", to="bo", **inside)
    counter.faults["mail"].append("lose")
    assert state(await call("onceward_commit", workflow=id)) == "held"
    for retry in (call("mail", to="bo"), call("mail", to="Bo"), call("onceward_status")):
        assert state(await retry) == "held"
    assert counter.acts == ["mail bo"]


@pytest.mark.parametrize("ending", ["commit", "abort"])
async def test_a_release_or_an_undo_comes_between_two_like_writes(front, counter, ending):
    terms = {"add": {"undo": SUBTRACT, "staged": ending == "commit"}}
    call = await front(terms, workflows=True)
    inside, id = await call.begin()
    await call("add", name="x", amount=1, **inside)
    await call("put", name="x", value=5, onceward_workflow="none")
    await call(f"onceward_{ending}", workflow=id)
    assert counter.values["x"] != 5
    await call("put", name="x", value=5)
    assert counter.values["x"] == 5


async def test_repeats_in_a_workflow_join_the_first(call, counter):
    inside, _ = await call.begin()
    answer = counter.stall("mail")
    calls = [asyncio.create_task(call("mail", to=to, **inside)) for to in ("bo", "cy") * 2]
    await until(lambda: counter.acts)
    answer.set()
    keyed = [await call("mail", key="k", to="di", **inside) for _ in range(2)]
    assert sum(map(is_replay, [*await asyncio.gather(*calls), *keyed])) == 3
    assert sorted(counter.acts) == ["mail bo", "mail cy", "mail di"]


async def test_a_failed_or_slow_read_does_not_cost_the_undo(front, counter):
    counter.values["x"] = 0
    call = await front(TERMS, workflows=True, lease=2)
    inside, id = await call.begin()
    counter.faults["get"].append("lose")
    await call("put", name="x", value=1, **inside)
    asyncio.get_running_loop().call_later(1.5, counter.stall("get").set)
    assert state(await call("onceward_abort", workflow=id)) == "aborted"
    assert counter.acts == ["put x 1", "put x 0"]


async def test_an_error_that_proves_nothing_happened_leaves_it_clean(call, counter):
    inside, id = await call.begin()
    counter.faults["add"].append(result("no", error=True))
    assert await call("add", name="a", amount=1, **inside) == result("no", error=True)
    await call("add", name="a", amount=1, **inside)
    assert state(await call("onceward_commit", workflow=id)) == "committed"
    assert counter.acts == ["add a 1"]


async def test_an_unknown_write_is_resolved_before_any_undo(call, counter, operator):
    inside, id = await call.begin()
    await call("put", name="x", value=1, **inside)
    counter.faults["add"].append("lose")
    held = await call("add", name="a", amount=1, **inside)
    assert state(held) == "held"
    for where in (inside, {"onceward_workflow": "none"}):
        assert state(await call("add", name="a", amount=1, **where)) == "held"
    assert "unless you make it again" in text(await call("mail", to="bo", **inside))
    assert state(await call("onceward_abort", workflow=id)) == "held"
    assert counter.acts == ["put x 1", "add a 1"]
    await operator.resolve(effect_id(held), happened=True, by="operator")
    await reaches(operator, id, "aborted")
    assert counter.values == {"x": 0, "a": 0}


async def test_a_workflow_that_is_left_open_is_undone(front, counter):
    call = await front(TERMS, workflows=True, deadline=2)
    inside, _ = await call.begin()
    await call("add", name="a", amount=1, **inside)
    await until(lambda: counter.acts == ["add a 1", "add a -1"])


@pytest.mark.parametrize(("ending", "sent"), [("commit", ["bo", "cy", "bo"]), ("abort", [])])
async def test_a_required_profile_stages_what_has_no_undo(front, counter, ending, sent):
    counter.change("mail", outputSchema={"type": "object"})
    quote = {"tool": "find", "arguments": {"ref": "args.to"}}
    call = await front({"mail": {"quote": quote}}, workflows=True, require=["compensation-safe"])
    (mail,) = (tool for tool in call.gate.listed("counter") if tool["name"] == "mail")
    assert "outputSchema" not in mail and "onceward_workflow" in mail["inputSchema"]["properties"]

    inside, id = await call.begin()
    replies = [await call("mail", to=to, **inside) for to in ("bo", "bo", "cy", "bo")]
    assert ["already" in text(reply) for reply in replies] == [False, True, False, False]
    assert state(replies[0]) == "staged" and "quote: 0" in text(replies[0])
    assert counter.acts == []
    assert not (await call(f"onceward_{ending}", workflow=id))["isError"]
    assert counter.acts == [f"mail {to}" for to in sent]


@pytest.mark.parametrize(("ending", "last"), [("commit", "mail act 1"), ("abort", "add a -1")])
async def test_a_reservation_is_confirmed_or_cancelled(front, counter, ending, last):
    confirm = {"tool": "mail", "arguments": {"to": "result.text"}}
    terms = {"add": {"expires_in": 600, "confirm": confirm, "cancel": SUBTRACT}}
    call = await front(terms, workflows=True)
    assert "needs a workflow" in text(await call("add", name="a", amount=1))
    inside, id = await call.begin()
    await call("add", name="a", amount=1, **inside)
    assert not (await call(f"onceward_{ending}", workflow=id))["isError"]
    assert counter.acts == ["add a 1", last]


async def test_a_write_on_an_old_reading_is_stale(call, counter):
    inside, _ = await call.begin()
    assert await call("get", name="x", **inside) == result(0)
    await call("put", client="other", name="x", value=5)
    assert state(await call("put", name="x", value=1, **inside)) == "stale"
    assert await call("get", name="x", **inside) == result(5)
    await call("put", name="x", value=6, **inside)
    assert counter.acts == ["put x 5", "put x 6"]


async def test_a_model_hears_of_an_old_reading_at_its_next_call(call):
    inside, _ = await call.begin()
    await call("get", name="x", **inside)
    await call("put", client="other", name="x", value=5)
    told = text(await call("get", name="y", **inside))
    assert "since you read it" in told and '"value":5' in told
    assert await call("get", name="x", **inside) == result(5)


async def test_a_resource_is_kept_until_its_workflow_ends(front, counter):
    call = await front(TERMS | {"put": TERMS["put"] | {"wait": 0.3}}, workflows=True)
    counter.values["x"] = 0
    (first, id), (second, other) = await call.begin(), await call.begin()
    await call("put", name="x", value=1, **first)
    assert state(await call("put", name="x", value=2, **second)) == "not_sent"
    assert state(await call("put", client="other", name="x", value=3)) == "not_sent"
    await call("onceward_abort", workflow=id)
    await call("put", name="x", value=2, **second)
    assert state(await call("onceward_commit", workflow=other)) == "committed"
    assert counter.acts == ["put x 1", "put x 0", "put x 2"]


async def test_an_undo_that_leaves_the_effect_standing_is_residue(front, counter):
    verify = {**GET, "gone": "reply.json == `0`", "stands": "reply.json > `0`"}
    terms = {"add": {"visible": True, "undo": {**SUBTRACT, "verify": verify}}}
    call = await front(terms, workflows=True)
    inside, id = await call.begin()
    await call("add", name="a", amount=1, **inside)
    await call("add", name="b", amount=2, **inside)
    told = text(await call("onceward_abort", workflow=id))
    assert told.count("it still stands") == told.count("perhaps seen") == 1


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [
        ("onceward_commit", {}, "needs the argument workflow"),
        ("onceward_abort", {"workflow": 7}, "must be text"),
        ("onceward_status", {"id": "7"}, "no effect"),
        ("onceward_status", {"happened": "yes"}, "takes no argument"),
        ("mail", {"to": "bo", "onceward_workflow": ["a"]}, "one workflow's id"),
        ("put", {"value": 1}, "must come to text"),
    ],
)
async def test_a_bad_call_names_its_cause(call, counter, tool, arguments, cause):
    reply = await call(tool, **arguments)
    assert reply["isError"] and cause in text(reply)
    assert counter.requests == []


async def test_every_gateway_knows_that_a_client_has_a_workflow_open(front, counter):
    first = await front(workflows=True)
    _, id = await first.begin()
    await first.gate.__aexit__()
    second = await front(workflows=True)

    assert id in text(await second("mail", to="bo"))
    assert id in text(await second("onceward_status"))
    await second("mail", client="other", to="cy")
    await second("onceward_abort", workflow=id)
    await second("mail", to="di")

    assert counter.acts == ["mail cy", "mail di"]


async def test_an_invented_idempotency_key_stages_nothing_twice(front, counter):
    call = await front({"mail": {"staged": True}}, workflows=True)
    inside, id = await call.begin()
    for token in ("one", "two"):
        await call("mail", to="bo", idempotency_key=token, **inside)
    await call("onceward_commit", workflow=id)
    assert counter.acts == ["mail bo"]


@pytest.mark.parametrize(("faults", "turned_back"), [(["err"], "uncertain"), ([], "repeat")])
async def test_a_new_workflow_does_not_repeat_what_an_abort_has_left(
    front, counter, faults, turned_back
):
    call = await front(workflows=True)
    counter.faults["mail"] += faults
    inside, id = await call.begin()
    await call("mail", to="bo", **inside)
    await call("put", name="x", value=1, **inside)
    await call("onceward_abort", workflow=id)

    inside, _ = await call.begin()
    assert [state(await call("mail", to="bo", **inside)) for _ in range(2)] == [turned_back] * 2
    assert counter.acts.count("mail bo") == 1
