"""The Python client where code fails, is cancelled or changes, or loses its site at a bad time."""

import asyncio
import contextlib
import dataclasses
import threading
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import httpx
import pydantic
import pytest
from support.doors import shared_site
from support.proxy import Fault, Proxy
from support.site import add_producer
from support.waiting import until

import onceward as ow
from onceward._ops.session import OperatorSession
from onceward.client import App

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


@pytest.fixture(scope="module")
def site(cluster, tmp_path_factory):
    with shared_site(cluster, tmp_path_factory) as site:
        yield site


class Shop:
    """Makes the processes of one app, and notes what their tools have done."""

    def __init__(self, site, folder):
        self.name, self.acts, self._site = f"p{uuid.uuid4().hex[:8]}", [], site
        self._credential = add_producer(site.host, folder / self.name, self.name)

    def app(self, name="shop", **options):
        app = App(name, **{"url": self._site.url, "credential": self._credential} | options)

        @app.tool(key="order")
        async def charge(order: str):
            self.acts.append(f"charge {order}")

        @charge.undo
        async def refund(result, order: str):
            self.acts.append(f"refund {order}")

        @app.tool
        async def tip():
            self.acts.append("tip")
            return self.acts.count("tip")

        app.charge, app.tip = charge, tip
        return app

    @contextlib.asynccontextmanager
    async def behind_proxy(self, **options):
        async with Proxy() as self.proxy:
            port = await self.proxy.http(int(self._site.url.rpartition(":")[2]))
            yield self.app(url=f"http://127.0.0.1:{port}", **options)

    def cut(self, is_cut=True):
        self.proxy.plan = lambda _: Fault.DROP_REQUEST if is_cut else None

    async def end_session(self):
        query = "SELECT 1 FROM onceward.leases WHERE app = %s AND expires_at > now()"
        self.cut()
        await until(lambda: not self._site.ledger.raw_sql(query, [f"shop@{self.name}"]))
        self.cut(False)


@pytest.fixture
def shop(site, tmp_path):
    return Shop(site, tmp_path)


async def reaches(app, id, state):
    async def is_there():
        return (await app.status(id)).state == state

    await until(is_there)


def on_answer(app, is_it, then, before):
    """Acts in the very turn of the loop in which the site's answer is handled."""
    session = app._line()._session
    handle = session._handle

    def cross(message, asked_at):
        is_due = message["op"] == "answer" and is_it(message)
        if is_due:
            session._handle = handle
        if is_due and before:
            then()
        handle(message, asked_at)
        if is_due and not before:
            then()

    session._handle = cross


async def test_a_call_has_not_ended_while_its_thread_may_still_send(shop):
    app, provider = shop.app(), threading.Event()

    def send():
        provider.wait(20)
        shop.acts.append("ship")
        return "sent"

    @app.tool(key="order", timeout=0.1, settles_in=0.05, wait=1.5)
    async def ship(order: str):
        return await asyncio.to_thread(send)

    @ship.lookup
    async def find(order: str):
        return "found" if shop.acts else ow.ABSENT

    async with app:
        with contextlib.suppress(ow.Held):
            await ship("7")
        provider.set()
        await until(lambda: shop.acts)
        assert await ship("7") == "found"
    assert shop.acts == ["ship"]


async def test_code_that_ends_in_no_ordinary_exception_has_ended(shop):
    app = shop.app()

    class Halt(BaseException):
        pass

    @app.tool(key="order", idempotent=True, wait=5, timeout=60)
    async def ship(order: str):
        if ow.current().number == 1:
            raise Halt
        return "sent"

    async with app, asyncio.timeout(10):
        assert await ship("7") == "sent"


@pytest.mark.parametrize("before", [True, False])
async def test_a_signal_whose_receive_is_cancelled_as_it_comes_is_put_back(shop, before):
    app = shop.app()

    @app.workflow(key="order")
    async def wait(order: str):
        first = asyncio.create_task(app.receive("go"))
        on_answer(app, lambda answer: answer.get("value") == "only", first.cancel, before)
        await asyncio.wait([first])
        assert first.cancelled()
        return await app.receive("go", 1)

    async with app:
        await app.signal("wait:7", "go", "only")
        assert await wait("7") == "only"


