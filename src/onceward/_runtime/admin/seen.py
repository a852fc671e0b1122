"""What a person saw, so that their decision is refused once that is out of date."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._core.effect.key import Key
from ..._core.effect.state import Effect
from ..._core.errors import Conflict
from ..._core.records import on_effect
from ..._core.records.identity import canonical, digest
from ..._core.records.types import Json
from ..._core.workflow.state import Workflow
from ..store import Store
from ..stream import Draft, Stream

FRUITLESS = ("absent", "unknown", "not_sent", "stands")  # answers that leave the question as it was


class Changed(Conflict):
    def __init__(self) -> None:
        super().__init__("It has changed since you saw it. Nothing was recorded.")


class Seen(NamedTuple):
    """The streams that a hold was told from, and a stamp of what matters in them."""

    streams: tuple[Stream[Any], ...]
    effect_id: str
    stamp: str

    @classmethod
    def of(cls, draft: Draft, streams: Sequence[Stream[Any]], effect_id: str) -> "Seen":
        """A stamp is shown to people, so no argument or result goes into it."""
        facts = [_facts(draft.state(stream), effect_id) or stream.head[0] for stream in streams]
        return cls(tuple(streams), effect_id, digest(effect_id, canonical(facts)))


async def decide_on(
    seen: Seen | None, store: Store, streams: Sequence[Stream[Any]], decide: Callable[[Draft], None]
) -> None:
    """Writes a decision. If it rests on what was `seen`, only while that still stands."""
    if seen is None:
        return await store.change(streams, decide, fenced=False)

    def checked(draft: Draft) -> None:
        if Seen.of(draft, seen.streams, seen.effect_id) != seen:
            raise Changed()
        decide(draft)
        for stream in seen.streams if draft.states else ():
            # The ledger compares the ends of only those streams that a write adds to.
            if stream not in draft.states and isinstance(stream.state, Key):
                draft.add(stream, on_effect.NOTED(seen.effect_id, {}))

    await store.change(list({*streams, *seen.streams}), checked, fenced=False)


def _facts(state: object, effect_id: str) -> Json:
    if isinstance(state, Workflow):
        waiting = state.waiting and state.waiting[0]
        why = [state.own_hold, waiting, state.mishap and (state.mishap.kind, state.mishap.slots)]
        done = [len(state.asks), len(state.waived), state.waits.ended]
        return [state.number, state.phase, *why, *done]
    if isinstance(state, Key):
        effect = state.find(effect_id.removesuffix("u"))
        return [effect and _of_effect(effect), [other.id for other in state if other.dispute]]
    return None


def _of_effect(effect: Effect) -> Json:
    look, approval, suspicion = effect.look, effect.approval, effect.suspicion
    return [
        [(attempt.seen, attempt.proof) for attempt in effect.attempts],
        (effect.state, effect.partial, effect.dispute, effect.verified, bool(effect.unstorable)),
        None if look is None or look.seen in FRUITLESS else look.seen,
        (len(effect.reports), len(effect.reactions), effect.decided_by, effect.accepted_by),
        # Arguments change only with an approval, and each approval differs from the last in these.
        approval and (approval.by, str(approval.until), approval.corrected_by),
        suspicion and (suspicion.began, effect.outcome, suspicion.seen in ("found", "clear")),
        (effect.members, effect.crashed),
        effect.undo and _of_effect(effect.undo),
    ]
