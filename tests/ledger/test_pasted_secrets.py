"""A secret that is given where its path belongs is refused, and shown nowhere."""

import base64
import json
import logging
import socket
import traceback

import pytest
from support import forked

import onceward as ow
from onceward import _settings as settings

SECRET = "5e" * 32
FILE = json.dumps({"format": 1, "keys": {"1": SECRET}})
PASTED = {
    "json": FILE,
    "indented json": json.dumps(json.loads(FILE), indent=2),
    "quoted json": f"'{FILE}'",
    "json that a shell has unquoted": FILE.replace('"', ""),
    "a line of it": f'"1": "{SECRET}"',
    "bare": SECRET,
    "bare with a line break": SECRET.upper() + "\n",
    "base64 of the file": base64.b64encode(FILE.encode()).decode(),
    "base64 of the key": base64.b64encode(b"\xff\x5e" * 16).decode(),
    "pem": f"-----BEGIN PRIVATE KEY----- {SECRET}/x -----END PRIVATE KEY-----",
    "vault token": "hvs." + SECRET[:24],
    "database url": f"postgresql://shop:{SECRET[:12]}@localhost/shop",
}
READERS = {
    "ONCEWARD_KEY_FILE": settings.key_path,
    "ONCEWARD_OPERATOR_FILE": settings.operator_path,
    "ONCEWARD_HOME": settings.home,
    "VAULT_CLIENT_KEY": settings.vault,
    "VAULT_CLIENT_CERT": settings.vault,
}


def with_locals(error):
    shown = traceback.TracebackException.from_exception(error, capture_locals=True)
    shown.stack[:] = [frame for frame in shown.stack if frame.filename != __file__]
    return "".join(shown.format())


@pytest.mark.parametrize("value", PASTED.values(), ids=PASTED)
def test_no_setting_takes_a_secret_for_a_path(monkeypatch, value):
    monkeypatch.setenv("ONCEWARD_VAULT_KEY", "transit/onceward")
    monkeypatch.setenv("VAULT_ADDR", "https://127.0.0.1:1")
    for variable, read in READERS.items():
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            with pytest.raises(ow.Misconfigured, match=f"^{variable} takes a path") as caught:
                read()
        shown = with_locals(caught.value)
        assert value.strip()[-20:] not in shown
        assert SECRET[:12] not in shown.lower()


@pytest.mark.parametrize(
    "path", ["keys.json", "~/a b/keys", f"/volumes/{SECRET}/keys.json", f"/run/{SECRET}", "a{1}/k"]
)
def test_odd_paths_are_still_paths(monkeypatch, path):
    monkeypatch.setenv("ONCEWARD_KEY_FILE", path)
    assert str(settings.key_path()).endswith(path.removeprefix("~"))


@pytest.mark.parametrize("value", [FILE, SECRET], ids=["json", "bare"])
def test_a_pasted_key_reaches_no_error_log_output_or_file_name(
    ledger, monkeypatch, tmp_path, caplog, value
):
    caplog.set_level(logging.DEBUG)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONCEWARD_KEY_FILE", value)
    with pytest.raises(ow.Misconfigured, match="takes a path") as caught, ow.App("shop"):
        pass
    shown = [with_locals(caught.value), caplog.text]
    for command in ("doctor", "doctor --json", "keys new", "keys rotate", "verify", "holds"):
        done = forked.run(command.split())
        assert done.returncode != 0
        assert "ONCEWARD_KEY_FILE takes a path" in done.stdout + done.stderr
        shown += [done.stdout, done.stderr]
    assert SECRET[:12] not in "".join([*shown, *map(str, tmp_path.rglob("*"))])


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://shop:{}@127.0.0.1:{port}/shop",
        "postgresql+psycopg://shop:{}@127.0.0.1:{port}/shop?sslmode=disable",
        " postgresql://shop:{}@127.0.0.1:{port}/shop",
        "postgresql://shop:{}%zz@127.0.0.1:{port}/shop",
        "postgresql://shop:x@{}@127.0.0.1:{port}/shop",
        "postgresql://shop:{}/x@127.0.0.1:{port}/shop",
        "postgresql://shop:{}@[::1/shop",
        "host=127.0.0.1 port={port} password=x {}",
    ],
)
def test_no_error_quotes_the_password_of_a_database_url(ledger, caplog, url):
    caplog.set_level(logging.DEBUG)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = url.format("hunter2", port=closed.getsockname()[1])
        with pytest.raises(ow.Error) as caught, ow.App("shop", database_url=url):
            pass
        shown = ["".join(traceback.format_exception(caught.value)), caplog.text]
        for command in ("doctor", "migrate"):
            done = forked.run([command, "--database-url", url])
            assert done.returncode != 0
            shown += [done.stdout, done.stderr]
    assert "hunter2" not in "".join(shown)
