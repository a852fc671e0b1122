"""What a message from outside proves of an effect, put to the rules themselves."""

import math
import random

import pytest
from support.story import Story

from onceward._core.effect import evidence, steps
from onceward._core.effect.evidence import Reply
from onceward._core.messaging.message import Letter, Message
from onceward._core.records.types import Now, Record


def report(story, seen, result=None, round=0, arrived=None):
    """Whether it was news."""
    message = Message()
    message.id, message.letter = "msg-1", Letter("webhook:psp", "events", "evt_1", None)
    message.created = story.now if arrived is None else arrived
    if record := evidence.reported(story.effect, round, Reply(seen, "", result), message):
        story.add(record)
    return record is not None


def confirm(story, attempt, result):
    story.add(evidence.observed(story.effect, attempt, Reply("confirmed", "", result), story.now))


def ruled_out_and_sent_again(**contract):
    story = Story(lookup=True, settles_in=1, **contract)
    story.reply("unknown")
    story.look("absent")
    assert story.effect.state == "ready"
    story.send()
    return story


@pytest.mark.parametrize("reply", ["unknown", "pending"])
@pytest.mark.parametrize("overtakes", [False, True])
@pytest.mark.parametrize(("seen", "state"), [("confirmed", "confirmed"), ("refused", "refused")])
def test_it_settles_the_only_attempt_before_or_after_its_reply(seen, state, overtakes, reply):
    story = Story()
    if not overtakes:
        story.reply(reply)

    assert report(story, seen)
    if overtakes:
        story.reply(reply)

    assert (story.effect.state, story.effect.doubts, story.key.busy) == (state, [], False)
    assert not report(story, seen)


def test_a_lookup_that_overtakes_a_pending_reply_settles_it_too():
    story = Story(lookup=True)
    story.reply("unknown", ended=False)
    story.look("confirmed")

    story.reply("pending")

    assert steps.settled_at(story.effect) == 0


def test_an_attempt_in_flight_stays_unsettled_until_its_call_ends():
    story = Story()

    report(story, "confirmed", "ch_1")

    assert (story.effect.result, steps.settled_at(story.effect)) == ("ch_1", None)
    confirm(story, 1, {"id": "ch_1"})
    assert (story.effect.state, story.effect.result) == ("confirmed", "ch_1")


def test_other_attempts_stay_unsettled():
    story = Story(idempotent=True)
    story.reply("unknown")
    story.send()
    story.reply("unknown", attempt=2)

    report(story, "confirmed")

    assert (story.effect.state, len(story.effect.doubts)) == ("confirmed", 2)
    assert steps.settled_at(story.effect) == math.inf


@pytest.mark.parametrize(
    ("contract", "state"), [({"idempotent": True}, "unknown"), ({"dedupes_for": 99}, "refused")]
)
def test_a_refusal_speaks_for_several_attempts_only_where_the_id_was_known(contract, state):
    story = Story(**contract)
    story.reply("unknown")
    story.send()
    story.reply("unknown", attempt=2)

    report(story, "refused")

    assert story.effect.state == state


def test_a_refusal_may_be_that_of_an_earlier_attempt():
    story = ruled_out_and_sent_again()
    story.reply("unknown", attempt=2)
    report(story, "refused")
    assert story.effect.state == "unknown"

    confirm(story, 2, "ch_2")

    assert not report(story, "refused")
    assert story.effect.state == "confirmed"


def test_a_refusal_does_not_erase_a_part():
    story = Story()
    story.reply("unknown")
    report(story, "partial")

    report(story, "refused")

    assert (story.effect.state, story.effect.partial) == ("unknown", True)


@pytest.mark.parametrize("seen", ["confirmed", "refused"])
def test_agreement_is_no_news(seen):
    story = Story()
    story.reply(seen)

    assert not report(story, seen, "another rendering")


@pytest.mark.parametrize("first", ["reply", "report"])
@pytest.mark.parametrize(("one", "other"), [("confirmed", "refused"), ("refused", "confirmed")])
def test_it_and_a_reply_that_disagree_are_a_dispute(first, one, other):
    story = Story()
    if first == "reply":
        story.reply(one)
    report(story, other)
    if first == "report":
        story.reply(one)

    assert (story.effect.state, story.next) == ("disputed", "hold")


