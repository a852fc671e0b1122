"""A worker's part in its host's workspaces: it applies commits, and frees what has ended."""

from __future__ import annotations

import asyncio
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..._core.effect.contract import applying
from ..._core.errors import Error, Refused
from ..._core.records.types import Json
from ..._tasks import Tasks, on_thread, settle, within
from ..._workspace.home import Home, Lock, Owner, remove
from ..effect.own_tool import Act, OwnTool
from ..ports import FIRST_PATIENCE, Order, ToolCode
from ..store import Store

if TYPE_CHECKING:
    from ..._workspace.files import Files

log = logging.getLogger("onceward")

T = TypeVar("T")

PAUSE = 2.0
REMEMBERED = 16  # workspaces, whose files thus need not all be read again at their next turn
KEPT_IF_REFUSED = 86400.0
KEPT_IF_UNKNOWN = 7 * 86400.0  # to a ledger that has been put back, or has forgotten the workflow

is_installed = functools.cache(lambda: find_spec("pygit2") is not None)


class Keeper:
    """`tools` are its worker's built-in ones. It adds to them once the host has a workspace."""

    def __init__(
        self, home: Path, store: Store, tasks: Tasks, tools: MutableMapping[str, ToolCode]
    ) -> None:
        self.home = Home(home)
        self.busy = 0  # threads
        self.users: set[Any] = set()  # the runs' `Workspaces`, until they are closed
        self._store, self._tasks, self._tools = store, tasks, tools
        self._known: dict[Path, Files] = {}
        self._guard = threading.Lock()
        self._alarm: asyncio.Future[None] | None = None
        self._tidying = asyncio.Lock()
        self._failure = ""

    def offer_tool(self) -> None:
        if (site := self.home.site) and is_installed():
            contract = applying(site)
            if contract.tool not in self._tools:
                acts = map(self._as_act, (self._apply, self._undo))
                self._tools[contract.tool] = OwnTool(contract, self._tasks.spawn, *acts)

    def _as_act(self, work: Callable[[Order], Json]) -> Act:
        return lambda order: self.aside(lambda: work(order))

    async def aside(self, work: Callable[[], T]) -> T:
        """Work on files, which the runtime's loop must not wait for."""
        self.busy += 1
        try:
            return await on_thread("onceward-workspace", work)
        finally:
            self.busy -= 1

    def files(self, place: Path) -> Files | None:
        """None unless that workspace is whole. Any thread may ask."""
        from ..._workspace.files import Files

        with self._guard:
            known = self._known.pop(place, None)
            found = known if known and known.is_current else Files.at(self.home, place)
            return found and self.remember(found)

    def remember(self, files: Files) -> Files:
        self._known[files.place] = files
        for place in list(self._known)[:-REMEMBERED]:
            self._known.pop(place, None)
        return files

    def snapshots(self, stream: str) -> list[tuple[str, Path, str, float]]:
        found = []
        for place in self.home.places() if is_installed() else ():
            owner = Owner.read(place)
            if (
                owner
                and owner[:2] == (self._store.ledger.id, stream)
                and (one := self.files(place))
            ):
                with one.mutex:
                    found += [
                        (one.id_of(p), one.folder, p.label, p.at) for p in one.points.listed()
                    ]
        return sorted(found, key=lambda snapshot: snapshot[3])

    @contextmanager
    def _using(self, order: Order) -> Iterator[Files]:
        from ..._workspace.apply import HalfApplied

        if (files := self.files(self.home.path / order.args["workspace"])) is None:
            gone = f"its workspace is gone from {self.home.path}"
            if order.untouched:
                raise Refused(gone)
            raise HalfApplied(
                f"{gone} with its journal, so {order.args['folder']} may be half changed, and no "
                "worker can finish it. Files named .onceward-*.old there were moved aside, and "
                "those named .onceward-*.new were to come. Put it right by hand"
            )
        with files.mutex:
            yield files

    def _apply(self, order: Order) -> Json:
        with self._using(order) as files:
            try:
                return files.apply(order.sent_id, order.args["base"], order.args["tree"])
            except Refused as refusal:
                Owner.prolong(files.place, KEPT_IF_REFUSED)
                last = files.id_of(files.points.listed()[-1])
                then = f"For a day, a workflow can go on from start={last!r}"
                raise Refused(f"{refusal}. {then}", stored=True) from None

    def _undo(self, order: Order) -> Json:
        done = order.undoes and order.undoes.result
        if not done:
            raise Refused("a person has said that it happened, so what it changed is not known")
        with self._using(order) as files:
            return files.apply(order.sent_id, done["after"], done["before"])

    def hurry(self) -> None:
        if self._alarm:
            settle(self._alarm, None)

    async def keep(self) -> None:
        while True:
            self._alarm = asyncio.get_running_loop().create_future()
            await self.tidy()
            await within(PAUSE, self._alarm)

    def close(self) -> None:
        for user in list(self.users):
            user.close()

    async def tidy_last(self) -> None:
        """A short script leaves nothing behind, unless the database has just gone away."""
        if self.home.site:
            tidying = self._tasks.spawn(self.tidy())
            while not await within(FIRST_PATIENCE, tidying) and self.busy:
                pass

    async def tidy(self) -> None:
        async with self._tidying:
            await self._tidy()

    async def _tidy(self) -> None:
        self.offer_tool()
        if not (self.home.site and is_installed() and (places := self.home.places())):
            return
        try:
            owners = await self.aside(lambda: self._finish_commits(places))
            streams = {place: self._store.workflow(o.stream) for place, o in owners.items()}
            await self._store.read(streams.values())
            for place, stream in streams.items():
                workflow, owner = stream.state, owners[place]
                is_over = workflow.number > owner.number or (
                    workflow.finished and workflow.number == owner.number
                )
                if not stream.fault and (is_over or workflow.number < owner.number):
                    await self.aside(functools.partial(self._free, place, is_over))
        except (OSError, Error) as error:
            why = getattr(error, "strerror", None) or type(error).__name__  # with no file's name
            if why != self._failure:
                log.warning("A workspace could not be freed, and will be tried again: %s", why)
            self._failure = why

    def _finish_commits(self, places: list[Path]) -> dict[Path, Owner]:
        """Of any app. Gives the workspaces that belong to this ledger."""
        from ..._workspace.apply import finish_in

        found = {}
        for place in places:
            with suppress(OSError):  # the effect's own hold tells of that
                finish_in(place)
            if (owner := Owner.read(place)) and owner.ledger == self._store.ledger.id:
                found[place] = owner
        return found

    def _free(self, place: Path, is_over: bool) -> None:
        lock, now = Lock(place), time.time()
        with suppress(FileNotFoundError):  # another worker was first
            if not (is_over or place.stat().st_mtime + KEPT_IF_UNKNOWN < now) or not lock.take(0):
                return
            try:
                self._known.pop(place, None)
                remove(place / "copies")
                owner = Owner.read(place)
                if owner and owner.keep and owner.ended is None:
                    owner._replace(ended=now).write(place)
                elif not owner or (owner.ended or 0) + owner.keep <= now:
                    self.home.delete(place)
            finally:
                lock.release()
