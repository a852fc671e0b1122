"""Who has signed in. Sessions live in this process alone, so nothing on a disk can forge one."""

import secrets
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from . import operators
from .operators import Operator

LIFETIME = 12 * 3600
MOST_OF_ONE = 20  # sessions of one operator
MOST_FAILURES = 10  # of one address, in one window
WINDOW = 60
MOST_ADDRESSES = 10_000


@dataclass(slots=True)
class Session:
    operator: Operator
    ends: float
    token: str = field(default_factory=secrets.token_urlsafe, repr=False)
    csrf: str = field(default_factory=secrets.token_urlsafe, repr=False)
    flashes: list[tuple[str, str]] = field(default_factory=list)


class Throttled(Exception):
    pass


class Sessions:
    def __init__(self, path: Path, clock: Callable[[], float] = time.time) -> None:
        self.path = path
        self._clock = clock
        self._live: dict[str, Session] = {}
        self._failures: Counter[str] = Counter()
        self._window = clock()

    def begin(self, name: str, password: str, address: str) -> Session | None:
        now = self._clock()
        if abs(now - self._window) >= WINDOW:
            self._window, self._failures = now, Counter()
        if self._failures[address] >= MOST_FAILURES or len(self._failures) >= MOST_ADDRESSES:
            raise Throttled
        if not (operator := operators.identify(self.path, name, password)):
            self._failures[address] += 1
            return None
        theirs = [s for s in self._live.values() if s.operator.name == operator.name]
        for oldest in theirs[: 1 - MOST_OF_ONE]:
            self.end(oldest.token)
        session = Session(operator, now + LIFETIME)
        self._live[session.token] = session
        return session

    def find(self, token: str) -> Session | None:
        """Reads the file each time, so that any change holds from the next request."""
        if not (session := self._live.get(token)):
            return None
        current = operators.load(self.path).get(session.operator.name.lower())
        if current and current.sha256 == session.operator.sha256 and self._clock() < session.ends:
            if current.limits != session.operator.limits:
                session.flashes = []
            session.operator = current
            return session
        self.end(token)
        return None

    def end(self, token: str) -> None:
        self._live.pop(token, None)
