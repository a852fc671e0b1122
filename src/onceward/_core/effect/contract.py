"""What a tool promises about its provider."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Literal, Self

from pydantic_core import from_json, to_json

from ..errors import Invalid
from ..records.types import Json
from .limits import NONE, Limits

Basis = Literal["established", "assumed", "unknown"]

LONGEST = 100 * 365 * 86400.0
_PROPERTIES = (
    *("dedupes_for", "idempotent", "settles_in", "lookup", "void", "undo", "verify"),
    *("quote", "expires_in", "resource", "commutes", "visible"),
)


@dataclass(frozen=True)
class Contract:
    """Durations are seconds. An effect keeps the contract under which it was first sent."""

    tool: str
    timeout: float = 30.0
    wait: float = 60.0
    dedupes_for: float | None = None
    idempotent: bool = False
    read_only: bool = False
    settles_in: float | None = None
    lookup: bool = False
    retained_for: float | None = None
    void: bool = False
    complete: bool = False  # a hook carries out what is missing where only a part happened
    records: bool = False  # a hook lists the provider's records
    undo: "Contract | None" = None  # for a reservation, its cancel
    verify: bool = False  # of an undo: a hook tells whether the effect is really gone
    quote: bool = False
    expires_in: float | None = None  # makes it a reservation
    confirm: "Contract | None" = None
    resource: str | None = None  # as declared; each request has the name that it stands for
    commutes: str | None = None
    visible: bool = False
    approval: Literal["always", "by rule"] | None = None
    established: tuple[str, ...] = ()
    pause_after: int | None = 10  # so many unknown outcomes in a row pause the tool
    secret: tuple[str, ...] = ()  # the places in its arguments that are never shown
    needs_run: bool = False  # it is sent only while an agent's run is at its call
    # Those of today's code count, also for earlier effects, so they are not stored.
    limits: Limits = field(default=Limits(), compare=False, repr=False)

    def __post_init__(self) -> None:
        """An undo takes its tool's arguments, and a confirm has them under `args`."""
        for role, within in (("undo", ""), ("confirm", "args/")) if self.secret else ():
            if sequel := getattr(self, role):
                object.__setattr__(self, role, sequel.hiding(within + m for m in self.secret))

    def hiding(self, marks: Iterable[str]) -> Self:
        secret = tuple(dict.fromkeys((*self.secret, *marks)))
        return self if secret == self.secret else replace(self, secret=secret)

    def checked(self) -> Self:
        """Raises `Invalid` if the contract contradicts itself."""
        if problem := self._contradiction():
            raise Invalid(f"The contract of {self.tool} contradicts itself: {problem}.")
        return self

    def _contradiction(self) -> str | None:
        for name in ("timeout", "dedupes_for", "retained_for", "expires_in"):
            if getattr(self, name) == 0:
                return f"{name} must be more than zero"
        if self.read_only:
            for name in (*_PROPERTIES, "approval", "complete"):
                if name not in ("idempotent", "resource") and self._declares(name):
                    return f"a read_only tool changes nothing, so it cannot have {name}"
        if self.retained_for is not None and self.retained_for <= (self.settles_in or 0):
            return "retained_for must exceed settles_in, or no lookup could ever prove absence"
        if self.undo and (self.undo.read_only or self.undo.undo):
            return "an undo cannot be read_only, nor have an undo of its own"
        if self.confirm and self.expires_in is None:
            return "only a reservation is confirmed, so it needs expires_in"
        if self.commutes and not self.resource:
            return "commutes says who may share its resource, so it needs one"
        return None

    def _declares(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not False

    def basis(self) -> dict[str, Basis]:
        """How each property is known: tested, only declared, or not at all."""
        known: dict[str, Basis] = dict.fromkeys(_PROPERTIES, "unknown")
        for name in filter(self._declares, _PROPERTIES):
            known[name] = "established" if name in self.established else "assumed"
        return known

    def under(self, code: "Contract") -> "Contract":
        """What still holds for attempts made under this contract, now that the code says `code`.

        A promise withdrawn since is withdrawn for them too; one added since says nothing of them.
        The exceptions are a new lookup, which may find them, though never prove them absent, and
        a new way to complete them.
        """
        retentions = [c.retained_for for c in (self, code) if c.retained_for is not None]
        return replace(
            self,
            timeout=max(self.timeout, code.timeout),
            wait=min(self.wait, code.wait),
            idempotent=self.idempotent and code.idempotent,
            dedupes_for=None
            if self.dedupes_for is None or code.dedupes_for is None
            else min(self.dedupes_for, code.dedupes_for),
            settles_in=None
            if self.settles_in is None or code.settles_in is None
            else max(self.settles_in, code.settles_in),
            lookup=self.lookup or code.lookup,
            complete=self.complete or code.complete,
            retained_for=0.0 if code.lookup and not self.lookup else min(retentions, default=None),
        ).hiding(code.secret)

    @cached_property
    def stored(self) -> dict[str, Json]:
        """The stored form. It leaves out defaults, which therefore can never change."""
        body = {
            term.name: value
            for term in fields(self)
            if term.compare and (value := getattr(self, term.name)) != term.default
        }
        return body | {name: body[name].stored for name in ("undo", "confirm") if name in body}

    @staticmethod
    def read(stored: dict[str, Json]) -> "Contract":
        return _read(to_json(stored))


POST = Contract("onceward:send", dedupes_for=LONGEST, limits=NONE)  # sends a workflow's messages
SIGNAL = Contract("onceward:signal", dedupes_for=LONGEST, limits=NONE)  # and its signals
START = Contract("onceward:start", dedupes_for=LONGEST, limits=NONE)  # and starts other workflows
ASK = Contract("onceward:ask", dedupes_for=LONGEST, limits=NONE)  # and asks, before its commit
BUILT_IN = {one.tool: one for one in (POST, SIGNAL, START, ASK)}  # their provider is the ledger

BUILT_IN_PREFIX = "onceward:"  # which no tool of a user's can have
_APPLY = "onceward:apply-"


def applying(site: str) -> Contract:
    """Puts a workspace's changes into the real folder, on one host. Its journal deduplicates."""
    undo = Contract(f"onceward:revert-{site}", dedupes_for=LONGEST, pause_after=None, limits=NONE)
    return replace(undo, tool=_APPLY + site, undo=undo)


def is_apply(tool: str) -> bool:
    return tool.startswith(_APPLY)


@lru_cache(maxsize=1024)
def _read(text: bytes) -> Contract:
    """A tool's effects nearly all have one contract, so they share one object."""
    stored = from_json(text)
    inner = {name: Contract.read(stored[name]) for name in ("undo", "confirm") if name in stored}
    lists = {name: tuple(stored.get(name, ())) for name in ("established", "secret")}
    return Contract(**stored | inner | lists)


def seconds(name: str, duration: float | timedelta) -> float:
    """A duration given as seconds or a timedelta."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise Invalid(f"{name} must be seconds or a timedelta, not {duration!r}.")
    if not (math.isfinite(value) and 0 <= value <= LONGEST):
        raise Invalid(f"{name} must lie between zero and a hundred years, not {duration!r}.")
    return float(value)
