"""A resource's state: who is next, and what a restatement stands for."""

import json
import random

import pytest

from onceward._core.isolation import resource
from onceward._core.isolation.resource import CALL, Resource
from onceward._core.records import restated
from onceward._core.records.types import Fact, Head, Impossible, Record, Tail

PARTIES = [*(f"1:job {n}" for n in range(90)), *(f"{CALL}effect {n}" for n in range(10))]


class Plainly:
    """The order of a queue as released ledgers have it. A grant is implied, and is not recorded."""

    def __init__(self):
        self.holders, self.queue, self.began = {}, {}, {}

    def apply(self, record):
        party = record.body["by"]
        if record.kind == "queued":
            group = None if party in self.holders else record.body["group"]
            self.queue[party] = group if self.queue.get(party, group) == group else None
            self.began = {p: self.began.get(p, record.body["began"]) for p in self.queue}
            order = sorted(self.queue, key=lambda p: 0.0 if p in self.holders else self.began[p])
            self.queue = {p: self.queue[p] for p in order}
        elif record.kind != "wrote":
            self.queue.pop(party, None)
        if record.kind == "ended" and not record.body["lingers"]:
            del self.holders[party]
        for party, group in list(self.queue.items()):
            if any(group is None or g != group for p, g in self.holders.items() if p != party):
                break
            self.holders[party] = self.queue.pop(party)


def queued(party, group=None, began=1.0):
    body = {"app": "shop", "resource": "till", "by": party, "group": group, "began": began}
    return Record("queued", "", body)


def any_record(chance, state, parties):
    kind = chance.choice(["queued"] * 3 + ["withdrew", "wrote", "ended", "ended"])
    if kind == "queued" or not state.holders:
        return queued(chance.choice(parties), chance.choice([None, "a", "a"]), chance.randint(1, 5))
    if kind == "withdrew":
        return Record(kind, "", {"by": chance.choice(parties)})
    body = {"lingers": chance.choice([[], [], ["effect"]]), "setback": chance.random() < 0.3}
    return Record(kind, "effect", {"by": chance.choice(list(state.holders)), **body})


def after(state, record):
    state = state.copy()
    state.apply(Fact(record, 1.0, 1))
    return state


def restatement(state, **changes):
    return restated.record(json.loads(json.dumps(state.stored())) | changes, "this ledger")


@pytest.mark.parametrize("parties", [PARTIES, PARTIES[-12:-8]])
def test_records_imply_the_grants_that_they_always_have(parties):
    chance, state, plain = random.Random(1), Resource(), Plainly()
    for _ in range(3000):
        before, waited = state, list(plain.queue)
        state = after(before, record := any_record(chance, state, parties))
        plain.apply(record)

        assert list(state.queue.items()) == list(plain.queue.items())
        assert {party: claim.group for party, claim in state.holders.items()} == plain.holders
        assert (list(before.queue), len(state.queue)) == (waited, len(plain.queue))
        assert state.queue.gone_since(before.queue) == [p for p in waited if p not in plain.queue]


@pytest.mark.parametrize("parties", [PARTIES, PARTIES[-12:-8]])
def test_whoever_begins_at_a_restatement_goes_on_as_whoever_read_it_all(parties):
    chance, whole, late = random.Random(2), Resource(), Resource()
    for number in range(2000):
        if number % 20 == 19:
            record, late = restatement(whole), Resource()
        else:
            record = any_record(chance, whole, parties)
        whole, late = after(whole, record), after(late, record)

        assert (late.stored(), late.row()) == (whole.stored(), whole.row())


def test_a_restatement_must_agree_with_the_records_before_it():
    state = after(Resource(), queued("1:job"))

    with pytest.raises(Impossible):
        after(state, restatement(state, holders=[]))


def test_restatements_grow_no_faster_than_the_queue():
    state, entries = Resource(), 0
    for number in range(20 * resource.RESTATE_AFTER):
        state = after(state, queued(f"1:job {number}"))
        if state.is_due_to_restate():
            state, entries = after(state, restatement(state)), entries + len(state.queue)

    assert entries <= state.length


def test_only_a_restatement_for_this_ledger_stands_for_skipped_records():
    def fault(record, ledger):
        tail = Tail([Fact(record, 1.0, 1)], Head(8, "seal"))
        return restated.vetted("resource:till", Head(7, "before"), tail, ledger).fault

    assert not fault(restatement(Resource()), "this ledger")
    assert fault(restatement(Resource()), "another one")
    assert fault(queued("1:job"), "this ledger")
