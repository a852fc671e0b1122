"""Where in a conversation a call stands, and what earlier calls make of it. No I/O.

A saved state can be resumed at any time and in any process. So, unlike at the gateway, neither a
clock nor a process's memory can say what a model has heard: only the history that it was given can.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ..._core.dedup import Verdict
from ..._core.effect import Effect
from ..._core.identity import canonical, digest
from ..._core.mentions import Mention
from ..._core.records import Record

PAUSED = "its tool paused the run before acting"  # a refusal that is never replayed


class Item(NamedTuple):
    """One message of a history."""

    role: Literal["user", "model", "result"]
    text: str = ""
    calls: tuple[tuple[str, str], ...] = ()  # each with its id, and its `wording`


def wording(tool: str, args: Any) -> str:
    """`args` is JSON text, or its value."""
    try:
        args = canonical(json.loads(args or "{}") if isinstance(args, str) else args or {})
    except (ValueError, TypeError, RecursionError):
        args = ascii(args)
    return digest(ascii(tool), args)


class Place(NamedTuple):
    conversation: str
    turn: str  # stands for the history up to the user's request
    step: int  # the model's responses since then
    said: str  # the wording of this call
    beside: frozenset[str]  # those of its response
    before: frozenset[str]  # those of its turn
    echo: bool  # its response has the same call twice, and this is not the first
    call: str = ""  # its id and its wording, which outlast a summary of what came before
    earlier: frozenset[str] = frozenset()  # the same of the earlier responses of its turn
    running: Collection[str] = ()  # turns that go on beside it, where its response is not seen
    inner: tuple["Place", ...] = ()  # where it stands in the sub-agents that this call runs

    def around(self, inner: "Place") -> "Place":
        levels = (*self.inner, inner)
        return self._replace(inner=levels, echo=inner.echo, call=inner.call, earlier=inner.earlier)


def place_of(conversation: str, history: Sequence[Item], call_id: str, said: str) -> Place:
    """The id only finds the call in its response, where a reviewer's edit has not changed it."""
    start = 0
    for number, item in enumerate(history[1:], 1):
        last = history[number - 1]
        # What a user says while a call has no result takes up a turn that was cut short.
        if item.role == "user" and last.role != "user" and not last.calls:
            start = number
    past = [[i.role, i.text, [call for _, call in i.calls]] for i in history[: start + 1]]
    responses = [item.calls for item in history[start:] if item.role == "model"]
    calls = responses[-1] if responses else ()
    if (call_id, said) not in calls:
        said = next((call for id, call in calls if id == call_id), said)
    return Place(
        conversation,
        digest(canonical(past)),
        len(responses),
        said,
        frozenset(call for _, call in calls),
        frozenset(call for response in responses for _, call in response),
        next((id for id, call in calls if call == said), call_id) != call_id,
        digest(canonical([call_id, said])),
        frozenset(digest(canonical(list(call))) for calls in responses[:-1] for call in calls),
    )


class Wish(NamedTuple):
    """A call of a tool that writes."""

    place: Place
    tool: str
    fingerprint: str
    keyed: bool
    repeatable: bool  # the same call in a later response of its turn is another effect
    along: Collection[str] = ()  # the fingerprints that this run of its tool has asked for

    @property
    def key(self) -> str:
        """For one that has no business key."""
        place = self.place
        step = canonical([place.step, *_inner(place)]) if self.repeatable else ""
        return digest(place.turn, step, self.fingerprint, canonical(place.conversation))[:20]

    def mention(self, effect_id: str, how: str) -> Mention:
        _, turn, step, said, *_ = place = self.place
        rest = how, place.call, _inner(place)
        return Mention(effect_id, self.tool, self.fingerprint, turn, step, said, *rest)


def record_of(mention: Mention) -> Record:
    body = mention._asdict()
    body["inner"] = [list(level) for level in mention.inner]
    return Record("mentioned", body.pop("effect_id"), body)


def _inner(place: Place) -> tuple[tuple[str, int, str], ...]:
    return tuple((level.turn, level.step, level.said) for level in place.inner)


