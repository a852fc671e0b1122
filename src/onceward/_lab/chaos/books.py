"""What the provider's records say of a cycle's deals, and whether each ended as they call for.

A deal may end as other than committed only for these causes:

- Aborted as refused, vetoed or denied: the provider refused its payment, it was over budget, or its
  approver denied it.
- Aborted as expired: its reservation was of the kind that lapses, and the ledger gives that cause.
- Aborted as premise_lost: it read an account or built on another's write, and a write to that
  account was undone.
- Aborted as residue: it was refused, and its undo was hollow.
- Held as unknown: its provider is the black box.
- Held as expired: it has paid, and its short reservation ran out before the confirm.
- Held as behind: it waits for a resource or a dependency, and shares an account or a scene with a
  deal that is rightly held.
"""

from collections.abc import Mapping
from typing import Any

from ..._core.safety.holds import Hold
from ..._runtime.session import Status
from . import terms
from .agent import lost_deadlock
from .deals import Deal, Scene
from .plan import Records
from .world import resource

Event = dict[str, Any]

ABORTED = ("refused", "vetoed", "denied", "expired", "premise_lost", "residue")
HELD = ("unknown", "expired", "behind")


class Books:
    """`done` has each time that a deal's effect took effect, undos aside."""

    def __init__(self, deals: list[Deal], records: Records) -> None:
        self.deals, self.records = deals, records
        self.events: list[Event] = records.events
        self.done: list[Event] = [event for event in self.events if "item" in event]
        self.gone = {e["instance"]: e for e in self.events if e["event"] == "neutralize"}

    def of(self, deal: Deal) -> list[Event]:
        return [event for event in self.done if deal.owns(event["item"])]

    def standing(self, events: list[Event]) -> list[Event]:
        return [event for event in events if event["instance"] not in self.gone]

    def on(self, account: str) -> list[Event]:
        return [event for event in self.done if event.get("resource") == resource(account)]

    def outcomes(self, statuses: Mapping[str, Status]) -> dict[Deal, tuple[str, ...]]:
        """For each: committed, stuck or wrongly_aborted, or else aborted or held with the cause."""
        outcomes: dict[Deal, tuple[str, ...]] = dict.fromkeys(self.deals, ("stuck",))
        # Each round can excuse those that wait behind one that the last has excused.
        for _ in self.deals:
            held = [deal for deal in self.deals if outcomes[deal][0] == "held"]
            for deal in self.deals:
                if outcomes[deal] == ("stuck",) and (status := statuses.get(deal.workflow_id)):
                    outcomes[deal] = self._outcome(deal, status, held)
        return outcomes

    def _outcome(self, deal: Deal, status: Status, held: list[Deal]) -> tuple[str, ...]:
        if status.state == "committed":
            return ("committed",)
        if status.state in ("aborted", "residue") and not lost_deadlock(status):
            cause = self._cause(deal, status)
            return ("aborted", cause) if cause else ("wrongly_aborted",)
        excuses = [self._excuse(deal, hold, held) for hold in status.holds]
        return ("held", excuses[0]) if excuses and all(excuses) else ("stuck",)

    def _cause(self, deal: Deal, status: Status) -> str:
        said, refused = status.cause or "", self._refused(deal)
        if status.state == "residue":
            return "residue" if deal.scene is Scene.HOLLOW_UNDO and terms.PAY in refused else ""
        accounts = deal.accounts or (deal.partner,)
        undone = any(e["instance"] in self.gone for account in accounts for e in self.on(account))
        causes = {
            "refused": terms.PAY in refused,
            "vetoed": "over budget" in deal.twists and "vetoed" in said,
            "denied": "denied" in deal.twists and deal.item("bill") in self.records.signed,
            "expired": "brief" in deal.twists and "expired" in said,
            "premise_lost": deal.function in ("follow", "post") and "rests on" in said and undone,
        }
        return next((cause for cause, shown in causes.items() if shown), "")

    def _excuse(self, deal: Deal, hold: Hold, held: list[Deal]) -> str:
        if hold.kind == "unknown":
            return "unknown" if deal.kind == terms.BLACK_BOX else ""
        if hold.kind in ("resource", "dependency"):
            ahead = (o.id == deal.partner or {*o.accounts} & {*deal.accounts} for o in held)
            return "behind" if any(ahead) else ""
        too_late = terms.follower(terms.OPTION, terms.CONFIRM) in self._refused(deal)
        expired = (hold.kind == "expired" and "brief" in deal.twists) or (
            hold.kind == "refused" and too_late
        )
        paid = any(terms.step_of(event["tool"]) == terms.PAY for event in self.of(deal))
        return "expired" if expired and paid else ""

    def _refused(self, deal: Deal) -> set[str]:
        calls = (call for call in self.records.calls if deal.owns(call.order))
        return {terms.step_of(call.tool) for call in calls if call.status == "declined"}
