"""A released ledger, restored for a test."""

import json
import shutil

import psycopg
import pytest
from released import FOLDER
from released.shop import Shop, World

import onceward as ow
from support.pruning import command, report

from .ledgers import ROLE, Ledger

VERSIONS = sorted(dump.parent.name for dump in FOLDER.glob("*/ledger.sql"))


class Released:
    """A release's files in a home, and its dump in a database that has been migrated."""

    def __init__(self, home, ledger):
        self.home, self.ledger = home, ledger
        outside = json.loads((home / "world.json").read_text())
        self.password, self.messages = outside["password"], outside["messages"]
        self.world = World(outside["books"])
        self.shop = Shop(self.world, ledger.url)
        self._before = len(self.world.books)

    @property
    def new_acts(self):
        return self.world.acts[self._before :]

    @property
    def invoices(self):
        return [key for (key,) in self.ledger.sql("SELECT key FROM invoices ORDER BY number")]

    async def verify(self):
        found = await report("verify", "--checkpoint", self.home / "checkpoint.jsonl")
        assert (found["faults"], found["unindexed"], found["checkpoint"]["lost"]) == ([], 0, 0)
        return found["records"]

    async def decide_quarantined(self):
        """As a person would, who looks at the provider for what no lookup can tell."""
        for hold in await self.shop.app.holds():
            if hold.kind == "quarantined" and hold.tool in ("mail", "top_up"):
                found = self.world.find(hold.effect_id)
                result = None if found is ow.ABSENT else found
                await self.shop.app.resolve(
                    hold.effect_id, happened=bool(result), result=result, by="ada"
                )


@pytest.fixture(params=VERSIONS)
async def released(request, cluster, empty_database, tmp_path, monkeypatch):
    home = shutil.copytree(FOLDER / request.param, tmp_path / "home")
    for file in home.iterdir():
        file.chmod(0o600)
    ledger = Ledger(cluster, empty_database, home / "keys.json")
    monkeypatch.setenv("ONCEWARD_HOME", str(home))
    monkeypatch.setenv("ONCEWARD_DATABASE_URL", ledger.url)

    with psycopg.connect(ledger.owner_url) as owner:
        owner.execute((home / "ledger.sql").read_bytes())
        owner.execute("RESET ALL")  # a pooler would pass the dump's settings on
        if not owner.execute("SELECT FROM pg_roles WHERE rolname = %s", [ROLE]).rowcount:
            owner.execute(f"CREATE ROLE {ROLE} LOGIN")
        owner.execute(f"GRANT ALL ON invoices, invoices_number_seq TO {ROLE}")
    await command("migrate", "--runtime-role", ROLE, "--database-url", ledger.owner_url)
    return Released(home, ledger)
