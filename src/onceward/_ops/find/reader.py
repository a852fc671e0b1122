"""Reads and verifies streams for a search or a list, and leaves no mark on the ledger."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from ..._core import events
from ..._core.effect.key import Key
from ..._core.errors import Unavailable
from ..._core.records.identity import effect_stream, is_workflow, workflow_stream
from ..._core.safety import secrets
from ..._core.workflow.state import Workflow
from ..._ledger.postgres import Postgres
from ..._runtime.admin.nearby_secrets import Nearby, all_runs
from ..._runtime.admin.scan import PAGE, require_vault
from ..._runtime.admin.snapshot import Snapshot
from ..._runtime.admin.status_queries import awaited_by
from ..._runtime.stream import Stream
from ..._runtime.worker import Worker
from . import subjects
from .found import Match
from .subjects import Subject


class Reading(NamedTuple):
    """One stream. With a `fault` it has no subjects."""

    stream: str
    head: int
    subjects: Sequence[Subject] = ()
    neighbours: Sequence[str] = ()  # the streams that may repeat its secrets
    fault: str | None = None  # its own, or that of a stream whose secrets it may repeat


class Reader:
    def __init__(self, worker: Worker, ledger: Postgres) -> None:
        self._worker = worker
        self._ledger = ledger

    async def read(self, names: Sequence[str]) -> list[Reading]:
        """Of those that exist. Raises `Unavailable` if the database or the vault is away."""
        found = []
        for start in range(0, len(names), PAGE):
            found += await self._page(names[start : start + PAGE])
        return found

    async def summaries(self, listed: Sequence[tuple[str, str]]) -> list[Match | None]:
        """For each stream and id of a list. None where the records cannot be verified."""
        found: list[Match | None] = []
        for start in range(0, len(listed), PAGE):
            page, readings = listed[start : start + PAGE], []
            with contextlib.suppress(Unavailable):  # a list is of use while the vault is away too
                readings = await self._page([stream for stream, _ in page])
            known = {
                (r.stream, r.stream if is_workflow(r.stream) else s.summary.id): s.summary
                for r in readings
                for s in r.subjects
            }
            found += map(known.get, page)
        return found

    async def _page(self, names: Sequence[str]) -> list[Reading]:
        store = Snapshot(self._worker, self._ledger.within(self._ledger.search.line.once))
        streams = [store.named(name) for name in names]
        await store.read(streams)
        found = [Reading(s.name, s.head.log_id, fault=s.fault) for s in streams if s.fault]
        sound = [stream for stream in streams if stream.head.log_id and not stream.fault]
        nearby = Nearby(store)
        await nearby.read(stream.state for stream in sound)
        runs = await all_runs(store, (stream for stream in sound if is_workflow(stream.name)))
        require_vault(store.faults)
        if store.faults and len(names) > 1:
            # Alone, each shows whether it has to do with what does not verify.
            return found + [one for stream in sound for one in await self._page([stream.name])]
        for stream in sound:
            state = await nearby.informed(stream.state)
            if store.faults:
                found.append(Reading(stream.name, stream.head.log_id, fault=store.faults[0]))
            elif isinstance(state, Key):
                found.append(self._of_key(stream, state))
            else:
                found.append(await _of_workflow(store, stream, state, runs[stream.name]))
            await asyncio.sleep(0)  # this is the loop that sends and records
        return found

    def _of_key(self, stream: Stream[Key], key: Key) -> Reading:
        found = subjects.of_key(key, self._worker.lease.now())
        ids = [id for subject in found for id in subject.summary.workflow_ids]
        sent = (events.signalling(effect) for effect in key.effects.values())
        ids += (signal.to for signal in sent if signal)
        workflows = [workflow_stream(key.app, id) for id in ids]
        return Reading(stream.name, stream.head.log_id, found, workflows)


async def _of_workflow(
    store: Snapshot, stream: Stream[Workflow], informed: Workflow, runs: list[Workflow]
) -> Reading:
    ids = [id for run in runs for id in (run.parent, *(p.id for p in run.parts.all.values())) if id]
    neighbours = [workflow_stream(informed.app, id) for id in ids]
    neighbours += (effect_stream(id) for run in runs for id in run.effect_ids)
    subject = subjects.of_workflow(runs, secrets.of(informed), *await awaited_by(store, informed))
    return Reading(stream.name, stream.head.log_id, [subject], neighbours)
