"""Finding work by its values, and what the index may hold."""

import asyncio
import decimal
import json
import unicodedata
import uuid
from collections import Counter

import psycopg
import pytest
from support import pruning
from support import vault as vaults
from support.commands import refusal, report, run
from support.released_ledger import released as released
from support.shop import Provider, held, tool
from support.waiting import until

import onceward as ow
from onceward._core.records.envelope import Keyring
from onceward._ledger import keys
from onceward._ledger.search import HashKey, SearchIndex
from onceward._ops.find import finder, indexer, terms

prune, vault, moving, site = pruning.prune, vaults.vault, vaults.moving, vaults.site

TOKEN = "tok_9f8e7d6c5b4a3210"
UUID = "3f2504e0-4f89-41d3-9a0c-0305e82c3301"


@pytest.fixture
def by_hand(monkeypatch):
    """No worker of this process indexes in the background."""
    monkeypatch.setattr(indexer, "PAUSE", 3600)


@pytest.fixture
def index_only(monkeypatch):
    """A search reads nothing but the index's hits."""
    monkeypatch.setattr(finder, "MOST_READ", 0)
    monkeypatch.setattr(finder, "MOST_LARGE", 0)


def backlog(ledger):
    return ledger.sql("SELECT count(*) FROM onceward.search_backlog(1000)")[0][0]


def holders(ledger, value):
    """The streams whose entries have a hash of this value."""
    ((id,),) = ledger.sql("SELECT id::text FROM onceward.ledger")
    key = HashKey("", Keyring(keys.load(ledger.key_file)).search_key(id))
    query = "SELECT stream FROM onceward.search_entries WHERE terms && %s::bigint[] ORDER BY 1"
    return [stream for (stream,) in ledger.sql(query, [key.hashes([terms.of(value)])])]


async def tools(app, text, **options):
    found = await app.find(text, **options)
    assert found.complete
    return sorted(match.tool for match in found.matches)


def echo(app, name="echo", **options):
    @app.tool(name=name, key="order", **options)
    async def send(order: str, note: object = None) -> object:
        return {"echo": note}

    return send


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        (7, ["7", "7.00", " 7\n", "#7", '"7"', "7,00", "\u200b7\u00a0", "\uff17"]),
        ("7.50", ["7.5", "7,50"]),
        (1200.5, ["1,200.50"]),
        (1e21, ["1" + "0" * 21]),
        ("Zoë  Müller", [unicodedata.normalize("NFD", "zoë müller")]),
        (UUID.upper(), [UUID, UUID.replace("-", ""), "{" + UUID.upper() + "}"]),
        ("Ann@Example.com", ["<ann@example.com>", "ann@example.com."]),
        ("2026-03-01T12:00:00+01:00", ["2026-03-01T11:00:00Z"]),
        ("#1001", ["#1001", "1001"]),
    ],
)
def test_a_value_is_met_however_it_is_typed(stored, typed):
    assert [text for text in typed if terms.of(stored) not in terms.sought(text)] == []


@pytest.mark.parametrize(("stored", "typed"), [("007", "7"), (70, "7"), (7, "-7"), (5, ".5")])
def test_another_value_is_not_met(stored, typed):
    assert terms.of(stored) not in terms.sought(typed)


async def test_work_is_found_by_each_thing_that_is_known_of_it(by_hand, app, index_only):
    sent = []

    @app.tool(key=("shop", "order"))
    async def charge(shop: str, order: int, amount: decimal.Decimal, card: dict) -> dict:
        sent.append(ow.current().effect_id)
        return {"charges": [{"id": "ch_1"}], "by_sku": {"A-17": True}}

    @app.workflow(key="order")
    async def book(order: int, ticket: uuid.UUID) -> str:
        await charge("eu:1", order, decimal.Decimal("40.00"), {"holder": {"name": "Zoë"}})
        return "seat 12C"

    with ow.tenant("acme"):
        await book(7, uuid.UUID(UUID))
    await echo(app)("8")
    async with ow.App("other") as other:
        await echo(other)("7")

    for text in (7, "7.00", "ACME"):
        assert await tools(app, text) == ["book", "charge"]
    for text in ("eu:1", "40", "zoë", "ch_1", "a-17", f"<{sent[0].upper()}-r2@shop.example>"):
        assert await tools(app, text) == ["charge"]
    for text in (UUID.upper(), "seat 12c", " book@acme:7 "):
        assert await tools(app, text) == ["book"]
    for text in ("ch_", "order", "book", "77", "true"):
        assert await tools(app, text) == []
    (match,) = (await app.find("ch_1")).matches
    assert (match.id, match.state, match.tenant) == (sent[0], "confirmed", "acme")
    assert (match.workflow_ids, match.matched) == (("book@acme:7",), ("result.charges[0].id",))

    everywhere = await report("find", "7")
    assert [m["app"] for m in everywhere["matches"]] == ["other", "shop", "shop"]
    assert everywhere["complete"] and everywhere["matches"][0]["args"]["order"] == "7"
    cut = await run("find", "7", "--limit", "1")
    assert "key, args.order" in cut.stdout and "raise --limit" in cut.stderr
    assert "nothing to find" in await refusal("find", " ")
    assert "limit of 1,000" in await refusal("find", "x" * 1001)


