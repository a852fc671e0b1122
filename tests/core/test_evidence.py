"""Evidence that arrives in an awkward order, put to the rules themselves."""

import pytest
from support.story import Story

from onceward import Conflict
from onceward._core.effect import evidence, steps
from onceward._core.effect.contract import Contract
from onceward._core.effect.evidence import Reply
from onceward._core.effect.state import BARE
from onceward._core.records.identity import sent_id
from onceward._core.records.types import Now, Record
from onceward._core.safety import holds


@pytest.mark.parametrize("failure", ["not_sent", "refused"])
def test_a_failure_does_not_erase_the_part_that_a_lookup_found(failure):
    story = Story(lookup=True, settles_in=1)
    story.reply("unknown", ended=False)
    story.look("partial")

    story.reply(failure)

    assert (story.effect.state, story.effect.partial, story.next) == ("unknown", True, "lookup")


@pytest.mark.parametrize("found", ["confirmed", "partial"])
@pytest.mark.parametrize("failure", ["not_sent", "refused"])
def test_a_lookup_that_a_failure_overtook_is_disputed(failure, found):
    story = Story(lookup=True, settles_in=1)
    story.reply("unknown", ended=False)
    asked = story.effect
    story.reply(failure)

    story.look(found, asked=asked)

    assert (story.effect.state, story.next) == ("disputed", "hold")


@pytest.mark.parametrize(
    ("began", "result", "disputed"), [(9, None, False), (9, "another", True), (1, None, True)]
)
def test_a_stale_lookup_disputes_a_denial_unless_the_next_attempt_explains_it(
    began, result, disputed
):
    story = Story(lookup=True)
    story.reply("unknown")
    asked = story.effect
    story.decide(happened=False)
    story.send()
    story.reply("confirmed", attempt=2)

    found = Reply("confirmed", "", result)
    record = evidence.looked(asked, story.effect, "lookup", found, Now(began, 10))

    assert bool(record and record.body["dispute"]) == disputed


@pytest.mark.parametrize(("attempts", "settled"), [(1, True), (2, False)])
def test_a_person_does_not_vouch_for_repeats_that_workers_may_have_made_meanwhile(
    attempts, settled
):
    story = Story(idempotent=True)
    story.reply("unknown")
    for attempt in range(2, attempts + 1):
        story.send()
        story.reply("unknown", attempt)

    story.decide(happened=True)
    assert (story.effect.state, not story.effect.doubts) == ("confirmed", settled)


def undo(story):
    story.add(Record("left", "e-1", {"by": "book:7"}))
    story.add(Record("undoing", "e-1", {}))


def repeated(**contract):
    story = Story(idempotent=True, undo=Contract("refund", timeout=1), **contract)
    story.reply("unknown")
    story.send()
    story.reply("unknown", 2)
    story.decide(happened=True)
    return story


def test_a_person_vouches_for_stray_attempts_only_when_they_hold_something_up():
    story = repeated()
    with pytest.raises(Conflict, match="already confirmed"):
        story.decide(happened=True)
    story.add(evidence.decided(story.effect, True, ["receipt"], "Operator", Now(9, 9)))
    assert (story.effect.result, len(story.effect.doubts)) == ("receipt", 2)

    undo(story)
    story.decide(happened=True)
    assert story.effect.doubts == []


def test_stray_attempts_that_have_settled_are_not_blamed_for_an_undo():
    story = repeated(settles_in=5)
    undo(story)
    kinds = [holds.of_effect(story.key, story.key["e-1u"], Now(t, t)).kind for t in (7, 99)]
    assert kinds == ["unsettled", "unsent"]


def test_a_void_with_no_answer_is_asked_again_though_the_effect_is_wanted_once_more():
    story = Story(void=True, dedupes_for=600)
    story.reply("pending")
    story.add(Record("withdrawn", "e-1", {"by": "book:7"}))
    story.add(Record("voiding", "e-1", {}))
    story.look("unknown", hook="void")

    story.add(Record("joined", "e-1", {"by": "book:8"}))

    assert story.next == "void"


def test_an_undo_that_failed_to_leave_is_held_for_the_stray_attempt_that_stops_it():
    story = Story(idempotent=True, undo=Contract("refund", timeout=1))
    story.reply("pending")
    story.send()
    story.reply("confirmed", attempt=2)
    undo(story)
    story.add(Record("attempt", "e-1u", {"until": story.now + 2}))
    story.add(evidence.observed(story.key["e-1u"], 1, Reply("not_sent"), story.now))

    hold = holds.of_effect(story.key, story.key["e-1u"], Now(story.now, story.now))

    assert (hold.kind, hold.effect_id) == ("unsettled", "e-1")


@pytest.mark.parametrize(("seen", "id"), [("partial", "e-1-r1"), ("unknown", "e-1")])
def test_only_work_that_a_person_removed_is_sent_under_a_new_id(seen, id):
    story = Story(dedupes_for=600)
    story.reply(seen)
    story.decide(happened=False)

    story.send()

    assert sent_id("e-1", story.effect.round) == id


@pytest.mark.parametrize(("by", "step"), [(BARE + "1", "hold"), ("book:7", "send")])
def test_what_was_given_up_is_repeated_only_if_it_will_be_undone(by, step):
    story = Story(by, dedupes_for=600, undo=Contract("refund"))
    story.reply("unknown")

    story.add(Record("withdrawn", "e-1", {"by": by}))

    assert story.next == step


@pytest.mark.parametrize(("late_by", "state"), [(0, "confirmed"), (20, "disputed")])
@pytest.mark.parametrize("finder", ["person", "void"])
def test_a_reply_from_beyond_the_window_is_disputed_whoever_found_the_first(finder, late_by, state):
    story = Story(dedupes_for=10, void=True)
    story.reply("unknown")
    story.send()
    story.reply("unknown", attempt=2, ended=False)
    if finder == "person":
        story.decide(happened=True)
    else:
        story.look("confirmed", hook="void")
    story.now += late_by

    story.reply("confirmed", attempt=2)

    assert story.effect.state == state


def test_nobody_decides_a_dispute_while_an_attempt_is_in_flight():
    story = Story(lookup=True, settles_in=1)
    story.reply("unknown")
    story.look("absent")
    story.send()
    story.reply("confirmed", attempt=1)
    assert story.effect.state == "disputed"

    with pytest.raises(Conflict, match="in flight"):
        story.decide(happened=False)


def test_an_attempt_that_was_found_while_it_ran_delays_no_undo():
    story = Story(lookup=True)
    story.reply("unknown", ended=False)
    story.look("confirmed")
    assert steps.settled_at(story.effect) != 0

    story.reply("unknown")

    assert steps.settled_at(story.effect) == 0


def test_a_late_acceptance_does_not_contradict_a_void():
    story = Story(void=True)
    story.reply("unknown", ended=False)
    story.look("absent", hook="void")

    story.reply("pending")

    assert story.next == "send"
