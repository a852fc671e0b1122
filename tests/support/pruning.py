"""Runs `onceward prune` on work that has only just finished.

As a program, it is a prune that is killed at the nth call of a function: OBJECT.NAME N ARGUMENT...
"""

import asyncio
import json
import os
import pkgutil
import signal
import sys

import pytest
from typer.testing import CliRunner

import onceward as ow
from onceward._cli import cli, main
from onceward._cli import prune as prune_command


async def command(*arguments, exits=0):
    """In this process. Gives the output, or the text of the error."""
    done = await asyncio.to_thread(CliRunner().invoke, cli, [*map(str, arguments)])
    if isinstance(done.exception, ow.Error) and exits == 1:
        return str(done.exception)
    if done.exception and not isinstance(done.exception, SystemExit):
        raise done.exception
    assert done.exit_code == exits, done.output
    return done.stdout


async def report(*arguments, exits=0):
    return json.loads(await command(*arguments, "--json", exits=exits))


class Pruner:
    def __init__(self, ledger, folder):
        self.ledger = ledger
        self.folder = folder
        self.arguments = ["prune", str(folder), "--database-url", ledger.owner_url]

    async def __call__(self, *more, older_than="0s", exits=0):
        return await report(*self.arguments, "--older-than", older_than, *more, exits=exits)

    async def refusal(self, *more):
        return await command(*self.arguments, "--older-than", "0s", *more, exits=1)

    async def forgetting(self, *more):
        return await self("--forget-after", "0s", *more)

    def log(self):
        """Every record, by its stream and place."""
        rows = self.ledger.sql("SELECT destination, log_id, payload_digest FROM onceward.log")
        return {(stream, place): seal for stream, place, seal in rows}

    def archived(self):
        lines = (line for f in self.folder.glob("*.jsonl") for line in f.read_text().splitlines())
        records = (record for record in map(json.loads, lines) if "log_id" in record)
        return {(r["destination"], r["log_id"]): r["payload_digest"] for r in records}

    def pruned(self):
        """The streams that begin with a remainder."""
        query = "SELECT destination FROM onceward.log GROUP BY 1 HAVING min(log_id) > 1"
        return {stream for (stream,) in self.ledger.sql(query)}


@pytest.fixture
def prune(ledger, tmp_path, monkeypatch):
    monkeypatch.setattr(prune_command, "YOUNGEST", 0)
    (tmp_path / "old work").mkdir()
    return Pruner(ledger, tmp_path / "old work")


def _die_at(place, calls):
    owner, _, name = place.rpartition(".")
    target = pkgutil.resolve_name(owner)
    real = getattr(target, name)

    def fatal(*args, **kwargs):
        nonlocal calls
        if (calls := calls - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args, **kwargs)

    setattr(target, name, fatal)


if __name__ == "__main__":
    prune_command.YOUNGEST = 0
    _die_at(sys.argv.pop(1), int(sys.argv.pop(1)))
    main()
