"""Runs both sides in turn."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ... import _settings
from ..._app import connect
from ..._app.host import Host
from ..._core.errors import Error, Misconfigured
from ..._core.safety.holds import Hold
from ..._ledger.embedded import locks
from . import crew, faults, leftovers, shop
from .faults import Fate
from .provider import Entry, Provider, serving
from .tally import Tally, tally

PATIENCE = 90.0
POLL = 0.02


class Progress(NamedTuple):
    step: Callable[[str], None]  # a line that stays
    passing: Callable[[str], None]  # a line that the next replaces


class Decision(NamedTuple):
    """A hold, and what the provider's records say of its effect."""

    hold: Hold
    happened: bool


@dataclass(frozen=True)
class Report:
    seed: int
    app: str
    plain: Tally
    onceward: Tally
    decisions: list[Decision]


async def run(seed: int, database_url: str | None, progress: Progress) -> Report:
    batch = secrets.token_hex(3)
    app, plan = leftovers.PREFIX + batch, faults.plan(seed, batch)
    progress.passing("Opening the ledger")
    with _alone(), connect.database(database_url, embedded=True) as url:
        async with _operator(url) as operator:
            await leftovers.finish(operator, url, progress.step)
            progress.step("")
            progress.step("Plain retries")
            plain, _ = await _side(plan, [], url, progress)
            progress.step("Onceward")
            onceward, records = await _side(plan, [app], url, progress)
            holds = await operator.ask(lambda worker: worker.desk.holds(app))
    happened = {entry.request_id for entry in records}
    return Report(seed, app, plain, onceward, [Decision(h, h.effect_id in happened) for h in holds])


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """A run would take another that is still going for a leftover, and do its work."""
    home = _settings.home()
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = locks.claim(home / "demo.lock")
    except OSError as error:
        raise Misconfigured(
            f"Cannot write in {home}: {error.strerror}. Point ONCEWARD_HOME at a folder of yours."
        ) from error
    if lock is None:
        raise Error(f"Another demo is running in {home}. Wait for it to end.")
    try:
        yield
    finally:
        locks.release(lock)


@contextlib.asynccontextmanager
async def _operator(url: str) -> AsyncIterator[Host]:
    host = Host("operator", url, embedded=False, lease=shop.LEASE, code=None, sends=False)
    try:
        async with asyncio.timeout(PATIENCE):
            yield host
    except TimeoutError:
        raise Error(f"The demo had not ended after {PATIENCE:.0f} seconds, and gave up.") from None
    finally:
        host.stop().result()


async def _side(
    plan: Mapping[str, Fate], arguments: list[str], database_url: str, progress: Progress
) -> tuple[Tally, list[Entry]]:
    provider, outcomes = Provider(plan), dict[str, str]()
    doomed = [order for order, fate in plan.items() if fate.stalls]

    async def book(worker: crew.Process, orders: list[str]) -> None:
        worker.give(orders)
        for _ in orders:
            progress.passing(f"{len(outcomes)} of {len(plan)} orders")
            outcomes.update([await worker.outcome()])

    with serving(provider) as url:
        async with crew.worker([url, *arguments], database_url) as first:
            await book(first, [order for order in plan if order not in doomed])
            struck = ", ".join(f"{n} {kind}" for kind, n in sorted(provider.struck.items()))
            progress.step(f"  {len(outcomes)} orders: {struck}")
            # The kill waits until only charges are in flight: a mail would be one more hold.
            first.give(doomed)
            while len(provider.stalled) < len(doomed):
                await asyncio.sleep(POLL)
        provider.unstall.set()
        progress.step(f"  killed the worker (SIGKILL) with {len(doomed)} more charges in flight")
        async with crew.worker([url, *arguments], database_url) as second:
            await book(second, doomed)
        progress.step(f"  a new worker finished those {len(doomed)} orders")
    records = provider.records()
    return tally(outcomes, records, provider.struck, len(provider.stalled)), records
