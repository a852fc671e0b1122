"""`onceward dev`, as the page on remote apps shows it."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
from support import guide
from support.commands import ONCEWARD
from support.paths import ROOT

BIN = Path(sys.executable).parent


def dev(*arguments, **options):
    return subprocess.run([ONCEWARD, "dev", *arguments], capture_output=True, text=True, **options)


def test_the_pages_example_charges_once(tmp_path):
    (_, code), (_, shown) = guide.examples(ROOT / "docs" / "remote.md")
    guide.save(code, tmp_path)
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    runs = re.findall(r"^\$ onceward dev (.*)\n((?:(?!\$ ).*\n)*)", shown, re.M)
    assert len(runs) == 2
    for arguments, output in runs:
        done = dev(*arguments.split(), cwd=tmp_path, env=env)
        assert (done.returncode, done.stdout) == (0, output), done.stderr


def test_it_ends_as_its_command_does_and_leaves_no_server():
    script = "import os, time; print(os.environ['ONCEWARD_CREDENTIAL'], flush=True); time.sleep(99)"
    command = [ONCEWARD, "dev", "--", sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert Path(process.stdout.readline().strip()).stat().st_mode & 0o777 == 0o600
        (server,) = [p for p in psutil.Process(process.pid).children() if "serve" in p.cmdline()]
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert not server.is_running()


def test_it_makes_no_credential_for_a_real_ledger(ledger):
    done = dev("--", "true")
    assert (done.returncode, "only for the embedded database" in done.stderr) == (1, True)
