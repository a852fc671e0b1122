"""The tools that every worker has, for a workflow's messages, asks, signals and starts of others.

Their provider is the ledger itself, which deduplicates for good.
"""

import json
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from .._core.effect.contract import ASK, POST, SIGNAL, START, Contract
from .._core.errors import Conflict, Invalid, Refused
from .._core.isolation.profiles import Policy
from .._core.messaging.message import Letter
from .._core.messaging.producer import sender_of
from .._core.records.identity import Request, given, key_text
from .._core.workflow.opening import Opening
from .._core.workflow.signals import Sending
from .._runtime.effect.own_tool import OwnTool
from .._runtime.ports import Caller, Order
from .._runtime.worker import Worker
from .._runtime.workflow import signals

if TYPE_CHECKING:
    from .bus import Bus

Act = Callable[[Worker, "Bus", Order], Awaitable[str | None]]


def message_request(letter: Letter) -> Request:
    args = {name: getattr(letter, name) for name in ("destination", "key", "payload", "ordered")}
    args |= {"tenanted": True} if letter.tenanted else {}
    if letter.asks:
        args |= {"asks": True, "waiter": letter.waiter}
        return Request(ASK, key_text(ASK.tool, [letter.destination, letter.key]), args, ("waiter",))
    return Request(POST, key_text(POST.tool, [letter.destination, letter.key]), args)


async def _post(worker: Worker, bus: "Bus", order: Order) -> str:
    return await bus.send(Letter(sender_of(worker.app), **order.args))


def signal_request(sending: Sending, keyed: bool) -> Request:
    id, name, key, payload, _, too_early = sending
    args = {"workflow_id": id, "name": name, "key": key if keyed else None, "payload": payload}
    own = key_text(SIGNAL.tool, [id, name, key]) if keyed else None
    return Request(SIGNAL, own, args | {"too_early": too_early}, ("too_early",))


async def _signal(worker: Worker, bus: "Bus", order: Order) -> None:
    terms = order.args | {"key": order.args["key"] or order.sent_id, "by": worker.app}
    await signals.send(worker.store, worker.app, Sending(**terms))


def start_request(opening: Opening) -> Request:
    """Its `terms` are no part of its identity, since a deploy or a clock may change them."""
    fields = ("name", "args", "keyed", "tenant", "namesake", "version", "delay", "not_before")
    terms = {name: getattr(opening, name) for name in fields}
    terms |= {"defaulted": sorted(opening.defaulted), "secret": list(opening.secret)}
    args = {
        "workflow": opening.id if opening.keyed else opening.id.rpartition(":")[0],
        "args": json.loads(given(opening.args, opening.defaulted)),
        "terms": terms | {"policy": opening.policy.stored},
    }
    marks = (f"{place}/{mark}" for mark in opening.secret for place in ("args", "terms/args"))
    return Request(START.hiding(marks), opening.id if opening.keyed else None, args, ("terms",))


async def _start(worker: Worker, bus: "Bus", order: Order) -> str:
    terms = order.args["terms"]
    id = order.args["workflow"] + ("" if terms["keyed"] else f":{order.sent_id[:32]}")
    read = {"policy": Policy.read(terms["policy"]), "secret": tuple(terms["secret"])}
    await worker.workflows.start(Caller(), opening := Opening(id, **terms | read))
    worker.hurry()
    return opening.id


class BuiltIn(OwnTool):
    worker: Worker
    bus: "Bus"

    def __init__(self, contract: Contract, act: Act) -> None:
        async def in_ledger(order: Order) -> str | None:
            try:
                return await act(self.worker, self.bus, order)
            except (Conflict, Invalid) as error:
                raise Refused(str(error), stored=True) from None

        super().__init__(contract, lambda work: self.bus.tasks.spawn(work), in_ledger)


def tools() -> dict[str, BuiltIn]:
    """Each is yet to be given its worker and its bus."""
    acts: dict[Contract, Act] = {POST: _post, ASK: _post, SIGNAL: _signal, START: _start}
    return {contract.tool: BuiltIn(contract, act) for contract, act in acts.items()}
