"""Databases for tests, migrated and with a key."""

import os
import uuid
from dataclasses import dataclass
from pathlib import Path

import psycopg

from onceward._ledger import keys, schema
from onceward._ledger.embedded import Cluster

from .stored import decrypted

ROLE = "onceward_runtime"


@dataclass
class Ledger:
    """A migrated database and its key. `url` has the runtime role."""

    cluster: Cluster
    database: str
    key_file: Path

    @property
    def url(self):
        return self.cluster.url(ROLE, self.database)

    @property
    def owner_url(self):
        return self.cluster.url(database=self.database)

    @property
    def env(self):
        settings = {"ONCEWARD_DATABASE_URL": self.url, "ONCEWARD_KEY_FILE": str(self.key_file)}
        return {**os.environ, **settings}

    def sql(self, statement, values=None):
        """Runs a statement as the owner, and decrypts the payloads that it gives."""
        return decrypted(self.raw_sql(statement, values), self.key_file)

    def raw_sql(self, statement, values=None):
        with psycopg.connect(self.owner_url, autocommit=True) as connection:
            cursor = connection.execute(statement, values)
            return cursor.fetchall() if cursor.description else []


def new_database(cluster):
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(cluster.url(), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return name


def set_up(cluster, database, tmp_path, monkeypatch):
    ledger = Ledger(cluster, database, tmp_path / "keys.json")
    schema.migrate(ledger.owner_url, ROLE, create_role=True)
    keys.create(ledger.key_file)
    monkeypatch.setenv("ONCEWARD_DATABASE_URL", ledger.url)
    monkeypatch.setenv("ONCEWARD_KEY_FILE", str(ledger.key_file))
    return ledger
