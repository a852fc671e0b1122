"""The workspaces of one run. It keeps their work off the runtime's loop, and other runs out."""

from __future__ import annotations

import contextlib
import secrets
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pygit2 import GitError

from ..._core.errors import Error, Invalid, Unavailable
from ..._core.records import on_workflow
from ..._core.records.identity import digest, shorten
from ..._core.workflow.frame import Frame
from ..._core.workflow.mishap import Mishap
from ..._core.workflow.workspace import Opened, Wanted, split_snapshot
from ..._workspace.copy import WouldOverwrite
from ..._workspace.files import Files
from ..._workspace.home import Lock, Owner
from ..._workspace.points import Point
from ..workflow.run import Run
from .keeper import Keeper
from .use import Use

T = TypeVar("T")

LAST_RUN_ENDS_IN = 5.0
LONGEST_TURN = 60.0  # for which a commit waits for another to the same folder, and then goes on


class Workspaces:
    def __init__(self, run: Run, keeper: Keeper) -> None:
        self._run, self._keeper, self._home = run, keeper, keeper.home
        self.uses: dict[str, Use] = {}  # by folder
        self.is_concluded = False
        self._locks: list[Lock] = []
        self._mutex = threading.Lock()
        self.is_closed = False
        keeper.users.add(self)

    async def do(self, work: Callable[[], T]) -> T | None:
        """None once the run is over."""

        def locked() -> T | None:
            try:
                with self._mutex, contextlib.ExitStack() as stack:
                    for use in self.uses.values():
                        stack.enter_context(use.files.mutex)
                    return None if self.is_closed else work()
            except (OSError, sqlite3.Error, GitError) as error:
                raise Unavailable(
                    f"A workspace of {self._run.id} cannot be read or written: {error}. The real "
                    "folder is as it was.",
                    workflow_id=self._run.id,
                ) from error
            finally:
                self._let_go()

        try:
            return await self._keeper.aside(locked)
        except WouldOverwrite as loss:
            raise self._diverged(loss) from None

    def _diverged(self, loss: WouldOverwrite) -> Error:
        """Holds the workflow, whatever its code does next."""
        run, paths = self._run, shorten(", ".join(loss.paths), 500)
        reason = (
            f"An earlier run of {run.id} changed files of its workspace, and a step, effect or "
            f"merge that it lacked has changed the same: {paths}. Replaying "
            f"{loss.point.label or 'it'} would overwrite that, so its files were not applied."
        )
        then = "those files are as the earlier run had them, without the other change"
        error = run.diverged(Mishap("diverged", reason, then, (loss.slot,)))
        run.miss(run.root, loss.slot, error)
        return error

    async def each(self, work: Callable[[Use], T]) -> list[T]:
        return await self.do(lambda: [work(use) for use in self.uses.values()]) or []

    def close(self) -> None:
        self.is_closed = True
        self._keeper.users.discard(self)
        self._let_go()
        self._keeper.hurry()

    def _let_go(self) -> None:
        """Once it is closed, by whichever of `close` and the work under way is the last to end."""
        if self.is_closed and self._mutex.acquire(blocking=False):
            try:
                for use in self.uses.values():
                    with contextlib.suppress(sqlite3.Error):
                        use.end()
                self.uses = {}
                while self._locks:
                    self._locks.pop().release()
            finally:
                self._mutex.release()

    def is_here(self, opened: Opened) -> bool:
        return opened.site == self._home.site

    async def open(self, frame: Frame, wanted: Wanted) -> Path:
        """Gives its place. The files come before the record, so that a record vouches for them."""
        run, folder = self._run, wanted.folder
        opened = None if run.workflow.finished else run.workflow.workspaces.get(folder)
        for other in run.workflow.workspaces.keys() - {folder}:
            if Path(other).is_relative_to(folder) or Path(folder).is_relative_to(other):
                raise Invalid(f"{run.id} has a workspace for {other}, which overlaps {folder}.")
        if folder not in self.uses and frame.speculative:
            raise Invalid("Open the workspace before speculate(), which forks it for each branch.")
        if opened and wanted.start not in (None, opened.start):
            raise Invalid(f"{run.id} has its workspace for {folder}, which had another start.")
        if opened:
            await self.resume(frame, opened)
            if wanted.keep:
                await self.do(lambda: Owner.prolong(self._home.path / opened.id, wanted.keep))
        else:
            await self.do(lambda: self._create(frame, wanted))
        if (use := self.uses.get(folder)) is None:
            raise Unavailable(f"This run of {run.id} is over.", workflow_id=run.id)
        place = use.files.place
        site = self._home.site or ""
        now = Opened(folder, site, place.name, wanted.approval, wanted.start, frame.part)
        now = opened._replace(approval=wanted.approval) if opened else now
        if run.token and not (opened and opened.approval >= now.approval):
            await run.record(None, on_workflow.WORKSPACE("", now._asdict()))
        self._keeper.offer_tool()
        return place

    async def resume(self, frame: Frame, opened: Opened) -> None:
        run, place = self._run, self._home.path / opened.id

        def work() -> None:
            if opened.folder in self.uses:
                return
            if not (files := self._keeper.files(place)):
                raise Unavailable(
                    f"The workspace of {run.id} is gone from {place}. Put it back, or abort.",
                    workflow_id=run.id,
                )
            self._lock(place)
            self._begin(files, frame, is_new=False)

        if not self.is_here(opened):
            raise Unavailable(
                f"The workspace of {run.id} for {opened.folder} is on another host, or in another "
                "ONCEWARD_HOME. Only a worker there can go on with it.",
                workflow_id=run.id,
            )
        if opened.folder not in self.uses:
            await self.do(work)

    def _begin(self, files: Files, frame: Frame, is_new: bool) -> None:
        use = Use(files, self._run.is_block, self._run.stream.state.let_go)
        try:
            with use.files.mutex:
                use.begin(frame, self._run.stream.state.parts, is_new)
        except BaseException:
            self._locks.pop().release()
            raise
        self.uses[str(use.files.folder)] = use

    def _lock(self, place: Path) -> None:
        if not (lock := Lock(place)).take(LAST_RUN_ENDS_IN):
            raise Unavailable(
                f"An earlier run of {self._run.id} is still at work in {place}.",
                workflow_id=self._run.id,
            )
        self._locks.append(lock)

    def _create(self, frame: Frame, wanted: Wanted) -> None:
        if wanted.folder in self.uses:
            return
        run, workflow = self._run, self._run.stream.state
        if not Path(wanted.folder).is_dir():
            raise Invalid(f"{wanted.folder} is no folder, so it can have no workspace.")
        owner = Owner(run.store.ledger.id, run.stream.name, workflow.number, *wanted[:2])
        # A block that is played again after its commit gets a copy that nobody is freeing.
        begun = secrets.token_hex(8) if workflow.finished else str(workflow.begun)
        place = self._home.path / digest(*owner[:2], begun, ascii(owner.folder))[:16]
        start = self._start(wanted.start) if wanted.start else None
        self._home.prepare()
        place.mkdir(mode=0o700, exist_ok=True)
        self._lock(place)
        try:
            files = Files.create(self._home, place, owner, start)
        except BaseException as error:
            with contextlib.suppress(OSError):
                self._home.delete(place)
            self._locks.pop().release()
            if isinstance(error, PermissionError):
                raise Invalid(f"{wanted.folder} cannot be copied: {error}.") from error
            raise
        self._begin(self._keeper.remember(files), frame, is_new=True)

    def _start(self, snapshot: str) -> tuple[Files, Point]:
        id, number = split_snapshot(snapshot)
        files = Files.at(self._home, self._home.path / id)
        if not (files and (point := files.points.numbered(number))):
            raise Invalid(
                f"This host has no snapshot {snapshot}. A workspace's snapshots end with its "
                "workflow, unless it was opened with keep=."
            )
        return files, point

    def take_turns(self) -> None:
        """Keeps other commits from the time between this one's search for conflicts and its end.

        That only spares them an abort. Whatever is applied is checked again.
        """
        for turn in sorted({self._home.turn_at(folder) for folder in self.uses}):
            if (lock := Lock(turn)).take(LONGEST_TURN):
                self._locks.append(lock)
