"""Asks Temporal what has become of a workflow whose block is still open."""

from datetime import timedelta
from typing import Any

from temporalio.client import ActivityExecutionStatus, Client, WorkflowHistoryEventFilterType
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.service import RPCError, RPCStatusCode

from .._runtime.session.engines import Execution, Failure

ENGINE = "Temporal"

_TIMEOUT = timedelta(seconds=10)
# It terminates a workflow that outgrows a limit, loses its id to a new one, or whose parent closes.
_SERVER = ("history-service", "history-resetter")


async def fate(client: Client, execution: Execution) -> Failure | None:
    ours = {"engine": ENGINE, "namespace": client.namespace}
    home = execution.home or ours | {"run": execution.chain}
    if not ours.items() <= home.items():
        return None
    try:
        if "activity" in home:
            return await _of_activity(client, home)
        failure = await _of_workflow(client, execution, home)
    except RPCError as error:
        if error.status not in (RPCStatusCode.NOT_FOUND, RPCStatusCode.INVALID_ARGUMENT):
            raise
        return Failure("Temporal has no record of it", "failing") if execution.home else None
    if failure and "workflow" in home:
        return Failure("its activity had not returned when the workflow closed", "failing")
    return failure


async def _of_activity(client: Client, home: dict[str, Any]) -> Failure | None:
    handle = client.get_activity_handle(home["activity"], run_id=home["run"])
    status = (await handle.describe(rpc_timeout=_TIMEOUT)).status
    if status in (ActivityExecutionStatus.RUNNING, ActivityExecutionStatus.PAUSED):
        return None
    return Failure(f"Temporal lists its activity as {status.name}", "failing")


async def _of_workflow(
    client: Client, execution: Execution, home: dict[str, Any]
) -> Failure | None:
    id, run = home.get("workflow", execution.id), home["run"]
    latest = await client.get_workflow_handle(id).describe(rpc_timeout=_TIMEOUT)
    # A retry, a reset and a continue-as-new all name the first run. So does each later cron run.
    if latest.raw_info.first_run_id == execution.chain and not home.get("cron"):
        run = latest.run_id
    while True:
        handle = client.get_workflow_handle(id, run_id=run)
        told = latest if run == latest.run_id else await handle.describe(rpc_timeout=_TIMEOUT)
        if run := told.raw_description.workflow_extended_info.reset_run_id:
            continue
        if told.status in (Status.RUNNING, None):
            return None
        last = WorkflowHistoryEventFilterType.CLOSE_EVENT
        history = await handle.fetch_history(event_filter_type=last, rpc_timeout=_TIMEOUT)
        event = history.events[-1]
        if run := event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id:
            continue
        if told.status == Status.TERMINATED:
            if event.workflow_execution_terminated_event_attributes.identity in _SERVER:
                return Failure("Temporal's server terminated it", "failing")
            return Failure("it was terminated in Temporal")
        if told.status == Status.TIMED_OUT:
            return Failure("it timed out in Temporal")
        if told.status == Status.CANCELED:
            return Failure("it was cancelled in Temporal")
        return Failure(f"Temporal lists it as {told.status.name}", "failing")