async def test_a_call_that_is_cancelled_as_its_answer_comes_is_joined(shop):
    async with shop.app() as app:
        first = asyncio.create_task(app.tip())
        on_answer(app, lambda answer: "receipt" in answer, first.cancel, False)
        await asyncio.wait([first])
        assert (first.cancelled(), await app.tip(), await app.tip()) == (True, 1, 2)


@pytest.mark.parametrize("error", [ow.Unavailable, ow.Held])
@pytest.mark.parametrize("in_step", [True, False])
async def test_a_pause_of_another_site_undoes_nothing(shop, error, in_step):
    app, errors = shop.app(), [error("away")]

    async def fetch():
        if errors:
            raise errors.pop()

    step = app.step(fetch) if in_step else fetch

    @app.workflow(key="order")
    async def book(order: str):
        await app.charge(order)
        await step()

    async with app:
        with contextlib.suppress(ow.Held):
            await book("7")
    assert shop.acts == ["charge 7"]


class Declined(ow.Refused):
    pass


async def test_a_steps_refusal_keeps_its_class_and_a_503_is_tried_again(shop):
    app, statuses = shop.app(), [200, 503]

    @app.step
    async def vet():
        raise Declined("no")

    @app.step
    async def fetch():
        return httpx.Response(statuses.pop())

    @app.workflow(key="order")
    async def book(order: str):
        await app.charge(order)
        with contextlib.suppress(Declined):
            await vet()
        status = (await fetch()).status_code
        await app.receive("go")
        return status

    async with app:
        id = await book.start("7")
        await until(lambda: len(statuses) < 2 or "refund 7" in shop.acts)
        assert shop.acts == ["charge 7"]
        await reaches(app, id, "waiting")
        await app.signal(id, "go")
        assert await app.result(id) == 200


class Older(pydantic.BaseModel):
    seats: int


class Newer(pydantic.BaseModel):
    rows: int


@pytest.mark.parametrize("source", ["step", "tool", "error"])
async def test_what_newer_code_cannot_read_is_no_error_for_it_to_catch(shop, source):
    def deploy(kind):
        app = shop.app()

        async def look() -> kind:
            if source == "error":
                raise type("Gone", (Exception,), {"__module__": "gone"})(
                    "x" * 1000, *["y" * 62_000]
                )
            return Older(seats=1)

        look = app.tool(look) if source == "tool" else app.step(look)

        @app.workflow(key="order")
        async def book(order: str):
            await app.charge(order)
            try:
                await look()
            except ValueError:
                await app.receive("go")
                raise ow.Refused("no seats") from None
            except Exception:
                pass
            await app.receive("go")

        return app, book

    app, book = deploy(Older)
    async with app:
        await reaches(app, id := await book.start("7"), "waiting")
    app, book = deploy(Newer)
    async with app:
        await app.signal(id, "go")

        async def has_stopped():
            return await app.holds() or (await app.status(id)).state in ("aborted", "committed")

        await until(has_stopped)
        assert shop.acts == ["charge 7"]
        assert [hold.kind for hold in await app.holds()] == ["bug"]


@pytest.mark.parametrize("where", ["workflow", "step", "signal"])
async def test_nothing_is_sent_or_undone_after_a_call_that_was_not_awaited(shop, where):
    app = shop.app()

    async def forget():
        _ = app.signal("book:8", "go") if where == "signal" else app.tip()

    step = app.step(forget) if where == "step" else forget

    @app.workflow(key="order")
    async def book(order: str):
        await app.charge(order)
        await step()
        with contextlib.suppress(Exception):
            await app.charge("more")
        raise ow.Refused("no tip was given")

    async with app:
        with pytest.raises(ow.Held, match="never awaited"):
            await book("7")
    assert shop.acts == ["charge 7"]


