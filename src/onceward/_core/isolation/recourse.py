"""Whether a contract lets workers end every doubt about an effect, and on what that rests.

`steps` decides for one effect at one moment. This says where its decisions can lead, for all.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..effect.contract import Basis, Contract
from ..effect.steps import BACKOFF

# An undo or a confirm is "promised": its provider has undertaken to accept it.
Standing = Literal["wanted", "abandoned", "promised"]

_PROOF = "a void, dedupes_for, or a lookup with settles_in"
_MEANINGS = {
    "dedupes_for": "its provider carries out one id only once, however late, and stores refusals",
    "idempotent": "a repeat is harmless",
    "lookup": "its lookup finds whatever has happened",
    "settles_in": "no request lands later than declared",
    "void": "its void bars an id for good",
    "undo": "its undo is accepted, and neutralizes it",
    "verify": "an undo that does not work is noticed each time, and named as residue",
    "expires_in": "it binds its provider until it expires, and commits nobody before its confirm",
    "resource": "it names all that the tool contends for",
    "commutes": "the order within its group does not matter",
}


@dataclass(frozen=True)
class Ground:
    """A property of a contract, or a condition beyond it, on which a verdict rests."""

    tool: str
    name: str
    basis: Basis
    meaning: str


class Gap(NamedTuple):
    """How only a person can come to end a doubt, and what would close that gap."""

    why: str
    missing: str


def declared(contract: Contract, *names: str) -> Iterator[Ground]:
    known = contract.basis()
    for name in names:
        if known[name] != "unknown":
            yield Ground(contract.tool, name, known[name], _MEANINGS[name])


def assumed(contract: Contract, name: str, meaning: str) -> Ground:
    return Ground(contract.tool, name, "assumed", meaning)


def longest_outage(contract: Contract, standing: Standing) -> float:
    """How long provider or workers may be away, with proof still to be had. Zero if never sure."""
    if contract.void:
        return math.inf
    outages = [0.0]
    if contract.lookup and contract.settles_in is not None:
        outages.append(_within(contract, contract.retained_for or math.inf))
    if standing != "abandoned" or contract.undo:
        outages.append(_within(contract, contract.dedupes_for or 0.0))
    if standing == "promised" and contract.idempotent:
        # A repeat beyond the window is safe, but leaves behind an attempt that never settles.
        window = _within(contract, contract.dedupes_for or 0.0)
        outages.append(window if window and contract.settles_in is None else math.inf)
    return max(outages)


def _within(contract: Contract, span: float) -> float:
    """The outage that leaves room in the span for one pause, one call, and its settling."""
    room = span - contract.timeout - (contract.settles_in or 0.0)
    outage = room - BACKOFF.lasting(room)
    # A call that times out is itself an outage, and no contract assumes that away.
    return outage if outage > contract.timeout else 0.0


def doubt(contract: Contract, standing: Standing) -> Gap | None:
    """How an attempt's outcome can stay unknown for good, even if no outage is long."""
    if longest_outage(contract, standing):
        return None
    if longest_outage(contract, "wanted"):
        why = "an abort never repeats what it would not undo, so it cannot learn the outcome"
        return Gap(why, "an undo, a void, a lookup with settles_in, or staging")
    if contract.lookup and contract.settles_in is None:
        return Gap("with no settles_in, a lookup that finds nothing proves nothing", "settles_in")
    if contract.lookup:
        why = "its provider may have forgotten an attempt by the time that it has settled"
        return Gap(why, "a longer retained_for")
    if contract.dedupes_for is not None:
        why = "its dedupe window may end before a call that timed out can be repeated"
        return Gap(why, "a longer dedupes_for, or a shorter timeout")
    if contract.idempotent:
        return Gap("if a repeat is refused, that says nothing of the unanswered attempt", _PROOF)
    return Gap("nothing can tell whether an unanswered attempt took effect", _PROOF)


def stray(contract: Contract) -> Gap | None:
    """How an effect can be confirmed while an attempt at it may land at any later time."""
    if not contract.idempotent or contract.settles_in is not None:
        return None
    # A void accounts for every attempt, unless a lookup has confirmed the effect before it.
    if _within(contract, contract.dedupes_for or 0.0) or (contract.void and not contract.lookup):
        return None
    return Gap("with no settles_in, an unanswered attempt may land at any time", "settles_in")


def honest(contract: Contract) -> Iterator[Ground]:
    """Workers use each of these where it is declared, so each must be true."""
    return declared(contract, "dedupes_for", "idempotent", "lookup", "settles_in", "void")


def prompt(contract: Contract, standing: Standing) -> Iterator[Ground]:
    outage = longest_outage(contract, standing)
    if 0 < outage < math.inf:
        meaning = f"no outage of its provider or of the workers lasts over {duration(outage)}"
        yield assumed(contract, "outage", meaning)
    if standing == "promised" and outage > longest_outage(contract, "wanted"):
        yield assumed(contract, "accepted", "its provider does not refuse a repeat of it")


def duration(seconds: float) -> str:
    """Rounded down, since it is given as a bound."""
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1)):
        if seconds >= 2 * length:
            return f"{int(seconds // length)} {unit}"
    return f"{math.floor(seconds * 1000)} ms"
