"""The verdicts that follow from typical contracts, and that they agree with the rules of steps."""

import itertools
import math
from dataclasses import replace

import pytest
from support.guarantee_cases import (
    ALL,
    BALANCE,
    BLACK_BOX,
    CASES,
    LEDGER,
    LOOKUP,
    SEAT,
    STRIPE,
    WIRE,
)

from onceward._core.effect import evidence, steps
from onceward._core.effect.contract import Contract
from onceward._core.effect.evidence import Reply
from onceward._core.effect.key import Key
from onceward._core.isolation import recourse
from onceward._core.isolation.guarantees import derive
from onceward._core.isolation.profiles import (
    Policy,
)
from onceward._core.records.types import Fact, Now, Record

# fmt: on


def explain(name):
    (found,) = (case for case in CASES if case.name == name)
    return derive(found.policy, found.tools)


def judge(*contracts, keyed=True, **policy):
    return derive(Policy(**policy), [(contract, keyed) for contract in contracts])


def grounds(guarantee):
    return {(ground.tool, ground.name): ground.basis for ground in guarantee.rests_on}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_typical_contracts(case):
    found = derive(case.policy, case.tools)
    assert {name: g.verdict for name, g in found.anomalies.items()} == case.verdicts
    assert found.limits == case.limits


def test_only_the_tool_at_fault_is_named_with_what_it_lacks():
    anomalies = judge(STRIPE, replace(LOOKUP, settles_in=None), LEDGER).anomalies
    assert [(c.tool, c.missing) for c in anomalies["A1"].causes] == [("order", "settles_in")]
    assert [(c.tool, c.missing) for c in anomalies["A4"].causes] == [
        ("order", "an undo, or staging")
    ]


def test_a_verdict_is_established_only_if_all_that_it_rests_on_is():
    assert judge(LOOKUP).anomalies["A1"].basis == "assumed"
    half = judge(replace(LOOKUP, established=("lookup",))).anomalies["A1"]
    assert half.basis == "assumed"
    assert grounds(half) == {("order", "lookup"): "established", ("order", "settles_in"): "assumed"}
    whole = judge(replace(LOOKUP, established=("lookup", "settles_in"))).anomalies
    assert (whole["A1"].basis, whole["A4"].basis) == ("established", None)


def test_a_tested_window_still_assumes_that_outages_are_shorter():
    a2 = judge(replace(STRIPE, established=("dedupes_for",))).anomalies["A2"]
    assert grounds(a2) == {
        ("charge", "dedupes_for"): "established",
        ("charge", "outage"): "assumed",
    }
    assert a2.rests_on[-1].meaning.endswith("over 23 hours")


@pytest.mark.parametrize(
    ("name", "anomaly", "assumption"),
    [
        ("Stripe-like", "A4", ("charge", "undo")),
        ("Stripe-like", "A8", ("charge", "not visible")),
        ("lookup with a retention", "A1", ("order", "outage")),
        ("reservations and one irreversible effect", "A4", ("wire", "one call")),
        ("reservations and one irreversible effect", "A4", ("room", "in time")),
        ("reservations and one irreversible effect", "A4", ("wire", "whole release")),
        ("idempotent, with a lookup, and settling", "A4", ("restore", "accepted")),
        ("reservations and one irreversible effect", "A5", ("seat", "expires_in")),
        ("reservations and one irreversible effect", "A7", ("wire", "no resource")),
        ("a read with no resource, declared safe", "A6", ("search", "no resource")),
        ("resource, shared by a group", "A7", ("charge", "commutes")),
    ],
)
def test_an_assumption_is_named(name, anomaly, assumption):
    assert grounds(explain(name).anomalies[anomaly])[assumption] == "assumed"


def test_a_read_is_tracked_only_against_writers_that_name_its_resource():
    (ground,) = explain("resource").anomalies["A6"].rests_on
    assert ground.meaning == "every tool that writes what it reads names the same resource"


def test_a_verified_undo_is_told_apart():
    verified = judge(replace(STRIPE, undo=replace(STRIPE.undo, verify=True)))
    assert ("refund", "verify") in grounds(verified.anomalies["A4"])
    assert ("refund", "verify") not in grounds(judge(STRIPE).anomalies["A4"])
    assert verified.tools[0].invertibility == "undone by refund, verified"


def test_a_use_that_raises_is_a_fault_only_where_it_is_listed():
    seen = replace(SEAT, visible=True)
    for contract, tools, raising, sound in [
        (WIRE, None, [False], True),
        (WIRE, {"wire": True}, [False], False),
        (WIRE, {"wire": False}, [], True),
        (seen, None, [False, True], True),
        (seen, {"seat": False}, [True], False),
    ]:
        found = judge(contract, require=ALL, tools=tools)
        assert ([use.staged for use in found.unsafe], found.sound) == (raising, sound)
    asking = judge(WIRE, require=ALL, tools={"wire": True}, asks_a_person=True)
    assert (asking.unsafe, asking.sound) == ((), True)


