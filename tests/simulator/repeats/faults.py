"""The grid's faults, with those of a server and of a client that leaves."""

from .. import faults
from ..plan import MISHAPS, WRITE_FAULTS
from .plan import LEAVINGS, SERVER_FAULTS


class Faults(faults.Faults):
    """Where the grid's are aimed at a tool, these are aimed at a wish."""

    def __init__(self, world):
        super().__init__(world)
        self._mishaps = (*MISHAPS, *WRITE_FAULTS, *LEAVINGS)

    def strike(self, site, wish, moment):
        fault = super().strike(site, wish, moment)
        if fault not in LEAVINGS:
            return fault
        self.log.append((fault, wish))
        for client in self._world.clients:
            if client.site is site:
                client.interrupt(fault)
        return None

    def for_request(self, site, wish):
        fault = self.strike(site, wish.id, "call")
        if fault not in SERVER_FAULTS:
            fault = self._extra(faults.ODDS_FOR_A_CALL, SERVER_FAULTS)
        self.log += [(fault, wish.id)] if fault else []
        return fault

    def for_write(self, site, write):
        wish, moment = None, "a write"
        for kind, id, body in (record for part in write.parts for record in part.records):
            if kind == "intent":
                self._world.judge.entering(id, body["args"])
            if "until" in body or kind == "observed":
                wish = self._world.judge.wish_of(id).id
                moment = "intent" if "until" in body else "outcome"
        return self._delays(site, self.strike(site, wish, moment))
