"""Half-applied batches and the hook that completes them, under virtual time."""

from functools import partial

import pytest

from onceward._core.effect import evidence, steps
from simulator.batches import PAIRS, World
from simulator.bugs import Bug, assert_caught
from simulator.world import simulate

play = partial(simulate, family=World)

COVERED = {
    *("completed", "completed an undo", "completed, and then undone"),
    *("completed in several attempts", "completed, and found by a lookup"),
    *("left to a person", "disputed"),
}
BUGS = {
    "complete while an unanswered attempt may go on": Bug(
        "A1",
        [
            (
                steps._completion,
                'a.seen != "partial" or contract',
                'a.seen == "partial" and contract',
            )
        ],
    ),
    "complete before the provider shows what an answered attempt did": Bug(
        "A1", [(steps._completion, " or contract.settles_in is not None", "")]
    ),
    "take a late completion for a harmless repeat": Bug(
        "A1", [(evidence._contradiction, "attempt.number in effect.completions", "False")], seed=172
    ),
    "never complete": Bug("stuck", [(steps._completion, "is_left_half_done(effect)", "True")]),
}


def test_completion_meets_every_fault_under_every_contract():
    outcomes = [play(seed) for seed in range(len(PAIRS) + 60)]

    assert [str(outcome) for outcome in outcomes if outcome.problems] == []
    assert all(outcome.struck for outcome in outcomes[: len(PAIRS)])
    assert COVERED - {name for outcome in outcomes for name in outcome.met} == set()


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    assert_caught(BUGS[name], play, PAIRS[BUGS[name].seed :])
