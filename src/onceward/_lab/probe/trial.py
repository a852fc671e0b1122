"""One effect under a fresh marker: how it is sent, and how the world is observed around it."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

from ..._contracts import expressions
from ..._contracts.calls import Calls, CallTool, scope_of
from ..._contracts.expressions import Scope, failed, text_of, view
from ..._contracts.format import Finder, Sending, Sequel, ToolContract
from ..._core.effect.evidence import Reply
from ..._core.records.identity import canonical, shorten
from ..._core.records.types import Json
from .plan import LONGEST_WAIT, MARKER, Observation, Probe, Step, swapped
from .verdicts import Untested, shown, went

T = TypeVar("T")

_INTERNAL_ERROR = -32603


def fresh_id() -> str:
    """In the form of the ledger's."""
    return f"{secrets.token_hex(16)}-1"


class Subject(NamedTuple):
    """A tool that writes, with its contract and its plan."""

    call: CallTool
    tool: str
    contract: ToolContract
    probe: Probe

    async def begin(self) -> "Trial":
        marker = f"probe{secrets.token_hex(6)}"
        trial = Trial(self, marker, swapped(self.probe.arguments, MARKER, marker))
        for step in self.probe.setup:
            if failed(reply := await trial.take(step, fresh_id())):
                raise Untested(f"the setup's {step.tool} failed: {shorten(text_of(reply))}")
        return trial


@dataclass(frozen=True)
class Trial:
    """It is about the write or, with a `sequel`, about what follows that write's `outcome`."""

    subject: Subject
    marker: str
    args: dict[str, Json]
    sequel: Sequel | None = None
    outcome: Json = None

    @property
    def calls(self) -> Calls:
        return Calls(self.subject.call)

    @property
    def terms(self) -> Sending:
        return self.sequel or self.subject.contract

    def scope(self, id: str) -> Scope:
        return scope_of(self.args, id, self.outcome)

    def second(self) -> Self:
        """Another effect, in view of the same observation."""
        probe = self.subject.probe
        if probe.second is None:
            return replace(self, args=swapped(probe.arguments, MARKER, self.marker + "b"))
        return replace(self, args=self.args | swapped(probe.second, MARKER, self.marker))

    def then(self, sequel: Sequel, write: Reply) -> Self:
        return replace(self, sequel=sequel, outcome=write.result)

    async def send(self, id: str) -> Reply:
        if self.sequel:
            return await self.calls.sequel(self.sequel, self.scope(id))
        _, tool, contract, _ = self.subject
        undoable = bool(contract.undo or contract.cancel)
        return await self.calls.write(tool, contract, self.scope(id), undoable)

    async def do(self, id: str | None = None) -> Reply:
        """A send that has to succeed for the trial to mean anything."""
        reply = await self.send(id or fresh_id())
        if reply.seen != "confirmed":
            tool = self.sequel.tool if self.sequel else self.subject.tool
            raise Untested(f"the sample call of {tool} was {told(reply)}")
        return reply

    async def do_in_view(self, id: str | None = None) -> tuple[Json, Reply, Json]:
        """With the observations before and after it, which differ."""
        before = await self.observe()
        reply = await self.do(id)
        if (after := await self.observe()) == before:
            raise Untested(f"the observation does not see an effect: it stayed {shown(after)}")
        return before, reply, after

    async def find(self, finder: Finder, id: str) -> Reply:
        return await self.calls.find(finder, self.scope(id))

    async def take(self, step: Step, id: str | None = None) -> Json:
        return await self.subject.call(step.tool, swapped(step.arguments, MARKER, self.marker), id)

    async def observe(self) -> Json:
        probe = self.subject.probe
        confirms = self.sequel is not None and self.sequel is self.subject.contract.confirm
        return await self._look((confirms and probe.confirmed) or probe.observe)

    async def _look(self, observation: Observation | None) -> Json:
        if observation is None:
            raise Untested("its plan has nothing to observe")
        await asyncio.sleep(self.subject.probe.lag)
        reply = await self.take(observation)
        if failed(reply) and (passing(reply) or not observation.may_fail):
            raise Untested(f"the observation failed: {shorten(text_of(reply))}")
        text = observation.value.replace(MARKER, self.marker)
        return expressions.value(text, {"args": self.args, "reply": view(reply)})

    async def settle(self) -> bool:
        """Waits for as long as the contract allows things to lag. False if that is no time."""
        if (seconds := self.terms.settles_in or 0) > LONGEST_WAIT:
            raise Untested(f"nothing shows yet, and settles_in is over {LONGEST_WAIT:g} seconds")
        await asyncio.sleep(seconds)
        return seconds > 0

    def change(self, before: Json, after: Json) -> str:
        """What happened, in a form that can be compared between trials."""
        if type(before) in (int, float) and type(after) in (int, float):
            return canonical(round(after - before, 9))
        return canonical([before != after, swapped(after, self.marker, MARKER)])


Begin = Callable[[], Awaitable[Trial]]


class Gauge(NamedTuple):
    """What the observation has been shown to see. A twin has the same arguments, and a new id."""

    one: str  # the `change` of one effect
    twin: Reply
    twin_shows: bool
    evidence: str


async def gauge(begin: Begin) -> Gauge:
    trial = await begin()
    none, _, one = await trial.do_in_view()
    if (again := await trial.observe()) != one:
        raise Untested(f"with no call in between, {went(one, again)}")
    twin = await trial.send(fresh_id())
    two = await trial.observe()
    twin_shows = two != one
    # A sequel has no other arguments. Its write has shown that two effects are told from one.
    if not trial.sequel:
        if not twin_shows:
            await trial.second().do()
            two = await trial.observe()
        if two in (none, one):
            raise Untested(f"two effects cannot be told from one: {went(none, one, two)}")
    kind = "the same arguments" if twin_shows else "other arguments"
    evidence = f"over two effects with {kind}, {went(none, one, two)}"
    return Gauge(trial.change(none, one), twin, twin_shows, evidence)


async def together(*calls: Awaitable[T]) -> list[T]:
    """Lets each end, so that none lands in a later trial."""
    ends = await asyncio.gather(*calls, return_exceptions=True)
    for end in ends:
        if isinstance(end, BaseException):
            raise end
    return [end for end in ends if not isinstance(end, BaseException)]


def passing(reply: Json) -> bool:
    """An error that may say more of the moment than of the contract."""
    status, code = reply.get("status", 0), reply.get("error", {}).get("code")
    return code == _INTERNAL_ERROR or (type(status) is int and (status == 429 or status >= 500))


def denied(reply: Reply) -> bool:
    """The sandbox itself said no, and meant it."""
    answer = reply.result and reply.result["reply"]
    return reply.seen in ("refused", "uncertain") and bool(answer) and not passing(answer)


def result_of(reply: Reply) -> Json:
    """Without what may mark a replay, such as `_meta`. None if there is no result."""
    if not (answer := reply.result and reply.result["reply"]):
        return None
    seen = view(answer)
    return seen["text"] if seen["json"] is None else seen["json"]


def told(reply: Reply) -> str:
    word = "an error" if reply.seen == "uncertain" else reply.seen.replace("_", " ")
    return f"{word} ({shorten(reply.note)})" if reply.note else word
