"""Tools: declaring one with its hooks, calling it, and running its code for the runtime."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, Unpack

from .._core.effect.contract import Contract, seconds
from .._core.effect.evidence import Reply
from .._core.errors import Invalid, NotSent
from .._core.records.identity import shorten
from .._core.records.types import Json
from .._core.safety import secrets
from .._ops.monitoring import spans
from .._runtime.ports import Call, Cancel, Order
from . import replies, results, slots, tenants, within
from .declare import omitted
from .declare.cells import Cells, replaced
from .declare.signature import Fit, Signature, is_async
from .declare.tool_options import CallTerms, contract_of
from .declare.tool_types import Duration, RecordsOptions, UndoOptions
from .execute.calling import Script, like
from .execute.django_hooks import require_no_atomic
from .execute.executors import Job, Origin
from .execute.runner import serving
from .owner import Owner
from .records_hook import RecordsHook
from .scope import Attempt, InHandler, InStep, InWorkflow, detour, scope, strand, workflow_of
from .step import hide, recorded
from .values.codec import Codec

F = TypeVar("F", bound=Callable[..., Any])


class Live(NamedTuple):
    """A caller's own objects, which go with its request for as long as it is in this process."""

    values: dict[str, Any]
    origin: Origin


class _Misfit(Invalid):
    """What a person gave does not fit the tool's types, so nothing is sent with it."""

    def __init__(self, what: str, why: str) -> None:
        super().__init__(why)
        self.what = what


