"""Has each `records` hook run from time to time, by one worker, and acts on what it lists."""

import asyncio
import contextlib
import logging
import traceback
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .._core.effect.contract import Contract
from .._core.effect.no_result import of_error
from .._core.effect.state import Effect
from .._core.errors import Error
from .._core.reconcile.findings import DISPUTES, Comparison, Finding, Period, is_in_doubt
from .._core.records.identity import effect_stream, sent_id
from .._core.records.types import Now
from .._runtime.admin import reconcile
from .._runtime.admin.reconcile import Reading, Subject
from .._runtime.ports import Code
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


class Answer(NamedTuple):
    """What one call of a hook has listed."""

    comparison: Comparison
    span: Now
    asked_about: set[str]  # the ids of the effects that it was given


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
        start, errors = (last_done or began) - self._looks_back, []
        recent: dict[str | None, list[Effect]] = defaultdict(list)
        async for effect in self._active(start):
            recent[self._account(effect)].append(effect)
        answers: dict[str | None, Answer] = {}
        reaches = {t: _reach(effects, start, last_done is None) for t, effects in recent.items()}
        for tenant, effects in recent.items():
            try:
                answers[tenant] = await self._ask(tenant, effects, reaches[tenant])
            except Exception as error:
                errors.append(error)
        try:
            if answers:
                await self._compare(answers, min(reaches.values()))
        except Exception as error:
            errors.append(error)
        if not errors:
            return began, None
        marked = (effect.contract for effects in recent.values() for effect in effects)
        is_private = _has_secrets(self._worker.code) or any(one.secret for one in marked)
        failures = [self._failure(error, is_private) for error in errors]
        return None, failures[0]

    def _failure(self, error: Exception, is_private: bool) -> str:
        """A provider's record may repeat a secret of any age, so no list of them would be whole."""
        note = of_error(error).note
        if is_private or not log.isEnabledFor(logging.DEBUG):
            place = traceback.extract_tb(error.__traceback__)[-1]
            note = (
                f"{type(error).__name__}, raised in {place.name} ({Path(place.filename).name}, "
                f"line {place.lineno}). Its message may quote a user's data, and is left out."
            )
        log.warning("The records of %s were not listed: %s", self._hook.tool, note)
        return type(error).__name__  # which is stored, and not encrypted

    def _account(self, effect: Effect) -> str | None:
        return effect.tenant if self._hook.by_tenant else None

    async def _active(self, start: float, also: Iterable[str] = ()) -> AsyncIterator[Effect]:
        streams = await self._index.streams(self._subject.app, self._subject.tool, start - 2 * SKEW)
        async for effect in Reading(self._worker, self._subject).effects([*{*streams, *also}]):
            yield effect

    async def _ask(self, tenant: str | None, effects: list[Effect], start: float) -> Answer:
        """What goes through every row runs on a thread, since this loop also renews the lease."""
        lease, hook, contract = self._worker.lease, self._hook, self._contract
        began = lease.now().earliest
        rows = await hook.rows(start - SKEW, tenant, effects, max(hook.every, contract.timeout))
        span = Now(began, lease.now().latest)
        # With no `settles_in`, nothing says how soon a record shows, so it gets one more turn.
        end = began if contract.settles_in is not None else began - hook.every
        comparison = await asyncio.to_thread(Comparison, rows, Period(start, end))
        return Answer(comparison, span, {sent_id(e.id, e.round) for e in effects})

    async def _compare(self, answers: dict[str | None, Answer], start: float) -> None:
        """Reads the ledger once for all tenants, and after the rows, so that it explains them."""
        named = (effect_stream(id) for answer in answers.values() for id in answer.comparison.ids)
        async for stored in self._active(start, named):
            if answer := answers.get(self._account(stored)):
                effect = stored.copy()
                effect.contract = stored.contract.under(self._contract)
                # Code that had no hook may have sent nothing that one could list it by.
                was_sought = sent_id(effect.id, effect.round) in answer.asked_about
                answer.comparison.add(effect, exempt=not (was_sought and effect.contract.records))
        for answer in answers.values():
            report = await asyncio.to_thread(answer.comparison.report)
            if why := report.incomplete:
                log.warning("The records of %s look incomplete: %s.", self._hook.tool, why)
            await reconcile.record_each(report.findings, partial(self._record, answer.span))
        self._worker.hurry()

    async def _record(self, span: Now, finding: Finding) -> None:
        if finding.kind in DISPUTES:
            await reconcile.dispute(self._worker, finding, SOURCE)
        elif finding.kind != "result":
            await reconcile.weigh(self._worker, finding, span)


def _has_secrets(code: Code) -> bool:
    tools, workflows = list(code.tools.values()), list(code.workflows.values())
    marks = (*(tool.contract.secret for tool in tools), *(flow.secret for flow in workflows))
    return any(marks) or bool(code.steps_with_secrets)


def _reach(effects: list[Effect], start: float, is_first: bool) -> float:
    """Back to the first attempt of whatever was sent again, so that one listing has both.

    The first listing also reaches back to all that is in doubt.
    """
    again = (e for e in effects if len(e.attempts) > 1 and e.attempts[-1].started >= start)
    doubted = (effect for effect in effects if is_first and is_in_doubt(effect))
    return min([start, *(e.attempts[0].started for e in again), *(e.created for e in doubted)])
