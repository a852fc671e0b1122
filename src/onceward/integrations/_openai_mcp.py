"""The tools that an agent of the OpenAI Agents SDK gets from its MCP servers."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from agents import Agent, FunctionTool

from .._contracts.hints import Hints
from .._core.errors import Invalid
from ._agents.sender import ToolError, Unanswered

MARK = "_onceward"  # on a tool, a model or a method that is ours

# The SDK hands a result on without its `isError`, so the server's own replies are kept here.
_replies: ContextVar[list[Any]] = ContextVar("onceward MCP replies")


def protect_servers(agent: Agent[Any], protect: Callable[[FunctionTool], FunctionTool]) -> None:
    """The SDK makes these tools anew for each step, so each is protected as it is listed."""
    if not agent.mcp_servers or hasattr(agent.get_mcp_tools, MARK):
        return
    listed = agent.get_mcp_tools

    async def get_mcp_tools(run_context: Any) -> list[Any]:
        for server in agent.mcp_servers:
            _watch(server)
        tools = await listed(run_context)
        return [protect(tool) if isinstance(tool, FunctionTool) else tool for tool in tools]

    setattr(get_mcp_tools, MARK, True)
    vars(agent)["get_mcp_tools"] = get_mcp_tools


def _watch(server: Any) -> None:
    if getattr(server, "max_retry_attempts", 0):
        raise Invalid(
            f"The MCP server {server.name} has max_retry_attempts, with which the SDK sends a "
            "write again that may have acted. Leave that at 0."
        )
    if hasattr(call := server.call_tool, MARK):
        return

    async def call_tool(*args: Any, **kwargs: Any) -> Any:
        _replies.get([]).append(reply := await call(*args, **kwargs))
        return reply

    setattr(call_tool, MARK, True)
    vars(server)["call_tool"] = call_tool


async def read(call: Awaitable[Any]) -> Any:
    """Only the tool's own reply is an answer. After any other failure it may still be running."""
    replies: list[Any] = []
    token = _replies.set(replies)
    try:
        value = await call
    except Exception as error:
        raise Unanswered(str(error)) from error
    finally:
        _replies.reset(token)
    for reply in (reply.model_dump(by_alias=True) for reply in replies):
        if reply.get("isError"):
            raise ToolError(" ".join(part.get("text", "") for part in reply["content"]))
    return value


def hints_of(tool: FunctionTool) -> Hints:
    annotations = tool.mcp_annotations
    return Hints.of(annotations and annotations.model_dump(by_alias=True))