class Declared:
    """A tool, an undo or a confirm with its hooks. The last two are given the result first."""

    def __init__(
        self,
        app: Owner,
        function: Callable[..., Any],
        contract: Contract,
        signature: Signature,
        terms: CallTerms,
        follows: Declared | None = None,
        role: str = "tool",
    ) -> None:
        self.contract = contract
        self.signature = signature
        self.role = role
        self.undo_code: Declared | None = None
        self.confirm_code: Declared | None = None
        self.records_hook: RecordsHook | None = None
        self.is_replaced = False
        self._cells = Cells()
        self._app = app
        self._terms = terms
        self._follows = follows
        self._function = function
        self._hooks = {"send": Fit(contract.tool, function, signature, 1 if follows else 0)}
        self._classify: Callable[[Any], Any] | None = None
        app._version.add(function)

    @functools.cached_property
    def result(self) -> Codec:
        return self.signature.result_of(self.contract.tool, self._function)

    @functools.cached_property
    def _quoted(self) -> Codec:
        name = f"the quote of {self.contract.tool}"
        return self.signature.result_of(name, self._hooks["quote"].function)

    def _amend(self, **terms: Any) -> None:
        self.contract = replace(self.contract, **terms).checked()
        if self._follows:
            self._follows._amend(**{self.role: self.contract})

    def _add(self, hook: str, function: Callable[..., Any], **terms: Any) -> None:
        what = f"The {hook} of {self.contract.tool}"
        if not self._cells.admit(hook, hook in self._hooks):
            raise Invalid(f"{what} is already declared.")
        fit = Fit(what, function, self.signature, 1 if self._follows else 0)
        self._amend(**terms)
        self._hooks[hook] = fit

    def lookup(self, function: Any = None, /, *, retained_for: Duration | None = None) -> Any:
        if function is None:
            return functools.partial(self.lookup, retained_for=retained_for)
        retained = None if retained_for is None else seconds("retained_for", retained_for)
        self._add("lookup", function, lookup=True, retained_for=retained)
        return function

    def void(self, function: F, /) -> F:
        self._add("void", function, void=True)
        return function

    def complete(self, function: F, /) -> F:
        self._add("complete", function, complete=True)
        return function

    def records(self, function: Any = None, /, **options: Unpack[RecordsOptions]) -> Any:
        if function is None:
            return functools.partial(self.records, **options)
        if self.contract.read_only or not self._cells.admit("records", self.records_hook):
            why = "has its records hook already" if self.records_hook else "only reads"
            raise Invalid(f"{self.contract.tool} {why}, so it takes none.")
        self.records_hook = RecordsHook(self.contract.tool, function, self._listed, **options)
        self._amend(records=True)
        return function

    def _listed(self, value: Any) -> Reply:
        return replies.of_value("send", self.result.fitted(value), self.result, self._classify)

    def classify(self, function: F, /) -> F:
        if is_async(function) or not self._cells.admit("classify", self._classify):
            raise Invalid(f"{self.contract.tool} can have one classifier, a plain function.")
        self._classify = function
        return function

    def quote(self, function: F, /) -> F:
        self._add("quote", function, quote=True)
        return function

    def verify(self, function: F, /) -> F:
        self._add("verify", function, verify=True)
        return function

    def undo(self, function: Any = None, /, **options: Unpack[UndoOptions]) -> Any:
        if self.contract.expires_in is not None:
            raise Invalid(f"{self.contract.tool} is a reservation, so it has a cancel for an undo.")
        return self._follow("undo", options, function)

    def cancel(self, function: Any = None, /, **options: Unpack[UndoOptions]) -> Any:
        if self.contract.expires_in is None:
            raise Invalid(f"{self.contract.tool} needs expires_in to be a reservation.")
        return self._follow("undo", options, function)

    def confirm(self, function: Any = None, /, **options: Unpack[UndoOptions]) -> Any:
        return self._follow(
            "confirm", {"name": f"{self.contract.tool}.confirm", **options}, function
        )

    def _sequel_type(self) -> type[Declared]:
        return Declared

    def _follow(self, role: str, options: UndoOptions, function: Any) -> Any:
        if function is None:
            return functools.partial(self._follow, role, options)
        if not self._cells.admit(role, getattr(self.contract, role)):
            raise Invalid(f"The {role} of {self.contract.tool} is already declared.")
        contract = contract_of(function, options, UndoOptions)
        kind = self._sequel_type()
        code = kind(self._app, function, contract, self.signature, self._terms, self, role)
        self._amend(**{role: contract})
        public = code._with_hooks(like(function, code._refuse_call))
        if role == "undo":
            self.undo_code, public.verify = code, code.verify
        else:
            self._app._add_tool(code)
            self.confirm_code = code
        return public

    def _refuse_call(self, *args: Any, **kwargs: Any) -> Script[None]:
        what = "an undo, which runs when a workflow aborts"
        if self.role == "confirm":
            what = "a confirm, which runs when a workflow commits"
        raise Invalid(
            f"{self.contract.tool} is {what}. "
            "To call the same code yourself, declare a tool for it."
        )

    def _with_hooks(self, function: Any) -> Any:
        function.lookup, function.void, function.classify = self.lookup, self.void, self.classify
        function.complete, function.records = self.complete, self.records
        return function

    def public(self) -> Any:
        function = self._with_hooks(like(self._function, self._call))
        function.undo, function.cancel, function.confirm = self.undo, self.cancel, self.confirm
        function.quote, function.on_commit = self.quote, like(self._function, self._stage)
        function._declared, function.on_commit._stages = self, self
        return function

    def _request(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inside: InWorkflow | None,
        enters: bool = False,  # a workflow, on its way
    ) -> Call:
        contract, kept = self.contract, inside or enters
        if self.is_replaced:
            raise replaced(f"The tool {contract.tool}")
        if contract.expires_in is not None and not (contract.confirm and contract.undo and kept):
            lacks = "a confirm and a cancel" if kept else "a workflow to confirm or cancel it"
            raise Invalid(f"{contract.tool} is a reservation, so it needs {lacks}.")
        bound = self.signature.bind(args, kwargs)
        call = Call(self._terms.request(contract, bound), Live(bound.values, Origin.here()))
        if inside:
            call.frame, call.strand = inside.frame, strand()
        return call

    def _call(self, *args: Any, **kwargs: Any) -> Script[Any]:
        require_no_atomic(self.contract.tool)
        if self.contract.read_only:
            return (yield from self._read(args, kwargs))
        if (way := detour.get()) and way.app is self._app and way.within is scope.get():
            return (yield from way.call(self, args, kwargs))
        inside = workflow_of(self._app, self.contract.tool)
        return (yield from self._answer(self._request(args, kwargs, inside), inside))

    def _answer(self, call: Call, inside: InWorkflow | None) -> Script[Any]:
        name, request = self.contract.tool, call.request
        session = inside.session if inside else self._app._session()
        if inside:
            call.branch = slots.branch_out(inside, name, request.args, request.defaulted)
        call.is_nested = not inside and isinstance(scope.get(), Attempt)
        if not inside and request.key is None:
            call.request = request._replace(key=within.next_key(f"tool:{name}"))
        answer = yield session.call(call)
        if answer.value:
            return answer.value[0]
        return (yield from results.of_effect(answer, self.result, name, call, session, inside))

    def _read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Script[Any]:
        step = scope.get()
        if isinstance(step, InStep | InHandler):
            inside = step.within if isinstance(step, InStep) else None
        else:
            inside = workflow_of(self._app, "A read")
        inside = inside if inside and inside.app is self._app else None
        call = self._request(args, kwargs, inside)

        def read(slot: str) -> Script[Any]:
            session = inside.session if inside else self._app._session()
            return (yield session.read(call, slot)).value[0]

        if inside is None or isinstance(step, InStep):
            return (yield from read(step.slot if isinstance(step, InStep) else ""))
        tool, request = f"tool:{self.contract.tool}", call.request
        yield from hide(inside, secrets.of(request))
        return (
            yield from recorded(
                inside,
                tool,
                request.args,
                request.defaulted,
                self.result,
                read,
                True,
                request.tenant,
            )
        )

    def _stage(self, *args: Any, **kwargs: Any) -> Script[Any]:
        tool = self.contract.tool
        inside = workflow_of(self._app, tool)
        if inside is None or self.contract.read_only:
            why = "only reads" if inside else "was called outside any workflow"
            raise Invalid(f"{tool}.on_commit {why}, so there is nothing to stage.")
        name = self._function.__name__
        if self.signature.is_method and not (args and hasattr(args[0], name)):
            # `object.method.on_commit` is looked up on the function, which knows no object.
            raise Invalid(f"{tool} is a method, so pass its object: {name}.on_commit(self, ...).")
        if self.contract.quote:
            require_no_atomic(f"{tool}.on_commit, which has a quote,")
        call, quoted = self._request(args, kwargs, inside), None
        if call.request.key is None and (way := detour.get()) and way.within is scope.get():
            raise Invalid(f"An agent's resume would stage {tool} again, so it needs a key.")

        def quote(_: str) -> Script[Any]:
            dry = Call(call.request, call.live)
            dry.frame = call.frame
            return (yield inside.session.quote(dry)).value[0]

        if self.contract.quote:
            _, _, stored, defaulted, *_ = call.request
            step = f"quote:{tool}"
            quoted = yield from recorded(
                inside, step, stored, defaulted, self._quoted, quote, True, call.request.tenant
            )
        yield inside.session.stage(call)
        return quoted

    def can(self, hook: str, live: Live | None) -> bool:
        return hook in self._hooks and (live is not None or not self._hooks[hook].needs_caller)

    def _fit(self, order: Order) -> Fit:
        return self._hooks[order.hook]

    def start(self, order: Order, done: Callable[[Reply, Any], None]) -> Cancel:
        sends = order.hook in ("send", "complete")
        if sends and not self.can(order.hook, order.live):
            done(Reply("not_sent", "the caller that it needs left while it was recorded"), None)
            return lambda: None
        fit, live, host = self._fit(order), order.live, serving.host

        span: spans.Span | None = None
        dropped: list[str] = []

        def work() -> Any:
            nonlocal span
            span = spans.of_call(self._app.name, self.contract.tool, self.role, order)
            own = order.tenant, sends, dropped, within.keys_for(order)
            called = live is not None and (self.role, order.hook) == ("tool", "send")
            is_lone = called and scope.get() is None
            scope.set(Attempt(order.sent_id, order.attempt, order.key, *own, is_lone))
            tenants.ambient.set(order.tenant)
            stored, result = self._given(order, fit)
            if order.replaced and order.hook == "send":
                self._require_fit(stored, order.replaced)
            values = self.signature.values(stored, live.values if live else None)
            args, kwargs = fit.arguments(values, *result)
            if not order.may_start():
                raise NotSent("its worker's lease had lapsed, or the worker was stopping")
            job.started = True
            return fit.function(*args, **kwargs)

        def ended(value: Any, error: BaseException | None) -> None:
            try:
                if error is None:
                    reply, value = self._read_reply("send" if sends else order.hook, fit, value)
                    if dropped and reply.seen in ("confirmed", "absent", "gone"):
                        reply = Reply("unknown", dropped[0])
            except BaseException as raised:
                error = raised
            if error is not None:
                reply, value = replies.of_error(error), error
            if not job.started:
                reply = Reply("not_sent", reply.note)
            if isinstance(error, _Misfit):
                given = order.undoes.result if order.undoes else None
                reply = Reply("not_sent", shorten(str(error), 500), given, misfit=error.what)
            if live and self.signature.omitted and (reply.note or reply.unstorable):
                reply = _without(
                    omitted.secrets_in(live.values, self.signature.omitted), reply, error
                )
            try:
                if span:
                    span.end(reply.seen, error)
            finally:
                shortcut = (
                    order.shortcut if order.shortcut and order.shortcut.claim(reply) else None
                )
                host.mailbox.post(done, reply, value)
                if shortcut:
                    shortcut.give(reply, value)

        job = Job(work, ended)
        host.places.start(job, fit.is_async, live.origin if live else None)
        return job.cancel

    def _read_reply(self, hook: str, fit: Fit, value: Any) -> tuple[Reply, Any]:
        """What a returned value shows, and the value as it is stored."""
        codec = self._quoted if hook == "quote" else self.result
        if isinstance(value, replies.Found):
            hook, value = "send", value.result
        elif (
            value is None
            and codec.only_none
            and (unclear := replies.of_bare_none(hook, fit.function))
        ):
            return unclear, None
        reply = replies.of_value(hook, value, codec, self._classify)
        if hook not in ("lookup", "void") or reply.seen != "confirmed":
            return reply, value
        if codec.only_none:
            return Reply("confirmed"), None
        return reply, codec.fitted(value)

    def _require_fit(self, args: dict[str, Json], replaced: dict[str, Json]) -> None:
        """A correction may come from a process that lacks the tool's annotations."""
        try:
            for name, value in args.items():
                if value != replaced.get(name):
                    self.signature.corrected(name, value)
        except Invalid as error:
            raise _Misfit("correction", str(error)) from None

    def _given(self, order: Order, fit: Fit) -> tuple[dict[str, Json], tuple[Any, ...]]:
        """The stored arguments, and the result that an undo or a confirm takes before them."""
        if self._follows is None:
            return order.args, ()
        codec, answer = self._follows.result, order.undoes
        if answer is None:
            return order.args["args"], (codec.restore(order.args["reservation"]),)
        if answer.unstorable:
            return order.args, answer.value
        if not answer.vouched:
            return order.args, (codec.revive(answer.result, answer.value),)
        if not results.uses_result(fit.function):
            return order.args, (None,)
        if answer.vouched == "missing" and not codec.only_none:
            raise _Misfit("result", results.NOT_GIVEN)
        try:
            return order.args, (results.restored(answer, codec),)
        except Invalid as error:
            raise _Misfit("result", str(error)) from None


def _without(hidden: secrets.Secrets, reply: Reply, error: BaseException | None) -> Reply:
    whole = "".join(traceback.format_exception(error)) if error and hidden else ""
    return reply._replace(
        note=hidden.text(reply.note),
        unstorable=reply.unstorable and hidden.text(reply.unstorable),
        masked=hidden.text(whole) != whole,
    )
