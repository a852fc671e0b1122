"""A worker process. It books each order that stdin names, and reports the outcome on stdout.

Its arguments are the provider's URL and, for Onceward's side, the app's name.
"""

import asyncio
import contextlib
import functools
import os
import sys

from ..._app.app import App
from . import client, plain, shop


async def main(url: str, name: str | None = None) -> None:
    orders = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(orders)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)

    async with contextlib.AsyncExitStack() as stack:
        http = await stack.enter_async_context(client.connect(url))
        book: client.Book = functools.partial(plain.book, http)
        if name:
            app = App(name, lease=shop.LEASE)
            book = shop.declare(app, http)
            await stack.enter_async_context(app)

        async def serve(order: str) -> None:
            print(order, await book(order), flush=True)

        async with asyncio.TaskGroup() as tasks:
            async for line in orders:
                tasks.create_task(serve(line.decode().strip()))
            # Only the demo's death closes stdin, and then the provider is gone too.
            os._exit(1)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
