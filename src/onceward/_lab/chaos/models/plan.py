"""The tasks of a cycle's models, and what goes wrong in each. The seed fixes all of it.

A task has four writes, two of them with one tool, and a third of the tasks also send one mail twice
on purpose. In half of the tasks the model invents an `idempotency_key` for each call. In four of
five the provider fails one write, once or twice. One write of each task also meets a `Blow`, after
which the model is told only that its request timed out.

Under the contract, `charge` has a business key and a lookup, `ship` only a key, and `mail` only a
lookup.
"""

import random
from enum import StrEnum
from typing import NamedTuple

from .shop import WRITES, Fault

CLIENTS = 3  # at each door, at the same time and on one provider
TASKS = 2  # of each client
TIMEOUT = 2.0  # of a write
LEASE = 2.0
SETTLES_IN = 1.0
WAIT = 4.0  # of a tool with a contract, which is long enough for its lookup


class Door(NamedTuple):
    part: str  # gateway or adapter
    contract: bool

    def __str__(self) -> str:
        return f"{self.part} with {'a' if self.contract else 'no'} contract"


DOORS = [Door(part, contract) for part in ("gateway", "adapter") for contract in (False, True)]


class Habit(StrEnum):
    """What a model does about a write that it has no success for."""

    RETRIES = "retries"
    REWORDS = "rewords"
    RERUNS = "runs the task again"


class Blow(StrEnum):
    """The first three come while the provider has the request."""

    CANCEL = "call cancelled"
    KILL = "process killed"
    HANG_UP = "client restarted"
    EARLY_CANCEL = "call cancelled at once"
    EARLY_KILL = "process killed at once"
    LATE_CANCEL = "cancel crosses the reply"
    LATE_KILL = "process killed with the reply"


class Write(NamedTuple):
    tool: str
    order: str
    faults: tuple[Fault, ...] = ()
    blow: Blow | None = None  # at its first call
    again: bool = False  # the user wants what the write before it did once more

    @property
    def operation(self) -> str:
        return f"{self.tool} {self.order}"


class Task(NamedTuple):
    name: str
    habit: Habit
    invents_keys: bool  # a new `idempotency_key` for each call
    writes: list[Write]


def clients(seed: int, door: Door) -> list[list[Task]]:
    dice = random.Random(f"models:{seed}:{door}")
    return [
        [
            _task(dice, f"{'abcdefgh'[client]}{n}", list(Habit)[(client + n) % 3])
            for n in range(TASKS)
        ]
        for client in range(CLIENTS)
    ]


def _task(dice: random.Random, name: str, habit: Habit) -> Task:
    """Two of its writes use one tool, so that new work can be taken for a rewording."""
    tools = [*WRITES, dice.choice(WRITES)]
    dice.shuffle(tools)
    writes = [Write(tool, f"order-{name}-{n}") for n, tool in enumerate(tools)]
    faulty, struck = dice.randrange(len(writes)), dice.randrange(len(writes))
    faults = dice.choices(list(Fault), (3, 2, 1, 1, 1), k=dice.choice((0, 1, 1, 1, 2)))
    writes[faulty] = writes[faulty]._replace(faults=tuple(faults))
    writes[struck] = writes[struck]._replace(blow=dice.choice(list(Blow)))
    # A model that forgets its first run could not tell a wish for two from its own repeat.
    if habit is not Habit.RERUNS and dice.random() < 0.5:
        mail = Write("mail", f"order-{name}-twice")
        writes += [mail, mail._replace(again=True)]
    return Task(name, habit, dice.random() < 0.5, writes)
