"""Puts evidence to the rules themselves, with no database."""

from onceward._core.effect import evidence, steps
from onceward._core.effect.contract import Contract
from onceward._core.effect.evidence import Reply
from onceward._core.effect.key import Key
from onceward._core.records.types import Fact, Now, Record


class Story:
    """One effect, whose first attempt is in flight. Each step takes a second."""

    def __init__(self, by="book:7", **contract):
        self.key, self.now = Key(), 0
        terms = Contract("charge", timeout=1, **contract).stored
        body = {"app": "shop", "contract": terms, "key": "7", "args": {}, "by": by, "until": 2}
        self.add(Record("intent", "e-1", body))

    @property
    def effect(self):
        return self.key["e-1"]

    @property
    def next(self):
        step = steps.next_step(self.key, self.effect, Now(self.now, self.now))
        return step and step.action

    def add(self, record):
        self.key.apply(Fact(record, self.now, 1))
        self.now += 1

    def send(self):
        self.add(Record("attempt", "e-1", {"until": self.now + 2}))

    def reply(self, seen, attempt=1, ended=True):
        self.add(evidence.observed(self.effect, attempt, Reply(seen), self.now if ended else None))

    def look(self, seen, hook="lookup", asked=None):
        span = Now(self.now, self.now)
        self.add(evidence.looked(asked or self.effect, self.effect, hook, Reply(seen), span))

    def decide(self, happened):
        self.add(evidence.decided(self.effect, happened, [], "Operator", Now(self.now, self.now)))
