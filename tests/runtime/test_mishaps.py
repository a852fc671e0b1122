"""Bugs and passing failures hold a workflow. Only what it raises on purpose undoes anything."""

import asyncio
import contextlib
import decimal
import json
import pickle
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pydantic
import pytest
from support.deploys import as_printed, command_line, deployed, hold_of
from support.shop import Provider, held, tool
from support.waiting import reaches, until

import onceward as ow
from onceward._core.workflow.failures import nature, nature_in_step

REQUEST = httpx.Request("POST", "http://127.0.0.1/v1")


class SoldOut(LookupError):
    pass


class NoRate(Exception):
    def __init__(self, carrier, code):
        super().__init__(f"{carrier} gave {code}")
        self.carrier, self.fee = carrier, decimal.Decimal("7.50")


class Seats(pydantic.BaseModel):
    count: int


def fail(error, cause=None):
    raise error from cause


def raised(action):
    try:
        action()
    except BaseException as error:
        return error
    raise AssertionError("nothing was raised")


def status(code):
    return httpx.Response(code, request=REQUEST)


def in_a_pool(error):
    with ThreadPoolExecutor() as pool:
        pool.submit(fail, error).result()


def closed_client():
    with httpx.Client() as client:
        pass
    client.send(REQUEST)


NATURES = [
    (lambda: fail(ValueError("sold out")), "deliberate"),
    (lambda: fail(RuntimeError("sold out")), "deliberate"),
    (lambda: fail(SoldOut()), "deliberate"),
    (lambda: fail(ow.Refused("declined")), "deliberate"),
    (lambda: fail(SoldOut(), TimeoutError()), "deliberate"),
    (lambda: in_a_pool(ValueError("sold out")), "deliberate"),
    (lambda: status(401).raise_for_status(), "bug"),
    (lambda: {}["seat"], "bug"),
    (lambda: fail(KeyError("seat")), "bug"),
    (lambda: None.seat, "bug"),
    (lambda: 1 + "1", "bug"),
    (lambda: decimal.Decimal("x"), "bug"),
    (lambda: int("x"), "bug"),
    (lambda: json.loads("<html>"), "bug"),
    (lambda: Seats(count="many"), "bug"),
    (lambda: open("/no such folder/file"), "bug"),  # noqa: SIM115
    (lambda: __import__("no_such_module"), "bug"),
    (lambda: fail(AssertionError()), "bug"),
    (closed_client, "bug"),
    (lambda: fail(ow.Invalid("it cannot be stored")), "bug"),
    (lambda: fail(ExceptionGroup("", [ValueError(), TypeError()])), "bug"),
    (lambda: fail(TimeoutError()), "passing"),
    (lambda: fail(ConnectionResetError()), "passing"),
    (lambda: fail(httpx.ReadTimeout("slow")), "passing"),
    (lambda: status(429).raise_for_status(), "passing"),
    (lambda: status(503).raise_for_status(), "passing"),
    (lambda: fail(urllib.error.URLError(ConnectionRefusedError())), "passing"),
    (lambda: fail(openai.APITimeoutError(REQUEST)), "passing"),
    (lambda: fail(openai.InternalServerError("", response=status(529), body=None)), "passing"),
]


@pytest.mark.parametrize(("action", "expected"), NATURES)
def test_what_an_exception_counts_as(action, expected):
    assert nature(raised(action)) == expected


def test_a_step_sees_through_an_sdks_wrapper():
    assert (
        nature_in_step(raised(lambda: fail(NoRate("air", 1), httpx.ConnectError("")))) == "passing"
    )


def shop(app, bank, refunds, then):
    charge = tool(app, "charge", bank, undo=refunds)

    @app.workflow(key="order")
    async def book(order: str) -> str:
        await charge(order)
        return then()

    return book


async def test_a_bug_holds_with_its_traceback_until_new_code_starts(ledger, caplog):
    bank, refunds = Provider(), Provider()
    async with deployed(shop, bank, refunds, lambda: {}["seat"]) as (app, book):
        error = await held(book("7"))
        hold = await hold_of(app, "bug")
        assert (error.kind, type(error.__cause__)) == ("bug", KeyError)
        assert 'lambda: {}["seat"]' in hold.traceback
        assert "KeyError: 'seat'" in await command_line("holds")
    ledger.sql(
        "UPDATE onceward.streams SET due_at = now() + interval '1 day' WHERE due_at IS NOT NULL"
    )
    assert "Held (bug)" in caplog.text
    caplog.clear()

    async with deployed(shop, bank, refunds, lambda: "12A") as (app, _):
        assert (await reaches(app, "book:7", "committed")).result == "12A"
    assert (bank.acts, refunds.acts) == (["7"], [])
    assert "Held (bug)" not in caplog.text


