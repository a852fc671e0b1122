"""The URL that an app already has for SQLAlchemy is taken as it is."""

import pytest
from support.commands import run
from support.shop import Provider, tool

import onceward as ow
from onceward._ledger.connection import parameters

PLAIN = {"user": "shop", "password": "p@ss+1", "host": "db1", "dbname": "shop"}


@pytest.mark.parametrize(
    "scheme, query, more",
    [
        ("postgres", "", {}),
        ("postgresql+psycopg", "?sslmode=verify-full", {"sslmode": "verify-full"}),
        ("postgresql+psycopg2", "", {}),
        ("postgresql+psycopg_async", "", {}),
        ("postgresql+pg8000", "", {}),
        ("postgresql+asyncpg", "?ssl=verify-full", {"sslmode": "verify-full"}),
        ("postgresql+asyncpg", "?prepared_statement_cache_size=0&ssl=true", {"sslmode": "require"}),
    ],
)
def test_a_driver_and_its_own_options_are_understood(scheme, query, more):
    assert parameters(f"{scheme}://shop:p%40ss+1@db1/shop{query}") == PLAIN | more


@pytest.mark.parametrize(
    "url", ["postgresql+psycopg://shop:hun@ter2@db1/shop", "mysql+pymysql://shop:hunter2@db1/shop"]
)
def test_a_malformed_one_is_refused_and_not_shown(url):
    with pytest.raises(ow.Misconfigured, match="malformed") as refused:
        parameters(url)
    assert "ter2" not in str(refused.value)


async def test_an_app_and_the_commands_run_on_one(ledger):
    bank, url = Provider(), ledger.owner_url.replace("postgresql:", "postgresql+asyncpg:")

    await run("migrate", "--database-url", url)
    async with ow.App("shop", database_url=url) as app:
        await tool(app, "charge", bank)("7")
    await run("verify", "--database-url", url)

    assert len(bank.requests) == 1
