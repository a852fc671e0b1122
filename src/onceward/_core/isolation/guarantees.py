"""Which of A1 to A8 a workflow is safe from, given its policy and its tools' contracts."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..dedup.retry_report import RETRIES, Exposure
from ..effect.contract import Basis, Contract
from ..workflow import release
from . import recourse
from .profiles import (
    COMPENSATION_SAFE,
    EXTERNALLY_MEDIATED,
    PROFILES,
    SPECULATION_SAFE,
    UNKNOWN_SAFE,
    Policy,
    breach,
)
from .recourse import Gap, Ground, Standing, assumed, declared
from .uses import Traits, Use, listed, traits

EXCLUDED, BY_HOLDING, NOT_EXCLUDED = VERDICTS = ("excluded", "excluded by holding", "not excluded")

LIMITS = {
    "outcome": "An unknown outcome cannot be resolved with no authoritative source",
    "conflict": "A conflict between irreversible effects cannot be repaired afterwards",
    "reaction": "An outsider's reaction cannot be taken back",
    "atomicity": "Several irreversible effects cannot be released atomically",
}


@dataclass(frozen=True)
class Cause:
    """Why one tool keeps an anomaly from being excluded outright."""

    tool: str
    verdict: str
    why: str
    missing: str


@dataclass(frozen=True)
class Guarantee:
    verdict: str  # the worst of its causes
    required: bool  # whether a profile of the workflow forbids the anomaly
    causes: tuple[Cause, ...]
    basis: Basis | None  # established if all that it rests on is; None if nothing is promised
    rests_on: tuple[Ground, ...]


@dataclass(frozen=True)
class Breach:
    """A use of a tool that raises `Unsafe`."""

    tool: str
    staged: bool
    profile: str
    why: str
    listed: bool  # the workflow's `tools` name this very use


@dataclass(frozen=True)
class Guarantees:
    anomalies: dict[str, Guarantee]
    unsafe: tuple[Breach, ...]
    approvals: dict[str, str]  # by tool: always, or by rule
    limits: dict[str, tuple[str, ...]]  # those of LIMITS that apply, with their tools
    tools: tuple[Traits, ...]

    @property
    def sound(self) -> bool:
        """Whether the workflow gets what it requires, and can use what it lists."""
        unmet = any(g.required and g.verdict == NOT_EXCLUDED for g in self.anomalies.values())
        return not (unmet or any(use.listed for use in self.unsafe))


class _Plan(NamedTuple):
    """All that a workflow can get to do."""

    require: tuple[str, ...]
    reads: list[Contract]
    writes: list[Use]
    keyless: set[str]
    exposed: Mapping[str, Exposure]


_Findings = Iterator[Cause | Ground]


def derive(
    policy: Policy,
    tools: Iterable[tuple[Contract, bool]],
    exposed: Mapping[str, Exposure] | None = None,
) -> Guarantees:
    """Each tool comes with whether it has a business key.

    `exposed` has those that a model or a client calls. Its retry is a call like any other.
    """
    plan = _Plan((UNKNOWN_SAFE, *policy.require), [], [], set(), exposed or {})
    unsafe: list[Breach] = []
    approvals: dict[str, str] = {}
    table = []
    for contract, keyed in tools:
        if not (uses := listed(policy, contract)):
            continue
        possible = [use for use in uses if policy.asks_a_person or not use.breaches]
        table.append(traits(contract, keyed, possible))
        if contract.read_only:
            plan.reads.append(contract)
            continue
        plan.writes.extend(possible)
        if not keyed:
            plan.keyless.add(contract.tool)
        if contract.approval and possible:
            approvals[contract.tool] = contract.approval
        unsafe += [
            Breach(contract.tool, use.staged, *first, policy.tools is not None and use is uses[0])
            for use in uses
            if use not in possible and (first := next(iter(use.breaches.items())))
        ]
    required = {anomaly for profile in plan.require for anomaly in PROFILES[profile]}
    anomalies = {name: _weigh(judge(plan), name in required) for name, judge in _JUDGES.items()}
    limits = {name: tuple(dict.fromkeys(tools)) for name, tools in _limits(plan).items() if tools}
    return Guarantees(anomalies, tuple(unsafe), approvals, limits, tuple(table))


def _weigh(findings: _Findings, required: bool) -> Guarantee:
    found = dict.fromkeys(findings)
    causes = [item for item in found if isinstance(item, Cause)]
    causes.sort(key=lambda cause: -VERDICTS.index(cause.verdict))
    verdict = causes[0].verdict if causes else EXCLUDED
    if verdict == NOT_EXCLUDED:
        return Guarantee(verdict, required, tuple(causes), None, ())
    grounds = tuple(item for item in found if isinstance(item, Ground))
    basis: Basis = "established" if all(g.basis == "established" for g in grounds) else "assumed"
    return Guarantee(verdict, required, tuple(causes), basis, grounds)


def _held(contract: Contract, gap: Gap | None, stake: str) -> _Findings:
    if gap:
        yield Cause(contract.tool, BY_HOLDING, f"{stake}: {gap.why}", gap.missing)


def _proved(contract: Contract, standing: Standing, stake: str) -> _Findings:
    """`stake` says what waits while the effect's outcome is unknown."""
    yield from _held(contract, recourse.doubt(contract, standing), stake)
    yield from recourse.honest(contract)
    yield from recourse.prompt(contract, standing)


