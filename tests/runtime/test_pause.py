"""A provider stops answering, and its tool is paused before it piles up holds."""

import asyncio

import pytest
from support.restoring import brakes, command
from support.shop import Provider, held, tool
from support.waiting import reaches, until

import onceward as ow


@pytest.fixture
def slow_trials(monkeypatch):
    monkeypatch.setattr("onceward._core.safety.brakes.FIRST_REST", 600)


async def test_a_pause_binds_every_worker_until_an_operator_ends_it(app, slow_trials):
    provider, elsewhere = Provider(*["lose_reply"] * 3), Provider()
    mail = tool(app, "mail", provider, pause_after=3, wait=0.2)
    async with ow.App("shop") as other:
        theirs = tool(other, "mail", provider, pause_after=3, wait=0.2)
        await brakes(other)
        kinds = [(await held(mail(str(order)))).kind for order in range(4)]
        assert kinds == ["unknown", "unknown", "unknown", "paused"]
        hold = await held(theirs("4"))
        assert (hold.kind, "onceward resume mail" in str(hold)) == ("paused", True)
        await tool(other, "text", elsewhere)("goes on")
    assert provider.acts == ["0", "1", "2"]
    (paused,) = (await command("quarantine", "status", "--json", exits=1))["paused"]
    assert (paused["app"], paused["tool"]) == ("shop", "mail")

    await command("resume", "mail")
    await until(lambda: sorted(provider.acts) == ["0", "1", "2", "3", "4"], timeout=15)
    assert "not paused" in await command("resume", "mail", exits=1)


async def test_one_trial_at_a_time_finds_out_that_the_provider_is_back(app, monkeypatch):
    monkeypatch.setattr("onceward._core.safety.brakes.FIRST_REST", 1)
    provider = Provider(*["lose_request"] * 3)
    mail = tool(app, "mail", provider, pause_after=2, timeout=0.5, wait=0.1)

    @app.workflow(key="order")
    async def confirm(order: str) -> None:
        await mail(order)

    await held(mail("a"))
    await held(mail("b"))
    orders = [str(number) for number in range(8)]
    for order in orders:
        await confirm.start(order)

    await until(lambda: len(provider.acts) == 7)
    (trial,) = set(orders) - set(provider.acts)
    for order in provider.acts:
        await reaches(app, f"confirm:{order}", "committed")
    assert [hold.kind for hold in (await app.status(f"confirm:{trial}")).holds] == ["unknown"]
    assert (len(provider.requests), (await brakes(app)).paused) == (10, {})


async def test_answers_in_between_and_the_repeats_of_one_effect_pause_nothing(app, slow_trials):
    mails = Provider(*["lose_reply", None] * 3)
    mail = tool(app, "mail", mails, pause_after=2)
    for order in range(3):
        await held(mail(f"lost {order}"))
        await mail(f"sent {order}")
    charges = Provider(*["lose_reply"] * 4, dedupes=True)
    await tool(app, "charge", charges, pause_after=2, dedupes_for=3600)("7")
    never = tool(app, "text", Provider(*["lose_reply"] * 12), pause_after=None)
    assert {(await held(never(str(order)))).kind for order in range(12)} == {"unknown"}


async def test_repeats_go_on_during_a_pause_and_their_answer_ends_it(app, slow_trials):
    provider, down = Provider(dedupes=True), True

    @app.tool(key="order", dedupes_for=3600, pause_after=2)
    async def charge(order: str) -> dict:
        if down:
            raise TimeoutError
        return provider.send(order)

    async def is_paused():
        return bool((await brakes(app)).paused)

    calls = [asyncio.ensure_future(charge(order)) for order in "ab"]
    await until(is_paused)
    calls.append(asyncio.ensure_future(charge("c")))
    down = False
    await asyncio.gather(*calls)
    assert (sorted(provider.acts), await is_paused()) == (["a", "b", "c"], False)
