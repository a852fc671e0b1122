import asyncio
import itertools
import socket
import time
from email.utils import formatdate
from types import SimpleNamespace

import httpx
import pytest
from support.proxy import LOSSES, Proxy
from support.scripted_http import howto, ledger_text, once, serving

import onceward as ow
from onceward._app.scope import scope
from onceward.connectors._attempts import Writes
from onceward.connectors._exchange import Unknown
from onceward.connectors.http import HTTP, AsyncHTTP

SECRET = "hush-hush-0123456789"
_numbers = itertools.count(1)


@pytest.fixture
def service():
    """Gives the answers that it was told to. After those it charges, once for each key."""
    state = SimpleNamespace(answers=[], requests=[], times=[], charges={})

    def answer(request):
        state.requests.append(request)
        state.times.append(time.time())
        if state.answers:
            return state.answers.pop(0)
        key = request.headers["idempotency-key"]
        return 201, state.charges.setdefault(key, {"id": len(state.charges)})

    with serving(answer) as state.port:
        state.url = f"http://127.0.0.1:{state.port}"
        yield state


@pytest.fixture
def closed_url():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def client(url, kind=httpx.Client, **options):
    return kind(base_url=url, trust_env=False, verify=False, **options)


def attempt(work):
    """What the work returns or raises, as a tool's attempt."""
    token = scope.set(ow.Attempt("the-id", next(_numbers), None))
    try:
        return work()
    except Exception as error:
        return error
    finally:
        scope.reset(token)


def post(http, url="/charges", **options):
    return attempt(lambda: http.request("POST", url, **options))


def test_a_status_proves_only_what_http_says(service):
    http, read = HTTP(client(service.url)), {}
    for status in (200, 201, 202, 204, 207, *range(300, 309), *range(400, 432), *range(500, 512)):
        service.answers = [(status, None)]
        got = post(http)
        kinds = (ow.Refused, ow.NotSent, Unknown)
        read[status] = next((kind for kind in kinds if isinstance(got, kind)), got)

    assert {status: kind for status, kind in read.items() if kind is not Unknown} == {
        **dict.fromkeys((200, 201, 204)),
        202: ow.PENDING,
        **dict.fromkeys((401, 412), ow.Refused),
        **dict.fromkeys((421, 425), ow.NotSent),
    }


def test_named_statuses_prove_more_but_a_read_is_never_a_stored_refusal(service):
    named = {"confirmed": {303}, "refused": {400}, "stored": {402}, "not_sent": {503}}
    http = HTTP(client(service.url), reason=lambda reply: reply.json()["why"], **named)
    service.answers = [(303, None, {"Location": "/7"}), (400, None), (402, {"why": "broke"})]
    service.answers += [(503, None), (402, None)]

    assert post(http, read=lambda reply: reply.headers["location"]) == "/7"
    assert post(http).stored is False
    declined = post(http)
    assert (declined.stored, declined.reason) == (True, "a POST to 127.0.0.1 got 402: broke")
    assert isinstance(post(http), ow.NotSent)
    assert attempt(lambda: http.request("GET", "/")).stored is False


@pytest.mark.parametrize(
    "error",
    [k for k in vars(httpx).values() if isinstance(k, type) and issubclass(k, httpx.RequestError)],
)
def test_only_three_transport_errors_mean_not_sent(error, service):
    def fail(request):
        raise error(SECRET)

    got = post(HTTP(client(service.url, transport=httpx.MockTransport(fail))))

    never_left = error in (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
    assert type(got) is (ow.NotSent if never_left else Unknown)
    assert SECRET not in str(got)


def test_a_closed_port_is_not_sent_and_a_request_that_cannot_be_built_is_refused(closed_url):
    http = HTTP(client(closed_url))
    assert type(post(http)) is ow.NotSent
    assert type(post(http, json=object())) is ow.Refused
    assert type(post(HTTP(client("")), "/no/host")) is ow.Refused


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({}, {"Idempotency-Key": "the-id"}),
        ({"quoted": True}, {"Idempotency-Key": '"the-id"'}),
        ({"key_header": "X-Request-Key"}, {"X-Request-Key": "the-id"}),
        ({"key_header": None}, {}),
    ],
)
def test_the_key_header(service, options, sent):
    post(HTTP(client(service.url), **options))
    assert {n: v for n, v in service.requests[0].headers.items() if "Key" in n} == sent


