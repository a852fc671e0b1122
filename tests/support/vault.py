"""A real Vault on loopback, in memory. It is given no telemetry sink, so it reports to nobody."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from onceward import _settings
from onceward._app.host import Host
from onceward._ledger.keys import vault as keys

from .programs import need

GUIDE = Path(__file__).parents[2] / "docs" / "vault.md"
ROLES = ("worker", "server", "operator")


class Vault:
    def __init__(self, folder, tls=None, **listener):
        """`tls` is a certificate's file and its key's, which clients must show too."""
        self._listener = listener
        self._program = need("vault")
        self._folder = folder
        self._tls = tls
        self._audit = folder / "audit.jsonl"

    def __enter__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        listener = {"address": address, "tls_disable": not self._tls, **self._listener}
        if self._tls:
            listener |= {"tls_cert_file": str(self._tls[0]), "tls_key_file": str(self._tls[1])}
            listener |= {
                "tls_client_ca_file": str(self._tls[0]),
                "tls_require_and_verify_client_cert": True,
            }
        self.address = f"{'https' if self._tls else 'http'}://{address}"
        config = {
            "storage": {"inmem": {}},
            "listener": [{"tcp": listener}],
            "api_addr": self.address,
            "disable_clustering": True,
            "disable_mlock": True,
        }
        (self._folder / "vault.json").write_text(json.dumps(config))
        with contextlib.ExitStack() as stack:
            self.process = subprocess.Popen(
                [self._program, "server", f"-config={self._folder / 'vault.json'}"],
                env={"HOME": str(self._folder), "PATH": os.environ["PATH"]},
                stdout=stack.enter_context((self._folder / "vault.log").open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(self.process.wait)
            stack.callback(self.process.kill)
            trust = ssl.create_default_context(cafile=self._tls[0]) if self._tls else True
            if self._tls:
                trust.load_cert_chain(*self._tls)
            self._http = stack.enter_context(
                httpx.Client(base_url=self.address, trust_env=False, verify=trust, timeout=60)
            )
            self._initialise()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _initialise(self):
        while True:
            try:
                secrets = self.ask("POST", "sys/init", secret_shares=1, secret_threshold=1)
                break
            except httpx.ConnectError:
                if self.process.poll() is not None:
                    raise RuntimeError((self._folder / "vault.log").read_text()) from None
                time.sleep(0.05)
        self._share, self.root_token = secrets["keys"][0], secrets["root_token"]
        self._http.headers["X-Vault-Token"] = self.root_token
        self.unseal()

    def ask(self, method, path, /, **body):
        """A request with the root token."""
        reply = self._http.request(method, f"/v1/{path}", json=body or None)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    def seal(self):
        self.ask("POST", "sys/seal")

    def unseal(self):
        self.ask("POST", "sys/unseal", key=self._share)

    def token(self, role, mount):
        """One with just the policy that the guide gives for that role."""
        policy = re.search(rf"```hcl\n# {role}\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]
        name = f"{role}-{mount.replace('/', '-')}"
        self.ask("PUT", f"sys/policy/{name}", policy=policy.replace('"transit/', f'"{mount}/'))
        made = self.ask("POST", "auth/token/create", policies=[name], no_default_policy=True)
        return made["auth"]["client_token"]

    @contextlib.contextmanager
    def requests(self):
        """Fills a list, on leaving, with the requests in Vault's own audit log."""
        found = []
        self._audit.unlink(missing_ok=True)
        self.ask("PUT", "sys/audit/file", type="file", options={"file_path": str(self._audit)})
        try:
            yield found
        finally:
            self.ask("DELETE", "sys/audit/file")
        entries = map(json.loads, self._audit.read_text().splitlines())
        found += [entry["request"] for entry in entries if entry["type"] == "request"]


class Site:
    """A ledger whose key is in a mount of its own. It acts as a worker until told otherwise."""

    def __init__(self, vault, ledger, monkeypatch):
        self.vault, self.ledger, self._monkeypatch = vault, ledger, monkeypatch
        self.mount = f"team/{ledger.database}"
        vault.ask("POST", f"sys/mounts/{self.mount}", type="transit")
        self._tokens = {role: vault.token(role, self.mount) for role in ROLES}

    def switch_on(self):
        self._monkeypatch.setenv("VAULT_ADDR", self.vault.address)
        self._monkeypatch.setenv("ONCEWARD_VAULT_KEY", f"{self.mount}/onceward")
        self.act_as("operator")
        with ThreadPoolExecutor(1) as apart:  # from the test's own loop
            apart.submit(keys.create, _settings.vault()).result()
        self.act_as("worker")

    def act_as(self, role):
        """For whatever starts from now on."""
        self._monkeypatch.setenv("VAULT_TOKEN", self._tokens[role])

    def env(self, role):
        return {**os.environ, "VAULT_TOKEN": self._tokens[role]}

    def change_key(self, how, **settings):
        self.vault.ask("POST", f"{self.mount}/keys/onceward/{how}", **settings)

    @property
    def versions(self):
        """Those that the log's seals name."""
        query = "SELECT DISTINCT split_part(payload_digest, ':', 1) FROM onceward.log"
        return {version for (version,) in self.ledger.sql(query)}

    @contextlib.asynccontextmanager
    async def host(self, role):
        self.act_as(role)
        host = Host(role, None, False, 2, code=None)
        try:
            await host.ask(lambda worker: worker.lease.held())
            self.act_as("worker")
            yield host
        finally:
            await asyncio.wrap_future(host.stop())


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    with Vault(tmp_path_factory.mktemp("vault")) as vault:
        yield vault


@pytest.fixture
def moving(vault, ledger, monkeypatch):
    """It still runs on its key file."""
    yield Site(vault, ledger, monkeypatch)
    vault.process.send_signal(signal.SIGCONT)
    vault.unseal()


@pytest.fixture
def site(moving):
    moving.ledger.key_file.unlink()
    moving.switch_on()
    return moving
