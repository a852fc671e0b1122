"""Reads who waits for whom, and ends the deadlocks that this shows."""

from collections.abc import Iterable
from typing import Any

from ..._core.isolation import deadlock
from ..._core.records.types import Json
from ..._core.workflow.state import Workflow
from ..stream import Stream
from .run import Run
from .undo import abort_from_outside


class Search:
    """Follows waits from some workflows of the run's app to all that they wait for."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.streams: dict[str, Stream[Workflow]] = {}
        self.graph: dict[str, list[deadlock.Wait]] = {}

    async def explore(self, ids: Iterable[str]) -> None:
        store, streams, graph = self._run.store, self.streams, self.graph
        while new := list(dict.fromkeys(id for id in ids if id not in graph)):
            streams |= {id: self._run.other(id) for id in new}
            await store.read(streams[id] for id in new)
            await store.read(self.resources(new).values())
            graph |= self.waits(new)
            ids = [wait.on for id in new for wait in graph[id]]

    def states(self) -> dict[str, Workflow]:
        return {id: stream.state for id, stream in self.streams.items()}

    def resources(self, ids: list[str]) -> dict[str, Stream[Any]]:
        names = (name for id in ids for name in deadlock.wanted(self.streams[id].state))
        return {name: self._run.effects.resources.stream(name) for name in names}

    def waits(self, ids: list[str]) -> dict[str, list[deadlock.Wait]]:
        named = {name: stream.state for name, stream in self.resources(ids).items()}
        return {id: deadlock.waits(self.streams[id].state, named) for id in ids}


async def break_deadlock(run: Run) -> bool:
    """Aborts one workflow of a deadlock that this one is in. True if it is worth looking again."""
    search = Search(run)
    await search.explore([run.id])
    streams = search.streams
    if not (members := [w.waiter for w in deadlock.find(run.id, search.graph, search.states())]):
        return False

    # Those were several reads. A cycle is real only if a single one shows all of it.
    await run.store.read([*(streams[id] for id in members), *search.resources(members).values()])
    if not (cycle := deadlock.cycle(members[0], search.waits(members), search.states())):
        return True
    victim = streams[deadlock.victim(cycle, search.states())]
    head = victim.head

    def cause(_: Workflow) -> Json:
        return deadlock.cause(cycle) if victim.head == head else None

    await abort_from_outside(run.store, victim, run.id, cause)
    return True
