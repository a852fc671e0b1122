"""`app.send`: at once, in a transaction, or with a workflow's commit."""

import uuid
from typing import Any

from .._bus import built_in
from .._bus.session import BusSession
from .._core.errors import Invalid
from .._core.messaging import message as rules
from .._core.messaging.message import Letter
from .._core.messaging.producer import sender_of
from .._core.records.identity import normal_text
from .._runtime.ports import Call
from . import tenants, within
from .execute.calling import Script
from .execute.django_hooks import PASS_TX, require_no_atomic
from .inbox import handling_of
from .owner import Owner
from .scope import InWorkflow, scope, workflow_of
from .step import recorded
from .transaction import require_connection, through
from .values.codec import Codec

_KEY = Codec("A message's key", str, rules.LONGEST_KEY * 8)


def send(
    app: Owner, destination: str, payload: Any, key: Any, ordered: bool, tx: Any, is_async: bool
) -> Script[str]:
    what = "send()" if is_async else "send_sync()"
    destination = rules.checked_destination(destination)
    own_key = within.next_key(f"message:{destination}") if key is None else rules.checked_key(key)
    letter = Letter(
        sender_of(app.name),
        destination,
        own_key or uuid.uuid4().hex,
        app._payloads.store(payload),
        bool(ordered),
    )
    if key is not None:
        letter = yield from under_its_key(app, letter)
    if handling := handling_of(app, what, is_async, tx):
        return (yield from handling.join(BusSession(handling.host).sending(letter)))
    if inside := workflow_of(app, what):
        if tx is not None:
            raise Invalid(f"In a workflow, {what} goes out with the commit, so it takes no tx.")
        return (yield from _stage(inside, letter, keyed=key is not None))
    bus = BusSession(app._host())
    if tx is None:
        require_no_atomic(what, PASS_TX)
        id: str = yield bus.send(letter)
        return id
    require_connection(tx, is_async, what)
    return (yield from through(tx, bus.sending(letter)))


def under_its_key(app: Owner, letter: Letter) -> Script[Letter]:
    """With its key in the normal form and behind its tenant, unless it was sent as it is."""
    tenant, key = tenants.ambient.get(), normal_text(letter.key)
    key = rules.checked_key(f"{tenants.escaped(tenant)}:{key}") if tenant else key
    if key == letter.key:
        return letter
    inside = scope.get()
    as_it_is = built_in.message_request(letter).key
    if (
        isinstance(inside, InWorkflow)
        and not tenant
        and (yield inside.session.has_staged(as_it_is))
    ):
        return letter
    chosen: Letter = yield BusSession(app._host()).rekeyed(letter, key, tenant)
    return chosen


def recorded_key(inside: InWorkflow, letter: Letter) -> Script[str]:
    """The key that was made up for it, or the one that an earlier run made up."""

    def new_key(_: str) -> Script[str]:
        yield from ()
        return letter.key

    args = {"destination": letter.destination, "payload": letter.payload}
    args |= {"asks": True} if letter.asks else {}
    key: str = yield from recorded(inside, "message", args, (), _KEY, new_key, is_read=False)
    return key


def _stage(inside: InWorkflow, letter: Letter, keyed: bool) -> Script[str]:
    if not keyed:
        letter = letter._replace(key=(yield from recorded_key(inside, letter)))
    call = Call(built_in.message_request(letter), None)
    call.frame = inside.frame
    id: str = yield inside.session.stage_message(call, letter)
    return id
