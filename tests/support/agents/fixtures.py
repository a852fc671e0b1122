"""One ledger for a whole test module. Each test has an app of its own there."""

import itertools

import pytest

import onceward as ow

from ..ledgers import new_database, set_up

_numbers = itertools.count()


@pytest.fixture(scope="module")
def shared_ledger(cluster, tmp_path_factory):
    name = new_database(cluster)
    with pytest.MonkeyPatch.context() as patch:
        return set_up(cluster, name, tmp_path_factory.mktemp(name), patch)


@pytest.fixture
def ledger(shared_ledger, own_settings, monkeypatch):
    monkeypatch.setenv("ONCEWARD_DATABASE_URL", shared_ledger.url)
    monkeypatch.setenv("ONCEWARD_KEY_FILE", str(shared_ledger.key_file))
    return shared_ledger


@pytest.fixture
async def app(ledger):
    async with ow.App(f"shop-{next(_numbers)}", lease=2) as app:
        yield app
