"""The grid's world, with reservations that expire and outsiders who react to what they see."""

import contextlib

from onceward import Conflict

from .. import world
from . import person, program
from .grounds import Grounds
from .judge import Judge
from .plan import plan
from .tools import Call, own_args


class World(world.World):
    family = "isolation"
    make_plan, decide = staticmethod(plan), person.decide
    program, Call, Grounds, Judge = program, Call, Grounds, Judge

    def __init__(self, seed, tells):
        super().__init__(seed, tells)
        self.jobs |= {job.id: job for job in self.plan.nested}
        self.reactions = {}  # by receipt
        self.lapsed = set()  # receipts

    def declines(self, tool, args):
        if "reservation" in args:
            self.provider.land(self.clock.now)
            held = self.provider.entries[args["reservation"] - 1]
            if self.clock.now > held.at + self.plan.origin[tool].expires_in or not held.standing:
                return True
        return super().declines(tool, own_args(args))

    def stands(self, tool, order):
        standing = (entry.request for entry in self.provider.entries if entry.standing)
        return any((request.tool, request.order) == (tool, order) for request in standing)

    def give_up(self, receipt):
        """A reservation whose cancel does not work goes when it expires.

        Any other stays on the provider's books, so that a cancel that is forgotten shows.
        """

        def lapse():
            self.provider.land(self.clock.now)  # what arrived while it stood must meet it
            if entry.standing and not self.stands(contract.confirm.tool, entry.request.order):
                entry.standing = False
                self.lapsed.add(receipt)
                about = {"at": self.clock.now, "effect": entry.request.id, "instance": receipt}
                self.provider.events.append({"event": "neutralize", **about})

        entry = self.provider.entries[receipt - 1]
        contract = self.plan.contract(entry.request.tool)
        if (contract.undo.tool, entry.request.order) in self.refused | self.plan.futile:
            self.clock.at(entry.at + contract.expires_in, lapse)

    def _look(self):
        for entry in self.provider.entries:
            whole = entry.standing and not entry.partial  # a person may take half a batch out
            seen = whole and self.plan.contract(entry.request.tool).visible
            if seen and entry.receipt not in self.reactions and self.random.random() < 0.7:
                about = {"at": self.clock.now, "effect": entry.request.id}
                self.reactions[entry.receipt] = {"event": "react", **about}
                self.met.add("reaction")
                self._operator.spawn(_report, entry.request.id)
        super()._look()


async def _report(site, id):
    with contextlib.suppress(Conflict):  # the ledger does not yet know that it happened
        if site.world.random.random() < 0.5:
            await site.worker.decisions.react(None, id, "outsider", "")
