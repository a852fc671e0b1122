"""Counts the unfinished workflows that need each version of each function."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .._bus.session import BusCommands
from .._core.workflow.state import Workflow
from .._ledger import unfinished
from .._ledger.connection import Line
from .._runtime.admin.scan import PAGE, require_vault
from .._runtime.session.commands import command
from .._runtime.worker import Worker

TIMEOUT = 20.0


class Version(NamedTuple):
    app: str
    function: str | None  # None for nested workflows with no name on record
    version: int


@dataclass
class Need:
    since: float
    oldest: str
    workflows: int = 0


class Census(NamedTuple):
    needs: dict[Version, Need]
    unread: list[str]  # the streams that cannot be trusted


class VersionSession(BusCommands):
    @command
    async def census(self, worker: Worker, app: str | None) -> Census:
        census, line = Census({}, []), Line(self._host.url, TIMEOUT)
        try:
            after, names = await unfinished.among_next(line, app, "")
            while after:
                for start in range(0, len(names), PAGE):
                    await _count(worker, names[start : start + PAGE], census)
                after, names = await unfinished.among_next(line, app, after)
        finally:
            await line.close()
        return census


async def _count(worker: Worker, names: list[str], census: Census) -> None:
    await worker.store.read(streams := [*map(worker.store.workflow, names)])
    require_vault(stream.fault for stream in streams)
    for stream in streams:
        workflow = stream.state
        if stream.fault:
            census.unread.append(stream.name)
        elif not (workflow.parent or workflow.finished):
            for function, number in set(_versions(workflow)):
                first = Need(workflow.begun, workflow.id)
                need = census.needs.setdefault(Version(workflow.app, function, number), first)
                need.since, need.oldest = min(
                    (need.since, need.oldest), (first.since, first.oldest)
                )
                need.workflows += 1


def _versions(workflow: Workflow) -> Iterator[tuple[str | None, int]]:
    """A block has no function of its own. Parts that were begun before versions have no name."""
    yield from ((name, version) for name, version in workflow.versions if name)
    parts = workflow.parts
    for name, part in parts.all.items():
        speculative = "/" in name or f"{name}/0" in parts.all
        if not (part.name or speculative or parts.dropped(name)):
            yield part.id and part.id.partition(":")[0].partition("@")[0], part.version
