# ruff: noqa: F811
"""The ledger's key in a real Vault, with tokens that have just the guide's policies."""

import asyncio
import base64
import hashlib
import hmac
import os
import signal
import subprocess
import sys

import psycopg
import pytest
from support.bank import Bank
from support.commands import Shop, refusal, report, run, spoil
from support.programs import need
from support.shop import Provider, held, tool
from support.stored import stream_of
from support.vault import Site, Vault, moving, site, vault  # noqa: F401
from support.vault_shop import book
from support.waiting import reaches, until

import onceward as ow
from onceward import _settings
from onceward._core.records.envelope import Envelope, Keyring
from onceward._core.records.types import Head
from onceward._ledger import keys
from onceward._ledger.keys.transit import Transit
from onceward._ledger.postgres import Postgres
from onceward._runtime.admin.scan import Scan

PAY = {"cents": 900}


async def why_it_does_not_start(kind=ow.Misconfigured):
    with pytest.raises(kind) as caught:
        await book("0")
    assert os.environ.get("VAULT_TOKEN", "no token") not in str(caught.value)
    return str(caught.value)


async def test_workflows_and_messages_are_sealed_with_no_key_file(site, ledger):
    bank = Bank(ledger)
    async with ow.App("shop", lease=2) as app:
        shop = Shop(app)

        @app.inbox("billing")
        async def bill(message, tx):
            await bank.book(message, tx)
            await shop.book.start(message.key, tx=tx)

        async with await psycopg.AsyncConnection.connect(ledger.url) as tx:
            await app.send("billing", PAY, key="gone", ordered=True, tx=tx)
            await tx.rollback()
            await app.send("billing", PAY, key="1", ordered=True, tx=tx)
        large = {**PAY, "note": "x" * 1_000_000}  # more than the vault takes in
        await reaches(app, await app.send("billing", large, key="2", ordered=True), "done")
        for order in "12":
            await reaches(app, f"book:{order}", "committed")

    assert bank.keys == sorted(shop.mails.acts) == ["1", "2"]
    assert (await book("1")).mails.acts == []
    assert site.versions == {"t1"} and not ledger.key_file.exists()
    assert (await report("verify"))["ok"]


async def test_a_seal_is_what_the_guide_says(site, ledger):
    await book("7")
    site.change_key("config", exportable=True)
    exported = site.vault.ask("GET", f"{site.mount}/export/hmac-key/onceward/1")
    key = base64.b64decode(exported["data"]["keys"]["1"])

    ((previous,),) = ledger.sql("SELECT id::text FROM onceward.ledger")
    rows = ledger.sql(
        "SELECT event_id, effect_id, log_id, producer_id, schema_version, session_epoch,"
        " destination, route_status, (extract(epoch FROM issued_at) * 1000000)::bigint,"
        " payload_digest, payload FROM onceward.log WHERE destination LIKE 'workflow:%' ORDER BY 3"
    )
    assert len(rows) > 2
    for *fields, seal, payload in rows:
        text = "".join(f"{field}\0" for field in ("t", previous, *fields)).encode() + payload
        assert seal == "t1:" + hmac.new(key, hashlib.sha256(text).digest(), "sha256").hexdigest()
        previous = seal


@pytest.mark.slow
async def test_concurrent_writes_and_reads_share_requests(site, ledger):
    orders = [str(n) for n in range(200)]
    with site.vault.requests() as writing:
        await book(*orders)
    async with ow.App("shop") as app:
        with site.vault.requests() as reading:
            found = await asyncio.gather(*(app.status(f"book:{order}") for order in orders))
    with site.vault.requests() as verifying:
        records = (await report("verify"))["records"]

    assert {status.state for status in found} == {"committed"}
    counts = [sum(site.mount in r["path"] for r in rs) for rs in (writing, reading, verifying)]
    print(f"{records} records; requests to write, read and verify: {counts}")
    assert 0 < counts[0] < records / 3  # unbatched, it would be one for each
    assert 0 < counts[1] < 2 * len(orders)  # each status is two reads
    assert 0 < counts[2] < records / 50


