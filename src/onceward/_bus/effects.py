"""The effects of a remote producer, which makes the calls itself under the ledger's rules.

Both requests are answered with `effect_id`, and a `state`:

    send       make the call now: `attempt`, `send_as` (the id for the provider), and
               `start_within` (seconds from when the request left; later, report `not_sent`)
    confirmed  `result`
    refused    `reason`
    wait       state the intent again in `retry_after` seconds
    held       `reason`: it waits for a person, and must not be done any other way
"""

import math
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .._core.effect import evidence, sharing, steps
from .._core.effect.contract import Contract, seconds
from .._core.effect.evidence import Reply
from .._core.effect.key import Key
from .._core.effect.state import BARE, Effect
from .._core.errors import Conflict, Invalid
from .._core.messaging.message import checked_key
from .._core.messaging.producer import REMOTE
from .._core.records import on_effect
from .._core.records.identity import Request, checked_name, digest, sent_id, shorten
from .._core.records.types import Json, Now
from .._core.safety import holds, quarantine
from .._runtime.effect import disputes
from .._runtime.stream import Draft
from .._runtime.worker import Worker
from .bus import Bus

M = TypeVar("M", bound=BaseModel)

START_WITHIN = 5.0
POLL = 1.0

_REPORTED = "its producer reported"


class Intent(BaseModel):
    """`token` names one try at getting leave to send, so that its reply can be asked for again."""

    model_config = ConfigDict(extra="forbid", strict=True)

    tool: str
    key: str | int
    args: dict[str, Any] = {}
    token: Annotated[str, Field(max_length=64, pattern=r"^[\w-]*$")] = ""
    timeout: Annotated[float, Field(gt=0, le=3600)] = 30
    dedupes_for: float | None = None
    settles_in: float | None = None
    idempotent: bool = False

    def request(self) -> Request:
        terms: dict[str, Any] = {"timeout": self.timeout, "idempotent": self.idempotent}
        for name in ("dedupes_for", "settles_in"):
            terms[name] = None if (value := getattr(self, name)) is None else seconds(name, value)
        contract = Contract(checked_name("a tool", self.tool), **terms).checked()
        return Request(contract, checked_key(self.key), self.args)


class Outcome(BaseModel):
    """How one attempt ended. It can be told once, however late."""

    model_config = ConfigDict(extra="forbid", strict=True)

    effect_id: str
    attempt: int
    seen: Literal["confirmed", "refused", "not_sent", "pending", "partial", "unknown"]
    result: Any = None
    unstorable: str | None = None  # why it happened and yet has no result
    note: str = ""
    stored: bool = False
    retry_after: Annotated[float, Field(ge=0, le=86400)] = 0

    def reply(self) -> Reply:
        unstorable = shorten(self.unstorable, 300) if self.unstorable else None
        told = self.result, unstorable, self.stored, self.retry_after
        return as_reported(Reply(self.seen, shorten(self.note, 500), *told))


class RemoteEffects:
    def __init__(self, bus: Bus, worker: Worker) -> None:
        self._bus = bus
        self._store = bus.store
        self._worker = worker

    async def intend(self, producer: str, payload: Json) -> Json:
        """Takes an `Intent`. Only this answers `send`, once the attempt is durable."""
        intent, app = _read(Intent, payload), REMOTE + producer
        request = intent.request()
        name = digest(self._bus.ledger.id, app, request.contract.tool, "key", str(request.key))
        stream, epoch = self._store.key(name), None

        def decide(draft: Draft) -> Json:
            """None if it would send, for which the attempt needs a lease of its own."""
            draft.epoch = epoch or draft.epoch
            key, now = draft.state(stream), draft.now
            if obstacle := sharing.obstacle(key):
                return _standing(key, obstacle, now)
            until = now.latest + START_WITHIN + request.contract.timeout
            records = [sharing.join(key, name, app, request, _member(intent, 1), until)]
            id = records[0].effect_id
            brakes = self._store.brakes.state
            if id not in key.effects and quarantine.covers(brakes.quarantine, request.contract):
                draft.add(stream, sharing.join(key, name, app, request, _member(intent, 0), None))
                draft.add(stream, quarantine.of_new(brakes.quarantine, draft.state(stream)[id]))
                return _standing(draft.state(stream), draft.state(stream)[id], now)
            if effect := key.find(id):
                draft.add(stream, quarantine.of_known(brakes, key, effect))
                key = draft.state(stream)
                effect = key[id]
                if (contract := effect.contract.under(request.contract)) != effect.contract:
                    draft.add(stream, on_effect.AMENDED(id, {"contract": contract.stored}))
                    key = draft.state(stream)
                    effect = key[id]
                asker = _member(intent, len(effect.attempts))
                if intent.token and effect.state == "sending" and asker in effect.members:
                    return _leave(effect, now)
                step = steps.next_step(key, effect, now)
                if not step or step.action != "send" or step.at > now.earliest:
                    return _standing(key, effect, now)
                until = min(step.by, now.latest + START_WITHIN + effect.contract.timeout)
                joined: on_effect.Joined = {"by": _member(intent, len(effect.attempts) + 1)}
                records = [on_effect.JOINED(id, joined), on_effect.ATTEMPT(id, {"until": until})]
            if epoch is None:
                return None
            for record in records:
                draft.add(stream, record)
            return _leave(draft.state(stream)[id], now)

        await self._store.refresh([stream])
        await self._worker.dispatcher.record_losses(stream)
        change = self._store.change
        while (answer := await change([stream], decide, fenced=False, sends=True)) is None:
            lasts = START_WITHIN + request.contract.timeout
            epoch = await self._bus.index.open_lease(producer, lasts)
        return answer

    async def observe(self, producer: str, payload: Json) -> Json:
        """Takes an `Outcome`. The same one again changes nothing, and another is a `Conflict`."""
        outcome = _read(Outcome, payload)
        app, reply = REMOTE + producer, outcome.reply()
        return await report(self._worker, app, outcome.effect_id, outcome.attempt, reply)


