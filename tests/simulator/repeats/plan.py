"""What a seed stands for: a door, contracts, clients with their tasks, and an aimed fault.

Any `len(GRID)` seeds in a row aim every fault at every step, under every contract and at each door.
"""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from ..plan import LONG, MISHAPS, SETTLES_IN, WRITE_FAULTS

WAIT = 0.5
DOORS = ("gateway", "adapter")
KINDS = ("none", "lookup", "dedupe", "key", "key, lookup", "key, dedupe", "harmless")

# Beside those of an attempt: the call has just arrived, and its reply is about to leave.
MOMENTS = ("arrival", "intent", "call", "outcome", "reply")
LEAVINGS = ("cancel", "restart")
SERVER_FAULTS = (
    *("errs before acting", "errs after acting", "errs, and acts later"),
    *("slow to act", "slow to reply", "request lost", "reply lost"),
)
FAULTS = (
    *((fault, "call") for fault in SERVER_FAULTS),
    *itertools.product((*MISHAPS, *LEAVINGS), MOMENTS),
    *itertools.product(WRITE_FAULTS, ("intent", "outcome")),
)
GRID = list(itertools.product(FAULTS, KINDS, DOORS))
REACTIONS = ("retry", "reword", "rerun", "put off", "drop")


class Tool(NamedTuple):
    server: str
    name: str
    kind: str

    def has(self, term):
        return term in self.kind.split(", ")

    @property
    def terms(self):
        """Those that both doors spell alike."""
        terms = {"wait": WAIT} | ({"settles_in": SETTLES_IN} if self.has("lookup") else {})
        return terms | ({"dedupes_for": LONG} if self.has("dedupe") else {})


class Wish(NamedTuple):
    """One effect that a user wants. Two that differ only in `id` are a deliberate repeat."""

    id: str
    tool: Tool
    what: str


@dataclass
class Script:
    """A client. Each task is a list of responses, and each of those has one or more wishes."""

    id: str
    tasks: list
    reactions: list  # to a write in doubt, from which it picks
    tokens: str  # its idempotency_key: none, new for each try, or kept for each wish
    patience: float  # after which it cancels
    thinks: float  # at most, between two responses
    roams: bool  # each response may go to another process


@dataclass
class Plan:
    door: str
    fault: tuple
    target: str  # the wish that it is aimed at
    tools: list
    jobs: list
    workers: int
    window: float
    extra_faults: int
    operator_takes: float  # to come to a hold
    terms: dict = field(default_factory=dict, repr=False)  # of the grid's provider, which is idle


def plan(seed, random):
    fault, kind, door = GRID[seed % len(GRID)]
    servers = ["shop", random.choice(["shop", "post"])]
    kinds = [kind, *(random.choice([kind, "none", *KINDS]) for _ in range(2))]
    names = ("charge", "mail", "book")
    tools = [Tool(random.choice(servers), *pair) for pair in zip(names, kinds, strict=True)]
    scripts = [_script(name, tools, random) for name in ("ann", "bob")[: random.choice([1, 1, 2])]]
    wishes = [wish for task in scripts[0].tasks for response in task for wish in response]
    target = random.choice([wish for wish in wishes if wish.tool == tools[0]])
    workers, window = random.choice([1, 2, 3]), random.choice([60.0, 60.0, 2.0])
    extra = random.choice([0, 0, 1, 2, 4, 8])
    takes = 3.0 * ((seed // len(DOORS) + seed // len(GRID)) % 2)
    return Plan(door, fault, target.id, tools, scripts, workers, window, extra, takes)


def _script(name, tools, random):
    numbers, made = itertools.count(1), []

    def wish(beside):
        id = f"{name}{next(numbers)}"
        again = [w for w in made[-3:] if not w.tool.has("key") and w.what not in beside]
        if again and random.random() < 0.25:
            made.append(random.choice(again)._replace(id=id))
        else:
            made.append(Wish(id, random.choice([tools[0], *tools]), f"<{id}>"))
        return made[-1]

    def response():
        wishes = []
        for _ in range(random.choice([1, 1, 1, 1, 2, 3])):
            wishes.append(wish([other.what for other in wishes]))
        return wishes

    tasks = [[response() for _ in range(random.randint(1, 4))] for _ in range(random.randint(1, 2))]
    if all(one.tool != tools[0] for one in made):
        tasks[-1].append([Wish(f"{name}0", tools[0], f"<{name}0>")])
    return Script(
        name,
        tasks,
        reactions=["retry", *random.choices(REACTIONS, [2, 4, 4, 2, 1], k=3)],
        tokens=random.choice(["none", "none", "new", "kept"]),
        patience=random.choice([0.25, 1.5, 10.0]),
        thinks=random.choice([0.005, 0.1, 0.1, 1.0]),
        roams=random.random() < 0.3,
    )
