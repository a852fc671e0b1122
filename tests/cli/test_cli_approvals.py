"""`approve`, `deny` and `react`, as real processes."""

import os
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel
from support.commands import HOSTILE, refusal, report, run
from support.deploys import unchecked
from support.shop import Provider, held, tool
from support.waiting import reaches, until

import onceward as ow


class Line(BaseModel):
    count: int


class Office:
    def __init__(self, app, *faults):
        self.bank = Provider(*faults)

        @app.tool(key="order", approval=lambda cents: cents > 10, wait=0.1)
        async def pay(order: str, cents: int, memo: str = "", lines: tuple[Line, ...] = ()) -> dict:
            return self.bank.send((order, cents, memo, sum(line.count for line in lines)))

        @app.workflow(key="order")
        async def settle(order: str, memo: str = "", staged: bool = False) -> None:
            await (pay.on_commit if staged else pay)(order, 900, memo, (Line(count=1),))

        self.pay, self.settle = pay, settle


async def shown(id):
    (effect,) = (await report("show", id))["effects"]
    return effect


@pytest.mark.parametrize("staged", [False, True])
async def test_an_approval_sends_the_corrected_arguments_once(app, staged):
    office = Office(app)
    id = (await held(office.settle("7", staged=staged))).effect_id
    assert [(h["kind"], h["effect_id"]) for h in await report("holds")] == [("approval", id)]
    assert [row["state"] for row in await report("list")] == ["held"]
    assert office.bank.requests == []

    correction = '{"cents": 40, "memo": "40"}'
    done = await run("approve", id, "--args", correction, env={**os.environ, "LOGNAME": "finance"})

    assert f"Recorded for finance: pay {id} is approved." in done.stdout
    assert 'cents was 900 and is now 40; memo was "" and is now "40"' in done.stdout
    await reaches(app, "settle:7", "committed")
    assert "already approved by finance" in await refusal("approve", id)
    assert office.bank.acts == [("7", 40, "40", 1)]
    assert (await shown("settle:7"))["approval"] == {
        "waiting": False,
        "reason": "its tool's rule asks for one",
        "by": "finance",
        "expires": None,
        "corrected_by": "finance",
        "corrected_from": {"cents": 900, "memo": ""},
        "fixed": ["order"],
    }
    text = (await run("show", id)).stdout
    assert "approval    by finance" in text and "by finance: cents, which was 900" in text


async def test_a_denial_reaches_the_workflow_with_its_reason(app):
    office = Office(app)
    id = (await held(office.settle("7", staged=True))).effect_id

    denied = await report("deny", id, "--by", "finance", "--reason", "over budget")

    assert (denied["id"], denied["decision"], denied["by"]) == (id, "deny", "finance")
    status = await reaches(app, "settle:7", "aborted")
    assert "finance denied it: over budget" in status.cause
    assert "already refused: finance denied it" in await refusal("approve", id)
    assert "finance denied it: over budget" in (await run("show", id)).stdout
    assert office.bank.requests == []


async def test_an_approval_that_has_expired_is_asked_for_again(ledger):
    async with ow.App("shop") as app:
        id = (await held(Office(app).pay("7", 900))).effect_id

    approved = await report("approve", id, "--by", "finance", "--expires-in", "0.001")

    assert approved["args"]["cents"] == 900
    assert datetime.fromisoformat(approved["expires"]) < datetime.now(UTC) + timedelta(seconds=1)
    app = ow.App("shop")
    office = Office(app)
    async with app:
        (hold,) = await until(app.holds)
        assert "the approval by finance has expired" in hold.reason
        assert "by finance, expired 2" in (await run("show", id)).stdout
        assert office.bank.requests == []
        again = await run("approve", id, "--by", "auditor", "--expires-in", "3600")
        assert "needs a new approval" in again.stdout
        await reaches(app, id, "committed")
    assert office.bank.acts == [("7", 900, "", 0)]


