"""`app.ask`: a message that is sent at once, and the wait for its reply."""

import math
import threading
import uuid
from typing import Any
from weakref import WeakKeyDictionary

from .._bus import built_in
from .._bus.session import BusSession
from .._core.effect.contract import seconds
from .._core.errors import Conflict, Error, Invalid, Refused, Unavailable
from .._core.messaging import message as rules
from .._core.messaging.message import Letter
from .._core.messaging.producer import sender_of
from .._core.records.identity import canonical, digest, spelt_out
from .._core.workflow.failures import Unusable
from .._runtime.ports import Caller
from . import sending, tenants, waiting, within
from .declare.tool_types import Duration
from .execute.calling import Script
from .execute.django_hooks import CALL_AFTER, require_no_atomic
from .owner import Owner
from .scope import InHandler, InWorkflow, require_inside, scope_for, workflow_of
from .signalling import effect_of
from .step import recorded
from .values.codec import Codec

PATIENCE = 60.0  # for a database that is away

_REPLY = Codec("The reply", Any, 64 << 20)  # its handler's app has set the limit
_ENDINGS = (Refused, Unusable, Conflict)


class _Unanswered:
    """The made-up keys of asks whose caller got no outcome. The same ask again takes one over.

    A workflow's are those of its run and a tool's those of its attempt, so that the next one finds
    what the first found.
    """

    def __init__(self) -> None:
        self._keys: WeakKeyDictionary[object, dict[str, list[str]]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def add(self, owner: object, identity: str, key: str) -> None:
        with self._lock:
            self._keys.setdefault(owner, {}).setdefault(identity, []).append(key)

    def take(self, owner: object, identity: str) -> str | None:
        with self._lock:
            if not (keys := self._keys.get(owner, {}).get(identity)):
                return None
            if len(keys) == 1:
                del self._keys[owner][identity]
            return keys.pop(0)


_unanswered = _Unanswered()


class _Asker(Caller):
    def __init__(self, id: str, limit: float) -> None:
        self._id, self.patience = id, min(limit, PATIENCE)

    def turn_away(self, why: str) -> Error:
        super().turn_away(why)
        return Unavailable(
            f"{why.removesuffix('.')}. The ask {self._id} is sent, and its outcome is unknown. To "
            "go on waiting, make the same ask again.",
            effect_id=self._id,
        )


def ask(
    app: Owner, destination: str, payload: Any, key: Any, timeout: Duration | None, is_async: bool
) -> Script[Any]:
    what = "ask()" if is_async else "ask_sync()"
    destination = rules.checked_destination(destination)
    limit = None if timeout is None else seconds("timeout", timeout)
    if isinstance(scope_for(what), InHandler):
        raise Invalid(
            f"{what} was called inside a handler, whose messages go out only once it has "
            "returned. Start a workflow that asks, with .start()."
        )
    require_no_atomic(what, CALL_AFTER)
    waiting.require_no_loop(what, is_async)
    inside = workflow_of(app, what)
    letter = Letter(sender_of(app.name), destination, "", app._payloads.store(payload), asks=True)
    if key is not None:
        return (yield from _ask(app, what, letter._replace(key=rules.checked_key(key)), limit))

    owner, branch = (inside.session, inside.branch) if inside else (within.numbering() or app, "")
    identity = digest(branch, tenants.ambient.get() or "", destination, canonical(letter.payload))
    if (key := _unanswered.take(owner, identity)) is None:
        letter = letter._replace(key=within.next_key(f"ask:{destination}") or uuid.uuid4().hex)
        key = (yield from sending.recorded_key(inside, letter)) if inside else letter.key
    try:
        return (yield from _ask(app, what, letter._replace(key=key), limit))
    except (GeneratorExit, *_ENDINGS):
        raise
    except BaseException:
        _unanswered.add(owner, identity, key)
        raise


def _ask(app: Owner, what: str, letter: Letter, limit: float | None) -> Script[Any]:
    letter = yield from sending.under_its_key(app, letter)
    if inside := workflow_of(app, what):
        return (yield from _in_workflow(app, what, inside, letter, limit))
    id = yield BusSession(app._host()).send(letter)
    span = math.inf if limit is None else limit
    return (yield app._session().reply(_Asker(id, span), id, span))


def _in_workflow(
    app: Owner, what: str, inside: InWorkflow, letter: Letter, limit: float | None
) -> Script[Any]:
    """An effect, a wait and a step. A timeout is a passing failure of that step.

    So a re-run meets one that was caught again, and one that was not holds the workflow, which
    then looks again until the reply is there.
    """
    session, span = inside.session, math.inf if limit is None else limit
    id = yield session.vet_message(letter)
    if session.is_function:
        letter = letter._replace(waiter=spelt_out(app.name, session.id))
    yield effect_of(inside, built_in.message_request(letter))
    inside = require_inside(app, what)  # that call may have named its branch
    if session.is_function:
        yield from waiting.for_reply(inside, id, limit)
        span = 0.0

    def look(_: str) -> Script[Any]:
        return (yield session.reply(inside.caller(), id, span))

    step = f"reply:{letter.destination}"
    return (yield from recorded(inside, step, {"id": id}, (), _REPLY, look, is_read=False))
