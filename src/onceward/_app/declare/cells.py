"""Tells a notebook's cell that is run again from a program that uses one name twice."""

import inspect
import sys
from collections.abc import Hashable
from types import CodeType
from typing import NamedTuple

from ..._core.errors import Invalid


class Cell(NamedTuple):
    """One run of top-level code: a statement at a prompt or in a notebook, or a whole module."""

    module: str | None
    code: CodeType | None

    @classmethod
    def here(cls) -> "Cell":
        frame = inspect.currentframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return cls(frame.f_globals.get("__name__"), frame.f_code) if frame else cls(None, None)

    def replaces(self, earlier: "Cell") -> bool:
        is_interactive = hasattr(sys, "ps1")  # which IPython and its kernel set too
        return is_interactive and self.module == earlier.module and self.code is not earlier.code


class Cells:
    """Which cell has declared what."""

    def __init__(self) -> None:
        self._cells: dict[Hashable, Cell] = {}

    def admit(self, what: Hashable, is_taken: object) -> bool:
        """Whether the calling code may declare it. If so, it counts as that code's from now on."""
        here = Cell.here()
        if is_taken and not here.replaces(self._cells.get(what, here)):
            return False
        self._cells[what] = here
        return True


def replaced(what: str) -> Invalid:
    return Invalid(
        f"{what} has been declared again, and this is the earlier one. Nothing was done. "
        "Run the cells that use it again."
    )
