"""A workflow written as a block, for code that cannot be run again."""

from contextvars import Token
from types import TracebackType
from typing import Any, Self

from .._core.errors import Error, Held, Invalid, Unavailable
from .._core.workflow.opening import Opening
from .._core.workflow.outcome import Ending
from .._ops.monitoring import spans
from .._runtime.ports import Caller
from . import checks
from .execute.calling import Script, play, play_async
from .execute.django_hooks import require_no_atomic
from .owner import Owner
from .scope import InWorkflow, require_outside, restore, scope, strand


class Block:
    """What `App.begin` returns. Leaving it commits, or aborts on an exception."""

    def __init__(self, app: Owner, opening: Opening, vetoes: list[checks.Check]) -> None:
        self.id = opening.id
        self._app = app
        self._opening = opening
        self._checks = vetoes
        self._entered: tuple[InWorkflow, Token[Any]] | None = None
        self._suspend = False
        self._span: spans.Span | None = None

    def suspend(self) -> None:
        """Has the end of the block leave the workflow open, for a later turn to enter by id."""
        if self._entered is None:
            raise Invalid(f"suspend() works only inside the block of {self.id}.")
        self._suspend = True

    def _enter(self) -> Script[Self]:
        require_outside(self.id)
        require_no_atomic("begin()")
        session = yield self._app._session().begin(Caller(), self._opening)
        inside = InWorkflow(self._app, session, strand())
        self._entered, self._suspend = (inside, scope.set(inside)), False
        self._span = spans.of_workflow(self._app.name, None, self.id)
        return self

    def _exit(self, error: BaseException | None, is_async: bool) -> Script[None]:
        script, span, self._span = self._leave(error, is_async), self._span, None
        outcome = "suspended" if self._suspend else "returned"
        return span.around(script, outcome, error) if span else script

    def _leave(self, error: BaseException | None, is_async: bool) -> Script[None]:
        if self._entered is None:
            raise Invalid(f"The block of {self.id} was left without having been entered.")
        (inside, token), self._entered = self._entered, None
        restore(token)
        how = "raised" if error else "suspended" if self._suspend else "returned"
        ending = Ending(how, error=error)
        try:
            if how == "returned":
                yield from checks.run(self._app, inside, self._checks, is_async)
        except BaseException as veto:
            ending = Ending("raised", error=veto)
        leave = inside.session.end(Caller(), ending)
        if ending.error is not None and not isinstance(ending.error, Exception):
            leave.tell()  # whoever cancels or interrupts does not want to wait
            if error is None:
                raise ending.error
            return
        try:
            yield leave
        except Error as outcome:
            if error is None:
                raise
            unfinished = isinstance(outcome, Held | Unavailable) and not isinstance(error, Held)
            if outcome is not error and (unfinished or getattr(outcome, "residue", None)):
                error.add_note(str(outcome))

    async def __aenter__(self) -> Self:
        return await play_async(self._enter())

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await play_async(self._exit(error, True))

    def __enter__(self) -> Self:
        return play(self._enter())

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        play(self._exit(error, False))
