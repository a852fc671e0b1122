"""The official conformance suite, against a server directly and through the gateway."""

import json
import os
import subprocess

import pytest
from support import gateways, official
from support.programs import need

OLD, NEW = "2025-11-25", "2026-07-28"
# All but those of the tasks extension and of resumable streams, which the fixture lacks.
SCENARIOS = {OLD: 32, NEW: 40}


def node():
    program = need(os.environ.get("ONCEWARD_TEST_NODE", "node"))
    major = subprocess.check_output([program, "--print", "parseInt(process.versions.node)"])
    return program if int(major) >= 22 else need("node 22 or newer, as $ONCEWARD_TEST_NODE")


def verdicts(url, revision, folder):
    """For each scenario, its checks that succeeded and those that failed."""
    suite = [node(), official.node_program("conformance"), "server", "--url", url]
    folder.mkdir()
    ran = subprocess.run(
        [*suite, "--requirements", revision, "--output-dir", folder],
        cwd=folder,
        capture_output=True,
        text=True,
    )
    found = {}
    for path in folder.glob("*/checks.json"):
        checks = json.loads(path.read_text())
        scenario = path.parent.name.removeprefix("server-").rsplit("-", 6)[0]
        found[scenario] = (
            {check["id"] for check in checks if check["status"] == "SUCCESS"},
            [check.get("errorMessage") for check in checks if check["status"] == "FAILURE"],
        )
    assert found, ran.stdout + ran.stderr
    return found


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_what_passes_directly_passes_through_the_gateway(ledger, tmp_path):
    node()

    def compare(gateway, revision, name):
        through = verdicts(gateway.url, revision, tmp_path / f"{name} {revision}")
        for scenario, (succeeded, _) in direct[revision].items():
            assert through[scenario][1] == [], (name, revision, scenario)
            assert succeeded - through[scenario][0] == set(), (name, revision, scenario)

    server, direct = gateways.fixture("conformance_server"), {}
    with gateways.listening([*server, "--http", "0"], tmp_path / "server.log") as upstream:
        for revision, expected in SCENARIOS.items():
            found = verdicts(upstream.url, revision, tmp_path / revision)
            direct[revision] = {name: v for name, v in found.items() if v[0] and not v[1]}
            assert len(direct[revision]) == expected, found.keys() - direct[revision].keys()

        config = gateways.config_file(tmp_path, {"fixture": {"url": upstream.url}})
        for revision in SCENARIOS:
            # In one app, the second pass would be taken for a client that runs its task again.
            options = ("--app", f"mcp-{revision}", "--config", config)
            with gateways.over_http(tmp_path / "new.log", *options) as gateway:
                compare(gateway, revision, "new HTTP server")

    with gateways.over_http(tmp_path / "old.log", "--", *server, "--old") as gateway:
        compare(gateway, OLD, "old stdio server")
