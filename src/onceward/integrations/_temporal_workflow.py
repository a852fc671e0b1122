"""What runs inside a Temporal workflow. It is replayed, so it only schedules, and has no I/O.

Running workflows depend on the names and the order of its commands: change them under a new patch.

A hold is waited out in the activity `onceward.wait`, whose retries add nothing to the history. The
held activity is then scheduled anew, with all its tries and timeouts. Waiting for a resource, a
dependency or the database does add events, after pauses that grow to an hour.
"""

import asyncio
import builtins
import contextlib
import copy
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any, ClassVar, NoReturn, TypeVar, cast

from temporalio import worker, workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RetryPolicy
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    CancelledError,
    ChildWorkflowError,
    FailureError,
    is_cancelled_exception,
)
from temporalio.exceptions import TimeoutError as TimedOut

from .._app import tenants
from .._core.records.identity import shorten
from ._engines import barred, mishap_in

T = TypeVar("T")
Input = TypeVar("Input", worker.StartActivityInput, worker.StartLocalActivityInput)

HEADER = PATCH = "onceward"
END, WAIT = "onceward.end", "onceward.wait"
HELD = "onceward.Held"
TENANT = "onceward-tenant"
MISHAP = "onceward_mishap"  # in the details of an activity's error that was no decision

FOR_EVER = RetryPolicy(backoff_coefficient=1.2, maximum_interval=timedelta(seconds=30))
SECOND, MINUTE, HOUR = timedelta(seconds=1), timedelta(minutes=1), timedelta(hours=1)
IN_WORKFLOW = "in workflow code, which Temporal replays. Call it from an activity"


def decode(headers: Mapping[str, Payload], name: str = HEADER) -> Any:
    return json.loads(headers[name].data) if name in headers else None


def _with(headers: Mapping[str, Payload], value: Any, name: str = HEADER) -> dict[str, Payload]:
    payload = Payload(metadata={"encoding": b"json/plain"}, data=json.dumps(value).encode())
    return {**headers, name: payload}


def step_name(leg: int, number: int, activity: str) -> str:
    return f"{leg}/{number}/{activity}"


def with_tenant(start: T) -> T:
    """A copy of the input that starts some work, with the caller's tenant in its headers."""
    if (tenant := tenants.ambient.get()) is None:
        return start
    marked: Any = copy.copy(start)
    marked.headers = _with(marked.headers or {}, tenant, TENANT)
    return cast(T, marked)


def as_tenant(headers: Mapping[str, Payload]) -> contextlib.AbstractContextManager[None]:
    tenant = decode(headers, TENANT)
    return tenants.tenant(tenant) if tenant else contextlib.nullcontext()


def _mishap_in(error: BaseException) -> str | None:
    """The kind of hold for what has failed a workflow, unless that was a decision."""
    while isinstance(error, ActivityError | ChildWorkflowError) and error.cause:
        error = error.cause
    if isinstance(error, ApplicationError):
        for detail in error.details:
            if isinstance(detail, dict) and MISHAP in detail:
                return str(detail[MISHAP])
        # Of an error from a worker without the plugin, only the name of its class is known.
        kind: Any = getattr(builtins, error.type or "", None)
        if isinstance(kind, type) and issubclass(kind, Exception) and kind is not ExceptionGroup:
            return mishap_in(kind.__new__(kind))
        return None
    # Workflow code has no I/O, so a timeout of its own is a deadline that it has set.
    if isinstance(error, asyncio.CancelledError | CancelledError | TimeoutError):
        return None
    return "failing" if isinstance(error, FailureError) else mishap_in(error)


class Inbound(worker.WorkflowInboundInterceptor):
    """The main function or a signal handler can end a workflow. The first of them decides."""

    app: ClassVar[str]

    def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
        self._outbound = _Outbound(outbound, self.app)
        self._is_ending = False
        super().init(self._outbound)

    async def execute_workflow(self, input: worker.ExecuteWorkflowInput) -> Any:
        async def run() -> Any:
            result = await self.next.execute_workflow(input)
            if self._outbound.place()["used"]:
                workflow.payload_converter().to_payloads([result])  # or it fails after the commit
            return result

        result = await self._aborting(run())
        await self._end(None)
        return result

    async def handle_signal(self, input: worker.HandleSignalInput) -> None:
        await self._aborting(super().handle_signal(input))

    async def handle_update_handler(self, input: worker.HandleUpdateInput) -> Any:
        if self._is_ending:
            raise ApplicationError("The workflow's code has ended.", non_retryable=True)
        with barred(IN_WORKFLOW), as_tenant(workflow.info().headers):
            return await super().handle_update_handler(input)

    async def handle_query(self, input: worker.HandleQueryInput) -> Any:
        with barred(IN_WORKFLOW):
            return await super().handle_query(input)

    async def _aborting(self, code: Awaitable[Any]) -> Any:
        try:
            with barred(IN_WORKFLOW), as_tenant(workflow.info().headers):
                return await code
        except workflow.ContinueAsNewError:
            await self._give_way()
            raise
        except (Exception, asyncio.CancelledError) as error:
            # Any other error fails only the task, and the workflow goes on once its code is mended.
            if isinstance(error, asyncio.CancelledError) or workflow.is_failure_exception(error):
                cause = error.cause if isinstance(error, ActivityError) and error.cause else error
                why = shorten(str(cause) or type(cause).__name__, 2000)
                is_own = not (
                    isinstance(error, asyncio.CancelledError) or is_cancelled_exception(error)
                )
                await self._end(why, _mishap_in(error), self._outbound.so_far() if is_own else None)
            raise

    async def _give_way(self) -> None:
        """Never returns once other code is ending the workflow. An eviction still stops it."""
        while self._is_ending:
            with contextlib.suppress(asyncio.CancelledError):
                await workflow.sleep(24 * HOUR)

    async def _end(
        self, failure: str | None, mishap: str | None = None, so_far: Any = None
    ) -> None:
        if not self._outbound.place()["used"]:
            return
        await self._give_way()
        self._is_ending = True
        ending = workflow.start_activity(
            END,
            args=[self._outbound.place()["execution"], failure, mishap, so_far],
            start_to_close_timeout=24 * HOUR,
            heartbeat_timeout=10 * SECOND,
            retry_policy=FOR_EVER,
        )
        while not ending.done():
            # The decision may be on record, so a cancellation comes too late.
            with contextlib.suppress(asyncio.CancelledError):
                await workflow.wait([ending])
        try:
            ending.result()
        except ActivityError as error:
            raise (error.cause or error) from None


