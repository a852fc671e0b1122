"""What holds a workflow although nobody has decided anything: a bug, a deploy or a failure."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..records.types import Json

STALE = "stale"  # a workspace conflicts with its folder
KINDS = ("bug", "failing", "diverged", "crashed", STALE)
TOPIC = "mishap"  # in the index, of the holds that new code may end
CRASHES = 3  # so many workers lost in a row are taken to be the work's own doing


def is_deadly(code: str, losses: Sequence[str]) -> bool:
    """Whether a version gets no more tries. `losses` has the version at each death in a row.

    One early death is not held against it, since that may have been a deploy's. Otherwise a
    rollback would end no hold.
    """
    return len(losses) >= CRASHES and (losses.count(code) > 1 or code in losses[CRASHES:])


class Mishap(NamedTuple):
    kind: str
    reason: str
    then: str = ""  # what an operator's word to go on will cause
    slots: tuple[str, ...] = ()  # what that word releases a re-run from asking for again
    renamed: Mapping[str, str] = {}  # and the earlier tool that it lets a tool stand for
    traceback: str = ""
    since: float = 0.0

    @staticmethod
    def read(stored: dict[str, Json], since: float) -> "Mishap":
        return Mishap(**stored)._replace(slots=tuple(stored.get("slots", ())), since=since)

    @property
    def stored(self) -> dict[str, Json]:
        return {name: value for name, value in self._asdict().items() if value}
