"""A served workflow, whose order's name says how it goes.

python -m support.kit_agency DATABASE_URL LEDGER_URL

It is served over MCP, and each of its effects leaves a row in `acts`.
"""

import asyncio
import sys

import psycopg

import onceward as ow
from onceward import kit

from .kit_server import ACT, fault


def main(url, ledger):
    app = ow.App("agency", database_url=ledger, lease=2)

    def act(tool, order):
        with psycopg.connect(url) as connection:
            connection.execute(ACT, [tool, order])

    @app.tool(key="order")
    async def reserve(order: str) -> int:
        act("reserve", order)
        return 12

    @reserve.undo
    async def release(result, order):
        act("release", order)

    @app.tool(key="order")
    async def mail(order: str) -> None:
        act("mail", order)

    lay_table = app.step(fault)

    @app.workflow(key="order")
    async def book(order: str) -> dict[str, int]:
        """Books a table."""
        table = await reserve(order)
        await lay_table(order)
        await asyncio.sleep(order == "slow")
        if order == "residue":
            await mail(order)
        if order in ("aborted", "residue"):
            raise ow.Refused("The kitchen is closed.")
        return {"table": table}

    server = kit.Server(kit.Barrier("agency", url, wait=0.2), log_level="WARNING")
    server.workflow(book)
    server.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
