"""When a workflow commits, put to the rule itself."""

import random
from collections import defaultdict

import pytest

from onceward._core.effect import evidence, sharing
from onceward._core.effect.contract import Contract
from onceward._core.effect.evidence import Reply
from onceward._core.effect.key import Key
from onceward._core.isolation.dependencies import Fate
from onceward._core.isolation.read_set import Dependency
from onceward._core.records.identity import Request, digest
from onceward._core.records.types import Fact, Now, Record
from onceward._core.workflow import moves, release
from onceward._core.workflow.commit import Known, next_move
from onceward._core.workflow.outlook import Outlook
from onceward._core.workflow.state import Staged, Workflow
from onceward._core.workflow.streak import Streak
from onceward._core.workflow.view import Snapshot

UNDO = Contract("undo")
TOOLS = {
    "charge": Contract("charge", undo=UNDO),
    "ship": Contract("ship"),
    "mail": Contract("mail", visible=True),
    "seat": Contract("seat", expires_in=100, undo=UNDO, confirm=Contract("seat.confirm")),
}
KINDS = list(TOOLS)
OTHER = Dependency("other", 1, (), "it depends on that", 60)
LOST = {"type": "Conflict", "message": "it rests on other, which aborted", "effect_id": None}
ALL_READ = [*map(digest, TOOLS)]


class Order:
    """A workflow whose code has returned. Each tool has one slot, which is named after it."""

    def __init__(self, called=None, staged=(), excused=(), approval=(), depends=False, part=""):
        self.workflow, self.keys, self._approval = Workflow(), defaultdict(Key), approval
        self.view = Snapshot(self.workflow, self.keys.__getitem__)
        self._add("begun", app="shop", id="order", name="order", run="1")
        if part:
            self._add("entered", part=part, parent="")
        for tool, seen in (called or {}).items():
            self._ask(tool, self._item(tool), seen, part)
        for tool in staged:
            self.workflow.apply(Fact(self._item(tool).record(tool), 0, 1))
        if depends:
            self._add("depends", **OTHER._asdict())
        if part:
            self._add("discarding", part=part, cause=LOST)
        self._add("committing", excused=excused)

    def released(self, tool, seen):
        """`seen` is its tool's answer, or "parked" if it only awaits an approval."""
        self._ask(tool, self._item(tool), seen)
        return self

    def made(self, move, seen):
        """The effect of that release."""
        key = self.keys[move.item.name]
        if move.slot not in self.workflow.asks:
            self._ask(move.slot, move.item, seen)
            return key.latest
        self.then(move.slot, "joined", by="order").then(move.slot, "attempt", until=1)
        key.apply(Fact(evidence.observed(key.latest, 1, Reply(seen), 0), 0, 1))
        return key.latest

    def then(self, tool, kind, **body):
        key = self.keys[digest(tool)]
        key.apply(Fact(Record(kind, key.latest.id, body), 0, 1))
        return self

    def taken(self, tool):
        """Other work has used the tool's key, with other arguments."""
        name, request, _ = self._item(tool)
        self._send(Staged(name, request._replace(args={"amount": 2})), "other", "confirmed")
        return self

    def seat_confirmed(self, by):
        seat = self.keys[digest("seat")].latest
        item = release.confirm_of(seat, seat.contract.confirm)
        if by == "order":
            self._ask(release.confirm_slot(seat), item, "confirmed")
        else:
            self._send(item, by, "confirmed")
        return self

    def _item(self, tool):
        approval = "it needs one" if tool in self._approval else None
        contract = TOOLS[tool.rstrip("0123456789")]
        return Staged(digest(tool), Request(contract, "7", {"amount": 1}, approval=approval))

    def _add(self, kind, effect_id="", **body):
        self.workflow.apply(Fact(Record(kind, effect_id, body), 0, 1))

    def _ask(self, slot, item, seen, part=""):
        self._add("asked", self._send(item, "order", seen), slot=slot, keyless=False, part=part)

    def _send(self, item, by, seen):
        key = self.keys[item.name]
        intent = sharing.join(key, item.name, "shop", item.request, by, 1)
        key.apply(Fact(sharing.parked(intent) if seen == "parked" else intent, 0, 1))
        if seen not in ("parked", "sending"):
            key.apply(Fact(evidence.observed(key.latest, 1, Reply(seen), 0), 0, 1))
        return intent.effect_id


