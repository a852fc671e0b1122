"""A gateway that puts the official filesystem and git servers in a workspace."""

import contextlib
import os
import sys

import pytest
from mcp import Client
from support import official
from support.folders import GIT, POEM, contents, edit, freed, project, sh
from support.gateways import PYTHON_PATH, Journal, config_file, fixture, over_stdio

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
