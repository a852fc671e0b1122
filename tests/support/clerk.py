"""A worker that charges each order it is given on stdin, and says what came of it.

It uses only what was released. Its provider is the file that $CHARGES names.
"""

import asyncio
import logging
import os
import sys

import onceward as ow

app = ow.App("shop", lease=2)


@app.tool(key="order")
async def charge(order: str) -> str:
    with open(os.environ["CHARGES"], "a") as charges:
        charges.write(f"{order}\n")
    return "charged"


async def main():
    async with app:
        while order := (await asyncio.to_thread(sys.stdin.readline)).strip():
            try:
                print(await charge(order), flush=True)
            except ow.Error as error:
                print(f"{type(error).__name__}: {error}", flush=True)


if __name__ == "__main__":
    logging.basicConfig()
    asyncio.run(main())
