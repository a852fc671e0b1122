"""Bugs to plant in the protections against A5 to A8. Each shows in the family `isolation`."""

import math

from onceward._core import history
from onceward._core.effect import changes, evidence, sharing, steps
from onceward._core.isolation import deadlock, profiles, resource
from onceward._core.isolation.dependencies import Fate, fate
from onceward._core.workflow import abort, commit, release
from onceward._runtime.workflow import dependencies, ordering, staging

from ..planting import Bug, always, giving


def _ignoring(ignored):
    def breach(sound, profile, contract, staged):
        return None if profile == ignored else sound(profile, contract, staged)

    return {profiles.breach: breach}


def _stands_as_gone(verified, undo, reply, span):
    return verified(undo, reply._replace(seen="gone") if reply.seen == "stands" else reply, span)


async def _without_reservations(unreleased, run, caller):
    whole = await unreleased(run, caller)
    return whole and whole._replace(unreleased=[i for i in whole.unreleased if not i.reserved])


def _waiting_only_if(given):
    def awaits_approval(sound, effect, now):
        return sound(effect, now) and bool(effect.approval.by) == given

    return {steps.awaits_approval: awaits_approval}


def _uncorrected(approved, effect, body, fact):
    approved(effect, {name: value for name, value in body.items() if name != "args"}, fact)


def _first_wait(_, start, graph, workflows):
    return [wait for wait in graph[start] if not wait.shares][:1]


BUGS = {
    "let a call out before the decision": Bug("A5", _ignoring(profiles.SPECULATION_SAFE)),
    "let a call out that has no undo": Bug("A4", _ignoring(profiles.COMPENSATION_SAFE)),
    "take an undo at its word": Bug("A4", {evidence.verified: _stands_as_gone}),
    "release in the order of staging": Bug(
        "wrong order",
        {release.in_order: lambda _, staged, confirms: [*staged, *confirms]},
        seed=107,
    ),
    "rely on a reservation that has expired": Bug(
        "too late", {release.expires: giving(lambda at: at + 10_000)}, seed=341
    ),
    "hide reservations from the checks": Bug(
        "wrong check", {staging.unreleased: _without_reservations}
    ),
    "forget what a read has seen": Bug("A6", {dependencies.of_read: always([])}, seed=50),
    "commit on work that was lost": Bug(
        "A6", {fate: giving(lambda found: Fate() if found.cause else found)}
    ),
    "leave a losing branch standing": Bug("leftover", {abort.asked_in: always([])}),
    "share a resource across groups": Bug(
        "A7", {resource._can_share: lambda _, claim, group: group is not None}
    ),
    "grant a resource that is held": Bug("A7", {resource._can_share: always(True)}),
    "show outsiders what is not final": Bug("A8", _ignoring(profiles.EXTERNALLY_MEDIATED)),
    "write on a stale read": Bug(
        "lost update", {ordering._oldest_read: giving(lambda v: None if v is None else math.inf)}
    ),
    "send without an approval": Bug("unapproved", _waiting_only_if(given=True)),
    "send on an approval that has expired": Bug("unapproved", _waiting_only_if(given=False)),
    "ignore a correction": Bug("unapproved", {changes._on_approved: _uncorrected}),
    "release before all is approved": Bug(
        "too early", {commit._get_approvals: always(None)}, seed=49
    ),
    "leave a deadlock be": Bug("stuck", {deadlock.cycle: always([])}),
    "take any wait for a deadlock": Bug("needless abort", {deadlock.cycle: _first_wait}),
    "export a call as lasting until a sharer has left": Bug(
        "A7", {history._prolongs_call: always(True)}, seed=17856
    ),
    "keep quiet about an exposure": Bug("unreported", {sharing.exposure: always(None)}),
}
