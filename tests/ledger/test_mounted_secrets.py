"""Which key files, credentials and operator files a process that is not root accepts."""

import json
import os
import subprocess
import sys

import pytest
from support import container
from support.container import NOBODY
from support.paths import TESTS

from onceward._ledger import keys
from onceward._web.console import operators

TRY_EACH = """
import json, sys
from pathlib import Path
from onceward import Misconfigured
from onceward._ledger import keys
from onceward._web.console import operators
from onceward.client._credential import CredentialFile

def verdict(use, path):
    try:
        use(path)
    except Misconfigured as error:
        return str(error)
    return "accepted"

uses = {"keys": keys.load, "operators": operators.load, "credential": CredentialFile}
print(json.dumps({
    folder: {name: verdict(use, Path(folder, name)) for name, use in uses.items()}
    | {"rotate": verdict(keys.rotate, Path(folder, "keys"))}
    for folder in sys.argv[1:]
}))
"""
HOME = "/run/home"
OK, CHMOD, DENIED = "accepted", "chmod 600", "Permission denied"
# Its owner, group and mode, whether it is mounted read-only, and what becomes of a secret there.
CASES = {
    "/run/kubernetes": (0, 0, 0o644, True, OK),
    "/run/fs-group": (0, NOBODY, 0o440, True, OK),
    "/run/docker": (0, 0, 0o444, True, OK),
    "/run/from-windows": (0, 0, 0o777, True, OK),
    "/run/not-for-us": (0, 0, 0o440, True, DENIED),
    "/run/given-by-root": (0, NOBODY, 0o640, False, OK),
    "/run/writable": (0, NOBODY, 0o660, False, CHMOD),
    "/run/a-neighbours": (1000, 1000, 0o644, False, CHMOD),
    "/run/our-own": (NOBODY, NOBODY, 0o444, False, CHMOD),
    HOME: (NOBODY, NOBODY, 0o644, True, CHMOD),
}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    container.require()
    originals, volumes = tmp_path_factory.mktemp("secrets"), {}
    keys.create(originals / "keys")
    operators.add(originals / "operators", "ana", "operator")
    files = {file.name: file.read_text() for file in originals.iterdir()}
    files["credential"] = (TESTS / "released/0.1.0/partner.json").read_text()
    for at, (owner, group, mode, read_only, _) in CASES.items():
        container.project(folder := originals / os.path.basename(at), files, mode, group)
        for name in files:
            os.chown(folder / name, owner, group)
        volumes[at] = (folder, read_only)

    def ask(home, *folders):
        line = container.line(volumes, sys.executable, "-c", TRY_EACH, *folders)
        output = subprocess.check_output(line, cwd="/", env=os.environ | {"HOME": home})
        return json.loads(output)

    return ask("/nonexistent", *CASES) | ask(HOME, HOME)


@pytest.mark.parametrize("at", CASES)
def test_only_a_secret_that_was_handed_to_it_may_be_readable_by_others(verdicts, at):
    *_, mode, read_only, expected = CASES[at]

    assert expected in verdicts[at]["keys"]
    assert expected in verdicts[at]["credential"]
    # Its hashes are no secret, so it need only be closed to writers.
    is_open = mode & 0o022 and not read_only
    assert (CHMOD if is_open else expected.replace(CHMOD, OK)) in verdicts[at]["operators"]


def test_a_mounted_key_is_rotated_where_it_comes_from(verdicts):
    assert "`onceward keys rotate --print`" in verdicts["/run/kubernetes"]["rotate"]


def test_root_rotates_a_key_that_it_gave_to_a_group_and_the_group_keeps_it(tmp_path):
    container.require()
    keys.create(path := tmp_path / "keys.json")
    os.chown(path, 0, NOBODY)
    path.chmod(0o640)

    assert keys.rotate(path) == 2
    assert (path.stat().st_gid, path.stat().st_mode & 0o777) == (NOBODY, 0o640)
