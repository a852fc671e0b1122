"""A supplier starts work the moment it sees an offer. Withdrawing the offer does not stop that."""

import asyncio

import pretend
from pretend import PROTECTED, app, say

import onceward as ow

PROFILES = ["externally-mediated"]


@app.tool(key="goods", visible=True)
async def make_offer(goods: str) -> str:
    reference = pretend.do(f"an offer for {goods} is on the supplier's portal")
    pretend.react(reference, "supplier", "has cut the timber")
    return reference


@make_offer.undo
async def withdraw_offer(result: str) -> None:
    pretend.undo(result, "the offer is withdrawn")


@app.tool(key="goods")
async def draw_funds(goods: str) -> None:
    raise ow.Refused("this quarter's funds are spent")


@app.workflow(key="goods", require=PROFILES)
async def buy(goods: str) -> None:
    await make_offer.on_commit(goods)  # under this profile, a plain call would raise Unsafe
    await draw_funds(goods)


@app.workflow(key="goods")
async def buy_unprotected(goods: str) -> None:
    """Counts on the undo."""
    await make_offer(goods)
    await draw_funds(goods)


async def main() -> None:
    try:
        await (buy if PROTECTED else buy_unprotected)("40 desks")
    except ow.Aborted as aborted:
        say(aborted)
        for exposure in aborted.exposed:  # or `onceward react`
            await app.react(exposure.effect_id, by="supplier", note="cut the timber")
        for exposure in (await app.status(aborted.workflow_id)).exposed:
            say(f"On record: {exposure}.")


if __name__ == "__main__":
    asyncio.run(main())
    pretend.show_how_to_judge(PROFILES)
