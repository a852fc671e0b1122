"""A run's sleeps, receives and asks: it ends them one at a time, or has the run suspended.

Code with several waits at once can tell in which order they end. So a re-run is given them in the
recorded order, each once it has done as much as had been done by then.
"""

import asyncio
import functools
import logging
import math
from collections.abc import Collection
from typing import NamedTuple

from ..._core.backoff import Backoff
from ..._core.errors import Error
from ..._core.isolation.profiles import unsafe
from ..._core.records import on_workflow
from ..._core.workflow.frame import Frame
from ..._core.workflow.outcome import Ending
from ..._core.workflow.waits import Wait
from ..._tasks import settle
from ..ports import Caller, Dismissed
from ..stream import Draft
from . import abandoned_work, divergence, replies
from .run import Run

log = logging.getLogger("onceward")

NEAR = 1.0  # a shorter wait is not worth a suspension
PATIENCE = 10.0  # for a re-run that is busy, and may never do all that an earlier one did
PROBES = Backoff(0.005, 2.0)
TOLD_AFTER = 60.0


class Wanted(NamedTuple):
    """What code asks to wait for."""

    identity: str
    name: str | None  # of a signal
    seconds: float | None
    time: float | None
    in_branch: bool
    reply: str | None = None  # the id of an ask, whose end ends the wait

    @property
    def span(self) -> float | None:
        return self.seconds if self.time is None else self.time


class _Waiter(NamedTuple):
    caller: Caller
    ended: "asyncio.Future[Wait | None]"


async def wait(run: Run, caller: Caller, wanted: Wanted) -> Wait:
    """The wait as it has ended."""
    frame = run.receive(caller)
    if run.over:
        raise Dismissed
    if wanted.name and frame.speculative:
        why = f"A branch that may lose cannot take the signal {wanted.name}. Use asyncio.wait"
        raise unsafe(why, run.id)
    waiter: Waiter = run.waiter or Waiter(run)
    run.waiter, slot = waiter, _slot(run, frame, wanted)
    frame.expected.discard(slot)
    if run.step_errors:
        run.aftermath.append((caller.strand, slot))
    waiter.entering += 1
    try:
        if slot not in run.workflow.waits.all:
            with run.needing(frame, slot):
                await _begin(run, caller, frame, slot, wanted)
        asks = await replies.read(run.store, filter(None, [wanted.reply]))
    except Error:
        frame.slots.give_back(slot)
        raise
    finally:
        waiter.entering -= 1
    with replies.watching(run.store, asks, waiter.poke):
        if ended := await waiter.add(slot, caller):
            return ended
    raise Dismissed


def _slot(run: Run, frame: Frame, wanted: Wanted) -> str:
    """Its duration is no part of a wait's identity, since code may work that out from a clock.

    But threads come in any order, so one takes an earlier wait of the same length if there is one.
    """
    identity, recorded = frame.identity(wanted.identity), run.workflow.waits.all
    number = int(frame.slots.peek(identity).rpartition(":")[2])
    while wanted.in_branch and (slot := f"{identity}:{number}") in recorded:
        if slot not in frame.slots.used and recorded[slot].span == wanted.span:
            frame.slots.used.add(slot)
            return slot
        number += 1
    return frame.slots.take(identity)


async def _begin(run: Run, caller: Caller, frame: Frame, slot: str, wanted: Wanted) -> None:
    run.require_nothing_skipped(frame, slot)
    what = wanted.name, wanted.reply
    if not wanted.in_branch and (diverged := await divergence.before_wait(run, frame, *what)):
        raise diverged
    await abandoned_work.clear(run)
    parts = run.workflow.parts
    body: on_workflow.Waits = {"slot": slot}
    if wanted.name:
        body["name"] = wanted.name
        if within := [id for part in parts.path(frame.part) if (id := parts.all[part].id)]:
            body["within"] = within
    if wanted.reply:
        body["reply"] = wanted.reply
    if frame.part:
        body["part"] = frame.part
    if wanted.in_branch:
        body["in_branch"] = True

    def decide(draft: Draft) -> None:
        run.admit(draft, caller)
        if wanted.span is not None:
            body["span"] = wanted.span
            body["until"] = wanted.span + (draft.now.latest if wanted.time is None else 0)
        draft.add(run.stream, on_workflow.WAITS("", body))

    await run.store.change([run.stream], decide)


