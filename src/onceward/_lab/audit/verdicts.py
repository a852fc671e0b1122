"""The audit of one server: what each tool says, and what can be guaranteed for it."""

from collections import ChainMap, Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..._contracts.choice import NONE, Choice, choose
from ..._contracts.format import ToolContract
from ..._contracts.pins import pin
from ..._core.dedup.retry_report import Exposure
from ..._core.isolation.guarantees import Guarantee, derive
from ..._core.isolation.profiles import Policy
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from .exposure import exposure
from .findings import Finding, findings
from .hints import Hints
from .listing import Listing


@dataclass(frozen=True)
class Audited:
    name: str
    definition: Json
    pin: str
    hints: Hints
    choice: Choice
    read_only: bool  # as it is judged
    exposure: Exposure
    anomalies: dict[str, Guarantee]
    findings: list[Finding]


@dataclass(frozen=True)
class Report:
    tools: list[Audited]
    findings: list[Finding]  # of the list as a whole


def audit(listing: Listing, written: Mapping[str, ToolContract]) -> Report:
    listed = {definition["name"]: definition for definition in listing.tools}
    tools = [_audited(definition, listed, written) for definition in listing.tools]
    found = [
        Finding("duplicate", f"{shorten(name)} is listed {times} times")
        for name, times in Counter(tool.name for tool in tools).items()
        if times > 1
    ]
    found += [
        Finding("unlisted", f"the file has a contract for {name}, which the server does not have")
        for name in written
        if name not in listed
    ]
    if listing.partial:
        found.append(Finding("partial", "it has a nextCursor, so some tools may be missing"))
    return Report(tools, found)


def _audited(
    definition: Json, listed: dict[str, Json], written: Mapping[str, ToolContract]
) -> Audited:
    name, hints = definition["name"], Hints.of(definition)
    choice = choose(name, ChainMap({name: definition}, listed), written)
    contract = NONE if choice.misfit else choice.contract
    exposed = exposure(choice)
    return Audited(
        name,
        definition,
        pin(definition),
        hints,
        choice,
        contract.read_only,
        exposed,
        _anomalies(name, contract, {} if choice.misfit else {name: exposed}),
        list(findings(definition, hints, choice)),
    )


def _anomalies(
    name: str, contract: ToolContract, exposed: Mapping[str, Exposure]
) -> dict[str, Guarantee]:
    """For a workflow that uses this tool alone."""
    policy = Policy(tools={name: not contract.staged})
    found = derive(policy, [(contract.contract(name), bool(contract.key))], exposed).anomalies
    if not contract.read_only:
        return found
    # That somebody else's tool changes nothing is only ever declared.
    return {
        anomaly: replace(guarantee, basis="assumed") if guarantee.basis else guarantee
        for anomaly, guarantee in found.items()
    }
