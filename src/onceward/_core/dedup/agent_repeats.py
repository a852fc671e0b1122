"""How a conversation's earlier writes stand to a new call. `dedup` then judges it. No I/O."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..effect import sharing
from ..effect.state import Effect
from ..records.identity import Request, canonical, digest
from . import conversation_position, dedup
from .call_bindings import CallBinding, How
from .conversation_position import Place
from .dedup import Action, Earlier, Nature, Verdict

PAUSED = "its tool paused the run before acting"  # a refusal that is never replayed

STOPS: dict[Action, How] = {
    "tell": "told",
    "warn": "warned",
    "decline": "declined",
    "doubt": "doubted",
}
_STOPPED = {how: action for action, how in STOPS.items()}
_OLD_KEY = re.compile("[0-9a-f]{20}")  # what version 0.1.0 gave a call with no business key

Effects = Mapping[str, Effect]


class WriteRequest(NamedTuple):
    """A call of a tool that writes."""

    place: Place
    tool: str
    fingerprint: str  # of its arguments, without defaults and idempotency tokens
    keyed: Request | None = None  # the request, if it has a business key
    nature: Nature = Nature()
    former: Collection[str] = ()  # the fingerprints that it had under earlier code
    tenant: str = ""
    token: str = ""  # a digest of its idempotency tokens, if it has any
    twin: str = ""  # the effect with those very tokens, from whichever conversation
    along: Collection[str] = ()  # the fingerprints that this run of its tool has asked for
    keyless: str = ""  # the fingerprint that it would have if its contract had no key

    @property
    def token_key(self) -> str:
        return dedup.TOKEN + digest(self.keyless or self.fingerprint, self.token, self.place.owner)

    def matches(self, mention: CallBinding) -> bool:
        alike = mention.fingerprint in (self.fingerprint, self.keyless, *self.former)
        return alike and mention.tool == self.tool

    def mention(self, effect_id: str, how: How, error: str = "") -> CallBinding:
        place = self.place
        where = place.turn, place.step, place.said, how, place.call, place.levels, *place.stamp
        rest = self.tenant, self.token, error, place.owner, place.run
        return CallBinding(effect_id, self.tool, self.fingerprint, *where, *rest)


class Past:
    """A conversation's mentions, as they look from one call."""

    def __init__(self, mentions: Sequence[CallBinding], wish: WriteRequest) -> None:
        self._wish, self._place = wish, wish.place
        self._all = conversation_position.visible(mentions, wish.place, wish.tenant)
        self._first: dict[str, CallBinding] = {}
        self._hearings: dict[str, list[CallBinding]] = {}
        self._order = {mention: number for number, mention in enumerate(self._all)}
        self._ended = max((n for m, n in self._order.items() if m.how == "ended"), default=-1)
        for m in self._all:
            if m.how == "asked":
                self._first.setdefault(m.effect_id, m)
            elif m.how == "heard":
                self._hearings.setdefault(m.effect_id, []).append(m)
        self._erred = {_turn(m) for m in self._all if m.error not in ("", "harmless")}
        self._own = [m for m in self._all if m.how in ("asked", *_STOPPED) and self._is_own(m)]
        self._here = [m for m in self._own if conversation_position.is_at(m, self._place)]
        self._same, self._tokened = self._latest_same(), self._latest_with_its_token()
        self._alike = list(self._open_rewordings())

    def _is_own(self, m: CallBinding) -> bool:
        """The same words make the same call, even if its tool adds a time or a random id."""
        wish, place = self._wish, self._place
        if wish.matches(m):
            return True
        if wish.keyed or place.inner or m.inner or (m.tool, m.said) != (wish.tool, place.said):
            return False
        is_earlier = conversation_position.is_in_turn(m, place) and conversation_position.is_past(
            m, place
        )
        return is_earlier and bool(self._heard(m.effect_id))

    def key(self, on_purpose: bool) -> str:
        """For a new effect with no business key."""
        wish, place = self._wish, self._place
        if wish.token and not on_purpose:
            return wish.token_key
        count = str(sum(map(wish.matches, self._first.values())))
        request = place.stamp.request or place.turn
        where = canonical([request, place.owner, place.conversation])
        return dedup.CALL + digest(count, wish.fingerprint, where)

    def concerned(self) -> list[str]:
        """The effects whose state `verdict` needs."""
        found = [m.effect_id for m in (*self._here, *self._alike)]
        for id in filter(None, (self._same, self._tokened)):
            found += [id, *self._of_its_task(id), *self._since(id)]
        return list(dict.fromkeys(found))

    def verdict(self, effects: Effects) -> Verdict:
        """A `go` that names an effect repeats that one on purpose."""
        if first := self._first_outcome(effects):
            return first
        earlier = self._reworded(effects)
        if same := self._repeated(effects):
            is_news = not self._heard(same.id) and self._is_missed(same)
            if _is_final(same) and self._is_recent(same.id) and is_news:
                return Verdict("join", same.id)
            if not self._keys_tell(same):
                earlier.append(self._as_same(same, effects))
        verdict = dedup.judge(earlier, self._wish.nature)
        if verdict.action not in ("decline", "doubt") or not self._is_meant(verdict.effect_id):
            return verdict
        others = dedup.judge(earlier[:-1], self._wish.nature)  # all but the same call
        return others if others.action == "hold" else Verdict("go", verdict.effect_id)

    def warnings(self, effects: Effects) -> list[Effect]:
        """All the errors that one `warn` stands for, since the call could be a retry of any."""
        objections = dedup.objections(self._reworded(effects), self._wish.nature)
        return [effect for effect in objections if effect.state == "uncertain"]

    def _reworded(self, effects: Effects) -> list[Earlier]:
        alike = (effects[m.effect_id] for m in self._alike)
        return [self._as_alike(e) for e in alike if not self._keys_tell(e) or self._rewords(e)]

    def _rewords(self, effect: Effect) -> bool:
        """Whether it has this key and no outcome yet, which a `Conflict` would be there to tell."""
        request = self._wish.keyed
        if not request or effect.key != request.key or effect.at_rest:
            return False
        return bool(sharing.differences(effect, dedup.with_tokens_of(effect, request)))

    def _keys_tell(self, effect: Effect) -> bool:
        """Whether both have a business key. One from before its contract had a key has none."""
        first = self._first.get(effect.id)
        is_made_up = first and not first.request and _OLD_KEY.fullmatch(effect.key or "")
        return bool(self._wish.keyed) and dedup.is_business_key(effect.key) and not is_made_up

    def _repeated(self, effects: Effects) -> Effect | None:
        """The effect that the call is the same as. A token names its own, if that has succeeded."""
        tokened = self._tokened
        if tokened and dedup.stands(effects[tokened]) and not self._is_meant(tokened):
            return effects[tokened]
        return effects[self._same] if self._same else None

    def _first_outcome(self, effects: Effects) -> Verdict | None:
        """What this very response was given, when its saved state was resumed before."""
        for mention in reversed(self._here):
            effect = effects[mention.effect_id]
            stands = effect.state in ("confirmed", "uncertain") or not effect.resolved
            if mention.how == "asked" and (stands or _is_final(effect)):
                return Verdict("join", effect.id)
            if mention.how != "asked" and stands:
                action = _STOPPED[mention.how]
                if effect.state == ("uncertain" if action in ("warn", "doubt") else "confirmed"):
                    return Verdict(action, effect.id)
        return None

    def _latest_same(self) -> str:
        """An old state that is resumed is judged by its own turn, and not by later ones."""
        own = [m for m in self._own if m.how in ("asked", "declined", "doubted")]
        near = [
            number
            for number, m in enumerate(own)
            if conversation_position.is_in_turn(m, self._place) or m.effect_id not in self._hearings
            or (m.token and m.token == self._wish.token)
        ]  # fmt: skip
        if self._wish.twin and not near:
            return self._wish.twin
        # A token can bring an older effect up again, which does not make that one the latest.
        ids = dict.fromkeys(m.effect_id for m in (own[: near[-1] + 1] if near else own))
        return next(reversed(ids), "")

    def _latest_with_its_token(self) -> str:
        token = self._wish.token
        own = (m for m in reversed(self._own) if m.how in ("asked", "declined", "doubted"))
        return next((m.effect_id for m in own if token and m.token == token), "")

    def _open_rewordings(self) -> Iterator[CallBinding]:
        """The tool's other calls, unless this model has had a result or a refusal of them."""
        wish, place = self._wish, self._place
        for id, first in self._first.items():
            if first.tool != wish.tool or self._is_own(first):
                continue
            if conversation_position.is_same_call(
                first, place
            ):  # a resume can make up another time or id
                if first.fingerprint in wish.along:
                    continue
            elif conversation_position.is_beside(first, place):
                continue
            if all(m.error or self._is_lost(m) for m in self._heard(id)):
                yield first

    def _heard(self, id: str) -> list[CallBinding]:
        return [
            m for m in self._hearings.get(id, ()) if conversation_position.is_past(m, self._place)
        ]

    def _is_lost(self, heard: CallBinding) -> bool:
        """Whether it was heard in a task that went wrong, and is now done again from nothing."""
        place = self._place
        if conversation_position.is_in_turn(heard, place) or heard.call in place.answered:
            return False
        if place.stamp.is_of_same_task(heard.request):
            return True
        is_cut_short = self._order[heard] > self._ended and bool(
            heard.request or not place.stamp.response
        )
        return is_cut_short or (heard.turn == place.turn and _turn(heard) in self._erred)

    def _is_cut_short(self, m: CallBinding) -> bool:
        """Whether its run never ended. A later request may take that task up from its start."""
        request = self._place.stamp.request
        return self._order[m] > self._ended and bool(request) and m.request not in ("", request)

    def _is_missed(self, effect: Effect) -> bool:
        """Whether this model lacks the outcome that the effect has now."""
        erred = effect.state == "uncertain"
        return not any(
            bool(m.error) == erred
            for m in self._hearings.get(effect.id, ())
            if conversation_position.is_past(m, self._place) or self._may_be_past(m)
        )

    def _may_be_past(self, heard: CallBinding) -> bool:
        """Where a trimmed history looks like a second resume, no stored success is handed out."""
        unsure = self._wish.nature.harmless or not conversation_position.is_exact(
            heard, self._place
        )
        return unsure and heard.call not in self._place.cut

    def _is_recent(self, id: str) -> bool:
        return any(
            m.effect_id == id and conversation_position.is_in_turn(m, self._place)
            for m in self._own
        )

    def _as_same(self, effect: Effect, effects: Effects) -> Earlier:
        id, wish, place = effect.id, self._wish, self._place
        own = [m for m in self._own if m.effect_id == id]
        hearings = self._hearings.get(id, [])
        rerun = (
            bool(wish.keyed)
            or id == wish.twin
            or any(m.token and m.token == wish.token for m in own)
            or any(self._is_in_doubt(effects[other]) for other in self._of_its_task(id))
            or any(map(self._is_cut_short, own))
            or self._has_outlived_a_doubt(id)
            or (bool(hearings) and self._is_lost(hearings[-1]))
            or any(
                conversation_position.is_in_turn(m, place)
                and conversation_position.is_in_other_run(m, place)
                for m in own
            )
        )
        return Earlier(
            effect,
            same=True,
            missed=self._is_missed(effect),
            recent=self._is_recent(id),
            overtaken=any(_has_acted(effects[other]) for other in self._since(id)),
            rerun=rerun,
        )

    def _as_alike(self, effect: Effect) -> Earlier:
        erred = effect.state == "uncertain"
        heard = [m for m in self._heard(effect.id) if bool(m.error) == erred]
        missed = all(map(self._is_lost, heard))
        return Earlier(effect, alike=True, missed=missed, told=erred and self._is_warned(effect.id))

    def _is_warned(self, id: str) -> bool:
        place, later = self._place, self._all[self._order[self._first[id]] :]
        for heard in self._heard(id):
            has_spoken = heard.turn != place.turn and not conversation_position.is_in_turn(
                heard, place
            )
            if heard.error == "deliberate" and has_spoken:
                return True
        warned = set()
        for m in (m for m in later if m.tool == self._wish.tool):
            if m.how == "asked" and m.fingerprint in warned:
                return True
            if m.how == "warned":
                warned.add(m.fingerprint)
                is_seen = conversation_position.is_in_turn(m, place) or m.call in place.answered
                if self._wish.matches(m) and is_seen and conversation_position.is_past(m, place):
                    return True
        return False

    def _since(self, id: str) -> list[str]:
        """The writes that this model has made after it, in this turn."""
        asked = [m for m in self._own if m.effect_id == id and m.how == "asked"]
        if not (asked and self._is_recent(id)):
            return []
        last, harmless = asked[-1], self._wish.nature.harmless
        return [
            other
            for other, m in self._first.items()
            if self._order[m] > self._order[last] and _response(m) != _response(last)
            if harmless
            or conversation_position.is_past(m, self._place)  # any makes a stored success stale
            if not dedup.is_named_like_a_read(m.tool)
        ]

    def _of_its_task(self, id: str) -> list[str]:
        """The other writes of the turns in which it was asked for, but for those under way here."""
        turns = self._turns_of(id)
        met = {m.effect_id for m in self._all if _turn(m) in turns and m.how != "ended"}
        latest = {(m.tool, m.fingerprint): m for m in self._first.values()}
        return [
            m.effect_id
            for m in latest.values()
            if m.effect_id in met
            and m.effect_id != id
            and not conversation_position.is_beside(m, self._place)
        ]

    def _turns_of(self, id: str) -> set[str]:
        own = [m for m in self._own if m.effect_id == id]
        # Until a run ends, what the user says only takes the same task up again.
        is_open = any(self._order[m] > self._ended for m in own)
        return set(map(_turn, own + self._all[self._ended + 1 :] * is_open))

    def _has_outlived_a_doubt(self, id: str) -> bool:
        """Whether a later write of its task was in doubt during this run.

        A task that is run again can settle that doubt before it comes to this write.
        """
        if not (first := self._first.get(id)):
            return False
        turns, this_run = self._turns_of(id), self._all[self._ended + 1 :]
        met = {(m.tool, m.fingerprint) for m in this_run}
        for other, m in self._first.items():
            is_later = self._order[m] > self._order[first] or _response(m) == _response(first)
            if other == id or not is_later or _turn(m) not in turns:
                continue
            if (m.tool, m.fingerprint) not in met or conversation_position.is_beside(
                m, self._place
            ):
                continue
            heard = self._hearings.get(other, [])
            was_missed = heard and self._order[m] < self._ended < self._order[heard[0]]
            if was_missed or any(one.error not in ("", "harmless") for one in heard):
                return True
        return False

    def _is_in_doubt(self, effect: Effect) -> bool:
        hearings = self._hearings.get(effect.id, ())
        nature = Nature(harmless=any(m.error == "harmless" for m in hearings))
        return dedup.in_doubt(effect, nature, missed=not hearings)

    def _is_meant(self, id: str) -> bool:
        """A permission is used up by the tool's next write, which may be it in other words."""
        place, meant = self._place, False
        for m in self._all:
            if (
                m.how == "again"
                and m.effect_id == id
                and conversation_position.is_in_turn(m, place)
            ):
                meant = True
            elif m is self._first.get(m.effect_id) and m.tool == self._wish.tool:
                meant = meant and conversation_position.is_beside(m, place)
        return meant


def _turn(mention: CallBinding) -> str:
    return mention.request or mention.turn


def _response(mention: CallBinding) -> tuple[object, ...]:
    inner = [level[:2] for level in mention.inner]
    return _turn(mention), mention.response or mention.step, inner


def _has_acted(effect: Effect) -> bool:
    return effect.outcome == "confirmed"


def _is_final(effect: Effect) -> bool:
    return effect.state in ("refused", "dropped") and effect.refusal != PAUSED
