"""Workflow functions: calling, starting and retrying one, and running it for the runtime."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable, Collection, Coroutine
from contextlib import nullcontext
from datetime import datetime
from functools import partial
from types import CoroutineType
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from .._bus import built_in
from .._bus.session import BusSession
from .._core.effect.contract import Contract
from .._core.errors import Held, Invalid, Unavailable
from .._core.isolation.profiles import Policy
from .._core.records.identity import Guess, digest, given
from .._core.records.types import Json
from .._core.safety import secrets
from .._core.workflow.opening import Opening
from .._core.workflow.outcome import Answer, Ending
from .._core.workflow.schedule import Cron
from .._ops.monitoring import spans
from .._runtime.ports import Caller, Cancel, Scheduled
from .._runtime.session import Run, Session, WorkflowSession
from . import checks, nesting, signalling, tenants, within
from .checks import Check
from .declare.cells import Cells, replaced
from .declare.signature import Fit, Signature
from .execute.calling import Do, Script, like, play, play_async
from .execute.django_hooks import CALL_AFTER, PASS_TX, require_no_atomic
from .execute.executors import Job, Origin
from .execute.idleness import Question
from .execute.mailbox import Mailbox
from .execute.runner import serving
from .inbox import handling_of
from .owner import Owner
from .results import value_of
from .scope import InWorkflow, scope, strand, workflow_of
from .tenants import Tenancy
from .tool import Live
from .transaction import require_connection, through
from .values.codec import Codec
from .waiting import When, moment

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])
R_co = TypeVar("R_co", covariant=True)

MOST_MISSED = 10_000


class Workflow(Protocol[P, R_co]):
    """A function whose effects commit or abort together."""

    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def retry(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Like a call, but runs the workflow anew if it has aborted."""

    def check(self, function: F, /) -> F:
        """Adds a check, which is given all that the commit would release, and can veto it."""

    @overload
    def start(
        self: Workflow[P, Coroutine[Any, Any, Any]], *args: Any, tx: Any = None, **kwargs: Any
    ) -> Coroutine[Any, Any, str]: ...
    @overload
    def start(self, *args: Any, tx: Any = None, **kwargs: Any) -> Any: ...

    @overload
    def start_after(
        self: Workflow[P, Coroutine[Any, Any, Any]],
        when: When,
        /,
        *args: Any,
        tx: Any = None,
        **kwargs: Any,
    ) -> Coroutine[Any, Any, str]: ...
    @overload
    def start_after(self, when: When, /, *args: Any, tx: Any = None, **kwargs: Any) -> Any: ...


