"""The verdict of `onceward chaos` on messages, given facts that the test makes up."""

import pytest

from onceward._lab.chaos import appends
from onceward._lab.chaos.blows import Dealt
from onceward._lab.chaos.bus import verdict
from onceward._lab.chaos.bus.journal import Note
from onceward._lab.chaos.bus.plan import FORWARDS, UNWANTED, Item, Kind, line
from onceward._lab.chaos.judge import Result
from onceward._lab.chaos.script import Blow

PLAIN = Item("a", Kind.PLAIN)
COMMITTED = Item("a", Kind.IN_TRANSACTION)


def counts(items, applied, dealt=(), sent=(), **more):
    entries = [("sent", *copy) for copy in sent]
    entries += [("applied", *name.partition("#")[::2]) for name in applied.split()]
    facts = {"acknowledged": {(item.name, "") for item in items}} | more
    verdict.judge(result := Result(0), verdict.Facts(items, entries=entries, **facts), dealt)
    assert bool(result.problems) == any("violations" in name for name in +result.counts)
    return +result.counts


def found(*args, **more):
    return [name.split("/")[-1] for name in counts(*args, **more) if "violations" in name]


def test_a_message_must_be_applied_once():
    assert found([PLAIN], "a") == []
    assert found([PLAIN], "a a") == ["twice"]
    assert found([PLAIN], "") == ["lost"]
    assert found([PLAIN], "", unfinished={"a"}) == ["stuck"]
    assert found([PLAIN], "a", acknowledged=set()) == ["stuck"]
    assert found([PLAIN], "a", wrong=["A forgery got a receipt."]) == ["wrong_answer"]


def test_what_a_handler_sends_stands_just_if_its_row_does():
    forwards = [PLAIN._replace(does=(FORWARDS,))]
    assert found(forwards, "a a/forwards") == []
    assert found(forwards, "a") == ["lost"]
    assert found(forwards, "a/forwards") == ["lost", "unwanted"]


def test_a_transaction_in_doubt_is_judged_by_its_row():
    second = {"acknowledged": {("a", "2")}}
    both = [("a", "1"), ("a", "2")]
    assert found([COMMITTED], "a#1 a#2", sent=both, **second) == []
    assert found([COMMITTED], "a#2", sent=both, **second) == ["lost"]
    assert found([COMMITTED], "a#1 a#2", sent=both[1:], **second) == ["unwanted"]
    assert found([COMMITTED], "", **second) == ["lost"]


@pytest.mark.parametrize("kind", UNWANTED)
def test_no_handler_may_even_see_a_void_message(kind):
    void = [Item("a", kind)]
    assert found(void, "") == []
    assert found(void, "a") == ["unwanted"]
    assert found(void, "", begun=[Note(0, 1, "begun", "a", "x")]) == ["unwanted"]


def test_order_counts_within_a_line():
    items = [*line("a", Kind.ORDERED, 2), *line("b", Kind.ORDERED, 2)]
    assert found(items, "b.0 a.0 a.1 b.1") == []
    assert found(items, "a.0 b.1 a.1 b.0") == ["out_of_order"]


@pytest.mark.parametrize(("at", "pid", "hit"), [(2, 7, 1), (0, 7, 0), (4, 7, 0), (2, 8, 0)])
def test_a_fault_strikes_a_handler_only_while_it_runs_in_that_worker(at, pid, hit):
    run = {"begun": [Note(1, 7, "begun", "a", "x")], "ended": [Note(3, 7, "ended", "a", "x")]}
    numbers = counts([PLAIN], "a", [Dealt(Blow.WORKER_KILLED, at, [pid])], **run)
    assert numbers["bus/handlers_struck/worker killed"] == hit


def test_a_record_in_a_transaction_is_acknowledged_only_by_its_commit():
    def reply(tag, status):
        return b"C" + (len(tag) + 5).to_bytes(4) + tag + b"\0Z\0\0\0\5" + status

    assert appends.committed(reply(b"COMMIT", b"I"))
    assert not appends.committed(reply(b"ROLLBACK", b"I"))
    assert not appends.committed(reply(b"SELECT 1", b"T"))
