"""A `records` hook for a service whose lists show what happened, but never what did not."""

import logging
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any

from .. import PENDING, Listed, Refused
from .._core.effect.state import Effect
from .._core.records.identity import sent_id

log = logging.getLogger("onceward")

MOST_PAGES = 100  # of one listing, which shares its rate limit with the tools

Lister = Callable[[datetime, list[Effect]], Iterable[Listed]]


class TooMany(Exception):
    """A lister has left records unread. Those that it has yielded count all the same."""


def declare_records(
    tool: Any, lister: Lister, every: float | timedelta | None, undos: bool = False
) -> None:
    """Gives the tool, or its undo, a hook unless `every` is None.

    `lister` is given the recent effects too, and yields a `Refused` for a record that failed.
    An effect that it does not name is listed as pending, since somebody may have deleted, moved or
    edited its record. That leaves it to the lookup to rule an attempt out.
    """
    code = tool._declared.undo_code if undos else tool._declared
    name = code.contract.tool

    def records(since: datetime, _effects: list[Effect]) -> Iterator[Listed]:
        unlisted = {sent_id(effect.id, effect.round): effect for effect in _effects}
        try:
            for record in lister(since, _effects):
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
