"""Work that the released version has begun goes on under this one: once, and with no new hold."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psycopg
import pytest
from support import upgraded
from support.paths import ROOT
from support.released_source import released as released

from onceward._ledger import keys, schema

ROLE = "onceward_runtime"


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

    migrate = "import sys, onceward._ledger.schema as s; s.migrate(*sys.argv[1:], create_role=True)"
    as_released = os.environ | {"PYTHONPATH": str(released)}
    subprocess.run([sys.executable, "-c", migrate, owner_url, ROLE], env=as_released, check=True)
    assert Path(run("before", released)).is_relative_to(released)
    with psycopg.connect(owner_url) as connection:
        pruned = "SELECT destination FROM onceward.log GROUP BY 1 HAVING min(log_id) > 1"
        assert connection.execute(pruned).fetchall()
    assert schema.migrate(owner_url)
    told = run("after", ROOT / "src")
    lines = map(json.loads, journal.read_text().splitlines())
    return told, Counter((c, what) for c, what in lines if isinstance(what, str))


def is_only_a_digest(work, call):
    """Whether the release kept a field's default only in a digest, as the changelog says."""
    if call in ("model key", "dataclass key"):
        return work.startswith(("finished", "pruned")) or work == "held call"
    in_slots = call in ("step with model", "nested with model", "branches")
    return (in_slots and work in ("open workflow", "held block")) or (work, call) == (
        "held call",
        "keyless model",
    )


@pytest.mark.parametrize("deploy", upgraded.DEPLOYS)
def test_released_work_goes_on_and_nothing_is_repeated(
    deploy, released, cluster, empty_database, tmp_path
):
    keys.create(tmp_path / "keys.json")
    told, done = upgrade(deploy, released, cluster, empty_database, tmp_path)

    wrong = {}
    for work, call in upgraded.CASES:
        if deploy == "new default" and is_only_a_digest(work, call):
            continue
        case, expected = f"{work}/{call}", {"sent": 1}
        if call.startswith("step") or call == "branches":
            expected["drawn"] = 1
        if work in ("held workflow", "held block"):
            expected["unsure"] = 1
        own = {what: count for (name, what), count in done.items() if name == case}
        if (own, told[case]) != (expected, "receipt"):
            wrong[case] = own, told[case][:200]
    assert not wrong, json.dumps(wrong, indent=1)
