"""`tx=` with SQLAlchemy and with bare connections."""

import asyncio
import contextlib

import psycopg
import psycopg2
import psycopg2.extras
import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as aio
from support import howtos

import onceward as ow

DRIVERS = ("psycopg", "psycopg2")


def url_of(url, driver):
    parts = psycopg.conninfo.conninfo_to_dict(url)
    place = {name: parts[name] for name in ("host", "port") if name in parts}
    return sa.URL.create(
        f"postgresql+{driver}", parts["user"], database=parts["dbname"], query=place
    )


def engine_of(url, driver="psycopg", **options):
    return sa.create_engine(url_of(url, driver), poolclass=sa.NullPool, **options)


def require_absent(app, *ids):
    for id in ids:
        with pytest.raises(ow.Invalid, match=r"no (workflow|message)"):
            asyncio.run(app.status(id))


@pytest.fixture
def shop(ledger):
    with ow.App("shop") as app:
        app.acts = []

        @app.tool(key="order")
        def ship(order: str, note: str) -> None:
            app.acts.append((order, note))

        @app.workflow(key="order")
        def book(order: str) -> None:
            ship(order, app.receive_sync("go"))

        app.book = book
        yield app


@pytest.mark.parametrize("driver", DRIVERS)
def test_only_what_commits_is_started(shop, ledger, driver):
    engine = engine_of(ledger.url, driver, json_deserializer=lambda text: "not for us")
    kinds = {
        "session": orm.Session(engine),
        "scoped": orm.scoped_session(orm.sessionmaker(engine)),
        "connection": engine.connect(),
    }
    note = "100% :sure, naïve \\ 'quoted'"
    for name, tx in kinds.items():
        with contextlib.closing(tx):
            gone = shop.book.start(f"{name} rolled back", tx=tx)
            message = shop.send_sync("audit", 1, key=name, ordered=True, tx=tx)
            tx.rollback()
            savepoint = tx.begin_nested()
            nested = shop.book.start(f"{name} nested", tx=tx)
            savepoint.rollback()
            id = shop.book.start(name, tx=tx)
            assert shop.book.start(name, tx=tx) == id
            require_absent(shop, id)
            tx.commit()
            shop.signal_sync(id, "go", "rolled back", tx=tx)
            tx.rollback()
            shop.signal_sync(id, "go", note, tx=tx)
            tx.commit()
        require_absent(shop, gone, message, nested)

    for name in kinds:
        shop.result_sync(f"book:{name}", timeout=60)
    assert sorted(shop.acts) == sorted((name, note) for name in kinds)


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
async def test_only_what_commits_is_started_by_async_code(app, ledger, driver):
    engine = aio.create_async_engine(url_of(ledger.url, driver), poolclass=sa.NullPool)
    acts = []

    @app.tool(key="order")
    async def ship(order: str, note: str) -> None:
        acts.append((order, note))

    @app.workflow(key="order")
    async def book(order: str) -> None:
        await ship(order, await app.receive("go"))

    @app.workflow(key="order")
    def plain(order: str) -> str:
        return order

    kinds = {
        "session": aio.AsyncSession(engine),
        "scoped": aio.async_scoped_session(aio.async_sessionmaker(engine), asyncio.current_task),
        "connection": await engine.connect(),
    }
    for name, tx in kinds.items():
        gone = await book.start(f"{name} rolled back", tx=tx)
        message = await app.send("audit", 1, key=name, ordered=True, tx=tx)
        await tx.rollback()
        savepoint = await tx.begin_nested()
        nested = await book.start(f"{name} nested", tx=tx)
        await savepoint.rollback()
        id = await book.start(name, tx=tx)
        assert await book.start(name, tx=tx) == id
        await app.signal(id, "go", "100% :sure", tx=tx)
        await tx.commit()
        await tx.close()
        await asyncio.to_thread(require_absent, app, gone, message, nested)
    for name in kinds:
        await app.result(f"book:{name}", timeout=60)
    assert sorted(acts) == sorted((name, "100% :sure") for name in kinds)

    async with aio.AsyncSession(engine) as session, session.begin():
        with pytest.raises(ow.Invalid, match="run_sync"):
            plain.start("7", tx=session)
        id = await session.run_sync(lambda s: plain.start("7", tx=s))
    assert await app.result(id, timeout=60) == "7"

    async with aio.AsyncSession(engine.execution_options(isolation_level="AUTOCOMMIT")) as session:
        with pytest.raises(ow.Invalid, match="autocommit"):
            await book.start("at once", tx=session)
    with pytest.raises(ow.Invalid, match="must be an async"):
        await book.start("at once", tx=orm.Session())
    await asyncio.to_thread(require_absent, app, "book:at once")


