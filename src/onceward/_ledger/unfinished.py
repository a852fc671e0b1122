"""Lists the workflows that have begun and not finished, a stretch of the index at a time."""

from .connection import Line
from .sql import SQL

STRETCH = 2000


async def among_next(line: Line, app: str | None, after: str) -> tuple[str | None, list[str]]:
    """Where to go on from, which is None past the last, and the streams found up to there."""
    start = "workflow" if app is None else f"workflow:{app}"
    values = {"after": after or f"{start}:", "before": f"{start};", "most": STRETCH}
    ((last, streams),) = await line.once(SQL["unfinished_among"], values)
    return last, streams