class Waiter:
    """The waits that a run's code is in."""

    def __init__(self, run: Run) -> None:
        self.entering = 0
        self.lingers = False  # it stays in memory for what may be long
        self._run = run
        self._waiters: dict[str, _Waiter] = {}
        self._done = 0  # counts each wait as it begins, and as it ends
        self._ended_here: set[str] = set()
        self._left: list[str] = []
        self._changes = 0
        self._tending: asyncio.Task[None] | None = None

    @property
    def slots(self) -> Collection[str]:
        return self._waiters.keys()

    async def add(self, slot: str, caller: Caller) -> Wait | None:
        if self._run.over:
            return None
        waiter = self._waiters[slot] = _Waiter(caller, asyncio.Future())
        self._done += 1
        self.poke()
        caller.when_gone(functools.partial(self._leave, slot, waiter))
        return await waiter.ended

    def close(self) -> None:
        for waiter in self._waiters.values():
            settle(waiter.ended, None)
        self._waiters.clear()

    def _leave(self, slot: str, waiter: _Waiter) -> None:
        """A signal that was taken for a caller who never got it is put back."""
        settle(waiter.ended, None)
        if self._waiters.get(slot) is waiter:
            del self._waiters[slot]
        if not self._run.over:
            self._left.append(slot)
            self.poke()

    def poke(self) -> None:
        self._changes += 1
        if self._tending is None:
            self._tending = self._run.effects.tasks.spawn(self._tend())
        else:
            self._run.stream.notify()

    async def _tend(self) -> None:
        run, elapsed = self._run, self._run.store.lease.elapsed
        seen, since = None, 0.0
        try:
            while (self._waiters or self._left) and not run.over:
                if seen != (seen := self._progress()):
                    since = elapsed()
                await self._move(elapsed() - since)
        except Exception as error:
            # No wait can end now, and the code must not take that for an outcome of its own.
            if run.stop:
                run.stop(Ending("interrupted", error=error))
        finally:
            self._tending, self.lingers = None, False

    def _progress(self) -> int:
        run = self._run
        return len(run.asked) + len(run.recalled) + sum(run.skipped.values()) + self._done

    async def _move(self, stalled: float) -> None:
        run = self._run
        if self._left:
            return await self._record_left()
        changes, head = self._changes, run.stream.head
        idle = await self._is_idle()
        if run.stream.fault:
            await run.store.refresh([run.stream])
        if run.token:
            run.require_claim(run.workflow)
        if run.over or (changes, head) != (self._changes, run.stream.head):
            return None
        if slot := self._next(idle, stalled >= PATIENCE):
            return await self._end(slot)
        soonest = min(map(self._ready_at, self._waiters), default=math.inf)
        left = soonest - run.store.lease.now().earliest
        if stalled < NEAR and any(run.workflow.waits.all[slot].reply for slot in self._waiters):
            left = min(left, NEAR - stalled)  # most replies come sooner than a re-run would
        if idle and (left > NEAR or not run.token) and run.stop:
            return run.dismiss(Ending("waiting"))
        self.lingers = stalled > NEAR
        if stalled > TOLD_AFTER and left > TOLD_AFTER:
            _tell_of_memory(run.workflow.name)
        pause = PROBES.lasting(stalled)
        await run.store.changed(run.stream, min(pause, left + 0.001) if left > 0 else pause)

    def _ready_at(self, slot: str) -> float:
        waits = self._run.workflow.waits
        ask = waits.all[slot].reply
        return 0.0 if ask and replies.has_ended(self._run.store, ask) else waits.ready_at(slot)

    async def _is_idle(self) -> bool:
        """Whether the code can do nothing until a wait ends. It has a few turns first."""
        run, seen = self._run, self._progress()
        await asyncio.sleep(0)  # so that the last answer is ahead of the question
        idle = await run.is_idle([waiter.caller.strand for waiter in self._waiters.values()])
        return idle and seen == self._progress() and not (self.entering or run.pending or run.steps)

    def _next(self, idle: bool, out_of_patience: bool) -> str | None:
        run, waits = self._run, self._run.workflow.waits
        recorded = {s: after for s in self._waiters if (after := waits.all[s].after) is not None}
        if recorded:
            first = min(recorded, key=recorded.__getitem__)
            is_due = idle or out_of_patience or self._progress() >= recorded[first]
            return first if is_due or not waits.overlap else None
        caught_up, now = idle or self._progress() >= run.done_before, run.store.lease.now().earliest
        ready = [
            slot
            for slot in self._waiters
            if run.token and (caught_up or (out_of_patience and not waits.all[slot].left))
            if waits.offer(slot) or self._ready_at(slot) <= now
        ]
        return min(ready, key=self._ready_at, default=None)

    async def _end(self, slot: str) -> None:
        run, waiter = self._run, self._waiters[slot]

        def decide(draft: Draft) -> None:
            if waiter.caller.gone or run.over:
                return
            waits, body = run.own(draft).waits, on_workflow.Woke(slot=slot)
            if signal := waits.offer(slot):
                body["signal"] = signal.number
            draft.add(run.stream, on_workflow.WOKE("", body))

        if not run.workflow.waits.all[slot].ended:
            self._ended_here.add(slot)
            await run.store.change([run.stream], decide)
        if self._waiters.get(slot) is waiter and not run.over:
            del self._waiters[slot]
            self._done += 1
            settle(waiter.ended, run.workflow.waits.all[slot])

    async def _record_left(self) -> None:
        run, slots, self._left = self._run, self._left, []

        def is_news(slot: str) -> bool:
            wait = run.workflow.waits.all[slot]
            return slot in self._ended_here if wait.ended else not wait.left

        def decide(draft: Draft) -> None:
            if run.own(draft).phase == "open":
                for record in records:
                    draft.add(run.stream, record)

        records = [on_workflow.UNWAITED("", {"slot": slot}) for slot in slots if is_news(slot)]
        if records and run.token:
            await run.store.change([run.stream], decide)


@functools.cache
def _tell_of_memory(workflow: str | None) -> None:
    log.warning(
        "The workflow %s stays in memory while it waits, since it also waits for something that "
        "is not durable, such as a thread or asyncio.wait_for(). Use receive(timeout=).",
        workflow,
    )
