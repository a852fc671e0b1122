"""What the SQL function `onceward.permit` does, in memory."""

import math
from dataclasses import dataclass


@dataclass
class Permit:
    tenant: str
    timeout: float
    running: bool = True
    sent_at: float | None = None


class Permits:
    """Those of one tool. `ended` gives the end of a lease that is known to be over."""

    def __init__(self, ended):
        self.rows = {}  # by lease and number
        self._ended = ended

    def exchange(self, request, now):
        self._take_note(request, now)
        limits, granted, pause = request.limits, [], 0.0
        earlier = recent(limits.rate, self.rows.values(), now) if limits.rate else ()
        for number, tenant in request.wanted:
            rows = list(self.rows.values())
            if is_spent(limits.rate, rows, now):
                ends = (
                    row.sent_at + limits.rate.seconds if row.sent_at else now for row in earlier
                )
                pause = min(ends, default=now) - now
                break
            if is_full(limits.concurrency, rows):
                break
            own = [row for row in rows if row.tenant == tenant]
            if is_full(limits.tenant_concurrency, own) or is_spent(limits.tenant_rate, own, now):
                continue
            if (request.epoch, number) not in self.rows:
                self.rows[request.epoch, number] = Permit(tenant, request.timeout)
                granted.append(number)
        return granted, pause

    def _take_note(self, request, now):
        for epoch, number, running, sent_at in request.news:
            if (row := self.rows.get((epoch, number))) and row.running:
                row.running, row.sent_at = running, sent_at
        rates = filter(None, (request.limits.rate, request.limits.tenant_rate))
        period = max((rate.seconds for rate in rates), default=-math.inf)
        for (epoch, number), row in list(self.rows.items()):
            if row.running and (gone := self._ended(epoch)) is not None:
                row.running, row.sent_at = gone + row.timeout > now, row.sent_at or gone
            is_ours = epoch == request.epoch and number < request.below
            if row.running and is_ours and number not in request.kept:
                row.running, row.sent_at = False, row.sent_at or now
            if not row.running and (row.sent_at is None or row.sent_at + period <= now):
                del self.rows[epoch, number]


def is_full(most, rows):
    return most is not None and sum(row.running for row in rows) >= most


def recent(rate, rows, now):
    return [row for row in rows if (row.sent_at or now) + rate.seconds > now]


def is_spent(rate, rows, now):
    return rate is not None and len(recent(rate, rows, now)) >= rate.calls
