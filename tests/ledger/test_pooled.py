"""Nothing relies on a notification, so a pooler and cut connections delay work but lose none."""

import asyncio

import psycopg
from support import faults
from support.bank import Bank
from support.link import Link
from support.pooler import pgbouncer
from support.remote import remote_tool
from support.waiting import reaches, until

import onceward as ow

provider = faults.provider

CUT = """
    SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = 'onceward_runtime'
"""


def shop(url, provider):
    app = ow.App("shop", database_url=url, lease=2)
    mail = remote_tool(app, provider.port, "mail")

    @app.workflow(key="order")
    async def notify(order: str):
        await mail(order)
        await app.send("billing", {"cents": 900}, key=order)

    return app, notify


async def test_everything_finishes_through_a_small_pool_whose_connections_are_cut(ledger, provider):
    bank, rounds = Bank(ledger), [[f"{round}-{n}" for n in range(10)] for round in range(3)]
    with pgbouncer(ledger.cluster, size=3) as pooler:
        url = pooler.url("onceward_runtime", ledger.database)
        async with Link(pooler) as link:
            app, notify = shop(link.instead_of(url), provider)
            billing = ow.App("billing", database_url=link.instead_of(url), lease=2)

            @billing.inbox("billing")
            async def handle(message, tx):
                await bank.book(message, tx)

            async with app, billing:
                for orders in rounds:
                    gate = provider.stall_reply("mail")
                    async with await psycopg.AsyncConnection.connect(url) as tx:
                        for order in orders:
                            await notify.start(order, tx=tx)
                    await gate.reached()
                    link.sever()  # between the workers and the pooler
                    assert ledger.sql(CUT) != [(0,)]  # and between the pooler and the server
                    await gate.open()
                    link.restore()
                everything = sorted(order for orders in rounds for order in orders)
                await asyncio.gather(
                    *(reaches(app, f"notify:{o}", "committed") for o in everything)
                )
                await until(lambda: len(bank.keys) >= len(everything))
                assert await app.holds() == []

    assert sorted(provider.acts) == [f"mail {order}" for order in everything]
    assert sorted(bank.keys) == everything
