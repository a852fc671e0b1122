"""An editing session with the real filesystem and git servers ends as it does with no gateway."""

import contextlib
import subprocess

import pytest
from mcp import Client, StdioServerParameters
from support import gateways, official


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
        *(("read_text_file", {"path": "a"}), ("git_status", {})),
    ],
)


async def play(folder, connect):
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
                if tool.startswith("git_"):
                    result = await git.call_tool(tool, arguments | {"repo_path": str(folder)})
                else:
                    result = await files.call_tool(tool, arguments)
                meta = result.meta or {}
                assert meta.get("onceward/state") != "held" and not meta.get("onceward/replay")
                failed.append((tool, result.is_error))
    return failed, sh("git log --all --format='%s %T %D'; git status -sb; grep -r '' a docs")


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_repeats_errors_outside_edits_and_a_restart_change_nothing(ledger, tmp_path):
    def directly(command):
        return StdioServerParameters(command=command[0], args=command[1:])

    expected = await play(tmp_path / "direct", directly)
    assert {failed for _, failed in expected[0]} == {True, False}
    assert expected[1].startswith("last ")
    found = await play(tmp_path / "fronted", lambda command: gateways.over_stdio("--", *command))
    assert found == expected
