"""Runs a program so that even its absolute paths lead into a workspace, if bubblewrap can."""

import functools
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_READ_ONLY = ("--ro-bind", "/", "/")
# With processes of its own, all that it has started ends with it.
_REST = ("--dev-bind", "/dev", "/dev", "--unshare-pid", "--proc", "/proc", "--die-with-parent")


@functools.cache
def why_not() -> str | None:
    if not (program := shutil.which("bwrap")):
        return "bubblewrap is not installed"
    words = [program, *_READ_ONLY, *_REST, "true"]
    tried = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return f"bubblewrap fails here ({tried.stderr.strip()})" if tried.returncode else None


class Mounts(NamedTuple):
    writable: Sequence[Path] = ()
    hidden: Path | None = None
    shown: Sequence[Path] = ()  # and writable, in what is hidden


def contained(
    command: Sequence[str], folder: Path, copy: Path, cwd: Path, mounts: Mounts
) -> list[str]:
    """The copy is seen in the folder's place. All else is read-only, but /tmp and /dev."""

    def bound(*paths: Path) -> list[str]:
        return [word for path in paths for word in ("--bind", str(path), str(path))]

    words = ["bwrap", *_READ_ONLY, *bound(Path("/tmp"), *mounts.writable), *_REST]
    words += ["--tmpfs", str(mounts.hidden)] if mounts.hidden else []
    words += [*bound(*mounts.shown, copy), "--bind", str(copy), str(folder)]
    return [*words, "--chdir", str(cwd), "--", *command]
