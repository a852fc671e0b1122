"""The inbox over HTTP: its pages, its words, and which decisions it takes."""

import asyncio
import re

import pytest
from support import console as consoles
from support import street as streets
from support.commands import refusal, report, run
from support.inbox import card, cards, decide, deciders, listed, published, words
from support.shop import Provider, held, tool
from support.street import aborted
from support.waiting import reaches, until

import onceward as ow
from onceward._ledger.connection import Line
from onceward._ledger.inbox import Piles, Place
from onceward._ledger.sql import SQL
from onceward._web.console.inbox import PAGE_SIZE
from onceward._web.console.inbox_forms import read_token

console, street = consoles.console, streets.street


def looks(ledger):
    return len(deciders(ledger, "looked"))


async def test_pages_filters_and_lookups_find_each_item_once(app, street, console, ledger):
    pay, mail = street.tool("pay", approval=True), street.tool("mail")
    ids = [(await held(pay(str(n)))).effect_id for n in range(PAGE_SIZE + 3)]
    street.faults["mail"].append("lose_reply")

    async def turn():
        async with app.begin("chat 7"):
            await mail("7")

    ids.append((await held(turn())).effect_id)
    client = await console.client()

    async def found(**query):
        return [card.id for card in await listed(client, **query)]

    async def walk():
        first = await client.get("/")
        after = re.search(r'name="to" value=".*?after=(.+?)"', first.text)[1]
        return [card.id for card in cards(first)] + await found(after=after)

    assert await walk() == ids
    assert "All 29 Holds 1 Approvals 28 Residue 0" in words((await client.get("/")).text)
    for query in ({"tool": "mail"}, {"what": "hold"}, {"id": "chat 7"}, {"id": f" {ids[-1]}-r1"}):
        assert await found(**query) == ids[-1:]
    for query in ({"app": "other"}, {"what": "hold", "tool": "pay"}, {"id": "\0"}, {"tool": "\0"}):
        assert await found(**query) == []
    for query in ({"after": "9" * 30 + ".QQ"}, {"after": "1.AA"}, {"what": "else"}):
        assert (await client.get("/", params=query)).status_code == 400
    assert [hold["effect_id"] for hold in await report("holds", "--limit", "2")] == ids[:2]

    # A broken record is noted when it is read, which shows what a page and a decision have read.
    last = f"effect:{ids[-2][:32]}"
    ledger.sql("UPDATE onceward.log SET payload = '{}' WHERE destination = %s", [last])
    first = (await listed(client))[0]
    await decide(client, first, "deny")
    with pytest.raises(ow.Conflict):
        await app.resolve(first.id, happened=True, by="bo")
    assert ledger.sql("SELECT stream FROM onceward.streams WHERE fault IS NOT NULL") == []
    (broken,) = await listed(client, id=ids[-2])
    assert (broken.kind, broken.choices) == ("bad_seal", {})

    ledger.sql("UPDATE onceward.streams SET held_at = '2020-01-01Z' WHERE held_at IS NOT NULL")
    assert sorted(await walk()) == sorted(["", *ids[1:-2], ids[-1]])


