"""Does a lookup or a void say what really became of an effect?

A lookup may go by the arguments alone only if the tool has a key, or if a second such call changes
nothing.
"""

from ..._contracts.expressions import names
from ..._contracts.format import Finder
from ..._core.effect.evidence import Reply
from ..._core.records.types import Json
from .trial import Begin, Gauge, Trial, fresh_id, result_of, together, told
from .verdicts import Refuted, Untested, shown, went

RACES = 3


async def looks_up(lookup: Finder, begin: Begin, gauge: Gauge) -> str:
    trial, id = await begin(), fresh_id()
    none = await trial.observe()
    _require_absent(lookup, await trial.find(lookup, id), "an effect that was not yet sent")
    _require_unchanged(none, await trial.observe(), "asking")
    _, first, one = await trial.do_in_view(id)
    found = await trial.find(lookup, id)
    if found.seen != "confirmed" and await trial.settle():
        found = await trial.find(lookup, id)
    _require_found(lookup, found, first)
    twin = await trial.find(lookup, fresh_id())
    _require_unchanged(one, await trial.observe(), "asking")
    stranger = await (await begin()).find(lookup, fresh_id())
    _require_absent(lookup, stranger, "an effect that was never sent, once another was")
    evidence = f"it found the effect{_with_result(lookup)}, and none that was never sent"
    if twin.seen != "confirmed":
        return evidence
    if gauge.twin_shows and not trial.sequel and not trial.subject.contract.key:
        raise Refuted("it found an id that was never sent, as another had the same arguments")
    return f"{evidence}. It goes by the arguments, so an earlier effect with these looks alike"


async def voids(void: Finder, begin: Begin, gauge: Gauge) -> str:
    trial, barred, id = await begin(), fresh_id(), fresh_id()
    none = await trial.observe()
    answer = await trial.find(void, barred)
    _require_absent(void, answer, "an effect that was never sent")
    if answer.seen != "absent":
        raise Untested("the contract has no absent rule, so the void never bars anything")
    _require_unchanged(none, await trial.observe(), "the void")
    late = await trial.send(barred)
    if (after := await trial.observe()) != none:
        raise Refuted(f"the original took effect after its void: {went(none, after)}")
    if late.seen == "confirmed":
        raise Refuted("the original was barred, and yet its reply reads as confirmed")
    # A new id works, so it was the void that stopped the original.
    _, first, one = await trial.do_in_view(id)
    _require_found(void, await trial.find(void, id), first)
    _require_unchanged(one, await trial.observe(), "the void of an effect that had happened")
    for race in range(RACES):
        await _race(void, await begin(), void_leads=race % 2 == 1)
    return (
        f"it barred a late original, reported one that had happened{_with_result(void)}, and "
        f"was never wrong in {RACES} races"
    )


async def _race(void: Finder, trial: Trial, void_leads: bool) -> None:
    id = fresh_id()
    none = await trial.observe()
    if void_leads:
        answer, _ = await together(trial.find(void, id), trial.send(id))
    else:
        _, answer = await together(trial.send(id), trial.find(void, id))
    after = await trial.observe()
    if answer.seen == ("confirmed" if after == none else "absent"):
        raise Refuted(f"racing the original, it said {told(answer)}, but {went(none, after)}")


def _require_absent(finder: Finder, answer: Reply, what: str) -> None:
    if answer.seen in ("confirmed", "partial", "refused"):
        raise Refuted(f"it reported as {told(answer)} {what}")
    if finder.absent and answer.seen != "absent":
        raise Untested(f"of {what}, the answer was {told(answer)}")


def _require_found(finder: Finder, answer: Reply, first: Reply) -> None:
    if answer.seen in ("absent", "partial", "refused"):
        raise Refuted(f"it reported as {told(answer)} an effect that had happened")
    if answer.seen != "confirmed":
        raise Untested(f"of an effect that had happened, the answer was {told(answer)}")
    if _gives_result(finder) and result_of(answer) != result_of(first):
        results = f"{shown(result_of(answer))} for {shown(result_of(first))}"
        raise Refuted(f"it did not give the original result: {results}")


def _require_unchanged(before: Json, after: Json, what: str) -> None:
    if after != before:
        raise Refuted(f"{what} changed something: {went(before, after)}")


def _gives_result(finder: Finder) -> bool:
    """One that owes nothing to the reply is the contract's own stand-in, and claims nothing."""
    return finder.result is not None and "reply" in names(finder.result)


def _with_result(finder: Finder) -> str:
    return " with its result" if _gives_result(finder) else ""
