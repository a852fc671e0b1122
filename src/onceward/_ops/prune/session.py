"""The ledger as a prune sees it: verified streams, a page at a time, and the records it adds."""

import asyncio
import itertools
from collections.abc import Awaitable, Iterable, Iterator, Sequence

from ..._core.effect.key import Key
from ..._core.records.pruned import PRUNED
from ..._core.records.types import Fact, Head, Impossible, Record, Tail
from ..._core.safety import secrets
from ..._core.workflow.state import Workflow
from ..._ledger.seals import Stretch
from ..._runtime.admin.nearby_secrets import Nearby
from ..._runtime.admin.scan import PAGE, STEP, require_vault
from ..._runtime.admin.snapshot import Snapshot
from ..._runtime.session.commands import command
from ..._runtime.store import Store
from ..._runtime.stream import Draft, Stream
from ..._runtime.worker import Worker
from ..ledger import LedgerSession
from .rules import Found


class PruneSession(LedgerSession):
    """For a plain caller."""

    @command
    async def ledger_id(self, worker: Worker) -> str:
        return self._ledger.id

    @command
    def verified(self, worker: Worker, stretches: Sequence[Stretch]) -> Awaitable[list[Tail]]:
        return self._ledger.verified(stretches)

    def names(self, start: str) -> Iterator[list[str]]:
        """Pages of the streams whose names start so, whether the log or the index knows them."""
        after = start
        while page := [name for name in self._names(after).wait() if name.startswith(start)]:
            yield page
            after = page[-1]

    def streams(self, wanted: Iterable[str]) -> Iterator[Found]:
        """Each read anew from its first record."""
        rest = iter(dict.fromkeys(wanted))
        while page := list(itertools.islice(rest, PAGE)):
            yield from self._read(page).wait()

    @command
    async def firsts(self, worker: Worker, names: Iterable[str]) -> dict[str, Fact | None]:
        """The earliest record that each stream has, if it verifies."""
        tails = await self._ledger.stepwise(1).read(dict.fromkeys(names, Head()))
        require_vault(tail.fault for tail in tails.values())
        return {name: next(iter(tail.facts), None) for name, tail in tails.items()}

    @command
    async def nearby_secrets(self, worker: Worker, page: list[Found]) -> dict[str, secrets.Secrets]:
        """Those that each of these keys and workflows may repeat, where there are any."""
        nearby, found = Nearby(store := Snapshot(worker, self._ledger)), {}
        await nearby.read(one.state for one in page)
        require_vault(store.faults)
        for one in page:
            if isinstance(one.state, Key):
                found[one.name] = secrets.of(*(await nearby.informed(one.state)).effects.values())
            elif isinstance(one.state, Workflow):
                found[one.name] = secrets.of(await nearby.informed(one.state))
        return {name: hidden for name, hidden in found.items() if hidden}

    @command
    async def append(
        self, worker: Worker, records: list[tuple[Found, Record]]
    ) -> list[Head | None]:
        """Each new head; None where the stream has moved on."""

        async def one(found: Found, record: Record) -> Head | None:
            stream = Stream(found.name, found.state)
            stream.head = found.head
            draft = Draft(worker.lease.now(), worker.lease.epoch)
            draft.add(stream, record)
            heads = await self._ledger.append(draft.write(fenced=False))
            return None if isinstance(heads, str) else heads[0]

        return await asyncio.gather(*itertools.starmap(one, records))

    @command
    def _names(self, worker: Worker, after: str) -> Awaitable[list[str]]:
        return self._ledger.stream_names(after, PAGE)

    @command
    async def _read(self, worker: Worker, page: list[str]) -> list[Found]:
        empty = Store(self._ledger, worker.lease, worker.tasks)
        found = {name: Found(name, empty.named(name).state) for name in page}
        heads = dict.fromkeys(page, Head())
        while heads:
            tails = await self._ledger.stepwise(STEP).read(heads)
            require_vault(tail.fault for tail in tails.values())
            for name, tail in tails.items():
                found[name] = _extended(found[name], tail)
            full = (name for name, head in heads.items() if tails[name].head[0] - head[0] >= STEP)
            heads = {name: found[name].head for name in full if not found[name].fault}
        return list(found.values())


def _extended(found: Found, tail: Tail) -> Found:
    changed = found.changed
    try:
        for fact in tail.facts:
            found.state.apply(fact)
            kind, _, body = fact.record
            changed = max(changed, body["changed"] if kind == PRUNED else fact.at)
    except (Impossible, LookupError, TypeError, ValueError) as error:
        return found._replace(fault=f"{found.name} holds what cannot be read ({error!r})")
    return found._replace(head=tail.head, changed=changed, fault=tail.fault)
