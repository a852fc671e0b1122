"""What a remote app declares. The library's own classes read the options and the arguments."""

import asyncio
import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, Protocol

from ..._app import checks, tool
from ..._app.declare.signature import Bound, Fit, Signature, is_async
from ..._app.execute.calling import Do, Script, like
from ..._app.owner import Owner
from ..._app.scope import Attempt, InStep, InWorkflow, scope, workflow_of
from ..._app.step import finished
from ..._app.tenants import SHARED, Tenancy, TenantSpec
from ..._app.values.codec import Codec
from ..._app.waiting import When, moment
from ..._core.effect.contract import Contract
from ..._core.effect.evidence import Reply
from ..._core.errors import Invalid, NotSent
from ..._core.records.identity import Guess, Request
from ..._core.records.types import Json
from ..._core.safety import secrets
from ..._tasks import elapsed
from . import errors
from .line import Line
from .orders import Order, unusable

_TERMS = (
    *("timeout", "wait", "dedupes_for", "idempotent", "read_only", "settles_in", "retained_for"),
    *("expires_in", "commutes", "visible", "pause_after"),
)


class Remote(Owner, Protocol):
    def _line(self) -> Line: ...

    def _require_unsent(self, declared: object, what: str) -> None: ...


def checked(signature: Signature, function: Callable[..., Any]) -> Signature:
    if not is_async(function):
        raise Invalid(f"{signature.name} belongs to a remote app, so declare it with async def.")
    if signature.omitted:
        raise Invalid(
            f"{signature.name} belongs to a remote app, so it cannot be a method or omit an "
            "argument: any process must be able to run it from its stored arguments."
        )
    return signature


def declaration(kind: str, signature: Signature, tenant: TenantSpec = None) -> dict[str, Json]:
    secret = sorted({*map(secrets.argument, signature.secret)})
    told: dict[str, Json] = {"kind": kind, "name": signature.name, "secret": secret}
    if kind != "step":
        whose = "shared" if tenant is SHARED else "own" if tenant else None
        told |= {"key": signature.keyed, "tenant": whose}
    return told


def call_of(name: str, bound: Bound | Request, stored: Json) -> dict[str, Json]:
    key = None if bound.key is None else [bound.key]
    formers = {text: isinstance(text, Guess) for text in bound.former_keys}
    told = {"name": name, "args": stored, "key": key, "former_keys": formers}
    return told | {"defaulted": list(bound.defaulted)}


def returned(codec: Codec, value: Any) -> dict[str, Json]:
    stored, why = codec.try_store(value)
    return {"unstorable": why} if why else {"value": stored}


def restored(codec: Codec, stored: Json, what: str) -> Any:
    try:
        return codec.restore(stored)
    except Invalid as error:
        raise _unreadable(what, error) from None


def _unreadable(what: str, error: Invalid) -> Exception:
    why = str(error).removesuffix(".")
    return unusable(f"{what} happened, but its result cannot be read: {why}. Do not repeat it.")


def timed(what: str, when: When | None) -> dict[str, Json]:
    seconds, time = (None, None) if when is None else moment(what, when)
    return {"seconds": seconds, "time": time}


async def outcome(fit: Fit, values: dict[str, Any], *leading: Any) -> Any:
    """A plain function runs in a thread, and has ended only when that has."""
    if fit.is_async:
        return await fit.call(values, *leading)
    job = asyncio.ensure_future(asyncio.to_thread(fit.call, values, *leading))
    while not job.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([job])
    return job.result()


