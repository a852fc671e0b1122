"""What holds in all three frameworks. Effects are counted by the tools themselves."""

# ruff: noqa: F811

import asyncio
import json
import subprocess
import sys
import threading

import pytest
from pydantic import SecretStr
from support.agents import FRAMEWORKS, call, driver, killed
from support.agents.fixtures import app, ledger, shared_ledger  # noqa: F401
from support.paths import TESTS
from support.waiting import reaches, until

import onceward as ow

pytestmark = pytest.mark.parametrize("framework", FRAMEWORKS)

PAY_A = call("pay", invoice="A", cents=100)
APPROVAL = {"pay": {"approval": True}}


def yes(args):
    return True


class Bank:
    """It acts, and then loses the replies that it is told to."""

    def __init__(self, lose=0):
        self.paid, self.ids, self.mails, self.lose = [], [], [], lose

    async def pay(self, invoice: str, cents: int = 100) -> dict:
        self.paid.append((invoice, cents))
        if len(self.paid) <= self.lose:
            raise TimeoutError("no reply")
        return {"receipt": f"r{len(self.paid)}"}

    def mail(self, to: str) -> str:
        self.mails.append(to)
        return "mailed"


async def held(app):
    (hold,) = await until(app.holds)
    return hold


async def test_a_timeout_and_a_retry_pay_twice_without_it_and_once_with_it(app, framework):
    def clerk(app, paid):
        async def pay(invoice: str, cents: int) -> str:
            paid.append(invoice)
            if len(paid) == 1:
                await asyncio.wait_for(asyncio.Event().wait(), 0.3)
            return "paid"

        return driver(framework)(app, [pay], [[PAY_A], [PAY_A]], timeout=0.1)

    await clerk(None, bare := []).say("Pay A")
    assert len(bare) >= 2

    agent = clerk(app, paid := [])
    paused = await agent.say("Pay A")
    assert paused.paused and paused.output is None
    still = await agent.resume(paused)
    assert still.paused and still.output is None

    await app.resolve((await held(app)).effect_id, happened=True, result="paid", by="operator")
    done = await agent.resume(still)
    assert (paid, done.output) == (["A"], "done")
    assert "as operator has confirmed" in done.told[-2] and "was not sent" in done.told[-1]


@pytest.mark.slow
async def test_a_kill_and_a_resume_pay_twice_without_it_and_once_with_it(
    app, framework, ledger, tmp_path
):
    saved = {}
    for name, guard in (("bare", None), ("protected", app)):
        with killed.clerk(framework, guard, tmp_path / name, ledger.owner_url) as agent:
            saved[name] = await agent.say("Pay A", f"{name} {app.name}")
        (tmp_path / f"{name}.json").write_text(json.dumps(saved[name].state))
    command = [sys.executable, "-m", killed.__name__, framework, app.name, tmp_path]
    command.append(ledger.owner_url)
    ends = await asyncio.to_thread(subprocess.check_output, command, cwd=TESTS)
    assert ends.split() == [b"-9", b"-9"]

    with killed.clerk(framework, None, tmp_path / "bare", ledger.owner_url) as agent:
        await agent.resume(saved["bare"])
    assert (tmp_path / "bare").read_text().split() == ["A", "A"]

    hold = await held(app)
    with killed.clerk(framework, app, tmp_path / "protected", ledger.owner_url) as agent:
        paused = await agent.resume(saved["protected"])
        assert paused.paused
        await app.resolve(hold.effect_id, happened=True, by="operator")
        assert (await agent.resume(paused)).output == "done"
    assert (tmp_path / "protected").read_text().split() == ["A"]


async def test_one_state_resumed_twice_at_once_pays_twice_without_it_and_once_with_it(
    app, framework
):
    for guard, times in ((None, 2), (app, 1)):
        bank = Bank()
        agent = driver(framework)(guard, [bank.pay], [[PAY_A]], gated=["pay"])
        paused = await agent.say("Pay A")
        both = await asyncio.gather(*(agent.resume(paused, again=True) for _ in range(2)))
        assert len(bank.paid) == times
    assert all(run.output == "done" and "r1" in run.told[-1] for run in both)


