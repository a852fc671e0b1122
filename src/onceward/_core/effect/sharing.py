"""Who gets which effect: joining one that exists, opening a generation, and leaving it."""

from typing import cast

from ..dedup.dedup import is_business_key
from ..errors import Conflict, Exposure, Residue
from ..isolation.read_set import Dependency
from ..records import on_effect
from ..records.identity import Request, canonical, plain, shorten
from ..records.kind import By, Kind
from ..records.types import Now, Record
from ..safety import secrets
from ..workflow.state import Workflow
from .key import Key
from .state import BARE, Effect
from .steps import queued_calls


def obstacle(key: Key) -> Effect | None:
    """An undo or a dispute that must end before anyone can tell whether the key is free."""
    for effect in key if key.busy else ():
        if effect.dispute or (key.undone_by(effect) and not effect.resolved):
            return effect
    return None


def join(
    key: Key, name: str, app: str, request: Request, member: str, until: float | None
) -> Record:
    """Gives `joined` for a repeat and `intent` for a new effect, or raises `Conflict`.

    A new effect starts its first attempt in the same record if there is an `until`.
    """
    effect = key.latest
    body: on_effect.Joined = {"by": member}
    if request.approval:
        body |= {"approval": request.approval, "fixed": sorted(request.fixed)}
    if request.conversation:
        body |= {"conversation": request.conversation, "notify": request.notify}
    if is_keyless_call := request.key is None and member.startswith(BARE):
        body["waits"] = True
    if effect and not is_free(key):
        if is_keyless_call and effect.missed:
            body["retries"] = next(iter(effect.missed))
        is_one_more = is_keyless_call and effect.resolved and not effect.missed
        if not is_one_more:
            require_same(effect, request)
            if marks := [m for m in request.contract.secret if m not in effect.contract.secret]:
                body["secret"] = marks
            return on_effect.JOINED(effect.id, body)
    intent = cast(on_effect.Intent, body)  # it is a joining, and more
    intent |= {
        "app": app,
        "contract": request.contract.stored,
        "key": request.key,
        "args": request.args,
        "defaulted": sorted(request.defaulted),
    }
    if request.resource:
        intent["resource"] = request.resource
    if request.tenant:
        intent["tenant"] = request.tenant
    if until is not None and not (key.unsettled or request.approval):
        intent["until"] = until
    return on_effect.INTENT(f"{name}-{len(key.effects) + 1}", intent)


def is_plain(joining: Record) -> bool:
    """Whether it says nothing but that one more wants the effect."""
    return joining.kind == "joined" and joining.body.keys() == {"by"}


def caller_note(key: Key, member: str, kind: Kind[By]) -> Record | None:
    """Says that a keyless call's caller has `missed` the outcome or `heard` it, if that is news."""
    effect = key.latest
    if not effect or member not in effect.members or member in effect.retried:
        return None
    is_news = (member in effect.missed) != (kind is on_effect.MISSED)
    return kind(effect.id, {"by": member}) if is_news else None


def parked(joining: Record, checked: bool = False) -> Record:
    """The same share in an effect, which is not to be sent on its behalf yet."""
    body = {name: value for name, value in joining.body.items() if name != "until"}
    return joining._replace(body=body | {"parked": True} | ({"checked": True} if checked else {}))


def keeper(effect: Effect) -> str | None:
    """The workflow whose premises a newcomer takes on: the sender, or whoever has outlasted it."""
    first = next(iter(effect.members), effect.sender)
    return None if first.startswith(BARE) else first


def premises(effect: Effect, keeper: Workflow, sharer: Workflow, part: str) -> list[Record]:
    """Sharing keeps the effect itself standing, but not what it was built on."""
    asks = list(keeper.asks.values())
    places = [n for n, ask in enumerate(asks) if ask.effect_id == effect.id]
    if keeper.finished or not places:
        return []
    place = min(places, key=lambda n: keeper.parts.dropped(asks[n].part))
    doomed = keeper.parts.dropped(asks[place].part)
    earlier = asks[: place if (after := asks[place].after) is None else after]
    parts, own = keeper.parts, {ask.effect_id for ask in sharer.kept().values()}
    basis = tuple(
        ask.effect_id
        for ask in earlier
        if ask.undoable and ask.effect_id not in own
        if (doomed or not parts.dropped(ask.part)) and not parts.rivals(asks[place].part, ask.part)
    )
    shares = f"it shares {describe(effect)}"
    found = [(keeper.id, keeper.number, basis, f"{shares} with that")] if basis else []
    found += [(d.on, d.number, d.effects, f"{shares}, which rests on that") for d in keeper.depends]
    wait = effect.contract.wait
    return sharer.depending_on([Dependency(*on, wait, part, via=effect.id) for on in found])


def is_free(key: Key) -> bool:
    return key.latest is None or key.latest.state in ("refused", "uncertain", "undone", "dropped")


def differences(effect: Effect, request: Request) -> str:
    """In words; empty if it is the same. Arguments that were corrected still name the effect."""
    changes = secrets.changed(effect, request)
    if changes and effect.approval and effect.approval.replaced is not None:
        first = effect.copy()
        first.args = effect.approval.replaced
        return changes if secrets.changed(first, request) else ""
    return changes


