"""Work that the released version has begun goes on under this one: once, and with no new hold."""

import json
import os
import subprocess
import sys
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
from support import upgraded
from support.programs import need

from onceward import _keys
from onceward._ledger import schema

RELEASE = "9db313c"
ROLE = "onceward_runtime"
ROOT = Path(__file__).parent.parent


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


@pytest.fixture(scope="module")
def upgrades(released, cluster, tmp_path_factory):
    """Each deploy has a ledger of its own, and they run side by side."""
    with ThreadPoolExecutor() as pool:
        jobs = {}
        for deploy in upgraded.DEPLOYS:
            folder, database = tmp_path_factory.mktemp("upgrade"), f"test_{uuid.uuid4().hex}"
            with psycopg.connect(cluster.url(), autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {database}")
            schema.migrate(cluster.url(database=database), ROLE, create_role=True)
            _keys.create(folder / "keys.json")
            jobs[deploy] = pool.submit(upgrade, deploy, released, cluster, database, folder)
        return {deploy: job.result() for deploy, job in jobs.items()}


def upgrade(deploy, released, cluster, database, folder):
    """What each case's caller was told after the upgrade, and all that its tools have done."""
    owner_url, journal = cluster.url(database=database), folder / "journal"

    def run(stage, source):
        settings = {
            "PYTHONPATH": str(source),
            "ONCEWARD_HOME": str(folder / "home"),
            "ONCEWARD_DATABASE_URL": cluster.url(ROLE, database),
            "ONCEWARD_KEY_FILE": str(folder / "keys.json"),
        }
        done = subprocess.run(
            [sys.executable, "-P", upgraded.__file__, stage, deploy, journal, owner_url],
            env=os.environ | settings,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert Path(run("before", released)).is_relative_to(released)
    with psycopg.connect(owner_url) as connection:
        pruned = "SELECT destination FROM onceward.log GROUP BY 1 HAVING min(log_id) > 1"
        assert connection.execute(pruned).fetchall()
    told = run("after", ROOT / "src")
    lines = map(json.loads, journal.read_text().splitlines())
    return told, Counter((c, what) for c, what in lines if isinstance(what, str))


def known_fault(deploy, work, call):
    """Why a case fails today, if it does."""
    if work == "held block" and call in ("staged spelt", "staged model", "message"):
        return "what a block has staged is not found under its former identity, and is sent twice"
    if deploy != "new default" or call.startswith("staged") or call == "message":
        return None
    if call in ("model key", "dataclass key"):
        return "a released key holds the old default of a field, and is not found"
    if call in ("step with model", "nested with model", "branches"):
        return "a released slot holds the old default of a field, and is not found"
    if work not in ("open workflow", "held workflow") and not call.startswith("nested"):
        return "released work does not say what it left to a default, so it is taken for other work"
    return None


def cases():
    for deploy in upgraded.DEPLOYS:
        for work, call in upgraded.CASES:
            why = known_fault(deploy, work, call)
            marks = [pytest.mark.xfail(reason=why, raises=AssertionError, strict=True)]
            yield pytest.param(deploy, work, call, marks=marks if why else [])


@pytest.mark.parametrize(("deploy", "work", "call"), list(cases()))
def test_released_work_goes_on_and_nothing_is_repeated(upgrades, deploy, work, call):
    (told, done), case = upgrades[deploy], f"{work}/{call}"
    expected = {"sent": 1}
    if call.startswith("step") or call == "branches":
        expected["drawn"] = 1
    if work in ("held workflow", "held block"):
        expected["unsure"] = 1
    own = {what: count for (name, what), count in done.items() if name == case}
    assert (own, told[case]) == (expected, "receipt"), f"{own}, and then: {told[case]}"
