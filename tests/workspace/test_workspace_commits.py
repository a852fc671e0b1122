"""A workspace's changes reach the real folder with the commit, and otherwise not at all."""

import asyncio
import os
import pickle
import shutil

import pytest
from support.folders import POEM, SESSION, contents, edit, freed, kept, sh
from support.shop import held
from support.waiting import reaches, until

import onceward as ow
from onceward import _settings
from onceward._workspace import checkout, objects


@pytest.mark.parametrize("keeps", [True, False], ids=["commit", "abort"])
async def test_a_session_lands_whole_with_its_mail_or_not_at_all(app, repo, mail, mails, keeps):
    before, direct = contents(repo), shutil.copytree(repo, repo.with_name("direct"), symlinks=True)
    sh(SESSION, direct)

    @app.workflow
    async def job():
        work = await app.workspace(repo)
        await asyncio.to_thread(sh, SESSION, work.path)
        await mail.on_commit("team")
        assert contents(repo) == before
        if not keeps:
            raise ValueError("no good")

    if keeps:
        await job()
        assert contents(repo, but=[".git/index"]) == contents(direct, but=[".git/index"])
        assert sh("git fsck && git status --porcelain", repo) == ""
    else:
        with pytest.raises(ow.Aborted):
            await job()
        assert contents(repo) == before
    assert mails == ["team"] * keeps
    await freed()


def test_plain_code_has_one_too_and_a_short_script_leaves_no_copy(ledger, folder):
    with ow.App("shop") as app, app.begin("tidy"):
        work = app.workspace_sync(folder)
        assert app.workspace_sync(folder / "src" / "..").path == work.path
        assert (work.path / "poem.txt").stat().st_mtime_ns == (
            folder / "poem.txt"
        ).stat().st_mtime_ns
        (work.path / "gone.txt").unlink()
        (work.path / "moved.txt").rename(work.path / "here.txt")
        edit(work.path, 2, "second")
        found = work.changes_sync()
    assert [(change.kind, change.path) for change in found] == [
        ("deleted", "gone.txt"),
        ("renamed", "here.txt"),
        ("changed", "poem.txt"),
    ]
    assert "-line 2\n+second\n" in found[2].patch
    assert (folder / "here.txt").exists() and not kept()


async def test_odd_files_come_through(app, folder):
    large, name = os.urandom(objects.LARGE + 1), os.fsdecode(b"caf\xe9\n.txt")
    (folder / "large").write_bytes(large)
    (folder / "absolute").symlink_to(folder / "poem.txt")
    os.mkfifo(folder / "pipe")
    async with app.begin("odd"):
        work = await app.workspace(folder)
        (work.path / "absolute").write_text("through the link\n")
        assert (folder / "poem.txt").read_text() == POEM
        (work.path / "large").write_bytes(large[::-1])
        (work.path / name).write_text("x")
        (work.path / "own").symlink_to(work.path / "src")
        sh("rm -r old gone.txt && echo file > old && mkdir gone.txt", work.path)
    assert (folder / "large").read_bytes() == large[::-1] and (folder / name).read_text() == "x"
    assert (folder / "poem.txt").read_text() == "through the link\n"
    assert (folder / "own").readlink() == folder / "src" and (folder / "pipe").is_fifo()
    assert (folder / "old").is_file() and (folder / "gone.txt").is_dir()


async def test_a_read_only_folder_is_opened_for_the_commit_and_closed_again(
    app, folder, monkeypatch
):
    (folder / "src").chmod(0o555)
    modes, write = [], checkout.write

    def noting(store, entry, path, *more):
        modes.append(path.parent.stat().st_mode & 0o777)
        write(store, entry, path, *more)

    async with app.begin("job"):
        sh("chmod u+w src; echo new > src/new; chmod u-w src", (await app.workspace(folder)).path)
        monkeypatch.setattr(checkout, "write", noting)
    assert modes == [0o755] and (folder / "src").stat().st_mode & 0o777 == 0o555
    assert (folder / "src" / "new").exists()


