"""A black-box provider whose books can be exported."""

import csv
import time
from collections import Counter, deque
from datetime import UTC, datetime
from typing import NamedTuple

import onceward as ow


class Charge(NamedTuple):
    receipt: str
    order: str
    sent_id: str
    tenant: str | None
    at: float


class Books:
    """`faults` strike one request each: "lose_request", "lose_reply", "twice" or "forget"."""

    def __init__(self):
        self.charges, self.faults, self._made = [], deque(), 0

    def charge(self, order):
        fault, attempt = self.faults.popleft() if self.faults else None, ow.current()
        for _ in range({"lose_request": 0, "twice": 2}.get(fault, 1)):
            self._made += 1
            made = Charge(f"0{self._made}", order, attempt.effect_id, attempt.tenant, time.time())
            self.charges += [made] * (fault != "forget")
        if fault in ("lose_request", "lose_reply"):
            raise TimeoutError("no reply")
        return made.receipt

    def tool(self, app, **options):
        @app.tool(**{"key": "order", "wait": 0, "pause_after": None, **options})
        async def charge(order: str, email: str = "") -> str:
            return self.charge(order)

        return charge

    @property
    def counts(self):
        return Counter(charge.order for charge in self.charges)

    def export(self, path, *more):
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["Receipt", "Order", "Reference"])
            writer.writerows([*(charge[:3] for charge in self.charges), *more])
        return path


def period():
    """The options for an export that is complete from the start of the test until now."""
    now = datetime.now(UTC).isoformat()
    return "--complete-from", "2020-01-01T00:00Z", "--complete-until", now
