"""The deals of `onceward chaos` show A5 to A8 without their protections, and get no easy excuse."""

import asyncio
import tempfile
from dataclasses import replace
from datetime import UTC, datetime

import pytest

import onceward as ow
from onceward._lab.chaos import audit, deals, judge, terms
from onceward._lab.chaos.books import Books
from onceward._lab.chaos.deals import Deal, Scene
from onceward._lab.chaos.meetings import Meetings
from onceward._lab.chaos.plan import Call, Records
from onceward._lab.chaos.provider import Fault, Request
from onceward._lab.chaos.run import run
from onceward._lab.chaos.world import World

ACCOUNT = deals.ACCOUNTS[0]
TRIP = Deal("trip", Scene.TRIP, "trip")
HIRE = Deal("hire", Scene.HIRE, "hire")
PARTY = Deal("party", Scene.PARTY, "party", twists=("no food",))
POST = Deal("post", Scene.RACE, "post", accounts=(ACCOUNT,))
FOLLOW = Deal("follow", Scene.DIRTY_READ, "follow", accounts=(ACCOUNT,))
DEAR = 2 * terms.NEEDS_APPROVAL


def test_the_same_deals_without_their_protections_show_a5_to_a8(monkeypatch):
    seed = 294
    cast = {deal.id: deal for deal in deals.draw(seed, 2, 0)}
    # These meet, so each anomaly comes about at any speed.
    assert "crossing-0" in cast
    assert "declined" in cast["declared-0"].twists
    assert "first wins" not in cast["party-0"].twists

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        report = run(1, seed, guarded=False)

    assert [name for name, found in report["anomalies"].items() if found] == list(audit.CASES)
    assert (report["ok"], report["stuck"]) == (False, 0)
    # Its messages have none either: no order, and SQL outside the handler's transaction.
    broken = [name for name, found in report["bus"]["violations"].items() if found]
    assert broken == ["twice", "unwanted", "out_of_order"]


class Stage:
    """Deals, with requests and statuses that the test makes up."""

    def __init__(self, *cast):
        self.cast, self.world, self.calls, self.signed = list(cast), World(terms.TERMS), [], {}

    def send(self, deal, step, name, at=0, fault=None, late_by=0, **more):
        tool, id = terms.tool(deal.kind, step), f"e{len(self.calls)}"
        answer = self.world.send(at, Request(tool, id, deal.item(name), **more), fault, late_by)
        self.calls.append(Call("send", tool, id, deal.item(name), 1, at, status=answer.status))
        return answer.receipt

    def books(self):
        records = Records(
            self.world.events, self.calls, {}, 0, self.world.accounts, [], self.signed
        )
        return Books(self.cast, records)

    def outcomes(self, *statuses):
        found = {d.workflow_id: status for d, status in zip(self.cast, statuses, strict=True)}
        return list(self.books().outcomes(found).values())

    def violations(self, state="aborted", result=None):
        statuses = {deal.workflow_id: ow.Status("", state, result) for deal in self.cast}
        judged = judge.Result(0)
        audit.deals(judged, self.books(), judge.Evidence(statuses, []), [])
        return [name for name in audit.VIOLATIONS if judged.counts[f"violations/{name}"]]


def aborted(cause, state="aborted"):
    return ow.Status("", state, cause=cause)


def held(kind):
    return ow.Status("", "held", holds=(ow.Hold("", kind, "", "", "", (), datetime.now(UTC)),))


@pytest.mark.parametrize(("read_again", "found"), [(True, []), (False, ["lost_update"])])
def test_a_post_over_one_that_it_has_not_read_loses_an_update(read_again, found):
    stage = Stage(POST)
    first = stage.send(POST, terms.POST, "a", on=ACCOUNT)
    stage.send(POST, terms.POST, "b", on=ACCOUNT, cites=(first,) * read_again)
    assert stage.violations() == found


@pytest.mark.parametrize(("step", "found"), [(terms.TIP, []), (terms.POST, ["lost_update"])])
def test_only_a_tip_can_be_undone_from_under_another(step, found):
    stage = Stage(POST)
    first = stage.send(POST, step, "a", on=ACCOUNT)
    stage.send(POST, terms.TIP, "b", on=ACCOUNT)
    stage.send(POST, terms.follower(step, terms.UNDO), "a", undoes=first)
    assert stage.violations() == found


@pytest.mark.parametrize(("late_by", "stands"), [(0.1, True), (0.3, False)])
def test_a_reservation_lapses_unless_its_confirm_lands_in_time(late_by, stands):
    stage, life = Stage(TRIP), terms.RESERVATIONS[terms.OPTION]
    option = stage.send(TRIP, terms.OPTION, "flight")
    confirm = terms.follower(terms.OPTION, terms.CONFIRM)
    stage.send(TRIP, confirm, "flight", life - 0.2, Fault.LATE_COMMIT, late_by, cites=(option,))
    stage.world.land(2 * life)
    assert [entry.standing for entry in stage.world.entries] == (
        [True, True] if stands else [False]
    )


