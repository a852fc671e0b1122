"""Bugs to plant in the rule for repeats and in its facts, and clients with no runtime at all."""

from onceward._core.dedup import admission, dedup, doubts, receipts
from onceward._core.dedup.agent_repeats import Past
from onceward._runtime.ports import Code

from ..planting import Bug, always, giving, instead, within
from . import site, world
from .client import Client, Reply
from .plan import DOORS
from .server import UpstreamError

BUGS = {
    "take an error for proof": Bug("duplicate", {dedup._of_same: instead("doubt", "go")}, seed=16),
    "send a rewording of what is unknown": Bug(
        "duplicate", {dedup._of_alike: instead("hold", "go")}, seed=70
    ),
    "answer a repeat with the first success": Bug(
        "false success", {dedup._of_same: instead("decline", "join")}
    ),
    "overlook a write that came between": Bug(
        "needless",
        {dedup._of_same: lambda sound, old, nature: sound(old._replace(overtaken=False), nature)},
        seed=28,
    ),
    "take a new idempotency_key for a new call": Bug(
        "duplicate", {dedup.without_tokens: lambda _, args: (args, [])}, seed=1
    ),
    "overlook that a client runs its task again": Bug(
        "duplicate", within(admission._facts, doubts.tasks, always([])), seed=16
    ),
    "trust a success that has no receipt": Bug(
        "duplicate", within(receipts.unsure, receipts.lacks_receipt, always(False)), seed=716
    ),
    "take a model to have heard what it has not": Bug(
        "duplicate", {Past._as_alike: giving(lambda old: old._replace(missed=False))}, seed=141
    ),
}


class _Plain(site.Site):
    """Sends each call straight to its server."""

    Client = Client

    def _code(self):
        return Code({}, {})

    async def open(self):
        """There is nothing to start."""

    close = open

    async def answer(self, client, call):
        try:
            return Reply("success", await self.world.servers.write(self, call.wish, None))
        except (UpstreamError, ConnectionError) as error:
            return Reply("error", str(error))


class PlainRetries(world.World):
    doors = dict.fromkeys(DOORS, _Plain)
