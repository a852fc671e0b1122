"""A gateway that puts the official filesystem and git servers in a workspace."""

import asyncio
import contextlib
import os
import shutil
import sys

import psutil
import pytest
from mcp import Client
from support import official
from support.folders import GIT, POEM, contents, edit, freed, project, sh
from support.gateways import PYTHON_PATH, Journal, config_file, fixture, over_stdio
from support.ledgers import set_up
from support.waiting import until

from onceward._ledger.embedded import Cluster

pytestmark = pytest.mark.usefixtures("ledger")

STAGING = "--require", "compensation-safe"  # the mail, which has no undo
THIRD = [{"oldText": "line 3\n", "newText": "line 3\nmore\n"}]


@pytest.fixture
def repo(tmp_path):
    return project(tmp_path / "my repo", git=True)


def servers(repo, journal, **own):
    def server(command, **more):
        env = GIT | PYTHON_PATH | journal.env
        return {"command": command[0], "args": command[1:], "env": env, "onceward": more}

    return {
        "files": server(official.filesystem(repo), **own),
        "git": server(official.git(repo), **own),
        "mail": server(fixture("gateway_server")),
    }


class Model:
    def __init__(self, client):
        self.client, self.workflow = client, None

    async def __call__(self, tool, fails=False, **args):
        within = {"onceward_workflow": self.workflow} if self.workflow and "__" in tool else {}
        result = await self.client.call_tool(tool, within | args)
        text = "\n".join(block.text for block in result.content)
        assert bool(result.is_error) == fails, text
        return text

    async def begin(self):
        self.workflow = (await self.client.call_tool("onceward_begin", {})).structured_content[
            "workflow"
        ]

    async def end(self, how, fails=False):
        return await self(f"onceward_{how}", fails, workflow=self.workflow)


@contextlib.asynccontextmanager
async def fronting(tmp_path, config):
    async with Client(over_stdio("--config", config_file(tmp_path, config), *STAGING)) as client:
        yield Model(client)


async def session(model, repo):
    await model("files__edit_file", path=f"{repo}/poem.txt", edits=THIRD)
    await model("files__create_directory", path=f"{repo}/new/empty")
    await model("files__write_file", path="new/file", content="new\n")
    await model("files__move_file", source=f"{repo}/gone.txt", destination=f"{repo}/new/here.txt")
    await model("git__git_add", repo_path=str(repo), files=["."])
    await model("git__git_commit", repo_path=str(repo), message="work")
    assert "nothing to commit" in await model("git__git_status", repo_path=str(repo))


async def test_an_abort_leaves_no_trace_and_a_commit_equals_the_direct_session(repo, tmp_path):
    journal, before = Journal(tmp_path), contents(repo)
    direct = project(tmp_path / "direct", git=True)
    async with fronting(tmp_path, servers(direct, journal)) as model:
        await session(model, direct)

    async with fronting(tmp_path, servers(repo, journal, workspace=str(repo))) as model:
        for ending in ("abort", "commit"):
            await model.begin()
            await session(model, repo)
            await model("mail__work", label="mail")
            found = await model("files__search_files", path=str(repo), pattern="**/here.txt")
            assert found == f"{repo}/new/here.txt"
            assert contents(repo) == before and journal.count("called work") == 0
            await model.end(ending)
            assert (contents(repo) == before) == (ending == "abort")
        await freed()
    with_times = [".git/index", ".git/logs/HEAD", ".git/logs/refs/heads/main"]
    assert contents(repo, but=with_times) == contents(direct, but=with_times)
    assert sh("git status --porcelain", repo) == "" and journal.count("called work") == 1


async def test_a_model_hears_of_an_edit_at_its_next_call_and_mends_the_conflict(repo, tmp_path):
    (other := tmp_path / "other").mkdir()
    poem, server = f"{repo}/poem.txt", [*official.filesystem(repo), str(other)]
    loss = tmp_path / "loss"
    loss.mkdir()
    lossy = [sys.executable, "-I", f"{os.path.dirname(official.__file__)}/lossy.py", str(loss)]
    flags = "--workspace", repo, "--timeout", 8, "--", *lossy, *server
    async with Client(over_stdio(*flags)) as client:
        model = Model(client)
        await model.begin()
        own = {"onceward_workflow": model.workflow}
        assert "does not say" in await model("read_text_file", fails=True, path=poem)
        await model("read_text_file", path=poem, **own)

        (loss / "lose").write_text("edit_file")
        for fails, told in ((True, "has changed nothing"), (False, "+more"), (True, "not sent")):
            assert told in await model("edit_file", fails, path=poem, edits=THIRD, **own)
        assert (await model("read_text_file", path=poem, **own)).count("more") == 1
        out = {"source": poem, "destination": f"{other}/poem.txt"}
        assert "both in and outside" in await model("move_file", True, **out, **own)
        await model("write_file", path=f"{other}/note", content="at once", **own)
        assert (other / "note").exists()

        edit(repo, 3, "a person's")
        assert "+a person's" in await model("list_directory", path=str(repo), **own)
        assert "Others have changed" not in await model("list_directory", path=str(repo), **own)
        assert poem in await model.end("commit", fails=True)
        assert "<<<<<<<" in await model("read_text_file", path=poem, **own)
        await model("write_file", path=poem, content=POEM + "both\n", **own)
        await model.end("commit")
    assert (repo / "poem.txt").read_text() == POEM + "both\n"


