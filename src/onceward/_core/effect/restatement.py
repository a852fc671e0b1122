"""The effects of a key as a restatement holds them: what a remainder has, and every other field."""

from collections.abc import Callable, Iterable
from typing import Any

from ..records.pruned import Pruned
from ..records.types import Fact, Json
from . import remainder
from .state import Effect
from .traces import Suspicion

# Each with the way to read it.
REST: dict[str, Callable[[Json], Any]] = {
    **dict.fromkeys(("partial", "deferred", "queued", "reprieved"), bool),
    **dict.fromkeys(("troubled", "prompted"), float),
    **dict.fromkeys(("dispute", "code"), str),
    **dict.fromkeys(("send_by", "waiting"), dict),
    **dict.fromkeys(("completions", "losses"), tuple),
    "suspicion": Suspicion._make,
    "pruned": Pruned._make,
}


def stored(effects: Iterable[Effect]) -> dict[str, Json]:
    generations, rest = {}, {}
    for effect in effects:
        generations[effect.id[32:]] = remainder.stored(effect)
        for one in filter(None, (effect, effect.undo)):
            fields = ((name, getattr(one, name)) for name in REST)
            rest[one.id] = {name: value for name, value in fields if value != getattr(Effect, name)}
    return {"effects": generations, "rest": rest}


def effects(fact: Fact) -> dict[str, Effect]:
    found, rest = remainder.effects(fact, None), fact.record.body["rest"]
    for effect in found.values():
        for one in filter(None, (effect, effect.undo)):
            vars(one).update({name: REST[name](value) for name, value in rest[one.id].items()})
    return found
