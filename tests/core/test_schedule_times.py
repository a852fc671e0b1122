"""Which times a schedule has, also when the clocks change."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

import onceward as ow
from onceward._core.workflow.schedule import latest_time, next_time

BERLIN = ZoneInfo("Europe/Berlin")


def polled(expression, start, hours):
    """What is run by a worker that looks every five minutes."""
    cron, last, runs = ow.Cron(expression, BERLIN), datetime.fromisoformat(start).timestamp(), []
    for now in range(int(last), int(last) + hours * 3600, 300):
        if time := latest_time(cron, last, now):
            runs.append(f"{datetime.fromtimestamp(last := time, BERLIN):%d %H:%M%z}")
    return runs


def test_a_time_that_is_skipped_runs_once_the_clocks_have_changed():
    runs = polled("30 2 * * *", "2027-03-27T00:00+01:00", 60)
    assert runs == ["27 02:30+0100", "28 03:00+0200", "29 02:30+0200"]


def test_a_time_that_comes_twice_runs_once():
    runs = polled("30 2 * * *", "2027-10-30T00:00+02:00", 60)
    assert runs == ["30 02:30+0200", "31 02:30+0200", "01 02:30+0100"]


def test_a_schedule_for_every_hour_keeps_its_pace():
    runs = polled("30 * * * *", "2027-10-31T01:00+02:00", 4)
    assert runs == ["31 01:30+0200", "31 02:30+0200", "31 02:30+0100", "31 03:30+0100"]


def test_of_missed_times_only_the_last_is_run():
    year = 365 * 86400
    assert latest_time(ow.Cron("* * * * * *"), year, 50 * year + 0.5) == 50 * year
    assert latest_time(ow.Cron("0 0 1 1 *"), year, 2 * year - 1) is None
    assert next_time(ow.Cron("  0\t0 1  JAN * "), year) == 2 * year


@pytest.mark.parametrize(
    ("given", "told"),
    [
        (("every day",), "no cron expression"),
        (("0 25 * * *",), "Bad hour"),
        (("0 0 30 2 *",), "no cron expression"),
        ((60,), "must be a cron expression"),
        (("0 9 * * *", "Berlin"), "no time zone"),
        (("0 9 * * *", "../etc"), "no time zone"),
    ],
)
def test_a_schedule_that_cannot_be_kept_is_refused(given, told):
    with pytest.raises(ow.Invalid, match=told):
        ow.Cron(*given)