async def test_an_earlier_run_and_a_staged_call_are_found(by_hand, app, index_only):
    mail = echo(app, "mail")
    fails = iter([True, False])

    @app.workflow(key="order")
    async def book(order: str, seat: str) -> None:
        if next(fails):
            raise ValueError("sold out")

    with pytest.raises(ow.Aborted, match="sold out"):
        await book("7", "1A")
    await book.retry("7", "2B")
    async with app.begin("chat-1"):
        await mail.on_commit("8", "for later")
        assert [m.id for m in (await app.find("for later")).matches] == ["chat-1"]

    assert [m.matched for m in (await app.find("1a")).matches] == [("run 1: args.seat",)]
    assert await tools(app, "for later") == ["mail"]


async def test_workers_index_by_themselves_and_write_nothing_when_idle(ledger, monkeypatch):
    monkeypatch.setattr(indexer, "PAUSE", 0.05)
    polls, poll = [], SearchIndex.backlog
    monkeypatch.setattr(SearchIndex, "backlog", lambda *args: polls.append(1) or poll(*args))
    async with ow.App("shop") as app:
        await echo(app)("order-7")
        await until(lambda: not backlog(ledger))
        before, seen = ledger.sql("SELECT xmin::text, * FROM onceward.search"), len(polls)
        await until(lambda: len(polls) > seen + 2)

    assert ledger.sql("SELECT xmin::text, * FROM onceward.search") == before
    assert len(holders(ledger, "order-7")) == 1
    assert "order-7" not in str(ledger.sql("SELECT * FROM onceward.search_entries"))


async def test_a_search_catches_up_or_says_what_it_has_left(by_hand, app, ledger, monkeypatch):
    send = echo(app)
    await send("first")
    await asyncio.gather(*(send(str(n), "common") for n in range(129)))
    monkeypatch.setattr(finder, "PATIENCE", 0)

    hurried = await app.find("first")
    assert (hurried.matches, hurried.unsearched, hurried.complete) == ((), 30, False)
    assert "30 workflows or keys not indexed yet" in finder.caveats(hurried)[0]
    monkeypatch.setattr(finder, "PATIENCE", 3600)
    assert await tools(app, "first") == ["echo"] and not backlog(ledger)
    some = await app.find("common", limit=128)
    assert len(some.matches) == 128 and some.more
    assert len(await tools(app, "common", limit=129)) == 129

    ledger.sql("TRUNCATE onceward.search_entries")
    await run("find", "--rebuild")
    assert len(holders(ledger, "common")) == 129 and not backlog(ledger)


async def test_a_commit_that_lands_after_later_ones_is_found(by_hand, app, ledger, index_only):
    send = echo(app)
    await send("early")
    with psycopg.connect(ledger.owner_url) as late:
        ledger.sql("CREATE TABLE aside AS TABLE onceward.streams; TRUNCATE onceward.streams")
        columns = "head, opened_at, blocked, stream, app, code, state"
        late.execute(f"INSERT INTO onceward.streams ({columns}) SELECT {columns} FROM aside")
        await send("later")
        assert (await tools(app, "later"), await tools(app, "early")) == (["echo"], [])

    assert await tools(app, "early") == ["echo"]


