"""Opening a workspace against `cp -a`, and a snapshot after a small change against `git status`."""

import asyncio
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from argparse import Namespace, _ArgumentGroup
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from rich.table import Table

import onceward as ow
from bench.harness import Report, create_ledger
from onceward._ledger.embedded import Cluster

ROUNDS = 9
STEPS = 10  # in each round
PER_FOLDER = 20
OPEN_TARGET, SNAPSHOT_TARGET = 1.0, 2.0


def add_options(options: _ArgumentGroup) -> None:
    options.add_argument("--files", type=int, default=10_000, help="(default: 10000)")


def _project(folder: Path, files: int) -> None:
    """Source files of 4 KiB on average, in a repository that is packed, as a clone is."""
    dice = random.Random(0)
    for number in range(files):
        group = number // PER_FOLDER
        path = folder / f"package{group // 25}" / f"module{group}" / f"file{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = range(1 + int(dice.expovariate(1 / 100)))
        path.write_text("".join(f"value_{n:04} = compute({dice.random():.16f})\n" for n in lines))
    git = "git -c user.name=bench -c user.email=bench@example.com -c gc.auto=0"
    script = f"git init -q . && {git} add -A && {git} commit -qm first && {git} gc -q"
    subprocess.run(script, shell=True, cwd=folder, check=True)


def _timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _size(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def _round(app: ow.App, number: int, folder: Path, times: dict[str, list[float]]) -> None:
    def note(name: str, work: Callable[[], object]) -> None:
        times.setdefault(name, []).append(_timed(work))

    step = app.step(lambda n: n, name="step")
    copy = folder.with_name(f"copy{number}")
    os.sync()
    note("cp", lambda: subprocess.run(["cp", "-a", folder, copy], check=True))
    os.sync()
    with app.begin(f"round{number}") as turn:
        for n in range(STEPS):
            note("bare step", lambda n=n: step(n))
        note("open", lambda: app.workspace_sync(folder))
        path = app.workspace_sync(folder).path
        status = ["git", "-C", str(copy), "status", "--porcelain"]
        subprocess.run(status, check=True)  # the first also renews its index
        os.sync()
        for n in range(STEPS):
            for root in (copy, path):
                (root / "package0" / "module0" / "file0.py").write_text(f"{number} {n}\n")
            note("status", lambda: subprocess.run(status, check=True, stdout=subprocess.DEVNULL))
            note("step", lambda n=n: step(STEPS + n))
        turn.suspend()


def run(cluster: Cluster, options: Namespace) -> Report:
    times: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory(prefix="onceward-bench-") as root:
        folder, home = Path(root, "project"), Path(root, "home")
        _project(folder, options.files)
        settings = create_ledger(cluster, "workspaces") | {"ONCEWARD_HOME": str(home)}
        with mock.patch.dict(os.environ, settings), ow.App("bench") as app:
            for number in range(ROUNDS):
                _round(app, number, folder, times)
            in_use = _size(home / "workspaces") // ROUNDS
            for number in range(ROUNDS):
                asyncio.run(app.abort(f"round{number}", by="bench"))
                shutil.rmtree(folder.with_name(f"copy{number}"))
            while len(os.listdir(home / "workspaces")) > 2:  # which are always there
                time.sleep(0.1)
        size, left = _size(folder), _size(home / "workspaces")

    ms = {name: 1000 * statistics.median(all) for name, all in times.items()}
    opening, snapshot = ms["open"] / ms["cp"], (ms["step"] - ms["bare step"]) / ms["status"]
    table = Table("", "Onceward", "Against", "Ratio", title=f"{options.files:,} files")
    table.add_row("Opening", f"{ms['open']:.0f} ms", f"cp -a, {ms['cp']:.0f} ms", f"{opening:.2f}")
    against = f"git status, {ms['status']:.1f} ms"
    table.add_row("Snapshot", f"{ms['step'] - ms['bare step']:.1f} ms", against, f"{snapshot:.2f}")
    table.add_row("Disk", f"{in_use / 1e6:.0f} MB", f"the folder, {size / 1e6:.0f} MB", "")
    table.add_row("Disk afterwards", f"{left} bytes", "", "")
    misses = [f"opening takes {opening:.2f} times cp -a"] * (opening > OPEN_TARGET)
    misses += [f"a snapshot takes {snapshot:.2f} times git status"] * (snapshot > SNAPSHOT_TARGET)
    return Report({"ms": ms, "bytes": in_use, "bytes_afterwards": left}, table, misses)
