"""The agent. It reads orders and makes a plan, which the workflow carries out."""

import re
from collections.abc import Awaitable, Callable

import pydantic_ai
from pydantic import BaseModel, Field
from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

pydantic_ai.BANNER_ENABLED = False

FindOrder = Callable[[int], Awaitable[dict]]  # of the ticket's own shop


class Refund(BaseModel):
    order: int
    cents: int = Field(gt=0)


class Plan(BaseModel):
    answer: str | None = Field(description="None once the customer is content.")
    refund: Refund | None = None


def script(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    """Stands in for a model, so that the example needs no API key."""

    def plan(**fields: object) -> ModelResponse:
        return ModelResponse([ToolCallPart(info.output_tools[0].name, fields)])

    last = messages[-1].parts[-1]
    if isinstance(last, ToolReturnPart):
        if "cents" not in (order := last.content):
            return plan(answer="We cannot find that order.")
        return plan(answer=f"We have refunded order {order['order']}.", refund=order)
    said = last.content[-1].lower()
    if broken := re.search(r"order (\d{1,9})\b.* broken", said):
        return ModelResponse([ToolCallPart("find_order", {"order": int(broken[1])})])
    return plan(answer=None if "thanks" in said else "Your parcel is on its way.")


agent = Agent(
    FunctionModel(script),
    deps_type=FindOrder,
    output_type=Plan,
    instructions="Answer the customer's last message. Refund an order that arrived broken.",
)


@agent.tool
async def find_order(ctx: RunContext[FindOrder], order: int) -> dict:
    """Gives what an order cost."""
    return await ctx.deps(order)
