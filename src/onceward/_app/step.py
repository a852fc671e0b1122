"""Steps: values and exceptions that a workflow records, so that a re-run sees the same ones."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from .._core.backoff import Backoff
from .._core.effect.no_result import status_of
from .._core.errors import Held, Invalid, Refused, Unavailable
from .._core.records.types import Json
from .._core.safety import secrets
from .._core.workflow import failures
from . import slots, tenants
from .declare import omitted
from .declare.signature import Signature
from .execute.calling import Do, Script, like
from .scope import InStep, InWorkflow, scope, strand, workflow_of
from .values import exceptions
from .values.codec import Codec

TRIES = 5  # at a step that meets a passing failure
BACKOFF = Backoff(0.2, 30.0)  # a Retry-After that is longer still is not waited for


def declare(app: object, function: Callable[..., Any], signature: Signature) -> Any:
    name = signature.name

    def script(*args: Any, **kwargs: Any) -> Script[Any]:
        call = Do(lambda: function(*args, **kwargs))
        if not isinstance(scope.get(), InWorkflow) or not (inside := workflow_of(app, name)):
            return (yield call)

        def compute(slot: str) -> Script[Any]:
            token = scope.set(InStep(name, inside, slot))
            try:
                return (yield from _patiently(inside, name, call))
            except Exception:
                inside.session.omit(omitted.secrets_in(values, signature.omitted))
                raise
            finally:
                scope.reset(token)

        values, stored, defaulted, *_ = signature.bind(args, kwargs)
        yield from hide(inside, secrets.in_args(stored, signature.secret))
        step, codec = f"step:{name}", signature.result
        return (yield from recorded(inside, step, stored, defaulted, codec, compute, is_read=False))

    return like(function, script)


def _patiently(inside: InWorkflow, name: str, call: Do) -> Script[Any]:
    for number in range(1, TRIES):
        try:
            return finished(name, (yield call))
        except (Held, Unavailable, failures.ReadFailed):
            raise  # a read has had its own tries
        except Exception as error:
            pause = max(BACKOFF.after(number), failures.retry_after(error))
            if failures.nature_in_step(error) != "passing" or pause > BACKOFF.longest:
                raise
        yield inside.session.back_off(pause)
    return finished(name, (yield call))


def finished(name: str, value: Any) -> Any:
    if inspect.iscoroutine(value):
        value.close()
        raise Invalid(f"The step {name} returned a coroutine that was never awaited.")
    if failures.is_passing_status(status := status_of(value) or 0):
        raise failures.ErrorResponse(f"The step {name} got a response with status {status}.", value)
    return value


def hide(inside: InWorkflow, found: secrets.Secrets) -> Script[None]:
    """Tells the workflow of the secrets in a call that a re-run may answer from its records."""
    if found:
        yield inside.session.hide(inside.caller(), found)


def recorded(
    inside: InWorkflow,
    name: str,
    args: dict[str, Json],
    defaulted: Collection[str],
    codec: Codec,
    compute: Callable[[str], Script[Any]],
    is_read: bool = True,
    tenant: str | None = None,
) -> Script[Any]:
    """What an earlier run recorded for this call; else it is computed and recorded.

    For a read, a refusal is an answer too.
    """
    session, caller = inside.session, inside.caller()
    identity, formers = slots.identities(
        inside, name, args, defaulted, tenant or tenants.ambient.get()
    )
    slots.branch_out(inside, name, args, defaulted)
    slot, answer, failure = yield session.recall(caller, identity, formers)
    if answer is not None:
        return (yield from _replayed(inside, name, slot, codec, answer.result, failure))
    value, stored, raised, writer = None, None, None, inside.caller()
    more: dict[str, Json] = {}
    try:
        if session.dry and name != "message":  # whose key is made up with no code of the user's
            yield session.stop_at(inside.caller(), name.replace(":", " ", 1))
        try:
            value = yield from compute(slot)
        except (Held, Unavailable):
            raise
        except Exception as error:
            if is_read and isinstance(error, Refused):
                more["refusal"] = error.reason
            elif session.keeps_failures:
                more["failure"] = _failure(inside, slot, error)
            else:
                raise
            raised = error
        else:
            stored, why = codec.try_store(value)
            if why:
                more["failure"] = {"unstorable": session.secrets.text(why)}
        yield session.remember(writer, slot, stored, name, **more)
    except BaseException:
        session.leave(caller)
        raise
    if raised:
        raise raised
    return value


def _failure(inside: InWorkflow, slot: str, error: Exception) -> Json:
    session, nature = inside.session, failures.nature_in_step(error)
    session.note_step_error(error, slot, nature, strand(), replayed=False)
    return {"raised": exceptions.stored(error, session.secrets), "nature": nature}


def _replayed(
    inside: InWorkflow, name: str, slot: str, codec: Codec, value: Json, failure: Json
) -> Script[Any]:
    try:
        if not failure:
            return codec.restore(value)
        if "unstorable" in failure:
            raise Invalid(f"its value could not be stored: {failure['unstorable']}")
        error = exceptions.revived(failure["raised"])
    except Invalid as lost:
        why = str(lost)
    else:
        inside.session.note_step_error(error, slot, failure["nature"], strand(), replayed=True)
        raise error
    yield inside.session.reject_step(inside.caller(), slot, name.replace(":", " ", 1), why)