@pytest.mark.slow
async def test_a_changed_record_is_still_called_bad(site, ledger):
    await book(*"1234")
    spoil(ledger, stream_of("book:1"), 2)
    relabel = (
        "UPDATE onceward.log SET payload_digest = %s || substr(payload_digest, 3) "
        "WHERE destination = %s AND route_status = 'committed'"
    )
    for order, version in zip("234", ["t9", "v1", "t01"], strict=True):
        ledger.sql(relabel, [version, stream_of(f"book:{order}")])

    faults = (await report("verify", exits=1))["faults"]

    assert sorted(fault["fault"].rpartition(": ")[2] for fault in faults) == [
        "its seal does not match",
        *["its seal is not one of the vault's"] * 2,
        "its seal names the key 't9', which the vault lacks",
    ]
    assert "Restore them from a backup" in (await run("verify", exits=1)).stdout


async def test_rotation_under_load_fails_nothing(site):
    async with ow.App("shop", lease=5) as app:
        shop, orders, rotated = Shop(app), [], asyncio.Event()

        async def keep_booking():
            last = False
            while not last:
                last = rotated.is_set()
                orders.append(order := str(len(orders)))
                await shop.book(order)

        await shop.book("first")
        load = asyncio.gather(*(keep_booking() for _ in range(4)))
        assert (await report("keys", "rotate", env=site.env("operator")))["version"] == 2
        site.change_key("config", min_encryption_version=2)
        rotated.set()
        await load
        assert await app.holds() == []

    assert sorted(shop.mails.acts) == sorted(["first", *orders])
    assert site.versions == {"t1", "t2"}
    assert (await report("verify"))["ok"]


@pytest.mark.slow
async def test_raising_the_minimum_version_holds_older_streams_until_it_is_lowered(site):
    await book("old")
    site.change_key("rotate")
    site.change_key("config", min_decryption_version=2)
    assert "Lower its min_decryption_version to 1" in await why_it_does_not_start()
    site.change_key("config", min_decryption_version=1)
    await run("verify")
    site.change_key("config", min_decryption_version=2)

    async with ow.App("shop", lease=2) as app:
        shop = Shop(app)
        await shop.book("new")
        assert "below the min_decryption_version" in (await held(shop.book("old"))).reason
        told = (await run("verify", exits=1)).stdout
        assert "unverified: " in told and "bad: " not in told and "backup" not in told
        site.change_key("config", min_decryption_version=1)
        assert await shop.book("old") == {"receipt": 1}

    assert shop.mails.acts == ["new"]


def interrupt(vault, how):
    """Gives the function that ends the outage."""
    if how == "sealed":
        vault.seal()
        return vault.unseal
    vault.process.send_signal(signal.SIGSTOP)
    os.waitpid(vault.process.pid, os.WUNTRACED)  # until its last thread has stopped
    return lambda: vault.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("how", ["sealed", pytest.param("unreachable", marks=pytest.mark.slow)])
async def test_an_outage_holds_work_loses_no_outcome_and_ends_by_itself(site, ledger, how):
    bank, provider = Bank(ledger), Provider()
    async with await psycopg.AsyncConnection.connect(ledger.url) as tx, ow.App("shop") as sender:
        message = await sender.send("billing", PAY, key="7")
        await Shop(sender).book.start("7", tx=tx)  # which commits once the sender has stopped
    async with ow.App("shop", lease=2) as app:
        called, answer = asyncio.Event(), asyncio.Event()

        @app.tool(key="order", timeout=20, wait=1)
        async def charge(order: str) -> dict:
            called.set()
            await answer.wait()
            return provider.send(order)

        charging = asyncio.ensure_future(charge("1"))
        await called.wait()
        restore = interrupt(site.vault, how)
        answer.set()
        shop = Shop(app)
        app.inbox("billing")(lambda message, tx: bank.book(message, tx))

        with pytest.raises(ow.Unavailable, match=how):
            await charge("2")
        unrecorded = await held(charging)
        for id in (message, "book:7"):
            (hold, *_) = (await reaches(app, id, "held")).holds
            assert "the vault cannot verify" in hold.reason and how in hold.reason
            assert "restores" not in hold.action
        assert how in await refusal("verify")
        assert bank.keys == []

        restore()
        assert (await reaches(app, unrecorded.effect_id, "committed")).result == {"receipt": 1}
        await reaches(app, message, "done")
        await reaches(app, "book:7", "committed")
        await shop.book("8")
        assert await app.holds() == []

    assert provider.acts == ["1"] and bank.keys == ["7"]
    assert (await report("verify"))["ok"]


