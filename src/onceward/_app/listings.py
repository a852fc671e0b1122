"""Has each `records` hook run from time to time, by one worker, and acts on what it lists."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._core.contract import Contract
from .._core.effect import Effect
from .._core.errors import Error
from .._core.identity import effect_stream
from .._core.no_result import of_error
from .._core.reconcile.findings import DISPUTES, Comparison, Finding, Period, is_in_doubt
from .._core.records import Now
from .._runtime import reconcile
from .._runtime.reconcile import Reading, Subject
from .._runtime.worker import Worker
from .records_hook import RecordsHook

if TYPE_CHECKING:
    from .._ledger.reconcile import ToolIndex

log = logging.getLogger("onceward")

SKEW = 300.0  # by which the provider's clock may be behind ours
LOOK_EVERY = 1.0  # for tools that are declared after the worker has started
LONGEST_GAP = 7 * 86400.0  # since the last listing, that the next makes up for
SOURCE = "the provider's records"


async def keep(worker: Worker, index: "ToolIndex", tools: Mapping[str, Any]) -> None:
    started: set[Subject] = set()
    while True:
        for name, tool in list(tools.items()):
            for undos, code in ((False, tool), (True, tool.undo_code)):
                subject = Subject(worker.app, name, undos)
                if (hook := getattr(code, "records_hook", None)) and subject not in started:
                    started.add(subject)
                    worker.tasks.spawn(Listing(worker, index, subject, hook, code.contract).keep())
        await asyncio.sleep(LOOK_EVERY)


class Listing:
    def __init__(
        self,
        worker: Worker,
        index: "ToolIndex",
        subject: Subject,
        hook: RecordsHook,
        contract: Contract,
    ) -> None:
        self._worker, self._index, self._subject = worker, index, subject
        self._hook, self._contract = hook, contract
        self._name = subject.tool + ":undo" * subject.undos
        # Long enough for an attempt to be sent, to settle and to be listed within one listing.
        lifetime = contract.timeout + (contract.settles_in or hook.every)
        self._looks_back = max(hook.looks_back, 2 * lifetime)

    async def keep(self) -> None:
        app, every = self._subject.app, self._hook.every
        while not self._worker.dispatcher.stopping:
            pause = min(every, self._worker.lease.seconds)
            with contextlib.suppress(Error):  # the database is away
                turn = await self._index.claim(app, self._name, every)
                pause = turn.next_in
                if turn.is_ours:
                    await self._index.end(app, self._name, *await self._take_turn(turn.last_done))
                    continue
            await asyncio.sleep(max(pause, 0.01))

    async def _take_turn(self, last_done: float | None) -> tuple[float | None, str | None]:
        """Gives its start if it was compared to the end, so that the next covers any failed one."""
        await self._worker.lease.held()
        began = self._worker.lease.now().earliest
        last_done = last_done if last_done and began - last_done < LONGEST_GAP else None
        start, failures = (last_done or began) - self._looks_back, []
        recent: dict[str | None, list[Effect]] = defaultdict(list)
        async for effect in Reading(self._worker, self._subject).effects(await self._active(start)):
            recent[effect.tenant if self._hook.by_tenant else None].append(effect)
        for tenant, effects in recent.items():
            try:
                await self._compare(tenant, effects, _reach(effects, start, last_done is None))
            except Exception as error:
                failures.append(of_error(error).note)
                log.warning("The records of %s were not listed: %s", self._hook.tool, failures[-1])
        return (None, failures[0]) if failures else (began, None)

    async def _active(self, start: float) -> list[str]:
        return await self._index.streams(self._subject.app, self._subject.tool, start - 2 * SKEW)

    async def _compare(self, tenant: str | None, effects: list[Effect], start: float) -> None:
        worker, hook, contract = self._worker, self._hook, self._contract
        began = worker.lease.now().earliest
        rows = await hook.rows(start - SKEW, tenant, effects, max(hook.every, contract.timeout))
        span = Now(began, worker.lease.now().latest)
        # With no `settles_in`, nothing says how soon a record shows, so it gets one more turn.
        end = began if contract.settles_in is not None else began - hook.every
        comparison = Comparison(rows, Period(start, end))
        named = (effect_stream(sent[0]) for row in rows if (sent := row.sent))
        streams = list(dict.fromkeys((*await self._active(start), *named)))
        async for effect in Reading(worker, self._subject).effects(streams):
            if effect.tenant == tenant or not hook.by_tenant:
                comparison.add(effect)
        report = comparison.report()
        if report.incomplete:
            log.warning("The records of %s look incomplete: %s.", hook.tool, report.incomplete)

        async def record(finding: Finding) -> None:
            if finding.kind in DISPUTES:
                await reconcile.dispute(worker, finding, SOURCE)
            elif finding.kind != "result":
                await reconcile.weigh(worker, finding, span)

        await reconcile.record_each(report.findings, record)
        worker.hurry()


def _reach(effects: list[Effect], start: float, is_first: bool) -> float:
    """Back to the first attempt of whatever was sent again, so that one listing has both.

    The first listing also reaches back to all that is in doubt.
    """
    again = (e for e in effects if len(e.attempts) > 1 and e.attempts[-1].started >= start)
    doubted = (effect for effect in effects if is_first and is_in_doubt(effect))
    return min([start, *(e.attempts[0].started for e in again), *(e.created for e in doubted)])