class _Outbound(worker.WorkflowOutboundInterceptor):
    def __init__(self, next: worker.WorkflowOutboundInterceptor, app: str) -> None:
        super().__init__(next)
        self._app = app
        self._place: dict[str, Any] = {}
        self._started: Counter[str] = Counter()

    def place(self) -> dict[str, Any]:
        """`leg` counts continue-as-new, and `used` is whether any leg has had an activity."""
        if not self._place:
            info = workflow.info()
            # All runs of a cron workflow name the same first one, yet each is work of its own.
            cron = info.cron_schedule and info.original_execution_run_id
            execution = [info.workflow_id, cron or info.first_execution_run_id, info.attempt]
            first = {"execution": execution, "leg": 0, "used": False, "cron": bool(cron)}
            self._place = decode(info.headers) or first
        return self._place

    def so_far(self) -> dict[str, Any]:
        """How many activities of each name this run has started."""
        return {"leg": self.place()["leg"], "started": dict(self._started)}

    def continue_as_new(self, input: worker.ContinueAsNewInput) -> NoReturn:
        place = self.place() | {"leg": self.place()["leg"] + 1}
        tenant = {name: h for name, h in workflow.info().headers.items() if name == TENANT}
        super().continue_as_new(replace(input, headers=_with(input.headers, place) | tenant))

    async def start_child_workflow(self, input: worker.StartChildWorkflowInput) -> Any:
        return await super().start_child_workflow(with_tenant(input))

    def start_activity(self, input: worker.StartActivityInput) -> Any:
        return self._start(super().start_activity, input)

    def start_local_activity(self, input: worker.StartLocalActivityInput) -> Any:
        return self._start(super().start_local_activity, input)

    def _start(self, start: Callable[[Input], "asyncio.Task[Any]"], input: Input) -> Any:
        if input.activity in (END, WAIT):
            return start(input)
        place, input = self.place(), with_tenant(input)
        self._started[input.activity] += 1
        step = step_name(place["leg"], self._started[input.activity], input.activity)
        if not workflow.patched(PATCH):  # its history has no room for commands of ours
            return start(replace(input, headers=_with(input.headers, {"step": step})))
        place["used"] = True
        header = {"app": self._app, "execution": place["execution"], "step": step}
        header["cron"] = place.get("cron", True)  # if that is not known, no later run is ours

        def schedule() -> "asyncio.Task[Any]":
            return start(replace(input, headers=_with(input.headers, header | self.so_far())))

        first = schedule()
        task = asyncio.create_task(_through_holds(first, schedule))
        task.add_done_callback(lambda _: first.done() or first.cancel())  # if it never began
        return task


async def _through_holds(
    running: "asyncio.Task[Any]", again: Callable[[], "asyncio.Task[Any]"]
) -> Any:
    since = workflow.now()
    while True:
        try:
            return await running
        except (ActivityError, ApplicationError) as error:  # a local activity's may come bare
            held = error.cause if isinstance(error, ActivityError) else error
            if not (isinstance(held, ApplicationError) and held.type == HELD):
                raise
            _heed_cancellation()
            await _outlast(held.details[0], workflow.now() - since)
        _heed_cancellation()
        running = again()


def _heed_cancellation() -> None:
    """The SDK drops a cancellation if the activity that it was passed to ends in another way."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


async def _outlast(ids: dict[str, str | None], waited: timedelta) -> None:
    """Now and then it returns early: some holds end only when the call is made again."""
    try:
        was_listed = await workflow.execute_activity(
            WAIT,
            args=[ids["workflow_id"], ids["effect_id"]],
            start_to_close_timeout=10 * SECOND,
            schedule_to_close_timeout=max(MINUTE, waited),
            retry_policy=FOR_EVER,
        )
    except ActivityError as error:
        if not isinstance(error.cause, ApplicationError | TimedOut):
            raise
    else:
        if not was_listed:
            await workflow.sleep(min(max(SECOND, waited / 10), HOUR))
