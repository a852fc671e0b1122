"""Half-applied batches and the hook that completes them, under virtual time."""

from functools import partial

import pytest

from onceward._core.effect import evidence, steps
from simulator.batches import PAIRS, World
from simulator.planting import Bug, always, assert_caught, giving, within
from simulator.world import simulate

play = partial(simulate, family=World)

COVERED = {
    *("completed", "completed an undo", "completed, and then undone"),
    *("completed in several attempts", "completed, and found by a lookup"),
    *("left to a person", "disputed"),
}


def _not_awaiting(answered):
    def settles(sound, effect, attempt):
        return 0.0 if (attempt.seen == "partial") == answered else sound(effect, attempt)

    return within(steps._completion, steps.settles, settles)


BUGS = {
    "complete while an unanswered attempt may go on": Bug("A1", _not_awaiting(answered=False)),
    "complete before the provider shows what an answered attempt did": Bug(
        "A1", _not_awaiting(answered=True)
    ),
    "take a late completion for a harmless repeat": Bug(
        "A1",
        {evidence._contradiction: giving(lambda why: None if "completed" in (why or "") else why)},
        seed=172,
    ),
    "never complete": Bug("stuck", {steps._completion: always(None)}),
}


def test_completion_meets_every_fault_under_every_contract():
    outcomes = [play(seed) for seed in range(len(PAIRS) + 60)]

    assert [str(outcome) for outcome in outcomes if outcome.problems] == []
    assert all(outcome.struck for outcome in outcomes[: len(PAIRS)])
    assert COVERED - {name for outcome in outcomes for name in outcome.met} == set()


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    assert_caught(BUGS[name], play, PAIRS[BUGS[name].seed :])
