"""The sleeps and receives that a trial's workflows are in."""

from collections.abc import Iterator
from typing import NamedTuple

from .._core.workflow.state import Workflow
from .._core.workflow.waits import Wait
from .._runtime.store import Store
from ._database import Survey


class Receive(NamedTuple):
    workflow_id: str
    name: str
    slot: str
    run: int


class OpenWaits:
    """One worker makes all of a trial's writes, so what it has read once stays current."""

    def __init__(self, store: Store, survey: Survey) -> None:
        names = (e.stream for e in survey.entries if e.is_function and (e.owner or e.is_waiting))
        self._store, self._streams = store, [store.workflow(name) for name in names]

    async def read(self) -> bool:
        """Whether there was anything to read."""
        if unread := [stream for stream in self._streams if not stream.head.log_id]:
            await self._store.read(unread)
        return bool(unread)

    @property
    def timers(self) -> list[float]:
        return [wait.until for _, _, wait in self._open() if wait.until is not None]

    @property
    def asking(self) -> set[str]:
        """The streams that are dormant for a reply. The index has them due for a look at it."""
        return {stream.name for stream in self._streams if stream.state.awaited_replies}

    @property
    def receives(self) -> list[Receive]:
        """Those that have no signal yet. Each has the id of the innermost workflow around it."""
        return [
            Receive((*wait.within, workflow.id)[0], wait.name, slot, workflow.number)
            for workflow, slot, wait in self._open()
            if wait.name and not workflow.waits.offer(slot)
        ]

    def _open(self) -> Iterator[tuple[Workflow, str, Wait]]:
        for workflow in (stream.state for stream in self._streams):
            for slot, wait in workflow.waits.all.items():
                is_in_it = slot in workflow.dormant if workflow.dormant else not wait.left
                if is_in_it and not wait.ended:
                    yield workflow, slot, wait
