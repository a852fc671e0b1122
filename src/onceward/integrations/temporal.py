"""Tools inside Temporal activities: `Worker(..., plugins=[OncewardPlugin(app)])`."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from .._extras import install_command

try:
    from temporalio import activity, worker
    from temporalio.client import Client
    from temporalio.exceptions import ApplicationError, ApplicationErrorCategory, CancelledError
    from temporalio.plugin import SimplePlugin
    from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner
except ModuleNotFoundError as missing:
    raise ImportError(f"This needs Temporal's SDK: {install_command('temporal')}") from missing

from .._app.app import App
from .._app.execute.calling import play_async
from .._app.scope import InWorkflow, scope
from .._core.errors import Error, Held, Unavailable
from .._core.records.identity import digest
from .._runtime.session.engines import EngineSession, Execution, Failure, Rerun
from . import _engines, _temporal_client, _temporal_fate, _temporal_workflow
from ._temporal_workflow import END, HELD, MISHAP, WAIT, as_tenant, decode, step_name

__all__ = ["OncewardPlugin"]

_log = logging.getLogger("onceward")

_LEAST_PATIENCE = 1.0


class OncewardPlugin(SimplePlugin):
    """Makes each Temporal workflow one workflow of `app`, which runs as long as the worker."""

    def __init__(self, app: App) -> None:
        self._app = app
        super().__init__(
            "onceward",
            interceptors=[_Interceptor(app), _temporal_client.Interceptor()],
            activities=_activities(app),
            workflow_runner=_passing_through,
        )

    async def run_worker(self, worker: worker.Worker, next: Callable[[worker.Worker], Any]) -> None:
        # Not as a `run_context`, which would have a replayer open the ledger too.
        async with self._app:
            watch = asyncio.create_task(self._watch(lambda: worker.client))
            try:
                await next(worker)
            finally:
                watch.cancel()

    async def _watch(self, client: Callable[[], Client]) -> None:
        """Temporal runs no code for a workflow that is terminated or times out."""
        while True:
            await asyncio.sleep(_engines.WATCH_EVERY)
            host, fate = self._app._host(), functools.partial(_temporal_fate.fate, client())
            with contextlib.suppress(Error):
                await EngineSession(host).look_for_closed(fate)


def _passing_through(runner: Any) -> Any:
    """A copy of the package in the sandbox would not know that it is in workflow code."""
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules("onceward"))


def _activities(app: App) -> list[Callable[..., Any]]:
    @activity.defn(name=END)
    async def end(
        execution: list[Any], failure: str | None, mishap: str | None = None, so_far: Any = None
    ) -> str:
        run = _rerun(so_far, activity.info()) if so_far else None
        why = None if failure is None else Failure(failure, mishap, run)
        ending = _engines.end(app, _located(execution, cron=True), why)
        task = asyncio.ensure_future(play_async(ending))
        try:
            while not (await asyncio.wait([task], timeout=1))[0]:
                activity.heartbeat()
            with _translated(retry_held=True):
                return task.result()
        finally:
            task.cancel()

    @activity.defn(name=WAIT)
    async def wait(workflow_id: str | None, effect_id: str | None) -> bool:
        """Fails until the hold is over, since retries add nothing to a workflow's history."""
        with _translated(retry_held=True):
            if await play_async(_engines.stands(app, workflow_id, effect_id)):
                raise Held(f"{effect_id or workflow_id} is held. See `onceward holds`.")
        return activity.info().attempt > 1

    return [end, wait]


@contextlib.contextmanager
def _translated(retry_held: bool = False) -> Iterator[None]:
    try:
        yield
    except (Held, Unavailable) as pause:
        # The workflow's side waits and schedules it anew, so Temporal must not retry it.
        raise ApplicationError(
            str(pause),
            _ids(pause),
            type=HELD,
            non_retryable=not retry_held,
            category=ApplicationErrorCategory.BENIGN,
        ) from None
    except _engines.FINAL as error:
        kind, details = type(error).__name__, _ids(error)
        if mishap := _engines.mishap_in(error):
            details[MISHAP] = mishap
        raise ApplicationError(str(error), details, type=kind, non_retryable=True) from error
    except Error as error:
        if not (mishap := _engines.mishap_in(error)):
            raise
        raise _marked(error, mishap) from error.__cause__


def _marked(error: Exception, mishap: str) -> ApplicationError:
    """The error as the SDK would convert it, with the mark of one that was no decision."""
    marked = ApplicationError(str(error), {MISHAP: mishap}, type=type(error).__name__)
    if isinstance(error, ApplicationError):
        marked = ApplicationError(
            error.message,
            *error.details,
            {MISHAP: mishap},
            type=error.type,
            non_retryable=error.non_retryable,
            next_retry_delay=error.next_retry_delay,
            category=error.category,
        )
    return marked.with_traceback(error.__traceback__)


