"""What a program can ask of its workspaces."""

from collections.abc import Awaitable
from pathlib import Path
from typing import TypeVar

from ..._core.errors import Invalid
from ..._core.records.identity import workflow_stream
from ..._core.workflow.flow import Change
from ..._core.workflow.workspace import Wanted
from ..ports import Caller
from ..worker import Worker
from ..workflow.run import Run
from ..workspace import hooks
from ..workspace.keeper import Keeper
from .commands import Commands, Work, command
from .workflows import Session

T = TypeVar("T")


class WorkspaceSession(Commands):
    def __init__(self, outer: Session) -> None:
        super().__init__(outer._host)
        self._outer = outer

    def _in_order(self, work: Work[T]) -> Work[T]:
        return self._outer._in_order(work)

    @property
    def _run(self) -> Run:
        if (run := self._outer._around()) is None:
            raise Invalid("A workspace works only inside a workflow.")
        return run

    @command
    def open(self, worker: Worker, caller: Caller, wanted: Wanted) -> Awaitable[Path]:
        """Gives the place of its copies."""
        return hooks.open_for(self._run, caller, wanted)

    @command
    def changes(self, worker: Worker, caller: Caller, folder: str) -> Awaitable[list[Change]]:
        return hooks.one(self._run, caller, folder, lambda use, frame: use.changes(frame))

    @command
    def merge(self, worker: Worker, caller: Caller, folder: str) -> Awaitable[list[str]]:
        strand = caller.strand
        return hooks.one(self._run, caller, folder, lambda use, frame: use.merge(frame, strand))

    @command
    def snapshots(self, worker: Worker, id: str) -> Awaitable[list[tuple[str, Path, str, float]]]:
        """Those that this host has of a workflow: each id, folder, label and time."""
        stream = workflow_stream(worker.app, id)
        keeper: Keeper = worker.effects.keeper
        return keeper.aside(lambda: keeper.snapshots(stream))
