"""Reads off the wire which records the database said that it had written."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from ..._core.records.envelope import Envelope

_BATCH = b'{"parts":'
_IDLE = b"Z\0\0\0\5I"
_ROLLBACK = b"C", b"ROLLBACK\0"


class Written(NamedTuple):
    stream: str
    log_id: int
    seal: str
    kind: str


def written(request: bytes, reply: bytes) -> list[Written]:
    """Empty unless the request is an append, and the reply says that it committed."""
    return appended(request, reply) if committed(reply) else []


def committed(reply: bytes) -> bool:
    """Whether it ends a transaction, and with a commit."""
    if not reply.endswith(_IDLE):
        return False
    return not any(kind == b"E" or (kind, text) == _ROLLBACK for kind, text in _messages(reply))


def in_transaction(reply: bytes) -> bool:
    return not reply.endswith(_IDLE)


def appended(request: bytes, reply: bytes) -> list[Written]:
    """The records that an append has put into its transaction."""
    start = request.find(_BATCH)
    if start < 0:
        return []
    answer = dict(_messages(reply))
    if b"E" in answer:
        return []
    # A value follows its length. In a row, that follows the number of columns.
    batch = json.loads(request[start : start + int.from_bytes(request[start - 4 : start])])
    left_out = json.loads(answer[b"D"][6:])
    envelopes = (
        Envelope(*fields)
        for write, *fields in batch["envelopes"]
        if left_out.get(str(write), "done") == "done"
    )
    return [Written(e.destination, e.log_id, e.payload_digest, e.route_status) for e in envelopes]


def _messages(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    while data:
        end = 1 + int.from_bytes(data[1:5])
        yield data[:1], data[5:end]
        data = data[end:]
