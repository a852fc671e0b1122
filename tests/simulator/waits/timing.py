"""What docs/waits.md and docs/schedules.md promise, as the workflows and their senders saw it."""

import math
from datetime import datetime

from ..loop import START

LATE = 0.4  # a quarter of a second, and the statements that follow


class Waits:
    def __init__(self, world, judge):
        self._world, self._clock, self._judge = world, world.clock, judge
        self._began = {}  # by place: when its code first came to the wait
        self._due = {}  # the earliest time at which that can be up
        self._signals = {}  # by payload
        self._first_try, self._sent = {}, {}  # by payload: when its sender began, and was answered
        self._answered = set()
        self._taken = {}  # each payload's place

    def _report(self, problem):
        self._judge.problems.append(problem)

    def beginning(self, place, when):
        now = self._began.setdefault(place, self._clock.now)
        if isinstance(when, datetime):
            self._due[place] = when.timestamp()
        else:
            self._due[place] = math.inf if when is None else now + when

    def slept(self, place, is_alone):
        if self._judge.saw(place, "its end"):
            self._check_time(place, is_alone)

    def _check_time(self, place, is_alone):
        if (early := self._due[place] - self._clock.now) > 0:
            self._report(f"early timer: that of {place} ended {early:.4f} seconds before its time")
        self._check_pace(place, self._due[place], is_alone)

    def _check_pace(self, place, ready, is_alone):
        late = self._clock.now - max(ready, self._began[place])
        if late > LATE and is_alone and self._world.is_calm and not self._world.plan.cramped:
            self._report(f"late: {place} went on {late:.2f} seconds after it could")

    def sending(self, signal):
        self._signals[signal.payload] = signal
        self._first_try.setdefault(signal.payload, self._clock.now)

    def sent(self, signal):
        if signal.payload in self._sent:
            self._world.met.add("signal: repeated")
        elif signal.to in self._world.jobs and signal.to not in self._judge.begun:
            self._world.met.add("signal: early")
        self._sent.setdefault(signal.payload, self._clock.now)
        self._answered.add(signal.payload)

    def refused(self, signal):
        self._answered.add(signal.payload)
        self._world.met.add("signal: refused")
        if signal.payload in self._sent or not self._world.grounds.cover("", signal.payload):
            self._report(f"refused signal: {signal.payload}")

    def has_had_all(self, id):
        return all(signal.payload in self._answered for signal in self._world.plan.expected[id])

    def _untaken(self, ids, name, sent_by):
        signals = (self._signals[p] for p, at in self._sent.items() if at < sent_by)
        ours = (s.payload for s in signals if s.to in ids and name in (None, s.name))
        return [payload for payload in ours if payload not in self._taken]

    def received(self, place, ids, name, payload, is_alone):
        """A payload of None stands for a timeout."""
        if not self._judge.saw(place, payload):
            return
        if payload is None:
            self._world.met.add("receive: timed out")
            self._check_time(place, is_alone)
            for missed in self._untaken(ids, name, self._due[place]):
                self._report(f"lost signal: {place} timed out although it had been sent {missed}")
            return
        signal = self._signals[payload]
        if signal.to not in ids or signal.name != name:
            self._report(f"misdelivered: {place} took {payload}")
        if (first := self._taken.setdefault(payload, place)) != place:
            self._report(f"taken twice: {payload}, by {first} and by {place}")
        for older in self._untaken([signal.to], name, self._first_try[payload]):
            self._report(f"out of order: {place} took {payload} before {older}")
        self._world.met.update(["signal: to a nested workflow"] * (signal.to != ids[0]))
        self._check_pace(place, self._sent.get(payload, math.inf), is_alone)

    def returning(self, job):
        for payload in self._untaken([job.id], None, math.inf):
            self._report(f"lost signal: {job.id} never got {payload}")


class Schedule:
    def __init__(self, world, judge):
        self._world, self._judge, self._crons = world, judge, world.plan.crons
        self._runs = {}  # by second: what tells its workflow from any other
        self._changes = world.plan.deployed_at is not None and len({*self._crons.values()}) > 1

    def running(self, second, stamp):
        problems, now = self._judge.problems, self._world.clock.now - START
        self._world.met.add("schedule: run")
        if self._runs.setdefault(second, stamp) != stamp:
            problems.append(f"double run: of the schedule's time {second}")
        if now < second or not any(second in times for _, times in self._crons.values()):
            problems.append(f"early run: of the schedule's time {second}, at {now:.4f}")

    def unfinished(self):
        """Once it has run, its last time must too. With no fault, all of them must."""
        if not self._crons:
            return []
        times = self._crons[1][1]
        if self._world.clock.now < START + self._crons[2 if self._changes else 1][1][-1] + LATE:
            return ["the schedule"]
        if not self._world.is_calm:
            times = times[-1:] if self._runs and not self._changes else ()
        return [f"the schedule's time {second}" for second in times if second not in self._runs]

    def conclude(self):
        if self._runs and not self._changes and len(self._runs) < len(self._crons[1][1]):
            self._world.met.add("schedule: a time skipped")
