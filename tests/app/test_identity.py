"""Whose effect it is, and when a call with no key is the same call again."""

import asyncio
import contextlib
import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.deploys import deployed, hold_of
from support.shop import Provider, held, tool
from support.waiting import reaches, until

import onceward as ow


class RunContext:
    def __init__(self, account):
        self.account = account


def by_method(self, order: str): ...
def by_name(ctx, order: str): ...
def by_type(run: RunContext, order: str): ...


@pytest.mark.parametrize(
    ("function", "omit"), [(by_method, ()), (by_name, "ctx"), (by_type, "run")]
)
def test_a_keyed_tool_with_a_hidden_owner_must_say_whose_it_is(function, omit):
    with pytest.raises(ow.Invalid, match=r"tenant=ow\.SHARED"):
        ow.App("shop").tool(key="order", omit=omit)(function)


@pytest.mark.parametrize("tenant", ["account", 7, by_method])
def test_a_tenant_that_names_nothing_is_refused(tenant):
    with pytest.raises(ow.Invalid, match="tenant"):
        ow.App("shop").tool(name="charge", key="order", tenant=tenant)(lambda order: None)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"key": "order", "tenant": lambda self: self.account}, ["A", "B"]),
        ({"key": lambda self, order: (self.account, order)}, ["A", "B"]),
        ({"key": "order", "tenant": ow.SHARED}, ["A"]),
    ],
)
async def test_two_merchants_each_have_an_order_7(app, options, expected):
    charges = []

    class Merchant(RunContext):
        @app.tool(**options)
        async def charge(self, order: str) -> str:
            charges.append(self.account)
            return self.account

    receipts = [await Merchant(account).charge("7") for account in "ABAB"]
    assert (charges, receipts[2:]) == (expected, [expected[0], expected[-1]])


async def test_a_tenant_is_never_empty_or_forgotten(app):
    @app.tool(key="order", tenant=ow.tenant)
    async def charge(order: str): ...

    @app.tool(key="order", tenant="account")
    async def ship(account: str | None, order: str): ...

    with pytest.raises(ow.Invalid, match="needs a tenant"):
        await charge("7")
    with pytest.raises(ow.Invalid, match="tenant of ship"):
        await ship(None, "7")


async def test_a_workflow_keeps_its_tenant_in_threads_re_runs_and_undos(app):
    seen = []

    @app.tool(key="order")
    def charge(order: str):
        seen.append(("charge", ow.current().tenant))

    @charge.undo
    def refund(result):
        seen.append(("refund", ow.current().tenant))

    ship = tool(app, "ship", Provider(), approval=True)

    @app.workflow(key="order")
    async def book(order: str):
        with ThreadPoolExecutor() as pool:
            await asyncio.wrap_future(pool.submit(charge, order))
        await ship.on_commit(order)

    ships = {}
    for name in ("acme", "b:c"):
        with ow.tenant(name):
            ships[name] = await held(book("7"))
    await app.approve(ships["acme"].effect_id, by="al")
    await app.deny(ships["b:c"].effect_id, by="al")

    await reaches(app, "book@acme:7", "committed")
    await reaches(app, ships["b:c"].workflow_id, "aborted")
    assert seen == [("charge", "acme"), ("charge", "b:c"), ("refund", "b:c")]


async def test_tenants_share_no_block_and_no_message(app):
    got = []
    app.inbox("mail")(lambda message: got.append(message.key))
    for name in "abab":
        with ow.tenant(name):
            await app.send("mail", "hello", key="7")
    with ow.tenant("a"):
        async with app.begin("chat") as chat:
            chat.suspend()

    with ow.tenant("b"), pytest.raises(ow.Conflict, match="another tenant"):
        async with app.begin("chat"):
            pass
    await until(lambda: len(got) == 2)
    assert sorted(got) == ["a:7", "b:7"]