def _sent(use: Use) -> Iterator[tuple[Contract, Standing]]:
    """Every effect that a use can lead to, in each standing that it can have."""
    for standing in use.standings:
        yield use.contract, standing
    for contract in filter(None, (use.contract.undo, use.contract.confirm)):
        yield contract, "promised"


def _breaking(use: Use, profile: str, why: str, missing: str) -> Cause:
    """A use that breaks a required profile is possible only once a person has approved it."""
    if profile in use.breaches:
        return Cause(use.contract.tool, BY_HOLDING, f"a person may let it through: {why}", missing)
    return Cause(use.contract.tool, NOT_EXCLUDED, why, missing)


def _irreversible(plan: _Plan) -> list[Use]:
    return [use for use in plan.writes if not use.contract.undo]


def _partial_release(plan: _Plan) -> _Findings:
    """A refusal at the commit is held once something irreversible has gone out."""
    staged = [use.contract for use in plan.writes if use.staged]
    for first, is_staged, _ in _irreversible(plan):
        begins = release.rank(first) if is_staged else release.RESERVATION
        if later := [c.tool for c in staged if c.tool != first.tool and release.rank(c) >= begins]:
            why = f"a release is held if {' or '.join(later)} is staged, and refused after it"
            missing = "an undo, or a reservation" if is_staged else "an undo, or staging"
            yield Cause(first.tool, BY_HOLDING, why, missing)
        meaning = "a workflow, with any that commit together with it, asks for it at most once"
        yield assumed(first, "one call", meaning)
    for use in plan.writes:
        if use.contract.confirm:
            yield from declared(use.contract, "expires_in")
            meaning = "the commit ends before it expires, and its confirm is accepted"
            yield assumed(use.contract, "in time", meaning)


def _whole_release(use: Use) -> _Findings:
    """A person's abort can overtake a staged effect or a confirm, as any can overtake a call."""
    contract = use.contract
    is_harmless = contract.undo and recourse.longest_outage(contract, "abandoned") == math.inf
    if contract.confirm or (use.staged and not is_harmless):
        yield assumed(contract, "whole release", "no person aborts the commit that releases it")


def _asked_again(plan: _Plan, contract: Contract) -> _Findings:
    """One effect happens once. That helps only if a second request is taken for the same effect."""
    exposure = plan.exposed.get(contract.tool)
    if contract.tool not in plan.keyless:
        if exposure:
            yield assumed(contract, "key", "a retry goes to the same tool, with the same key")
    elif contract.idempotent:
        yield from declared(contract, "idempotent")
    elif exposure:
        why = f"with no key, a retry can be sent again, as {RETRIES[exposure.sent[0]].when}"
        yield Cause(contract.tool, NOT_EXCLUDED, why, "a key")
    else:
        meaning = "it is asked for once: a second call, or another workflow's, is a new effect"
        yield assumed(contract, "no key", meaning)


def _erring(plan: _Plan, contract: Contract, verdict: str, stake: str) -> _Findings:
    """Nobody seeks proof after an error that a model has been given as its answer."""
    exposure = plan.exposed.get(contract.tool)
    if exposure and exposure.errs:
        why = f"{stake}: with no key, a write that ends in an error may have acted"
        yield Cause(contract.tool, verdict, why, "a key")
    elif exposure and contract.tool in plan.keyless:
        yield assumed(contract, "replies", "its rules read every error, and read it rightly")


def _duplicates(plan: _Plan) -> _Findings:
    for contract in plan.reads:
        if contract.tool in plan.exposed:
            yield assumed(contract, "read_only", "it changes nothing, since every retry is sent")
    for use in plan.writes:
        yield from _asked_again(plan, use.contract)
        for contract, standing in _sent(use):
            if contract.idempotent:
                yield from recourse.honest(contract)
            elif standing != "abandoned":
                yield from _proved(contract, standing, "it is not sent again")


def _missing(plan: _Plan) -> _Findings:
    for contract, _, _ in plan.writes:
        yield from _proved(contract, "wanted", "the commit waits")
        yield from _erring(plan, contract, BY_HOLDING, "the commit waits")
        if contract.confirm:
            yield from _proved(contract.confirm, "promised", "the commit waits")
        if undo := contract.undo:
            yield from _held(undo, recourse.stray(undo), f"the next {contract.tool} waits")
    yield from _partial_release(plan)