async def test_a_hold_can_be_passed_to_another_process(app):
    error = await held(shop(app, Provider(), Provider(), lambda: {}["7"])("7"))

    passed = pickle.loads(pickle.dumps(error))

    assert (type(passed), passed.kind, passed.workflow_id) == (ow.Held, "bug", "book:7")
    assert (str(passed), passed.reason) == (str(error), error.reason)


async def test_a_bug_is_tried_again_by_itself_and_is_announced_once(app):
    bank, refunds, seats, notices = Provider(), Provider(), {}, []
    runs = []
    book = shop(app, bank, refunds, lambda: runs.append(1) or seats["7"])
    app.on_hold(lambda hold: notices.append(hold.kind))

    await held(book("7"))
    await until(lambda: len(runs) >= 3 and notices)
    seats["7"] = "12A"

    await reaches(app, "book:7", "committed")
    assert (bank.acts, refunds.acts, notices) == (["7"], [], ["bug"])


@pytest.mark.parametrize("order", ["7", "it's $HOME, and a long way to go"])
async def test_an_operator_aborts_with_the_command_that_the_hold_prints(app, order):
    refunds = Provider()
    await held(shop(app, Provider(), refunds, lambda: None.seat)(order))
    async with ow.App("other") as other:
        await shop(other, Provider(), Provider(), str)(order)

    hold = await hold_of(app, "bug")
    printed = await command_line("holds")
    assert all(command in printed for command in hold.action.split("`")[1::2])
    await as_printed(hold, "--abort")

    await reaches(app, f"book:{order}", "aborted")
    assert len(refunds.acts) == 1


async def test_a_bug_with_nothing_to_undo_aborts(app):
    charge = tool(app, "charge", Provider(ow.Refused("declined")))

    @app.workflow
    async def book():
        with contextlib.suppress(ow.Refused):
            await charge("7")
        return {}["seat"]

    with pytest.raises(ow.Aborted, match="KeyError"):
        await book()


@pytest.mark.parametrize("how", ["nested", "branch", "check", "block"])
async def test_a_bug_undoes_nothing_wherever_it_is(app, how):
    bank, refunds, seats = Provider(), Provider(), {}
    charge = tool(app, "charge", bank, undo=refunds)

    @app.workflow
    async def seat(order: str):
        return seats[order]

    @app.workflow(key="order")
    async def book(order: str):
        await charge(order)
        with contextlib.suppress(Exception):
            if how == "nested":
                await seat(order)
            elif how == "branch":
                await app.speculate(lambda: seats[order])

    book.check(lambda staged, order: bool(seats[order]) if how == "check" else None)

    async def turn():
        async with app.begin("book:7"):
            await charge("7")
            return seats["7"]

    with pytest.raises(KeyError if how == "block" else ow.Held):
        await (turn() if how == "block" else book("7"))
    await hold_of(app, "bug")
    seats["7"] = "12A"
    await (turn() if how == "block" else book("7"))

    assert (await app.status("book:7")).state == "committed"
    assert (bank.acts, refunds.acts) == (["7"], [])


def drafting(app, bank, refunds, faults, is_read=False):
    async def draft(order: str) -> str:
        if faults:
            raise faults.pop(0)
        return "text"

    draft = app.tool(read_only=True)(draft) if is_read else app.step(draft)
    charge = tool(app, "charge", bank, undo=refunds)

    @app.workflow(key="order")
    async def book(order: str) -> str:
        await charge(order)
        return await draft(order)

    return book


@pytest.mark.parametrize("is_read", [False, True])
async def test_a_passing_failure_is_tried_again(app, is_read):
    bank, refunds = Provider(), Provider()
    faults = [openai.APITimeoutError(REQUEST), raised(status(429).raise_for_status)]

    assert await drafting(app, bank, refunds, faults, is_read)("7") == "text"
    assert (bank.acts, refunds.acts) == (["7"], [])


