"""The files in deploy/ name what the product has, and their pods run as they are described."""

import contextlib
import json
import os
import re
import runpy
import sys
import tomllib

import psutil
import psycopg
import pytest
import typer
import yaml
from support import container
from support.certificates import certificate
from support.ledgers import ROLE
from support.paths import ROOT
from support.running import Process
from support.waiting import reaches, until

import onceward as ow
from onceward._cli import cli
from onceward._ledger import keys
from onceward._ledger.embedded import Cluster
from onceward._ops.monitoring.pages import PATHS
from onceward._web.console import operators

DEPLOY = ROOT / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
SERVICES = {name: one for name, one in COMPOSE["services"].items() if "command" in one}
PODS = {
    file.stem: next(yaml.safe_load_all(file.read_text()))["spec"]["template"]["spec"]
    for file in sorted(DEPLOY.glob("kubernetes/*.yaml"))
}
ENV = dict(pair.split("=") for pair in re.search(r"^ENV (.*)", DOCKERFILE, re.M)[1].split())
HOME = ENV["ONCEWARD_HOME"]


def ports_of(words):
    """Parses a command line as `onceward` does, and gives the ports that it listens on."""
    command = typer.main.get_command(cli).commands[words[0]]
    given = command.make_context(words[0], list(words[1:])).params
    ports = {"monitor": (given.get("address") or "").removeprefix("0.0.0.0:")}
    ports["https"] = given.get("host") == "0.0.0.0" and given["port"]
    return {name: int(port) for name, port in ports.items() if port}


def test_every_variable_is_one_that_onceward_reads():
    text = "".join(file.read_text() for file in (DEPLOY / "Dockerfile", *DEPLOY.rglob("*.yaml")))
    known = re.findall(r'"(ONCEWARD_\w+)"', (ROOT / "src/onceward/_settings.py").read_text())
    assert set(re.findall(r"ONCEWARD_\w+", text)) - set(known) == set()


def test_the_image_is_built_from_what_the_clone_has():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.M)
    copied = {name for line in lines for name in line.split()}
    exposed = set(map(int, re.search(r"^EXPOSE (.*)", DOCKERFILE, re.M)[1].split()))

    assert all((ROOT / name).exists() for name in copied)
    assert {project["readme"], *project["license-files"]} <= copied
    assert re.search(r'"\.\[(\w+)\]"', DOCKERFILE)[1] in project["optional-dependencies"]
    assert ports_of(json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.M)[1]))["monitor"] in exposed


@pytest.mark.parametrize("name", SERVICES)
def test_a_service_is_checked_and_reached_where_it_listens(name):
    service = SERVICES[name]
    ports = ports_of(service["command"])

    published = [int(port.rpartition(":")[2]) for port in service.get("ports", [])]
    assert published == ([ports["https"]] if name == "serve" else [])
    if name != "migrate":
        assert f":{ports['monitor']}/readyz" in service["healthcheck"]["test"][-1]
        assert service["volumes"] == [f"home:{HOME}"]


@pytest.mark.parametrize("name", PODS)
def test_a_pod_is_probed_and_reached_where_it_listens(name):
    (box,) = PODS[name]["containers"]
    declared = {port["name"]: port["containerPort"] for port in box.get("ports", [])}

    assert ports_of(box["args"]) == declared
    for probe in (box[key]["httpGet"] for key in box if key.endswith("Probe")):
        assert probe["path"] in PATHS and probe["port"] == "monitor"
    assert f"USER {PODS[name]['securityContext']['runAsUser']}:" in DOCKERFILE


class Node:
    """Runs the manifests' pods on loopback, with the test's database and these Secrets."""

    def __init__(self, ledger, witness, folder, stack):
        self._sockets = [server.socket_path.parent for server in (ledger.cluster, witness)]
        self._folder, self._stack = folder, stack
        self._values = {
            ("shop-owner", "database-url"): ledger.owner_url,
            ("shop-ledger", "database-url"): ledger.url,
            ("shop-ledger", "witness-url"): witness.url(),
        }

    def secret(self, name, files, mode=0o440):
        container.project(self._folder / name, files, mode, container.NOBODY)

    def start(self, name):
        (box,), sources = PODS[name]["containers"], {}
        for volume in PODS[name].get("volumes", []):
            if secret := volume.get("secret"):
                assert secret["defaultMode"] == 0o440
                sources[volume["name"]] = self._folder / secret["secretName"]
            else:
                (empty := self._folder / f"{name}-{volume['name']}").mkdir()
                os.chown(empty, container.NOBODY, container.NOBODY)
                sources[volume["name"]] = empty
        volumes = {at: (at, True) for at in (DEPLOY, *self._sockets)}
        for mount in box.get("volumeMounts", []):
            if mount["mountPath"] != "/tmp":  # which the clone may be in
                volumes[mount["mountPath"]] = (sources[mount["name"]], mount.get("readOnly", False))

        env = ENV | {"PATH": os.environ["PATH"], "HOME": HOME}
        for one in box["env"]:
            named = one.get("valueFrom", {}).get("secretKeyRef")
            env[one["name"]] = self._values[named["name"], named["key"]] if named else one["value"]
        ours = {"shop": ROLE, "0.0.0.0": "127.0.0.1", "8471": "0", "0.0.0.0:9471": "0"}
        words = [ours.get(word, word) for word in box["args"]]
        line = container.line(volumes, sys.executable, "-m", "onceward", *words)
        with (log := self._folder / f"{name}.log").open("w") as output:
            process = Process(line, cwd=DEPLOY, env=env, stdout=output, stderr=output)
        process.log = log
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


@pytest.fixture
def node(ledger, tmp_path, monkeypatch):
    container.require()
    with Cluster(tmp_path / "witness") as witness, contextlib.ExitStack() as stack:
        monkeypatch.setenv("ONCEWARD_WITNESS", witness.url())
        yield Node(ledger, witness, tmp_path, stack)


async def test_pods_run_as_nobody_from_secrets_of_roots_and_follow_a_rotation(
    ledger, node, tmp_path
):
    ledger.sql("DROP SCHEMA onceward CASCADE")
    migrate = node.start("migrate")
    assert await migrate.ends() == 0, migrate.output

    cert, key = certificate(tmp_path, "serve")
    operators.add(people := tmp_path / "operators.json", "ana", "operator")
    node.secret("shop-key", {"keys.json": ledger.key_file.read_text()})
    node.secret("shop-tls", {"tls.crt": cert.read_text(), "tls.key": key.read_text()})
    node.secret("shop-operators", {"operators.json": people.read_text()})
    worker, serve = node.start("worker"), node.start("serve")
    for pod in (worker, serve):
        await until(lambda pod=pod: pod.answers("/readyz", 200))
        assert set(psutil.Process(pod.pid).uids()) == {container.NOBODY}

    _, rotated = keys.extended(keys.load(ledger.key_file))
    ledger.key_file.write_text(rotated)
    node.secret("shop-key", {"keys.json": rotated}, mode=0o644)
    shop = runpy.run_path(str(DEPLOY / "shop.py"))
    # It commits when this app has stopped, so only the pod can run it.
    async with await psycopg.AsyncConnection.connect(ledger.url) as tx, shop["app"]:
        await shop["checkout"].start("7", tx=tx)
    await worker.says("Confirmed order 7")
    async with ow.App("shop") as app:
        await reaches(app, "checkout:7", "committed")

    assert ledger.sql("SELECT max(version) FROM onceward.keys") == [(2,)]
    for pod in (worker, serve):
        pod.terminate()
        assert await pod.ends() == 0, pod.output
    assert worker.output.count("Confirmed order 7") == 1
