"""`applier SCENARIO FOLDER [NUMBER]` commits a workspace, and strikes between its writes."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

import onceward as ow
from onceward._core.effect.contract import applying
from onceward._core.workflow import workspace
from onceward._files import durable
from onceward._workspace import apply
from onceward._workspace.files import Files
from onceward._workspace.home import Home, Owner

from .folders import POEM, SESSION, append, contents, edit, project, sh

WRITES = {"os.rename", "os.link", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.chmod"}
FILES_ONLY = SESSION.partition("git add")[0]


class Strike:
    """Calls `act` before so many more writes, or renames, in a folder."""

    def __init__(self):
        self.left, self.act, self.only = -1, None, ""
        sys.addaudithook(self._hear)

    def _hear(self, event, args):
        writes = event in WRITES or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
        if self.left >= 0 and writes and self.only in f"{event} {args[0]}":
            self.left -= 1
            if self.left < 0:
                self.act()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fill():
    raise OSError(errno.ENOSPC, "No space left on device")


def each_step(root, strike, more=""):
    """Yields a folder, and what commits a session to it, until a strike comes too late."""
    for number in itertools.count():
        folder, home = project(root / str(number) / "real"), Home(root / str(number) / "home")
        home.prepare()
        (place := home.path / "place").mkdir()
        files = Files.create(home, place, Owner("", "", 1, str(folder), 0), None)
        sh(FILES_ONLY + more, files.copy("").path)
        trees = files.opened.tree.hex(), files.copy("").snapshot().hex()
        strike.left = number
        yield folder, files, lambda files=files, trees=trees: files.apply("effect", *trees)
        if strike.left >= 0:
            print(number)
            return
        shutil.rmtree(root / str(number))


def outcomes(root):
    before = contents(direct := project(root / "direct"))
    sh(FILES_ONLY, direct)
    return before, contents(direct)


def kills(root, strike):
    """Any worker on the host leaves the folder whole, and the repeat leaves it applied."""
    before, after = outcomes(root)
    strike.act = die
    for folder, files, commit in each_step(root, strike):
        if not os.fork():
            commit()
            os._exit(0)
        number, strike.left = strike.left, -1
        was_killed = os.wait()[1] != 0
        apply.finish_in(files.place)
        assert contents(folder) in (before, after), number
        commit()
        assert contents(folder) == after, number
        strike.left = -1 if was_killed else 0


def tidyings(root, strike):
    """After a kill, a person deletes the passing files, or a folder that has some."""
    _, after = outcomes(root)
    strike.act = die
    for folder, files, commit in each_step(root, strike, "echo ours > src/main.py"):
        if not os.fork():
            commit()
            os._exit(0)
        number, strike.left = strike.left, -1
        was_killed = os.wait()[1] != 0
        journal = apply.Journal.read(apply.journal_of(files.place, "effect"))
        if journal and journal.state == "swapping":
            sh("rm -rf .onceward-* src", folder)
            with pytest.raises(apply.HalfApplied, match=r"src/main\.py"):
                commit()
            assert [path.read_text() for path in folder.glob("src/*")] == ["ours\n"]
            assert any("third" in path.read_text() for path in folder.glob("poem.txt*")), number
            assert contents(folder).items() >= {i for i in after.items() if "new" in i[0]}, number
        strike.left = -1 if was_killed else 0


def errors(root, strike):
    """The error says whether the folder is as it was."""
    before, after = outcomes(root)
    strike.act = fill
    for folder, _, commit in each_step(root, strike):
        try:
            commit()
        except ow.NotSent:
            assert contents(folder) == before
        except apply.HalfApplied as error:
            assert "No space left" in str(error)
        left, strike.left = strike.left, -1
        commit()
        assert contents(folder) == after
        strike.left = left


def edits(root, strike):
    """A person's edit is merged, or stops the commit, or stands with ours beside it."""
    names = ("poem.txt", "gone.txt", "old/inner/file")
    for folder, _, commit in each_step(root, strike):

        def meddle(folder=folder):
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                append(folder / name, "a person's\n")

        strike.act = meddle
        try:
            commit()
        except ow.Refused:
            assert (folder / "poem.txt").read_text() == POEM + "a person's\n"
        except apply.HalfApplied as error:
            beside = list(folder.glob("*.onceward-conflict"))
            assert beside and all(str(path) in str(error) for path in beside)
            texts = [path.read_text() for path in folder.glob("poem.txt*")]
            assert any("third" in text for text in texts)
            subprocess.run(["rm", "-r", *beside], check=True)
            commit()
        else:
            assert "third" in (folder / "poem.txt").read_text()
        if strike.left < 0:
            assert all((folder / name).read_text().endswith("a person's\n") for name in names)
            assert not list(folder.glob(".onceward-*"))


def declared(folder, mails):
    app = ow.App("shop", lease=1)

    @app.tool(key="to")
    def mail(to: str) -> None:
        append(mails, f"{to}\n")

    @app.workflow(key="n")
    def job(n: int) -> None:
        sh(SESSION, app.workspace_sync(folder).path)
        mail.on_commit("team")

    return app, job


def worker(folder, strike, renames):
    """Dies with so many of the folder's old files moved aside."""
    strike.act, strike.only, strike.left = die, f"os.rename {folder}/", int(renames)
    workspace.applying = lambda site: replace(applying(site), wait=0.1)  # so it is soon a hold
    declared(folder, folder.with_name("mails"))[1](1)


def rewriting(folder, strike, way):
    """A block dies between the removal of a file from its copy and the writing of the next."""
    app = ow.App("shop", lease=1)

    def arm():
        strike.act, strike.only, strike.left = die, f"open {work.path}/poem.txt", 0

    @app.workflow
    def attempt() -> None:
        edit(work.path, 9, "given up")
        arm()
        raise ValueError("no good")

    with app.begin("job"):
        work = app.workspace_sync(folder)
        edit(work.path, 2, "ours")
        edit(folder, 18, "theirs")
        (work.path / "binary").write_bytes(b"\0ours")
        if way == "commit":
            (folder / "binary").write_bytes(b"\0theirs")
        if way == "give_up":
            attempt()
        arm()
        if way == "merge":
            work.merge_sync()


def full_disk(root, _):
    """In a mount namespace of its own."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", root], check=True)
    folder = project(root / "real")
    before, app = contents(folder), ow.App("shop")
    (root / "filler").write_bytes(bytes(700_000))

    @app.workflow
    def job():
        work = app.workspace_sync(folder)
        sh(FILES_ONLY, work.path)
        (work.path / "zeros").write_bytes(bytes(500_000))

    def tries():
        found = app._session().workflow(id).wait().effect_ids
        return found and app._session().key_of(found[0]).wait()[found[0]].attempts

    id = job.start()
    while not (tried := tries()) or not tried[0].seen:
        time.sleep(0.05)
    assert tried[0].seen == "not_sent" and "No space left" in tried[0].note, tried
    with durable.locked(folder):  # between two tries
        assert contents(folder) == before
    (root / "filler").unlink()
    app.result_sync(id)
    assert (folder / "zeros").stat().st_size == 500_000 and not list(folder.glob(".onceward-*"))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), Strike(), *sys.argv[3:])
