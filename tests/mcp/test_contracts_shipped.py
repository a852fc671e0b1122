"""When a shipped contract applies without being named, and what a choice says of a repeat."""

import copy

import pytest
from mcp import Client, StdioServerParameters
from support import official

from onceward._contracts import files
from onceward._contracts.choice import choose
from onceward._contracts.format import CONTRACT, ToolContract
from onceward._contracts.pins import pin

_LISTS = {}


@pytest.fixture
async def listed(tmp_path):
    if not _LISTS:
        command, *args = official.filesystem(tmp_path)
        async with Client(StdioServerParameters(command=command, args=args)) as server:
            for tool in (await server.list_tools()).tools:
                _LISTS[tool.name] = tool.model_dump(by_alias=True, exclude_unset=True)
    return copy.deepcopy(_LISTS)


def sources(listed, **written):
    choices = {name: choose(name, listed, written) for name in listed}
    assert not any(choice.misfit for choice in choices.values())
    return {name: choice.source for name, choice in choices.items()}


def test_it_applies_to_its_server(listed):
    assert set(sources(listed).values()) == {"shipped"}
    edit = choose("edit_file", listed, {})
    assert edit.contract == files.load("filesystem").tools["edit_file"]
    assert (edit.harmless, edit.closed_world) == (False, True)


def test_a_look_alike_gets_none(listed):
    few = {name: listed[name] for name in ("read_text_file", "write_file", "edit_file")}
    assert sources(few) == {"read_text_file": "hint", "write_file": "none", "edit_file": "none"}
    among_many = listed | {f"tool_{n}": {"name": f"tool_{n}"} for n in range(20)}
    assert "shipped" not in sources(among_many).values()
    listed["move_file"]["annotations"]["openWorldHint"] = True
    listed["read_file"]["annotations"]["readOnlyHint"] = False
    assert [sources(listed)[name] for name in ("move_file", "read_file")] == ["none", "none"]


def test_a_changed_tool_is_not_held_and_is_no_ones_undo(listed):
    listed["write_file"]["inputSchema"]["properties"]["append"] = {"type": "boolean"}
    left_out = {name for name, source in sources(listed).items() if source != "shipped"}
    assert left_out == {"write_file", "edit_file"}


def test_the_users_contract_and_the_servers_win(listed):
    listed["move_file"]["_meta"] = {CONTRACT: {"approval": True}}
    found = sources(listed, edit_file=ToolContract(pin=pin(listed["edit_file"])))
    assert [found[f"{verb}_file"] for verb in ("edit", "move", "write")] == [
        "file",
        "server",
        "shipped",
    ]


@pytest.mark.parametrize(
    ("name", "hints", "terms", "facts"),
    [
        ("pay", {}, None, (False, False)),
        ("get_order", {}, None, (True, False)),
        ("pay", {"idempotentHint": True, "openWorldHint": False}, None, (True, True)),
        ("pay", {"idempotentHint": "true", "openWorldHint": 0}, None, (False, False)),
        ("pay", {}, {"idempotent": True}, (True, False)),
        ("get_order", {"idempotentHint": True}, {"idempotent": False}, (False, False)),
        ("pay", {"idempotentHint": True}, {"probed": {"idempotent": "refuted"}}, (False, False)),
    ],
)
def test_harmless_and_closed_world(name, hints, terms, facts):
    written = {} if terms is None else {name: ToolContract(**terms)}
    choice = choose(name, {name: {"name": name, "annotations": hints}}, written)
    assert (choice.harmless, choice.closed_world) == facts
