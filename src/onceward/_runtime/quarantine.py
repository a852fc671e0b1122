"""Notices that the ledger may have lost records, and stops what could then happen twice."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

from .._core.effect.key import Key
from .._core.effect.state import Effect
from .._core.errors import Conflict, Error
from .._core.records.identity import is_workflow
from .._core.records.types import Examination, Record
from .._core.safety import quarantine
from .._core.safety.authorship import require_name
from .._core.safety.brakes import Brakes
from .._tasks import Tasks
from .store import Store, Untrusted, trusted
from .stream import Draft, Stream

log = logging.getLogger("onceward")

PAGE = 200
PAUSE = 0.25
WITNESS_WAIT = 15.0  # for those who can vouch for a changed server to reach it
REFRESH = 10.0  # of the stamp, and of the time up to which a backup is known to be whole

_Change = Callable[[Key, Effect], Record | None]


class Watch:
    """No fenced write holds unless its worker has vetted the footing that the database has."""

    def __init__(self, store: Store, tasks: Tasks) -> None:
        self._store = store
        self._ledger = store.ledger
        self._lease = store.lease
        self._tasks = tasks
        self._turn = asyncio.Lock()
        self._vetted_at = 0.0
        store.vet, self._lease.on_renewal = self.vet, self._on_renewal

    def _on_renewal(self) -> None:
        """A process that only reports has vetted nothing, and changes nothing by itself."""
        store, lease = self._store, self._lease
        old = lease.elapsed() - self._vetted_at > REFRESH
        if store.footing and (old or store.footing != lease.footing) and not self._turn.locked():
            self._tasks.spawn(self.begin())

    async def begin(self) -> None:
        with contextlib.suppress(Error):  # whoever wants to send is told
            await self.vet(self._store.footing)

    async def brakes(self) -> Brakes:
        """As of the lease's latest renewal, with any loss on record."""
        if self._store.footing != self._lease.footing:
            await self.vet(self._store.footing)
        return self._store.brakes.state

    async def vet(self, stale: str) -> None:
        """Finds the footing that follows `stale`. Raises if the brakes cannot be trusted."""
        async with self._turn:
            if self._store.footing == stale and self._lease.footing:
                await self._vet(decisive=False, patience=WITNESS_WAIT)

    async def _vet(self, decisive: bool, patience: float) -> None:
        store = self._store
        self._vetted_at = self._lease.elapsed()
        while True:
            examination = await self._examine(decisive, patience)
            if examination.loss:
                await store.abandon_faulty()
                self._lease.forfeit(self._lease.epoch)  # its number may be given out again
            await store.refresh([store.brakes])
            head = store.brakes.head
            if examination.loss:
                await self._record(examination, examination.loss, None)
            adopted = await self._ledger.adopt(examination)
            await self._mark()
            if adopted and store.brakes.head == head:
                break
        latest = store.brakes.state.latest
        if latest and latest.began != store.quarantine_seen:
            await store.abandon_faulty()  # which also reads what others have marked
            store.quarantine_seen = latest.began
        store.footing = self._lease.footing = examination.footing

    async def _examine(self, decisive: bool, patience: float) -> Examination:
        began = self._lease.elapsed()
        while True:
            if (examination := await self._ledger.examine(decisive)) is None:
                self._lease.hurry()
            elif not examination.doubtful or self._lease.elapsed() - began >= patience:
                return examination
            await asyncio.sleep(PAUSE)

    async def _record(self, examination: Examination, cause: str, by: str | None) -> None:
        brakes = self._store.brakes

        def decide(draft: Draft) -> bool:
            latest = draft.state(brakes).latest
            if by is None and latest and latest.server == examination.server:
                return False
            times = {"since": examination.since, "until": draft.now.latest + self._lease.seconds}
            body = {**times, "cause": cause, "by": by, "server": examination.server}
            draft.add(brakes, Record("quarantined", "", body))
            return True

        if await self._store.change([brakes], decide, fenced=False):
            log.error(
                "The ledger is in quarantine: %s. An effect goes out only once a lookup or a "
                "person has cleared it. See `onceward quarantine status`.",
                cause,
            )

    async def _mark(self) -> None:
        """Suspects every effect that was under way. Any number of workers can do so at once."""
        stream = self._store.brakes
        while (marking := (state := stream.state).quarantine) and not marking.marked:
            await self._each_unfinished(functools.partial(quarantine.of_known, state))

            def decide(draft: Draft, began: float = marking.began) -> None:
                now = draft.state(stream).quarantine
                if now and now.began == began and not now.marked:
                    draft.add(stream, Record("marked", "", {}))

            await self._store.change([stream], decide, fenced=False)

    async def _each_unfinished(self, change: _Change) -> int:
        """Offers `change` every effect that is unfinished, or part of an unfinished workflow."""
        after, changed = "", 0
        while names := await self._ledger.unfinished(after, PAGE):
            after = names[-1]
            streams = await self._trusted([self._store.named(name) for name in names])
            keys: dict[Stream[Key], set[str]] = {}
            for stream in streams:
                for id in stream.state.effect_ids if is_workflow(stream.name) else ():
                    keys.setdefault(self._store.key(id), set()).add(id)
                if not is_workflow(stream.name):
                    keys.setdefault(stream, set())
            changes = (self._change(k, keys[k], change) for k in await self._trusted(list(keys)))
            changed += sum(await asyncio.gather(*changes))
        return changed

    async def _trusted(self, streams: list[Stream[Any]]) -> list[Stream[Any]]:
        """One with a bad seal is held anyway, and is suspected when it is about to be sent."""
        await self._store.read(streams)
        return trusted(streams, "Nothing is sent until the ledger is checked")

    async def _change(self, stream: Stream[Key], ids: Collection[str], change: _Change) -> int:
        def decide(draft: Draft) -> int:
            key = draft.state(stream)
            effects = {e.id: e for e in (*key, *filter(None, map(key.find, ids)))}
            records = [r for effect in effects.values() if (r := change(key, effect))]
            for record in records:
                draft.add(stream, record)
            return len(records)

        try:
            return await self._store.change([stream], decide, fenced=False)
        except Untrusted:
            return 0

    async def impose(self, by: str, cause: str, since: float | None) -> None:
        """A person's word that records may be lost, from `since` at the latest."""
        require_name(by)
        async with self._turn:
            examination = await self._examine(decisive=True, patience=0)
            if examination.loss:
                await self._vet(decisive=True, patience=0)
            earliest = examination.since if since is None else min(since, examination.since)
            await self._record(examination._replace(since=earliest), cause, by)
            await self._vet(decisive=True, patience=0)

    async def release(self, by: str, tools: Sequence[str], nothing_lost: bool) -> int:
        """Ends it for these tools, or for all. Returns how many held effects that has cleared."""
        require_name(by)
        async with self._turn:
            await self._vet(decisive=True, patience=0 if nothing_lost else WITNESS_WAIT)
        stream = self._store.brakes

        def decide(draft: Draft) -> None:
            brakes = draft.state(stream)
            if not (latest := brakes.latest) or not (brakes.quarantine or nothing_lost):
                raise Conflict("The ledger is not in quarantine.")
            if not latest.marked:
                raise Conflict("Another quarantine has just begun. Nothing was released.")
            body = {"by": by, "tools": list(tools), "nothing_lost": nothing_lost}
            draft.add(stream, Record("released", "", body))

        def waive(key: Key, effect: Effect) -> Record | None:
            named = not tools or (key.undone_by(effect) or effect).contract.tool in tools
            return quarantine.waived(effect, by) if named else None

        await self._store.change([stream], decide, fenced=False)
        return await self._each_unfinished(waive) if nothing_lost else 0