@pytest.mark.parametrize("seen", ["confirmed", "partial"])
@pytest.mark.parametrize(("by", "told"), [("person", "a person had said"), ("lookup", "ruled out")])
def test_it_disputes_a_ruling_once(seen, by, told):
    story = Story(lookup=True, settles_in=1)
    story.reply("unknown")
    story.decide(happened=False) if by == "person" else story.look("absent")

    report(story, seen)

    assert story.next == "hold" and told in story.effect.dispute
    story.decide(happened=False)
    assert not report(story, seen)
    story.send()
    assert not report(story, seen)


def test_the_id_of_a_spent_round_is_a_dispute_and_settles_no_later_attempt():
    story = Story(void=True)
    story.reply("unknown")
    story.add(Record("voiding", "e-1", {}))
    story.look("absent", hook="void")
    story.send()

    assert not report(story, "refused", round=0)
    report(story, "confirmed", round=0)
    story.reply("unknown", attempt=2)

    assert "ruled out, and it was sent again" in story.effect.dispute
    assert [attempt.number for attempt in story.effect.doubts] == [2]


def test_the_id_of_the_present_round_settles_it():
    story = Story(void=True)
    story.reply("unknown")
    story.add(Record("voiding", "e-1", {}))
    story.look("absent", hook="void")
    story.send()
    story.reply("unknown", attempt=2)

    assert not report(story, "confirmed", round=2)
    report(story, "confirmed", round=1)

    assert (story.effect.state, story.effect.doubts) == ("confirmed", [])


@pytest.mark.parametrize("order", ["reply, report", "report, reply", "report, report"])
@pytest.mark.parametrize(("result", "state"), [("ch_2", "confirmed"), ("ch_1", "disputed")])
def test_results_tell_a_second_send_from_one_that_was_ruled_out(order, result, state):
    story = ruled_out_and_sent_again()
    ways = {
        "reply": lambda result: confirm(story, 2, result),
        "report": lambda result: report(story, "confirmed", result),
    }
    first, second = order.split(", ")

    ways[first]("ch_2")
    ways[second](result)

    assert story.effect.state == state


@pytest.mark.parametrize(
    ("contract", "state"), [({}, "disputed"), ({"dedupes_for": 99}, "confirmed")]
)
def test_what_arrived_before_a_second_send_speaks_of_the_first(contract, state):
    story = ruled_out_and_sent_again(**contract)
    story.reply("unknown", attempt=2)

    report(story, "confirmed", arrived=story.effect.attempts[1].started - 0.5)

    assert story.effect.state == state


CONTRACTS = [
    {},
    {"dedupes_for": 999},
    {"idempotent": True},
    {"lookup": True, "settles_in": 0},
    {"lookup": True, "settles_in": 0, "dedupes_for": 999},
]


@pytest.mark.parametrize("contract", CONTRACTS, ids=str)
def test_a_truthful_provider_is_believed_and_never_disputed(contract):
    """Its webhooks come at any time, and more than once."""
    for seed in range(300):
        dice, story = random.Random(seed), Story(**contract)
        fate = dice.choice(["confirmed", "refused"])
        said = Reply(fate, "", "ch_1" if fate == "confirmed" else None)
        landed = arrived = dice.random() < 0.5
        for _ in range(12):
            last, now = story.effect.attempts[-1], story.now
            if landed and dice.random() < 0.3:
                report(story, fate, said.result)
            elif last.seen is None:
                replies = [said, Reply("pending")] if arrived else [Reply("not_sent")]
                reply = dice.choice([*replies, Reply("unknown")])
                story.add(evidence.observed(story.effect, last.number, reply, now))
            elif story.next == "send":
                story.send()
                arrived = dice.random() < 0.5
                landed = landed or arrived
            elif story.next == "lookup":
                answer = said if landed else Reply("absent")
                effect = story.effect
                story.add(evidence.looked(effect, effect, "lookup", answer, Now(now, now)))
            assert story.effect.dispute is None, seed
            assert story.effect.outcome in (None, fate), seed
        if landed and fate == "confirmed":
            report(story, fate, said.result)
            assert (story.effect.state, story.effect.result) == (fate, "ch_1"), seed


@pytest.mark.parametrize(("seen", "state"), [("confirmed", "disputed"), ("refused", "unknown")])
def test_what_arrived_before_an_attempt_began_does_not_speak_of_it(seen, state):
    story = Story()
    story.reply("not_sent")
    arrived = story.now
    story.now += 1
    story.send()
    story.reply("unknown", attempt=2)

    report(story, seen, arrived=arrived)

    assert story.effect.state == state
