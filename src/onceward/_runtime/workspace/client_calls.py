"""A call of a gateway's client in a workspace. A write is made whole, or not at all."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from ..._core.records.types import Json
from ..._core.workflow.flow import Change
from ..._core.workflow.workspace import Wanted
from ..ports import Caller
from ..workflow.run import Run
from . import hooks


class InCopy(NamedTuple):
    wanted: Wanted
    tool: str
    make: Callable[[Path], Awaitable[Json]]  # if it raises, nothing more is written
    is_write: bool
    fingerprint: str  # by which a repeat is known; empty if that would be harmless
    window: float


class Made(NamedTuple):
    reply: Json  # None for a repeat, which was not made again
    news: list[Change]  # of the real folder


async def make(run: Run, call: InCopy) -> Made:
    folder, caller = call.wanted.folder, Caller()
    await hooks.open_for(run, caller, call.wanted)
    copy = await hooks.one(run, caller, folder, lambda use, _: use.main.path)
    reply = None
    if not call.is_write:
        reply = await call.make(copy)
    elif await hooks.one(run, caller, folder, lambda u, _: u.before_call(*call[-2:])):
        try:
            reply = await call.make(copy)
        except Exception:
            await hooks.one(run, caller, folder, lambda use, _: use.take_back_call())
            raise
        await hooks.one(run, caller, folder, lambda u, _: u.after_call(call.fingerprint, call.tool))
    return Made(reply, await hooks.one(run, caller, folder, lambda use, _: use.news()))