async def test_a_handler_that_meets_an_outage_is_rolled_back_and_keeps_its_tries(site, ledger):
    bank, calls = Bank(ledger), []
    async with ow.App("shop", lease=2) as app:

        @app.inbox("billing", tries=1)
        async def bill(message, tx):
            await bank.book(message, tx)
            if not calls:
                site.vault.seal()
            calls.append(tx)

        id = await app.send("billing", PAY, key="7")
        await until(lambda: calls and calls[0].closed)
        site.vault.unseal()
        await reaches(app, id, "done")

    assert bank.keys == ["7"] and len(calls) == 2


async def test_verify_stops_when_the_vault_goes_away_under_it(site):
    await book("7")
    async with site.host("worker") as host:
        site.vault.seal()
        for job in (lambda scan: scan.verify("", True), lambda scan: scan.history("")):
            with pytest.raises(ow.Unavailable, match=r"sealed.* says nothing against the records"):
                await host.ask(lambda worker, job=job: job(Scan(worker, host.ledger)))


async def test_a_key_that_is_replaced_under_a_worker_seals_and_condemns_nothing(site, ledger):
    await book("7")
    site.change_key("config", deletion_allowed=True)
    before = ledger.sql("SELECT count(*) FROM onceward.log")
    async with ow.App("shop", lease=2) as app:
        shop = Shop(app)
        site.vault.ask("DELETE", f"{site.mount}/keys/onceward")
        site.vault.ask("POST", f"{site.mount}/keys/onceward", type="hmac", key_size=32)

        (hold,) = (await app.status("book:7")).holds
        assert "cannot verify" in hold.reason and "wrong key" in hold.reason
        with pytest.raises(ow.Unavailable, match="wrong key"):
            await shop.mail("8")

    assert ledger.sql("SELECT count(*) FROM onceward.log") == before
    assert "wrong key is set" in await why_it_does_not_start()


async def test_start_up_names_what_is_wrong(site, ledger, monkeypatch):
    await book("7")
    with monkeypatch.context() as patch:
        patch.setenv("VAULT_TOKEN", "not-a-token")
        assert "refuses VAULT_TOKEN" in await why_it_does_not_start()
        patch.setenv("VAULT_TOKEN", site.vault.root_token)
        patch.setenv("ONCEWARD_VAULT_KEY", f"{site.mount}/other")
        assert "`onceward keys new`" in await why_it_does_not_start()
        assert site.vault.ask("LIST", f"{site.mount}/keys")["data"]["keys"] == ["onceward"]
        patch.setenv("ONCEWARD_VAULT_KEY", "")
        keys.create(ledger.key_file)
        assert "sealed by a vault" in await why_it_does_not_start()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "hvac", None)
        assert "pip install 'hvac>=" in await why_it_does_not_start()
    site.vault.seal()
    assert "Vault is sealed" in await why_it_does_not_start(ow.Unavailable)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ONCEWARD_VAULT_KEY", "onceward"),
        ("ONCEWARD_VAULT_KEY", "transit/../sys"),
        ("ONCEWARD_VAULT_KEY", "transit/a?b"),
        ("VAULT_ADDR", ""),
        ("VAULT_ADDR", "vault.invalid:8200"),
        ("VAULT_ADDR", "https://ann:secret@vault.invalid"),
        ("VAULT_TOKEN", "secret\nsecret"),
        ("VAULT_CACERT", "/no/such/file"),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is(monkeypatch, variable, value):
    monkeypatch.setenv("VAULT_ADDR", " https://vault.invalid:8200/\r\n")
    monkeypatch.setenv("VAULT_TOKEN", "secret\n")
    monkeypatch.setenv("VAULT_CACERT", f"{__file__}\r")
    assert _settings.vault() is None
    monkeypatch.setenv("ONCEWARD_VAULT_KEY", "team/transit/shop.v2")
    good = _settings.vault()
    assert (good.address, good.mount) == ("https://vault.invalid:8200", "team/transit")
    assert good.token == "secret" and "secret" not in f"{good} {good!r}"
    monkeypatch.setenv(variable, value)

    with pytest.raises(ow.Misconfigured, match=variable) as caught:
        _settings.vault()

    assert "secret" not in str(caught.value)


