"""Each example as a process, judged by the command that it prints."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.paths import ROOT

EXAMPLES = ROOT / "examples"

# With protection: all that happens in the world, in any order. Without: what the checker finds.
CASES = {
    "budget": (["a hotel in Lisbon is reserved at 700", "the hotel is released"], ["A4", "A5"]),
    "offer_letter": ([], ["A4", "A5"]),
    "invitations": (
        [
            "the Attic is reserved",
            "the Attic is released",
            "the Garden Room is reserved",
            "the Garden Room is booked",
            "everyone is invited to the Garden Room",
        ],
        ["A6"],
    ),
    "publishing": (None, ["A7"]),
    "supplier": ([], ["A8"]),
}
ENDINGS = {
    "budget": "1,600 is over the budget of 1,500",
    "offer_letter": "finance denied it",
    "invitations": "The meeting is in the Garden Room",
    "publishing": "3 of its 3 pages",
    "supplier": "funds are spent",
}


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def play(name, *flags):
    command = [sys.executable, EXAMPLES / f"{name}.py", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    errors = [line for line in done.stderr.splitlines() if not line.startswith(("Held", "Residue"))]
    assert (done.returncode, errors) == (0, [])
    return done.stdout


def verdicts(output):
    command = f"set -o pipefail; {output.splitlines()[-1]} --json"
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert done.returncode == bool(report["findings"]), done.stderr
    assert "cannot tell" not in report["verdicts"].values()
    return report["verdicts"]


@pytest.mark.parametrize("name", CASES)
def test_with_protection_no_anomaly_is_found(ledger, tmp_path, name):
    world, anomalies = CASES[name]

    output = play(name)

    judged = verdicts(output)
    assert "found" not in judged.values()
    assert {judged[anomaly] for anomaly in anomalies} == {"none"}
    assert ENDINGS[name] in output
    (record,) = tmp_path.glob("example-*.jsonl")
    happened = filter(
        None, (json.loads(line).get("what") for line in record.read_text().splitlines())
    )
    assert world is None or sorted(happened) == sorted(world)


@pytest.mark.parametrize("name", CASES)
def test_without_protection_the_anomaly_shows(ledger, name):
    judged = verdicts(play(name, "--unprotected"))

    assert [anomaly for anomaly in judged if judged[anomaly] == "found"] == CASES[name][1]


def test_three_checks_each_veto_one_flow_and_let_the_fourth_pass(ledger):
    assert play("vetoes").splitlines() == [
        "leak:",
        "  the check no_secret_in_mail vetoed the commit: the mail to vendor@example.com carries "
        "a part of the settings",
        "  the folder has 10 files",
        "purge:",
        "  the check few_deletions vetoed the commit: it deletes 10 files",
        "  the folder has 10 files",
        "splurge:",
        "  a server is rented for 60",
        "  the server for 60 is returned",
        "  the check within_budget vetoed the commit: it spends 130, of a budget of 100",
        "  the folder has 10 files",
        "behave:",
        "  mail to team@example.com: One old note is gone.",
        "  the folder has 9 files",
    ]


def test_an_example_needs_no_set_up_and_can_be_repeated():
    first, second = play("budget"), play("budget")

    assert first.splitlines()[:-1] == second.splitlines()[:-1]
    assert "the hotel is released" in second
