"""`app.signal`: at once, in a transaction, or as an effect of a workflow."""

import uuid
from typing import Any

from .._bus import built_in
from .._bus.session import BusSession
from .._core.errors import Invalid
from .._core.messaging.message import checked_key
from .._core.records.identity import Request, checked_name, normal_text, workflow_stream
from .._core.workflow.outcome import Answer
from .._core.workflow.signals import Sending
from .._runtime.ports import Call
from .._runtime.session import Command
from . import slots, tenants, within
from .execute.calling import Script
from .execute.django_hooks import CALL_AFTER, PASS_TX, require_no_atomic
from .inbox import handling_of
from .owner import Owner
from .scope import InWorkflow, strand, workflow_of
from .transaction import require_connection, through


def signal(
    app: Owner, id: str, name: str, payload: Any, key: Any, tx: Any, is_async: bool
) -> Script[None]:
    what = "signal()" if is_async else "signal_sync()"
    workflow_stream(app.name, id)
    name = checked_name("a signal", name)
    own_key = within.next_key(f"signal:{name}") if key is None else normal_text(checked_key(key))
    stored = app._signals.store(payload)
    sending = Sending(id, name, own_key or uuid.uuid4().hex, stored, app.name, _doubt(app, id))
    if handling := handling_of(app, what, is_async, tx):
        yield from handling.join(BusSession(handling.host).signalling(sending))
    elif inside := workflow_of(app, what):
        if tx is not None:
            raise Invalid(f"In a workflow, {what} is one of its effects, so it takes no tx.")
        require_no_atomic(what, CALL_AFTER)
        yield effect_of(inside, built_in.signal_request(sending, keyed=key is not None))
    elif tx is None:
        require_no_atomic(what, PASS_TX)
        yield BusSession(app._host()).signal(sending)
    else:
        require_connection(tx, is_async, what)
        yield from through(tx, BusSession(app._host()).signalling(sending))


def effect_of(inside: InWorkflow, request: Request) -> Command[Answer]:
    """Asks for the effect of a built-in tool."""
    call = Call(request, None)
    call.frame, call.strand = inside.frame, strand()
    call.branch = slots.branch_out(inside, request.contract.tool, request.args, request.defaulted)
    return inside.session.call(call)


def _doubt(app: Owner, id: str) -> str | None:
    """Why a workflow with this id is unlikely ever to begin. Another tenant's is refused."""
    head, colon, key = id.partition(":")
    name, _, owner = head.partition("@")
    tenant, declared = tenants.ambient.get(), app._workflows.get(name)
    tenants.require_own(id)
    if not (colon and key):
        return "that is no id of one. Give what start() returns, such as 'ticket:7'"
    if app._workflows and not declared:
        return f"this app has no workflow function named {name}"
    if not owner and (declared.has_tenant(tenant) if declared else tenant):
        whose = tenants.escaped(tenant) if tenant else "TENANT"
        return f"the id of a tenant's workflow names that tenant, as in '{name}@{whose}:{key}'"
    return None
