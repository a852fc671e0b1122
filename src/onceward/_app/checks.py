"""Checks: they see all that a commit would release, before any of it is, and can veto it."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .._core.effect.contract import POST
from .._core.errors import Invalid, Refused, Unavailable
from .._core.records.identity import plain, shorten
from .._core.workflow.flow import Change, Result, Tracer, diff_of
from .._runtime.ports import Call
from .._runtime.session import Unreleased
from .execute.calling import Do, Script
from .owner import Owner
from .scope import InStep, InWorkflow, scope


@dataclass(frozen=True, slots=True)
class Earlier:
    """An effect, a read or a step that has its result. The values are plain JSON."""

    name: str
    result: Any = field(repr=False)
    key: str | None = None
    args: dict[str, Any] = field(default_factory=dict, repr=False)
    """Those of an effect."""


@dataclass(frozen=True, slots=True)
class Staged:
    """A staged effect, or a reservation that is yet to be confirmed."""

    tool: str
    key: str | None
    args: dict[str, Any] = field(repr=False)  # these three may hold a secret
    quote: Any = field(default=None, repr=False)
    """What the tool's quote answers now, if it has one and nothing has been reserved."""
    result: Any = field(default=None, repr=False)
    """That of a reservation."""
    sources: tuple[Earlier, ...] = ()
    """The earlier results that its arguments contain."""


class Flow(list[Staged]):
    """What a check is given: the staged effects, and what has led to them."""

    def __init__(
        self,
        staged: Iterable[Staged] = (),
        sent: Iterable[Earlier] = (),
        changes: Iterable[Change] = (),
    ) -> None:
        super().__init__(staged)
        self.sent = list(sent)
        """The effects that have already happened."""
        self.changes = list(changes)
        """What its workspaces would do to their folders."""

    @property
    def diff(self) -> str:
        return diff_of(self.changes)


class Check(NamedTuple):
    name: str
    call: Callable[[Flow], Any]


def name_of(function: Callable[..., Any]) -> str:
    if not callable(function):
        raise Invalid(f"A check must be a function, not {shorten(repr(function))}.")
    return getattr(function, "__name__", type(function).__name__)


def run(app: Owner, inside: InWorkflow, checks: list[Check], is_async: bool) -> Script[None]:
    """Raises a veto. Returning anything but None or True is one too."""
    if not checks:
        return
    whole = yield inside.session.unreleased(inside.caller())
    if whole is None:
        return
    staged, tracer = [], Tracer(whole.earlier if whole.unreleased else ())
    for item in whole.unreleased:
        sources = tuple(map(_earlier, tracer.sources(item.request.args)))
        staged.append(replace((yield from _shown(app, inside, item)), sources=sources))
    sent = list(map(_earlier, whole.sent))
    for name, check in checks:
        token = scope.set(InStep(name, inside))
        try:
            verdict = check(Flow(staged, sent, whole.changes))
            if inspect.iscoroutine(verdict):
                verdict = yield from _awaited(verdict, is_async)
        finally:
            scope.reset(token)
        if verdict is not None and verdict is not True:
            why = "" if verdict is False else f": {shorten(str(verdict))}"
            raise Refused(f"the check {name} vetoed the commit{why}")


def _earlier(found: Result) -> Earlier:
    result = copy.deepcopy(plain(found.value))
    if effect := found.effect:
        return Earlier(found.name, result, effect.key, copy.deepcopy(plain(effect.args)))
    return Earlier(found.name, result)


def _awaited(verdict: Any, is_async: bool) -> Script[Any]:
    return (yield Do(lambda: verdict if is_async else asyncio.run(verdict)))


def _shown(app: Owner, inside: InWorkflow, item: Unreleased) -> Script[Staged]:
    (contract, key, args, *_), live, reserved = item
    if contract.tool == POST.tool:
        return Staged(contract.tool, key, copy.deepcopy(args))
    code, quoted = app._tools.get(contract.tool), contract.quote and not reserved
    if code is None or (quoted and not code.can("quote", live)):
        raise Unavailable(
            f"The checks of {inside.session.id} need the tool {contract.tool} and all that its "
            "quote takes, which this process lacks. Nothing was released.",
            workflow_id=inside.session.id,
        )
    values = code.signature.values(args, None)
    if reserved:
        return Staged(contract.tool, key, values, result=code.result.restore(reserved.result))
    if not quoted:
        return Staged(contract.tool, key, values)
    answer = yield inside.session.requote(Call(item.request, live))
    return Staged(contract.tool, key, values, quote=answer.value[0])