async def test_each_choice_causes_what_it_says(app, street, console, ledger):
    charge, mail = street.tool("charge", undo=True), street.tool("mail")

    @app.workflow(key="order")
    async def book(order: str) -> None:
        await charge(order)
        await mail(order)

    street.faults["mail"] += [TimeoutError("no reply"), TimeoutError("no reply"), "lose_reply"]
    ids = [(await held(book(order))).effect_id for order in "123"]
    client = await console.client()
    again, unwanted, standing = [await card(client, id) for id in ids]
    assert list(again.choices) == ["happened", "not_happened", "abort"]
    assert f"Id sent {again.id} Key 1 Between" in again.text

    assert "mail is sent again" in again.choices["not_happened"]
    await decide(client, again, "not_happened")
    await reaches(app, "book:1", "committed")

    assert "1 effect is undone" in unwanted.choices["abort"]
    await decide(client, unwanted, "abort")
    await decide(client, unwanted, "not_happened", 409)
    unwanted = await card(client, unwanted.id)
    assert list(unwanted.choices) == ["happened", "not_happened"]
    assert "Nothing is sent" in unwanted.choices["not_happened"]
    await decide(client, unwanted, "not_happened")
    await reaches(app, "book:2", "aborted")

    await decide(client, standing, "abort")
    standing = await card(client, standing.id)
    assert "becomes residue" in standing.choices["happened"]
    await decide(client, standing, "happened")
    await reaches(app, "book:3", "residue")
    (residue,) = await listed(client, what="residue")
    assert list(residue.choices) == ["accept"]
    await decide(client, residue, "accept", note="the guest was told")

    assert await listed(client) == []
    assert deciders(ledger, "accepted") == ["ada"]
    assert street.acts[3:] == ["mail 3", "mail 1", "undo-charge 2", "undo-charge 3"]


async def test_a_fruitless_lookup_is_no_change_but_a_new_attempt_is(app, console, ledger):
    provider = Provider("lose_request", "lose_request")
    id = (await held(tool(app, "reserve", provider, lookup=True, wait=0.1)("7"))).effect_id
    client = await console.client()
    seen, before = await card(client, id), looks(ledger)

    await decide(client, seen, "look_again")
    await until(lambda: looks(ledger) > before + 1)
    await decide(client, seen, "not_happened")
    await card(client, id, saying="Attempt 2: outcome unknown")

    refused = await decide(client, seen, "happened", 409, result='{"receipt": 9}')
    assert "It has changed since you saw it" in words(refused.text)
    assert '{"receipt": 9}' in words(refused.text)
    await decide(client, cards(refused)[0], "not_happened")
    await reaches(app, id, "committed")
    assert provider.acts == ["7"]
    assert deciders(ledger, "prompted") == ["ada"]


async def test_a_change_between_the_check_and_the_write_refuses_the_decision(app, street, ledger):
    from support.site import operating

    from onceward._ledger.inbox import Place
    from onceward._ops.session import OperatorSession
    from onceward._web.console.inbox_items import InboxSession

    street.faults["mail"] += [TimeoutError("no reply")] * 2
    id = (await held(street.tool("mail")("7"))).effect_id

    async def overtaken():
        (item,) = (await InboxSession(host).search(id, [], Place(), 1)).items
        append = host.ledger.append

        async def late(write):
            host.ledger.append = append
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(meanwhile(), loop))
            return await append(write)

        host.ledger.append = late
        await OperatorSession(host, seen=item.seen).resolve(id, False, [], "ada")

    async def meanwhile():
        await app.resolve(id, happened=False, by="bo")
        await until(lambda: len(deciders(ledger, "observed")) == 2)

    loop = asyncio.get_running_loop()
    with operating(ledger) as host, pytest.raises(ow.Conflict, match="changed since you saw it"):
        await overtaken()
    assert deciders(ledger, "decided") == ["bo"]


async def test_a_correction_is_typed_and_leaves_secrets_alone(app, console, ledger):
    sent, password = [], "correct horse battery"

    @app.tool(key="user", approval=True, secret=["password"])
    async def enrol(user: str, password: str, seats: int, plan: str) -> None:
        sent.append((password, seats, plan))

    id = (await held(enrol("u", password, 3, "free"))).effect_id
    await published(ledger, "enrol")
    client, viewer = await console.client(), await console.client("vi", "viewer")
    asked = await card(client, id)
    assert list(asked.fields) == ["seats", "plan"]
    seats, plan = asked.fields.values()

    assert (await card(viewer, id)).choices == {}
    await decide(viewer, asked, "approve", 403)
    for choice, typed, cause in [
        ("correct", "1,000", "seats must be a whole number"),
        ("correct", "2.5", "seats must be a whole number"),
        ("correct", "3", "No argument was edited"),
        ("approve", "4", "You have edited seats"),
    ]:
        reply = await decide(client, asked, choice, 400, **{seats: typed})
        assert cause in words(reply.text)
        assert f'value="{typed}"' in reply.text
        assert password not in reply.text
    await decide(client, asked, "happened", 409)
    await decide(client, asked, "correct", **{seats: " 4", plan: "007", "argument-0": "[secret]"})

    await reaches(app, id, "committed")
    assert sent == [(password, 4, "007")]
    assert "last decision on it was by ada" in (await decide(client, asked, "deny", 409)).text