def require_same(effect: Effect, request: Request) -> None:
    if not (changes := differences(effect, request)):
        return
    first = "was approved" if correction(effect) else "was first asked for"
    advice = "if this is a different operation, give it another key"
    if request.conversation:  # a model would invent an order number
        advice = "this happens only once, so do not change what identifies it to get around that"
    raise Conflict(
        f"{describe(effect)} {first} with other arguments: {changes}. That request "
        f"{_outcome(effect, request)}. Nothing was sent now; {advice}.",
        effect_id=effect.id,
    )


def _outcome(effect: Effect, request: Request) -> str:
    if effect.state == "confirmed" and not effect.unstorable:
        found = secrets.of(effect, request) | secrets.in_args(effect.args, request.contract.secret)
        return f"happened, with the result {shorten(canonical(found.value(plain(effect.result))))}"
    return "has not been sent yet" if effect.state in ("ready", "parked") else f"is {effect.state}"


def correction(effect: Effect) -> str | None:
    """What an approver changed, in words."""
    approval = effect.approval
    if approval is None or approval.replaced is None:
        return None
    changes = secrets.changes(approval.replaced, effect.args, (), effect.contract.secret)
    return f"{approval.corrected_by} corrected it ({changes})"


def require_as_asked(effect: Effect, request: Request) -> None:
    """Whoever was overruled must not take the result for that of their own request."""
    if (told := correction(effect)) and secrets.changed(effect, request):
        raise Conflict(
            f"{describe(effect)} did not go out as asked: {told}. The corrected request "
            f"{_outcome(effect, request)}. Nothing more was sent. Do not repeat it, or make up "
            "for the difference.",
            effect_id=effect.id,
        )


def is_others(member: str, effect: Effect) -> bool:
    """Whether it goes on only for other workflows, and nothing of it was sent for this one."""
    if member in effect.members:
        return effect.members[member] is False and effect.state in ("ready", "parked")
    return bool(effect.members) and not (effect.outcome or effect.dispute)


def undo_if_abandoned(effect: Effect) -> Record | None:
    """Only what is confirmed is undone, and only once all who asked for it have left."""
    spared = effect.members or effect.undo or effect.erred or effect.pruned
    if effect.state == "confirmed" and not spared and effect.contract.undo:
        return on_effect.UNDOING(effect.id, {})
    return None


def lapse(effect: Effect | None, now: Now) -> Record | None:
    """A reservation that nobody wants ends by itself, also where its cancel did not work."""
    if effect and effect.contract.expires_in and residue(effect) and not _unsure(effect):
        at = effect.confirmed_at + effect.contract.expires_in
        if at <= now.earliest:
            return on_effect.LAPSED(effect.id, {"at": at})
    return None


def _unsure(effect: Effect) -> bool:
    return bool(effect.doubts) or effect.state == "uncertain"


def too_late(effect: Effect, now: Now) -> list[Record]:
    """Withdraws those whose time has run out, as long as nothing can have been sent."""
    late = (m for m, at in effect.send_by.items() if effect.members.get(m) and at <= now.latest)
    return [on_effect.WITHDRAWN(effect.id, {"by": m}) for m in late if effect.state == "ready"]


def out_of_queue(effect: Effect) -> list[Record]:
    """Withdraws the calls that wait for nothing but their turn at its resource."""
    waits = effect.state == "parked" and not (effect.approval or effect.attempts)
    return [on_effect.WITHDRAWN(effect.id, {"by": m}) for m in queued_calls(effect) if waits]


def residue(effect: Effect) -> Residue | None:
    """An effect that nobody wants, and that still stands."""
    if effect.state not in ("confirmed", "uncertain") or effect.members:
        return None
    effect = secrets.shown(effect)
    if erred := effect.erred:
        why = f"its tool answered with an error, and may have acted before that: {erred.note}"
        return Residue(effect.id, effect.contract.tool, why)
    if effect.undo is None:
        pruned = effect.pruned and effect.contract.undo
        why = "it was pruned, so it cannot be undone" if pruned else "it has no undo"
        return Residue(effect.id, effect.contract.tool, why)
    if effect.undo.resolved:
        how = "ended in an error" if effect.undo.erred else "was refused"
        reason = f"its undo {how}: {effect.undo.refusal}"
        if effect.undo.verified is False:
            reason = "its undo was carried out, and yet it still stands"
        return Residue(effect.id, effect.contract.tool, reason)
    return None


def exposure(effect: Effect) -> Exposure | None:
    """From the earliest time at which an undone effect can have shown, to the latest."""
    if not (effect.undo and effect.state == "undone"):
        return None
    if not (effect.contract.visible or effect.reactions):
        return None
    began = next((a.started for a in effect.attempts if a.may_have_acted), effect.created)
    seconds = round(max((effect.lapsed or effect.undo.confirmed_at) - began, 0.0), 3)
    return Exposure(effect.id, effect.contract.tool, seconds, effect.reactions)


def reacted(effect: Effect, by: str, note: str) -> Record:
    if effect.outcome != "confirmed":
        raise Conflict(
            f"{describe(effect)} is {effect.state}, so no reaction to it was recorded. If "
            "somebody did see it, resolve it as having happened first.",
            effect_id=effect.id,
        )
    return on_effect.REACTED(effect.id, {"by": by, "note": secrets.of(effect).text(note)})


def describe(effect: Effect) -> str:
    key = f" for {shorten(effect.key or '', 80)!r}" if is_business_key(effect.key) else ""
    whose = f" of {effect.tenant}" if effect.tenant else ""
    return f"{effect.contract.tool}{key}{whose} (effect {effect.id})"
