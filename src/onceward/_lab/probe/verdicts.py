"""How a check ends. One that returns has established its property, and gives the evidence."""

from typing import Literal, NamedTuple

from ..._core.records.identity import canonical, shorten
from ..._core.records.types import Json

Verdict = Literal["established", "refuted", "not tested"]


class Refuted(Exception):
    """The sandbox did what the contract rules out."""


class Untested(Exception):
    """The trial proves nothing either way."""


class Stopped(Untested):
    """Nor can any later one."""


class Finding(NamedTuple):
    tool: str
    property: str  # one of an undo, a confirm or a cancel is named like undo.lookup
    verdict: Verdict
    evidence: str

    def cannot_show(self) -> str | None:
        return _LIMITS.get(self.property.rpartition(".")[2])


_LIMITS = {
    "observation": "an effect that the observation does not measure, or that lands after it",
    "dedupes_for": "the length of the window, that ids outlast a restart, or a rarer race",
    "idempotent": "that a repeat is harmless after somebody else's write",
    "settles_in": "how late a request can land",
    "lookup": "for how long an effect can be found, or how far the lookup lags under load",
    "void": "that an id stays barred for good, or a rarer race",
    "undo": "that it works later on, after somebody else's change, or on what outsiders saw",
    "cancel": "for how long a reservation lasts, or that it then lapses",
    "confirm": "that a reservation can be confirmed until it expires",
    "quote": "that the quote is right",
}


def shown(value: Json) -> str:
    return shorten(canonical(value), 120)


def went(*values: Json) -> str:
    return "the observation went " + " -> ".join(map(shown, values))
