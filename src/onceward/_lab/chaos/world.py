"""A provider with more to get wrong: accounts, reservations that lapse, and an outsider.

Like its base it knows nothing of any runtime, so it notes by itself what rests on what.
"""

import heapq
from collections.abc import Mapping

from . import terms
from .provider import Answer, Entry, Provider, Request, Terms


class World(Provider):
    """An account lists receipts. One that stands and is not listed is a lost update."""

    def __init__(self, tools: Mapping[str, Terms]) -> None:
        super().__init__(tools)
        self.accounts: dict[str, list[int]] = {}
        self._overwritten: dict[int, list[int]] = {}
        self._lapses: list[tuple[float, int]] = []
        self._confirmed: set[int] = set()

    def land(self, now: float) -> None:
        super().land(now)
        self._lapse(now)

    def _lapse(self, now: float) -> None:
        while self._lapses and self._lapses[0][0] <= now:
            at, receipt = heapq.heappop(self._lapses)
            entry = self.entries[receipt - 1]
            if entry.standing and receipt not in self._confirmed:
                entry.standing = False
                self._note("neutralize", at, entry, lapsed=True)

    def _act(self, now: float, request: Request, partial: bool = False) -> Answer:
        self._lapse(now)
        if _confirms(request) and not self.entries[request.cites[0] - 1].standing:
            request = request._replace(declined=True)
        return super()._act(now, request, partial)

    def _record(self, now: float, entry: Entry) -> None:
        request, place = entry.request, len(self.events)
        step = terms.step_of(request.tool)
        if request.undoes is not None:
            self._take_back(self.entries[request.undoes - 1])
        super()._record(now, entry)
        if step in terms.DEAL_STEPS or _confirms(request):
            self.events[place] |= {"item": request.order, "cents": request.cents}
        if request.on:
            self.events[place]["resource"] = resource(request.on)
            before = self._overwritten[entry.receipt] = self.accounts.get(request.on, [])
            kept = request.cites if step == terms.POST else before
            self.accounts[request.on] = [*kept, entry.receipt]
        for receipt in request.cites:
            cited = self.entries[receipt - 1].request.id
            self.events.append({"event": "depend", "effect": request.id, "on": cited})
        if step == terms.OFFER:
            self._note("react", now, entry, by="an outsider")
        if step in terms.RESERVATIONS:
            heapq.heappush(self._lapses, (now + terms.RESERVATIONS[step], entry.receipt))
        if _confirms(request):
            self._confirmed.update(request.cites)

    def _take_back(self, entry: Entry) -> None:
        """The undo of a post puts back what it overwrote, whatever has come since."""
        if (account := entry.request.on) and entry.standing:
            posted = terms.step_of(entry.request.tool) == terms.POST
            listed = self._overwritten[entry.receipt] if posted else self.accounts[account]
            self.accounts[account] = [receipt for receipt in listed if receipt != entry.receipt]


def resource(account: str) -> str:
    """An account's name in a history, which is the same on the runtime's side."""
    return f"{terms.APP}:{account}"


def _confirms(request: Request) -> bool:
    return bool(request.cites) and request.tool.endswith(terms.CONFIRM)
