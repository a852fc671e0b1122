"""Lists the workflows that have begun and not finished, a stretch of the index at a time."""

from .connection import Line
from .sql import SQL

STRETCH = 2000


async def among_next(line: Line, app: str | None, after: str) -> tuple[str | None, list[str]]:
    """Where to go on from, which is None past the last, and the streams found up to there."""
    start, end = (f"workflow:{app}#", f"workflow:{app}$") if app else ("workflow:", "workflow;")
    values = {"after": after or start, "before": end, "most": STRETCH}
    ((last, streams),) = await line.once(SQL["unfinished_among"], values)
    return last, streams
