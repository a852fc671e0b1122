"""Whether a workflow came to the end that the provider's own records call for.

An order must commit, or abort after the provider refused it. It may be held only as:

- unknown: its provider is the black box, and no reply said that the effect was partial.
- half_applied: the held batch is half applied, its tool has no `complete` hook, and the hold is
  `partial`. On the black box a reply must have said so. There and on `listing`, the hold may also
  be `unknown`.
- key_expired: the hold is `unknown`, the effect's key has expired, and no reply gave its outcome.
  Workers run on for one back-off after the expiry and the last fault, so a late repeat shows as A1.
- disputed: a contract was broken on purpose for the held effect, or it was `overtaken`.
"""

import itertools
import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..._core.effect import steps
from ..._core.safety.holds import Hold
from ..._runtime.session import Status
from . import terms
from .plan import DOUBLED, OVERDUE, Records
from .provider import operation
from .script import Blow, Order, Script

ENDED = ("committed", "refused")
HELD = ("unknown", "half_applied", "key_expired", "disputed")
FAILURES = ("stuck", "wrongly_aborted")

BACKOFF = steps.BACKOFF.lasting(terms.SHORT_WINDOW)  # between sends, by the time that a key expires


class Breach(NamedTuple):
    """A request that was made to break its tool's contract."""

    how: str
    tool: str
    order: str
    late_reply: str | None = None  # what a worker heard of it


class Truth:
    """What the provider saw, and what the workers `said` of the freeze that they were set.

    `frozen` has the processes that were frozen at some time.
    """

    def __init__(
        self, script: Script, records: Records, said: Mapping[str, str], frozen: Collection[int]
    ) -> None:
        self.script, self.records = script, records
        self._now, self._frozen = time.monotonic(), frozen
        self._sends = [call for call in records.calls if call.verb == "send"]
        broken = [Breach(OVERDUE, c.tool, c.order) for c in self._sends if c.fault == OVERDUE]
        broken += [Breach(DOUBLED, c.tool, c.order) for c in self._sends if c.doubled]
        # The other kinds promise to survive it, so what comes of it there is an anomaly.
        if "freezing" in said and script.freezes and script.freezes.kind == terms.LOOKUP:
            sent = said["freezing"], script.freezes.id, said.get("late reply")
            broken.append(Breach(Blow.SEND_AFTER_FREEZE, *sent))
        self.breaches = {operation(breach.tool, breach.order): breach for breach in broken}

    def breaches_of(self, order: Order) -> list[str]:
        return [name for name, breach in self.breaches.items() if breach.order == order.id]

    def copies(self, name: str) -> list[dict[str, Any]]:
        """The last event of each entry that an order's sends to one tool have made."""
        ids = {call.id for call in self._sends if operation(call.tool, call.order) == name}
        done = (e for e in self.records.events if e["event"] == "externalize")
        return [*{e["instance"]: e for e in done if e["effect"] in ids}.values()]

    def externalized(self, name: str) -> list[dict[str, Any]]:
        return [event for event in self.records.events if event.get("operation") == name]

    def seen_duplicate(self, name: str) -> bool:
        """Whether a worker got a reply that shows the duplicate which a breach caused."""
        return self.breaches[name].late_reply == "done" and len(self.copies(name)) > 1

    def listable_duplicate(self, name: str) -> bool:
        can_list = terms.kind_of(self.breaches[name].tool) in terms.CAN_LIST
        return can_list and len(self.copies(name)) > 1

    def overtaken(self, name: str) -> bool:
        """Whether another worker went on with a batch that a frozen one had half applied.

        That one cannot tell, once it is thawed, that its request had left before that.
        """
        sends = [call for call in self._sends if operation(call.tool, call.order) == name]
        pairs = itertools.combinations(sends, 2)
        return any(
            a.status == "partial" and a.pid in self._frozen and a.pid != b.pid for a, b in pairs
        )

    def unflagged(self, order: Order, status: Status | None) -> list[str]:
        """The operations whose duplicate workers can know of, and that are not in dispute."""
        names = (name for name in self.breaches_of(order) if not flagged(name, order, status))
        return [
            name for name in names if self.seen_duplicate(name) or self.listable_duplicate(name)
        ]

    def outcome(self, order: Order, status: Status | None) -> str:
        """One of `ENDED`, `HELD` and `FAILURES`."""
        if status is None:
            return "stuck"
        if status.state == "committed":
            return "committed"
        if status.state in ("aborted", "residue"):
            refused = status.state == "aborted" and "declined" in self._answers(order)
            return "refused" if refused else "wrongly_aborted"
        excuses = [self._excuse(order, hold) for hold in status.holds]
        return excuses[0] if excuses and "stuck" not in excuses else "stuck"

    def may_yet_repeat(self, order: Order, status: Status | None, calm_at: float) -> bool:
        """Whether workers have still to show that they do not send a key which has expired."""
        if status is None or self.outcome(order, status) != "key_expired":
            return False
        expired_at = max(self._expires_at(order, hold) for hold in status.holds)
        return self._now < max(expired_at, calm_at) + BACKOFF

    def _excuse(self, order: Order, hold: Hold) -> str:
        name = operation(hold.tool, order.id)
        if hold.kind == "disputed" and (name in self.breaches or self.overtaken(name)):
            return "disputed"
        answers = self._answers(order, hold.tool)
        if order.kind == terms.BLACK_BOX:
            # It cannot be asked, so only a reply can tell of a part, and a fault may lose that.
            if "partial" in answers:
                return "half_applied" if hold.kind in ("unknown", "partial") else "stuck"
            return "unknown" if hold.kind == "unknown" else "stuck"
        # A listing ends an unknown only by a whole record, or by none.
        is_part = hold.kind == "partial" or (hold.kind, order.kind) == ("unknown", terms.LISTING)
        if is_part and any(copy["partial"] for copy in self.copies(name)):
            return "stuck" if order.kind in terms.CAN_COMPLETE else "half_applied"
        if hold.kind == "unknown" and name in self.script.plan.expiring:
            proved = answers & {"done", "declined", "partial"}
            if not proved and self._expires_at(order, hold) <= self._now:
                return "key_expired"
        return "stuck"

    def _expires_at(self, order: Order, hold: Hold) -> float:
        window = self.script.plan.terms[hold.tool].dedupes_for
        if copies := self.externalized(operation(hold.tool, order.id)):
            return float(copies[0]["at"]) + window
        # No send got through. A worker cannot know that, and must take the key to be ageing.
        return hold.since.timestamp() - time.time() + time.monotonic() + window

    def _answers(self, order: Order, tool: str | None = None) -> set[str | None]:
        return {c.status for c in self._sends if c.order == order.id and tool in (None, c.tool)}


def flagged(name: str, order: Order, status: Status | None) -> bool:
    holds = status.holds if status else ()
    return any(h.kind == "disputed" and operation(h.tool, order.id) == name for h in holds)
