"""Carries a plan out."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..._contracts.choice import choose
from ..._contracts.files import published
from ..._contracts.format import TIMEOUT, ToolContract
from ..._contracts.pins import pin
from ..._core.errors import Invalid
from .checks import Examination, claims
from .plan import Plan, Step
from .sandbox import Meter, Sandbox
from .trial import Subject
from .verdicts import Finding


class Declared(NamedTuple):
    contract: ToolContract  # with what was refuted before, so that it is tested again
    source: str
    misfit: str | None


class Report(NamedTuple):
    findings: list[Finding]
    calls: int
    stopped: str | None

    @property
    def ok(self) -> bool:
        return not self.stopped and all(f.verdict != "refuted" for f in self.findings)


def declared(sandbox: Sandbox, written: Mapping[str, ToolContract]) -> dict[str, Declared]:
    """As the gateway would choose, but a contract need not have its pin yet."""
    listed = sandbox.listed
    whole = {
        name: own.model_copy(update={"probed": {}, "pin": own.pin or pin(listed[name])})
        for name, own in written.items()
        if name in listed
    }
    found = {}
    for name, definition in listed.items():
        contract, source, misfit, *_ = choose(name, listed, whole)
        if source == "file":
            contract = written[name]
        elif source == "server" and not misfit:
            contract = published(definition) or contract
        found[name] = Declared(contract, source, misfit)
    return found


def require_fit(plan: Plan, sandbox: Sandbox, contracts: Mapping[str, Declared]) -> None:
    """Before anything is called."""
    for name, probe in plan.probes.items():
        for tool in (name, *(step.tool for step in probe.steps())):
            if tool not in sandbox.listed:
                raise Invalid(f"The plan calls {tool}, which the sandbox lacks.{sandbox.remark}")
        if contracts[name].contract.read_only and not probe.beside:
            raise Invalid(f"{name} is read_only, so its probe needs beside, and not observe.")


async def run(
    plan: Plan,
    sandbox: Sandbox,
    contracts: Mapping[str, Declared],
    most: int,
    announce: Callable[[str], None],
) -> Report:
    """One check at a time, since they may share what they observe."""
    meter = Meter(sandbox.call, most)
    examinations = {
        name: Examination(Subject(meter, name, contracts[name].contract, probe), meter)
        for name, probe in plan.probes.items()
    }
    findings = []
    for name, probe in plan.probes.items():
        contract, _, misfit = contracts[name]
        meter.timeout = _timeout(contract)
        own = claims(contract)
        misfit = misfit or contracts[probe.beside or name].misfit
        if why := misfit or _unfit(own, probe.beside, sandbox.remark):
            findings += [Finding(name, claim, "not tested", why) for claim in own or ["contract"]]
        elif probe.beside:
            announce(f"{name}: read_only")
            read = Step(tool=name, arguments=probe.arguments)
            findings.append(await examinations[probe.beside].of_read(read))
        else:
            announce(f"{name}: the observation")
            findings.append(await examinations[name].observation())
            for claim in own:
                announce(f"{name}: {claim}")
                findings.append(await examinations[name].of_claim(claim))
    for name, (contract, source, _) in contracts.items():
        if name not in plan.probes and source != "hint" and not contract.hidden:
            why = "the plan has no probe for it"
            findings += [Finding(name, claim, "not tested", why) for claim in claims(contract)]
    return Report(findings, meter.made, meter.stopped)


def _unfit(own: list[str], beside: str | None, remark: str) -> str | None:
    if beside and own != ["read_only"]:
        return "its probe is that of a read, but it is not read_only"
    return None if own else f"it has no contract that promises anything to test.{remark}"


def _timeout(contract: ToolContract) -> float:
    parts = (contract, contract.undo, contract.confirm, contract.cancel)
    return max(part.timeout or TIMEOUT for part in parts if part)
