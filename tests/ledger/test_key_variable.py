"""The key in ONCEWARD_KEY, and how its users make and rotate one."""

import base64
import json
import os
import traceback

import psutil
import pytest
from support.commands import refusal, report, run
from support.doctor import doctor
from support.shop import Provider, tool

import onceward as ow
from onceward import _settings as settings
from onceward._ledger import keys
from onceward._mcp.config.identity import Program

ONE, TWO = "5e" * 32, "1234" * 16
DOCUMENT = {"format": 1, "keys": {"1": ONE, "2": TWO}}
FILE = json.dumps(DOCUMENT, indent=2) + "\n"

SPELLINGS = {
    "the file": FILE,
    "from Windows": "\ufeff" + FILE.replace("\n", "\r\n"),
    "one line": json.dumps(DOCUMENT),
    "quotes that --env-file keeps": f"'{json.dumps(DOCUMENT)}'",
    "a JSON string": json.dumps(FILE),
    "quotes that a shell took": json.dumps(DOCUMENT).replace('"', ""),
    "with its name": f"ONCEWARD_KEY={json.dumps(DOCUMENT)}",
    "base64": base64.b64encode(FILE.encode()).decode(),
    "base64 in lines": base64.encodebytes(FILE.encode()).decode(),
    "base64 from PowerShell": base64.b64encode(FILE.encode("utf-16")).decode(),
}
MISTAKES = {
    "a path": f"/run/secrets/{ONE[:20]}",
    "a passphrase": f"correct horse {ONE[:20]}",
    "the first line": "{",
    "cut short": FILE[:90],
    "a short key": ONE[:-2],
    "two bare keys": f"{ONE},{TWO}",
    "a version twice": FILE.replace('"2"', '"1"'),
    "not text": f"\udcff{ONE}",
}


@pytest.fixture
def variable(ledger, monkeypatch):
    """Puts the ledger's key in the variable, and leaves no file."""
    monkeypatch.delenv("ONCEWARD_KEY_FILE")
    monkeypatch.setenv("ONCEWARD_KEY", json.dumps({"format": 1, "keys": {"1": ONE}}))
    ledger.key_file.unlink()


async def charge(bank, order, **options):
    async with ow.App("shop", **options) as app:
        return await tool(app, "charge", bank)(order)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_contents_load_however_they_were_passed_on(spelling, monkeypatch):
    monkeypatch.setenv("ONCEWARD_KEY", SPELLINGS[spelling])
    assert keys.load(settings.key_source()) == {1: bytes.fromhex(ONE), 2: bytes.fromhex(TWO)}


@pytest.mark.parametrize("text", [ONE, f'"{ONE.upper()}"\n', TWO])
def test_a_bare_key_is_version_1(text, monkeypatch):
    monkeypatch.setenv("ONCEWARD_KEY", text)
    assert keys.load(settings.key_source()) == {1: bytes.fromhex(text.strip('"\n'))}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_anything_else_is_refused_and_not_shown(mistake, monkeypatch):
    monkeypatch.setenv("ONCEWARD_KEY", MISTAKES[mistake])

    with pytest.raises(ow.Misconfigured, match="ONCEWARD_KEY is malformed") as refused:
        keys.load(source := settings.key_source())

    assert ONE[:16] not in "".join(traceback.format_exception(refused.value)) + repr(source)
    assert refused.value.__context__ is None


async def test_both_settings_at_once_are_refused(ledger, monkeypatch):
    monkeypatch.setenv("ONCEWARD_KEY", ONE)
    with pytest.raises(ow.Misconfigured, match="Both ONCEWARD_KEY and ONCEWARD_KEY_FILE"):
        await charge(Provider(), "7")


async def test_a_key_is_made_used_and_rotated_with_no_file(variable, monkeypatch):
    bank, first = Provider(), (await run("keys", "new", "--print")).stdout
    monkeypatch.setenv("ONCEWARD_KEY", first)
    await charge(bank, "7")

    assert "keys rotate --print" in await refusal("keys", "rotate")
    assert "keys new --print" in await refusal("keys", "new")
    second = await report("keys", "rotate", "--print")
    monkeypatch.setenv("ONCEWARD_KEY", second["key"])

    assert second["version"] == 2
    assert await charge(bank, "7") == {"receipt": 1}
    assert len(bank.requests) == 1
    assert not settings.key_path().exists()
    monkeypatch.setenv("ONCEWARD_KEY", first)
    with pytest.raises(ow.Misconfigured, match="ONCEWARD_KEY lacks version 2"):
        await charge(bank, "8")


async def test_doctor_names_the_variable_and_never_its_value(ledger, variable, monkeypatch):
    await charge(Provider(), "7")
    right = await doctor(ledger.url)
    monkeypatch.setenv("ONCEWARD_KEY", TWO)
    wrong = await doctor(ledger.url)

    assert "The ledger accepts ONCEWARD_KEY," in right.one("keys", "ok")
    assert "ONCEWARD_KEY is the wrong key" in wrong.one("keys", "fault")
    shown = json.dumps([right.findings, wrong.findings])
    assert ONE[:16] not in shown and TWO[:16] not in shown


async def test_neither_the_embedded_database_nor_an_mcp_server_is_given_it(monkeypatch):
    monkeypatch.setenv("ONCEWARD_KEY", ONE)
    async with ow.App("shop", embedded=True) as app:
        await tool(app, "charge", Provider())("7")
        pid = (settings.home() / "postgres/data/postmaster.pid").read_text().split()[0]
        server = psutil.Process(int(pid))
        keeper = server.parent().environ()

    assert keeper["ONCEWARD_HOME"] == os.environ["ONCEWARD_HOME"]
    assert ONE not in json.dumps([keeper, Program.inheriting(["server"]).env])
    assert not settings.key_path().exists()
