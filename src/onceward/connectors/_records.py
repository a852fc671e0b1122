"""A `records` hook for a service whose lists show what happened, but never what did not."""

import logging
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from .. import PENDING, App, Listed, Refused
from .._app.listings import SKEW
from .._core.effect import Effect
from .._core.identity import sent_id
from .._runtime.reconcile import Reading, Subject
from .._runtime.worker import Worker
from ._exchange import Unknown

log = logging.getLogger("onceward")

MOST_PAGES = 100  # of one listing, which shares its rate limit with the tools

Lister = Callable[[datetime, list[Effect]], Iterable[Listed]]


class TooMany(Exception):
    """A lister has left records unread. Those that it has yielded count all the same."""


def declare_records(
    app: App, tool: Any, lister: Lister, every: float | timedelta | None, undos: bool = False
) -> None:
    """Gives the tool, or its undo, a hook unless `every` is None.

    `lister` is given the recent effects too, and yields a `Refused` for a record that failed.
    An effect that it does not name is listed as pending, since somebody may have deleted, moved or
    edited its record. That leaves it to the lookup to rule an attempt out.
    """
    code = tool._declared.undo_code if undos else tool._declared
    subject, name = Subject(app.name, tool._declared.contract.tool, undos), code.contract.tool

    def records(since: datetime) -> Iterator[Listed]:
        effects = _recent(app, subject, since.timestamp())
        unlisted = {sent_id(effect.id, effect.round): effect for effect in effects}
        try:
            for record in lister(_reach(since, effects), effects) if effects else ():
                effect = unlisted.get(str(record.id))
                if not isinstance(record.result, Refused):
                    yield record
                elif not (effect and effect.state == "confirmed" and not effect.decided_by):
                    continue  # a failure is news only of what the provider had confirmed
                unlisted.pop(str(record.id), None)
        except TooMany:
            log.warning("%s has too many records to list, so a duplicate can be missed.", name)
        yield from (Listed(id, PENDING) for id in unlisted)

    if every is not None:
        code.records(records, every=every)


def _recent(app: App, subject: Subject, since: float) -> list[Effect]:
    """The effects that are held, or have changed since then."""
    if (host := app._running) is None:
        raise Unknown("its worker has stopped")

    async def read(worker: Worker) -> list[Effect]:
        streams = await host.ledger.tools.streams(subject.app, subject.tool, since)
        return [effect async for effect in Reading(worker, subject).effects(streams)]

    return host.wait(read)


def _reach(since: datetime, effects: list[Effect]) -> datetime:
    """Back to the first attempt of whatever was sent again, so that one listing has both."""
    start = since.timestamp()
    sent = [e.attempts for e in effects if e.attempts and e.attempts[-1].started >= start]
    firsts = [attempts[0].started - SKEW for attempts in sent if len(attempts) > 1]
    return datetime.fromtimestamp(min([start, *firsts]), UTC)
