"""Runs the code of a workflow's parts: a nested workflow, or speculative branches."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from .._core.errors import Aborted, Invalid
from .._core.isolation.profiles import Policy
from .._core.records.identity import digest
from .._core.workflow.failures import pause_in
from .._core.workflow.frame import Frame
from .._core.workflow.opening import Opening
from .._core.workflow.outcome import Answer
from .._runtime.ports import Caller
from .._runtime.session import Command, EnteredPart, WorkflowSession
from . import slots, workspace
from .declare.signature import is_async
from .execute.calling import Script, play_async
from .scope import InWorkflow, scope

T = TypeVar("T")


@contextlib.contextmanager
def _entered(session: WorkflowSession, caller: Caller, entry: EnteredPart) -> Iterator[None]:
    """A part that is held goes on where it was, when it is called again."""
    try:
        yield
    except Aborted:
        raise
    except Exception:
        session.leave(caller)
        raise
    except BaseException:
        session.abandon(caller, entry)
        raise


def _enter(session: WorkflowSession, caller: Caller, entering: Command[T]) -> Script[T]:
    try:
        entry: T = yield entering
    except Aborted:
        raise
    except BaseException:
        session.leave(caller)
        raise
    return entry


def nest(
    inside: InWorkflow,
    opening: Opening,
    policy: Policy,
    body: Callable[[InWorkflow], Script[Answer]],
) -> Script[Answer]:
    session, name = inside.session, f"workflow:{opening.name}"
    identity, formers = slots.identities(
        inside, name, opening.args, opening.defaulted, opening.tenant
    )
    if opening.keyed:
        identity, formers = digest(identity, opening.id), (digest(f, opening.id) for f in formers)
    else:
        opening = opening._replace(id=str(opening.name))
    slots.branch_out(inside, name, opening.args, opening.defaulted)
    caller, closer = inside.caller(), inside.caller()
    entering = session.nest(caller, identity, formers, opening, policy)
    entry = yield from _enter(session, caller, entering)
    if isinstance(entry, Answer):
        return entry
    with _entered(session, caller, entry):
        token = scope.set(within := inside.entering(entry.frames[0]))
        try:
            answer = yield from body(within)
        except Exception as error:
            yield session.fail(closer, entry, opening.id, error)
            raise
        except asyncio.CancelledError:
            if session.has_workspaces:
                yield session.take_back_files(entry)
            raise
        finally:
            scope.reset(token)
        yield session.complete(closer, entry, answer)
    return answer


async def speculate(
    inside: InWorkflow, branches: Sequence[Callable[[], Any]], choose: Callable[..., Any] | None
) -> Any:
    if not branches or not all(map(callable, branches)):
        for branch in filter(inspect.iscoroutine, branches):
            branch.close()
        raise Invalid("speculate() takes functions with no arguments, such as lambda: plan('A').")
    session, count = inside.session, len(branches)
    identity = digest(inside.branch, "speculate", str(count))
    formers = (
        digest(b, "speculate", str(count)) for b in slots.branch_names(inside, inside.branch)
    )
    slots.branch_out(inside, "speculate", {}, ())
    caller, closer = inside.caller(), inside.caller()
    entering = _enter(session, caller, session.branch(caller, identity, formers, count))
    entry = await play_async(entering)
    with _entered(session, caller, entry):
        tasks = {
            asyncio.create_task(_branch(inside, frame, branch)): frame
            for frame, branch in zip(entry.frames[1:], branches, strict=True)
            if frame
        }
        try:
            winner = await _race(session, list(tasks), None if entry.decided else choose)
        except Exception as error:
            await session.fail(closer, entry, "speculate()", error)
            raise
        await session.choose(closer, entry, tasks[winner])
    return winner.result()


async def _branch(inside: InWorkflow, frame: Frame, branch: Callable[[], Any]) -> Any:
    scope.set(inside.entering(frame))
    workspace.branch.set((inside.session.id, frame.part))
    value = branch() if is_async(branch) else await asyncio.to_thread(_plain, inside, frame, branch)
    return await value if inspect.isawaitable(value) else value


def _plain(inside: InWorkflow, frame: Frame, branch: Callable[[], Any]) -> Any:
    scope.set(inside.entering(frame))
    return branch()


async def _race(
    session: WorkflowSession, tasks: list["asyncio.Task[Any]"], choose: Callable[..., Any] | None
) -> "asyncio.Task[Any]":
    """The winner. Raises a hold at once, and the first branch's error if all of them fail.

    A mishap comes before the others, since its branch might have won.
    """
    try:
        running = set(tasks)
        while True:
            _, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            errors = {task: task.exception() for task in tasks if task.done()}
            returned = [task for task, error in errors.items() if error is None]
            if returned and choose is None:
                return returned[0]
            if pause := next(filter(None, map(pause_in, errors.values())), None):
                raise pause
            if not running:
                break
    finally:
        for task in tasks:
            task.cancel()
    if not returned or choose is None:
        failed = list(filter(None, errors.values()))
        raise next(filter(session.is_mishap, failed), failed[0])
    chosen = choose([task.result() for task in returned])
    same = [task for task in returned if task.result() is chosen]
    if not (same := same or [task for task in returned if task.result() == chosen]):
        raise Invalid("choose must return one of the results that it is given.")
    return same[0]