def _located(execution: Sequence[Any], **more: Any) -> Execution:
    """With what is needed to ask Temporal about it."""
    info, (id, chain, round) = activity.info(), execution
    home = {"engine": _temporal_fate.ENGINE, "namespace": info.namespace, "id": id, **more}
    home["run"] = info.workflow_run_id or info.activity_run_id
    return Execution(id, chain, round, home)


def _ids(error: Error) -> dict[str, str | None]:
    return {"workflow_id": error.workflow_id, "effect_id": error.effect_id}


def _rerun(place: dict[str, Any], info: activity.Info) -> Rerun:
    """A reset or a workflow's retry runs whatever code is deployed, with no history to match."""
    leg, counts = place.get("leg", 0), place.get("started", {})
    steps = [step_name(leg, n + 1, name) for name, count in counts.items() for n in range(count)]
    return Rerun(steps, info.workflow_run_id, leg)


def _patience(info: activity.Info) -> Callable[[], float]:
    """Half of the time that the activity has left before Temporal would give up on it."""
    limits = [info.start_to_close_timeout]
    if info.schedule_to_close_timeout:
        limits.append(info.scheduled_time + info.schedule_to_close_timeout - info.started_time)
    ends = time.monotonic() + min((t.total_seconds() for t in limits if t), default=math.inf)
    beat = info.heartbeat_timeout.total_seconds() if info.heartbeat_timeout else math.inf
    return lambda: max(_LEAST_PATIENCE, min(ends - time.monotonic(), beat) / 2)


def _in_thread(function: Callable[..., Any], *args: Any) -> Any:
    """The thread is the activity's own strand, and no branch of it."""
    if isinstance(inside := scope.get(), InWorkflow):
        scope.set(inside.entering(None))
    return function(*args)


def _in_process(function: Callable[..., Any], *args: Any) -> Any:
    with _translated(), _engines.barred("in a process pool. Give the worker a thread pool"):
        return function(*args)


class _Interceptor(worker.Interceptor):
    def __init__(self, app: App) -> None:
        self._app = app

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        return _Activity(next, self._app)

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        return type("Inbound", (_temporal_workflow.Inbound,), {"app": self._app.name})


class _Activity(worker.ActivityInboundInterceptor):
    def __init__(self, next: worker.ActivityInboundInterceptor, app: App) -> None:
        super().__init__(next)
        self._app = app

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        with as_tenant(input.headers):
            return await self._execute(input)

    async def _execute(self, input: worker.ExecuteActivityInput) -> Any:
        info = activity.info()
        if info.activity_type in (END, WAIT):
            return await super().execute_activity(input)
        if input.executor:
            run = _in_thread if isinstance(input.executor, ThreadPoolExecutor) else _in_process
            input = replace(input, fn=functools.partial(run, input.fn))
        place = decode(input.headers) or {}
        if "execution" not in place:
            return await self._alone(input, info, place.get("step"))
        execution = _located(place["execution"], cron=place.get("cron", True))
        rerun = _rerun(place, info) if info.workflow_run_id != execution.chain else None
        attempt = _engines.Attempt(self._app, execution, place["step"], _patience(info), rerun)
        inside = attempt.entered()
        if place["app"] != self._app.name:
            inside = _engines.barred(f"for {self._app.name} in a workflow of {place['app']}")
        with _translated():
            try:
                with inside:
                    return await super().execute_activity(input)
            except Exception as error:
                if isinstance(error, Error | CancelledError):
                    raise
                mishap = None if isinstance(error, ApplicationError) else _engines.mishap_in(error)
                if mishap := mishap or await play_async(attempt.shortfall()):
                    raise _marked(error, mishap) from error.__cause__
                raise

    async def _alone(
        self, input: worker.ExecuteActivityInput, info: activity.Info, step: str | None
    ) -> Any:
        """No workflow will end its block or wait out its holds, so it has a block of its own."""
        # An activity's id can be used again in one run, and a local one's changes with its tries.
        name, when = (step, "") if step else (info.activity_id, info.scheduled_time.isoformat())
        id = f"{info.workflow_id}/{name}" if info.workflow_id else name
        run = info.workflow_run_id or info.activity_run_id or ""
        owner = {"workflow": info.workflow_id} if info.workflow_id else {"activity": id}
        execution = _located((id, digest(run, name, when), 1), **owner)
        attempt = _engines.Attempt(self._app, execution, name, _patience(info))
        with _translated(retry_held=True):
            with attempt.entered():
                result = await super().execute_activity(input)
            if attempt.has_called:
                await play_async(_engines.end(self._app, execution, None))
                if info.workflow_id:
                    _log.warning("%s committed alone: its workflow began without the plugin.", id)
        return result
