"""What a person says of a result is checked against the tool's types, and aborts nothing."""

import contextlib

import pytest
from pydantic import BaseModel, Field
from support.deploys import as_printed, command_line, hold_of, unchecked
from support.shop import Provider, held, tool
from support.waiting import reaches, until

import onceward as ow


class Parcel(BaseModel):
    tracking: str


def shop(app, use):
    refunds, mails = Provider(), Provider()
    charge, mail = tool(app, "charge", Provider(), undo=refunds), tool(app, "mail", mails)

    @app.tool(key="order")
    async def ship(order: str) -> Parcel:
        raise TimeoutError("reply lost")

    @app.workflow(key="order")
    async def fulfil(order: str):
        await charge(order)
        return await use(await ship(order), mail)

    return fulfil, refunds, mails


async def reads(parcel, mail):
    await mail(parcel.tracking)


async def formats(parcel, mail):
    await mail(f"{parcel}".removeprefix("tracking=").strip("'"))


async def swallows(parcel, mail):
    tracking = "none"
    with contextlib.suppress(Exception):
        tracking = parcel.tracking
    await mail(tracking)


async def returns(parcel, mail):
    await mail("T1")
    return {"parcel": parcel}


@pytest.mark.parametrize("use", [reads, formats, swallows, returns])
async def test_a_workflow_waits_for_a_result_that_it_needs(app, use):
    fulfil, refunds, mails = shop(app, use)
    await held(fulfil("7"))

    await as_printed(await hold_of(app, "unknown"), "--happened")
    await as_printed(await hold_of(app, "result_lost"), "--result", '{"tracking": "T1"}')

    await reaches(app, "fulfil:7", "committed")
    assert (mails.acts, refunds.acts) == (["T1"], [])


async def test_a_workflow_goes_on_without_a_result_that_it_ignores(app):
    fulfil, refunds, mails = shop(app, lambda parcel, mail: mail("sent"))

    await app.resolve((await held(fulfil("7"))).effect_id, happened=True, by="al")

    await reaches(app, "fulfil:7", "committed")
    assert (mails.acts, refunds.acts) == (["sent"], [])


async def test_a_result_that_does_not_fit_is_asked_for_again(app):
    fulfil, refunds, mails = shop(app, reads)
    id = (await held(fulfil("7"))).effect_id
    with pytest.raises(ow.Invalid, match="does not fit"):
        await app.resolve(id, happened=True, result={"track": 1}, by="al")

    await unchecked(app, lambda d: d.resolve(None, id, True, ["T0"], "al"))
    hold = await hold_of(app, "result_lost")
    assert "does not fit" in hold.reason
    await as_printed(hold, "--result", '{"tracking": "T1"}')

    await reaches(app, "fulfil:7", "committed")
    assert (mails.acts, refunds.acts) == (["T1"], [])


@pytest.mark.parametrize("first", [[], [7]])
async def test_an_undo_waits_for_a_result_that_it_needs(app, first):
    recalled = []

    @app.tool(key="order")
    async def ship(order: str) -> Parcel:
        raise TimeoutError("reply lost")

    @ship.undo
    async def recall(result: Parcel) -> None:
        recalled.append(result.tracking)

    @app.workflow(key="order")
    async def fulfil(order: str):
        await ship(order)

    id = (await held(fulfil("7"))).effect_id
    await app.abort("fulfil:7", by="al")
    await unchecked(app, lambda d: d.resolve(None, id, True, first, "al"))
    await as_printed(await hold_of(app, "result_lost"), "--result", '{"tracking": "T1"}')

    await reaches(app, "fulfil:7", "aborted")
    assert recalled == ["T1"]


async def test_an_undo_that_ignores_the_result_goes_out_without_one(app):
    recalled = []
    ship = tool(app, "ship", Provider("lose_reply"))
    ship.undo(name="recall")(lambda result, order: recalled.append(order))

    @app.workflow(key="order")
    async def fulfil(order: str):
        await ship(order)
        raise ValueError("cancelled")

    await app.resolve((await held(fulfil("7"))).effect_id, happened=True, by="al")

    await reaches(app, "fulfil:7", "aborted")
    assert recalled == ["7"]


async def test_a_call_outside_a_workflow_is_given_no_result_that_nobody_has_seen(app):
    charge = tool(app, "charge", Provider("lose_reply"))
    id = (await held(charge("7"))).effect_id
    await app.resolve(id, happened=True, by="al")

    receipt = await charge("7")
    assert (await held(lambda: receipt["receipt"])).kind == "result_lost"
    await app.resolve(id, happened=True, result={"receipt": 1}, by="al")
    assert await charge("7") == {"receipt": 1}


async def test_a_correction_keeps_what_plain_json_cannot_show(app):
    paid = []

    class Payout(BaseModel):
        cents: int
        account: str = Field("house", exclude=True)

    @app.tool(key="order", approval=True)
    async def pay(order: str, payout: Payout, files: dict):
        paid.append((payout.cents, payout.account, files))

    id = (await held(pay("7", Payout(cents=900, account="customer"), {"pdf": b"\xff"}))).effect_id
    assert (await hold_of(app, "approval")).args["payout"] == {"cents": 900}
    assert "customer" not in await command_line("show", id, "--json")
    await command_line("approve", id, "--args", '{"payout": {"cents": 40}}')

    await reaches(app, id, "committed")
    assert paid == [(40, "customer", {"pdf": b"\xff"})]


async def test_a_correction_with_a_misspelt_field_is_not_sent(app):
    class Address(BaseModel):
        city: str
        zip: str | None = None

    @app.tool(key="order", approval=True)
    async def ship(order: str, to: Address): ...

    id = (await held(ship("7", Address(city="Bonn")))).effect_id
    with pytest.raises(ow.Invalid, match="zpi: Extra inputs"):
        await app.approve(id, by="al", args={"to": {"city": "Bonn", "zpi": "53111"}})
    await command_line("approve", id, "--args", '{"to": {"city": "Bonn", "zpi": "53111"}}')

    async def returned():
        return [hold for hold in await app.holds() if "zpi: Extra inputs" in hold.reason]

    await until(returned)
