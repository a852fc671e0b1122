"""A workflow for the tests of a key in a vault."""

import asyncio

import onceward as ow
from support.commands import Shop


async def book(*orders):
    async with ow.App("shop", lease=2) as app:
        shop = Shop(app)
        await asyncio.gather(*map(shop.book, orders))
    return shop
