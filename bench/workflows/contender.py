"""A system under test, and how to run one in a process of its own."""

import asyncio
import multiprocessing
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Protocol

STEPS = ("reserve", "charge", "notify")


@dataclass(frozen=True)
class Round:
    seconds: float
    latencies: list[float]

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds


class Contender(Protocol):
    async def round(self, concurrency: int, seconds: float) -> Round:
        """Keep this many workflows running for this long, and wait for the last of them."""

    async def verify(self, workflows: int) -> None:
        """Raise unless this many workflows ran each step once and are stored as finished."""


Opener = Callable[[], AbstractAsyncContextManager[Contender]]


class Load:
    """The same closed loop for every contender: a caller starts a workflow when its last ends."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.orders: list[str] = []
        self._calls: list[tuple[str, str]] = []

    def step(self, name: str, order: str) -> str:
        """The whole body of each step."""
        self._calls.append((name, order))
        return order

    async def on_tasks(
        self, workflow: Callable[[str], Awaitable[list[str]]], concurrency: int, seconds: float
    ) -> Round:
        latencies: list[float] = []
        start = time.perf_counter()

        async def caller(number: int) -> None:
            for order in self._orders(number, start + seconds, latencies):
                _check(order, await workflow(order))

        await asyncio.gather(*map(caller, range(concurrency)))
        return Round(time.perf_counter() - start, latencies)

    def on_threads(
        self, workflow: Callable[[str], list[str]], concurrency: int, seconds: float
    ) -> Round:
        latencies: list[float] = []
        start = time.perf_counter()

        def caller(number: int) -> None:
            for order in self._orders(number, start + seconds, latencies):
                _check(order, workflow(order))

        with ThreadPoolExecutor(concurrency) as pool:
            list(pool.map(caller, range(concurrency)))
        return Round(time.perf_counter() - start, latencies)

    def verify(self, workflows: int) -> None:
        expect("distinct workflows", len(set(self.orders)), workflows)
        expect("calls of steps", len(self._calls), len(STEPS) * workflows)
        expect("distinct calls of steps", len(set(self._calls)), len(STEPS) * workflows)

    def _orders(self, caller: int, deadline: float, latencies: list[float]) -> Iterator[str]:
        while (start := time.perf_counter()) < deadline:
            # The list grows between one caller's turns, so the pair never repeats.
            order = f"{self._prefix}{caller}-{len(self.orders)}"
            self.orders.append(order)
            yield order
            latencies.append(time.perf_counter() - start)


def _check(order: str, result: list[str]) -> None:
    if result != [order] * len(STEPS):
        raise RuntimeError(f"the workflow for {order} returned {result!r}")


def expect(what: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise RuntimeError(f"the work was not done: {found} {what}, and not {wanted}")


class _Remote:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    async def round(self, concurrency: int, seconds: float) -> Round:
        result: Round = await self._call("round", concurrency, seconds)
        return result

    async def verify(self, workflows: int) -> None:
        await self._call("verify", workflows)

    async def _call(self, *call: object) -> Any:
        try:
            self._pipe.send(call)
            return await asyncio.to_thread(self._pipe.recv)
        except (EOFError, ConnectionError):
            raise RuntimeError("a contender failed: its own error is above") from None


@asynccontextmanager
async def in_own_process(opener: Opener) -> AsyncIterator[Contender]:
    """So that contenders share no interpreter lock, heap or event loop."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(opener, theirs))
    process.start()
    theirs.close()
    try:
        yield _Remote(ours)
        ours.close()
        process.join(30)
    finally:
        # After an interrupt the server is gone too, and a contender would wait for it for ever.
        process.kill()
        process.join()


def _serve(opener: Opener, pipe: Connection) -> None:
    async def serve() -> None:
        async with opener() as contender:
            while call := await asyncio.to_thread(receive):
                method, *arguments = call
                pipe.send(await getattr(contender, method)(*arguments))

    def receive() -> Any:
        with suppress(EOFError):
            return pipe.recv()

    # The parent hears the interrupt, and ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(BrokenPipeError):
        asyncio.run(serve())
