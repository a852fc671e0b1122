"""Work that may be killing its workers takes turns."""

import asyncio

from onceward._runtime.suspects import Suspects


async def test_an_effect_shares_the_turn_of_its_run_although_it_queued_behind_another():
    suspects, order, sent = Suspects(longest=600), [], asyncio.Event()

    async def work(workflow, what):
        async with suspects.alone(what, [workflow]):
            order.append(f"{what} of {workflow}")
            if what == "run":
                await sent.wait()
            elif workflow == "small":
                sent.set()
            await asyncio.sleep(0)

    queue = [("first", "effect"), ("small", "run"), ("big", "effect"), ("small", "effect")]
    await asyncio.gather(*(work(*piece) for piece in queue))

    assert order == ["effect of first", "run of small", "effect of small", "effect of big"]


async def test_two_effects_of_one_run_go_one_after_the_other():
    suspects, order = Suspects(longest=600), []

    async def effect(name):
        async with suspects.alone("effect", ["book"]):
            order.append(name)
            await asyncio.sleep(0)
            order.append(name)

    async with suspects.alone("run", ["book"]):
        await asyncio.gather(effect("small"), effect("big"))

    assert order == ["small", "small", "big", "big"]


async def test_a_turn_that_takes_too_long_ends():
    suspects = Suspects(longest=0.01)
    next_one = suspects.alone("run", ["next"])
    async with suspects.alone("run", ["slow"]):
        entering = asyncio.ensure_future(next_one.__aenter__())
        await asyncio.wait([entering], timeout=30)
        assert entering.done()
    await next_one.__aexit__(None, None, None)
