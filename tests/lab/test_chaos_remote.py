"""The part of `onceward chaos` that strikes remote agents, and that it can fail."""

import itertools
import tempfile
from datetime import UTC, datetime

import pytest
from support.typescript import install

from onceward._core.errors import Misconfigured
from onceward._core.safety.holds import Hold
from onceward._lab.chaos import parts, terms
from onceward._lab.chaos.judge import Result
from onceward._lab.chaos.outcomes import Truth
from onceward._lab.chaos.plan import Call, Records
from onceward._lab.chaos.provider import Provider, Request
from onceward._lab.chaos.remote import plan, verdict
from onceward._lab.chaos.remote.blows import Dealt
from onceward._lab.chaos.remote.plan import Blow
from onceward._lab.chaos.run import run
from onceward._lab.chaos.script import Order

CALL = Order("7", terms.BLACK_BOX, plan.KEYED, ("charge",), "", 0.0, (0,))
TOOL = terms.tool(CALL.kind, "charge")
UNKNOWN = Hold("e-1", "unknown", TOOL, "", "", (), datetime.now(UTC), {"order": CALL.id})
AGENT, DEAD_AGENT = 1, 2


@pytest.fixture
def short_paths(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield


@pytest.fixture
def package(tmp_path_factory):
    return parts.typescript(install(tmp_path_factory) / "node_modules" / "onceward")


def cycle(blow, language, package, **controls):
    draws = (plan.draw(seed, plan.LANGUAGES) for seed in itertools.count())
    wanted = blow, language, terms.LOOKUP
    seed = next(d.script.seed for d in draws if (d.blow, d.language, d.ambushed) == wanted)
    report = run(1, seed, parts=["remote"], typescript=package, **controls)
    assert report["remote"]["agents"][language] == 1, report["failures"]
    return report


def judged(said, holds=(), unheld=()):
    """The problems of one call, which the provider has carried out with the receipt 1."""
    provider = Provider(terms.TERMS)
    provider.send(0.0, Request(TOOL, "e-1", CALL.id))
    calls = [Call("send", TOOL, "e-1", CALL.id, AGENT, 0.0, status="done")]
    script = plan.draw(0, plan.LANGUAGES).script
    truth = Truth(script, Records(provider.events, calls, {}, 0.0), {}, ())
    facts = verdict.Facts(truth, {}, [*holds], {*unheld}, {AGENT: {}} | said, {AGENT}, set())
    verdict.judge(result := Result(0), [CALL], facts, Dealt(Blow.KILLED, 0.0, [DEAD_AGENT]))
    return " ".join(result.problems)


def test_a_caller_must_be_told_what_the_provider_has_done():
    assert not judged({AGENT: {CALL.id: [1]}})
    assert "its caller was given [2]" in judged({AGENT: {CALL.id: [2]}})
    assert "told of a refusal" in judged({AGENT: {CALL.id: "refused"}})
    assert "is stuck" in judged({})
    assert "has not ended" in judged({AGENT: {CALL.id: [1]}}, unheld=["e-2"])


def test_a_hold_is_excused_only_if_its_proof_has_died_with_an_agent():
    proof = {f"got {CALL.operation('charge')}": 1}

    assert not judged({DEAD_AGENT: proof}, [UNKNOWN])
    assert "is stuck" in judged({AGENT: proof}, [UNKNOWN])


def test_a_call_may_be_held_after_another_under_its_key_was_refused():
    order = CALL._replace(callers=(0, 1))
    calls = [
        Call("send", TOOL, "e-0", CALL.id, AGENT, 0.0, status="declined"),
        Call("send", TOOL, "e-1", CALL.id, AGENT, 0.0, status="error"),
    ]
    truth = Truth(plan.draw(0, plan.LANGUAGES).script, Records([], calls, {}, 0.0), {}, ())

    def outcome(holds):
        said = {AGENT: {CALL.id: "refused"}}
        return verdict.Facts(truth, {}, holds, set(), said, {AGENT}, set()).outcome(order)

    assert (outcome([UNKNOWN]), outcome([])) == ("held", "stuck")


def test_a_folder_with_no_built_package_is_refused(tmp_path):
    with pytest.raises(Misconfigured, match=r"index\.js"):
        parts.typescript(tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.usefixtures("short_paths")
@pytest.mark.parametrize("language", plan.LANGUAGES)
class TestAnAgentThatIsFrozenWithAnOrder:
    def test_does_not_start_it(self, language, package):
        report = cycle(Blow.FROZEN_WITH_ORDER, language, package)

        assert report["failures"] == []
        assert report["remote"]["faults"][Blow.FROZEN_WITH_ORDER]["in_flight"] == 1
        assert report["remote"]["effects"]

    def test_fails_the_cycle_if_it_ignores_how_late_it_is(self, language, package):
        report = cycle(Blow.FROZEN_WITH_ORDER, language, package, guarded=False)

        assert report["remote"]["violations"]["late_start"] and not report["ok"]
        assert report["remote"]["anomalies"]["A1"]
