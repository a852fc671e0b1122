"""Real folders for workspaces to copy, and what is in them."""

import glob
import os
import stat
import subprocess
from pathlib import Path

from onceward import _settings

from .waiting import until

POEM = "".join(f"line {n}\n" for n in range(1, 21))
# With these, the same commit has the same id, and nobody's own settings count.
GIT = {
    **{f"GIT_{who}_NAME": "agent" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "agent@example.com" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_DATE": "2027-01-01T00:00:00+0000" for who in ("AUTHOR", "COMMITTER")},
    "GIT_CONFIG_GLOBAL": os.devnull,
}
SESSION = r"""
sed -i 's/^line 3$/third/' poem.txt
mkdir -p new/deep new/empty && echo new > new/deep/file && printf '\000\377' > new/binary
rm gone.txt && rm -r old && mv moved.txt new/moved.txt
chmod 750 run.sh && chmod 700 src && ln -sfn src link
git add -A && git commit -qm work
"""


def sh(script, cwd):
    command = ["sh", "-euc", script]
    return subprocess.check_output(command, cwd=cwd, env=os.environ | GIT, text=True).strip()


def project(folder, git=False):
    (folder / "src").mkdir(parents=True)
    (folder / "old" / "inner").mkdir(parents=True)
    (folder / "poem.txt").write_text(POEM)
    for name in ("gone.txt", "moved.txt", "run.sh", "src/main.py", "old/inner/file"):
        (folder / name).write_text(f"{name}\n")
    (folder / "link").symlink_to("poem.txt")
    if git:
        sh("git init -qb main --template= . && git add -A && git commit -qm first", folder)
    return folder


def contents(folder, but=()):
    """The mode and the bytes of everything, by its path."""
    found = {}
    for path in folder.rglob("*"):
        mode, name = path.lstat().st_mode, str(path.relative_to(folder))
        if name not in but:
            held = path.readlink() if stat.S_ISLNK(mode) else path.is_file() and path.read_bytes()
            found[name] = (oct(mode), held)
    return found


def edit(folder, line, text):
    path = Path(folder, "poem.txt")
    old = path.read_text()
    assert f"line {line}\n" in old
    path.write_text(old.replace(f"line {line}\n", f"{text}\n"))


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def kept():
    """The workspaces that are on disk."""
    return glob.glob("*/owner.json", root_dir=_settings.workspaces())


async def freed():
    await until(lambda: not kept())
