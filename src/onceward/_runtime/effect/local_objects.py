"""The objects of this process that belong to an effect, and the order that hands them on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._core.effect.evidence import Reply
from ..._core.effect.key import Key
from ..._core.effect.state import Effect
from ..._core.records.identity import sent_id
from ..._core.safety import secrets
from ..._core.safety.secrets import Secrets
from ..._core.workflow.outcome import Answer
from ..early_answer import EarlyAnswer
from ..ports import Order, Unkept
from ..stream import Stream
from .invoke import Invocation


class Local:
    """The objects that a caller in this process gave for an effect, and the one it returned."""

    value: tuple[Any, ...] = ()
    handed_out = False
    hidden = secrets.NONE  # the secrets of the caller's workflow, which an error may quote

    def __init__(self, effect_id: str, live: Any) -> None:
        self.effect_id = effect_id
        self.live = live


def local(stream: Stream[Key], effect_id: str) -> Local | None:
    found: Local | None = stream.local
    return found if found and found.effect_id == effect_id.removesuffix("u") else None


def lend(stream: Stream[Key], effect_id: str, live: Any, hidden: Secrets = secrets.NONE) -> None:
    if ours := local(stream, effect_id):
        ours.live = live
    else:
        ours = stream.local = Local(effect_id, live)
    if hidden:
        ours.hidden |= hidden


def masked(stream: Stream[Key], effect_id: str, reply: Reply) -> Reply:
    ours = reply.note and local(stream, effect_id)
    return reply._replace(note=ours.hidden.text(reply.note)) if ours else reply


def keep(stream: Stream[Key], effect: Effect, reply: Reply, value: Any) -> None:
    ours: Local | None = stream.local
    first = stream.state[effect.id].outcome is None
    is_result = reply.seen == "confirmed" and not isinstance(value, Unkept)
    if ours and ours.effect_id == effect.id and is_result and first:
        ours.value = (value,)


def order_for(
    stream: Stream[Key],
    effect: Effect,
    hook: str,
    call: Invocation,
    early: EarlyAnswer | None = None,
    leeway: Callable[[], float] | None = None,
) -> Order:
    ours, original = local(stream, effect.id), stream.state.undone_by(effect)
    undoes = None
    if original:
        value = ours.value if ours else ()
        undoes = Answer(original.result, original.unstorable, value, original.vouched)
    return Order(
        hook,
        sent_id(effect.id, effect.round),
        len(effect.attempts),
        effect.key,
        effect.args,
        undoes,
        ours.live if ours else None,
        call.may_start,
        effect.approval and effect.approval.replaced,
        len(effect.attempts) == 1 and effect.attempts[0].started == effect.created,
        not any(attempt.may_have_acted for attempt in effect.attempts[:-1]),
        effect.tenant,
        call,
        early,
        leeway,
    )