def as_reported(reply: Reply) -> Reply:
    """Tells a producer's own "unknown", which is its last word, from its silence."""
    is_unknown = reply.seen == "unknown"
    return reply._replace(note=f"{_REPORTED} {reply.note or 'no reply'}") if is_unknown else reply


async def report(worker: Worker, app: str, effect_id: str, number: int, reply: Reply) -> Json:
    """Records how an attempt of a producer's has ended, and gives where its effect stands."""
    stream, id = await worker.desk.effect(app, effect_id)

    def decide(draft: Draft) -> None:
        effect = draft.state(stream)[id]
        if not 0 < number <= len(effect.attempts):
            raise Invalid(f"{sharing.describe(effect)} has no attempt {number}.")
        attempt = effect.attempts[number - 1]
        was_lost = attempt.seen == "unknown" and not attempt.note.startswith(_REPORTED)
        if attempt.seen is None or was_lost:
            draft.add(stream, evidence.observed(effect, number, reply, draft.now.latest))
        elif reply.seen == "confirmed" and not attempt.may_have_acted:
            # It ends no hold, and can only keep the effect from being sent again.
            record = evidence.observed(effect, number, reply, draft.now.latest)
            late = f"a late report says that attempt {number} took effect after all"
            draft.add(stream, record._replace(body={"dispute": late} | record.body))
        elif attempt.seen != reply.seen:
            raise Conflict(
                f"Attempt {number} of {sharing.describe(effect)} was reported as "
                f"{attempt.seen}. Nothing was recorded: only an operator can say otherwise.",
                effect_id=id,
            )

    await disputes.record(worker.store, stream, id, decide)
    worker.hurry()
    return _standing(stream.state, stream.state[id], worker.lease.now())


def _read(shape: type[M], payload: Json) -> M:
    try:
        return shape.model_validate(payload)
    except ValidationError as error:
        first = error.errors()[0]
        place = shorten(".".join(map(str, first["loc"])), 60) or "payload"
        raise Invalid(f"The {shape.__name__.lower()}'s {place} is wrong: {first['msg']}.") from None


def _member(intent: Intent, attempt: int) -> str:
    return f"{BARE}{intent.token}#{attempt}"


def _leave(effect: Effect, now: Now) -> Json:
    attempt = effect.attempts[-1]
    return {
        "state": "send",
        "effect_id": effect.id,
        "attempt": attempt.number,
        "send_as": sent_id(effect.id, effect.round),
        "start_within": max(attempt.until - effect.contract.timeout - now.latest, 0.0),
    }


def _standing(key: Key, effect: Effect, now: Now) -> Json:
    answer: dict[str, Json] = {"effect_id": effect.id}
    step = steps.next_step(key, effect, now)
    if step is None and effect.unstorable:
        reason = f"{sharing.describe(effect)} happened, but its result could not be stored"
        return answer | {"state": "held", "reason": f"{reason}: {effect.unstorable}."}
    if step is None and effect.state == "confirmed":
        return answer | {"state": "confirmed", "result": effect.result}
    if step is None:
        return answer | {"state": "refused", "reason": effect.refusal or "it was given up"}
    if step is steps.HOLD:
        return answer | {"state": "held", "reason": holds.of_effect(key, effect, now).reason}
    pause = POLL if step.at == math.inf else max(step.at - now.earliest, 0.0)
    return answer | {"state": "wait", "retry_after": round(pause + 0.001, 3)}