async def test_an_old_state_pays_nothing_but_a_user_can_ask_again(app, framework):
    bank = Bank()
    agent = driver(framework)(
        app, [bank.pay], lambda text: [[call("pay", invoice=text)]], gated=["pay"]
    )
    old = await agent.say("A")
    last = await agent.resume(old)
    for invoice in "BAA":
        last = await agent.resume(await agent.say(invoice, after=last))
    await agent.resume(old, again=True)
    assert [invoice for invoice, _ in bank.paid] == list("ABAA")


async def test_conversations_are_apart_unless_a_key_joins_them(app, framework):
    bank, script = Bank(), [[PAY_A, call("mail", to="ann")]]
    agent = driver(framework)(app, [bank.pay, bank.mail], script, {"pay": {"key": "invoice"}})
    await agent.say("Go", "one")
    second = await agent.say("Go", "two")
    assert (len(bank.paid), len(bank.mails)) == (1, 2)
    assert any("not sent again" in text and "r1" in text for text in second.told)


async def test_a_mail_beside_a_refund_that_is_resumed_three_times_goes_once(app, framework):
    bank = Bank()
    agent = driver(framework)(
        app, [bank.pay, bank.mail], [[call("mail", to="ann"), PAY_A]], APPROVAL
    )
    paused = await agent.say("Go")
    assert (bank.mails, bank.paid, len(paused.paused)) == (["ann"], [], 1)
    for _ in range(3):
        assert (await agent.resume(paused, yes, again=True)).output == "done"
    assert (bank.mails, bank.paid) == (["ann"], [("A", 100)])


@pytest.mark.parametrize("contracts", [None, {"pay": {"key": "invoice"}}])
async def test_call_ids_neither_join_calls_nor_part_them(app, framework, contracts):
    # The OpenAI SDK itself stops a run that has one id for two calls, so there B is a new request.
    bank, a, b = Bank(), {"invoice": "A"}, {"invoice": "B"}
    steps = [[call("pay", id, **args)] for id, args in (("c0", a), ("c9", a), ("c0", b))]
    script = {"A": steps}
    if framework == "openai_agents":
        script = {"A": steps[:2], "B": steps[2:]}
    agent = driver(framework)(app, [bank.pay], script.get, contracts)
    runs = [await agent.say(request) for request in script]
    assert bank.paid == [("A", 100), ("B", 100)]
    assert "not sent" in runs[0].told[1] and "r1" in runs[0].told[1]


async def test_an_approval_covers_one_of_two_waiting_calls(app, framework):
    # The other two frameworks refuse a response in which two calls share an id.
    bank, id = Bank(), "call_0" if framework == "langchain" else None
    script = [[call("pay", id, invoice="A"), call("pay", id, invoice="B")]]
    agent = driver(framework)(app, [bank.pay], script, APPROVAL)
    paused = await agent.say("Go")
    holds = {hold.args["invoice"]: hold.effect_id for hold in await app.holds()}

    done = await agent.resume(paused, lambda args: args["invoice"] == "A")

    assert (bank.paid, done.output, await app.holds()) == ([("A", 100)], "done", [])
    with pytest.raises(ow.Conflict, match="already approved by operator"):
        await app.deny(holds["A"], by="another")
    with pytest.raises(ow.Conflict, match="denied it"):
        await app.approve(holds["B"], by="another")


async def test_a_denial_stands_when_the_state_is_approved_later(app, framework):
    bank = Bank()
    agent = driver(framework)(app, [bank.pay], [[PAY_A]], APPROVAL)
    paused = await agent.say("Go")
    await agent.resume(paused, lambda args: False)
    late = await agent.resume(paused, yes, again=True)
    assert bank.paid == [] and "denied it" in late.told[-1]


