"""What all benchmarks share: a server, and the shape of a benchmark and of its report."""

import os
import platform
import tempfile
from argparse import Namespace, _ArgumentGroup
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import psycopg
from psycopg import sql
from rich.console import RenderableType

from onceward._ledger import keys, schema
from onceward._ledger.embedded import Cluster

RUNTIME_ROLE = "onceward_runtime"
DURABILITY = ("fsync", "synchronous_commit", "full_page_writes")


@dataclass(frozen=True)
class Report:
    figures: dict[str, object]
    display: RenderableType
    misses: list[str]


class Benchmark(Protocol):
    """A module with these two functions, listed in `bench.__main__.BENCHMARKS`."""

    def add_options(self, options: _ArgumentGroup) -> None: ...

    def run(self, cluster: Cluster, options: Namespace) -> Report: ...


@contextmanager
def durable_cluster() -> Iterator[Cluster]:
    """A new server under $TMPDIR, whose disk therefore sets the cost of a commit."""
    with (
        tempfile.TemporaryDirectory(prefix="onceward-bench-") as folder,
        Cluster(Path(folder), settings={"max_connections": "200"}) as cluster,
    ):
        yield cluster


def create_database(cluster: Cluster, name: str) -> str:
    """Return its owner's URL."""
    with psycopg.connect(cluster.url(), autocommit=True) as connection:
        connection.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
    return cluster.url(database=name)


def create_ledger(cluster: Cluster, name: str) -> dict[str, str]:
    """A migrated database and its key, as the settings that an app reads."""
    schema.migrate(create_database(cluster, name), RUNTIME_ROLE, create_role=True)
    key_file = cluster.folder / f"{name}.json"
    keys.create(key_file)
    url = cluster.url(user=RUNTIME_ROLE, database=name)
    return {
        "ONCEWARD_DATABASE_URL": url,
        "ONCEWARD_KEY": "",
        "ONCEWARD_KEY_FILE": str(key_file),
        "ONCEWARD_VAULT_KEY": "",
        "ONCEWARD_WITNESS": str(cluster.folder / "witness"),
    }


def machine(cluster: Cluster) -> dict[str, object]:
    """What to quote beside a figure. Raises if the server is not durable."""
    with psycopg.connect(cluster.url()) as connection:
        settings: dict[str, str] = dict(
            connection.execute("SELECT name, setting FROM pg_settings").fetchall()
        )
    if off := [name for name in DURABILITY if settings[name] != "on"]:
        raise RuntimeError(f"the server is not durable: {', '.join(off)} must be on")
    return {
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "postgresql": settings["server_version"],
        **{name: settings[name] for name in DURABILITY},
    }
