"""The verdicts behind `onceward explain`, against what happens in schedules."""

from dataclasses import replace
from functools import partial
from random import Random

import pytest
from support.guarantee_cases import CASES

from onceward._core.isolation import guarantees, recourse
from onceward._core.isolation.guarantees import BY_HOLDING, EXCLUDED, NOT_EXCLUDED
from simulator.isolation import promises
from simulator.plan import SETTLES_IN, TIMEOUT
from simulator.planting import Bug, always, assert_caught, planted
from simulator.world import simulate

ANOMALIES = [f"A{n}" for n in range(1, 9)]


def play(seed):
    return simulate(seed, family=promises.World)


def test_what_is_excluded_never_occurs():
    outcomes = [play(seed) for seed in range(200)]

    assert [str(outcome) for outcome in outcomes if outcome.problems] == []
    met = {name for outcome in outcomes for name in outcome.met}
    assert {f"{anomaly} {EXCLUDED}" for anomaly in ANOMALIES} <= met
    assert {f"{anomaly} {BY_HOLDING}" for anomaly in ANOMALIES if anomaly != "A6"} <= met


@pytest.mark.parametrize("seed", [14407, 16429], ids=["a short window", "a confirm"])
def test_a_verdict_names_that_no_person_aborts_the_release(seed):
    class Retimed(promises.World):
        """One plan, whose release a person aborts under some timings."""

        make_plan = staticmethod(lambda *_: promises.plan(seed, Random(seed)))

    unnamed = Bug("", {guarantees._whole_release: always(())})

    assert_caught(unnamed, partial(simulate, family=Retimed), range(300, 1300))


WRONG_VERDICTS = {
    "no doubt needs a person": Bug("stuck", {recourse.doubt: always(None)}),
    "nothing is exposed": Bug("A8", {guarantees._exposed: always(False)}),
    "no call is premature": Bug("A5", {guarantees._premature: always(())}),
}


@pytest.mark.parametrize("name", WRONG_VERDICTS)
def test_a_verdict_that_promises_too_much_is_caught(name):
    bug = WRONG_VERDICTS[name]

    with planted(bug):
        problems = (problem for seed in range(1000) for problem in play(seed).problems)
        assert any(problem.startswith(bug.shows_as) for problem in problems)


def in_simulated_time(contract):
    if contract is None:
        return None
    scale = TIMEOUT / contract.timeout
    settles_in = contract.settles_in and SETTLES_IN
    return replace(
        contract,
        timeout=TIMEOUT,
        wait=contract.wait * scale,
        dedupes_for=contract.dedupes_for and contract.dedupes_for * scale,
        retained_for=contract.retained_for and contract.retained_for * scale + settles_in,
        expires_in=contract.expires_in and contract.expires_in * scale,
        settles_in=settles_in,
        undo=in_simulated_time(contract.undo),
        confirm=in_simulated_time(contract.confirm),
    )


@pytest.mark.parametrize(
    "case", [case for case in CASES if NOT_EXCLUDED in case.verdicts.values()], ids=lambda c: c.name
)
def test_a_schedule_shows_each_anomaly_that_is_not_excluded(case):
    contracts = [in_simulated_time(contract) for contract, _ in case.tools]
    unshown = {f"{a} found" for a, verdict in case.verdicts.items() if verdict == NOT_EXCLUDED}

    class World(promises.World):
        def make_plan(self, _, random):
            made = promises.plan_for(contracts, case.policy, random)
            assert {name: found.verdict for name, found in made.verdicts.items()} == case.verdicts
            return made

    for seed in range(500):
        outcome = simulate(seed, family=World)
        assert outcome.problems == [], seed
        if not (unshown := unshown - outcome.met):
            break

    assert unshown == set()
