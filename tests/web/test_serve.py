"""`onceward serve` as a process: its options, TLS, rates, outages and stopping."""

import asyncio
import contextlib
import json
import socket
import ssl
import subprocess
import sys
import uuid

import httpx
import pytest
import uvicorn
from support.certificates import certificate
from support.shared_site import envelope, outcome, plain_http
from support.site import add_producer, operating, serving
from support.waiting import until
from typer.testing import CliRunner

import onceward as ow
from onceward._cli import cli
from onceward._core.messaging import wire
from onceward._web.api import endpoints, running, site
from onceward.client import Client


def admitted(ledger, folder, name="east"):
    with operating(ledger) as host:
        file = add_producer(host, folder / name, name, ["billing"], ["billing"])
    return file, wire.Credential.read(file.read_bytes())


async def test_tls_checks_both_ends(ledger, tmp_path):
    file, _ = admitted(ledger, tmp_path)
    own, agent, stranger = (certificate(tmp_path, name) for name in ("site", "agent", "stranger"))

    async def send(url, trusted, shown):
        tls = ssl.create_default_context(cafile=trusted[0])
        if shown:
            tls.load_cert_chain(*shown)
        async with Client(url, file, tls=tls, patience=0) as client:
            return await client.send("billing", 1, key="7")

    options = ("--tls-cert", own[0], "--tls-key", own[1], "--tls-client-ca", agent[0])
    with serving(ledger, *options) as server:
        plain = server.url.replace("https:", "http:")
        with pytest.raises(ow.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            await send(server.url, stranger, agent)
        for url, shown in ((server.url, None), (server.url, stranger), (plain, agent)):
            with pytest.raises(ow.Unavailable):
                await send(url, own, shown)
        assert not ledger.sql("SELECT FROM onceward.log WHERE route_status = 'sent'")

        assert (await send(server.url, own, agent)).id.startswith("msg-")


def test_unsafe_or_wrong_options_are_refused_before_anything_starts(tmp_path):
    (cert, key), (_, other_key) = certificate(tmp_path, "site"), certificate(tmp_path, "other")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, cause in [
            (["--host", "0.0.0.0"], "not a loopback address"),
            (["--host", "0"], "not a loopback address"),
            (["--port", taken.getsockname()[1]], "already in use"),
            (["--behind-proxy", "yes"], "address or network"),
            (["--tls-key", key], "need --tls-cert"),
            (["--tls-cert", tmp_path / "none.pem"], "none.pem"),
            (["--tls-cert", cert, "--tls-key", other_key], "other.key"),
            (["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", key], "the client CA"),
        ]:
            error = CliRunner().invoke(cli, ["serve", *map(str, options)]).exception
            assert isinstance(error, ow.Error) and cause in str(error), options


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)

    assert " 'fastapi>=" in str(CliRunner().invoke(cli, ["serve"]).exception)


async def test_a_producer_past_its_rate_is_told_when_to_come_back(ledger, tmp_path):
    file, east = admitted(ledger, tmp_path)
    with serving(ledger, "--rate", 1) as server:
        async with plain_http(server.url) as http, Client(server.url, file) as client:

            async def refusal():
                message = east.seal(envelope(east, "billing", uuid.uuid4().hex))
                response = await http.post("/v1/messages", content=wire.dump(message))
                return response.is_error and response

            limited = await until(refusal)

            assert outcome(limited) == (429, "rate_limited") and "east is past" in limited.text
            assert limited.headers["Retry-After"] == "1"
            assert await client.send("billing", 1, key="once it has waited")


async def test_a_peer_that_falls_silent_is_dropped(ledger, monkeypatch):
    monkeypatch.setattr(running, "HEAD_TIMEOUT", 0.3)
    monkeypatch.setattr(site, "BODY_TIMEOUT", 0.1)
    head = b"POST /v1/messages HTTP/1.1\r\nHost: site\r\nContent-Length: 2\r\n\r\n"

    async def answer_to(sent):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        with contextlib.closing(writer):
            writer.write(sent)
            return await reader.read()

    with operating(ledger) as host, running.bound("127.0.0.1", 0, protected=False) as listener:
        routes = endpoints.build(site.Site(host, 1))
        options = {"lifespan": "off", "log_config": None, "timeout_keep_alive": 600}
        server = uvicorn.Server(uvicorn.Config(routes, http=running.Connection, **options))
        task = asyncio.create_task(server.serve([listener]))
        answers = await asyncio.gather(*map(answer_to, (b"", head[:9], head, head + b"{}POST")))
        server.should_exit = True
        await task

    assert [answer[9:12] for answer in answers] == [b"", b"", b"408", b"400"]


async def test_it_rides_out_the_database_and_finishes_its_work_on_sigterm(private_ledger, tmp_path):
    ledger = private_ledger
    file, east = admitted(ledger, tmp_path)
    body = wire.dump(east.seal(envelope(east, "billing", "7")))
    with serving(ledger) as server:
        async with plain_http(server.url) as http, Client(server.url, file, patience=60) as client:
            ledger.cluster.kill()
            away = await http.post("/v1/messages", content=body)
            assert outcome(away) == (503, "unavailable") and "Retry-After" in away.headers
            assert str(ledger.cluster.socket_path.parent) not in away.text

            sending = asyncio.create_task(client.send("billing", None, key="7"))
            await asyncio.to_thread(ledger.cluster.start)
            receipt = await sending

        address = "127.0.0.1", httpx.URL(server.url).port
        reader, writer = await asyncio.open_connection(*address)
        head = "POST /v1/messages HTTP/1.1\r\nHost: site\r\nExpect: 100-continue\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode())
        assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
        server.terminate()

        def closed():
            with socket.socket() as probe:
                return probe.connect_ex(address) != 0

        await until(closed)
        writer.write(body)
        answer = wire.parse((await reader.read()).partition(b"\r\n\r\n")[2])
        writer.close()

        assert json.loads(answer.payload) == {"id": receipt.id}
        assert server.wait(30) == 0


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_api_passes_schemathesis(ledger, tmp_path):
    options = ["--checks", "all", "--seed", "1", "--max-examples", "30", "--max-redirects", "0"]
    options += ["--generation-database", "none", "--suppress-health-check", "too_slow"]
    with serving(ledger) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        env = ledger.env | {"NO_PROXY": "*", "no_proxy": "*"}
        done = subprocess.run(
            [*command, *options], cwd=tmp_path, env=env, capture_output=True, text=True
        )

    assert done.returncode == 0 and "Tested: 12" in done.stdout, done.stdout + done.stderr
    assert ledger.sql("SELECT count(*) > 0 FROM onceward.arrivals") == [(True,)]
