"""Does a call that should change nothing leave the observation alone?"""

from collections.abc import Awaitable, Callable

from ..._contracts.expressions import failed, text_of
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from .trial import Subject, Trial
from .verdicts import Refuted, Untested, went


async def changes_nothing(read: Callable[[Trial], Awaitable[Json]], subject: Subject) -> str:
    """Before a write and after it, as a read may make what is missing, or use up what is there."""
    trial = await subject.begin()
    first = await _harmless(read, trial)
    await trial.do_in_view()
    if failed(await _harmless(read, trial)) and failed(first):
        raise Untested(f"the call failed: {shorten(text_of(first))}")
    return f"the observation stayed as it was, both before and after a call of {subject.tool}"


async def _harmless(read: Callable[[Trial], Awaitable[Json]], trial: Trial) -> Json:
    before = await trial.observe()
    reply = await read(trial)
    if (after := await trial.observe()) != before:
        raise Refuted(f"it changed something: {went(before, after)}")
    return reply
