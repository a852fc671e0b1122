"""Sites in network namespaces that are joined to each other and to nothing else."""

import contextlib
import dataclasses
import os
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import psycopg
import pytest

from onceward._ledger import keys, schema
from onceward._ledger.embedded import Cluster, account
from support.stored import decrypted

from . import asker, branch
from .programs import need

ONCEWARD = (sys.executable, "-m", "onceward")
PORT = 8471
TIMEOUT = 3
ROLE = "onceward_runtime"


def require_namespaces():
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("network namespaces take root on Linux")
    for program in ("ip", "unshare", "nsenter", "setpriv"):
        need(program)
    trial = "ip link add name one type veth && ip rule add ipproto tcp sport 1 blackhole"
    done = subprocess.run(["unshare", "--net", "sh", "-c", trial], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"cannot join network namespaces here: {done.stderr.strip()}")


class _Inside(Cluster):
    def __init__(self, folder, enter):
        super().__init__(folder)
        self._enter = enter

    @cached_property
    def _account(self):
        chosen = account.choose(self.folder)
        return dataclasses.replace(chosen, prefix=(*self._enter, *chosen.prefix))


class Site:
    """A database, a key, a server, a relay and a branch. `stack` ends them all."""

    def __init__(self, name, address, folder, stack):
        self.name, self.address, self.folder = name, address, folder
        self.processes, self._stack, self._connection = {}, stack, None
        folder.mkdir()
        # The namespace has no name, so it goes with its last process. This one ends with its input.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self.holder = stack.enter_context(subprocess.Popen(command, **pipes))
        assert self.holder.stdout.readline()
        namespace = f"/proc/{self.holder.pid}/ns/net"
        assert os.readlink(namespace) != os.readlink("/proc/self/ns/net")
        self._enter = ("nsenter", f"--net={namespace}")

        self.cluster = _Inside(folder / "cluster", self._enter)
        stack.callback(self.cluster.stop)
        self.cluster.start()
        stack.callback(self.disconnect)
        schema.migrate(self.cluster.url(), ROLE, create_role=True)
        keys.create(folder / "keys.json")
        self.sql(f"{branch.TABLES}\n; GRANT ALL ON orders, accounts, credits TO {ROLE}")
        self.sql(f"GRANT ALL ON credits_place_seq TO {ROLE}")
        self._env = os.environ | {
            "ONCEWARD_DATABASE_URL": self.cluster.url(ROLE),
            "ONCEWARD_KEY_FILE": str(folder / "keys.json"),
        }
        self.credential = folder / "credential.json"  # for the other site

    def sql(self, statement, values=None):
        self._connection = self._connection or psycopg.connect(self.cluster.url(), autocommit=True)
        cursor = self._connection.execute(statement, values)
        return decrypted(cursor.fetchall(), self.folder / "keys.json") if cursor.description else []

    def locking(self, table):
        """Nothing is written to it until this connection is closed."""
        connection = psycopg.connect(self.cluster.url())
        self._stack.callback(connection.close)
        connection.execute(f"LOCK {table} IN SHARE MODE")
        return connection

    def disconnect(self):
        if self._connection:
            self._connection.close()
        self._connection = None

    def run(self, *command):
        command = [*self._enter, *map(str, command)]
        done = subprocess.run(command, env=self._env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def ip(self, words):
        return self.run("ip", *words.split())

    def start(self, role, *options):
        """It says one line when it is ready."""
        far = self.far
        command = {
            "asker": [sys.executable, "-P", asker.__file__, self.name, far.name],
            "paired": [*ONCEWARD, "serve"],
            "branch": [sys.executable, "-P", branch.__file__, self.name, far.name],
            "server": [*ONCEWARD, "serve", "--host", self.address, "--port", PORT],
            "relay": [*ONCEWARD, "relay", far.name, "--to", f"http://{far.address}:{PORT}"],
        }[role] + {
            "server": ["--behind-proxy", far.address],
            "relay": ["--credential", self.credential, "--plaintext", "--timeout", TIMEOUT],
        }.get(role, [])
        orphans_die = ("setpriv", "--pdeathsig", "KILL")
        with self.log(role).open("ab") as log:
            process = subprocess.Popen(
                [*self._enter, *orphans_die, *map(str, [*command, *options])],
                env=self._env,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self.processes[role] = self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def ready(self, role):
        assert self.processes[role].stdout.readline(), self.log(role).read_text()

    def kill(self, role):
        self.processes[role].kill()
        self.processes[role].wait()

    def log(self, role) -> Path:
        return self.folder / f"{role}.log"


@contextlib.contextmanager
def two_sites(folder, admitted=True):
    """If `admitted`, each has the other as a producer. Only their databases run."""
    require_namespaces()
    with contextlib.ExitStack() as stack:
        east = Site("east", "192.0.2.1", folder / "east", stack)
        west = Site("west", "192.0.2.2", folder / "west", stack)
        east.far, west.far = west, east
        east.ip(f"link add name wire type veth peer name wire netns {west.holder.pid}")
        for site in (east, west):
            site.ip(f"address add {site.address}/30 dev wire")
            site.ip("link set wire up")
            site.ip("link set lo up")
            rights = ["--send-to", site.name, "--output", site.far.credential, "--by", "ops"]
            if admitted:
                site.run(*ONCEWARD, "producers", "add", site.far.name, *rights)
        yield east, west
