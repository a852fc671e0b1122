"""Notices a call that was never awaited, and so never made, in a workflow, a step or a tool.

Nothing runs when a coroutine is created. But Python warns when one is dropped unstarted, and does
so in the context of the code that dropped it.
"""

import dis
import sys
import warnings
from types import CoroutineType, FrameType
from typing import Any

from ..scope import Attempt, InStep, InWorkflow, scope
from . import calling

_POP = dis.opmap["POP_TOP"]
_APPS = ("/onceward/_app/app.py", "/onceward/client/_remote/app.py")


def install() -> None:
    warn = vars(warnings)["_warn_unawaited_coroutine"]

    def notice(coroutine: "CoroutineType[Any, Any, Any]") -> None:
        if (inside := scope.get()) and _is_forgotten(coroutine, sys._getframe().f_back):
            what = f"{coroutine.__qualname__}() was called and never awaited"
            inside = inside.within if isinstance(inside, InStep) else inside
            if isinstance(inside, Attempt):
                inside._dropped.append(what)
            elif isinstance(inside, InWorkflow) and inside.session:
                inside.session.note_dropped_call(inside.frame, what)
        warn(coroutine)

    vars(warnings)["_warn_unawaited_coroutine"] = notice


def _is_forgotten(coroutine: "CoroutineType[Any, Any, Any]", dropper: FrameType | None) -> bool:
    """One of Onceward's calls, or any call that stands as a statement in the program's own code.

    Libraries drop other coroutines for good reasons, as when they are cancelled.
    """
    file = coroutine.cr_code.co_filename
    if file == calling.__file__ or file.endswith(_APPS):
        return True
    if dropper is None or "-packages" in dropper.f_code.co_filename:
        return False
    return dropper.f_code.co_code[dropper.f_lasti] == _POP