class Declared:
    def __init__(
        self,
        app: Owner,
        function: Callable[..., Any],
        signature: Signature,
        policy: Policy,
        tenancy: Tenancy,
        version: int,
    ) -> None:
        if type(version) is not int or not 0 < version < 1 << 31:
            raise Invalid(f"The version of {signature.name} must be a whole number from 1.")
        if signature.omitted:
            raise Invalid(
                f"The workflow {signature.name} cannot be a method: any worker must be able to "
                "run it from its stored arguments."
            )
        if "tx" in signature.parameters:
            raise Invalid(f"Rename the parameter tx of {signature.name}: start() takes that name.")
        self.name = signature.name
        self.policy = policy
        self.secret = signature.secret
        self.is_replaced = False
        self._checks: list[Fit] = []
        self._cells = Cells()
        self._app = app
        self._signature = signature
        self._fit = Fit(signature.name, function, signature)
        self._tenancy = tenancy
        self.version, self.needs_thread = version, not self._fit.is_async
        self._missed: dict[str, str] = {}  # runs with no key whose callers never got the outcome
        app._version.add(function)

    def public(self) -> Any:
        function = like(self._fit.function, lambda *a, **k: self._call(a, k, retry=False))
        function.retry = like(self._fit.function, lambda *a, **k: self._call(a, k, retry=True))
        function.start = like(self._fit.function, self._start)
        function.start_after = like(self._fit.function, self._start_after)
        function.check, function._declared = self.check, self
        return function

    def check(self, function: F, /) -> F:
        fit = Fit(f"A check of {self.name}", function, self._signature, 1, "staged")
        name = checks.name_of(function)
        others = [one for one in self._checks if checks.name_of(one.function) != name]
        is_taken = len(others) < len(self._checks)
        is_anew = getattr(function, "__name__", "<lambda>") != "<lambda>" and self._cells.admit(
            name, is_taken
        )
        self._checks = [*(others if is_anew else self._checks), fit]
        return function

    @property
    def result(self) -> Codec:
        return self._signature.result

    def has_tenant(self, ambient: str | None) -> bool:
        """Whether a run that is begun here would have one."""
        return self._tenancy.is_set(ambient)

    def scheduled(self, cron: Cron) -> Scheduled:
        """Each run has its time for a key, and is given that if it takes an argument."""
        takes = [p for p in self._signature.parameters.values() if p.default is p.empty]
        if self._signature.keyed or self.has_tenant(None) or len(takes) > 1:
            raise Invalid(
                f"{self.name} has a schedule, so it can have no key and no tenant, and needs at "
                "most one argument, the time. Have it call another workflow for those."
            )

        def opening(time: datetime) -> Opening:
            by_name = {p.name: time for p in takes if p.kind is p.KEYWORD_ONLY}
            made, _ = self._opening((time,) if takes and not by_name else (), by_name)
            return made._replace(id=f"{self.name}:{time:%Y-%m-%dT%H:%M:%SZ}", keyed=True)

        return Scheduled(cron, opening)

    def tools(self) -> list[tuple[Contract, bool]]:
        """Those that it may use, each with whether it has a key."""
        listed = self.policy.tools
        return [
            (code.contract, code.signature.keyed)
            for name, code in self._app._tools.items()
            if code.role == "tool" and (listed is None or name in listed)
        ]

    def _body(self, inside: InWorkflow, values: dict[str, Any]) -> Script[Any]:
        value = yield Do(lambda: self._fit.call(values))
        vetoes = [Check(checks.name_of(f.function), partial(f.call, values)) for f in self._checks]
        yield from checks.run(self._app, inside, vetoes, self._fit.is_async)
        return value

    def _opening(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Opening, Any]:
        name = self._signature.name
        if self.is_replaced:
            raise replaced(f"The workflow {name}")
        values, stored, defaulted, key, former_keys = self._signature.bind(args, kwargs)
        tenant = self._tenancy.of(values)
        start = f"{name}@{tenants.escaped(tenant)}:" if tenant else f"{name}:"
        ownerless = [
            f"{name}:{one}"
            for one in (key, *former_keys)
            if tenant and key and not isinstance(one, Guess)
        ]
        key = key or within.next_key(f"workflow:{name}")
        id = start + (key or uuid.uuid4().hex)
        policy = Policy(self.policy.require)
        opening = Opening(
            id,
            name,
            stored,
            defaulted,
            keyed=key is not None,
            policy=policy,
            secret=self._signature.secret,
            tenant=tenant,
            former_ids=[type(former)(start + former) for former in former_keys],
            ownerless_ids=ownerless,
            version=self.version,
        )
        return opening, values

    def _located(self, opening: Opening, inside: InWorkflow | None) -> Script[Opening]:
        if not (opening.former_ids or opening.ownerless_ids):
            return opening
        session = inside.session if inside else self._app._session()
        located: Opening = yield session.locate(Caller(), opening)
        return located

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], retry: bool) -> Script[Any]:
        require_no_atomic(self.name)
        opening, values = self._opening(args, kwargs)
        if retry:
            opening = opening._replace(retry=True)
        span = spans.of_workflow(self._app.name, self.name, opening.id)
        script = self._run(opening, Live(values, Origin.here()))
        return span.around(script, "returned") if span else script

    def _run(self, opening: Opening, live: Live) -> Script[Any]:
        inside = workflow_of(self._app, self.name)
        opening = yield from self._located(opening, inside)
        if inside:

            def body(part: InWorkflow) -> Script[Answer]:
                with tenants.tenant(opening.tenant) if opening.tenant else nullcontext():
                    return self._answer((yield from self._body(part, live.values)))

            answer = yield from nesting.nest(inside, opening, self.policy, body)
        else:
            answer = yield from self._run_alone(opening, live)
        return value_of(answer, self._signature.result, opening.id)

    def _run_alone(self, opening: Opening, live: Live) -> Script[Answer]:
        """With no key, it takes over a like run whose caller was held or gave up."""
        caller = Caller()
        if self._missed and not opening.keyed:
            alike = _likeness(opening)
            ids = (id for id, other in self._missed.copy().items() if other == alike)
            id = next((id for id in ids if self._missed.pop(id, None)), opening.id)
            opening = opening._replace(id=id)
        try:
            answer: Answer = yield self._app._session().run(caller, opening, live)
        except BaseException as error:
            told = isinstance(error, Exception) and not isinstance(error, Held | Unavailable)
            if not (opening.keyed or told or (caller.turned_away and not caller.workflow_id)):
                self._missed[opening.id] = _likeness(opening)
                if len(self._missed) > MOST_MISSED:
                    self._missed.pop(next(iter(self._missed)), None)
            raise
        return answer

    def _start(self, /, *args: Any, tx: Any = None, **kwargs: Any) -> Script[str]:
        return self._leave(self._opening(args, kwargs)[0], tx)

    def _start_after(self, when: When, /, *args: Any, tx: Any = None, **kwargs: Any) -> Script[str]:
        delay, time = moment(f"{self.name}.start_after()", when)
        return self._leave(
            self._opening(args, kwargs)[0]._replace(delay=delay, not_before=time), tx
        )

    def _leave(self, opening: Opening, tx: Any) -> Script[str]:
        """Leaves it for any worker."""
        is_async = self._fit.is_async
        handling = handling_of(self._app, f"{self.name}.start()", is_async, tx)
        inside = None if handling else workflow_of(self._app, f"{self.name}.start()")
        host = self._app._host()
        opening = yield from self._located(opening, None)
        if inside:
            return (yield from self._start_from(inside, opening, tx))
        if handling:
            yield from handling.join(BusSession(host).starting(opening))
        elif tx is None:
            require_no_atomic(f"{self.name}.start()", PASS_TX)
            yield Session(host).start(Caller(), opening)
        else:
            require_connection(tx, is_async, self.name)
            yield from through(tx, BusSession(host).starting(opening))
        return opening.id

    def _start_from(self, inside: InWorkflow, opening: Opening, tx: Any) -> Script[str]:
        """As an effect of another workflow, whose abort leaves this one be."""
        if tx is not None:
            raise Invalid(f"In a workflow, {self.name}.start() is an effect, so it takes no tx.")
        require_no_atomic(f"{self.name}.start()", CALL_AFTER)
        marks = (*opening.secret, *inside.session.secrets.carriers(opening.args))
        request = built_in.start_request(opening._replace(secret=marks))
        id: str = (yield signalling.effect_of(inside, request)).result
        return id

    def start(
        self, run: Run, args: Json, live: Live | None, done: Callable[[Ending], None]
    ) -> Cancel:
        host = serving.host
        session = WorkflowSession(host, run)
        span: spans.Span | None = None
        is_dormant = False
        root = None

        def probe(waiting: Collection[object], answer: Callable[[bool], None]) -> None:
            def reply(idle: bool) -> None:
                host.mailbox.post(answer, idle and not session.jobs)

            if job.mailbox is None:
                return reply(root in waiting)
            tasks = {ref() for ref in waiting if isinstance(ref, weakref.ref)}
            if not job.mailbox.post(
                self._probe(job.mailbox), Question(session, job.task, tasks, reply)
            ):
                reply(False)

        session.adopt(self.policy, secrets.in_args(args, self._signature.secret), probe)

        def work() -> Any:
            nonlocal span, root
            if live is None:  # else its caller's span covers it
                span = spans.of_workflow(self._app.name, self.name, session.id)
            scope.set(inside := InWorkflow(self._app, session, root := strand()))
            tenants.ambient.set(session.tenant)
            values = self._signature.values(args, live.values if live else None)
            arguments, keywords = self._fit.arguments(values)
            job.started = True
            if self._checks:
                return (play_async if self._fit.is_async else play)(self._body(inside, values))
            return self._fit.function(*arguments, **keywords)

        def ended(value: Any, error: BaseException | None) -> None:
            if host.stopping:
                # It may have been refused a call that its run never heard of.
                ending = Ending("interrupted", error=Unavailable("The app has stopped."))
            elif error is None:
                try:
                    ending = Ending("returned", self._answer(value))
                except (Held, Invalid) as unfinished:
                    ending = Ending("raised", error=unfinished)
            elif job.started and isinstance(error, Exception):
                ending = Ending("raised", error=error)
            else:
                ending = Ending("interrupted", error=error)
            try:
                if span:
                    span.end(spans.WAITING if is_dormant else ending.how, error)
            finally:
                host.mailbox.post(done, ending)

        def cancel() -> None:
            nonlocal is_dormant
            is_dormant = run.stream.state.shown_phase == "waiting"
            job.cancel()

        job = Job(work, ended, repeatable=True)
        host.places.start(job, self._fit.is_async, live.origin if live else None)
        return cancel

    def _probe(self, mailbox: Mailbox) -> Callable[[Question], None]:
        """What tells, on the function's own loop, whether its code is idle."""
        return mailbox.probe.ask

    def _answer(self, value: Any) -> Answer:
        """Its effects are done, so a result that cannot be kept is no reason to undo them.

        Raises if that is a call which was not awaited, or a result that a person has yet to give.
        """
        if type(value) is CoroutineType:
            value.close()
            raise Invalid(f"{self.name} returned {value.__qualname__}() without awaiting it.")
        stored, unstorable = self._signature.result.try_store(value)
        return Answer(stored, unstorable, (value,))


def _likeness(opening: Opening) -> str:
    return digest(opening.tenant or "", given(opening.args, opening.defaulted))
