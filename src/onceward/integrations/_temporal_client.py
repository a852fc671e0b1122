"""Hands the caller's tenant to what a Temporal client starts."""

from dataclasses import replace
from typing import Any

from temporalio import client

from ._temporal_workflow import with_tenant


class Interceptor(client.Interceptor):
    def intercept_client(self, next: client.OutboundInterceptor) -> client.OutboundInterceptor:
        return _Outbound(next)


class _Outbound(client.OutboundInterceptor):
    async def start_workflow(self, input: client.StartWorkflowInput) -> Any:
        return await super().start_workflow(with_tenant(input))

    async def start_activity(self, input: client.StartActivityInput) -> Any:
        return await super().start_activity(with_tenant(input))

    async def start_update_with_start_workflow(
        self, input: client.StartWorkflowUpdateWithStartInput
    ) -> Any:
        start = with_tenant(input.start_workflow_input)
        return await super().start_update_with_start_workflow(
            replace(input, start_workflow_input=start)
        )

    async def create_schedule(self, input: client.CreateScheduleInput) -> Any:
        if isinstance(action := input.schedule.action, client.ScheduleActionStartWorkflow):
            schedule = replace(input.schedule, action=with_tenant(action))
            input = replace(input, schedule=schedule)
        return await super().create_schedule(input)
