"""A workflow as a tool. Its row ties a key to the run, and the ledger says how that stands."""

import asyncio
from functools import partial
from typing import Any

from .._app.execute.calling import Do, Script
from .._app.workflow import Declared
from .._core.errors import Conflict, Invalid, NotSent
from .._core.records.identity import difference, workflow_stream
from .._runtime.session import Status
from . import _answers as answers
from ._answers import Answer
from ._operations import Call, Operation, Replies, log
from ._sessions import Failed, Session
from ._table import Place, Row

LOOK_AGAIN = 10.0
PATIENCE = 5.0  # for the ledger, with a transaction open

_STARTED = Answer(
    "pending", "The workflow is running. Send the call again, unchanged.", passing=True
)
_REPLACED = Answer(
    "residue",
    "The workflow gave up, and has since been run anew with other arguments. "
    "A part of the first run may stand.",
)


class Served(Operation):
    """The row is committed before the run is started, so no void can bar a key that has a run.

    While the ledger is away or not set, a new call is told to `retry`. A run that was begun with
    other arguments is `refused`. One that was retried with other arguments before its abort was
    stored here is `residue`, since a part of the first run may stand. Residue is a hold for the
    caller, and needs a person.
    """

    def __init__(self, front: Replies, name: str | None, workflow: Any) -> None:
        declared = getattr(workflow, "_declared", None)
        if not isinstance(declared, Declared) or not declared._signature.keyed:
            raise Invalid("Only a function declared with @app.workflow(key=...) can be served.")
        super().__init__(front, name or declared.name, workflow)
        self._plain, self.is_async = not self.is_async, True
        self._declared = declared
        self._app, self._signature = declared._app, declared._signature

    def run(self, session: Session, call: Call) -> Script[Answer]:
        answer = yield from super().run(session, call)
        return (yield from self._advanced(session, call.place, answer))

    def act(self, session: Session, call: Call) -> Script[Answer]:
        try:
            opening, _ = self._declared._opening((), self.values(call))
            workflow_stream(self._app.name, opening.id)
        except Invalid as error:
            return (yield from self._store(session, call, Answer("refused", str(error))))
        except Exception as error:
            raise Failed from error
        yield Do(lambda: self._require_ledger(opening.id))
        kept = {"args": opening.args, "defaulted": list(opening.defaulted)}
        row = Row("started", None, call.fingerprint, None, kept)
        yield from session.insert(call.place, row, LOOK_AGAIN)
        return _STARTED

    async def _require_ledger(self, id: str) -> None:
        """A call that is taken in cannot be voided, so its caller would be held meanwhile."""
        try:
            async with asyncio.timeout(PATIENCE):
                await self._recorded(id)
        except Exception as error:
            log.warning("%s cannot be started: %r", self.name, error)
            raise NotSent("the server cannot use the workflow's ledger") from error

    async def _recorded(self, id: str) -> Any:
        return await self._app._session().workflow(id)

    def told(self, row: Row) -> Answer:
        return _STARTED._replace(replayed=True) if row.outcome == "started" else super().told(row)

    def status(self, session: Session, place: Place) -> Script[Answer]:
        return (
            yield from self._advanced(session, place, (yield from super().status(session, place)))
        )

    def void(self, session: Session, place: Place) -> Script[Answer]:
        return (
            yield from self._advanced(session, place, (yield from super().void(session, place)))
        )

    def _advanced(self, session: Session, place: Place, answer: Answer) -> Script[Answer]:
        """Starts the run unless it exists, and stores its outcome if it has one."""
        if not (
            answer.outcome == "pending" and answer.replayed and (yield from session.lock(place))
        ):
            return answer
        row = yield from session.read(place, to_change=True)
        if row is None or row.outcome != "started":
            return answers.of_row(row) if row else answer
        kept = dict(row.kept)
        now: Answer = yield Do(lambda: self._ask(kept))
        if kept != row.kept:
            yield from session.keep(place, kept)
        if now.outcome in ("done", "refused"):
            now = now._replace(reply=now.reply or self.front.problem(now))
            yield from session.end(place, row._replace(outcome=now.outcome, reply=now.reply))
        return now

    async def _ask(self, kept: dict[str, Any]) -> Answer:
        """Adds the run's id to `kept`. Under later code, a second start could be a conflict."""
        try:
            async with asyncio.timeout(PATIENCE):
                if "id" not in kept:
                    values = self._signature.values(kept["args"], None)
                    start = partial(self.function.start, **values)  # type: ignore[attr-defined]
                    kept["id"] = await (asyncio.to_thread(start) if self._plain else start())
                status = await self._app._session().status(kept["id"])
                run = await self._recorded(kept["id"])
                if difference(run.args, kept["args"], kept["defaulted"]):
                    return _REPLACED
                return self._read(status, run.result, run.unstorable)
        except Conflict:
            # Its own message would show what another caller has asked for.
            return Answer("refused", "Other work already has this business key. Nothing was done.")
        except Exception as error:
            log.warning("The ledger did not say how %s stands: %r", self.name, error)
            return _STARTED._replace(message="The workflow's ledger is away. Send the call again.")

    def _read(self, status: Status, result: Any, unstorable: str | None) -> Answer:
        """Why it gave up or is held stays on the server, like the text of any exception."""
        name = f"The workflow {status.id}"
        if status.state == "committed":
            try:
                if unstorable:
                    raise Invalid(unstorable)
                return Answer("done", reply=self.render(self._signature.result.restore(result)))
            except Exception:
                log.exception("The result of %s cannot be sent.", status.id)
                return Answer("done", f"{name} committed, but its result cannot be sent.")
        if status.state == "aborted":
            return Answer(
                "refused", f"{name} gave up{_reason(status)}. Nothing that it alone did stands."
            )
        if status.state == "residue":
            left = ", ".join(item.tool for item in status.residue)
            return Answer("residue", f"{name} gave up{_reason(status)}. These still stand: {left}.")
        if status.state == "held":
            return Answer("held", f"{name} waits for proof or for a person. It has not failed.")
        return _STARTED


def _reason(status: Status) -> str:
    kind, _, words = (status.cause or "").partition(": ")
    return f" ({words.removesuffix('.')})" if kind == "Refused" else ""