async def test_a_key_from_before_there_were_tenants_goes_on_refusing_duplicates(app):
    bank, mails = Provider(), Provider()
    charge, mail = tool(app, "charge", bank), tool(app, "mail", mails, key=None)

    @app.workflow(key="order")
    async def thank(order: str):
        await mail(order)

    await charge("7")
    await thank("7")
    await app.send("news", 1, key="7")

    with ow.tenant("acme"):
        error = await held(charge("7"))
        assert (await held(thank("7"))).kind == "approval"
        with pytest.raises(ow.Conflict, match="no tenant"):
            await app.send("news", 1, key="7")
        assert (error.kind, bank.acts, mails.acts) == ("approval", ["7"], ["7"])
        await app.approve(error.effect_id, by="al")
        assert await charge("7") == await charge("7") == {"receipt": 2}


@pytest.mark.parametrize("key", ["order", None])
async def test_open_work_keeps_its_effects_when_a_deploy_gives_its_tools_tenants(ledger, key):
    bank = Provider()

    def declare(app, **options):
        charge = tool(app, "charge", bank, key=key, **options)
        ship = tool(app, "ship", Provider(), approval=True, **options)

        @app.workflow(key="order")
        async def book(order: str):
            await charge(order)
            await ship(order)

        return book

    async with deployed(declare) as (_, book):
        error = await held(book("7"))
    async with deployed(declare, tenant=lambda: "acme") as (app, book):
        await app.approve(error.effect_id, by="al")
        await book("7")
    assert bank.acts == ["7"]


async def test_equal_keys_are_one_workflow_and_one_message(app):
    runs = []

    @app.workflow(key="name")
    async def greet(name: str):
        runs.append(name)

    forms = [unicodedata.normalize(form, "josé") for form in ("NFD", "NFC")]
    for name in forms:
        with contextlib.suppress(ow.Conflict):
            await greet(name)
    assert len(runs) == len({await app.send("mail", 1, key=name) for name in forms}) == 1


async def test_calls_with_no_key_inside_a_tool_happen_once_across_its_attempts(app):
    mails, runs, messages = Provider(), [], set()
    mail = tool(app, "mail", mails, key=None)

    @app.workflow
    async def audit():
        runs.append(1)

    @app.tool(key="order", dedupes_for=3600)
    async def charge(order: str):
        for to in ("ann", "ann", "bo"):
            await mail(to)
        await audit()
        messages.add(await app.send("news", order))
        if ow.current().number < 3:
            raise TimeoutError

    await charge("7")
    assert (mails.acts, runs, len(messages)) == (["ann", "ann", "bo"], [1], 1)
    await charge("8")
    assert len(mails.acts) == 6


async def test_an_attempt_that_words_its_inner_call_anew_sends_nothing(app):
    mails = Provider()
    mail = tool(app, "mail", mails, key=None)

    @app.tool(key="order", dedupes_for=3600, wait=1)
    async def charge(order: str):
        await mail(f"try {ow.current().number}")
        raise TimeoutError

    assert "other arguments" in (await held(charge("7"))).reason
    assert mails.acts == ["try 1"]


def slow_mail(app, sent, may_end):
    @app.tool
    async def mail(to: str) -> int:
        sent.append(to)
        await may_end.wait()
        return len(sent)

    return mail


@pytest.mark.parametrize("early", [False, True])
async def test_a_call_whose_caller_gave_up_is_joined_by_its_retry_in_any_process(ledger, early):
    sent, may_end = [], asyncio.Event()
    async with deployed(slow_mail, sent, may_end) as (_, mail):
        call = asyncio.create_task(mail("ann"))
        await (asyncio.sleep(0) if early else until(lambda: sent))
        call.cancel()
        await asyncio.wait([call])
        may_end.set()

    async with deployed(slow_mail, sent, may_end) as (_, mail):
        assert [await mail("ann"), await mail("ann")] == [1, 2]


NEVER_GETS_THROUGH = """
import onceward as ow

with ow.App("shop", lease=1) as app:

    @app.tool(idempotent=True)
    def mail(to: str) -> int:
        raise ow.NotSent("refused", retry_after=2)

    mail("ann")
"""


