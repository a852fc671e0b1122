"""Whether this host's witness works, and what it says of the ledger."""

import contextlib
from collections.abc import AsyncIterator

from ..._core.errors import Error
from ..._ledger import lineage, testimony
from ..._ledger.connection import address
from ..._ledger.witness import Mark, Witness, chosen
from .visit import Finding, Findings, Visit, refusal

_SHARE = "If this host's disk does not last, set ONCEWARD_WITNESS to a place that does."


async def witness(visit: Visit) -> Findings:
    async with _opened(visit) as kept:
        try:
            await kept.check(visit)
            marks = await kept.read()
        except Error as error:
            finding = refusal(error, "Mend that. Nothing is sent meanwhile.")
            yield finding if kept.named else finding._replace(level="warning")
            return
    if marks or (await _hear(visit, [])).latest is None:
        yield Finding("ok", f"The ledger's last known end is kept in {kept}.")
    else:
        text = (
            f"Workers have used this ledger, but not the witness in {kept}. It cannot vouch for "
            "a restart of the database until one has."
        )
        yield Finding("warning", text, _SHARE)


async def loss(visit: Visit, cause: str | None) -> str | None:
    """What a worker that started here would make of the server."""
    marks: list[Mark] = []
    site = None
    with contextlib.suppress(Error):  # which the check above reports
        async with _opened(visit) as kept:
            marks, site = await kept.read(), kept.site
    found = await _hear(visit, marks)
    return lineage.ROLLED_BACK if found.lost else lineage.doubt(cause, found, site)


@contextlib.asynccontextmanager
async def _opened(visit: Visit) -> AsyncIterator[Witness]:
    kept = chosen()
    try:
        await kept.open((await visit.ask("identity"))[0][0])
        yield kept
    finally:
        await kept.close()


async def _hear(visit: Visit, marks: list[Mark]) -> testimony.Testimony:
    return await testimony.hear(visit.once, marks, address(visit.url))
