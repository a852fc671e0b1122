"""The contracts that the kit publishes."""

from typing import NamedTuple

from .._contracts.files import validated
from .._contracts.format import ToolContract
from .._core.records.types import Json
from ._answers import ERRORS

STATUS, VOID = "barrier_status", "barrier_void"

HOOK = {"hidden": True, "parallel": True}
READ = {"read_only": True}

# What an author may add. The rest is what the kit enforces, and only the kit can say that.
DECLARABLE = ("note", "resource", "commutes", "visible", "approval", "staged")

_FINDINGS = {
    "found": ("done", "pruned"),
    "absent": ("absent", "voided"),
    "pending": ("running", "pending", "held"),
    "partial": ("residue",),
    "refused": ("refused",),
}


class Dialect(NamedTuple):
    """The expressions in which protocols differ."""

    outcome: str  # where an error of the kit names its outcome
    result: str  # the original result, from a status


class Terms(NamedTuple):
    dedupes_for: float
    timeout: float
    wait: float


def sending(tool: str, dialect: Dialect, terms: Terms) -> dict[str, Json]:
    """What holds for any call behind the barrier. There is no `settles_in`: a void needs none."""
    rules = {}
    for rule in dict.fromkeys(rule for _, rule in ERRORS.values()):
        outcomes = [outcome for outcome, (_, read_as) in ERRORS.items() if read_as == rule]
        rules[rule] = f"reply.isError && {_among(dialect.outcome, outcomes)}"
    # Any other error may be a proxy's or a middleware's, after the commit. A status explains it.
    rules["unknown"] = f"({rules['unknown']}) || (reply.isError && !({dialect.outcome}))"
    finder = {
        "arguments": {"tool": f"'{tool}'", "key": "id"},
        **{
            finding: f"!(reply.isError) && {_among('reply.json.outcome', list(outcomes))}"
            for finding, outcomes in _FINDINGS.items()
        },
        "result": dialect.result,
    }
    return {
        **terms._asdict(),
        "replies": rules,
        "lookup": {"tool": STATUS, **finder},
        "void": {"tool": VOID, **finder},
    }


def _among(where: str, words: list[str]) -> str:
    return f"contains([{', '.join(map(repr, words))}], {where})"


def of_write(
    tool: str, declared: dict[str, Json], sequels: dict[str, str], dialect: Dialect, terms: Terms
) -> dict[str, Json]:
    """An undo is not marked as established: that it neutralizes is its author's word."""
    enforced = ["dedupes_for", "lookup", "void", *["expires_in"] * ("expires_in" in declared)]
    contract = {
        **declared,
        **sending(tool, dialect, terms),
        "parallel": True,
        "probed": dict.fromkeys(enforced, "established"),
    }
    for role, name in sequels.items():
        call = {"tool": name, "arguments": {"key": "effect"}}
        contract[role] = call | sending(name, dialect, terms)
    validated(ToolContract, contract, f"The contract of {tool}")
    return contract