async def test_in_bulk_each_item_is_decided_apart_and_only_once_confirmed(app, street, console):
    pay = street.tool("pay", approval=True)
    ids = [(await held(pay(order, 5))).effect_id for order in "123"]
    street.faults["mail"].append(TimeoutError("no reply"))
    await held(street.tool("mail")("4"))
    client = await console.client()
    tokens = [card.token for card in await listed(client)]
    form = {"item": tokens, "bulk": "approve"} | {read_token(t).tick: "on" for t in tokens}

    review = await client.submit("/inbox/bulk", **form)
    assert "can be recorded for 3 of 4" in review.text
    assert len(await listed(client)) == 4
    await app.deny(ids[1], by="bo")
    stranger, id = await console.client("cy"), review.url.params["id"]
    assert (await stranger.submit("/inbox/confirm", review=id)).status_code == 404

    async def confirmed():
        told = words((await client.submit("/inbox/confirm", review=id)).text)
        return "is being recorded" not in told and told

    told = await until(confirmed)

    assert "was recorded for 2 of 4" in told
    assert "was by bo" in told
    assert "That choice is not open" in told
    await until(lambda: sorted(street.acts) == ["pay 1 5", "pay 3 5"])
    assert "Tick at least one" in (await client.submit("/inbox/bulk", bulk="deny")).text
    assert (await client.submit("/inbox/bulk", item="nonsense", bulk="deny")).status_code == 400


async def test_a_workflows_own_hold_and_a_held_message_are_cleared(app, street, console):
    mail, post, handled = street.tool("mail"), street.tool("post"), []

    @app.workflow(key="order")
    async def book(order: str) -> None:
        await mail(order)
        await post.on_commit(order, 2)

    @app.inbox("billing", tries=1)
    async def bill(message: ow.Message) -> None:
        handled.append(street.act("bill"))

    await post("taken", 1)
    street.faults["post"].append(ow.Refused("closed"))
    street.faults["bill"].append(RuntimeError("no such account"))
    await held(book("7"))
    others = (await held(book("taken"))).effect_id
    id = await app.send("billing", {"cents": 5}, key="7")
    client = await console.client()

    refused = await card(client, "book:7", "refused")
    assert "asks for post again" in refused.choices["not_happened"]
    await decide(client, refused, "not_happened")
    await reaches(app, "book:7", "committed")
    await decide(client, await card(client, others, "refused"), "happened")
    await reaches(app, "book:taken", "committed")

    message = await card(client, id, "failing", "no such account")
    assert [card.id for card in await listed(client, what="message")] == [id]
    await decide(client, message, "not_happened")
    await until(lambda: handled)
    await decide(client, message, "abort", 409)
    assert street.acts == ["post taken 1", "mail 7", "mail taken", "post 7 2", "bill"]


async def test_aborting_a_workflow_leaves_the_message_that_it_is_named_after(
    app, street, console, ledger
):
    message = await app.send("billing", {"cents": 5}, key="7")
    mail = street.tool("mail")
    street.faults["mail"].append("lose_reply")

    async def turn():
        async with app.begin(message):
            await mail("7")

    id = (await held(turn())).effect_id
    client = await console.client()

    await decide(client, await card(client, id), "abort")

    assert (deciders(ledger, "discarded"), deciders(ledger, "aborting")) == ([], ["ada"])


