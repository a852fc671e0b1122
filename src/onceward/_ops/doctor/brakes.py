"""Whether a quarantine or a pause keeps effects from being sent, or is about to."""

import json
import shlex

from ..._core.errors import Error
from ..._core.records.types import Head, Impossible, Tail
from ..._core.safety.brakes import BRAKES, Brakes
from ..._ledger import lineage
from ..._ledger.postgres import as_stretch
from . import witness
from .contents import verifier
from .visit import Finding, Findings, Visit

_RESTORE = "Follow docs/restore.md, which ends with `onceward quarantine release`."


async def brakes(visit: Visit) -> Findings:
    noted, now = lineage.origins((await visit.ask("origin"))[0])
    cause = lineage.moved(noted, now)
    if cause in (None, lineage.PROMOTED):
        cause = await witness.loss(visit, cause)
    if cause:
        text = f"The next worker to start will put the ledger in quarantine: {cause}."
        if cause in (lineage.PROMOTED, lineage.UNVOUCHED):
            text = f"Unless another host vouches for the server, t{text[1:]}"
        yield Finding("fault", text, _RESTORE)
    try:
        tail = await _read(visit)
    except Error:
        text = "The records of quarantines and pauses cannot be verified without the key."
        yield Finding("unseen", text, "Mend the fault under keys, and ask again.")
        return
    found = _judge(tail)
    for finding in found:
        yield finding
    if not (found or cause):
        yield Finding("ok", "The ledger is not in quarantine, and no tool is paused.")


async def _read(visit: Visit) -> Tail:
    rows = await visit.ask("read", heads=json.dumps({BRAKES: 0}), most=None)
    async with verifier(visit) as seals:
        return (await seals.verify([as_stretch(BRAKES, Head(), rows, None)]))[0]


def _judge(tail: Tail) -> list[Finding]:
    state, fault, found = Brakes(), tail.fault, []
    try:
        for fact in tail.facts:
            state.apply(fact)
    except Impossible as error:
        fault = str(error)
    if fault:
        text = f"Nothing is sent, since the brakes cannot be trusted: {fault}."
        return [Finding("fault", text, "Restore the records that `onceward verify` names.")]
    if state.quarantine:
        text = f"The ledger is in quarantine: {state.quarantine.cause.removesuffix('.')}."
        found.append(Finding("fault", text, _RESTORE))
    for (app, tool), pause in sorted(state.paused.items()):
        text = f"The tool {tool} of {app} is paused, after {pause.unknowns} unknown outcomes."
        resume = shlex.join(["onceward", "resume", tool, "--app", app])
        fix = f"Mend its provider. A trial then ends the pause, or `{resume}` does at once."
        found.append(Finding("fault", text, fix))
    return found
