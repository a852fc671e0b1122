"""Judges a cycle's jobs by the plan, the operator's words and the provider's records.

- needless_hold: a workflow was at any time held for a kind of mishap that it had not met. A
  harmless deploy, a step that fails in passing and one whose error is caught call for no hold.
- wrong_effects: a job has ended with other effects standing than its plan has, sent an amount that
  it had not asked for, or sent something on a correction that does not fit.
- crash_loop: a step has killed more than three workers for each time that it was let go.
- decided_twice: a repeated decision was accepted.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...._core.workflow.mishap import CRASHES
from ..judge import Evidence, Result
from ..plan import Call, Records
from . import plan
from .duty import Word
from .plan import BALANCE, DEPOSIT, POSTAGE, Job, Mishap, Release, Stage

NEEDLESS_HOLD = "needless_hold"
VIOLATIONS = ("wrong_effects", "crash_loop", "decided_twice")
ENDED = ("committed", "aborted", "residue")
OUTCOMES = ("committed", "aborted", "stuck", "wrongly_aborted")
REMEDIES = {Release.OLD: "rolled back", Release.MENDED: "mended"}

# The holds that say that code does not fit its work, and the mishaps that are a reason for each.
_REASONS: dict[str, tuple[Mishap, ...]] = {
    "diverged": plan.HARMFUL,
    "unasked": (),
    "unfinished": (),
    "bug": (Mishap.BUG,),
    "failing": (Mishap.STEP_DOWN,),
    "result_lost": (Mishap.NO_RESULT, Mishap.WRONG_RESULT),
}
_ASKED_BEFORE = {
    Stage.OPEN: (DEPOSIT,),
    Stage.HELD: (DEPOSIT, BALANCE),
    Stage.COMMITTING: (DEPOSIT, BALANCE, POSTAGE),
}


@dataclass
class Facts:
    """The sets and `late` have ids of jobs. `deaths` counts the workers that a step killed."""

    jobs: list[Job] = field(default_factory=list)
    remedy: Release = Release.OLD
    struck: set[str] = field(default_factory=set)
    held: set[str] = field(default_factory=set)  # for want of their tool
    late: dict[str, str] = field(default_factory=dict)  # when the rig gave up waiting, and how
    words: list[Word] = field(default_factory=list)
    deaths: int = 0

    def said(self, job: Job, having: str) -> list[Word]:
        return [w for w in self.words if w.workflow_id == job.workflow_id and having in w.command]


def decided_at(job: Job, facts: Facts, calls: list[Call]) -> float:
    """When it was first refused or given up. Infinite if it never was."""
    refusals = (c.arrived for c in calls if job.declined and c.order == job.item(POSTAGE))
    return min([*refusals, *(word.at for word in facts.said(job, "--abort"))], default=float("inf"))


def judge(result: Result, facts: Facts, records: Records, evidence: Evidence) -> None:
    holds = _holds(evidence)
    _needless_holds(result, facts, holds)
    for job in facts.jobs:
        outcome, row = _outcome(job, facts, records, evidence), ("mishaps", job.mishap)
        if outcome in ENDED:
            result.add(*row, outcome)
        else:
            story = facts.late.get(job.id) or evidence.story(job.workflow_id)
            result.fail(f"{job.workflow_id} is {outcome}: {story}", *row, outcome)
        if job.id in facts.struck:
            result.add(*row, "struck")
            result.add(*row, "held", by=_was_held(job, facts, holds.get(job.workflow_id, {})))
            if job.stage and job.mishap in (*plan.HARMLESS, *plan.HARMFUL):
                result.add("deploys", job.stage)
            result.add("cases", NEEDLESS_HOLD, by=job.mishap in plan.HARMLESS)
        for violation, problem in _violations(job, facts, records, outcome):
            result.fail(f"{job.workflow_id}: {problem}", "violations", violation)
    killers = {job.workflow_id for job in facts.jobs if job.mishap is Mishap.STEP_KILLS}
    crashed = {id for id, kinds in holds.items() if "crashed" in kinds}
    crashed |= {word.workflow_id for word in facts.words if word.kind == "crashed"}
    result.add("bystanders_held", by=len(crashed - killers))
    result.add("commands", by=len(facts.words))
    result.add("deploys", REMEDIES[facts.remedy], by=bool(facts.jobs))


def _holds(evidence: Evidence) -> dict[str, dict[str, str]]:
    """The reason for each kind of hold that each workflow has ever had of its own."""
    found: dict[str, dict[str, str]] = {}
    for row in (row for row in evidence.log if row["route_status"] == "suspended"):
        body, own = json.loads(row["payload"]), found.setdefault(row["workflow"], {})
        if mishap := body.get("mishap"):
            own.setdefault(mishap["kind"], mishap["reason"])
        elif own_hold := body.get("snag"):
            own.setdefault(own_hold[0], own_hold[-1])
    return found


def _needless_holds(result: Result, facts: Facts, holds: dict[str, dict[str, str]]) -> None:
    """For orders, deals and messages every deploy is harmless, since their code stays the same."""
    mishaps = {job.workflow_id: job.mishap for job in facts.jobs}
    for id, kinds in holds.items():
        for kind, reason in kinds.items():
            if kind in _REASONS and mishaps.get(id) not in _REASONS[kind]:
                problem = f"{id} was held as {kind}, and nothing harmful had struck it: {reason}"
                result.fail(problem, "anomalies", NEEDLESS_HOLD)


def _was_held(job: Job, facts: Facts, kinds: dict[str, str]) -> bool:
    """Whether its mishap held it. For a careless word, whether a person had to answer again."""
    if job.mishap is Mishap.WRONG_CORRECTION:
        return len(facts.said(job, "approve")) > 1
    if job.mishap is Mishap.WRONG_RESULT and len(facts.said(job, "--result")) > 1:
        return True
    if job.mishap is Mishap.STEP_KILLS:
        return "crashed" in kinds
    asked_again = any(word.kind == "result_lost" for word in facts.said(job, "--result"))
    return asked_again or job.id in facts.held or not _REASONS.keys().isdisjoint(kinds)


def _outcome(job: Job, facts: Facts, records: Records, evidence: Evidence) -> str:
    status = evidence.statuses.get(job.workflow_id)
    if status is None or status.state not in ENDED or job.id in facts.late:
        return "stuck"
    if status.state == "committed":
        return "committed"
    decided = decided_at(job, facts, records.calls) < float("inf")
    return "aborted" if decided and status.state == "aborted" else "wrongly_aborted"


def _violations(
    job: Job, facts: Facts, records: Records, outcome: str
) -> Iterator[tuple[str, str]]:
    if outcome in ENDED:
        for problem in _wrong_effects(job, facts, records, outcome == "committed"):
            yield "wrong_effects", problem
    allowed = CRASHES * (1 + len(facts.said(job, "continue")))
    if job.mishap is Mishap.STEP_KILLS and facts.deaths > allowed:
        yield "crash_loop", f"its step killed {facts.deaths} workers."
    for word in facts.said(job, "onceward") if job.mishap is Mishap.REPEATED else ():
        if word.careless and not word.exit_code:
            yield "decided_twice", f"`{' '.join(word.command)}` was accepted a second time."


def _wrong_effects(job: Job, facts: Facts, records: Records, committed: bool) -> Iterator[str]:
    sends = [c for c in records.calls if job.owns(c.order) and not c.tool.endswith(plan.REFUND)]
    items = {call.id: call.order for call in sends}
    gone = {event["instance"] for event in records.events if event["event"] == "neutralize"}
    done = [e for e in records.events if e["event"] == "externalize" and e["effect"] in items]
    standing = sorted(items[str(e["effect"])] for e in done if e["instance"] not in gone)
    parts = [DEPOSIT, BALANCE, POSTAGE]
    if job.mishap is Mishap.STEP_CAUGHT:
        parts.append(plan.FALLBACK)
    if job.mishap is Mishap.ADDED_EFFECT and any(
        word.kind == "diverged" for word in facts.said(job, "continue")
    ):
        parts.append(plan.INSURANCE)
    if standing != (wanted := sorted(map(job.item, parts if committed else ()))):
        yield f"{standing} stand at the provider, and {wanted} should."

    dearer = job.mishap is Mishap.CHANGED_DEFAULT and job.begins_on is Release.NEW
    price: object = plan.NEW_PRICE if dearer else plan.PRICE
    prices = dict.fromkeys(_ASKED_BEFORE[job.stage or Stage.COMMITTING], price)
    if job.mishap in plan.AT_THE_TILL and not job.declined:
        prices[BALANCE] = done[0]["instance"] if done else None  # it passes the receipt on
    for part, cents in prices.items():
        if wrong := {call.cents for call in sends if call.order == job.item(part)} - {cents}:
            yield f"its {part} was sent with {wrong.pop()}, and was asked for with {cents}."
    if job.mishap is Mishap.WRONG_CORRECTION:
        sound = (word.at for word in facts.said(job, "approve") if not word.careless)
        approved = min(sound, default=float("inf"))
        if any(call.order == job.item(BALANCE) and call.arrived < approved for call in sends):
            yield "its balance was sent on a correction that does not fit."
