"""The releases that follow one another in a commit while nothing else happens.

`next_move` looks over the whole workflow, so asking it before each of n releases would take n * n
steps. A release that is simply confirmed changes none of its clauses, except that the next effect
is due. A streak says for how long that holds. In any other case `next_move` decides.
"""

import itertools
import math
from collections import deque

from ..effect.contract import Contract
from ..effect.state import Effect
from ..records.types import Now
from . import outstanding, release
from .moves import Release
from .outlook import Outlook
from .view import View


class Streak:
    """Begins where `next_move` has given a release, and before that is made.

    It goes by the other effects as they were then, so its driver ends it if one of them changes.
    """

    def __init__(self, view: View, outlook: Outlook) -> None:
        workflow, due = view.workflow, outstanding.unreleased(view)
        groups = itertools.groupby(
            due, lambda slot: (slot in workflow.staged, _place(due[slot].request.contract))
        )
        (_, self._place), (_, *rest) = next(groups)
        # A circle's members take turns, each by what the others have done.
        self._rest = deque(() if outlook.partners else (Release(slot, due[slot]) for slot in rest))
        self._view = view
        self._until = math.inf  # when time alone may change what `next_move` says
        for slot, reservation in outstanding.reservations(view).items():
            if slot in due:
                self._mind(reservation)
        for slot in due.keys() & workflow.asks.keys():
            if approval := view.effect(workflow.asks[slot].effect_id).approval:
                self._until = min(self._until, approval.until)

    @property
    def has_more(self) -> bool:
        return bool(self._rest)

    def after(self, released: Effect, now: Now) -> Release | None:
        """What `next_move` would give once the latest release has come to this, or None."""
        if released.state != "confirmed" or _place(released.contract) != self._place:
            return None
        if released.contract.confirm:
            self._mind(released)
        if not self._rest or self._until <= now.latest:
            return None
        move = self._rest.popleft()
        return move if outstanding.is_due(self._view, move.slot) else None

    def _mind(self, reservation: Effect) -> None:
        ends = release.expires(reservation, release.LAST_PART)
        self._until = min(self._until, -math.inf if reservation.unstorable else ends)


def _place(contract: Contract) -> tuple[int, bool]:
    """Where this changes, confirms can come between, or the point of no return."""
    return release.rank(contract), bool(contract.undo)