@pytest.mark.parametrize("late", [False, True])
async def test_a_caller_that_died_between_attempts_is_joined_by_its_retry(ledger, late):
    with subprocess.Popen([sys.executable, "-c", NEVER_GETS_THROUGH]) as caller:
        await until(
            lambda: ledger.sql("SELECT 1 FROM onceward.log WHERE route_status = 'observed'")
        )
        caller.kill()
    sent = []

    def declare(app):
        @app.tool(idempotent=True)
        def mail(to: str) -> int:
            sent.append(ow.current().effect_id)
            return len(sent)

        return mail

    if late:
        async with deployed(declare):
            await until(lambda: sent)
    async with deployed(declare) as (_, mail):
        assert [await asyncio.to_thread(mail, "ann") for _ in range(2)] == [1, 2]


async def test_a_call_that_was_held_is_joined_by_its_retry(app):
    mails = Provider("lose_reply")
    mail = tool(app, "mail", mails, key=None)
    await held(mail("ann"))
    id = (await hold_of(app, "unknown")).effect_id
    await app.resolve(id, happened=True, result={"receipt": 1}, by="al")

    assert [await mail("ann"), await mail("ann")] == [{"receipt": 1}, {"receipt": 2}]


async def test_a_workflow_with_no_key_whose_caller_gave_up_is_joined_by_its_retry(app):
    sent, may_end = [], asyncio.Event()
    mail = slow_mail(app, sent, may_end)

    @app.workflow
    async def greet(to: str) -> int:
        return await mail(to)

    call = asyncio.create_task(greet("ann"))
    await until(lambda: sent)
    call.cancel()
    may_end.set()
    await asyncio.wait([call])

    assert [await greet("ann"), await greet("ann")] == [1, 2]


async def test_a_lookup_gets_fresh_answers_from_a_tool_with_no_key(app):
    paid, visible = [], []

    @app.tool
    async def api(path: str) -> list[str]:
        answer, visible[:] = list(visible), paid
        return answer

    @app.tool(key="order", settles_in=1)
    async def pay(order: str) -> str:
        paid.append(order)
        raise TimeoutError

    @pay.lookup
    async def find(order: str):
        return order if order in await api("/payments") else ow.ABSENT

    assert (await pay("7"), paid) == ("7", ["7"])


async def test_a_tenant_does_not_take_the_same_workflows_effect_that_has_none(app):
    bank = Provider()
    invoice = tool(app, "invoice", bank)

    @app.workflow
    async def bill():
        await invoice("may")
        with ow.tenant("acme"):
            await invoice("may")

    assert ((await held(bill())).kind, bank.acts) == ("approval", ["may"])


@pytest.mark.parametrize("is_read", [False, True])
async def test_a_re_run_swaps_no_values_between_tenants(app, is_read):
    balances, order, seen = iter([10, 9000]), ["acme", "bolt"], []
    pause = tool(app, "pause", Provider(), approval=True)

    async def balance() -> int:
        return next(balances)

    balance = app.tool(read_only=True)(balance) if is_read else app.step(balance)

    @app.workflow(key="month")
    async def pay_out(month: str):
        seen.append({})
        for name in order:
            with ow.tenant(name):
                seen[-1][name] = await balance()
        await pause(month)

    error = await held(pay_out("may"))
    order.reverse()
    await app.approve(error.effect_id, by="al")
    await pay_out("may")
    assert seen[0] == seen[-1] == {"acme": 10, "bolt": 9000}


async def test_what_a_shared_tool_calls_has_no_tenant(app):
    tenants = []

    @app.tool
    async def mail():
        tenants.append(ow.current().tenant)

    @app.tool(key="order", tenant=ow.SHARED)
    async def charge(order: str):
        await mail()

    with ow.tenant("acme"):
        await charge("7")
    assert tenants == [None]
