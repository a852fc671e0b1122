"""A framework's agent inside a workflow that has a workspace, or has read a resource."""

# ruff: noqa: F811

import pytest
from pydantic_ai import Agent
from support.agents import FRAMEWORKS, call, driver, with_pydantic_ai
from support.agents.fixtures import app, ledger, shared_ledger  # noqa: F401
from support.folders import append, project
from support.waiting import reaches

from onceward.integrations.pydantic_ai import Onceward


@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_a_rerun_has_what_the_agents_tool_wrote(app, framework, tmp_path):
    folder, paths, runs = project(tmp_path / "project"), [], []

    async def note(text: str) -> str:
        runs.append(text)
        append(paths[-1] / "log", text)
        return "noted"

    @app.workflow
    async def job():
        paths.append((await app.workspace(folder)).path)
        await driver(framework)(app, [note], [[call("note", text="once")]]).say("go")
        return paths[1] and None  # a bug, the first time

    await reaches(app, await job.start(), "committed")
    assert (folder / "log").read_text() == "once" and runs == ["once"]


async def test_a_model_hears_of_an_old_reading_before_its_next_turn(app):
    @app.tool(read_only=True, resource="page")
    async def fetch() -> None: ...

    @app.tool(resource="page")
    async def publish(text: str) -> None: ...

    heard = []
    model = with_pydantic_ai.model_of(lambda request, *_: heard.append(request) or [])
    async with app.begin("slow") as turn:
        await fetch()
        turn.suspend()
    await publish("Spring prices")
    async with app.begin("slow"):
        await Agent(model, capabilities=[Onceward(app)]).run("go", conversation_id="chat")
    assert "since you read it" in heard[0] and "Spring prices" in heard[0]
