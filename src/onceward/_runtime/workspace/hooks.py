"""What a run's requests do to its workspaces. With none, each of these does nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..._core.errors import Invalid, Misconfigured, Unavailable
from ..._core.workflow.flow import Change
from ..._core.workflow.frame import Frame
from ..._core.workflow.held import MishapHold, StaleWorkspace
from ..._core.workflow.mishap import Mishap
from ..._core.workflow.workspace import Wanted, staged_commit
from ..._extras import install_command
from ..ports import Caller
from ..workflow.run import Run
from . import keeper

if TYPE_CHECKING:
    from .use import Use
    from .workspaces import Workspaces

T = TypeVar("T")


def _made(run: Run) -> Workspaces:
    if run.workspaces is None:
        if not keeper.is_installed():
            raise Misconfigured(f"A workspace needs an extra: {install_command('workspace')}")
        from .workspaces import Workspaces

        run.workspaces = Workspaces(run, run.effects.keeper)
    found: Workspaces = run.workspaces
    return found


async def _in_use(run: Run, all_of_them: bool = False) -> Workspaces | None:
    """A function opens its own again. A block has in each turn those that are on this host."""
    workflow = run.stream.state
    if run.is_block and run.token and workflow.phase == "open" and not (run.is_closed or run.dry):
        for opened in workflow.workspaces.values():
            if all_of_them or opened.site == run.effects.keeper.home.site:
                await _made(run).resume(run.root, opened)
    found: Workspaces | None = run.workspaces
    return found


async def each(run: Run, work: Callable[[Use], T]) -> list[T]:
    found = await _in_use(run) if run.stream.state.workspaces else None
    return await found.each(work) if found else []


async def open_for(run: Run, caller: Caller, wanted: Wanted) -> Path:
    frame = run.receive(caller)
    if run.dry:
        await run.dry.stop_at("workspace")
    if run.token or run.is_closed:
        run.require_open(run.workflow, caller)
    with run.needing(frame, f"workspace:{wanted.folder}"):
        return await _made(run).open(frame, wanted)


async def one(run: Run, caller: Caller, folder: str, work: Callable[[Use, Frame], T]) -> T:
    """For what the code asks of a workspace that it has opened."""
    frame = run.receive(caller)
    with run.needing(frame, f"workspace:{folder}"):
        found = await _in_use(run)
        use = found and found.uses.get(folder)
        if not (found and use and (done := await found.do(lambda: [work(use, frame)]))):
            raise Invalid(f"This run of {run.id} has no workspace for {folder}.")
    return done[0]


def _running(run: Run) -> set[str]:
    asks = run.stream.state.asks
    return run.steps | {
        slot for slot, ask in asks.items() if not run.effect(ask.effect_id).resolved
    }


async def leave(run: Run, frames: Sequence[Frame | None], at_once: bool) -> None:
    """Of a nested workflow that has failed or was cancelled."""
    if run.stream.state.workspaces and not run.over and len(frames) == 1 and (frame := frames[0]):
        running = _running(run)
        await each(run, lambda use: use.leave(frame.part, running, at_once))


async def discard(run: Run, part: str) -> None:
    workflow = run.stream.state
    if not workflow.workspaces or workflow.phase != "open":
        return
    parts, running = workflow.parts, _running(run)
    if not all(await each(run, lambda use: use.discard(part, parts, running))):
        raise _bug(
            run,
            f"the nested workflow {parts.all[part].name} was given up, and its changes to a "
            "workspace cannot be told from those of the work beside it. Run them one after the "
            "other, or as branches of speculate()",
        )


async def win(run: Run, outer: Frame, slot: str, branch: str, is_recorded: bool) -> None:
    if not all(await each(run, lambda use: use.win(outer, slot, branch, is_recorded))):
        raise _bug(
            run,
            "a workspace was changed outside the branches of speculate() while they ran. Read "
            "work.path inside each branch, which has a path of its own",
        )


def _bug(run: Run, what: str) -> MishapHold:
    reason = f"The workflow {run.id} has a bug ({what}). Its files were not applied."
    return MishapHold(run.workflow, Mishap("bug", reason))


async def changes(run: Run, frame: Frame) -> list[Change]:
    """What the checks of a part are to see."""
    found = await each(run, lambda use: use.changes(frame, of_part=True))
    return [change for one in found for change in one]


def _require_all_opened(run: Run, found: Workspaces | None) -> None:
    """A step is replayed as done, though its files come back only in a workspace that is open."""
    workflow = run.workflow
    if run.is_block or run.is_closed or workflow.phase != "open" or not run.token:
        return
    for folder, opened in workflow.workspaces.items():
        is_given_up = any(map(workflow.parts.dropped, workflow.parts.path(opened.part)))
        if not (is_given_up or (found and (found.is_closed or folder in found.uses))):
            raise _bug(run, f"it no longer opens its workspace for {folder}. Open it, or abort")


async def conclude(run: Run) -> None:
    """Stages the commit of each workspace, or raises what must be mended first."""
    workflow = run.workflow
    found = await _in_use(run, all_of_them=True) if workflow.workspaces and run.token else None
    _require_all_opened(run, found)
    if found is None or found.is_concluded:
        return
    parts = workflow.parts
    for name, part in parts.all.items():
        if parts.dropped(name) and not parts.dropped(part.parent):
            await discard(run, name)
    requests = (item.request for item in (*workflow.staged.values(), *run.staged.values()))
    if not any(r.approval for r in requests) and not any(
        opened.approval for opened in workflow.workspaces.values()
    ):
        await found.do(found.take_turns)

    def work(use: Use) -> None:
        (end, clash), folder = use.conclude(), str(use.files.folder)
        if clash.paths:
            raise StaleWorkspace(workflow, folder, use.main.path, *clash, run.masked)
        if end.tree != end.base:
            changed = use.files.changes(end.base, end.tree)
            trees = end.base.hex(), end.tree.hex()
            item = staged_commit(
                workflow.workspaces[folder], run.tenant, *trees, changed, run.masked
            )
            run.staged[f"{item.name}:staged"] = item

    await found.each(work)
    if found.is_closed:
        raise Unavailable(f"This run of {run.id} is over.", workflow_id=run.id)
    found.is_concluded = True
