"""One effect: when it is sent again, and when it is held."""

import asyncio
import contextvars
import threading
import time

import pytest
from support.shop import Provider, held, tool
from support.waiting import reaches, until

import onceward as ow


async def test_the_same_key_again_gives_the_first_result(app):
    bank = Provider()
    charge = tool(app, "charge", bank)

    assert await charge("7", 900) == await charge("7", 900) == {"receipt": 1}
    assert await charge("8", 900) == {"receipt": 2}
    assert bank.acts == ["7", "8"]


async def test_many_callers_at_once_cause_one_effect(app):
    bank = Provider()
    charge = tool(app, "charge", bank)

    assert await asyncio.gather(*(charge("7") for _ in range(30))) == [{"receipt": 1}] * 30
    assert len(bank.requests) == 1


async def test_other_arguments_under_one_key_are_a_conflict(app):
    bank = Provider()
    charge = tool(app, "charge", bank)
    await charge("7", 900)

    with pytest.raises(ow.Conflict, match=r'cents was 900 and is now 950.*\{"receipt":1\}'):
        await charge("7", 950)
    assert len(bank.requests) == 1


async def test_a_refusal_frees_the_key_under_a_new_id(app):
    bank = Provider(ow.Refused("card declined"))
    charge = tool(app, "charge", bank)

    with pytest.raises(ow.Refused, match="card declined") as refused:
        await charge("7", 900)
    await charge("7", 950)

    assert bank.requests[0] == refused.value.effect_id != bank.requests[1]
    assert bank.acts == ["7"]


async def test_what_was_not_sent_is_tried_again_no_sooner_than_asked(app):
    times = []

    @app.tool
    async def charge():
        times.append(time.monotonic())
        if len(times) == 1:
            raise ow.NotSent("rate limited", retry_after=0.6)

    await charge()
    assert len(times) == 2
    assert times[1] - times[0] >= 0.55


async def test_what_is_never_sent_is_held_and_goes_out_later(app):
    bank = Provider(*[ow.NotSent("connection refused")] * 1000)
    charge = tool(app, "charge", bank, wait=0.2)

    error = await held(charge("7"))
    assert "has not happened yet: connection refused" in error.reason
    bank.faults.clear()

    await reaches(app, error.effect_id, "committed")
    assert bank.acts == ["7"]


async def test_a_person_can_stop_a_call_that_was_never_sent(app):
    bank = Provider(*[ow.NotSent()] * 1000)
    charge = tool(app, "charge", bank, wait=0.1)
    error = await held(charge("7"))

    await app.abort(error.effect_id, by="operator")

    await reaches(app, error.effect_id, "aborted")
    assert await app.holds() == []


@pytest.mark.parametrize("fault", ["lose_reply", "lose_request"])
async def test_a_black_box_is_never_asked_twice(app, fault):
    mail = Provider(fault)
    send = tool(app, "send", mail)

    first, second = await held(send("7")), await held(send("7"))

    assert first.effect_id == second.effect_id
    assert [(hold.effect_id, hold.kind) for hold in await app.holds()] == [
        (first.effect_id, "unknown")
    ]
    assert len(mail.requests) == 1


@pytest.mark.parametrize("fault", ["lose_reply", "lose_request"])
@pytest.mark.parametrize(
    "contract",
    [{"dedupes_for": 3600}, {"lookup": True, "settles_in": 0.2}, {"void": True}],
    ids=["deduplicating", "lookup", "voidable"],
)
async def test_proof_ends_an_unknown_with_one_effect(app, contract, fault):
    bank = Provider(fault, fault, dedupes="dedupes_for" in contract)
    charge = tool(app, "charge", bank, **contract)

    assert await charge("7") == {"receipt": 1}
    assert bank.acts == ["7"]
    assert await app.holds() == []


async def test_an_idempotent_tool_is_repeated(app):
    store = Provider("lose_reply")
    await tool(app, "put", store, idempotent=True)("7")
    assert len(store.requests) == 2


async def test_nothing_is_sent_again_outside_the_deduplication_window(app):
    bank = Provider(*["lose_reply"] * 1000, dedupes=True)
    charge = tool(app, "charge", bank, dedupes_for=1.5, timeout=0.5)
    began = time.monotonic()

    await held(charge("7"))  # with the window over, there is no proof left to wait for

    assert time.monotonic() - began < 30
    assert len(bank.requests) < 10
    assert bank.acts == ["7"]


