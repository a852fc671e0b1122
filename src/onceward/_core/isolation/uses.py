"""The ways in which a policy lets a workflow use a tool, and the five properties of each tool."""

from dataclasses import dataclass
from typing import NamedTuple

from ..effect.contract import Contract
from .profiles import Policy, as_staged, breach
from .recourse import Standing, duration


class Use(NamedTuple):
    """Calling a tool, or staging it."""

    contract: Contract  # as the effect would have it
    staged: bool
    breaches: dict[str, str]  # how it breaks each required profile that it does

    @property
    def standings(self) -> tuple[Standing, ...]:
        """An abort can overtake a call. A release ends before anything but a person can abort."""
        return ("wanted",) if self.staged else ("wanted", "abandoned")


@dataclass(frozen=True)
class Traits:
    tool: str
    idempotence: str
    invertibility: str
    timing: str
    determinism: str
    commutativity: str


def listed(policy: Policy, contract: Contract) -> list[Use]:
    """Whatever may be called may also be staged. The use that the policy names comes first."""
    called = True if policy.tools is None else policy.tools.get(contract.tool)
    if called is None:
        return []
    uses = []
    for staged in (False, True) if called else (True,):
        found = {name: how for name in policy.require if (how := breach(name, contract, staged))}
        uses.append(Use(as_staged(contract, policy.require) if staged else contract, staged, found))
    return uses


def traits(contract: Contract, keyed: bool, possible: list[Use]) -> Traits:
    return Traits(
        contract.tool,
        _idempotence(contract),
        _invertibility(contract, possible),
        _timing(contract, possible),
        _determinism(contract, keyed),
        _commutativity(contract),
    )


def _idempotence(contract: Contract) -> str:
    if contract.read_only:
        return "changes nothing"
    window = contract.dedupes_for
    means = [
        contract.idempotent and "by nature",
        window and f"deduplicated for {duration(window)}",
        contract.void and "sent again after a void",
        contract.lookup and contract.settles_in is not None and "sent again once shown absent",
    ]
    return "; ".join(words for words in means if isinstance(words, str)) or "none"


def _invertibility(contract: Contract, possible: list[Use]) -> str:
    if contract.read_only:
        return "nothing to undo"
    if not contract.undo:
        return "irreversible"
    if possible and not any(use.contract.undo for use in possible):
        return "final once seen, so never undone"
    how = f"by {contract.undo.tool}, {'verified' if contract.undo.verify else 'not verified'}"
    return f"cancelled {how}; irreversible once confirmed" if contract.confirm else f"undone {how}"


def _timing(contract: Contract, possible: list[Use]) -> str:
    if not possible:
        return "never sent"
    ways = ["staged" if possible[0].staged else "at once"]
    if contract.expires_in is not None:
        ways.append(f"a reservation for {duration(contract.expires_in)}")
    if contract.quote:
        ways.append("quoted")
    if contract.approval or possible[0].breaches:
        ways.append("may wait for approval")
    return "; ".join(ways)


def _determinism(contract: Contract, keyed: bool) -> str:
    facts = ["replayed from the ledger"]
    if not contract.read_only:
        worded = "identified by its arguments, so rewording them makes another effect"
        facts.append("identified by its key, however its arguments are worded" if keyed else worded)
    if contract.quote:
        facts.append("its quote predicts and does not bind")
    if contract.expires_in is not None:
        facts.append("its reservation binds")
    return "; ".join(facts)


def _commutativity(contract: Contract) -> str:
    if not contract.resource:
        return "unknown: it names no resource"
    if contract.read_only:
        return f"reads {contract.resource}"
    if contract.commutes:
        return f"shares {contract.resource} with the group {contract.commutes}"
    return f"ordered on {contract.resource}"
