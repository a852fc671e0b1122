"""Who gets into the console, and what they may do there."""

import json
import re
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support.certificates import certificate
from support.console import console as console
from support.console import visiting
from support.site import add_producer, operating, serving

from onceward import _settings
from onceward._core.errors import Invalid, Misconfigured
from onceward._web.console import frame, operators, pages, sessions

ROUTES = [
    (method, route.path)
    for page in pages.PAGES
    for route in page.routes.routes
    for method in route.methods
]
POSTS = [path for method, path in ROUTES if method == "POST"]


def command(*words):
    return subprocess.run(
        [sys.executable, "-m", "onceward", "operators", *words], capture_output=True, text=True
    )


def sent_to_sign_in(reply):
    return reply.status_code == 303 and reply.headers["location"].startswith("/console/sign-in")


async def test_nobody_gets_in_without_an_operators_password(console, ledger, tmp_path):
    stranger = await console.stranger()
    assert "onceward operators add NAME" in (await stranger.get("/", follow_redirects=True)).text
    assert len(POSTS) > 1 and ("GET", "/") in ROUTES
    for method, path in ROUTES:
        assert sent_to_sign_in(await stranger.request(method, path)), path

    password = console.add("ada")
    with operating(ledger) as host:
        credential = add_producer(host, tmp_path / "agent.json", "agent").read_text()
    keys = re.findall("[0-9a-f]{64}", credential + ledger.key_file.read_text())
    stored = operators.load(_settings.operator_path())["ada"].sha256
    wrong = [("agent", keys[0]), ("ada", keys[-1]), ("ada", stored), ("ada", ""), ("bo", password)]
    for name, secret in wrong:
        reply = await stranger.sign_in(name, secret)
        assert reply.status_code == 403 and "do not match" in reply.text
    assert not stranger.cookies

    reply = await stranger.sign_in(" Ada ", f"{password}\r\n", next="/console/workflows?app=x")
    assert reply.headers["location"] == "/console/workflows?app=x"
    cookie = reply.headers["set-cookie"]
    assert all(part in cookie for part in ("HttpOnly", "SameSite=lax", "Path=/console"))
    page = await stranger.get("/workflows")
    assert ">ada<" in page.text and page.headers["cache-control"] == "no-store"
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "console" not in (await stranger.get(f"{console.origin}/openapi.json")).text

    copy = await console.stranger(cookies=dict(stranger.cookies))
    assert (await copy.get("/workflows")).status_code == 200
    assert "Sign in" in (await stranger.submit("/sign-out")).text
    assert sent_to_sign_in(await copy.get("/workflows"))


async def test_a_change_of_role_or_a_removal_reaches_a_live_session(console):
    ada, path = await console.client("ada"), _settings.operator_path()
    assert "is not paused" in (await ada.submit("/resume", app="shop", tool="mail")).text

    operators.add(path, "ada", "viewer")
    for post in POSTS:
        reply = await ada.submit(post)
        assert reply.status_code == 403 and "A viewer cannot" in reply.text
    assert (await ada.get("/overview")).status_code == 200

    path.chmod(0o666)
    refused = await ada.get("/overview")
    assert refused.status_code == 503 and str(path) not in refused.text
    path.chmod(0o600)

    operators.remove(path, "ada")
    operators.add(path, "ada", "operator")  # with a new password, so the old session is over
    assert sent_to_sign_in(await ada.get("/overview"))


async def test_only_the_consoles_own_forms_are_taken(console):
    ada, other = await console.client("ada"), await console.client("bo")
    for post in POSTS:
        for fields in ({}, {"csrf": other.csrf}, {"csrf": "é"}):
            reply = await ada.post(post, data=fields)
            assert reply.status_code == 403 and "not from this session" in reply.text

    form = {"csrf": ada.csrf, "name": "ada", "password": console.add("ada")}
    foreign = [("Origin", "http://127.0.0.1:1"), ("Origin", "null")]
    foreign += [("Sec-Fetch-Site", "cross-site"), ("Sec-Fetch-Site", "same-site")]
    for post in ("/resume", "/sign-in", "/sign-out"):
        for header in foreign:
            assert (await ada.post(post, data=form, headers=[header])).status_code == 403
    assert (await ada.post("/resume", data=form, headers={"Origin": console.origin})).is_redirect

    hosts = {"rebound.example": 421, "127.0.0.1.example": 421, "[": 421}
    for host, status in (hosts | {"localhost:9000": 200, "[::1]:80": 200}).items():
        assert (await ada.get("/sign-in", headers={"Host": host})).status_code == status

    async def chunks():
        yield b"name=" + b"x" * 20_000

    assert (await ada.post("/sign-in", content=chunks())).status_code == 413
    for body in (b"csrf=\xff", b"csrf=%ff", b"a=1&" * 3000):
        assert (await ada.post("/resume", content=body)).status_code == 400
    for path, status in {
        "/nowhere": 404,
        "/overview?period=7": 400,
        "/workflows?state=odd": 400,
        "/workflows?app=%00": 400,
        "/workflows?before=1&stream=%00": 400,
        f"/workflows?before={10**17}": 200,
        "/workflows?before=0": 200,
        "/workflow": 400,
        "/workflow?id=%00": 400,
        "/workflow?id=x&page=0": 400,
        "/workflow?id=x": 404,
    }.items():
        assert (await ada.get(path)).status_code == status, path

    for _ in range(sessions.MOST_FAILURES):
        assert (await other.sign_in("bo", "guess")).status_code == 403
    assert (await other.sign_in("bo", console.add("bo"))).status_code == 429
    assert (await ada.get("/overview")).status_code == 200