async def test_a_hit_counts_only_if_the_sealed_records_have_it(by_hand, app, ledger):
    send = echo(app)
    await send("7")
    await send("8")
    assert await tools(app, "7") == ["echo"]
    (seven,), (eight,) = holders(ledger, "7"), holders(ledger, "8")
    ledger.sql(
        "UPDATE onceward.search_entries SET terms = terms || "
        "(SELECT terms FROM onceward.search_entries WHERE stream = %s) WHERE stream = %s",
        [seven, eight],
    )
    assert [match.key for match in (await app.find("7", limit=1)).matches] == ["7"]

    spoil = "UPDATE onceward.log SET producer_id = %s WHERE destination = %s"
    ledger.sql(spoil, ["forger", seven])
    await run("find", "--rebuild")
    found = await app.find("7")
    assert (found.matches, found.unverified) == ((), 1) and await app.holds() == []
    assert "(cannot be verified)" in (await run("list")).stdout

    ledger.sql(spoil, ["shop", seven])
    assert await tools(app, "7") == ["echo"] and seven in holders(ledger, "7")


async def test_the_values_of_one_record_are_bounded(by_hand, app, ledger, monkeypatch):
    await echo(app)("7", [f"sku-{n}" for n in range(1500)])

    assert await tools(app, "sku-1499") == ["echo"]
    assert ledger.sql("SELECT cardinality(terms) FROM onceward.search_entries") == [(1000,)]
    monkeypatch.setattr(finder, "MOST_LARGE", 0)
    found = await app.find("sku-1499")
    assert (found.matches, found.partial, found.complete) == ((), 1, False)


async def test_a_large_value_does_not_keep_the_loop_from_its_lease(by_hand, app, monkeypatch):
    await echo(app)("7", [0] * 10_000)
    turns, term = Counter(), terms.of
    turn = [0]

    async def count(_):
        while not searched.is_set():
            turn[0] += 1
            await asyncio.sleep(0)

    searched = asyncio.Event()
    monkeypatch.setattr(terms, "of", lambda value: turns.update(turn) or term(value))
    app._host().tell(count)
    try:
        assert (await app.find("7", limit=1)).matches
    finally:
        searched.set()
    assert turns.total() > 40_000 and max(turns.values()) < 2000


def secretive(app, gate):
    """One effect gives the token, the next takes it as a secret, and the last repeats it."""

    @app.tool(key="user")
    async def issue(user: str, client: str) -> dict:
        return {"token": TOKEN, "serial": "serial-1"}

    @app.tool(key="user", secret="token", omit="pepper")
    async def enrol(user: str, token: str, pepper: str) -> None:
        pass

    @app.tool(key="user")
    async def audit(user: str) -> list:
        return [TOKEN, TOKEN.upper(), f"Bearer {TOKEN}", "serial-2"]

    @app.workflow(key="user")
    async def join(user: str) -> str:
        token = (await issue(user, "web"))["token"]
        await gate.wait()
        await enrol(user, token, "never stored")
        return (await audit(user))[0]

    return join


async def test_a_secret_leaves_the_index_once_it_is_marked(by_hand, app, ledger, prune):
    gate = asyncio.Event()
    joining = asyncio.ensure_future(secretive(app, gate)("ann"))
    await until(lambda: ledger.sql("SELECT 1 FROM onceward.log WHERE route_status = 'observed'"))
    assert await tools(app, TOKEN) == ["issue"] and holders(ledger, TOKEN)
    gate.set()
    await joining

    for text in (TOKEN, f"Bearer {TOKEN}", "never stored", "[secret]"):
        assert await tools(app, text) == [] and holders(ledger, text) == []
    assert await tools(app, "serial-1") + await tools(app, "serial-2") == ["issue", "audit"]
    assert TOKEN not in json.dumps(await report("find", "ann"))

    await prune()
    assert await tools(app, TOKEN) == [] and holders(ledger, TOKEN) == []
    assert TOKEN.encode() not in b"".join(
        p for (p,) in ledger.sql("SELECT payload FROM onceward.log")
    )


async def test_a_slow_indexer_does_not_put_a_secret_back(by_hand, app, ledger, monkeypatch):
    gate, write, waiting = asyncio.Event(), SearchIndex.write, []

    async def slowly(*args):
        if not waiting:
            waiting.append(True)
            await until(lambda: len(waiting) > 1)
        return await write(*args)

    monkeypatch.setattr(SearchIndex, "write", slowly)
    joining = asyncio.ensure_future(secretive(app, gate)("ann"))
    await until(lambda: ledger.sql("SELECT 1 FROM onceward.log WHERE route_status = 'observed'"))
    host = app._host()
    slow = asyncio.ensure_future(host.ask(lambda w: indexer.Indexer(w, host.ledger).step()))
    await until(lambda: waiting)
    gate.set()
    await joining
    await run("find", "--wait")
    waiting.append(True)
    await slow

    assert holders(ledger, TOKEN) == [] and len(holders(ledger, "ann")) == 4