def _parting(mention: Mention, place: Place) -> tuple[str, int, str, Place]:
    """Where each stands in the outermost agent in which they differ, or else in the innermost."""
    levels = ((mention.turn, mention.step, mention.said), *mention.inner)
    for theirs, ours in zip(levels, (place, *place.inner), strict=False):
        if theirs != (ours.turn, ours.step, ours.said):
            break
    return *theirs, ours


def is_at(mention: Mention, place: Place) -> bool:
    """Whether it is of the same response."""
    turn, step, _, ours = _parting(mention, place)
    return (turn, step) == (ours.turn, ours.step) and ours is (place, *place.inner)[-1]


def is_same_call(mention: Mention, place: Place) -> bool:
    own = place.turn, place.step, place.said, _inner(place)
    return (mention.turn, mention.step, mention.said, mention.inner) == own


def _is_beside(mention: Mention, wish: Wish) -> bool:
    """Whether both were asked for together, so that neither is a retry of the other."""
    if is_same_call(mention, wish.place):  # a resume can come up with another time or random id
        return mention.fingerprint in wish.along
    turn, step, said, ours = _parting(mention, wish.place)
    return turn in ours.running or ((turn, step) == (ours.turn, ours.step) and said in ours.beside)


def concerned(mentions: Sequence[Mention], wish: Wish) -> list[str]:
    """The effects whose state `admit` needs."""
    own = [m for m in mentions if m.tool == wish.tool]
    found = [*_same(own, wish), *_unheard(own, wish.place)]
    found += [m for m in own if is_at(m, wish.place) or is_same_call(m, wish.place)]
    return list(dict.fromkeys(m.effect_id for m in found))


def admit(mentions: Sequence[Mention], effects: Mapping[str, Effect], wish: Wish) -> Verdict:
    own, place = [m for m in mentions if m.tool == wish.tool], wish.place
    same = _same(own, wish)
    same.sort(key=lambda m: is_at(m, place))
    for mention in reversed(same):  # what this very response was given comes first
        effect = effects[mention.effect_id]
        if mention.how == "told":
            return Verdict("tell", effect.id)
        if _stands(effect) or (_is_final(effect) and is_at(mention, place)):
            return Verdict("join", effect.id)

    verdict = Verdict("go")
    for first in _unheard(own, place):
        effect = effects[first.effect_id]
        if first.fingerprint == wish.fingerprint:
            if _stands(effect) or (_is_final(effect) and first.turn == place.turn):
                return Verdict("join", effect.id)
        elif wish.keyed or _is_beside(first, wish):
            continue
        elif effect.state == "confirmed":
            verdict = verdict if verdict.action == "hold" else Verdict("tell", effect.id)
        # A person sees what waits for approval, and would see its rewording too.
        elif not effect.resolved and (effect.attempts or not is_undecided(effect)):
            verdict = Verdict("hold", effect.id)
    return verdict


def is_undecided(effect: Effect) -> bool:
    return bool(effect.approval and effect.approval.by is None and not effect.resolved)


def is_unknown(effect: Effect) -> bool:
    return effect.state in ("sending", "unknown", "disputed")


def _stands(effect: Effect) -> bool:
    return effect.state == "confirmed" or not effect.resolved


def _is_final(effect: Effect) -> bool:
    return effect.state in ("refused", "dropped") and effect.refusal != PAUSED


def _same(own: Sequence[Mention], wish: Wish) -> list[Mention]:
    """Where this very call has been made before."""
    lasts, place = not (wish.repeatable or wish.keyed), wish.place
    return [
        m
        for m in own
        if m.fingerprint == wish.fingerprint and m.how != "heard"
        if is_at(m, place)
        or (lasts and m.how == "asked" and (m.turn == place.turn or m.call in place.earlier))
    ]


def _unheard(own: Sequence[Mention], place: Place) -> list[Mention]:
    """The first mention of each effect whose outcome is not in this model's history."""
    first: dict[str, Mention] = {}
    heard = set()
    for m in own:
        first.setdefault(m.effect_id, m)
        turn, step, said, ours = _parting(m, place)
        in_history = turn != ours.turn or (step < ours.step and said in ours.before)
        if m.how == "heard" and in_history:
            heard.add(m.effect_id)
    return [m for id, m in first.items() if id not in heard]
