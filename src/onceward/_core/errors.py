"""What callers see instead of a result. Each says what happened, to what, and what to do next."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path


class Error(Exception):
    """The base of every error that Onceward raises."""

    def __init__(
        self, message: str = "", *, effect_id: str | None = None, workflow_id: str | None = None
    ) -> None:
        super().__init__(message)
        self.effect_id = effect_id
        self.workflow_id = workflow_id

    def __reduce__(self) -> str | tuple[object, ...]:
        """A kind of ours that carries more is pickled as the error of this module that it is.

        Its own arguments could not rebuild it, and a process pool hangs on such an error.
        """
        kinds = type(self).__mro__
        base = next(kind for kind in kinds if kind.__module__ == __name__)
        carries_more = any("__init__" in vars(kind) for kind in kinds[: kinds.index(base)])
        if not (carries_more and self.__module__.startswith("onceward.")):
            return super().__reduce__()
        return base, self.args, {name: getattr(self, name) for name in vars(base())}


class Refused(Error):
    """The provider will not carry this request out. Tools raise it, and callers see it.

    `stored=True` says that this is a deduplicating provider's recorded outcome for the effect id,
    so that it speaks for earlier attempts too.
    """

    def __init__(
        self, message: str = "refused", *, stored: bool = False, effect_id: str | None = None
    ) -> None:
        super().__init__(message, effect_id=effect_id)
        self.reason = str(message)
        self.stored = stored


class Uncertain(Refused):
    """The tool answered with an error of its own. Only a gateway's or an agent's ends so."""


class NotSent(Error):
    """Raised by a tool whose request never reached execution, so that it is tried again."""

    def __init__(
        self, message: str = "not sent", *, retry_after: float | timedelta | None = None
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class OwnPause(NotSent):
    """Its `retry_after` is about this request alone, and not about the tool's other calls."""


class Held(Error):
    """Work waits for proof or for a person. It has not failed: do not repeat it another way."""

    # The effect whose outcome ends the wait. A person may have to decide on another one first.
    _awaited: str | None = None

    def __init__(
        self,
        message: str = "",
        *,
        reason: str = "",
        kind: str = "unknown",
        effect_id: str | None = None,
        workflow_id: str | None = None,
    ) -> None:
        super().__init__(message, effect_id=effect_id, workflow_id=workflow_id)
        self.reason = reason
        self.kind = kind  # as in a Hold


class Conflict(Error):
    """The request contradicts what the ledger already holds. Nothing was sent for it."""


class SignalTimeout(Error, TimeoutError):
    """No signal came in time for a `receive`. Like any deadline, it aborts if it is not caught."""


class ReplyTimeout(Error, TimeoutError):
    """No reply came in time for an `ask`. It may yet be handled, so this aborts no workflow."""


class Stale(Error):
    """The write rests on a read that is out of date. Nothing was sent: read again, then write.

    For a workspace, `files` are those to mend in it, and `diff` is what others have done to them.
    """

    def __init__(
        self, message: str = "", *, effect_id: str | None = None, workflow_id: str | None = None
    ) -> None:
        super().__init__(message, effect_id=effect_id, workflow_id=workflow_id)
        self.files: tuple[Path, ...] = ()
        self.diff = ""


class Unsafe(Error):
    """The call would break what its workflow requires. Nothing was sent for it."""


@dataclass(frozen=True, slots=True)
class Residue:
    """An effect that still stands although its workflow gave up."""

    effect_id: str
    tool: str
    reason: str

    def __str__(self) -> str:
        return f"{self.tool} (effect {self.effect_id}): {self.reason}"


@dataclass(frozen=True, slots=True)
class Exposure:
    """A visible effect that was undone. Outsiders may have seen it for up to `seconds`."""

    effect_id: str
    tool: str
    seconds: float
    reactions: tuple[str, ...] = ()

    def __str__(self) -> str:
        seconds = f"up to {self.seconds:.3f} seconds"
        told = f"{self.tool} (effect {self.effect_id}) was visible for {seconds}"
        return f"{told}, and these reacted: {', '.join(self.reactions)}" if self.reactions else told


class Aborted(Error):
    """A workflow gave up, and undoing has ended.

    `residue` names what could not be undone, and `exposed` what was undone but may have been seen.
    `kind` is "deadlock" or "dependency" if other workflows were the cause, so a retry may succeed.
    """

    def __init__(
        self,
        message: str = "",
        *,
        cause: BaseException | None = None,
        residue: Sequence[Residue] = (),
        exposed: Sequence[Exposure] = (),
        kind: str | None = None,
        workflow_id: str | None = None,
    ) -> None:
        super().__init__(message, workflow_id=workflow_id)
        self.cause = cause
        self.kind = kind
        self.residue = tuple(residue)
        self.exposed = tuple(exposed)


class Invalid(Error, ValueError):
    """A declaration, an argument or an id cannot be accepted. Nothing was sent for it."""


class Unavailable(Error):
    """The ledger cannot be reached from here, so nothing more is sent until it can."""


class Misconfigured(Error):
    """The database or the key is not safe to run on. The message names the fix."""
