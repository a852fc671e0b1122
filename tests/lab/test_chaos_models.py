"""Models behind the gateway and an adapter make no write twice, and with plain retries they do."""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec

import pytest
from typer.testing import CliRunner

from onceward._cli import cli
from onceward._core.errors import Misconfigured
from onceward._lab.chaos import parts
from onceward._lab.chaos.judge import Result
from onceward._lab.chaos.models import verdict
from onceward._lab.chaos.models.model import Belief, Model, Reply
from onceward._lab.chaos.models.plan import DOORS, Habit, Task, Write
from onceward._lab.chaos.models.shop import Request
from onceward._lab.chaos.run import run


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_no_door_shows_a_duplicate_or_a_false_success():
    options = ["--only", "gateway", "--only", "adapter", "--cycles", "1", "--json"]
    command = [sys.executable, "-m", "onceward", "chaos", *options]
    done = subprocess.run(command, capture_output=True, text=True)

    report = json.loads(done.stdout)
    assert (report["failures"], done.returncode) == ([], 0)
    doors = report["models"]["doors"].values()
    assert all(door["made"] > door["writes"] * 0.75 for door in doors)
    assert all(any(door[name] for door in doors) for name in verdict.SHARES)
    assert sum(report["models"]["faults"].values()) > 24


@pytest.mark.slow
def test_the_same_models_with_plain_retries_make_duplicates(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    report = run(1, 1, parts=["gateway", "adapter"], plain=True)

    assert all(door["duplicates"] for door in report["models"]["doors"].values())
    assert not report["ok"]


@pytest.mark.parametrize(
    ("made", "told", "violations"),
    [
        (["receipt-0"], [{"receipt-0"}], []),
        ([None], [None], []),
        (["receipt-0", "receipt-1"], [{"receipt-1"}], ["duplicates"]),
        ([None], [set()], ["false_successes"]),
        (["receipt-0"], [{"receipt-9"}], ["false_successes"]),
        (["receipt-0", "receipt-1"], [{"receipt-0"}, {"receipt-0"}], ["false_successes"]),
        (["receipt-0"], [{"receipt-0"}, set()], ["false_successes", "never_sent"]),
        ([], [None], ["never_sent"]),
    ],
)
def test_only_the_providers_record_counts(made, told, violations):
    beliefs = {
        Write("mail", "order-7", again=n > 0): Belief(receipts is not None, receipts or set())
        for n, receipts in enumerate(told)
    }
    requests = [Request("mail order-7", "", None, receipt) for receipt in made]
    verdict.judge(result := Result(0), DOORS[0], beliefs, requests)

    assert [n for n in verdict.VIOLATIONS if result.counts[f"models/{DOORS[0]}/{n}"]] == violations
    assert len(result.problems) == len(violations)


async def test_a_model_heeds_what_is_said_of_its_own_write_among_others():
    class TurnsBack:
        async def begin(self, task):
            pass

        async def call(self, call, write):
            facts = (f"An earlier call of ship, with order-{n}, has succeeded." for n in (6, 7))
            return Reply(" ".join(["If it is for something else, make it again.", *facts]))

    write = Write("ship", "order-7")
    model = Model(Task("a0", Habit.REWORDS, False, [write]), TurnsBack(), None)
    await model.work()

    assert (model.beliefs[write].done, model.beliefs[write].calls) == (True, 1)


def test_a_part_whose_extra_is_missing_is_skipped_unless_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(parts, "find_spec", lambda name: name != "mcp" and find_spec(name))
    monkeypatch.setattr("signal.signal", lambda *_: None)

    report = run(0, 1, parts=parts.PARTS)
    assert report["parts"] == ["workflows", "waits", "restores", "remote", "adapter"]
    assert " 'mcp<" in report["skipped"]["gateway"]
    with pytest.raises(Misconfigured, match=r"pip install .* 'mcp<"):
        CliRunner().invoke(cli, ["chaos", "--only", "gateway"], catch_exceptions=False)
