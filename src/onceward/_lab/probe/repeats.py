"""Is a repeat harmless, be it because of its id or by nature?

For an undo, a confirm or a cancel, a repeat under a new id need not show. But a repeat that
succeeds with another result is never called harmless.
"""

from ..._core.effect.evidence import Reply
from ..._core.records.types import Json
from .trial import Begin, Gauge, denied, fresh_id, result_of, together, told
from .verdicts import Refuted, Untested, shown, went

AT_ONCE = 8
BURSTS = 3


async def deduplicates(begin: Begin, gauge: Gauge) -> str:
    evidence, of_sequel = await _repeat(begin, gauge, with_result=True)
    if not (gauge.twin_shows or denied(gauge.twin) or of_sequel):
        raise Untested(
            "a repeat under a new id changes nothing either, so nothing shows that the id counts"
        )
    return f"{evidence}, with the original result"


async def is_idempotent(begin: Begin, gauge: Gauge) -> str:
    evidence, _ = await _repeat(begin, gauge, with_result=False)
    if gauge.twin_shows and not (await begin()).terms.id_argument:
        raise Refuted(
            "a repeat under a new id took effect, so it is harmless only while its id is "
            f"remembered, which is dedupes_for: {gauge.evidence}"
        )
    return evidence


async def _repeat(begin: Begin, gauge: Gauge, with_result: bool) -> tuple[str, bool]:
    trial, id = await begin(), fresh_id()
    none, first, one = await trial.do_in_view(id)
    again = await trial.send(id)
    if (two := await trial.observe()) != one:
        raise Refuted(f"a repeat under the same id took effect: {went(none, one, two)}")
    if with_result:
        _require_original(first, again)
    elif again.seen != "confirmed" and again.result and not denied(again):
        raise Untested(f"the repeat was {told(again)}")
    elif trial.sequel and again.seen == "confirmed" and _differ(first, again):
        # Nothing has shown that the observation would see a second undo, as it did for a write.
        raise Untested("the repeat had another result, so it may have acted out of view")
    if trial.change(none, one) != gauge.one:
        raise Untested(
            "a repeat changed nothing, but concurrent ones cannot be judged, as one effect looks "
            "different in each trial. Observe a count"
        )
    for _ in range(BURSTS):
        await _burst(begin, gauge, with_result)
    evidence = f"a repeat, and {BURSTS} times {AT_ONCE} at once, each left one effect"
    return evidence, trial.sequel is not None


async def _burst(begin: Begin, gauge: Gauge, with_result: bool) -> None:
    trial, id = await begin(), fresh_id()
    none = await trial.observe()
    replies = await together(*(trial.send(id) for _ in range(AT_ONCE)))
    after = await trial.observe()
    confirmed = [reply for reply in replies if reply.seen == "confirmed"]
    if not confirmed and after == none:
        raise Untested(f"none of {AT_ONCE} calls at once succeeded: one was {told(replies[0])}")
    if trial.change(none, after) != gauge.one:
        raise Refuted(
            f"{AT_ONCE} calls at once under one id did not leave one effect: {went(none, after)}"
        )
    if with_result:
        # While the first is running, the others may be turned away, but not for good.
        answers = [*confirmed, *(reply for reply in replies if reply.stored), await trial.send(id)]
        for answer in answers:
            _require_original(answers[0], answer)
        _require_still(after, await trial.observe())


def _require_original(first: Reply, again: Reply) -> None:
    if denied(again):
        raise Refuted(f"a repeat did not get the original result, but was {told(again)}")
    if again.seen != "confirmed":
        raise Untested(f"the repeat was {told(again)}")
    if _differ(first, again):
        results = f"{shown(result_of(again))} for {shown(result_of(first))}"
        raise Refuted(f"a repeat did not get the original result: {results}")


def _differ(first: Reply, again: Reply) -> bool:
    """One that `skip_if` has kept back has no result."""
    return bool(first.result and again.result) and result_of(again) != result_of(first)


def _require_still(before: Json, after: Json) -> None:
    if after != before:
        raise Refuted(f"a repeat after concurrent ones took effect: {went(before, after)}")
