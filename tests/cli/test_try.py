"""`onceward try` around a shell script, with and without bubblewrap."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import forked
from support.folders import GIT, POEM, SESSION, contents, edit, kept, project, sh
from support.gateways import ONCEWARD
from support.programs import need
from support.waiting import until

import onceward as ow
from onceward import _settings
from onceward._workspace import sandbox

pytestmark = pytest.mark.usefixtures("ledger")


@pytest.fixture
def repo(tmp_path, monkeypatch):
    for name, value in GIT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return project(tmp_path / "my repo", git=True)


@pytest.fixture
def bubblewrap():
    need("bwrap")
    if why := sandbox.why_not():
        pytest.skip(why)


@pytest.fixture
def no_bubblewrap(repo, tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces >&2; exit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


def try_(repo, script, *options, answer=""):
    return forked.run(["try", "--folder", repo, *options, "--", "sh", "-euc", script], answer)


def resume(done, answer):
    return forked.run(["try", "--resume", re.search(r"try-\w{8}", done.stdout)[0]], answer)


def mailing(repo):
    return f"echo 'It is done.' | onceward stage -- tee -a '{repo.with_name('mails')}'"


@pytest.mark.parametrize("contained", [True, False], ids=["bubblewrap", "none"])
@pytest.mark.parametrize("answer", ["y", "n"])
def test_a_script_is_kept_with_its_mail_or_leaves_no_trace(repo, request, contained, answer):
    request.getfixturevalue("bubblewrap" if contained else "no_bubblewrap")
    before, direct = contents(repo), shutil.copytree(repo, repo.with_name("direct"), symlinks=True)
    sh(SESSION, direct)

    done = try_(repo, SESSION + mailing(repo), answer=f"maybe\n{answer}\n")

    assert done.returncode == 0, done
    assert ("Absolute paths are not contained" in done.stderr) != contained
    for shown in ("-line 3\n+third\n", "=== deleted gone.txt", "=== changed .git/refs/heads/main"):
        assert shown in done.stdout
    assert "=== staged tee -a" in done.stdout and "< It is done.\n" in done.stdout
    if answer == "y":
        assert contents(repo, but=[".git/index"]) == contents(direct, but=[".git/index"])
        assert resume_kept(repo).returncode == 0
        assert repo.with_name("mails").read_text() == "It is done.\n"
    else:
        assert contents(repo) == before and not repo.with_name("mails").exists()
    assert not kept()


def resume_kept(repo):
    return resume(forked.run(["list", "--app", "try"]), "")


def test_bubblewrap_contains_absolute_paths_and_hides_the_ledgers_home(repo, bubblewrap):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as outside:
        script = f"""echo x > '{repo}/absolute'; ! touch {outside}/file
            test ! -e '{os.environ["ONCEWARD_HOME"]}/witness'; test -z "${{ONCEWARD_KEY_FILE-}}" """
        done = try_(repo, script, "--discard")
        assert "=== added absolute" in done.stdout and "has failed" not in done.stderr, done
        assert not (repo / "absolute").exists() and not os.listdir(outside)
        try_(repo, f"touch {outside}/file", "--writable", outside)
        assert os.listdir(outside) == ["file"]


def test_no_answer_loses_nothing_and_a_conflict_is_mended_by_hand(repo):
    left = try_(repo, f"sed -i 's/^line 5$/ours/' poem.txt; {mailing(repo)}")
    assert left.returncode == 1 and "It is left open" in left.stdout
    edit(repo, 5, "theirs")

    stale = resume(left, "yes\n")
    assert stale.returncode == 1 and "+theirs" in stale.stdout
    assert not repo.with_name("mails").exists()
    Path(re.search(r"^  (/.*)$", stale.stdout, re.MULTILINE)[1]).write_text("both\n")

    assert resume(stale, "y\n").returncode == 0
    assert (repo / "poem.txt").read_text() == "both\n"
    assert repo.with_name("mails").read_text() == "It is done.\n"


def test_keep_does_not_keep_what_has_failed_and_the_diff_stays_text(repo):
    done = try_(repo, r"printf '\033[2J' > poem.txt; exit 3", "--keep")
    assert done.returncode == 3 and (repo / "poem.txt").read_text() == POEM
    assert r"+\x1b[2J" in done.stdout and "\x1b" not in done.stdout


def test_a_staged_command_that_fails_is_held_and_not_run_again(repo):
    done = try_(repo, "onceward stage -- sh -c 'echo ran >> ../runs; exit 1' </dev/null", "--keep")
    assert done.returncode == 1 and "onceward resolve" in done.stdout
    assert resume(done, "").returncode == 1
    assert repo.with_name("runs").read_text() == "ran\n"


def greeting(repo):
    return """onceward stage -- sh -c 'echo "$TOKEN" >> ../greetings' </dev/null"""


def test_only_its_own_try_runs_a_command_that_a_crash_has_left(repo, monkeypatch):
    monkeypatch.setenv("TOKEN", "the first secret")
    killing = "onceward stage -- sh -c 'kill -9 $PPID' </dev/null"
    assert try_(repo, f"{killing}; {greeting(repo)}", "--keep").returncode == -signal.SIGKILL
    crashed, greetings = forked.run(["list", "--app", "try"]), repo.with_name("greetings")
    id = re.search(r"try-\w{8}", crashed.stdout)[0]
    stored = (path for path in _settings.home().rglob("*") if path.is_file())
    assert not any(b"the first secret" in path.read_bytes() for path in stored)

    async def operate():
        async def holds(kind):
            return [hold for hold in await app.holds() if hold.kind == kind]

        async def is_settled():
            return greetings.exists() or await holds("unsent")

        try:
            async with ow.App("try") as app:
                (hold,) = await until(lambda: holds("unknown"))
                await app.resolve(hold.effect_id, happened=True, by="operator")
                await until(is_settled)
        finally:
            os.close(writer)

    monkeypatch.setenv("TOKEN", "another's")
    reader, writer = os.pipe()
    command = [ONCEWARD, "try", "--folder", repo, "--", "cat"]
    with subprocess.Popen(command, stdin=reader):
        os.close(reader)
        asyncio.run(operate())
    assert not greetings.exists()

    refused = forked.run(["try", "--resume", id])
    assert refused.returncode == 1 and "TOKEN" in refused.stdout and not greetings.exists()
    monkeypatch.setenv("TOKEN", "the first secret")
    assert forked.run(["try", "--resume", id]).returncode == 0
    assert greetings.read_text() == "the first secret\n"


def test_a_try_that_is_resumed_in_another_environment_asks_first(repo, monkeypatch):
    monkeypatch.setenv("TOKEN", "test")
    left, greetings = try_(repo, f"touch new; {greeting(repo)}"), repo.with_name("greetings")
    id = re.search(r"try-\w{8}", left.stdout)[0]
    monkeypatch.setenv("TOKEN", "live")
    monkeypatch.setenv("OLDPWD", "/elsewhere")
    for more, answer in (([], "y\n"), ([], "y\nn\n"), (["--keep"], "y\n"), (["true"], "n\n")):
        done = forked.run(["try", "--resume", id, *more], answer)
        assert done.returncode == 1 and "differs in TOKEN." in done.stdout, done
        assert not greetings.exists() and not (repo / "new").exists()
    assert resume(left, "y\ny\n").returncode == 0 and greetings.read_text() == "live\n"


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["stage", "--", "true"], "only inside `onceward try`"),
        (["try"], "Give -- and the command"),
        (["try", "--", "no-such-program"], "is no program"),
        (["try", "--resume", "try-00000000"], "There is no try"),
        (["try", "--folder", "/no/such/folder", "--", "true"], "is no folder"),
    ],
)
def test_what_cannot_be_tried_is_refused(words, why):
    done = forked.run(words)
    assert done.returncode == 1 and why in done.stderr
