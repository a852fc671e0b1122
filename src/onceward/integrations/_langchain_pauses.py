"""Keeps the answers to a call's holds from a tool that asks questions of its own.

LangGraph hands a task's answers out by their order alone. Once a hold has ended it is not asked
about again, so its answer would go to the tool's first `interrupt()`. A mark in the task's list
of answers says which are ours.
"""

import contextlib
from typing import Any

from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt

from ._agents.checks import require_internals

_MARK = "onceward: the next answer is to a hold"
_SCRATCHPAD, _SEND, _RESUME = "__pregel_scratchpad", "__pregel_send", "__resume__"


class Pauses:
    """Those of one call, in one run of its task."""

    def __init__(self) -> None:
        self._config = get_config()["configurable"]
        scratchpad: Any = self._config.get(_SCRATCHPAD)
        require_internals("langgraph", scratchpad, "resume")
        self._answers: list[Any] = scratchpad.resume
        self._read = 0
        self._skipped: list[Any] = []

    def ask(self, question: Any) -> Any:
        """The next answer that has been given. If none is left, it pauses the run."""
        if self._skipped:
            return self._skipped.pop(0)
        with contextlib.suppress(GraphInterrupt):
            while _is_mark(answer := self._next()):
                pass
            return answer
        if not (self._answers and _is_mark(self._answers[-1])):
            self._answers.append(_MARK)
            self._config[_SEND]([(_RESUME, self._answers)])
        return interrupt(question)

    def skip_ours(self) -> None:
        """Called before the tool runs, which may itself come to a hold."""
        with contextlib.suppress(GraphInterrupt):
            while any(map(_is_mark, self._answers[max(self._read - 1, 0) : self._read + 1])):
                if not _is_mark(answer := self._next()):
                    self._skipped.append(answer)

    def _next(self) -> Any:
        self._read += 1
        return interrupt(None)


def _is_mark(answer: Any) -> bool:
    return isinstance(answer, str) and answer == _MARK