class Scribe:
    """A model that appends lines to a log, through the server `scribe`."""

    def __init__(self, repo, tmp_path):
        self.repo, self.signals, self.workflow = repo, tmp_path, None

    @contextlib.asynccontextmanager
    async def connected(self):
        server = fixture("scribe", self.repo, self.signals / "signal")
        async with Client(over_stdio("--workspace", self.repo, "--", *server)) as client:
            self.model = Model(client)
            if not self.workflow:
                await self.model.begin()
            self.workflow = self.model.workflow = self.workflow or self.model.workflow
            yield self

    async def __call__(self, line, fails=False):
        return await self.model("append", fails, line=line, onceward_workflow=self.workflow)

    async def begun(self, line):
        """The call has written its line, and waits for `release`."""
        call = asyncio.create_task(self(line))
        await until((self.signals / "signal.waits").exists)
        return call

    def release(self):
        (self.signals / "signal.go").touch()

    async def log(self):
        await self.model.end("commit")
        return (self.repo / "log").read_text().split()


@pytest.fixture
def scribe(repo, tmp_path):
    return Scribe(repo, tmp_path)


async def test_a_write_whose_outcome_was_missed_is_joined_however_late(scribe):
    async with scribe.connected():
        await scribe("first")
        await scribe("second")
        call = await scribe.begun("slow")
        call.cancel()
        await asyncio.wait([call])
        await scribe.model.client.list_tools()
        scribe.release()
        assert "not sent" in await scribe("first", fails=True)  # the task may be run again
        assert "wrote slow" in await scribe("reworded", fails=True)
        await scribe("reworded")
    async with scribe.connected():
        replay = await scribe("slow")
        assert "wrote slow" in replay and "This is a replay" in replay
        assert "replay" not in await scribe("slow")  # it has heard, and others came between
        assert "wrote slow" in await scribe("slow", fails=True)
        assert await scribe.log() == ["first", "second", "slow", "reworded", "slow"]


async def test_calls_side_by_side_are_no_rewordings(scribe):
    async with scribe.connected():
        await asyncio.gather(*map(scribe, "abcdef"))
        assert sorted(await scribe.log()) == list("abcdef")


async def test_a_write_that_stands_is_answered_although_the_folder_cannot_be_read(scribe, repo):
    async with scribe.connected():
        await scribe("first")
        away = repo.rename(repo.with_name("away"))
        (repo / ("deep/" * 151)).mkdir(parents=True)
        assert "wrote second" in await scribe("second")
        shutil.rmtree(repo)
        away.rename(repo)
        assert await scribe.log() == ["first", "second"]


async def test_a_write_that_stands_is_answered_although_the_ledger_is_away(
    scribe, tmp_path, monkeypatch
):
    with Cluster(tmp_path / "own" / "cluster") as cluster:
        set_up(cluster, "postgres", tmp_path / "own", monkeypatch)
        async with scribe.connected():
            call = await scribe.begun("slow")
            cluster.kill()
            scribe.release()
            assert "wrote slow" in await call
            cluster.start()


async def test_a_write_that_a_killed_gateway_had_under_way_is_made_once(scribe):
    async with scribe.connected():
        await scribe("first")
        call = await scribe.begun("slow")
        (gateway,) = (p for p in psutil.Process().children() if str(scribe.repo) in p.cmdline())
        gateway.kill()
        await asyncio.gather(call, return_exceptions=True)
        scribe.release()
    async with scribe.connected():
        await scribe("slow")
        assert await scribe.log() == ["first", "slow"]


async def test_a_write_that_no_snapshot_can_take_is_taken_back(scribe):
    async with scribe.connected():
        await scribe("first")
        assert "has changed nothing" in await scribe("deep", fails=True)
        await scribe("second")
        assert await scribe.log() == ["first", "second"]


async def test_an_error_after_a_change_is_not_taken_for_a_success(scribe):
    async with scribe.connected():
        await scribe("failing", fails=True)
        assert "error after it had changed files" in await scribe("other", fails=True)
        await scribe("other")
        assert "error after it had changed files" in await scribe("failing", fails=True)
        assert await scribe.log() == ["failing", "other"]
