"""The verdict of `onceward chaos` on waits and limits, mostly on facts that the test makes up."""

import asyncio
import tempfile

import pytest

from onceward._cli import chaos
from onceward._lab.chaos import server, terms
from onceward._lab.chaos.blows import Dealt
from onceward._lab.chaos.bus.journal import Note
from onceward._lab.chaos.judge import Evidence, Result
from onceward._lab.chaos.plan import Call, Plan
from onceward._lab.chaos.provider import Request, Terms
from onceward._lab.chaos.report import document
from onceward._lab.chaos.run import run
from onceward._lab.chaos.script import Blow
from onceward._lab.chaos.waits import limits, plan, verdict
from onceward._lab.chaos.waits.plan import NOTHING, PERIOD, SIGNALS, VOID, Case, Kind, Limit

TICK = "tick:100"  # the schedule's first run after the last fault


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_waits_outlast_a_killed_worker(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        report = run(1, list(Blow).index(Blow.WORKER_KILLED), parts=["waits"])

    # A host that stalls delivers requests late as well, and the verdict on limits has no excuse.
    problems = [problem for failure in report["failures"] for problem in failure["problems"]]
    assert [problem for problem in problems if "the provider counted" not in problem] == []
    waits = report["waits"]
    assert waits["faults"][Blow.WORKER_KILLED]["injected"]
    assert all(ends["committed"] or ends["aborted"] for ends in waits["workflows"].values())
    assert waits["judged"]["signal taken"] == waits["judged"]["signal acknowledged"] == 36
    assert all(numbers["requests"] >= 24 for numbers in waits["limits"].values())


def turn(number, at, payload=NOTHING, of="a", id="", status="done"):
    item = f"{of}+{number}"
    return Call("send", plan.NOTE, id or item, item, 1, at, status=status, cents=payload)


def found(kind, calls, state="committed", acknowledged=None, states=None, **more):
    """For one workflow whose waits take a second. By default its senders are answered at 50."""
    case = Case("a", kind, seconds=1)
    at = {case.id: 0} | dict.fromkeys(map(case.item, SIGNALS), 50) | (acknowledged or {})
    notes = [Note(when, 1, "", name, "") for name, when in at.items() if when is not None]
    states = {case.workflow_id: state, TICK: "committed"} | (states or {})
    facts = {"runs": {100: TICK}, "calm_at": 99.5, "acknowledged": notes} | more
    calls = [*calls, turn(100, 100, 7, of=plan.TICK)]
    result = Result(0)
    verdict.judge(result, verdict.Facts([case], states, **facts), calls, Evidence({}, []))
    names = [name.rpartition("/")[2] for name in result.counts.elements()]
    failures = [n for n in names if n in (*verdict.VIOLATIONS, "stuck", "wrongly_ended")]
    assert len(failures) == len(result.problems)
    return failures


def turns(*times):
    return [turn(number, at) for number, at in enumerate(times)]


def took(*payloads):
    """A listener's turns, two seconds apart."""
    return [turn(n, 2 * n, payload) for n, payload in enumerate((NOTHING, *payloads))]


def test_a_sleep_counts_from_the_answer_to_the_turn_before_it():
    assert found(Kind.SLEEPS, turns(0, 1, 2)) == []
    assert found(Kind.SLEEPS, turns(0, 1, 1.99)) == ["early_timer"]
    assert found(Kind.SLEEPS, [turn(0, 0, status="error"), *turns(0.5, 1, 2)]) == ["early_timer"]


def test_no_other_timer_may_be_early():
    asked = [Note(5, 1, "", "a", ""), Note(9, 2, "", "a", "")]
    assert found(Kind.LATER, turns(6, 6), asked=asked) == []
    assert found(Kind.LATER, turns(5.99, 6), asked=asked) == ["early_timer"]
    assert found(Kind.UNTIL, turns(5.9, 6), origin=5) == []
    assert found(Kind.UNTIL, turns(0, 5.99), origin=5) == ["early_timer"]
    assert found(Kind.RECEIVES, [*took(1, 2, 3), turn(4, 6.99)]) == ["early_timer"]


@pytest.mark.parametrize(
    ("payloads", "violations"),
    [
        ((NOTHING, 1, 2, NOTHING, 3, NOTHING), []),
        ((1, 2), ["signal_lost"]),
        ((1, 2, 3, 3), ["signal_twice"]),
        ((VOID, 1, 2, 3), ["signal_unwanted"]),
        ((1, 3, 2), ["signal_out_of_order"]),
    ],
)
def test_each_acknowledged_signal_is_taken_once_and_in_order(payloads, violations):
    assert found(Kind.RECEIVES, took(*payloads)) == violations


def test_a_signal_that_is_passed_over_is_lost_and_one_that_waits_is_not():
    assert found(Kind.RECEIVES, took(1, 3), "open") == ["stuck", "signal_lost"]
    assert found(Kind.RECEIVES, took(1, 2), "open") == ["stuck"]


def test_every_run_of_a_turn_must_get_the_same_signal():
    assert found(Kind.RECEIVES, [*took(1, 2, 3), turn(2, 9, 2)]) == []
    assert found(Kind.RECEIVES, [*took(1, 2, 3), turn(2, 9, 3)]) == ["signal_twice"]


def test_a_receive_must_not_time_out_beside_its_signal():
    calls = took(1, NOTHING, 2, 3)
    assert found(Kind.RECEIVES, calls, acknowledged={"a+2": 2.1}) == []
    assert found(Kind.RECEIVES, calls, acknowledged={"a+2": 1.9}) == ["signal_overlooked"]


def test_a_sender_must_get_an_answer_that_is_no_refusal():
    silent = {"calls": took(1, 2, 3), "acknowledged": {"a+3": None}}
    assert found(Kind.RECEIVES, **silent) == ["stuck"]
    assert found(Kind.RECEIVES, **silent, refused=[Note(0, 1, "", "a+3", "No.")]) == ["refused"]


def test_a_workflow_must_end_as_planned_with_its_turns_and_no_others():
    assert found(Kind.SLEEPS, turns(0, 1)) == ["turn_missing"]
    assert found(Kind.SLEEPS, turns(0, 1), "open") == ["stuck"]
    assert found(Kind.SLEEPS, turns(0, 1), "aborted") == ["wrongly_ended"]
    assert found(Kind.RELAYED, took(1, 2, 3), states={"relay:a": "open"}) == ["stuck"]
    assert found(Kind.ABORTED_ASLEEP, turns(0), "aborted") == []
    assert found(Kind.ABORTED_ASLEEP, turns(0), "residue") == ["wrongly_ended"]
    assert found(Kind.ABORTED_ASLEEP, turns(0, 9), "aborted") == ["went_on"]
    assert found(Kind.ABORTED_UNSTARTED, turns(0), "aborted") == ["went_on"]


def test_each_time_of_the_schedule_is_run_once_and_not_early():
    def ticked(*calls, **more):
        return found(Kind.LIMITED, [*turns(0, 0), *calls], **more)

    assert ticked(turn(100, 101, 7, of=plan.TICK)) == []
    assert ticked(turn(100, 101, 8, of=plan.TICK)) == ["double_run"]
    assert ticked(turn(100, 101, 7, of=plan.TICK, id="another")) == ["double_run"]
    assert ticked(turn(101, 100.99, of=plan.TICK)) == ["early_timer"]
    assert ticked(calm_at=100.5) == ["stuck"]
    for time, state, failures in (
        (99, "open", ["stuck"]),
        (99, "committed", ["turn_missing"]),
        (101, "open", []),
    ):
        assert ticked(runs={100: TICK, time: "other"}, states={"other": state}) == failures


def request(tool, at, lasts=0.1, took=0.0, tenant="ash", pid=1, **more):
    return Call("send", tool, "", f"{tenant}+0", pid, at, ended=at + lasts, began=at - took, **more)


def counted(*calls, dealt=()):
    """How many requests were excused, and how many exceeded a limit."""
    cases = [Case(tenant, Kind.LIMITED, tenant=tenant) for tenant in plan.TENANTS]
    limits.judge(result := Result(0), cases, list(calls), list(dealt))
    excused, exceeded = (
        sum(result.counts[f"limits/{limit}/{name}"] for limit in Limit)
        for name in ("excused", "exceeded")
    )
    assert exceeded == len(result.problems)
    return excused, exceeded


@pytest.mark.parametrize(
    ("tool", "most", "free_at", "for_each"),
    [
        ("narrow", 2, 0.1, False),
        ("narrow_for_each", 1, 0.1, True),
        ("paced", 5, PERIOD, False),
        ("paced_for_each", 2, PERIOD, True),
    ],
)
def test_one_request_too_many_exceeds_a_limit(tool, most, free_at, for_each):
    full = [request(tool, 0)] * most
    assert counted(*full, request(tool, free_at)) == (0, 0)
    assert counted(*full, request(tool, free_at - 0.01)) == (0, 1)
    assert counted(*full, request(tool, 0, tenant="birch")) == (0, not for_each)


@pytest.mark.parametrize(
    ("tool", "most", "bound"), [("paced", 5, PERIOD / 4), ("narrow", 2, terms.TIMEOUT)]
)
def test_only_a_request_that_a_fault_made_late_is_excused(tool, most, bound):
    def judged(took, *dealt, **more):
        full = [request(tool, 10)] * most
        return counted(*full, request(tool, 10, took=took, pid=2, **more), dealt=dealt)

    late, timely, frozen = bound + 0.01, bound - 0.01, Dealt(Blow.WORKER_FROZEN, 9.9, [2])
    assert judged(late, frozen) == judged(late, delayed=True) == (1, 0)
    assert judged(late) == judged(timely, frozen) == judged(timely, delayed=True) == (0, 1)
    for other in ({"pids": [3]}, {"at": 8}, {"at": 10.05}, {"blow": Blow.DATABASE_CUT_OFF}):
        assert judged(late, frozen._replace(**other)) == (0, 1)


def test_a_frozen_workers_request_counts_until_its_timeout():
    tool, frozen = "narrow_for_each", [Dealt(Blow.WORKER_FROZEN, 0.1, [1])]
    hanging = request(tool, 0, lasts=3)
    assert counted(hanging, request(tool, terms.TIMEOUT, pid=2), dealt=frozen) == (0, 0)
    assert counted(hanging, request(tool, terms.TIMEOUT - 0.01, pid=2), dealt=frozen) == (0, 1)
    assert counted(hanging, request(tool, terms.TIMEOUT, pid=2)) == (0, 1)


async def test_the_network_holds_up_only_the_first_send():
    service = server._Service(Plan(0, {"a": Terms()}, delayed={"a:7": 0.01}))
    body = {"request": Request("a", "1", "7"), "pid": 1, "lands_by": None}
    await asyncio.gather(*(service.serve("send", body, asyncio.Future()) for _ in range(2)))

    assert [call.delayed for call in (await service.records()).calls] == [False, True]


def test_seven_cycles_have_every_fault_and_each_has_every_kind():
    drawn = [plan.draw(seed, power_cuts=True) for seed in range(3, 10)]
    assert {script.blows[0] for script, _ in drawn} == {*Blow}
    for script, cases in drawn:
        assert {case.kind for case in cases} == {*Kind} - {Kind.SCHEDULED}
        assert sum(case.freezes for case in cases) == script.blows.count(Blow.SEND_AFTER_FREEZE)


def test_the_text_shows_what_was_found_among_waits(capsys):
    result = Result(0)
    result.add("waits", "violations", "signal_lost", by=2)
    result.add("waits", "limits", Limit.RATE, "exceeded", by=3)
    result.add("waits", "limits", Limit.RATE, "excused", by=4)
    chaos._print(document(0, [result], None, 0) | {"parts": ["waits"], "skipped": {}})

    text = " ".join(capsys.readouterr().out.split())
    assert all(part in text for part in ("signal lost 2", "limit exceeded 3", " rate 0 0 4 3"))
