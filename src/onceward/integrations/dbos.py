"""Tools inside DBOS steps: `Onceward(app).workflow` and `.step` stand in for those of `DBOS`."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import os
import time
import weakref
from collections import Counter
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any, NamedTuple, TypeVar, cast

from .._extras import install_command

try:
    from dbos import DBOS, StepOptions
    from dbos import error as errors
except ModuleNotFoundError as missing:
    raise ImportError(f"This needs DBOS: {install_command('dbos')}") from missing

from .._app import tenants
from .._app.app import App
from .._app.declare.signature import is_async
from .._app.execute.calling import Do, Script, like, play, play_async
from .._app.scope import restore
from .._core.backoff import Backoff
from .._core.errors import Conflict, Error, Held, Invalid, Unavailable
from .._core.records.identity import digest
from .._runtime.session.engines import EngineSession, Execution, Failure, Rerun
from .._tasks import start_thread
from . import _dbos_tenants, _engines

__all__ = ["Onceward"]

_F = TypeVar("_F", bound=Callable[..., Any])

_ENGINE = "DBOS"
_MISHAP = "_onceward_mishap"  # on a step's exception, which DBOS stores without its traceback
_BACKOFF = Backoff(0.1, 5.0)
_FIRST_RERUN = 60.0
_STOPPED = (errors.DBOSWorkflowCancelledError, errors.DBOSWorkflowConflictIDError)


class _Running(NamedTuple):
    execution: Execution
    started: Counter[str]  # DBOS's own step ids will not do: a durable retry has a new one
    steps: set[str]


_running: ContextVar[_Running | None] = ContextVar("onceward.dbos", default=None)


class Onceward:
    """Makes each DBOS workflow that it declares one workflow of `app`."""

    def __init__(self, app: App) -> None:
        self._app = app
        _dbos_tenants.install()
        watch = functools.partial(start_thread, "onceward-dbos", _watch, weakref.ref(app))
        os.register_at_fork(after_in_child=watch)
        watch()

    def workflow(self, **options: Any) -> Callable[[_F], _F]:
        """`DBOS.workflow`, for one whose effects commit if it returns, and abort if it gives up."""

        def declare(function: _F) -> _F:
            script = _Code(self._app, function).workflow
            return cast(_F, DBOS.workflow(**options)(like(function, script)))

        return declare

    def step(self, **options: Any) -> Callable[[_F], _F]:
        """`DBOS.step`, for one that calls tools."""
        if unknown := sorted(options.keys() - StepOptions.__annotations__.keys()):
            raise Invalid(f"A DBOS step has no option {unknown[0]!r}.")

        def declare(function: _F) -> _F:
            code = _Code(self._app, function)
            if options.get("timeout_seconds") is not None and not code.is_async:
                raise Invalid(f"{function.__name__} must be async to have timeout_seconds.")
            named = options | {"name": options.get("name") or function.__qualname__}
            declared: _F = like(function, functools.partial(code.step, named))
            return declared

        return declare


class _Code:
    """A workflow's or a step's function, and the ways of waiting that suit its kind."""

    def __init__(self, app: App, function: Callable[..., Any]) -> None:
        self._app = app
        self._function = function
        self.is_async = is_async(function)

    def workflow(self, /, *args: Any, **kwargs: Any) -> Script[Any]:
        id = DBOS.workflow_id or ""
        first, chain, *tenant = yield self._as_step(
            {"name": "onceward.begin"}, lambda: self._begin(id)
        )
        execution = Execution(first, chain, home={"engine": _ENGINE, "id": first})
        if execution.id != id:
            raise Conflict(
                f"{id} is a fork that skips steps of {execution.id}, whose effects it cannot vouch "
                "for. Nothing was sent. Start a new workflow instead.",
                workflow_id=id,
            )

        def end(failure: Failure | None) -> Do:
            return self._as_step({"name": "onceward.end"}, lambda: self._end(execution, failure))

        token = _running.set(running := _Running(execution, Counter(), set()))
        outer = tenants.ambient.set(tenant[0] if tenant else None)
        try:
            try:
                with _engines.barred("outside a step that `Onceward.step` has declared"):
                    result = yield Do(lambda: self._function(*args, **kwargs))
                # A result that DBOS cannot store would fail the workflow after its commit.
                yield self._as_step({"name": "onceward.result"}, lambda: _giving(result))
            except Exception as error:
                why = f"{type(error).__name__}: {error}"
                error.add_note((yield end(Failure(why, _mishap_in(error), Rerun(running.steps)))))
                raise
            yield end(None)
            return result
        except errors.DBOSUnexpectedStepError as error:
            # A recovery has gone another way, so DBOS fails it and has no room for our step.
            error.add_note((yield from self._end(execution, Failure(str(error), "bug"), False)))
            raise
        except _STOPPED:
            # Unless it was cancelled, another process has taken it over, and will end it.
            if (yield from self._is_cancelled(id)):
                yield from self._end(execution, Failure("it was cancelled"), wait=False)
            raise
        finally:
            restore(outer)
            restore(token)

    def _begin(self, id: str) -> Script[list[str]]:
        status = yield from self._status(id)
        return [id, _chain(status), *filter(None, [_dbos_tenants.tenant_of(status)])]

    def _end(self, execution: Execution, failure: Failure | None, wait: bool = True) -> Script[str]:
        began = time.monotonic()
        while True:
            try:
                return (yield from _engines.end(self._app, execution, failure))
            except (Held, Unavailable) as pause:
                if not wait and isinstance(pause, Held) and pause._awaited:
                    return str(pause)  # the abort is on record, and any worker goes on with it
            yield self._pause(began)
            if wait:
                yield from self._heed_cancellation(execution.id)

    def step(self, options: dict[str, Any], /, *args: Any, **kwargs: Any) -> Script[Any]:
        call, running = functools.partial(self._function, *args, **kwargs), _running.get()
        if DBOS.workflow_id is None or DBOS.step_id is not None:
            return (yield Do(call))  # as with DBOS, only a workflow's own call is a step
        name = options["name"]
        if running is None or running.execution.id != DBOS.workflow_id:
            raise Invalid(f"The step {name} needs a workflow that `Onceward.workflow` declares.")
        if not self.is_async and asyncio._get_running_loop():
            raise Invalid(f"A hold of {name} would block the loop. Call it with asyncio.to_thread.")
        running.started[name] += 1
        step, options = f"{running.started[name]}/{name}", dict(options)
        if (timeout := options.pop("timeout_seconds", None)) is not None:
            call = functools.partial(_timed, call, name, timeout)  # so that holds do not count
        options["should_retry"] = _unless_final(options.get("should_retry"))
        running.steps.add(step)
        return (yield self._as_step(options, lambda: self._through_holds(running, step, call)))

    def _through_holds(self, running: _Running, step: str, call: Callable[[], Any]) -> Script[Any]:
        began, execution = time.monotonic(), running.execution
        for number in itertools.count():
            try:
                attempt = _engines.Attempt(self._app, execution, step, rerun=Rerun(running.steps))
                return (yield from _marking(attempt, call))
            except (Held, Unavailable) as pause:
                ids = pause.workflow_id, pause.effect_id
            # Some holds end only when the call is made again.
            again, stands = time.monotonic() + _FIRST_RERUN * (number + 1), True
            while stands and time.monotonic() < again:
                yield self._pause(began)
                yield from self._heed_cancellation(execution.id)
                with contextlib.suppress(Unavailable):
                    stands = yield from _engines.stands(self._app, *ids)

    def _as_step(self, options: Any, script: Callable[[], Script[Any]]) -> Do:
        async def run() -> Any:
            return await play_async(script())

        if self.is_async:
            return Do(lambda: DBOS.run_step_async(options, run))
        return Do(lambda: DBOS.run_step(options, lambda: play(script())))

    def _pause(self, began: float) -> Do:
        seconds = _BACKOFF.lasting(time.monotonic() - began)
        return Do(lambda: asyncio.sleep(seconds) if self.is_async else time.sleep(seconds))

    def _status(self, id: str) -> Script[Any]:
        # In a workflow's context, DBOS would take the question for a step.
        ask = functools.partial(Context().run, DBOS.get_workflow_status, id)
        return (yield Do(lambda: asyncio.to_thread(ask) if self.is_async else ask()))

    def _is_cancelled(self, id: str) -> Script[bool]:
        status = yield from self._status(id)
        return status is not None and status.status == "CANCELLED"

    def _heed_cancellation(self, id: str) -> Script[None]:
        if (yield from self._is_cancelled(id)):
            raise errors.DBOSWorkflowCancelledError(f"{id} is cancelled.")


def _marking(attempt: _engines.Attempt, call: Callable[[], Any]) -> Script[Any]:
    try:
        with attempt.entered():
            return (yield Do(call))
    except (Held, Unavailable):
        raise
    except Exception as error:
        mishap = _mishap_in(error)
        if not (mishap or isinstance(error, Error)):
            mishap = yield from attempt.shortfall()
        vars(error)[_MISHAP] = mishap
        raise


def _chain(status: Any) -> str:
    return digest(str(status.created_at), status.workflow_id)


def _mishap_in(error: BaseException) -> str | None:
    if isinstance(error, errors.DBOSMaxStepRetriesExceeded) and error.errors:
        return _mishap_in(error.errors[-1])
    if isinstance(error, errors.DBOSStepTimeoutError):
        return "failing"
    mishap: str | None = vars(error).get(_MISHAP, _engines.mishap_in(error))
    return mishap


def _watch(app: "weakref.ref[App]") -> None:
    """No code runs for a workflow that DBOS gives up, or that is cancelled between two runs."""
    while app():
        time.sleep(_engines.WATCH_EVERY)
        if host := getattr(app(), "_running", None):
            with contextlib.suppress(Error):
                EngineSession(host).look_for_closed(_fate).wait()


async def _fate(execution: Execution) -> Failure | None:
    if execution.home and execution.home["engine"] != _ENGINE:
        return None
    try:
        status = await asyncio.to_thread(Context().run, DBOS.get_workflow_status, execution.id)
    except errors.DBOSException as error:
        if type(error) is not errors.DBOSException:
            raise
        return None  # this process has not launched DBOS
    if status is None or _chain(status) != execution.chain:
        return Failure("DBOS has no record of it", "failing") if execution.home else None
    if status.status == "CANCELLED":
        return Failure("it was cancelled")
    if status.status in ("MAX_RECOVERY_ATTEMPTS_EXCEEDED", "ERROR", "SUCCESS"):
        return Failure(f"DBOS lists it as {status.status}", "failing")
    return None


def _giving(value: Any) -> Script[Any]:
    yield from ()
    return value


async def _timed(call: Callable[[], Any], name: str, seconds: float) -> Any:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await call()
    except TimeoutError:
        if limit.expired():
            raise errors.DBOSStepTimeoutError(name, seconds) from None
        raise


def _unless_final(theirs: Callable[[BaseException], Any] | None) -> Callable[[BaseException], Any]:
    def should_retry(error: BaseException) -> Any:
        return not isinstance(error, _engines.FINAL) and (theirs is None or theirs(error))

    async def should_retry_async(error: BaseException) -> Any:
        answer = should_retry(error)
        return answer and await answer

    return should_retry_async if inspect.iscoroutinefunction(theirs) else should_retry