def told(move):
    """A move in a word or two."""
    match move:
        case moves.Release(_, item, send_by):
            return f"release {item.request.contract.tool}" + (f" by {send_by:g}" if send_by else "")
        case moves.Hold(hold):
            return f"hold: {hold.kind}"
        case moves.Abort(cause):
            return f"abort: {cause['type']}"
        case moves.AskApproval(items):
            return f"ask approval of {', '.join(items)}"
    return type(move).__name__


def decide(order, at=1, **known):
    return told(next_move(order.view, Known(Now(at, at), **{"keys_read": ALL_READ} | known)))


@pytest.mark.parametrize(
    ("order", "move"),
    [
        (Order(), "Commit"),
        (Order({"charge": "confirmed", "ship": "confirmed"}), "Commit"),
        (Order({"charge": "sending"}), "AwaitOutcomes"),
        (Order({"charge": "unknown"}), "AwaitOutcomes"),
        (Order({"charge": "unknown"}, excused=["charge"]), "AwaitOutcomes"),
        (Order({"charge": "unknown", "ship": "refused"}), "AwaitOutcomes"),
        (Order({"charge": "refused"}), "abort: Refused"),
        (Order({"charge": "refused"}, excused=["charge"]), "Commit"),
        (Order({"ship": "confirmed", "charge": "refused"}), "abort: Refused"),
        (Order({"charge": "uncertain"}, excused=["charge"]), "hold: uncertain"),
        (
            Order({"charge": "confirmed"}).then("charge", "listed", rows=2, dispute="twice"),
            "AwaitOutcomes",
        ),
        (Order({"ship": "confirmed"}, part="a").then("ship", "left", by="order"), "hold: residue"),
    ],
)
def test_every_effect_that_it_needs_must_stand(order, move):
    assert decide(order) == move


@pytest.mark.parametrize(
    ("order", "move"),
    [
        (Order(staged=["mail", "ship", "charge"]), "release charge"),
        (Order(staged=["mail", "ship", "charge"]).released("charge", "confirmed"), "release ship"),
        (Order(staged=["mail", "ship"]).released("ship", "unknown"), "AwaitOutcomes"),
        (Order(staged=["mail", "ship"]).released("ship", "refused"), "abort: Refused"),
        (Order(staged=["mail", "ship"]).released("ship", "confirmed"), "release mail"),
        (Order(staged=["ship"]).released("ship", "confirmed"), "Commit"),
        (Order({"charge": "refused"}, staged=["ship"]), "abort: Refused"),
        (
            Order({"ship": "confirmed"}, staged=["mail"]).released("mail", "refused"),
            "hold: refused",
        ),
        (Order(staged=["charge", "mail"]).taken("mail"), "abort: Conflict"),
        (Order({"ship": "confirmed"}, staged=["charge", "mail"]).taken("mail"), "hold: refused"),
    ],
)
def test_what_was_kept_back_goes_out_one_at_a_time(order, move):
    assert decide(order) == move


@pytest.mark.parametrize(
    ("staged", "known", "move"),
    [
        (["charge", "ship"], {}, "ReadKeys"),
        (["charge", "ship"], {"release_started": True}, "release charge"),
        (["ship"], {}, "release ship"),
    ],
)
def test_several_keys_are_read_before_the_first_goes_out(staged, known, move):
    assert decide(Order(staged=staged), keys_read=(), **known) == move


def asked_for_approval():
    return Order(staged=["charge", "mail"], approval=["mail"]).released("mail", "parked")


@pytest.mark.parametrize(
    ("order", "move"),
    [
        (Order(staged=["charge", "mail"], approval=["mail"]), "ask approval of mail"),
        (asked_for_approval(), "AwaitApproval"),
        (asked_for_approval().then("mail", "approved", by="ops"), "release charge"),
        (asked_for_approval().then("mail", "approved", by="ops", until=0.5), "AwaitApproval"),
        (asked_for_approval().then("mail", "denied", by="ops"), "abort: Refused"),
    ],
)
def test_nothing_goes_out_until_all_is_approved(order, move):
    assert decide(order) == move


