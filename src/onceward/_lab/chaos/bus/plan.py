"""Which messages a cycle sends, as a function of its seed."""

import enum
import random
from typing import NamedTuple

DESTINATION = "books"
WORKFLOW = "announce"

# What a handler does besides writing its row.
LINGERS, FAILS, FORWARDS, STARTS = "lingers", "fails", "forwards", "starts"


class Kind(enum.StrEnum):
    PLAIN = "plain"
    ORDERED = "ordered"
    FAILING = "whose handler fails at first"
    IN_TRANSACTION = "sent in a transaction"
    FORWARDED = "sent by a handler"
    STAGED = "staged in a workflow"
    STARTED = "from a workflow that a handler started"
    REMOTE = "remote"
    REMOTE_ORDERED = "remote and ordered"
    ROLLED_BACK = "rolled back"
    ABORTED = "staged and aborted"
    TAMPERED = "tampered with"
    FORGED = "forged"
    FENCED = "from a replaced session"


UNWANTED = (Kind.ROLLED_BACK, Kind.ABORTED, Kind.TAMPERED, Kind.FORGED, Kind.FENCED)


class Item(NamedTuple):
    """A message, and its whole payload."""

    name: str
    kind: str
    does: tuple[str, ...] = ()
    line: str = ""  # those of one line must be applied in the order of their names

    def sequel(self, deed: str) -> "Item":
        """The message that comes of its handler's forwarding it, or starting a workflow."""
        return Item(f"{self.name}/{deed}", Kind.FORWARDED if deed == FORWARDS else Kind.STARTED)

    @property
    def sequels(self) -> list["Item"]:
        return [self.sequel(deed) for deed in self.does if deed in (FORWARDS, STARTS)]


class Errand(NamedTuple):
    """Messages of one kind, which each of the callers sends one after another."""

    items: list[Item]
    at: float
    callers: tuple[int, ...]


def line(name: str, kind: Kind, length: int) -> list[Item]:
    return [Item(f"{name}.{n}", kind, line=name) for n in range(length)]


def draw(seed: int, workers: int, spread: float) -> list[Errand]:
    dice, everyone = random.Random(f"bus:{seed}"), tuple(range(workers))

    def errand(*items: Item, callers: tuple[int, ...] = ()) -> Errand:
        return Errand([*items], dice.uniform(0, spread / 2), callers or (dice.choice(everyone),))

    first, *rest = line("ordered", Kind.ORDERED, 4)
    slow = [Item(f"slow-{n}", Kind.PLAIN, (FORWARDS, LINGERS)) for n in everyone]
    return [
        # A worker is the first to hear of its own message, so each tends to have one in flight.
        *(Errand([item], 0, (n,)) for n, item in enumerate(slow)),
        errand(Item("plain", Kind.PLAIN), callers=everyone),
        errand(first._replace(does=(FAILS,)), *rest),
        errand(Item("failing", Kind.FAILING, (FORWARDS, STARTS, FAILS))),
        errand(Item("committed", Kind.IN_TRANSACTION)),
        errand(Item("rolled-back", Kind.ROLLED_BACK)),
        errand(*line("staged", Kind.STAGED, 2)),
        errand(Item("aborted", Kind.ABORTED)),
    ]
