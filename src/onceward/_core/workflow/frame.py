"""One way through a workflow's code, or a part's. It tells like requests apart by occurrence."""

from collections.abc import Iterable

from ..isolation.profiles import Policy
from ..records.identity import digest


class Slots:
    """A slot is an identity and a count. A re-run that asks alike arrives at the same slots."""

    def __init__(self, spent: Iterable[str]) -> None:
        self.used = set(spent)
        self._first_free: dict[str, int] = {}

    def peek(self, identity: str) -> str:
        number = self._first_free.get(identity, 0)
        while f"{identity}:{number}" in self.used:
            number += 1
        if number:
            self._first_free[identity] = number
        return f"{identity}:{number}"

    def take(self, identity: str) -> str:
        slot = self.peek(identity)
        self.used.add(slot)
        return slot

    def give_back(self, slot: str) -> None:
        """Its caller never saw an outcome, so the same request again is the same operation."""
        self.used.discard(slot)
        self._first_free.pop(slot.rpartition(":")[0], None)


class Frame:
    """A part is run again from its top, as a function is, even where it is in a block."""

    def __init__(
        self,
        part: str,
        home: str,
        policies: tuple[Policy, ...],
        reruns: bool = True,
        spent: Iterable[str] = (),
    ) -> None:
        self.part = part
        self.home = home  # the id of the innermost workflow around it that has one
        self.path = ""  # where it is within that workflow
        self.outer: Frame | None = None
        self.policies = policies
        self.reruns = reruns
        self.speculative = False  # it is in a branch, which may lose
        self.slots = Slots(spent)
        self.expected: set[str] = set()  # earlier runs' effects and parts, yet to be asked again
        self.replayable: dict[str, None] = {}  # earlier calls whose identity may have changed
        self.missed: set[str] = set()  # slots whose caller got no outcome
        self.closed = False  # its code has ended
        self.checking = False  # its checks are running
        self.checked: str | None = None  # a digest of what they were shown
        self.completed = False  # its result is on the way to its caller
        self.abandoned = False  # its caller has left without its result

    def inner(self, part: str, path: str, policy: Policy, home: str | None = None) -> "Frame":
        frame = Frame(part, home or self.home, (*self.policies, policy))
        frame.path, frame.outer, frame.speculative = "" if home else path, self, self.speculative
        return frame

    def is_in(self, other: "Frame") -> bool:
        return self is other or (self.outer is not None and self.outer.is_in(other))

    @property
    def outstanding(self) -> set[str]:
        """What earlier runs asked for, in it or around it, and this run has not."""
        return self.expected | self.outer.outstanding if self.outer else self.expected

    def lacks(self, slot: str) -> bool:
        """Whether code that is to be run again, in it or around it, got no outcome there."""
        around = self.outer is not None and self.outer.lacks(slot)
        return around or (self.reruns and slot in self.missed)

    @property
    def is_closed(self) -> bool:
        return self.closed or (self.outer is not None and self.outer.is_closed)

    def identity(self, name: str) -> str:
        return digest(name, self.part) if self.part else name

    def owns(self, slot: str) -> bool:
        """Whether a slot of its part can be its own. An engine's activities share one part."""
        return True

    def at_home(self, name: str, slot: str) -> str:
        """What the slot would be if its `home` ran alone, so that it has the same effects."""
        return f"{digest(name, self.path) if self.path else name}:{slot.rpartition(':')[2]}"
