"""An approval covers one effect with those arguments, and is spent once."""

import asyncio
import contextlib

import pytest
from support import street as streets
from support.shop import held
from support.street import aborted, hold_of
from support.waiting import reaches, until

import onceward as ow
from onceward._core.effect import steps

street = streets.street

either_identity = pytest.mark.parametrize("key", ["order", None], ids=["keyed", "keyless"])


@either_identity
async def test_a_turn_that_is_resumed_three_times_mails_once_and_refunds_once(app, street, key):
    mail, refund = street.tool("mail", key=key), street.tool("refund", key=key, approval=True)

    async def turn():
        async with app.begin("chat"):
            await asyncio.gather(mail("7"), refund("7", 100))

    first, second = await held(turn()), await held(turn())
    assert first.effect_id == second.effect_id
    await app.approve(first.effect_id, by="operator")
    await turn()
    await turn()

    assert street.acts == ["mail 7", "refund 7 100"]


async def test_an_approval_covers_one_effect_with_those_arguments(app, street):
    pay = street.tool("pay", approval=True)
    first, second = await held(pay("A", 100)), await held(pay("B", 100))

    await app.approve(first.effect_id, by="operator")
    with pytest.raises(ow.Conflict, match="cents was 100 and is now 900"):
        await pay("A", 900)
    assert await pay("A", 100) == "pay A 100"

    assert (await held(pay("B", 100))).effect_id == second.effect_id
    assert street.acts == ["pay A 100"]


async def test_a_late_approval_is_not_reported_as_another_hold(app, street, ledger, caplog):
    id = (await held(street.tool("pay", approval=True, wait=2)("A", 100))).effect_id
    overdue = "SELECT 1 FROM onceward.streams WHERE held_at < now() - interval '2 seconds'"
    await until(lambda: ledger.sql(overdue))

    await app.approve(id, by="operator")
    await reaches(app, id, "committed")

    assert "Held (approval)" in caplog.text and "Held (unsent)" not in caplog.text


@pytest.mark.parametrize("decision", ["approval", "not happened"])
async def test_a_worker_has_a_moment_to_act_on_a_decision(ledger, monkeypatch, decision):
    monkeypatch.setattr(steps, "PICKUP", 600)
    app = ow.App("shop")

    @app.tool(wait=0, approval=decision == "approval")
    async def mail(to: str) -> None:
        raise TimeoutError

    async with app:
        id = (await held(mail("ann"))).effect_id
    async with ow.App("shop") as desk:
        if decision == "approval":
            await desk.approve(id, by="operator")
        else:
            await desk.resolve(id, happened=False, by="operator")

        assert await desk.holds() == []
        monkeypatch.setattr(steps, "PICKUP", 0)
        assert [hold.kind for hold in await desk.holds()] == ["unsent"]


async def test_with_no_key_a_changed_amount_needs_its_own_approval(app, street):
    pay = street.tool("pay", key=None, approval=True)
    first = await held(pay("A", 100))
    await app.approve(first.effect_id, by="operator")
    await reaches(app, first.effect_id, "committed")

    assert "900" in (await held(pay("A", 900))).reason
    assert street.acts == ["pay A 100"]


async def test_a_denial_stands_against_a_later_approval(app, street):
    pay = street.tool("pay", approval=True)
    id = (await held(pay("A"))).effect_id

    await app.deny(id, by="auditor", reason="no invoice")
    with pytest.raises(ow.Conflict, match="already refused: auditor denied it: no invoice"):
        await app.approve(id, by="operator")

    assert "The last request like it was refused" in (await held(pay("A"))).reason
    assert street.acts == []


async def test_of_two_decisions_at_once_one_stands(app, street):
    pay, approved = street.tool("pay", approval=True), []
    async with ow.App("shop") as other:
        for order in "ABCDEF":
            id = (await held(pay(order))).effect_id
            both = other.approve(id, by="operator"), app.deny(id, by="auditor")
            yes, no = await asyncio.gather(*both, return_exceptions=True)
            assert {type(yes), type(no)} == {type(None), ow.Conflict}
            await reaches(app, id, "aborted" if yes else "committed")
            approved += [] if yes else [f"pay {order}"]
    assert street.acts == approved


@pytest.mark.parametrize("where", ["bare", "block", "keyless block"])
async def test_a_corrected_refund_is_not_made_up_for(app, street, where):
    refund = street.tool("refund", approval=True, key=None if "keyless" in where else "order")

    async def ask():
        if where == "bare":
            return await refund("7", 100)
        async with app.begin("chat") as block:
            block.suspend()
            with pytest.raises(ow.Conflict) as told:
                await refund("7", 100)
        raise told.value

    await app.approve((await held(ask())).effect_id, by="operator", args={"cents": 40})
    for _ in range(2):
        with pytest.raises(ow.Conflict, match=r'cents was 100 and is now 40.*"refund 7 40"'):
            await ask()

    assert street.acts == ["refund 7 40"]
    assert await app.holds() == []


async def test_a_function_goes_on_with_the_corrected_result(app, street):
    refund = street.tool("refund", approval=True)

    @app.workflow(key="order")
    async def settle(order: str) -> str:
        return await refund(order, 100)

    await app.approve((await held(settle("7"))).effect_id, by="operator", args={"cents": 40})
    assert (await reaches(app, "settle:7", "committed")).result == "refund 7 40"
    assert street.acts == ["refund 7 40"]


