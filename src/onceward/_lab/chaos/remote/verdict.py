"""Judges what the agents' callers were told, and how their work ended.

Work must end as `outcomes` says, and a caller that lives must be told of that end. An effect may
not stay held as unknown if an agent that lives has had its receipt. Besides:

- false_success: a caller was given a receipt that is not that of its own, standing effect.
- false_refusal: a caller was told of a refusal, and the provider had refused nothing of its work.
- late_start: an agent started an order that it had held while it was frozen past its lease.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...._core.records.identity import effect_id_in
from ...._core.safety.holds import Hold
from ...._runtime.session import Status
from ..judge import Result
from ..outcomes import FAILURES, Truth
from ..provider import operation
from ..script import Order
from .blows import Dealt
from .plan import OUTCOMES, SAGA, sort_of


@dataclass
class Facts:
    truth: Truth
    statuses: dict[str, Status]  # of the sagas
    holds: list[Hold]
    unheld: set[str]  # the effects of calls that have not ended, and are not held either
    said: dict[int, dict[str, Any]]  # by the pid of each agent
    living: set[int]
    abandoned: set[str]

    @property
    def progress(self) -> object:
        states = {id: status.state for id, status in self.statuses.items()}
        return states, self.said, self.truth.records.events

    def told(self, order: Order) -> list[Any]:
        return [said[order.id] for said in self.said.values() if order.id in said]

    def status(self, order: Order) -> Status | None:
        """A refusal frees a key, so a later call under it may be held."""
        if sort_of(order) == SAGA:
            return self.statuses.get(order.workflow_id)
        told = self.told(order)
        if told and told[0] != "refused":
            return Status(order.id, "committed")
        ids = {effect_id_in(c.id) for c in self.truth.records.calls if c.order == order.id}
        # One whose order never reached its agent has left no id at the provider.
        holds = [h for h in self.holds if h.effect_id in ids or h.args.get("order") == order.id]
        if holds:
            return Status(order.id, "held", holds=tuple(holds))
        return Status(order.id, "aborted") if told else None

    def outcome(self, order: Order) -> str:
        status = self.status(order)
        if status is None and order.id in self.abandoned:
            return "abandoned"
        outcome = self.truth.outcome(order, status)
        if status is None or outcome in FAILURES:
            return outcome
        if outcome in OUTCOMES:
            return outcome if len(self.told(order)) >= len(order.callers) else "stuck"
        proofs = (f"got {operation(hold.tool, order.id)}" for hold in status.holds)
        has_proof = any(proof in self.said[pid] for proof in proofs for pid in self.living)
        return "stuck" if has_proof else "held"


def judge(result: Result, work: list[Order], facts: Facts, dealt: Dealt) -> None:
    for order in work:
        outcome = facts.outcome(order)
        result.add("sorts", sort_of(order), outcome)
        result.add("providers", order.kind, outcome)
        if outcome in FAILURES:
            story = f"{facts.status(order)}, and its callers were told {facts.told(order)}"
            result.problems.append(f"{order.id} is {outcome}: {story}.")
        for violation, problem in _untruths(order, facts.truth, facts.told(order)):
            result.fail(f"{order.id}: {problem}", "violations", violation)
    result.problems += (f"The call {id} has not ended, and is not held." for id in facts.unheld)
    if dealt.started_late(facts.said):
        problem = f"An agent started the attempt {dealt.attempt} after it was thawed."
        result.fail(problem, "violations", "late_start")


def _untruths(order: Order, truth: Truth, told: list[Any]) -> Iterator[tuple[str, str]]:
    records = truth.records
    gone = {event["instance"] for event in records.events if event["event"] == "neutralize"}
    standing = [
        {e["instance"] for e in truth.externalized(order.operation(step)) if not e["partial"]}
        - gone
        for step in order.steps
    ]
    is_refused = any(call.order == order.id and call.status == "declined" for call in records.calls)
    for word in told:
        if word == "refused":
            if not is_refused:
                yield "false_refusal", "its caller was told of a refusal, and there was none."
        # A staged step gives its caller no receipt.
        elif not (all(standing) and all(r in s for r, s in zip(word, standing, strict=False))):
            yield "false_success", f"its caller was given {word}, and what stands is {standing}."
