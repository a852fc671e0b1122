"""A real Gitea on loopback, which reaches for nothing outside."""

import os
import re
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx

from onceward._ledger.embedded import account
from support.programs import need

PAGE = 3

_SETTINGS = """\
RUN_MODE = prod
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
PATH = {home}/gitea.db
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 20000
[security]
INSTALL_LOCK = true
DISABLE_WEBHOOKS = true
[service]
DISABLE_REGISTRATION = true
REQUIRE_SIGNIN_VIEW = true
[api]
MAX_RESPONSE_ITEMS = {page}
ENABLE_SWAGGER = false
[picture]
DISABLE_GRAVATAR = true
ENABLE_FEDERATED_AVATAR = false
[cron]
ENABLED = false
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = false
[oauth2]
ENABLED = false
[indexer]
ISSUE_INDEXER_TYPE = db
[log]
LEVEL = Error
"""


@dataclass
class Gitea:
    port: int
    tokens: dict[str, str]

    def call(self, method, path, user="bot", **options):
        reply = httpx.request(
            method,
            f"http://127.0.0.1:{self.port}/api/v1/{path}",
            headers={"Authorization": f"token {self.tokens[user]}"},
            trust_env=False,
            verify=False,  # there is no TLS, and loading the authorities is slow
            timeout=60,
            **options,
        ).raise_for_status()
        return reply.json() if reply.content else None

    def issues(self, repo):
        found = []
        for page in range(1, 100):
            params = {"state": "all", "page": page}
            if not (some := self.call("GET", f"repos/{repo}/issues", params=params)):
                break
            found += some
        return found[::-1]


@contextmanager
def gitea(folder):
    """It has the users `bot` and `other`. Like PostgreSQL, it will not run as root."""
    program = need("gitea")
    user, home = account.choose(folder), folder / "home"
    user.make_folder(home)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = home / "app.ini"
    settings.write_text(_SETTINGS.format(port=port, home=home, page=PAGE))
    if user.owner:
        os.chown(settings, *user.owner)
    command = [*user.prefix, program, "--work-path", home, "--config", settings]
    where = {"cwd": home, "env": {"PATH": os.environ["PATH"], "HOME": str(home), "USER": "git"}}

    def run(words):
        done = subprocess.run([*command, *words.split()], capture_output=True, text=True, **where)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("migrate")
    tokens = {}
    for name in ("bot", "other"):
        said = run(
            f"admin user create --username {name} --email {name}@forge.example --random-password "
            "--must-change-password=false --access-token --access-token-scopes all"
        )
        tokens[name] = re.search(r"\b[0-9a-f]{40}\b", said)[0]
    with subprocess.Popen([*command, "web"], stdin=subprocess.DEVNULL, **where) as process:
        try:
            server, deadline = Gitea(port, tokens), time.monotonic() + 60
            while True:
                with suppress(httpx.ConnectError):
                    server.call("GET", "user")
                    break
                assert process.poll() is None and time.monotonic() < deadline, "Gitea is not up"
                time.sleep(0.1)
            yield server
        finally:
            process.kill()