def test_a_redirect_is_not_followed_whatever_the_client_says(service):
    service.answers = [(307, None, {"Location": "/elsewhere"})]
    assert type(post(HTTP(client(service.url, follow_redirects=True)))) is Unknown
    assert len(service.requests) == 1


class Retrying(httpx.HTTPTransport):
    def __init__(self, again):
        super().__init__(verify=False)
        self.again = again

    def handle_request(self, request):
        try:
            return super().handle_request(self.again(request, False))
        except httpx.RemoteProtocolError:
            return super().handle_request(self.again(request, True))


def test_a_retrying_transport_is_stopped_or_else_not_believed(service, closed_url):
    def sent_with(again):
        service.requests.clear()
        service.answers = [None, (401, None)]
        return type(post(HTTP(client(service.url, transport=Retrying(again))))), len(
            service.requests
        )

    def cut_off(request, is_second):
        request.url = httpx.URL(closed_url) if is_second else request.url
        return request

    assert sent_with(lambda request, _: request) == (Unknown, 1)
    assert sent_with(cut_off) == (Unknown, 1)
    assert sent_with(lambda request, _: httpx.Request("POST", request.url)) == (Unknown, 2)


@pytest.mark.parametrize("second", ["the same", "a new one", "a new one that cannot connect"])
def test_auth_in_several_steps_proves_nothing(service, closed_url, second):
    class TwoSteps(httpx.Auth):
        def auth_flow(self, request):
            yield request
            url = closed_url if "connect" in second else request.url
            yield request if second == "the same" else httpx.Request("POST", url)

    service.answers = [(500, None), (401, None)]
    assert type(post(HTTP(client(service.url, auth=TwoSteps())))) is Unknown


async def test_after_a_write_nothing_else_in_its_attempt_is_proof(app, service, closed_url):
    http, seen = AsyncHTTP(client(service.url, httpx.AsyncClient)), []
    service.answers = [(200, "a read"), (425, None)]

    @app.tool(key="order")
    async def charge(order: str) -> None:
        steps = [("GET", "/"), ("POST", "/"), ("POST", "/"), ("GET", closed_url), ("POST", "/")]
        for step in steps:  # each in a task, and so a context, of its own
            seen.extend(await asyncio.gather(http.request(*step), return_exceptions=True))

    await charge("7")

    assert [type(got) for got in seen] == [str, ow.NotSent, dict, Unknown, Unknown]
    assert [request.method for request in service.requests] == ["GET", "POST", "POST"]


def test_attempts_are_told_apart_by_identity_and_forgotten_as_they_end():
    writes, running = Writes(), ow.Attempt("the-id", 1, None)
    assert writes.claim(running)
    for _ in range(100):  # equal to it, and likely at one address
        assert writes.claim(ow.Attempt("the-id", 1, None))
    assert not writes.claim(running)
    assert len(writes._attempts) == 1


@pytest.mark.parametrize(("status", "form"), [(429, "seconds"), (429, "date"), (503, "seconds")])
async def test_retry_after_delays_the_repeat(app, service, status, form):
    http, until = HTTP(client(service.url), not_sent={429}), int(time.time()) + 2
    pause = "1" if form == "seconds" else formatdate(until, usegmt=True)
    service.answers = [(status, None, {"Retry-After": pause})]

    @app.tool(key="order", dedupes_for=3600)
    def charge(order: str) -> dict:
        return http.request("POST", "/charges")

    assert await asyncio.to_thread(charge, "7") == {"id": 0}
    first, second = service.times
    assert second >= (first + 1 if form == "seconds" else until) - 0.05


