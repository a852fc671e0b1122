"""A scripted model. It knows only the text of its replies, and never sees the provider's record.

It retries blindly on an error, and heeds a reply that says that a call succeeded or may have acted.

It retries up to three times, and does what a reply says to get a different write or a wanted repeat
through. It reports a hold to an operator, who resolves it from the provider's record.
"""

import re
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from .plan import Habit, Task, Write

TRIES = 3  # of a write, and runs of a task
MOST_CALLS = 8  # for one write in one run, with those that a reply asks for

_RECEIPT = re.compile(r"receipt-\d+")
_ORDER = re.compile(r"order-[\w-]+")
_ON_PURPOSE = re.compile(r'call (onceward_\w*repeat) with (?:the )?effect_id "([^"]+)"')
_AGAIN = re.compile(r"make (it|this call) again")
_EARLIER = re.compile(r"(?=An earlier call of)")
_SUCCEEDED = re.compile(r"succeeded|That request happened")


class Call(NamedTuple):
    tool: str
    arguments: dict[str, str]

    def is_like(self, other: "Call") -> bool:
        return (self.tool, self.arguments.get("order")) == (
            other.tool,
            other.arguments.get("order"),
        )


class Reply(NamedTuple):
    text: str
    is_error: bool = True
    held: bool = False  # the model is to tell its user, who asks an operator


class Client(Protocol):
    async def call(self, call: Call, write: Write) -> Reply: ...

    async def begin(self, task: Task) -> None:
        """Before each run of a task."""


@dataclass
class Belief:
    """What the model has been told of one write."""

    done: bool = False
    receipts: set[str] = field(default_factory=set)
    held: bool = False
    turned_back: bool = False
    calls: int = 0


class Model:
    def __init__(
        self, task: Task, client: Client, operator: Callable[[str], Awaitable[None]]
    ) -> None:
        self.beliefs = {write: Belief() for write in task.writes}
        self.transcript: list[tuple[Call, Reply]] = []
        self.task, self._client, self._operator = task, client, operator

    async def work(self) -> None:
        """A model that runs its task again does so at its first doubt, and remembers nothing."""
        for run in range(1, TRIES + 1):
            await self._client.begin(self.task)
            for write in self.task.writes:
                starts_over = self.task.habit is Habit.RERUNS and run < TRIES
                if not await self._write(write, 1 if starts_over else TRIES) and starts_over:
                    break
            else:
                return

    async def _write(self, write: Write, tries: int) -> bool:
        """Whether it has heard of a success."""
        belief, call, failed = self.beliefs[write], None, 0
        first = self.beliefs[write._replace(again=False)].receipts if write.again else set()
        for _ in range(MOST_CALLS):
            call = call or self._word(write, failed)
            reply = await self._client.call(call, write)
            self.transcript.append((call, reply))
            belief.calls += 1
            text = _about(write, reply.text)
            receipts = set(_RECEIPT.findall(text))
            belief.turned_back |= reply.is_error and not reply.held and "was not sent" in text
            if reply.held:
                belief.held = True
                await self._operator(text)
                tries += tries > 1  # a hold uses up none of its retries
            elif _AGAIN.search(text) and set(_ORDER.findall(text)) - {write.order}:
                continue  # it is about another write
            elif "Nothing has been sent yet" in text:
                call = self.transcript[-2][0]
                continue
            elif receipts & first and (asked := _ON_PURPOSE.search(text)):
                call = Call(asked[1], {"effect_id": asked[2]})
                continue
            elif not reply.is_error or _SUCCEEDED.search(text):
                belief.done = True
                belief.receipts |= receipts
                return True
            elif "may have acted" in text:
                return False
            call, failed = None, failed + 1
            if failed == tries:
                break
        return False

    def _word(self, write: Write, failed: int) -> Call:
        note = "please" + ", again" * failed * (self.task.habit is Habit.REWORDS)
        key = {"idempotency_key": str(uuid.uuid4())} if self.task.invents_keys else {}
        return Call(write.tool, {"order": write.order, "note": note} | key)


def _about(write: Write, text: str) -> str:
    """A reply may tell of several earlier calls. If this write is among them, that one counts."""
    lead, *facts = _EARLIER.split(text)
    own = [fact for fact in facts if write.order in _ORDER.findall(fact)]
    return lead + "".join(own) if own else text
