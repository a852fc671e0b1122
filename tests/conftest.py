import gc
import os
import shutil
import signal
import tempfile
from contextlib import nullcontext
from pathlib import Path

import psycopg
import pytest
from support.ledgers import new_database, set_up
from support.pooler import pgbouncer

import onceward as ow
from onceward._ledger.embedded import Cluster, binaries

# The tests' files go here unless TMPDIR is set. On a busy disk, one fsync can outlast a lease.
MEMORY = "/dev/shm"
CLUSTER_FOLDER = pytest.StashKey[Path]()

# Here and not in a fixture, so that those of a wider scope cannot reach a user's vault either.
for _name in [name for name in os.environ if name.startswith(("VAULT_", "ONCEWARD_VAULT_"))]:
    del os.environ[_name]


def pytest_addoption(parser):
    parser.addoption("--postgres", metavar="BIN", type=Path, help="use this PostgreSQL's programs")
    parser.addoption("--pooled", action="store_true", help="reach it through PgBouncer")


def pytest_configure(config):
    # A run under nohup or in the background ignores these. Programs that it starts would inherit
    # that, but they do not inherit a handler.
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    if "TMPDIR" not in os.environ and has_room(MEMORY):
        os.environ["TMPDIR"], tempfile.tempdir = MEMORY, None
    if chosen := config.getoption("--postgres"):
        os.environ["PATH"] = f"{chosen.absolute()}{os.pathsep}{os.environ['PATH']}"
        if binaries.find(chosen / "no data yet") != chosen.resolve():
            raise pytest.UsageError(f"{chosen} has no PostgreSQL that Onceward runs on")


def pytest_collection_finish():
    """A full collection over all that the tests import stops every thread, for half of a lease."""
    gc.collect()
    gc.freeze()


def has_room(folder):
    """For databases, and for programs that can be run."""
    if not os.access(folder, os.W_OK):
        return False
    return shutil.disk_usage(folder).free > 8 << 30 and not os.statvfs(folder).f_flag & os.ST_NOEXEC


def pytest_sessionfinish(session):
    """pytest would keep every test's database, and make the third run from now delete them all."""
    if folder := session.config.stash.get(CLUSTER_FOLDER, None):
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """No test can reach the ledger or the key of whoever runs it."""
    monkeypatch.delenv("ONCEWARD_DATABASE_URL", raising=False)
    monkeypatch.delenv("ONCEWARD_KEY_FILE", raising=False)
    monkeypatch.delenv("ONCEWARD_KEY", raising=False)
    monkeypatch.delenv("ONCEWARD_WITNESS", raising=False)
    monkeypatch.setenv("ONCEWARD_HOME", str(tmp_path / "onceward home"))


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    """For the workers of fixtures that outlast a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ONCEWARD_WITNESS", raising=False)
        patch.setenv("ONCEWARD_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, pytestconfig):
    folder = pytestconfig.stash[CLUSTER_FOLDER] = tmp_path_factory.mktemp("cluster")
    # Or else autovacuum would visit each of hundreds of used databases once a minute.
    with Cluster(folder, {"autovacuum_naptime": "1d"}) as cluster:
        front = pgbouncer if pytestconfig.getoption("--pooled") else nullcontext
        with front(cluster) as reached:
            yield reached
        cluster.kill()  # an orderly stop would first write out hundreds of databases


@pytest.fixture
def empty_database(cluster):
    """The name of a new database on the shared server."""
    yield (name := new_database(cluster))
    if os.environ.get("TMPDIR", "").startswith(MEMORY):  # on a disk, that takes seconds
        with psycopg.connect(cluster.url(), autocommit=True) as connection:
            connection.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


@pytest.fixture
def ledger(cluster, empty_database, tmp_path, monkeypatch):
    return set_up(cluster, empty_database, tmp_path, monkeypatch)


@pytest.fixture
def private_ledger(tmp_path, monkeypatch):
    """A ledger on a server of its own, which the test may stop or kill."""
    with Cluster(tmp_path / "cluster") as cluster:
        yield set_up(cluster, "postgres", tmp_path, monkeypatch)


@pytest.fixture
async def app(ledger):
    async with ow.App("shop", lease=2) as app:
        yield app
