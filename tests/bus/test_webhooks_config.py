"""The file of webhook sources, as people write it."""

import pytest
from support import hooks

import onceward as ow
from onceward._bus.webhooks.config import load

STRIPE = '[sources.pay]\nscheme = "stripe"\ndestination = "events"\nsecret_env = "HOOK_STRIPE"\n'
GITHUB = STRIPE.replace('"stripe"', '"github"')


def test_a_file_and_secrets_saved_on_windows_are_the_same(tmp_path, monkeypatch):
    path = hooks.configure(tmp_path, monkeypatch)
    clean = load(path)
    path.write_bytes(hooks.SOURCES.replace("\n", "\r\n").encode("utf-8-sig"))
    for name, secret in hooks.SECRETS.items():
        monkeypatch.setenv(name, f"\ufeff{secret}\r\n")

    assert load(path) == clean
    assert [len(source.keys) for source in clean.values()] == [2, 1, 1, 1]
    assert "secret" not in repr(clean).lower()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", r"table \[sources.NAME\]"),
        (STRIPE.replace("sources", "source"), "'source' means nothing"),
        (STRIPE + "tolerance = five", r"not valid TOML.*line 5"),
        (STRIPE + STRIPE, r"not valid TOML.*line 5"),
        ("a = " + "[" * 5000, "nested deeper"),
        ("a" + ".a" * 100_000 + "=1", "line 1: a dotted name is past the limit"),
        ("a=" + ("{" + "a." * 15 + "a=") * 78 + "1" + "}" * 78, "nested deeper"),
        ("#" * (2 << 20), "larger than the limit"),
        (STRIPE.replace("pay", '"a/b"'), "letters, digits"),
        (STRIPE.replace('"stripe"', '["Stripe"]'), r"\[sources.pay\]: scheme must be one of"),
        (STRIPE.replace('destination = "events"', ""), "destination must"),
        (STRIPE.replace('"events"', '"a:b"'), "name of a destination"),
        (STRIPE.replace('"HOOK_STRIPE"', "[]"), "secret_env must list"),
        (STRIPE.replace("HOOK_STRIPE", "HOOK_UNSET"), "HOOK_UNSET is not set"),
        (STRIPE.replace("HOOK_STRIPE", hooks.STRIPE), "never the secret itself"),
        (STRIPE + f'secret = "{hooks.STRIPE}"', "no setting 'secret'"),
        (STRIPE + "tolerance = 0", "tolerance must"),
        (STRIPE + "tolerance = nan", "tolerance must"),
        (STRIPE + STRIPE.replace("pay", "too"), r"\[sources.too\]: It shares a secret with pay"),
        (GITHUB, "events must list"),
        (GITHUB + 'events = ["*"]', "events takes names"),
        (GITHUB + "tolerance = 5", "no setting 'tolerance'"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_gets_its_place_and_cause(tmp_path, monkeypatch, text, cause):
    path = hooks.configure(tmp_path, monkeypatch, text)

    with pytest.raises(ow.Misconfigured, match=cause) as error:
        load(path)

    assert str(path) in str(error.value) and hooks.STRIPE not in str(error.value)


@pytest.mark.parametrize(
    ("variable", "secret", "cause"),
    [
        *((name, blank, "is empty") for name in hooks.SECRETS for blank in ("", " \n")),
        ("HOOK_OLD", "whsec_", "is empty"),
        ("HOOK_OLD", "whsec_====", "is empty"),
        ("HOOK_STRIPE", "whsec_", "is empty"),
        ("HOOK_OLD", "whsec_not base64!", "is not base64"),
        ("HOOK_STRIPE", "sk_test_anApiKey", "does not start with whsec_"),
        ("HOOK_GITHUB", "caf\udce9", "is not UTF-8"),
    ],
)
def test_an_unusable_secret_is_refused(tmp_path, monkeypatch, variable, secret, cause):
    path = hooks.configure(tmp_path, monkeypatch)
    monkeypatch.setenv(variable, secret)

    with pytest.raises(ow.Misconfigured, match=f"The secret in {variable} {cause}"):
        load(path)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    path = tmp_path / "webhooks.toml"
    with pytest.raises(ow.Misconfigured, match="cannot be read: No such file"):
        load(path)

    path.write_text(STRIPE, "utf-16")
    with pytest.raises(ow.Misconfigured, match="not UTF-8"):
        load(path)
