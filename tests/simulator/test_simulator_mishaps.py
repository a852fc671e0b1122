"""Deploys, bugs, failing steps and careless operators, under virtual time."""

import os
import subprocess
import sys
from functools import partial

import pytest
from support.paths import TESTS

from simulator.mishaps.bugs import BUGS
from simulator.mishaps.plan import CHANGES, DEADLY, MOMENTS
from simulator.mishaps.world import World
from simulator.planting import assert_caught
from simulator.world import simulate

play = partial(simulate, family=World)

COVERED = {
    *(f"deploy: {change}" for change in (*CHANGES, "rollback", "mended")),
    *(f"deploy under {moment} work" for moment in MOMENTS),
    *(f"worker killed: {change}" for change in DEADLY),
    *(f"hold: {kind}" for kind in ("bug", "failing", "diverged", "crashed", "result_lost")),
    *(f"{what} raised: {how}" for what in ("step", "read") for how in ("timeout", "no", "bug")),
    *("function raised: passing bug", "fallback taken", "replayed: a value", "replayed: an error"),
    *("operator: no result", "operator: a result that does not fit", "operator: the wrong hold"),
    *("operator: a correction that does not fit", "operator: a decision repeated"),
    *("operator: continued diverged", "keyless call retried: gave up"),
}


def test_no_mishap_undoes_repeats_or_strands_an_effect():
    outcomes = [play(seed) for seed in range(10 * len(CHANGES))]

    assert [str(outcome) for outcome in outcomes if outcome.problems] == []
    assert COVERED - {name for outcome in outcomes for name in outcome.met} == set()


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(1950, id="a keyless caller is held for a result, and tries again"),
        pytest.param(460, id="it gives up while that result is being turned down"),
        pytest.param(1098, id="an old worker holds a workflow after the new ones have started"),
        pytest.param(236, id="a late reply arrives for a workflow that is held for its crashes"),
        pytest.param(3148, id="another worker sends an effect of a workflow that kills its own"),
        pytest.param(5094, id="a run that was taken over long ago kills its worker too"),
        pytest.param(5950, id="an abandoned keyless call reaches the ledger after its retry"),
        pytest.param(10298, id="the same, once the retry has its outcome"),
        pytest.param(3779, id="old code is still running when new code comes for a deadly effect"),
        pytest.param(5529, id="the same, with three workflows"),
        pytest.param(18870, id="a rollback to code whose run a deploy had killed"),
        pytest.param(20368, id="a deadly step, while an effect happens to be in flight"),
        pytest.param(21601, id="an attempt that was not sent, between two deaths"),
    ],
)
def test_a_rare_schedule(seed):
    assert play(seed).problems == []


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    bug = BUGS[name]

    caught = assert_caught(bug, play, range(bug.seed, bug.seed + 1000))

    assert "--family mishaps" in str(caught)


def test_a_seed_replays_alike_in_another_process():
    told = subprocess.check_output(
        [sys.executable, "-m", "simulator", "--family", "mishaps", "--replay", "4"],
        cwd=TESTS,
        env={**os.environ, "PYTHONHASHSEED": "1"},
        text=True,
    )

    assert told.splitlines()[:-1] == play(4, tells=True).story
