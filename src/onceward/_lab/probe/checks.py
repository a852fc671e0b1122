"""Which checks a contract calls for, in the order in which they build on each other."""

import functools
import time
from collections.abc import Awaitable, Callable

from ..._contracts.expressions import Unworkable
from ..._contracts.format import Sending, Sequel, ToolContract, Undo
from ..._core.errors import NotSent
from . import finders, reads, repeats, sequels
from .plan import Step
from .sandbox import Meter
from .trial import Begin, Gauge, Subject, Trial, fresh_id, gauge
from .verdicts import Finding, Refuted, Untested, Verdict

_SENDING = ("dedupes_for", "idempotent", "lookup", "void", "settles_in")
_INCONCLUSIVE = (Untested, Unworkable, NotSent, RecursionError, OverflowError)


def claims(contract: ToolContract) -> list[str]:
    def made(part: Sending, names: tuple[str, ...]) -> list[str]:
        values = ((name, getattr(part, name, None)) for name in names)
        return [name for name, value in values if value is not None and value is not False]

    found = made(contract, ("read_only",) if contract.read_only else (*_SENDING, "quote"))
    recovers = bool(_ways(contract))
    for role in made(contract, ("undo", "confirm", "cancel")):
        own = made(getattr(contract, role), ("verify", *_SENDING))
        own += ["recovered"] if recovers and role != "confirm" else []
        found += [role, *(f"{role}.{name}" for name in own)]
    return found


def _ways(contract: ToolContract) -> dict[str, sequels.Recovery]:
    ways: dict[str, sequels.Recovery] = {}
    for name in ("dedupes_for", "idempotent"):
        if getattr(contract, name):
            ways[name] = Trial.send
    if lookup := contract.lookup:
        ways["lookup"] = lambda trial, id: trial.find(lookup, id)
    if void := contract.void:
        ways["void"] = lambda trial, id: trial.find(void, id)
    return ways


class Examination:
    """Of one write, and of the reads that are tried beside it."""

    def __init__(self, subject: Subject, meter: Meter) -> None:
        self._subject, self._meter = subject, meter
        self._gauges: dict[str, Gauge | Untested] = {}
        self._established: set[str] = set()

    async def observation(self) -> Finding:
        async def check() -> str:
            return (await self._gauge("", self._subject.begin)).evidence

        return await self._judged(self._subject.tool, "observation", check)

    async def of_read(self, read: Step) -> Finding:
        async def check() -> str:
            await self._gauge("", self._subject.begin)
            return await reads.changes_nothing(lambda trial: trial.take(read), self._subject)

        return await self._judged(read.tool, "read_only", check)

    async def of_claim(self, claim: str) -> Finding:
        finding = await self._judged(self._subject.tool, claim, lambda: self._check(claim))
        if finding.verdict == "established":
            self._established.add(claim)
        return finding

    async def _judged(self, tool: str, claim: str, check: Callable[[], Awaitable[str]]) -> Finding:
        verdict: Verdict
        began = time.monotonic()
        try:
            verdict, evidence = "established", await check()
        except Refuted as error:
            verdict, evidence = "refuted", str(error)
        except _INCONCLUSIVE as error:
            return Finding(tool, claim, "not tested", self._meter.stopped or str(error))
        for name, window in self._windows(claim).items():
            if window and time.monotonic() - began > window:
                return Finding(tool, claim, "not tested", f"the trials took longer than {name}")
        return Finding(tool, claim, verdict, evidence)

    def _windows(self, claim: str) -> dict[str, float | None]:
        """Once one has passed, the sandbox is free to act otherwise."""
        contract, (role, _, name) = self._subject.contract, claim.rpartition(".")
        terms: Sending = getattr(contract, role) if role else contract
        return {
            "expires_in": contract.expires_in,
            "dedupes_for": terms.dedupes_for if name == "dedupes_for" else None,
            "retained_for": terms.lookup.retained_for
            if terms.lookup and name == "lookup"
            else None,
        }

    async def _gauge(self, role: str, begin: Begin) -> Gauge:
        if role not in self._gauges:
            try:
                self._gauges[role] = await gauge(begin)
            except _INCONCLUSIVE as error:
                self._gauges[role] = Untested(str(error))
        if isinstance(found := self._gauges[role], Untested):
            raise found
        return found

    async def _check(self, claim: str) -> str:
        subject, (role, _, name) = self._subject, claim.rpartition(".")
        if name == "settles_in":
            raise Untested("no trial can make a request land late")
        seen = await self._gauge("", subject.begin)
        if role:
            return await self._of_sequel(role, getattr(subject.contract, role), name)
        if name == "quote" and (quote := subject.contract.quote):
            return await reads.changes_nothing(
                lambda trial: trial.calls.read(quote, trial.scope(fresh_id())), subject
            )
        if name == "confirm":
            return await sequels.confirms(getattr(subject.contract, name), subject)
        if name in ("undo", "cancel"):
            return await sequels.neutralizes(getattr(subject.contract, name), subject, seen)
        return await _of_sending(name, subject.contract, subject.begin, seen)

    async def _of_sequel(self, role: str, sequel: Sequel, name: str) -> str:
        subject = self._subject
        if role not in self._established:
            raise Untested(f"the {role} itself was not established")
        if isinstance(sequel, Undo) and name == "verify" and sequel.verify:
            return await sequels.verifies(sequel.verify, sequel, subject)
        if isinstance(sequel, Undo) and name == "recovered":
            ways = {
                f"a {way if way in ('lookup', 'void') else 'repeat'}": recover
                for way, recover in _ways(subject.contract).items()
                if way in self._established
            }
            return await sequels.undoes_recovered(sequel, subject, ways)
        begin = functools.partial(sequels.after_a_write, sequel, subject)
        return await _of_sending(name, sequel, begin, await self._gauge(role, begin))


async def _of_sending(name: str, terms: Sending, begin: Begin, seen: Gauge) -> str:
    if name == "dedupes_for":
        return await repeats.deduplicates(begin, seen)
    if name == "idempotent":
        return await repeats.is_idempotent(begin, seen)
    check = finders.looks_up if name == "lookup" else finders.voids
    return await check(getattr(terms, name), begin, seen)