def _blind_undos(plan: _Plan) -> _Findings:
    for use in plan.writes:
        yield from _whole_release(use)
        if "abandoned" in use.standings:
            yield from _proved(use.contract, "abandoned", "an abort waits")
        elif use.contract.undo:
            yield from recourse.honest(use.contract)


def _leftovers(plan: _Plan) -> _Findings:
    for use in plan.writes:
        contract = use.contract
        yield from _whole_release(use)
        if breach(COMPENSATION_SAFE, contract, use.staged):
            why = "an abort would leave it standing"
            yield _breaking(use, COMPENSATION_SAFE, why, "an undo, or staging")
        if contract.undo:
            yield from declared(contract, "undo")
            yield from declared(contract.undo, "verify")
            if "abandoned" in use.standings:
                yield from _proved(contract, "abandoned", "its undo waits")
                yield from _erring(plan, contract, NOT_EXCLUDED, "an abort may leave it standing")
            yield from _held(contract, recourse.stray(contract), "its undo waits")
            yield from _proved(contract.undo, "promised", "an abort waits")
    # What was called at once is residue with or without a partial release.
    yield from _partial_release(plan._replace(writes=[u for u in plan.writes if u.staged]))


def _premature(plan: _Plan) -> _Findings:
    for use in plan.writes:
        if breach(SPECULATION_SAFE, use.contract, use.staged):
            why = "it goes out before the workflow is decided"
            yield _breaking(use, SPECULATION_SAFE, why, "staging, or a reservation")
        elif not use.staged:
            yield from declared(use.contract, "expires_in")


def _broken_dependencies(plan: _Plan) -> _Findings:
    for contract in plan.reads:
        if contract.resource:
            meaning = "every tool that writes what it reads names the same resource"
            yield from (replace(g, meaning=meaning) for g in declared(contract, "resource"))
        elif SPECULATION_SAFE in plan.require:
            yield assumed(contract, "no resource", "it reads nothing that is uncommitted")
        else:
            why = "it may read what an uncommitted workflow wrote, and that cannot be tracked"
            yield Cause(contract.tool, NOT_EXCLUDED, why, "a resource")


def _unordered(plan: _Plan) -> _Findings:
    for use in plan.writes:
        if use.contract.resource:
            yield from declared(use.contract, "resource", "commutes")
            yield from _whole_release(use)
            stake = f"{use.contract.resource} stays taken"
            for contract, standing in _sent(use):
                yield from _proved(contract, standing, stake)
                yield from _held(contract, recourse.stray(contract), stake)
        elif EXTERNALLY_MEDIATED in plan.require:
            yield assumed(use.contract, "no resource", "it conflicts with nothing")
        else:
            why = "nothing orders it against other workflows"
            yield Cause(use.contract.tool, NOT_EXCLUDED, why, "a resource")


def _exposed(use: Use) -> bool:
    return use.contract.visible and use.contract.undo is not None


def _outlived(plan: _Plan) -> _Findings:
    for use in plan.writes:
        if _exposed(use):
            reservation = use.contract.expires_in is not None
            missing = "a reservation that is not visible" if reservation else "staging"
            if not (reservation or EXTERNALLY_MEDIATED in plan.require):
                missing += f" under {EXTERNALLY_MEDIATED}"
            yield _breaking(use, EXTERNALLY_MEDIATED, "it can be undone after it was seen", missing)
        elif EXTERNALLY_MEDIATED in use.breaches:
            yield _breaking(use, EXTERNALLY_MEDIATED, "it is seen before the decision", "staging")
        elif use.contract.undo:
            yield assumed(use.contract, "not visible", "no outsider sees it before it is undone")


_JUDGES: dict[str, Callable[[_Plan], _Findings]] = {
    "A1": _duplicates,
    "A2": _missing,
    "A3": _blind_undos,
    "A4": _leftovers,
    "A5": _premature,
    "A6": _broken_dependencies,
    "A7": _unordered,
    "A8": _outlived,
}


def _limits(plan: _Plan) -> dict[str, list[str]]:
    sent = [pair for use in plan.writes for pair in _sent(use)]
    final = {use.contract.tool for use in plan.writes if use.contract.confirm}
    irreversible = [use.contract.tool for use in _irreversible(plan)]
    unordered = [
        cause.tool
        for cause in _unordered(plan)
        if isinstance(cause, Cause) and cause.verdict == NOT_EXCLUDED
    ]
    return {
        "outcome": [contract.tool for contract, how in sent if recourse.doubt(contract, how)],
        "conflict": [tool for tool in unordered if tool in final or tool in irreversible],
        "reaction": [use.contract.tool for use in plan.writes if _exposed(use)],
        "atomicity": irreversible if len(set(irreversible)) > 1 else [],
    }
