"""Who holds a resource and who waits for it: the state that its stream's records add up to."""

from typing import NamedTuple

from ..records.identity import ERASED, spelt_out
from ..records.pruned import PRUNED, Pruned
from ..records.restated import RESTATED
from ..records.types import Fact, Impossible, Json, Row
from .queue import Place, Queue

CALL = "call:"  # starts the party of an effect that is asked for outside any workflow
LOOK_AGAIN = 0.25
MOST_RECENT = 5
RESTATE_AFTER = 200  # records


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
    # The effects that ended its latest versions. Only words rest on them, so none is restated.
    recent: tuple[tuple[int, tuple[str, ...]], ...] = ()
    changed = 0.0
    length = 0  # of its stream
    restated = 0  # the place of the latest restatement
    pruned: Pruned | None = None
    queue = Queue()
    _joined = queue  # as of its latest newcomer. Whoever comes back before the next keeps its age.

    def __init__(self) -> None:
        self.holders: dict[str, Claim] = {}

    def copy(self) -> "Resource":
        twin = object.__new__(Resource)
        twin.__dict__ = self.__dict__.copy()
        twin.holders = self.holders.copy()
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
        granted = (party for party in self.queue.gone_since(before.queue) if party in self.holders)
        runs = filter(None, map(workflow_of, granted))
        return [spelt_out(self.app, id) for id, _ in runs]

    def apply(self, fact: Fact) -> None:
        kind, effect_id, body = fact.record
        if kind == RESTATED:
            return self._restate(body, fact.at)
        if kind == PRUNED:
            self._restate(body, body["changed"])
            # A remainder grows with what it replaces, so new readers are soon spared it.
            self.pruned, self.restated = Pruned.of(fact), 0
            return
        self.length += 1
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
            self.queue = self.queue.without(party)
        elif kind == "ended" and claim:
            self.queue = self.queue.without(party)
            self.setbacks += bool(claim.wrote and body.get("setback"))
            self.holders[party] = claim._replace(lingers=tuple(body["lingers"]))
            if not body["lingers"] and (wrote := self.holders.pop(party).wrote):
                self.recent = (*self.recent[1 - MOST_RECENT :], (self.version, wrote))
                self.version += 1
        else:
            raise Impossible(f"a record of the kind {kind!r} by {party!r}, which holds nothing")
        self.changed = fact.at
        self._grant()

    def _enqueue(self, party: str, group: str | None, began: float) -> None:
        if place := self.queue.place(party):
            place = place._replace(group=group if place.group == group else None)
        else:
            earlier = self._joined.place(party)
            place = self._place(self.length, party, group, earlier.began if earlier else began)
        self.queue = self._joined = self.queue.plus(place)

    def _place(self, serial: int, party: str, group: str | None, began: float) -> Place:
        # A holder that needs the resource to itself goes first: the others wait for it anyway.
        return Place(0.0 if party in self.holders else began, serial, party, group, began)

    def _grant(self) -> None:
        while place := self.queue.first():
            party, group = place.party, place.group
            others = (claim for other, claim in self.holders.items() if other != party)
            if not all(_can_share(claim, group) for claim in others):
                return
            self.queue = self.queue.without(party)
            first = Claim(group, 0, (), (party[len(CALL) :],) if party.startswith(CALL) else ())
            claim = self.holders.get(party, first)
            self.holders[party] = claim._replace(group=group, since=self.version)

    def is_due_to_restate(self) -> bool:
        """A larger state is restated less often, so that it adds only so much to each record."""
        if (since := self.length - self.restated) < RESTATE_AFTER:
            return False
        return since >= len(self.queue) + sum(1 + len(c.wrote) for c in self.holders.values())

    def stored(self) -> dict[str, Json]:
        """All that its records add up to."""
        claims = self.holders.items()
        return {
            "app": self.app,
            "resource": self.name,
            "length": self.length,
            "version": self.version,
            "setbacks": self.setbacks,
            "holders": [[by, c.group, c.since, [*c.wrote], [*c.lingers]] for by, c in claims],
            "queue": [[place.party, place.group, place.began] for place in self.queue.places()],
        }

    def _restate(self, body: dict[str, Json], at: float) -> None:
        """Whoever has read the records before it checks that they add up to the same."""
        own = self.stored() | ({"resource": ERASED} if body["resource"] == ERASED else {})
        if self.length == body["length"] and any(body[k] != v for k, v in own.items()):
            raise Impossible("a restatement that differs from the records before it")
        self.app, self.name, self.changed = body["app"], body["resource"], at
        self.version, self.setbacks = body["version"], body["setbacks"]
        self.length = self.restated = body["length"] + 1
        self.holders = {
            party: Claim(group, since, tuple(wrote), tuple(lingers))
            for party, group, since, wrote, lingers in body["holders"]
        }
        queue = Queue()
        for serial, (party, group, began) in enumerate(body["queue"]):
            queue = queue.plus(self._place(serial, party, group, began))
        self.queue = self._joined = queue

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
