"""What is installed outside the checkout has all that the demo needs."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.paths import ROOT
from support.programs import need
from uv import find_uv_bin

pytestmark = pytest.mark.timeout(300)


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installs_and_runs_the_demo(url, folder):
    uv, venv = find_uv_bin(), folder / "venv"
    run(uv, "venv", "--python", sys.executable, venv, cwd=folder)
    pins = ("--constraints", ROOT / "requirements-dev.txt")
    run(uv, "pip", "install", "--python", venv, *pins, f"onceward[embedded] @ {url}", cwd=folder)

    where = run(venv / "bin/python", "-c", "import onceward; print(onceward.__file__)", cwd=folder)
    report = json.loads(run(venv / "bin/onceward", "demo", "--json", cwd=folder))

    assert Path(where.strip()).is_relative_to(venv)
    assert report["ok"] and report["plain"]["duplicates"] > 0
    assert len(report["holds"]) == 1


@pytest.mark.slow
def test_from_a_wheel(tmp_path):
    # Built by way of the source distribution, so that this lacks nothing either.
    run(find_uv_bin(), "build", "--out-dir", tmp_path / "dist", ROOT, cwd=tmp_path)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    installs_and_runs_the_demo(wheel.as_uri(), tmp_path)

    python = tmp_path / "venv/bin/python"
    importing = [python, "-c", "import onceward._ops.monitoring.metrics"]
    refusal = subprocess.run(importing, capture_output=True, text=True).stderr.splitlines()[-1]
    uv, *words = shlex.split(refusal.partition("an extra: ")[2])
    assert uv == "uv"  # which made this environment, without pip
    run(find_uv_bin(), *words, cwd=tmp_path)
    run(*importing, cwd=tmp_path)


@pytest.mark.slow
def test_from_a_git_url(tmp_path):
    """This installs what is committed, not what is in the working tree."""
    head = [need("git"), "-C", ROOT, "rev-parse", "HEAD"]
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    commit = run(*head, cwd=tmp_path).strip()
    installs_and_runs_the_demo(f"git+{ROOT.as_uri()}@{commit}", tmp_path)
