"""A workflow's schedule: its times, and which of them is to be run."""

import math
from dataclasses import dataclass
from datetime import datetime
from typing import ClassVar
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from ..errors import Invalid
from ..records.identity import shorten
from ..records.plain import Changes, Plain
from ..records.types import Fact, Json, Record

SCHEDULE = "schedule"  # starts the name of its stream
LONGEST = 200


@dataclass(frozen=True)
class Cron:
    """A cron expression, of five fields or of six with the seconds first, in an IANA time zone."""

    expression: str
    timezone: str = "UTC"

    def __post_init__(self) -> None:
        if not (isinstance(self.expression, str) and len(self.expression) <= LONGEST):
            raise Invalid(f"A schedule must be a cron expression of up to {LONGEST} characters.")
        object.__setattr__(self, "expression", " ".join(self.expression.split()))
        object.__setattr__(self, "timezone", str(self.timezone))  # as of a ZoneInfo
        try:
            ZoneInfo(self.timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            zone = shorten(self.timezone, 60)
            raise Invalid(f"{zone!r} is no time zone. Give one such as 'Europe/Berlin'.") from None
        try:
            if self._after(0.0) == math.inf:
                raise CronSimError("It never comes")
        except CronSimError as error:
            raise Invalid(
                f"The schedule {self.expression!r} is no cron expression: {error}. Its fields are "
                "minute, hour, day of the month, month and day of the week, as in '0 9 * * MON'."
            ) from None

    def __str__(self) -> str:
        return f"{self.expression} ({self.timezone})"

    def _after(self, time: float) -> float:
        """Its first time after that. In an hour that comes twice, the library may go back."""
        times = CronSim(self.expression, datetime.fromtimestamp(time, ZoneInfo(self.timezone)))
        return next((at for one in times if (at := one.timestamp()) > time), math.inf)


def next_time(cron: Cron, after: float) -> float:
    return cron._after(after)


def latest_time(cron: Cron, after: float, now: float) -> float | None:
    """Its last time in that stretch. Of those that were missed, only this one is run."""
    back = 1.0
    while (time := next_time(cron, max(after, now - back))) > now:
        if now - back <= after:
            return None
        back *= 4
    while (following := next_time(cron, time)) <= now:
        time = following
    return time


class Schedule(Plain):
    """How far a workflow's schedule has been run. Its last record says it all."""

    cron = ""
    since = 0.0  # from when that one has applied
    last = 0.0  # the time of the latest run, under any

    def _on_scheduled(self, body: dict[str, Json], fact: Fact) -> None:
        self.cron, self.since, self.last = body["cron"], body["since"], body["last"]

    CHANGES: ClassVar[Changes] = {"scheduled": _on_scheduled}

    def start_of(self, cron: Cron, declared: float) -> float:
        """Only later times are run. A schedule that is new or changed has missed none."""
        return max(self.last, self.since if self.cron == str(cron) else declared)

    def record(self, cron: Cron, declared: float, last: float | None = None) -> Record:
        body = {"cron": str(cron), "since": self.start_of(cron, declared)}
        return Record("scheduled", "", body | {"last": last or self.last})


def schedule_stream(app: str, workflow: str) -> str:
    return f"{SCHEDULE}:{app}:{workflow}"