async def test_an_approver_sees_the_whole_arguments_as_text(app):
    memo = "padding " * 1000 + HOSTILE + " and the fine print"
    id = (await held(Office(app).settle("7", memo))).effect_id

    holds, text = (await run("holds")).stdout, (await run("show", id)).stdout

    assert f"`onceward approve {id}`" in holds and f"`onceward show {id}`" in holds
    assert text.count("padding") >= 1000 and "and the fine print" in text
    assert "order (cannot be corrected)" in text
    assert (holds + text).replace("\n", "").isprintable()
    assert (await shown(id))["args"]["memo"] == memo


async def test_arguments_that_a_check_has_passed_are_shown_as_fixed(app):
    office = Office(app)
    office.settle.check(lambda items: items[0].args["cents"] <= 1000)
    id = (await held(office.settle("7", staged=True))).effect_id

    assert (await shown(id))["approval"]["fixed"] == ["order", "cents", "memo", "lines"]
    assert "passed the checks" in await refusal("approve", id, "--args", '{"cents": 9000}')


@pytest.mark.slow
async def test_a_bad_approval_records_nothing(app, ledger):
    office = Office(app)
    id = (await held(office.settle("7"))).effect_id
    await until(lambda: ledger.sql("SELECT 1 FROM onceward.tool_types"))
    for correction, why in {
        "cents=40": "not valid JSON",
        "[40]": "must be a JSON object",
        '{"cents": "40"}': "cents must be a whole number",
        '{"memo": 40}': "Put it in quotes",
        '{"cents": true}': "cents must be a whole number",
        '{"cents": 40, "cents": 400}': "appears twice",
        '{"cent": 40}': "no argument 'cent'",
        '{"order": "8"}': "another effect",
    }.items():
        assert why in await refusal("approve", id, "--args=-", input=correction)
    for seconds in ("0", "nan", "-1"):
        assert "--expires-in must" in await refusal("approve", id, f"--expires-in={seconds}")
    await run("approve", id, "--expires-in", "10m", exits=2)
    assert "is no effect id" in await refusal("deny", "settle:7")
    assert "no effect with the id" in await refusal("approve", "0" * 32 + "-1")
    assert "name of who" in await refusal("approve", id, "--by", "")
    assert "at most 2,000" in await refusal("deny", id, "--reason", "x" * 2001)
    assert "no reaction to it was recorded" in await refusal("react", id, "--by", "supplier")
    for flag in ("--happened", "--not-happened"):
        assert "approv" in await refusal("resolve", id, flag)

    assert (await shown(id))["approval"]["waiting"]
    assert office.bank.requests == []


@pytest.mark.parametrize(
    "correction", [{"cents": None}, {"lines": [{"count": "many"}]}, {"lines": [{"count": "40"}]}]
)
async def test_a_correction_that_does_not_fit_never_reaches_the_tool(app, correction):
    office = Office(app)
    id = (await held(office.settle("7"))).effect_id

    await unchecked(app, lambda d: d.approve(None, id, "al", correction, None))

    async def returned():
        return [hold for hold in await app.holds() if "does not fit" in hold.reason]

    (hold,) = await until(returned)
    assert (hold.kind, hold.effect_id, office.bank.requests) == ("approval", id, [])
    await run("approve", id)
    await reaches(app, "settle:7", "committed")
    assert len(office.bank.requests) == 1


async def test_a_reaction_is_reported_beside_the_undone_effect(app):
    offer = tool(app, "offer", Provider(), undo=Provider(), visible=True)

    @app.workflow(key="order")
    async def buy(order: str) -> None:
        await offer(order)
        raise ValueError("no budget")

    with pytest.raises(ow.Aborted) as aborted:
        await buy("7")
    id = aborted.value.exposed[0].effect_id

    await run("react", id, exits=2)
    done = await run("react", id, "--by", "supplier", "--note", HOSTILE)

    assert "does not take the reaction back" in done.stdout
    assert (await report("react", id, "--by", "carrier"))["decision"] == "react"
    for subject in ("buy:7", id):
        (exposed,) = (await report("show", subject))["exposed"]
        assert exposed["reactions"] == [f"supplier ({HOSTILE})", "carrier"]
    text = (await run("show", "buy:7")).stdout
    assert "with 2 reactions" in " ".join(text.split()) and "supplier ([bold red]x" in text
    assert text.replace("\n", "").isprintable()
    assert "needs no approval" in await refusal("approve", id)