SEAT = {"seat": "confirmed"}


@pytest.mark.parametrize(
    ("order", "at", "move"),
    [
        (Order(SEAT), 1, "release seat.confirm by 90"),
        (Order(SEAT, staged=["ship"]), 89, "release ship by 90"),
        (Order(SEAT, staged=["ship"]), 91, "abort: Refused"),
        (Order(SEAT, staged=["ship"]).released("ship", "confirmed"), 99, "release seat.confirm"),
        (Order(SEAT, staged=["ship"]).released("ship", "confirmed"), 101, "hold: expired"),
        (Order(SEAT, staged=["ship"]).seat_confirmed(by="other"), 101, "release ship"),
        (Order(SEAT).seat_confirmed(by="order"), 101, "Commit"),
    ],
)
def test_a_reservation_must_outlast_what_is_staked_on_it(order, at, move):
    confirm = release.confirm_name(order.keys[digest("seat")].latest)

    assert decide(order, at, keys_read=[*ALL_READ, confirm]) == move


def test_a_reservation_counts_as_expired_only_once_its_confirm_was_looked_for():
    assert decide(Order(SEAT), 101, keys_read=()) == "ReadKeys"


PARTNERS = [Order().view]


@pytest.mark.parametrize(
    ("outlook", "staged", "move"),
    [
        (None, [], "ReadOthers"),
        (Outlook(), [], "Uphold"),
        (Outlook(Fate(LOST)), ["ship"], "abort: Conflict"),
        (Outlook(awaited=OTHER), ["ship"], "AwaitOther"),
        (Outlook(partners=PARTNERS, done=True), [], "Commit"),
        (Outlook(partners=PARTNERS), [], "ReadAnew"),
        (Outlook(partners=PARTNERS), ["ship"], "release ship"),
        (Outlook(partners=PARTNERS, ready=False), ["ship"], "ReadAnew"),
    ],
)
def test_the_work_of_others_that_it_rests_on_must_stand(outlook, staged, move):
    assert decide(Order(staged=staged, depends=True), outlook=outlook) == move


@pytest.mark.parametrize(("past_return", "move"), [(False, "BackOut"), (True, "hold: refused")])
def test_a_circle_aborts_only_before_any_members_point_of_no_return(past_return, move):
    order = Order(staged=["ship"], depends=True).released("ship", "refused")

    assert decide(order, outlook=Outlook(partners=PARTNERS, past_return=past_return)) == move


def test_a_streak_gives_only_what_the_rule_itself_would():
    chance, followed = random.Random(1), 0
    for _ in range(500):
        tools = [f"{chance.choice(KINDS)}{number}" for number in range(chance.randrange(2, 9))]
        called = {tool: "confirmed" for tool in tools if chance.random() < 0.2}
        approval = [tool for tool in tools if tool not in called and chance.random() < 0.2]
        order = Order(called, [tool for tool in tools if tool not in called], approval=approval)
        for tool in approval:
            until = chance.choice((50, 1000))
            order.released(tool, "parked").then(tool, "approved", by="ops", until=until)
        now, streak, effect = Now(1, 1), None, None
        while True:
            move = next_move(order.view, Known(now, release_started=True))
            if streak and (following := streak.after(effect, now)):
                assert following == move
                followed += 1
            elif isinstance(move, moves.Release):
                streak = Streak(order.view, Outlook())
            else:
                break
            effect = order.made(move, chance.choice(["confirmed"] * 15 + ["refused", "unknown"]))
            now = Now(*[now.latest + chance.choice((0, 0, 0, 1, 45))] * 2)

    assert followed > 200


def test_a_member_of_a_circle_has_no_streak():
    order = Order(staged=["ship1", "ship2"], depends=True)

    assert Streak(order.view, Outlook()).has_more
    assert not Streak(order.view, Outlook(partners=PARTNERS)).has_more
