"""`app.sleep`, `app.receive`, `app.result` and `app.version`."""

import asyncio
import math
import sys
from datetime import datetime, timedelta
from typing import Any

from .._core.effect.contract import LONGEST, seconds
from .._core.errors import Invalid, SignalTimeout
from .._core.records.identity import checked_name, digest, plain, workflow_stream
from .._core.records.types import Json
from .._core.workflow import outcome
from .._core.workflow.waits import Wait
from .._runtime.ports import Caller
from .._runtime.session import Wanted
from . import tenants
from .declare.tool_types import Duration
from .execute.calling import Script
from .execute.django_hooks import CALL_AFTER, require_no_atomic
from .owner import Owner
from .results import value_of
from .scope import InWorkflow, require_inside, strand, workflow_of
from .step import recorded
from .values.codec import Codec

When = float | timedelta | datetime


def moment(what: str, when: When) -> tuple[float | None, float | None]:
    """The seconds from now, or else the time. One that is past is no error."""
    if isinstance(when, datetime):
        if when.utcoffset() is None:
            raise Invalid(f"{what} needs a time with a zone, such as datetime.now(UTC).")
        return None, min(max(when.timestamp(), 0.0), 2 * LONGEST)
    value = when.total_seconds() if isinstance(when, timedelta) else when
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise Invalid(f"{what} takes seconds, a timedelta or a datetime, not {when!r}.")
    return seconds(what, max(value, 0)), None


def sleep(app: Owner, when: When, is_async: bool) -> Script[None]:
    what = "sleep()" if is_async else "sleep_sync()"
    yield from _wait(_in_function(app, what, is_async), None, *moment(what, when))


def receive(app: Owner, name: str, timeout: When | None, is_async: bool) -> Script[Any]:
    inside = _in_function(app, "receive()" if is_async else "receive_sync()", is_async)
    limit = (None, None) if timeout is None else moment("timeout", timeout)
    wait = yield from _wait(inside, checked_name("a signal", name), *limit)
    if wait.signal is None:
        id = inside.session.id
        raise SignalTimeout(f"No signal {name} came to {id} in time.", workflow_id=id)
    if inside.session.is_let_go(slot := f"signal:{wait.signal.number}"):
        return plain(wait.signal.payload)
    try:
        return app._signals.restore(wait.signal.payload)
    except Invalid as lost:
        why = str(lost)
    yield inside.session.reject_signal(inside.caller(), slot, name, why)


def for_reply(inside: InWorkflow, id: str, limit: float | None) -> Script[None]:
    """Waits in a workflow function until the ask has ended, or for so long."""
    yield from _wait(inside, None, limit, None, id)


def _in_function(app: Owner, what: str, is_async: bool) -> InWorkflow:
    inside = require_inside(app, what)
    if not inside.session.is_function:
        raise Invalid(
            f"{what} works only in a workflow function. No worker could go on with a block or an "
            "activity once the wait is over."
        )
    require_no_loop(what, is_async)
    return inside


def require_no_loop(what: str, is_async: bool) -> None:
    if not is_async and asyncio._get_running_loop():
        raise Invalid(f"{what} would block this event loop. Await {what.replace('_sync', '')}.")


def _wait(
    inside: InWorkflow,
    name: str | None,
    after: float | None,
    time: float | None,
    reply: str | None = None,
) -> Script[Wait]:
    caller = inside.caller()
    is_apart = inside.strand is not strand()  # and no call has named its branch yet
    identity = digest(inside.branch, "wait", "apart" * is_apart, name or reply or "")
    if _has_anyio_deadline():
        caller.strand = None  # so that it never counts as idle
    wanted = Wanted(identity, name, after, time, is_apart or bool(inside.branch), reply)
    wait: Wait = yield inside.session.wait(caller, wanted)
    return wait


def _has_anyio_deadline() -> bool:
    anyio = sys.modules.get("anyio")
    return bool(anyio and asyncio._get_running_loop()) and (
        sys.modules["anyio"].current_effective_deadline() < math.inf
    )


def result(app: Owner, id: str, timeout: Duration | None, is_async: bool) -> Script[Any]:
    what = "result()" if is_async else "result_sync()"
    workflow_stream(app.name, id)
    tenants.require_own(id)
    require_no_atomic(what, CALL_AFTER)
    if inside := workflow_of(app, what):
        if timeout is not None:
            raise Invalid(f"In a workflow, {what} takes no timeout.")

        def look(_: str) -> Script[Json]:
            return (yield inside.session.end_of(inside.caller(), id))

        step = f"result:{id}"
        end = yield from recorded(inside, step, {}, (), app._signals, look, is_read=False)
    else:
        limit = math.inf if timeout is None else seconds("timeout", timeout)
        end = yield app._session().end_within(Caller(), id, limit)
    declared = app._workflows.get(end["name"])
    codec = declared.result if declared else Codec("The result", Any, app._max_bytes, False)
    return value_of(outcome.of_end(id, end, typed=declared is not None), codec, id)


def version(app: Owner) -> int:
    inside = require_inside(app, "version()")
    return inside.session.version(inside.frame)