async def test_a_refusal_after_the_files_takes_them_back_and_leaves_a_later_edit(app, repo):
    @app.tool
    async def charge() -> None:
        assert (repo / "new").exists()
        edit(repo, 18, "a person's")
        raise ow.Refused("no funds")

    expected = contents(repo, but=["poem.txt"])
    with pytest.raises(ow.Aborted) as aborted:
        async with app.begin("job"):
            sh(SESSION, (await app.workspace(repo)).path)
            await charge.on_commit()
    assert not aborted.value.residue and contents(repo, but=["poem.txt"]) == expected
    assert (repo / "poem.txt").read_text() == POEM.replace("line 18", "a person's")


async def test_agents_that_edit_one_file_at_once_lose_no_change(app, folder):
    opened = asyncio.Barrier(4)

    @app.workflow(key="line")
    async def agent(line: int):
        work = await app.workspace(folder)
        await opened.wait()
        edit(work.path, line, f"by agent {line}")
        (work.path / "notes").mkdir()
        (work.path / "notes" / str(line)).touch()

    await asyncio.gather(*map(agent, (2, 7, 12, 17)))
    assert (folder / "poem.txt").read_text().count("by agent") == 4
    assert len(list((folder / "notes").iterdir())) == 4


async def test_of_agents_that_change_one_line_at_once_the_later_mends_it(app, folder, mail, mails):
    opened, told = asyncio.Barrier(2), []

    async def agent(name):
        try:
            async with app.begin(name):
                edit((await app.workspace(folder)).path, 5, name)
                await mail.on_commit(name)
                await opened.wait()
        except ow.Stale as stale:
            told.append((name, stale, list(mails)))
            (path,) = stale.files
            path.write_text(POEM.replace("line 5", "one and other"))
            async with app.begin(name):
                pass

    await asyncio.gather(agent("one"), agent("other"))
    ((later, stale, sent),) = told
    (first,) = {"one", "other"} - {later}
    assert f"-line 5\n+{first}\n" in stale.diff and later not in sent
    assert pickle.loads(pickle.dumps(stale)).files == stale.files
    assert (folder / "poem.txt").read_text() == POEM.replace("line 5", "one and other")
    assert sorted(mails) == ["one", "other"]


async def test_a_function_with_a_conflict_waits_until_it_is_mended(app, folder, mail, mails):
    @app.step
    def rewrite(path: str) -> None:
        edit(path, 5, "the agent's")
        sh(r"printf 'ours\000' > gone.txt", path)
        edit(folder, 5, "the person's")
        (folder / "gone.txt").write_bytes(b"theirs\0")

    @app.workflow(key="n")
    async def job(n: int):
        work = await app.workspace(folder)
        rewrite(str(work.path))
        (work.path / "more").touch()
        await mail.on_commit("team")

    with pytest.raises(ow.Stale) as first:
        await job(1)
    binary, poem = first.value.files
    assert "the agent's\n=======\nthe person's" in poem.read_text()
    assert [hold.kind for hold in await app.holds()] == ["stale"]

    poem.write_text(POEM.replace("line 5", "both"))
    with pytest.raises(ow.Stale) as second:
        await job(1)
    assert second.value.files == (binary,) and not mails and not (folder / "more").exists()

    binary.with_name("gone.txt.onceward-conflict").replace(binary)
    await job(1)
    assert (folder / "poem.txt").read_text() == POEM.replace("line 5", "both")
    assert (folder / "gone.txt").read_bytes() == b"ours\0" and mails == ["team"]


async def test_merge_lets_an_agent_mend_before_it_returns(app, folder):
    async with app.begin("job"):
        work = await app.workspace(folder)
        edit(work.path, 5, "ours")
        edit(folder, 5, "theirs")
        (folder / "news").touch()
        assert await work.merge() == ["poem.txt"] == await work.merge()
        assert (work.path / "news").exists()
        (work.path / "poem.txt").write_text("mended\n")
        assert await work.merge() == []
    assert (folder / "poem.txt").read_text() == "mended\n"