async def test_under_tls_or_a_proxy_the_cookie_is_secure(ledger, tmp_path):
    cert, key = certificate(tmp_path, "site")
    with serving(ledger, "--tls-cert", cert, "--tls-key", key) as server:
        async with visiting(server.url) as site:
            client = await site.stranger(verify=ssl.create_default_context(cafile=cert))
            form = {"name": "ada", "password": (password := site.add("ada"))}
            assert "; Secure" in (await client.sign_in("ada", password)).headers["set-cookie"]
    with serving(ledger, "--behind-proxy", "127.0.0.1") as server:
        headers = {"Host": "ops.example", "Origin": "https://ops.example"}
        url = f"{server.url}/console/sign-in"
        reply = httpx.post(url, data=form, headers=headers, trust_env=False)
        assert re.match("__Secure-.*; Secure", reply.headers["set-cookie"])


@pytest.mark.parametrize(
    "to",
    [
        *("https://other.example/console/", "//other.example", "/\\other.example", "/consoles"),
        *("/console/../v1", "/console/%2e%2e/", "/console/\r\nX: y", "/console/?a=\n", "", None),
    ],
)
def test_a_redirect_never_leaves_the_console(to):
    assert frame.redirect(to).headers["location"] == "/console/"


def test_sessions_and_refusals_end_in_time(tmp_path):
    path, now = tmp_path / "operators.json", [0.0]
    password, live = operators.add(path, "ada", "viewer"), sessions.Sessions(path, lambda: now[0])
    first, *rest = [live.begin("ada", password, "a") for _ in range(sessions.MOST_OF_ONE + 1)]
    assert not live.find(first.token) and all(live.find(one.token) for one in rest)
    for _ in range(sessions.MOST_FAILURES):
        live.begin("ada", "guess", "a")
    with pytest.raises(sessions.Throttled):
        live.begin("ada", password, "a")
    assert live.begin("ada", password, "b")
    now[0] += sessions.WINDOW
    assert live.begin("ada", password, "a")
    now[0] = sessions.LIFETIME
    assert not live.find(rest[-1].token)


def test_the_commands_keep_only_a_hash_in_a_private_file():
    password = json.loads(command("add", "ada", "--json").stdout)["password"]
    assert "keeps their password" in command("add", "ada", "--role", "viewer").stdout
    path = _settings.operator_path()
    assert password not in path.read_text() and path.stat().st_mode & 0o777 == 0o600
    assert operators.identify(path, "ada", password).role == "viewer"
    assert json.loads(command("list", "--json").stdout) == [
        {"name": "ada", "role": "viewer", "apps": [], "tenants": []}
    ]
    assert command("remove", "ada").returncode == 0
    gone = command("remove", "ada")
    assert gone.returncode == 1 and "nobody named 'ada'" in gone.stderr


def test_the_file_survives_racing_writers_editors_and_bad_names(tmp_path):
    path = tmp_path / "new" / "operators.json"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: operators.add(path, f"p{n}", "viewer"), range(8)))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    for name in ("", "a b", "ada\n", "<b>", "x" * 101, "P1"):
        with pytest.raises(Invalid):
            operators.add(path, name, "viewer")
    assert len(operators.load(path)) == 8

    path.write_bytes(broken := path.read_bytes().replace(b"viewer", b"root", 1))
    with pytest.raises(Misconfigured, match=r"operators\.0\.role"):
        operators.add(path, "ada", "viewer")
    assert path.read_bytes() == broken
