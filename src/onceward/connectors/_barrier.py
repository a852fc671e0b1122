"""The kit's barrier, reached with no server between, and its answers as a tool gives them."""

import asyncio
import contextlib
import logging
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import psycopg

from .. import ABSENT, PENDING, Misconfigured, NotSent, Refused, Unavailable, current
from .._app.execute.calling import Do, Script
from .._app.replies import Found
from .._app.values.codec import Codec
from .._core.effect.contract import LONGEST
from .._core.records.identity import shorten
from .._core.records.types import Json
from .._core.workflow.failures import nature
from ..kit import _schema
from ..kit._answers import Answer
from ..kit._operations import Call, Operation
from ..kit._sessions import (
    Contended,
    Failed,
    Session,
    Sessions,
    Unconfirmed,
    _comes_of,
    _cut_off_after,
    is_passing,
)
from ..kit._table import Place
from ._setup_faults import not_carried_out

log = logging.getLogger("onceward")

GRACE = 2.0  # for the barrier's own statements and the COMMIT, beyond a function's timeout
QUEUE = 5.0  # the longest wait for a connection's turn
_SPARE = 2  # connections for voids, which must not queue behind writes
# The SQLSTATEs with which a database says no: to a value, by a constraint or a view's check, or by
# a RAISE. Others, such as that of a missing column or grant, tell of a bug or a deploy.
_DECLINED = ("22", "23", "44", "P0")


class Database:
    """It runs in its caller's thread or loop, whichever that is, and prunes nothing."""

    def __init__(self, url: str, timeout: float, connections: int) -> None:
        self._url = url
        self._timeout = timeout
        self._sessions = {kind: Sessions(url, kind, timeout, LONGEST) for kind in (True, False)}
        self.turns = threading.Semaphore(connections)
        self.spare = threading.Semaphore(_SPARE)
        self._migrated = False

    def migrate(self, grant_to: str | None = None) -> None:
        try:
            _schema.migrate(self._url, grant_to)
        except Misconfigured as error:
            raise Misconfigured(str(error).replace("Barrier(name, ", "Postgres(app, ")) from error
        self._migrated = True

    def close(self) -> None:
        for sessions in self._sessions.values():
            sessions.close()

    def transact(
        self, is_async: bool, turns: threading.Semaphore, work: Callable[[Session], Script[Answer]]
    ) -> Script[Answer]:
        give_up, sleep = time.monotonic() + QUEUE, asyncio.sleep if is_async else time.sleep
        while not turns.acquire(blocking=False):  # callers come from any thread or loop
            if time.monotonic() > give_up:
                raise NotSent("all of the connector's connections are in use")
            yield Do(lambda: sleep(0.01))
        try:
            if not self._migrated:
                yield Do(partial(asyncio.to_thread, self.migrate) if is_async else self.migrate)
            with contextlib.ExitStack() as stack:

                def bounded(session: Session) -> Script[Answer]:
                    # A COMMIT that is never answered would keep its turn for good.
                    stack.enter_context(_cut_off_after(self._timeout + GRACE, session.tx))
                    return (yield from work(session))

                return (yield from self._sessions[is_async]._script(bounded))
        except Unconfirmed as error:
            raise ConnectionError("The database did not confirm the commit") from error
        except Contended:
            raise NotSent("it gave way to another transaction") from None
        except (Unavailable, Misconfigured, psycopg.Error) as error:
            raise NotSent(shorten(" ".join(str(error).split()), 400)) from None
        finally:
            turns.release()


class _AsItIs:
    """All that an operation asks of its protocol when nothing is served."""

    def lasting(self, reply: Json) -> Json:
        return reply


class Write(Operation):
    """One function behind the barrier, whose key is the effect id."""

    def __init__(
        self, database: Database, tool: str, function: Callable[..., Any], result: Codec
    ) -> None:
        super().__init__(cast(Any, _AsItIs()), "write", function)
        self._database = database
        self._tool = tool
        self._result = result

    def send(self, handler: Callable[[Any], Any]) -> Script[Any]:
        transact = partial(self._database.transact, self.is_async, self._database.turns)
        # It has no arguments to compare: the ledger has tied them to the effect id.
        call = Call(self._place(), {}, handler)
        try:
            answer = yield from transact(partial(self.run, call=call))
        except Failed as failed:
            refusal = Answer("refused", reply={"reason": self._reason(failed.__cause__)})
            answer = yield from transact(partial(self.record, call=call, refusal=refusal))
        if answer.outcome == "running":
            raise NotSent("an earlier attempt's transaction is still open")
        return self._read(answer)

    def bar(self) -> Script[Any]:
        work = partial(self.void, place=self._place())
        answer = yield from self._database.transact(self.is_async, self._database.spare, work)
        finding = {"voided": ABSENT, "running": PENDING}.get(answer.outcome)
        return finding or Found(self._read(answer))

    def act(self, session: Session, call: Call) -> Script[Answer]:
        # A result that the ledger could not keep fails here, while it can still be rolled back.
        reply = yield from session.handle(call.context, lambda v: {"result": self._result.store(v)})
        return (yield from self._store(session, call, Answer("done", reply=reply)))

    def _place(self) -> Place:
        """By the id alone: an undo keeps its id when it is renamed. No barrier has this name."""
        return Place("(connector)", "connector", "", "", current().effect_id)

    def _read(self, answer: Answer) -> Any:
        if answer.outcome == "done":
            return self._result.restore(answer.reply["result"])
        if answer.outcome == "refused" and answer.reply:
            raise Refused(answer.reply["reason"], stored=True)
        raise LookupError(answer.message)

    def _reason(self, error: BaseException | None) -> str:
        if isinstance(error, Refused):
            return shorten(error.reason, 2000)
        # The primary message, since the detail quotes rows that may be somebody else's.
        words = isinstance(error, psycopg.Error) and error.diag.message_primary
        why = shorten(f"{type(error).__name__}: {words or error}", 400)
        if is_passing(error):
            raise NotSent(why)
        # Its message may quote a secret argument, which only the runtime can take out.
        where = "".join(traceback.format_tb(error.__traceback__)) if error else ""
        log.error("%s was rolled back after %s.\n%s", self._tool, type(error).__name__, where)
        why = f"It was rolled back after {why}"
        is_answer = error and (_comes_of(error, _DECLINED) or nature(error) == "deliberate")
        if not is_answer and isinstance(fault := not_carried_out(why), NotSent):
            raise fault
        return why