def test_a_losing_branch_must_not_stand_beside_the_commit():
    stage = Stage(PARTY)
    stage.send(PARTY, terms.SEAT, "east")
    assert stage.violations("committed", "east") == []
    assert stage.violations("committed", "west") == ["left_over"]


def test_a_deal_that_is_over_budget_must_not_pay():
    stage = Stage(trip := replace(TRIP, twists=("over budget",)))
    stage.send(trip, terms.PAY, "bill")
    assert stage.violations() == ["over_budget"]


@pytest.mark.parametrize(
    ("twist", "signed_at", "cents", "found"),
    [
        ("", 0, DEAR, []),
        ("", 2, DEAR, ["unapproved"]),
        ("denied", 0, DEAR, ["unapproved"]),
        ("corrected", 0, DEAR, ["unapproved"]),
        ("corrected", 0, deals.CORRECTED_TO, []),
    ],
)
def test_a_dear_effect_goes_out_only_after_its_approval_and_as_approved(
    twist, signed_at, cents, found
):
    stage = Stage(hire := replace(HIRE, twists=(twist,)))
    stage.signed[hire.item("bill")] = signed_at
    stage.send(hire, terms.PAY, "bill", at=1, cents=cents)
    assert stage.violations() == found


def test_a_commit_is_held_to_what_the_harness_knows_that_it_needs():
    stage = Stage(FOLLOW)
    begun = {"workflow": FOLLOW.workflow_id, "route_status": "begun"}
    evidence = judge.Evidence({FOLLOW.workflow_id: ow.Status("", "committed")}, [], [begun, begun])

    *_, profile, required = audit.declarations(stage.books(), evidence)

    assert profile["require"] == list(deals.PROFILES[deals.STRICT])
    assert required["workflow"] == profile["workflow"] == f"chaos#2:{FOLLOW.workflow_id}"
    assert required["operation"] == "deduplicating.pay:follow/bill"


@pytest.mark.parametrize(
    ("twist", "status", "outcome"),
    [
        ("over budget", aborted("the check vetoed the commit"), ("aborted", "vetoed")),
        ("", aborted("the check vetoed the commit"), ("wrongly_aborted",)),
        ("brief", aborted("the reservation has expired"), ("aborted", "expired")),
        ("", aborted("the reservation has expired"), ("wrongly_aborted",)),
        ("declined", aborted("pay was refused"), ("wrongly_aborted",)),
        ("denied", aborted("the approver denied it"), ("wrongly_aborted",)),
        ("over budget", aborted("vetoed", "residue"), ("wrongly_aborted",)),
        ("", aborted("it was chosen to end a deadlock"), ("stuck",)),
        ("brief", held("expired"), ("stuck",)),
        ("", held("unknown"), ("stuck",)),
        ("", held("approval"), ("stuck",)),
    ],
)
def test_a_deal_of_which_the_provider_saw_nothing_has_few_excuses(twist, status, outcome):
    assert Stage(replace(TRIP, twists=(twist,))).outcomes(status) == [outcome]


def test_a_deal_aborts_with_its_premise_only_if_that_was_undone():
    stage, status = Stage(FOLLOW), aborted("it rests on post, which aborted")
    receipt = stage.send(POST, terms.POST, "a", on=ACCOUNT)
    assert stage.outcomes(status) == [("wrongly_aborted",)]
    stage.send(POST, terms.follower(terms.POST, terms.UNDO), "a", undoes=receipt)
    assert stage.outcomes(status) == [("aborted", "premise_lost")]


@pytest.mark.parametrize(("first", "premises"), [("lead", ["e0"]), ("follow", [])])
def test_a_shared_effect_rests_on_the_work_of_the_deal_that_first_asked_for_it(first, premises):
    cast = {name: Deal(name, Scene.SHARED, name) for name in ("lead", "follow")}
    stage, van = Stage(*cast.values()), f"{'0' * 32}-1"
    stage.send(cast["lead"], terms.ROOM, "hall", on="lead")
    stage.world.send(0, Request(terms.tool(terms.DEDUPLICATING, terms.ROOM), van, deals.VAN))
    intent = {"destination": "", "workflow": None, "route_status": "intent", "effect_id": van}
    intent["payload"] = f'{{"by":"{cast[first].workflow_id}"}}'

    events = audit.declarations(stage.books(), judge.Evidence({}, [], [intent]))

    assert [event["on"] for event in events if event["event"] == "depend"] == premises


def test_a_deal_may_wait_only_behind_one_that_is_rightly_held():
    blind = replace(POST, id="blind", kind=terms.BLACK_BOX)
    behind, unknown, stuck = ("held", "behind"), ("held", "unknown"), ("stuck",)

    assert Stage(POST, blind).outcomes(held("resource"), held("unknown")) == [behind, unknown]
    assert Stage(POST, blind).outcomes(held("resource"), held("resource")) == [stuck, stuck]
    assert Stage(TRIP, blind).outcomes(held("resource"), held("unknown")) == [stuck, unknown]


async def test_two_have_met_only_if_the_first_was_still_waiting():
    meetings = Meetings()
    await asyncio.gather(*(meetings.attend("here", who, 60) for who in "aab"))
    for who in "ab":
        await meetings.attend("there", who, 0)
    assert meetings.met == ["here"]
