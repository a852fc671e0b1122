"""Ledgers that have lost records since a checkpoint, under either kind of key."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

import onceward as ow
from onceward._cli import cli


async def command(*arguments, exits=0):
    """In this process, which is far quicker. Gives the output, or the text of the error."""
    done = await asyncio.to_thread(CliRunner().invoke, cli, [*map(str, arguments)])
    if isinstance(done.exception, ow.Error):
        assert exits == 1 and done.stdout == ""
        return str(done.exception)
    assert done.exit_code == exits, done.exception or done.output
    return done.stdout


async def losses(file):
    found = json.loads(await command("verify", "--checkpoint", file, "--json", exits=1))
    assert (found["fault_count"], found["checkpoint"]["lost"]) == (0, len(found["faults"]))
    return {fault["stream"]: fault["fault"] for fault in found["faults"]}


def cut(ledger, stream, to):
    ledger.sql("DELETE FROM onceward.log WHERE destination = %s AND log_id > %s", [stream, to])
    ledger.sql("UPDATE onceward.streams SET head = %s WHERE stream = %s", [to, stream])
    ledger.sql("DELETE FROM onceward.streams WHERE head = 0")


@pytest.fixture(params=["key file", "vault"])
def either_key(request, ledger):
    if request.param == "vault":
        request.getfixturevalue("site")
