# ruff: noqa: F811
"""Answers that an honest database or a healthy vault would not give."""

import contextlib
import http.server
import threading

import pytest
from support.checkpoints import either_key  # noqa: F401
from support.stored import stream_of
from support.vault import moving, site, vault  # noqa: F401
from support.vault_shop import book

import onceward as ow
from onceward import _settings
from onceward._core.records.types import Head
from onceward._ledger.keys.transit import Transit
from onceward._ledger.postgres import Postgres

FIRST, SECOND = stream_of("book:1"), stream_of("book:2")


async def read(ledger, stream):
    reader = Postgres(ledger.url, ledger.key_file, "reader", 10, _settings.vault())
    try:
        await reader.open()
        return (await reader.read({stream: Head()}))[stream]
    finally:
        await reader.close()


@pytest.mark.usefixtures("either_key")
async def test_a_forged_record_does_not_pass_on_the_seal_of_one_in_the_same_place(ledger):
    await book("1")
    ledger.sql(
        f"""
        ALTER TABLE onceward.log DROP CONSTRAINT log_pkey;
        CREATE TABLE genuine AS SELECT * FROM onceward.log WHERE destination = '{FIRST}';
        DELETE FROM onceward.log;
        INSERT INTO onceward.log SELECT * FROM genuine WHERE log_id = 1;
        INSERT INTO onceward.log SELECT * FROM genuine WHERE log_id = 1;
        UPDATE onceward.log SET log_id = 2, route_status = 'forged' WHERE ctid = (
            SELECT max(ctid) FROM onceward.log
        );
        INSERT INTO onceward.log SELECT * FROM genuine WHERE log_id = 2
        """
    )

    facts, _, fault = await read(ledger, FIRST)

    assert "forged" not in [fact.record.kind for fact in facts]
    assert fault == f"record 2 of {FIRST}: its seal does not match"


@pytest.mark.usefixtures("either_key")
async def test_one_streams_records_do_not_pass_for_anothers(ledger):
    await book("1")
    ledger.sql(
        f"""
        CREATE DOMAIN alias AS text COLLATE "C";
        CREATE FUNCTION alike(alias, text) RETURNS boolean
        RETURN $1::text = replace($2, '{SECOND}', '{FIRST}');
        CREATE OPERATOR = (LEFTARG = alias, RIGHTARG = text, FUNCTION = alike);
        ALTER TABLE onceward.log ALTER destination TYPE alias
        """
    )

    facts, _, fault = await read(ledger, SECOND)

    assert (facts, fault) == ([], f"record 1 of {SECOND} belongs to another stream")


async def test_a_vault_that_is_restored_to_before_a_rotation_condemns_nothing(site):
    site.change_key("config", exportable=True, allow_plaintext_backup=True)
    backup = site.vault.ask("GET", f"{site.mount}/backup/onceward")["data"]["backup"]
    async with ow.App("shop") as app:
        await app.holds()
        site.change_key("rotate")
        await book("1")
        site.vault.ask("POST", f"{site.mount}/restore/onceward", backup=backup, force=True)

        (hold,) = (await app.status("book:1")).holds

    assert "cannot verify" in hold.reason and "needs version 2" in hold.reason


@contextlib.contextmanager
def answering(status, body=b"", **headers):
    """Gives its address, and the tokens that it is shown."""
    tokens = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            tokens.append(self.headers["X-Vault-Token"])
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", tokens
        finally:
            server.shutdown()


async def why_no_seal(monkeypatch, address):
    monkeypatch.setenv("ONCEWARD_VAULT_KEY", "transit/onceward")
    monkeypatch.setenv("VAULT_ADDR", address)
    monkeypatch.setenv("VAULT_TOKEN", "secret")
    with contextlib.closing(Transit(_settings.vault())) as transit:
        with pytest.raises(ow.Unavailable) as caught:
            await transit.macs("onceward", [b"text"])
        return str(caught.value)


@pytest.mark.parametrize(
    "body",
    [b"null", b"[]", b'"ok"', b"<html>", b"[" * 100_000, b'{"data":{"batch_results":[]}}'],
    ids=lambda body: body[:8].decode(),
)
async def test_an_answer_that_is_no_vaults_counts_as_an_outage(monkeypatch, body):
    with answering(200, body) as (address, _):
        assert "no vault's transit engine" in await why_no_seal(monkeypatch, address)


async def test_the_token_follows_no_redirect(monkeypatch):
    with answering(503) as (other, shown), answering(307, Location=other) as (address, _):
        why = await why_no_seal(monkeypatch, address)

    assert shown == [] and "redirects" in why


async def test_no_proxy_of_the_environment_sees_the_token_in_plain_text(monkeypatch):
    with answering(503) as (proxy, shown), answering(503) as (address, arrived):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "other.invalid")
        await why_no_seal(monkeypatch, address)

    assert (shown, arrived) == ([], ["secret"])
