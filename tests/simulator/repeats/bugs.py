"""Faults to plant in the rule for repeats and in its facts, and clients with no runtime at all."""

from onceward._core.dedup import admission, dedup, receipts
from onceward._runtime.ports import Code
from onceward.integrations._agents.repeats import Past

from ..bugs import Bug
from . import site, world
from .client import Client, Reply
from .plan import DOORS
from .server import UpstreamError

BUGS = {
    "take an error for proof": Bug(
        "duplicate",
        [(dedup._of_same, '"doubt" if nature.hides_acts', '"go" if nature.hides_acts')],
        seed=16,
    ),
    "send a rewording of what is unknown": Bug(
        "duplicate",
        [(dedup._of_alike, 'if undecided else "hold"', 'if undecided else "go"')],
        seed=70,
    ),
    "answer a repeat with the first success": Bug(
        "false success", [(dedup._of_same, 'return "decline" if', 'return "join" if')]
    ),
    "overlook a write that came between": Bug(
        "needless", [(dedup._of_same, "old.recent and not old.overtaken", "old.recent")], seed=28
    ),
    "take a new idempotency_key for a new call": Bug(
        "duplicate", [(dedup.without_tokens, "_with_tokens(args, tokens.append)", "args")], seed=18
    ),
    "overlook that a client runs its task again": Bug(
        "duplicate", [(admission._facts, "rerun=in_task or ", "rerun=")], seed=16
    ),
    "trust a success that has no receipt": Bug(
        "duplicate",
        [(receipts.unsure, "if lacks_receipt(", "if False and lacks_receipt(")],
        seed=158,
    ),
    "take a model to have heard what it has not": Bug(
        "duplicate", [(Past._as_alike, "missed=missed", "missed=False")], seed=141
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