def test_what_no_rollback_could_take_back_is_refused(shop, ledger):
    engine = engine_of(ledger.url)
    with contextlib.ExitStack() as stack:
        old = stack.enter_context(contextlib.closing(psycopg2.connect(ledger.url)))
        old.autocommit = True
        loose = [engine_of(ledger.url, d, isolation_level="AUTOCOMMIT") for d in DRIVERS]
        refused = [
            (engine, "Engine is none of these"),
            (orm.sessionmaker(engine), "sessionmaker is none of these"),
            (orm.Session(), "no default bind"),
            (stack.enter_context(sa.create_engine("sqlite://").connect()), "sqlite"),
            (old, "autocommit"),
            (
                new := stack.enter_context(psycopg.connect(ledger.url, autocommit=True)),
                "autocommit",
            ),
            *((stack.enter_context(orm.Session(one)), "autocommit") for one in loose),
        ]
        for tx, why in refused:
            with pytest.raises(ow.Invalid, match=why):
                shop.book.start("7", tx=tx)
            with pytest.raises(ow.Invalid, match=why):
                shop.send_sync("audit", 1, tx=tx)
            with pytest.raises(ow.Invalid, match=why):
                shop.signal_sync("book:7", "go", tx=tx)
        with new.transaction(force_rollback=True):
            shop.book.start("7", tx=new)
    require_absent(shop, "book:7")


def test_a_bare_psycopg2_connection_with_its_own_cursors(shop, ledger):
    kind = psycopg2.extras.RealDictCursor
    with contextlib.closing(psycopg2.connect(ledger.url, cursor_factory=kind)) as tx:
        gone = shop.book.start("rolled back", tx=tx)
        tx.rollback()
        id = shop.book.start("7", tx=tx)
        shop.signal_sync(id, "go", "now", tx=tx)
        tx.commit()
    shop.result_sync(id, timeout=60)
    require_absent(shop, gone)
    assert shop.acts == [("7", "now")]


@pytest.mark.parametrize("driver", DRIVERS)
def test_errors_name_their_cause(shop, ledger, driver):
    elsewhere = engine_of(ledger.cluster.url(), driver)
    with orm.Session(elsewhere) as tx, pytest.raises(ow.Invalid, match="another database"):
        shop.book.start("7", tx=tx)
    with orm.Session(engine_of(ledger.owner_url, driver)) as tx:
        tx.execute(sa.text("SET LOCAL ROLE pg_monitor"))
        with pytest.raises(ow.Invalid, match="runtime role"):
            shop.book.start("7", tx=tx)
    with orm.Session(engine_of(ledger.url, driver, isolation_level="REPEATABLE READ")) as tx:
        tx.execute(sa.text("SELECT 1"))
        shop.send_sync("audit", 1, ordered=True)
        with pytest.raises(sa.exc.OperationalError, match=r"(?s)serialize.*parameters hidden"):
            shop.send_sync("audit", 2, ordered=True, tx=tx)


def test_the_howto(ledger, capsys):
    ledger.sql("CREATE TABLE orders (id text); GRANT ALL ON orders TO PUBLIC")
    (code,), names = howtos.examples("sqlalchemy"), {}
    exec(code, names)
    names["engine"].dispose()
    assert capsys.readouterr().out == "shipped 7\n"
    assert ledger.sql("SELECT * FROM orders") == [("7",)]
