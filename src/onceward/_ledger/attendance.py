"""This process's presence on a run of the server, as the ledger and a witness each have it."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import psycopg

from .._core.errors import Error
from .._core.records.types import Head
from . import testimony
from .connection import RETRY_PAUSE, Line
from .sql import SQL
from .testimony import Testimony
from .witness import Mark, Witness

log = logging.getLogger("onceward")

T = TypeVar("T")

# A commit that does not wait for the disk can be lost by a mere crash for so long.
SURELY_KEPT_AFTER = 5.0
SEAL_DIGITS = 16


class _Stamp(NamedTuple):
    at: float  # by this process's clock
    stamped: int
    covers: tuple[tuple[str, int, str], ...]  # the records that were committed before it


class Attendance:
    """A process that `sends` nothing attends only once it has put a loss on record."""

    def __init__(
        self, reads: Line, writes: Line, address: str, witness: Witness | None, sends: bool
    ) -> None:
        self.sends = sends
        self._failure: Error | None = None  # of the witness
        self._is_writing = False
        self._reads, self._writes = reads, writes
        self._address = address
        self._witness = witness
        self._mark: Mark | None = None
        self._run = ""  # that this process has stamped
        self._others: list[Mark] = []  # as they were when the ledger was last held against them
        self._unsure: _Stamp | None = None

    @property
    def failure(self) -> Error | None:
        """What keeps this process from attending, which all work then waits for."""
        return self._failure or (self._writes.failure if self._is_writing else None)

    @property
    def name(self) -> str | None:
        return self._mark.name if self._mark and self._run else None

    @property
    def site(self) -> str | None:
        return self._witness.site if self._witness else None

    @property
    def kept(self) -> int:
        return self._mark.kept if self._mark else 0

    async def open(self, ledger_id: str) -> None:
        if witness := self._witness:
            await witness.open(ledger_id)
            if witness.named and self.sends:
                await witness.check(self._reads)

    async def hear(self, others: bool) -> Testimony:
        """Of this process itself and, with `others`, of all that have used its witness."""
        marks = await self._try(lambda witness: witness.read()) if others else None
        self._others = marks or []
        own = [self._mark] if self._mark else []
        return await testimony.hear(self._reads.patiently, self._others + own, self._address)

    async def vouch(self, found: Testimony) -> None:
        """Tells the workers with other witnesses, which may be waiting for this one."""
        if new := sorted(found.heard - found.vouched):
            values = {"run": found.run, "latest": found.latest, "witnesses": new}
            await self._write(SQL["vouch"], values)

    async def _write(self, statement: bytes, values: Mapping[str, Any]) -> list[Any]:
        self._is_writing = True
        try:
            return await self._writes.patiently(statement, values)
        finally:
            self._is_writing = False

    async def stamp(self, found: Testimony, durably: bool) -> bool:
        """Takes the run as it was found. False if the server has changed again."""
        if self._mark is None:
            taken = await self._try(lambda witness: witness.take(self._address))
            self._mark = taken or Mark(f"{secrets.token_hex(6)}:")
        durably = durably or found.run != self._run
        if not await self._stamp(self._write, self._mark, found.run, durably, 0):
            return False
        await self._keep()
        if durably and self._others:
            living = {name for (name,) in await self._reads.patiently(SQL["living_witnesses"], {})}
            here = (mark for mark in self._others if mark.address == self._address)
            if spent := [m for m in here if m.name not in living and m.name != self.name]:
                await self._try(lambda witness: witness.drop(spent))
        return True

    async def _stamp(
        self, query: testimony.Query, before: Mark, run: str, durably: bool, after: int
    ) -> bool:
        values = {"run": run, "witness": before.name, "durably": durably, "after": after}
        if not (rows := await query(SQL["stamp"], values)):
            return False
        stamp = _Stamp(time.monotonic(), rows[0][0], before.records)
        mark = (self._mark or before)._replace(
            address=self._address, run=run, stamped=stamp.stamped
        )
        sure = stamp if durably else self._unsure
        if sure and (durably or sure.at <= stamp.at - SURELY_KEPT_AFTER):
            records = tuple(record for record in mark.records if record not in sure.covers)
            mark, self._unsure = mark._replace(kept=sure.stamped, records=records), None
        if not durably:
            self._unsure = self._unsure or stamp
        self._mark, self._run = mark, run
        return True

    async def sign(self, query: testimony.Query, epoch: int) -> None:
        """Says whose a lease is, so that its witness is asked for if the run ends under it."""
        if self.name:
            await query(SQL["sign_lease"], {"run": self._run, "witness": self.name, "epoch": epoch})

    async def wrote(self, stream: str, head: Head) -> None:
        """Returns once the witness has this commit, which stands for all before it."""
        if (mark := self._mark) and self._run:
            # Two connections commit, and their replies can cross.
            records = (*mark.records[-1:], (stream, head.log_id, head.seal[-SEAL_DIGITS:]))
            self._mark = Mark(*mark[:-1], records)
            await self._keep()

    async def _keep(self) -> None:
        """A witness that has missed a commit would vouch for its loss, so this never gives up."""
        while self._witness and self._mark:
            try:
                await self._witness.write(self._mark)
            except Error as error:
                self._failure = error
                await asyncio.sleep(RETRY_PAUSE)
            else:
                self._failure = None
                return

    async def _try(self, work: Callable[[Witness], Awaitable[T]]) -> T | None:
        """Waits for a witness that the user has named. The default one can be done without."""
        while witness := self._witness:
            try:
                result = await work(witness)
            except Error as error:
                if self.name or (witness.named and self.sends):
                    self._failure = error
                    await asyncio.sleep(RETRY_PAUSE)
                    continue
                log.warning(
                    "%s Until then, a restart of the database that no worker lives through puts "
                    "the ledger in quarantine.",
                    error,
                )
                self._witness = None
                await witness.close()
            else:
                self._failure = None
                return result
        return None

    def sever(self) -> None:
        if self._witness:
            self._witness.sever()

    async def leave(self, reachable: bool) -> None:
        """Once the lease has ended. As the last to stamp the run, it can vouch for it alone."""
        try:
            with contextlib.suppress(Error, psycopg.Error):
                if reachable and not self._failure and self._run and (mark := self._mark):
                    left = await self._stamp(self._writes.once, mark, self._run, True, mark.kept)
                    if left and self._witness:
                        await self._witness.write(self._mark)
        finally:
            if self._witness:
                await self._witness.close()
