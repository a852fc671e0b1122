"""What the ledger stores, as the holder of its key reads it."""

import contextlib
import json

from onceward._core.records.envelope import Keyring
from onceward._core.records.identity import workflow_stream
from onceward._ledger import keys
from onceward._ledger.payload import Payloads


def stream_of(workflow_id, app="shop"):
    return workflow_stream(app, workflow_id)


def payloads_of(key_file):
    return Payloads(Keyring(keys.load(key_file)).payload_keys())


def decrypted(rows, key_file):
    """So that no test passes just because what it must not find is encrypted."""
    if not any(_is_encrypted(value) for row in rows for value in row) or not key_file.exists():
        return rows
    payloads = payloads_of(key_file)

    def plain(value):
        with contextlib.suppress(ValueError):
            return payloads.decrypted(value) if _is_encrypted(value) else value
        return value

    return [tuple(map(plain, row)) for row in rows]


def _is_encrypted(value):
    return isinstance(value, bytes) and value.startswith(b"v")


WORKFLOWS = """
    SELECT payload, state FROM onceward.streams JOIN onceward.log ON destination = stream
    WHERE stream ^@ 'workflow:' AND log_id = (
        SELECT min(log_id) FROM onceward.log WHERE destination = stream
    )
"""


def workflows_in(ledger):
    """The state of each in the index, by its id."""
    return {json.loads(first)["id"]: state for first, state in ledger.sql(WORKFLOWS)}


def everything_stored(ledger):
    """Each row of each table as text, with its bytes both in hex and as they are."""
    tables = ledger.raw_sql("SELECT tablename FROM pg_tables WHERE schemaname = 'onceward'")
    rows = (ledger.raw_sql(f"SELECT one::text, * FROM onceward.{name} one") for (name,) in tables)
    return str(list(rows))


def everything_readable(ledger, *archives):
    """The same, and those archives, with every payload decrypted too."""
    payloads = ledger.raw_sql("SELECT payload FROM onceward.log")
    payloads += ledger.raw_sql("SELECT body FROM onceward.arrivals")
    lines = [json.loads(line) for file in archives for line in file.read_text().splitlines()]
    payloads += [(line["payload"].encode(),) for line in lines if "payload" in line]
    opened = payloads_of(ledger.key_file).or_as_it_is
    return everything_stored(ledger) + str(lines) + "".join(opened(p).decode() for (p,) in payloads)
