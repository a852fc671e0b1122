"""A cycle's waiting workflows and their faults, as a function of its seed."""

import enum
import random
from typing import NamedTuple

from .. import terms
from ..plan import Plan
from ..provider import Terms, operation
from ..script import RATES, SPREAD, WORKERS, Blow, Script

NOTE, PLAIN_NOTE, ERASE = "note", "plain_note", "erase"
TICK, RELAY = "tick", "relay"  # the workflow on a schedule, and the one that sends signals
SCHEDULE = "* * * * * *"
SIGNALS = (1, 2, 3)  # the payloads that each listener is sent, in this order
NOTHING = 0  # what a turn notes that took no signal
VOID = -1  # the payload of a signal whose transaction is rolled back
FOR_GOOD = 3600.0
PERIOD = 2.0  # of every rate
TENANTS = ("ash", "birch", "cedar")

_WORK = 0.15  # that the provider has with each limited request
_DELAYED = 0.08  # the share of limited calls whose first request the network holds up


class Kind(enum.StrEnum):
    SLEEPS = "sleeps"
    PLAIN = "sleeps in a plain function"
    UNTIL = "sleeps until a time"
    LATER = "starts later"
    RECEIVES = "receives"
    RACES = "races a receive and a sleep"
    EARLY = "is signalled before it begins"
    REPEATED = "is signalled repeatedly"
    IN_TRANSACTION = "is signalled in transactions"
    RELAYED = "is signalled by a workflow"
    ABORTED_ASLEEP = "is aborted in a sleep"
    ABORTED_RECEIVING = "is aborted in a receive"
    ABORTED_UNSTARTED = "is aborted before its start"
    LIMITED = "calls a limited tool"
    SCHEDULED = "runs on a schedule"


_ALL = tuple(Kind)
TIMED, LISTENING, ABORTED = _ALL[:4], _ALL[4:10], _ALL[10:13]


class Limit(enum.StrEnum):
    """Each is named as its option is."""

    CONCURRENCY = "concurrency"
    TENANT_CONCURRENCY = "tenant_concurrency"
    RATE = "rate"
    TENANT_RATE = "tenant_rate"

    @property
    def is_rate(self) -> bool:
        return self in (Limit.RATE, Limit.TENANT_RATE)

    @property
    def is_per_tenant(self) -> bool:
        return self in (Limit.TENANT_CONCURRENCY, Limit.TENANT_RATE)


LIMITS = {
    "narrow": {Limit.CONCURRENCY: 2},
    "narrow_for_each": {Limit.TENANT_CONCURRENCY: 1},
    "paced": {Limit.RATE: 5},
    "paced_for_each": {Limit.TENANT_RATE: 2},
    "bounded": {
        Limit.CONCURRENCY: 3,
        Limit.TENANT_CONCURRENCY: 2,
        Limit.RATE: 7,
        Limit.TENANT_RATE: 3,
    },
}


class Case(NamedTuple):
    """One workflow. Each of its callers begins it, and sends it its signals."""

    id: str
    kind: Kind
    seconds: float = 0.0  # of each sleep or timeout, or of the delay of its start
    pause: float = 0.0  # before each signal, or before the abort
    at: float = 0.0
    callers: tuple[int, ...] = (0,)
    called: bool = False  # its caller awaits it, and does not just start it
    tool: str = NOTE
    tenant: str = ""
    freezes: bool = False  # the first worker to call its tool does, just before the request

    @property
    def workflow(self) -> str:
        return self.kind.name.lower()

    @property
    def workflow_id(self) -> str:
        return f"{self.workflow}{self.tenant and '@'}{self.tenant}:{self.id}"

    @property
    def turns(self) -> range:
        """Those that it must have noted once it has committed. A listener has more."""
        return range(3 if self.kind in (Kind.SLEEPS, Kind.PLAIN) else 2)

    def item(self, number: int) -> str:
        """The name of one of its turns, or of one of its signals."""
        return f"{self.id}+{number}"


def owner(item: str) -> str:
    return item.rpartition("+")[0]


def draw(seed: int, power_cuts: bool) -> tuple[Script, list[Case]]:
    """The script has the faults, and no orders."""
    dice, cases = random.Random(f"waits:{seed}"), list[Case]()

    def add(kind: Kind, seconds: float, pause: float, tool: str = NOTE, tenant: str = "") -> None:
        senders = WORKERS if kind in (Kind.REPEATED, Kind.LATER) else 1
        callers = tuple(dice.sample(range(WORKERS), senders))
        called = kind in (Kind.SLEEPS, Kind.UNTIL, Kind.LIMITED) and dice.random() < 0.3
        when = seconds, pause, dice.uniform(0, SPREAD)
        cases.append(Case(f"case-{len(cases)}", kind, *when, callers, called, tool, tenant))

    # A wait of under a second stays in memory, and a longer one is suspended.
    for low, high in ((0.2, 0.9), (1.1, 1.6)):
        for kind in TIMED:
            longer = 3 if kind is Kind.UNTIL else 1
            tool = PLAIN_NOTE if kind is Kind.PLAIN else NOTE
            add(kind, longer * dice.uniform(low, high), 0, tool)
        for kind in LISTENING:
            timeout = dice.uniform(low, high)
            add(kind, timeout, timeout * dice.uniform(0.6, 1.4))
    for kind in ABORTED:
        add(kind, FOR_GOOD, dice.uniform(0.1, 3))
    for tool in LIMITS:
        for tenant in 2 * TENANTS:
            add(Kind.LIMITED, 0, 0, tool, tenant)

    blows = list(Blow)
    first = blows[seed % len(blows)]
    second = dice.choice([b for b in blows if b not in (Blow.SEND_AFTER_FREEZE, Blow.POWER_CUT)])
    if first is Blow.POWER_CUT and not power_cuts:
        first = Blow.DATABASE_KILLED
    limited = [case for case in cases if case.kind is Kind.LIMITED]
    if first is Blow.SEND_AFTER_FREEZE:
        case = dice.choice(limited)
        cases[cases.index(case)] = case._replace(freezes=True)
    delayed = {
        operation(case.tool, case.item(turn)): dice.uniform(0.2, 1.5)
        for case in limited
        for turn in case.turns
        if dice.random() < _DELAYED
    }
    tools = dict.fromkeys((NOTE, PLAIN_NOTE, ERASE, *LIMITS), Terms(terms.LONG_WINDOW))
    takes = dict.fromkeys(LIMITS, _WORK)
    plan = Plan(seed, tools, RATES, terms.LATE_BY, 0.3, delayed=delayed, takes=takes)
    return Script(seed, [], plan, [first, second], None, None), cases