def test_a_tool_that_is_not_listed_counts_for_nothing():
    assert judge(STRIPE, BLACK_BOX, tools={"charge": True}) == judge(STRIPE, tools={"charge": True})


def test_approvals_are_mentioned():
    assert judge(replace(STRIPE, approval="by rule"), WIRE).approvals == {"charge": "by rule"}


def test_the_five_properties():
    seat, offer = explain("reservation").tools[0], explain("visible, mediated").tools[0]
    assert seat.idempotence == "deduplicated for 24 hours"
    assert seat.invertibility.endswith("irreversible once confirmed")
    assert seat.timing == "at once; a reservation for 15 minutes"
    assert "by its key" in seat.determinism
    assert "reservation binds" in seat.determinism
    assert (offer.timing, offer.invertibility) == ("staged", "final once seen, so never undone")
    (mail,) = judge(replace(BLACK_BOX, quote=True), keyed=False).tools
    assert (mail.idempotence, mail.invertibility) == ("none", "irreversible")
    assert mail.timing == "at once; quoted"
    assert "by its arguments" in mail.determinism
    assert "does not bind" in mail.determinism
    tools = judge(LEDGER, replace(LEDGER, commutes="sums"), BALANCE, WIRE).tools
    words = [tool.commutativity.split()[0] for tool in tools]
    assert words == ["ordered", "shares", "reads", "unknown:"]


def play(contract, standing, landed, refuses, outage):
    """The effect as the real rules leave it, after a first attempt that timed out.

    Its provider is honest, and until `outage` answers nothing.
    """
    key, now = Key(), contract.timeout

    def add(record):
        if record:
            key.apply(Fact(record, now, 1))

    body = {"app": "shop", "contract": contract.stored, "key": "7", "args": {}, "by": "w"}
    key.apply(Fact(Record("intent", "e-1", {**body, "until": now}), 0, 1))
    add(evidence.observed(key["e-1"], 1, Reply("unknown"), now))
    if standing == "abandoned":
        add(Record("withdrawn", "e-1", {"by": "w"}))
    while now < 4000 and (step := steps.next_step(key, key["e-1"], Now(now, now))):
        if step is steps.HOLD:
            break
        now = max(now, step.at)
        if step.action == "send":
            add(Record("attempt", "e-1", {"until": now + contract.timeout}))
            effect = key["e-1"]
            remembered = effect.deduplicated(effect.attempts[-1])
            reply = Reply("refused", stored=remembered)
            if now < outage:
                reply = Reply("not_sent")
            elif not refuses or (landed and remembered):
                reply, landed = Reply("confirmed"), True
            add(evidence.observed(effect, len(effect.attempts), reply, now))
        else:
            add(step.action == "void" and Record("voiding", "e-1", {}))
            reply = Reply("unknown" if now < outage else "confirmed" if landed else "absent")
            add(evidence.looked(key["e-1"], key["e-1"], step.action, reply, Now(now, now)))
    return key["e-1"]


TERMS = {
    "dedupes_for": (None, 15, 2000),
    "idempotent": (False, True),
    "lookup": (False, True),
    "settles_in": (None, 5),
    "retained_for": (None, 12, 1000),
    "void": (False, True),
    "undo": (None, Contract("refund")),
}


@pytest.mark.parametrize("standing", ["wanted", "abandoned", "promised"])
def test_a_person_is_foreseen_exactly_where_the_rules_come_to_need_one(standing):
    for values in itertools.product(*TERMS.values()):
        contract = Contract("charge", timeout=10, **dict(zip(TERMS, values, strict=True)))
        if contract.retained_for and not contract.lookup:
            continue
        longest = recourse.longest_outage(contract, standing)
        ends = [
            play(contract, standing, landed, refuses, outage)
            for landed in (False, True)
            for refuses in (False, standing != "promised")
            for outage in (0, 3000 if longest == math.inf else longest)
        ]
        held = not all(effect.resolved for effect in ends)
        assert bool(recourse.doubt(contract, standing)) == held, contract
        confirmed = (effect for effect in ends if effect.outcome == "confirmed")
        unsettled = any(steps.settled_at(effect) == math.inf for effect in confirmed)
        # Whether this window covers a first attempt turns on the lease, so it is not relied on.
        borderline = contract.dedupes_for == 15 and contract.void and contract.lookup
        if standing != "abandoned" and not borderline:
            assert bool(recourse.stray(contract)) == unsettled, str(contract.stored)
