"""A call of a gateway's client in a workspace. A write is made whole, or not at all."""

from __future__ import annotations

import asyncio
import secrets
import sqlite3
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ..._core.dedup.dedup import Action, Nature
from ..._core.dedup.series import SeriesEntry
from ..._core.errors import Conflict, Error
from ..._core.records.types import Json
from ..._core.workflow.flow import Change
from ..._core.workflow.workspace import Wanted
from ..ports import Caller
from ..workflow.run import Run
from . import hooks, receipts
from .keeper import Keeper
from .receipts import Asked, Heard, Receipt

if TYPE_CHECKING:
    from ..._workspace.files import Files
    from .use import Use

T = TypeVar("T")


class TakenBack(Exception):
    """The call has changed nothing."""


class Judging(NamedTuple):
    """What a write is judged by."""

    entry: SeriesEntry
    nature: Nature
    window: float
    masked: Callable[[Json], Json]  # its reply, as that may be kept


class Made(NamedTuple):
    reply: Json
    action: Action = "go"
    earlier: Sequence[tuple[Receipt, Json]] = ()  # the writes because of which it was not made
    news: Sequence[Change] = ()  # of the real folder


@dataclass(eq=False)
class InCopy:
    wanted: Wanted
    make: Callable[[Path], Awaitable[Json]]  # if it raises, nothing more is written
    write: Judging | None
    made: Made | None = None  # once this is set, no later failure changes the outcome
    asked: Asked | None = None
    to_note: tuple[Keeper, Files, Heard] | None = None


class ClientCalls:
    """Those of one gateway. It runs on the runtime's loop."""

    def __init__(self) -> None:
        self._gateway = secrets.token_hex(8)
        self._waiting: set[str] = set()
        self._noting = asyncio.Lock()

    async def make(self, turn: AbstractAsyncContextManager[Run], call: InCopy) -> None:
        if write := call.write:
            judged_by = write.entry, write.nature, write.window
            call.asked = Asked(*judged_by, self._gateway, secrets.token_hex(8), time.time())
            self._waiting.add(call.asked.ticket)
        async with turn as run:
            if run.token is None:
                raise Conflict(f"The workflow {run.id} has committed. Nothing was sent.")
            await hooks.open_for(run, Caller(), call.wanted)
            if write and call.asked:
                made = await self._write(run, call, write, call.asked)
            else:
                made = Made(await call.make(await _do(run, call, lambda use: use.main.path)))
            call.made = made
            call.made = made._replace(news=await _do(run, call, lambda use: use.news()))

    async def _write(self, run: Run, call: InCopy, write: Judging, asked: Asked) -> Made:
        async with self._noting:
            waiting = frozenset(self._waiting)
        if asked.ticket not in waiting:
            raise TakenBack("Its caller has left, and a retry may have overtaken it")
        files, judged = await _do(
            run, call, lambda use: (use.files, receipts.judge(use.files, asked, waiting))
        )
        reply = None
        if judged.action == "go":
            copy = await _do(run, call, lambda use: use.before_call())
            try:
                reply = await call.make(copy)
                await _keep(run, call, asked, write.masked(reply))
            except Exception:
                with suppress(Error):  # the next turn begins with it
                    await _do(run, call, lambda use: use.take_back_call())
                raise
        call.to_note = run.effects.keeper, files, judged.heard
        return Made(reply, judged.action, judged.earlier)

    async def note_reply(self, call: InCopy, is_heard: bool) -> None:
        """A note that cannot be written leaves the outcome as missed, which repeats nothing."""
        if not (asked := call.asked):
            return
        async with self._noting:
            if call.to_note:
                keeper, files, if_heard = call.to_note
                heard = if_heard if is_heard else Heard()
                with suppress(sqlite3.Error):
                    await keeper.aside(lambda: receipts.note(files, asked, heard))
            self._waiting.discard(asked.ticket)


def _do(run: Run, call: InCopy, work: Callable[[Use], T]) -> Awaitable[T]:
    return hooks.one(run, Caller(), call.wanted.folder, lambda use, _: work(use))


async def _keep(run: Run, call: InCopy, asked: Asked, reply: Json) -> None:
    is_error = "content" not in reply or bool(reply.get("isError"))
    try:
        await _do(run, call, lambda use: receipts.keep(use.files, asked, reply, is_error))
    except Error as error:
        raise TakenBack(f"Its files could not be kept. {str(error).removesuffix('.')}") from error
