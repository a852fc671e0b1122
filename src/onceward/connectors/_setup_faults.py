"""What follows when a request fails for a fault of the set-up, such as an expired key."""

from .. import NotSent, Refused, current
from .._core.errors import OwnPause

PAUSE = 1.0


def not_carried_out(why: str) -> Refused | NotSent:
    """Tries the request again, unless a caller outside any workflow is there to be told.

    Such a fault passes, and is no answer to the request. As a refusal it would end an undo, a
    confirm or a cancel, or have a workflow undo its other effects.
    """
    return Refused(why) if current()._is_lone else OwnPause(why, retry_after=PAUSE)
