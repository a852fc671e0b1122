"""Reads the ledger for a person: all about one piece of work, or every stream in turn."""

from collections.abc import Awaitable, Iterator, Mapping
from typing import TYPE_CHECKING

from .._bus.session import BusCommands
from .._core.records.envelope import Envelope
from .._core.records.types import Head, Record, Tail
from .._runtime.admin.accounts import Account, Accounts, Queue, Run
from .._runtime.admin.scan import Chapter, Page, Scan
from .._runtime.session.commands import command
from .._runtime.worker import Worker

if TYPE_CHECKING:  # `onceward --help` loads no database driver
    from .._bus import accounts as messages
    from .._ledger.payload import Payloads

__all__ = ["Account", "LedgerSession", "Page", "Queue", "Run"]


class LedgerSession(BusCommands):
    @command
    async def payloads(self, worker: Worker) -> "Payloads":
        return self._ledger.payloads

    @command
    def apps_with(self, worker: Worker, id: str) -> Awaitable[list[str]]:
        return self._ledger.apps_with(id)

    @command
    def app_of(self, worker: Worker, id: str, app: str | None) -> Awaitable[str | None]:
        return Accounts(worker, self._ledger).app_of(id, app)

    @command
    def account(self, worker: Worker, id: str, app: str | None = None) -> Awaitable[Account]:
        return Accounts(worker, self._ledger).of(id, app)

    @command
    def message(self, worker: Worker, id: str) -> "Awaitable[messages.Account]":
        from .._bus import accounts

        return accounts.of(self._bus, id)

    @command
    def now(self, worker: Worker) -> Awaitable[float]:
        return Scan(worker, self._ledger).now()

    @command
    def history(
        self, worker: Worker, after: str, app: str | None, until: float
    ) -> Awaitable[Chapter | None]:
        return Scan(worker, self._ledger).history(after, app, until)

    def pages(self, reindex: bool) -> Iterator[Page]:
        """Verifies every stream, for a plain caller."""
        after = ""
        while page := self._verify(after, reindex).wait():
            yield page
            after = page.last

    @command
    def _verify(self, worker: Worker, after: str, reindex: bool) -> Awaitable[Page | None]:
        return Scan(worker, self._ledger).verify(after, reindex)

    @command
    def losses(self, worker: Worker, heads: Mapping[str, Head]) -> Awaitable[list[tuple[str, str]]]:
        return Scan(worker, self._ledger).losses(heads)

    @command
    def seal_apart(
        self, worker: Worker, stream: str, record: Record, at: float
    ) -> Awaitable[Envelope]:
        return self._ledger.seal_apart(stream, record, at, worker.lease.epoch)

    @command
    def verify_apart(self, worker: Worker, envelope: Envelope) -> Awaitable[Tail]:
        return self._ledger.verify_apart(envelope)
