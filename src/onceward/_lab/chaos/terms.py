"""The kinds of provider: what each really does, and the times that workflows rely on."""

from .provider import Terms

APP = "chaos"

DEDUPLICATING, LOOKUP, VOIDABLE, BLACK_BOX = KINDS = (
    "deduplicating",
    "lookup",
    "voidable",
    "black_box",
)
# These serve orders alone. Each is like one of the above, but settles, and has one hook or both.
LISTING, LOOKUP_LISTING = CAN_LIST = ("listing", "lookup_listing")
LIKE = {
    LISTING: BLACK_BOX,
    LOOKUP_LISTING: LOOKUP,
    "deduplicating_completing": DEDUPLICATING,
    "voidable_completing": VOIDABLE,
}
CAN_COMPLETE = tuple(kind for kind in LIKE if kind != LISTING)
ORDER_KINDS = (*KINDS, *LIKE)

STEPS = ("reserve", "pack", "charge", "email")
UNDOS = {"reserve": "release", "pack": "unpack", "charge": "refund"}
BATCH = "pack"
RENEW = "renew"  # a charge whose key the provider soon forgets

# The tools of deals. Each kind of provider has them all.
SEAT = "seat"  # a reservation
OPTION = "option"  # one that soon lapses
ROOM = "room"  # can be undone
PAY = "pay"  # cannot
OFFER = "offer"  # an outsider reacts to it at once
POST = "post"  # overwrites an account
TIP = "tip"  # adds to one
RESERVATIONS = {SEAT: 3600.0, OPTION: 1.2}  # and how long each lasts
DEAL_STEPS = (SEAT, OPTION, ROOM, PAY, OFFER, POST, TIP)
CONFIRM, UNDO = "confirm", "undo"
BUDGET = 1500
NEEDS_APPROVAL = 2000  # cents, and more

LEASE = 1.0
TIMEOUT = 0.6
WAIT = 1.0
LATE_BY = 0.25
LAG = 0.15
# The rest is slack, for the instant between the runtime's last check and a tool's first line.
SETTLES_IN = LATE_BY + LAG + 0.2
LISTS_EVERY = 1.0
LONG_WINDOW = 3600.0
SHORT_WINDOW = 2.5


def tool(kind: str, step: str) -> str:
    return f"{kind}.{step}"


def follower(step: str, role: str) -> str:
    """The step that confirms or undoes another."""
    return f"{step}.{role}"


def kind_of(tool: str) -> str:
    return tool.partition(".")[0]


def step_of(tool: str) -> str:
    return tool.partition(".")[2]


_FOLLOWERS = (
    *(follower(step, CONFIRM) for step in RESERVATIONS),
    *(follower(step, UNDO) for step in DEAL_STEPS if step != PAY),
)
_OF_KIND = {DEDUPLICATING: Terms(dedupes_for=LONG_WINDOW), LOOKUP: Terms(lag=LAG)}
_OF_KIND |= {kind: _OF_KIND.get(like, Terms(lag=LAG)) for kind, like in LIKE.items()}
TERMS = {
    tool(kind, step): _OF_KIND.get(kind, Terms())
    for kind in ORDER_KINDS
    for step in (*STEPS, *UNDOS.values(), *DEAL_STEPS, *_FOLLOWERS)
} | {tool(DEDUPLICATING, RENEW): Terms(dedupes_for=SHORT_WINDOW)}
