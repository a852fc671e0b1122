"""Calls with no key that a tool makes on its way. Each is one call across that tool's attempts."""

import itertools
import uuid
from collections.abc import Callable, Iterator

from .._core.errors import Misconfigured
from .._core.records.identity import effect_id_in
from .._runtime.ports import Order
from .scope import Attempt, detour, scope


def keys_for(order: Order) -> Callable[[str], str]:
    """Numbers the calls of one attempt. The next attempt arrives at the same keys.

    A hook that asks the provider must get fresh answers, so it has new keys each time.
    """
    effect_id = effect_id_in(order.sent_id) or order.sent_id
    whose = effect_id if order.hook == "send" else f"{effect_id}/{uuid.uuid4().hex[:12]}"
    counts: dict[str, Iterator[int]] = {}
    return lambda name: f"{whose}#{next(counts.setdefault(name, itertools.count(1)))}"


def numbering() -> Callable[[str], str] | None:
    """That of the attempt which is under way here, and of no other."""
    attempt = scope.get()
    return attempt._next_key if isinstance(attempt, Attempt) else None


def next_key(name: str) -> str | None:
    """The key for a call of that name which has none; None outside any tool.

    An agent's tool that delegates has no attempts, and nothing else tells its retry.
    """
    if (way := detour.get()) and way.within is scope.get() and not way.only_reads:
        raise Misconfigured(
            f"An agent's tool that delegates has asked for {name} with no key, so its model's "
            "retry would be a second one. Give that a key. Nothing was sent."
        )
    return keys(name) if (keys := numbering()) else None
