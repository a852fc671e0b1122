"""What a workflow requires of its calls, and which calls would break that."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..effect.contract import ASK, POST, Contract
from ..errors import Unsafe
from ..records.identity import Request
from ..records.types import Json

UNKNOWN_SAFE = "unknown-safe"
COMPENSATION_SAFE = "compensation-safe"
SPECULATION_SAFE = "speculation-safe"
EXTERNALLY_MEDIATED = "externally-mediated"

ANOMALIES = {
    "A1": "an operation takes effect twice",
    "A2": "a commit lacks a required effect",
    "A3": "an undo is issued while the outcome is unknown",
    "A4": "an abort leaves an effect standing",
    "A5": "an effect goes out before the decision",
    "A6": "a commit depends on an effect that did not survive",
    "A7": "conflicting effects go out unordered",
    "A8": "an outsider's reaction outlives the undone effect",
}

# Each profile stands alone, and forbids these anomalies. The first is always on.
PROFILES = {
    UNKNOWN_SAFE: ("A1", "A2", "A3"),
    COMPENSATION_SAFE: ("A4",),
    SPECULATION_SAFE: ("A5", "A6"),
    EXTERNALLY_MEDIATED: ("A7", "A8"),
}


class Policy(NamedTuple):
    require: tuple[str, ...] = ()
    # The tools that it may use, each with whether it may be called rather than only staged.
    tools: Mapping[str, bool] | None = None
    asks_a_person: bool = False  # an unsafe call waits for approval instead of raising
    checks: tuple[str, ...] = ()  # their names

    @property
    def stored(self) -> dict[str, Json]:
        defaults = self._field_defaults
        return {name: value for name, value in self._asdict().items() if value != defaults[name]}

    def tightened(self, other: "Policy") -> "Policy":
        """One that allows only what both do."""
        ours, theirs = self.tools, other.tools
        tools = theirs if ours is None else ours
        if ours is not None and theirs is not None:
            tools = {name: ours[name] and theirs[name] for name in ours if name in theirs}
        binding = [policy for policy in (self, other) if policy.require] or [self]
        return Policy(
            tuple(dict.fromkeys(self.require + other.require)),
            tools,
            all(policy.asks_a_person for policy in binding),
            tuple(dict.fromkeys(self.checks + other.checks)),
        )

    @staticmethod
    def read(stored: dict[str, Json]) -> "Policy":
        lists: dict[str, Json] = {n: tuple(stored.get(n, ())) for n in ("require", "checks")}
        return Policy(**stored | lists)


def breach(profile: str, contract: Contract, staged: bool) -> str | None:
    """How a call of this tool would break the profile, and the way out; None if it would not."""
    stage = f"Stage it with {contract.tool}.on_commit(...)"
    reservation = contract.expires_in is not None
    if contract.read_only:
        return None
    if profile == EXTERNALLY_MEDIATED and contract.visible and reservation:
        return "outsiders would see a reservation that may yet be cancelled. Use another tool"
    if staged:
        return None
    if contract.tool == ASK.tool and profile in (COMPENSATION_SAFE, SPECULATION_SAFE):
        return "it is handled at once, and has no undo. Use send, which goes out with the commit"
    if profile == COMPENSATION_SAFE and not contract.undo:
        return f"it has no undo, so an abort would leave it standing. {stage}, or give it an undo"
    if profile == SPECULATION_SAFE and not reservation:
        return f"it would go out before the workflow is decided. {stage}, or use a reservation"
    if profile == EXTERNALLY_MEDIATED and contract.visible:
        return f"outsiders would see it before it is final. {stage}"
    return None


def as_staged(contract: Contract, require: Iterable[str]) -> Contract:
    """What outsiders have seen is final under externally-mediated, so nothing takes it back."""
    final = contract.visible and EXTERNALLY_MEDIATED in require and contract.expires_in is None
    return replace(contract, undo=None) if final else contract


def vetted(
    request: Request, policies: Iterable[Policy], staged: bool, workflow_id: str | None
) -> Request:
    """The request as it may go out under these policies. Raises `Unsafe` if it may not."""
    tool = request.contract.tool
    for policy in policies:
        if policy.tools is not None and not policy.tools.get(tool) and tool != POST.tool:
            if tool not in policy.tools:
                listed = ", ".join(policy.tools) or "none"
                raise unsafe(f"{tool} is not among its workflow's tools ({listed})", workflow_id)
            if not staged:
                why = f"{tool} may only be staged in this workflow. Use {tool}.on_commit(...)"
                raise unsafe(why, workflow_id)
        for profile in policy.require:
            if how := breach(profile, request.contract, staged):
                why = f"{tool} would break {profile}: {how}"
                if not policy.asks_a_person:
                    raise unsafe(why, workflow_id)
                request = request._replace(approval=why.partition(". ")[0])
        if staged:
            request = request._replace(contract=as_staged(request.contract, policy.require))
    return request


def unsafe(why: str, workflow_id: str | None) -> Unsafe:
    return Unsafe(f"{why}. Nothing was sent.", workflow_id=workflow_id)
