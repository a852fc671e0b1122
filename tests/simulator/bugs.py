"""Bugs to plant in the handling of effects and of a workflow's end. Each shows in the grid."""

import asyncio
import math

from onceward._core.effect import changes, evidence, sharing, steps
from onceward._core.effect.key import Key
from onceward._core.effect.state import Effect
from onceward._core.records import identity
from onceward._core.records.types import Head
from onceward._runtime.early_answer import EarlyAnswer
from onceward._runtime.effect.dispatch import Dispatcher
from onceward._runtime.effect.invoke import Invocation
from onceward._runtime.workflow import finish, undo

from .planting import Bug, altered, always, does_nothing, giving, within
from .wire import Wire


def _as_not_sent(observed, effect, number, reply, ended):
    return observed(effect, number, reply._replace(seen="not_sent"), ended)


def _unless_forgotten(_, effect, span):
    return span.latest < steps.forgotten_at(effect)


def _unfenced(init, call, timeout, _, *more):
    init(call, timeout, always(True), *more)


def _as_ended(observe, dispatcher, stream, effect, reply, value, ended, *more):
    ended = ended or dispatcher._lease.now().latest
    return observe(dispatcher, stream, effect, reply, value, ended, *more)


def _forgetting_holds(decide, run, ending):
    run.unmet.clear()
    return decide(run, ending)


def _undo_anything(_, effect, body, fact):
    changes._open_undo(effect, effect.contract.undo, fact)


def _only_for_a_commit(resolved, run, ids, or_parked=False):
    return resolved(run, ids if or_parked else [], or_parked)


async def _leave_at_once(leave, run, id):
    if run.effect(id).state == "unknown":
        await run.store.change([run.stream, run.key(id)], lambda d: undo._give_up(run, d, id))
    return await leave(run, id)


def _unknown_as_confirmed(sound, effect):
    return sound(altered(effect, outcome="confirmed") if effect.state == "unknown" else effect)


def _partial_as_confirmed(weigh, effect, body, fact):
    weigh(effect, body | {"seen": "confirmed"} if body["seen"] == "partial" else body, fact)


def _keeping_the_id(decided, effect, body, fact):
    barred = effect.barred
    decided(effect, body, fact)
    effect.barred = barred


def _acknowledge_at_once(append, wire, write):
    append(wire, write)
    done = asyncio.Future()
    done.set_result([Head(part.after.log_id + len(part.records)) for part in write.parts])
    return done


BUGS = {
    "send again when a lease expires": Bug(
        "A1", within(evidence.lost, evidence.observed, _as_not_sent), "black box", "killed"
    ),
    "trust an early absent": Bug(
        "A1", {evidence._proves_absence: _unless_forgotten}, "lookup", "late commit"
    ),
    "trust an absent that comes after the retention": Bug(
        "A1",
        within(evidence._proves_absence, steps.forgotten_at, always(math.inf)),
        "lookup, forgets",
        "outage",
    ),
    "skip the fence": Bug("A1", {Invocation.__init__: _unfenced}, "lookup", "frozen"),
    "repeat after the key has expired": Bug(
        "A1",
        within(steps._repeat, Effect.window_closes.fget, giving(lambda at: at and math.inf)),
        "dedupes briefly",
        "outage",
    ),
    "take a timeout for the end of a thread": Bug(
        "A1",
        {Dispatcher._observe: _as_ended, Dispatcher._late: does_nothing},
        "lookup",
        "slow thread",
    ),
    "commit although Held was swallowed": Bug(
        "A2", {finish._decide: _forgetting_holds, finish._can_commit_at_once: always(True)}
    ),
    "undo an effect that another workflow shares": Bug(
        "A2",
        {
            changes._on_undoing: _undo_anything,
            sharing.undo_if_abandoned: lambda sound, effect: sound(altered(effect, members={})),
        },
    ),
    "undo under unknown": Bug(
        "A3",
        {
            changes._on_undoing: _undo_anything,
            undo.resolved: _only_for_a_commit,
            undo._leave: _leave_at_once,
            sharing.undo_if_abandoned: _unknown_as_confirmed,
        },
    ),
    "keep quiet about residue": Bug("A4", {sharing.residue: always(None)}, fault="401"),
    "let a refusal speak for an earlier attempt": Bug(
        "A4", within(changes._conclude, Effect.doubts.fget, always([]))
    ),
    "undo while a stray attempt may land": Bug(
        "A1", {steps.settled_at: always(0.0)}, "idempotent", "late commit"
    ),
    "take half a batch for the whole": Bug(
        "wrong result", {changes._weigh: _partial_as_confirmed}, "lookup", "batch half applied"
    ),
    "keep the id of a batch that a person removed": Bug(
        "spent id", {changes._on_decided: _keeping_the_id}, "dedupes", "batch half applied"
    ),
    "repeat a call that was given up": Bug(
        "given up", within(steps._repeat, Effect.revocable.fget, always(True)), "dedupes"
    ),
    "send before the intent is durable": Bug("write first", {Wire.append: _acknowledge_at_once}),
    "go on before an outcome is durable": Bug(
        "write first", {EarlyAnswer.change: lambda _, early, *more: early._store.change(*more)}
    ),
    "send a voided id again": Bug(
        "needless abort", {identity.sent_id: lambda _, effect_id, round: effect_id}, "void"
    ),
    "forget to wake a suspended workflow": Bug("stuck", {Key.woken: always([])}, "black box"),
}
