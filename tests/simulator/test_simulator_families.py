"""A run across the simulator's families, and the rule for undos that all of them keep."""

import sys

import pytest

from onceward import Error
from onceward._runtime.workflow import finish, undo
from simulator.__main__ import main
from simulator.families import FAMILIES, seeds_by_family
from simulator.planting import Bug, planted
from simulator.world import simulate


async def _giving_up_when_held(decide, run, ending):
    """It gives a cause that a plan could have given, so the ledger alone shows nothing amiss."""
    try:
        await decide(run, ending)
    except Error as error:
        if error not in run.unmet.values():
            raise
        await undo.abort(run, run.cause(Error("vetoed")))


GIVE_UP_WHEN_HELD = Bug("unasked undo", {finish._decide: _giving_up_when_held})


def test_a_million_schedules_are_mostly_of_the_grid():
    counts = {family: len(seeds) for family, seeds in seeds_by_family(range(1_000_000)).items()}

    assert sum(counts.values()) == 1_000_000
    assert counts["grid"] > 800_000
    assert min(counts[family] for family in FAMILIES) >= 10_000


@pytest.mark.parametrize("cut", [0, 1, 90, 97, 100, 1234])
def test_a_run_that_is_split_plays_each_seed_once(cut):
    before, after = seeds_by_family(range(cut)), seeds_by_family(range(cut, 2050))

    for family, seeds in seeds_by_family(range(2050)).items():
        assert [*before[family], *after[family]] == list(seeds)


def test_a_run_with_no_family_reports_on_each(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["simulator", "--first=80", "--schedules=19", "--jobs=1"])

    assert not main()

    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines if " from seed " in line] == list(FAMILIES)
    assert lines[-1] == "In all, 19 schedules: 0 failed"


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"repeats"}))  # that has no undos
def test_an_undo_that_no_decision_asked_for_is_caught(family):
    with planted(GIVE_UP_WHEN_HELD):
        outcomes = (simulate(seed, family=FAMILIES[family]) for seed in range(1000))
        assert any(GIVE_UP_WHEN_HELD.shows_as in p for o in outcomes for p in o.problems)