async def test_git_status_and_add_outside_do_not_conflict_but_a_commit_does(app, repo):
    async with app.begin("first"):
        sh("echo 1 > one && git add one && git commit -qm one", (await app.workspace(repo)).path)
        sh("touch poem.txt && git status && echo 2 > two && git add two", repo)
    assert sh("git status --porcelain", repo) == "A  two"

    with pytest.raises(ow.Stale) as stale:
        async with app.begin("second"):
            work = await app.workspace(repo)
            sh("echo 3 > three && git add three && git commit -qm three three", work.path)
            sh("git commit -qm two", repo)
    assert stale.value.files == (work.path / ".git/refs/heads/main",)
    sh("git commit -qm 'three again' && git branch -D main.onceward-conflict", work.path)
    async with app.begin("second"):
        pass
    assert sh("git log --format=%s", repo).split("\n") == ["three again", "two", "one", "first"]
    assert sh("git status --porcelain", repo) == ""


async def test_a_commit_in_a_packed_branch_is_not_masked(app, repo):
    sh("git pack-refs --all", repo)
    with pytest.raises(ow.Stale, match="packed-refs"):
        async with app.begin("job"):
            sh("git commit -q --allow-empty -m ours", (await app.workspace(repo)).path)
            sh("git commit -q --allow-empty -m theirs && git pack-refs --all", repo)


async def test_an_edit_during_the_approval_aborts_and_the_work_can_go_on(app, folder, mail, mails):
    @app.workflow(key="n")
    async def job(n: int):
        edit((await app.workspace(folder, approval=True)).path, 5, "approved")
        await mail.on_commit("team")

    id = await job.start(1)
    (hold,) = await until(app.holds)
    assert hold.kind == "approval" and (folder / "poem.txt").read_text() == POEM
    edit(folder, 5, "meanwhile")
    await app.approve(hold.effect_id, by="reviewer")
    cause = (await reaches(app, id, "aborted")).cause
    assert "meanwhile" in (folder / "poem.txt").read_text() and not mails

    async with app.begin("again"):
        work = await app.workspace(folder, start=cause.partition("start=")[2].strip("'."))
        assert await work.merge() == ["poem.txt"]
        assert "approved\n=======\nmeanwhile" in (work.path / "poem.txt").read_text()
        (work.path / "poem.txt").write_text("both\n")
    assert (folder / "poem.txt").read_text() == "both\n"


async def test_a_bug_keeps_the_work(app, folder):
    @app.workflow(key="n")
    async def job(n: int):
        await app.workspace(folder)
        return {}["missing"]

    assert (await held(job(1))).kind == "bug" and kept()
    await app.abort("job:1", by="operator")
    await freed()


async def test_only_its_own_host_commits_a_block(ledger, folder, monkeypatch, tmp_path):
    home = _settings.home()
    async with ow.App("shop") as app, app.begin("job") as turn:
        edit((await app.workspace(folder)).path, 1, "first")
        turn.suspend()
    monkeypatch.setenv("ONCEWARD_HOME", str(tmp_path / "another host"))
    with pytest.raises(ow.Unavailable, match="on another host"):
        async with ow.App("shop") as app, app.begin("job"):
            pass
    monkeypatch.setenv("ONCEWARD_HOME", str(home))
    async with ow.App("shop") as app, app.begin("job"):
        pass
    assert (folder / "poem.txt").read_text().startswith("first")


async def test_a_block_that_is_played_again_after_its_commit_changes_nothing(app, folder):
    for _ in range(2):
        async with app.begin("job"):
            sh("echo more >> poem.txt", (await app.workspace(folder)).path)
    assert (folder / "poem.txt").read_text() == POEM + "more\n"
    await freed()


async def test_what_cannot_be_a_workspace_is_refused(app, repo, tmp_path):
    sh("git worktree add -q ../linked", repo)
    refusals = {
        tmp_path / "nothing": "is no folder",
        tmp_path: "the copies are kept in",
        tmp_path / "linked": "keeps its git repository elsewhere",
        repo / "src": "overlaps",
        "": "takes the path of a folder",
        "a\0b": "must be UTF-8",
    }
    with pytest.raises(ow.Invalid, match="only inside a workflow"):
        await app.workspace(repo)
    for number, (path, why) in enumerate(refusals.items()):
        async with app.begin(str(number)):
            if why == "overlaps":
                await app.workspace(repo)
            with pytest.raises(ow.Invalid, match=why):
                await app.workspace(path)
    await freed()
