"""Timers, signals, schedules, versions and limits, under virtual time."""

import os
import subprocess
import sys
from functools import partial

import pytest
from support.paths import TESTS

from simulator.planting import assert_caught
from simulator.waits.bugs import BUGS
from simulator.waits.world import World
from simulator.world import simulate

play = partial(simulate, family=World)

LIMITS = ("concurrency", "rate", "tenant_concurrency", "tenant_rate", "the default")
SIGNALS = ("early", "repeated", "refused", "from a workflow", "to a nested workflow")
COVERED = {
    *(f"limit reached: {limit}" for limit in LIMITS),
    *(f"signal: {how}" for how in SIGNALS),
    *("delayed start", "receive: timed out", "race: decided", "wait: cancelled", "aborted"),
    *("suspended: dormant", "suspended: queued", "caller: queued", "retry-after", "replayed"),
    *("schedule: run", "schedule: a time skipped", "result of another"),
    *("version 1 in release 2", "version 2 in release 2"),
}


def test_no_signal_is_lost_no_timer_early_and_no_limit_exceeded():
    outcomes = [play(seed) for seed in range(80)]

    assert [str(outcome) for outcome in outcomes if outcome.problems] == []
    assert COVERED - {name for outcome in outcomes for name in outcome.met} == set()


def test_old_code_that_was_taken_over_enters_no_nested_workflow_of_a_newer_version():
    assert play(3987).problems == []


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    bug = BUGS[name]

    assert_caught(bug, play, range(bug.seed, bug.seed + 1000))


def test_a_seed_replays_alike_in_another_process():
    told = subprocess.check_output(
        [sys.executable, "-m", "simulator", "--family", "waits", "--replay", "0"],
        cwd=TESTS,
        env={**os.environ, "PYTHONHASHSEED": "1"},
        text=True,
    )

    assert told.splitlines()[:-1] == play(0, tells=True).story
