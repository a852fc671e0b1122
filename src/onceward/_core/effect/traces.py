"""The parts of what is known of an effect: its attempts, and what others have said of it."""

import math
from typing import NamedTuple

from ..records.types import Json


class Attempt(NamedTuple):
    """One try at sending an effect."""

    number: int
    round: int
    epoch: int
    started: float
    until: float  # by this time its timeout has passed, however late it began
    seen: str | None = None  # as in a reply; None in flight
    seen_at: float = 0.0
    ended: float | None = None  # None while the call itself still runs
    note: str = ""
    retry_after: float = 0.0
    proof: str | None = None  # what closed an unknown: absent, void, denied, stored or found
    idle: bool = False  # in flight, but between two requests, while its caller is asked something

    @property
    def open(self) -> bool:
        """Whether it may have taken effect, or may yet, without our knowing."""
        return self.proof is None and self.seen in (None, "unknown", "pending", "partial")

    @property
    def erred(self) -> bool:
        """Whether it ended in an error of the tool's own, which does not say what had happened."""
        return self.seen == "uncertain" and self.proof is None

    @property
    def may_have_acted(self) -> bool:
        return self.open or self.seen == "confirmed" or self.proof == "found" or self.erred

    @property
    def ruled_out(self) -> bool:
        return self.proof not in (None, "found")


class Look(NamedTuple):
    """The latest answer from a lookup, a void or a verify."""

    hook: str
    seen: str
    began: float
    at: float
    after: int  # the number of attempts made before it
    note: str


class Report(NamedTuple):
    """What a message from outside said of the id that was sent in one round."""

    message: str
    producer: str
    round: int
    seen: str  # confirmed, refused or partial
    result: Json
    note: str
    at: float
    after: int  # the number of attempts made before it


class Approval(NamedTuple):
    """A person's consent, which an effect needs before it is sent."""

    reason: str
    fixed: tuple[str, ...]  # arguments that cannot be corrected
    by: str | None = None
    until: float = math.inf
    replaced: Json = None  # the arguments first asked for, if they were corrected
    askers: tuple[str, ...] = ()  # who had asked for those
    corrected_by: str | None = None
    checked_in: str | None = None  # a workflow whose checks have passed these very arguments
    at: float = 0.0  # when it was given


class Suspicion(NamedTuple):
    """The ledger may have lost records of an effect, and what a survey has shown since."""

    began: float  # as in its `Quarantine`, and so are the next two
    since: float
    until: float
    blind: bool  # no lookup can tell it from a lost one
    # Still open: absent or unknown; found or unproved, for a person to judge. Or else clear.
    seen: str = ""
    note: str = ""
    asked_at: float = 0.0
    at: float = 0.0
