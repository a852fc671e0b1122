"""Waiting for the listings of a provider's records."""

import time

from support.waiting import until

QUICK = 0.3  # seconds between listings


async def listed(ledger, *tools):
    """Waits for a listing of each that succeeds, and would miss a record of what came before."""
    query = "SELECT tool FROM onceward.listings WHERE done_at > to_timestamp(%s)"
    start = time.time() + 2 * QUICK
    await until(lambda: {*tools} <= {tool for (tool,) in ledger.sql(query, [start])}, 60)


async def disputes(app):
    """The reason for each disputed effect, by its id."""
    return {hold.effect_id: hold.reason for hold in await app.holds() if hold.kind == "disputed"}
