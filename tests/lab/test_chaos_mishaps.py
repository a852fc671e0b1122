"""The mishaps of `onceward chaos` do harm without the runtime's rules, and its judge sees that."""

import json
import os
import tempfile
from dataclasses import replace
from datetime import UTC, datetime

import pytest

import onceward as ow
from onceward._core.safety import holds
from onceward._core.workflow.mishap import CRASHES
from onceward._lab.chaos import judge, script, terms, undos
from onceward._lab.chaos.books import Books
from onceward._lab.chaos.deals import ACCOUNTS, ROOMS, Deal, Scene
from onceward._lab.chaos.mishaps import plan, verdict
from onceward._lab.chaos.mishaps.duty import Operator, Word
from onceward._lab.chaos.mishaps.plan import BALANCE, DEPOSIT, POSTAGE, Job, Mishap, Stage
from onceward._lab.chaos.plan import Call, Records
from onceward._lab.chaos.provider import Request
from onceward._lab.chaos.report import document
from onceward._lab.chaos.run import run
from onceward._lab.chaos.world import World

# Every exception aborts, and a default that nobody passed counts as an argument.
WITHOUT_THE_RULES = """
from onceward._core.effect import sharing
from onceward._runtime.workflow import mishaps

async def any_exception_decides(*_):
    pass

def differences(effect, request, original=sharing.differences):
    ours = effect.contract.tool.startswith("changed_default") and effect.args != request.args
    return "a default differs" if ours else original(effect, request)

mishaps.require_decision, sharing.differences = any_exception_decides, differences
"""


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_same_cycle_without_the_rules_undoes_and_holds_needlessly(tmp_path, monkeypatch):
    seed = 35
    (bug,) = (job for job in plan.draw(seed) if job.mishap is Mishap.BUG)
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_THE_RULES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        report = run(1, seed)

    found = [name for name, count in report["anomalies"].items() if count]
    assert found == ["unasked_undo", "needless_hold"]
    undone = f"bug.refund was sent for {bug.item(DEPOSIT)}, and no decision had asked for that."
    assert undone in report["failures"][0]["problems"]
    assert report["mishaps"][Mishap.RAISES_EARLY]["wrongly_aborted"]
    assert report["mishaps"][Mishap.CHANGED_DEFAULT]["share_held"] > 0


def test_any_four_cycles_in_a_row_have_every_mishap_and_each_deploy_at_each_stage():
    for first in range(60):
        jobs = [job for seed in range(first, first + 4) for job in plan.draw(seed)]
        assert {job.mishap for job in jobs} == {*Mishap}
        for deploy in (*plan.HARMLESS, *plan.HARMFUL):
            assert {job.stage for job in jobs if job.mishap is deploy} == {*Stage}


class Cycle:
    """Requests, words and holds that the test makes up. Each comes a second after the last."""

    def __init__(self, *jobs, orders=(), deals=()):
        self.facts = verdict.Facts(list(jobs), struck={job.id for job in jobs})
        self.orders, self.deals = list(orders), list(deals)
        self.world, self.calls, self.log, self.now = World(terms.TERMS | plan.TERMS), [], [], 0

    def send(self, tool, order, cents=plan.PRICE, **more):
        self.now += 1
        id = f"e{self.now}"
        self.calls.append(Call("send", tool, id, order, 1, self.now, cents=cents))
        return self.world.send(self.now, Request(tool, id, order, **more)).receipt

    def charge(self, job, *parts, **more):
        return [self.send(job.mishap.tool(plan.CHARGE), job.item(part), **more) for part in parts]

    def say(self, job, *command, kind="bug", careless=False, exit_code=0):
        self.now += 1
        said = ["onceward", *command], self.now, careless, exit_code, ""
        self.facts.words.append(Word(job.workflow_id, kind, *said))

    def hold(self, workflow_id, **body):
        payload = json.dumps(body)
        self.log.append({"workflow": workflow_id, "route_status": "suspended", "payload": payload})

    def report(self, state="committed"):
        result, records = judge.Result(0), Records(self.world.events, self.calls, {}, 0)
        statuses = {job.workflow_id: ow.Status(job.id, state) for job in self.facts.jobs}
        verdict.judge(result, self.facts, records, judge.Evidence(statuses, [], self.log))
        undos.judge(result, self.orders, Books(self.deals, records), self.facts)
        return document(0, [result], None, 0)

    def faults(self, state="committed"):
        report = self.report(state)
        counts = report["anomalies"] | report["violations"]
        counts |= {name: report[name] for name in ("stuck", "wrongly_aborted")}
        found = {name for name, count in counts.items() if count}
        assert report["ok"] == (not found)
        return found


