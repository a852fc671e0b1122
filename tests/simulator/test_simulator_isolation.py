"""Workflows that stage, reserve, nest, contend and wait for approval, under virtual time."""

from functools import partial

import pytest

from simulator.isolation.bugs import BUGS
from simulator.isolation.world import World
from simulator.planting import assert_caught
from simulator.world import simulate

play = partial(simulate, family=World)

COVERED = {
    *("commit", "abort", "residue", "staged", "veto", "confirm", "futile undo", "reaction"),
    *("branch won", "part discarded", "nested with a key", "shared key", "dependency"),
    *("stale read", "written after a stale read", "read-modify-write committed"),
    *("approved", "corrected", "denied", "approved again after an expiry"),
    *("abort: deadlock", "abort: dependency lost", "abort: reservation expired", "abort: unsafe"),
    *("hold: resource", "hold: dependency", "hold: residue", "hold: refused"),
    *("A4 found", "A5 found", "A8 found"),  # in workflows that do not require their profiles
}


def test_no_anomaly_occurs_where_its_profile_is_required():
    outcomes = [play(seed) for seed in range(240)]

    assert [str(outcome) for outcome in outcomes if outcome.problems] == []
    assert COVERED - {name for outcome in outcomes for name in outcome.met} == set()


@pytest.mark.parametrize(
    "seed",
    [
        *(3689, 8309, 13054),  # what a workflow depends on meets a read that keeps failing
        4018,  # a block's nested workflow swallows a hold, and enters another
        *(22920, 29616),  # a branch swallows the hold of a read, and must not win
        24590,  # every branch fails, and one only because a read keeps failing
        *(9000, 9196),  # a function swallows a hold, and makes the same call again
    ],
)
def test_a_rare_schedule(seed):
    assert play(seed).problems == []


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    bug = BUGS[name]

    caught = assert_caught(bug, play, range(bug.seed, bug.seed + 3000))

    assert "--family isolation" in str(caught)
