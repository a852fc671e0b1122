"""Starts the runs of scheduled workflows. Every worker tries, and one write holds."""

import logging
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from ..._core.records.identity import workflow_stream
from ..._core.workflow import schedule
from ..._core.workflow.opening import Opening, begun
from ..._core.workflow.schedule import Cron, Schedule
from ..ports import Scheduled
from ..store import Store, Untrusted
from ..stream import Draft, Stream

log = logging.getLogger("onceward")

RETRY_PAUSE = 2.0


class _Known(NamedTuple):
    stream: Stream[Schedule]
    declared: float  # when this worker first had it
    due: float


class Schedules:
    def __init__(self, app: str, store: Store, declared: Mapping[str, Scheduled]) -> None:
        self._app = app
        self._store = store
        self._declared = declared
        self._known: dict[str, _Known] = {}

    async def start_due(self) -> None:
        for name, (cron, opening) in list(self._declared.items()):
            now = self._store.lease.now().earliest
            known = self._known.get(name)
            if known is None:
                stream = self._store.named(schedule.schedule_stream(self._app, name))
                known = self._known[name] = _Known(stream, now, now)
            if known.due > now:
                continue
            try:
                await self._store.follow(known.stream)
                await self._start(known, cron, opening, now)
            except Untrusted:
                # After a failover that lost some of its records, it is read afresh.
                known = known._replace(stream=self._store.named(known.stream.name))
                due = now + RETRY_PAUSE
            else:
                due = schedule.next_time(cron, now)
            self._known[name] = known._replace(due=due)

    async def _start(
        self, known: _Known, cron: Cron, opening_at: Callable[[datetime], Opening], now: float
    ) -> None:
        stream, declared, _ = known
        after = stream.state.start_of(cron, declared)
        if (time := schedule.latest_time(cron, after, now)) is None:
            if stream.state.cron != str(cron):
                await self._store.change(
                    [stream], lambda d: d.add(stream, d.state(stream).record(cron, declared))
                )
            return
        opening = opening_at(datetime.fromtimestamp(time, UTC))
        run = self._store.workflow(workflow_stream(self._app, opening.id))

        def decide(draft: Draft) -> bool:
            if is_ours := draft.state(stream).last < time:
                draft.add(stream, draft.state(stream).record(cron, declared, time))
                if draft.state(run).phase == "new" and not self._may_be_lost(opening.id, time):
                    draft.add(run, begun(self._app, draft.state(run), opening, run=None))
            return is_ours

        if await self._store.change([stream, run], decide) and (
            (first := schedule.next_time(cron, after)) < time
        ):
            since = datetime.fromtimestamp(first, UTC)
            log.warning("%s runs for all the times that were missed since %s.", opening.id, since)

    def _may_be_lost(self, id: str, time: float) -> bool:
        """Whether it may have run in lost records. After a release, nothing would check that."""
        brakes = self._store.brakes.state
        if is_so := bool(brakes.latest and brakes.releases and time <= brakes.latest.began):
            log.warning("%s is skipped, since it may have run in records that were lost.", id)
        return is_so
