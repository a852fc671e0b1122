"""Steps: values that a workflow records, so that a re-run sees the same ones."""

from collections.abc import Callable, Collection
from typing import Any

from .._core import secrets
from .._core.errors import Refused
from .._core.identity import digest, given
from .._core.records import Json
from .calling import Ask, Do, Script, like
from .scope import InStep, InWorkflow, branch_out, scope, workflow_of
from .signature import Signature
from .values import Codec


def declare(app: object, function: Callable[..., Any], signature: Signature) -> Any:
    name = signature.name

    def script(*args: Any, **kwargs: Any) -> Script[Any]:
        call = Do(lambda: function(*args, **kwargs))
        if not isinstance(scope.get(), InWorkflow) or not (inside := workflow_of(app, name)):
            return (yield call)

        def compute(slot: str) -> Script[Any]:
            token = scope.set(InStep(name, inside, slot))
            try:
                return (yield call)
            finally:
                scope.reset(token)

        _, stored, defaulted, *_ = signature.bind(args, kwargs)
        yield from hide(inside, secrets.in_args(stored, signature.secret))
        step, codec = f"step:{name}", signature.result
        return (yield from recorded(inside, step, stored, defaulted, codec, compute, is_read=False))

    return like(function, script)


def hide(inside: InWorkflow, found: secrets.Secrets) -> Script[None]:
    """Tells the workflow of the secrets in a call that a re-run may answer from its records."""

    async def tell(_: object) -> None:
        inside.run.hide(found)

    if found:
        yield Ask(inside.host, tell)


def recorded(
    inside: InWorkflow,
    name: str,
    args: dict[str, Json],
    defaulted: Collection[str],
    codec: Codec,
    compute: Callable[[str], Script[Any]],
    is_read: bool = True,
) -> Script[Any]:
    """The value that an earlier run recorded for this call; else it is computed and recorded.

    For a read, a refusal is an answer too.
    """
    host, run, caller = inside.host, inside.run, inside.caller()
    identity = digest(inside.branch, name, given(args, defaulted))
    branch_out(inside, name, args)
    slot, answer = yield Ask(host, lambda _: run.recall(caller, identity), caller)
    if answer is not None:
        return codec.restore(answer.result)
    writer, refusal = inside.caller(), None
    try:
        try:
            value = yield from compute(slot)
        except Refused as refused:
            if not is_read:
                raise
            value, refusal = None, refused
        stored, why = (None, refusal.reason) if refusal else (codec.store(value), None)
        yield Ask(host, lambda _: run.remember(writer, slot, stored, why), writer)
    except BaseException:
        host.mailbox.post(caller.leave)
        raise
    if refusal:
        raise refusal
    return value
