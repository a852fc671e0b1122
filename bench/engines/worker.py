"""A worker process. It books each order that stdin names, and reports the outcome on stdout.

Its arguments are the engine, the way in which the saga is written, the provider's port and the
database's URL.
"""

import asyncio
import importlib
import logging
import os
import sys

from bench.engines.scenario import Shop


async def main(engine: str, way: str, port: str, url: str) -> None:
    logging.getLogger("onceward").setLevel(logging.ERROR)  # the faults are meant
    orders = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(orders)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    module = importlib.import_module(f"bench.engines.on_{engine}")

    async with (
        module.serving(getattr(module, way), Shop(int(port)), url) as book,
        asyncio.TaskGroup() as tasks,
    ):

        async def serve(order: str) -> None:
            print(order, await book(order), flush=True)

        async for line in orders:
            tasks.create_task(serve(line.decode().strip()))
        # Only the benchmark's death closes stdin, and then the provider is gone too.
        os._exit(1)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
