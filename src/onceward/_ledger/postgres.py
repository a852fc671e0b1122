"""The ledger's operations, one statement each."""

import copy
import functools
import itertools
import json
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import psycopg
from psycopg import sql
from pydantic_core import to_json

from .._core.effect.limits import PermitRequest
from .._core.errors import Error, Invalid, Misconfigured, Unavailable
from .._core.messaging.producer import producer_stream
from .._core.records import restated
from .._core.records.envelope import Envelope
from .._core.records.identity import id_digest
from .._core.records.pruned import PRUNED
from .._core.records.types import Examination, Head, Part, Record, Row, Tail, Write
from .._settings import KeySource, Vault
from . import batch, schema
from .attendance import Attendance
from .bus import Index
from .connection import address, unreachable
from .inbox import Piles
from .keys.transit import Transit
from .lineage import Lineage
from .lines import Lines
from .payload import Payloads
from .producer_keys import DerivedKeys, MovedKeys, ProducerKeys, TransitKeys
from .reconcile import ToolIndex
from .seals import FileSeals, Stretch, trusted_keyring
from .search import SearchIndex
from .sql import SQL
from .tool_types import TypeTable
from .vault_key import VaultKey, require_no_vault
from .vault_seals import VaultSeals, is_vaults
from .witness import Witness

log = logging.getLogger("onceward")

Execute = Callable[[bytes, Mapping[str, Any]], Awaitable[list[Any]]]


