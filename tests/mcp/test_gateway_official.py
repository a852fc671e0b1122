"""The SDK's client, a gateway process, and the official filesystem, memory and git servers."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters
from support import official
from support.gateways import ONCEWARD
from support.street import cancel
from support.waiting import until

from onceward._contracts import files
from onceward._contracts.choice import choose

pytestmark = pytest.mark.usefixtures("ledger")


class Loss:
    """A place on the way where a reply can be lost."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def around(self, command):
        relay = Path(official.__file__).with_name("lossy.py")
        return [sys.executable, "-I", str(relay), str(self.folder), *command]

    async def lose(self, client, tool, arguments):
        """The call as a task, once its reply has been lost."""
        (self.folder / "lose").write_text(tool)
        task = asyncio.create_task(client.call_tool(tool, arguments))
        await until((self.folder / "lost").exists)
        return task

    def kill(self):
        os.kill(int((self.folder / "pid").read_text()), signal.SIGKILL)


def gateway(server, *flags):
    return [ONCEWARD, "mcp", *flags, "--", *server]


def client(command, **options):
    parameters = StdioServerParameters(command=command[0], args=command[1:], env=dict(os.environ))
    return Client(parameters, **options)


def text(result):
    return "\n".join(block.text for block in result.content)


def state(result):
    return (result.meta or {}).get("onceward/state")


@pytest.fixture
def note(tmp_path):
    (tmp_path / "files").mkdir()
    (path := tmp_path / "files" / "note.txt").write_text("total: 1\n")
    return path


def one_more(note):
    return {"path": str(note), "edits": [{"oldText": "total: 1", "newText": "total: 1 + 1"}]}


ONCE, TWICE = "total: 1 + 1\n", "total: 1 + 1 + 1\n"


@pytest.mark.parametrize(("fronted", "left"), [(False, TWICE), (True, ONCE)])
async def test_an_edit_whose_reply_is_lost_on_its_way_to_the_client(note, tmp_path, fronted, left):
    loss, server = Loss(tmp_path / "loss"), official.filesystem(note.parent)
    async with client(loss.around(gateway(server) if fronted else server)) as editor:
        await cancel(await loss.lose(editor, "edit_file", one_more(note)))
        again = await editor.call_tool("edit_file", one_more(note))
    assert note.read_text() == left
    assert not again.is_error and ("This is a replay" in text(again)) == fronted


async def test_an_edit_is_not_repeated_by_the_gateway_after_a_killed_one(note, tmp_path):
    loss = Loss(tmp_path / "loss")
    command = loss.around(gateway(official.filesystem(note.parent)))
    async with client(command, mode="legacy") as editor:
        lost = await loss.lose(editor, "edit_file", one_more(note))
        loss.kill()
        await asyncio.gather(lost, return_exceptions=True)
    async with client(command, mode="legacy") as editor:
        again = await editor.call_tool("edit_file", one_more(note))
    assert (note.read_text(), state(again)) == (ONCE, "repeat")
    assert "+total: 1 + 1" in text(again)


async def test_an_edit_whose_reply_is_lost_on_its_way_to_the_gateway(note, tmp_path):
    loss = Loss(tmp_path / "loss")
    server = loss.around(official.filesystem(note.parent))
    async with client(gateway(server, "--timeout", "2")) as editor:
        assert state(await (await loss.lose(editor, "edit_file", one_more(note)))) == "held"
        loss.kill()
        reworded = one_more(note) | {"dryRun": False}
        for arguments in (one_more(note), reworded):
            again = await editor.call_tool("edit_file", arguments)
            assert again.is_error and state(again) == "held"

        other = note.with_name("other.txt")
        await editor.call_tool("write_file", {"path": str(other), "content": "new"})
        assert text(await editor.call_tool("read_text_file", {"path": str(other)})) == "new"
    assert note.read_text() == ONCE


async def test_an_edit_that_was_in_flight_when_the_gateway_was_killed(note, tmp_path, ledger):
    outer, inner = Loss(tmp_path / "outer"), Loss(tmp_path / "inner")
    command = outer.around(gateway(inner.around(official.filesystem(note.parent))))
    async with client(command) as editor:
        lost = await inner.lose(editor, "edit_file", one_more(note))
        outer.kill()
        await asyncio.gather(lost, return_exceptions=True)
    async with client(command) as editor:
        held = await editor.call_tool("edit_file", one_more(note))
        assert state(held) == "held"
        resolve = [ONCEWARD, "resolve", held.meta["onceward/effect"], "--happened"]
        subprocess.run(resolve, env=ledger.env, check=True, capture_output=True)
        assert "succeeded" in text(await editor.call_tool("edit_file", one_more(note)))
    assert note.read_text() == ONCE


def entities(*names):
    return {"entities": [{"name": n, "entityType": "thing", "observations": []} for n in names]}


def graph(file):
    lines = map(json.loads, file.read_text().splitlines())
    return {line["name"]: line["observations"] for line in lines if line["type"] == "entity"}


async def test_twenty_concurrent_creates_all_survive_only_behind_the_gateway(tmp_path):
    kept = []
    for wrap in (list, gateway):
        file = tmp_path / f"{wrap.__name__}.jsonl"
        async with client(wrap(official.memory(file))) as agent:
            calls = (agent.call_tool("create_entities", entities(f"e{n}")) for n in range(20))
            assert not any(result.is_error for result in await asyncio.gather(*calls))
        kept.append(len(graph(file)))
    assert kept[0] < kept[1] == 20