async def test_a_block_whose_session_has_ended_is_told_so(shop):
    async with shop.behind_proxy(lease=1) as app, app:
        with pytest.raises((ow.Held, ow.Unavailable)):
            async with app.begin("chat"):
                await app.charge("7")
                await shop.end_session()
                await app.charge("8")
        async with app.begin("chat"):
            await app.charge("7")
    assert shop.acts == ["charge 7"]


async def test_a_block_waits_no_longer_for_its_site_than_any_caller(shop):
    async with shop.behind_proxy(patience=0.5, lease=1) as app, app, asyncio.timeout(10):
        with pytest.raises((ow.Held, ow.Unavailable)):
            async with app.begin("chat"):
                await app.charge("7")
                shop.cut()
                await app.charge("8")
    assert shop.acts == ["charge 7"]


async def test_what_a_run_has_left_waiting_ends_with_it(shop):
    app, left = shop.app(), []

    @app.workflow(key="order")
    async def book(order: str):
        left.append(asyncio.create_task(app.receive("cancel")))
        await app.charge(order)
        if order == "8":
            raise ow.Refused("no")

    async with app:
        await book("7")
        with pytest.raises(ow.Aborted):
            await book("8")
        assert [task.cancelled() for task in left] == [True, True]


async def test_an_app_that_is_being_left_opens_no_other_session(shop):
    app, inside, go_on = shop.app(), asyncio.Event(), asyncio.Event()

    @app.tool(key="order")
    async def bundle(order: str):
        inside.set()
        await go_on.wait()
        with contextlib.suppress(ow.Unavailable):
            await app.holds()
        return "sent"

    async with app:
        call = asyncio.create_task(bundle("7"))
        await inside.wait()
        asyncio.get_running_loop().call_soon(go_on.set)
    await asyncio.wait([call])
    assert (app._running, await call) == (None, "sent")


async def test_another_apps_call_is_refused_in_a_workflow_and_apart_in_a_tool(shop):
    app, other = shop.app(), shop.app("other")
    inside, go_on = asyncio.Event(), asyncio.Event()

    @other.workflow(key="order")
    async def bystander(order: str):
        inside.set()
        await go_on.wait()
        raise ow.Refused("no")

    @app.workflow(key="order")
    async def book(order: str):
        await other.charge(order)

    @app.tool(key="order")
    async def bundle(order: str):
        await other.charge(order)

    async with app, other:
        id = await bystander.start("1")
        await inside.wait()
        with pytest.raises(ow.Error, match="another app"):
            await book("7")
        await bundle("8")
        go_on.set()
        await reaches(other, id, "aborted")
    assert shop.acts == ["charge 8"]


async def test_a_call_under_way_is_not_said_to_have_failed_with_its_session(shop):
    app, inside, go_on = shop.app(lease=1), asyncio.Event(), asyncio.Event()

    @app.tool
    async def ship():
        inside.set()
        await go_on.wait()

    async with app:
        call = asyncio.create_task(ship())
        await inside.wait()
        app.tool(name="slow", timeout=1e6)(ship.__wrapped__)
        with pytest.raises(ow.Invalid, match="3600 seconds at most"):
            await app.holds()
        go_on.set()
        with pytest.raises(ow.Held, match="outcome is unknown"):
            await call
        app._running._patience = 0


@pytest.mark.parametrize("depth", range(61, 65))
async def test_a_value_at_the_limit_of_depth_leaves_the_session_whole(shop, depth):
    app, value = shop.app(patience=2), []
    for _ in range(depth - 1):
        value = [value]

    @app.tool(key="order")
    async def fetch(order: str):
        return value

    async with app, asyncio.timeout(10):
        try:
            assert await fetch("7") == value
        except ow.Error as error:
            assert "could not be stored" in str(error)
        assert await app.tip() == 1


async def test_an_order_that_is_too_large_leaves_the_session_whole(shop):
    app = shop.app(patience=2)

    @app.tool(key="order")
    async def mail(order: int, text: str):
        pass

    @app.workflow(key="order")
    async def book(order: str):
        for number in range(20):
            await mail.on_commit(number, "x" * 450_000)

    @book.check
    def fine(staged):
        pass

    async with app, asyncio.timeout(20):
        with pytest.raises(ow.Error, match="larger than"):
            await book("7")
        assert await app.tip() == 1


