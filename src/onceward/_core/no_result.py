"""Ways for a call to end with no result. They mean the same here and at a remote producer."""

import enum

from .contract import seconds
from .errors import Invalid, NotSent, Refused
from .evidence import Reply
from .identity import shorten


class NoResult(enum.Enum):
    """An answer that is not a result."""

    ABSENT = "absent"
    PENDING = "pending"
    PARTIAL = "partial"

    def __repr__(self) -> str:
        return f"onceward.{self.name}"


def of_error(error: BaseException) -> Reply:
    try:
        text = shorten(str(error), 500)
    except Exception:
        text = "its message cannot be shown"
    # A refusal with an effect id is that of another tool, which this one called on its way.
    if isinstance(error, Refused) and error.effect_id is None:
        return Reply("refused", text, stored=error.stored is True)
    if isinstance(error, NotSent):
        try:
            return Reply(
                "not_sent", text, retry_after=seconds("retry_after", error.retry_after or 0)
            )
        except Invalid:
            return Reply("not_sent", text)
    return Reply("unknown", f"{type(error).__name__}: {text}".removesuffix(": "))
