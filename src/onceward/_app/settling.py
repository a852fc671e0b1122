"""`app.settle`: a webhook as proof of an effect's outcome."""

from typing import Any

from .._bus.session import BusSession
from .._core.effect import sharing
from .._core.effect.evidence import Reply
from .._core.effect.key import Key
from .._core.effect.state import Effect
from .._core.errors import Invalid, Refused
from .._core.messaging.producer import WEBHOOK
from .._core.records.identity import effect_id_in, sent_id
from .._runtime.session import Session
from . import replies
from .execute.calling import Script
from .inbox import handling_of
from .owner import Owner
from .values.codec import Codec

NOTHING: Any = object()


def settle(app: Owner, text: object, result: Any, refused: object, is_async: bool) -> Script[bool]:
    what = "settle()" if is_async else "settle_sync()"
    handling = handling_of(app, what, is_async, None)
    # The right to send a message is no right to say what became of this app's effects.
    if handling is None or not handling.claim.message.letter.producer.startswith(WEBHOOK):
        raise Invalid(
            f"{what} works only in the handler of a webhook, which is its proof. "
            "A person decides with resolve()."
        )
    if (result is NOTHING) == (refused is None) or not isinstance(refused, str | None):
        raise Invalid(f"{what} takes either result=, or refused= with the reason as text.")
    if not isinstance(text, str) or (id := effect_id_in(text)) is None:
        return False
    host, message = handling.host, handling.claim.message
    key: Key = yield Session(host).key_of(id)
    effect = key.find(id) if key.app == app.name else None
    if effect is None or (round := _round(effect, text)) is None:
        return False
    value = result if refused is None else Refused(refused, stored=True)
    if reply := _reply(app, key, effect, value):
        yield from handling.join(BusSession(host).reporting(id, round, reply, message))
    return True


def _round(effect: Effect, text: str) -> int | None:
    rounds = {sent_id(effect.id, attempt.round): attempt.round for attempt in effect.attempts}
    return rounds.get(text.strip().lower())


def _reply(app: Owner, key: Key, effect: Effect, value: Any) -> Reply | None:
    """Read as the answer of the tool's lookup would be. None if that proves nothing."""
    original = key.undone_by(effect)
    code = app._tools.get((original or effect).contract.tool)
    code = code.undo_code if code and original else code
    if code is None and not isinstance(value, Refused):
        raise Invalid(
            f"A result of {sharing.describe(effect)} cannot be read without that tool's type and "
            "classifier. In the process that handles its webhooks, declare the tool too."
        )
    codec = code.result if code else Codec("The result", Any, app._max_bytes)
    reply = replies.of_value("lookup", value, codec, code._classify if code else None)
    if reply.seen == "pending" or (reply.seen == "refused" and not reply.stored):
        return None
    if reply.seen not in ("confirmed", "refused", "partial"):
        raise Invalid(
            f"That is no outcome of {sharing.describe(effect)}. As the answer of a lookup it "
            f"would be {reply.seen}: {reply.note or 'a message cannot prove that'}."
        )
    return reply