async def test_a_voided_id_is_not_used_again_and_its_late_request_does_nothing(app):
    bank = Provider("delay")
    await tool(app, "charge", bank, void=True)("7")
    bank.land()

    assert len(set(bank.requests)) == 2
    assert bank.acts == ["7"]


async def test_finding_nothing_proves_nothing_without_settles_in(app):
    bank = Provider("delay")
    charge = tool(app, "charge", bank, lookup=True, wait=0.5)

    error = await held(charge("7"))
    assert "settles_in" in error.reason
    bank.land()

    await reaches(app, error.effect_id, "committed")
    assert len(bank.requests) == 1


async def test_finding_nothing_proves_nothing_once_the_provider_may_have_forgotten(app):
    bank, looks = Provider("lose_reply"), []
    charge = tool(app, "charge", bank, settles_in=0.1, wait=1.5)

    @charge.lookup(retained_for=0.3)
    async def find(order):
        looks.append(await asyncio.sleep(0.35))
        return ow.ABSENT

    await held(charge("7"))
    assert len(looks) >= 2
    assert len(bank.requests) == 1


@pytest.mark.parametrize("nothing", [None, False, [], {}, "", 0])
async def test_a_lookup_that_returns_nothing_confirms_nothing(app, nothing):
    bank = Provider("lose_request")
    charge = tool(app, "charge", bank, settles_in=0, wait=0.3)
    charge.lookup(lambda order: nothing)

    assert "return the result or ABSENT" in (await held(charge("7"))).reason
    assert len(bank.requests) == 1


async def test_a_refusal_says_nothing_of_an_earlier_unknown_attempt(app):
    bank = Provider("lose_reply", ow.Refused("401"), ow.NotSent(), dedupes=True)
    assert await tool(app, "charge", bank, dedupes_for=3600)("7") == {"receipt": 1}
    assert bank.acts == ["7"]


async def test_a_stored_refusal_speaks_for_all_attempts(app):
    bank = Provider("lose_request", ow.Refused("declined", stored=True), dedupes=True)
    with pytest.raises(ow.Refused, match="declined"):
        await tool(app, "charge", bank, dedupes_for=3600)("7")


async def test_only_a_deduplicating_provider_can_store_a_refusal(app):
    store = Provider("lose_reply", *[ow.Refused("412", stored=True)] * 1000)
    await held(tool(app, "put", store, idempotent=True, wait=0.4)("7"))
    assert len(store.requests) > 1


@pytest.mark.parametrize("read_only", [False, True])
async def test_the_refusal_of_a_tool_inside_a_tool_is_not_the_outer_ones(app, read_only):
    bank = Provider()
    inner = tool(app, "inner", Provider(ow.Refused("no")), read_only=read_only)

    @app.tool(key="order")
    async def charge(order: str):
        bank.send(order)
        await inner(order)

    await held(charge("7"))
    await held(charge("7"))
    assert bank.acts == ["7"]


async def test_a_classifier_reads_returned_errors_and_pending_results(app):
    replies = iter([{"status": "declined"}, {"status": "pending"}])
    found = {"status": "pending"}

    @app.tool(key="order", settles_in=0, wait=0.3)
    async def refund(order: str) -> dict:
        return next(replies)

    @refund.classify
    def read(result):
        if result["status"] == "declined":
            raise ow.Refused("declined")
        return ow.PENDING if result["status"] == "pending" else None

    refund.lookup(lambda order: dict(found))

    with pytest.raises(ow.Refused):
        await refund("7")
    error = await held(refund("7"))
    found["status"] = "paid"
    assert (await reaches(app, error.effect_id, "committed")).result == {"status": "paid"}


async def test_a_caller_that_gives_up_does_not_cancel_the_attempt(app):
    bank, started, go = Provider(), asyncio.Event(), asyncio.Event()

    @app.tool(key="order")
    async def charge(order: str):
        started.set()
        await go.wait()
        return bank.send(order)

    call = asyncio.create_task(charge("7"))
    await started.wait()
    call.cancel()
    await asyncio.wait([call])
    go.set()

    assert await charge("7") == {"receipt": 1}
    assert len(bank.requests) == 1


async def test_a_thread_that_outlives_its_timeout_has_not_settled(app):
    bank, go, looks = Provider(), threading.Event(), []

    @app.tool(key="order", timeout=0.1, settles_in=0.05)
    def charge(order: str):
        go.wait(30)
        return bank.send(order)

    @charge.lookup
    def find(order):
        looks.append(order)
        return bank.find()

    call = asyncio.create_task(asyncio.to_thread(charge, "7"))
    await until(lambda: len(looks) >= 5)
    go.set()

    assert await call == {"receipt": 1}
    assert len(bank.requests) == 1