@pytest.mark.parametrize("is_read", [False, True])
async def test_a_failure_that_goes_on_holds_and_keeps_trying(app, is_read):
    bank, refunds, faults = Provider(), Provider(), [ConnectionError("down")] * 1000

    assert (await held(drafting(app, bank, refunds, faults, is_read)("7"))).kind == "failing"
    faults.clear()

    assert (await reaches(app, "book:7", "committed")).result == "text"
    assert (bank.acts, refunds.acts) == (["7"], [])


async def test_a_bug_in_a_step_is_not_replayed_once_it_is_mended(app):
    refunds = Provider()
    assert (await held(drafting(app, Provider(), refunds, [TypeError()])("7"))).kind == "bug"

    await reaches(app, "book:7", "committed")
    assert refunds.acts == []


async def test_a_step_that_raises_on_purpose_aborts(app):
    refunds = Provider()
    with pytest.raises(ow.Aborted, match="SoldOut"):
        await drafting(app, Provider(), refunds, [SoldOut()])("7")
    assert len(refunds.acts) == 1


def described(error):
    fields = ("carrier", "fee", "errno", "filename", "status_code", "pos")
    told = [type(error), *(getattr(error, name, None) for name in fields)]
    if isinstance(error, pydantic.ValidationError):
        return [*told, [(e["type"], e["loc"], e["msg"], e["input"]) for e in error.errors()]]
    response = getattr(error, "response", None)
    told.append(response is not None and (str(error.request.url), str(response.url)))
    inner = [described(one) for one in getattr(error, "exceptions", ())]
    return [*told, str(error), inner, response and response.status_code, type(error.__cause__)]


@pytest.mark.parametrize(
    "action",
    [
        lambda: fail(NoRate("air", 7), ValueError("why")),
        lambda: {}["seat"],
        lambda: open("/no such folder/file"),  # noqa: SIM115
        lambda: json.loads("<html>"),
        lambda: b"\xff".decode(),
        lambda: Seats(count="many"),
        lambda: status(404).raise_for_status(),
        lambda: fail(openai.BadRequestError("too long", response=status(400), body={"a": 1})),
        lambda: fail(ExceptionGroup("both", [SoldOut("a"), NoRate("b", 1)])),
    ],
)
async def test_every_re_run_meets_the_exception_of_a_step_again(app, action):
    calls, met = [], []
    invoice = tool(app, "invoice", Provider(), approval=True)

    @app.step
    async def rate() -> int:
        calls.append(1)
        return action() if len(calls) == 1 else 700

    @app.workflow(key="order")
    async def deliver(order: str):
        try:
            await rate()
        except Exception as error:
            met.append(described(error))
        await invoice(order)

    await app.approve((await held(deliver("7"))).effect_id, by="al")

    await reaches(app, "deliver:7", "committed")
    assert len(calls) == 1
    assert met[1:] and all(again == met[0] for again in met[1:])


async def test_a_step_that_cannot_be_replayed_holds_until_it_may_run_again(app):
    bills, calls = Provider(), []
    invoice = tool(app, "invoice", bills, approval=True)

    @app.step
    async def connect():
        calls.append(1)
        return asyncio.Lock()

    @app.workflow(key="order")
    async def deliver(order: str):
        await connect()
        await invoice(order)

    await app.approve((await held(deliver("7"))).effect_id, by="al")
    hold = await hold_of(app, "diverged")
    assert ("step connect" in hold.reason, calls) == (True, [1])
    await as_printed(hold, "continue")

    await reaches(app, "deliver:7", "committed")
    assert (calls, bills.acts) == ([1, 1], ["7"])


async def test_a_re_run_meets_a_conflict_again_although_the_key_is_free_by_then(app):
    world, undos = Provider(), Provider()
    seat, wait = tool(app, "seat", world, undo=undos), tool(app, "wait", world, approval=True)
    async with app.begin("other") as other:
        await seat("12A", 1)
        other.suspend()

    @app.workflow(key="order")
    async def book(order: str):
        try:
            await seat("12A", 2)
        except ow.Conflict:
            await wait(order)

    error = await held(book("7"))
    await app.abort("other", by="al")
    await reaches(app, "other", "aborted")
    await app.approve(error.effect_id, by="al")

    await reaches(app, "book:7", "committed")
    assert world.acts == ["12A", "7"]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("slip", ["call", "staged", "returned", "step", "helper", "message"])
