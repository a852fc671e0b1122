"""Runs a framework's tool for the runtime, and reads how it has ended."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..._core.dedup.agent_repeats import PAUSED
from ..._core.effect.no_result import of_error
from ..._core.errors import Error, Refused
from ..._core.records.types import Json
from ..._core.workflow import failures

# A client's word that an MCP request got no answer from its tool. By name, as in `failures`.
_UNANSWERED = {"MCPError", "McpError", "ClosedResourceError", "BrokenResourceError"}


class Dialect(NamedTuple):
    """How to read one framework."""

    pack: Callable[[Any], Any]  # a result as what can be stored
    pauses: tuple[type[BaseException], ...] = ()  # with these, a tool asks to be run again later
    is_invalid: Callable[[BaseException], bool] = lambda _: False  # it never reached the tool


class ToolError(Exception):
    """A tool has returned a result that is marked as an error."""


class Unanswered(Exception):
    """A tool has failed in a way that is no answer of its own."""


class Erred(NamedTuple):
    """In place of a result: the tool has answered with an error, and may have acted."""

    note: str


class Sender:
    """`run` takes the arguments that differ from those `asked` for, as a person's correction does.

    `in_thread` says that cancelling it would not stop it.
    """

    def __init__(
        self,
        run: Callable[[dict[str, Json]], Any],
        asked: Json,
        is_async: bool,
        in_thread: bool,
        dialect: Dialect,
        terms: Mapping[str, Any],
    ) -> None:
        self.is_async = is_async
        self.passed: BaseException | None = None  # a pause, which is the framework's to handle
        self.has_run = False
        self.deliberate = False  # its error was raised on purpose
        self._run = run
        self._asked = asked
        self._in_thread = in_thread
        self._dialect = dialect
        self._refusals = tuple(terms.get("refusals", ()))
        self._keyed = terms.get("key") is not None

    def __call__(self, args: dict[str, Json]) -> Any:
        self.has_run = True
        changes = {name: value for name, value in args.items() if value != self._asked.get(name)}
        if self.is_async:
            return self._run_async(changes)
        try:
            return self._run(changes)
        except Exception as error:
            return self._read(error)

    async def _run_async(self, changes: dict[str, Json]) -> Any:
        try:
            if not self._in_thread:
                return await self._run(changes)
            task = asyncio.ensure_future(self._run(changes))
            while not task.done():  # its late reply is proof
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([task])
            return task.result()
        except Exception as error:
            return self._read(error)

    def _read(self, error: Exception) -> Erred:
        """Raises what the runtime is to read as a refusal, or as unknown."""
        if isinstance(error, self._dialect.pauses):
            self.passed = error
            raise Refused(PAUSED) from None
        if isinstance(error, self._refusals) or self._dialect.is_invalid(error):
            raise Refused(of_error(error).note) from None
        nature = failures.nature_in_step(error)
        if self._keyed or nature == "passing" or _is_unanswered(error):
            raise error
        self.deliberate = nature == "deliberate" and not isinstance(error, ToolError)
        return Erred(of_error(error).note)


def _is_unanswered(error: BaseException) -> bool:
    causes = (leaf for one in (error, error.__cause__) if one for leaf in failures.leaves(one))
    return any(
        isinstance(cause, Error | Unanswered) or type(cause).__name__ in _UNANSWERED
        for cause in causes
    )
