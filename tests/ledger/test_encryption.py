# ruff: noqa: F811
"""Payloads under a key file's keys and under a vault's, as those rotate."""

import base64
import hmac
import json

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
from support.pruning import command, report
from support.released_ledger import released  # noqa: F401
from support.stored import everything_readable, everything_stored
from support.vault import moving, site, vault  # noqa: F401
from support.vault_shop import book

import onceward as ow
from onceward._ledger import keys
from onceward._ledger.payload import Payloads


def key_names(ledger):
    return {p.partition(b":")[0] for (p,) in ledger.raw_sql("SELECT payload FROM onceward.log")}


async def test_a_payload_is_what_the_guide_says(ledger):
    await book("order-seven")
    ((payload,),) = ledger.raw_sql("SELECT payload FROM onceward.log WHERE route_status = 'begun'")

    name, _, text = payload.partition(b":")
    key = hmac.digest(keys.load(ledger.key_file)[int(name[1:])], b"payload", "sha256")
    data = base64.b64decode(text)
    body = json.loads(AESGCMSIV(key).decrypt(data[:12], data[12:], None))

    assert body["id"] == "book:order-seven"
    assert "order-seven" not in everything_stored(ledger)


async def test_after_a_rotation_new_work_has_the_new_key_and_old_work_still_opens(ledger):
    await book("old")
    await command("keys", "rotate")
    await book("new")

    assert key_names(ledger) == {b"v1", b"v2"}
    assert (await book("old")).mails.acts == []
    await command("verify")


async def test_old_payloads_open_after_the_vault_has_stopped_deriving_their_key(site, ledger):
    await book("first")
    for version in (2, 3):
        site.change_key("rotate")
        await book(f"under {version}")
        site.change_key("config", min_encryption_version=version)

    assert key_names(ledger) == {b"t1", b"t2", b"t3"}
    assert "first" not in everything_stored(ledger)
    for order in ("first", "under 2"):
        assert (await book(order)).mails.acts == []
    await command("verify")


async def test_no_work_is_repeated_if_the_minimum_was_raised_before_any_key_was_wrapped(site):
    await book("first")
    site.change_key("rotate")
    site.change_key("config", min_encryption_version=2)

    with pytest.raises(ow.Error, match="min_encryption_version"):
        await book("first")
    site.change_key("config", min_encryption_version=1)
    assert (await book("first")).mails.acts == []


async def test_plain_records_of_a_release_can_be_erased(released):
    ledger, archive = released.ledger, released.home / "archive.jsonl"
    await command("quarantine", "release", "--nothing-lost")
    assert "pruned booking" in everything_readable(ledger, archive)
    assert "undone" in everything_stored(ledger)

    for text in ("pruned booking", "undone"):
        options = ("--archive", archive, "--database-url", ledger.owner_url, "--apply")
        assert (await report("erase", text, *options))["erased"]

    after = everything_readable(ledger, archive)
    assert [text for text in ("pruned booking", ":undone", "charge undone") if text in after] == []
    await released.verify()
    await command("verify", "--archive", archive)
    async with released.shop.app:
        with pytest.raises(ow.Error, match="it was erased"):
            await released.shop.book("pruned booking")
    assert "charge pruned booking" not in released.new_acts


def test_a_changed_payload_or_another_key_opens_nothing():
    ours, theirs = (Payloads({"v1": bytes([n]) * 32}) for n in (1, 2))
    first, second = (ours.encode({"to": "ada"}) for _ in range(2))

    assert first != second and ours.decode(first) == {"to": "ada"}
    for payloads, payload in ((theirs, first), (ours, first[:30] + second[30:]), (ours, b"v2:")):
        with pytest.raises(ValueError, match="its key"):
            payloads.decode(payload)