async def test_a_rejection_after_the_payment_is_not_told_as_true(app, framework):
    bank = Bank()
    agent = driver(framework)(app, [bank.pay], [[PAY_A]], APPROVAL)
    paused = await agent.say("Go")
    await agent.resume(paused, yes)
    late = await agent.resume(paused, lambda args: False, again=True)
    assert len(bank.paid) == 1 and "r1" in late.told[-1]


async def test_a_corrected_amount_is_paid_once_and_the_model_is_told(app, framework):
    bank = Bank()
    agent = driver(framework)(app, [bank.pay], [[PAY_A], [PAY_A]], APPROVAL)
    paused = await agent.say("Go")
    await app.approve((await held(app)).effect_id, by="operator", args={"cents": 40})
    done = await agent.resume(paused)
    assert bank.paid == [("A", 40)]
    assert "cents was 100 and is now 40" in done.told[-1]


async def test_a_rewording_after_a_lost_reply_is_not_sent(app, framework):
    bank = Bank(lose=1)
    script = {"Pay": [[PAY_A]], "Retry": [[call("pay", invoice="Invoice A")]]}
    agent = driver(framework)(app, [bank.pay], script.get)
    await agent.say("Pay")
    if framework == "langchain":  # as the others, it starts over without the call
        await agent.agent.checkpointer.adelete_thread("chat")
    paused = await agent.say("Retry")
    assert paused.paused

    await app.resolve((await held(app)).effect_id, happened=True, result="r1", by="operator")
    done = await agent.resume(paused)
    assert len(bank.paid) == 1
    assert "has succeeded, though its reply did not reach you" in done.told[-1]


async def test_a_second_resume_that_goes_on_in_other_words_is_told(app, framework):
    bank, wordings = Bank(), ["ann"]
    agent = driver(framework)(
        app, [bank.pay, bank.mail], lambda _: [[PAY_A], [call("mail", to=wordings[-1])]], APPROVAL
    )
    paused = await agent.say("Go")
    await agent.resume(paused, yes)
    wordings.append("Ann <ann>")
    second = await agent.resume(paused, yes, again=True)
    assert bank.mails == ["ann"] and "This call was not sent" in second.told[-1]


async def test_a_run_that_is_cancelled_and_begun_again_pays_once(app, framework):
    paid, reply = [], asyncio.Event()

    async def pay(invoice: str, cents: int) -> str:
        paid.append(invoice)
        await reply.wait()
        return "r1"

    agent = driver(framework)(app, [pay], [[PAY_A]])
    first = asyncio.create_task(agent.say("Go"))
    await until(lambda: paid)
    first.cancel()
    await asyncio.wait([first])
    reply.set()
    assert "r1" in (await agent.say("Go")).told[-1] and paid == ["A"]


async def test_what_did_not_happen_is_sent_at_the_resume(app, framework):
    bank = Bank(lose=1)
    agent = driver(framework)(app, [bank.pay], [[PAY_A]])
    paused = await agent.say("Go")
    await app.resolve((await held(app)).effect_id, happened=False, by="operator")
    done = await agent.resume(paused)
    assert len(bank.paid) == 2 and "r2" in done.told[-1]


async def test_what_an_operator_has_given_up_is_not_sent_at_the_resume(app, framework):
    bank = Bank(lose=1)
    agent = driver(framework)(app, [bank.pay], [[PAY_A]])
    paused = await agent.say("Go")
    await app.abort(id := (await held(app)).effect_id, by="operator")
    await app.resolve(id, happened=False, by="operator")
    done = await agent.resume(paused)
    assert len(bank.paid) == 1 and "was given up" in done.told[-1]