@pytest.mark.parametrize("fault", LOSSES, ids=lambda fault: fault.name)
async def test_a_loss_makes_one_charge(app, service, fault):
    async with Proxy(once(fault, "POST"), lag=0.1) as proxy:
        url = f"http://127.0.0.1:{await proxy.http(service.port)}"
        http = AsyncHTTP(client(url, httpx.AsyncClient, timeout=0.5))

        @app.tool(key="order", dedupes_for=3600)
        async def charge(order: str) -> dict:
            return await http.request("POST", "/charges")

        assert await charge("7") == {"id": 0}
    assert (proxy.exchanges[0].fault, len(service.charges)) == (fault, 1)


async def test_a_black_box_is_held_after_one_request_and_no_credential_is_stored(
    app, ledger, service
):
    service.answers = [(500, {"echo": SECRET})]
    http = AsyncHTTP(client(service.url, httpx.AsyncClient, auth=("me", SECRET)))

    @app.tool(key="order")
    async def notify(order: str) -> None:
        return await http.request("POST", f"/{SECRET}", params={"key": SECRET})

    with pytest.raises(ow.Held):
        await notify("7")

    assert len(service.requests) == 1
    assert "got 500" in ledger_text(ledger) and SECRET not in ledger_text(ledger)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"refused": 400}, "must list statuses"),
        ({"refused": ["400"]}, "must list statuses"),
        ({"refused": {429}, "not_sent": {429}}, "cannot be both"),
        ({"key_header": "Key\r\nX: y"}, "name of a header"),
        ({"client": client("", httpx.AsyncClient)}, "takes an httpx.Client"),
        ({"client": client("", auth=httpx.DigestAuth("a", "b"))}, "twice"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(ow.Invalid, match=words):
        HTTP(**{"client": client(""), **options})


async def test_the_howto(ledger, service, monkeypatch):
    monkeypatch.setenv("BILLING_URL", service.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    page = howto("http")
    async with page["app"], page["client"]:
        assert await page["charge"]("7", 900) == await page["charge"]("7", 900) == {"id": 0}
        service.answers = [None, (402, {"message": "card declined"})]
        with pytest.raises(ow.Refused, match="card declined"):
            await page["charge"]("8", 900)
    assert len(service.requests) == 3


async def test_a_lookup_that_posts_has_no_key_and_proves_no_refusal(app, service):
    http = HTTP(client(service.url), stored={402})

    @app.tool(key="order")
    def charge(order: str) -> dict:
        return http.request("POST", "/charges")

    @charge.lookup
    def search() -> dict:
        return http.request("POST", "/search")

    service.answers = [None, (402, None), (200, {"id": 7})]
    assert await asyncio.to_thread(charge, "7") == {"id": 7}
    assert ["idempotency-key" in r.headers for r in service.requests] == [True, False, False]


async def test_a_408_from_a_handler_that_runs_on_is_held_after_one_request(app, service):
    service.answers, http = [(408, None)], AsyncHTTP(client(service.url, httpx.AsyncClient))

    @app.tool(key="order")
    async def charge(order: str) -> dict:
        return await http.request("POST", "/charges")

    with pytest.raises(ow.Held) as held:
        await charge("7")
    assert (held.value.kind, len(service.requests)) == ("unknown", 1)


async def test_a_401_refuses_a_lone_call_but_ends_no_workflow_and_no_undo(app, service):
    http = AsyncHTTP(client(service.url, httpx.AsyncClient))

    @app.tool(key="order")
    async def charge(order: str) -> dict:
        service.answers = [(401, None)] * (ow.current().number == 1)
        return await http.request("POST", "/charges")

    @charge.undo
    async def refund(result: dict) -> dict:
        service.answers = [(401, None)] * (ow.current().number == 1)
        return await http.request("POST", "/refunds")

    @app.workflow
    async def sell() -> None:
        await charge("7")
        raise ValueError("sold out")

    with pytest.raises(ow.Refused, match="401"):
        await charge("lone")
    with pytest.raises(ow.Aborted, match="sold out") as aborted:
        await sell()
    assert not aborted.value.residue
    assert [r.path for r in service.requests] == ["/charges"] * 3 + ["/refunds"] * 2
