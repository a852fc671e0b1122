"""What keeps effects from being sent across the whole ledger: a quarantine, and paused tools."""

import math
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from ..records.plain import Changes, Plain
from ..records.types import Fact, Impossible, Json, Now, Record

BRAKES = "brakes"  # the name of their stream

FIRST_REST = 5.0
LONGEST_REST = 600.0


class Quarantine(NamedTuple):
    """The ledger may have lost what was recorded between `since` and `began`."""

    began: float
    since: float
    until: float  # no call that a lost record allowed can have started later
    cause: str
    by: str | None  # None if a worker noticed it
    server: str  # that it was noticed on, so that all who notice it mean one quarantine
    marked: bool = False  # every effect that was under way at `since` has been suspected
    released: tuple[str, ...] = ()  # tools


class Release(NamedTuple):
    holds_from: float  # for the workflows that begin after this
    tools: tuple[str, ...]  # or all


class Pause(NamedTuple):
    since: float
    unknowns: int  # in a row, which caused it
    trial_at: float  # when one more effect may be sent, to see whether the provider is back


class Brakes(Plain):
    quarantine: Quarantine | None = None
    latest: Quarantine | None = None  # whether or not it has been released
    releases: tuple[Release, ...] = ()  # of that one
    paused: Mapping[tuple[str, str], Pause] = {}  # by app and tool

    def over(self, begun: float) -> Quarantine | None:
        """A workflow that is older than a release may still come to ask for a lost effect."""
        releases = [release.tools for release in self.releases if release.holds_from <= begun]
        if not (self.latest and all(releases)):
            return None
        return self.latest._replace(released=sum(releases, ()))

    def _on_quarantined(self, body: dict[str, Json], fact: Fact) -> None:
        since = min(body["since"], self.quarantine.since) if self.quarantine else body["since"]
        said = (body["until"], body["cause"], body.get("by"), body["server"])
        self.quarantine = self.latest = Quarantine(fact.at, since, *said)
        self.releases = ()

    def _on_marked(self, body: dict[str, Json], fact: Fact) -> None:
        if self.quarantine is None:
            raise Impossible("a change to a quarantine, though there is none")
        self.quarantine = self.latest = self.quarantine._replace(marked=True)

    def _on_released(self, body: dict[str, Json], fact: Fact) -> None:
        self.releases += (Release(0.0 if body["nothing_lost"] else fact.at, tuple(body["tools"])),)
        self.quarantine = self.over(math.inf)

    def _on_paused(self, body: dict[str, Json], fact: Fact) -> None:
        tool = (body["app"], body["tool"])
        pause = self.paused.get(tool) or Pause(fact.at, body["unknowns"], 0.0)
        self.paused = {**self.paused, tool: pause._replace(trial_at=body["trial_at"])}

    def _on_resumed(self, body: dict[str, Json], fact: Fact) -> None:
        tool = (body["app"], body["tool"])
        self.paused = {other: pause for other, pause in self.paused.items() if other != tool}

    CHANGES: ClassVar[Changes] = {
        "quarantined": _on_quarantined,
        "marked": _on_marked,
        "released": _on_released,
        "paused": _on_paused,
        "resumed": _on_resumed,
    }


def paused(app: str, tool: str, pause: Pause, now: Now, timeout: float = 0.0) -> Record:
    """Begins a pause, or goes on with it after a trial that lasts up to `timeout`.

    Each trial can leave one more hold, so the rest is as long as the pause has been.
    """
    rest = min(max(now.earliest - pause.since, FIRST_REST), LONGEST_REST)
    body = {"unknowns": pause.unknowns, "trial_at": now.earliest + max(rest, timeout)}
    return Record("paused", "", {"app": app, "tool": tool, **body})


def resumed(app: str, tool: str, by: str | None) -> Record:
    return Record("resumed", "", {"app": app, "tool": tool, "by": by})
