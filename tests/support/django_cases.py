"""Django's own test runner runs these, in the project of the how-to page."""

import asyncio
import contextlib
import contextvars
import functools

from asgiref.sync import async_to_sync
from django.db import connection, connections, transaction
from django.http import HttpResponse
from django.test import TestCase, TransactionTestCase

import onceward as ow

from . import provider
from .effects import app, charge, fulfil
from .models import Order


@app.tool(read_only=True)
def price(order_id: int) -> int:
    return Order.objects.get(id=order_id).cents


@app.tool(key="order_id")
def double(order_id: int) -> None:
    with transaction.atomic():
        Order.objects.filter(id=order_id).update(cents=2 * Order.objects.get(id=order_id).cents)
    double.connection = connections["default"]


@app.step
def count() -> int:
    return Order.objects.count()


@app.workflow(key="order_id")
async def fulfil_async(order_id: int) -> str:
    return await asyncio.to_thread(charge, order_id)


@app.workflow
def careless() -> list:
    with transaction.atomic():
        order = Order.objects.create(cents=1)
        try:
            charge(order.id)
        except ow.Invalid as error:
            return [count(), str(error)]


def charging_view(request):
    return HttpResponse(charge(Order.objects.create(cents=3).id))


@transaction.non_atomic_requests
def exempt_view(request):
    return charging_view(request)


@contextlib.contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


class Cases:
    """What holds under both kinds of test."""

    def setUp(self):
        provider.acts.clear()

    def test_every_door_is_refused_inside_atomic(self):
        with transaction.atomic():
            id = Order.objects.create(cents=1).id
            for door in (
                lambda: charge(id),
                lambda: price(id),
                lambda: fulfil(id),
                lambda: fulfil.retry(id),
                lambda: fulfil.start(id),
                lambda: fulfil.start_after(1, id),
                lambda: app.begin("chat").__enter__(),
                lambda: app.send_sync("audit", 1),
                lambda: app.signal_sync(f"fulfil:{id}", "go"),
                lambda: app.result_sync(f"fulfil:{id}", timeout=1),
                lambda: async_to_sync(fulfil_async)(id),
                lambda: asyncio.run(fulfil_async(id)),
                lambda: asyncio.run(asyncio.to_thread(charge, id)),
            ):
                with self.assertRaisesRegex(ow.Invalid, r"inside Django's atomic\(\)"):
                    door()
            self.assertEqual(count(), 1)
        self.assertEqual(provider.acts, [])
        self.assertEqual(async_to_sync(fulfil_async)(id), "charged 1")

    def test_a_workflows_own_atomic_allows_a_step_and_no_tool(self):
        seen, refusal = careless()
        self.assertEqual((seen, provider.acts), (1, []))
        self.assertIn("transaction.on_commit()", refusal)

    def test_a_view_under_atomic_requests(self):
        with self.assertRaisesRegex(ow.Invalid, "non_atomic_requests"), self.assertLogs("django"):
            self.client.post("/charging")
        self.assertEqual((Order.objects.count(), provider.acts), (0, []))
        self.assertEqual(self.client.post("/exempt").content, b"charged 3")

    def test_a_tool_reads_and_writes_rows(self):
        id = Order.objects.create(cents=4).id
        double(id)
        self.assertEqual((price(id), Order.objects.get().cents), (8, 8))


class InTestCase(Cases, TestCase):
    def test_on_commit(self):
        with self.captureOnCommitCallbacks(execute=True), transaction.atomic():
            transaction.on_commit(functools.partial(charge, Order.objects.create(cents=2).id))
        self.assertEqual(provider.acts, [2])

    async def test_async_code_sees_the_rows_too(self):
        order = await Order.objects.acreate(cents=6)
        self.assertEqual(await fulfil_async(order.id), "charged 6")


class Committing(Cases, TransactionTestCase):
    def require_absent(self, id):
        with self.assertRaisesRegex(ow.Invalid, "no (workflow|message)"):
            asyncio.run(app.status(id))

    def test_only_what_commits_is_started(self):
        connection.ensure_connection()
        for cents, tx in enumerate([connection, connections["default"], connection.connection]):
            with rolled_back():
                gone = fulfil.start(Order.objects.create(cents=-1).id, tx=tx)
                message = app.send_sync("audit", 1, ordered=True, tx=tx)
            with transaction.atomic():
                with rolled_back():
                    nested = fulfil.start(Order.objects.create(cents=-2).id, tx=tx)
                order = Order.objects.create(cents=cents)
                id = fulfil.start(order.id, tx=tx)
                self.assertEqual(fulfil.start(order.id, tx=tx), id)
                app.signal_sync(id, "go", "100%", tx=tx)
            self.assertEqual(app.result_sync(id, timeout=60), f"charged {cents}")
            with self.assertRaisesRegex(ow.Invalid, "autocommit"):
                fulfil.start(0, tx=tx)
            for id in (gone, message, nested, "fulfil:0"):
                self.require_absent(id)
        self.assertEqual(provider.acts, [0, 1, 2])

    def test_on_commit(self):
        with rolled_back():
            transaction.on_commit(functools.partial(charge, Order.objects.create(cents=1).id))
        with transaction.atomic():
            transaction.on_commit(functools.partial(charge, Order.objects.create(cents=2).id))
        self.assertEqual(provider.acts, [2])

    def test_a_tool_leaves_no_connection_open(self):
        double(Order.objects.create(cents=1).id)
        self.assertIsNot(double.connection, connections["default"])
        self.assertIsNone(double.connection.connection)

    def test_work_that_outlives_a_block_is_not_refused_for_the_next(self):
        with transaction.atomic():
            id, context = Order.objects.create(cents=5).id, contextvars.copy_context()
        with transaction.atomic():
            self.assertEqual(context.run(asyncio.run, fulfil_async(id)), "charged 5")
