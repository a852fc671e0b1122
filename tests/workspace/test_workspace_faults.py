"""Kills, a full disk and a person's edits, at each step of putting changes into a folder."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys

import pytest
from support import applier, container
from support.folders import POEM, SESSION, append, contents, freed, sh
from support.gateways import PYTHON_PATH
from support.waiting import reaches, until

import onceward as ow
from onceward import _settings


def play(*args, before=()):
    command = [*before, sys.executable, "-m", "support.applier", *map(str, args)]
    return subprocess.run(command, env=os.environ | PYTHON_PATH, capture_output=True, text=True)


@pytest.mark.parametrize("strike", ["kills", "errors", "edits", "tidyings"])
def test_a_strike_before_any_write_of_a_commit(tmp_path, strike):
    done = play(strike, tmp_path)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 40


@pytest.mark.parametrize("next_worker", ["shop", "another app"])
async def test_the_next_worker_finishes_a_commit_that_was_killed(ledger, repo, next_worker):
    direct = shutil.copytree(repo, repo.with_name("direct"), symlinks=True)
    sh(SESSION, direct)
    before, after = (contents(one, but=[".git/index"]) for one in (repo, direct))
    assert (await asyncio.to_thread(play, "worker", repo, 3)).returncode == -signal.SIGKILL
    assert contents(repo, but=[".git/index"]) not in (before, after)

    if next_worker != "shop":
        async with ow.App(next_worker):
            (journal,) = _settings.workspaces().glob("*/*.journal")
            await until(lambda: '"state": "done"' in journal.read_text())
        assert contents(repo, but=[".git/index"]) == after
    app, _ = applier.declared(repo, mails := repo.with_name("mails"))
    async with app:
        await reaches(app, "job:1", "committed")
    assert contents(repo, but=[".git/index"]) == after and mails.read_text() == "team\n"
    await freed()


def test_a_full_disk_changes_nothing_and_the_commit_goes_on_once_there_is_room(ledger, tmp_path):
    container.require()
    (tmp_path / "disk").mkdir()
    done = play("full_disk", tmp_path / "disk", before=["unshare", "--mount"])
    assert done.returncode == 0, done.stderr


async def test_a_rerun_waits_for_the_processes_of_a_run_that_died(ledger, folder):
    script = (
        "import os, subprocess, sys, onceward as ow\n"
        "app = ow.App('shop', lease=1)\n"
        "@app.workflow(key='n')\n"
        "def job(n: int):\n"
        "    subprocess.Popen(['cat'], cwd=app.workspace_sync(sys.argv[1]).path)\n"
        "    os._exit(0)\n"
        "job(1)\n"
    )
    app = ow.App("shop", lease=1)

    @app.workflow(key="n")
    async def job(n: int):
        ((await app.workspace(folder)).path / "new").touch()

    with subprocess.Popen([sys.executable, "-c", script, folder], stdin=subprocess.PIPE) as first:
        await asyncio.to_thread(first.wait)
        async with app:
            assert "has left processes at work" in (await until(app.holds))[0].reason
            first.stdin.close()
            await reaches(app, "job:1", "committed")
    assert (folder / "new").exists()


def test_the_rig_puts_a_workflow_with_a_workspace_through_its_faults(onceward_rig, folder):
    app, log = ow.App("shop"), folder / "log"

    @app.tool(key="n", idempotent=True)
    def mail(n: int) -> None: ...

    @app.workflow(key="n")
    def job(n: int):
        append(app.workspace_sync(folder).path / "log", "once")
        mail(n)

    def check(trial):
        assert (trial.state, log.read_text()) == ("committed", "once")

    onceward_rig.run(app, lambda: job(1), check, reset=lambda: log.write_text(""))
    assert not _settings.workspaces().exists()


@pytest.mark.parametrize("happened", [True, False])
async def test_a_half_applied_commit_whose_workspace_is_gone_waits_for_a_person(
    ledger, repo, happened
):
    assert (await asyncio.to_thread(play, "worker", repo, 3)).returncode == -signal.SIGKILL
    (journal,) = _settings.workspaces().glob("*/*.journal")
    shutil.rmtree(journal.parent)
    left, (app, _) = contents(repo), applier.declared(repo, mails := repo.with_name("mails"))

    async def explained():
        return [hold for hold in await app.holds() if "workspace is gone" in hold.reason]

    async def resolved():
        with contextlib.suppress(ow.Conflict):  # an attempt is in flight
            await app.resolve(hold.effect_id, happened=happened, by="operator")
            return True

    async with app:
        (hold,) = await until(explained)
        assert hold.kind == "unknown" and f"{repo} may be half changed" in hold.reason
        assert ".onceward-*.old" in hold.reason and "onceward resolve" in hold.action
        await until(resolved)
        await reaches(app, "job:1", "committed" if happened else "aborted")
        assert not await app.holds()
    assert contents(repo) == left and mails.exists() == happened


@pytest.mark.parametrize("way", ["merge", "commit", "give_up"])
def test_a_block_that_is_killed_while_its_copy_is_rewritten_loses_nothing(ledger, folder, way):
    (folder / "binary").write_bytes(b"\0")
    assert play("rewriting", folder, way).returncode == -signal.SIGKILL
    with ow.App("shop") as app, app.begin("job"):
        app.workspace_sync(folder).merge_sync()
        if way == "commit":
            path = app.workspace_sync(folder).path
            (path / "binary.onceward-conflict").replace(path / "binary")
    expected = POEM.replace("line 2\n", "ours\n").replace("line 18", "theirs")
    assert (folder / "poem.txt").read_text() == expected
    assert (folder / "binary").read_bytes() == b"\0ours"
