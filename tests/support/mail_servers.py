"""Mail servers on loopback: the real Mailpit, and an aiosmtpd that says what a test tells it to."""

import asyncio
import email
import email.policy
import os
import socket
import subprocess
import time
from contextlib import asynccontextmanager, closing, suppress

import httpx
import pytest
from aiosmtpd.smtp import SMTP, AuthResult

from support.programs import need

LOOPBACK = "127.0.0.1"
USER, PASSWORD = "shop", "sésame-4711"


class Mailpit:
    def __init__(self, port, http):
        self.port, self.http = port, http

    def mails(self):
        return self.http.get("messages").raise_for_status().json()["messages"]

    def has(self, message_id):
        query = {"query": f"message-id:{message_id.strip('<>')}"}
        return bool(self.http.get("search", params=query).raise_for_status().json()["messages"])


@pytest.fixture(scope="module")
def shared_mailpit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mailpit")
    with socket.create_server((LOOPBACK, 0)) as one, socket.create_server((LOOPBACK, 0)) as two:
        smtp, api = one.getsockname()[1], two.getsockname()[1]
    command = [
        *(need("mailpit"), "--smtp", f"{LOOPBACK}:{smtp}", "--listen", f"{LOOPBACK}:{api}"),
        *("--disable-version-check", "--smtp-disable-rdns", "--quiet"),
        *("--database", folder / "mail.db", "--smtp-allowed-recipients", r"@example\.com$"),
    ]
    # A setting of whoever runs the tests could make it relay.
    env = {name: value for name, value in os.environ.items() if not name.startswith("MP_")}
    http = httpx.Client(base_url=f"http://{LOOPBACK}:{api}/api/v1/", trust_env=False, timeout=30)
    with subprocess.Popen(command, env=env) as process, http:
        try:
            while True:
                assert process.poll() is None, "Mailpit did not start"
                with suppress(OSError, httpx.TransportError):
                    socket.create_connection((LOOPBACK, smtp)).close()
                    http.get("messages")
                    break
                time.sleep(0.05)
            yield Mailpit(smtp, http)
        finally:
            process.kill()


class Scripted:
    """`script` maps a command, `RCPT address`, GREETING or DOT to its next replies.

    SCAN maps to the seconds that the server takes over a mail before it accepts it.
    """

    def __init__(self):
        self.script, self.envelopes, self.logins, self.connections = {}, [], [], 0

    def next(self, step):
        return replies.pop(0) if (replies := self.script.get(step)) else None

    @property
    def messages(self):
        return [
            email.message_from_string(envelope.content.decode(), policy=email.policy.SMTPUTF8)
            for envelope in self.envelopes
        ]

    async def handle_RCPT(self, server, session, envelope, address, options):
        if reply := self.next(f"RCPT {address}"):
            return reply
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        if reply := self.next("DOT"):
            return reply
        self.envelopes.append(envelope)
        await asyncio.sleep(self.next("SCAN") or 0)
        return "250 OK"

    def authenticate(self, server, session, envelope, mechanism, given):
        self.logins.append(mechanism)
        right = (given.login.decode(), given.password.decode()) == (USER, PASSWORD)
        return AuthResult(success=right, handled=False)


class _Server(SMTP):
    def __init__(self, handler, **options):
        super().__init__(handler, hostname="localhost", **options)
        handler.connections += 1
        for verb, method in self._smtp_methods.items():
            self._smtp_methods[verb] = self._scripted(verb, method)

    def _scripted(self, verb, method):
        async def answer(argument):
            reply = self.event_handler.next(verb)
            await (self.push(reply) if reply else method(argument))

        return answer

    async def push(self, status):
        if isinstance(status, str) and status.startswith("220 localhost"):
            status = self.event_handler.next("GREETING") or status
        await super().push(status)


@asynccontextmanager
async def scripted(implicit_tls=None, **options):
    handler = Scripted()
    server = await asyncio.get_running_loop().create_server(
        lambda: _Server(handler, authenticator=handler.authenticate, **options),
        LOOPBACK,
        0,
        ssl=implicit_tls,
    )
    with closing(server):
        handler.port = server.sockets[0].getsockname()[1]
        yield handler
