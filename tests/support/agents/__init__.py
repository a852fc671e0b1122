"""One way to drive each real agent framework, with a scripted model."""

import importlib
import os
from dataclasses import dataclass, field
from typing import Any

os.environ.update(
    LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", OPENAI_AGENTS_DISABLE_TRACING="1"
)

FRAMEWORKS = ("langchain", "pydantic_ai", "openai_agents")


def driver(framework):
    return importlib.import_module(f"support.agents.with_{framework}").Driver


def call(tool, id=None, **args):
    return tool, args, id


@dataclass
class Result:
    state: Any  # JSON values, from which any process can go on
    told: list[str]  # the tools' results, as the model got them
    paused: list[dict] = field(default_factory=list)  # the arguments of each waiting call
    output: str | None = None


class Scripted:
    """`script` has the calls of each response to a request, or is a function of the request.

    With no `app` the agent is unprotected. The framework itself asks before a `gated` tool.
    """

    def __init__(self, app, tools, script, contracts=None, gated=(), timeout=None, **options):
        self.script = script
        self.reminders = []
        self.build(app, tools, contracts, gated, timeout, options)

    def respond(self, request, step, total):
        if request.startswith("[Onceward]"):
            self.reminders.append(request)
        steps = self.script(request) if callable(self.script) else self.script
        calls = steps[step] if step < len(steps) else []
        return [(tool, args, id or f"c{total}_{n}") for n, (tool, args, id) in enumerate(calls)]