def shipped(mishap, **more):
    cycle = Cycle(job := Job("job", mishap, **more))
    cycle.charge(job, DEPOSIT, BALANCE, POSTAGE)
    return cycle, job


@pytest.mark.parametrize(
    ("before", "after", "found"),
    [
        ("abort", "", set()),
        ("refusal", "", set()),
        ("", "abort", {"unasked_undo"}),
        ("", "refusal", {"unasked_undo"}),
        ("continue", "", {"unasked_undo", "wrongly_aborted"}),
    ],
)
def test_a_job_is_undone_only_after_a_refusal_or_an_operators_abort(before, after, found):
    cycle = Cycle(job := Job("job", Mishap.BUG, declined=True))
    happen = {
        "abort": lambda: cycle.say(job, "resolve", "--abort"),
        "continue": lambda: cycle.say(job, "continue"),
        "refusal": lambda: cycle.charge(job, POSTAGE, declined=True),
        "": lambda: None,
    }
    (receipt,) = cycle.charge(job, DEPOSIT)
    happen[before]()
    cycle.send(job.mishap.tool(plan.REFUND), job.item(DEPOSIT), undoes=receipt)
    happen[after]()
    assert cycle.faults("aborted") == found


@pytest.mark.parametrize(("declined", "found"), [("charge", set()), ("", {"unasked_undo"})])
def test_an_order_is_undone_only_after_its_refusal(declined, found):
    cycle = Cycle(orders=[script.Order("7", terms.LOOKUP, "book", terms.STEPS, declined, 0, (0,))])
    receipt = cycle.send("lookup.reserve", "7")
    cycle.send("lookup.charge", "7", declined=bool(declined))
    cycle.send("lookup.release", "7", undoes=receipt)
    assert cycle.faults() == found


TRIP, PARTY = Deal("a", Scene.TRIP, "trip"), Deal("a", Scene.PARTY, "party")
POST = Deal("a", Scene.RACE, "post", accounts=ACCOUNTS[:1])
TIP = Deal("a", Scene.TIPS, "tip", accounts=ACCOUNTS[:1])


@pytest.mark.parametrize(
    ("cast", "kept", "undone", "asked"),
    [
        ([TRIP], (), ["hotel"], False),
        ([replace(TRIP, twists=("declined",))], (), ["hotel"], False),  # it never came to pay
        ([replace(TRIP, twists=("denied",))], (), ["hotel"], False),  # nor was its approver asked
        ([replace(TRIP, twists=("over budget",))], (), ["hotel"], True),
        ([PARTY], ROOMS[:1], ROOMS[1:], True),
        ([PARTY], (), ROOMS, False),
        ([PARTY], ROOMS[:1], ["table"], False),
        ([POST], (), ACCOUNTS[:1], False),
        ([POST, replace(POST, id="b")], (), ACCOUNTS[:1], True),
        ([TIP, replace(TIP, id="b")], (), ACCOUNTS[:1], False),
    ],
)
def test_a_deal_is_undone_only_where_its_plan_has_a_cause(cast, kept, undone, asked):
    cycle, tool = Cycle(deals=cast), terms.tool(cast[0].kind, terms.ROOM)
    receipts = {name: cycle.send(tool, cast[0].item(name)) for name in (*kept, *undone)}
    for name in undone:
        cycle.send(f"{tool}.undo", cast[0].item(name), undoes=receipts[name])
    assert cycle.faults() == (set() if asked else {"unasked_undo"})


def test_a_party_may_undo_its_losers_and_later_its_winner():
    cycle = Cycle(deals=[party := replace(PARTY, twists=("declined",))])
    seat, pay = (terms.tool(party.kind, step) for step in (terms.SEAT, terms.PAY))
    receipts = {room: cycle.send(seat, party.item(room)) for room in ROOMS}
    for room in ROOMS:
        if room == ROOMS[-1]:
            cycle.send(pay, party.item("bill"), declined=True)
        cycle.send(f"{seat}.undo", party.item(room), undoes=receipts[room])
    assert cycle.faults() == set()


