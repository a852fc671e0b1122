"""Claims and effects of remote producers, from Python and from Node."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from datetime import timedelta

import pytest
from support import shared_site
from support.paths import ROOT
from support.programs import need
from support.proxy import Fault, Proxy
from support.shared_site import envelope, outcome
from support.waiting import reaches, until

import onceward as ow

PAY = {"cents": 900}
GUIDE = ROOT / "docs/server.md"
AGENT = ROOT / "examples/remote/agent.mjs"

running, site = shared_site.running, shared_site.site


@pytest.fixture
def credential(site):
    return site.add("east", reads=True)


@pytest.fixture
def east(site, credential):
    return site.client(credential)


@pytest.fixture
async def forgetful(site, credential):
    """A client whose first request to each path is served, but loses its reply."""

    def plan(exchange):
        earlier = [other for other in proxy.exchanges if other.target == exchange.target]
        return Fault.DROP_REPLY if len(earlier) == 1 and "claim" not in exchange.target else None

    async with Proxy(plan) as proxy:
        yield site.client(
            credential, f"http://127.0.0.1:{await proxy.http(site.http.base_url.port)}"
        )
    assert any(exchange.fault and exchange.landed for exchange in proxy.exchanges)


def expire(site, claim):
    site.ledger.sql("UPDATE onceward.leases SET expires_at = now() WHERE epoch = %s", [claim.lease])


async def claimed(site, client):
    await client.send(site.inbox, PAY, key="7")
    (claim,) = await client.claim(site.inbox)
    return claim


async def test_a_claim_is_one_producers_until_it_is_completed(site, east):
    async with ow.App("shop", lease=2) as app:
        id = await app.send(site.inbox, PAY, key="7")
        (claim,) = await east.claim(site.inbox, most=5)

        assert (claim.id, claim.producer, claim.key, claim.payload) == (id, "shop", "7", PAY)
        assert await east.claim(site.inbox) == []
        assert await east.renew(claim) and await east.complete(claim)
        await reaches(app, id, "done")
        assert not await east.fail(claim, "too late")


async def test_a_repeat_after_a_lost_reply_gets_the_true_answer(site, forgetful):
    claim = await claimed(site, forgetful)
    assert await forgetful.fail(claim, "not now")

    (again,) = await until(lambda: forgetful.claim(site.inbox))

    assert again.failures == 1
    assert await forgetful.complete(again)
    assert not await forgetful.complete(claim)


async def test_the_server_frees_an_expired_claim_and_fences_its_holder(site, east):
    first = await claimed(site, east)
    expire(site, first)
    assert not await east.renew(first) and not await east.complete(first)

    (second,) = await until(lambda: east.claim(site.inbox))

    assert not await east.complete(first) and not await east.fail(first, "late")
    assert await east.complete(second) and not await east.complete(first)


async def test_a_renewal_sets_when_the_lease_ends(site, east):
    claim = await claimed(site, east)
    await east.renew(claim, lease=3000)

    left = "SELECT expires_at > now() + '2000 s' FROM onceward.leases WHERE epoch = %s"
    assert site.ledger.sql(left, [claim.lease]) == [(True,)]


async def test_nobody_reads_or_ends_what_is_anothers(site, east):
    claim, own = await claimed(site, east), site.name("own")
    peer = site.client(site.add("peer", reads=True))
    outsider = site.client(site.producers("add", "outsider", [site.inbox], [own]))

    assert [await peer.renew(claim), await peer.complete(claim), await peer.fail(claim, "")] == [
        False
    ] * 3
    for request in (outsider.claim(site.inbox), outsider.renew(claim), outsider.complete(claim)):
        with pytest.raises(ow.Refused, match="may not read"):
            await request
    with pytest.raises(ow.Invalid, match="has no message"):
        await outsider.complete(replace(claim, destination=own))
    site.producers("allow", "east", [], [own])
    assert not await east.renew(replace(claim, destination=own))
    assert await east.status(site.inbox, key="7") == "waiting"


async def test_a_workers_lease_is_out_of_reach(site, east):
    started, go_on = asyncio.Event(), asyncio.Event()
    some = await claimed(site, east)
    async with ow.App("shop", lease=30) as app:

        @app.inbox(site.inbox)
        async def handle(message, tx):
            started.set()
            await go_on.wait()

        id = await app.send(site.inbox, PAY, key="8")
        await started.wait()
        owner = "SELECT owner FROM onceward.streams WHERE stream = %s"
        [(epoch,)] = site.ledger.sql(owner, [id.replace("msg-", "message:")])
        theirs = replace(some, id=id, lease=epoch)
        answers = [
            await east.renew(theirs),
            await east.complete(theirs),
            await east.fail(theirs, ""),
        ]
        go_on.set()

    assert answers == [False] * 3


async def test_a_producer_cannot_end_a_hold(site, east):
    claim = await claimed(site, east)
    assert await east.fail(claim, "no such account", tries=1)

    assert not await east.complete(claim) and await east.claim(site.inbox) == []
    assert await east.status(site.inbox, key="7") == "held"


async def test_a_request_passes_once_and_only_where_it_was_meant_to(site, credential):
    request = credential.seal(envelope(credential, site.inbox, "", {}, "claim"))
    answers = await asyncio.gather(*(site.post(request, "claim") for _ in range(3)))
    assert sorted(map(outcome, answers)) == [(200, None), (409, "replayed"), (409, "replayed")]

    for path in ("renew", "messages"):
        assert outcome(await site.post(request, path)) == (400, "invalid")
    for change in ({"event_id": "new"}, {"payload": b'{"most":2}'}, {"destination": "other"}):
        assert outcome(await site.post(request._replace(**change), "claim")) == (401, "unverified")
    for seconds in (-400, 400):
        response = await site.ask(
            credential, "claim", {}, issued_at=int((time.time() + seconds) * 1e6)
        )
        assert outcome(response) == (409, "untimely")
    site.producers("revoke", "east")
    assert outcome(await site.ask(credential, "claim", {})) == (401, "unverified")
    assert not site.held


async def test_a_wrong_payload_is_named(site, credential):
    id = "msg-" + "0" * 32
    for name, payload, cause in [
        ("claim", {"most": 101}, "most"),
        ("claim", {"seconds": 3601}, "seconds"),
        ("claim", {"seconds": 10**400}, "seconds"),
        ("claim", {"mots": 1}, "mots"),
        ("claim", [], "payload"),
        ("renew", {"lease": 2**63}, "lease"),
        ("complete", {"id": id + "\n", "lease": 1}, "id is wrong"),
        ("complete", {"id": id, "lease": 1}, "has no message"),
        ("status", {"key": "\0"}, "key"),
        ("intend", {"tool": "a:b", "key": "7"}, "name of a tool"),
        ("observe", {"effect_id": "\0", "attempt": 1, "seen": "confirmed"}, "effect"),
    ]:
        response = await site.ask(credential, name, payload)
        assert outcome(response) == (400, "invalid") and cause in response.json()["message"], name


@pytest.mark.slow
async def test_no_sealed_request_makes_the_site_fail(site, credential, east):
    claim = await claimed(site, east)
    own = {"id": claim.id, "lease": claim.lease}
    intent = {"tool": "charge", "args": {}, "token": "t", "timeout": 1, "dedupes_for": 1}
    intent |= {"settles_in": 1, "idempotent": True}
    report = {"attempt": 1, "seen": "confirmed", "result": 1, "note": "", "stored": False}
    report |= {"retry_after": 0, "unstorable": None}
    odd = [None, True, -1, 0, 1.5, 1e308, 10**400, "", "\0", "x" * 5000, [], {"\0": [None]}]

    async def sound(name, key):
        if name == "observe":
            leave = await site.ask(credential, "intend", intent | {"key": key})
            return report | {"effect_id": json.loads(leave.json()["payload"])["effect_id"]}
        return {
            "claim": {"most": 1, "seconds": 1},
            "renew": {"lease": claim.lease, "seconds": 1},
            "fail": own | {"note": "", "tries": 1},
            "complete": own,
            "status": {"key": "7"},
            "intend": intent | {"key": key},
        }[name]

    for name in ("claim", "renew", "fail", "complete", "status", "intend", "observe"):
        statuses = set()
        for field in await sound(name, name):
            for number, value in enumerate(odd):
                payload = await sound(name, f"{name} {field} {number}") | {field: value}
                response = await site.ask(credential, name, payload)
                assert response.status_code in (200, 400), (name, field, value, response.text)
                statuses.add(response.status_code)
        assert 400 in statuses
        assert (await site.ask(credential, name, await sound(name, "last " + name))).is_success


async def test_a_reply_is_bounded_and_what_does_not_fit_comes_next(site, east):
    payloads = ['"' * 500_000, "a" * 300_000, "b" * 300_000, "c" * 300_000]
    for key, payload in enumerate(payloads):
        await east.send(site.inbox, payload, key=key)

    batches = [await east.claim(site.inbox, most=10) for _ in range(3)]

    assert [[claim.payload for claim in batch] for batch in batches] == [
        payloads[:1],
        payloads[1:3],
        payloads[3:],
    ]


class Provider:
    """Ends each call as the next of `endings` says, and after those with a result."""

    def __init__(self, *endings):
        self.calls, self._endings = [], list(endings)

    async def __call__(self, effect_id):
        self.calls.append(effect_id)
        ending = self._endings.pop(0) if self._endings else {"charge": "ch_1"}
        if isinstance(ending, Exception):
            raise ending
        return await ending() if callable(ending) else ending


async def test_an_effect_happens_once_though_replies_are_lost(site, east, forgetful):
    charge = Provider()
    first = await forgetful.effect("charge", charge, key=7, args=PAY)

    assert first == await east.effect("charge", charge, key="7", args=PAY) == {"charge": "ch_1"}
    with pytest.raises(ow.Conflict, match="cents was 900 and is now 901"):
        await east.effect("charge", charge, key=7, args={"cents": 901})
    assert len(charge.calls) == 1
    await site.client(site.add("west")).effect("charge", charge, key=7, args=PAY)
    assert len(set(charge.calls)) == 2


async def test_rivals_share_one_effect(site, credential):
    charge, clients = Provider(), [site.client(credential) for _ in range(4)]

    results = await asyncio.gather(*(client.effect("charge", charge, key=7) for client in clients))

    assert results == [{"charge": "ch_1"}] * 4 and len(charge.calls) == 1


@pytest.mark.parametrize(
    "ending", [ConnectionError("reset"), asyncio.Event().wait], ids=["error", "timeout"]
)
async def test_an_unknown_outcome_is_held_and_not_repeated(east, ending):
    charge = Provider(ending)
    for _ in range(2):
        with pytest.raises(ow.Held) as held:
            await east.effect("charge", charge, key=7, timeout=0.1, wait=0)

    assert charge.calls == [held.value.effect_id]


async def test_it_is_sent_again_only_where_that_is_safe(east):
    deduplicating, throttled = Provider(ConnectionError()), Provider(ow.NotSent(retry_after=0.01))

    assert await east.effect("charge", deduplicating, key=7, dedupes_for=3600)
    assert await east.effect("charge", throttled, key=8)

    assert [deduplicating.calls, throttled.calls] == [
        deduplicating.calls[:1] * 2,
        throttled.calls[:1] * 2,
    ]


async def test_a_refusal_and_a_result_that_cannot_be_stored(east):
    with pytest.raises(ow.Refused, match="card declined"):
        await east.effect("charge", Provider(ow.Refused("card declined")), key=7)

    charge = Provider(object())
    for _ in range(2):
        with pytest.raises(ow.Held, match="cannot be written as JSON"):
            await east.effect("charge", charge, key=8)
    assert len(charge.calls) == 1


async def test_a_refusal_on_the_way_is_not_the_effects_own(east):
    with pytest.raises(ow.Held):
        await east.effect("charge", lambda _: east.send("elsewhere", 1, key=1), key=7, wait=0)


async def test_a_caller_that_gives_up_does_not_cancel_the_attempt(site, credential, east):
    go_on, leaving = asyncio.Event(), site.client(credential)
    charge = Provider(go_on.wait)
    caller = asyncio.create_task(leaving.effect("charge", charge, key=7))
    await until(lambda: charge.calls)

    caller.cancel()
    asyncio.get_running_loop().call_soon(go_on.set)
    await leaving.close()

    assert await east.effect("charge", charge, key=7, wait=0) is True


async def test_a_producer_cannot_take_back_what_it_reported(site, credential, east):
    with pytest.raises(ow.Held) as held:
        await east.effect("charge", Provider(ConnectionError()), key=7, wait=0)
    report = {"effect_id": held.value.effect_id, "attempt": 1, "seen": "not_sent"}

    assert outcome(await site.ask(credential, "observe", report)) == (409, "conflict")
    assert outcome(await site.ask(site.add("west"), "observe", report)) == (400, "invalid")


async def test_the_guides_first_example_runs(site, tmp_path):
    code = re.search(r"```python\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL)[1]
    partner = site.producers("add", "partner", ["billing", "jobs"], ["jobs"])
    site.file(partner).rename(tmp_path / "partner.json")
    client = site.client(partner)
    await client.send("jobs", "a job", key="1")

    done = subprocess.run(
        [sys.executable, "-c", code.replace("http://127.0.0.1:8471", site.url)],
        env={**os.environ, "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )

    assert re.fullmatch(r"msg-\w+\na job\n", done.stdout), done.stderr
    assert await client.status("jobs", key="1") == "done"


async def test_the_node_agent_sends_and_consumes(site, credential, east):
    async def agent(*arguments, who=credential):
        pipes = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(
            need("node"), AGENT, site.url, site.file(who), *arguments, **pipes
        )
        out, err = await process.communicate()
        return process.returncode, (out + err).decode().splitlines()

    sent = await agent("send", site.inbox, "café", '{"note": "naïve 😀\\n"}')
    same = await east.send(site.inbox, {"note": "naïve 😀\n"}, key="café")
    await east.send(site.inbox, PAY, key="8")
    code, lines = await agent("consume", site.inbox)

    assert sent == (0, [same.id]) and code == 0
    assert [json.loads(line)["payload"] for line in lines] == [{"note": "naïve 😀\n"}, PAY]
    assert [await east.status(site.inbox, key=key) for key in ("café", "8")] == ["done"] * 2
    code, lines = await agent("send", site.inbox, "9", "1", who=credential._replace(key=bytes(32)))
    assert code == 1 and "is held" in lines[0]


@pytest.mark.parametrize("finding", [ow.PENDING, ow.PARTIAL, ow.ABSENT])
async def test_a_finding_is_no_result(east, finding):
    calls = []

    async def charge(id):
        calls.append(id)
        return finding

    for _ in range(2):
        with pytest.raises(ow.Held):
            await east.effect("charge", charge, key=7, idempotent=finding is ow.PARTIAL)

    assert len(calls) == 1


async def test_an_outcome_outlasts_a_partition(site, credential):
    calls, cut = [], []

    async def charge(id):
        calls.append(id)
        cut.append(True)
        return PAY

    async with Proxy(lambda _: Fault.DROP_REQUEST if cut else None) as proxy:
        url = f"http://127.0.0.1:{await proxy.http(site.http.base_url.port)}"
        east = site.client(credential, url, patience=timedelta(0))
        for _ in range(2):
            with pytest.raises(ow.Held, match="not recorded yet"):
                await east.effect("charge", charge, key=7)
        cut.clear()

        assert await east.effect("charge", charge, key="7", wait=0) == PAY
        assert len(calls) == 1

        with pytest.raises(ow.Held, match="not recorded yet"):
            await east.effect("charge", charge, key=8)
        cut.clear()
        await east.close()

    assert await site.client(credential).effect("charge", charge, key=8, wait=0) == PAY
    assert len(calls) == 2


async def test_no_call_begins_once_its_caller_has_given_up(site, credential):
    calls = []

    async def charge(id):
        calls.append(id)

    def plan(_):
        caller.cancel()

    async with Proxy(plan) as proxy:
        east = site.client(
            credential, f"http://127.0.0.1:{await proxy.http(site.http.base_url.port)}"
        )
        caller = asyncio.create_task(east.effect("charge", charge, key=7))
        await asyncio.wait([caller])
        await east.close()

    assert caller.cancelled() and not calls
    await site.client(credential).effect("charge", charge, key=7)
    assert len(calls) == 1
