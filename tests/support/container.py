"""Runs a command as `nobody`, with no capabilities and with volumes, as a container's engine would.

As a program, in a mount namespace of its own: VOLUMES COMMAND...
"""

import json
import os
import subprocess
import sys
from pathlib import Path

NOBODY = 65534
IMAGE = (sys.base_prefix, sys.prefix, Path(__file__).parents[2] / "src")


def require():
    import pytest

    from .programs import need

    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("mounts take root on Linux")
    need("setpriv")
    if subprocess.run([need("unshare"), "--mount", "true"]).returncode:
        pytest.skip("cannot make a mount namespace here")


def line(volumes, *command):
    """`volumes` gives each path inside its folder outside, and whether it is read-only."""
    volumes = {at: (at, True) for at in IMAGE} | volumes
    listed = json.dumps([(str(at), str(source), ro) for at, (source, ro) in volumes.items()])
    return ["unshare", "--mount", sys.executable, "-P", __file__, listed, *map(str, command)]


def project(folder, files, mode, group=0):
    """Writes or updates a Secret as the kubelet does: it swaps one link, and removes the old."""
    folder.mkdir(mode=0o755, exist_ok=True)
    old = list(folder.glob("..version-*"))
    (new := folder / f"..version-{os.urandom(4).hex()}").mkdir(mode=0o755)
    for name, content in files.items():
        (new / name).write_text(content)
        (new / name).chmod(mode)
        os.chown(new / name, 0, group)
    (folder / "..data_tmp").symlink_to(new.name)
    (folder / "..data_tmp").replace(folder / "..data")
    for name in files:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    subprocess.run(["rm", "-rf", "--", *old], check=True)


def _mount(*words):
    subprocess.run(["mount", "--no-mtab", "--no-canonicalize", *map(str, words)], check=True)


def _enter(volumes, command):
    os.umask(0o022)
    opened = [(Path(at), os.open(source, os.O_PATH), ro) for at, source, ro in volumes]
    # An empty folder covers each that is closed to nobody, or in which a mount point must be made.
    covered = set()
    for at, _, _ in opened:
        for folder in reversed(at.parents):
            below = folder / at.relative_to(folder).parts[0]
            if not (folder.stat().st_mode & 0o001 and below.exists()):
                covered.add(folder)
                break
    for folder in sorted(covered):
        if covered.isdisjoint(folder.parents):
            _mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)
    for at, descriptor, read_only in opened:
        at.mkdir(parents=True, exist_ok=True)
        _mount("--bind", f"/proc/{os.getpid()}/fd/{descriptor}", at)
        if read_only:
            _mount("-o", "remount,bind,ro", at)
    user = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--no-new-privs"]
    os.execvp("setpriv", ["setpriv", *user, "--inh-caps=-all", "--bounding-set=-all", *command])


if __name__ == "__main__":
    _enter(json.loads(sys.argv[1]), sys.argv[2:])
