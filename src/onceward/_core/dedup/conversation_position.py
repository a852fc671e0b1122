"""Where in a conversation a call stands, and where an earlier one stands from there. No I/O.

A saved state can be resumed at any time and in any process. So, unlike at the gateway, neither a
clock nor a process's memory can say what a model has heard: only that state and its history can.
"""

import json
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from ..records.identity import canonical, digest
from .call_bindings import CallBinding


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


class Stamp(NamedTuple):
    """What an adapter keeps in the framework's own state, so that it is saved with each pause.

    A history cannot tell two like requests apart once it is dropped, nor two steps once trimmed.
    """

    request: str = ""  # new with each request of the user's; empty if not known
    response: int = 0  # counts the model's responses to it; 0 if they are not counted

    @classmethod
    def of_task(cls, task: str, run: str) -> "Stamp":
        """For a run inside a larger task, which may run its agent again when it is retried."""
        return cls(f"{task}#{run}")

    def is_of_same_task(self, request: str) -> bool:
        return "#" in request and request.partition("#")[0] == self.request.partition("#")[0]

    def next(self) -> "Stamp":
        return self._replace(response=self.response + 1)


class Place(NamedTuple):
    conversation: str
    turn: str  # stands for the history up to the user's request
    step: int  # the model's responses since then
    said: str  # the wording of this call
    beside: frozenset[str] = frozenset()  # those of its response
    before: frozenset[str] = frozenset()  # those of its turn
    echo: bool = False  # its response has the same call twice, and this is not the first
    call: str = ""  # its id and its wording, which outlast a summary of what came before
    together: frozenset[str] = frozenset()  # the same of each call of its response
    earlier: frozenset[str] = frozenset()  # of the earlier responses of its turn
    answered: frozenset[str] = frozenset()  # of all calls whose results the history shows
    cut: frozenset[str] = frozenset()  # of those that the user followed before any result
    stamp: Stamp = Stamp()
    replayed: bool = False  # a workflow's re-run comes here again, with other ids
    may_be_old: bool = False  # its request may have been served by version 0.1.0, with no stamps
    running: Collection[str] = ()  # turns that go on beside it, where its response is not seen
    seen: Collection[str] | None = None  # there, the turns that its model has come by, if known
    inner: tuple["Place", ...] = ()  # where it stands in the sub-agents that this call runs
    run: str = ""  # the run of the sub-agent that it is in, where `inner` cannot tell
    owner: str = ""  # the tenant of the whole run, if that is known

    def around(self, inner: "Place") -> "Place":
        levels = (*self.inner, inner)
        return self._replace(inner=levels, echo=inner.echo, call=inner.call, earlier=inner.earlier)

    @property
    def levels(self) -> tuple[tuple[str, int, str], ...]:
        return tuple((level.turn, level.step, level.said) for level in self.inner)


def place_of(
    conversation: str, history: Sequence[Item], call_id: str, said: str, stamp: Stamp
) -> Place:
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
        _name((call_id, said)),
        frozenset(map(_name, calls)),
        frozenset(_name(call) for response in responses[:-1] for call in response),
        *_answered_and_cut(history),
        stamp,
    )


def _name(call: tuple[str, str]) -> str:
    return digest(canonical(list(call)))


def _answered_and_cut(history: Sequence[Item]) -> tuple[frozenset[str], frozenset[str]]:
    answered: set[str] = set()
    cut: set[str] = set()
    waiting: list[str] = []
    for item in history:
        if item.role == "model":
            waiting += map(_name, item.calls)
        else:
            (answered if item.role == "result" else cut).update(waiting)
            waiting = []
    return frozenset(answered), frozenset(cut - answered)


class Distance(NamedTuple):
    """How a mention stands to a place, in the outermost agent in which the two differ."""

    level: Place
    same_turn: bool  # in that agent
    steps: int  # below 0 if the mention comes first
    said: str


