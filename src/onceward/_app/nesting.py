"""Runs the code of a workflow's parts: a nested workflow, or speculative branches."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

from .._core.errors import Aborted, Invalid
from .._core.isolation.profiles import Policy
from .._core.records.identity import digest
from .._core.workflow.failures import pause_in
from .._core.workflow.frame import Frame
from .._core.workflow.opening import Opening
from .._core.workflow.outcome import Answer
from .._runtime.ports import Caller
from .._runtime.workflow import mishaps, parts
from .._runtime.workflow.run import Run
from . import slots
from .declare.signature import is_async
from .execute.calling import Ask, Script, play_async
from .scope import InWorkflow, scope

T = TypeVar("T")


@contextlib.contextmanager
def _entered(inside: InWorkflow, caller: Caller, entry: parts.EnteredPart) -> Iterator[None]:
    """A part that is held goes on where it was, when it is called again.

    One that is cancelled counts for nothing, unless it is a nested workflow that is called again.
    """

    def abandon() -> None:
        if whole := entry.frames[0]:
            whole.abandoned = True
        if len(entry.frames) == 1:
            caller.leave()

    try:
        yield
    except Aborted:
        raise
    except BaseException as error:
        inside.host.mailbox.post(caller.leave if isinstance(error, Exception) else abandon)
        raise


def _enter(inside: InWorkflow, caller: Caller, work: Callable[[], Awaitable[T]]) -> Script[T]:
    try:
        entry: T = yield Ask(inside.host, lambda _: work(), caller)
    except Aborted:
        raise
    except BaseException:
        inside.host.mailbox.post(caller.leave)
        raise
    return entry


def nest(
    inside: InWorkflow,
    opening: Opening,
    policy: Policy,
    body: Callable[[InWorkflow], Script[Answer]],
) -> Script[Answer]:
    host, run, name = inside.host, inside.run, f"workflow:{opening.name}"
    identity, formers = slots.identities(
        inside, name, opening.args, opening.defaulted, opening.tenant
    )
    if opening.keyed:
        identity, formers = digest(identity, opening.id), (digest(f, opening.id) for f in formers)
    else:
        opening = opening._replace(id=str(opening.name))
    slots.branch_out(inside, name, opening.args, opening.defaulted)
    caller, closer = inside.caller(), inside.caller()
    entry = yield from _enter(
        inside, caller, lambda: parts.nest(run, caller, identity, formers, opening, policy)
    )
    if isinstance(entry, Answer):
        return entry
    with _entered(inside, caller, entry):
        token = scope.set(within := inside.entering(entry.frames[0]))
        try:
            answer = yield from body(within)
        except Exception as raised:
            error = raised
            yield Ask(host, lambda _: parts.fail(run, closer, entry, opening.id, error), closer)
            raise
        finally:
            scope.reset(token)
        yield Ask(host, lambda _: parts.complete(run, closer, entry, answer), closer)
    return answer


async def speculate(
    inside: InWorkflow, branches: Sequence[Callable[[], Any]], choose: Callable[..., Any] | None
) -> Any:
    if not branches or not all(map(callable, branches)):
        for branch in filter(inspect.iscoroutine, branches):
            branch.close()
        raise Invalid("speculate() takes functions with no arguments, such as lambda: plan('A').")
    host, run, count = inside.host, inside.run, len(branches)
    identity = digest(inside.branch, "speculate", str(count))
    formers = (
        digest(b, "speculate", str(count)) for b in slots.branch_names(inside, inside.branch)
    )
    slots.branch_out(inside, "speculate", {}, ())
    caller, closer = inside.caller(), inside.caller()
    entering = _enter(inside, caller, lambda: parts.branch(run, caller, identity, formers, count))
    entry = await play_async(entering)
    with _entered(inside, caller, entry):
        tasks = {
            asyncio.create_task(_branch(inside, frame, branch)): frame
            for frame, branch in zip(entry.frames[1:], branches, strict=True)
            if frame
        }
        try:
            winner = await _race(run, list(tasks), None if entry.decided else choose)
        except Exception as raised:
            error = raised
            await host.ask(lambda _: parts.fail(run, closer, entry, "speculate()", error), closer)
            raise
        await host.ask(lambda _: parts.choose(run, closer, entry, tasks[winner]), closer)
    return winner.result()


async def _branch(inside: InWorkflow, frame: Frame, branch: Callable[[], Any]) -> Any:
    scope.set(inside.entering(frame))
    value = branch() if is_async(branch) else await asyncio.to_thread(_plain, inside, frame, branch)
    return await value if inspect.isawaitable(value) else value


def _plain(inside: InWorkflow, frame: Frame, branch: Callable[[], Any]) -> Any:
    scope.set(inside.entering(frame))
    return branch()


async def _race(
    run: Run, tasks: list["asyncio.Task[Any]"], choose: Callable[..., Any] | None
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
        raise next((error for error in failed if mishaps.is_mishap(run, error)), failed[0])
    chosen = choose([task.result() for task in returned])
    same = [task for task in returned if task.result() is chosen]
    if not (same := same or [task for task in returned if task.result() == chosen]):
        raise Invalid("choose must return one of the results that it is given.")
    return same[0]
