"""Standard Webhooks from a real `onceward relay`, checked by the standard's own verifier."""

import contextlib
import socket
import subprocess
import sys

import pytest
from standardwebhooks import Webhook, WebhookVerificationError
from support import hooks
from support.receiver import TOKEN, receiving  # noqa: F401
from support.waiting import reaches, until

PAID = {"type": "order.paid", "data": {"name": "Zo\u00eb\n", "cents": 2**70}}


def relay(url, *options):
    return [sys.executable, "-m", "onceward", "relay", "partner", "--webhook", url, *options]


@contextlib.contextmanager
def relaying(ledger, url, *options):
    line = relay(url, "--secret-env", "HOOK_STANDARD", *options)
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(line, env=ledger.env | hooks.SECRETS, **output) as process:
        try:
            yield
            process.terminate()
            told = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 0 and TOKEN not in told, told


async def test_a_message_is_signed_and_tried_until_a_2xx(app, ledger, receiver):
    receiver.replies += ["hang_up", "500 Oops", "429 Slow\r\nRetry-After: 3", "endless"]
    id = await app.send("partner", PAID, key="7")

    with relaying(ledger, receiver.url, "--secret-env", "HOOK_OLD"):
        assert (await reaches(app, id, "done", "delivered")).state == "done"
        later = [await app.send("partner", n, ordered=True) for n in range(4)]
        await reaches(app, later[-1], "done")

    assert receiver.ids == [id] * 4 + later
    for target, headers, body, _ in receiver.requests[:4]:
        assert (target, headers["content-type"]) == (f"/in?key={TOKEN}", "application/json")
        for secret in hooks.STANDARD, hooks.OLD_STANDARD:
            assert Webhook(secret).verify(body, headers) == PAID
        with pytest.raises(WebhookVerificationError):
            Webhook(b"another secret").verify(body, headers)
    limited, last = receiver.requests[2:4]
    assert last.at - limited.at >= 3
    assert int(last.headers["webhook-timestamp"]) > int(limited.headers["webhook-timestamp"])


@pytest.mark.slow
async def test_a_redirect_is_not_followed_and_ends_in_a_hold(app, ledger, receiver):
    receiver.replies += ["307 Moved\r\nLocation: /elsewhere"] * 2 + ["410 Gone\r\nRetry-After: 1"]
    moved = await app.send("partner", PAID)

    with relaying(ledger, receiver.url, "--tries", "2"):
        assert "redirect" in (await reaches(app, moved, "held")).cause
        gone = await app.send("partner", PAID)
        assert "410" in (await reaches(app, gone, "held")).cause
        await app.resolve(moved, happened=False, by="Operator")
        await reaches(app, moved, "done")

    assert receiver.ids == [moved, moved, gone, moved]
    assert {request.target for request in receiver.requests} == {f"/in?key={TOKEN}"}


@pytest.mark.slow
async def test_a_relay_that_waits_for_its_receiver_stops_and_loses_nothing(app, ledger, receiver):
    receiver.replies.append("503 Away\r\nRetry-After: 3000")
    id = await app.send("partner", PAID)
    with relaying(ledger, receiver.url):
        await until(lambda: ledger.sql("SELECT 1 FROM onceward.log WHERE route_status = 'failed'"))
        await until(lambda: ledger.sql("SELECT 1 FROM onceward.streams WHERE owner IS NOT NULL"))
    assert receiver.ids == [id]

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/{TOKEN}"
        with relaying(ledger, url, "--tries", "2"):
            cause = (await reaches(app, id, "held")).cause

    assert "no reply" in cause and TOKEN not in cause


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        ("http://127.0.0.1:1", [], "--secret-env"),
        ("http://127.0.0.1:1", ["--secret-env", hooks.STANDARD], "never the secret itself"),
        (f"ftp://127.0.0.1/{TOKEN}", ["--secret-env", "HOOK_OLD"], "URL"),
    ],
    ids=["no secret", "secret as a name", "URL"],
)
def test_bad_options_are_refused_at_the_start(ledger, url, options, cause):
    env = ledger.env | hooks.SECRETS
    done = subprocess.run(relay(url, *options), env=env, capture_output=True, text=True, timeout=60)

    assert done.returncode and cause in " ".join(done.stderr.split())
    assert TOKEN not in done.stderr and hooks.STANDARD not in done.stderr
