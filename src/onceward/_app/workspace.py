"""`app.workspace`: a private copy of a folder, whose changes commit with the workflow."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from .._core.effect.contract import seconds
from .._core.errors import Invalid
from .._core.records.identity import shorten, workflow_stream
from .._core.workflow.flow import Change
from .._core.workflow.workspace import Wanted, split_snapshot
from .._runtime.session import Command
from .._runtime.session.workspaces import WorkspaceSession
from .._workspace.home import copy_path
from .declare.tool_types import Duration
from .execute.calling import Script, play, play_async
from .owner import Owner
from .scope import InStep, require_inside, scope

Folder = str | os.PathLike[str]

# The innermost speculative branch. Unlike the scope, it is still there inside a step or a tool.
branch: ContextVar[tuple[str, str] | None] = ContextVar("onceward branch", default=None)


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The files of a workspace at one point of its workflow."""

    id: str
    """What `app.workspace` takes as its `start`."""
    folder: Path
    after: str
    """The step or the tool after which it was taken, or else the occasion."""
    at: datetime


class Workspace:
    """What `App.workspace` gives."""

    def __init__(self, app: Owner, workflow_id: str, folder: Path, place: Path) -> None:
        self.folder = folder
        self._app, self._id, self._place = app, workflow_id, place

    @property
    def path(self) -> Path:
        """The copy. In a branch of `speculate` it is that branch's own, so read it there."""
        id, part = branch.get() or ("", "")
        return copy_path(self._place, self.folder, part if id == self._id else "")

    async def changes(self) -> list[Change]:
        """What a commit would now do to the real folder."""
        found: list[Change] = await play_async(self._ask(WorkspaceSession.changes))
        return found

    def changes_sync(self) -> list[Change]:
        """`changes` for plain code."""
        found: list[Change] = play(self._ask(WorkspaceSession.changes))
        return found

    async def merge(self) -> list[str]:
        """Takes in what others have done to the real folder. Gives the paths that need mending."""
        paths: list[str] = await play_async(self._ask(WorkspaceSession.merge))
        return paths

    def merge_sync(self) -> list[str]:
        """`merge` for plain code."""
        paths: list[str] = play(self._ask(WorkspaceSession.merge))
        return paths

    def _ask(self, what: Callable[..., Command[Any]]) -> Script[Any]:
        step = scope.get() if what is WorkspaceSession.changes else None
        inside = step.within if isinstance(step, InStep) else None
        inside = inside or require_inside(self._app, f"A workspace's {what.__name__}()")
        if inside.session.id != self._id:
            raise Invalid(f"This workspace belongs to {self._id}, and not to {inside.session.id}.")
        return (yield what(WorkspaceSession(inside.session), inside.caller(), str(self.folder)))


def open_one(
    app: Owner, folder: Folder, start: str | None, keep: Duration, approval: bool
) -> Script[Workspace]:
    inside = require_inside(app, "workspace()")
    if not inside.session.keeps_failures:
        raise Invalid("An activity of another engine may run on any host, so it has no workspace.")
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise Invalid(f"workspace() takes the path of a folder, not {shorten(repr(folder))}.")
    if start is not None:
        split_snapshot(start)
    wanted = Wanted(real_path(folder), seconds("keep", keep), bool(approval), start)
    place = yield WorkspaceSession(inside.session).open(inside.caller(), wanted)
    return Workspace(app, inside.session.id, Path(wanted.folder), place)


def real_path(folder: Folder) -> str:
    text = os.fspath(folder)
    if "\0" in text or shorten(real := str(Path(text).expanduser().resolve()), 4096) != real:
        raise Invalid(f"The path of a workspace's folder must be UTF-8, not {shorten(repr(text))}.")
    return real


def snapshots(app: Owner, workflow_id: str) -> Script[list[Snapshot]]:
    workflow_stream(app.name, workflow_id)
    found = yield WorkspaceSession(app._session()).snapshots(workflow_id)
    return [Snapshot(id, of, after, datetime.fromtimestamp(at, UTC)) for id, of, after, at in found]
