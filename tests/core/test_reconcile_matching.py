"""Whose a row is, where effects share a name or the ledger has lost records."""

import pytest

from onceward._core.effect.contract import Contract
from onceward._core.effect.state import Effect
from onceward._core.effect.traces import Attempt, Suspicion
from onceward._core.reconcile.findings import Comparison, Period
from onceward._core.reconcile.matching import Row

STREAM = "a" * 32


def effect(generation, at, result=None, key="7", **terms):
    """Confirmed with that result, or else unknown."""
    made = Effect(f"{STREAM}-{generation}", Contract("send", **terms), key, {}, "workflow", at)
    made.attempts = (Attempt(1, 0, 1, at, at + 1, "confirmed" if result else "unknown", at, at),)
    if result:
        made.outcome, made.result, made.confirmed_at = "confirmed", result, at
    return made


def quarantined(key="7", **terms):
    made = effect(1, 150, key=key, **terms)
    made.attempts, made.suspicion = (), Suspicion(150, 110, 120, key is None)
    return made


def kinds(effects, *rows):
    comparison = Comparison(
        [Row("line", value, (*rest,)) for value, *rest in rows], Period(100, 900)
    )
    for each in effects:
        comparison.add(each)
    found = {finding.effect.id: finding.kind for finding in comparison.report().findings}
    return [found.get(each.id) for each in effects]


@pytest.mark.parametrize("result", [None, "sent"])
def test_an_effect_from_before_the_export_does_not_take_a_later_ones_row(result):
    effects = [effect(1, 10, "sent"), effect(2, 150, result)]

    assert kinds(effects, ("7", "sent"))[1] == "unclear"


def test_results_that_differ_tell_rows_apart():
    effects = [effect(1, 110, "ch_1"), effect(2, 120, 2), effect(3, 130, "ch_3"), effect(4, 140)]

    assert kinds(effects[:3], ("7", "ch_1"), ("7", "2")) == ["agrees", "agrees", "lost"]
    rows = [("7", result) for result in ("ch_4", "ch_3", "2", "ch_1")]
    assert kinds(effects, *rows) == ["agrees", "agrees", "agrees", "happened"]


def test_many_effects_of_one_name_are_not_compared_pair_by_pair():
    effects = [effect(number, 150, f"ch_{number}") for number in range(10_000)]

    assert set(kinds(effects, *(("7", each.result) for each in effects))) == {"agrees"}


def test_a_part_of_a_key_that_lost_its_zeros_rules_nothing_out():
    effects = [effect(1, 150, key="12:007"), effect(2, 150, "ch_1")]

    assert kinds(effects, ("12:7",), ("7",)) == ["unclear", "agrees"]


@pytest.mark.parametrize(
    ("key", "sent_as", "kind"),
    [
        ("7", f"{STREAM}-2", "unclear"),
        (None, f"{'b' * 32}-1", "unproved"),
        ("7", f"{'b' * 32}-1", "not_happened"),
    ],
)
def test_a_lost_record_may_have_sent_it_under_another_id(key, sent_as, kind):
    other = effect(1, 150, "ch_1", key="8")
    other.id = f"{'c' * 32}-1"

    assert kinds([quarantined(key), other], (sent_as,), (other.id,))[0] == kind


@pytest.mark.parametrize(("lookup", "kind"), [(False, "unclear"), (True, "happened")])
def test_a_row_does_not_say_that_no_lost_record_undid_it(lookup, kind):
    assert kinds([quarantined(undo=Contract("recall", lookup=lookup))], ("7",)) == [kind]
