"""Calls with no key that a tool makes on its way. Each is one call across that tool's attempts."""

import itertools
import uuid
from collections.abc import Callable, Iterator

from .._core.records.identity import effect_id_in
from .._runtime.ports import Order
from .scope import Attempt, scope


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
    """The key for a call of that name which has none; None outside any tool."""
    return keys(name) if (keys := numbering()) else None
