"""`app.send`: at once, in a transaction, or with a workflow's commit."""

import uuid
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from .._core.errors import Conflict, Error, Invalid, Unavailable
from .._core.messaging import message as rules
from .._core.messaging.message import Letter
from .._core.records.identity import normal_text, same
from .._runtime.ports import Call, Caller
from .._runtime.worker import Worker
from .._runtime.workflow import staging
from . import tenants, within
from .execute.calling import Ask, Script
from .scope import InWorkflow, handling_of, scope, workflow_of
from .step import recorded
from .transaction import require_connection, through
from .values.codec import Codec

if TYPE_CHECKING:
    from .._ledger.postgres import Execute
    from .app import App

_KEY = Codec("A message's key", str, rules.LONGEST_KEY * 8)


class _Sender(Caller):
    def turn_away(self, why: str) -> Error:
        super().turn_away(why)
        return Unavailable(
            f"{why.removesuffix('.')}. The message may yet be recorded. A repeat under the same "
            "key is safe either way."
        )


def send(
    app: "App", destination: str, payload: Any, key: Any, ordered: bool, tx: Any, is_async: bool
) -> Script[str]:
    what = "send()" if is_async else "send_sync()"
    destination = rules.checked_destination(destination)
    own_key = within.next_key(f"message:{destination}") if key is None else rules.checked_key(key)
    letter = Letter(
        app.name,
        destination,
        own_key or uuid.uuid4().hex,
        app._payloads.store(payload),
        bool(ordered),
    )
    if key is not None:
        letter = yield from _under_its_key(app, letter)

    def in_transaction(_: Worker, execute: "Execute") -> Awaitable[str]:
        return host.bus.send(letter, None, host.within(execute))

    if handling := handling_of(app, what, is_async, tx):
        host = handling.host
        return (yield from handling.join(in_transaction))
    if inside := workflow_of(app, what):
        if tx is not None:
            raise Invalid(f"In a workflow, {what} goes out with the commit, so it takes no tx.")
        return (yield from _stage(inside, letter, keyed=key is not None))
    host = app._host()
    if tx is None:
        id: str = yield Ask(host, lambda _: host.bus.send(letter), _Sender())
        return id
    require_connection(tx, is_async, what)
    return (yield from through(host, tx, in_transaction))


def _under_its_key(app: "App", letter: Letter) -> Script[Letter]:
    """With its key in the normal form and behind its tenant, unless it was sent as it is."""
    tenant, key = tenants.ambient.get(), normal_text(letter.key)
    key = rules.checked_key(f"{tenants.escaped(tenant)}:{key}") if tenant else key
    if key == letter.key:
        return letter
    host, inside = app._host(), scope.get()

    async def choose(worker: Worker) -> Letter:
        from .._bus import staged

        items = inside.run.workflow.staged.values() if isinstance(inside, InWorkflow) else ()
        if not tenant and staged.request(letter).key in (item.request.key for item in items):
            return letter
        stream = host.bus.message(letter.id(host.ledger.id))
        await worker.store.refresh([stream])
        if stream.head.log_id and not tenant:
            return letter
        if stream.head.log_id and same(stream.state.letter.payload, letter.payload):
            raise Conflict(
                f"The message {stream.state.id} has this key and payload and no tenant, so it may "
                f"be this very one. Nothing was sent. If it is not {tenant}'s, use another key."
            )
        return letter._replace(key=key)

    chosen: Letter = yield Ask(host, choose)
    return chosen


def _stage(inside: InWorkflow, letter: Letter, keyed: bool) -> Script[str]:
    from .._bus import staged

    def new_key(_: str) -> Script[str]:
        yield from ()
        return letter.key

    if not keyed:
        args = {"destination": letter.destination, "payload": letter.payload}
        key = yield from recorded(inside, "message", args, (), _KEY, new_key, is_read=False)
        letter = letter._replace(key=key)
    call, host = Call(staged.request(letter), None), inside.host
    call.frame = inside.frame

    async def stage(worker: Worker) -> str:
        stream = host.bus.message(id := letter.id(host.ledger.id))
        await worker.store.refresh([stream])
        if stream.head.log_id:
            rules.require_same(stream.state, letter)
        await staging.stage(inside.run, call)
        return id

    id: str = yield Ask(host, stage, call)
    return id
