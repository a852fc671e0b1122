"""Faults to plant in the protections against A5 to A8. Each shows in the family `isolation`."""

from onceward._core import history
from onceward._core.effect import evidence, sharing, steps
from onceward._core.effect.state import Effect
from onceward._core.isolation import deadlock, profiles
from onceward._core.isolation.dependencies import fate
from onceward._core.isolation.resource import Resource
from onceward._core.workflow import release
from onceward._runtime.workflow import commit, dependencies, ordering, staging, undo

from ..bugs import Bug

BUGS = {
    "let a call out before the decision": Bug(
        "A5", [(profiles.breach, "profile == SPECULATION_SAFE and", "False and")]
    ),
    "let a call out that has no undo": Bug(
        "A4", [(profiles.breach, "profile == COMPENSATION_SAFE and", "False and")]
    ),
    "take an undo at its word": Bug(
        "A4", [(evidence.verified, '= reply.seen == "gone"', "= True")]
    ),
    "release in the order of staging": Bug(
        "wrong order",
        [(release.in_order, "sorted(ranks, key=ranks.__getitem__)", "list(ranks)")],
        seed=107,
    ),
    "rely on a reservation that has expired": Bug(
        "too late", [(release.expires, "* (1 - spare)", "* 1000")], seed=341
    ),
    "hide reservations from the checks": Bug(
        "wrong check", [(staging.unreleased, "if counts(ask.part) and", "if False and")]
    ),
    "forget what a read has seen": Bug(
        "A6", [(dependencies.of_read, "if effect not in undone", "if False")], seed=50
    ),
    "commit on work that was lost": Bug(
        "A6", [(fate, "if lost or (declared and ended and not decided)", "if False")]
    ),
    "leave a losing branch standing": Bug(
        "leftover", [(undo.discard, "if a.part in inner", "if False")]
    ),
    "share a resource across groups": Bug(
        "A7", [(Resource._grant, "group is None or claim.group != group", "group is None")]
    ),
    "grant a resource that is held": Bug("A7", [(Resource._grant, "if any(", "if False and any(")]),
    "show outsiders what is not final": Bug(
        "A8", [(profiles.breach, "and contract.visible:", "and False:")]
    ),
    "write on a stale read": Bug("lost update", [(ordering.acquire, "version < since", "False")]),
    "send without an approval": Bug(
        "unapproved", [(steps.awaits_approval, "approval.by is None or ", "")]
    ),
    "send on an approval that has expired": Bug(
        "unapproved", [(steps.awaits_approval, " or approval.until <= now.latest", "")]
    ),
    "ignore a correction": Bug(
        "unapproved", [(Effect._on_approved, 'if "args" in body', "if False")]
    ),
    "release before all is approved": Bug(
        "too early", [(commit._advance, "if item.request.approval]", "if False]")], seed=49
    ),
    "leave a deadlock be": Bug("stuck", [(deadlock.cycle, "return path", "return []")]),
    "take any wait for a deadlock": Bug(
        "needless abort", [(deadlock.cycle, "path = paths.popleft()", "return paths.popleft()")]
    ),
    "export a call as lasting until a sharer has left": Bug(
        "A7", [(history._of_key, "if not was_resolved or", "if True or")], seed=17856
    ),
    "keep quiet about an exposure": Bug(
        "unreported",
        [(sharing.exposure, "if not (effect.contract.visible or", "if not (False and")],
    ),
}