async def test_a_deploy_that_marks_an_argument_takes_it_out(by_hand, ledger):
    def declare(app, **options):
        @app.tool(key="user", **options)
        async def enrol(user: str, token: str) -> None:
            raise TimeoutError

        return enrol

    async with ow.App("shop") as before:
        await held(declare(before)("ann", TOKEN))
        assert await tools(before, TOKEN) == ["enrol"]
    async with ow.App("shop") as after:
        await held(declare(after, secret="token")("ann", TOKEN))
        assert await tools(after, TOKEN) == [] and holders(ledger, TOKEN) == []


async def test_a_prune_takes_away_what_it_erases(by_hand, app, ledger, prune):
    address = "1 Long Street, Little Whinging, Surrey, England " * 20
    await echo(app)("7", [address, address, "ann@example.com"])
    assert await tools(app, "ann@example.com") == ["echo"]

    await prune()
    assert holders(ledger, "ann@example.com") == []
    assert (await tools(app, "ann@example.com"), await tools(app, "7")) == ([], ["echo"])
    await prune.forgetting()
    assert ledger.sql("SELECT * FROM onceward.search_entries") == []


async def test_the_index_outlasts_a_rotation_of_the_key_file(by_hand, app, ledger):
    send = echo(app)
    await send("7")
    await run("find", "--wait")
    before = ledger.sql("SELECT xmin::text, * FROM onceward.search_entries")
    await run("keys", "rotate")

    assert len((await report("find", "7"))["matches"]) == 1
    assert ledger.sql("SELECT xmin::text, * FROM onceward.search_entries") == before


async def test_the_index_follows_a_vaults_key(by_hand, site, index_only):
    def hashes():
        return site.ledger.sql("SELECT terms FROM onceward.search_entries ORDER BY begun_at")[0]

    async with ow.App("shop") as app:
        send = echo(app)
        await send("7")
        assert await tools(app, "7") == ["echo"]
        first = hashes()
        site.change_key("rotate")
        assert len((await report("find", "7"))["matches"]) == 1 and hashes() == first

        site.change_key("config", min_encryption_version=2)
        assert len((await report("find", "7"))["matches"]) == 1 and hashes() != first
        await send("8")
        assert await tools(app, "7") + await tools(app, "8") == ["echo", "echo"]


async def test_a_released_ledger_is_searched_as_soon_as_it_is_migrated(released):
    assert 0 < backlog(released.ledger) < indexer.BATCH + finder.MOST_READ

    for text, id in (("Done \N{PINEAPPLE}", "book:done \N{PINEAPPLE}"), ("chat", "chat")):
        found = await report("find", text)
        assert found["complete"] and id in [match["id"] for match in found["matches"]]
    assert not backlog(released.ledger)


async def test_lists_and_holds_say_what_each_is_about(app):
    mail = tool(app, "mail", Provider("lose_reply"))

    @app.workflow(key="order", secret="pin")
    async def book(order: str, pin: str, note: str) -> None:
        await mail(order, 900)
        raise KeyError("a bug")

    with ow.tenant("acme"):
        unknown = await held(book("7", TOKEN, "x" * 300))
    about = {"tool": "mail", "key": "7", "tenant": "acme", "args": {"order": "7", "cents": 900}}
    own = {"order": "7", "pin": "[secret]", "note": "x" * 300}

    (hold,), (told,), (row,) = await app.holds(), await report("holds"), await report("list")
    assert {name: getattr(hold, name) for name in about} == about and about.items() <= told.items()
    assert (about | {"tool": "book", "args": own}).items() <= row.items()
    text = " ".join((await run("holds")).stdout.split())
    assert 'key 7 tenant acme arguments {"order": "7", "cents": 900}' in text
    text = " ".join((await run("list")).stdout.split())
    assert 'book@acme:7 book 7 acme {"order": "7", "pin": "[secret]"' in text
    assert "(--json has all 345 characters)" in text

    await app.resolve(unknown.effect_id, happened=True, result={}, by="al")

    async def bugs():
        return [hold for hold in await app.holds() if hold.kind == "bug"]

    (hold,) = await until(bugs)
    assert (hold.key, hold.tenant, hold.args) == ("7", "acme", own)
