"""The demo, run as a newcomer would."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.waiting import until

from onceward._lab.demo import faults
from onceward._lab.demo.provider import Provider
from onceward._lab.demo.tally import tally

ONCEWARD = str(Path(sys.executable).with_name("onceward"))


def onceward(*arguments):
    done = subprocess.run([ONCEWARD, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done
    return done


def report(*arguments):
    return json.loads(onceward(*arguments, "--json").stdout)


def processes():
    """Those that this test caused: the database's too, though they are nobody's children."""
    home, found = os.environ["ONCEWARD_HOME"], []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            ours = process.environ().get("ONCEWARD_HOME") == home
            if (ours or home in " ".join(process.cmdline())) and process.pid != os.getpid():
                found.append(process)
    return found


def test_the_demo_shows_the_difference_and_its_command_works(ledger, tmp_path):
    """The user has a ledger and a key of their own set, and the demo keeps out of both."""
    done = onceward("demo")
    assert processes() == []

    lines = done.stdout.splitlines()
    for label in ("Duplicate effects", "Effects missing", "Effects left standing"):
        (row,) = (line for line in lines if label in line)
        plain, ours = map(int, row.split()[-2:])
        assert plain > 0 and ours == 0
    assert done.stderr.count("SIGKILL") == 2
    *text, command = lines
    assert "1 hold for a person" in text
    assert max(map(len, text)) <= 80

    elsewhere = {**os.environ, "ONCEWARD_HOME": str(tmp_path / "elsewhere")}
    pasted = subprocess.run(command, shell=True, env=elsewhere, capture_output=True, text=True)
    assert pasted.returncode == 0, pasted
    assert "send_email" in pasted.stdout and "happened" in pasted.stdout
    assert ledger.sql("SELECT count(*) FROM onceward.log") == [(0,)]


@pytest.mark.timeout(240)
@pytest.mark.slow
async def test_ctrl_c_leaves_no_process_and_the_next_run_finishes_what_is_left():
    with subprocess.Popen(
        [ONCEWARD, "demo", "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as first:
        try:
            kills = (line for line in first.stderr if "SIGKILL" in line)
            next(kills)
            first.send_signal(signal.SIGSTOP)  # or it may be over before its rival has started
            rival = subprocess.run([ONCEWARD, "demo"], capture_output=True, text=True)
            first.send_signal(signal.SIGCONT)
            next(kills)
            await until(lambda: any("demo.worker" in " ".join(p.cmdline()) for p in processes()))
        finally:
            os.killpg(first.pid, signal.SIGINT)
        output, errors = first.communicate()
    assert (first.returncode, output) == (130, "") and "Traceback" not in errors
    assert processes() == []
    assert rival.returncode == 1 and "Another demo is running" in rival.stderr

    second = report("demo", "--seed", "2")

    (hold,) = second["holds"]
    plain, ours = second["plain"], second["onceward"]
    assert second["ok"] and (hold["tool"], hold["happened"]) == ("send_email", True)
    assert (ours["booked"], ours["gave_up"], ours["held"]) == (faults.ORDERS - 3, 2, 1)
    assert plain["faults"] == ours["faults"] and len(ours["faults"]) == 4
    assert plain["killed_in_flight"] == ours["killed_in_flight"] == faults.IN_FLIGHT
    listed = report("list", "--limit", "1000")
    assert len({row["app"] for row in listed}) == 2
    unfinished = [row for row in listed if row["state"] not in ("committed", "aborted")]
    assert [row["id"] for row in unfinished] == hold["workflow_ids"]


def test_the_count_comes_from_the_providers_records():
    provider = Provider({})
    for action in ("reserve", "charge", "email"):
        provider.post(action, "sound", action, 0)
    provider.post("charge", "sound", "charge", 0)
    _, released = provider.post("reserve", "undone", None, 0)
    provider.post("release", "undone", None, released["number"])
    outcomes = {"sound": "booked", "undone": "gave_up"}
    assert tally(outcomes, provider.records(), {}, 0).clean

    provider.post("email", "sound", "email", 0)
    provider.post("reserve", "unpaid", None, 0)
    provider.post("charge", "undone", None, 0)
    found = tally({**outcomes, "unpaid": "booked"}, provider.records(), {}, 0)
    assert (found.duplicates, found.missing, found.left_standing, found.clean) == (1, 2, 1, False)
