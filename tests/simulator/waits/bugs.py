"""Bugs to plant in waits, schedules, versions and limits. Each breaks one of the judge's rules."""

import math

from onceward._app.workflow import Declared
from onceward._core.effect import evidence
from onceward._core.workflow import schedule, signals
from onceward._core.workflow.state import Workflow
from onceward._core.workflow.waits import Waits
from onceward._runtime.effect.backlog import Backlog
from onceward._runtime.effect.dispatch import Dispatcher
from onceward._runtime.effect.gate import Gate, Permit
from onceward._runtime.effect.limiter import Limiter
from onceward._runtime.session import WorkflowSession
from onceward._runtime.workflow import versions

from ..mishaps.host import here
from ..planting import Bug, always, does_nothing, giving


def _keeping_what_is_taken(after, waits, fact, done):
    later = after(waits, fact, done)
    return later._replace(untaken=waits.untaken) if fact.record.kind == "woke" else later


def _by_timers_alone(_, workflow):
    return min((workflow.waits.all[slot].until or math.inf for slot in workflow.dormant), default=0)


def _sleeping_on(resume, workflow, *more):
    dormant = workflow.dormant
    resume(workflow, *more)
    workflow.dormant = dormant if workflow.cause else ()


def _a_second_later(row):
    return row._replace(due_at=row.due_at + 1) if row.state == "waiting" and row.due_at else row


def _for_anybody(record):
    return record._replace(body=record.body | {"to": ""})


def _in_each_worker(scheduled):
    def opening(time):
        made = scheduled.opening(time)
        return made._replace(id=f"{made.id} {here().process.name}")

    return scheduled._replace(opening=opening)


def _releasing_at_once(start, permit):
    may_start = start(permit)
    permit.release()
    return may_start


def _releasing_first(late, dispatcher, stream, effect, call, permit, *more):
    permit.release()
    return late(dispatcher, stream, effect, call, permit, *more)


def _as_unused(release, gate, permit):
    permit.started = None
    release(gate, permit)


def _apart_in_each_worker(acquire, gate, tenant, *more):
    return acquire(gate, f"{tenant} {gate.lease.epoch}", *more)


def _silence_as_not_sent(observed, effect, number, reply, ended):
    seen = "not_sent" if reply.seen == "unknown" and ended else reply.seen
    return observed(effect, number, reply._replace(seen=seen), ended)


BUGS = {
    "end a timer a little early": Bug("early timer", {Waits.ready_at: giving(lambda t: t - 0.02)}),
    "start at once what was delayed": Bug("early timer", {Workflow.wakes_at.fget: always(0.0)}),
    "wake a second late": Bug("late: ", {Workflow.row: giving(_a_second_later)}),
    "keep a signal that was taken": Bug("taken twice", {Waits.after: _keeping_what_is_taken}),
    "forget a signal's key": Bug(
        "taken twice", {Waits.with_signal: giving(lambda w: w._replace(payloads={"": ""}))}
    ),
    "drop the signals that came early": Bug(
        "lost signal", {Waits.anew: giving(lambda waits: waits._replace(untaken=()))}
    ),
    "take the newest signal first": Bug(
        "out of order",
        {Waits.offer: lambda offer, w, slot: offer(w._replace(untaken=w.untaken[::-1]), slot)},
    ),
    "give a nested workflow's signal to any": Bug(
        "misdelivered", {signals.handed_on: giving(_for_anybody)}, seed=65
    ),
    "forget the order in which waits ended": Bug(
        "saw otherwise", {Waits.after: lambda after, waits, fact, _: after(waits, fact, 0)}, seed=64
    ),
    "let no signal wake a workflow": Bug("stuck", {Workflow.wakes_at.fget: _by_timers_alone}),
    "sleep on after an abort": Bug("stuck", {Workflow._resume: _sleeping_on}, seed=17),
    "run a schedule in each worker": Bug(
        "double run",
        {
            Declared.scheduled: giving(_in_each_worker),
            schedule.Schedule._on_scheduled: always(None),
        },
    ),
    "run a schedule ahead of its time": Bug(
        "early run",
        {schedule.latest_time: lambda last, cron, at, now: last(cron, at, now + 0.5)},
        seed=10,
    ),
    "skip a time of a schedule": Bug(
        "stuck: the schedule", {schedule.latest_time: giving(lambda t: t if t and t % 2 else None)}
    ),
    "let old code run newer work": Bug("wrong version", {versions.lacking: always(None)}, seed=53),
    "give old work the new version": Bug(
        "saw otherwise: the version",
        {WorkflowSession.version: lambda *_: here().shop.version},
        seed=12,
    ),
    "free a permit when its call starts": Bug(
        "over the limit: concurrency", {Permit.start: _releasing_at_once}, seed=7
    ),
    "free a permit at its call's timeout": Bug(
        "over the limit: concurrency", {Dispatcher._late: _releasing_first}, seed=28
    ),
    "forget a call once it has ended": Bug(
        "over the limit: rate", {Gate.release: _as_unused}, seed=3
    ),
    "count a tenant's calls in each worker": Bug(
        "over the limit: tenant_concurrency", {Gate.acquire: _apart_in_each_worker}, seed=60
    ),
    "count a tenant's rate in each worker": Bug(
        "over the limit: tenant_rate", {Gate.acquire: _apart_in_each_worker}
    ),
    "let in all who wait for the default limit": Bug(
        "over the limit: the default", {Gate._room: always(64)}, seed=29
    ),
    "keep a Retry-After from other workers": Bug(
        "Retry-After ignored", {Limiter._tell: does_nothing}, seed=35
    ),
    "leave a backlog in the ledger": Bug("stuck", {Backlog._refill: does_nothing}, seed=3),
    "send again after silence": Bug("A1", {evidence.observed: _silence_as_not_sent}, seed=10),
}
