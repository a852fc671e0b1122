"""What a replay asks of a host whose ledger is read-only, and whose code is `disarmed`."""

from collections.abc import Awaitable, Iterator, Sequence
from typing import Protocol, cast

from ..._core.workflow.replay import Finding
from ..replay import verdicts
from ..replay.disarmed import disarmed
from ..worker import Worker
from .commands import Commands, command

__all__ = ["ReplaySession", "disarmed"]


class _Listing(Protocol):
    def among_next(self, app: str, after: str) -> Awaitable[tuple[str | None, list[str]]]: ...


class ReplaySession(Commands):
    def findings(self, ids: Sequence[str], patience: float) -> Iterator[Finding]:
        """Of these workflows, or with no ids of all that are unfinished. For a plain caller."""
        for names in [self._streams_of(ids).wait()] if ids else self._pages():
            yield from self._judge(names, patience).wait()

    def _pages(self) -> Iterator[list[str]]:
        after, names = self._next("").wait()
        while after:
            yield names
            after, names = self._next(after).wait()

    @command
    def _next(self, worker: Worker, after: str) -> Awaitable[tuple[str | None, list[str]]]:
        return cast(_Listing, worker.store.ledger).among_next(worker.app, after)

    @command
    def _streams_of(self, worker: Worker, ids: Sequence[str]) -> Awaitable[list[str]]:
        return verdicts.streams_of(worker, ids)

    @command
    def _judge(self, worker: Worker, names: list[str], patience: float) -> Awaitable[list[Finding]]:
        return verdicts.of_all(worker, names, patience)
