"""The exports that operators have uploaded, and the comparisons that they were shown.

They are kept in memory alone, since an export holds customers' data.
"""

import asyncio
import secrets
from dataclasses import dataclass, field
from typing import TypeVar

from starlette.exceptions import HTTPException

from ..._app.exports import Plan
from ..._core.errors import Invalid
from ..._core.reconcile.findings import Finding

LIFETIME = 3600
MOST_KEPT = 100
MOST_BYTES = 256 << 20
# Roughly what memory an effect takes, and a value for each character that it is written with.
EFFECT_BYTES, CHARACTER_BYTES = 6000, 4


@dataclass(kw_only=True)
class Kept:
    owner: str
    size: int
    id: str = field(default_factory=lambda: secrets.token_hex(16))


@dataclass(kw_only=True)
class File(Kept):
    name: str
    data: bytes
    columns: list[str]
    saved: float | None  # if the browser told
    received: float
    typed: dict[str, str] = field(default_factory=dict)
    problem: str = ""  # with what was typed


@dataclass(kw_only=True)
class Comparison(Kept):
    file_id: str
    tool: str
    plan: Plan  # without the findings that agree
    rows: int
    ignored: int
    agreeing: int
    applying: asyncio.Task[list[Finding]] | None = None


def size_of(plan: Plan) -> int:
    """An estimate. The size of the file is no guide to it, since a workbook is compressed."""
    findings = plan.report.findings
    effects = {found.effect.id for found in findings} | plan.reading.seen.keys()
    values = [
        *plan.report.unexplained,
        *((f.rows, f.effect.args, f.effect.result) for f in findings),
    ]
    return len(effects) * EFFECT_BYTES + sum(len(repr(value)) for value in values) * CHARACTER_BYTES


K = TypeVar("K", bound=Kept)


class Memory:
    def __init__(self, lifetime: float = LIFETIME, most_bytes: int = MOST_BYTES) -> None:
        self.reading = asyncio.Lock()  # a file takes many times its size while it is read
        self._lifetime, self._most_bytes = lifetime, most_bytes
        self._kept: dict[str, tuple[Kept, asyncio.TimerHandle]] = {}

    def keep(self, item: Kept) -> None:
        """For its lifetime from now. The oldest are forgotten to make room."""
        if item.size > self._most_bytes // 2:
            raise Invalid(
                "There are more findings and unexplained rows than the console can keep. Check the "
                "key's column, or use `onceward reconcile`."
            )
        self._forget(item.id)
        expiry = asyncio.get_running_loop().call_later(self._lifetime, self._forget, item.id)
        self._kept[item.id] = item, expiry
        while (
            len(self._kept) > MOST_KEPT
            or sum(kept.size for kept, _ in self._kept.values()) > self._most_bytes
        ):
            self._forget(next(iter(self._kept)))

    def _forget(self, id: str) -> None:
        if entry := self._kept.pop(id, None):
            entry[1].cancel()

    def of(self, owner: str, kind: type[K]) -> dict[str, K]:
        items = (item for item, _ in self._kept.values() if item.owner == owner)
        return {item.id: item for item in items if isinstance(item, kind)}

    def find(self, owner: str, kind: type[K], id: str) -> K:
        if found := self.of(owner, kind).get(id):
            return found
        raise HTTPException(
            410,
            "That upload is no longer kept, or is not yours. Whatever was applied from it stays "
            "recorded. Upload the file again to see what is left.",
        )