@pytest.mark.slow
async def test_only_an_operator_manages_keys_and_nobody_exports_the_ledgers(site, monkeypatch):
    assert "already" in await refusal("keys", "new", env=site.env("operator"))
    assert "refuses VAULT_TOKEN" in await refusal("keys", "rotate", env=site.env("server"))
    key = site.vault.ask("GET", f"{site.mount}/keys/onceward")["data"]
    assert (key["latest_version"], key["exportable"]) == (1, False)
    site.act_as("operator")
    transit = Transit(_settings.vault())
    try:
        await transit.create("onceward", exportable=True)
        with pytest.raises(ow.Misconfigured, match="permission denied"):
            await transit.export("onceward", 1)
    finally:
        transit.close()
    assert not site.vault.ask("GET", f"{site.mount}/keys/onceward")["data"]["exportable"]


@pytest.mark.slow
async def test_a_ledger_moves_from_its_key_file(moving, ledger, monkeypatch):
    async with ow.App("shop") as app:
        message = await app.send("billing", PAY, key="7")
    await book("old")
    moving.switch_on()
    await run("verify")
    await run("verify", env={**os.environ, "ONCEWARD_VAULT_KEY": ""})  # reading moved nothing

    async with ow.App("shop") as app:
        app.inbox("billing")(lambda message: None)
        await reaches(app, message, "done")
    assert (await book("old", "new")).mails.acts == ["new"]

    assert moving.versions == {"v1", "t1"} and (await report("verify"))["ok"]
    assert "sealed by a vault" in await refusal("list", env=os.environ | {"ONCEWARD_VAULT_KEY": ""})
    stream = "message:" + message.removeprefix("msg-")
    assert "though the vault has sealed the record before" in await after_the_vault(ledger, stream)
    ledger.key_file.unlink()
    assert "no key file" in await why_it_does_not_start()
    ledger.sql("DELETE FROM onceward.keys WHERE version > 0")
    async with ow.App("shop") as app:
        assert [(await app.status(f"book:{n}")).state for n in ("old", "new")] == [
            "held",
            "committed",
        ]


async def after_the_vault(ledger, stream):
    """The fault in a record that the key file has sealed onto the end of a stream."""
    last = "SELECT log_id, payload_digest FROM onceward.log WHERE destination = %s ORDER BY 1"
    place, previous = ledger.sql(last, [stream])[-1]
    fields = ("0" * 8 + "-0000" * 3 + "-" + "0" * 12, "", place + 1, "shop", 1, 1, stream, "x", 0)
    seal = Keyring(keys.load(ledger.key_file)).seal(fields, b"{}", previous)
    ledger.sql(
        f"INSERT INTO onceward.log ({', '.join(Envelope._fields)}) "
        "VALUES (%s, %s, %s, %s, %s, %s, %s, %s, to_timestamp(%s), %s, %s)",
        [*fields, seal, b"{}"],
    )
    reader = Postgres(ledger.url, ledger.key_file, "reader", 10, _settings.vault())
    try:
        await reader.open()
        return (await reader.read({stream: Head()}))[stream].fault
    finally:
        await reader.close()


@pytest.mark.slow
async def test_tls_is_checked_both_ways(ledger, tmp_path, monkeypatch):
    files = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=vault"
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    command = [need("openssl"), *request.split(), *names, "-out", files[0], "-keyout", files[1]]
    subprocess.run(command, check=True, capture_output=True)
    with Vault(tmp_path, tls=files) as vault:
        monkeypatch.setenv("VAULT_CACERT", str(files[0]))
        monkeypatch.setenv("VAULT_CLIENT_CERT", str(files[0]))
        monkeypatch.setenv("VAULT_CLIENT_KEY", str(files[1]))
        Site(vault, ledger, monkeypatch).switch_on()
        assert (await book("7")).mails.acts == ["7"]
        monkeypatch.delenv("VAULT_CACERT")
        monkeypatch.setenv("VAULT_SKIP_VERIFY", "true")
        assert "certificate verify failed" in await why_it_does_not_start(ow.Unavailable)


@pytest.mark.slow
def test_the_demo_chaos_and_the_test_kit_leave_the_vault_alone(site, onceward_rig):
    app, states = ow.App("shop"), []
    mail = tool(app, "mail", Provider(dedupes=True), dedupes_for=3600)
    with site.vault.requests() as requests:
        asyncio.run(run("demo"))
        parts = ("--only=workflows", "--only=gateway", "--only=adapter")
        asyncio.run(run("chaos", "--cycles", "1", *parts))
        onceward_rig.run(app, lambda: mail("7"), lambda trial: states.append(trial.state))

    assert set(states) == {"committed"}
    assert [request["path"] for request in requests if site.mount in request["path"]] == []
