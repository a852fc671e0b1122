"""Rings of workflows that share each other's effects, under virtual time."""

from functools import partial

import pytest

from onceward._core.isolation import dependencies
from onceward._core.isolation.dependencies import DONE, UNREADY
from onceward._core.workflow import outlook, outstanding
from simulator.isolation.sharing import World
from simulator.planting import Bug, always, assert_caught, giving
from simulator.world import simulate

play = partial(simulate, family=World)

COVERED = {
    *(f"mutual sharing: {what}" for what in ("all committed", "three committed", "pledged")),
    *("abort: deadlock", "abort: dependency lost", "approved", "denied", "confirm"),
}

BUGS = {
    "take sharing for a deadlock": Bug("needless abort", {dependencies.only_shares: always(False)}),
    "commit with a partner that has more to release": Bug(
        "A2", {outlook.place: giving(lambda place: place if place == UNREADY else DONE)}
    ),
    "abort after a partner's point of no return": Bug(
        "broken pledge", {outstanding.has_released_for_good: always(False)}, seed=315
    ),
    "commit ahead of a workflow outside the ring": Bug("A6", {outlook._outside: always(None)}),
}


def test_rings_commit_or_abort_as_one():
    outcomes = [play(seed) for seed in range(120)]

    assert [str(outcome) for outcome in outcomes if outcome.problems] == []
    assert COVERED - {name for outcome in outcomes for name in outcome.met} == set()


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    bug = BUGS[name]

    caught = assert_caught(bug, play, range(bug.seed, bug.seed + 1000))

    assert "--family sharing" in str(caught)


def test_a_late_request_that_arrives_before_a_reservation_expires_is_a_repeat():
    assert play(5982).problems == []


def test_the_expiry_of_a_partners_reservation_is_grounds_for_an_abort():
    assert play(6310).problems == []
