"""What the provider does beyond the grid's: reads, confirms, and undos that take nothing back."""

from onceward._lab.chaos.provider import Answer, Request

from .. import tools
from .plan import account_of


def own_args(args):
    """A confirm is given those of its reservation."""
    return args.get("args", args)


class Call(tools.Call):
    def _look(self, hook, id):
        provider, plan = self._world.provider, self._world.plan
        provider.land(self._clock.now)
        if hook == "verify":
            stands = provider.entries[self._order.undoes.result - 1].standing
            return Answer("stands" if stands else "gone")
        if hook != "send":
            return super()._look(hook, id)
        # A resource covers only those who name it.
        seen = [
            entry.receipt
            for entry in provider.entries
            if {self._contract.tool, entry.request.tool} <= plan.contended
            and (plan.contract(entry.request.tool).resource or not self._contract.resource)
            and account_of(entry.request.order) == self._order.args["order"]
            and entry.standing
            and not entry.partial
        ]
        return Answer("done", seen)

    def _send(self, fault):
        answer = super()._send(fault)
        if self._order.undoes and self._world.plan.origin[self._contract.tool].confirm:
            self._world.give_up(self._order.undoes.result)
        return answer

    def _request(self):
        world, tool, order = self._world, self._contract.tool, self._order
        name, declined = own_args(order.args)["order"], world.declines(tool, order.args)
        if not order.undoes:
            return Request(tool, order.sent_id, name, None, declined)
        if (tool, name) in world.plan.futile:
            world.met.add("futile undo")
            return Request(tool, order.sent_id, f"#{order.undoes.result}", None, declined)
        return super()._request()
