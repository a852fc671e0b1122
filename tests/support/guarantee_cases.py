"""Typical contracts, and the verdicts that follow from them."""

from dataclasses import replace
from typing import NamedTuple

from onceward._core.effect.contract import Contract
from onceward._core.isolation.guarantees import BY_HOLDING, EXCLUDED, NOT_EXCLUDED
from onceward._core.isolation.profiles import (
    COMPENSATION_SAFE,
    EXTERNALLY_MEDIATED,
    SPECULATION_SAFE,
    Policy,
)

DAY = 86400.0
ALL = (COMPENSATION_SAFE, SPECULATION_SAFE, EXTERNALLY_MEDIATED)


def deduplicated(tool, **terms):
    return Contract(tool, dedupes_for=DAY, **terms)


BLACK_BOX = Contract("mail")
STRIPE = deduplicated("charge", undo=deduplicated("refund"))
WIRE = deduplicated("wire")
LOOKUP = Contract("order", lookup=True, settles_in=5)
VOIDABLE = Contract("authorize", void=True, undo=Contract("reverse", void=True))
IDEMPOTENT = Contract("put", idempotent=True, undo=Contract("restore", idempotent=True))
SETTLING = replace(
    IDEMPOTENT, lookup=True, settles_in=5, undo=replace(IDEMPOTENT.undo, settles_in=5)
)
SEAT = deduplicated(
    "seat", expires_in=900, confirm=deduplicated("ticket"), undo=deduplicated("release")
)
ROOM = replace(SEAT, tool="room", confirm=deduplicated("book"), undo=deduplicated("cancel"))
OFFER = deduplicated("offer", visible=True, undo=deduplicated("withdraw"))
LEDGER = replace(STRIPE, resource="account:{account}")
READ = Contract("search", read_only=True)
BALANCE = Contract("balance", read_only=True, resource="account:{account}")


class Case(NamedTuple):
    name: str
    policy: Policy
    tools: list[tuple[Contract, bool]]
    verdicts: dict[str, str]
    limits: dict[str, tuple[str, ...]]


def case(name, verdicts, called=(), staged=(), require=(), hold=False, **limits):
    """`verdicts` has a mark for each of A1 to A8: . excluded, h by holding, X not excluded."""
    listed = {c.tool: True for c in called} | {c.tool: False for c in staged}
    words = {".": EXCLUDED, "h": BY_HOLDING, "X": NOT_EXCLUDED}
    return Case(
        name,
        Policy(tuple(require), listed, hold),
        [(contract, True) for contract in (*called, *staged)],
        {f"A{n}": words[mark] for n, mark in enumerate(verdicts.replace(" ", ""), 1)},
        {limit: tuple(tools.split()) for limit, tools in limits.items()},
    )


# fmt: off
CASES = [
    case("no tools", "... . .. .."),
    case("black box", "hhh X X. X.", [BLACK_BOX], outcome="mail", conflict="mail"),
    case("black box, staged", "hh. . .. X.", staged=[BLACK_BOX], outcome="mail", conflict="mail"),
    case("black box with an undo", "hhh h X. X.", [replace(BLACK_BOX, undo=deduplicated("recall"))],
         outcome="mail"),
    case("Stripe-like", "... . X. X.", [STRIPE]),
    case("Stripe-like, with a black-box undo", "h.. h X. X.",
         [replace(STRIPE, undo=Contract("refund"))], outcome="refund"),
    case("a window too short for a repeat", "hhh h X. X.", [replace(STRIPE, dedupes_for=45)],
         outcome="charge"),
    case("deduplicated, with no undo", "..h X X. X.", [WIRE], outcome="wire", conflict="wire"),
    case("deduplicated, staged", "... . .. X.", staged=[WIRE], conflict="wire"),
    case("lookup", "... X X. X.", [LOOKUP], conflict="order"),
    case("lookup with a retention", "... X X. X.", [replace(LOOKUP, retained_for=90 * DAY)],
         conflict="order"),
    case("lookup that soon forgets", "hhh X X. X.", [replace(LOOKUP, retained_for=10)],
         outcome="order", conflict="order"),
    case("lookup with no settles_in", "hhh X X. X.", [replace(LOOKUP, settles_in=None)],
         outcome="order", conflict="order"),
    case("voidable", "... . X. X.", [VOIDABLE]),
    case("idempotent", ".hh h X. X.", [IDEMPOTENT], outcome="put"),
    case("idempotent, with a lookup, and settling", "... . X. X.", [SETTLING]),
    case("an undo that never settles", ".h. . X. X.", [replace(STRIPE, undo=IDEMPOTENT.undo)]),
    case("reservation", "... . .. X.", [SEAT], conflict="seat"),
    case("reservation with a black-box confirm", "hh. . .. X.",
         [replace(SEAT, confirm=Contract("ticket"))], outcome="ticket", conflict="seat"),
    case("reservations and one irreversible effect", "... . .. ..", [SEAT, ROOM], [WIRE], ALL),
    case("two irreversible effects", ".h. h .. ..", staged=[WIRE, LOOKUP], require=ALL,
         atomicity="wire order"),
    case("an irreversible call, and a staged effect", ".h. X X. X.", [LOOKUP], [STRIPE],
         conflict="order"),
    case("visible, with an undo", "... . X. XX", [OFFER], reaction="offer"),
    case("visible, with an undo, staged", "... . .. XX", staged=[OFFER], reaction="offer"),
    case("visible, with no undo", "... X X. X.", [replace(LOOKUP, visible=True)], conflict="order"),
    case("visible, mediated", "... . .. ..", staged=[OFFER], require=[EXTERNALLY_MEDIATED]),
    case("mediated, and so irreversible", ".h. h .. ..", staged=[OFFER, WIRE],
         require=[EXTERNALLY_MEDIATED], atomicity="offer wire"),
    case("visible reservation", "... . .. XX", [replace(SEAT, visible=True)],
         conflict="seat", reaction="seat"),
    case("resource", "... . X. ..", [LEDGER, BALANCE]),
    case("resource, shared by a group", "... . X. ..", [replace(LEDGER, commutes="sums")]),
    case("black box on a resource", "hhh X X. h.", [replace(BLACK_BOX, resource="inbox")],
         outcome="mail"),
    case("an undo that keeps its resource", ".h. . X. h.", [replace(LEDGER, undo=IDEMPOTENT.undo)]),
    case("a read with no resource", "... . .X ..", [READ]),
    case("a read with no resource, declared safe", "... . .. ..", [READ],
         require=[SPECULATION_SAFE]),
    case("an approval", "... . X. X.", [replace(STRIPE, approval="always")]),
    case("a shop", "hh. . X. X.", [STRIPE, SEAT], [BLACK_BOX], [COMPENSATION_SAFE],
         outcome="mail", conflict="seat mail"),
    case("calls that raise", "... . .. ..", [WIRE, STRIPE], require=ALL),
    case("a call that needs an undo or a person", "... h X. X.", [LOOKUP],
         require=[COMPENSATION_SAFE], hold=True, conflict="order"),
    case("calls that ask a person", "... . h. .h", [OFFER], require=ALL, hold=True,
         reaction="offer"),
]