@pytest.mark.parametrize(
    ("mishap", "kind", "needless"),
    [
        (Mishap.MODEL_FIELD, "diverged", True),
        (Mishap.OPTIONAL_PARAMETER, "bug", True),
        (Mishap.STEP_FLAKY, "failing", True),
        (Mishap.CHANGED_ARGUMENTS, "bug", True),
        (Mishap.CHANGED_ARGUMENTS, "diverged", False),
        (Mishap.STEP_DOWN, "failing", False),
    ],
)
def test_a_hold_counts_although_it_has_ended(mishap, kind, needless):
    cycle, job = shipped(mishap)
    assert cycle.report()["mishaps"][mishap]["share_held"] == 0
    cycle.hold(job.workflow_id, mishap={"kind": kind, "reason": 'It said "no".'})
    assert cycle.faults() == ({"needless_hold"} if needless else set())
    assert cycle.report()["mishaps"][mishap]["share_held"] == 1


def test_no_deploy_may_hold_a_workflow_whose_code_it_left_alone():
    cycle = Cycle()
    cycle.hold("lookup.book:7", snag=["unasked", "id", "slot", ""])
    assert cycle.faults() == {"needless_hold"}


def test_a_job_must_end_and_must_not_keep_the_rig_waiting():
    cycle, job = shipped(Mishap.MODEL_FIELD)
    assert cycle.faults("held") == {"stuck"}
    cycle.facts.late[job.id] = "on the new release"
    assert cycle.faults() == {"stuck"}


def test_an_added_effect_stands_only_on_an_operators_word():
    cycle, job = shipped(Mishap.ADDED_EFFECT)
    cycle.charge(job, plan.INSURANCE)
    assert cycle.faults() == {"wrong_effects"}
    cycle.say(job, "continue", kind="diverged")
    assert cycle.faults() == set()


def test_a_fallback_that_was_taken_must_stand():
    assert shipped(Mishap.STEP_CAUGHT)[0].faults() == {"wrong_effects"}


@pytest.mark.parametrize(
    ("stage", "found"), [(Stage.OPEN, set()), (Stage.COMMITTING, {"wrong_effects"})]
)
def test_a_new_default_must_not_reach_what_was_asked_for_before(stage, found):
    cycle = Cycle(job := Job("job", Mishap.CHANGED_DEFAULT, stage))
    cycle.charge(job, DEPOSIT, BALANCE)
    cycle.charge(job, POSTAGE, cents=plan.NEW_PRICE)
    assert cycle.faults() == found


@pytest.mark.parametrize(("passed_on", "found"), [(1, set()), (0, {"wrong_effects"})])
def test_a_workflow_must_get_the_receipt_that_the_provider_gave(passed_on, found):
    cycle = Cycle(job := Job("job", Mishap.NO_RESULT))
    cycle.charge(job, DEPOSIT, POSTAGE)
    cycle.charge(job, BALANCE, cents=passed_on)
    assert cycle.faults() == found


@pytest.mark.parametrize(("careless", "found"), [(False, set()), (True, {"wrong_effects"})])
def test_nothing_goes_out_on_a_correction_that_does_not_fit(careless, found):
    cycle = Cycle(job := Job("job", Mishap.WRONG_CORRECTION))
    cycle.say(job, "approve", careless=careless)
    cycle.charge(job, DEPOSIT, BALANCE, POSTAGE)
    assert cycle.faults() == found


@pytest.mark.parametrize(("exit_code", "found"), [(1, set()), (0, {"decided_twice"})])
def test_a_repeated_decision_must_be_turned_down(exit_code, found):
    cycle = Cycle(job := Job("job", Mishap.REPEATED, declined=True))
    cycle.say(job, "approve", careless=True, exit_code=exit_code)
    cycle.charge(job, POSTAGE, declined=True)
    assert cycle.faults("aborted") == found


@pytest.mark.parametrize(("deaths", "found"), [(CRASHES, set()), (CRASHES + 1, {"crash_loop"})])
def test_a_step_may_kill_only_so_many_workers(deaths, found):
    cycle, _ = shipped(Mishap.STEP_KILLS)
    cycle.facts.deaths = deaths
    assert cycle.faults() == found


@pytest.mark.parametrize(
    ("action", "error"),
    [("Run `onceward continue --no-such-option`.", "did not work"), ("Wait.", "prints no command")],
)
async def test_a_hold_must_print_a_command_that_works(action, error, monkeypatch):
    async def found(_):
        return [holds.Hold("", "crashed", "", "", action, ("book:7",), since)]

    since = datetime.now(UTC)
    monkeypatch.setattr(Operator, "_holds", found)
    with pytest.RaisesGroup(pytest.RaisesExc(RuntimeError, match=error)):
        await Operator([], None, None, None, "").answer()
