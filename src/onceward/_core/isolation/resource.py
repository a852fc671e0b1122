"""Who holds a resource and who waits for it: the state that its stream's records add up to."""

from typing import NamedTuple

from ..records.types import Fact, Impossible, Row

CALL = "call:"  # starts the party of an effect that is asked for outside any workflow
LOOK_AGAIN = 0.25


class Claim(NamedTuple):
    """A party is `Workflow.party`, or CALL and an effect id."""

    group: str | None  # None shares the resource with nobody
    since: int  # the resource's version when it was granted
    wrote: tuple[str, ...] = ()
    # Once its workflow has ended, or from the start for a call: the effects that it lasts for.
    lingers: tuple[str, ...] = ()


def workflow_of(party: str) -> tuple[str, int] | None:
    """The id and the number of the run; None for a call."""
    number, _, id = party.partition(":")
    return None if party.startswith(CALL) else (id, int(number))


class Resource:
    """It goes to whichever run or call began first, so nobody starves.

    In the order of asking, a workflow would queue for its second resource behind every newcomer,
    and under load nearly each of those would end in a deadlock with it.
    """

    app = name = ""
    version = 0  # counts the holders that wrote, and have let go
    setbacks = 0  # counts those of them that took a write back
    changed = 0.0

    def __init__(self) -> None:
        self.holders: dict[str, Claim] = {}
        self.queue: dict[str, str | None] = {}  # each party with its group, in order
        self.began: dict[str, float] = {}

    def copy(self) -> "Resource":
        twin = object.__new__(Resource)
        twin.__dict__ = self.__dict__.copy()
        twin.holders, twin.queue = self.holders.copy(), self.queue.copy()
        return twin

    def holds(self, party: str, group: str | None) -> bool:
        return party in self.holders and self.holders[party].group in (None, group)

    def ahead_of(self, party: str) -> list[str]:
        """Whom a party waits for. Those before it in the queue count once they hold it."""
        return [other for other in self.holders if other != party] if party in self.queue else []

    @property
    def lingering(self) -> dict[str, Claim]:
        return {party: claim for party, claim in self.holders.items() if claim.lingers}

    def woken(self, before: "Resource") -> list[str]:
        granted = (party for party in before.queue if party not in self.queue)
        runs = filter(None, (workflow_of(party) for party in granted if party in self.holders))
        return [f"workflow:{self.app}:{id}" for id, _ in runs]

    def apply(self, fact: Fact) -> None:
        kind, effect_id, body = fact.record
        party = body["by"]
        claim = self.holders.get(party)
        if kind == "awaited":
            return  # it only orders a suspension with the grant that ends it
        if kind == "queued":
            self.app, self.name = body["app"], body["resource"]
            self._enqueue(party, None if claim else body["group"], body["began"])
        elif kind == "wrote" and claim:
            self.holders[party] = claim._replace(wrote=(*claim.wrote, effect_id))
        elif kind == "withdrew":
            self.queue.pop(party, None)
        elif kind == "ended" and claim:
            self.queue.pop(party, None)
            self.setbacks += bool(claim.wrote and body.get("setback"))
            self.holders[party] = claim._replace(lingers=tuple(body["lingers"]))
            if not body["lingers"]:
                self.version += bool(self.holders.pop(party).wrote)
        else:
            raise Impossible(f"a record of the kind {kind!r} by {party!r}, which holds nothing")
        self.changed = fact.at
        self._grant()

    def _enqueue(self, party: str, group: str | None, began: float) -> None:
        self.queue[party] = group if self.queue.get(party, group) == group else None
        self.began = {other: self.began.get(other, began) for other in self.queue}
        # A holder that needs the resource to itself goes first: the others wait for it anyway.
        order = sorted(self.queue, key=lambda p: 0.0 if p in self.holders else self.began[p])
        self.queue = {party: self.queue[party] for party in order}

    def _grant(self) -> None:
        for party, group in list(self.queue.items()):
            others = (claim for other, claim in self.holders.items() if other != party)
            if not all(_can_share(claim, group) for claim in others):
                return
            del self.queue[party]
            first = Claim(group, 0, (), (party[len(CALL) :],) if party.startswith(CALL) else ())
            claim = self.holders.get(party, first)
            self.holders[party] = claim._replace(group=group, since=self.version)

    def row(self) -> Row:
        """Any worker starts a call whose turn has come, and ends a claim that is in the way."""
        lingering = self.lingering
        if any(party.startswith(CALL) and not claim.wrote for party, claim in lingering.items()):
            return Row(self.app, None, "", "", None, self.changed)
        if lingering and self.queue:
            return Row(self.app, None, "", "", None, self.changed + LOOK_AGAIN, self.changed)
        return Row(self.app, None, "", "")


def _can_share(claim: Claim, group: str | None) -> bool:
    """Only writes of one group commute."""
    return group is not None and claim.group == group
