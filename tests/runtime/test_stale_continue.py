"""The `continue` that one hold printed is no answer to the hold that has taken its place."""

import shlex

from support.deploys import command_line, deployed, hold_of
from support.shop import Provider, held, tool
from support.waiting import reaches


def shop(app, world, refunds, release):
    charge = tool(app, "bill" if release == "renamed" else "charge", world, undo=refunds)

    @app.workflow(key="order")
    async def book(order: str):
        await charge(order)
        if release == "bug":
            raise KeyError("seat")

    return book


async def test_the_word_to_try_a_bug_again_does_not_repeat_a_renamed_tool(ledger):
    world, refunds = Provider(), Provider()
    async with deployed(shop, world, refunds, "bug") as (app, book):
        await held(book("7"))
        command = shlex.split((await hold_of(app, "bug")).action.split("`")[1])

    async with deployed(shop, world, refunds, "renamed") as (app, _):
        await hold_of(app, "diverged")
        await command_line(*command[1:], exits=1)

    async with deployed(shop, world, refunds, "mended") as (app, _):
        await reaches(app, "book:7", "committed")
    assert (world.acts, refunds.acts) == (["7"], [])
