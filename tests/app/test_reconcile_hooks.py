"""The hooks that need no person: `records` and `complete`."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from support.books import Books
from support.mailer import Mailer, lister, outcome
from support.shop import held
from support.street import aborted, hold_of
from support.waiting import reaches, until

import onceward as ow
from onceward._app.listings import _reach


async def listings(asked, count=3):
    before = len(asked)
    await until(lambda: len(asked) >= before + count)


@pytest.mark.parametrize("by", ["sent_id", "order"])
async def test_a_listing_ends_unknowns(app, by):
    books = Books()
    charge = books.tool(app, settles_in=0.2)
    lister(books, charge, [], by)
    books.faults += ["lose_reply", "lose_request"]

    assert [await outcome(charge, "1"), await outcome(charge, "2")] == ["01", "02"]
    assert books.counts == {"1": 1, "2": 1}


@pytest.mark.parametrize("doubt", ["no settles_in", "a listing that fails"])
async def test_a_missing_record_is_not_always_proof(app, doubt):
    books, asked = Books(), []
    charge = books.tool(app, settles_in=None if doubt == "no settles_in" else 0)
    lister(books, charge, asked, fails=doubt != "no settles_in")
    books.faults.append("lose_request")

    await held(charge("1"))
    await listings(asked, 5)

    assert books.charges == []
    assert [hold.kind for hold in await app.holds()] == ["unknown"]


@pytest.mark.parametrize("secret", ["email", ()])
async def test_a_listing_that_fails_shows_no_secret_however_old(app, caplog, secret):
    caplog.set_level("DEBUG", "onceward")
    charge = Books().tool(app, secret=secret)

    @charge.records(every=0.1)
    def records(since):
        raise ValueError("cannot read the row of private@example.com")

    await charge("1", "another@example.com")
    await until(lambda: "were not listed" in caplog.text)

    assert "not listed: ValueError" in caplog.text
    assert ("private@" in caplog.text) is not bool(secret)
    assert ("raised in records (test_reconcile_hooks.py" in caplog.text) is bool(secret)


async def test_a_listing_that_fails_shows_no_secret_that_only_a_step_was_given(app, caplog):
    caplog.set_level("DEBUG", "onceward")
    charge = Books().tool(app)

    @app.step(secret="password")
    def sign_in(password: str) -> None:
        pass

    @charge.records(every=0.1)
    def records(since):
        raise ValueError("cannot read the row of correct horse")

    await charge("1")
    await until(lambda: "were not listed" in caplog.text)

    assert "not listed: ValueError" in caplog.text and "horse" not in caplog.text


async def test_a_listing_that_fails_shows_no_secret_of_an_effects_workflow(app, caplog):
    caplog.set_level("DEBUG", "onceward")
    charge = Books().tool(app)

    @app.tool(key="order", secret="password")
    async def sign_in(order: str, password: str) -> None: ...

    @charge.records(every=0.1)
    def records(since):
        raise ValueError("cannot read the row of correct-horse")

    async with app.begin("book 1"):
        await sign_in("1", "correct-horse")
        await charge("1")
    await until(lambda: "were not listed" in caplog.text)

    assert "not listed: ValueError" in caplog.text and "horse" not in caplog.text


@pytest.mark.parametrize(
    ("fault", "says"), [("twice", 'record 2 with "02", record 3 with "03"'), ("forget", "no row")]
)
async def test_what_no_client_can_prevent_is_held_once(app, fault, says):
    books, asked = Books(), []
    charge = books.tool(app, settles_in=0)
    lister(books, charge, asked)
    books.faults += [None, fault]
    await charge("1")
    await charge("2")

    hold = await hold_of(app, "disputed")
    assert "charge for '2'" in hold.reason and says in hold.reason
    await app.resolve(hold.effect_id, happened=True, by="operator")
    await listings(asked)
    assert await app.holds() == []


async def test_a_request_that_lands_after_it_was_ruled_out_is_flagged(app):
    books = Books()
    charge = books.tool(app, settles_in=0)
    lister(books, charge, [])
    books.faults.append("lose_request")
    await outcome(charge, "1")

    books.charges.append(books.charges[0]._replace(receipt="late", at=time.time()))

    assert "more than once" in (await hold_of(app, "disputed")).reason


async def test_half_of_a_second_copy_is_a_duplicate(app):
    books, asked = Books(), []
    charge = books.tool(app, settles_in=0)

    @charge.records(every=0.1)
    def records(since):
        asked.append(since)
        return [ow.Listed(c.sent_id, r) for c in books.charges for r in (c.receipt, ow.PARTIAL)]

    await charge("1")

    hold = await hold_of(app, "disputed")
    assert "more than once" in hold.reason
    await app.resolve(hold.effect_id, happened=True, by="operator")
    await listings(asked)
    assert await app.holds() == []


@pytest.mark.parametrize("lost_first", [False, True])
async def test_a_part_beside_a_completed_batch_may_be_a_request_that_landed_late(app, lost_first):
    replies, rows, asked = [TimeoutError()] * lost_first + [ow.PARTIAL], [], []

    @app.tool(key="batch", settles_in=0)
    async def mail(batch: str) -> int:
        if isinstance(reply := replies.pop(0), Exception):
            raise reply
        return reply

    mail.lookup(lambda batch: ow.ABSENT if replies else ow.PARTIAL)
    mail.complete(lambda batch: 4)

    @mail.records(every=0.1)
    def records(since):
        if not rows:
            raise ConnectionError
        asked.append(since)
        return rows

    assert await outcome(mail, "7") == 4
    rows += [ow.Listed("7", 4), ow.Listed("7", ow.PARTIAL)]
    await listings(asked)

    assert [hold.kind for hold in await app.holds()] == ["disputed"] * lost_first


def test_a_listing_reaches_back_to_the_first_attempt_of_what_was_sent_again():
    def reach(*starts):
        effect = SimpleNamespace(attempts=[SimpleNamespace(started=at) for at in starts])
        return _reach([effect], 9000, False)

    assert [reach(), reach(9001), reach(1000, 2000), reach(1000, 9001)] == [9000, 9000, 9000, 1000]


async def test_each_tenant_is_listed_apart(app):
    books = Books()
    charge = books.tool(app, settles_in=0.2)

    @charge.records(every=0.1)
    def records(since, tenant):
        return [ow.Listed(c.order, c.receipt) for c in books.charges if c.tenant == tenant]

    books.faults += ["lose_reply", "lose_request"]
    for tenant in ("east", "west"):
        with ow.tenant(tenant):
            await outcome(charge, "1")

    assert [(c.tenant, c.order) for c in books.charges] == [("east", "1"), ("west", "1")]


@pytest.mark.parametrize("change", ["a new hook", "a longer settles_in", "no more settles_in"])
async def test_a_deploy_has_no_earlier_attempt_ruled_out(app, change):
    books, asked = Books(), []
    async with ow.App(app.name) as earlier:
        charge = books.tool(earlier, settles_in=0)
        if change != "a new hook":
            lister(books, charge, [], fails=True)
        books.faults.append("lose_reply")
        await held(charge("1"))

    settles_in = {"a new hook": 0, "a longer settles_in": 600}.get(change)
    charge = books.tool(app, settles_in=settles_in)
    lister(Books(), charge, asked)  # its record has no id, or is not listed yet
    await app.holds()
    await until(lambda: len(asked) >= 8)

    assert books.counts == {"1": 1}
    assert [hold.kind for hold in await app.holds()] == ["unknown"]


async def test_what_a_connector_was_not_asked_about_is_not_lost(app, monkeypatch):
    books, asked = Books(), []
    charge = books.tool(app, settles_in=0, timeout=0.2)
    monkeypatch.setattr("onceward._app.listings.SKEW", 0)
    monkeypatch.setattr("onceward._app.listings._reach", lambda *_: 0.0)

    @charge.records(every=0.1, looks_back=0)
    def records(since, _effects):
        asked.append([effect.key for effect in _effects])
        return [ow.Listed(effect.id, ow.PENDING) for effect in _effects]

    await charge("old")
    books.faults.append("lose_reply")
    await held(charge("held"))
    await until(lambda: asked.count(["held"]) >= 3 or len(asked) > 100)

    assert [hold.kind for hold in await app.holds()] == ["unknown"]


async def test_a_records_hook_is_checked_when_it_is_declared(app):
    charge = Books().tool(app)
    with pytest.raises(ow.Invalid, match="must take `since`"):
        charge.records(lambda start, end: None)
    with pytest.raises(ow.Invalid, match="more than zero"):
        charge.records(every=0)(lambda since: [])


@pytest.mark.parametrize(
    ("stops", "options"),
    [
        (["says so"], {"lookup": False}),
        (["says so", "says so", ow.Refused("full")], {"lookup": False}),
        ([TimeoutError()], {"settles_in": 0.1}),
        ([TimeoutError(), TimeoutError()], {"settles_in": 0.1}),
    ],
)
async def test_half_a_batch_is_completed_with_no_person(app, stops, options):
    mailer = Mailer(app, *stops, **options)
    mailer.mail.complete(mailer.complete)

    assert await mailer.mail("7", list("abcd")) == 4

    assert mailer.sent == list("abcd")
    assert len(mailer.completions) == len(stops)
    assert len({id for id, _ in mailer.completions}) == 1
    assert await app.holds() == []


@pytest.mark.parametrize("settles_in", [None, 600])
async def test_nothing_is_completed_while_the_first_request_may_go_on(app, settles_in):
    mailer = Mailer(app, TimeoutError(), settles_in=settles_in, wait=0.5)
    mailer.mail.complete(mailer.complete)

    await held(mailer.mail("7", list("abc")))

    await hold_of(app, "partial")
    assert (mailer.sent, mailer.completions) == (["a"], [])


async def test_a_completion_that_was_turned_away_waits_as_it_was_told(app):
    mailer = Mailer(app, "says so", ow.NotSent("busy", retry_after=0.7), lookup=False)
    mailer.mail.complete(mailer.complete)

    await mailer.mail("7", list("abcd"))

    (_, first), (_, second) = mailer.completions
    assert second - first >= 0.7


async def test_a_listing_that_shows_a_part_has_it_completed(app):
    mailer = Mailer(app, TimeoutError(), lookup=False, settles_in=0.1)
    mailer.mail.complete(mailer.complete)

    @mailer.mail.records(every=0.1)
    def batches(since):
        return [ow.Listed("7", 3 if len(mailer.sent) == 3 else ow.PARTIAL)] * bool(mailer.sent)

    assert await outcome(lambda batch: mailer.mail(batch, list("abc")), "7") == 3
    assert mailer.sent == list("abc")


async def test_nobody_is_asked_to_complete_what_workers_are_completing(app):
    mailer = Mailer(app, TimeoutError(), settles_in=600, wait=0.5)
    mailer.mail.complete(mailer.complete)

    await held(mailer.mail("7", list("abc")))

    assert "first stop them" in (await hold_of(app, "partial")).action


async def test_a_completed_batch_can_be_undone(app):
    mailer, recalled = Mailer(app, "says so", lookup=False), []
    mailer.mail.complete(mailer.complete)

    @mailer.mail.undo
    async def recall(count: int) -> None:
        recalled.append(count)

    @app.workflow(key="batch")
    async def announce(batch: str):
        await mailer.mail(batch, list("abc"))
        raise ValueError("withdrawn")

    await aborted(announce("7"))

    assert (mailer.sent, recalled) == (list("abc"), [3])


async def test_a_new_hook_completes_what_was_held_before(app, ledger):
    mailer = Mailer(app, "says so", lookup=False)
    id = (await held(mailer.mail("7", list("abc")))).effect_id
    await asyncio.sleep(0.3)
    assert mailer.sent == ["a"]

    async with ow.App(app.name) as deployed:
        later = Mailer(deployed, lookup=False)
        later.sent = mailer.sent
        later.mail.complete(later.complete)
        await reaches(deployed, id, "committed")

    assert mailer.sent == list("abc")