async def test_a_call_that_is_never_awaited_holds_its_workflow(app, slip):
    mails = Provider()
    charge, mail = tool(app, "charge", Provider()), tool(app, "mail", mails)

    @app.step
    async def draft() -> str:
        return "text"

    async def helper():
        await charge("7")

    @app.workflow
    async def book():
        text = f"{draft()}" if slip == "step" else "text"
        if slip == "call":
            charge("7")
        elif slip == "staged":
            charge.on_commit("7")
        elif slip == "helper":
            helper()
        elif slip == "message":
            app.send("news", 1)
        await mail.on_commit(text)
        return charge("7") if slip == "returned" else None

    with pytest.raises(ow.Aborted if slip == "returned" else ow.Held, match="await"):
        await book()
    assert mails.requests == []


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_a_tool_that_drops_a_coroutine_confirms_nothing(app):
    async def post(order): ...

    @app.tool(key="order")
    async def charge(order: str) -> None:
        post(order)

    assert "post() was called and never awaited" in (await held(charge("7"))).reason


async def test_a_step_that_returns_an_overloaded_response_is_tried_again(app):
    replies = [status(529), status(404)]

    @app.step
    async def ask():
        return replies.pop(0)

    @app.workflow
    async def book() -> int:
        return (await ask()).status_code

    assert await book() == 404


async def test_a_bug_holds_a_workflow_whose_abort_nobody_would_hear_of(app):
    seats = {}

    @app.workflow(key="order")
    async def book(order: str) -> str:
        return seats[order]

    await book.start("7")
    await hold_of(app, "bug")
    seats["7"] = "12A"
    await reaches(app, "book:7", "committed")


async def test_a_bug_in_a_part_with_no_effects_yet_undoes_none_of_its_siblings(app):
    refunds, accounts, failed = Provider(), {"bo": 1}, asyncio.Event()
    pay = tool(app, "pay", Provider(), undo=refunds)

    @app.workflow
    async def one(name: str):
        if name == "bo":
            await failed.wait()
        await pay(name, accounts[name])

    @app.workflow(key="month")
    async def payroll(month: str):
        other = asyncio.create_task(one("bo"))
        try:
            await one("ann")
        finally:
            failed.set()
            await asyncio.wait([other])

    assert (await held(payroll("may"))).kind == "bug"
    accounts["ann"] = 2
    await reaches(app, "payroll:may", "committed")
    assert refunds.acts == []


async def test_cleaning_up_after_an_outage_does_not_hold_the_run_that_follows_it(app):
    world, faults = Provider(), [ConnectionError()] * 3
    alert, mail = tool(app, "alert", world), tool(app, "mail", world)

    @app.tool(read_only=True)
    async def draft() -> str:
        if faults:
            raise faults.pop()
        return "text"

    @app.workflow(key="order")
    async def book(order: str):
        try:
            text = await draft()
        except ow.Error:
            await alert("down")
            raise
        await mail(text)

    await held(book("7"))
    await reaches(app, "book:7", "committed")
    assert world.acts == ["down", "text"]


async def test_one_word_has_all_steps_run_again_whose_values_could_not_be_stored(app):
    invoice = tool(app, "invoice", Provider(), approval=True)

    @app.step
    async def connect(number: int):
        return asyncio.Lock()

    @app.workflow(key="order")
    async def deliver(order: str):
        for number in range(4):
            await connect(number)
        await invoice(order)

    await app.approve((await held(deliver("7"))).effect_id, by="al")
    await hold_of(app, "diverged")
    await app.go_on("deliver:7", by="al")
    await reaches(app, "deliver:7", "committed")


async def test_a_handler_that_needs_more_than_a_replayed_exception_has_can_be_let_go(app):
    invoice = tool(app, "invoice", Provider(), approval=True)

    @app.step
    async def rate():
        error = SoldOut()
        error.lock = asyncio.Lock()
        raise error

    @app.workflow(key="order")
    async def deliver(order: str):
        try:
            await rate()
        except SoldOut as error:
            error.lock.locked()
        await invoice(order)

    await app.approve((await held(deliver("7"))).effect_id, by="al")
    await as_printed(await hold_of(app, "bug"), "continue")
    await reaches(app, "deliver:7", "committed")
