"""The source of the last release, for tests that run it beside this one."""

import subprocess

import pytest

from .paths import ROOT
from .programs import need

RELEASE = "9db313c"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The folder of the released source."""
    archive = subprocess.run(
        [need("git"), "archive", RELEASE, "src"], cwd=ROOT, capture_output=True, check=False
    )
    if archive.returncode:
        pytest.skip(f"needs the commit {RELEASE}, which this checkout lacks")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run([need("tar"), "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"