async def test_a_later_run_cannot_end_well_while_an_effect_is_unknown(app, framework):
    agent = driver(framework)(app, [Bank(lose=1).pay], {"Pay": [[PAY_A]], "Thanks": []}.get)
    await agent.say("Pay")
    if framework == "langchain":
        ended = await agent.say("Thanks")
        assert ended.output is None and (await agent.resume(ended)).output is None
    else:
        with pytest.raises(ow.Held):
            await agent.say("Thanks")


async def test_a_contract_ends_an_unknown_with_no_pause(app, framework):
    charges, tries = {}, []

    def charge(order: str) -> dict:
        tries.append(id := ow.current().effect_id)
        charges.setdefault(id, order)
        if len(tries) == 1:
            raise ConnectionError("cut")
        return {"charge": "ch_1"}

    def find(invoice: str):
        return {"receipt": "found"} if (invoice, 100) in bank.paid else ow.ABSENT

    bank, script = Bank(lose=1), [[call("charge", order="7")], [PAY_A]]
    contracts = {"charge": {"key": "order", "dedupes_for": 86400}, "pay": {"lookup": find}}
    done = await driver(framework)(app, [charge, bank.pay], script, contracts).say("Go")
    assert (len(tries), len(charges), len(bank.paid)) == (2, 1, 1)
    assert "ch_1" in done.told[0] and "found" in done.told[1]


async def test_the_late_reply_of_a_plain_tool_counts(app, framework):
    paid, reply = [], threading.Event()

    def pay(invoice: str, cents: int) -> str:
        paid.append(invoice)
        reply.wait(30)
        return "late"

    agent = driver(framework)(app, [pay], [[PAY_A]], {"pay": {"timeout": 0.2, "wait": 0.2}})
    paused = await agent.say("Go")
    reply.set()

    async def settled():
        return not await app.holds()

    await until(settled)
    assert "late" in (await agent.resume(paused)).told[-1] and paid == ["A"]


async def test_bad_arguments_and_refusals_hold_nothing(app, framework):
    paid = []

    def pay(invoice: str, cents: int) -> str:
        if cents > 500:
            raise ow.Refused("over the limit")
        if cents < 0:
            raise ValueError("negative")
        paid.append(cents)
        return "paid"

    script = [[call("pay", invoice="A", cents=cents)] for cents in ("many", 900, -1, 100)]
    contracts = {"pay": {"key": "invoice", "refusals": [ValueError]}}
    done = await driver(framework)(app, [pay], script, contracts).say("Go")
    assert (paid, done.output, await app.holds()) == ([100], "done", [])
    assert "over the limit" in done.told[1] and "negative" in done.told[2]


async def test_reads_and_repeatable_tools_run_each_time(app, framework):
    bank, mail = Bank(), call("mail", to="ann")
    contracts = {"pay": {"repeatable": True}, "mail": {"read_only": True}}
    await driver(framework)(app, [bank.pay, bank.mail], [[PAY_A, mail]] * 2, contracts).say("Go")
    assert (len(bank.paid), len(bank.mails)) == (2, 2)


async def test_an_apps_own_tool_is_one_effect_and_pauses(app, framework):
    seen = []

    @app.tool(approval=True)
    async def pay(invoice: str, cents: int) -> str:
        seen.append(ow.current().effect_id)
        return "paid"

    agent = driver(framework)(app, [pay], [[PAY_A], [PAY_A]])
    paused = await agent.say("Go")
    hold = await held(app)
    for _ in range(2):
        assert (await agent.resume(paused, yes, again=True)).output == "done"
    assert seen == [hold.effect_id]


async def test_a_tool_can_delegate_to_the_apps_own(app, framework):
    bank = Bank(lose=1)
    transfer = app.tool(bank.pay, name="transfer", key="invoice")

    async def pay(invoice: str, cents: int) -> dict:
        return await transfer(invoice, cents + 1)

    agent = driver(framework)(app, [pay], [[PAY_A]], {"pay": {"delegates": True}})
    paused = await agent.say("Go")
    hold = await held(app)
    await app.resolve(hold.effect_id, happened=True, result={"receipt": "r1"}, by="operator")
    assert "r1" in (await agent.resume(paused)).told[-1]
    assert (hold.tool, bank.paid) == ("transfer", [("A", 101)])


