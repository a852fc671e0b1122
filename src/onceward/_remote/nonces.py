"""Lets each request of a session pass once. Only its own server knows a session, so memory does."""

from .._bus.intake import FRESH_FOR, Replayed
from .._tasks import elapsed


class Nonces:
    def __init__(self) -> None:
        self._newer: set[int] = set()
        self._older: set[int] = set()
        self._since = elapsed()

    def spend(self, event_id: str) -> None:
        if elapsed() > self._since + 2 * FRESH_FOR:  # by when the older ones are untimely
            self._older, self._newer, self._since = self._newer, set(), elapsed()
        if (nonce := hash(event_id)) in self._newer or nonce in self._older:
            raise Replayed
        self._newer.add(nonce)
