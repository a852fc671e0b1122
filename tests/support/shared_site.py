"""One server for a whole test module. Each test has names and an address of its own there."""

import itertools
import json
import ssl
import time
import uuid

import httpx
import pytest

from onceward._bus.arrivals import STRANGERS
from onceward._bus.producers import Producers
from onceward._core.messaging import wire
from onceward._core.records.envelope import Envelope
from onceward.client import Client

from .ledgers import new_database, set_up
from .site import operating, saved, serving

_numbers = itertools.count(1)


def envelope(credential, destination, key="", payload=None, kind="message", **fields):
    """Not yet sealed."""
    now, content = time.time_ns() // 1000, json.dumps(payload).encode()
    made = Envelope(
        str(uuid.uuid4()), key, 1, credential.producer, 1, 0, destination, kind, now, "", content
    )
    return made._replace(**fields)


def fill_strangers_room(ledger, free=0):
    """As a long flood would. No server tries these again. Gives the size of the room."""
    ledger.sql(
        "INSERT INTO onceward.arrivals SELECT now(), now(), 'arrival-' || md5(n::text), 'junk', "
        "'', '', '', '' FROM generate_series(1, %s) n",
        [STRANGERS.most - free],
    )
    return STRANGERS.most


def plain_http(url):
    return httpx.AsyncClient(
        base_url=url, timeout=30, verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    )


class Site:
    def __init__(self, ledger, host, url, http, folder):
        self.ledger, self.url, self.http, self._host, self._folder = ledger, url, http, host, folder
        self._number = next(_numbers)
        self.inbox = f"billing-{self._number}"
        self.clients = []

    def name(self, short):
        return f"{short}-{self._number}"

    def producers(self, method, short, *rights):
        return getattr(Producers(self._host), method)(self.name(short), *rights, "ada").wait()

    def add(self, short, sends=True, reads=False):
        return self.producers("add", short, [self.inbox] * sends, [self.inbox] * reads)

    def early(self, short):
        """The credential that a producer of this name is yet to be given."""
        name, ledger = self.name(short), self._host.ledger
        key = self._host.wait(lambda _: ledger.producer_keys.issue(name, 1))
        return wire.Credential(name, ledger.id, 1, key)

    def file(self, credential):
        return saved(credential, self._folder / f"{credential.producer}.json")

    def client(self, credential, url=None, **options):
        self.clients.append(Client(url or self.url, self.file(credential), **options))
        return self.clients[-1]

    async def post(self, body, path="messages", address=None):
        """From an address that has not been seen before, unless one is given."""
        number = next(_numbers)
        headers = {"X-Forwarded-For": address or f"10.0.{number // 256}.{number % 256}"}
        content = wire.dump(body) if isinstance(body, Envelope) else body
        return await self.http.post(f"/v1/{path}", content=content, headers=headers)

    async def ask(self, credential, name, payload, **fields):
        request = envelope(credential, self.inbox, "", payload, name)._replace(**fields)
        return await self.post(credential.seal(request), name)

    def fill_strangers_room(self, free=0):
        return fill_strangers_room(self.ledger, free)

    @property
    def held(self):
        rows = self.ledger.sql("SELECT convert_to(reason, 'UTF8') FROM onceward.arrivals")
        return [reason.decode() for (reason,) in rows]

    @property
    def recorded(self):
        """The keys and payloads in this test's inbox."""
        rows = self.ledger.sql("SELECT payload FROM onceward.log WHERE route_status = 'sent'")
        bodies = [json.loads(payload) for (payload,) in rows]
        return {b["key"]: b["payload"] for b in bodies if b["destination"] == self.inbox}


def outcome(response):
    """The status, and the error's code if there is one."""
    return response.status_code, response.json().get("error")


@pytest.fixture(scope="module")
def running(cluster, tmp_path_factory):
    database = new_database(cluster)
    with pytest.MonkeyPatch.context() as patch:
        ledger = set_up(cluster, database, tmp_path_factory.mktemp("site"), patch)
        with serving(ledger, "--behind-proxy", "127.0.0.1") as server, operating(ledger) as host:
            yield ledger, host, server.url


@pytest.fixture
async def site(running, tmp_path, monkeypatch, own_settings):
    ledger, host, url = running
    monkeypatch.setenv("ONCEWARD_DATABASE_URL", ledger.url)
    monkeypatch.setenv("ONCEWARD_KEY_FILE", str(ledger.key_file))
    ledger.sql("DELETE FROM onceward.arrivals")
    async with plain_http(url) as http:
        site = Site(ledger, host, url, http, tmp_path)
        yield site
        for client in site.clients:
            await client.close()