class RemoteTool(tool.Declared):
    _app: Remote
    tenant: TenantSpec = None

    def _amend(self, **terms: Any) -> None:
        self._app._require_unsent(self, f"The hooks of {self.contract.tool}")
        super()._amend(**terms)

    def records(self, function: Any = None, /, **options: Any) -> Any:
        raise Invalid("A remote app's tool has no records hook. Use `onceward reconcile`.")

    def declaration(self) -> dict[str, Json]:
        told = declaration("tool", self.signature, self.tenant) | _terms(self.contract)
        told |= {"fixed": sorted({*self._terms._fixed}), "returns": not self.result.only_none}
        undo = "undo" if self.contract.expires_in is None else "cancel"
        for role, sequel in ((undo, self.contract.undo), ("confirm", self.contract.confirm)):
            if sequel:
                told[role] = _terms(sequel)
                told[role]["options"]["name"] = sequel.tool
        return told

    def _asked(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Do:
        if not self.contract.read_only:
            workflow_of(self._app, self.contract.tool)
        request = self._terms.request(self.contract, self.signature.bind(args, kwargs))
        fields = call_of(self.contract.tool, request, request.args)
        fields |= {"owner": request.tenant, "resource": request.resource}
        return Do(
            lambda: self._app._line().answer_to(op, **fields, approval=bool(request.approval))
        )

    def _call(self, *args: Any, **kwargs: Any) -> Script[Any]:
        answer = yield self._asked("call", args, kwargs)
        try:
            return self.result.restore(answer["value"])
        except Invalid as error:
            self._app._line().reject(answer, str(error))
            raise _unreadable(self.contract.tool, error) from None

    def _stage(self, *args: Any, **kwargs: Any) -> Script[Any]:
        quote = (yield self._asked("stage", args, kwargs))["value"]
        what = f"The quote of {self.contract.tool}"
        return restored(self._quoted, quote, what) if self.contract.quote else None

    async def carry_out(self, order: Order) -> dict[str, Json]:
        fields = order.fields
        sequels = {"tool": self, "confirm": self.confirm_code}
        code, hook = sequels.get(fields["role"], self.undo_code) or self, fields["hook"]
        scope.set(attempt := Attempt(**fields["current"]))
        try:
            fit, values = code._hooks[hook], self.signature.values(fields["args"], None)
            leading = [_result(self.result, fields["result"])] if "result" in fields else []
            fit.arguments(values, *leading)
        except Invalid as error:
            raise NotSent(str(error)) from None
        if elapsed() - order.asked_at >= fields.get("start_within", math.inf):
            raise NotSent("its leave to send came too late")
        async with asyncio.timeout(fields["timeout"]):
            value = await outcome(fit, values, *leading)
        reply, _ = code._read_reply("send" if hook == "complete" else hook, fit, value)
        if attempt._dropped and reply.seen in ("confirmed", "absent", "gone"):
            reply = Reply("unknown", attempt._dropped[0])
        return _told(reply, hook)


def _result(codec: Codec, stored: Json) -> Any:
    return None if codec.only_none else codec.restore(stored)


def _terms(contract: Contract) -> dict[str, Json]:
    plain = Contract(contract.tool)
    options = {n: getattr(contract, n) for n in _TERMS if getattr(contract, n) != getattr(plain, n)}
    limits = contract.limits._asdict()
    is_set = limits.pop("per_worker") == math.inf and not contract.read_only
    options |= {n: v for n, v in limits.items() if v or (n == "concurrency" and is_set)}
    if contract.resource:
        options["resource"] = True
    if contract.approval:
        options["approval"] = contract.approval == "always" or "rule"
    hooks = [h for h in ("lookup", "void", "complete", "quote", "verify") if getattr(contract, h)]
    return {"options": options, "hooks": hooks}


def _told(reply: Reply, hook: str) -> dict[str, Json]:
    if reply.seen in ("absent", "pending", "partial"):
        return {"special": reply.seen}
    if reply.seen in ("gone", "stands"):
        return {"value": reply.seen == "gone"}
    if reply.seen in ("refused", "not_sent"):
        return {"error": errors.verdict(reply)}
    if reply.seen != "confirmed":
        return {"error": errors.bug(reply.note)}
    if reply.unstorable:
        return {"unstorable": reply.unstorable}
    return {"value": True if reply.result is None and hook in ("lookup", "void") else reply.result}


class RemoteStep:
    def __init__(self, app: Remote, function: Callable[..., Any], signature: Signature) -> None:
        self._app, self._function, self._signature = app, function, checked(signature, function)

    def declaration(self) -> dict[str, Json]:
        return declaration("step", self._signature)

    def public(self) -> Any:
        return like(self._function, self._call)

    def _call(self, /, *args: Any, **kwargs: Any) -> Script[Any]:
        name, codec, inside = self._signature.name, self._signature.result, scope.get()
        if not isinstance(inside, InWorkflow):
            return (yield Do(lambda: self._function(*args, **kwargs)))

        async def compute(_: Order) -> dict[str, Json]:
            scope.set(InStep(name, inside))
            return returned(codec, finished(name, await self._function(*args, **kwargs)))

        bound = self._signature.bind(args, kwargs)
        fields = call_of(name, bound, bound.stored)
        stored = yield Do(lambda: self._app._line().ask("step", compute, **fields))
        return restored(codec, stored, f"The step {name}")


class RemoteWorkflow:
    def __init__(
        self,
        app: Remote,
        function: Callable[..., Any],
        signature: Signature,
        tenant: TenantSpec,
        terms: dict[str, Json],
    ) -> None:
        self.signature = checked(signature, function)
        self._app, self._fit = app, Fit(signature.name, function, signature)
        self._tenancy, self._tenant, self._terms = Tenancy(signature, tenant, False), tenant, terms
        self._checks: dict[str, Fit] = {}
        self._required = [p.name for p in signature.parameters.values() if p.default is p.empty]
        is_unclear = "time" in signature.parameters and "time" not in self._required
        if terms["schedule"] and (is_unclear or len(self._required) > 1):
            raise Invalid(
                f"{signature.name} has a schedule, so it needs at most one argument, the time, and "
                "can have no optional one that is named time."
            )

    def declaration(self) -> dict[str, Json]:
        told = declaration("workflow", self.signature, self._tenant)
        return told | self._terms | {"checks": list(self._checks)}

    def public(self) -> Any:
        own, name = self._fit.function, self.signature.name
        function = like(own, lambda *a, **k: self._run(a, k, retry=False))
        function.retry = like(own, lambda *a, **k: self._run(a, k, retry=True))
        function.start = like(own, lambda *a, **k: self._ask("start", a, k))
        function.start_after = like(
            own,
            lambda when, /, *a, **k: self._ask(
                "start", a, k, **timed(f"{name}.start_after()", when)
            ),
        )
        function.check = self._add_check
        return function

    def _add_check(self, function: Any, /) -> Any:
        self._app._require_unsent(self, f"The checks of {self.signature.name}")
        fit = Fit(f"A check of {self.signature.name}", function, self.signature, 1, "staged")
        name = checks.name_of(function)
        self._checks[f"{name} {len(self._checks) + 1}" if name in self._checks else name] = fit
        return function

    def _ask(self, op: str, args: Any, kwargs: Any, **more: Json) -> Script[Json]:
        bound = self.signature.bind(args, kwargs)
        fields = call_of(self.signature.name, bound, bound.stored) | more
        owner = self._tenancy.of(bound.values)
        return (yield Do(lambda: self._app._line().ask(op, **fields, owner=owner)))

    def _run(self, args: Any, kwargs: Any, retry: bool) -> Script[Any]:
        stored = yield from self._ask("workflow", args, kwargs, retry=retry)
        return restored(self.signature.result, stored, self.signature.name)

    def _values(self, stored: dict[str, Json]) -> dict[str, Any]:
        """A schedule's time goes to its one argument, whatever that is called."""
        if self._terms["schedule"] and stored.keys() == {"time"}:
            stored = dict.fromkeys(self._required, stored["time"])
        return self.signature.values(stored, None)

    async def carry_out(self, order: Order) -> dict[str, Json]:
        values = self._values(order.fields["args"])
        if order.fields["op"] == "run":
            return returned(self.signature.result, await self._fit.call(values))
        staged = checks.Flow(map(self._staged, order.fields["staged"]))
        verdict = await outcome(self._checks[order.fields["check"]], values, staged)
        return {"value": verdict if verdict is None or type(verdict) is bool else str(verdict)}

    def _staged(self, told: Json) -> checks.Staged:
        staged, code = checks.Staged(**told), self._app._tools.get(told["tool"])
        if code is None:
            return staged
        return dataclasses.replace(
            staged,
            args=code.signature.values(staged.args, None),
            quote=None if staged.quote is None else code._quoted.restore(staged.quote),
            result=None if staged.result is None else code.result.restore(staged.result),
        )
