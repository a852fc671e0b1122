"""A real pair of PostgreSQL servers under Patroni, in strict synchronous mode, on loopback."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil

from onceward._ledger.embedded import account, binaries, folders
from support.programs import need

LOOPBACK = "127.0.0.1"

# The least that Patroni accepts for each.
TIMES = {"ttl": 20, "loop_wait": 1, "retry_timeout": 3}


class Pair:
    def __init__(self, folder):
        folders.make_private(folder)
        self.folder, self.password = folder, secrets.token_hex()
        self._user = account.choose(folder)
        self._running = {}
        with ExitStack() as stack:
            taken = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(6)]
            addresses = [f"{LOOPBACK}:{listener.getsockname()[1]}" for listener in taken]
        self._etcd, self._peer = addresses[:2]
        self._postgres = {"east": addresses[2], "west": addresses[3]}
        self._api = {"east": addresses[4], "west": addresses[5]}

    def url(self, user):
        return f"postgresql://{user}:{self.password}@{','.join(self._postgres.values())}/postgres"

    def start_etcd(self):
        client, peer = f"http://{self._etcd}", f"http://{self._peer}"
        self._run(
            "etcd",
            need("etcd"),
            *(f"--listen-client-urls={client}", f"--advertise-client-urls={client}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            f"--initial-cluster=default={peer}",
        )

    def start(self, name):
        (settings := self.folder / f"{name}.yml").write_text(json.dumps(self._settings(name)))
        self._run(name, sys.executable, "-m", "patroni", settings)

    def _settings(self, name):
        home, login = self.folder / name, {"password": self.password}
        strict = {"synchronous_mode": True, "synchronous_mode_strict": True}
        return {
            "scope": "ledger",
            "name": name,
            "etcd3": {"host": self._etcd},
            "watchdog": {"mode": "off"},  # by default it would arm the machine's
            "restapi": {
                "listen": self._api[name],
                "connect_address": self._api[name],
                "authentication": {"username": "admin", **login},
            },
            "bootstrap": {
                "dcs": {**TIMES, **strict, "postgresql": {"use_pg_rewind": True}},
                "initdb": [{"encoding": "UTF8"}, {"locale": "C"}, "no-sync"],
            },
            "postgresql": {
                "listen": self._postgres[name],
                "connect_address": self._postgres[name],
                "bin_dir": str(binaries.find(home / "data")),
                "data_dir": str(home / "data"),
                "pgpass": str(home / "pgpass"),
                "basebackup": {"checkpoint": "fast"},
                "authentication": {
                    "superuser": {"username": "owner", **login},
                    "replication": {"username": "standby", **login},
                },
                "parameters": {"unix_socket_directories": "", "dynamic_shared_memory_type": "mmap"},
                "pg_hba": [
                    f"host {database} all {LOOPBACK}/32 scram-sha-256"
                    for database in ("all", "replication")
                ],
            },
        }

    def _run(self, name, *command):
        self._user.make_folder(home := self.folder / name)
        # Nothing else is passed on: both programs take settings from the environment.
        env = {"PATH": os.environ["PATH"], "HOME": str(home), "LC_ALL": "C"}
        with (self.folder / f"{name}.log").open("ab") as log:
            self._running[name] = subprocess.Popen(
                [*self._user.prefix, *command], cwd=home, env=env, stdout=log, stderr=log
            )

    def kill(self, name):
        """SIGKILLs a Patroni and all of its PostgreSQL, which is not its child."""
        supervisor = self._running.pop(name)
        doomed = _frozen_family(supervisor.pid)
        data = self.folder / name / "data"
        with suppress(OSError, IndexError, ValueError, psutil.Error):
            pid = int((data / "postmaster.pid").read_text().split()[0])
            if str(data) in psutil.Process(pid).cmdline():
                doomed += _frozen_family(pid)
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        supervisor.wait()

    async def has(self, name, role):
        """Whether Patroni calls a member the `primary`, or a `synchronous` standby."""
        async with httpx.AsyncClient(trust_env=False) as http:
            with suppress(httpx.TransportError):
                return (await http.get(f"http://{self._api[name]}/{role}")).status_code == 200

    async def switch_over(self, old, new):
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            reply = await http.post(
                f"http://{self._api[old]}/switchover",
                json={"leader": old, "candidate": new},
                auth=("admin", self.password),
            )
        assert reply.is_success, reply.text


def _frozen_family(pid):
    """Frozen, a process cannot add to its children."""
    try:
        (process := psutil.Process(pid)).suspend()
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


@contextmanager
def patroni_pair(folder):
    """With etcd started, and neither member."""
    pair = Pair(folder)
    try:
        pair.start_etcd()
        yield pair
    finally:
        for name in list(pair._running):
            pair.kill(name)
