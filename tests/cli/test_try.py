"""`onceward try` around a shell script, with and without bubblewrap."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from support import forked
from support.folders import GIT, POEM, SESSION, contents, edit, kept, project, sh
from support.programs import need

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
