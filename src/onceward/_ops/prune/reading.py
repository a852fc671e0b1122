"""The ledger as a plain caller sees it: verified streams, a page at a time."""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from ..._core.effect.key import Key
from ..._core.records.pruned import PRUNED
from ..._core.records.types import Head, Impossible, Tail
from ..._core.safety import secrets
from ..._core.workflow.state import Workflow
from ..._ledger.postgres import Postgres
from ..._ledger.seals import Stretch
from ..._runtime.admin.nearby_secrets import Nearby
from ..._runtime.admin.scan import PAGE, STEP, require_vault
from ..._runtime.admin.snapshot import Snapshot
from ..._runtime.store import Store
from ..._runtime.worker import Worker
from .rules import Found

T = TypeVar("T")


class Host(Protocol):
    url: str
    ledger: Postgres

    def wait(self, work: Callable[[Worker], Awaitable[T]]) -> T: ...


def ledger_id(host: Host) -> str:
    """Once the host has started."""

    async def read(worker: Worker) -> str:
        return worker.store.ledger.id

    return host.wait(read)


def verified(host: Host, stretches: Sequence[Stretch]) -> list[Tail]:
    return host.wait(lambda _: host.ledger.verified(stretches))


def names(host: Host, start: str) -> Iterator[list[str]]:
    """Pages of the streams whose names start so, whether the log or the index knows them."""

    def after(name: str) -> list[str]:
        found = host.wait(lambda _: host.ledger.stream_names(name, PAGE))
        return [name for name in found if name.startswith(start)]

    page = after(start)
    while page:
        yield page
        page = after(page[-1])


def streams(host: Host, wanted: Iterable[str]) -> Iterator[Found]:
    """Each read anew from its first record."""
    rest = iter(dict.fromkeys(wanted))
    while page := list(itertools.islice(rest, PAGE)):
        yield from host.wait(lambda worker: _read(worker, host.ledger, page))


def nearby_secrets(host: Host, page: Sequence[Found]) -> dict[str, secrets.Secrets]:
    """Those that each of these keys and workflows may repeat, where there are any."""

    async def read(worker: Worker) -> dict[str, secrets.Secrets]:
        nearby, found = Nearby(store := Snapshot(worker, host.ledger)), {}
        await nearby.read(one.state for one in page)
        require_vault(store.faults)
        for one in page:
            if isinstance(one.state, Key):
                found[one.name] = secrets.of(*(await nearby.informed(one.state)).effects.values())
            elif isinstance(one.state, Workflow):
                found[one.name] = secrets.of(await nearby.informed(one.state))
        return {name: hidden for name, hidden in found.items() if hidden}

    return host.wait(read)


async def _read(worker: Worker, ledger: Postgres, page: list[str]) -> list[Found]:
    empty = Store(ledger, worker.lease, worker.tasks)
    found = {name: Found(name, empty.named(name).state) for name in page}
    heads = dict.fromkeys(page, Head())
    while heads:
        tails = await ledger.stepwise(STEP).read(heads)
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
