"""`onceward explain`, as a process with no database."""

import os
import re
from pathlib import Path

import pytest
from support.commands import refusal, report, run
from support.paths import ROOT

PAGE = ROOT / "docs" / "guarantees.md"
MORE = """

@app.workflow(require=["speculation-safe"], tools=[charge])
async def hasty(): ...

@app.workflow(require=["speculation-safe"], tools=[charge], on_unsafe="hold")
async def supervised(): ...

@app.workflow(require=["speculation-safe"])
async def unlisted(): ...
"""


@pytest.fixture(autouse=True)
def shop(tmp_path, monkeypatch):
    """The module from the docs, and a few more workflows."""
    source = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.S)[1]
    (tmp_path / "shop.py").write_text(source + MORE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")


async def test_it_prints_what_the_docs_show_and_needs_no_database():
    shown = re.search(r"\$ onceward explain shop:book\n(.*?)```", PAGE.read_text(), re.S)[1]

    done = await run("explain", "shop:book")

    for passage in shown.split("...\n"):
        assert passage in done.stdout
    assert done.stderr == ""
    assert not Path(os.environ["ONCEWARD_HOME"]).exists()


async def test_json_has_each_verdict_with_its_causes_and_grounds():
    found = await report("explain", "shop.py:book")

    assert (found["workflow"], found["sound"], found["on_unsafe"]) == ("book", True, "raise")
    assert found["require"] == ["unknown-safe", "compensation-safe"]
    a1, a4, a5 = (found["anomalies"][name] for name in ("A1", "A4", "A5"))
    assert (a1["verdict"], [c["tool"] for c in a1["causes"]]) == ("excluded by holding", ["mail"])
    assert (a4["verdict"], a4["required"], a4["basis"]) == ("excluded", True, "assumed")
    assert ("charge", "undo") in [(ground["tool"], ground["name"]) for ground in a4["rests_on"]]
    assert (a5["verdict"], a5["required"], a5["basis"]) == ("not excluded", False, None)
    assert found["limits"]["outcome"] == ["mail"]
    assert [tool["tool"] for tool in found["tools"]] == ["charge", "mail"]


async def test_a_listed_tool_that_would_raise_unsafe_is_a_fault():
    text = (await run("explain", "shop:hasty", exits=1)).stdout

    assert "Calls that raise Unsafe" in text and "charge.on_commit(...)" in text
    assert text.endswith("hasty lists what it cannot use: charge.\n")
    assert not (await report("explain", "shop:hasty", exits=1))["sound"]


async def test_what_a_person_may_let_through_is_excluded_only_by_holding():
    text = (await run("explain", "shop:supervised")).stdout

    assert "waits for a person's approval" in text
    assert re.search(r"^A5\* .* excluded by holding", text, re.M)


async def test_with_no_list_every_tool_of_the_app_is_judged():
    text = (await run("explain", "shop:unlisted")).stdout

    assert "every tool of its app" in text
    assert "Tool charge" in text and "Tool mail" in text


AGENT = """
from onceward.integrations.pydantic_ai import Onceward

guard = Onceward(app, contracts={"post": {"dedupes_for": 86400}, "pay": {"key": "order"}})

@app.tool(dedupes_for=86400)
async def note(text: str) -> None: ...

@app.workflow(tools=[note])
async def noting(): ...
"""


async def test_with_no_key_code_must_ask_once_and_a_model_cannot_be_held_to_that():
    pytest.importorskip("pydantic_ai")
    with Path("shop.py").open("a") as module:
        module.write(AGENT + "\n@app.workflow()\nasync def chat(): ...\n")

    coded = (await report("explain", "shop:noting"))["anomalies"]["A1"]
    modelled = (await report("explain", "shop:chat", exits=1))["anomalies"]["A1"]

    assert coded["verdict"] == "excluded"
    assert "no key" in [ground["name"] for ground in coded["rests_on"]]
    causes = [c for c in modelled["causes"] if c["verdict"] == "not excluded"]
    assert [(cause["tool"], cause["missing"]) for cause in causes] == [("post", "a key")]


async def test_it_says_what_is_wrong_with_its_target():
    for target, why in {
        "shop": "MODULE:WORKFLOW",
        "shop:charge": "shop:charge is a tool, not a workflow. Try shop:book.",
        "shop:app": "of the type App, not a workflow. Try shop:book.",
        "shop:bok": "nothing named bok. Try shop:book.",
        "json:loads": "defines no @app.workflow",
    }.items():
        assert why in await refusal("explain", target)
