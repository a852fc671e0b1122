"""What the ledger's SQL does, in memory. A test holds it to the answers of PostgreSQL."""

import itertools
import math
from dataclasses import dataclass

from pydantic_core import from_json, to_json

from onceward._core.effect.limits import QUEUED
from onceward._core.records.restated import LATEST, RESTATED
from onceward._core.records.types import Fact, Head, Record, Tail


@dataclass
class Line:
    """A stream's line in the index."""

    head: int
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

    def crash(self):
        self._alive = {epoch: self._durable[epoch] for epoch in self._alive}

    def append(self, write):
        for part in write.parts:
            if part.records and len(self.log.get(part.stream, ())) != part.after.log_id:
                return "conflict"
        guarded = write.fenced and any(part.records for part in write.parts)
        if guarded and self._alive.get(write.epoch, -math.inf) <= self._now():
            return "fenced"
        heads = []
        for stream, after, records, row in write.parts:
            facts = self.log.setdefault(stream, [])
            for kind, effect_id, body in records:
                stored = Record(kind, effect_id, from_json(to_json(body)))
                facts.append(Fact(stored, write.at, write.epoch))
            heads.append(Head(head := after.log_id + len(records)))
            if stream not in self.index or self.index[stream].head <= head:
                self.index[stream] = Line(head, *row)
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
        return taken

    def _queued(self, tool):
        return [
            (stream, line.topic.removeprefix(QUEUED))
            for stream, line in self.index.items()
            if line.code == f"tool:{tool}" and line.due_at is None
            if (line.topic or "").startswith(QUEUED)
        ]

    def backlog(self, app, tools):
        return [], [tool for tool in tools if self._queued(tool)]

    def dequeue(self, app, tool, last, served, seconds, most):
        rows = [
            r for r in self._queued(tool) if r[1] not in served and (last is None or r[1] > last)
        ]
        for stream, _ in rows[:most]:
            self.index[stream].due_at = self._now() + seconds
        return rows[:most]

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
                or (line.owner is not None and self._alive.get(line.owner, -math.inf) <= now)
            )
        ]