async def test_a_conversation_is_a_workflow_that_commits_or_aborts(app, framework):
    bank, refunds = Bank(), []

    def refund(result: dict, invoice: str):
        refunds.append((result["receipt"], invoice))

    def script(text):
        return [[call("pay", invoice=text)], [call("mail", to=text)]]

    contracts = {"pay": {"undo": refund}, "mail": {"approval": True}}
    agent = driver(framework)(app, [bank.pay, bank.mail], script, contracts, workflow=True)
    for name in ("kept", "dropped"):
        paused = await agent.say(name, name)
        assert (await agent.resume(paused, lambda args: False)).output == "done"

    async with app.begin("kept"):
        pass
    await app.abort("dropped", by="operator")

    await reaches(app, "kept", "committed")
    await reaches(app, "dropped", "aborted")
    assert (refunds, bank.mails) == ([("r2", "dropped")], [])
    assert "has committed" in (await agent.say("more", "kept")).told[-1]
    assert len(bank.paid) == 2


async def test_siblings_in_a_workflow_go_on_after_a_hold(app, framework):
    bank = Bank(lose=1)
    script = [[PAY_A, call("mail", to="ann"), call("mail", to="bob")]]
    agent = driver(framework)(app, [bank.pay, bank.mail], script, workflow=3600)
    paused = await agent.say("Go")
    await app.resolve((await held(app)).effect_id, happened=True, by="operator")
    assert (await agent.resume(paused)).output == "done"
    async with app.begin("chat"):
        pass
    assert (len(bank.paid), sorted(bank.mails)) == (1, ["ann", "bob"])


async def test_a_run_inside_a_block_is_undone_with_it(app, framework):
    bank, refunds = Bank(), []
    contracts = {"pay": {"undo": {"call": lambda result: refunds.append(result), "timeout": 5}}}
    agent = driver(framework)(app, [bank.pay], [[PAY_A], [PAY_A]], contracts)
    with pytest.raises(ValueError):
        async with app.begin("job"):
            await agent.say("Go")
            raise ValueError
    assert (len(bank.paid), refunds) == (1, [{"receipt": "r1"}])


async def test_a_contract_that_does_not_fit_is_named_and_nothing_is_sent(app, framework):
    bank = Bank()
    with pytest.raises(ow.Invalid, match="cannot have the option 'dedupe'"):
        driver(framework)(app, [bank.pay], [], {"pay": {"dedupe": 1}})
    agent = driver(framework)(app, [bank.pay], [[PAY_A]], {"pay": {"key": "order"}})
    with pytest.raises(Exception, match="uses 'order', which is not an argument"):
        await agent.say("Go")
    assert bank.paid == []


async def test_a_secret_argument_reaches_its_tool_and_is_in_no_hold(app, framework):
    got, token = [], "qzx-qzx-qzx"

    async def sign_in(user: str, password: SecretStr, code: str) -> str:
        plain = password if isinstance(password, str) else password.get_secret_value()
        got.append((plain, code))
        raise TimeoutError(f"no reply to {plain} and {code}")

    script = [[call("sign_in", user="ann", password=token, code=token.upper())]]
    contracts = {"sign_in": {"secret": ["password", "code"], "approval": True}}
    agent = driver(framework)(app, [sign_in], script, contracts)
    paused = await agent.say("Sign in")
    hold = await held(app)
    assert hold.args == {"user": "ann", "password": "[secret]", "code": "[secret]"}
    assert [match.id for match in (await app.find(hold.conversation)).matches] == [hold.effect_id]
    await app.approve(hold.effect_id, by="al")
    await agent.resume(paused)
    assert got == [(token, token.upper())]
    assert "no reply to [secret] and [secret]" in (await held(app)).reason
