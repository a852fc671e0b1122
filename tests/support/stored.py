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