async def test_the_command_line_looks_again_and_accepts_residue(app, street, ledger):
    mail, provider = street.tool("mail"), Provider("lose_request")

    @app.workflow(key="order")
    async def book(order: str) -> None:
        await mail(order)
        raise ValueError("sold out")

    (residue,) = (await aborted(book("7"))).residue
    id = (await held(tool(app, "reserve", provider, lookup=True, wait=0.1)("7"))).effect_id

    assert [hold["kind"] for hold in await report("holds")] == ["residue", "unknown"]
    assert "no residue" in await refusal("resolve", id, "--accept-residue")
    await run("resolve", id, "--look-again", "--by", "ada")
    await run("resolve", residue.effect_id, "--accept-residue", "--note", "told", "--by", "bo")

    assert (deciders(ledger, "prompted"), deciders(ledger, "accepted")) == (["ada"], ["bo"])
    assert [hold.kind for hold in await app.holds()] == ["unknown"]


@pytest.mark.parametrize("apart", ["1 ms", "0 ms"])  # a quarantine holds many at one moment
def test_a_page_reads_few_rows_of_a_high_pile_with_or_without_statistics(ledger, apart):
    ledger.sql(
        "INSERT INTO onceward.streams "
        "(head, opened_at, held_at, blocked, stream, app, code, state) "
        "SELECT 1, now(), '2020-01-01Z'::timestamptz + n * %s::interval, false, "
        "'effect:' || md5(n::text), 'shop', 'tool:mail', 'open' FROM generate_series(1, 5000) n",
        [apart],
    )
    (deep,) = ledger.sql(
        "SELECT held_at, stream FROM onceward.streams ORDER BY 1, 2 OFFSET 4000 LIMIT 1"
    )
    pile = {"apps": ["shop"], "codes": ["tool:mail"], "topics": [""], "most": PAGE_SIZE}

    for _ in range(2):
        for after in (Place(), Place(*deep)):
            explain = b"EXPLAIN ANALYZE " + SQL["oldest_in_piles"]
            plan = [line for (line,) in ledger.sql(explain, pile | after._asdict())]
            (scan,) = (n for n, line in enumerate(plan) if "streams_inbox" in line)
            read = re.findall(r"(?:actual.* rows=|Filter: )(\d+)", "\n".join(plan[scan : scan + 4]))
            assert PAGE_SIZE <= sum(map(int, read)) <= PAGE_SIZE + 2, plan
        ledger.sql("ANALYZE onceward.streams")


async def test_the_longest_names_fit_in_the_index_and_are_each_listed_once(ledger):
    name = "".join(chr(0x20000 + n * 7919 % 40000) for n in range(511))  # of 4 bytes each
    streams = [f"workflow:{name[:128]}:{name}{last}" for last in "cab"]
    ledger.sql(
        "INSERT INTO onceward.streams "
        "(head, opened_at, held_at, blocked, stream, app, code, state) "
        "SELECT 1, now(), '2020-01-01Z', false, unnest(%s::text[]), %s, %s, 'open'",
        [streams, name[:128], f"workflow:{name[-128:]}"],
    )
    piles, found = Piles(line := Line(ledger.owner_url, 30)), [Place()]
    while page := await piles.oldest(await piles.all(), found[-1], 1):
        found += page
    await line.close()
    assert [place.stream for place in found[1:]] == sorted(streams)


async def test_an_older_tab_does_not_drop_a_correction(app, street, console):
    id = (await held(street.tool("pay", approval=True)("1", 9000))).effect_id
    client = await console.client()
    item = await card(client, id)
    token, cents = read_token(item.token), item.fields["cents"]

    async def reviewed(page, text, **more):
        form = {"item": item.token, token.tick: "on", "page": page, cents: text, **more}
        return words((await client.submit("/inbox/bulk", bulk="approve", **form)).text)

    assert "You have edited cents" in await reviewed("newer", "40")
    assert "You have edited cents" in await reviewed("older", "9000")
    assert "recorded for 1 of 1" in await reviewed("newer", "9000")

    await reviewed("newer", "40")
    drawn = re.search(r'name="(drawn\.\w+)"', (await client.get("/")).text)[1]
    assert "recorded for 1 of 1" in await reviewed("newest", "9000", **{drawn: ""})