class Postgres:
    id: str
    producer_keys: ProducerKeys
    _seals: FileSeals | VaultSeals

    def __init__(
        self,
        url: str,
        key: KeySource,
        producer: str,
        lease: float,
        vault: Vault | None = None,
        witness: Witness | None = None,
        sends: bool = False,
        lines: Lines | None = None,
    ) -> None:
        self._lines = lines or Lines.own(url, lease)
        self._writes, self._aside, self._reads, self._leases, self.channel = self._lines
        self.bus = Index(self._reads, lambda: self.payloads)
        self.piles = Piles(self._reads)
        self.tools = ToolIndex(self._aside)
        self.tool_types = TypeTable(self._reads)
        self._query: Execute = self._reads.patiently
        self._lent: Execute | None = None
        self._most: int | None = None
        self._attendance = Attendance(self._reads, self._aside, address(url), witness, sends)
        self._lineage = Lineage(self._reads, self._attendance)
        self._batcher = batch.Batcher(self._writes, self._aside, self._lineage)
        self._numbers = itertools.count()
        self._key_source = key
        self._key_stamp: tuple[int, int] | None = None
        self._producer = producer
        self._transit = vault and Transit(vault)
        self._vault_key = self._transit and VaultKey(self._transit, self._aside)

    async def open(self) -> None:
        """Refuses a server, schema or key that it is not safe to run on."""
        await schema.check(self._reads)
        self.id = (await self._reads.once(SQL["identity"]))[0][0]
        await self._attendance.open(self.id)
        self._key_stamp = self._stamp()
        if self._transit and self._vault_key:
            return await self._open_vault(self._transit, self._vault_key)
        await require_no_vault(self._reads)
        keyring = await trusted_keyring(self._reads, self._key_source)
        self._seals = FileSeals(self.id, self._producer, keyring)
        self.producer_keys = DerivedKeys(self.id, keyring)

    async def _open_vault(self, transit: Transit, key: VaultKey) -> None:
        """A ledger that began with a key file needs that too, for what it sealed."""
        self.producer_keys, keyring = TransitKeys(self.id, transit), None
        if await self._reads.once(SQL["keys"]):
            keyring = await trusted_keyring(self._reads, self._key_source)
            derived = DerivedKeys(self.id, keyring)
            self.producer_keys = MovedKeys(derived, self.producer_keys, self._was_derived)
        # Only a write moves a ledger from its key file, so that no report does it by accident.
        enrol = keyring is None or bool(await self._reads.once(SQL["vault_keys"]))
        await key.open(enrol)
        self._seals = VaultSeals(self.id, self._producer, key, self._aside, keyring)
        await self._seals.payload_keys.open(enrol)

    @property
    def payloads(self) -> Payloads:
        """Once the ledger is open."""
        return self._seals.payloads

    async def _was_derived(self, producer: str, version: int) -> bool:
        """Whoever recorded a producer's key sealed that record with the same kind of key."""
        stretch = await self._after(producer_stream(producer), Head(), None)
        (tail,) = await self._seals.verify([stretch])
        for fact, envelope in zip(tail.facts, stretch.envelopes, strict=False):
            if fact.record.kind == "keyed" and fact.record.body["version"] == version:
                return not is_vaults(envelope.payload_digest)
        raise Unavailable(f"The key of {producer} is not on record: {tail.fault or 'none is'}.")

    @functools.cached_property
    def search(self) -> SearchIndex:
        """Once the ledger is open. It keeps off the connections that writes and sweeps use."""
        key, purpose = self._vault_key, f"search:{self.id}".encode()
        vault = functools.partial(key.derive, purpose) if key else None
        return SearchIndex(self._aside, self.id, self._seals.keyring, vault)

    @property
    def failure(self) -> Error | None:
        """Why leases, writes or reads are not going through, if they are not."""
        failure = self._leases.failure or self._writes.failure or self._reads.failure
        return failure or self.vault_failure or self._attendance.failure

    @property
    def vault_failure(self) -> Error | None:
        return self._vault_key.failure if self._vault_key else None

    def sever(self) -> None:
        self._lines.sever()
        self._attendance.sever()

    async def leave(self) -> None:
        """Closes for good, and lets go of the witness."""
        try:
            await self._attendance.leave(reachable=not self._leases.failure)
        finally:
            await self.close()

    async def close(self) -> None:
        await self._lines.close()
        if self._transit:
            self._transit.close()

    def within(self, execute: Execute) -> Self:
        """The same ledger, read and appended to in somebody else's transaction."""
        twin = copy.copy(self)
        twin._query = twin._lent = execute
        return twin

    def stepwise(self, most: int) -> Self:
        """The same ledger, whose reads give at most so many records of each stream."""
        twin = copy.copy(self)
        twin._most = most
        return twin

    def append(self, write: Write) -> Awaitable[list[Head] | str]:
        if isinstance(self._seals, VaultSeals):
            return self._append_later(self._seals, write)
        return self._submit(batch.Sealed(self._seals.seal, write, next(self._numbers)))

    async def _append_later(self, seals: VaultSeals, write: Write) -> list[Head] | str:
        number = next(self._numbers)
        return await self._submit(batch.Sealed(await seals.prepare(write, number), write, number))

    def _submit(self, sealed: batch.Sealed) -> Awaitable[list[Head] | str]:
        return self._append_in(self._lent, sealed) if self._lent else self._batcher.submit(sealed)

    async def _append_in(self, execute: Execute, sealed: batch.Sealed) -> list[Head] | str:
        values = {**batch.encode([sealed]), "ledger": self.id}
        if not (rows := await execute(SQL["append_in_transaction"], values)):
            raise Invalid("tx is connected to another database than the app's ledger.")
        return batch.verdict(sealed, json.loads(rows[0][0]))

    async def before_last(self, stream: str, last: int) -> Head:
        rows = await self._query(SQL["before_last"], {"stream": stream, "last": last})
        return Head(*rows[0]) if rows else Head()

    async def read(self, heads: Mapping[str, Head]) -> dict[str, Tail]:
        await self._follow_rotation()
        asked = to_json({stream: head.log_id for stream, head in heads.items()}).decode()
        statement = SQL["read_restated" if restated.LATEST in heads.values() else "read"]
        rows = await self._query(statement, {"heads": asked, "most": self._most})
        tails, stretches = {}, []
        for stream, group in itertools.groupby(rows, lambda row: row[0]):
            found = list(group)
            head, seal = heads[stream], found[0][2]
            if head == restated.LATEST:
                head = Head() if seal == "" else Head(found[0][5] - 1, seal or "")
            if seal == head.seal or (seal is None and found[0][10] == PRUNED):
                stretches.append(as_stretch(stream, head, found, self._most))
            else:
                fault = f"record {head.log_id} of {stream} is missing, or no longer the same"
                tails[stream] = Tail([], head, fault)
        for stretch, tail in zip(stretches, await self._seals.verify(stretches), strict=True):
            if heads[stretch.stream] == restated.LATEST:
                tail = restated.vetted(stretch.stream, stretch.head, tail, self.id)
            tails[stretch.stream] = tail
        return tails

    def _stamp(self) -> tuple[int, int] | None:
        if not isinstance(self._key_source, Path):
            return None
        try:
            status = self._key_source.stat()
        except OSError:
            return None
        return status.st_ino, status.st_ctime_ns

    async def _follow_rotation(self) -> None:
        if self._seals.keyring is None or (stamp := self._stamp()) == self._key_stamp:
            return
        try:
            self._seals.adopt(await trusted_keyring(self._aside, self._key_source))
        except Unavailable:
            return
        except Misconfigured as error:
            log.error("The key file changed, and the keys in use were kept: %s", error)
        self._key_stamp = stamp

    async def renew(self, epoch: int | None, seconds: float) -> tuple[int, float, str] | None:
        name = "open_lease" if epoch is None else "renew_lease"
        values = {"epoch": epoch, "seconds": seconds, "known": self._lineage.expires(epoch)}
        (row,) = await self._leases.once(SQL[name], values)
        if row[4] is not None and row[4] < self._lineage.expires(epoch):
            # Extending it wipes out what tells a write so. From now on, the write must say it.
            self._lineage.went_back()
            (row,) = await self._leases.once(SQL[name], values | {"known": 0})
        self._lineage.renewed(row, epoch)
        if epoch is None:
            await self._attendance.sign(self._leases.once, row[0])
            # Opening waits for the disk, so its time is stale. Records would be dated by that.
            return await self.renew(row[0], seconds)
        return (row[0], row[1], self._lineage.footing(row[2])) if row[0] else None

    async def examine(self, decisive: bool) -> Examination | None:
        return await self._lineage.examine(decisive)

    async def adopt(self, examination: Examination) -> bool:
        return await self._lineage.adopt(examination)

    async def unfinished(self, after: str, most: int) -> list[str]:
        rows = await self._reads.patiently(SQL["unfinished"], {"after": after, "most": most})
        return [stream for (stream,) in rows]

    async def wake_deferred(self, app: str) -> None:
        await self._aside.patiently(SQL["wake_deferred"], {"app": app})

    async def end_lease(self, epoch: int) -> None:
        self._lineage.ended(epoch)
        await self._leases.once(SQL["end_lease"], {"epoch": epoch})

    async def expiry(self, epoch: int) -> float | None:
        expired: float | None = (await self._reads.patiently(SQL["expiry"], {"epoch": epoch}))[0][0]
        return expired

    async def sweep(
        self, app: str, codes: Sequence[str], seconds: float, most: int
    ) -> list[tuple[str, str]]:
        await self._follow_rotation()
        values = {"app": app, "codes": list(codes), "seconds": seconds, "most": most}
        return await self._reads.patiently(SQL["sweep"], values)

    async def sweep_fairly(
        self, app: str, codes: Sequence[str], last: str, seconds: float, most: int
    ) -> list[tuple[str, str]]:
        values = {"app": app, "codes": list(codes), "last": last, "seconds": seconds, "most": most}
        return await self._reads.patiently(SQL["sweep_fairly"], values)

    async def permit(self, request: PermitRequest) -> tuple[list[int], float]:
        fields = request._asdict() | request.limits._asdict()
        del fields["limits"], fields["per_worker"]
        statement = sql.SQL(SQL["permit"].decode()).format(request=json.dumps(fields)).as_bytes()
        try:
            ((granted, pause),) = await self._reads.once(statement)
        except psycopg.OperationalError as error:  # such as a timeout, with the connection alive
            raise unreachable(error) from error
        return granted, pause

    async def strand(self, app: str, seconds: float) -> None:
        await self._aside.patiently(SQL["strand"], {"app": app, "seconds": seconds})

    async def cool(self, app: str, tool: str, tenant: str, until: float) -> None:
        values = {"app": app, "tool": tool, "tenant": tenant, "until": until}
        await self._aside.patiently(SQL["cool"], values)

    async def backlog(
        self, app: str, tools: Sequence[str]
    ) -> tuple[list[tuple[str, str, float]], list[str]]:
        rows = await self._reads.patiently(SQL["backlog"], {"app": app, "tools": list(tools)})
        return [row for row in rows if row[2]], [row[0] for row in rows if not row[2]]

    async def dequeue(
        self, app: str, tool: str, last: str | None, served: list[str], seconds: float, most: int
    ) -> list[tuple[str, str]]:
        values = {"app": app, "tool": tool, "last": last, "served": served}
        return await self._reads.patiently(
            SQL["dequeue"], values | {"seconds": seconds, "most": most}
        )

    async def advertise(self, epoch: int, app: str, codes: Sequence[str]) -> None:
        values = {"epoch": epoch, "app": app, "codes": list(codes)}
        await self._aside.patiently(SQL["advertise"], values)

    async def postpone(self, stream: str, due_at: float, fault: str | None) -> None:
        values = {"stream": stream, "due_at": due_at, "fault": fault}
        await self._aside.patiently(SQL["postpone"], values)

    async def revisit(self, app: str, codes: Sequence[str]) -> None:
        await self._aside.patiently(SQL["revisit"], {"app": app, "codes": list(codes)})

    async def retry_mishaps(self, app: str, codes: Sequence[str]) -> None:
        await self._aside.patiently(SQL["retry_mishaps"], {"app": app, "codes": list(codes)})

    async def held(self, app: str | None) -> list[tuple[str, str | None, float]]:
        return await self._reads.patiently(SQL["held"], {"app": app})

    async def due_after(self, app: str, time: float, after: str, most: int) -> list[str]:
        """The next open workflows for which nothing is due until then."""
        values = {"app": app, "time": time, "after": after, "most": most}
        return [stream for (stream,) in await self._reads.once(SQL["due_after"], values)]

    async def listing(
        self, app: str | None, state: str | None, most: int
    ) -> list[tuple[str, str, str, float, str]]:
        """The app, id, state, start and stream of the newest workflows and bare calls.

        A workflow's id is only in its records, so the name of its stream stands for that.
        """
        return await self._reads.once(SQL["listing"], {"app": app, "state": state, "most": most})

    async def apps_with(self, workflow_id: str) -> list[str]:
        rows = await self._reads.once(SQL["apps_with"], {"digest": id_digest(workflow_id)})
        return [app for (app,) in rows]

    async def stream_names(self, after: str, most: int) -> list[str]:
        """The next streams that either the log or the index knows."""
        rows = await self._reads.once(SQL["stream_names"], {"after": after, "most": most})
        return [stream for (stream,) in rows]

    async def named(self, start: str) -> list[str]:
        """The streams in the index whose names start so."""
        return [stream for (stream,) in await self._reads.once(SQL["named"], {"start": start})]

    async def indexed(self, streams: Sequence[str]) -> set[str]:
        rows = await self._reads.once(SQL["indexed"], {"streams": list(streams)})
        return {stream for (stream,) in rows}

    async def faults(self, stream: str, step: int) -> list[str]:
        """Every bad or missing record, where `read` stops at the first."""
        head, found, more = Head(), [], True
        while more:
            _, _, envelopes, length = await self._after(stream, head, step)
            stretches, more = [], len(envelopes) == step
            for envelope in envelopes:
                stretches.append(Stretch(stream, head, [envelope]))
                head = Head(envelope.log_id, envelope.payload_digest)
            tails = await self._seals.verify([*stretches, Stretch(stream, head, [], length)])
            found += [tail.fault for tail in tails if tail.fault]
        return found

    async def _after(self, stream: str, head: Head, most: int | None) -> Stretch:
        values = {"heads": to_json({stream: head.log_id}).decode(), "most": most}
        return as_stretch(stream, head, await self._reads.once(SQL["read"], values), most)

    async def places(self, heads: Mapping[str, Head]) -> dict[str, tuple[int, str | None]]:
        """Each stream's last place, and its seal at the place of the head. Neither is verified."""
        asked = to_json({stream: head.log_id for stream, head in heads.items()}).decode()
        rows = await self._reads.once(SQL["places"], {"heads": asked})
        return {stream: (last, seal) for stream, last, seal in rows}

    async def seal_apart(self, stream: str, record: Record, at: float, epoch: int) -> Envelope:
        """Seals the first record of a stream that is kept outside the database."""
        part = Part(stream, Head(), [record], Row("", None, "", ""))
        write, seals = Write([part], [], at, epoch, fenced=False), self._seals
        sealer = await seals.prepare(write, 0) if isinstance(seals, VaultSeals) else seals.seal
        return Envelope(*sealer(write, stream, Head(), [record], 0)[0][1:])

    async def verified(self, stretches: Sequence[Stretch]) -> list[Tail]:
        return await self._seals.verify(stretches)

    async def verify_apart(self, envelope: Envelope) -> Tail:
        return (await self._seals.verify([Stretch(envelope.destination, Head(), [envelope])]))[0]


def as_stretch(stream: str, head: Head, rows: Sequence[Any], most: int | None) -> Stretch:
    """One stream's rows of the `read` statement. If it stopped short, no length is expected."""
    envelopes = [Envelope(*row[3:]) for row in rows if row[3] is not None]
    return Stretch(stream, head, envelopes, 0 if len(envelopes) == most else rows[0][1] or 0)