@dataclasses.dataclass
class Line:
    amount: Decimal
    card: pydantic.SecretStr


async def test_values_keep_their_types(shop):
    app, given = shop.app(), []
    value = {"at": datetime(2030, 1, 2, tzinfo=UTC), "pair": (1, b"\xff"), "big": 10**30, 7: {2.5}}
    line = Line(Decimal("1.10"), pydantic.SecretStr("4242424242424242"))

    @app.tool(key="order")
    async def pay(order: str, anything, line: Line):
        given.append((anything, line))
        return anything

    @pay.undo
    async def repay(result, anything, line: Line):
        given.append((anything, line))
        given.append((result, line))

    @app.step
    async def echo(anything):
        return anything

    @app.workflow(key="order")
    async def book(order: str, anything):
        given.append((await echo(anything), line))
        given.append((await pay(order, anything, line), line))
        given.append((await app.receive("go"), line))
        raise ow.Refused("no")

    @app.workflow
    async def give(anything):
        return anything

    async with app:
        await app.signal("book:7", "go", value)
        with pytest.raises(ow.Aborted):
            await book("7", value)
        assert await give(value) == await app.result(await give.start(value)) == value
    assert given == [(value, line)] * 6


async def test_a_field_that_newer_code_adds_with_a_default_changes_no_identity(shop):
    def deploy(**more):
        app, kind = shop.app(), pydantic.create_model("Cart", cents=(int, ...), **more)

        @app.tool(key="order")
        async def pay(order: str, cart: kind):
            shop.acts.append("pay")

        return app, lambda: pay("7", kind(cents=1))

    for more in ({}, {"note": (str, "none")}):
        app, pay = deploy(**more)
        async with app:
            await pay()
    assert shop.acts == ["pay"]


async def test_a_given_result_that_does_not_fit_is_asked_for_again(shop, site):
    app, operator = shop.app(), OperatorSession(site.host, f"shop@{shop.name}")

    @app.tool(key="order", wait=0.1)
    async def pay(order: str) -> Older:
        raise ConnectionError

    @app.workflow(key="order")
    async def book(order: str):
        return (await pay(order)).seats

    async def hold(kind):
        return [hold.effect_id for hold in await app.holds() if hold.kind == kind]

    async with app:
        id = await book.start("7")
        (effect_id,) = await until(lambda: hold("unknown"))
        await operator.resolve(effect_id, True, ["junk"], "ada")
        await until(lambda: hold("result_lost"))
        await operator.resolve(effect_id, True, [{"seats": 2}], "ada")
        assert await app.result(id) == 2


def test_a_schedule_needs_one_place_for_its_time(shop):
    async def two(time, other): ...
    async def optional(time=None): ...

    for function in (two, optional):
        with pytest.raises(ow.Invalid, match="has a schedule"):
            shop.app().workflow(schedule="0 0 1 1 *")(function)


async def test_an_exception_that_is_too_large_to_keep_holds_the_re_run(shop):
    app = shop.app()

    @app.step
    async def look():
        raise ValueError(*["\N{GRINNING FACE}" * 9000] * 2)

    @app.workflow(key="order")
    async def book(order: str):
        await app.charge(order)
        with contextlib.suppress(ValueError):
            await look()
        await app.receive("go")

    async with app:
        await reaches(app, id := await book.start("7"), "waiting")
        await app.signal(id, "go")
        (hold,) = await until(app.holds)
    assert "cannot make again" in hold.reason


async def test_a_key_stays_the_same_when_a_default_inside_it_changes(shop):
    def deploy(region):
        app, kind = shop.app(), pydantic.create_model("Order", id=(int, ...), region=(str, region))

        @app.tool(key="order")
        async def pay(order: kind):
            shop.acts.append("pay")

        return app, lambda: pay(kind(id=7, region="eu"))

    for region in ("us", "eu"):
        app, pay = deploy(region)
        async with app:
            await pay()
    assert shop.acts == ["pay"]
