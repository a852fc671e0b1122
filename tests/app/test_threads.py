"""Threads and the jobs of thread pools belong to the scope that started or submitted them."""

import asyncio
import contextlib
import contextvars
import queue
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.pool import ThreadPool

import anyio.to_thread
import pytest
from support.shop import Provider

import onceward as ow
from onceward._app.execute import handover
from onceward._app.scope import scope

request = contextvars.ContextVar("request", default=None)


@pytest.fixture
def app(ledger):
    with ow.App("shop") as app:
        yield app


@pytest.fixture
def bank():
    return Provider()


@pytest.fixture
def refunds():
    return Provider()


@pytest.fixture
def charge(app, bank, refunds):
    @app.tool(key="order")
    def charge(order: str) -> dict:
        if order == "declined":
            raise ow.Refused("no funds")
        return bank.send(order)

    charge.undo(name="refund")(lambda result, order: refunds.send(order))
    return charge


def run(thread):
    thread.start()
    thread.join()


def in_thread(function, *args):
    run(threading.Thread(target=function, args=args))


def in_subclass(function, *args):
    run(type("Own", (threading.Thread,), {"run": lambda self: function(*args)})())


def in_timer(function, *args):
    run(threading.Timer(0, function, args))


def in_executor(function, *args):
    with ThreadPoolExecutor() as pool:
        pool.submit(function, *args).result()


def in_map(function, *args):
    with ThreadPoolExecutor() as pool:
        list(pool.map(function, args))


def in_done_callback(function, *args):
    go = threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(go.wait).add_done_callback(lambda _: function(*args))
        go.set()


def in_loop_executor(function, *args):
    async def main():
        await asyncio.get_running_loop().run_in_executor(None, function, *args)

    asyncio.run(main())


def in_anyio(function, *args):
    asyncio.run(anyio.to_thread.run_sync(function, *args))


def on_pool(use):
    def way(function, *args):
        with ThreadPool(2) as pool:
            use(pool, function, args)

    return way


TELLING = {  # these raise what the function raised
    "submit": in_executor,
    "map": in_map,
    "run_in_executor": in_loop_executor,
    "anyio": in_anyio,
    "pool.apply": on_pool(lambda pool, f, args: pool.apply(f, args)),
    "pool.map": on_pool(lambda pool, f, args: pool.map(f, args)),
    "pool.starmap": on_pool(lambda pool, f, args: pool.starmap(f, [args])),
    "pool.imap": on_pool(lambda pool, f, args: list(pool.imap(f, args, chunksize=2))),
}
WAYS = TELLING | {
    "thread": in_thread,
    "subclass": in_subclass,
    "timer": in_timer,
    "done callback": in_done_callback,
    "thread of a job": lambda *given: in_executor(in_thread, *given),
    "pool callback": on_pool(lambda pool, f, args: pool.apply_async(str, args, callback=f).get()),
    "pool input": on_pool(lambda pool, f, args: list(pool.imap_unordered(str, map(f, args)))),
}


def test_an_abort_undoes_what_any_kind_of_thread_did(app, charge, bank, refunds):
    @app.workflow
    def book():
        for name, way in WAYS.items():
            way(charge, name)
        raise ValueError("no stock")

    with pytest.raises(ow.Aborted, match="no stock"):
        book()
    assert (bank.acts, refunds.acts) == (list(WAYS), list(WAYS)[::-1])


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_the_whole_context_travels_with_a_carried_variable_and_stays_without(way, monkeypatch):
    monkeypatch.setattr(handover, "carried", {})
    tenant, seen = handover.carry(contextvars.ContextVar("tenant", default=None)), []

    def look(_):
        seen.append((tenant.get(), request.get()))

    def main():
        request.set("r1")
        way(look, "")
        tenant.set("acme")
        way(look, "")

    contextvars.Context().run(main)
    assert seen == [(None, "r1" if way is in_anyio else None), ("acme", "r1")]


