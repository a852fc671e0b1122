"""Compares a tool's effects with its provider's rows, and records what they show."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

from ..._core.effect import evidence
from ..._core.effect.evidence import Reply
from ..._core.effect.key import Key
from ..._core.effect.state import Effect
from ..._core.errors import Conflict, Held
from ..._core.reconcile import findings
from ..._core.reconcile.findings import Finding
from ..._core.records.types import Now, Record
from ..effect import disputes
from ..stream import Draft, Stream
from ..worker import Worker
from .seen import Seen

PAGE = 200


class Subject(NamedTuple):
    """The effects of a tool, or their undos."""

    app: str
    tool: str
    undos: bool = False


class Reading:
    """Goes through a subject's effects, and remembers how those stood that can be decided."""

    def __init__(self, worker: Worker, subject: Subject) -> None:
        self.seen: dict[str, Seen] = {}
        self.untrusted: list[str] = []  # streams with a bad seal
        self._worker, self._subject = worker, subject

    async def effects(self, names: Sequence[str]) -> AsyncIterator[Effect]:
        store, (app, tool, undos) = self._worker.store, self._subject
        for start in range(0, len(names), PAGE):
            streams: list[Stream[Key]] = [store.named(name) for name in names[start : start + PAGE]]
            await store.read(streams)
            self.untrusted += (stream.name for stream in streams if stream.fault)
            for stream in (s for s in streams if not s.fault and s.state.app == app):
                draft = await self._worker.desk.as_it_stands(stream)
                for done in draft.state(stream).effects.values():
                    effect = done.undo if undos else done
                    if effect and done.contract.tool == tool:
                        if findings.is_in_doubt(effect) or effect.vouched:
                            self.seen[effect.id] = Seen.of(draft, [stream], effect.id)
                        yield effect


async def record_each(
    found: Iterable[Finding], record: Callable[[Finding], Awaitable[None]]
) -> list[Finding]:
    """Gives those that were left out, since their effect has changed meanwhile."""

    async def has_changed(finding: Finding) -> bool:
        try:
            await record(finding)
        except (Conflict, Held):
            return True
        return False

    news, left = [finding for finding in found if finding.is_news], []
    for start in range(0, len(news), PAGE):
        page = news[start : start + PAGE]
        changed = await asyncio.gather(*map(has_changed, page))
        left += [finding for finding, is_left in zip(page, changed, strict=True) if is_left]
    return left


async def dispute(worker: Worker, finding: Finding, source: str, by: str | None = None) -> None:
    await _write(worker, finding, lambda _: findings.disputed(finding, source, by))


async def weigh(worker: Worker, finding: Finding, span: Now) -> None:
    """Takes a listing that ran during `span` for what a lookup's answer would be worth."""
    if finding.kind == "happened":
        row = finding.rows[-1]
        reply = Reply("confirmed", "", next(iter(row.result), None), row.unstorable)
    else:
        reply = Reply("partial" if finding.shows_part else "absent")

    def looked(effect: Effect) -> Record | None:
        record = evidence.looked(finding.effect, effect, "records", reply, span)
        return record if record and (reply.seen != "absent" or "proof" in record.body) else None

    # The finding's contract lacks any promise that the code has withdrawn since.
    may_land = reply.seen == "absent" and finding.effect.contract.settles_in is None
    if finding.effect.state == "unknown" and not may_land:
        await _write(worker, finding, looked)


async def _write(worker: Worker, finding: Finding, word: Callable[[Effect], Record | None]) -> None:
    store, id = worker.store, finding.effect.id
    stream = store.key(id)

    def decide(draft: Draft) -> None:
        key = draft.state(stream)
        if not key.find(id) or _standing(key[id]) != _standing(finding.effect):
            raise Conflict(f"The effect {id} has changed.", effect_id=id)
        draft.add(stream, word(key[id]))

    await store.refresh([stream])
    await worker.dispatcher.record_losses(stream)
    await disputes.record(store, stream, id, decide)


def _standing(effect: Effect) -> object:
    return effect.state, len(effect.attempts), effect.listed, effect.partial, effect.undo is None
