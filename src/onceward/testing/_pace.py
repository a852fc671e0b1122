"""How far a trial's clock moves on when nothing is in flight, and when the trial is at rest."""

import math
import time

from .._runtime.effect.backlog import POLL
from .._runtime.effect.gate import LONGEST_PAUSE
from .._runtime.workflow.waits import NEAR
from ._database import Survey
from ._faults import Plot

MARGIN = 0.02  # past a due time, since a worker knows the database's clock only within bounds
STALLED = 1.0  # real seconds with no call or record, after which the runtime's timers are hurried
CREEP, FASTEST_CREEP = 0.05, 60.0  # it gathers speed, to get through a long wait for other work
TURN_TAKEN = LONGEST_PAUSE + 4 * POLL  # by when a worker has found a turn that is free


class Pace:
    def __init__(self, plot: Plot) -> None:
        self._plot = plot
        self._progress: object = None
        self._progressed = 0.0  # in real time
        self._creep = CREEP
        self._asking_since: float | None = None  # for a turn, by the ledger's clock

    def step(
        self, survey: Survey, busy: bool, timers: list[float], turns: list[float] | None
    ) -> float | None:
        """The seconds to skip, or None at rest. No skip goes past a timer.

        `turns` are the times at which a limit may have room again, if a call waits for that.
        """
        now, horizon = survey.now, self._plot.horizon
        if self._progress != (progress := (self._plot.last_call, survey.records)):
            self._progress, self._progressed = progress, time.monotonic()
            self._creep, self._asking_since = CREEP, None
        waited = horizon.waited(now)
        to_timer = _soonest(timers, now)
        to_due = max(_soonest(survey.due_times, now), horizon.stride(waited))
        if not busy and horizon.is_behind(waited) and survey.has_hold:
            to_due = math.inf

        if turns is None or self._asking_since is None:
            self._asking_since = now
        if turns is not None:
            to_turn = _soonest(turns, now)
            if now < self._asking_since + TURN_TAKEN or to_turn == math.inf:
                to_turn = POLL
            else:
                self._asking_since = None
            to_due = min(to_due, to_turn)

        if to_due < to_timer:
            return to_due + MARGIN
        if to_timer == math.inf and not busy:
            return None
        if not busy or to_timer <= NEAR:
            horizon.restart()
            return to_timer + MARGIN
        # Code that is in memory may be about to begin an earlier timer, or to cancel this one.
        if time.monotonic() - self._progressed <= STALLED:
            return 0
        step = min(self._creep, to_timer + MARGIN, math.inf if timers else FASTEST_CREEP)
        self._creep = step * 1.1
        return step


def _soonest(times: list[float], now: float) -> float:
    return min((at - now for at in times if at > now), default=math.inf)
