"""Does an undo, a cancel or a confirm do what it says?"""

from collections.abc import Awaitable, Callable, Mapping

from ..._contracts.format import Sequel, Undo, Verify
from ..._core.effect.evidence import Reply
from ..._core.records.types import Json
from .trial import Gauge, Subject, Trial, denied, fresh_id, told
from .verdicts import Refuted, Untested, shown, went

# Learns of an effect whose reply was lost, given its id.
Recovery = Callable[[Trial, str], Awaitable[Reply]]


async def neutralizes(undo: Undo, subject: Subject, gauge: Gauge) -> str:
    """Two effects, undone in reverse order: each undo must take back its own, and no more."""
    trial = await subject.begin()
    none, first, one = await trial.do_in_view()
    other = _beside(trial, gauge)
    second = await other.do()
    two = await trial.observe()
    await _take_back(other.then(undo, second), two, one)
    await _take_back(trial.then(undo, first), one, none)
    return f"over two calls and then their undoing, {went(none, one, two, one, none)}"


def _beside(trial: Trial, gauge: Gauge) -> Trial:
    """A twin is the hardest to tell apart, but one key never stands twice."""
    twins = gauge.twin.seen == "confirmed" and not trial.subject.contract.key
    return trial if twins else trial.second()


async def _take_back(undoing: Trial, now: Json, before: Json) -> None:
    reply = await undoing.send(fresh_id())
    after = await undoing.observe()
    if after != before and reply.seen in ("confirmed", "pending") and await undoing.settle():
        after = await undoing.observe()
    if after == before and (reply.seen == "confirmed" or now == before):
        return
    if reply.seen == "confirmed" or denied(reply):
        raise Refuted(
            f"it was {told(reply)}, and {went(now, after)}, where before the effect it was "
            f"{shown(before)}"
        )
    raise Untested(f"it was {told(reply)}")


async def after_a_write(sequel: Sequel, subject: Subject) -> Trial:
    """Another effect stands by, so that a sequel which goes too far has something to hit."""
    await (await subject.begin()).do()
    trial = await subject.begin()
    return trial.then(sequel, await trial.do())


async def verifies(verify: Verify, undo: Undo, subject: Subject) -> str:
    undoing, id = await after_a_write(undo, subject), fresh_id()
    early = await undoing.calls.verify(verify, undoing.scope(id))
    if early.seen == "gone":
        raise Refuted("it called an effect gone that still stood")
    await undoing.do_in_view(id)
    late = await undoing.calls.verify(verify, undoing.scope(id))
    if late.seen != "gone" and await undoing.settle():
        late = await undoing.calls.verify(verify, undoing.scope(id))
    if late.seen == "stands":
        raise Refuted("it said that an undone effect stands")
    if unclear := [answer for answer in (early, late) if answer.seen == "unknown"]:
        raise Untested(f"the answer was {told(unclear[0])}")
    return "it said stands before the undo, and gone after it"


async def undoes_recovered(undo: Undo, subject: Subject, ways: Mapping[str, Recovery]) -> str:
    """An undo works from the reply and the reads around it, which may be others the second time."""
    if not ways:
        raise Untested("no way to recover from a lost reply was established")
    ends = []
    for way, recover in ways.items():
        trial, id = await subject.begin(), fresh_id()
        none, _, one = await trial.do_in_view(id)
        if (known := await recover(trial, id)).seen != "confirmed":
            ends.append(f"{way} does not confirm it")
            continue
        undoing, own = trial.then(undo, known), fresh_id()
        reply = await undoing.send(own)
        if await trial.observe() != none and reply.seen == "confirmed":
            await undoing.settle()
        after = await trial.observe()
        if after != none and await _passes_for_done(undo, undoing, own, reply):
            raise Refuted(
                f"after a lost reply and {way}, it passed for done, but {went(none, one, after)}"
            )
        ends.append(f"after {way} it {'worked' if after == none else 'owned up to residue'}")
    return "with the first reply lost, " + ", and ".join(ends)


async def _passes_for_done(undo: Undo, undoing: Trial, id: str, reply: Reply) -> bool:
    if reply.seen != "confirmed" or not undo.verify:
        return reply.seen == "confirmed"
    return (await undoing.calls.verify(undo.verify, undoing.scope(id))).seen == "gone"


async def confirms(confirm: Sequel, subject: Subject) -> str:
    trial = await subject.begin()
    none, reserved, one = await trial.do_in_view()
    confirming = trial.then(confirm, reserved)
    before = await confirming.observe()
    reply = await confirming.send(fresh_id())
    if reply.seen != "confirmed":
        raise (Refuted if denied(reply) else Untested)(f"it was {told(reply)}")
    if await confirming.observe() == before:
        await confirming.settle()
    after = await confirming.observe()
    if not subject.probe.confirmed:
        if after in (none, one):
            raise Untested(f"{went(none, one, after)}. Say in confirmed how a confirm shows")
    elif after == before:
        raise Refuted(f"it was confirmed, and yet nothing shows it: {went(before, after)}")
    return f"on the confirm, {went(before, after)}"
