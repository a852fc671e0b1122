# ruff: noqa: F811
"""Remote producers whose keys are in a real Vault."""

import asyncio
import contextlib
import hmac
import json
import time
import uuid

import pytest
from support.commands import ONCEWARD, report, run
from support.shop import held
from support.vault import Site, Vault, moving, site, vault  # noqa: F401
from support.waiting import reaches, until

import onceward as ow
from onceward._bus import arrivals, intake
from onceward._bus.producers import Producers
from onceward._core.messaging import wire
from onceward._core.records.envelope import Envelope, Keyring
from onceward._ledger import keys as ledger_keys
from onceward.client import Client


class Server:
    def __init__(self, host):
        self._host = host
        self._intake = intake.Intake(host.bus)
        rechecks = {intake.KIND: self._intake.recheck}
        host.tell(lambda _: arrivals.keep_rechecking(host.bus, rechecks))

    async def receive(self, credential, key, payload=None):
        """The message's id, from a receipt that the producer has verified."""
        fields = str(uuid.uuid4()), key, 1, credential.producer, 1, 1, "billing", wire.MESSAGE
        envelope = Envelope(*fields, time.time_ns() // 1000, "", json.dumps(payload).encode())
        sent = credential.seal(envelope)
        receipt = await self._host.ask(lambda _: self._intake.receive(wire.dump(sent)))
        assert credential.verifies(receipt, sent.payload_digest)
        return json.loads(receipt.payload)["id"]

    async def arrivals(self):
        return await self._host.ask(lambda _: self._host.bus.index.arrivals())


@contextlib.asynccontextmanager
async def serving(site):
    async with site.host("server") as host:
        yield Server(host)


async def manage(site, verb, name, role="operator"):
    rights = (["billing"], []) if verb == "add" else ()
    async with site.host(role) as host:
        return await getattr(Producers(host), verb)(name, *rights, "ann")


def billing(app):
    seen = []
    app.inbox("billing")(lambda message: seen.append((message.producer, message.key)))
    return seen


async def test_each_producer_has_a_key_of_its_own_whatever_its_name(site):
    names = ["a b", "a/b", "a.b", "../onceward", "onceward/rotate", "müller"]
    credentials = [await manage(site, "add", name) for name in names]

    async with serving(site) as server, ow.App("shop") as app:
        seen = billing(app)
        for credential in credentials:
            await reaches(app, await server.receive(credential, "7"), "done")
        mixed_up = credentials[0]._replace(producer=names[1])
        assert "does not match" in (await held(server.receive(mixed_up, "8"))).reason
        stranger = credentials[0]._replace(producer="nobody")
        await held(server.receive(stranger, "8"))

    assert seen == [(f"remote:{name}", "7") for name in names]
    assert len({credential.key for credential in credentials}) == len(names)
    assert len(site.vault.ask("LIST", f"{site.mount}/keys")["data"]["keys"]) == len(names) + 1
    assert site.versions == {"t1"}


async def test_a_server_issues_no_key_and_a_worker_uses_none(site):
    credential = await manage(site, "add", "agent")

    with pytest.raises(ow.Misconfigured, match="refuses VAULT_TOKEN"):
        await manage(site, "rotate", "agent", role="server")
    async with site.host("worker") as host:
        await held(Server(host).receive(credential, "7"))
        assert "refuses VAULT_TOKEN" in (await Server(host).arrivals())[0].reason
    assert (await manage(site, "rotate", "agent")).key_version == 2


async def test_concurrent_messages_share_requests_and_export_nothing(site):
    credential = await manage(site, "add", "agent")
    async with site.host("server") as host:
        texts, keys = [b"%d" % n for n in range(300)], host.ledger.producer_keys
        with site.vault.requests() as requests:
            macs = await host.ask(
                lambda _: asyncio.gather(*(keys.mac("agent", 1, text) for text in texts))
            )

    assert macs == [hmac.digest(credential.key, text, "sha256") for text in texts]
    (path,) = (request["path"] for request in requests if site.mount in request["path"])
    assert path.startswith(f"{site.mount}/hmac/onceward-producer-")


async def test_keys_rotate_retire_and_are_revoked_under_a_running_server(site):
    first = await manage(site, "add", "agent")
    async with serving(site) as server, ow.App("shop", lease=2) as app:
        second = await manage(site, "rotate", "agent")
        ids = [await server.receive(first, "1"), await server.receive(second, "2")]
        await manage(site, "retire", "agent")
        assert "retired" in (await held(server.receive(first, "3"))).reason
        ids.append(await server.receive(second, "4"))
        await manage(site, "revoke", "agent")
        assert "revoked" in (await held(server.receive(second, "5"))).reason

        seen = billing(app)
        third = await manage(site, "rotate", "agent")
        await reaches(app, await server.receive(third, "6"), "done")
        for id in ids:
            assert [hold.kind for hold in (await app.status(id)).holds] == ["revoked"]

    assert seen == [("remote:agent", "6")]
    assert len({first.key, second.key, third.key}) == 3


async def test_a_message_that_meets_a_sealed_vault_is_held_and_then_released(site):
    credential = await manage(site, "add", "agent")
    async with serving(site) as server, ow.App("shop") as app:
        seen = billing(app)
        await reaches(app, await server.receive(credential, "1"), "done")
        site.vault.seal()
        await held(server.receive(credential, "2"))
        await held(server.receive(credential._replace(key=bytes(32)), "3"))
        reasons = [hold.reason for hold in await app.holds()]
        assert len(reasons) == 2 and all("Vault is sealed" in reason for reason in reasons)

        site.vault.unseal()

        async def only_the_wrong_one_is_left():
            return [a.reason for a in await server.arrivals()] == ["its seal does not match"]

        await until(only_the_wrong_one_is_left)
        await until(lambda: len(seen) == 2)

    assert [key for _, key in seen] == ["1", "2"]


async def test_a_producer_from_before_the_move_goes_on_until_its_key_is_retired(moving, ledger):
    old = await manage(moving, "add", "agent")
    moving.switch_on()
    async with serving(moving) as server:
        await server.receive(old, "1")
        new = await manage(moving, "rotate", "agent")
        await server.receive(new, "2")
        await server.receive(old, "3")
        derived = Keyring(ledger_keys.load(ledger.key_file)).remote_key(new.ledger, "agent", 2)
        assert "not match" in (await held(server.receive(new._replace(key=derived), "4"))).reason
        await manage(moving, "retire", "agent")
        assert "retired" in (await held(server.receive(old, "5"))).reason
        await server.receive(new, "6")


async def test_a_message_past_the_vaults_limit_is_held_alone(site):
    credential = await manage(site, "add", "agent")
    async with serving(site) as server:
        await asyncio.gather(
            server.receive(credential, "1"),
            held(server.receive(credential, "2", "x" * 1_000_000)),
            server.receive(credential, "3"),
        )
        (arrival,) = await server.arrivals()

    assert "max_json_string_value_length" in arrival.reason


@pytest.mark.slow
async def test_the_guides_setting_lets_the_largest_message_in(ledger, tmp_path, monkeypatch):
    with Vault(tmp_path, max_json_string_value_length=4194304) as vault:
        site = Site(vault, ledger, monkeypatch)
        site.switch_on()
        credential = await manage(site, "add", "agent")
        async with serving(site) as server:
            await server.receive(credential, "7", "x" * (wire.MAX_PAYLOAD - 2))
            assert await server.arrivals() == []


@pytest.mark.slow
async def test_the_commands_set_up_and_serve_a_site_with_no_key_file(site, ledger, tmp_path):
    site.change_key("config", deletion_allowed=True)
    site.vault.ask("DELETE", f"{site.mount}/keys/onceward")
    operator, credential = site.env("operator"), tmp_path / "partner.json"
    assert (await report("keys", "new", env=operator))["version"] == 1
    add = "producers", "add", "partner", "--send-to", "billing", "--output", str(credential)
    await run(*add, env=operator)

    server = await asyncio.create_subprocess_exec(
        ONCEWARD, "serve", "--port", "0", env=site.env("server"), stdout=asyncio.subprocess.PIPE
    )
    try:
        url = (await server.stdout.readline()).decode().split()[-1]
        async with Client(url, credential) as client, ow.App("shop") as app:
            seen = billing(app)
            await reaches(app, (await client.send("billing", None, key="7")).id, "done")
    finally:
        server.terminate()
        await server.communicate()

    assert seen == [("remote:partner", "7")] and server.returncode == 0
    assert site.versions == {"t1"} and not ledger.key_file.exists()