async def test_with_no_key_a_call_is_new_unless_one_like_it_is_unresolved(app):
    mail = Provider(None, None, "lose_reply")
    send = tool(app, "send", mail, key=None)
    await send("a")
    await send("a")

    assert (await held(send("a"))).effect_id == (await held(send("a"))).effect_id
    await send("b")
    assert mail.acts == ["a", "a", "a", "b"]


async def test_a_person_says_that_it_happened(app):
    mail = Provider("lose_reply")
    send = tool(app, "send", mail)
    error = await held(send("7"))

    await app.resolve(error.effect_id, happened=True, result={"receipt": 1}, by="operator")

    assert await send("7") == {"receipt": 1}
    assert await app.holds() == []
    with pytest.raises(ow.Conflict, match="already confirmed, as operator decided"):
        await app.resolve(error.effect_id, happened=False, by="another operator")
    assert len(mail.requests) == 1


async def test_a_person_says_that_it_did_not_happen(app):
    mail = Provider("lose_request")
    error = await held(tool(app, "send", mail)("7"))

    await app.resolve(error.effect_id, happened=False, by="operator")

    await reaches(app, error.effect_id, "committed")
    assert mail.acts == ["7"]


@pytest.mark.parametrize("happened", [True, False])
async def test_a_late_reply_that_contradicts_a_person_reopens_the_effect(app, happened):
    go, calls = threading.Event(), []

    @app.tool(key="order", timeout=0.1, wait=0)
    def send(order: str):
        calls.append(order)
        if len(calls) == 1:
            go.wait(30)
            if happened:
                raise ow.Refused("no such address")

    error = await held(asyncio.to_thread(send, "7"))
    await app.resolve(error.effect_id, happened=happened, by="operator")
    await reaches(app, error.effect_id, "committed")
    go.set()

    (hold,) = await until(app.holds)
    assert (hold.effect_id, hold.kind) == (error.effect_id, "disputed")
    await held(asyncio.to_thread(send, "7"))
    await app.resolve(error.effect_id, happened=True, by="operator")
    assert await app.holds() == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"effect_id": "nonsense"}, "no effect with the id"),
        ({"effect_id": "0" * 32 + "-1"}, "no effect with the id"),
        ({"by": " "}, "name of who made it"),
        ({"happened": "no"}, "True or False"),
        ({"happened": False, "result": 1}, "has no result"),
        ({"result": float("nan")}, "cannot be stored"),
    ],
)
async def test_a_decision_that_makes_no_sense_changes_nothing(app, arguments, cause):
    error = await held(tool(app, "send", Provider("lose_reply"))("7"))
    with pytest.raises(ow.Invalid, match=cause):
        await app.resolve(**{"effect_id": error.effect_id, "happened": True, "by": "x"} | arguments)
    assert len(await app.holds()) == 1


async def test_apps_have_keys_and_holds_of_their_own(app):
    mail = Provider("lose_reply")
    error = await held(tool(app, "send", mail)("7"))

    async with ow.App("other") as other:
        await tool(other, "send", mail)("7")
        assert await other.holds() == []
        with pytest.raises(ow.Invalid):
            await other.resolve(error.effect_id, happened=True, by="operator")
    assert len(set(mail.requests)) == 2


async def test_a_promise_added_later_does_not_cover_earlier_attempts(ledger):
    bank = Provider("lose_request")
    async with ow.App("shop") as old:
        await held(tool(old, "charge", bank)("7"))
    async with ow.App("shop") as new:
        options = {"dedupes_for": 3600, "idempotent": True, "settles_in": 0, "lookup": True}
        await held(asyncio.wait_for(tool(new, "charge", bank, wait=0.5, **options)("7"), 10))
    assert len(bank.requests) == 1


async def test_a_promise_withdrawn_later_is_withdrawn_for_earlier_attempts(ledger):
    bank = Provider(*["lose_reply"] * 1000)
    async with ow.App("shop") as old:
        await held(tool(old, "charge", bank, dedupes_for=3600, wait=0)("7"))
    sent = len(bank.requests)
    async with ow.App("shop") as new:
        tool(new, "charge", bank)
        await until(lambda: ledger.sql("SELECT 1 FROM onceward.streams WHERE due_at IS NULL"))
    assert len(bank.requests) == sent