def distance(mention: CallBinding, place: Place) -> Distance:
    counted = _is_counted(mention, place)
    steps = mention.response - place.stamp.response if counted else mention.step - place.step
    found = Distance(place, is_of_request(mention, place), steps, mention.said)
    for (turn, step, said), level in zip(mention.inner, place.inner, strict=False):
        if not found.same_turn or found.steps or found.said != found.level.said:
            break
        found = Distance(level, turn == level.turn, step - level.step, said)
    return found


def _is_counted(mention: CallBinding, place: Place) -> bool:
    return bool(mention.response and place.stamp.response)


def is_of_request(mention: CallBinding, place: Place) -> bool:
    request, response = place.stamp
    if mention.request and request:
        return mention.request == request
    return mention.turn == place.turn and (place.may_be_old or not response)


def is_in_turn(mention: CallBinding, place: Place) -> bool:
    """Whether the user has not spoken between the two."""
    return is_of_request(mention, place) or mention.call in place.earlier


def visible(mentions: Sequence[CallBinding], place: Place, tenant: str = "") -> list[CallBinding]:
    """Leaves out those of other tenants, who may use the same id for a conversation.

    `tenant` is that of the call at this place.
    """
    ours = {"", tenant, *([place.owner] if place.owner else _tenants_shown(mentions, place))}
    own = (m for m in mentions if (m.owner or m.tenant) in ours)
    return [m for m in own if not tenant or m.tenant in ("", tenant)]


def _tenants_shown(mentions: Sequence[CallBinding], place: Place) -> set[str]:
    """Those for whom a run's own request, or its history, has made calls."""
    request = place.stamp.request
    shown = {m.owner or m.tenant for m in mentions if request and m.request == request}
    history = (place.answered | place.cut | place.earlier) - place.together
    makers: dict[str, set[str]] = {}
    for m in mentions:
        if m.call in history or (m.call in place.together and not (request and m.request)):
            makers.setdefault(m.call, set()).add(m.owner or m.tenant)
    # Some models number their calls, so two tenants can have made a call with the same id.
    return shown.union(*(names for names in makers.values() if len(names) == 1))


def is_exact(mention: CallBinding, place: Place) -> bool:
    """Whether their steps can be compared, even if the history has been trimmed."""
    return _is_counted(mention, place) or place.replayed


def is_at(mention: CallBinding, place: Place) -> bool:
    """Whether it is of the same response."""
    level, same_turn, steps, _ = distance(mention, place)
    if not same_turn or steps or level is not (place, *place.inner)[-1]:
        return False
    if is_exact(mention, place) or place.inner:
        return True
    return mention.turn == place.turn and mention.call in place.together


def is_same_call(mention: CallBinding, place: Place) -> bool:
    return is_at(mention, place) and (mention.said, mention.inner) == (place.said, place.levels)


def is_beside(mention: CallBinding, place: Place) -> bool:
    """Whether both were asked for together, so that neither is a retry of the other."""
    level, same_turn, steps, said = distance(mention, place)
    if any(turn in level.running for turn, _, _ in mention.inner):
        return True
    return same_turn and not steps and said in level.beside


def is_past(mention: CallBinding, place: Place) -> bool:
    """Whether this model has come by it, and not just another resume of an earlier state."""
    if mention.call in place.cut:
        return False
    level, same_turn, steps, said = distance(mention, place)
    if not same_turn and level.seen is not None:
        return any(turn in level.seen for turn, _, _ in mention.inner)
    if not same_turn or (mention.call in place.earlier and mention.call not in place.together):
        return True
    is_trimmed = -steps >= level.step
    return steps < 0 and (is_trimmed or said in level.before)


def is_in_other_run(mention: CallBinding, place: Place) -> bool:
    """Whether one of the two is in a run of a sub-agent, and the other is not in that run."""
    if mention.run and place.run:
        return mention.run != place.run
    level, same_turn, _, _ = distance(mention, place)
    if len(mention.inner) != len(place.inner):
        return True
    return bool(place.inner) and not (same_turn and level is place.inner[-1])