def test_a_step_a_tool_and_a_block_reach_their_threads(app, charge, bank, refunds):
    @app.step
    def draft():
        in_executor(charge, "in a step")

    @app.tool
    def mail():
        in_thread(bank.send, "mail")  # which asks for the current effect's id

    with pytest.raises(ValueError, match="regret"), app.begin("chat"):
        mail()
        in_thread(charge, "7")
        with pytest.raises(ow.Invalid, match="inside the step draft"):
            draft()
        raise ValueError("regret")
    assert (bank.acts, refunds.acts) == (["mail", "7"], ["7"])


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ThreadPool])
def test_a_shared_pools_work_belongs_to_whoever_gives_it(app, charge, bank, refunds, kind):
    pools = []

    def give(function, order):
        list(pools[0].map(function, [order]))

    with contextlib.ExitStack() as stack:
        with pytest.raises(ValueError), app.begin("first"):
            pools.append(stack.enter_context(kind(1)))
            give(charge, "first")
            contextvars.Context().run(give, charge, "bare, while the first is open")
            with pytest.raises(ValueError):
                contextvars.Context().run(abort_after, app, give, charge, "second")
            raise ValueError("no stock")
        give(charge, "bare")
    assert (len(bank.acts), refunds.acts) == (4, ["second", "first"])


def abort_after(app, function, *args):
    with app.begin(uuid.uuid4().hex):
        function(*args)
        raise ValueError("no stock")


def test_a_rerun_finds_the_steps_and_effects_of_jobs_in_any_order_on_any_thread(app, bank):
    runs, other = [], ThreadPoolExecutor(1)
    new_id = app.step(name="new_id")(lambda: uuid.uuid4().hex)
    greet = app.step(name="greet")(lambda who: who)
    pay = app.tool(name="pay")(lambda who, id: bank.send((who, id)))
    report = app.tool(name="report", key="month", approval=True)(lambda month: None)

    def inner(who):
        greet(f"{who} again")
        pay(who, new_id())

    def outer(pool, who):
        greet(who)
        return pool.submit(inner, who)

    @app.workflow(key="month")
    def payroll(month: str):
        runs.append(month)
        first = len(runs) == 1
        with ThreadPoolExecutor(1) as pool:
            for who in ["ann", "bob"] if first else ["bob", "ann"]:
                pool.submit(outer, pool if first else other, who).result().result()
        report(month)

    with other:
        with pytest.raises(ow.Held) as held:
            payroll("may")
        asyncio.run(app.approve(held.value.effect_id, by="me"))
        payroll("may")
    assert len(runs) > 1
    assert [who for who, _ in bank.acts] == ["ann", "bob"]


@pytest.mark.parametrize("starter", ["workflow", "tool"])
def test_a_thread_that_outlives_its_starter_is_refused(app, charge, bank, starter):
    orders, answers = queue.Queue(), queue.Queue()

    def serve():
        try:
            answers.put(charge(orders.get()))
        except ow.Error as error:
            answers.put(error)

    @getattr(app, starter)
    def warm_up():
        threading.Thread(target=serve, name="mailer").start()

    warm_up()
    with app.begin("another"):
        orders.put("7")
        answer = answers.get(timeout=30)
    assert isinstance(answer, ow.Invalid)
    assert "in the thread mailer" in str(answer)
    assert bank.acts == []


def test_a_thread_that_is_started_in_an_empty_context_belongs_to_nobody(app, charge, refunds, bank):
    with pytest.raises(ValueError):
        abort_after(app, contextvars.Context().run, in_thread, charge, "7")
    assert (bank.acts, refunds.acts) == (["7"], [])


def test_a_refusal_that_was_passed_on_and_caught_lets_the_workflow_commit(app, charge):
    @app.workflow
    def book(way: str):
        try:
            TELLING[way](charge, "declined")
        except ow.Refused:
            return "caught"

    assert [book(way) for way in TELLING] == ["caught"] * len(TELLING)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("way", ["thread", "executor", "pool"])
def test_a_refusal_that_nobody_looked_at_keeps_it_from_committing(app, charge, refunds, way):
    @app.workflow
    def book():
        charge("7")
        with ThreadPoolExecutor() as executor, ThreadPool(1) as pool:
            if way == "thread":
                in_thread(charge, "declined")
            elif way == "executor":
                wait([executor.submit(charge, "declined")])
            else:
                pool.apply_async(charge, ["declined"]).wait()

    with pytest.raises(ow.Aborted, match="no funds"):
        book()
    assert refunds.acts == ["7"]


def test_a_worker_that_starts_inside_a_tool_takes_nothing_of_it(app):
    async def look(worker):
        return scope.get(), request.get()

    @app.tool
    def start_another() -> list:
        request.set("r1")
        with ow.App("other") as other:
            return list(other._host().wait(look))

    assert start_another() == [None, None]
