"""An agent that runs inside a tool of its own conversation."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from ..._core.dedup.conversation_position import Place


@dataclass
class Outer:
    """The call of a tool that the running code is inside of."""

    app: object
    place: Place
    in_effect: bool  # it, or one around it, is an effect, which holds its workflow's turn
    running: bool = True  # a task that it started can outlive it


_outer: ContextVar[Outer | None] = ContextVar("onceward outer call", default=None)


def outer_of(app: object, conversation: str) -> Outer | None:
    outer = _outer.get()
    if outer and outer.running and outer.app is app and outer.place.conversation == conversation:
        return outer
    return None


def placed(app: object, place: Place) -> Place:
    """A sub-agent's history begins anew each time, so alone it tells no two requests apart."""
    outer = outer_of(app, place.conversation)
    return outer.place.around(place) if outer else place


@contextlib.contextmanager
def inside(app: object, place: Place, is_effect: bool) -> Iterator[None]:
    """An effect runs later, in a copy of the context that is taken here."""
    around = outer_of(app, place.conversation)
    token = _outer.set(outer := Outer(app, place, is_effect or bool(around and around.in_effect)))
    try:
        yield
    finally:
        outer.running = is_effect
        _outer.reset(token)
