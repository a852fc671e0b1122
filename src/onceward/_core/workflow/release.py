"""The order in which a commit releases its effects, and how long a reservation can be relied on."""

from collections.abc import Mapping
from dataclasses import replace

from ..effect.contract import POST, Contract
from ..effect.state import Effect
from ..records.identity import Request, digest
from .state import Staged

LAST_PART = 0.1  # of a reservation's life, in which nothing irreversible is staked on it

RESERVATION, UNDOABLE, UNDOABLE_SEEN, IRREVERSIBLE, CONFIRM, IRREVERSIBLE_SEEN, MESSAGE = range(7)


def rank(contract: Contract) -> int:
    if contract.tool == POST.tool:
        return MESSAGE
    if contract.expires_in is not None:
        return RESERVATION
    if contract.undo:
        return UNDOABLE_SEEN if contract.visible else UNDOABLE
    return IRREVERSIBLE_SEEN if contract.visible else IRREVERSIBLE


def in_order(staged: Mapping[str, Staged], confirms: Mapping[str, Staged]) -> list[str]:
    """Whatever can be taken back goes first, then what may be refused, then what may not be.

    So a refusal of the first irreversible effect still finds everything undoable, and after it
    come the confirms, which a provider has promised to accept. News to outsiders follows, and
    messages go last.
    """
    ranks = {slot: rank(item.request.contract) for slot, item in staged.items()}
    seen = [slot for slot in ranks if ranks[slot] == IRREVERSIBLE_SEEN]
    if seen and IRREVERSIBLE not in ranks.values():
        ranks[seen[0]] = IRREVERSIBLE
    ranks |= dict.fromkeys(confirms, CONFIRM)
    return sorted(ranks, key=ranks.__getitem__)


def confirm_slot(reservation: Effect) -> str:
    return f"{reservation.id}:confirm"


def confirm_name(reservation: Effect) -> str:
    """That of the key under which its confirm is, whichever workflow or run asks for that."""
    return digest(confirm_slot(reservation))


def confirm_of(reservation: Effect, contract: Contract) -> Staged:
    """An effect of its own, shared by all who share the reservation."""
    args = {"reservation": reservation.result, "args": reservation.args}
    ordered = reservation.contract
    contract = replace(contract, resource=ordered.resource, commutes=ordered.commutes)
    request = Request(
        contract, reservation.key, args, resource=reservation.resource, tenant=reservation.tenant
    )
    return Staged(confirm_name(reservation), request)


def expires(reservation: Effect, spare: float = 0.0) -> float:
    """The earliest time at which it may lapse, less a `spare` share of its life."""
    began = reservation.attempts[0].started if reservation.attempts else reservation.created
    return began + (reservation.contract.expires_in or 0.0) * (1 - spare)