async def test_a_lookup_added_later_ends_earlier_holds(ledger):
    bank = Provider("lose_reply")
    async with ow.App("shop") as old:
        error = await held(tool(old, "charge", bank)("7"))
    async with ow.App("shop") as new:
        tool(new, "charge", bank, lookup=True)
        await reaches(new, error.effect_id, "committed")


async def test_a_read_is_tried_again_and_never_held(app):
    catalogue = Provider("lose_request", None, *["lose_request"] * 3)
    price = tool(app, "price", catalogue, read_only=True)

    assert await price("7") == {"receipt": 1}
    with pytest.raises(ow.Error, match="only reads"):
        await price("7")
    assert await app.holds() == []


async def test_an_async_call_has_not_ended_while_its_thread_runs(app):
    go, bank, looks = threading.Event(), Provider(), []

    def blocking(context, order):
        go.wait(30)
        context.run(bank.send, order)

    @app.tool(key="how", timeout=0.1, settles_in=0.05)
    async def charge(how: str):
        if how == "to_thread":
            await asyncio.gather(asyncio.to_thread(blocking, contextvars.copy_context(), how))
        else:
            loop = asyncio.get_running_loop()
            await loop.run_in_executor(None, blocking, contextvars.copy_context(), how)

    charge.lookup(lambda how: looks.append(how) or bank.find())

    calls = asyncio.gather(charge("to_thread"), charge("executor"))
    await until(lambda: min(looks.count("to_thread"), looks.count("executor")) >= 5)
    go.set()

    await calls
    assert sorted(bank.acts) == ["executor", "to_thread"]


async def test_a_late_result_takes_the_place_of_none_from_a_person(app):
    go = threading.Event()
    send = app.tool(name="send", timeout=0.1, wait=0)(lambda: go.wait(30) and "message 1")
    error = await held(asyncio.to_thread(send))
    await app.resolve(error.effect_id, happened=True, by="operator")
    go.set()

    async def result():
        return (await app.status(error.effect_id)).result

    assert await until(result) == "message 1"


async def test_half_a_batch_is_held_and_never_repeated(app):
    rows, requests = [], []

    @app.tool(key="batch", dedupes_for=600, settles_in=0)
    async def import_rows(batch: str) -> int:
        requests.append(batch)
        rows.append("first")
        raise ConnectionError("cut off before the second row")

    @import_rows.lookup
    async def count_rows():
        return {0: ow.ABSENT, 1: ow.PARTIAL, 2: 2}[len(rows)]

    error = await held(import_rows("a"))
    assert "Only part of import_rows" in error.reason
    assert [hold.kind for hold in await app.holds()] == ["partial"]

    rows.append("second")
    assert (await reaches(app, error.effect_id, "committed")).result == 2
    assert requests == ["a"]


@pytest.mark.parametrize("classified", [False, True])
async def test_a_tool_that_reports_half_a_batch_is_held_and_never_repeated(app, classified):
    requests = []

    @app.tool(key="batch", dedupes_for=600)
    async def import_rows(batch: str):
        requests.append(batch)
        return {"failed": 1} if classified else ow.PARTIAL

    if classified:
        import_rows.classify(lambda result: ow.PARTIAL if result["failed"] else None)

    error = await held(import_rows("a"))
    assert [hold.kind for hold in await app.holds()] == ["partial"]

    await app.resolve(error.effect_id, happened=True, result={"failed": 0}, by="Operator")
    assert await import_rows("a") == {"failed": 0}
    assert requests == ["a"]


async def test_a_reply_from_beyond_the_providers_window_is_disputed(app):
    bank, stalled = Provider(), threading.Event()

    @app.tool(key="order", dedupes_for=3, timeout=0.2)
    def charge(order: str) -> dict:
        if ow.current().number == 1:
            stalled.wait()
        return bank.send(order)

    assert await asyncio.to_thread(charge, "7") == {"receipt": 1}
    await asyncio.sleep(3)  # the window itself
    stalled.set()

    (hold,) = await until(app.holds)
    assert (hold.kind, bank.acts) == ("disputed", ["7", "7"])
    assert "perhaps a second time" in hold.reason


@pytest.mark.parametrize("found", [False, True])
async def test_a_lookup_that_finds_nothing_confirms_no_tool_that_returns_nothing(app, found):
    @app.tool(key="order", wait=0.5)
    async def mail(order: str) -> None:
        raise TimeoutError

    mail.lookup(lambda order: {"7": True}.get(order if found else "8"))

    if found:
        assert await mail("7") is None
    else:
        assert "return True or ABSENT" in (await held(mail("7"))).reason