async def test_a_correction_cannot_get_past_a_check(app, street):
    pay = street.tool("pay", approval=True)

    @app.workflow(key="order")
    async def settle(order: str):
        await pay.on_commit(order, 100)

    settle.check(lambda staged: sum(item.args["cents"] for item in staged) <= 150)

    id = (await held(settle("7"))).effect_id
    with pytest.raises(ow.Conflict, match="has passed the checks of settle:7"):
        await app.approve(id, by="operator", args={"cents": 900})
    await app.approve(id, by="operator")
    await reaches(app, "settle:7", "committed")
    assert street.acts == ["pay 7 100"]


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ({"order": "8"}, "part of the key"),
        ({"cent": 40}, "has no argument 'cent'"),
        ({"cents": "40"}, "does not fit its annotation"),
    ],
)
async def test_a_correction_that_does_not_fit_decides_nothing(app, street, args, problem):
    id = (await held(street.tool("pay", approval=True)("7", 100))).effect_id
    with pytest.raises(ow.Invalid, match=problem):
        await app.approve(id, by="operator", args=args)
    assert (await hold_of(app, "approval")).effect_id == id


async def test_a_rule_decides_who_needs_approval_and_fails_closed(street):
    pay = street.tool("pay", approval=lambda cents: {1: False, 500: True}.get(cents))

    await pay("small", 1)
    await held(pay("large", 500))
    await held(pay("forgotten", 2))
    assert street.acts == ["pay small 1"]


async def test_an_approval_that_expires_unused_is_asked_for_again(ledger):
    def declare():
        app = ow.App("shop")
        street = streets.Street(app)
        return app, street, street.tool("pay", approval=True)

    app, _, pay = declare()
    async with app:
        id = (await held(pay("7"))).effect_id
    async with ow.App("shop") as desk:
        await desk.approve(id, by="operator", expires_in=0.2)
    await asyncio.sleep(0.3)

    app, street, pay = declare()
    async with app:
        assert "approval by operator has expired" in (await hold_of(app, "approval")).reason
        assert street.acts == []
        await app.approve(id, by="operator")
        assert await pay("7") == "pay 7"


async def test_an_approval_is_spent_with_its_effect(app, street):
    pay = street.tool("pay", approval=True)
    street.faults["pay"].append(ow.Refused("no funds"))
    first = (await held(pay("7"))).effect_id
    await app.approve(first, by="operator")
    await reaches(app, first, "aborted")

    assert (await held(pay("7"))).effect_id != first
    with pytest.raises(ow.Conflict):
        await app.approve(first, by="operator")
    assert street.acts == []


async def test_nothing_staged_goes_out_until_all_is_approved(app, street):
    letter = street.tool("letter", undo=True)
    hire, pay = (street.tool(name, approval=True) for name in ("hire", "pay"))

    @app.workflow(key="order")
    async def offer(order: str):
        for tool in (letter, hire, pay):
            await tool.on_commit(order)

    async def both():
        return len(holds := await app.holds()) == 2 and {h.tool: h.effect_id for h in holds}

    await held(offer("7"))
    ids = await until(both)
    await app.approve(ids["hire"], by="operator")
    assert (await held(offer("7"))).effect_id == ids["pay"]
    await app.deny(ids["pay"], by="auditor")

    assert "auditor denied it" in str(await aborted(offer("7")))
    assert (street.acts, await app.holds()) == ([], [])


async def test_a_denial_need_not_wait_for_the_other_approvals(app, street):
    hire, pay = (street.tool(name, approval=True) for name in ("hire", "pay"))

    @app.workflow(key="order")
    async def offer(order: str):
        await hire.on_commit(order)
        await pay.on_commit(order)

    await held(offer("7"))
    await app.deny(next(h.effect_id for h in await app.holds() if h.tool == "pay"), by="auditor")
    await reaches(app, "offer:7", "aborted")
    assert street.acts == []


async def test_an_abort_withdraws_the_request_for_approval(app, street):
    pay = street.tool("pay", approval=True)

    @app.workflow(key="order")
    async def settle(order: str):
        with contextlib.suppress(ow.Held):
            await pay(order)

    id = (await held(settle("7"))).effect_id
    with pytest.raises(ow.Conflict, match="waits for `onceward approve`"):
        await app.resolve(id, happened=False, by="operator")
    await app.abort("settle:7", by="operator")
    await reaches(app, "settle:7", "aborted")

    with pytest.raises(ow.Conflict, match="is dropped"):
        await app.approve(id, by="operator")
    assert (street.acts, await app.holds()) == ([], [])


@pytest.mark.parametrize("form", ["function", "block"])
async def test_a_staged_effect_gets_its_client_after_the_wait(app, street, form):
    client = object()

    @app.tool(key="order", omit="client", approval=True)
    async def mail(client: object, order: str):
        street.acts.append(client)

    @app.workflow(key="order")
    async def offer(order: str):
        await mail.on_commit(client, order)

    async def turn():
        async with app.begin("offer:7"):
            await mail.on_commit(client, "7")

    await held(offer("7") if form == "function" else turn())
    hold = await hold_of(app, "approval")
    assert hold.args == {"order": "7"}
    await app.approve(hold.effect_id, by="operator")
    await reaches(app, "offer:7", "committed")
    assert street.acts == [client]


async def test_an_abort_does_not_wait_for_an_approval_that_another_wants(app, street):
    charge, pay = street.tool("charge", undo=True), street.tool("pay", approval=True)

    @app.workflow(key="order")
    async def book(order: str):
        await charge(order)
        await pay("shared")

    assert {(await held(book(order))).kind for order in "12"} == {"approval"}
    await app.abort("book:1", by="operator")
    await reaches(app, "book:1", "aborted")
    assert street.acts == ["charge 1", "charge 2", "undo-charge 1"]
