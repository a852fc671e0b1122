"""Seals records on their way into one ledger, and verifies them on their way out."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._core.records.envelope import SCHEMA_VERSION, Envelope, Fields, Keyring, fingerprint
from .._core.records.identity import stream_called
from .._core.records.pruned import PRUNED, mark, marks_in, passed
from .._core.records.types import Fact, Head, Record, Tail, Write
from .._settings import KeySource
from . import keys
from .connection import Line
from .payload import Payloads
from .sql import SQL

# Gives the envelopes of one part of a write: see `Envelopes.seal`.
Sealer = Callable[[Write, str, Head, list[Record], int], list[tuple[Any, ...]]]


class Stretch(NamedTuple):
    """What follows `head` in a stream that is known to have had `length` records."""

    stream: str
    head: Head
    envelopes: Sequence[Envelope]
    length: int = 0


class Envelopes:
    """Encrypts records into envelopes, each with the `payload_digest` that `digest` gives."""

    def __init__(
        self,
        ledger_id: str,
        producer: str,
        payloads: Payloads,
        digest: Callable[[Fields, bytes, str], str],
    ) -> None:
        self.digest = digest
        self.payloads = payloads
        self._ledger_id = ledger_id
        self._producer = producer
        # An event id is random per process and then counted: unique, with no system call each.
        self._prefix = str(uuid.uuid4())[:24]
        self._count = 0

    def seal(
        self, write: Write, stream: str, after: Head, records: list[Record], tag: int
    ) -> list[tuple[Any, ...]]:
        """Envelopes behind their `tag`, as plain tuples, which are far quicker to make."""
        log_id, previous = after[0], after[1] or self._ledger_id
        issued_at, envelopes = round(write.at * 1e6), []
        for kind, effect_id, body in records:
            log_id += 1
            self._count += 1
            fields = (
                f"{self._prefix}{self._count:012x}",
                effect_id,
                log_id,
                self._producer,
                SCHEMA_VERSION,
                write.epoch,
                stream,
                kind,
                issued_at,
            )
            payload = self.payloads.encode(body)
            previous = self.digest(fields, payload, previous)
            envelopes.append((tag, *fields, previous, payload))
        return envelopes


class FileSeals(Envelopes):
    def __init__(self, ledger_id: str, producer: str, keyring: Keyring) -> None:
        super().__init__(ledger_id, producer, Payloads(keyring.payload_keys()), keyring.seal)
        self.keyring = keyring

    def adopt(self, keyring: Keyring) -> None:
        self.keyring, self.digest = keyring, keyring.seal
        for name, key in keyring.payload_keys().items():
            self.payloads.use(name, key)

    async def verify(self, stretches: Sequence[Stretch]) -> list[Tail]:
        return [follow(one, self._fault, self._ledger_id, self.payloads) for one in stretches]

    def _fault(self, envelope: Envelope, previous: str) -> str | None:
        fault = self.keyring.fault(envelope, previous or self._ledger_id)
        return fault and blame(envelope, fault)


def follow(
    stretch: Stretch,
    fault_in: Callable[[Envelope, str], str | None],
    ledger_id: str,
    payloads: Payloads,
) -> Tail:
    """Goes along a chain for as long as it holds. `fault_in` is given the seal before, if any."""
    stream, head, envelopes, length = stretch
    facts: list[Fact] = []
    for envelope in envelopes:
        before = forerunner(envelope, head, payloads)
        if envelope.log_id != before.log_id + 1:
            length = envelope.log_id
            break
        if envelope.destination != stream and stream_of(envelope) != stream:
            fault: str | None = f"record {envelope.log_id} of {stream} belongs to another stream"
            return Tail(facts, head, fault)
        if fault := fault_in(envelope, before.seal):
            return Tail(facts, head, fault)
        if (version := envelope.schema_version) != SCHEMA_VERSION:
            fault = blame(envelope, f"its schema version {version} needs a newer Onceward")
            return Tail(facts, head, fault)
        try:
            body = payloads.decode(envelope.payload)
        except ValueError as error:
            return Tail(facts, head, blame(envelope, f"it cannot be decrypted, as {error}"))
        record = Record(envelope.route_status, envelope.effect_id, body)
        if record.kind == PRUNED:
            # The first record, which tied the chain to its ledger, may have gone.
            if record.body["ledger"] != mark(ledger_id):
                return Tail(facts, head, blame(envelope, "it is another ledger's"))
            if head.log_id and not passed(marks_in(record.body), head):
                return Tail(facts, head, f"record {head.log_id} of {stream} is no longer the same")
            facts = []  # it stands for all before it
        facts.append(Fact(record, envelope.issued_at / 1e6, envelope.session_epoch))
        head = Head(envelope.log_id, envelope.payload_digest)
    else:
        if head.log_id >= length:
            return Tail(facts, head)
    return Tail(facts, head, f"record {head.log_id + 1} of {stream} is missing")


def forerunner(envelope: Envelope, head: Head, payloads: Payloads) -> Head:
    """What an envelope claims to follow: `head`, unless it is a remainder of later records."""
    if envelope.route_status == PRUNED and envelope.log_id > head.log_id + 1:
        try:
            return Head(envelope.log_id - 1, str(payloads.decode(envelope.payload)["after"]))
        except (ValueError, LookupError, TypeError):
            return Head(envelope.log_id - 1)  # and the check of its seal says what is wrong
    return head


def stream_of(envelope: Envelope) -> str:
    return stream_called(envelope.destination)


def blame(envelope: Envelope, fault: str) -> str:
    return f"record {envelope.log_id} of {stream_of(envelope)}: {fault}"


async def trusted_keyring(line: Line, source: KeySource) -> Keyring:
    """The keys in `source`, if they are this ledger's. New versions become known to it."""
    known = dict(await line.once(SQL["keys"]))
    secrets = keys.load(source)  # after the ledger's, so that a rotation in between is included
    ours = {version: fingerprint(secret) for version, secret in secrets.items()}
    keys.require_same(known, ours, source)
    if new := sorted(ours.keys() - known.keys()):
        for version in new:
            await line.once(SQL["add_key"], {"version": version, "fingerprint": ours[version]})
            # Another process may have been first, with another key.
            known = dict(await line.once(SQL["keys"]))
            keys.require_same({version: known[version]}, ours, source)
    return Keyring(secrets)
