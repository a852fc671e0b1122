"""Lets one piece of code serve async and plain callers alike.

A script is a generator that yields the commands that it must wait for, and is sent their results.
"""

import asyncio
import functools
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ..._runtime.ports import Dismissed
from ..._runtime.session import Command
from ..declare.signature import is_async

T = TypeVar("T")

_OVER = "This run is over. The workflow goes on in another."


class Do(NamedTuple):
    """A function of the caller's own kind: awaited for an async caller, called for a plain one."""

    function: Callable[[], Any]


Script: TypeAlias = Generator[Command[Any] | Do, Any, T]


async def play_async(script: Script[T]) -> T:
    resume: Callable[[Any], Command[Any] | Do] = script.send
    value: Any = None
    while True:
        try:
            wait = resume(value)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            waited = wait.function() if isinstance(wait, Do) else wait
            resume, value = script.send, await waited
        except Dismissed:
            resume, value = script.throw, asyncio.CancelledError(_OVER)
        except BaseException as error:
            resume, value = script.throw, error


def play(script: Script[T]) -> T:
    resume: Callable[[Any], Command[Any] | Do] = script.send
    value: Any = None
    while True:
        try:
            wait = resume(value)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            waited = wait.function() if isinstance(wait, Do) else wait.wait()
            resume, value = script.send, waited
        except Dismissed:
            resume, value = script.throw, asyncio.CancelledError(_OVER)
        except BaseException as error:
            resume, value = script.throw, error


def like(function: Callable[..., Any], script: Callable[..., Script[Any]]) -> Any:
    """A real function that plays the script, with the name, signature and kind of `function`."""

    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        return await play_async(script(*args, **kwargs))

    def plain(*args: Any, **kwargs: Any) -> Any:
        return play(script(*args, **kwargs))

    return functools.update_wrapper(asynchronous if is_async(function) else plain, function)
