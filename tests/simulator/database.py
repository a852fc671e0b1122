"""What the ledger's SQL does, in memory. A test holds it to the answers of PostgreSQL."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

from pydantic_core import from_json, to_json

from onceward._core.effect.limits import QUEUED
from onceward._core.records.restated import LATEST, RESTATED
from onceward._core.records.types import Fact, Head, Record, Tail

from .permits import Permits


@dataclass
class Line:
    """A stream's line in the index."""

    head: int
    opened_at: float
    app: str
    label: str | None
    code: str
    state: str
    owner: int | None
    due_at: float | None
    held_at: float | None
    blocked: bool
    place: None  # no message is simulated
    topic: str | None


def _restated(log):
    return max((n for n, fact in enumerate(log) if fact.record.kind == RESTATED), default=0)


class Database:
    def __init__(self, now):
        self.log = {}
        self.index = {}
        self.on_append = lambda write: None
        self._now = now
        self._alive = {}  # when each lease that has not ended expires
        self._durable = {}  # the same before the latest renewal, which a crash can lose
        self._ended = {}
        self._epochs = itertools.count(1)
        self._permits = defaultdict(lambda: Permits(self._ended.get))  # by tool
        self._cooldowns = {}  # by tool and tenant

    def crash(self):
        self._alive = {epoch: self._durable[epoch] for epoch in self._alive}

    def lives(self, epoch):
        return self._alive.get(epoch, -math.inf) > self._now()

    def append(self, write):
        for part in write.parts:
            if part.records and len(self.log.get(part.stream, ())) != part.after.log_id:
                return "conflict"
        guarded = write.fenced and any(part.records for part in write.parts)
        if guarded and not self.lives(write.epoch):
            return "fenced"
        heads = []
        for stream, after, records, row in write.parts:
            facts = self.log.setdefault(stream, [])
            for kind, effect_id, body in records:
                stored = Record(kind, effect_id, from_json(to_json(body)))
                facts.append(Fact(stored, write.at, write.epoch))
            heads.append(Head(head := after.log_id + len(records)))
            line = self.index.get(stream)
            if not line or line.head <= head:
                self.index[stream] = Line(head, line.opened_at if line else write.at, *row)
        for stream in write.wakes:
            if (line := self.index.get(stream)) and line.owner is None:
                line.due_at, line.blocked = self._now(), False
        self.on_append(write)
        return heads

    def read(self, heads):
        logs = {stream: self.log.get(stream, []) for stream in heads}
        starts = {s: _restated(logs[s]) if h == LATEST else h.log_id for s, h in heads.items()}
        return {s: Tail(log[starts[s] :], Head(len(log))) for s, log in logs.items()}

    def before_last(self, stream, last):
        return Head(max(len(self.log.get(stream, ())) - last, 0))

    def named(self, start):
        return [stream for stream in self.index if stream.startswith(start)]

    def renew(self, epoch, seconds):
        if epoch is not None and epoch not in self._alive:
            return None
        epoch, expires = epoch or next(self._epochs), self._now() + seconds
        self._durable[epoch], self._alive[epoch] = self._alive.get(epoch, expires), expires
        return epoch, self._now(), ""

    def end_lease(self, epoch):
        if epoch in self._alive:
            self._ended[epoch] = min(self._alive.pop(epoch), self._now())

    def expiry(self, epoch):
        if self._alive.get(epoch, math.inf) <= self._now():
            self.end_lease(epoch)
        return self._ended.get(epoch)

    def sweep(self, app, codes, seconds, most):
        now, due = self._now(), []
        for epoch in list(self._alive):
            self.expiry(epoch)
        for stream, line in self.index.items():
            if line.owner is not None and line.owner not in self._alive:
                line.owner, line.due_at = None, now
                line.code = "loss" if stream.startswith("effect:") else line.code
            if line.due_at is not None and line.due_at <= now and line.code in codes:
                due.append((line.due_at, stream))
        taken = [stream for _, stream in sorted(due)[:most]]
        for stream in taken:
            self.index[stream].due_at = now + seconds
        return [(stream, self.index[stream].label or "") for stream in taken]

    def sweep_fairly(self, app, codes, last, seconds, most):
        now, shares = self._now(), defaultdict(list)
        for stream, line in self.index.items():
            if line.code.startswith("workflow:") and line.due_at is not None and line.due_at <= now:
                shares[line.label].append((line.due_at, stream))
        ours = (
            s for s, due in shares.items() if s > last and self.index[min(due)[1]].code in codes
        )
        return self._hand_out({share: shares[share] for share in ours}, seconds, most)

    def _hand_out(self, shares, seconds, most):
        """Equally many of each of the first shares, the oldest first."""
        first = sorted(shares)[:most]
        taken = [
            (stream, s) for s in first for _, stream in sorted(shares[s])[: most // len(first)]
        ]
        for stream, _ in taken:
            self.index[stream].due_at = self._now() + seconds
        return taken

    def _queues(self, tool):
        queues = defaultdict(list)  # by tenant
        for stream, line in self.index.items():
            is_queued = line.due_at is None and (line.topic or "").startswith(QUEUED)
            if is_queued and line.code == f"tool:{tool}":
                queues[line.topic.removeprefix(QUEUED)].append((line.opened_at, stream))
        return queues

    def backlog(self, app, tools):
        cooldowns = [(*whose, end) for whose, end in self._cooldowns.items() if end > self._now()]
        queued = (line for line in self.index.values() if (line.topic or "").startswith(QUEUED))
        codes = {line.code for line in queued if line.due_at is None}
        return cooldowns, [tool for tool in tools if f"tool:{tool}" in codes]

    def dequeue(self, app, tool, last, served, seconds, most):
        queues = self._queues(tool).items()
        ours = {t: queue for t, queue in queues if t not in served and (last is None or t > last)}
        return self._hand_out(ours, seconds, most)

    def cool(self, app, tool, tenant, until):
        self._cooldowns[tool, tenant] = max(until, self._cooldowns.get((tool, tenant), 0))

    def permit(self, request):
        return self._permits[request.tool].exchange(request, self._now())

    def postpone(self, stream, due_at, fault):
        if fault:
            raise RuntimeError(f"no record is ever altered here, and yet: {fault}")
        if stream in self.index:
            self.index[stream].due_at = due_at

    def revisit(self, app, codes):
        for line in self.index.values():
            if line.code in codes and line.held_at is not None and line.due_at is None:
                line.due_at = self._now()

    def retry_mishaps(self, app, codes):
        for line in self.index.values():
            held = line.held_at is not None and line.owner is None
            if line.code in codes and line.topic == "mishap" and held:
                line.due_at = self._now()

    def held(self, app):
        now = self._now()
        return [
            (stream, None, min(line.held_at, now))
            for stream, line in self.index.items()
            if line.held_at is not None
            and line.topic != "residue"
            and (
                line.held_at <= now
                or line.due_at is not None
                or (line.owner is not None and not self.lives(line.owner))
            )
        ]