class Workflow:
    def __init__(self, agent):
        self.agent = agent

    async def begin(self):
        self.id = (await self.agent.call_tool("onceward_begin", {})).structured_content["workflow"]
        return self

    async def __call__(self, tool, **arguments):
        return await self.agent.call_tool(tool, {**arguments, "onceward_workflow": self.id})

    async def abort(self):
        return await self.agent.call_tool("onceward_abort", {"workflow": self.id})


async def test_an_abort_restores_a_file_unless_someone_has_edited_it(note):
    server = official.filesystem(note.parent)
    original, moved = b"\xef\xbb\xbftotal: 1\r\nna\xc3\xafve\r\n", note.with_name("moved.txt")
    note.write_bytes(original)
    async with client(gateway(server, "--contracts", "filesystem", "--workflows")) as editor:
        work = await Workflow(editor).begin()
        await work("edit_file", **one_more(note))
        await work("edit_file", **one_more(note), dryRun=True)
        await work("write_file", path=str(note), content="")
        await work("move_file", source=str(note), destination=str(moved))
        for mistake in (
            await work("edit_file", path=str(moved), edits=[{"oldText": "?", "newText": "!"}]),
            await work("edit_file", **one_more(note)),
            await work("write_file", path=str(note.parent / "no" / "a"), content=""),
            await work("write_file", path=str(note.parent.with_name("outside")), content=""),
            await work("write_file", path=str(moved)),
        ):
            assert mistake.is_error and state(mistake) is None
        assert moved.read_bytes() == b""
        assert state(result := await work.abort()) == "aborted", text(result)
        assert (note.read_bytes(), moved.exists()) == (original, False)

        (image := note.with_name("image")).write_bytes(b"\xff\xd8")
        work = await Workflow(editor).begin()
        for path in (note, image, moved):
            await work("write_file", path=str(path), content="the model's")
        (latin := note.with_name("latin")).write_bytes(b"caf\xe9")
        await work("write_file", path=str(latin), content="caf\ufffd")
        draft, final = note.with_name("draft"), note.with_name("final")
        draft.write_text("a draft")
        await work("move_file", source=str(draft), destination=str(final))
        for path in (note, final):
            path.write_text("a person's")
        result = await work.abort()
    assert len(result.structured_content["residue"]) == 5 and not draft.exists()
    assert state(result) == "residue" and note.read_text() == "a person's"
    for why in ("someone has changed the file", "was not UTF-8", "cannot delete a file"):
        assert why in text(result)


async def test_an_abort_removes_only_the_entities_that_it_made(tmp_path):
    file = tmp_path / "graph.jsonl"
    command = gateway(official.memory(file), "--contracts", "memory", "--workflows")
    outside = {"onceward_workflow": "none"}
    async with client(command) as agent:
        await agent.call_tool("create_entities", entities("old", "spare"))
        work = await Workflow(agent).begin()
        await work("create_entities", **entities("old", "new"))
        await work("create_entities", **entities("old"))
        await work(
            "create_relations", relations=[{"from": "new", "to": "old", "relationType": "r"}]
        )
        await work("add_observations", observations=[{"entityName": "old", "contents": ["seen"]}])
        await work("add_observations", observations=[{"entityName": "nobody", "contents": ["a"]}])
        await work("delete_entities", entityNames=["spare"])
        await agent.call_tool("create_entities", entities("theirs") | outside)
        assert graph(file) == {"old": ["seen"], "new": [], "theirs": []}
        assert state(result := await work.abort()) == "aborted", text(result)
        assert graph(file) == {"old": [], "spare": [], "theirs": []}
        assert "relation" not in file.read_text()

        work = await Workflow(agent).begin()
        await work("create_entities", **entities("new"))
        theirs = {"observations": [{"entityName": "new", "contents": ["theirs"]}]}
        await agent.call_tool("add_observations", theirs | outside)
        assert state(await work.abort()) == "residue"
    assert graph(file)["new"] == ["theirs"]


async def test_a_commit_happens_once_and_an_error_after_one_is_residue(tmp_path):
    repository, loss = tmp_path / "repository", Loss(tmp_path / "loss")
    server, at = official.git(repository), {"repo_path": str(repository)}

    def git(*args):
        return subprocess.check_output(["git", "-C", repository, *args], text=True).split()

    repository.mkdir()
    git("init", "--quiet")
    command = loss.around(gateway(server, "--contracts", "git", "--workflows"))
    async with client(command) as agent:
        for name in "ab":
            (repository / name).touch()
        await agent.call_tool("git_add", {**at, "files": ["a"]})
        await cancel(await loss.lose(agent, "git_commit", {**at, "message": "first"}))
        git("add", "b")
        assert "replay" in text(await agent.call_tool("git_commit", {**at, "message": "first"}))
        assert git("log", "--format=%s") == ["first"]

        (hook := repository / ".git/hooks/post-commit").write_text("#!/bin/sh\nexit 1\n")
        hook.chmod(0o755)
        work = await Workflow(agent).begin()
        assert (await work("git_commit", **at, message="second")).is_error
        assert "No changes staged" in text(await work("git_commit", **at, message="third"))
        result = await work.abort()
    assert git("log", "--format=%s") == ["second", "first"]
    assert (state(result), len(result.structured_content["residue"])) == ("residue", 1)


@pytest.mark.parametrize("name", files.shipped())
async def test_a_shipped_file_covers_and_fits_every_tool_of_its_server(name, tmp_path):
    command = getattr(official, name)(tmp_path / "graph.jsonl" if name == "memory" else tmp_path)
    if name == "git":
        subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    async with client(command) as agent:
        tools = (await agent.list_tools()).tools
    listed = {tool.name: tool.model_dump(by_alias=True, exclude_unset=True) for tool in tools}
    choices = [choose(tool, listed, files.load(name).tools) for tool in listed]
    assert {(choice.source, choice.misfit) for choice in choices} == {("file", None)}
