"""A travel agency's code, and worker processes that run it and can be killed or frozen."""

import asyncio
import inspect
import itertools
import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import onceward as ow
from support.remote import post, remote_tool

LEASE = 0.6


class Agency:
    """`reserve` can be looked up, `charge` and `ticket` deduplicate, and `mail` is a black box."""

    def __init__(self, app, port, plain=False, settles_in=0.3):
        self.app = app

        def declare(name, **contract):
            return remote_tool(app, port, name, plain=plain, **contract)

        self.reserve = declare("reserve", lookup=True, undo=True, settles_in=settles_in, timeout=3)
        self.charge = declare("charge", dedupes_for=600, undo=True)
        self.ticket = declare("ticket", dedupes_for=600)
        self.mail = declare("mail")

        def book(order: str, sold_out: bool = False):
            self.reserve(order)
            receipt = self.charge(order)
            self.ticket.on_commit(order)
            self.mail.on_commit(order)
            if sold_out:
                raise ValueError("sold out")
            return receipt

        async def book_async(order: str, sold_out: bool = False):
            await self.reserve(order)
            receipt = await self.charge(order)
            await self.ticket.on_commit(order)
            await self.mail.on_commit(order)
            if sold_out:
                raise ValueError("sold out")
            return receipt

        def turn(workflow_id, order, deadline=600):
            with app.begin(workflow_id, deadline=deadline):
                return book(order)

        async def turn_async(workflow_id, order, deadline=600):
            async with app.begin(workflow_id, deadline=deadline):
                return await book_async(order)

        self.book = app.workflow(book if plain else book_async, name="book", key="order")
        self.turn = turn if plain else turn_async

        @app.tool(key="order")
        async def hog(order: str):
            """Blocks its event loop for as long as the provider takes."""
            return post(port, "hog", order)

        self.hog = hog

    async def call(self, name, *args):
        """Calls plain code in a thread, and async code here."""
        function = getattr(self, name)
        if inspect.iscoroutinefunction(function):
            return await function(*args)
        return await asyncio.to_thread(function, *args)


class Worker:
    """The test's end of a worker process."""

    def __init__(self, process, greeting):
        self._process = process
        self._pid, self.clock_offset = greeting["pid"], greeting["time"] - time.time()
        self._numbers = itertools.count()
        self._answers = {}
        self._listening = asyncio.create_task(self._listen())

    @classmethod
    async def start(cls, env, port, *, prefix=(), lease=LEASE, has_code=True, **options):
        """`prefix` is a program to run it under, and `options` are those of `Agency`."""
        process = await asyncio.create_subprocess_exec(
            *(*prefix, sys.executable, "-m", "support.agency"),
            json.dumps([port, lease, has_code, options]),
            cwd=Path(__file__).parents[1],
            env=env,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        return cls(process, json.loads(await process.stdout.readline()))

    def call(self, name, *args):
        """A future of the result, or of the name of the error."""
        number = next(self._numbers)
        self._process.stdin.write(json.dumps([number, name, args]).encode() + b"\n")
        self._answers[number] = asyncio.get_running_loop().create_future()
        return self._answers[number]

    async def _listen(self):
        async for line in self._process.stdout:
            number, answer = json.loads(line)
            self._answers[number].set_result(answer)

    def freeze(self):
        os.kill(self._pid, signal.SIGSTOP)

    def wake(self):
        os.kill(self._pid, signal.SIGCONT)

    async def kill(self):
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        await self._process.wait()
        await self._listening
        self._process.stdin.close()


async def _serve(port, lease, has_code, options):
    app = ow.App("shop", lease=lease)
    agency = Agency(app, port, **options) if has_code else None

    async def answer(number, name, args):
        try:
            value = await agency.call(name, *args)
        except ow.Error as error:
            value = type(error).__name__
        print(json.dumps([number, value]), flush=True)

    async with app, asyncio.TaskGroup() as calls:
        print(json.dumps({"pid": os.getpid(), "time": time.time()}), flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            calls.create_task(answer(*json.loads(line)))
        os._exit(0)  # the test is gone


if __name__ == "__main__":
    asyncio.run(_serve(*json.loads(sys.argv[1])))
