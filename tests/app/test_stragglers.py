"""A failed call has ended only when all that it started has. Until then "absent" is no proof."""

import asyncio
import contextlib
import logging.handlers
import multiprocessing
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path

import anyio.to_thread
import pytest
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from psycopg_pool import AsyncConnectionPool, ConnectionPool
from support.shop import Provider
from support.waiting import until

import onceward as ow

pytestmark = pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")

PROGRAM = """
import os, sys, time
for _ in range(3000):
    if os.path.exists(sys.argv[1]):
        break
    time.sleep(0.02)
"""


def block(gate):
    for _ in range(3000):
        if Path(gate).exists():
            return
        time.sleep(0.02)


class Work:
    """Ways to start what runs until the gate, which is a file, exists."""

    def __init__(self, gate, stack):
        self.gate, self.stack, self.tasks = str(gate), stack, []

    async def linger(self):
        await until(Path(self.gate).exists, 60)

    async def to_thread(self):
        await asyncio.to_thread(block, self.gate)

    async def anyio(self):
        await anyio.to_thread.run_sync(int)  # so that the next finds an idle worker
        await anyio.to_thread.run_sync(block, self.gate, abandon_on_cancel=True)

    async def shielded_task(self):
        await asyncio.shield(self.linger())

    async def task_of_a_task(self):
        async def hand_on():
            await until(lambda: caller.done())
            self.tasks.append(asyncio.Task(self.linger()))

        caller = asyncio.current_task()
        await asyncio.shield(hand_on())

    async def async_subprocess(self):
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", PROGRAM, self.gate)
        await process.wait()

    def daemon_thread(self):
        threading.Thread(target=block, args=[self.gate], daemon=True).start()

    def thread_of_a_job(self):
        self.stack.enter_context(ThreadPoolExecutor()).submit(self.daemon_thread)

    def abandoned_future(self):
        self.stack.enter_context(ThreadPoolExecutor()).submit(block, self.gate).result(0)

    def queued_job(self):
        self.busy.submit(int)

    def terminated_thread_pool(self):
        started = threading.Event()
        with ThreadPool(1) as pool:
            pool.apply_async(lambda: started.set() or block(self.gate))
            started.wait()

    def lazy_thread_pool(self):
        self.stack.enter_context(ThreadPool(1)).imap(block, [self.gate], chunksize=2)

    def process_pool(self):
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        self.stack.enter_context(pool).submit(block, self.gate)

    def process(self):
        child = multiprocessing.get_context("fork").Process(target=block, args=[self.gate])
        child.start()
        self.stack.callback(child.join)

    def subprocess(self):
        self.stack.enter_context(subprocess.Popen([sys.executable, "-c", PROGRAM, self.gate]))

    def task_on_another_loop(self):
        asyncio.run_coroutine_threadsafe(self.linger(), self.loop).result(0)


@pytest.fixture
async def work(tmp_path):
    with contextlib.ExitStack() as stack:
        work = Work(tmp_path / "gate", stack)
        work.loop, work.busy = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        stack.enter_context(work.busy).submit(block, work.gate)
        yield work
        Path(work.gate).touch()


ASYNC = ["to_thread", "anyio", "shielded_task", "task_of_a_task", "async_subprocess"]
PLAIN = ["daemon_thread", "thread_of_a_job", "abandoned_future", "queued_job", "process_pool"]
PLAIN += ["terminated_thread_pool", "lazy_thread_pool", "process", "subprocess"]
PLAIN += ["task_on_another_loop"]


@pytest.mark.parametrize("way", ASYNC + PLAIN)
async def test_absent_is_proof_only_once_what_the_call_started_has_ended(app, work, way):
    bank, looks, start = Provider(), [], getattr(work, way)

    async def times_out(order: str):
        return bank.send(order) if ow.current().number > 1 else await start()

    def gives_up(order: str):
        if ow.current().number > 1:
            return bank.send(order)
        start()
        raise TimeoutError

    declare = app.tool(name="charge", key="order", timeout=0.5, settles_in=0)
    charge = declare(times_out if way in ASYNC else gives_up)
    charge.lookup(lambda order: looks.append(order) or bank.find())

    call = asyncio.create_task(charge("7") if way in ASYNC else asyncio.to_thread(charge, "7"))
    await until(lambda: len(looks) >= 4 or call.done())
    assert bank.requests == []
    Path(work.gate).touch()
    assert await call == {"receipt": 1}


async def test_a_request_that_lands_after_its_coroutine_was_cancelled_is_not_repeated(
    app, work, caplog
):
    bank = Provider()

    @app.tool(key="order", timeout=0.2, settles_in=0)
    async def charge(order: str):
        def sdk():
            block(work.gate)
            return bank.send(order)

        return await anyio.to_thread.run_sync(sdk, abandon_on_cancel=True)

    charge.lookup(lambda order: bank.find())
    call = asyncio.create_task(charge("7"))
    await until(lambda: "what it started is running: a job of anyio's" in caplog.text)
    Path(work.gate).touch()
    assert (await call, len(bank.requests)) == ({"receipt": 1}, 1)


async def test_idle_workers_known_helpers_and_the_work_of_others_do_not_stop_proof(app, work):
    bank, pool = Provider("lose_request"), work.stack.enter_context(ThreadPoolExecutor())
    others = asyncio.gather(work.to_thread(), work.linger())

    @app.tool(key="order", settles_in=0, wait=10)
    async def charge(order: str):
        listener = logging.handlers.QueueListener(queue.Queue())
        listener.start()
        work.stack.callback(listener.stop)
        work.stack.enter_context(ThreadPool(1)).apply(int)
        pool.submit(int).result()
        work.busy.submit(int).cancel()
        subprocess.run(["true"], check=True)
        await anyio.to_thread.run_sync(int)
        await asyncio.to_thread(int)
        return bank.send(order)

    charge.lookup(lambda order: bank.find())
    assert await charge("7") == {"receipt": 1}
    assert not others.done()
    Path(work.gate).touch()
    await others


async def test_a_result_a_refusal_and_not_sent_are_believed_while_a_helper_runs(app, work):
    bank = Provider(ow.NotSent(), None, ow.Refused("no funds"))

    @app.tool(key="order", wait=20)
    async def charge(order: str):
        work.daemon_thread()
        work.tasks.append(asyncio.create_task(work.linger()))
        return bank.send(order)

    assert await charge("7") == {"receipt": 1}
    with pytest.raises(ow.Refused):
        await charge("8")
    assert not any(task.done() for task in work.tasks)


async def test_connection_pools_and_tracing_that_a_call_starts_do_not_stop_proof(app, ledger):
    bank = Provider("lose_request")

    @app.tool(key="order", settles_in=0, wait=10)
    async def charge(order: str):
        stack.enter_context(ConnectionPool(ledger.url, min_size=1, open=False))
        await stack.enter_async_context(AsyncConnectionPool(ledger.url, min_size=1, open=False))
        stack.callback(BatchSpanProcessor(InMemorySpanExporter()).shutdown)
        return bank.send(order)

    charge.lookup(lambda order: bank.find())
    async with contextlib.AsyncExitStack() as stack:
        assert await charge("7") == {"receipt": 1}
