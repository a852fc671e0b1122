"""The part of `onceward chaos` that puts the ledger back, and its control."""

import tempfile

import pytest

from onceward._lab.chaos.restores import Restore
from onceward._lab.chaos.run import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture(autouse=True)
def short_paths(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield


def test_a_hidden_recovery_is_noticed_and_a_restart_is_not_taken_for_one():
    report = run(2, list(Restore).index(Restore.HIDDEN), parts=["restores"])

    assert report["failures"] == []
    hidden, restart = (report["restores"][fault] for fault in (Restore.HIDDEN, Restore.RESTART))
    assert hidden["effects_forgotten"] and hidden["quarantines"] == 1
    assert (restart["injected"], restart["quarantines"]) == (1, 0)


def test_the_same_recovery_causes_duplicates_if_it_takes_the_witness_back_too():
    report = run(1, list(Restore).index(Restore.HIDDEN), parts=["restores"], guarded=False)

    assert report["restores"][Restore.HIDDEN]["duplicates"] and not report["ok"]
