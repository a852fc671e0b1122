"""An editing session with the real filesystem and git servers ends as it does with no gateway."""

import contextlib
import re
import subprocess

import pytest
from mcp import Client, StdioServerParameters
from support import gateways, official

import onceward as ow


def edit(name, old, new):
    return "edit_file", {"path": name, "edits": [{"oldText": old, "newText": new}]}


def write(name, content):
    return "write_file", {"path": name, "content": content}


def add(*names):
    return "git_add", {"files": list(names)}


def commit(message):
    return "git_commit", {"message": message}


MOVE = "move_file", {"source": "b", "destination": "docs/b"}
BRANCH = "git_create_branch", {"branch_name": "topic"}
SWITCH = "git_checkout", {"branch_name": "topic"}
FOLDER = "create_directory", {"path": "docs"}
RESET = "git_reset", {}
GROW = edit("a", "five", "five five")
# A string is a command of somebody else. The gateway is restarted between the two parts.
SESSION = (
    [
        *(write("a", "one\n"), "echo theirs > a", write("a", "one\n")),
        *(edit("a", "two", "three"), "echo two >> a", edit("a", "two", "three")),
        *(add("a"), "echo four >> a", add("a"), commit("work")),
        *(add("b"), write("b", "b\n"), add("b")),
        *(write("x.log", ""), add("a", "x.log"), add("a", "x.log"), add("a")),
        *(RESET, "git add b", RESET, commit("work"), add("b"), commit("work")),
        *(MOVE, FOLDER, "rmdir docs", FOLDER, MOVE, MOVE, "mv docs/b b", MOVE),
        *(BRANCH, "git branch -qD topic", BRANCH, BRANCH, add(".")),
    ],
    [
        *("echo five >> a", add("."), SWITCH, "git checkout -q main", SWITCH),
        "printf '#!/bin/sh\\nexit 1' > .git/hooks/pre-commit && chmod +x .git/hooks/pre-commit",
        *(commit("last"), commit("last"), "rm .git/hooks/pre-commit", commit("last")),
        *(edit("a", "one", "zero"), edit("a", "zero", "one"), edit("a", "one", "zero")),
        *(GROW, GROW, GROW),
        *(add("a"), commit("last"), "echo six >> a && git add a", commit("last")),
        *(("read_text_file", {"path": "a"}), ("git_status", {})),
    ],
)


async def call(client, tool, arguments, turned_back):
    """As a model that means each of its calls, and does what a reply says to get it through."""
    result = await client.call_tool(tool, arguments)
    if result.is_error and (text := result.content[0].text).startswith("[Onceward]"):
        turned_back.append(tool)
        asked = re.search(r'call (onceward_repeat) with effect_id "(.+?)"', text)
        assert asked, text
        result = await client.call_tool(asked[1], {"effect_id": asked[2]})
    assert not {"onceward/state", "onceward/replay"} & set(result.meta or {})
    return result


async def play(folder, connect, turned_back):
    """Whether each call failed, and what is left."""

    def sh(command):
        return subprocess.check_output(command, shell=True, cwd=folder, text=True)

    folder.mkdir()
    sh("git init -qb main && git config user.name a && git config user.email a@example.com")
    sh("echo '*.log' > .gitignore && git add . && git commit -qm first")
    failed = []
    for part in SESSION:
        async with contextlib.AsyncExitStack() as stack:
            files = await stack.enter_async_context(Client(connect(official.filesystem(folder))))
            git = await stack.enter_async_context(Client(connect(official.git(folder))))
            for step in part:
                if isinstance(step, str):
                    sh(step)
                    continue
                tool, arguments = step
                client, at = (git, {"repo_path": str(folder)}) if "git_" in tool else (files, {})
                result = await call(client, tool, arguments | at, turned_back)
                failed.append((tool, result.is_error))
    return failed, sh("git log --all --format='%s %T %D'; git status -sb; grep -r '' a docs")


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_repeats_errors_outside_edits_and_a_restart_change_nothing(ledger, tmp_path):
    def directly(command):
        return StdioServerParameters(command=command[0], args=command[1:])

    expected = await play(tmp_path / "direct", directly, [])
    assert {failed for _, failed in expected[0]} == {True, False}
    assert expected[1].startswith("last ")

    def fronted(command):
        return gateways.over_stdio("--", *command)

    turned_back = []
    assert await play(tmp_path / "fronted", fronted, turned_back) == expected
    async with ow.App("mcp") as app:
        assert await app.holds() == []
    print(f"Turned back: {len(turned_back)} of {len(expected[0])} calls.")
    assert turned_back == ["edit_file", "edit_file", "git_commit"]
