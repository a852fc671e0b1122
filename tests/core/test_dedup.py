"""The one rule for a model or a client that calls again, row by row."""

import pytest

from onceward._core.dedup import dedup
from onceward._core.dedup.dedup import Earlier, Nature
from onceward._core.effect.contract import Contract
from onceward._core.effect.key import Key
from onceward._core.records.types import Fact, Record

PLAIN, HARMLESS, CLOSED = Nature(), Nature(harmless=True), Nature(closed_world=True)


def effect(seen):
    key = Key()
    intent = {"by": "c", "app": "a", "contract": Contract("t").stored, "key": "k", "args": {}}
    key.apply(Fact(Record("intent", "e-1", intent | {"until": 9}), 1, 1))
    if seen:
        key.apply(Fact(Record("observed", "e-1", {"attempt": 1, "seen": seen, "ended": 2}), 2, 1))
    return key.latest


@pytest.mark.parametrize(
    ("seen", "facts", "nature", "action"),
    [
        (None, "same", PLAIN, "join"),
        ("unknown", "same overtaken", HARMLESS, "join"),
        ("confirmed", "same missed overtaken", PLAIN, "join"),
        ("confirmed", "same missed recent", HARMLESS, "join"),
        ("confirmed", "same missed recent overtaken", HARMLESS, "go"),
        ("confirmed", "same overlapped overtaken", PLAIN, "join"),
        ("confirmed", "same recent", PLAIN, "decline"),
        ("confirmed", "same recent", CLOSED, "decline"),
        ("confirmed", "same recent rerun", HARMLESS, "go"),
        ("confirmed", "same recent overtaken", PLAIN, "go"),
        ("confirmed", "same", PLAIN, "go"),
        ("confirmed", "same overtaken rerun", PLAIN, "decline"),
        ("refused", "same recent missed", PLAIN, "go"),
        ("uncertain", "same overtaken told", PLAIN, "doubt"),
        ("uncertain", "same recent", HARMLESS, "go"),
        ("uncertain", "same recent", CLOSED, "go"),
        ("uncertain", "same missed", CLOSED, "join"),
        ("uncertain", "alike", PLAIN, "warn"),
        ("uncertain", "alike told", PLAIN, "go"),
        ("uncertain", "alike overlapped", PLAIN, "go"),
        ("uncertain", "alike overlapped missed", PLAIN, "warn"),
        ("uncertain", "alike", CLOSED, "go"),
        ("uncertain", "", PLAIN, "go"),
        ("unknown", "alike told", PLAIN, "hold"),
        ("confirmed", "alike missed", PLAIN, "tell"),
        ("confirmed", "alike missed told", PLAIN, "go"),
        ("confirmed", "alike recent", PLAIN, "go"),
    ],
)
def test_the_table(seen, facts, nature, action):
    earlier = Earlier(effect(seen), **dict.fromkeys(facts.split(), True))

    assert dedup.judge([earlier], nature).action == action


def test_an_idempotency_token_is_no_part_of_a_call_wherever_it_stands():
    args = {"to": "a", "idempotencyKey": "1", "body": [{"X-Idempotency-Key": 2, "request_id": 3}]}

    assert dedup.without_tokens(args) == ({"to": "a", "body": [{"request_id": 3}]}, [2, "1"])
    anew = dedup.with_new_tokens(args, "e-1")
    bare, tokens = dedup.without_tokens(anew)
    assert bare == dedup.without_tokens(args)[0]
    assert [type(token) for token in tokens] == [int, str] and not {2, "1"} & {*tokens}
    assert anew == dedup.with_new_tokens(args, "e-1") != dedup.with_new_tokens(args, "e-2")


def test_which_names_read():
    reads = ["get_user", "listFiles", "billing.search", "crm__find_contact", "GET_ITEM"]
    writes = ["get_or_create", "find_and_replace", "add_to_list", "listen", "check_in", "read.pay"]
    writes += ["search_replace", "query"]

    assert [name for name in reads + writes if dedup.is_named_like_a_read(name)] == reads
