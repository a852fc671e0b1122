"""A site's program: it asks the other site each of its questions, and answers that site's."""

import asyncio
import os
import sys

import psycopg

import onceward as ow

# No key is unique, so whatever commits twice shows twice.
TABLES = """
    CREATE TABLE questions (n integer);
    CREATE TABLE handled (n integer, token uuid DEFAULT gen_random_uuid());
    CREATE TABLE replies (n integer, token uuid)
"""
IN_A_WORKFLOW = 10  # every so many


async def main(own, far):
    app = ow.App("office")

    @app.inbox(own)
    async def handle(message, tx):
        query = "INSERT INTO handled (n) VALUES (%s) RETURNING token::text"
        return (await (await tx.execute(query, [message.payload])).fetchone())[0]

    @app.workflow(key="n")
    async def inquire(n: int) -> str:
        return await app.ask(far, n)

    async def ask(n):
        token = await (app.ask(far, n, key=n) if n % IN_A_WORKFLOW else inquire(n))
        await database.execute("INSERT INTO replies VALUES (%s, %s)", [n, token])

    url, last = os.environ["ONCEWARD_DATABASE_URL"], -1
    database = await psycopg.AsyncConnection.connect(url, autocommit=True)
    async with app, asyncio.TaskGroup() as asks:
        print("ready", flush=True)
        while True:
            new = await database.execute("SELECT n FROM questions WHERE n > %s ORDER BY n", [last])
            for (last,) in await new.fetchall():
                asks.create_task(ask(last))
            await asyncio.sleep(0.05)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
