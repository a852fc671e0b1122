"""Models and clients that call again, under virtual time. Acts are counted at the server."""

import os
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest
from support.paths import TESTS

from simulator.planting import assert_caught
from simulator.repeats.bugs import BUGS, PlainRetries
from simulator.repeats.plan import DOORS, FAULTS, GRID, REACTIONS
from simulator.repeats.world import World
from simulator.world import simulate

play = partial(simulate, family=World)

SAMPLE = range(0, len(GRID), 3)  # each fault at each door, and the contracts in turn
RERUN_AFTER_GO_ON = 465
REPLIES = ("success", "error", "silence", "repeat", "earlier", "held", "conflict")
COVERED = {
    *(f"{door} reply: {kind}" for door in DOORS for kind in REPLIES),
    *(f"client: {how}" for how in (*REACTIONS, "restart", "forgot its task", "resume")),
    *("client: repeat on purpose", "operator: happened", "operator: did not happen"),
}


def test_no_client_gets_a_duplicate_a_false_success_or_stuck():
    outcomes = [play(seed) for seed in SAMPLE]

    assert not (failed := [str(o) for o in outcomes if o.problems]), "\n".join(failed)
    assert COVERED - {name for outcome in outcomes for name in outcome.met} == set()
    assert {GRID[outcome.seed][0] for outcome in outcomes if outcome.struck} == set(FAULTS)
    tally = sum((outcome.tally for outcome in outcomes), Counter())
    for group in {group for group, _ in tally}:
        assert 0 < tally[group, "were held"] < tally[group, "all"] / 5


def test_a_task_that_is_run_again_after_its_user_has_said_to_go_on():
    assert play(RERUN_AFTER_GO_ON).problems == []


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(1012, id="a re-run's calls come beside the retry that joins"),
        pytest.param(1680, id="the same, at another server"),
        pytest.param(2662, id="a re-run's calls come just after the write that ends the doubt"),
        pytest.param(8476, id="a write at another server came between, and one more is beside it"),
        pytest.param(9930, id="a frozen gateway hears of a cancel after the retry was answered"),
        pytest.param(10334, id="a repeat on purpose of what a lookup has since ruled out"),
        pytest.param(26306, id="a re-run begins with the write in doubt, which had been put off"),
    ],
)
def test_a_rare_schedule_at_the_gateway(seed):
    assert play(seed).problems == []


def test_plain_retries_fail_the_same_check():
    seeds = [n for n, (fault, _, _) in enumerate(GRID) if fault[0] == "errs after acting"]
    outcomes = [simulate(seed, family=PlainRetries) for seed in seeds]

    problems = [outcome.problems[0] for outcome in outcomes if outcome.problems]
    assert len(problems) > len(seeds) / 2
    assert all(problem.startswith("duplicate") for problem in problems)


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    bug = BUGS[name]

    caught = assert_caught(bug, play, range(bug.seed, bug.seed + 60))

    assert "--family repeats" in str(caught)


@pytest.mark.parametrize("seed", [14, 15])
def test_a_seed_replays_alike_in_another_process(seed):
    told = subprocess.check_output(
        [sys.executable, "-m", "simulator", "--family", "repeats", "--replay", str(seed)],
        cwd=TESTS,
        env={**os.environ, "PYTHONHASHSEED": "1"},
        text=True,
    )

    assert told.splitlines()[:-1] == "\n".join(play(seed, tells=True).story).splitlines()


@pytest.mark.parametrize(
    "seed", [633, 697, 827, 845, 1025, 1065, 1293, 1567, 3405, 3919, 5169, 7465]
)
def test_an_agent_that_takes_up_an_interrupted_task_repeats_nothing(seed):
    assert play(seed).problems == []
