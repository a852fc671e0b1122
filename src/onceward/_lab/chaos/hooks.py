"""Judges what the `records` and `complete` hooks achieved, by the provider's own books.

A batch has four items, and one that is applied twice is A1. Its hook asks which are missing, and
sends those in a request that meets every fault and that nothing deduplicates. Half of the first
five sends of such a batch get only halfway.

Two counts fail the cycle. `needless_disputes` are those where the provider has no second copy, and
no overdue commit that had been ruled out. `needed_a_person` are batches with the hook that are
still half applied or held at the end.
"""

from . import terms
from .judge import Evidence, Result
from .outcomes import Truth
from .plan import OVERDUE
from .provider import operation

COUNTS = ("listings", "disputes", "needless_disputes", "half_applied", "needed_a_person")


def judge(result: Result, truth: Truth, evidence: Evidence) -> None:
    result.add("hooks", "listings", by=truth.records.listings)
    _disputes(result, truth, evidence)
    _batches(result, truth, evidence)


def _disputes(result: Result, truth: Truth, evidence: Evidence) -> None:
    sends = (call for call in truth.records.calls if call.verb == "send")
    names = {call.id: operation(call.tool, call.order) for call in sends}
    ruled_out = {e["effect"] for e in evidence.events if _rules_out(e)}
    for id in (row["effect_id"] for row in evidence.log if row["route_status"] == "listed"):
        name = names.get(id, id)
        copies, breach = len(truth.copies(name)), truth.breaches.get(name)
        # An overdue commit can also land between being ruled out and being sent again.
        unexpected = copies and breach and breach.how == OVERDUE and id in ruled_out
        result.add("hooks", "disputes")
        if copies < 2 and not unexpected:
            problem = f"A listing put {name} in dispute, and the provider's books give no cause."
            result.fail(problem, "hooks", "needless_disputes")


def _rules_out(event: dict[str, object]) -> bool:
    return event.get("outcome") == "failed" and "source" in event


def _batches(result: Result, truth: Truth, evidence: Evidence) -> None:
    """Those of providers that have the hook, and that kept to their contract for this batch."""
    for order in truth.script.orders:
        name, status = order.operation(terms.BATCH), evidence.statuses.get(order.workflow_id)
        if order.kind not in terms.CAN_COMPLETE or name in truth.breaches:
            continue
        if any(event["partial"] for event in truth.externalized(name)):
            result.add("hooks", "half_applied")
            holds = status.holds if status else ()
            kinds = {hold.kind for hold in holds if operation(hold.tool, order.id) == name}
            is_held = bool(kinds - {"disputed"} if truth.overtaken(name) else kinds)
            if is_held or any(copy["partial"] for copy in truth.copies(name)):
                problem = f"{name} was half applied, and is left to a person."
                result.fail(problem, "hooks", "needed_a_person")
